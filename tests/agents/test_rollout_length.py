"""Sequences that lengthen to span an episode, and the preset that relies on them."""

import dataclasses
import itertools

import pytest
import torch

import recurl
from recurl import cli
from recurl.tuning.space import default_space
from tests.envs import Scripted

SMALL = dict(core="gru", seed=0, hidden_size=8, epochs=1)
REACH, ENVS = 64, 16  # the defaults with a GRU


def paid_last(*lengths):
    rewards = [[0.0] * (n - 1) + [1.0] for n in lengths]
    return lambda: Scripted(*(range(1, n + 1) for n in lengths), rewards=rewards)


class PaidLastTensors:
    """Ends each episode after `length` steps, and resets within that step."""

    num_envs, num_actions = ENVS, 1

    def __init__(self, length):
        self.length = length

    def reset(self):
        self.time = torch.zeros(ENVS, 1)
        return self.time

    def step(self, actions):
        self.time = (self.time + 1) % self.length
        return self.time, (self.time == 0).float(), self.time == 0, {}


class Watched(recurl.PPO):
    def update(self, rollout):
        self.seen = [*getattr(self, "seen", ()), rollout]
        super().update(rollout)


def rollouts(env, count=16, **settings):
    agent = Watched(env, **SMALL | settings)
    metrics = list(itertools.islice(agent.updates(10**6), count))
    return agent.seen, metrics


def test_episodes_of_one_length_each_get_a_sequence_from_their_first_step():
    seen, metrics = rollouts(paid_last(150))
    assert metrics[0]["sequence_length"] == REACH < metrics[-1]["sequence_length"] == 151
    for rollout in seen[-2:]:
        assert rollout.first[0].all()
        assert rollout.valid.sum(0).tolist() == [150] * ENVS
        assert (rollout.reward[149] == 1).all()


def test_so_do_those_of_a_tensor_env_whose_reset_takes_no_step():
    seen, metrics = rollouts(PaidLastTensors(150), count=7)
    assert metrics[-1]["sequence_length"] == 150
    for rollout in seen[-2:]:
        assert rollout.first[0].all()
        assert (rollout.reward[149] == 1).all()


@pytest.mark.parametrize(("lengths", "span"), [([100], 101), ([30, 100], REACH), ([300], REACH)])
def test_dense_rewards_get_whole_episodes_if_those_are_short_and_in_step(lengths, span):
    episodes = [range(1, n + 1) for n in lengths]
    _, metrics = rollouts(lambda: Scripted(*episodes, rewards=episodes), count=6)
    assert metrics[-1]["sequence_length"] == span


def test_a_trial_counts_as_one_episode():
    seen, metrics = rollouts(paid_last(40), count=6, trial_episodes=2, rollout_growth="always")
    assert metrics[-1]["sequence_length"] == metrics[-1]["length"] + 1 == 81
    assert seen[-1].first[0].all()


def test_no_step_is_lost_or_repeated_while_they_grow():
    seen, metrics = rollouts(paid_last(150))
    (key,) = seen[0].inputs
    played = torch.cat([rollout.inputs[key][:, 0, 0][rollout.valid[:, 0]] for rollout in seen])
    assert played.tolist() == [1 + step % 150 for step in range(metrics[-1]["steps"] // ENVS)]


def test_unequal_episodes_get_twice_their_median():
    _, metrics = rollouts(paid_last(96, 100, 104), count=24)
    assert metrics[-1]["sequence_length"] == 192


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (lambda: Scripted(range(150)), {}),  # it pays at every step
        (paid_last(20), {}),
        (paid_last(150), {"rollout_growth": "none"}),
        (paid_last(150), {"rollout_length": REACH}),
        (paid_last(150), {"bptt_length": 16}),
        (paid_last(150), {"core": "none"}),
    ],
)
def test_they_stay_where_there_is_no_need_or_the_user_chose(env, settings):
    seen, _ = rollouts(env, **settings)
    assert len({len(rollout.valid) for rollout in seen}) == 1


def test_a_length_given_later_holds(tmp_path):
    live = recurl.PPO(paid_last(150), **SMALL).learn(6_000)
    live.save(tmp_path)
    live.settings = dataclasses.replace(live.settings, rollout_length=40)
    for agent in live, recurl.load(tmp_path, env=paid_last(150), rollout_length=40):
        steps = [agent.steps, *(metrics["steps"] for metrics in agent.updates(6_000))]
        assert max(after - before for before, after in itertools.pairwise(steps)) == 40 * ENVS


