"""Where rewards go: planted faults are named, right ways are clean, and replays leave no trace."""

import ctypes
import gc
import mmap
import multiprocessing
import os
import sys
from collections import defaultdict
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import recurl
from recurl.auditing.counterfactual import fork_server
from tests.audit.conftest import tiered
from tests.audit.corpus.worlds import Drift
from tests.audit.rewards import NOTED, PLANTED_REWARDS, RIGHT
from tests.envs import CueRecall

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="replays need Linux")


@pytest.mark.parametrize("name", tiered(PLANTED_REWARDS))
def test_a_planted_fault_is_named(audit_corpus, name):
    planted = PLANTED_REWARDS[name]
    report = audit_corpus(planted.script, planted.edits)
    assert [fault.code for fault in report.faults] == [planted.code], str(report)
    (fault,) = report.faults
    assert any(planted.line in line.source for line in (fault, *fault.related)), str(report)


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param("padded returns are standardised", 0, id="most batches have one padded row"),
        pytest.param("a goal of shape [N, N]", 4, id="just two rewards show the broadcast"),
    ],
)
@pytest.mark.slow
def test_a_fault_is_named_on_thin_evidence(audit_corpus, name, seed):
    planted = PLANTED_REWARDS[name]
    report = audit_corpus(planted.script, planted.edits, seed=seed, updates=20, episodes=10)
    assert [fault.code for fault in report.faults] == [planted.code], str(report)


def test_each_fault_is_planted_in_three_scripts():
    scripts = defaultdict(set)
    for planted in PLANTED_REWARDS.values():
        scripts[planted.code].add(planted.script)
    for script, _, code in NOTED.values():
        scripts[code].add(script)
    assert len(scripts) == 8
    assert min(map(len, scripts.values())) >= 3


@pytest.mark.parametrize("variant", NOTED.values(), ids=NOTED)
@pytest.mark.slow
def test_a_mishandled_time_limit_is_a_note(audit_corpus, variant):
    script, edits, code = variant
    report = audit_corpus(script, edits)
    assert report.verdict == "clean", str(report)
    assert code in {finding.code for finding in report.findings}


@pytest.mark.parametrize("variant", RIGHT.values(), ids=RIGHT)
@pytest.mark.slow
def test_a_right_use_of_rewards_is_followed_and_clean(audit_corpus, variant):
    report = audit_corpus(*variant)
    assert report.verdict == "clean", str(report)
    assert report.credit_map is not None
    assert "time-limit-as-terminal" not in {finding.code for finding in report.findings}


@pytest.mark.slow
def test_the_weights_of_prioritised_replay_are_no_targets(audit_corpus):
    report = audit_corpus(*RIGHT["prioritised replay"], seed=2, updates=20, episodes=10)
    assert (report.verdict, report.rewards_unchecked) == ("clean", []), str(report)


def test_a_fork_survives_shared_memory_that_is_garbage(monkeypatch):
    def collecting(*args, real=ctypes.create_string_buffer):  # once the regions are listed
        gc.collect()
        return real(*args)

    monkeypatch.setattr(ctypes, "create_string_buffer", collecting)
    cycle = [mmap.mmap(-1, 4096)]
    cycle.append(cycle)
    gc.collect()  # makes it old, so that only a full collection frees it
    del cycle
    forked = fork_server.fork(position=7)
    forked.close()
    assert forked.position == 7


def reinforce(env, returns_of, after_update=lambda: None):
    policy = nn.Linear(3, 2)
    optimizer = torch.optim.SGD(policy.parameters(), 1e-3)
    while True:
        log_probs, rewards = [], []
        for _ in range(2):
            obs, done = env.reset(), False
            rewards.append([])
            while not done:
                choice = torch.distributions.Categorical(logits=policy(torch.tensor(obs)))
                obs, reward, done, _ = env.step(int(action := choice.sample()))
                log_probs.append(choice.log_prob(action))
                rewards[-1].append(reward)
        returns = torch.tensor([total for episode in rewards for total in returns_of(episode)])
        optimizer.zero_grad()
        (-torch.stack(log_probs) * returns).sum().backward()
        optimizer.step()
        after_update()


def halving(rewards):
    return [sum(r / 2**k for k, r in enumerate(rewards[t:])) for t in range(len(rewards))]


def briefly():
    return recurl.audit_training(updates=3, episodes=6, seconds=600, sandbox=False)


def test_the_credit_map_holds_the_discounts():
    with briefly() as report:
        reinforce(Drift(), halving)
    expected = [[0, 1, 0, 0, 0], [0, 0.5, 1, 0, 0], [0, 0.25, 0.5, 1, 0]]
    assert np.allclose(report.credit_map.size, expected, atol=1e-4)
    assert (report.verdict, report.rewards_unchecked) == ("clean", [])
    assert "0.25  0.50  1.00" in str(report)
    assert "reward step" in report.to_html()


@pytest.mark.parametrize(
    ("returns_of", "reason"),
    [
        (lambda rewards: [len(rewards)] * len(rewards), "program's own"),
        (lambda rewards: os.system("true") or halving(rewards), "os.system"),
    ],
)
@pytest.mark.slow
def test_what_could_not_be_followed_is_said(returns_of, reason):
    with briefly() as report:
        reinforce(Drift(), returns_of)
    assert report.verdict == "unchecked"
    assert reason in " ".join(report.rewards_unchecked)
    assert "--only state" in report.unchecked[0]


@pytest.mark.slow
def test_a_program_s_own_rewards_are_clean_if_they_stay_in_their_episodes():
    with briefly() as report:
        reinforce(Drift(), lambda rewards: halving([1.0] * len(rewards)))
    assert (report.verdict, report.uses_rewards) == ("clean", False), str(report)


