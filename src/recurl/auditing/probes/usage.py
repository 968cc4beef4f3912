"""Which parameters does the script compute with?"""

from typing import Any

from torch import Tensor, nn

from recurl.auditing import sites
from recurl.auditing.probes.operations import Labels
from recurl.auditing.sites import Site

_COPIES = {"clone", "contiguous", "data", "detach", "to", "type_as"}
_COPIES |= {"expand", "expand_as", "repeat", "reshape", "tile", "unsqueeze", "view", "view_as"}
_LAYERS = {"linear", "conv1d", "conv2d", "conv3d"}
_BOOKKEEPING = {"lerp", "grad", "__setitem__"}


class Usage:
    """A parameter is used when it, or a copy of it, meets data.

    A learned initial state that is detached is used. A weight that is only saved, logged or
    initialised is not.
    """

    def __init__(self) -> None:
        self.sites: dict[int, Site] = {}
        """By a parameter's id, where it was first used."""
        self.was_fed: dict[int, bool] = {}
        """By the id of a layer's parameter, whether that layer ever read anything but zeros."""
        self._copies: Labels[int] = Labels()

    def observe(self, name: str, args: tuple[Any, ...], inputs: list[Tensor], out: Tensor) -> None:
        owners = [id(t) if isinstance(t, nn.Parameter) else self._copies.get(t) for t in inputs]
        if name in _COPIES:
            if owners and owners[0] is not None:
                self._copies[out] = owners[0]
            return
        waiting = [owner for owner in owners if owner and not self.was_fed.get(owner)]
        if waiting and name in _LAYERS and owners[0] is None:
            self.was_fed |= dict.fromkeys(waiting, bool(inputs[0].any()))
        unused = [owner for owner in owners if owner is not None and owner not in self.sites]
        writes = name.endswith("_") and not name.endswith("__")
        if unused and not writes and name not in _BOOKKEEPING:
            computes = None in owners or (out.requires_grad and out.ndim) or name == "exp"
            self.sites |= dict.fromkeys(unused if computes else (), sites.here())
