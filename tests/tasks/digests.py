"""Checksums of long random plays. Run it on a release to record what that release does."""

import hashlib

import gymnasium as gym
import numpy as np

import recurl.tasks  # noqa: F401

RELEASED = [  # at commit 0bc6e82
    ("Counter", {}, "526a26933f431dd9"),
    ("TMaze", {"length": 1}, "530e114b9ffb6b27"),
    ("TMaze", {"length": 4}, "e55a6ff6f0950bfd"),
    ("Mailing", {}, "bbcd7681a9f91996"),
    ("Mailing", {"causes": 5}, "e52317312dd0f392"),
    ("Hallway", {"size": 7}, "4b068d98c17f2637"),
    ("Hallway", {"size": 11}, "56196c0bd82efcb8"),
    ("Hallway", {"size": 17}, "b68a4fd28510cf2f"),
]


def digest(name, settings, steps=4000):
    """Of all that the env returns, its first frames, and its generator's state at the end."""
    env = gym.make(f"recurl/{name}-v0", render_mode="rgb_array", **settings)
    total = hashlib.sha256()

    def note(observation, *rest):
        total.update(repr((str(observation.dtype), observation.tolist(), rest)).encode())

    note(*env.reset(seed=0))
    for time, draw in enumerate(np.random.default_rng(0).integers(1000, size=steps)):
        answer = env.step(int(draw % env.action_space.n))
        note(*answer)
        if time < 200:
            total.update(env.render().tobytes())
        if any(answer[2:4]):
            note(*env.reset())
    total.update(repr(env.np_random.bit_generator.state).encode())
    return total.hexdigest()[:16]


if __name__ == "__main__":
    print([digest(name, settings) for name, settings, _ in RELEASED])