@pytest.mark.parametrize("change", [{"rollout_length": 40}, {"rollout_growth": "none"}])
def test_so_does_one_given_on_resuming(change, tmp_path):
    grown = recurl.train(recurl.PPO(paid_last(150), **SMALL), tmp_path / "run", 6_000)
    steps = [grown.steps]
    recurl.resume(
        tmp_path / "run",
        env=paid_last(150),
        steps=12_000,
        callback=lambda metrics: steps.append(metrics["steps"]),
        **change,
    )
    longest = max(after - before for before, after in itertools.pairwise(steps))
    assert longest == change.get("rollout_length", REACH) * ENVS


def test_a_run_that_grew_resumes_exactly(tmp_path):
    given = dict(SMALL, preset="memory", core="mixed", hidden_size=16, env_kwargs={"length": 90})
    given["schedule_steps"] = 8_000
    whole = recurl.train(recurl.PPO("recurl/TMaze-v0", **given), tmp_path / "whole", 8_000)
    recurl.train(recurl.PPO("recurl/TMaze-v0", **given), tmp_path / "cut", 5_000)
    resumed = recurl.resume(tmp_path / "cut", steps=8_000)
    assert resumed.rollout_lengths.span == whole.rollout_lengths.span > REACH
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["PPO", "DRQN", "R2D2", "HybridDQN", "SAC"])
def test_the_preset_is_the_same_for_every_env_and_yields_to_the_user(name):
    env = "recurl/PendulumNoVel-v0" if name == "SAC" else "recurl/CartPoleNoVel-v0"
    other = "Pendulum-v1" if name == "SAC" else "CartPole-v1"
    ours, theirs = (getattr(recurl, name)(e, preset="memory", seed=0) for e in (env, other))
    assert ours.settings == theirs.settings
    assert isinstance(ours.policy_network.core, recurl.cores.Mixed)
    changed = getattr(recurl, name)(env, preset="memory", core="lstm", seed=0)
    assert changed.settings == dataclasses.replace(ours.settings, core="lstm")


def test_the_flag_gives_the_preset_and_a_saved_agent_keeps_it(tmp_path):
    flags = ["--preset", "memory", "--steps", "1", "--seed", "0", "--out", str(tmp_path / "run")]
    assert cli.main(["train", "CartPole-v1", "--workers", "0", *flags]) == 0
    expected = recurl.PPO("CartPole-v1", preset="memory", seed=0).settings
    saved = recurl.load(tmp_path / "run").settings
    assert (saved.core, saved.optimizer) == (expected.core, "muon") == ("mixed", "muon")
    with pytest.raises(recurl.RecurlError, match="preset"):
        recurl.load(tmp_path / "run", preset=None)


def test_an_algorithm_without_the_preset_names_those_with_it():
    with pytest.raises(recurl.RecurlError, match="PPO, DRQN"):
        recurl.A2C("CartPole-v1", preset="memory")


def test_none_is_no_preset():
    assert recurl.PPO("CartPole-v1", preset="none").settings.rollout_growth == "sparse"


def test_an_algorithm_of_no_known_family_gets_the_preset():
    class Own(recurl.QLearning):
        def build(self):
            super().build()

    assert isinstance(Own("CartPole-v1", preset="memory").network.core, recurl.cores.Mixed)


def test_a_flags_length_beats_a_configs_growth(tmp_path):
    (tmp_path / "c.json").write_text('{"env": "CartPole-v1", "rollout_growth": "always"}')
    flags = ["--rollout-length", "8", "--steps", "1", "--workers", "0", "--out", f"{tmp_path}/run"]
    assert cli.main(["train", "--config", str(tmp_path / "c.json"), *flags]) == 0
    assert recurl.load(tmp_path / "run").settings.rollout_growth == "none"


def test_a_search_leaves_the_presets_growth_on():
    for preset, is_searched in (None, True), ("memory", False):
        settings = recurl.PPO("CartPole-v1", preset=preset).settings
        assert ("rollout_length" in default_space(settings, 10**6, ())) == is_searched


def test_a_saved_agent_keeps_its_length(tmp_path):
    recurl.PPO(paid_last(150), **SMALL).learn(6_000).save(tmp_path)
    loaded = recurl.load(tmp_path, env=paid_last(150))
    assert -loaded.steps + loaded.learn(1).steps == 150 * ENVS


def test_no_advice_is_given_that_would_turn_the_growth_off(caplog):
    agent = recurl.PPO("MountainCar-v0", **SMALL).learn(450 * ENVS)
    assert agent.settings.rollout_growth == "sparse"
    assert "Episodes last" not in caplog.text
