import copy

import pytest
import torch
from torch import nn

import recurl
from recurl.agents.averaging import WeightAverage
from tests.off_policy.helpers import QUICK, cue_task, off_policy
from tests.probes import same, weights


def one_weight(value=0.0):
    return nn.ParameterDict({"w": torch.tensor([value])})


def add(average, network, amount, fresh=1, steps=10**6, span=4):
    """Returns the weight that the update began with, and the one that acts after it."""
    with average.training(network, fresh, steps, span):
        began = network["w"].item()
        network["w"].data += amount
    return began, network["w"].item()


def test_training_goes_on_from_its_own_weights_while_the_average_acts():
    average, network = WeightAverage(), one_weight()
    assert [add(average, network, x) for x in (16, 4, 0)] == [(0, 4), (16, 8), (20, 11)]


@pytest.mark.parametrize(
    ("given", "acts"),
    [({"steps": 60}, 8), ({"steps": 0}, 16), ({"span": 0}, 16), ({"fresh": 3}, 12)],
)
def test_the_span_is_at_most_a_thirtieth_of_the_steps(given, acts):
    assert add(WeightAverage(), one_weight(), 16, **given) == (0, acts)


def test_an_edit_between_updates_stays_and_a_frozen_weight_stands_still():
    average, network = WeightAverage(), one_weight()
    add(average, network, 16)
    network["w"].data += 100
    assert add(average, network, 16) == (104, 108)
    network.requires_grad_(False)
    assert add(average, network, 0) == (108, 108)


def test_a_decay_between_updates_keeps_what_was_learned():
    average, network = WeightAverage(), one_weight()
    add(average, network, 16)
    network["w"].data *= 0.75  # from 4 to 3
    assert add(average, network, 0) == (15, 6)


def test_an_interrupted_update_leaves_the_average_and_a_checkpoint_goes_on():
    average, network, restored = WeightAverage(), one_weight(), WeightAverage()
    with pytest.raises(KeyboardInterrupt), average.training(network, 1, 10**6, 4):  # noqa: PT012
        network["w"].data += 16
        raise KeyboardInterrupt
    assert network["w"].item() == 4
    restored.load_state_dict(average.state_dict())
    assert add(restored, network, 4) == (16, 8)


def test_sac_acts_with_the_average_of_what_it_would_have_learned():
    plain, averaged = (
        recurl.SAC(cue_task(recurl.SAC), **QUICK, averaging_steps=span) for span in (0, 4000)
    )
    before = [weight.clone() for weight in plain.network.parameters()]
    for agent in plain, averaged:
        agent.steps = 10**6
        agent.learn(1)
    assert same(weights(plain.critic), weights(averaged.critic))
    assert not same(weights(plain.network), weights(averaged.network))
    share = (plain.steps - 10**6) / 4000
    expected = [x.lerp(y, share) for x, y in zip(before, plain.network.parameters(), strict=True)]
    torch.testing.assert_close([*averaged.network.parameters()], expected, atol=1e-7, rtol=1e-6)


@off_policy
def test_loading_a_state_undoes_all_training(algorithm):
    agent = algorithm(cue_task(algorithm), **QUICK, averaging_steps=4000)
    agent.steps = 10**6
    state, before = copy.deepcopy(agent.state()), weights(agent.network)
    agent.learn(1).load_state(state)
    agent.learn_from = lambda batch: None
    agent.learn(1)
    assert all(torch.equal(x, before[name]) for name, x in agent.network.named_parameters())


def test_max_kl_holds_back_the_trained_weights():
    agents = [
        recurl.SAC(cue_task(recurl.SAC), **QUICK, max_kl=1e-4, averaging_steps=span)
        for span in (0, 4000)
    ]
    for agent in agents:
        agent.steps = 10**6
        agent.learn(200)
    assert same(*map(weights, agents))
