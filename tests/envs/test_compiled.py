"""Compiled envs against their own Python form, stepped by `SerialEnvs`."""

import contextlib
import copy
import ctypes
import functools
import inspect
import math
import pickle
import random
import signal
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import TimeLimit

import recurl
from recurl import RecurlError
from recurl.envs.compiled import CompiledEnvs, batch, flow, program, replay
from recurl.envs.maker import EnvMaker
from recurl.envs.vector.serial import SerialEnvs
from recurl.stateful import CannotRestore
from recurl.tasks.tmaze import TMaze

SIZE = 5
TASKS = [name for name in gym.registry if name.startswith("recurl/") and "Pong" not in name]


def look(env, obs):
    obs["near"][0][0, 1] = env.table[env.row, 1] * env.gain
    obs["near"][1][()] = env.row % 3 - 1
    obs["lamps"][env.row % 4] = 1
    obs["level"] = np.clip(env.trail[0], -1, 1.5) ** 2 + float(env.row % 2 == 0)
    for entry in range(5):
        env.action_mask[entry] = entry != env.row % 5


def shop_reset(env, obs, rng):
    env.row = rng.integers(len(env.table) - 10)
    env.trail[0], env.trail[1], env.spent = rng.normal(), 0, 0
    look(env, obs)


def shop_step(env, action, obs, rng):
    env.trail += rng.uniform(-1, 1)
    env.row += 1
    env.spent += action[0] - action[1]
    env.is_success = env.spent > 0
    look(env, obs)
    return env.trail[1] ** 2 + rng.integers(-3, 2**40), rng.random() < 0.1, env.row % 11 == 0


def shop(gain=2.0):
    """Has a bit of everything."""
    near = spaces.Tuple([spaces.Box(-99, 99, (2, 2)), spaces.Discrete(3, start=-1)])
    level = spaces.Box(0, 1e9, (), np.float64)
    state = dict(row=0, spent=0, trail=np.zeros(2), is_success=False, action_mask=np.ones(5, bool))
    env = recurl.CompiledEnv(
        shop_reset,
        shop_step,
        spaces.Dict(near=near, lamps=spaces.MultiBinary(4), level=level),
        spaces.MultiDiscrete([2, 3], np.int8, start=[0, -1]),
        state=state,
        constants=dict(table=np.arange(80.0).reshape(2, 40).T / 3, gain=gain),
    )
    return TimeLimit(env, 6)


def idle(env, obs, rng):
    pass


def simple(step, reset=idle, **variables):
    variables = variables or dict(state=dict(count=0, row=np.zeros(2)), constants=dict(rate=1.0))
    return recurl.CompiledEnv(reset, step, spaces.Box(-9, 9, (2,)), spaces.Discrete(4), **variables)


def opened(env, size=SIZE, masks=True, **kwargs):
    return EnvMaker(env, kwargs).open(size, 1, masks)


def in_python(env):
    maker = EnvMaker(env, {})
    return SerialEnvs([maker.factory() for _ in range(SIZE)], maker.spaces, True)


def play(envs, steps, seed=0, may_wait=False):
    space = copy.deepcopy(envs.envs[0].action_space)
    space.seed(seed)
    played, waiting = [], np.zeros(SIZE, bool)
    for _ in range(steps):
        actions = np.array([space.sample() for _ in range(SIZE)])
        played.append(step := envs.step(actions, waiting if may_wait else None))
        waiting = waiting | (step.terminated | step.truncated) & (np.arange(SIZE) > 1)
    return played


def assert_same(got, expected):
    np.testing.assert_equal(got, expected)
    for name, array in expected[0].observations.items():
        assert got[0].observations[name].dtype == array.dtype


@pytest.mark.parametrize("env", [pytest.param(shop, marks=pytest.mark.slow), *TASKS])
def test_steps_as_in_python(env):
    compiled, plain = opened(env), in_python(env)
    assert isinstance(compiled, CompiledEnvs)
    for seed, may_wait in ((3, False), (4, True)):
        np.testing.assert_equal(compiled.reset(seed), plain.reset(seed))
        steps = 60 if may_wait else 450
        assert_same(play(compiled, steps, seed, may_wait), play(plain, steps, seed, may_wait))