@pytest.mark.slow
def test_a_head_is_found_though_a_prediction_is_older_than_the_replay(audit_corpus):
    report = audit_corpus("a2c_env_list", {"reward + 0.9": "1 + 0.9"})
    assert (report.verdict, report.uses_rewards) == ("clean", False), str(report)


@pytest.mark.slow
def test_replays_change_no_file_no_shared_memory_and_no_env(tmp_path):
    class Logged(Drift):
        def step(self, action):
            os.write(log.fileno(), b".")
            return super().step(action)

    def save():
        shared.add_(1)
        with (tmp_path / "updates").open("a") as file:
            file.write(".")

    children = Path(f"/proc/self/task/{os.getpid()}/children")
    shared, before = torch.zeros(1).share_memory_(), children.exists() and children.read_text()
    with (tmp_path / "steps").open("wb") as log, briefly() as report:
        reinforce(Logged(), halving, save)
    assert report.credit_map is not None
    assert (tmp_path / "steps").stat().st_size == report.env_steps
    assert (tmp_path / "updates").stat().st_size == shared.item() == report.updates - 1
    assert (children.exists() and children.read_text()) == before
    assert not multiprocessing.active_children()


class Team:
    """Two agents that answer in dicts, and share their reward."""

    def reset(self):
        self.left = int(torch.randint(4, 8, ()))
        return {name: torch.randn(3) for name in "ab"}, {}

    def step(self, actions):
        self.left -= 1
        shared = float(torch.rand(())), not self.left, False, {}
        return {name: torch.randn(3) for name in "ab"}, *(dict.fromkeys("ab", x) for x in shared)


class Tried:
    """It takes a trial step when it is made, and only then defines the class of its infos."""

    def __init__(self):
        self.env = Team()
        self.env.reset()
        self.env.step({})
        globals()["Info"] = type("Info", (), {"__module__": __name__})

    def reset(self):
        return self.env.reset()

    def step(self, actions):
        return *self.env.step(actions)[:4], {"a": globals()["Info"]()}


class RunningStat:
    count, mean = 1, 0

    def push(self, x):
        self.count += 1
        self.mean = self.mean + (x - self.mean) / self.count


@pytest.mark.slow
@pytest.mark.parametrize("cuts", [True, False])
@pytest.mark.parametrize(("make", "normalises"), [(Tried, False), (Team, True)])
def test_a_team_s_rewards_are_followed_past_a_wrapper_or_a_normaliser(make, normalises, cuts):
    with briefly() as report:
        env, policy, stat = make(), nn.Linear(3, 1), RunningStat()
        optimizer = torch.optim.SGD(policy.parameters(), 1e-3)
        while True:
            seen, rewards, ends = [], [], []
            for _ in range(4):
                obs, done = env.reset()[0], {"a": False}
                while not done["a"]:
                    x = torch.stack([*obs.values()])
                    normalises and stat.push(x[0])
                    seen.append(x - stat.mean)
                    obs, reward, done, *_ = env.step({})
                    rewards.append(reward["a"] + reward["b"])
                    ends.append(done["a"] and cuts)
            returns = [0.0]
            for reward, end in zip(rewards[::-1], ends[::-1], strict=True):
                returns.insert(0, reward + 0.9 * returns[0] * (not end))
            error = policy(torch.stack(seen))[..., 0] - torch.tensor(returns[:-1])[:, None]
            optimizer.zero_grad()
            error.square().mean().backward()
            optimizer.step()
    codes = {fault.code for fault in report.faults} | set(report.unchecked)
    assert codes == (set() if cuts else {"return-crosses-episode"}), str(report)


@pytest.mark.slow
def test_a_leak_hides_no_fault_in_the_returns(audit_corpus):
    edits = {"keep * state[1]": "state[1]", "(1 - ends) * ": ""}
    report = audit_corpus("ppo_masked_loop", edits)
    assert {fault.code for fault in report.faults} == {"episode-leak", "return-crosses-episode"}


class Endless(recurl.PPO):
    def update(self, rollout):
        rollout.terminated.zero_()
        super().update(rollout)


class Unsqueezed(recurl.PPO):
    def evaluate_actions(self, batch):
        log_prob, entropy, value = super().evaluate_actions(batch)
        return log_prob, entropy, value.mean().expand(1, 1)


@pytest.mark.parametrize(
    ("cls", "codes"),
    [
        (recurl.PPO, set()),
        (Endless, {"terminal-bootstrapped"}),
        (Unsqueezed, {"loss-broadcast"}),
    ],
)
@pytest.mark.slow
def test_an_agent_s_rewards_are_followed(cls, codes):
    envs = gym.make_vec("CartPole-v1", 3, "sync", {"autoreset_mode": "SameStep"})
    agent = cls(envs, hidden_size=8, rollout_length=32, epochs=1, minibatches=1, seed=0)
    report = recurl.audit(agent, updates=3, episodes=6, seconds=600)
    assert {finding.code for finding in report.findings} == codes, str(report)
    assert codes or not report.rewards_unchecked


@pytest.mark.slow
def test_a_minibatch_of_one_short_sequence_raises_no_alarm():
    """Only one of its targets can be compared, so normalising must not be taken for credit."""
    agent = recurl.PPO(CueRecall, num_envs=5, rollout_length=7, hidden_size=11, seed=1)
    report = recurl.audit(agent, updates=2, episodes=2, seconds=600)
    assert (report.verdict, report.rewards_unchecked) == ("clean", []), str(report)
