"""Recurrent PPO on CartPole without velocities, jitted end to end in JAX, env included.

`speed.py` starts it. Each line on its input asks for so many seconds of training, and it
answers with the steps a second.

Linear + ReLU, one shared LSTM with resets, linear heads; 4 epochs of 4 minibatches of whole
sequences. The LSTM's input projection is outside the scan. So is the gradient of its recurrent
weights, unless --autodiff leaves that to JAX, as PureJaxRL does. As there, the time limit counts
as a termination. Observations and rewards are normalised, as recurl's are, by running moments that
move once a rollout.

With --image it sees eight pictures of noise in turn, through the convolutions of recurl's encoder.
"""

import argparse
import sys
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax, random

EPOCHS = MINIBATCHES = 4
GAMMA, LAMBDA, CLIP, LIMIT = 0.99, 0.95, 0.2, 500


def push(carts, action):
    """One Euler step of Gymnasium's CartPole-v1; carts is (4, envs). Also says which fell."""
    _, speed, angle, spin = carts
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    shove = (20.0 * action - 10.0 + 0.05 * spin**2 * sin) / 1.1
    twist = (9.8 * sin - cos * shove) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    carts = carts + 0.02 * jnp.stack([speed, shove - 0.05 * twist * cos / 1.1, spin, twist])
    return carts, (abs(carts[0]) > 2.4) | (abs(carts[2]) > jnp.pi / 15)


def observe(carts):
    return carts[::2].T


def convolutions(image):
    """As recurl's `CNN` has them: each one's channels, side, stride and padding."""
    side = min(image[:2])
    if side >= 36:
        return [(32, 8, 4, (0, (36 - side) % 8)), (64, 4, 2, (0, 0)), (64, 3, 1, (0, 0))]
    return [(16, 3, 2 if side >= 16 else 1, (1, 1)), (32, 3, 2, (1, 1))]


def convolved(layers, pictures):
    """Bytes [..., H, W, C] -> features [..., D]."""
    x, layout = (pictures.reshape(-1, *pictures.shape[-3:]) - 127.5) / 74, ("NHWC", "HWIO", "NHWC")
    for (kernel, bias), (*_, stride, padding) in zip(
        layers, convolutions(x.shape[1:]), strict=True
    ):
        x = lax.conv_general_dilated(
            x, kernel, [stride] * 2, [padding] * 2, dimension_numbers=layout
        )
        x = jax.nn.relu(x + bias)
    return x.reshape(*pictures.shape[:-3], -1)


def new_weights(rng, width, image):
    def matrix(gain, rows, columns):
        u, _, v = np.linalg.svd(rng.normal(size=(rows, columns)), full_matrices=False)
        return gain * u @ v

    layers, channels = [], image[2] if image else 0
    for after, side, *_ in convolutions(image) if image else ():
        kernel = matrix(2**0.5, side * side * channels, after).reshape(side, side, channels, after)
        layers, channels = [*layers, (kernel, np.zeros(after))], after
    size = convolved(jax.device_put(layers), jnp.zeros(image)).size if image else 2
    return {
        "convolutions": layers,
        "encoder": (matrix(2**0.5, size, width), np.zeros(width)),
        "input": (matrix(1, width, 4 * width), np.zeros(4 * width)),
        "recurrent": matrix(1, width, 4 * width),
        "heads": (np.hstack([matrix(0.01, width, 2), matrix(1, width, 1)]), np.zeros(3)),
    }


def linear(layer, x):
    """On rows, so that XLA sees a plain matrix product in both directions."""
    return (x.reshape(-1, x.shape[-1]) @ layer[0] + layer[1]).reshape(*x.shape[:-1], -1)


def project(weights, observations):
    if layers := weights["convolutions"]:
        observations = convolved(layers, observations)
    return linear(weights["input"], jax.nn.relu(linear(weights["encoder"], observations)))


def heads(weights, h):
    out = linear(weights["heads"], h)
    return jax.nn.log_softmax(out[..., :2]), out[..., 2]


def sigmoid(x):
    return 0.5 + 0.5 * jnp.tanh(0.5 * x)


