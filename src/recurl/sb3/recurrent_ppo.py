"""sb3-contrib's `RecurrentPPO`, with its slow parts replaced while it collects and trains."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

import sb3_contrib
import torch
from sb3_contrib.common.recurrent.buffers import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from torch import nn

from recurl.ops.cpu import tuning
from recurl.sb3 import lstm
from recurl.sb3.minibatches import packed_samples

logger = logging.getLogger("recurl")


class RecurrentPPO(sb3_contrib.RecurrentPPO):
    """Takes the arguments of sb3-contrib's class, and computes the same, up to rounding.

    The rollout loop, the loss, the policy and the saved files are sb3-contrib's own. The LSTM runs
    in recurl's kernels, minibatches are packed instead of padded, and Adam's step is fused. Where
    one of these cannot be done, the original code runs, and a warning is logged once.

    The inherited `load` unpickles, which can run code: load only files that you trust.
    """

    _reported: frozenset[str] = frozenset()

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> bool:
        tuning.keep_freed_memory()
        self.policy.set_training_mode(False)
        with contextlib.ExitStack() as stack:
            self._use_kernels(stack)
            return super().collect_rollouts(*args, **kwargs)

    def train(self) -> None:
        self.policy.set_training_mode(True)
        with contextlib.ExitStack() as stack:
            if self._use_kernels(stack):
                self._pack_minibatches(stack)
                self._fuse_adam(stack)
            super().train()

    def _use_kernels(self, stack: contextlib.ExitStack) -> bool:
        if obstacle := _obstacle_to_kernels(self.policy):
            self._report(f"sb3-contrib's own LSTM loop, because {obstacle}")
            return False
        stack.enter_context(_setting(vars(self.policy), "_process_sequence", lstm.process_sequence))
        return True

    def _pack_minibatches(self, stack: contextlib.ExitStack) -> None:
        buffer = self.rollout_buffer
        if obstacle := _obstacle_to_packing(self.policy, buffer):
            self._report(f"sb3-contrib's padded minibatches, because {obstacle}")
        else:
            samples = functools.partial(packed_samples, buffer)
            stack.enter_context(_setting(vars(buffer), "_get_samples", samples))

    def _fuse_adam(self, stack: contextlib.ExitStack) -> None:
        """Only for the time of an update, so that a saved optimiser is as sb3-contrib's."""
        if type(self.policy.optimizer) in (torch.optim.Adam, torch.optim.AdamW):
            for group in self.policy.optimizer.param_groups:
                is_open = group.get("fused") is None and group.get("foreach") is None
                if is_open and not group.get("differentiable"):
                    stack.enter_context(_setting(group, "fused", True))

    def _report(self, slow_path: str) -> None:
        if slow_path not in self._reported:
            self._reported |= {slow_path}
            logger.warning("recurl.sb3 runs %s.", slow_path)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_reported"]


def overrides(thing: object, base: type, name: str) -> bool:
    """Whether the method `name` of `thing` is another than that of `base`."""
    method = getattr(thing, name)
    return getattr(method, "__func__", method) is not getattr(base, name)


def replaces_loop(policy: Any) -> bool:
    """Whether the user has replaced `_process_sequence`. A callback finds recurl's there."""
    stock = (RecurrentActorCriticPolicy._process_sequence, lstm.process_sequence)
    return policy._process_sequence not in stock


def _obstacle_to_kernels(policy: Any) -> str | None:
    if not isinstance(policy, RecurrentActorCriticPolicy):
        return f"the policy is wrapped in a {type(policy).__name__}"
    if replaces_loop(policy):
        return "the policy has its own _process_sequence"
    memories = [module for module in (policy.lstm_actor, policy.lstm_critic) if module is not None]
    return next(filter(None, map(lstm.obstacle, memories)), None)


def _obstacle_to_packing(policy: Any, buffer: Any) -> str | None:
    """Whatever might notice where a row lies, or how many rows are padding."""
    if type(buffer) not in (RecurrentRolloutBuffer, RecurrentDictRolloutBuffer):
        return f"the rollout buffer is a {type(buffer).__name__}"
    if overrides(buffer, type(buffer), "_get_samples"):
        return "the rollout buffer has its own _get_samples"
    if overrides(policy, RecurrentActorCriticPolicy, "evaluate_actions"):
        return "the policy has its own evaluate_actions"
    if any(isinstance(module, nn.modules.batchnorm._NormBase) for module in policy.modules()):
        return "the policy's batch statistics count the padding"
    return None


@contextlib.contextmanager
def _setting(entries: dict[str, Any], key: str, value: Any) -> Iterator[None]:
    """Sets an entry for the time of the block."""
    before = {key: entries[key]} if key in entries else {}
    entries[key] = value
    try:
        yield
    finally:
        if not before:
            del entries[key]
        entries.update(before)
