import gymnasium as gym
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import recurl
from tests.envs import CueRecall
from tests.objectives.helpers import assert_kernel_equals_definition, in_pytorch, shaken
from tests.probes import weights


class Arm(CueRecall):
    """Actions of any size, and episodes that end in both ways."""

    def __init__(self, entries):
        super().__init__(3)
        self.action_space = gym.spaces.Box(-1, 1, (entries,))

    def step(self, action):
        observation, *_ = self.reset()
        ends = self.np_random.random(2) < 0.1
        return observation, float(action.sum()), *map(bool, ends), {}


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from(["gru", "lstm", "mingru", "none"]),
    st.sampled_from([1, 6, 17]),
    st.sampled_from([None, 1, 9]),
    st.sampled_from([0, 3]),
    st.integers(1, 4),
    st.sampled_from([(), (5, 7)]),
    st.sampled_from([1, 40]),
    st.booleans(),
    st.fixed_dictionaries(
        {
            "trace_lambda": st.sampled_from([0.8, None]),
            "short_length": st.sampled_from([2, None]),
            **dict.fromkeys(("shared_core", "critic_layer_norm", "backup_entropy"), st.booleans()),
            **dict.fromkeys(("skip_connection", "observation_change"), st.booleans()),
            "center_entropy": st.booleans(),
            "pessimism": st.sampled_from([0, 0.3, 1]),
        }
    ),
)
def test_the_kernel_has_autograds_gradient(
    core, entries, length, burn_in, n, sizes, batch, is_learned, design
):
    torch.manual_seed(0)
    window = {"bptt_length": length, "burn_in": burn_in, "n_step": n, "batch_size": batch}
    layers = {"core": core, "hidden_size": 11, "critic_sizes": sizes, "prev_action": True}
    layers |= {"learn_initial_state": is_learned, "head_sizes": (9,), **design}
    agent = recurl.SAC(
        lambda: Arm(entries), learning_starts=999, gamma=0.9, seed=0, **window, **layers
    )
    sample = shaken(agent.learn(200)).replay.sample(batch, agent.rng)
    agent.network.heads["action"][-1].bias.data[entries:] += 4 * torch.randn(entries)  # clamps some
    assert_kernel_equals_definition(agent, sample, 2e-4)


def test_whole_updates_equal_the_definitions():
    given = {"learning_starts": 1, "num_envs": 4, "bptt_length": 5, "seed": 0}
    agents = [cls(lambda: Arm(2), **given) for cls in (recurl.SAC, in_pytorch(recurl.SAC))]
    ours, theirs = (next(agent.updates(1)) for agent in agents)
    assert ["loss: compiled" in agent.backend for agent in agents] == [True, False]
    assert list(ours) == list(theirs)
    assert agents[0].gradient_steps > 2
    assert ours == pytest.approx(theirs, rel=1e-2, abs=1e-4)
    torch.testing.assert_close(*map(weights, agents), atol=5e-4, rtol=0)


def test_returns_of_ones_own_are_learned_and_a_term_without_an_optimiser_is_refused():
    class Constant(recurl.SAC):
        def returns(self, batch, value, bonus=None):
            return 0 * super().returns(batch, value, bonus) + 50

    class Added(recurl.SAC):
        def losses(self, batch):
            return super().losses(batch) | {"more": batch.reward}

    given = {"learning_starts": 1, "num_envs": 2, "bptt_length": 2, "train_every": 32, "seed": 0}
    metrics = next(Constant(lambda: Arm(1), **given | {"train_every": 8}).updates(1))
    assert metrics["critic_loss"] == pytest.approx(50**2, rel=0.1)
    with pytest.raises(recurl.RecurlError, match="takes the term 'more'"):
        Added(lambda: Arm(1), **given).learn(100)


def test_a_term_that_is_read_too_late_refuses_to_be_learned_from():
    agent = recurl.SAC(lambda: Arm(2), learning_starts=999, seed=0).learn(200)
    batch = agent.replay.sample(4, agent.rng)
    losses = agent.losses(batch)
    agent.optimize(losses.only("actor"), batch.valid)
    with pytest.raises(recurl.RecurlError, match="read after optimize"):
        agent.optimize({"critic": 2 * losses["critic"]}, batch.valid, agent.critic_optimizer)
