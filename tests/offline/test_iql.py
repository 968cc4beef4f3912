"""`IQL`, and the replay algorithms that start from logs."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces

import recurl
from recurl.envs.spaces import Spaces
from recurl.settings.common import CORES
from tests.envs import CueRecall, Scripted
from tests.runs.helpers import assert_same_run, run

SMALL = dict(seed=0, hidden_size=8, head_sizes=8, critic_sizes=8, batch_size=4, minibatches=2)
PLAIN = Spaces(spaces.Box(-9, 9, (1,)), spaces.Discrete(2))


def logs(*lengths, continuous=False):
    """Every observation is another number. The episodes terminate and time out in turn."""
    rng = np.random.default_rng(0)
    return [
        dict(
            observations=rng.normal(size=(n + 1, 1)).astype(np.float32),
            actions=rng.uniform(-1, 1, (n, 1)) if continuous else rng.integers(2, size=n),
            rewards=rng.normal(size=n).astype(np.float32),
            terminal=index % 2 == 0,
        )
        for index, n in enumerate(lengths)
    ]


@pytest.mark.parametrize(
    "core", [c if c == "gru" else pytest.param(c, marks=pytest.mark.slow) for c in CORES]
)
def test_each_target_has_the_memory_of_its_whole_episode(core):
    data, fixed = logs(30, 3, 11), dict(learning_rate=0, normalize_rewards=False, td_lambda=0)
    agent = recurl.IQL(
        PLAIN, data=data, core=core, rollout_length=6, bptt_length=3, **SMALL | fixed
    )
    expected = {}  # by the step's reward: the target, the next value's part in it, and the value
    for episode in data:
        before = torch.tensor([0, *episode["actions"]])[:, None]
        inputs = {"obs": torch.from_numpy(episode["observations"]), "prev_action": before}
        first = torch.arange(len(before)) == 0
        features = agent.preprocessor(inputs, first)
        outputs, _ = agent.network(features, agent.network.initial_state(1), first[:, None])
        values = outputs["value"].ravel().tolist()
        values[-1] *= not episode["terminal"]
        expected |= {r: r + 0.99 * v for r, v in zip(episode["rewards"], values[1:], strict=True)}
    seen, losses = {}, agent.losses

    def noted(batch):
        pairs = (x[batch.valid].numpy() for x in (batch.reward, batch.extras["returns"]))
        seen.update(zip(*pairs, strict=True))
        assert seen == pytest.approx({reward: expected[reward] for reward in seen}, abs=1e-4)
        return losses(batch)

    agent.losses = noted
    agent.learn(150)
    assert len(seen) == len(expected)


@pytest.mark.slow
def test_it_joins_the_better_halves_of_two_episodes():
    """One operator begins well and ends badly. The other does the opposite, for the same return."""
    data = [
        dict(observations=[0, 1], actions=actions, rewards=rewards, terminal=True)
        for actions, rewards in [([1, 1], [1, 0]), ([0, 0], [0, 1])] * 10
    ]
    settings = dict(core="none", prev_action=False, rollout_length=8, expectile=0.9, gamma=1)
    settings |= dict(td_lambda=0)
    agent = recurl.IQL(PLAIN, data=data, **SMALL | settings | dict(critic_sizes=32))
    *_, metrics = agent.updates(6000)
    steps = [agent.inspect([x], deterministic=True) for x in (0, 1)]
    assert [step.action for step in steps] == [1, 0]
    assert [step.value for step in steps] == pytest.approx([1.8, 0.9], abs=0.1)
    assert metrics["validation_accuracy"] == 0.5


@pytest.mark.slow
@pytest.mark.parametrize("continuous", [False, True])
def test_it_audits_clean_and_warm_starts(continuous):
    action = spaces.Box(-1, 1, (1,)) if continuous else PLAIN.action
    data = logs(9, 5, 12, 7, continuous=continuous)
    agent = recurl.IQL(Spaces(PLAIN.observation, action), data=data, rollout_length=7, **SMALL)
    report = recurl.audit(agent.learn(50), updates=6, episodes=6, seconds=600)
    assert report.verdict == "clean", str(report)
    env = functools.partial(Scripted, [1, 2], actions=action)
    for other in recurl.PPO(env, warm_start=agent), recurl.IQL(env, data=data, warm_start=agent):
        ours, theirs = (one.inspect([0.3], deterministic=True) for one in (agent, other))
        assert np.array_equal(ours.memory, theirs.memory)
        assert np.array_equal(ours.action, theirs.action)


@pytest.mark.slow
def test_a_run_on_a_file_needs_no_env_and_resumes_exactly(tmp_path):
    rows = [f"{i // 9};{i % 5},5;{i % 3},25;{i % 7}" for i in range(90)]
    (tmp_path / "logs.csv").write_text("\n".join(["day;x;u;pay", *rows]))
    flags = [f"--{name}={value}" for name, value in SMALL.items()]
    flags += ["--algo=iql", "--data", tmp_path / "logs.csv", "--episode=day", "--reward=pay"]
    flags += ["--observations=x", "--actions=u", "--action-space=0:3", "--rollout-length=5"]
    flags += ["--schedule-steps=100"]
    assert run("train", *flags, "--steps=100", "--out", tmp_path / "whole") == 0
    assert run("train", *flags, "--steps=50", "--out", tmp_path / "cut") == 0
    assert run("resume", tmp_path / "cut", "--steps=100") == 0
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    (tmp_path / "logs.csv").unlink()
    assert run("export", tmp_path / "cut", "--out", tmp_path / "policy.c") == 0
    assert "action[0]: u, from 0 to 3" in (tmp_path / "policy.h").read_text()


@pytest.mark.parametrize("name", ["SAC", "R2D2", pytest.param("HybridDQN", marks=pytest.mark.slow)])
@pytest.mark.parametrize("lengths", [(3, 300, 1, 8, 5), (4,), (700,)])
def test_a_replay_begins_with_every_logged_step_once(name, lengths):
    action = spaces.Box(-1, 1, (1,)) if name == "SAC" else None
    data = logs(*lengths, continuous=name == "SAC")
    settings = dict(num_envs=3, rollout_length=2, hidden_size=4, buffer_size=1200, seed=0)
    settings |= dict(learning_starts=sum(lengths), train_every=6, batch_size=2, prev_action=True)
    env = functools.partial(Scripted, [50, 60, 70], actions=action)
    agent = getattr(recurl, name)(env, data=data, **settings).learn(1)
    assert (agent.steps, agent.replay.transitions) == (6, 6 + sum(lengths))
    assert agent.gradient_steps == 1
    rows = agent.replay.ring.arrays
    env, t = np.nonzero(rows["valid"] & (rows["obs"][..., 0] < 50))
    columns = rows["obs"][env, t, 0], rows["reward"][env, t], rows["obs"][env, t + 1, 0]
    assert sorted(zip(*columns, rows["terminated"][env, t], strict=True)) == sorted(
        (e["observations"][t, 0], r, e["observations"][t + 1, 0], e["terminal"] and t + 1 == n)
        for e, n in zip(data, lengths, strict=True)
        for t, r in enumerate(e["rewards"])
    )


def test_logs_that_a_replay_would_misread_are_refused():
    class Masked(CueRecall):
        def action_masks(self):
            return [1, 1, 0]

    data = [dict(observations=np.zeros((3, 6)), actions=[0, 1], rewards=[0, 1])]
    with pytest.raises(recurl.RecurlError, match="Raise buffer_size above 300"):
        recurl.DRQN(CueRecall, data=data * 100, buffer_size=100, num_envs=1)
    with pytest.raises(recurl.RecurlError, match="forbidden actions would enter"):
        recurl.DRQN(Masked, data=data, num_envs=1).learn(1)
    data[0]["infos"] = {"action_mask": [[0, 1, 1], [1, 0, 0]]}
    masks = recurl.DRQN(Masked, data=data, num_envs=1).learn(1).replay.ring.arrays["action_mask"]
    assert masks[0, :4].tolist() == [[1, 1, 1], [0, 1, 1], [1, 0, 0], [1, 1, 0]]
