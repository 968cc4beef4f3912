import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import MultiDiscrete

import recurl
from recurl import algorithms
from recurl.errors import RecurlError
from tests.devices.envs import Clocks, Cue, IsaacLab, LeggedGym, NextStep, RslRl2
from tests.runs.helpers import register, run, small

POLICY = "obs['policy']"


def settings(algorithm="ppo", **changes):
    return {k: v for k, v in small(algorithm, **changes).items() if k != "num_envs"}


def rollouts(agent, source, count=2):
    return [agent.collect(source) for _ in range(count)]


def assert_same(ours, theirs, **tolerance):
    for one, other in zip(ours, theirs, strict=True):
        one, other = (vars(x) | {"stride": x.stride or 0} for x in (one, other))
        torch.testing.assert_close(one, other, check_device=False, **tolerance)


@pytest.mark.parametrize("gives_finals", [False, True])
def test_a_time_out_bootstraps_from_the_final_observation_or_else_its_own_value(gives_finals):
    options = dict(rollout_length=4, gamma=0.5, gae_lambda=0, normalize_rewards=False)
    agent = recurl.PPO(Clocks(2, gives_finals=gives_finals), **settings(**options))
    rollout = agent.collect(agent.collector)
    assert rollout.inputs[POLICY][:, 1, 0].tolist() == [0, 1, 2, 3 if gives_finals else 2, 0, 1]
    assert rollout.valid.T.tolist() == [[1, 1, 1, 1, 0, 0], [1, 1, 1, 0, 1, 0]]
    assert rollout.first.T.tolist() == [[1, 0, 1, 0, 1, 1], [1, 0, 0, 0, 1, 0]]

    value = agent.unroll(agent.network, rollout)["value"][..., 0].numpy(force=True)
    target = agent.sequences_with_targets(rollout).extras["target"].numpy()
    assert target[1, 0] == pytest.approx(2)  # terminated
    assert target[2, 1] == pytest.approx(3 + 0.5 * value[3 if gives_finals else 2, 1], abs=1e-5)
    assert target[4, 1] == pytest.approx(1 + 0.5 * value[5, 1], abs=1e-5)


class Choices(Clocks):
    single_action_space = MultiDiscrete([2, 3], start=[5, -1])


@pytest.mark.parametrize(
    "make", [lambda: Clocks(gives_finals=True), lambda: Choices(gives_finals=True), NextStep]
)
def test_rollouts_equal_those_of_the_collector_in_numpy(make):
    options = settings(bptt_length=3, prev_action=True, prev_reward=True, shared_core=False)
    ours, theirs = (recurl.PPO(make(), **options) for _ in range(2))
    plain = theirs.envs.open_for_playing(type(theirs.envs.maker)(make(), {}), theirs.rng)
    for one, other in zip(rollouts(ours, ours.collector), rollouts(theirs, plain), strict=True):
        for column in range(ours.settings.num_envs):  # only `plain` has rows after terminations
            for field in "action", "reward", "first", "terminated", "truncated":
                steps = (getattr(x, field)[:, column][x.valid[:, column]] for x in (one, other))
                torch.testing.assert_close(*steps)
            after_cut = (
                x.extras["value"][1:, column][x.truncated[:-1, column]] for x in (one, other)
            )
            torch.testing.assert_close(*after_cut)
        pieces = one.sequences()
        learned = ours.unroll(ours.network, pieces)["value"]
        torch.testing.assert_close(learned[pieces.valid], pieces.extras["value"][pieces.valid])
    assert ours.collector.take_episodes() == [
        episode._replace(info=None) for episode in plain.take_episodes()
    ]


@pytest.mark.parametrize(
    "make",
    [RslRl2, LeggedGym, IsaacLab, lambda: gym.make(register(IsaacLab), disable_env_checker=True)],
)
def test_all_conventions_give_the_same_rollouts(make):
    ours, theirs = (recurl.PPO(env, **settings()) for env in (make(), Clocks()))
    assert_same(rollouts(ours, ours.collector), rollouts(theirs, theirs.collector))


def test_actions_are_unbounded_and_the_envs_figures_are_logged():
    agent = recurl.PPO(
        Clocks(), **settings(initial_std=100, log_info="time_outs", rollout_length=6)
    )
    metrics = next(agent.updates(1))
    assert metrics["steps"] == 24
    assert (metrics["episodes"], metrics["return"]) == (7, (3 * 3 + 2 * 6 + 10 + 15) / 7)
    assert (metrics["info/size"], metrics["info/time_outs"]) == (1.5, 3 / 24)
    rollout = agent.collect(agent.collector)
    assert rollout.action.abs().max() > 50
    torch.testing.assert_close(rollout.inputs["obs['critic']"][1], rollout.action[0])


def test_staggered_episodes_go_on_and_their_partial_returns_are_left_out():
    env = Clocks(2)
    env.episode_length_buf += 1
    agent = recurl.PPO(env, **settings(rollout_length=3))
    assert agent.collect(agent.collector).inputs[POLICY][0, :, 0].tolist() == [1, 1]
    assert [episode[:3] for episode in agent.collector.take_episodes()] == [(0, 3, 2)]


