"""The agent: a learner, a source of rollouts and a policy, behind the calls that users make."""

import contextlib
import copy
import dataclasses
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from recurl.agents import state as states
from recurl.agents import warm_start
from recurl.agents.callbacks import Callbacks, following
from recurl.agents.configure import configure, runs_users_code
from recurl.agents.envs import AgentEnvs
from recurl.agents.inspection import Inspection, inspect
from recurl.agents.learner import Learner
from recurl.agents.methods import MethodObject
from recurl.agents.metrics import Metrics
from recurl.agents.rollout_length import RolloutLength
from recurl.agents.schedules import Schedule
from recurl.agents.seeding import seeded
from recurl.cores.base import State
from recurl.envs.factory import EnvLike
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.experience.source import Source
from recurl.experience.trajectory import Trajectory
from recurl.networks.network import Network, SideBySide, network_backend
from recurl.ops import backend
from recurl.ops.cpu import tuning
from recurl.policy.acting import Actor, predict
from recurl.policy.policy import Choose, History, Policy, Sampler, sent_by_value
from recurl.settings import changes
from recurl.settings.fields import Rule, convert, fixed_with, keywords
from recurl.settings.presets import family

logger = logging.getLogger("recurl")


class Agent(Learner):
    """The base of all algorithms. A subclass writes `build`, `losses` and `update`.

    `env` is a Gymnasium id, an env, a vector env, a PettingZoo parallel env, or a function that
    returns one. The keywords are the fields of the class's `settings_class`.
    """

    _is_working = False

    def __init_subclass__(cls) -> None:
        cls.__signature__ = keywords(cls.settings_class)  # type: ignore[attr-defined]
        sent_by_value(cls)

    def __init__(self, env: EnvLike | Spaces, *stray: object, **settings: Any) -> None:
        if stray:  # as in Stable-Baselines3's PPO("MlpPolicy", env)
            name = type(self).__name__
            raise TypeError(f"{name} takes the env, and then keywords: {name}(env, core='lstm').")
        if (source := warm_start.source_in(settings, self.settings_class)) is not None:
            settings = warm_start.keywords_after(source, settings, self.settings_class)
        settled, spaces, maker = configure(self.settings_class, family(type(self)), env, settings)
        rng, predict_rng = np.random.default_rng(settled.seed).spawn(2)
        with torch.inference_mode(False):
            super().__init__(spaces, settled, rng)
        self.envs = AgentEnvs(env, maker, settled, spaces, self.actor_spaces)
        self.predict_rng = predict_rng
        self._thread_choice = tuning.Threads()
        self.rollout_lengths = RolloutLength()
        tuning.keep_freed_memory()
        with self._seeded(makes_modules=True), tuning.one_thread():
            self.build()
        if "optimizer" not in settings and self.optimizers.lack_muon(settled):
            # Only the default asked for it, and `build` has made an optimiser of its own.
            vars(self)["settings"] = settled = dataclasses.replace(settled, optimizer="adam")  # type: ignore[call-arg]
        self.optimizers.finish(settled)
        self.eval()
        self.collector: Source | None = None
        if maker:
            self.collector = self._make_source()
        if source is not None:
            with self._seeded():
                warm_start.carry(source, self, keeps_own_std="initial_std" in settings)

    # What an algorithm may change.

    def collect(self, collector: Source) -> Trajectory:
        """One rollout from the envs, with the weights as they are now."""
        return collector.collect(self.policy(), self.settings.rollout_length, self.stride)

    @MethodObject
    def explore(self) -> Choose:
        """`explore(outputs)`: the heads' outputs -> the actions [B, K] taken in training.

        Override it as a method. This one draws from the distribution, which a kernel can do too.
        """
        return Sampler(self.distribution, self.rng)

    def policy(self, network: Network | SideBySide | None = None) -> Policy:
        """How to act in training, by `network` if that is given."""
        network = self.network if network is None else network
        history = History(*(getattr(self.settings, name) for name in History._fields))
        only_acts = isinstance(network, Network) and "action" in network.heads
        spaces = self.actor_spaces if only_acts else self.spaces
        return Policy(spaces, history, self.preprocessor, network, self.distribution, self.explore)

    def test_policy(self, deterministic: bool, rng: np.random.Generator) -> Policy:
        """How to act outside training, which it leaves undisturbed."""
        self.envs.note_play()
        policy = self.greedy_policy()
        policy.chooser = None if deterministic else Sampler(self.distribution, rng)
        return policy

    # What users call.

    def learn(
        self,
        steps: int | None = None,
        *,
        stop_at_return: float | None = None,
        callback: Callbacks = None,
        progress_bar: bool = False,
        total_timesteps: int | None = None,
    ) -> Self:
        """Trains for `steps` (or `total_timesteps`) more transitions, rounded up to a whole update.

        `callback(metrics)`, or each of a list, is called after every update. Training stops early
        once one returns False, or the last 20 episodes average `stop_at_return`.
        """
        if (steps is None) == (total_timesteps is None):
            raise TypeError("learn takes the number of steps once: learn(100_000).")
        steps = convert("steps", total_timesteps if steps is None else steps, int, Rule(least=0))
        shows_bar = progress_bar and self.ranks.rank == 0
        with following(callback, shows_bar, self.steps, self.steps + steps) as should_stop:
            for metrics in self.updates(steps, stop_at_return=stop_at_return):
                stops = should_stop(metrics)
                if callback is not None and self.ranks.all_reduce_max(stops)[0]:
                    break
        return self

    def updates(
        self, steps: int, *, stop_at_return: float | None = None, since: int | None = None
    ) -> Iterator[Metrics]:
        """`learn` as an iterator: the metrics after each update. Leave it whenever you like.

        Schedules run from the step count `since` to the end of this call. By default that is
        from now; where epsilon has a schedule, from 0.
        """
        end = self.steps + convert("steps", steps, int, Rule(least=0))
        target = convert("stop_at_return", stop_at_return, float | None, Rule())
        schedule = Schedule(self.settings, self.steps, end, since)
        if self.collector is None:
            raise RecurlError(
                "To train a loaded agent, give it an env: recurl.load(path, env=...)."
            )
        has_told = False
        while self.steps < end:
            self.progress = schedule.progress(self.settings, self.steps)
            with self._thread_choice.for_update(self.network, self.batch_rows, self._is_compiled):
                metrics = self._update_once(self.collector, target)
            if self._loss_backends and not has_told and logger.isEnabledFor(logging.INFO):
                has_told = True
                logger.info("%s", self.backend)
            yield metrics
            if self.tracker.has_reached(target):
                return

    def predict(
        self,
        observation: Any,
        state: State | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        *,
        reward: Any = None,
        action_mask: Any = None,
        agent_id: Any = None,
    ) -> tuple[Any, State]:
        """The action for a raw observation, or a batch of them, and the state to pass next time.

        `state` is None at first; `episode_start` has one flag per env. `reward` is the previous
        raw reward, required with `prev_reward`. `action_mask` is required if training had one.
        With the setting `agent_ids`, `agent_id` is the agent's name, or a name for each row.
        """
        policy = self.test_policy(deterministic, self.predict_rng)
        observation = self.spaces.completed(observation, agent_id)
        return predict(policy, observation, state, episode_start, reward, action_mask)

    def inspect(
        self,
        observation: Any,
        state: State | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        *,
        reward: Any = None,
        action_mask: Any = None,
        agent_id: Any = None,
    ) -> Inspection:
        """`predict`, with the value, the distribution and the memory behind the action."""
        policy = self.test_policy(deterministic, self.predict_rng)
        observation = self.spaces.completed(observation, agent_id)
        return inspect(self, policy, observation, state, episode_start, reward, action_mask)

    def actor(self, deterministic: bool = True) -> Actor:
        """A `predict` that keeps the state for you. It follows changes of the weights."""
        return Actor(self.test_policy(deterministic, self.predict_rng), self.envs.note_play)

    @property
    def backend(self) -> str:
        """How each part of training runs, and why where that is the slower way.

        The loss's is that of the latest update.
        """
        core, policy = self.policy_network.core, self.policy()
        parts = {
            f"{type(core).__name__} core on {self.device}": core.backend,
            "network": network_backend(self.network),
            "rollout": self.collector.backend(policy) if self.collector else "no env",
            "predict": self.greedy_policy().backend,
            "loss": ", and ".join(sorted(self._loss_backends, key=str.lower)) or "not run yet",
        }
        if self.settings.bfloat16:
            rounds = self.device.type == "cpu" and backend.has_bfloat16()
            parts["gradients"] = (
                "bfloat16 in kernels" if rounds else "float32, as this device has no kernel"
            )
        return "; ".join(f"{name}: {how}" for name, how in parts.items())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the agent into the folder `path`, atomically, for `recurl.load`."""
        states.save(self, Path(path))

    def state(self, full: bool = False) -> dict[str, Any]:
        """What `save` writes; if `full`, also replay, memory and envs, as a checkpoint has them.

        As in `state_dict`, the tensors are the agent's own. `copy.deepcopy` makes a snapshot.
        """
        return states.capture(self, full)

    def load_state(self, state: dict[str, Any]) -> None:
        """Goes back to the `state` of an agent with the same settings."""
        states.restore(self, state)

    def clone(self, env: EnvLike, **settings: Any) -> Self:
        """A copy that trains on `env`, with an empty replay, and with any other `settings`."""
        return states.clone(self, env, self._references() | settings)

    def close(self) -> None:
        """Closes the envs, those of `evaluate` too."""
        if self.collector:
            self.collector.close()
        self.envs.close()

    # The rest of recurl.

    def greedy_policy(self) -> Policy:
        """The actor alone, taking the likeliest action."""
        policy = self.policy(self.policy_network)
        policy.chooser = None
        return policy

    def __setattr__(self, name: str, value: Any) -> None:
        old = self.__dict__.get("settings")
        if old is not None and name == "settings":
            fixed = fixed_with(type(old), "weights", "agent", "replay")
            changes.check(old, value, fixed, "on an agent that exists")
            if implied := changes.implied(old, value):
                value = dataclasses.replace(value, **implied)
            self.apply_settings(old, value, changes.between(old, value))
        is_setting = name in getattr(old, "__dataclass_fields__", ())
        # In `build` and `update`, an algorithm may name its attributes as it likes.
        is_refused = (
            is_setting and not self._is_working and (name == "device" or not hasattr(self, name))
        )
        if is_refused and str(value) != str(getattr(old, name)):
            raise RecurlError(
                f"{name} is a setting. Pass it to recurl.load, or set "
                f"agent.settings = dataclasses.replace(agent.settings, {name}=...)."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        envs = self.envs.for_a_copy()
        lost = {"collector": None} if envs is not self.envs else {}
        return super().__getstate__() | {"envs": envs} | lost

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __reduce__(self) -> str | tuple[Any, ...]:
        if names := self.envs.with_credentials():
            raise RecurlError(
                f"A pickle of this agent would hold the credential in {', '.join(names)}. Use "
                "agent.save, or pickle agent.actor() or agent.state_dict(): they hold none."
            )
        return object.__new__, (type(self),), self.__getstate__()

    def _make_source(self) -> Source:
        """Of the rollouts that training learns from."""
        return self.envs.open_for_training(self.rng)

    def _references(self) -> dict[str, Any]:
        """The keywords with which a twin gets what this agent learns from, apart from envs."""
        return {}

    def _is_compiled(self) -> bool:
        return network_backend(self.network) == "compiled"

    def _update_once(self, collector: Source, target: float | None) -> Metrics:
        self.envs.before_rollout()
        if self.envs.were_stepped_elsewhere():
            logger.warning("The env was used outside training, so new episodes begin.")
            collector.restart()
        with self._seeded():
            rollout = self.collect(collector)
            self.envs.after_rollout()
            self.tracker.add_episodes(collector.take_episodes())
            self.tracker.add_info(collector.take_info())
            self._after_rollout(rollout)
            # Once the target is reached, one more update might spoil these weights.
            return self.train_step(rollout, holds_weights=self.tracker.has_reached(target))

    def _after_rollout(self, rollout: Trajectory) -> None:
        """Before the update, once the tracker has the rollout's episodes."""
        self.rollout_lengths.warn_of_late_rewards(rollout, self.tracker.recent, self.settings)

    @contextlib.contextmanager
    def _seeded(self, makes_modules: bool = False) -> Iterator[None]:
        seed = int(self.rng.integers(2**62)) + self.ranks.rank
        with (
            seeded(seed, self.device, runs_users_code(self), makes_modules),
            torch.inference_mode(False),
            torch.enable_grad(),
            backend.in_float32(self.device),
        ):
            self._is_working = True
            try:
                yield
            finally:
                del self._is_working
