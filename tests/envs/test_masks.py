"""Action masks as other libraries give them: obeyed or refused, never inverted or ignored."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import recurl
from recurl import RecurlError
from tests.probes import MODES, vector

NAMED = Dict([("z", Discrete(3)), ("aim", Box(-1, 1, (1,))), ("a", Discrete(2))])
LAST, FIRST = np.int8([0, 0, 1]), np.int8([1, 0])


class Game(gym.Env):
    """Gives `mask` in its "info", from a "method" or under a key of its observation."""

    def __init__(self, actions, mask, where, mask_space=None):
        self.action_space, self.mask, self.where, self.played = actions, mask, where, []
        masks = {where: mask_space} if mask_space is not None else {}
        self.observation_space = Dict(masks | {"x": Discrete(1)})
        if where == "method":
            self.action_masks = lambda: mask

    def reset(self, *, seed=None, options=None):
        info = {"action_mask": self.mask} if self.where == "info" else {}
        own = {self.where: self.mask} if self.where in self.observation_space.keys() else {}  # noqa: SIM118
        return own | {"x": 0}, info

    def step(self, action):
        self.played.append(choices(action))
        observation, info = self.reset()
        return observation, 0.0, len(self.played) % 3 == 0, False, info


def choices(action):
    parts = (action["z"], action["a"]) if isinstance(action, dict) else action
    return tuple(np.ravel(parts).tolist())


@pytest.mark.parametrize("where", ["info", "method", "vector"])
@pytest.mark.parametrize(
    ("actions", "mask"),
    [
        (MultiDiscrete([3, 2]), (LAST, FIRST)),
        (MultiDiscrete([3, 2]), [[False, False, True], [True, False]]),
        (Tuple([Discrete(3), Discrete(2)]), (LAST, FIRST)),
        (NAMED, {"a": FIRST, "aim": None, "z": LAST}),
        (NAMED, np.float32([0, 0, 1, 1, 0])),
    ],
)
def test_a_mask_in_parts(actions, mask, where):
    game = Game(actions, mask, where.replace("vector", "info"))
    env = vector(MODES[1], lambda: game) if where == "vector" else game
    agent = recurl.A2C(env, rollout_length=12).learn(1)
    assert set(game.played) == {(2, 0)}
    assert choices(agent.predict({"x": 0}, action_mask=mask)[0]) == (2, 0)


def test_a_batch_of_masks_by_env_or_by_part():
    agent, x = recurl.PPO(Game(MultiDiscrete([2, 2]), None, "")), {"x": np.zeros(3, int)}
    first, second = np.eye(2)[[0, 1, 1]], np.eye(2)[[1, 1, 0]]
    for mask in (first, second), list(zip(first, second, strict=True)), np.hstack([first, second]):
        assert agent.predict(x, action_mask=mask)[0].tolist() == [[0, 1], [1, 1], [1, 0]]
    with pytest.raises(RecurlError, match="by env or by part"):
        agent.predict({"x": [0, 0]}, action_mask=(np.eye(2)[[0, 0]], np.eye(2)[[1, 1]]))


@pytest.mark.parametrize("algorithm", [recurl.PPO, recurl.DRQN])
def test_a_mask_in_the_observation(algorithm, tmp_path):
    game = Game(Discrete(3), LAST, "action_mask", MultiBinary(3))
    algorithm(game, rollout_length=12).learn(24).save(tmp_path)
    assert set(game.played) == {(2,)}
    observations = {"x": np.zeros(30, int), "action_mask": np.eye(3, dtype=int)[[0, 1, 2] * 10]}
    agent = recurl.load(tmp_path)
    assert agent.predict(observations)[0].tolist() == [0, 1, 2] * 10
    with pytest.raises(RecurlError, match="allows no action"):
        agent.predict({"x": 0, "action_mask": LAST}, action_mask=[1, 1, 0])
    assert (
        recurl.load(tmp_path, action_masks=False).predict(observations)[0].tolist()
        != [0, 1, 2] * 10
    )


def test_an_observed_mask_in_parts_follows_the_actions_order(tmp_path):
    space = Dict(a=MultiBinary(2), z=MultiBinary(3))
    game = Game(NAMED, {"a": FIRST, "z": LAST}, "action_mask", space)
    recurl.A2C(game, rollout_length=12).learn(1)
    assert set(game.played) == {(2, 0)}


@pytest.mark.parametrize("where", ["info", "method", "action_mask", "predict"])
@pytest.mark.parametrize("forbidden", [-1e8, 1e9, -np.inf])
def test_an_additive_mask_is_refused(where, forbidden):
    mask, space = np.float32([0, forbidden, forbidden]), Box(-np.inf, np.inf, (3,))
    game = Game(Discrete(3), mask, where, space if where == "action_mask" else None)
    agent = recurl.A2C(game)
    with pytest.raises(RecurlError, match="mask"):
        agent.predict({"x": 0}, action_mask=mask) if where == "predict" else agent.learn(1)
    assert not game.played


def test_parts_of_the_wrong_sizes_are_refused():
    with pytest.raises(RecurlError, match="must have 3 flags, not 2"):
        recurl.A2C(Game(MultiDiscrete([3, 2]), (FIRST, LAST), "info")).learn(1)


@pytest.mark.parametrize(("key", "size"), [("mask", 3), ("action_mask", 4)])
def test_what_may_be_a_mask_gets_a_warning(key, size, caplog):
    recurl.A2C(Game(Discrete(3), None, key, MultiBinary(size)))
    assert f"obs[{key!r}] is only an input" in caplog.text
