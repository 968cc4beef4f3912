"""What is collected from a turn-based game is what each player saw, did and was paid."""

import functools
import shutil
import statistics

import numpy as np
import pytest
import torch
from pettingzoo.classic.connect_four.connect_four import env as connect_four
from pettingzoo.classic.rps.rps import env as rock_paper_scissors
from pettingzoo.classic.tictactoe.tictactoe import env as tictactoe
from pettingzoo.utils import turn_based_aec_to_parallel

import recurl
from recurl.agents.evaluation import is_competitive
from recurl.runs.logs import read_metrics
from tests.objectives.helpers import shaken
from tests.probes import Sum
from tests.runs import helpers
from tests.teams.games import Duel, Echo, Table
from tests.teams.test_training import noting, small

TABLE = "tests.teams.games:Table"


def moves(rollouts, column):
    for r in rollouts:
        seen = r.inputs["obs"][:, column]
        for t in r.valid[:, column].nonzero()[:, 0]:
            assert r.first[t, column] == seen[t, 2]
            fields = (x[t, column].item() for x in (r.action, r.reward, r.terminated, r.truncated))
            yield seen[t], *fields, seen[t + 1]


@pytest.mark.parametrize("length", [1, 7])
def test_a_column_holds_one_players_moves_with_all_that_it_was_paid_until_its_next_turn(length):
    made = []
    agent = small(noting(made, Table), rollout_length=length, prev_action=True, prev_reward=True)
    rollouts = [agent.collect(agent.collector) for _ in range(35 // length)]
    for column in range(9):
        logged = made[column // 3].log[f"player_{column % 3}"]
        assert len(logged) > 10
        np.testing.assert_equal(list(moves(rollouts, column)), logged)
    for r in rollouts:
        learned = agent.unroll(agent.network, r)["action"]
        torch.testing.assert_close(learned[r.valid], r.extras["action_parameters"][r.valid])


def test_a_players_memory_moves_only_on_its_own_turns():
    class Counts(Sum):
        def step(self, x, state):
            return super().step(x[:, :1] * 0 + 1, state)

    agent = recurl.PPO(Table, core=Counts(), num_envs=2, rollout_length=5, bptt_length=1, seed=0)
    counts = torch.zeros(6)
    for rollout in (agent.collect(agent.collector) for _ in range(4)):
        for t, stored in enumerate(rollout.states["sum"][..., 0]):
            is_there = ~rollout.padding[t]
            assert torch.equal(stored[is_there], counts[is_there])
            counts = torch.where(is_there, counts * ~rollout.first[t] + 1, counts)
    assert counts.max() > 1


def test_each_players_return_is_logged():
    made = []
    agent = small(noting(made, Table), num_envs=1, rollout_length=30, log_info="seat")
    metrics, games = next(agent.updates(1)), made[0].returns[-20:]
    for name in made[0].possible_agents:
        assert metrics[f"return/{name}"] == pytest.approx(statistics.fmean(g[name] for g in games))
    assert metrics["return"] == pytest.approx(statistics.fmean(sum(g.values()) for g in games))
    assert metrics["steps"] == sum(map(len, made[0].log.values()))
    assert 0 < metrics["info/seat"] < 2


@pytest.mark.slow
def test_each_player_learns_to_remember_its_own_card():
    sizes = dict(num_envs=8, rollout_length=12, hidden_size=16, learning_rate=0.01)
    result = recurl.evaluate(recurl.PPO(Echo, core="gru", seed=0, **sizes).learn(4_000))
    assert result.agent_returns == {"north": 1, "south": 1}


@pytest.mark.parametrize("algorithm", ["a2c", "reinforce", "drqn", "r2d2", "hybriddqn"])
@pytest.mark.slow
def test_every_algorithm_trains(algorithm):
    agent = small(Table, algorithm).learn(80)
    assert agent.tracker.episodes > 3
    assert all(weight.isfinite().all() for weight in agent.parameters())


@pytest.mark.parametrize(
    "game",
    [tictactoe, connect_four, rock_paper_scissors, lambda: turn_based_aec_to_parallel(tictactoe())],
)
@pytest.mark.slow
def test_classic_games_train_as_they_come_and_nobody_breaks_a_rule(game, caplog):
    agent = small(game, cnn=False, num_envs=2).learn(60)
    assert recurl.evaluate(agent, episodes=2).returns == [0, 0]
    assert set(recurl.evaluate(agent, episodes=6, opponent="random").agent_returns) <= set(
        game().possible_agents
    )
    assert "Illegal move" not in caplog.text


def test_against_an_opponent_only_the_learners_player_is_learned_from_and_counted():
    made, asked = [], []

    def opponent(observation):
        asked.append(observation)
        return 1

    agent = small(noting(made, Table), num_envs=1, opponent=opponent, rollout_length=40)
    rollout, episodes = agent.collect(agent.collector), agent.collector.take_episodes()
    assert {name for episode in episodes for name in episode.agent_returns} == set(made[0].log)
    for episode, totals in zip(episodes, made[0].returns, strict=False):
        ((name, own),) = episode.agent_returns.items()
        assert own == episode.reward == totals[name]
    assert len(made[0].returns) - len(episodes) in (0, 1)  # also those that end before its turn
    logged = [move for own in made[0].log.values() for move in own]
    assert len(logged) - int(rollout.valid.sum()) == pytest.approx(len(asked), abs=2)


@pytest.mark.slow
def test_an_opponent_is_an_agent_as_it_was_or_a_saved_one(tmp_path):
    agent, rival = small(Table), small(Table, seed=1, prev_action=True, agent_ids=True)
    rival.network.heads["action"][-1].bias.data[1] = 50  # it always takes action 1
    rival.save(tmp_path)
    for opponent in rival, tmp_path, str(tmp_path):
        made = []
        agent.network.heads["action"][-1].bias.data[0] = 50
        result = recurl.evaluate(agent, noting(made, Table), episodes=6, opponent=opponent)
        assert result.returns == recurl.evaluate(agent, episodes=6, opponent=rival).returns
        assert {move[1] for own in made[0].log.values() for move in own} == {0, 1}
    assert result.returns != recurl.evaluate(agent, episodes=6).returns


def test_a_function_must_be_passed_again_to_a_loaded_agent(tmp_path):
    small(TABLE, opponent=lambda observation: 0).save(tmp_path)
    loaded = recurl.load(tmp_path)
    with pytest.raises(recurl.RecurlError, match="Pass opponent again"):
        recurl.evaluate(loaded, Table)
    assert len(recurl.evaluate(loaded, Table, 2, opponent="self").agent_returns) == 3


@pytest.mark.parametrize(
    "changes",
    [{}, {"opponent": "random"}, pytest.param({"workers": 2}, marks=pytest.mark.slow)],
    ids=str,
)
def test_a_resumed_run_is_the_run_that_never_stopped(changes, tmp_path):
    def train(name, steps):
        agent = small(TABLE, learning_rate_schedule="constant", entropy_coef=0.1, **changes)
        recurl.train(agent, tmp_path / name, steps=steps).close()

    train("whole", 150)
    train("parts", 60)
    recurl.resume(tmp_path / "parts", steps=150).close()
    helpers.assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (Duel, True),
        (functools.partial(Duel, 3, 1), False),  # a draw pays less than a loss
        (functools.partial(Duel, 1, 1), False),
        (functools.partial(Duel, 0, 0), False),
        (functools.partial(Duel, 2, -1), True),
        (Echo, False),
    ],
)
def test_a_game_is_competitive_by_random_play_whatever_the_agent_does(env, expected):
    agent = small(env)
    agent.network.heads["action"][-1].bias.data[1] = 50
    assert is_competitive(agent, None) is expected


def test_a_runs_best_agent_in_a_zero_sum_game_is_the_one_that_wins_matches(tmp_path):
    """With its likeliest actions the last agent is as good as the best, but it samples others."""
    agent, biases = small(Duel, learning_rate=1e-9), [50, 0.1, -50, 0.1, None]
    bias = agent.network.heads["action"][-1].bias.data
    bias[1] = -50

    def change(metrics):
        bias[1] = (value := biases.pop(0)) or 0
        return value is not None

    recurl.train(agent, tmp_path, 10_000, eval_every=1, callback=change)
    rows = read_metrics(tmp_path)
    assert [row["eval_return"] > 0.3 for row in rows] == [False, True, True, False, True]
    assert [row["eval_lead"] > 0 for row in rows[1:]] == [True, False, False, False]
    assert rows[-1]["best_eval_return"] == rows[1]["eval_return"]
    best = recurl.load(tmp_path, best=True)
    assert best.steps == rows[1]["steps"]


def test_a_cooperative_game_is_evaluated_by_self_play(tmp_path):
    agent = recurl.train(small(Echo), tmp_path, 1, eval_every=1)
    assert read_metrics(tmp_path)[-1]["eval_return"] == recurl.evaluate(agent).mean > 0.6


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    ("env", "settings", "name"),
    [
        (tictactoe, {}, "agent.c"),
        (Table, {"agent_ids": True, "prev_reward": True, "opponent": "random"}, "agent.c"),
        (tictactoe, {"core": "none"}, "agent.onnx"),
    ],
)
def test_an_export_plays_as_the_agent_does(env, settings, name, tmp_path):
    agent = shaken(small(env, **settings).learn(60))
    assert "the same actions" in str(recurl.export(agent, tmp_path / name))


