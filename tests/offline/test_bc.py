"""`BC`, on data and with a teacher."""

import copy
import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import recurl
from recurl.settings.common import CORES
from tests.agents.test_roles import Robot
from tests.envs import CueRecall, Scripted
from tests.runs.helpers import CARTPOLE, assert_same_run, run

SMALL = {"seed": 0, "hidden_size": 8, "head_sizes": 8, "num_envs": 3, "rollout_length": 7}
MIXED = spaces.Dict(arm=spaces.Box(2, 6, (2,)), gear=spaces.Discrete(3, start=-1))


def recall(episodes=60, delays=(2, 5)):
    """Episodes of unequal length, in which every action names the cue."""
    rng, data = np.random.default_rng(0), []
    for index in range(episodes):
        env = CueRecall(int(rng.choice(delays)))
        observations = [env.reset(seed=index)[0]] + [env.step(0)[0] for _ in range(env.delay)]
        data.append(
            {"observations": np.array(observations), "actions": [env.cue] * (env.delay + 1)}
        )
    return data


def stepwise(agent, observations, actions=None, rewards=None):
    """`inspect` along one episode, with the logged actions as the previous ones."""
    state, steps = None, []
    for t, observation in enumerate(observations):
        if t and actions is not None:
            state = state | {
                "recurl/prev_action": torch.tensor([[actions[t - 1]]]).to(
                    state["recurl/prev_action"]
                )
            }
        reward = rewards[t - 1] if t and rewards is not None else 0
        steps.append(agent.inspect(observation, state, deterministic=True, reward=reward))
        state = steps[-1].state
    return steps


def test_a_clone_remembers_the_cue(tmp_path):
    agent = recurl.BC(CueRecall, data=recall(), hidden_size=16, seed=0)
    metrics = list(agent.updates(12_000))
    assert 12_000 <= agent.steps < 13_024
    assert metrics[-1]["validation_loss"] < 0.1 < 0.5 < metrics[0]["validation_loss"]
    assert "return" not in metrics[-1]
    agent.save(tmp_path)
    assert recurl.evaluate(recurl.load(tmp_path), lambda: CueRecall(5)).success_rate == 1


@pytest.mark.parametrize("core", CORES)
def test_every_step_is_learned_from_with_the_state_that_its_episode_gives(core):
    rng = np.random.default_rng(0)
    data = [
        {
            "observations": rng.normal(size=(n, 6)),
            "actions": rng.integers(3, size=n),
            "rewards": rng.normal(size=n),
        }
        for n in (1, 4, 13, 9)
    ]
    settings = {"core": core, "prev_action": True, "prev_reward": True, "bptt_length": 3}
    agent = recurl.BC(
        CueRecall,
        data=data,
        learning_rate=0,
        validation_share=0.25,
        batch_size=2,
        **SMALL | settings,
    )
    agent.network.heads["action"][-1].weight.data *= 100
    expected = {}  # by the step's reward
    for episode in data:
        steps = stepwise(agent, *episode.values())
        losses = [
            -np.log(s.probabilities[a]) for s, a in zip(steps, episode["actions"], strict=True)
        ]
        expected |= zip(np.float32(episode["rewards"]), losses, strict=True)
    seen, losses = {}, agent.losses

    def noted(batch):
        terms = losses(batch)
        pairs = (x[batch.valid].detach().numpy() for x in (batch.reward, terms["policy"]))
        for reward, loss in zip(*pairs, strict=True):
            seen[reward] = loss
            assert loss == pytest.approx(expected[reward], abs=1e-4)
        return terms

    agent.losses = noted
    metrics = list(agent.updates(100))[-1]
    held_out = [loss for reward, loss in expected.items() if reward not in seen]
    assert len(held_out) in (1, 4, 13, 9)
    assert metrics["validation_loss"] == pytest.approx(np.mean(held_out), abs=1e-4)


