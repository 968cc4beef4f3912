"""The rows of the long-memory benchmark. Settings were chosen on seeds from 100 up."""

import json
from typing import Any, NamedTuple

from benchmarks.stored import ANNEALED, PLAIN

CORES = ("mingru", "lru", "transformer", "gru", "lstm")


class Row(NamedTuple):
    task: str
    env: Any
    steps: int
    settings: dict
    episodes: int  # that score the final agent
    stop_when_solved: bool = True
    drawn: bool = True  # among the learning curves
    base: dict = PLAIN  # under the settings

    @property
    def core(self):
        return self.settings["core"]

    @property
    def plan(self):
        """What a stored result must have been run with to count for this row."""
        return json.dumps([self.task, self.steps, self.episodes, self.settings], sort_keys=True)


def t_maze(core, length):
    settings = dict(
        core=core,
        env_kwargs={"length": length},
        hidden_size=32,
        head_sizes=(),
        prev_action=True,
        prev_reward=True,
        num_envs=32,
        rollout_length=length + 2,  # an episode, and the row of its final observation
        epochs=2,
        minibatches=8,
        gamma=0.9,
        gae_lambda=0.5,
        normalize_advantages=False,
        entropy_coef=0.07,
        adam_epsilon=1e-8,
        learning_rate=5e-3,
        learning_rate_schedule="constant",
    )
    if core == "transformer":
        settings |= dict(hidden_size=16, attention_window=length + 1)
    steps = 10_000 * length
    return Row(f"T-maze {length}", "recurl/TMaze-v0", steps, settings, 200, drawn=length == 250)


def popgym(task, steps, stop_when_solved=False, **settings):
    """An action in the card games pays at once and changes nothing after it, hence gamma 0."""
    common = dict(
        num_envs=32,
        epochs=2,
        minibatches=8,
        gamma=0.0,
        entropy_coef=0.01,
        learning_rate=3e-3,
        learning_rate_schedule="linear",
    )
    env = f"popgym:popgym-{task}-v0"
    return Row(task, env, steps, common | settings, 1000, stop_when_solved)


def memory_preset(task, env, episodes, **env_kwargs):
    settings = dict(core="mixed", preset="memory", env_kwargs=env_kwargs)
    return Row(f"{task} preset", env, 3_000_000, settings, episodes, drawn=False, base={})


ATTENTION = dict(core="transformer", hidden_size=32, attention_window=64)

PLAN = [
    memory_preset("Hallway 9", "recurl/Hallway-v0", 1000),
    memory_preset("T-maze 250", "recurl/TMaze-v0", 200, length=250),
    *(t_maze(core, 250) for core in CORES),
    popgym("RepeatFirstEasy", 60_000, **ATTENTION, rollout_length=52, prev_action=True),
    popgym("RepeatPreviousEasy", 50_000, **ATTENTION, rollout_length=52),
    popgym("RepeatPreviousMedium", 80_000, **ATTENTION, rollout_length=104),
    popgym("RepeatPreviousHard", 100_000, **ATTENTION, rollout_length=78),
    popgym("CountRecallEasy", 300_000, core="lru", rollout_length=52, entropy_coef=0.05),
    popgym(
        "PositionOnlyCartPoleHard",
        1_000_000,
        stop_when_solved=True,
        core="gru",
        hidden_size=32,
        head_sizes=(),
        prev_action=True,
        num_envs=64,
        rollout_length=32,
        epochs=4,
        minibatches=4,
        gamma=0.99,
        gae_lambda=0.9,
        normalize_advantages=False,
        entropy_coef=0.0,
        learning_rate=5e-3,
    ),
    popgym(
        "AutoencodeEasy",
        5_000_000,
        preset="memory",
        core="lru",
        hidden_size=128,
        num_layers=2,
        prev_action=False,
        num_envs=16,
        minibatches=16,
        learning_rate=4e-3,
    )._replace(base=ANNEALED),
    *(t_maze(core, length) for length in (500, 1000) for core in CORES),
]
