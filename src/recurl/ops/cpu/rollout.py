"""Everything in a rollout that is not the env: checking, recording, the network, and sampling.

The rollout's arrays are [length + 1, envs, ...]. The envs' answers [envs, ...] are those of
next-step autoreset. `Collector._advance` is the definition.
"""

import math
from typing import Annotated, Any

from recurl.ops.categorical import FORBIDDEN
from recurl.ops.cpu.features import Input, Reading, step_shard
from recurl.ops.cpu.jit import Kernel, inline
from recurl.ops.cpu.passes import new_shard, open_shard, shards_of
from recurl.ops.cpu.pointers import Bytes, Doubles, Floats, Integers, Record, call, copy_bytes
from recurl.ops.cpu.records import Job, Shard
from recurl.ops.cpu.scalars import read, write
from recurl.ops.cpu.simd import copy
from recurl.ops.rollout import CATEGORICAL, EPSILON_GREEDY, GAUSSIAN


class Answer(Record):
    """One of the envs' observations [envs, size], and its rows in the rollout."""

    answer: Bytes
    rows: Bytes
    dtype: int
    size: int
    bytes: int  # for each env
    low: Doubles  # what it may hold; or null
    high: Doubles


class Kept(Record):
    """A part of the state [envs, size], and where it is stored every `stride` rows."""

    now: Floats
    stored: Floats
    size: int


class Actions(Record):
    kind: int
    entries: int
    size: int  # of the "action" head
    parameters: Floats  # that head's outputs, in the rollout
    noise: Doubles  # [length, envs, noise_size]
    noise_size: int
    counts: Integers
    spread: Doubles  # each entry's deviation; each env's epsilon; the bounds of a log deviation
    masks: Bytes  # in the rollout, or null
    mask_answer: Bytes
    selected: Annotated[Any, Input]  # the list that the action is an index into, or null
    most: int  # its rows
    choices: Integers  # the rollout's actions, if they are discrete
    numbers: Floats  # and if they are not
    previous_choices: Integers  # the input "prev_action", or null
    previous_numbers: Floats
    to_env: Doubles  # [entries, 4]: center, radius, low and high
    for_env: Bytes
    dtype: int


class Rollout(Record):
    job: Annotated[Any, Job]  # one step, which moves the state on in place
    reading: Annotated[Any, Reading]
    glance: Annotated[Any, Job]  # the same for the last row, after which the state is dropped
    envs: int
    length: int
    stride: int
    start: int  # the rows that this call reads
    stop: int
    answers: Annotated[Any, Answer]
    answer_count: int
    kept: Annotated[Any, Kept]
    kept_count: int
    actions: Annotated[Any, Actions]
    step_envs: int  # the address of compiled envs' step, or 0
    envs_data: int
    reward_answer: Doubles
    terminated_answer: Bytes
    truncated_answer: Bytes
    success_answer: Bytes
    reward: Floats
    previous_reward: Floats  # or null
    terminated: Bytes
    truncated: Bytes
    valid: Bytes
    exact_reward: Doubles  # for the episodes' returns
    success: Bytes
    ended: Bytes  # [envs]
    failed: Integers  # [envs]: the step that raised, negated, or whose answer is bad; else 0


@Kernel
def _take_observation(rollout: Rollout, t: int, env: int) -> bool:
    """Into row t; false if it is not finite, outside its space, or allows no action."""
    row, actions = t * rollout.envs + env, rollout.actions
    for index in range(rollout.answer_count):
        given = rollout.answers + index
        answer, target = given.answer + env * given.bytes, given.rows + row * given.bytes
        copy_bytes(answer, target, given.bytes)
        for i in range(given.size if given.low else 0):
            if not given.low[i] <= read(answer, given.dtype, i) <= given.high[i]:
                return False
    if actions.masks:
        answer, target = (
            actions.mask_answer + env * actions.size,
            actions.masks + row * actions.size,
        )
        end, is_empty = 0, False
        for k in range(actions.entries):
            begin, end, allowed = end, end + actions.counts[k], 0
            for j in range(begin, end):
                allowed += answer[j]
            is_empty = is_empty or allowed == 0
        for j in range(actions.size):
            target[j] = 1 if is_empty else answer[j]
        return rollout.ended[env] or not is_empty  # nobody acts on a final observation
    return True