@pytest.mark.filterwarnings("ignore:.*Casting input")
@pytest.mark.slow
def test_is_a_gymnasium_env():
    check_env(shop().unwrapped, skip_render_check=True)
    env = shop()
    assert env.reset(seed=0)[1]["action_mask"].sum() == 4
    assert env.step([1, -1])[4]["is_success"] is True
    for action in ([2, 0], [0.5, 0], [0], None):
        with pytest.raises(RecurlError, match="has no action"):
            env.step(action)
    assert "action_mask" not in opened(shop, masks=False).reset(0)


@pytest.mark.slow
def test_the_python_form_needs_neither_numba_nor_torch():
    code = (
        "import sys; sys.modules['numba'] = sys.modules['torch'] = None\n"
        "from recurl.envs.maker import EnvMaker\n"
        "envs = EnvMaker('recurl/Counter-v0', {}).open(2, 1, True)\n"
        "print(type(envs).__name__, envs.reset(0)['obs'].sum())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "SerialEnvs 2.0\n"


@pytest.mark.slow
def test_threads_step_disjoint_ranges_through_the_native_entry():
    compiled, plain = opened(shop), in_python(shop)
    compiled.reset(0), plain.reset(0)
    native = compiled._native
    entry = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(native.entry)
    actions = np.array([[1, 0], [0, 1]] * SIZE, np.int8)[:SIZE]
    assert all(array.flags.c_contiguous for array in (native.actions, *native[4:8]))
    with ThreadPoolExecutor(2) as pool:
        for _ in range(30):
            native.actions[:] = actions
            assert not any(pool.map(entry, [native.data] * 2, (0, 2), (2, SIZE)))
            step = plain.step(actions)
            success = (
                [-1] * SIZE if step.report is None else np.nan_to_num(step.report[:, 0], nan=-1)
            )
            np.testing.assert_equal(native[3:8], (*step[:4], success))


@pytest.mark.parametrize(
    "env",
    [pytest.param(shop, marks=pytest.mark.slow), "recurl/PendulumNoVel-v0", "recurl/Hallway-v0"],
)
def test_saved_and_copied_envs_carry_on(env):
    original = opened(env)
    original.reset(1)
    last = play(original, 23)[-1]
    saved, restored = copy.deepcopy(original.state_dict()), opened(env)
    restored.load_state_dict(saved, last.observations, np.zeros(SIZE))
    copies = [restored, copy.deepcopy(original), pickle.loads(pickle.dumps(original))]
    expected = play(original, 200, seed=1)
    del original
    for other in copies:
        np.testing.assert_equal(other._native.observations, last.observations)
        assert_same(play(other, 200, seed=1), expected)


@pytest.mark.slow
def test_a_state_is_not_put_into_other_envs():
    original = opened(shop)
    first = original.reset(0)
    for other in (opened(shop, gain=3.0), opened(shop, size=2), opened("recurl/TMaze-v0")):
        with pytest.raises(CannotRestore):
            other.load_state_dict(original.state_dict(), first, np.zeros(SIZE))


@pytest.mark.parametrize("env", TASKS)
def test_an_action_log_resumes_in_mid_episode(env):
    plain = in_python(env)
    returns = np.zeros(SIZE)
    plain.expect_checkpoints()
    plain.reset(7)
    for step in (played := play(plain, 55)):
        returns = np.where(step.terminated | step.truncated, 0, returns + step.reward)
    compiled = opened(env)
    compiled.load_state_dict(copy.deepcopy(plain.state_dict()), played[-1].observations, returns)
    assert_same(play(compiled, 160), play(plain, 160))


class OwnStep(TMaze):
    def step(self, action):
        return super().step(0)


def patched():
    env = TMaze()
    env.reset = env.reset
    return env


def test_what_would_be_bypassed_runs_in_python():
    assert isinstance(opened(TMaze), CompiledEnvs)
    kinds = iter([shop, TMaze])
    for env in (OwnStep, patched, lambda: gym.Wrapper(TMaze()), TMaze()):
        assert isinstance(opened(env), SerialEnvs)
    assert isinstance(EnvMaker(TMaze, {}).open(2, 3, True), SerialEnvs)
    assert not batch.can_compile([make() for make in kinds], EnvMaker(shop, {}).spaces)


def test_attributes_stay_live_while_compiled():
    envs = opened("recurl/TMaze-v0", render_mode="rgb_array")
    envs.reset(0)
    envs.envs[1].unwrapped.length = 1
    first = envs.envs[0].render()
    assert envs.step(np.zeros(SIZE, int)).observations["obs"][:, 0].tolist() == [0, 1, 0, 0, 0]
    assert envs.envs[0].unwrapped.x == 1
    assert (envs.envs[0].render() != first).any()
    with pytest.raises(RecurlError, match="length holds int64"):
        envs.envs[0].unwrapped.length = 2.5


BONUS, SMALL, LARGE = 1.0, np.zeros(1), np.zeros(200_000)
settings = types.ModuleType("settings")
settings.scale = 1
count = 0  # not what `env.count` reads


def reads_globals(env, action, obs, rng):
    return settings.scale * (BONUS + SMALL[0] + LARGE[-1]) + env.count, False, False


@pytest.mark.slow
def test_compiles_again_only_when_what_the_functions_read_has_changed(monkeypatch):
    envs, here = opened(lambda: simple(reads_globals)), sys._getframe().f_globals
    envs.reset(0)
    before = len(program._PROGRAMS)
    monkeypatch.setitem(here, "count", 1)
    assert opened(lambda: simple(reads_globals))._program is envs._program
    assert len(program._PROGRAMS) == before
    changes = [(here, "BONUS", 2.0), (SMALL, 0, 1), (LARGE, -1, 1), (vars(settings), "scale", 2)]
    for (holder, key, value), reward in zip(changes, (2, 3, 4, 8), strict=True):
        holder[key] = value
        assert envs.step(np.zeros(SIZE, int)).reward[0] == reward


@pytest.mark.slow
def test_a_built_in_task_never_runs_code_cached_for_other_source(monkeypatch):
    from recurl.tasks import mailing

    for postage in (0.1, 0.5):
        monkeypatch.setattr(mailing, "_POSTAGE", postage)
        monkeypatch.setattr(program, "_PROGRAMS", {})  # as in a new process
        envs = opened("recurl/Mailing-v0")
        envs.reset(0)
        assert envs.step(np.ones(SIZE, int)).reward[0] == -postage


def line_of(function):
    """Where the comment `here` stands."""
    lines, first = inspect.getsourcelines(function)
    offset = next(index for index, line in enumerate(lines) if "# here" in line)
    return rf'test_compiled.py", line {first + offset}\n'


def deep(env, action):
    if action == 2:
        raise ValueError("Sold out", action)  # here


def fails(env, action, obs, rng):
    deep(env, action)
    obs[2 * action * (action == 1)] = 1  # here
    return 1 / (action - 3), False, False


@pytest.mark.slow
def test_an_exception_names_its_env_and_line():
    envs = opened(lambda: simple(fails))
    for action, message in [
        (1, f"IndexError: .*\n.*{line_of(fails)}"),
        (2, f"ValueError: .*Sold out', 2.*\n.*{line_of(deep)}"),
        (3, "ZeroDivisionError: .*\n.*\n.*return 1 /"),
    ]:
        envs.reset(0)
        with pytest.raises(RecurlError, match=f"Env 3 failed with {message}"):
            envs.step(np.array([0, 0, 0, action, 0]))


def calls_python(env, action, obs, rng):
    env.count += 1
    return math.fsum(open("prices")), False, False  # here


def calls_a_helper(env, action, obs, rng):
    return calls_python(env, action, obs, rng)


def loses_a_fraction(env, action, obs, rng):
    env.count += 0.5  # here


def writes_a_constant(env, action, obs, rng):
    env.rate = 2.0  # here


def misspells(env, action, obs, rng):
    env.cuont = 1  # here


def uses_numpys_generator(env, action, obs, rng):
    obs[0] = np.random.rand()  # here


def uses_pythons_generator(env, action, obs, rng):
    obs[0] = random.gauss(0, 1)  # here


def skips_the_bounds(env, action, obs, rng):
    obs.flat[9] = 1  # here


def imports(env, action, obs, rng):
    import os  # here  # noqa: F401


def rebinds(env, action, obs, rng):
    obs = np.ones(2)  # here  # noqa: F841


def draw(picture, env):
    picture = np.ones(2) * env.count  # here  # noqa: F841


def rebinds_by_another_name(env, action, obs, rng):
    draw(obs, env)
    return 0, False, False


def observe(obs):
    obs = np.ones(2)  # here
    return obs


def rebinds_in_a_helper(env, action, obs, rng):
    observe(obs)


def returns_too_little(env, action, obs, rng):  # here
    return 1.0, False


def replaces_an_array(env, action, obs, rng):
    env.row = np.zeros(2)  # here
    return 0, False, False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (calls_python, "cannot be compiled.*open"),
        (calls_a_helper, "cannot be compiled.*open"),
        (loses_a_fraction, "count is declared as int64, and cannot hold float64"),
        (writes_a_constant, "rate is among the env's constants"),
        (misspells, "no 'cuont'"),
        (uses_numpys_generator, "global generator"),
        (uses_pythons_generator, "global generator"),
        (skips_the_bounds, "flat"),
        (imports, "cannot be compiled"),
        (rebinds, "Write into it"),
        (rebinds_by_another_name, "Write into it"),
        (rebinds_in_a_helper, "Write into it"),
        (returns_too_little, "reward, terminated, truncated"),
        (replaces_an_array, "row cannot be replaced"),
    ],
)
def test_a_mistake_is_refused_with_its_line(step, message):
    def run():
        envs = opened(lambda: simple(step))
        envs.reset(0)
        play(envs, 1)

    with pytest.raises(RecurlError, match=message) as caught:
        run()
    helpers = {
        calls_a_helper: calls_python,
        rebinds_by_another_name: draw,
        rebinds_in_a_helper: observe,
    }
    caught.match(line_of(helpers.get(step, step)))


