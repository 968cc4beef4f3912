"""An agent's policy as one ONNX file: `Policy.step` on a flat state, traced by PyTorch."""

import contextlib
import copy
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recurl.agents.base import Agent
from recurl.cores.base import State
from recurl.envs.actions import Part
from recurl.envs.leaves import Leaf
from recurl.errors import RecurlError, optional
from recurl.exporting.check import Agreement, Reference, Steps
from recurl.networks.preprocessing import Tensors
from recurl.policy.policy import EPISODES, Policy
from recurl.version import __version__

FORMAT_VERSION = 1
OPSET = 18


def require_packages() -> None:
    for name in ("onnxruntime", "onnx", "onnxscript"):
        optional(name, "onnx")


def is_exported(path: Path) -> bool:
    try:
        model = optional("onnx", "onnx").load_model_from_string(path.read_bytes())
    except optional("google.protobuf.message", "onnx").DecodeError:
        return False
    return model.producer_name == "recurl"


class Graph(nn.Module):
    """Raw inputs [B, ...] -> the action as the env takes it, and the next state [B, S].

    All that is carried from step to step lies flat in that one state, so a caller need not know
    what an LSTM is. The episode-start flag replaces it with the initial one, learned or not.
    A row with an input that is not finite keeps its state. If it was an episode's first, the
    state's last column says that the start is still to come.
    """

    def __init__(self, policy: Policy, action_mask: bool) -> None:
        super().__init__()
        self.policy, self.spaces = policy, policy.spaces
        self.takes_mask, self.observations = action_mask, _names("observation", self.spaces.leaves)
        actions = _names("action", [part.leaf for part in self.spaces.parts])
        self.outputs = [*actions.values(), "next_state"]
        if policy.network.device.type != "cpu":
            self.policy = copy.deepcopy(self.policy).cpu()
            self.policy.network.device = torch.device("cpu")  # type: ignore[misc]

        with torch.no_grad():
            initial = self.policy.initial_state(1) | self.policy.nothing_carried(1)
        self.layout = {name: (value.shape[1:], value.dtype) for name, value in initial.items()}
        is_double = any(dtype == torch.float64 for _, dtype in self.layout.values())
        self.state_dtype = torch.float64 if is_double else torch.float32
        self.state_size = 1 + sum(shape.numel() for shape, _ in self.layout.values())
        self.eval()

    def example(self, batch: int) -> Tensors:
        """An input for each of the file's names."""
        spaces, inputs = self.spaces, {}
        for leaf in spaces.leaves:
            lowest = np.asarray(getattr(leaf.space, "start", 0), leaf.dtype)
            value = np.broadcast_to(lowest, (batch, *leaf.shape))
            inputs[self.observations[leaf.name]] = torch.from_numpy(value.copy())
        inputs["state"] = torch.zeros(batch, self.state_size, dtype=self.state_dtype)
        inputs["episode_start"] = torch.ones(batch, dtype=torch.bool)
        if self.policy.history.prev_reward:
            inputs["reward"] = torch.zeros(batch)
        if self.takes_mask and spaces.choices is not None:
            inputs["action_mask"] = torch.ones(batch, int(spaces.choices.sum()), dtype=torch.bool)
        return inputs

    def forward(self, given: Tensors) -> tuple[Tensor, ...]:
        flat = given["state"]
        start, before = given["episode_start"] | (flat[:, -1] > 0), self._unflatten(flat)
        inputs = {leaf: given[name] for leaf, name in self.observations.items()}
        is_bad = torch.zeros_like(start)
        for value in filter(torch.is_floating_point, inputs.values()):
            is_bad = is_bad | ~value.isfinite().reshape(flat.shape[0], -1).all(1)
        if "reward" in given:
            first = start
            if EPISODES in before:
                first = start & (before[EPISODES] % self.policy.history.trial_episodes == 0)
            is_bad = is_bad | ~(first | given["reward"].isfinite())
        if self.takes_mask:
            inputs["action_mask"] = given["action_mask"]
        reward = given.get("reward", start)  # which is read only with `prev_reward`
        action, state = self.policy.step(inputs, before, start, reward)
        parts = [state[name].reshape(-1, shape.numel()) for name, (shape, _) in self.layout.items()]
        after = torch.cat(
            [*(part.to(flat.dtype) for part in parts), torch.zeros_like(flat[:, -1:])], 1
        )
        kept = torch.cat([flat[:, :-1], start[:, None].to(flat.dtype)], 1)
        actions = (self._to_env(action, part, is_bad[:, None]) for part in self.spaces.parts)
        return *actions, torch.where(is_bad[:, None], kept, after)

    def check(self, data: bytes, steps: Steps, reference: Reference) -> Agreement:
        """Runs the file on all the `steps` in ONNX Runtime."""
        session, actions = _open(data), []
        feed = {name: value.numpy() for name, value in self.example(steps.start.shape[1]).items()}
        arrays = {self.observations.get(name, name): x for name, x in steps.inputs.items()}
        arrays |= {"episode_start": steps.start, "reward": steps.reward}
        for t in range(len(steps.start)):
            feed |= {name: array[t] for name, array in arrays.items() if name in feed}
            *parts, feed["state"] = session.run(self.outputs, feed)
            actions.append(np.hstack([part.reshape(len(part), -1) for part in parts], dtype=float))
        return reference.compare(np.stack(actions), steps)

    def _unflatten(self, flat: Tensor) -> State:
        state, start = {}, 0
        for name, (shape, dtype) in self.layout.items():
            state[name] = flat[:, start : start + shape.numel()].reshape(-1, *shape).to(dtype)
            start += shape.numel()
        return state

    def _to_env(self, action: Tensor, part: Part, is_bad: Tensor) -> Tensor:
        """One array of `Spaces.to_env`, in PyTorch. Where `is_bad`, floats are NaN."""
        spaces, columns, action = self.spaces, part.columns, action[:, part.columns]
        dtype = torch.from_numpy(np.zeros(0, part.leaf.space.dtype)).dtype
        if part.flags:
            action = action.long() + torch.from_numpy(spaces.start[columns])
        else:
            own = slice(columns.start - len(spaces.start), columns.stop - len(spaces.start))
            is_single = dtype in (torch.float16, torch.float32)
            center, radius, low, high = (
                torch.tensor(array[own], dtype=torch.float32 if is_single else torch.float64)
                for array in (spaces.center, spaces.radius, spaces.low, spaces.high)
            )
            action = (center + radius * action).maximum(low).minimum(high)
            if dtype.is_floating_point:
                action = torch.where(is_bad, torch.nan, action)
            else:
                action = torch.where(is_bad, center, action).round()
        return action.to(dtype).reshape(-1, *part.leaf.shape)


