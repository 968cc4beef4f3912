"""Holds any core to the contract that the algorithms rely on."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from recurl.cores.base import Core, State, checked_initial_state, shapes
from recurl.cores.build import as_core, input_size_of
from recurl.errors import RecurlError
from recurl.ops.backend import in_float32

Unroll = Callable[[Tensor, State, Tensor], tuple[Tensor, State]]


def check_core(
    core: nn.Module,
    input_size: int | None = None,
    *,
    steps: int = 23,
    batch: int = 5,
    tolerance: float = 1e-4,
) -> None:
    """Raises `RecurlError`, naming the broken rule, unless `core` keeps the contract.

    `step` must be a pure function that treats rows apart and passes gradient through its state.
    `unroll`, whole or a step at a time, must equal the loop over `step` in outputs, state and every
    gradient, within `tolerance` of the largest value. `core` is left untouched.
    """
    size = input_size or input_size_of(core) or 3
    try:
        core = as_core(copy.deepcopy(core)).eval()
    except RuntimeError as error:
        raise RecurlError(f"The core keeps a graph on the module; return it: {error}") from error
    like = next(core.parameters(), torch.zeros(())).real
    generator = torch.Generator().manual_seed(0)
    if any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in core.modules()):
        raise RecurlError("Batch norm mixes the rows of a batch, which are different envs.")
    x, warm_up = torch.randn(2, steps, batch, size, generator=generator).to(like)
    first = (torch.rand(steps, batch, generator=generator) < 0.15).to(like.device)
    first[:, 0], first[0, -1], first[-2:, -1] = False, True, True

    checker = _Checker(core, tolerance)
    with torch.no_grad(), in_float32(like.device):
        state = checked_initial_state(core, batch, like.device)
        try:
            checker.step_is_pure(x[0], state)
        except RuntimeError as error:
            message = f"step fails on an input [{batch}, {size}]; pass input_size? {error}"
            raise RecurlError(message) from error
        _, state = Core.unroll(core, warm_up, state, torch.zeros_like(first))
        checker.step_is_pure(x[0], state)
        checker.rows_are_apart(x[0], state)
        checker.nan_dies_with_its_episode(x, state)
    with torch.enable_grad(), in_float32(like.device):
        checker.unroll_equals_loop(x, state, first)
        checker.state_carries_gradient(x, state)
    with torch.no_grad(), in_float32(like.device):
        checker.acting_equals_loop(x, state, first)


class _Checker:
    def __init__(self, core: Core, tolerance: float) -> None:
        self.core, self.tolerance = core, tolerance

    def step_is_pure(self, x: Tensor, state: State) -> None:
        given = {name: value.clone() for name, value in state.items()}
        output, after = self.core.step(x.clone(), given)
        if output.ndim != 2 or len(output) != len(x) or shapes(after) != shapes(state):
            raise RecurlError(
                f"step must return an output [B, H] and a state like {shapes(state)}; "
                f"it gave {list(output.shape)} and {shapes(after)}."
            )
        self._same(given, state, "step changes the state that it is given; return a new one")
        once = {name: value.clone() for name, value in _named(output, after).items()}
        self.core.step(x + 1, after)
        again = _named(*self.core.step(x, given))
        self._same(again, once, "step gives two answers for one input; keep no state on the module")

    def rows_are_apart(self, x: Tensor, state: State) -> None:
        together = _named(*self.core.step(x, state))
        alone = _named(*self.core.step(x[-1:], {name: v[-1:] for name, v in state.items()}))
        last_row = {name: value[-1:] for name, value in together.items()}
        self._same(alone, last_row, "step mixes the rows of a batch, which are different envs")

    def acting_equals_loop(self, x: Tensor, state: State, first: Tensor) -> None:
        expected, outputs = _named(*self._loop(x, state, first)), []
        for t in range(len(x)):
            output, state = self.core.unroll(x[t : t + 1], state, first[t : t + 1])
            outputs.append(output)
        acted = _named(torch.cat(outputs), state)
        self._same(acted, expected, "unroll differs from the loop over step, one step at a time")

    def nan_dies_with_its_episode(self, x: Tensor, state: State) -> None:
        first = torch.zeros(x.shape[:2], dtype=torch.bool, device=x.device)
        first[0] = True
        dirty = {k: v * torch.nan if _is_smooth(v) else v for k, v in state.items()}
        self._same(
            _named(*self.core.unroll(x, dirty, first)),
            _named(*self._loop(x, state, first)),
            "A NaN in the state survives unroll's reset; select with torch.where, don't multiply",
        )

    def unroll_equals_loop(self, x: Tensor, state: State, first: Tensor) -> None:
        self._same(
            self._with_gradients(self.core.unroll, x, state, first),
            self._with_gradients(self._loop, x, state, first),
            "unroll differs from the loop over step",
        )

    def state_carries_gradient(self, x: Tensor, state: State) -> None:
        """What carries the inputs in value must carry them in gradient too; a counter need not."""
        ends = [self._loop(inputs, state, torch.zeros(x.shape[:2]))[1] for inputs in (x, x + 1)]
        carriers = [f"state {k!r}" for k in state if not torch.equal(ends[0][k], ends[1][k])]
        given = {"x": x[0]} | {f"state {name!r}": value for name, value in state.items()}

        def step(values: State) -> State:
            x, *parts = values.values()
            return _named(*self.core.step(x, dict(zip(state, parts, strict=True))))

        for source in (name for name in ("x", *carriers) if _is_smooth(given[name])):
            leaf = given[source].clone().requires_grad_()
            results, moved = step(given | {source: leaf}), step(given | {source: leaf + 0.25})
            for name, result in results.items():
                if _is_smooth(result) and not torch.equal(result, moved[name]):
                    total = result.abs().sum() + 0 * x.new_zeros((), requires_grad=True)
                    (slope,) = torch.autograd.grad(
                        total, leaf, retain_graph=True, allow_unused=True
                    )
                    if slope is None:
                        raise RecurlError(
                            f"No gradient flows from {name} to {source}; don't detach."
                        )

    def _loop(self, x: Tensor, state: State, first: Tensor) -> tuple[Tensor, State]:
        return Core.unroll(self.core, x, state, first)

    def _with_gradients(self, unroll: Unroll, x: Tensor, state: State, first: Tensor) -> State:
        x = x.clone().requires_grad_()
        state = {k: v.clone().requires_grad_(_is_smooth(v)) for k, v in state.items()}
        results = _named(*unroll(x, state, first))
        loss = x.sum() * 0
        for value in results.values():
            if value.requires_grad:
                weights = torch.randn(value.shape, generator=torch.Generator().manual_seed(1))
                loss = loss + (value * weights.to(value)).sum().real
        sources = {"x": x, **{f"state {k!r}": v for k, v in state.items()}}
        sources |= dict(self.core.named_parameters())
        sources = {name: source for name, source in sources.items() if source.requires_grad}
        gradients = torch.autograd.grad(loss, list(sources.values()), materialize_grads=True)
        return results | {f"gradient of {k}": g for k, g in zip(sources, gradients, strict=True)}

    def _same(self, got: State, expected: State, rule: str) -> None:
        if shapes(got) != shapes(expected):
            raise RecurlError(f"{rule}: shapes {shapes(got)} against {shapes(expected)}.")
        for name, value in expected.items():
            if value.numel():
                wanted = value.detach().cpu() * 1.0
                error = (got[name].detach().cpu() * 1.0 - wanted).abs().max()
                if not error <= self.tolerance * wanted.abs().max().clamp(min=0.1):
                    raise RecurlError(f"{rule}: {name} is off by {error:.3g}.")


def _named(output: Tensor, state: State) -> State:
    return {"the output": output} | {f"state {name!r}": value for name, value in state.items()}


def _is_smooth(value: Tensor) -> bool:
    return value.is_floating_point() or value.is_complex()