@Kernel
def _record(rollout: Rollout, t: int, env: int) -> bool:
    """What came of step t; false if the env's answer is bad."""
    row, actions = t * rollout.envs + env, rollout.actions
    valid, after = not rollout.ended[env], row + rollout.envs
    reward = rollout.reward_answer[env] if valid else 0.0
    rollout.valid[row], rollout.job.first[after] = valid, not valid
    rollout.reward[row], rollout.exact_reward[row] = reward, reward
    rollout.success[row] = rollout.success_answer[env]
    rollout.terminated[row] = rollout.terminated_answer[env] if valid else 0
    rollout.truncated[row] = rollout.truncated_answer[env] if valid else 0
    rollout.ended[env] = rollout.terminated[row] or rollout.truncated[row]
    if rollout.previous_reward:
        rollout.previous_reward[after] = reward
    for k in range(actions.entries):
        if actions.previous_choices:
            actions.previous_choices[after * actions.entries + k] = actions.choices[
                row * actions.entries + k
            ]
        elif actions.previous_numbers:
            number = actions.numbers[row * actions.entries + k]
            actions.previous_numbers[after * actions.entries + k] = min(max(number, -1.0), 1.0)
    return _take_observation(rollout, t + 1, env) and math.isfinite(rollout.reward[row])


@Kernel
def _choose(actions: Actions, row: int, env: int) -> None:
    """`Distribution.sample` from the noise that was drawn, and `Spaces.to_env`."""
    parameters, noise = (
        actions.parameters + row * actions.size,
        actions.noise + row * actions.noise_size,
    )
    kind, entries, end = actions.kind, actions.entries, 0
    explores = kind == EPSILON_GREEDY and noise[actions.size] < actions.spread[env]
    for k in range(entries):
        if actions.choices:
            begin, end, highest, best = end, end + actions.counts[k], -math.inf, 0
            for j in range(begin, end):
                score = parameters[j] + (noise[j] if kind == CATEGORICAL else 0.0)
                if explores:
                    score = noise[j] if parameters[j] > FORBIDDEN / 2 else -1.0
                if score > highest:
                    highest, best = score, j - begin
            actions.choices[row * entries + k], action = best, 1.0 * best
        else:
            if kind == GAUSSIAN:
                action = parameters[k] + actions.spread[k] * noise[k]
            else:
                log_std = min(max(parameters[entries + k], actions.spread[0]), actions.spread[1])
                action = math.tanh(parameters[k] + math.exp(log_std) * noise[k])
            actions.numbers[row * entries + k] = action
            action = actions.numbers[row * entries + k]
        scale = actions.to_env + 4 * k
        action = scale[0] + scale[1] * action
        action = scale[2] if action < scale[2] else scale[3] if action > scale[3] else action
        write(actions.for_env, actions.dtype, env * entries + k, action)


@inline
def _is_present(actions: Actions, row: int, j: int) -> bool:
    given = actions.selected
    rows, size = given.rows + row * given.bytes, given.size // actions.most
    return j < actions.most and read(rows, given.dtype, j * size) > 0.5


@Kernel
def _forbid_absent(actions: Actions, row: int) -> None:
    """`Preprocessor._only_present`, after the env's own mask."""
    masks, has_choice = actions.masks, False
    for j in range(actions.size):
        is_allowed = masks[row * actions.size + j] != 0 if masks else True
        has_choice |= is_allowed and _is_present(actions, row, j)
    otherwise = actions.size if masks else 1  # so many stay as they are, if there is no choice
    for j in range(actions.size):
        if not (_is_present(actions, row, j) if has_choice else j < otherwise):
            actions.parameters[row * actions.size + j] = FORBIDDEN


@inline
def _act(rollout: Rollout, shard: Shard, t: int) -> None:
    actions, stores = rollout.actions, t < rollout.length and t % rollout.stride == 0
    shard.time, shard.job = t, rollout.glance if t == rollout.length else rollout.job
    for index in range(rollout.kept_count if stores else 0):
        kept, env = rollout.kept + index, shard.columns[0]
        row = t // rollout.stride * rollout.envs + env
        copy(kept.now + env * kept.size, kept.stored + row * kept.size, shard.width * kept.size)
    step_shard(rollout.reading, shard)
    for b in range(shard.width):
        row = t * rollout.envs + shard.columns[b]
        for j in range(row * actions.size, (row + 1) * actions.size if actions.masks else 0):
            if not actions.masks[j]:
                actions.parameters[j] = FORBIDDEN
        if actions.selected:
            _forbid_absent(actions, row)
        if t < rollout.length:
            _choose(actions, row, shard.columns[b])


@Kernel
def advance(rollout: Rollout, group: int, thread: int) -> None:
    """For each row: records the step that led to it, acts, and steps envs that are compiled."""
    shard, (start, stop) = new_shard(), shards_of(rollout.job, group)
    for index in range(start, stop):
        open_shard(shard, rollout.job, group, thread, index)
        first_env, last_env = shard.columns[0], shard.columns[0] + shard.width
        for t in range(rollout.start, rollout.stop):
            for env in range(first_env, last_env if t else 0):
                if not _record(rollout, t - 1, env):
                    rollout.failed[env] = t
                    return
            _act(rollout, shard, t)
            steps_envs = rollout.step_envs and t < rollout.length
            if steps_envs and call(rollout.step_envs, (rollout.envs_data, first_env, last_env)):
                rollout.failed[first_env] = -(t + 1)
                return
