import copy
import functools
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

import recurl
from recurl.networks.encoders import CNN
from recurl.ops import network
from recurl.ops.cpu import threads
from tests.objectives.helpers import assert_kernel_equals_definition
from tests.probes import collect

SHAPES = [(10, 10, 4), (3, 9, 13), (17, 20), (8, 8, 16), (37, 42, 3), (4, 36, 44), (2, 16, 18, 3)]
SMALL = dict(core="gru", hidden_size=8, num_envs=3, rollout_length=5, workers=0, seed=0, cnn=True)


def by_kernel(cnn, x, start=0):
    def describe(module, program, at):
        program.output("y", module.from_columns(program, at, start, x.shape[1] - start))

    return network.require(describe, [cnn], x)(x, {}, {}, None)[0]["y"]


def a_cnn(shape, *layers):
    """On whole numbers it computes without rounding, so no ReLU is on the edge by chance."""
    torch.manual_seed(0)
    cnn = CNN(shape)
    cnn.layers = nn.Sequential(*layers) if layers else cnn.layers
    for weight in cnn.parameters():
        weight.data = torch.randint(-2, 3, weight.shape) / 16
    return cnn


def images(rows, size):
    return torch.randint(-3, 4, (rows, size)).float().requires_grad_()


def assert_equals_float64(cnn, rows, start=0):
    x = images(rows, start + math.prod(cnn.shape))
    exact, d_y = copy.deepcopy(cnn).double(), torch.randn(rows, cnn.output_size)
    outputs = by_kernel(cnn, x, start), exact(x[:, start:].double().view(rows, *cnn.shape))
    ours, theirs = (
        [y, *torch.autograd.grad(y, [x, *module.parameters()], d_y.to(y.dtype))]
        for y, module in zip(outputs, (cnn, exact), strict=True)
    )
    for found, expected in zip(ours, theirs, strict=True):
        size = float(expected.detach().abs().max())
        torch.testing.assert_close(found, expected.float(), atol=1e-5 * size, rtol=0)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("rows", "start"), [(1, 0), (14, 5)])
def test_outputs_and_gradients_equal_pytorchs(shape, rows, start):
    assert_equals_float64(a_cnn(shape), rows, start)


def test_layers_of_other_sizes():
    layers = nn.Conv2d(5, 48, (2, 3), (1, 2), (0, 2)), nn.Conv2d(48, 16, (3, 1), (3, 1)), nn.ReLU()
    cnn = a_cnn((5, 12, 11), *layers)
    cnn.output_size = 16 * 3 * 7
    assert_equals_float64(cnn, 9)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(4, 16, 3, dilation=2),
        nn.Conv2d(4, 16, 3, groups=2),
        nn.Conv2d(4, 16, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(4, 16, 3, padding="same"),
        nn.Conv2d(4, 16, 3, bias=False),
        nn.Conv2d(4, 8, 3),
        nn.Conv2d(5, 16, 3),
        nn.Conv2d(3, 16, 3),
        nn.MaxPool2d(2),
    ],
)
def test_what_the_kernel_does_not_compute_is_left_to_pytorch(layer):
    cnn = a_cnn((10, 10, 4))
    cnn.layers[0] = layer
    with pytest.raises(network.NotFusable):
        by_kernel(cnn, torch.zeros(2, 400))


def test_a_second_derivative():
    cnn, x = a_cnn((8, 8, 3)), images(2, 192)
    results = []
    for y in by_kernel(cnn, x), cnn(x.view(2, 8, 8, 3)):
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), [*cnn.parameters()]))
    torch.testing.assert_close(*results, atol=1e-2, rtol=1e-3)


def test_the_help_of_idle_threads_changes_nothing():
    cnn, x, results = a_cnn((36, 36, 3)), torch.randn(30, 36 * 36 * 3), []
    torch.set_num_threads(1)
    try:
        for threads.board[0] in 0, 5:
            y = by_kernel(cnn, x)
            results.append([y, *torch.autograd.grad(y.square().sum(), [*cnn.parameters()])])
    finally:
        threads.board[0] = 0
    torch.testing.assert_close(*results, atol=0, rtol=0)


class Shows(gym.Env):
    def __init__(self, space, action=None):
        self.observation_space, self.action_space = copy.deepcopy(space), action or Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(99)))
        return self.observation_space.sample(), {}

    def step(self, action):
        reward, end = self.np_random.random(2)
        return self.observation_space.sample(), reward, end < 0.2, False, {}


BYTES, FLOATS = Box(0, 255, (9, 11, 3), np.uint8), Box(0, 1, (2, 8, 8), np.float32)


@pytest.mark.parametrize(
    ("space", "settings"),
    [
        (BYTES, {}),
        (BYTES, {"normalize_observations": False, "core": "none"}),
        (Box(0, 1, (10, 10, 4), bool), {"shared_core": False}),
        (Dict(a=FLOATS, b=Box(-1, 1, (3,)), c=BYTES), {"prev_action": True}),
    ],
)
def test_an_agent_acts_and_learns_in_kernels_as_in_pytorch(space, settings):
    agent = recurl.PPO(functools.partial(Shows, space), **SMALL | settings).learn(1)
    assert "PyTorch" not in agent.backend
    assert "Python" not in agent.backend
    rollout = collect(agent)
    batch = next(agent.sequences_with_targets(rollout).minibatches(2, 1, agent.rng))
    assert_kernel_equals_definition(agent, batch, 1e-4)
    for part in agent.network.parts.values():
        part.encoder.cnns[0].layers[0].register_forward_hook(lambda *_: None)
    assert "part by part, as Conv2d has a hook" in agent.backend
    values = agent.unroll(agent.network, rollout)["value"][~rollout.padding]
    torch.testing.assert_close(rollout.extras["value"][~rollout.padding], values, atol=1e-5, rtol=0)


def test_sac_learns_from_images_in_its_kernel():
    env = functools.partial(Shows, BYTES, Box(-1, 1, (2,)))
    agent = recurl.SAC(
        env, hidden_size=8, num_envs=2, learning_starts=40, batch_size=3, cnn=True, seed=0
    )
    agent.learn(200)
    assert agent.backend.endswith("loss: compiled")
