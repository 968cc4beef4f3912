import torch
from hypothesis import strategies as st

from recurl.losses import masked_mean
from recurl.settings.common import CORES

NETWORKS = st.fixed_dictionaries(
    {
        "core": st.sampled_from(CORES),
        "hidden_size": st.sampled_from([5, 16, 20]),
        "num_layers": st.integers(1, 2),
        "attention_window": st.just(4),
        "head_sizes": st.sampled_from([(), (7,)]),
        "learn_initial_state": st.booleans(),
        "prev_action": st.booleans(),
        "prev_reward": st.booleans(),
        "normalize_observations": st.just(True),
        "num_envs": st.sampled_from([1, 5, 70]),
        "rollout_length": st.sampled_from([1, 7, 19]),
        "bptt_length": st.sampled_from([1, 4, 32]),
        "seed": st.integers(0, 99),
    }
)


def shaken(agent):
    for parameter in agent.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return agent


def assert_kernel_equals_definition(agent, batch, tolerance):
    """In the gradient, in the terms at each valid step, and in the metrics."""
    torch.manual_seed(1)
    agent.tracker.report()
    agent.zero_grad()
    losses = agent.losses(batch)
    agent._reduce(losses, batch.valid).backward()
    assert "loss: compiled" in agent.backend
    metrics = agent.tracker.report()

    torch.manual_seed(1)
    terms = dict(agent.losses(batch))
    means = {f"{name}_loss": masked_mean(term, batch.valid) for name, term in terms.items()}
    weights = [weight for weight in agent.parameters() if weight.requires_grad]
    expected = torch.autograd.grad(sum(means.values()), weights, materialize_grads=True)
    size = max(gradient.abs().max() for gradient in expected)
    for weight, wanted in zip(weights, expected, strict=True):
        found = torch.zeros_like(weight) if weight.grad is None else weight.grad
        torch.testing.assert_close(found, wanted, atol=tolerance * size + 1e-7, rtol=0)
    for name, term in terms.items():
        found, wanted = losses[name][batch.valid], term[batch.valid]
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=2e-3)
    logged = agent.tracker.report() | {name: mean.item() for name, mean in means.items()}
    torch.testing.assert_close(metrics, logged, atol=1e-4, rtol=1e-3)


def in_pytorch(algorithm):
    """The same algorithm, which reads each term, and so runs the definition."""
    return type("Reading", (algorithm,), {"losses": lambda s, b: dict(algorithm.losses(s, b))})
