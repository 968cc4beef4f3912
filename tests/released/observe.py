"""What `make.py` recorded of the released code, and the tests observe again of today's."""

import copy
import csv
import dataclasses
import json
import shutil
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from safetensors.numpy import load_file

import recurl

HERE = Path(__file__).parent


def pinned(name):
    return json.loads((HERE / f"{name}.json").read_text())


def saved(run, file):
    """A pair of files in a run's checkpoint, read as docs/formats.md describes them."""
    (checkpoint,) = (run / "checkpoints").iterdir()
    arrays = load_file(next(checkpoint.glob(f"{file}-*.safetensors")))

    def decode(value):
        key = value.get("$tensor", value.get("$array"))
        return value.get("$tuple", value) if key is None else arrays[key]

    return json.loads((checkpoint / f"{file}.json").read_text(), object_hook=decode)["content"]


def assert_as_recorded(run, part, found):
    recorded = load_file(run / "expected.safetensors")
    expected = {k.partition("/")[2]: v for k, v in recorded.items() if k.startswith(part)}
    assert expected
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, rtol=1e-4, atol=2e-5, err_msg=key)


def assert_log_goes_on(before, after):
    """The rows of the run `before` begin the longer log of the run `after`."""
    old, new = (
        list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))
        for run in (before, after)
    )
    assert len(new) > len(old)
    assert [{column: row[column] for column in old[0]} for row in new[: len(old)]] == old
    episodes = [float(row.get("episodes") or 0) for row in new]
    assert episodes == sorted(episodes)


def as_json(settings):
    return json.loads(json.dumps(dataclasses.asdict(settings)))


def wave(shape, phase):
    """Irregular numbers in [-1, 1] that no library's generator can change."""
    return np.sin(phase + np.arange(np.prod(shape, dtype=int)) ** 2 * 0.37).reshape(shape)


def observation(space, phase):
    """A batch of two."""
    if isinstance(space, gym.spaces.Dict):
        return {name: observation(part, phase) for name, part in space.items()}
    values = wave((2, *space.shape), phase)
    if isinstance(space, gym.spaces.Box):
        return (127 + 127 * values if space.dtype == np.uint8 else values / 5).astype(space.dtype)
    return (abs(values) * 0.99 * getattr(space, "nvec", getattr(space, "n", 0))).astype(int)


def played(agent, masked=False, space=None, **keywords):
    """The actions for eight fixed steps of two envs, as "action", and the state after them."""
    state, actions = None, []
    for step in range(8):
        action, state = agent.predict(
            observation(space or agent.spaces.observation, step),
            state,
            [step in (0, 2, 4), step == 0],
            deterministic=True,
            reward=wave(2, step),
            action_mask=np.arange(3) != [[step % 3], [step % 2]] if masked else None,
            **keywords,
        )
        actions.append(action)
    return {"action": np.array(actions)} | {name: value.numpy() for name, value in state.items()}


def with_fixed_weights(agent):
    weights = agent.state_dict()
    for phase, name in enumerate(sorted(dict(agent.named_parameters()))):
        shape = weights[name].shape
        weights[name] = torch.tensor(wave(shape, phase) / np.sqrt(np.prod(shape[1:]) + 1))
    agent.load_state_dict(weights)
    return agent


def layout(agent):
    """The keys and shapes of the weights and of `predict`'s state, and a digest of its values."""
    result = played(with_fixed_weights(agent))
    return {
        "weights": {name: list(value.shape) for name, value in agent.state_dict().items()},
        "predict": {name: [str(value.dtype), *value.shape] for name, value in result.items()},
        "digest": {name: round((v * wave(v.shape, 1)).sum(), 6) for name, v in result.items()},
    }


class _Seen(Exception):
    pass


def at_first_update(run, algorithm, scratch, look, given=None, **methods):
    """`look(agent, rollout)` in place of the first `update` of a resumed copy of `run`."""

    def update(agent, rollout):
        raise _Seen(look(agent, rollout))

    with mock.patch.multiple(algorithm, update=update, **methods):
        try:
            recurl.resume(shutil.copytree(run, scratch), steps=5000, **given or {})
        except _Seen as seen:
            return seen.args[0]
    raise AssertionError("The resumed run never reached update.")


def restored(run, algorithm, scratch, **given):
    """What a resumed run does with the state that `state_dict` does not show."""
    steps = iter(range(10**6))

    def explore(agent, outputs):  # fixed actions, so that only the envs decide what follows
        space, turn = agent.spaces.action, next(steps) + np.arange(len(outputs["action"]))[:, None]
        return (
            turn % space.n
            if hasattr(space, "n")
            else np.sin(turn, dtype="f").repeat(*space.shape, 1)
        )

    def look(agent, rollout):
        return _rest_of_episodes(rollout) | _replay(agent) | {"step": _optimizer_step(agent)}

    return at_first_update(run, algorithm, scratch, look, given, explore=explore)


def _rest_of_episodes(rollout):
    """Rewards and inputs, env after env, to the end of the episodes that were running."""
    rows = ((rollout.first | ~rollout.valid).cumsum(0) == 0).T
    parts = {"reward": rollout.reward, **rollout.inputs}
    return {f"envs/{name}": value.transpose(0, 1)[rows].numpy() for name, value in parts.items()}


def _replay(agent):
    """The distinct steps, stored states and priorities in a sample so large that it has all."""
    if not isinstance(agent, recurl.OffPolicy):
        return {}
    batch = agent.replay.sample(4096, np.random.default_rng(0))
    parts = [batch.action, batch.reward, *(batch.inputs[name] for name in sorted(batch.inputs))]
    rows = [part[batch.valid].reshape(int(batch.valid.sum()), -1).float() for part in parts]
    found = {"steps": torch.cat(rows, 1), **batch.state}
    if isinstance(agent, recurl.R2D2):
        found["rarity"] = batch.extras["rarity"][batch.valid]
    return {f"replay/{name}": np.unique(value.numpy(), axis=0) for name, value in found.items()}


def _optimizer_step(agent):
    """How far a small fixed gradient moves each weight, which the moments decide."""
    weights = dict(sorted(agent.named_parameters()))
    before = copy.deepcopy({name: weight.detach() for name, weight in weights.items()})
    for weight in weights.values():
        weight.grad = torch.full_like(weight, 1e-3)
    for name in "optimizer", "model_optimizer", "critic_optimizer", "temperature_optimizer":
        if hasattr(agent, name):
            getattr(agent, name).step()
    return torch.cat([(w.detach() - before[name]).flatten() for name, w in weights.items()]).numpy()
