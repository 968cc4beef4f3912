"""The exported C against `predict`, called through its documented interface."""

import ctypes
import functools
import re
import shutil
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import recurl
from recurl import algorithms
from recurl.settings.common import ACTIVATIONS, CORES
from tests.envs import Scripted
from tests.exporting.helpers import BOX, Sampled, shaken
from tests.runs.helpers import ALGORITHMS, run, small, train

STRICT = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
STRICT += ["-Wshadow", "-Wconversion", "-Wdouble-promotion"]
NESTED = spaces.Dict(
    pair=spaces.Tuple([spaces.Discrete(4, start=2), spaces.MultiBinary(3)]),
    precise=spaces.Box(1e3, 1e3 + 1, (2,), np.float64),
    small=spaces.Box(-9, 9, (), np.int8),
    codes=spaces.MultiDiscrete([[2, 3], [4, 2]]),
)
MIXED = spaces.Dict(
    arm=spaces.Box(np.float32([2, 0]), np.float32([6, np.inf])),
    gear=spaces.Discrete(3, start=-1),
    rounded=spaces.Box(0, 1000, (1,), np.int32),
    switches=spaces.MultiBinary(2),
)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


class Controller:
    def __init__(self, path, *options):
        library = path.with_suffix(f".{len(options)}.so")
        code = library.with_suffix(".o")
        subprocess.run(["gcc", *STRICT, *options, "-fPIC", "-c", "-o", code, path], check=True)
        # Linked with -ffast-math, it would make this whole process flush denormals to zero.
        subprocess.run(["gcc", "-shared", "-o", library, code, "-lm"], check=True)
        self.library, self.state = ctypes.CDLL(str(library)), (ctypes.c_float * 20_000)()
        header = path.with_suffix(".h").read_text()
        self.takes = re.search(r"int policy_step\((.*)\)", header)[1]
        self.action = np.zeros(int(re.search(r"ACTION_SIZE (\d+)", header)[1]), np.float32)

    def reset(self):
        self.library.policy_reset(self.state)

    def step(self, observation, action_mask=None, reward=0.0):
        more = [np.uint8(action_mask).ctypes] if "action_mask" in self.takes else []
        more += [ctypes.c_float(reward)] * ("reward" in self.takes)
        arrays = np.array(observation, np.float32).ctypes, self.action.ctypes
        return self.library.policy_step(self.state, *arrays, *more)


def flat(value):
    if isinstance(value, dict | tuple):
        return np.hstack([flat(x) for x in (value.values() if isinstance(value, dict) else value)])
    return np.ravel(value)


def assert_same_actions(agent, path):
    recurl.export(agent, path)
    controller, actor, rng = Controller(path), agent.actor(), np.random.default_rng(0)
    assert controller.library.policy_self_test((ctypes.c_float * 20_000)()) == 0
    agent.spaces.observation.seed(1)
    seen, ties = set(), 0
    for step in range(80):
        if step in (0, 9, 10, 30, 40):
            controller.reset(), actor.reset()
        observation, more = agent.spaces.observation.sample(), {"reward": rng.normal()}
        if "action_mask" in controller.takes:
            more["action_mask"] = rng.permutation([0, 1, 1])
        if isinstance(observation, dict) and "action_mask" in observation:
            observation["action_mask"][step % 3] = 1
        assert controller.step(flat(observation), **more) == 0
        ours = flat(actor(observation, **more))
        if np.abs(controller.action - ours).max() == 1:  # a half was rounded the other way
            ties += 1
            controller.reset(), actor.reset()
            continue
        assert controller.action == pytest.approx(ours, abs=2e-3)
        seen.add(str(ours))
    assert len(seen) > 1
    assert ties <= 2 * agent.spaces.is_whole.any()


@pytest.mark.parametrize("core", [core if core == "gru" else slow(core) for core in CORES])
def test_every_core(tmp_path, core):
    layers = {} if core == "none" else {"num_layers": 2, "learn_initial_state": True}
    layers |= {"attention_window": 5} if core == "transformer" else {}
    layers |= {"attention_heads": 2} if core in ("transformer", "delta") else {}
    activation = ACTIVATIONS[CORES.index(core) % len(ACTIVATIONS)]
    settings = small(core=core, hidden_size=10, activation=activation, prev_action=True, **layers)
    agent = shaken(recurl.PPO(lambda: Sampled(actions=BOX), **settings))
    assert_same_actions(agent, tmp_path / "policy.c")


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm(tmp_path, algorithm):
    env = functools.partial(Sampled, actions=BOX if algorithm == "sac" else None)
    agent = shaken(algorithms.by_name(algorithm)(env, **small(algorithm), **lesson(algorithm, env)))
    for name, weight in agent.policy_network.named_parameters():
        weight.data *= 0.1 if "bias" in name else 2  # or one action may win throughout
    assert_same_actions(agent, tmp_path / "policy.c")


