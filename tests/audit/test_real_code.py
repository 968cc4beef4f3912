"""Envs, processes and memories as other people's code has them."""

import copy
import itertools
import multiprocessing
import sys

import numpy as np
import pytest
import torch
from torch import nn

import recurl
from tests.audit.corpus.worlds import Drift

pytestmark = pytest.mark.slow
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="it forks")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def briefly(**limits):
    return recurl.audit_training(
        **{"updates": 4, "episodes": 6, "seconds": 600, "only": "state"} | limits
    )


def codes(report):
    return {finding.code for finding in report.findings} | set(report.unchecked)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(obs, step, forgets=True, learner_shift=0, length=8):
    """A right learner on a batch: `step(actions)` gives the next observations and the flags."""
    cell = nn.GRUCell(obs.shape[1], 4)
    optimizer = torch.optim.SGD(cell.parameters(), 0.01)
    h, flags = torch.zeros(len(obs), 4), [torch.zeros(len(obs), 1, dtype=torch.bool)] * 2
    while True:
        state, seen, flags = h, [], flags[-2:]
        for _ in range(length):
            with torch.no_grad():
                h = cell(obs, h)
            seen.append(obs)
            obs, done = step(torch.zeros(len(obs), dtype=torch.long))
            flags.append(torch.as_tensor(done).bool().view(-1, 1).expand(len(obs), 1))
            h = h * ~(flags[-1] & forgets)
        loss = 0
        for t, x in enumerate(seen):
            state = cell(x, state * ~flags[t + 1 - learner_shift] if t else state)
            loss = loss + state.square().sum()
        descend(optimizer, loss)


class Ready:
    """Three envs with no `reset`, which restart themselves."""

    def __init__(self, draw=torch.randn):
        self.draw, self.left = draw, torch.tensor([3, 4, 6])

    def step(self, actions):
        done = self.left == 1
        self.left = torch.where(done, torch.randint(4, 9, (3,)), self.left - 1)
        return self.draw(3, 2), torch.ones(3), done, {}


def without_reset():
    env = Ready()
    return torch.randn(3, 2), lambda actions: env.step(actions)[::2]


def as_dicts():
    class Parallel:
        t = 0

        def step(self, actions):
            self.t += 1
            obs, done = {name: torch.randn(2) for name in actions}, self.t == 5
            return obs, *(dict.fromkeys(actions, x) for x in (1.0, done, False, {}))

        def reset(self):
            self.t = 0
            return {name: torch.randn(2) for name in "ab"}, {}

    def step(actions):
        obs, _, done, *_ = env.step(dict(zip("ab", actions, strict=True)))
        return torch.stack([*(env.reset()[0] if done["a"] else obs).values()]), done["a"]

    env = Parallel()
    return torch.stack([*env.reset()[0].values()]), step


def as_a_team():
    class Team:
        def reset(self):
            self.t = 0

        def step(self, actions):
            self.t += 1
            return 1.0, self.t == 5, {}

    def step(actions):
        if done := env.step(actions)[1]:
            env.reset()
        return torch.randn(3, 2), done

    (env := Team()).reset()
    return torch.randn(3, 2), step


def with_a_reward_alone():
    class Quiet:
        def reset(self):
            self.t = 0

        def step(self, action):
            self.t += 1
            return float(self.t == 5)

    def step(actions):
        if done := env.step(0) > 0:
            env.reset()
        return torch.randn(1, 2), done

    (env := Quiet()).reset()
    return torch.randn(1, 2), step


def from_a_worker():
    """It restarts by itself, and some episodes are one step long."""
    ours, theirs = multiprocessing.Pipe()
    ends = itertools.cycle([0, 0, 1, 1, 1, 0, 0, 0, 1])

    def step(actions):
        theirs.send((torch.randn(2).numpy(), 1.0, bool(next(ends)), {}))
        obs, _, done, _ = ours.recv()
        return torch.tensor(obs)[None], done

    return torch.randn(1, 2), step


@pytest.mark.parametrize("forgets", [True, False])
@pytest.mark.parametrize(
    "make", [without_reset, as_dicts, as_a_team, with_a_reward_alone, from_a_worker]
)
def test_an_unusual_env_is_understood(make, forgets):
    with briefly() as report:
        train(*make(), forgets)
    assert codes(report) == (set() if forgets else {"episode-leak"}), str(report)


