"""An agent's deterministic policy as C, or as ONNX. `docs/export.md` describes the files."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from recurl.agents.base import Agent
from recurl.agents.offline import Offline
from recurl.envs.factory import EnvLike
from recurl.errors import RecurlError
from recurl.exporting import c, onnx
from recurl.exporting.check import Agreement, Reference, played_steps, random_steps
from recurl.storage.files import require_writable, write_atomically, writing

__all__ = ["Agreement", "export"]

_OTHER_FORMATS = {
    *(".pt", ".pth", ".pt2", ".ptl", ".pte", ".ts", ".jit", ".torchscript", ".ckpt", ".zip"),
    *(".safetensors", ".pkl", ".pickle", ".joblib", ".npy", ".npz", ".json", ".yaml", ".gguf"),
    *(".h5", ".hdf5", ".keras", ".tflite", ".mlmodel", ".mlpackage", ".engine", ".trt", ".ort"),
    *(".h", ".hpp", ".cc", ".cpp", ".cxx", ".ino", ".cu", ".rs", ".go", ".java", ".cs", ".py"),
    *(".js", ".wasm", ".o", ".a", ".so", ".dll", ".dylib", ".txt", ".csv"),
}


def export(
    agent: Agent,
    path: str | os.PathLike[str],
    env: EnvLike | None = None,
    *,
    action_mask: bool | None = None,
) -> Agreement:
    """Writes `policy.c` and its header, or `policy.onnx`, if that acts as the agent does.

    The two are compared over several episodes on `env`, or on the agent's own; if it has none, or
    learned from data, on random observations. The export takes an `action_mask` if that env or
    training offered one, unless you decide. It replaces no file but an earlier export.
    """
    path = Path(path)
    if (suffix := path.suffix.lower()) in _OTHER_FORMATS:
        raise RecurlError(
            f"export writes ONNX, not {suffix}: end the name in .onnx, or in .c for C source and "
            "its header. To keep the agent for recurl.load, use agent.save(folder)."
        )
    if suffix == ".c":
        for own in path, path.with_suffix(".h"):
            _require_free(own, c.is_exported)
    else:
        onnx.require_packages()
        _require_free(path, onnx.is_exported)
    _require_usual_acting(agent)

    policy, spaces = agent.greedy_policy(), agent.actor_spaces
    played = played_steps(agent, env) if env is not None or _has_env(agent) else None
    if action_mask is None:
        is_offered = played is not None and "action_mask" in played.inputs
        action_mask = is_offered or bool(agent.preprocessor.has_seen_masks)
    if action_mask and spaces.choices is None:
        raise RecurlError("An action mask needs discrete actions.")
    steps = (played or random_steps(policy)).with_mask(action_mask, spaces.flags_under())
    steps = steps.in_float32() if suffix == ".c" else steps
    reference = Reference(agent.test_policy(True, np.random.default_rng(0)), steps)

    if suffix == ".c":
        source = c.Source(policy, action_mask, path)
        title = f"{type(agent).__name__}'s policy after {agent.steps:,} steps"
        files = source.files(steps, reference, title, _labels(agent))
        agreement = source.check(files, steps, reference)
    else:
        graph = onnx.Graph(policy, action_mask)
        files = {path: onnx.convert(graph, agent)}
        agreement = graph.check(files[path], steps, reference)
    for own, data in files.items():
        with writing(own):
            write_atomically(own, data)
    return agreement


def _require_free(path: Path, is_exported: Callable[[Path], bool]) -> None:
    require_writable(path)
    with writing(path):
        if path.exists() and path.stat().st_size and not is_exported(path):
            raise RecurlError(
                f"{path} exists, and export did not write it, or it was edited since. Choose "
                "another name, or delete it first."
            )


def _require_usual_acting(agent: Agent) -> None:
    """No comparison would do: a safety limit in an override may act once in a million steps."""
    for name in ("predict", "actor", "test_policy"):
        if getattr(getattr(agent, name), "__func__", None) is not getattr(Agent, name):
            raise RecurlError(
                f"{type(agent).__name__} overrides {name}, which an export cannot hold. Move that "
                "code out of the agent, and apply it to the exported policy's inputs or actions."
            )


def _labels(agent: Agent) -> dict[str, c.Labels]:
    if not isinstance(agent, Offline):
        return {}
    seen, keys = agent.columns.observations, agent.actor_spaces.keys
    if agent.actor_spaces is not agent.spaces:  # the critic's columns are no input
        seen = {name: seen[name] for name in keys} if set(keys) <= seen.keys() else {}
    return {"observations": list(seen.items()), "actions": list(agent.columns.actions.items())}


def _has_env(agent: Agent) -> bool:
    """An agent that learned from data may have been given an env that has nothing but spaces."""
    if isinstance(agent, Offline) and agent.settings.data:
        return False
    return agent.envs.maker.can_make if agent.envs.maker else agent.envs.id is not None