def test_the_compiled_step_obeys_a_mask_in_the_observation():
    agent = shaken(small(tictactoe))
    assert "predict: compiled" in agent.backend
    rollout = agent.collect(agent.collector)
    acted, allowed = rollout.extras["action_parameters"], rollout.inputs["obs['action_mask']"]
    assert torch.equal(acted[rollout.valid] > -1e6, allowed[rollout.valid] > 0)
    learned = agent.unroll(agent.network, rollout)["action"]
    torch.testing.assert_close(learned[rollout.valid], acted[rollout.valid])


class Forgets(Echo):
    def _was_dead_step(self, action):
        pass


class Clears(Echo):
    def step(self, action):
        super().step(action)
        self.agents = [] if self.time == 4 else self.agents


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        (Forgets, {}, "'north' has ended, but has another turn"),
        (Clears, {}, "without a last turn"),
        ("CartPole-v1", {"opponent": "random"}, "opponent needs a turn-based"),
        (Echo, {"opponent": 3}, "opponent must be an agent"),
    ],
)
def test_what_cannot_work_is_refused(env, settings, words):
    with pytest.raises(recurl.RecurlError, match=words):
        small(env, **settings).learn(1)


@pytest.mark.slow
def test_the_audit_finds_nothing():
    sizes = dict(num_envs=2, rollout_length=8, hidden_size=8, epochs=1, minibatches=1)
    report = recurl.audit(
        recurl.PPO(Table, core="gru", seed=0, **sizes), updates=2, episodes=6, seconds=600
    )
    assert report.verdict == "clean", str(report)