def flood(cells, at):
    if at < 0 or at >= len(cells) or cells[at]:
        return 0
    return 1 + flood(cells, at + 1) + flood(cells, at - 1)  # here


def unset(env, action):
    if action == 2:
        reward = 1.0
    return reward  # here


def wanders(env, action, obs, rng):
    if action == 0:
        return flood(env.row, 0), False, False
    if action == 1:
        while env.count == 0:  # here
            pass
    return unset(env, action), False, False


def counts(n):
    return 0 if n == 0 else 1 + counts(n - 1)


def starts_again(env, obs, rng):
    if rng.random() < 0.8:
        starts_again(env, obs, rng)
    env.count += counts(3)


@pytest.mark.slow
def test_recursion_that_ends_works():
    def make():
        return simple(reads_globals, starts_again)

    compiled, plain = opened(make), in_python(make)
    compiled.reset(0), plain.reset(0)
    assert compiled.get_attr("count") == plain.get_attr("count") != [3] * SIZE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "error", "function"), [(0, "RecursionError", flood), (3, "UnboundLocalError", unset)]
)
def test_it_fails_where_python_does(action, error, function):
    envs = opened(lambda: simple(wanders))
    envs.reset(0)
    with pytest.raises(RecurlError, match=f"Env 1 failed with {error}.*\n.*{line_of(function)}"):
        envs.step(np.array([2, action, 2, 2, 2]))