@pytest.mark.parametrize("names_them", [True, False])
def test_envs_may_be_stepped_in_subsets(names_them):
    class Pool:
        def reset(self):
            self.left = np.array([2, 5, 3])
            return torch.randn(3, 2)

        def step(self, actions, ids=None):
            self.left -= 1
            left = self.left[self.left >= 0]
            return torch.randn(len(left), 2), np.ones(len(left)), left == 0, {}

    with briefly() as report:
        cell, pool = nn.GRUCell(2, 4), Pool()
        optimizer = torch.optim.SGD(cell.parameters(), 0.01)
        for _ in range(5):
            obs, h, ids, loss = pool.reset(), torch.zeros(3, 4), np.arange(3), 0
            while len(ids):
                loss += (h := cell(obs, h)).square().sum()
                obs, _, done, _ = pool.step(ids * 0, ids if names_them else None)
                obs, h, ids = obs[~done], h[~done], ids[~done]
            descend(optimizer, loss)
    assert report.verdict == ("clean" if names_them else "unchecked"), str(report)
    assert names_them or "says which" in report.unchecked[0]


@pytest.mark.parametrize("shift", [-1, 0, 1])
def test_a_learner_s_reset_is_placed_even_if_observations_repeat(shift):
    def coins(*shape):
        return torch.randint(2, (3, 1)).float().expand(shape)

    env = Ready(coins)
    with briefly(updates=12) as report:
        train(coins(3, 2), lambda actions: env.step(actions)[::2], learner_shift=shift, length=12)
    assert {fault.code for fault in report.faults} == ({"episode-leak"} if shift else set())


def play(env, gru):
    """An episode's observations, the final one included, and the state after its first."""
    seen, states, done = [torch.tensor(env.reset())], [None], False
    while not done:
        with torch.no_grad():
            states.append(gru(seen[-1][None], states[-1])[1])
        obs, _, done, _ = env.step(0)
        seen.append(torch.tensor(obs))
    return torch.stack(seen), states[1]


def learn_on(window):
    env, gru = Drift(), nn.GRU(3, 4)
    optimizer = torch.optim.SGD(gru.parameters(), 0.01)
    while True:
        descend(optimizer, gru(window(play(env, gru)[0], play(env, gru)[0]))[0].square().sum())


@pytest.mark.parametrize("before", [1, 2, 4])
def test_a_window_over_a_final_observation_leaks(before):
    with briefly() as report:
        learn_on(lambda old, new: torch.cat([old[-before:], new[:3]]))
    assert {fault.code for fault in report.faults} == {"episode-leak"}, str(report)


@needs_fork
@pytest.mark.parametrize("leaks", [False, True])
def test_a_learner_in_a_forked_child_is_audited(leaks):
    with briefly() as report:
        for _ in range(2):
            child = multiprocessing.get_context("fork").Process(
                target=learn_on, args=(lambda old, new: torch.cat([old[:-1], new[: 3 * leaks]]),)
            )
            child.start()
        child.join()
    assert codes(report) == ({"episode-leak"} if leaks else set()), str(report)
    assert report.updates > 4


@pytest.mark.parametrize("borrows", [False, True])
def test_a_target_critic_may_not_start_from_the_actor_s_state(borrows):
    with briefly() as report:
        env, actor, critic = Drift(), nn.GRU(3, 4), nn.GRU(3, 4)
        target = copy.deepcopy(critic)
        optimizer = torch.optim.SGD([*actor.parameters(), *critic.parameters()], 0.01)
        while True:
            seen, state = play(env, actor)
            with torch.no_grad():
                goal = target(seen[1:], state if borrows else target(seen[:1])[1])[0]
            error = critic(seen[:-1])[0] - goal
            descend(optimizer, error.square().sum() + actor(seen[:-1])[0].sum())
    assert codes(report) == ({"wrong-start-state"} if borrows else set()), str(report)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.key = nn.Linear(4, 4)

    def forward(self, x, cache):
        return x + ((self.key(cache) * x[:, None]).sum(-1, True).softmax(1) * cache).sum(1)


