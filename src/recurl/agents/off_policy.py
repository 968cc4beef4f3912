"""What the algorithms that learn from replay share."""

import copy
import math
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from recurl.agents import references
from recurl.agents.averaging import WeightAverage
from recurl.agents.base import Agent
from recurl.agents.methods import MethodObject
from recurl.agents.metrics import Metrics
from recurl.agents.replayed import BurnIn, NStepReturns, Remember, Returns
from recurl.envs.factory import EnvLike
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.experience.offline.dataset import Dataset
from recurl.experience.offline.playback import read_out, streams
from recurl.experience.replay import EpisodeReplay, Replay, WindowReplay
from recurl.experience.trajectory import ACTION_PARAMETERS, Trajectory
from recurl.networks.network import Network
from recurl.networks.preprocessing import Tensors
from recurl.settings import OffPolicySettings
from recurl.settings.fields import Recorded
from recurl.settings.ram import require_memory
from recurl.settings.roles import FineTuningSettings

_MOST_BYTES, _LEAST_STEPS = 2**31, 100_000  # of a replay whose size was not given


class Target(nn.Module):
    """A copy of `module` that takes no gradient and trails behind it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module: Any = copy.deepcopy(module).requires_grad_(False).eval()
        self._own: list[Tensor] = list(self.module.parameters())
        self._original: list[Tensor] = list(module.parameters())
        pairs = zip(self.module.modules(), module.modules(), strict=True)
        self._with_buffers = [pair for pair in pairs if list(pair[0].buffers(recurse=False))]

    def train(self, mode: bool = True) -> Self:
        return self  # no dropout in targets

    def follow(self, rate: float) -> None:
        """Polyak averaging with coefficient `rate`; buffers are copied."""
        with torch.no_grad():
            torch._foreach_lerp_(self._own, self._original, rate)
            for own, original in self._with_buffers:
                for name, buffer in original.named_buffers(recurse=False):
                    own.get_buffer(name).copy_(buffer)


class OffPolicy(Agent):
    """Rollouts go into a replay, and gradient steps are taken on sequences drawn from it.

    A subclass writes `build`, which also sets `target`, and `losses`.
    """

    settings_class: ClassVar[type[OffPolicySettings]] = OffPolicySettings
    settings: OffPolicySettings
    target: Target
    gradient_steps: Tensor

    def __init__(self, env: EnvLike | Spaces, **settings: Any) -> None:
        super().__init__(env, **settings)
        with torch.inference_mode(False):
            self.register_buffer("gradient_steps", torch.zeros((), dtype=torch.int64))
        self.replay, self.weight_average = self.make_replay(), WeightAverage()
        if "buffer_size" not in settings:
            self._shrink_replay()
        if self.envs.maker is not None:
            self._check_replay_fits()
        data = references.given(settings, "data")
        self._logs = None if data is None or isinstance(data, Recorded) else self._opened(data)

    def train_step(self, rollout: Trajectory, holds_weights: bool = False) -> Metrics:
        if self.settings.data and not self.replay.transitions:
            self._fill_replay(self._logs or self._opened(self.settings.data), rollout)
        self._logs = None
        return super().train_step(rollout, holds_weights)

    def update(self, rollout: Trajectory) -> None:
        settings, replay = self.settings, self.replay
        before = replay.transitions // settings.train_every
        replay.add(self._for_replay(rollout))
        if replay.transitions < settings.learning_starts:
            return
        # `max_kl` must see the trained weights' whole step.
        is_guarded = isinstance(settings, FineTuningSettings) and settings.max_kl
        fresh, span = int(rollout.valid.sum()), 0 if is_guarded else settings.averaging_steps
        with self.weight_average.training(self.network, fresh, self.steps, span):
            for _ in range(before, replay.transitions // settings.train_every):
                self.learn_from(self.next_batch().to(self.device))
                self.gradient_steps.add_(1)
                if self.gradient_steps.item() % settings.target_interval == 0:
                    self.target.follow(settings.target_rate)

    def store_only(self, rollout: Trajectory) -> None:
        self.replay.add(self._for_replay(rollout))  # or a later call would find a gap in the stream

    def load_state_dict(self, *arguments: Any, **options: Any) -> Any:
        self.weight_average.forget()  # what was trained belongs to the weights that are replaced
        return super().load_state_dict(*arguments, **options)

    # What an algorithm may change.

    def learn_from(self, batch: Trajectory) -> None:
        """Steps the optimisers once on a sample."""
        self.optimize(self.losses(batch), batch.valid)

    def next_batch(self) -> Trajectory:
        """The sample for a gradient step."""
        return self.replay.sample(self.settings.batch_size, self.rng)

    def make_replay(self) -> Replay:
        settings = self.settings
        if settings.bptt_length is None:
            envs = settings.num_envs * self.spaces.num_agents
            return EpisodeReplay(settings.buffer_size, envs, recency=settings.recency)
        return WindowReplay(**self.window_layout(overlap_by_half=self.stores_state))

    @property
    def stores_state(self) -> bool:
        """Whether windows start from the state that the actor had, not from the initial one."""
        return False

    # What it builds on.

    @property
    def stride(self) -> int | None:
        return 1 if self.stores_state else None  # the replay keeps those that start a window

    @property
    def batch_rows(self) -> int:
        return self.settings.batch_size * (self.settings.bptt_length or 1)

    def window_layout(self, overlap_by_half: bool) -> dict[str, Any]:
        """The arguments of a `WindowReplay`; without `overlap_by_half`, any row starts a window."""
        settings, length = self.settings, self.settings.bptt_length or 1
        return {
            "capacity": settings.buffer_size,
            "envs": settings.num_envs * self.spaces.num_agents,
            "length": length,
            "burn_in": settings.burn_in,
            "spacing": -(-length // 2) if overlap_by_half else 1,
            "state": self.network.initial_state(1) if self.stores_state else None,
            "recency": settings.recency,
        }

    @MethodObject
    def remember(self) -> Remember:
        """`remember(network, batch, features)`: the memory [T, B, H] over a sample.

        No gradient reaches the burn-in rows. Override it as a method.
        """
        return BurnIn(self.replay.burn_in)

    def action_values(self, network: Network, batch: Trajectory, features: Tensors) -> Tensor:
        """The "action" head's output [T, B, size] over a sample: `remember`, and then the head."""
        return network.read(self.remember(network, batch, features), features)["action"]

    @MethodObject
    def returns(self) -> Returns:
        """`returns(batch, value, bonus=None)`: n-step returns of the scaled rewards [T, B].

        `value` is each row's. A row's `bonus` is earned on reaching it, unless the episode has
        terminated. Override it as a method.
        """
        settings = self.settings
        reach = settings.gamma, settings.n_step, settings.trace_lambda
        return NStepReturns(self.reward_scale, *reach)

    def _references(self) -> dict[str, Any]:
        return {"data": None}  # a twin's replay starts empty

    def _opened(self, data: Any) -> Dataset:
        data = references.opened("data", data, vars(self.settings))
        logs = references.dataset_for(self, data, self.spaces, learns_values=True, masks=True)
        ring = self.replay.ring
        if len(logs.action) > ring.envs * (ring.rows - 1):
            raise RecurlError(
                f"The data overflows the replay. Raise buffer_size above {len(logs.action):,}."
            )
        return logs

    def _fill_replay(self, logs: Dataset, first: Trajectory) -> None:
        """Ahead of the `first` rollout. The normalisers take in the logs too."""
        if "action_mask" in first.inputs and "action_mask" not in logs.observations:
            raise RecurlError(
                "The env masks actions, but the data has no infos['action_mask'], so forbidden "
                "actions would enter the targets. Record the mask that each step returned."
            )
        rows = streams(logs, self.replay.ring.envs, self.replay.ring.rows)
        for rollout in read_out(logs, *rows, self.policy(), with_states=False):
            inputs = {name: rollout.inputs[name] for name in first.inputs}
            self.update_statistics(replace(rollout, inputs=inputs))
        for rollout in read_out(logs, *rows, self.policy(), self.stores_state):
            rollout = replace(rollout, inputs={k: rollout.inputs[k] for k in first.inputs})
            rollout = self.process_rollout(rollout.to(self.device))
            if self.settings.normalize_rewards:
                self.reward_scale.update(rollout.reward, rollout.first, rollout.valid)
            self.replay.add(rollout)
        self.reward_scale.returns = None

    def _for_replay(self, rollout: Trajectory) -> Trajectory:
        """The extras that an algorithm has added are kept. The heads' outputs soon go stale."""
        stale = {ACTION_PARAMETERS, *self.policy_network.heads}
        return rollout.with_extras(**{k: v for k, v in rollout.extras.items() if k not in stale})

    @property
    def _observation_bytes(self) -> int:
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self.spaces.leaves)

    @property
    def _replay_bytes(self) -> int:
        spaces, ring = self.spaces, self.replay.ring
        mask = 0 if spaces.choices is None else int(spaces.choices.sum())
        row = self._observation_bytes + mask + 16 * spaces.action_size + 12
        return ring.envs * ring.rows * row + self.replay.extra_bytes()

    def _shrink_replay(self) -> None:
        """A default size gives way to large rows, such as images."""
        steps = self.settings.buffer_size
        fitting = _LEAST_STEPS * max(1, steps * _MOST_BYTES // self._replay_bytes // _LEAST_STEPS)
        if fitting < steps:
            vars(self)["settings"] = replace(self.settings, buffer_size=fitting)
            self.replay = self.make_replay()

    def _check_replay_fits(self) -> None:
        ring, observation = self.replay.ring, self._observation_bytes
        require_memory(
            self._replay_bytes,
            f"A replay of {ring.envs * (ring.rows - 1):,} steps",
            "Lower buffer_size.",
        )
        window = self.replay.burn_in + (self.settings.bptt_length or 1) + 1
        require_memory(
            self.settings.batch_size * window * (5 * observation + 32 * self.settings.hidden_size),
            f"A batch of {self.settings.batch_size:,} sequences of {window:,} steps",
            "Lower batch_size, bptt_length or burn_in.",
        )