@pytest.mark.slow
@pytest.mark.parametrize("presses", [1, 2])
@pytest.mark.parametrize("on_another_thread", [False, True])
def test_ctrl_c_ends_an_endless_loop_and_names_its_line(presses, on_another_thread):
    """A program's own handler, such as that of a run, gets the first press for itself."""
    envs, handled = opened(lambda: simple(wanders)), []
    envs.reset(0)
    handler = signal.default_int_handler if presses == 1 else lambda *_: handled.append(True)
    before = signal.signal(signal.SIGINT, handler)

    def press():
        while not envs._table["steps"][0]:  # the second env is the one that hangs
            pass
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)

    def hang():
        with ThreadPoolExecutor(2) as pool, envs.native(1) as native:
            native.actions[:] = [2, 1, 2, 2, 2]
            step = functools.partial(envs._program.call, native.data, 0, SIZE)
            stepping = pool.submit(step) if on_another_thread else None
            try:
                pool.submit(press)
            finally:  # the main thread waits for a kernel's others, whatever happens
                while stepping and not stepping.done():
                    with contextlib.suppress(KeyboardInterrupt):
                        stepping.result()
            if not stepping:
                step()

    try:
        with pytest.raises(KeyboardInterrupt, match=f"Env 1 .*\n.*{line_of(wanders)}"):
            hang()
    finally:
        signal.signal(signal.SIGINT, before)
    assert bool(handled) == (presses == 2)
    assert envs.step(np.full(SIZE, 2)).reward.tolist() == [1] * SIZE


def wraps_round(env, action, obs, rng):  # here
    """Whole arrays are not checked: NumPy gives 255 where Numba gives -1."""
    env.count += 1
    return (env.cells - (env.count > env.late) * 1)[0], False, False


def wrapping(late):
    state = dict(count=0, cells=np.zeros(2, np.uint8))
    return simple(wraps_round, state=state, constants=dict(late=late))


