"""An agent's deterministic policy as one ONNX file. `docs/export.md` describes the file."""

import contextlib
import json
import logging
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from recurl.agents.base import Agent
from recurl.envs.maker import EnvLike
from recurl.errors import RecurlError, optional
from recurl.exporting.check import Agreement, compare, probe
from recurl.exporting.graph import Graph
from recurl.storage.files import require_writable, write_atomically, writing
from recurl.version import __version__

__all__ = ["Agreement", "export"]

FORMAT_VERSION = 1
OPSET = 18
_OTHER_FORMATS = {
    *(".pt", ".pth", ".pt2", ".ptl", ".pte", ".ts", ".jit", ".torchscript", ".ckpt", ".zip"),
    *(".safetensors", ".pkl", ".pickle", ".joblib", ".npy", ".npz", ".json", ".yaml", ".gguf"),
    *(".h5", ".hdf5", ".keras", ".tflite", ".mlmodel", ".mlpackage", ".engine", ".trt", ".ort"),
}


def export(
    agent: Agent,
    path: str | os.PathLike[str],
    env: EnvLike | None = None,
    *,
    action_mask: bool | None = None,
) -> Agreement:
    """Writes the file, if in ONNX Runtime it acts as the agent does over several episodes.

    These are played on `env`, or on the agent's own; if it has none, on random observations.
    The file takes an `action_mask` if that env or training offered one, unless you decide.
    """
    if (suffix := Path(path).suffix.lower()) in _OTHER_FORMATS:
        raise RecurlError(
            f"export writes ONNX, not {suffix}: end the name in .onnx. To keep the agent for "
            "recurl.load, use agent.save(folder)."
        )
    runtime, *_ = (optional(name, "onnx") for name in ("onnxruntime", "onnx", "onnxscript"))
    require_writable(path := Path(path))
    with probe(agent, env) as (collector, has_mask):
        has_mask = has_mask or bool(agent.preprocessor.has_seen_masks)
        graph = Graph(agent, has_mask if action_mask is None else action_mask)
        data = _convert(graph, agent)
        agreement = compare(agent, collector, graph, _open(runtime, data))
    with writing(path):
        write_atomically(path, data)
    return agreement


def _convert(graph: Graph, agent: Agent) -> bytes:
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


def _open(runtime: Any, data: bytes) -> Any:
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
