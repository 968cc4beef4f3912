import copy
import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import recurl
from recurl.agents import exploration
from recurl.agents.exploration import WINDOW, episodic_novelty, rarity, reward_density
from recurl.returns import gae
from tests.envs import Scripted

SMALL = dict(core="gru", hidden_size=8, num_envs=8, rollout_length=64, epochs=1, seed=0)


class Walk(gym.Env):
    """A walk on a line of 12 cells. `show(place, rng)` is seen, and `pay(place, action)` paid."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=None, show=None, pay=lambda place, action: 0.0, length=30):
        self.observation_space = spaces.Discrete(12) if space is None else space
        self.show, self.pay, self.length = show or (lambda place, rng: place), pay, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.time = 0
        return self.show(0, self.np_random), {}

    def step(self, action):
        self.place, self.time = int(np.clip(self.place + 2 * action - 1, 0, 11)), self.time + 1
        seen, reward = self.show(self.place, self.np_random), self.pay(self.place, action)
        return seen, reward, False, self.time == self.length, {"place": self.place}


class Watched(recurl.PPO):
    def update(self, rollout):
        self.rollout = rollout
        super().update(rollout)


def rollouts(count, **env):
    agent = Watched(lambda: Walk(**env), learning_rate=0, normalize_observations=False, **SMALL)
    return [agent.rollout for _, _ in zip(range(count), agent.updates(10**6), strict=False)]


def first_visits(found):
    """For each rollout [T, B]: whether the action led where none of its episode had before."""
    flags = [torch.zeros_like(rollout.valid) for rollout in found]
    for column in range(found[0].valid.shape[1]):
        for rollout, is_new in zip(found, flags, strict=True):
            for t in rollout.valid[:, column].nonzero()[:, 0]:
                if rollout.first[t, column]:
                    place, seen = 0, set()
                place = int(np.clip(place + 2 * int(rollout.action[t, column]) - 1, 0, 11))
                is_new[t, column] = place not in seen
                seen.add(place)
    return flags


def picture(place, rng):
    return np.repeat(np.arange(36)[None, :, None] // 3 == place, 36, 0).astype(np.uint8) * 255


FORMS = {
    "discrete": {},
    "number": dict(space=spaces.Box(0, 1e4, (1,)), show=lambda x, rng: np.float32([900 + x])),
    "wide": dict(space=spaces.MultiBinary(300), show=lambda x, rng: np.int8(np.r_[:300] % 12 == x)),
    "image": dict(space=spaces.Box(0, 255, (36, 36, 1), np.uint8), show=picture),
    "beside noise": dict(
        space=spaces.Dict(place=spaces.Discrete(12), noise=spaces.Box(-9, 9, (5,))),
        show=lambda x, rng: dict(place=x, noise=np.float32(rng.normal(size=5))),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_only_first_visits_earn_a_bonus_also_across_rollouts(form):
    found = rollouts(2, length=100, **FORMS[form])
    bonus, is_new = found[-1].extras["exploration_bonus"], first_visits(found)[-1]
    assert bonus[is_new].median() > 0.01
    assert bonus[~is_new].max() < 0.05 * bonus[is_new].median()


def test_noise_earns_nothing():
    space = spaces.Box(-9, 9, (20,))
    (rollout,) = rollouts(1, space=space, show=lambda _, rng: np.float32(rng.normal(size=20)))
    first_steps = rollout.first  # which have nothing to be compared with
    assert not rollout.extras["exploration_bonus"][~first_steps].any()


def test_episodic_novelty_is_the_distance_to_the_nearest_in_the_window():
    rng = np.random.default_rng(0)
    z = torch.from_numpy(rng.normal(size=(WINDOW + 150, 3, 2))).float()
    episode = torch.from_numpy(rng.random(z.shape[:2]) < 0.005).cumsum(0)
    is_real = torch.from_numpy(rng.random(z.shape[:2]) < 0.9)
    found = episodic_novelty(z, episode, is_real)
    for t, b in is_real[WINDOW:].nonzero().tolist():
        counts = is_real[t : t + WINDOW, b] & (episode[t : t + WINDOW, b] == episode[t + WINDOW, b])
        distances = (z[t : t + WINDOW, b] - z[t + WINDOW, b]).norm(dim=1)[counts]
        assert found[t, b] == pytest.approx(min([1, *distances.tolist()]), abs=0.011)


def test_rarity_is_the_inverse_root_of_a_place_s_share():
    z = torch.zeros(100, 10, 1)
    z[:, 0] = 5
    found = rarity(z, torch.ones(100, 10, dtype=torch.bool))
    assert found[0, :2].tolist() == pytest.approx([0.1**-0.5, 0.9**-0.5], rel=0.1)


def test_costs_of_living_and_of_effort_are_no_news():
    action = torch.rand(1000, 1) * 2 - 1
    features, cost = torch.cat([action, action**2], 1), -1 - 0.1 * action[:, 0] ** 2
    assert reward_density(cost, features) == 0
    assert reward_density(cost + 100 * (torch.arange(1000) < 5), features) < 0.03
    assert reward_density(cost - torch.rand(1000), features) > 0.5
    assert reward_density(torch.ones(1000), features) == 1


def weights(pay, steps=3000):
    agent = recurl.PPO(lambda: Walk(pay=pay), learning_rate=0, **SMALL)
    return [metrics["exploration_bonus"] for metrics in agent.updates(steps)]


def test_the_bonus_lasts_until_rewards_are_found_and_then_ends(monkeypatch):
    monkeypatch.setattr(exploration, "_SPARSE_STEPS", 2400)
    assert set(weights(lambda place, action: -1.0)) == {1}
    assert set(weights(lambda place, action: 1.0)) == {0}
    fading = weights(lambda place, action: float(place == 7))
    assert fading[0] > 0.5 > fading[3] > 0 == fading[-1]


def test_the_bonus_reaches_the_targets_and_not_the_log():
    agent = Watched(Walk, **SMALL)
    (metrics,) = agent.updates(1)
    rollout, value = agent.rollout, agent.rollout.extras["value"][..., 0]
    ends = rollout.terminated, rollout.truncated
    bonus = rollout.extras["exploration_bonus"]
    expected = gae(bonus, value, value.roll(-1, 0), *ends, 0.99, 0.8, valid=rollout.valid) + value
    assert bonus.any()
    assert metrics["return"] == 0
    torch.testing.assert_close(
        agent.sequences_with_targets(rollout).extras["target"], expected[:-1]
    )


def test_a_weight_of_zero_turns_it_off():
    agent = Watched(Walk, exploration_bonus=0, **SMALL).learn(1)
    assert "exploration_bonus" not in agent.rollout.extras


def test_several_calls_train_as_one_does():
    whole, parts = (recurl.PPO(Walk, **SMALL) for _ in range(2))
    whole.learn(1400)
    while parts.steps < whole.steps:
        parts.learn(1)
    torch.testing.assert_close(parts.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_saved_agent_does_not_begin_to_explore_again(tmp_path):
    agent = recurl.PPO(lambda: Walk(pay=lambda place, action: 1.0), **SMALL)
    agent.bonus_fade.evidence = 1.0
    agent.save(tmp_path)
    assert next(recurl.load(tmp_path, env=Walk).updates(1))["exploration_bonus"] == 0


def test_its_state_brings_the_same_bonus():
    agent = Watched(lambda: Walk(length=100), **SMALL).learn(1)
    twin = exploration.NoveltyBonus(0.99)
    twin.load_state_dict(copy.deepcopy(agent.novelty_bonus.state_dict()))
    preprocessor = copy.deepcopy(agent.preprocessor)
    rollout = agent.learn(1).rollout
    found = twin(dataclasses.replace(rollout, extras={}), preprocessor, agent.ranks)
    assert torch.equal(found, rollout.extras["exploration_bonus"])


@pytest.mark.slow
def test_the_audit_finds_no_fault_in_it():
    sizes = dict(num_envs=4, rollout_length=16, hidden_size=8, epochs=1, minibatches=1)
    agent = recurl.PPO("recurl/TMaze-v0", env_kwargs={"length": 3}, seed=0, **sizes)
    report = recurl.audit(agent, updates=4, episodes=6, seconds=600)
    assert (report.verdict, report.findings) == ("clean", []), str(report)


@pytest.mark.slow
def test_it_leads_to_the_far_end_without_any_reward():
    def farthest(weight):
        settings = SMALL | dict(exploration_bonus=weight, epochs=4, learning_rate=0.01)
        agent = Watched(lambda: Walk(length=14), **settings)
        return float((agent.learn(8000).rollout.inputs["obs"] >= 8).float().mean())

    assert farthest(1) > max(0.15, 3 * farthest(0))


def test_quick_outcomes_count_as_dense_only_after_a_while(monkeypatch):
    monkeypatch.setattr(exploration, "_OUTCOMES_FROM", 200)
    monkeypatch.setattr(exploration, "_OUTCOMES_BY", 700)
    agent = recurl.PPO(lambda: Scripted([0, 1], rewards=[[0.0, 1.0]]), **SMALL)
    found = [metrics["exploration_bonus"] for metrics in agent.updates(1000)]
    assert found[0] == 1 > found[1] > 0.01 > found[2]


@pytest.mark.parametrize(
    ("rewards", "ends"),
    [([-1, -1, -1], True), ([-1, -1, 0], True), ([-1, -1, -9], False), ([-1, -1, 9], False)],
)
def test_it_ends_soon_once_a_race_has_reached_its_goal(rewards, ends, monkeypatch):
    monkeypatch.setattr(exploration, "_RACE_STEPS", 500)
    agent = recurl.PPO(lambda: Scripted([0, 1, 2], rewards=[rewards]), **SMALL)
    *_, last = agent.updates(1000)
    assert last["exploration_bonus"] == (0 if ends else 1)