@needs_fork
@pytest.mark.parametrize(("empties", "cells"), [(True, ()), (True, [Attention]), (False, ())])
def test_attention_over_a_cache_must_keep_episodes_apart(empties, cells):
    with briefly(cells=cells, updates=8, only=None) as report:
        env, embed, attend, cache = Drift(), nn.Linear(3, 4), Attention(), torch.zeros(1, 2, 4)
        optimizer = torch.optim.SGD([*embed.parameters(), *attend.parameters()], 0.01)
        while True:
            obs, done, rows = env.reset(), False, []
            cache = torch.zeros(1, 2, 4) if empties else cache
            while not done:
                with torch.no_grad():
                    attend(x := embed(torch.tensor(obs)[None]), cache)
                after, reward, done, _ = env.step(0)
                rows.append((torch.tensor(obs)[None], cache, torch.tensor([reward]).float()))
                obs, cache = after, torch.cat([cache[:, 1:], x[:, None]], 1)
            seen, caches, rewards = map(torch.cat, zip(*rows, strict=True))
            descend(optimizer, (attend(embed(seen), caches).sum(1) - rewards).square().sum())
    assert codes(report) == (set() if empties else {"episode-leak"}), str(report)


def test_the_audit_adds_no_frame_to_a_class_statement_and_runs_no_property():
    touched = []

    def registered(method):
        touched.append(sys._getframe(2).f_code.co_name)
        return method

    with briefly(sandbox=False) as report:

        class Touchy(Drift):
            unwrapped = metadata = property(lambda self: touched.append("a property"))

            def __getattr__(self, name):
                touched.append(name)
                raise KeyError(name)

            @registered
            def step(self, action):
                return self.place, 1.0, True, {}

        (env := Touchy()).reset()
        env.step(0)
    assert touched == [sys._getframe().f_code.co_name]
    assert report.env_steps == 1


def test_it_gives_up_early_on_a_program_without_an_env():
    with briefly(updates=2) as report:
        optimizer = torch.optim.SGD((layer := nn.Linear(1, 1)).parameters(), 0.01)
        while True:
            descend(optimizer, layer(torch.ones(1)).sum())
    assert report.updates == 20
    assert "No env was seen" in report.unchecked[0]


def test_a_leak_after_an_early_reset_names_that_reset():
    with briefly() as report:
        env, gru, h = Drift(), nn.GRU(3, 4), None
        optimizer = torch.optim.SGD(gru.parameters(), 0.01)
        while True:
            obs, loss = env.reset(), 0
            for _ in range(3):
                out, h = gru(torch.tensor(obs)[None], h)
                obs, loss = env.step(0)[0], loss + out.sum()
            descend(optimizer, loss)
            h = h.detach()
    (fault,) = report.faults
    assert (fault.code, fault.source) == ("episode-leak", "obs, loss = env.reset(), 0")
    lines = {line.role: line.source for line in fault.related}
    assert lines["shows at"] == "out, h = gru(torch.tensor(obs)[None], h)"
    assert lines["state from"] == "h = h.detach()"


def test_a_loss_taken_across_another_optimiser_s_step_names_that_step():
    with briefly() as report:
        actor, critic = nn.Linear(2, 2), nn.Linear(2, 1)
        of_critic = torch.optim.SGD(critic.parameters(), 0.01)
        actor_loss = critic(actor(torch.ones(2)))
        critic(torch.ones(2)).backward()
        of_critic.step()
        actor_loss.backward()
    (fault,) = report.faults
    assert ("weights changed at", "of_critic.step()") in [(x.role, x.source) for x in fault.related]
    assert "Compute this loss after the step" in fault.fix


def test_a_dropped_state_is_named_beside_a_leak(audit_state):
    edits = {
        "torch.tensor(terminated | truncated)": "torch.tensor(terminated)",
        "first_state, rows = state,": "first_state, rows = (state := (0 * state[0],) * 2),",
    }
    report = audit_state("ppo_masked_loop", edits | {"4, 7, 11": "2, 17, 4"})
    assert {fault.code for fault in report.faults} == {"episode-leak", "state-dropped"}