def gate(z, c):
    i, f, g, o = jnp.split(z, 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    return sigmoid(o) * jnp.tanh(c), c


def cell(recurrent, state, step):
    """`keep` is 0 where an episode starts. Also returns what the backward pass needs."""
    projected, keep = step
    h, c = state[0] * keep, state[1] * keep
    z = projected + h @ recurrent
    state = gate(z, c)
    return state, (state[0], z, c)


def plain_lstm(unroll, recurrent, projected, keep, state):
    return lax.scan(partial(cell, recurrent), state, (projected, keep), unroll=unroll)[1][0]


def _forward(unroll, recurrent, projected, keep, state):
    _, (h, z, c) = lax.scan(partial(cell, recurrent), state, (projected, keep), unroll=unroll)
    return h, (recurrent, keep, state[0], h, z, c)


def _backward(unroll, saved, d_out):
    recurrent, keep, h0, h, z, c = saved
    transposed = lax.optimization_barrier(recurrent.T)

    def back(d_state, step):
        d_h, keep, z, c = step
        d_z, d_c = jax.vjp(gate, z, c)[1]((d_state[0] + d_h, d_state[1]))
        return (d_z @ transposed * keep, d_c * keep), d_z

    zero = jnp.zeros_like(h0)
    d_state, d_z = lax.scan(back, (zero, zero), (d_out, keep, z, c), reverse=True, unroll=unroll)
    before = (jnp.concatenate([h0[None], h[:-1]]) * keep).reshape(-1, h.shape[-1])
    return before.T @ d_z.reshape(len(before), -1), d_z, None, d_state


hoisted_lstm = jax.custom_vjp(plain_lstm, nondiff_argnums=(0,))
hoisted_lstm.defvjp(_forward, _backward)


def trainer(envs, rollout, width, lstm, rate, seed, image=None):
    """The first state of a run, and the function that makes one rollout and its update."""
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate, eps=1e-5))
    pictures = image and random.bits(random.key(seed), (8, *image), jnp.uint8)

    def look(weights, scales, world):
        carts, age, _, state = world
        seen = pictures[age % 8] if image else (observe(carts) - scales[0][:2]) / scales[1][:2]
        keep = (age > 0).astype(jnp.float32)[:, None]
        state, _ = cell(weights["recurrent"], state, (project(weights, seen), keep))
        return seen, keep, state, *heads(weights, state[0])

    def act(weights, scales, world, chance):
        """`chance` is (5, envs): a uniform number for the action, and four for a new cart."""
        seen, keep, state, log_probs, value = look(weights, scales, world)
        action = chance[0] < jnp.exp(log_probs[:, 1])
        log_prob = jnp.where(action, log_probs[:, 1], log_probs[:, 0])
        (carts, fell), age = push(world[0], action), world[1] + 1
        done, earned = fell | (age >= LIMIT), GAMMA * world[2] + 1
        raw = jnp.stack([world[0][0], world[0][2], earned])
        world = jnp.where(done, 0.1 * chance[1:] - 0.05, carts), age * ~done, earned * ~done, state
        return world, (seen, keep, action, log_prob, value, done, age * done, raw)

    def look_back(reward, later, step):
        (advantage, following), (value, done) = later, step
        advantage = reward - value + GAMMA * ~done * (following + LAMBDA * advantage)
        return (advantage, value), advantage

    def loss(weights, state, seen, keep, action, old_log_prob, advantage, target):
        memory = lstm(weights["recurrent"], project(weights, seen), keep, state)
        log_probs, value = heads(weights, memory)
        ratio = jnp.exp(jnp.where(action, log_probs[..., 1], log_probs[..., 0]) - old_log_prob)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
        return (0.5 * (value - target) ** 2 - gain).mean()

    def update(run):
        weights, adam, world, (count, mean, square), key = run
        a, b, key = random.split(key, 3)
        state, scales = world[3], (mean, jnp.sqrt(square - mean**2 + 1e-8))
        chance = random.uniform(a, (rollout, 5, envs))
        world, rows = lax.scan(partial(act, weights, scales), world, chance)
        *batch, value, done, returns, raw = rows
        mean += (raw.mean((0, 2)) - mean) / (count + 1)
        square += ((raw**2).mean((0, 2)) - square) / (count + 1)
        reward = lax.rsqrt(square[2] - mean[2] ** 2 + 1e-8)
        last = jnp.zeros(envs), look(weights, scales, world)[-1]
        advantage = lax.scan(partial(look_back, reward), last, (value, done), reverse=True)[1]
        batch += advantage, advantage + value

        def descend(learner, rows):
            weights, adam = learner
            part = [field[:, rows] for field in batch]
            gradient = jax.grad(loss)(weights, (state[0][rows], state[1][rows]), *part)
            change, adam = optimizer.update(gradient, adam)
            return (optax.apply_updates(weights, change), adam), None

        orders = random.uniform(b, (EPOCHS, envs)).argsort().reshape(EPOCHS * MINIBATCHES, -1)
        learner, _ = lax.scan(descend, (weights, adam), orders)
        return (*learner, world, (count + 1, mean, square), key), (returns.sum(), done.sum())

    rng, zero = np.random.default_rng(seed), np.zeros((envs, width))
    weights = jax.device_put(new_weights(rng, width, image))
    world = rng.uniform(-0.05, 0.05, (4, envs)), np.zeros(envs, int), np.zeros(envs), (zero, zero)
    world, moments = jax.device_put((world, (np.int32(0), np.zeros(3), np.ones(3))))
    return (weights, jax.jit(optimizer.init)(weights), world, moments, random.key(seed)), update


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "envs", "rollout", "hidden":
        parser.add_argument(name, type=int)
    parser.add_argument("--autodiff", action="store_true")
    parser.add_argument("--image", type=int, nargs=3)
    args = parser.parse_args()
    image = args.image and sorted(args.image, reverse=True)  # square, with its channels last
    lstm = partial(plain_lstm if args.autodiff else hoisted_lstm, 1)
    run, update = trainer(
        args.envs, args.rollout, args.hidden, lstm, rate=3e-4, seed=0, image=image
    )
    update = jax.jit(update).lower(run).compile()
    for line in sys.stdin:
        start, steps = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < float(line):
            run, _ = jax.block_until_ready(update(run))
            steps += args.envs * args.rollout
        print(steps / seconds, flush=True)


if __name__ == "__main__":
    main()
