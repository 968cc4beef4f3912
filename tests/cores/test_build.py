"""Each network has a core of its own, whatever the user's factory returns."""

import functools

import pytest

import recurl
from recurl.cores import GRU, Core
from recurl.networks.network import Network

SEPARATE = {
    "sac": functools.partial(recurl.SAC, "recurl/PendulumNoVel-v0", shared_core=False),
    "ppo": functools.partial(recurl.PPO, "recurl/PendulumNoVel-v0", shared_core=False),
}


class Wrapper(Core):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def initial_state(self, batch):
        return self.inner.initial_state(batch)

    def step(self, x, state):
        return self.inner.step(x, state)


def cores_of(agent):
    return [module.core for module in agent.modules() if isinstance(module, Network)]


@pytest.mark.parametrize("algorithm", SEPARATE)
@pytest.mark.parametrize("wrap", [lambda core: core, Wrapper], ids=["itself", "wrapped"])
def test_a_factory_that_returns_one_instance_does_not_tie_networks(algorithm, wrap):
    only = GRU(8, 8)
    agent = SEPARATE[algorithm](core=lambda *sizes: wrap(only), hidden_size=8, encoder_sizes=8)
    weights = [id(weight) for core in cores_of(agent) for weight in core.parameters()]
    assert len(set(weights)) == len(weights) > len(list(only.parameters()))


def test_new_cores_from_a_factory_are_used_as_they_are():
    made = []
    agent = SEPARATE["ppo"](core=lambda *sizes: made.append(GRU(*sizes)) or made[-1])
    assert cores_of(agent) == made