def test_it_learns_to_remember():
    agent = recurl.PPO(Cue(), seed=0, hidden_size=16, rollout_length=6, learning_rate=3e-3)
    assert recurl.evaluate(agent.learn(12_000), Cue(), 64).mean > -0.2


@pytest.mark.parametrize("algorithm", ["a2c", "reinforce", "drqn"])
def test_other_algorithms_train_and_play(algorithm, tmp_path):
    class Sensors(Choices):
        def get_observations(self):
            return {"policy": super().get_observations()["policy"]}

    agent = algorithms.by_name(algorithm)(Sensors, **settings(algorithm)).learn(50)
    assert sorted(recurl.evaluate(agent, episodes=4).returns) == [3, 6, 10, 15]
    agent.save(tmp_path)
    action, _ = recurl.load(tmp_path).predict(Clocks().get_observations())
    assert action.shape == (4, 2)


def test_playing_on_the_training_env_starts_new_episodes(caplog):
    agent = recurl.PPO(env := Clocks(), **settings()).learn(1)
    episodes = recurl.record(agent, env, 4)
    assert [episode.rewards.tolist() for episode in episodes[:2]] == [[1, 2], [1, 2, 3]]
    seen = []
    agent.update = seen.append
    agent.learn(1)
    assert "used outside training" in caplog.text
    assert seen[0].inputs[POLICY][0, :, 0].tolist() == [0] * 4


@pytest.mark.slow
def test_the_command_line_a_copy_and_the_audit(tmp_path):
    flags = "--rollout-length=7", "--hidden-size=8", "--eval-every=30", "--eval-episodes=4"
    assert run("train", "tests.devices.envs:Clocks", "--steps=50", "--out", tmp_path, *flags) == 0
    assert run("resume", tmp_path, "--steps=100") == 0
    agent = recurl.PPO(Clocks(gives_finals=True), **settings()).learn(1)
    assert pickle.loads(pickle.dumps(agent)).learn(1).steps == 56
    report = recurl.audit(agent, updates=2, episodes=4, seconds=600, sandbox=False)
    assert report.verdict == "clean", str(report)


def spoiled(change):
    class Spoiled(Clocks):
        def step(self, actions):
            answer = super().step(actions)
            return change(*answer) if self.episode_length_buf[3] == 3 else answer

    return Spoiled()


NAN = torch.tensor([0, 0, np.nan, 0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o, r, d, e: (o, r + NAN, d, e), "Env 2, step 3: the reward is NaN"),
        (
            lambda o, r, d, e: (o | {"critic": o["critic"] + NAN[:, None]}, r, d, e),
            "Env 2, step 3.*critic",
        ),
        (lambda o, r, d, e: (o, r.numpy(), d, e), "step 3: .* the rewards as a torch tensor"),
        (lambda o, r, d, e: (o, r, d[:2], e), r"the dones must have shape \(4,\)"),
        (lambda o, r, d, e: ({"policy": o["policy"]}, r, d, e), "critic.* is missing"),
        (lambda o, r, d, e: (o, r, d), "must return"),
    ],
)
def test_bad_answers_are_refused_before_any_update(change, message):
    agent = recurl.PPO(spoiled(change), **settings())
    with pytest.raises(RecurlError, match=message):
        agent.learn(1)
    assert agent.steps == 0


@pytest.mark.parametrize("make", [Clocks, Choices])
def test_the_agent_follows_the_env_onto_its_device_and_learns_the_same(device, make):
    options = settings(bptt_length=3, prev_action=True, prev_reward=True, actor_inputs="policy")
    agent, on_cpu = (recurl.PPO(make(device=d), **options).learn(50) for d in (device, "cpu"))
    assert agent.device == device
    ours = rollouts(agent, agent.collector, 1)
    assert {x.device for x in (*ours[0].inputs.values(), ours[0].reward)} == {device}
    assert_same(ours, rollouts(on_cpu, on_cpu.collector, 1), rtol=1e-2, atol=1e-2)
    assert recurl.evaluate(agent, make(device=device), 4).mean == 8.5
    assert agent.inspect(make(device=device).get_observations()).value.shape == (4,)


def test_the_env_and_the_agent_may_be_on_different_devices(device):
    for env, own in (device, "cpu"), ("cpu", device):
        assert recurl.PPO(Clocks(device=env), **settings(), device=own).learn(1).steps == 28


@pytest.mark.parametrize(
    ("make", "core"), [(Clocks, "lstm"), (Choices, "lru"), (Clocks, "transformer")]
)
def test_the_host_waits_for_no_step(device, counting_waits, make, core):
    counts = []
    for length in 4, 8:
        options = dict(rollout_length=length, core=core, prev_action=True, bptt_length=3)
        agent = recurl.PPO(make(device=device, gives_finals=True), **settings(**options))
        with counting_waits() as waits:
            agent.collect(agent.collector)
        counts.append(len(waits))
    assert counts[0] == counts[1]