@pytest.mark.slow
@pytest.mark.parametrize("late", [0, 2000])
def test_replay_finds_a_difference_at_the_start_or_later(late, monkeypatch):
    monkeypatch.setattr(replay, "ONE_IN", 16)
    agent = recurl.PPO(lambda: wrapping(late), num_envs=2, rollout_length=64, core="none", epochs=1)
    message = "differs from its Python form: the reward is -1.0 compiled and 255.0 in Python"
    with pytest.raises(RecurlError, match=f"{message}.*\n.*{line_of(wraps_round)}"):
        agent.learn(1 + 4 * late)
    assert agent.steps >= 2 * late - 128


@pytest.mark.slow
def test_replay_costs_few_steps_and_leaves_no_trace(monkeypatch):
    compared, compare = [], replay.Replay._compare
    monkeypatch.setattr(replay.Replay, "_compare", lambda *a: compared.append(compare(*a)))
    monkeypatch.setattr(replay, "AT_FIRST", 40)
    monkeypatch.setattr(replay, "ONE_IN", 50)
    compiled, plain = opened(shop), in_python(shop)
    compiled.reset(0), plain.reset(0)
    assert_same(play(compiled, 199), play(plain, 199))
    assert len(compared) == pytest.approx(40 + 200 * SIZE / 50, abs=2)


@pytest.mark.slow
@pytest.mark.parametrize("env", TASKS)
def test_a_built_in_task_has_no_narrow_arithmetic(env, monkeypatch):
    """Their code comes from Numba's cache, so it is never looked for."""
    envs, found = opened(env), []
    monkeypatch.setattr(flow.Flow, "narrow", lambda *a, f=flow.Flow.narrow: found.append(f(*a)))
    envs._program._compile(cache=False)
    assert found == [{}]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (dict(state=dict(name="text")), "must be a number"),
        (dict(state=dict(step=0)), "cannot name"),
        (dict(state=dict(x=0), constants=dict(x=0)), "cannot name"),
        (dict(state=dict(action_mask=np.ones(3, bool))), r"np.ones\(4, bool\)"),
        (dict(state=dict(is_success=0.5)), "one flag"),
    ],
)
def test_a_wrong_declaration_is_refused(variables, message):
    with pytest.raises(RecurlError, match=message):
        simple(fails, **variables)


@pytest.mark.slow
def test_an_agent_learns_the_same_as_on_the_python_form():
    def learned(env):
        agent = recurl.PPO(env, seed=0, num_envs=4, rollout_length=16, hidden_size=8)
        return [metrics["return"] for metrics in agent.updates(150)]

    assert learned(shop) == pytest.approx(learned(lambda: gym.Wrapper(shop())))


@pytest.mark.slow
def test_log_info_reads_variables_as_the_python_form_reports_them():
    def logged(env):
        keys = ["spent", "gain", "is_success"]
        agent = recurl.PPO(env, seed=0, num_envs=4, rollout_length=16, core="gru", log_info=keys)
        metrics = next(agent.updates(1))
        return agent.collector.envs, [metrics[f"info/{key}"] for key in keys]

    (envs, compiled), (_, plain) = logged(shop), logged(lambda: gym.Wrapper(shop()))
    assert isinstance(envs, CompiledEnvs)
    assert compiled == pytest.approx(plain)
    assert compiled[1] == 2.0

    envs = EnvMaker(shop, {}).open(SIZE, 1, True, log_info=("absent", "row"))
    envs.reset(0)
    report = play(envs, 1)[0].report
    np.testing.assert_equal(report[:, -2:].T, [[np.nan] * SIZE, envs.get_attr("row")])


@pytest.mark.slow
def test_attributes_and_methods_are_reached_as_in_python():
    batches = opened(shop), in_python(shop)
    for envs in batches:
        envs.reset(0)
        play(envs, 2)
        envs.set_attr("gain", range(SIZE))
        envs.set_attr("table", [np.ones((200, 3))] * SIZE)
        envs.set_attr("_max_episode_steps", [3, 4, 9, 9, 9])
        with pytest.raises(RecurlError, match="have 'gian'"):
            envs.set_attr("gian", range(SIZE))
    for name in "gain", "trail", "_elapsed_steps":
        np.testing.assert_equal(*(envs.get_attr(name) for envs in batches))
    assert_same(*(play(envs, 20) for envs in batches))
    for envs in batches:
        envs.reset(1)  # so that no episode has just ended
    np.testing.assert_equal(*(envs.call("reset", seed=7) for envs in batches))
    assert_same(*(play(envs, 20) for envs in batches))
    with pytest.raises(RecurlError, match="keeps its step"):
        batches[0].set_attr("step", [None] * SIZE)
