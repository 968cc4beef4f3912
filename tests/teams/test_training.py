"""What is collected from a parallel env is what its agents saw, did and earned."""

import copy
import statistics

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import recurl
from recurl import algorithms
from tests.runs import helpers
from tests.teams.envs import Plain, Shifts


def small(env=Shifts, algorithm="ppo", **changes):
    return algorithms.by_name(algorithm)(env, **helpers.small(algorithm, **changes))


def noting(made, make=Shifts):
    def make_and_note():
        made.append(make())
        return made[-1]

    return make_and_note


def test_a_column_holds_one_agents_steps_and_its_memory_starts_when_it_joins(backend):
    made = []
    agent = small(noting(made), rollout_length=20, prev_action=True, prev_reward=True)
    rollouts = [agent.collect(agent.collector) for _ in range(3)]
    for column in range(9):
        env, name = made[column // 3], f"worker_{column % 3}"
        logged, found = [entry[1:] for entry in env.log if entry[0] == name], []
        for r in rollouts:
            seen = r.inputs["obs"][:, column]
            for t in r.valid[:, column].nonzero()[:, 0]:
                fields = (
                    x[t, column].item() for x in (r.action, r.reward, r.terminated, r.truncated)
                )
                found.append((seen[t], *fields, seen[t + 1]))
                assert r.first[t, column] == (seen[t, 0] != 0)  # the cue shows on joining alone
        assert len(logged) > 10
        np.testing.assert_equal(found, logged)
    for r in rollouts:
        assert not (r.reward != 0)[~r.valid].any()
        learned = agent.unroll(agent.network, r)["action"]
        torch.testing.assert_close(learned[r.valid], r.extras["action_parameters"][r.valid])


def test_metrics_are_the_teams_and_steps_are_the_agents(backend):
    made = []
    agent = small(noting(made), num_envs=1, rollout_length=60, log_info="seat")
    metrics = next(agent.updates(1))
    (env,) = made
    returns, lengths = zip(*env.returns[-20:], strict=True)
    assert metrics["episodes"] == len(env.returns) > 3
    assert metrics["return"] == pytest.approx(statistics.fmean(returns))
    assert metrics["length"] == pytest.approx(statistics.fmean(lengths))
    assert metrics["steps"] == len(env.log)
    assert 0 < metrics["info/seat"] < 2


def test_each_agent_learns_to_remember_its_own_cue():
    agent = recurl.PPO(
        Shifts,
        core="gru",
        seed=0,
        num_envs=8,
        rollout_length=16,
        hidden_size=16,
        learning_rate=0.01,
    )
    agent.learn(8_000)
    made = []
    result = recurl.evaluate(agent, noting(made), episodes=30)
    answers = [entry[3] > 0 for env in made for entry in env.log if entry[4]]
    assert len(answers) > 50
    assert all(answers)
    played = sorted(pair for env in made for pair in env.returns)
    assert sorted(zip(result.returns, result.lengths, strict=True)) == played
    assert len(played) == 30


def test_predict_takes_one_agents_observation_and_plays_as_evaluate_does():
    agent, env = small(), Shifts()
    agent.learn(100)
    recurl.evaluate(agent, env, episodes=1)
    states = {}
    for name, seen, action, *_ in env.log:
        found, states[name] = agent.predict(
            seen, None if seen[0] else states[name], deterministic=True
        )
        assert found == action
    firsts = np.array([entry[1] for entry in env.log if entry[1][0]])
    actions, _ = agent.predict(firsts, deterministic=True)
    assert actions.tolist() == [entry[2] for entry in env.log if entry[1][0]]
    with pytest.raises(recurl.RecurlError, match="each has a memory of its own"):
        agent.predict(env.reset()[0])


def test_without_ids_a_team_of_another_size_will_do():
    assert len(recurl.evaluate(small(), lambda: Shifts(size=5), episodes=4).returns) == 4


def test_ids_let_agents_that_see_the_same_act_differently(tmp_path):
    def pay_for_own_number(env, observations, rewards, *_):
        rewards.update({a: float(env.actions[-1][a] == (a == "b")) for a in rewards})

    def make():
        return Plain(pay_for_own_number)

    agent = recurl.PPO(
        make, agent_ids=True, seed=0, num_envs=4, rollout_length=16, learning_rate=0.01
    )
    agent.learn(1_000).save(tmp_path)
    loaded, seen = recurl.load(tmp_path), np.zeros(1, np.float32)
    assert recurl.evaluate(loaded, make, episodes=2).returns == [6, 6]
    assert [loaded.actor()(seen, agent_id=name) for name in "ab"] == [0, 1]
    assert loaded.inspect(seen, agent_id="b").probabilities[1] > 0.9
    batch = np.zeros((3, 1), np.float32)
    assert loaded.predict(batch, deterministic=True, agent_id=["b", "a", "b"])[0].tolist() == [
        1,
        0,
        1,
    ]
    assert loaded.predict(batch, deterministic=True, agent_id="b")[0].tolist() == [1, 1, 1]
    with pytest.raises(recurl.RecurlError, match="pass agent_id='a'"):
        loaded.predict(seen)
    with pytest.raises(recurl.RecurlError, match="Unknown agent 'c'"):
        loaded.predict(seen, agent_id="c")
    reordered = make()
    reordered.possible_agents.reverse()
    with pytest.raises(recurl.RecurlError, match="reads the ids of"):
        recurl.evaluate(loaded, reordered)


@pytest.mark.parametrize("algorithm", ["a2c", "reinforce", "drqn", "r2d2", "hybriddqn", "sac"])
def test_every_algorithm_trains_where_most_seats_are_empty(algorithm):
    class Sparse(Shifts):
        def join_some(self, agents):
            pass

        def action_space(self, agent):
            return Box(0, 1, ()) if algorithm == "sac" else Discrete(2)

    agent = small(Sparse, algorithm).learn(80)
    assert all(weight.isfinite().all() for weight in agent.parameters())
    assert {episode.length for episode in agent.tracker.recent} <= {2, 3, 4}


@pytest.mark.parametrize(
    "space",
    [
        Discrete(3, start=5),
        Box(-2, 3, (2, 2)),
        Box(1, 4, (2,), np.int32),
        MultiDiscrete([2, 3]),
        MultiBinary(3),
        Dict(push=Box(3, 4, (2,)), gear=Tuple([Discrete(2, start=7), Discrete(4)])),
    ],
    ids=str,
)
def test_each_agent_gets_its_own_action_in_the_envs_terms(space):
    env = Plain(action=space)
    agent = recurl.PPO(env, seed=0, rollout_length=3, hidden_size=4)
    rollout = agent.collect(agent.collector)
    for t, sent in enumerate(env.actions):
        chosen = agent.spaces.one_by_one(agent.spaces.packed(rollout.action[t].numpy()))
        np.testing.assert_equal([sent["a"], sent["b"]], list(chosen))
        assert all(action in space for action in sent.values())


@pytest.mark.parametrize("place", ["observation", "info"])
def test_each_agents_mask_is_obeyed_while_another_is_away(place, backend):
    class Masked(Plain):
        def observe(self, agent):
            parts = {"observation": np.int64(self.time + 1), "action_mask": self.mask(agent)}
            return parts if place == "observation" else super().observe(agent)

        def info(self, agent):
            return {"action_mask": self.mask(agent)} if place == "info" else {}

        def mask(self, agent):
            return (np.arange(4) == self.time + (agent == "b")).astype(np.int8)

    def drop_a(env, observations, rewards, terminations, *_):
        if env.time == 1:
            terminations["a"], env.agents = True, ["b"]

    space = Dict(observation=Discrete(4, start=1), action_mask=MultiBinary(4))
    env = Masked(drop_a, space if place == "observation" else None, Discrete(4))
    recurl.PPO(env, seed=0, rollout_length=8, hidden_size=4, agent_ids=True).learn(1)
    assert env.actions == [{"a": 0, "b": 1}, {"b": 2}, {"b": 3}] * 2


def test_workers_and_copies_train_the_same_agent():
    def trained(agent):
        try:
            return agent.learn(100).state_dict(), list(agent.tracker.recent)
        finally:
            agent.close()

    here = small(log_info="seat", agent_ids=True)
    twin = copy.deepcopy(here)
    weights, episodes = trained(here)
    for other in small(workers=2, log_info="seat", agent_ids=True), twin:
        found = trained(other)
        torch.testing.assert_close(found[0], weights, rtol=0, atol=0)
        assert found[1] == episodes


def test_a_centralized_critic_reads_the_state_of_its_own_env_at_that_step(backend):
    class Telling(Shifts):
        def state(self):  # the noise that each agent sees
            return np.array([self.seen.get(a, np.zeros(4))[3] for a in self.possible_agents])

    agent = small(Telling, centralized_critic=True, agent_ids=True, rollout_length=20)
    rollout = agent.collect(agent.collector)
    valued = rollout.valid | rollout.truncated.roll(1, 0)
    assert rollout.truncated.any()
    own, seat, state = (rollout.inputs[f"obs[{key!r}]"][valued] for key in agent.spaces.keys)
    assert seat.tolist() == own[:, 2].tolist()
    assert state[range(len(seat)), seat].tolist() == own[:, 3].tolist()

    before = agent.unroll(agent.network, rollout)
    rollout.inputs["obs['env_state']"] += 1
    after = agent.unroll(agent.network, rollout)
    assert torch.equal(after["action"], before["action"])
    assert not torch.allclose(after["value"], before["value"])


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_the_actor_of_a_centralized_critic_needs_no_state(algorithm, tmp_path):
    class Stateful(Plain):
        def state(self):
            return np.array([self.time, 1.0])

    kwargs = {"action": Box(0, 1, (1,))}
    agent = small(Stateful, algorithm, centralized_critic=True, env_kwargs=kwargs)
    agent.learn(60).save(tmp_path)
    loaded, seen = recurl.load(tmp_path), np.zeros(1, np.float32)
    assert recurl.evaluate(loaded, Plain(**kwargs), episodes=2).returns == [6, 6]
    assert loaded.predict(seen, deterministic=True)[0] == agent.actor()(seen)
    assert loaded.inspect(seen).value is None
    assert np.isfinite(loaded.inspect({"observation": seen, "env_state": np.ones(2)}).value)
    with pytest.raises(recurl.RecurlError, match=r"reads env.state\(\), which this env does not"):
        small(Plain(**kwargs), algorithm, centralized_critic=True, num_envs=1)