def test_actions_are_cloned_in_the_envs_own_terms_from_every_layout():
    env = functools.partial(Scripted, [0, 1], actions=MIXED)
    actions = {"arm": np.array([[2.5, 6], [5, 3]]), "gear": np.array([1, -1])}
    episode = {"observations": np.array([[100.0], [101], [0]]), "actions": actions}
    by_step = {"obs": [100.0, 101], "acts": [{k: v[t] for k, v in actions.items()} for t in (0, 1)]}
    flat = {"observations": torch.tensor([100, 101]), "actions": actions, "terminals": [0, 1]}
    layouts = [episode], (one for one in [by_step]), flat
    agent, *others = (
        recurl.BC(env, data=data, core="none", seed=0, rollout_length=4) for data in layouts
    )
    for other in others:
        assert np.array_equal(other.collector.envs.data.action, agent.collector.envs.data.action)
    action = agent.learn(1500).predict([[100], [101]], deterministic=True)[0]
    assert action["gear"].tolist() == [1, -1]
    assert action["arm"] == pytest.approx(actions["arm"], abs=0.1)


def spoiled(key, value, step=None):
    data = recall(3, delays=[4])
    if step is None:
        data[2][key] = value
    else:
        data[2][key] = [value if t == step else x for t, x in enumerate(data[2][key])]
    return data


FLAT = {"observations": np.zeros((5, 6)), "actions": [0, 1, 2, 0, 7]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (spoiled("actions", 3, 4), "episode 2, step 4: action holds 3, outside Discrete"),
        (spoiled("actions", 0.5, 1), "episode 2, step 1: action holds 0.5"),
        (
            spoiled("observations", np.full(6, np.nan), 3),
            "episode 2, step 3: the observation is NaN",
        ),
        (spoiled("observations", np.zeros(5), 2), r"episode 2, step 2: obs must have shape \(6,\)"),
        (spoiled("actions", [0, 1]), "episode 2: obs has 5 rows for 2 actions"),
        (spoiled("actions", None), "episode 2: it has no 'actions'"),
        (spoiled("terminations", [0, 1, 0, 0, 1]), "episode 2, step 1: the episode ends"),
        (FLAT | {"timeouts": [0, 0, 1, 0, 0]}, r"episode 1, step 1 \(row 4\): action holds 7"),
        (FLAT, "does not say where its episodes end"),
        ([], "no episode"),
        (None, "needs something to imitate"),
        ("no/such-v0", "no Minari data set"),
    ],
)
def test_data_that_does_not_fit_is_refused_with_its_place(data, message, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with pytest.raises(recurl.RecurlError, match=message):
        recurl.BC(CueRecall, data=data, num_envs=1)


def test_a_student_with_memory_learns_what_only_the_teacher_sees():
    class Knowing(CueRecall):
        def __init__(self):
            super().__init__(
                3, draw=lambda cue, *_: {"lamps": np.arange(3) == cue, "cue": self.cue}
            )
            self.observation_space = spaces.Dict(
                lamps=spaces.MultiBinary(3), cue=spaces.Discrete(3)
            )

    agent = recurl.BC(
        Knowing, teacher=lambda obs: obs["cue"], actor_inputs="lamps", hidden_size=16, seed=0
    )
    assert recurl.evaluate(agent.learn(8000)).success_rate == 1


class Summing:
    def reset(self):
        self.total = 0

    def __call__(self, observation):
        self.total += int(observation[0])
        return self.total % 5


def summing(observation, state=None, episode_start=None):
    total = (0 if episode_start[0] else state) + int(observation[0])
    return total % 5, total


@pytest.mark.parametrize("form", ["agent", "actor", "predict", "object", "function"])
def test_a_teacher_keeps_a_memory_for_each_env_across_rollouts(form):
    def env(*episodes):
        return functools.partial(Scripted, *episodes, actions=spaces.Box(-8, 8, (1,)))

    # Same-step resets at different times give columns of different lengths.
    makers = [env([1, 2, 3, 4, 5, 6, 7, 8, 9], [3]), env([2], [4, 1])]
    envs = SyncVectorEnv(makers, autoreset_mode="SameStep")
    agent = recurl.PPO(makers[0], prev_action=True, prev_reward=True, seed=1)
    teachers = {"agent": agent, "actor": agent.actor(), "predict": agent.predict}
    teacher = (teachers | {"object": Summing(), "function": summing})[form]
    student = recurl.BC(envs, teacher=teacher, rollout_length=4, seed=0)
    rollouts = [student.collect(student.collector) for _ in range(5)]
    labels = set()
    for column in range(2):
        rows = [
            (
                bool(r.first[t, column]),
                *(float(x[t, column]) for x in (r.inputs["obs"], r.action, r.extras["label"])),
            )
            for r in rollouts
            for t in r.valid[:, column].nonzero()[:, 0]
        ]
        for episode in np.split(np.array(rows), np.flatnonzero([row[0] for row in rows])[1:]):
            _, seen, taken, label = episode.T
            expected = seen.cumsum() % 5
            if form in teachers:
                expected = [s.action for s in stepwise(agent, seen[:, None], taken, np.ones(9))]
            assert 8 * label == pytest.approx(np.ravel(expected), abs=1e-5)
            labels |= set(label)
    assert len(labels) > 2


def test_a_teacher_may_observe_one_key_as_its_whole_observation():
    teacher = recurl.SAC(
        functools.partial(CueRecall, space=spaces.Box(-9, 9, (3,)), actions=Robot.action_space),
        core="none",
    )
    with pytest.raises(recurl.RecurlError, match="name that as teacher_input"):
        recurl.BC(Robot, teacher=teacher)
    student = recurl.BC(
        Robot, teacher=teacher, teacher_input="a_secret", actor_inputs="sensor", **SMALL
    )
    rollout = student.collect(student.collector)
    seen = rollout.inputs["obs['a_secret']"][rollout.valid].numpy()
    expected = teacher.predict(seen, deterministic=True)[0]
    assert rollout.extras["label"][rollout.valid].numpy() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        (lambda obs: 3, "The teacher, on env 0: action holds 3"),
        (lambda obs: (1, None), "The teacher, on env 0: action must be numbers"),
        (recall(2), "Episodes are passed as data="),
        ("no-such-run", "Cannot open teacher"),
    ],
)
def test_a_bad_teacher_is_named(teacher, message):
    with pytest.raises(recurl.RecurlError, match=message):
        recurl.BC(CueRecall, teacher=teacher, **SMALL).learn(1)


