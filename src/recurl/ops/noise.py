"""Random numbers for PyTorch code, from a generator that other threads do not share."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_generator: contextvars.ContextVar[torch.Generator | None]
_generator = contextvars.ContextVar("generator", default=None)

_DRAWS = {torch.rand, torch.randn, Tensor.uniform_, Tensor.normal_}
_DRAWS |= {nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_, nn.init.orthogonal_}


@contextlib.contextmanager
def drawing_from(seed: int) -> Iterator[None]:
    """Seeds what `normal_like` draws in this thread."""
    token = _generator.set(torch.Generator().manual_seed(seed))
    try:
        yield
    finally:
        _generator.reset(token)


def normal_like(x: Tensor) -> Tensor:
    """Drawn on the CPU, so that a seed means the same on every device."""
    return torch.randn(x.shape, dtype=x.dtype, generator=_generator.get()).to(x.device)


class Initializing(TorchFunctionMode):
    """Within `with`, modules that are made on the CPU draw their first weights from `seed`."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DRAWS and kwargs.get("generator") is None:
            tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
            if all(x.is_cpu for x in tensors) and str(kwargs.get("device") or "cpu") == "cpu":
                kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)
