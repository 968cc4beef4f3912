"""Parallel envs that bend PettingZoo's rules are understood, or refused in plain words."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from mpe2 import simple_adversary_v3, simple_spread_v4

import recurl
from tests.runs import helpers
from tests.teams.envs import Plain, Shifts


def rollout_of(env, **settings):
    agent = recurl.PPO(env, **dict(seed=0, rollout_length=4, hidden_size=4) | settings)
    return agent.collect(agent.collector), agent.collector.take_episodes()


def changed(**members):
    return type("Changed", (Plain,), members)


def setting(part, value):
    return lambda: Plain(lambda env, *answer: answer[part].update(b=value))


def dropping(part, time=1):
    def edit(env, *answer):
        if env.time == time:
            del answer[part]["b"]

    return lambda: Plain(edit)


def without_names():
    env = Plain()
    del env.possible_agents
    return env


class Shrinks(Plain):
    def reset(self, seed=None, options=None):
        answer = super().reset()
        self.agents = self.possible_agents
        return answer

    def step(self, actions):
        answer = super().step(actions)
        self.agents.remove("a" if "a" in self.agents and len(self.agents) > 1 else "b")
        return *answer[:2], {a: a not in self.agents for a in actions}, *answer[3:]


SLIPS = [
    (simple_spread_v4, "Pass its function mpe2.simple_spread_v4.parallel_env"),
    (simple_adversary_v3.parallel_env, r"same observation space; but adversary_0 has .*\(8,\)"),
    (changed(action_space=lambda _, a: Discrete(2 + (a == "b"))), r"b has Discrete\(3\)"),
    (changed(action_space=Discrete(2)), r"method action_space\(self, agent\)"),
    (type("Duck", (), {"possible_agents": ["a"]}), "must subclass pettingzoo.ParallelEnv"),
    (without_names, "must set possible_agents"),
    (Shrinks, r"self.agents = list\(self.possible_agents\)"),
    (changed(reset=lambda self: None), "seed=None, options=None"),
    (changed(reset=lambda self, seed: {"a": 0, "b": 0}), r"must return \(observations, infos\)"),
    (changed(reset=lambda self, seed: ({}, {})), "must set self.agents"),
    (changed(agents=[], reset=lambda self, seed: ({}, {})), "empty after reset"),
    (lambda: Plain(lambda env, *answer: answer[:4]), "not 4 values"),
    (lambda: Plain(lambda env, o, r, *rest: (o, 1.0, *rest)), "but rewards is 1.0"),
    (lambda: Plain(lambda env, *_: env.agents.append("c")), "'c', which is not in possible_agents"),
    (setting(0, np.zeros(2)), r"b: obs must have shape \(1,\)"),
    (setting(0, np.array([np.nan])), "Env 0, b, step 1: the observation is NaN"),
    (setting(1, np.inf), "reward of 'b' must be one finite number"),
    (setting(1, [1, 2]), "reward of 'b' must be one finite number"),
    (setting(4, None), r"infos\['b'\] must be a dict"),
    (setting(4, {"action_mask": [1, 0]}), "from step but not from reset"),
    (changed(info=lambda _, a: {"action_mask": [a == "a"] * 2}), "Env 0, b, .* allows no action"),
    (changed(info=lambda _, a: {"action_mask": [1]}), "a: the action mask must have 2 flags"),
    (dropping(0), "'b' is in env.agents, so it needs an observation"),
    (dropping(0, time=3), "'b' is truncated, so it needs an observation"),
    (dropping(1), "'b' has acted, but rewards has only"),
]


@pytest.mark.parametrize(("env", "words"), SLIPS, ids=[words for _, words in SLIPS])
def test_a_slip_is_named(env, words):
    with pytest.raises(recurl.RecurlError, match=words):
        rollout_of(env, num_envs=2)


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        ("CartPole-v1", dict(agent_ids=True), "agent_ids needs a PettingZoo env"),
        (Plain, dict(trial_episodes=2), "for single-agent envs"),
        (Plain(), dict(num_envs=4), "one env was passed"),
        (lambda env=Plain(): env, {}, "the same env twice"),  # noqa: B008
    ],
)
def test_what_cannot_work_is_refused(env, settings, words):
    with pytest.raises(recurl.RecurlError, match=words):
        recurl.PPO(env, **settings)


def test_an_ended_agent_that_stays_listed_is_given_actions_but_is_not_learned_from():
    def end_a(env, observations, rewards, terminations, *_):
        terminations["a"], rewards["a"] = True, float(env.time == 1)

    rollout, episodes = rollout_of(env := Plain(end_a))
    assert rollout.valid.T.tolist() == [[1, 0, 0, 0, 0], [1, 1, 1, 0, 0]]
    assert [set(actions) for actions in env.actions] == [{"a", "b"}] * 3
    assert [episode[1:3] for episode in episodes] == [(4, 3)]


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_agents_that_are_cleared_away_with_another_end_as_it_does(flag):
    def end_all(env, observations, rewards, terminations, truncations, _):
        (terminations if flag == "terminated" else truncations)["a"], env.agents = True, []

    rollout, _ = rollout_of(Plain(end_all))
    assert getattr(rollout, flag)[0].all()
    assert not (rollout.terminated & rollout.truncated).any()


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_rllibs_key_for_all_ends_the_episode(flag):
    def end_all(env, observations, rewards, terminations, truncations, _):
        (terminations if flag == "terminated" else truncations)["__all__"] = env.time == 2

    rollout, episodes = rollout_of(Plain(end_all))
    assert getattr(rollout, flag).T.tolist() == [[0, 1, 0, 0, 0]] * 2
    assert [episode[1:3] for episode in episodes] == [(4, 2)]


class Pensions(Shifts):
    """Pays each agent that has left 10 a step. `log` has that with the agent's last action."""

    def reset(self, seed=None, options=None):
        self.last = {}
        return super().reset(seed)

    def step(self, actions):
        answer = super().step(actions)
        for agent, index in self.last.items():
            if agent not in actions:
                answer[1][agent], entry = 10.0, self.log[index]
                self.log[index] = *entry[:3], entry[3] + 10, *entry[4:]
        self.last |= {
            entry[0]: index
            for index, entry in enumerate(self.log)
            if index >= len(self.log) - len(actions)
        }
        return answer


