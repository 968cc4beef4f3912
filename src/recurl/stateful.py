"""The one protocol by which anything is saved, checkpointed and brought back."""

from typing import Any, Protocol


class Stateful(Protocol):
    """As PyTorch's modules and optimisers are; also replay, sources of rollouts and envs.

    An agent's attribute with these methods is saved under its name, so that name is part of the
    file format. With `checkpoint_only = True` it is in checkpoints, and not in a saved agent.
    """

    def state_dict(self) -> dict[str, Any] | None:
        """Dicts, lists and tuples of tensors, arrays, numbers and text, which may be its own.

        None if it could not be brought back to where it stands, as most vector envs cannot.
        """

    def load_state_dict(self, saved: dict[str, Any], /) -> object:
        """Goes back to where it stood, or raises `CannotRestore`. `saved` is in today's layout."""


class CannotRestore(Exception):
    """Envs, or what plays in them, cannot go back. They are left ready to begin new episodes.

    The message is the reason, as a clause: "their number has changed".
    """
