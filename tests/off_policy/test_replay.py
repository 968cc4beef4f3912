"""Replay against an env whose observations say exactly where in the stream they belong."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

import recurl
from recurl import RecurlError
from recurl.cores import Core
from recurl.storage import trees
from tests.envs import CueRecall
from tests.forms import FORMS
from tests.off_policy.helpers import QUICK, cue_task, off_policy, sample, scripted, summing
from tests.probes import MODES, collect, same, vector, weights


class Labelled(gym.Env):
    """Observes (env, episode, time), and pays 100 episode + time. Odd episodes are truncated."""

    observation_space, action_space = Box(0, 9999, (3,), np.int16), Discrete(2)

    def __init__(self, name, length):
        self.name, self.length, self.episode = name, length, -1

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return np.int16([self.name, self.episode, 0]), {}

    def step(self, action):
        self.time += 1
        ended, odd = self.time == self.length, self.episode % 2 == 1
        observation = np.int16([self.name, self.episode, self.time])
        return observation, 100 * self.episode + self.time - 1, ended and not odd, ended and odd, {}


class Clock(Core):
    """Its state is the label of the row that it expects next."""

    def initial_state(self, batch):
        return {"next": torch.zeros(batch, 3)}

    def step(self, x, state):
        return x, {"next": x + torch.tensor([0, 0, 1])}


def labelled_agent(algorithm, lengths, mode=MODES[0], **keywords):
    env = vector(mode, *(lambda pair=pair: Labelled(*pair) for pair in enumerate(lengths)))
    return summing(algorithm, env, Clock(), **keywords)


def check(batch, lengths):
    """Every row that is learned from is what the env gave, and is followed by what came next."""
    label, valid = batch.inputs["obs"], batch.valid
    env, episode, time = label.long().unbind(-1)
    last = time == torch.tensor(lengths)[env] - 1
    assert label.dtype == torch.int16
    assert not valid[-1].any()
    assert not (valid & batch.padding).any()
    assert (label.roll(-1, 0) - label == torch.tensor([0, 0, 1]))[valid].all()
    assert (batch.first == (time == 0)).all()
    assert (batch.reward == 100 * episode + time)[valid].all()
    assert (batch.terminated == (last & (episode % 2 == 0)))[valid].all()
    assert (batch.truncated == (last & (episode % 2 == 1)))[valid].all()
    if batch.states:
        matters = (valid & (batch.first.cumsum(0) == 0)).any(0)
        assert (batch.state["next"] == label[0])[matters].all()
    return set(map(tuple, label[valid].tolist()))


@settings(max_examples=80)
@given(
    algorithm=st.sampled_from([recurl.DRQN, recurl.R2D2]),
    lengths=st.lists(st.sampled_from([1, 2, 3, 7, 90]), min_size=1, max_size=3),
    mode=st.sampled_from(MODES),
    restart=st.integers(1, 8),
    options=st.fixed_dictionaries(
        {
            "buffer_size": st.integers(1, 60),
            "rollout_length": st.sampled_from([1, 3, 7, 25]),
            "bptt_length": st.integers(1, 9),
            "burn_in": st.integers(0, 5),
            "stored_state": st.booleans(),
        }
    ),
    whole_episodes=st.booleans(),
)
def test_samples_are_pieces_of_the_stream(
    algorithm, lengths, mode, restart, options, whole_episodes
):
    if whole_episodes and algorithm is recurl.DRQN:
        options["bptt_length"] = None
    agent = labelled_agent(algorithm, lengths, mode, **options)
    for update in range(8):
        if update == restart:
            agent.collector.position = None  # as after Ctrl-C
        agent.replay.add(collect(agent))
        check(sample(agent, 50), lengths)


@pytest.mark.parametrize(
    ("algorithm", "bptt_length"), [(recurl.DRQN, 4), (recurl.DRQN, None), (recurl.R2D2, 4)]
)
def test_every_step_is_drawn_until_it_is_overwritten(algorithm, bptt_length):
    options = {"buffer_size": 60, "bptt_length": bptt_length, "burn_in": 3, "rollout_length": 10}
    agent = labelled_agent(algorithm, [4, 1000], **options)
    steps = [(0, t // 5, t % 5, t) for t in range(50) if t % 5 < 4]
    steps += [(1, 0, t, t) for t in range(50)]

    def between(start, stop):
        return {step[:3] for step in steps if start <= step[3] < stop}

    for _ in range(2):
        agent.replay.add(collect(agent))
    assert check(sample(agent, 2000), [4, 1000]) == between(0, 20)
    for _ in range(3):
        agent.replay.add(collect(agent))
    assert between(24, 50) <= check(sample(agent, 2000), [4, 1000]) <= between(20, 50)


def test_whole_episodes_are_whole():
    agent = labelled_agent(recurl.DRQN, [2, 5], bptt_length=None, rollout_length=12).learn(1)
    batch = sample(agent)
    assert batch.first[0].all()
    assert set(batch.valid.sum(0).tolist()) == {2, 5}


def test_a_rollout_that_went_missing_is_not_bridged():
    agent = summing(recurl.DRQN, scripted(recurl.DRQN, range(100)), rollout_length=3)
    for keep in (True, False, True):
        rollout = collect(agent)
        if keep:
            agent.replay.add(rollout)
    batch = sample(agent)
    x = batch.inputs["obs"][..., 0]
    assert (x.roll(-1, 0) == x + 1)[batch.valid].all()
    assert batch.first[x == 6].all()


def test_windows_are_drawn_by_priority_and_new_ones_get_the_highest():
    options = {"bptt_length": 1, "rollout_length": 3, "priority_exponent": 0.5}
    agent = summing(recurl.R2D2, scripted(recurl.R2D2, range(100)), **options).learn(3)
    batch = sample(agent)
    agent.replay.prioritize(
        batch, torch.tensor([1.0, 4.0, 16.0])[batch.inputs["obs"][0, :, 0].long()]
    )
    agent.learn(3)

    batch, mass = sample(agent, 20_000), torch.tensor([1.0, 2, 4, 4, 4, 4])
    drawn = batch.inputs["obs"][0, :, 0].long()
    torch.testing.assert_close(drawn.bincount() / 20_000, mass / mass.sum(), atol=0.01, rtol=0)
    torch.testing.assert_close(batch.extras["rarity"][0], 1 / mass[drawn])


@pytest.mark.parametrize("recency", [0, 1, 3])
@pytest.mark.parametrize("rollouts", [1, 3])  # the third has overwritten the first
@pytest.mark.parametrize(
    ("algorithm", "bptt_length"), [(recurl.DRQN, 2), (recurl.DRQN, None), (recurl.R2D2, 2)]
)
def test_recency_favours_each_envs_newest_steps(algorithm, bptt_length, rollouts, recency):
    options = {"buffer_size": 800, "rollout_length": 400, "burn_in": 0, "recency": recency}
    agent = labelled_agent(algorithm, [3, 1], bptt_length=bptt_length, **options)
    for _ in range(rollouts):
        agent.replay.add(collect(agent))
    env, episode, _ = sample(agent, 20_000).inputs["obs"][0].T
    for own, episodes in [(env == 0, 100), (env == 1, 200)]:
        age = episodes * rollouts - episode[own]
        assert age.max() >= episodes - 1
        newest_quarter = (age <= episodes / 4).float().mean()
        assert newest_quarter == pytest.approx(0.25 ** (1 / (1 + recency)), abs=0.025)


def test_observations_are_stored_once_and_states_only_at_window_starts():
    task = cue_task(recurl.R2D2, **FORMS["channels last"])
    agent = recurl.R2D2(task, core="gru", buffer_size=800, learning_starts=10**9).learn(1000)
    saved = agent.replay.state_dict()
    assert saved["ring"]["arrays"]["obs"].nbytes == (800 + 8) * 16 * 12 * 3
    assert saved["states"]["h"].shape[:2].numel() < 800 / 10


@off_policy
@pytest.mark.parametrize("buffer_size", [60, 10_000])
def test_training_goes_on_exactly_from_a_saved_replay(algorithm, buffer_size, tmp_path):
    def trained():
        options = QUICK | {"core": "gru", "num_envs": 2, "buffer_size": buffer_size, "burn_in": 2}
        return algorithm(cue_task(algorithm), **options).learn(100)

    alone, restored = trained(), trained()
    trees.write(tmp_path / "replay.json", restored.replay.state_dict())
    restored.replay = restored.make_replay()
    restored.replay.load_state_dict(trees.read(tmp_path / "replay.json"))
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 20_000  # the filled part
    assert same(weights(alone.learn(60)), weights(restored.learn(60)))


@off_policy
def test_a_saved_agent_has_no_replay_and_refills_it_before_it_learns(algorithm, tmp_path):
    task = cue_task(algorithm)
    algorithm(task, **QUICK | {"learning_starts": 150}).learn(200).save(tmp_path)
    agent = recurl.load(tmp_path, env=task)
    before = agent.gradient_steps.item()
    assert agent.replay.transitions == 0
    assert agent.learn(1).gradient_steps == before > 0
    assert agent.learn(1).gradient_steps > before


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("buffer_size", r"replay of 1,000,000,000,000 steps needs about [\d,.]+ GiB"),
        ("batch_size", "batch of"),
    ],
)
@pytest.mark.parametrize("algorithm", [recurl.DRQN, recurl.R2D2])
def test_what_cannot_fit_is_refused_at_the_start(algorithm, setting, complaint):
    with pytest.raises(RecurlError, match=complaint):
        algorithm(CueRecall, **{setting: 10**12})