@pytest.mark.parametrize("length", [2, 11])
def test_a_reward_for_an_agent_that_has_left_is_credited_to_its_last_action(length):
    agent = recurl.PPO(env := Pensions(), seed=0, rollout_length=length, hidden_size=4)
    while not agent.collector.envs.defers_outcomes:
        rollouts = [agent.collect(agent.collector)]
    rollouts += [agent.collect(agent.collector) for _ in range(88 // length)]
    for column, name in enumerate(env.possible_agents):
        found = []
        for r in rollouts:
            seen = r.inputs["obs"][:, column]
            for t in r.valid[:, column].nonzero()[:, 0]:
                fields = (
                    x[t, column].item() for x in (r.action, r.reward, r.terminated, r.truncated)
                )
                found.append((seen[t], *fields, seen[t + 1]))
                assert r.first[t, column] == (seen[t, 0] != 0)
        logged = [entry[1:] for entry in env.log if entry[0] == name]
        start = next(i for i, entry in enumerate(logged) if np.array_equal(entry[0], found[0][0]))
        assert len(logged) - start - len(found) in (0, 1)  # the last may still be waiting
        np.testing.assert_equal(found, logged[start : start + len(found)])
        assert max(entry[2] for entry in found) >= 10


@pytest.mark.slow
def test_a_resumed_run_keeps_the_actions_that_wait_for_their_rewards(tmp_path):
    def train(name, steps):
        settings = helpers.small(learning_rate_schedule="constant")
        agent = recurl.PPO("tests.teams.test_slips:Pensions", **settings)
        recurl.train(agent, tmp_path / name, steps=steps).close()

    train("whole", 150)
    train("parts", 70)
    recurl.resume(tmp_path / "parts", steps=150).close()
    helpers.assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_agents_may_differ_in_the_bounds_of_their_observations():
    env = changed(observation_space=lambda _, agent: Box(0, 9 + (agent == "b"), (1,)))
    assert rollout_of(env())[0].valid.sum() == 6
