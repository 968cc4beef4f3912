"""Training with a folder behind it: logs, evaluations, checkpoints, and carrying on from one."""

import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, Self

from recurl.agents import attributes, saving
from recurl.agents import changes as settings_changes
from recurl.agents.base import Agent
from recurl.agents.metrics import Metrics
from recurl.agents.ranks import Ranks
from recurl.envs.maker import EnvLike
from recurl.errors import RecurlError, optional
from recurl.runs import checkpoints, folder, loading, records
from recurl.runs.logs import MetricsLog
from recurl.runs.plan import Plan, split
from recurl.runs.signals import StopRequest
from recurl.storage import trees
from recurl.storage.files import CannotWrite
from recurl.wording import counted

logger = logging.getLogger("recurl")

_CHECKPOINT_SECONDS = 30.0
_CHECKPOINT_SHARE = 0.01  # of the time at most, however large the replay


class Run:
    """An agent, a plan and a locked folder. Use it in `with`. Only rank 0 writes."""

    def __init__(self, agent: Agent, path: Path, plan: Plan) -> None:
        if agent.collector is None:
            raise RecurlError("To train a loaded agent, give it an env: load(path, env=...).")
        self.agent, self.path, self.plan = agent, path, plan
        self.is_writer = agent.ranks.rank == 0
        self.seconds = 0.0  # of training, over all starts
        self.reached = False  # the plan's stop_at_return
        self.stopped_by = 0  # a signal's number
        self.changes: list[dict[str, Any]] = []  # of the agent's settings, oldest first
        self._lock = contextlib.ExitStack()
        self._undo_start: Callable[[], None] | None = None
        self._log: MetricsLog | None = None
        self._saved_steps, self._next_save = agent.steps, time.monotonic() + _CHECKPOINT_SECONDS
        agent.collector.expect_checkpoints()

    @classmethod
    def start(cls, agent: Agent, path: Path, plan: Plan) -> Self:
        """A new run, with a checkpoint from before its first step."""
        run = cls(agent, path, plan)
        states = run._capture()
        if run.is_writer:
            run._check_plan()
            existed = os.path.lexists(path)
            run._undo_start = lambda: folder.discard_if_untrained(path, keep_folder=existed)
            with folder.new_run(path) as partial:
                run._save(states, partial)
                records.write_settings(partial, agent, plan, [])
            run._lock.enter_context(folder.locked(path))
        return run

    @classmethod
    def resume(
        cls,
        path: Path,
        changes: dict[str, Any],
        env: EnvLike | None = None,
        ranks: Ranks | None = None,
        **modules: Any,
    ) -> Self:
        """The run in `path` at its newest whole checkpoint, with `changes` to plan and settings."""
        ranks, newest, content = ranks or Ranks(), path, None
        with contextlib.ExitStack() as lock:
            if ranks.rank == 0:
                folder.require_run(path)
                lock.enter_context(folder.locked(path))
                files = saving.AGENT_FILE, checkpoints.TRAINING_FILE
                newest, content = loading.read_checkpoint(path, *files)
            saved, training = ranks.gather(content)[0]
            env = loading.saved_env(saved) if env is None else env
            planned, given = split(changes)
            agent = loading.from_snapshot(saved, env, given, **modules)
            changed = _changed_settings(saved, agent, given)
            if saved["env"] and not isinstance(env, str):  # it stands in; the run keeps its id
                kwargs = given.get("env_kwargs", saved["settings"].get("env_kwargs", {}))
                agent.env_id = saved["env"]
                vars(agent)["settings"] = dataclasses.replace(agent.settings, env_kwargs=kwargs)
            ranks.attach(agent)
            with trees.well_formed(newest):
                run = cls(agent, path, Plan(**training["plan"]))
                run.seconds, run.reached = float(training["seconds"]), bool(training["reached"])
                plan, run.changes = run.plan, [*training.get("changes", []), *changed]
                run._change_plan(planned)
                if run.is_finished and set(given) - {"device"} and changed:
                    raise RecurlError(
                        f"{path} is finished. To train on with new settings, raise its steps."
                    )
                if run.is_finished:
                    attributes.restore_values(agent, training["ranks"][0]["values"])
                else:
                    records.compare_versions(training["versions"], agent)
                    checkpoints.restore(agent, training["ranks"])
            if run.is_writer:
                run._take_over(newest, plan, training["ranks"], bool(changed))
            run._lock = lock.pop_all()
            return run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self._lock.close()
        needs_mending = isinstance(error, Exception) and not isinstance(error, CannotWrite)
        if needs_mending and self._undo_start:  # after a full disk, `resume` is the way on
            self._undo_start()

    @property
    def is_finished(self) -> bool:
        return self.reached or self.agent.steps >= self.plan.steps

    def updates(self) -> Generator[Metrics, None, None]:
        """Trains to the end of the plan, or until Ctrl-C or SIGTERM; the metrics of each update."""
        if self.is_finished:
            return
        agent, plan = self.agent, self.plan
        with self._logging(), StopRequest() as request, self._saving_on_failure():
            began, before = time.monotonic() - self.seconds, agent.steps
            left, target = plan.steps - agent.steps, plan.stop_at_return
            for metrics in agent.updates(left, stop_at_return=target, since=0):
                self.seconds = round(time.monotonic() - began, 4)
                self.reached = agent.tracker.has_reached(target)
                self._record(metrics, before)
                signal, is_due = agent.ranks.largest(request.signal, self._is_due(before))
                self.stopped_by = 0 if self.is_finished else signal
                if self.is_finished or self.stopped_by or is_due:
                    self._save(self._capture(), self.path)
                yield metrics
                if self.is_finished or self.stopped_by:
                    return
                before = agent.steps

    def _check_plan(self) -> None:
        """Refuses now what would fail only after some training."""
        if self.plan.tensorboard:
            optional("tensorboard", "tensorboard")
        if self.plan.eval_every and not (self.agent.env_maker and self.agent.env_maker.can_make):
            raise RecurlError("eval_every needs envs of its own: pass an id or a function as env.")

    def _take_over(
        self, checkpoint: Path, old_plan: Plan, states: list[dict[str, Any]], has_new_settings: bool
    ) -> None:
        self._check_plan()
        if not self.is_finished:
            folder.tidy(self.path, checkpoint)
            if (
                self.plan != old_plan or has_new_settings
            ):  # at once, or a kill would undo the change
                self._save(states, self.path)
            records.write_settings(self.path, self.agent, self.plan, self.changes)
        elif self.plan.tensorboard and not old_plan.tensorboard:
            MetricsLog(self.path, self.agent.steps, tensorboard=True).close()

    @contextlib.contextmanager
    def _logging(self) -> Iterator[None]:
        if self.is_writer:
            self._log = MetricsLog(self.path, self.agent.steps, self.plan.tensorboard)
        try:
            yield
        finally:
            if self._log:
                self._log.close()

    @contextlib.contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Saves what was learned before an env, a rank or an update failed."""
        try:
            yield
        except Exception as error:
            if not self.is_writer or isinstance(error, CannotWrite):
                raise
            is_sound = all(weight.isfinite().all() for weight in self.agent.parameters())
            if is_sound and self.agent.steps > self._saved_steps:
                state = checkpoints.capture(self.agent, with_envs=False)  # they may be mid-rollout
                with contextlib.suppress(CannotWrite):  # the first cause matters more
                    self._save([state], self.path)
            if self.agent.steps:
                held = counted(self._saved_steps, "step")
                logger.error("Training failed. %s holds %s.", self.path, held)
            raise

    def _record(self, metrics: Metrics, before: int) -> None:
        if self._log is None:
            return
        every = self.plan.eval_every
        if every and (self.is_finished or self._has_passed(every, before)):
            metrics |= records.keep_best(self.path, self.agent, self.plan.eval_episodes)
        self._log.write({"steps": self.agent.steps, "seconds": self.seconds} | metrics)

    def _has_passed(self, every: int, before: int) -> bool:
        return self.agent.steps // every > before // every

    def _is_due(self, before: int) -> bool:
        if every := self.plan.checkpoint_every:
            return self._has_passed(every, before)
        return self.is_writer and time.monotonic() > self._next_save

    def _capture(self) -> list[dict[str, Any]]:
        return self.agent.ranks.gather(checkpoints.capture(self.agent))

    def _save(self, states: list[dict[str, Any]], path: Path) -> None:
        if not self.is_writer:
            return
        began = time.monotonic()
        training = {
            "plan": dataclasses.asdict(self.plan),
            "seconds": self.seconds,
            "reached": self.reached,
            "changes": self.changes,
            "versions": records.versions(self.agent),
            "ranks": states,
        }
        if self._log:
            self._log.sync()
        with folder.new_checkpoint(path, self.agent.steps) as checkpoint:
            trees.write(checkpoint / checkpoints.TRAINING_FILE, training)
            self.agent.save(checkpoint)
        now = time.monotonic()
        self._saved_steps = self.agent.steps
        self._next_save = now + max(_CHECKPOINT_SECONDS, (now - began) / _CHECKPOINT_SHARE)

    def _change_plan(self, changes: dict[str, Any]) -> None:
        """A run that stopped at its return goes on with a new target, or with new `steps`."""
        old, new = self.plan, self.plan.changed(changes)
        if self.reached and new.stop_at_return != old.stop_at_return:
            self.reached = False
        elif self.reached and old.steps != new.steps > self.agent.steps:
            self.reached, new = False, new.changed({"stop_at_return": None})
        self.plan = new


def _changed_settings(
    saved: dict[str, Any], agent: Agent, given: dict[str, Any]
) -> list[dict[str, Any]]:
    """A record of each of the `given` settings that differs; an error if a run cannot follow it."""
    old = dataclasses.replace(
        agent.settings, **{k: v for k, v in saved["settings"].items() if k in given}
    )
    settings_changes.check(old, agent.settings, {"seed", "trial_episodes"}, "in a run")
    now = saving.describe(agent)["settings"]
    return [
        {"steps": agent.steps, "setting": name, "from": getattr(old, name), "to": now[name]}
        for name in settings_changes.between(old, agent.settings)
    ]
