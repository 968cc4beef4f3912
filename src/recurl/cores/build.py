"""From the `core` setting to a core."""

import contextlib
import copy
import pkgutil
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from recurl.cores.base import Core, Memoryless, State, checked_initial_state
from recurl.envs.registry import import_module
from recurl.errors import RecurlError, unknown
from recurl.settings import Settings
from recurl.settings.cores import CORE_INFO, CoreInfo
from recurl.settings.ram import require_memory

BUILT_IN: dict[str, type[Core]] = {
    name: pkgutil.resolve_name(info.path) for name, info in CORE_INFO.items()
}
_FROM_FACTORIES: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def make_core(settings: Settings, input_size: int, *, duplicate: bool) -> Core:
    """A built-in core, the user's module, or its factory's; if `duplicate`, tied to no other."""
    choice, hidden_size, num_layers = settings.core, settings.hidden_size, settings.num_layers
    factory = _by_name(choice) if isinstance(choice, str) else choice
    if factory is Memoryless:
        return Memoryless()
    if info := core_info(factory):
        if "attention_window" in info.keywords:
            _check_window(settings)
        keywords = {keyword: getattr(settings, name) for name, keyword in info.keywords.items()}
        return factory(input_size, **keywords)
    if settings.learn_initial_state:
        raise RecurlError(
            "learn_initial_state is for cores chosen by name. In your own, return a parameter from "
            "initial_state; recurl's classes take learn_initial_state=True themselves."
        )
    if isinstance(choice, nn.Module):
        return as_core(copy.deepcopy(choice) if duplicate else choice)
    layers = {} if num_layers == 1 else {"num_layers": num_layers}
    try:
        core = as_core(factory(input_size, hidden_size, **layers))
    except TypeError as error:
        raise RecurlError(
            f"core is called as core(input_size, hidden_size{', num_layers=n' if layers else ''}), "
            f"which failed: {error}. Pass an instance instead."
        ) from error
    # A factory may hand out one module again, or wrap it anew.
    if duplicate and any(id(weight) in _FROM_FACTORIES for weight in core.parameters()):
        return copy.deepcopy(core)
    _FROM_FACTORIES.update({id(weight): weight for weight in core.parameters()})
    return core


def core_info(choice: object) -> CoreInfo | None:
    """Of a built-in core, given by its name or its class."""
    return next((CORE_INFO[name] for name, cls in BUILT_IN.items() if choice in (name, cls)), None)


def _by_name(choice: str) -> Callable[..., Any]:
    """A built-in core, or `module:Class`. Nothing but a core's class is ever called."""
    if choice in BUILT_IN:
        return BUILT_IN[choice]
    module, _, name = choice.partition(":")
    classes = {
        key: value
        for key, value in vars(import_module(module)).items()
        if isinstance(value, type) and issubclass(value, nn.Module) and _has_methods(value)
    }
    if name not in classes:
        hint = "A core is a torch module's class with initial_state and step."
        raise RecurlError(
            f"{unknown('core', name, classes)} {hint}"
            if classes
            else f"{module} has no core {name!r}. {hint}"
        )
    return classes[name]


def _has_methods(module: object) -> bool:
    return hasattr(module, "initial_state") and hasattr(module, "step")


def _check_window(settings: Settings) -> None:
    window = settings.attention_window
    cache = 8 * settings.hidden_size * settings.num_layers * settings.num_envs * window
    copies = 4  # initial, before a step, after it, and stored
    require_memory(copies * cache, f"A window of {window:,} steps", "Lower attention_window.")


def as_core(module: object) -> Core:
    """`module` as a `Core`; any module with `initial_state` and `step` will do."""
    if isinstance(module, Core):
        return module
    if isinstance(module, nn.Module) and _has_methods(module):
        return _Adopted(module)
    name = type(module).__name__
    raise RecurlError(
        f"A core is a module with initial_state(batch) and step(x, state); {name} is not. "
        + (
            f"Use recurl.cores.{name}.from_torch(module)."
            if isinstance(module, nn.RNNBase)
            else "Subclass recurl.cores.Core."
        )
    )


@torch.no_grad()
def input_size_of(module: nn.Module) -> int | None:
    """The input width that a core declares, or else one that its layers suggest and that fits."""
    core = as_core(module)
    if isinstance(size := getattr(module, "input_size", None), int):
        return size
    like = next(core.parameters(), torch.zeros(())).real
    state = checked_initial_state(core, 2, like.device)
    joined = [0, *(value[0].numel() for value in state.values())]  # a layer may read [x, h]
    for layer in core.modules():
        size = getattr(layer, "input_size", None) or getattr(layer, "in_features", None)
        for width in (size - part for part in joined if isinstance(size, int) and size > part):
            with contextlib.suppress(RuntimeError):
                core.step(like.new_zeros(2, width), {k: v.clone() for k, v in state.items()})
                return width
    return None


class _Adopted(Core):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def initial_state(self, batch: int) -> State:
        return self.module.initial_state(batch)  # type: ignore[operator]

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        return self.module.step(x, state)  # type: ignore[operator]

    def unroll(self, x: Tensor, state: State, first: Tensor) -> tuple[Tensor, State]:
        return getattr(self.module, "unroll", super().unroll)(x, state, first)

    @property
    def backend(self) -> str:
        return "its own unroll" if hasattr(self.module, "unroll") else "step loop"
