"""What each core costs, and how far back it can see before any training. One layer, one thread.

python -m benchmarks.long_memory_cost
"""

import torch

import recurl
from benchmarks.unroll import median_seconds
from recurl.cores.build import BUILT_IN

T, B, H = 256, 16, 64
LONGEST = 4000


def span(core):
    """The oldest input whose gradient is at least a thousandth of the newest one's, on noise."""
    x = torch.randn(LONGEST, 4, H, requires_grad=True)
    last = core.unroll(x, core.initial_state(4), torch.zeros(LONGEST, 4))[0][-1]
    (gradient,) = torch.autograd.grad(last, x, torch.randn_like(last))
    sizes = gradient.norm(dim=(1, 2)).flip(0)
    return int((sizes >= 1e-3 * sizes[0]).nonzero().max()) + 1


def microseconds(name, core):
    """For each step of one env: the core's forward and backward, and a whole policy's step."""
    x, d_outputs = torch.randn(T, B, H, requires_grad=True), torch.randn(T, B, H)
    first, observations = torch.zeros(T, B, dtype=torch.bool), torch.randn(T, B, 4).numpy()
    policy = recurl.PPO("CartPole-v1", core=name, hidden_size=H, head_sizes=()).policy()

    def learn():
        core.unroll(x, core.initial_state(B), first)[0].backward(d_outputs)

    def act():
        state = policy.initial_state(B)
        for obs, first_t in zip(observations, first.numpy(), strict=True):
            _, state = policy.read({"obs": obs}, state, first_t)

    return [1e6 * seconds / (T * B) for seconds in median_seconds([learn, act], budget=0.5)]


def main():
    torch.set_num_threads(1)
    print("| Core | Untrained span | Weights | State | Learning, µs | Acting, µs |")
    print("|---|---|---|---|---|---|")
    for name in ("rnn", "gru", "lstm", "mingru", "lru", "transformer", "delta", "mixed"):
        torch.manual_seed(0)
        core = BUILT_IN[name](H, H)
        weights = sum(parameter.numel() for parameter in core.parameters())
        state = sum(part.numel() for part in core.initial_state(1).values())
        steps = span(core)
        learning, acting = microseconds(name, core)
        print(f"| {name} | {steps:,} | {weights:,} | {state:,} | {learning:.1f} | {acting:.1f} |")


if __name__ == "__main__":
    main()
