"""Agents on a device do what they do on the CPU."""

import itertools
import os

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import recurl
from recurl import algorithms
from recurl.agents import devices
from recurl.cores import check_core
from recurl.settings.common import CORES
from tests.envs import CueRecall
from tests.runs.helpers import ALGORITHMS, CARTPOLE, env_for, small

LEARNERS = [name for name in ALGORITHMS if name not in ("bc", "iql")]  # of rewards
PAIRS = [*itertools.product(LEARNERS, CORES)]
if os.environ.get("RECURL_TEST_PAIRS") == "few":  # every algorithm and every core, but not crossed
    PAIRS = [*itertools.zip_longest(LEARNERS, CORES, fillvalue="")]
    PAIRS = [(algorithm or "ppo", core or "gru") for algorithm, core in PAIRS]


def assert_alike(agent, on_cpu):
    weights = {name: value.cpu() for name, value in agent.state_dict().items()}
    torch.testing.assert_close(weights, dict(on_cpu.state_dict()), rtol=1e-3, atol=3e-4)


@pytest.mark.parametrize(("algorithm", "core"), PAIRS)
def test_training_acting_and_saving_equal_the_cpus(device, algorithm, core, tmp_path):
    settings = small(algorithm, core=core, prev_action=True, prev_reward=True)
    if "learning_starts" in settings:
        settings |= dict(learning_starts=20, train_every=20, bptt_length=4)
    make = algorithms.by_name(algorithm)
    env = env_for(algorithm)
    agent, on_cpu = (make(env, **settings, device=where).learn(30) for where in (device, "cpu"))
    assert {weight.device for weight in agent.parameters()} == {device}
    assert_alike(agent, on_cpu)

    agent.save(tmp_path)
    loaded, observation = recurl.load(tmp_path), gym.make(env).reset(seed=0)[0]
    assert loaded.device == device

    def second_step(one):
        first = one.inspect(observation, deterministic=True)
        return one.inspect(observation, first.state, reward=1.0)

    ours, theirs = second_step(loaded), second_step(on_cpu)
    np.testing.assert_allclose(ours.memory, theirs.memory, atol=1e-2)


def test_images_codes_masks_and_mixed_actions(device):
    space = spaces.Dict(
        image=spaces.Box(0, 255, (12, 12, 3), np.uint8),
        code=spaces.Discrete(4),
        wide=spaces.Box(-1, 1, (2,), np.float64),
        action_mask=spaces.MultiBinary(3),
    )

    def draw(cue, asks, rng):
        image = rng.integers(256, size=(12, 12, 3), dtype=np.uint8)
        return dict(image=image, code=cue + 1, wide=rng.random(2), action_mask=np.int8([1, 0, 1]))

    actions = spaces.Tuple([spaces.Discrete(3), spaces.Box(-np.inf, np.inf, (2,))])

    def env():
        return CueRecall(2, space=space, draw=draw, actions=actions, read=lambda action: action[0])

    settings = small(prev_action=True, shared_core=False, learn_initial_state=True, bptt_length=4)
    settings["adam_epsilon"] = 1e-3  # or Adam makes whole steps of the rounding in tiny gradients
    agent, on_cpu = (recurl.PPO(env, **settings, device=d).learn(1) for d in (device, "cpu"))
    assert_alike(agent, on_cpu)
    assert recurl.evaluate(agent, episodes=2) == recurl.evaluate(on_cpu, episodes=2)
    assert recurl.record(agent, episodes=1)[0].memory.shape == (3, 8)


def test_check_core_runs_where_the_core_is(device):
    check_core(recurl.PPO(CARTPOLE, **small(core="lstm"), device=device).network.core)


def test_a_resumed_run_equals_one_left_alone(device, tmp_path):
    settings = small(learning_rate_schedule="constant", device=device)
    recurl.train(recurl.PPO(CARTPOLE, **settings), tmp_path, 1)
    resumed, alone = recurl.resume(tmp_path, steps=30), recurl.PPO(CARTPOLE, **settings).learn(30)
    assert resumed.device == device
    torch.testing.assert_close(*([x.cpu() for x in a.parameters()] for a in (resumed, alone)))


def test_the_audit_passes_an_agent_on_the_device(device):
    agent = recurl.PPO(lambda: CueRecall(2), **small(), device=device)
    report = recurl.audit(agent, updates=2, episodes=2, seconds=600, only="state", sandbox=False)
    assert (report.verdict, report.gradient_reach) == ("clean", 3)


def test_dropout_is_seeded_and_the_devices_generator_put_back(device):
    def trained():
        encoder = nn.Sequential(nn.Dropout(0.5), nn.Identity())
        agent = recurl.PPO(CueRecall, **small(encoder=encoder), device=device).learn(1)
        return [weight.cpu() for weight in agent.parameters()]

    module = torch.get_device_module(device)
    first = trained()
    torch.rand(3, device=device)
    before = module.get_rng_state(device)
    torch.testing.assert_close(first, trained())
    assert torch.equal(before, module.get_rng_state(device))


def test_tf32_is_off_while_acting_and_learning(device, request):
    def flags():
        return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32

    torch.backends.cuda.matmul.allow_tf32 = True  # as in Isaac Lab's scripts
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    seen = set()
    agent = recurl.PPO(CARTPOLE, **small(), device=device)
    agent.network.core.register_forward_hook(lambda *_: seen.add(flags()))
    agent.learn(1).predict(gym.make(CARTPOLE).reset()[0])
    assert seen == {(False, False)}
    assert flags() == (True, True)


def test_auto_and_a_name_without_an_index_train(device, monkeypatch):
    monkeypatch.setattr(devices, "ACCELERATOR", device.type)
    for name in "auto", device.type:
        assert recurl.PPO(CueRecall, **small(), device=name).learn(1).device == device


def test_a_rank_takes_its_own_device_also_for_a_saved_agent(
    device, pretend_only, monkeypatch, tmp_path
):
    recurl.PPO(CARTPOLE, **small(), device=device).save(tmp_path)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert recurl.PPO(CARTPOLE, **small(), device=device.type).device.index == 1
    assert recurl.PPO(CARTPOLE, **small(), device=device).device == device
    assert recurl.load(tmp_path).device.index == 1


def test_the_pretend_device_keeps_the_rules(device, pretend_only, counting_waits):
    x = torch.ones(2, device=device)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        np.asarray(x)
    with pytest.raises(TypeError, match="float64"):
        x.double()
    with counting_waits() as waits:
        (x + torch.tensor(1.0)).sum()
        bool(x.any()), x.tolist(), x[x > 0], torch.ones(2).to(device)
    assert len(waits) == 4