def _names(root: str, leaves: list[Leaf]) -> dict[str, str]:
    """For each leaf `root`, with its path in a Dict or Tuple: "observation.goal.0"."""
    names: dict[str, str] = {}
    for leaf in leaves:
        name = ".".join([root, *map(str, leaf.path)])
        while name in names.values():  # such as the key "a.b" beside "a" holding "b"
            name += "_"
        names[leaf.name] = name
    return names


def convert(graph: Graph, agent: Agent) -> bytes:
    example = graph.example(2)
    batch = torch.export.Dim("batch", max=2**31 - 1)  # PyTorch 2.6 fails without a bound
    try:
        with _quiet(), torch.no_grad():
            program = torch.onnx.export(
                graph,
                kwargs={"given": example},
                input_names=list(example),
                output_names=graph.outputs,
                dynamic_shapes={"given": {name: {0: batch} for name in example}},
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RecurlError(
            f"PyTorch cannot express this agent in ONNX: {cause:.300} In your own modules, avoid "
            "branching on a tensor's values, and write x.shape[0] for len(x)."
        ) from error
    assert program is not None
    model = program.model_proto
    _describe(model, agent)
    return model.SerializeToString()


def _open(data: bytes) -> Any:
    runtime = optional("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        return runtime.InferenceSession(data, options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors share no other base
        raise RecurlError(
            f"ONNX Runtime cannot run the export: {error!s:.300} If that operator is in a module "
            "of yours, write it another way, or in float32."
        ) from error


def _describe(model: Any, agent: Agent) -> None:
    graph = model.graph
    for part in graph, *graph.node, *graph.input, *graph.output, *graph.value_info:
        del part.metadata_props[:]  # stack traces, with the paths of this machine
    for value in *graph.input, *graph.output:
        batch = value.type.tensor_type.shape.dim[0]
        if not batch.dim_param:
            raise RecurlError(
                "A module of yours fixes the batch size, so the export would take only that one. "
                "Write x.shape[0] for len(x)."
            )
    model.producer_name, model.producer_version = "recurl", __version__
    facts = {
        "format_version": FORMAT_VERSION,
        "algorithm": type(agent).__name__,
        "env": agent.envs.id,
        "steps": agent.steps,
        "spaces": agent.actor_spaces.to_json(),
    }
    model.metadata_props.add(key="recurl", value=json.dumps(facts))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter has much to say about its own workings."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
