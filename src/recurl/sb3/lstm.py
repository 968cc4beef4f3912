"""sb3-contrib's loop over an LSTM's steps, as one compiled call forward and one backward."""

import torch
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from torch import Tensor, nn

from recurl.ops import backend, network
from recurl.ops.fusion import why_hooked
from recurl.ops.program import LSTM, Carried, Layer, Program


def obstacle(lstm: nn.Module) -> str | None:
    """Why the kernels cannot stand in for `lstm` in its present mode, if they cannot."""
    if type(lstm) is not nn.LSTM:
        return f"the memory is a {type(lstm).__name__}, not an nn.LSTM"
    for option in ("bidirectional", "proj_size", "batch_first"):
        if getattr(lstm, option):
            return f"the LSTM has {option}"
    if lstm.training and lstm.dropout and lstm.num_layers > 1:
        return "the LSTM has dropout"
    if why_hooked(lstm) or backend.is_watched():
        return "a hook, autocast or the audit is active"
    if not backend.available():
        return "kernels cannot be compiled here"
    if not backend.accepts(*(weight for layer in lstm.all_weights for weight in layer)):
        return "the weights are not float32 tensors on the CPU"
    return None


def process_sequence(
    features: Tensor, lstm_states: tuple[Tensor, Tensor], episode_starts: Tensor, lstm: nn.LSTM
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """The policy's `_process_sequence`, for B sequences of T steps that lie one after the other.

    features [B * T, D], (h, c) [layers, B, H], episode_starts [B * T] -> [B * T, H] and (h, c).
    """
    layers, columns, size = lstm_states[0].shape
    x = features.reshape(columns, -1, lstm.input_size).transpose(0, 1)
    compiled = None if obstacle(lstm) else network.compile(_as_layers, [lstm], x, *lstm_states)
    if compiled is None:
        original = RecurrentActorCriticPolicy._process_sequence
        return original(features, lstm_states, episode_starts, lstm)  # type: ignore[return-value]
    state = {name: part.transpose(0, 1) for name, part in zip("hc", lstm_states, strict=True)}
    zeros = dict.fromkeys(state, torch.zeros(columns, layers, size))
    outputs, state = compiled(x, state, zeros, episode_starts.reshape(columns, -1).T != 0)
    h, c = (state[name].transpose(0, 1).contiguous() for name in "hc")
    return outputs["memory"].transpose(0, 1).flatten(0, 1), (h, c)


def _as_layers(lstm: nn.LSTM, program: Program, x: int) -> None:
    H = lstm.hidden_size
    for index, (w_ih, w_hh, *biases) in enumerate(lstm.all_weights):
        b_ih, b_hh = biases or (w_hh.new_zeros(4 * H),) * 2
        states = tuple(Carried(name, lstm.num_layers * H, index * H, H) for name in "hc")
        gates = program.dense(x, w_ih, b_ih)
        cell = Layer("recurrent", (gates,), H, ((4 * H, H), (4 * H,)), states, LSTM)
        x = program.add(cell, (w_hh, b_hh))
    program.output("memory", x)
