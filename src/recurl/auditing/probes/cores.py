"""Records each call of a recurrent module, and taps its inputs and outputs for gradient."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map_only

from recurl.auditing import sites
from recurl.auditing.probes import layouts
from recurl.auditing.probes.graph import Gates, Tap, mark
from recurl.auditing.probes.layouts import Layout, sketch_input, sketch_state, tensors
from recurl.auditing.probes.patches import Patches
from recurl.auditing.probes.provenance import Provenance
from recurl.auditing.sites import Site
from recurl.auditing.trace import Call, Move, Network, Trace, close
from recurl.cores.base import Core, Memoryless, to_device
from recurl.ops.state import reset

_STATE_NAMES = {"h", "hx", "hidden", "state", "carry", "memory", "h_prev", "prev_state"}


class CoreProbe:
    """Wraps `forward` itself, since a direct call of it skips a module's hooks."""

    def __init__(
        self,
        trace: Trace,
        patches: Patches,
        gates: Gates,
        provenance: Provenance,
        cells: Collection[str],
    ) -> None:
        self._provenance = provenance
        self._fingerprinted: dict[Network, int] = {}
        self._trace, self._patches, self._gates = trace, patches, gates
        self.unseen_cells = set(cells)
        self._cells = frozenset(cells)
        self.networks: dict[Network, list[Tensor]] = {}
        self._by_weight: dict[int, Network] = {}
        self.onlookers: set[nn.Module] = set()
        self._inside = False
        self._came_from: tuple[tuple[Move, ...], ...] = ((), ())
        self.before_call: Callable[[], None] = lambda: None
        self.on_call: Callable[[Call], None] = lambda call: None
        self.on_packed: Callable[[Call, PackedSequence], None] = lambda call, output: None
        for module in (nn.RNN, nn.GRU, nn.LSTM, nn.RNNCell, nn.GRUCell, nn.LSTMCell):
            patches.wrap(module, "forward", self._outermost(self._torch_module))
        self._made_at: dict[int, Site] = {}
        patches.wrap(nn.RNNBase, "__init__", self._make)
        patches.on_every_class(self._hook, "step", "unroll", *cells)

    def _make(self, make: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        make(module, *args, **kwargs)
        self._made_at[id(module)] = sites.here()

    def _hook(self, cls: type) -> None:
        if Core in cls.__mro__:
            self._patches.wrap(cls, "step", self._outermost(self._core_step))
            self._patches.wrap(cls, "unroll", self._outermost(self._core_unroll))
        elif cls.__name__ in self._cells and nn.Module in cls.__mro__:
            self._patches.wrap(cls, "forward", self._outermost(self._named_cell))

    def _outermost(self, record: Callable[..., Any]) -> Callable[..., Any]:
        """A core made of cells is one core."""

        def around(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            idle = self._inside or not self._trace.recording or isinstance(module, Memoryless)
            if idle or torch._C._are_functorch_transforms_active():
                return original(module, *args, **kwargs)
            if kwargs:
                bound = inspect.signature(original).bind(module, *args, **kwargs)
                bound.apply_defaults()
                args, kwargs = bound.args[1:], bound.kwargs
            self.before_call()
            self._inside = True
            try:
                return record(lambda *given: original(module, *given, **kwargs), module, *args)
            finally:
                self._inside = False

        return around

    def _torch_module(self, run: Any, module: Any, x: Any, state: Any = None) -> Any:
        if getattr(module, "bidirectional", False):
            self._trace.missed(f"The module at {sites.here()} is bidirectional: it is no memory.")
            return run(x, state)
        packed = isinstance(x, PackedSequence)
        data, state = self._gate(module, x.data if packed else x, state)
        x = PackedSequence(data, *x[1:]) if packed else data
        result = run(x, state)
        with self._patches.measuring(f"a call of {type(module).__name__}"):
            if isinstance(module, nn.RNNCellBase):
                layout, output, end = layouts.of_cell(x), tensors(result)[0], result
            else:
                layout, (output, end) = layouts.of_sequence_module(module, x), result
            y = output.data if packed else output
            call = self._record(module, layout, data, tensors(state), y, tensors(end))
            if isinstance(output, PackedSequence):
                self.on_packed(call, output)
        return result

    def _core_step(self, run: Any, core: Core, x: Tensor, state: Any) -> Any:
        x, state = self._gate(core, x, state)
        output, end = run(x, state)
        with self._patches.measuring(f"a step of {type(core).__name__}"):
            if end:
                self._record(core, layouts.of_cell(x), x, tensors(state), output, tensors(end))
        return output, end

    def _core_unroll(self, run: Any, core: Core, x: Tensor, state: Any, first: Any) -> Any:
        x, state = self._gate(core, x, state)
        outputs, end = run(x, state, first)
        with self._patches.measuring(f"an unroll of {type(core).__name__}"), torch.no_grad():
            if end:
                first = _honoured(core, x, outputs, first)
                device = tensors(state)[0].device
                initial = to_device(core.initial_state(x.shape[1]), device)
                start = tensors(reset(state, initial, first[0].to(device)))
                layout = layouts.of_unroll()
                call = self._record(core, layout, x, start, outputs, tensors(end), False)
                call.resets[:] = first.numpy(force=True)
        return outputs, end

    def _named_cell(self, run: Any, cell: nn.Module, *args: Any) -> Any:
        """The input is the first argument; the state is whatever comes back in the same shape."""
        self.unseen_cells.discard(type(cell).__name__)
        names = list(inspect.signature(cell.forward).parameters)
        at = int(len(args) > 1 and names[0] in _STATE_NAMES)
        x, others = self._gate(cell, args[at], (*args[:at], *args[at + 1 :]))
        result = run(*others[:at], x, *others[at:])
        with self._patches.measuring(f"a call of {type(cell).__name__}"):
            start, end = _paired_by_shape(tensors(others), tensors(result))
            if not start and len(names) < 2:
                raise TypeError("its state must be an argument of forward, and be returned")
            if not start and any(other.is_floating_point() for other in tensors(others)):
                return result  # it reads a cache and returns no state: see `UnknownMemory`
            layout, output = layouts.of_cell(x), tensors(result)[0]
            if not start:  # None stands for the initial state
                state = result[-1] if isinstance(result, tuple) else result
                alike = len({part.shape for part in tensors(result)}) == 1
                end = tensors(result if alike and isinstance(state, Tensor) else state)
            call = self._record(cell, layout, x, start, output, end)
            if start and len(tensors(others)) > len(start):
                # It may take an episode mask and reset itself: see which rows ignore the state.
                moved = tree_map_only(
                    Tensor, lambda t: t + 1 if any(t is s for s in start) else t, others
                )
                with torch.no_grad():
                    again = tensors(run(*moved[:at], x, *moved[at:]))[0]
                call.resets[:] = (layout.steps(again) == layout.steps(output)).all(-1).cpu().numpy()
                call.start[call.resets[0]] = 0
        return result

    def _gate(self, module: nn.Module, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        self._came_from = self._provenance.of([x]), self._provenance.of(tensors(state))
        if not torch.is_grad_enabled():
            return x, state
        with self._patches.measuring(f"the inputs of {type(module).__name__}"):
            trainable = any(weight.requires_grad for weight in module.parameters())
            if trainable and not x.requires_grad and x.is_floating_point():
                x = (x.clone() if x.is_inference() else x.detach()).requires_grad_()
            x = self._gates.fit(x, "input")
            state = tree_map_only(Tensor, lambda piece: self._gates.fit(piece, "start"), state)
        return x, state

    def _record(
        self,
        module: nn.Module,
        layout: Layout,
        x: Tensor,
        start: list[Tensor],
        output: Tensor,
        end: list[Tensor],
        transparent: bool = True,
    ) -> Call:
        def flatten(state: list[Tensor]) -> tuple[ndarray, list[slice]]:
            return sketch_state([piece for part in state for piece in layout.pieces(part.detach())])

        inputs = sketch_input(layout.steps(x.detach()))
        last, pieces = flatten(end)
        steps, width = inputs.shape[:2]
        call = Call(
            network=self._network(module, pieces),
            stack=sites.stack(4),
            x=inputs,
            lengths=np.full(width, steps) if layout.lengths is None else layout.lengths,
            start=flatten(start)[0] if start else np.zeros_like(last),
            end=last,
            resets=np.zeros((steps, width), bool),
            tick=self._trace.ticks,
            update=self._trace.updates,
            input_from=self._came_from[0],
            state_from=self._came_from[1],
        )
        self._provenance.forget([output, *end])
        self._fingerprint(call.network)
        self._trace.add(call)
        self.on_call(call)
        if not x.requires_grad and x.is_floating_point():
            return call  # a target network: nothing that it reads or holds is being trained
        tap = Tap(call, layout, transparent)
        mark(x, tap, "input")
        mark(output, tap, "output")
        for part in end:
            mark(part, tap, "end")
        return call

    def _network(self, module: nn.Module, pieces: list[slice]) -> Network:
        """Networks differ by their weight tensors: one module may be lent several sets."""
        weights = [w for w in getattr(module, "_flat_weights", ()) if w is not None]
        weights = weights or list(module.parameters())
        owner = weights[0] if weights and not hasattr(module, "parametrizations") else module
        if id(owner) in self._by_weight:
            return self._by_weight[id(owner)]
        for network, known in self.networks.items():
            if known and weights and known[0].data_ptr() == weights[0].data_ptr():
                return network
        network = Network(type(module).__name__, pieces, set(), module in self.onlookers)
        network.made_at = self._made_at.get(id(module))
        network.frozen = not any(weight.requires_grad for weight in weights)
        self.networks[network], self._by_weight[id(owner)] = weights, network
        return network

    def _fingerprint(self, network: Network) -> None:
        """Once an update, as a copy may be brought up to date at any time."""
        if self._fingerprinted.get(network) != self._trace.updates:
            self._fingerprinted[network] = self._trace.updates
            sums = (
                float(weight.detach().cpu().double().sum()) for weight in self.networks[network]
            )
            network.fingerprints.add(float(np.float32(sum(sums))))


def _honoured(core: Core, x: Tensor, outputs: Tensor, first: Any) -> Tensor:
    """The flags in `first` [T, B] at which the core did start afresh."""
    first = torch.as_tensor(first, device=x.device).bool().clone()
    if first.any():
        device = next(core.parameters(), x).device
        initial = to_device(core.initial_state(int(first.sum())), device)
        fresh, _ = core.step(x[first].to(device), initial)
        expected, got = (y.float().numpy(force=True) for y in (fresh, outputs[first]))
        same = close(got, expected, 1e-2)
        first[first.clone()] = torch.from_numpy(same).to(x.device)
    return first


def _paired_by_shape(given: list[Tensor], returned: list[Tensor]) -> tuple[list[Tensor], ...]:
    """The arguments that come back, and what they come back as. A state is returned last."""
    start: list[Tensor] = []
    end: list[Tensor] = []
    unpaired = list(returned)
    for argument in reversed(given):
        fits = [i for i, value in enumerate(unpaired) if value.shape == argument.shape]
        if fits and argument.is_floating_point():
            start.insert(0, argument)
            end.insert(0, unpaired.pop(fits[-1]))
    return start, end