@pytest.fixture(params=["data", "teacher"])
def lesson(request):
    teacher = recurl.PPO(CARTPOLE, **SMALL | {"seed": 1, "prev_action": True})
    teacher.network.heads["action"][-1].weight.data *= 100
    is_data = request.param == "data"
    return {request.param: recurl.record(teacher, episodes=12) if is_data else teacher}


def test_a_resumed_run_equals_one_that_never_stopped(lesson, tmp_path):
    for name, callback in ("whole", None), ("cut", lambda metrics: metrics["steps"] < 150):
        agent = recurl.BC(CARTPOLE, **lesson, **SMALL)
        recurl.train(agent, tmp_path / name, 400, callback=callback)
    with pytest.raises(recurl.RecurlError, match=f"Pass {next(iter(lesson))} again"):
        recurl.resume(tmp_path / "cut")
    recurl.resume(tmp_path / "cut", **lesson)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    assert copy.deepcopy(agent).learn(1).steps > agent.steps


def test_distilling_and_warm_starting_from_the_command_line(tmp_path):
    recurl.PPO(CARTPOLE, **SMALL).save(teacher := tmp_path / "teacher")
    common = CARTPOLE, "--steps", 1, "--workers", 0, "--out"
    assert run("train", *common, tmp_path / "bc", "--algo", "bc", "--teacher", teacher) == 0
    assert run("resume", tmp_path / "bc", "--steps", 1500) == 0
    assert run("train", *common, tmp_path / "ppo", "--warm-start", tmp_path / "bc") == 0
    ours, theirs = (recurl.load(tmp_path / name).inspect([0.1, 0.2]) for name in ("ppo", "bc"))
    assert np.array_equal(ours.probabilities, theirs.probabilities)


def test_a_teachers_labels_are_passed_over_more_often_than_data():
    kind = recurl.BC.settings_class
    given = [{}, {"teacher": "run"}, {"teacher": "run", "epochs": 3}]
    assert [kind(**settings).passes for settings in given] == [2, 8, 3]
