"""Records env steps and resets. An env is whatever steps like one, whichever class it has."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numpy import ndarray

from recurl.auditing import sites
from recurl.auditing.probes import outcomes
from recurl.auditing.probes.outcomes import Outcome
from recurl.auditing.probes.patches import Patches, defines, stored
from recurl.auditing.probes.tape import Tape, layers
from recurl.auditing.trace import Autoreset, EnvReset, EnvStep, Event, Trace

_STEPS = ("step", "step_wait", "step_and_maybe_reset")
_DECLARED: dict[str, Autoreset] = {
    "NextStep": "next-step",
    "SameStep": "same-step",
    "Disabled": "none",
}


@dataclass
class _Running:
    """A call of `step` or `reset` that has not returned yet."""

    events: int
    pending: int
    answers: int
    """How many of each there were when it began."""
    is_step: bool
    env: object
    ran_a_module: bool = False
    trains: bool = False
    """A recurrent module or a backward pass ran inside, so it is an agent's or a trainer's."""


class EnvProbe:
    """Keeps the outermost env's account: a wrapper's time limit ends an episode too.

    A worker process needs no probe of its own. Its results come home through a pipe, so a pipe
    that delivers step results is taken for the env behind it.
    """

    def __init__(
        self,
        trace: Trace,
        patches: Patches,
        tape: Tape,
        before_step: Callable[[], None],
        after_step: Callable[[], None],
    ) -> None:
        self._trace, self._patches, self._tape = trace, patches, tape
        self._before_step, self._after_step = before_step, after_step
        self._envs: dict[int, object] = {}  # kept alive, so that no id is used twice
        self._running: list[_Running] = []
        self._trainers: set[int] = set()
        self._finished: dict[int, ndarray] = {}
        self._pending: list[EnvStep] = []
        self._declared: dict[int, Autoreset | None] = {}
        self._as_declared: set[int] = set()
        self._agents: dict[int, dict[Any, int]] = {}
        self._asked_to_reset: dict[int, EnvReset] = {}
        self._seen_flags = False
        self.was_reset = False
        """Something that may be an env has been reset."""
        patches.callback(self._envs.clear)
        patches.on_every_class(self._hook, "reset", *_STEPS)
        patches.wrap(Connection, "send", self._send)
        patches.wrap(Connection, "recv", self._receive)

    def on_module(self) -> None:
        for running in self._running:
            running.ran_a_module = True

    def on_training(self) -> None:
        """Whatever `step` a recurrent module or a backward pass runs in is no wrapper of an env."""
        for running in self._running:
            running.trains = True
        self._running.clear()
        self._count()

    def _hook(self, cls: type) -> None:
        if not defines(cls, "step"):
            return
        # Optimisers, schedulers and cores have a `step` too, and no `reset`.
        is_other = defines(cls, "zero_grad") or str(cls.__module__).startswith("torch.")
        if defines(cls, "reset") or not is_other:
            for name in _STEPS:
                self._patches.wrap(cls, name, functools.partial(self._step, name))
            self._patches.wrap(cls, "reset", self._reset)

    def _step(self, name: str, original: Any, env: object, /, *args: Any, **kwargs: Any) -> Any:
        if self._tape.is_playing:
            return self._tape.play(env, name, lambda: original(env, *args, **kwargs))
        if id(type(env)) in self._trainers or self._is_spoken_for():
            return original(env, *args, **kwargs)
        if not self._running:
            self._before_step()
        result, call = self._run(original, env, args, kwargs, is_step=True)
        with self._patches.measuring("an env's step"):
            outcome = self._outcome(env, result, call, bool(args or kwargs))
            if outcome and outcome.echoes and len(self._pending) > call.pending:
                pass  # it returns the policy's own outputs too, so the env inside is recorded
            elif outcome is not None:
                inside = self._take_over(call, lambda event: True)
                which = outcomes.envs_stepped(original, args, kwargs, outcome.reward.size)
                step = self._record(env, outcome, args[0] if args else None, which, inside)
                if not any(running.is_step for running in self._running):
                    step.answer = self._tape.record(env, name, result, call.answers, is_step=True)
            elif call.trains or len(self._pending) > call.pending:
                self._trainers.add(id(type(env)))
        self._finish_if_outermost()
        return result

    def _is_spoken_for(self) -> bool:
        """Inside the step of a batch that restarts as it declares, single envs tell nothing new."""
        return any(call.is_step and id(call.env) in self._as_declared for call in self._running)

    def _outcome(self, env: object, result: Any, call: _Running, acted: bool) -> Outcome | None:
        resets = defines(type(env), "reset")
        if call.trains or (call.ran_a_module and not resets):
            return None
        if (outcome := outcomes.outcome_of(result)) is not None:
            if not self._seen_flags:  # what returned bare numbers so far was a schedule
                self._seen_flags = True
                self._trace.events[:] = [
                    e for e in self._trace.events if not isinstance(e, EnvStep)
                ]
                call.events = min(call.events, len(self._trace.events))
            return outcome
        is_plain = resets and acted and not self._seen_flags and not call.ran_a_module
        return outcomes.reward_alone(result) if is_plain else None

    def _reset(self, original: Any, env: object, /, *args: Any, **kwargs: Any) -> Any:
        if self._tape.is_playing:
            return self._tape.play(env, "reset", lambda: original(env, *args, **kwargs))
        if self._is_spoken_for():
            return original(env, *args, **kwargs)
        which, self.was_reset = None, True
        with self._patches.measuring("an env's reset"):
            which = outcomes.envs_to_reset(original, args, kwargs)  # Gymnasium pops the mask
        result, call = self._run(original, env, args, kwargs, is_step=False)
        with self._patches.measuring("an env's reset"):
            if not call.trains:
                # An outer object that is no env may reset one, so inner resets stay.
                self._take_over(call, lambda event: isinstance(event, EnvStep))
                observation = result[0] if outcomes.has_info(result) else result
                reset = self._record_reset(env, outcomes.flat(observation), which)
                if not any(outer.is_step or outer.env is env for outer in self._running):
                    reset.answer = self._tape.record(env, "reset", result, call.answers)
        self._finish_if_outermost()
        return result

    def _send(self, original: Any, pipe: object, message: Any) -> None:
        if self._tape.is_playing:
            return
        command = message[0] if isinstance(message, tuple | list) and message else message
        if isinstance(command, str) and command.lower() == "reset":
            self._asked_to_reset[id(pipe)] = self._record_reset(pipe, None, None)
        original(pipe, message)

    def _receive(self, original: Any, pipe: object) -> Any:
        if self._tape.is_playing:
            return self._tape.play(pipe, "recv", None)
        if not self._running:
            self._before_step()
        message = original(pipe)
        with self._patches.measuring("a worker's message"):
            event: EnvStep | EnvReset | None = self._asked_to_reset.pop(id(pipe), None)
            if event is None and (outcome := outcomes.outcome_of(message)) is not None:
                self._seen_flags = True
                event = self._record(pipe, outcome, None, None, [])
            if not any(running.is_step for running in self._running):
                answer = self._tape.record(pipe, "recv", message, len(self._tape), is_step=True)
                if event is not None:
                    event.answer = answer
                if answer is not None:
                    answer.is_reset = isinstance(event, EnvReset)
        self._finish_if_outermost()
        return message

    def _run(
        self, original: Any, env: object, args: Any, kwargs: Any, is_step: bool
    ) -> tuple[Any, _Running]:
        call = _Running(len(self._trace.events), len(self._pending), len(self._tape), is_step, env)
        self._running.append(call)
        try:
            return original(env, *args, **kwargs), call
        finally:
            if not call.trains:
                self._running.pop()

    def _take_over(self, call: _Running, is_replaced: Callable[[Event], bool]) -> list[Event]:
        """Forgets what wrapped envs said during `call`, and returns it."""
        events = self._trace.events
        inside = events[call.events :]
        events[call.events :] = [event for event in inside if not is_replaced(event)]
        del self._pending[call.pending :]
        return inside

    def _record(
        self, env: object, outcome: Outcome, action: Any, which: ndarray | None, inside: list[Event]
    ) -> EnvStep:
        if id(env) not in self._declared:
            self._meet(env)
        reward, done = np.broadcast_arrays(outcome.reward.ravel(), outcome.done.ravel())
        if outcome.agents:
            numbers = self._agents.setdefault(id(env), {})
            which = np.array([numbers.setdefault(name, len(numbers)) for name in outcome.agents])
        self._trace.has_teams |= (
            bool(outcome.agents) or sum(n > 1 for n in outcome.reward.shape) > 1
        )
        if outcome.absent is not None:  # recurl gives each agent its own rewards
            self._trace.has_teams = False
        observations, actions = outcomes.flat(outcome.observation), outcomes.as_array(action)
        action_shape = () if actions is None else actions.shape
        if actions is not None and (actions.dtype.kind not in "iu" or actions.size != done.size):
            actions = None
        if observations is not None and observations.size % done.size:
            observations = None
        mode = _autoreset(self._declared[id(env)], type(env), done, inside)
        if mode == self._declared[id(env)] != "none" and not outcome.echoes:
            self._as_declared.add(id(env))
        step = EnvStep(
            env=id(env),
            done=done.copy(),
            endings=outcome.endings(len(done)),
            reward=reward.copy(),
            actions=None if actions is None else actions.flatten(),
            observations=None if observations is None else observations.reshape(done.size, -1),
            vector=outcome.done.ndim > 0 or outcome.reward.size > 1,
            autoreset="same-step" if outcome.restarted else mode,
            which=which,
            action_shape=action_shape,
            site=sites.NOWHERE if self._running else sites.here(),
            absent=outcome.absent,
            agents=outcome.agents,
            pending=outcome.pending,
        )
        self._trace.add(step)
        self._pending.append(step)
        return step

    def _meet(self, env: object) -> None:
        """Reads what an env and those that it wraps say about themselves."""
        self._envs[id(env)], self._declared[id(env)] = env, None
        for layer in layers(env):
            mode, metadata = stored(layer, "autoreset_mode"), stored(layer, "metadata")
            if mode is None and stored(layer, "num_envs") and isinstance(metadata, Mapping):
                mode = metadata.get("autoreset_mode")
            name = mode if isinstance(mode, str) else stored(mode, "_value_")
            self._declared[id(env)] = _DECLARED.get(name, self._declared[id(env)])
            if isinstance(is_late := stored(layer, "resets_next_step"), bool):  # recurl's own
                self._declared[id(env)] = "next-step" if is_late else "same-step"
            self._trace.has_time_limit |= stored(layer, "_max_episode_steps") is not None
            self._trace.has_teams |= any(stored(layer, n) for n in ("n_agents", "num_agents"))

    def _record_reset(
        self, env: object, observations: ndarray | None, which: ndarray | None
    ) -> EnvReset:
        self._envs[id(env)] = env
        self._trace.add(reset := EnvReset(id(env), observations, which, sites.here()))
        finished = self._finished.pop(id(env), None)
        if which is None and finished is not None and not finished.any():
            self._trace.episodes += len(finished)  # the script's own time limit
        return reset

    def _count(self) -> None:
        """Counts the steps that no wrapper can speak for any more."""
        for step in self._pending:
            self._trace.ticks += 1
            self._trace.env_steps += len(step.done)
            # An env that stays finished ends only one episode.
            before = self._finished.get(step.env, step.done[:0])
            stays = before.shape == step.done.shape and step.autoreset != "same-step"
            self._trace.episodes += int((step.done & ~before if stays else step.done).sum())
            self._finished[step.env] = step.done
            self._trace.rewarded |= bool(step.reward.any())
        self._pending.clear()

    def _finish_if_outermost(self) -> None:
        if self._pending and not self._running:
            self._count()
            self._after_step()


def _autoreset(
    declared: Autoreset | None, cls: type, done: ndarray, inside: list[Event]
) -> Autoreset:
    """When a finished env is restarted for the script: as declared, else as seen."""
    inner = [event for event in inside if isinstance(event, EnvStep)]
    restarted = {event.env for event in inside if isinstance(event, EnvReset)}
    if len(inner) == 1 and inner[0].vector and inner[0].autoreset != "unknown":
        return "same-step" if restarted and inner[0].autoreset == "none" else inner[0].autoreset
    if declared is not None:
        return declared
    if restarted:
        stepped = {event.env for event in inner} or restarted
        return "same-step" if done.any() and restarted & stepped else "next-step"
    # Stable-Baselines3's VecEnv and old gym's: both restart at once.
    return "same-step" if defines(cls, "step_wait") else "unknown"