def lesson(algorithm, env):
    if algorithm not in ("bc", "iql"):
        return {}
    return {"data": recurl.record(recurl.PPO(env, seed=0), episodes=9, deterministic=False)}


class Masked(Sampled):
    def __init__(self):
        super().__init__(spaces.Dict(action_mask=spaces.MultiBinary(3), x=spaces.Box(0, 1, (2,))))

    def step(self, action):
        observation, *rest = super().step(action)
        observation["action_mask"][self.np_random.integers(3)] = 1
        return observation, *rest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (lambda: Sampled(masks=True), dict(prev_action=True, prev_reward=True, trial_episodes=3)),
        (lambda: Sampled(NESTED, MIXED), dict(prev_action=True, shared_core=False)),
        (Masked, dict(normalize_observations=False, prev_reward=True)),
        (Sampled, dict(core="transformer", attention_window=2, encoder_sizes=(5, 3))),
    ],
)
def test_every_input_and_action(tmp_path, env, settings):
    assert_same_actions(shaken(recurl.PPO(env, **small(**settings))), tmp_path / "policy.c")


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("-O2", "-ffast-math")])
def test_a_refused_step_changes_nothing(tmp_path, options):
    env = functools.partial(Sampled, spaces.Tuple([BOX, spaces.Discrete(2)]), masks=True)
    recurl.export(shaken(recurl.PPO(env, **small(prev_reward=True))), tmp_path / "policy.c")
    controller = Controller(tmp_path / "policy.c", *options)
    controller.reset()
    assert controller.step([0.5, 3, 1], [1, 1, 1], np.nan) == 0  # a first step has no reward
    before = bytes(controller.state), controller.action.tobytes()
    for result, *inputs in [
        (1, [0.5, np.nan, 1], [1, 1, 1], 0),
        (1, [-np.inf, 3, 1], [1, 1, 1], 0),
        (1, [0.5, 3, 1], [1, 1, 1], np.inf),
        (2, [0.5, 3, 2], [1, 1, 1], 0),
        (2, [0.5, 3, 0.5], [1, 1, 1], 0),
        (3, [0.5, 3, 1], [0, 0, 0], 0),
    ]:
        assert controller.step(*inputs) == result
        assert (bytes(controller.state), controller.action.tobytes()) == before
    assert controller.step([3e38, -3e38, 0], [0, 0, 1], 3e38) == 0
    assert np.isfinite(np.frombuffer(controller.state, np.float32)).all()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A stack of three memories with a main that runs its self-test."""
    folder = tmp_path_factory.mktemp("c")
    agent = recurl.PPO(lambda: Sampled(actions=MIXED), **small(core="mixed", prev_reward=True))
    recurl.export(shaken(agent), folder / "policy.c")
    main = "int main(void) { static policy_state state; return policy_self_test(&state); }"
    (folder / "main.c").write_text(f'#include "policy.h"\n{main}\n')
    return folder


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {programs}")


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "gcc -O2 -fsanitize=address,undefined -fno-sanitize-recover=all",
        pytest.param("clang -O2", marks=needs("clang")),
    ],
)
def test_it_builds_without_warnings_and_passes_its_self_test(exported, command):
    subprocess.run(
        [*command.split(), *STRICT, "main.c", "policy.c", "-lm"], cwd=exported, check=True
    )
    assert (
        subprocess.run([exported / "a.out"], env={"ASAN_OPTIONS": "detect_leaks=0"}).returncode == 0
    )


@pytest.mark.slow
def test_the_self_test_notices_wrong_arithmetic(exported):
    (exported / "bad.c").write_text((exported / "policy.c").read_text().replace("sqrtf(", "cbrtf("))
    subprocess.run(["gcc", "main.c", "bad.c", "-lm"], cwd=exported, check=True)
    assert subprocess.run([exported / "a.out"]).returncode == 1


@pytest.mark.slow
@needs("arm-none-eabi-gcc")
def test_a_cortex_m4_needs_no_heap_no_doubles_and_no_static_ram(exported):
    target = [
        "-mcpu=cortex-m4",
        "-mthumb",
        "-mfloat-abi=hard",
        "-mfpu=fpv4-sp-d16",
        "-Os",
        "-ffreestanding",
    ]
    subprocess.run(
        ["arm-none-eabi-gcc", *target, *STRICT, "-c", "policy.c"], cwd=exported, check=True
    )
    symbols = subprocess.check_output(["arm-none-eabi-nm", exported / "policy.o"], text=True)
    assert set(re.findall(r" U (\w+)", symbols)) <= {"expf", "sqrtf", "fabsf", "rintf"}
    assert not re.search(r" [bBdDC] ", symbols)


@pytest.mark.slow
@needs("clang", "wasm-ld", "node")
@pytest.mark.skipif(not Path("/usr/include/wasm32-wasi").is_dir(), reason="needs wasi-libc")
def test_it_runs_as_webassembly_with_no_imports(exported):
    target = "--target=wasm32-wasi -O2 -nostartfiles -o policy.wasm -Wl,--no-entry"
    target += ",--export=policy_self_test"
    subprocess.run(["clang", *target.split(), *STRICT, "policy.c"], cwd=exported, check=True)
    script = """const code = new WebAssembly.Module(require("fs").readFileSync("policy.wasm"));
        const policy = new WebAssembly.Instance(code, {}).exports;
        console.log(policy.policy_self_test(policy.memory.grow(1) * 65536));"""
    assert subprocess.check_output(["node", "-e", script], cwd=exported, text=True) == "0\n"


@pytest.mark.slow
def test_names_stay_inside_identifiers_and_comments(tmp_path):
    keys = ["*/ #error", "line\n#error", "tail\\", "??/", "/* température"]
    env = functools.partial(Sampled, spaces.Dict({key: spaces.Box(0, 1, ()) for key in keys}))
    agent = recurl.PPO(env, **small())
    recurl.export(agent, tmp_path / "2 tanks.v1.c")
    subprocess.run(["gcc", *STRICT, "-c", "2 tanks.v1.c"], cwd=tmp_path, check=True)
    assert "int policy_2_tanks_v1_step(" in (tmp_path / "2 tanks.v1.h").read_text()
    with pytest.raises(recurl.RecurlError, match="cannot include"):
        recurl.export(agent, tmp_path / 'a"\n#error.c')


class Own(recurl.cores.GRU):
    def step(self, x, state):
        return super().step(-x, state)


@pytest.mark.parametrize(
    ("observations", "settings", "name"),
    [
        (None, {"core": Own}, "the module Own"),
        (None, {"encoder": nn.Linear(3, 8)}, "the encoder Linear"),
        (spaces.Box(0, 255, (8, 8, 3), np.uint8), {}, "the CNN that reads obs"),
        (spaces.Box(1e7, 1e7 + 1, (2,), np.float64), {}, "float64 observations"),
    ],
)
def test_what_has_no_code_is_refused_by_name(tmp_path, observations, settings, name):
    agent = recurl.PPO(lambda: Sampled(observations), **small(**settings)).learn(1)
    with pytest.raises(recurl.RecurlError, match=f"no code for {name}"):
        recurl.export(agent, tmp_path / "policy.c")
    assert not any(tmp_path.iterdir())


def test_an_overridden_predict_is_refused(tmp_path):
    class Limited(recurl.PPO):
        def predict(self, observation, *arguments, **keywords):
            action, state = super().predict(observation, *arguments, **keywords)
            return action * (observation[0] < 1e6), state

    with pytest.raises(recurl.RecurlError, match="Limited overrides predict"):
        recurl.export(Limited(Sampled, **small()), tmp_path / "policy.c")


def test_a_clone_needs_no_simulator_and_no_compiler(tmp_path, monkeypatch):
    class OnlySpaces(gym.Env):
        observation_space, action_space = spaces.Box(-1e4, 1e4, (1,)), spaces.Discrete(2)

    data = [{"observations": [[1234.5], [8.25]], "actions": [0, 1]}]
    clone = recurl.BC(OnlySpaces, data=data, **small("bc"))
    monkeypatch.setenv("PATH", "")
    assert "no C compiler" in str(recurl.export(clone, tmp_path / "policy.c"))
    assert "1234.5" not in (tmp_path / "policy.c").read_text()


@pytest.mark.slow
def test_the_command_replaces_only_its_own_unedited_files(tmp_path, capsys):
    train(tmp_path)
    source, header = tmp_path / "policy.c", tmp_path / "policy.h"
    assert run("export", tmp_path, "--out", source) == 0
    assert "Compiled, it takes the same actions over 1,002 steps" in capsys.readouterr().out
    source.write_bytes(source.read_bytes().replace(b"\n", b"\r\n"))
    assert run("export", tmp_path, "--out", source) == 0
    for path in header, source:
        path.write_text(edited := path.read_text() + "int mine;\n")
        assert run("export", tmp_path, "--out", source) == 2
        assert f"{path.name} exists" in capsys.readouterr().err
        assert path.read_text() == edited


def test_weights_that_are_not_finite_are_refused(tmp_path):
    agent = recurl.PPO(Sampled, **small())
    with torch.no_grad():
        agent.policy_network.heads["action"][0].bias[0] = -torch.inf
    with pytest.raises(recurl.RecurlError, match="not all finite"):
        recurl.export(agent, tmp_path / "policy.c")


def test_the_header_gives_each_entry_its_own_bounds(tmp_path):
    actions = spaces.Box(np.float32([-1, -1, 0]), np.float32([1, 1, 4]))
    agent = recurl.PPO(lambda: Scripted([0, 1], actions=actions), **small())
    recurl.export(agent, tmp_path / "policy.c")
    header = (tmp_path / "policy.h").read_text()
    assert "action[0 to 1]: action, from -1 to 1" in header
    assert "action[2]: action, from 0 to 4" in header
