"""Training with a folder behind it: logs, evaluations, checkpoints, and carrying on from one."""

import contextlib
import logging
import numbers
import os
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, Self

from recurl import credentials
from recurl.agents import attributes, state
from recurl.agents.base import Agent
from recurl.agents.env_description import EnvDescription
from recurl.agents.metrics import Metrics
from recurl.agents.ranks import Ranks
from recurl.envs.factory import EnvLike
from recurl.envs.registry import trusted
from recurl.errors import RecurlError, optional
from recurl.runs import checkpoints, folder, loading, records
from recurl.runs.evaluator import Evaluator
from recurl.runs.logs import MetricsLog
from recurl.runs.plan import Plan, split, without_eval_env
from recurl.runs.signals import StopRequest
from recurl.settings.fields import Rule, convert
from recurl.storage import trees
from recurl.storage.files import CannotWrite
from recurl.wording import counted

logger = logging.getLogger("recurl")

_CHECKPOINT_SECONDS = 30.0
_CHECKPOINT_SHARE = 0.01  # of the time at most, however large the replay
_EVALUATIONS = 10  # of a run that names an env for them, but no interval


class Run:
    """An agent, a plan and a locked folder. Use it in `with`. Only rank 0 writes."""

    def __init__(self, agent: Agent, path: Path, plan: Plan, eval_env: Any = None) -> None:
        if agent.collector is None:
            raise RecurlError("To train a loaded agent, give it an env: load(path, env=...).")
        self.agent, self.path, self.plan = agent, path, plan
        self.eval_env = eval_env  # if it is not an id, which the plan would hold
        self.is_writer = agent.ranks.rank == 0
        self.seconds = 0.0  # of training, over all starts
        self.reached = False  # the plan's stop_at_return
        self.signal = 0  # the number of one that came during training
        self.changes: list[dict[str, Any]] = []  # of the agent's settings, oldest first
        self._lock = contextlib.ExitStack()
        self._undo_start: Callable[[], None] | None = None
        self._log: MetricsLog | None = None
        self._evaluator: Evaluator | None = None
        self._saved_steps, self._next_save = agent.steps, time.monotonic() + _CHECKPOINT_SECONDS
        agent.collector.expect_checkpoints()

    @classmethod
    def start(cls, agent: Agent, path: Path, plan: Plan, eval_env: Any = None) -> Self:
        """A new run, with a checkpoint from before its first step."""
        run = cls(agent, path, plan, eval_env)
        states = run._capture()
        if run.is_writer:
            run._check_plan()
            existed = os.path.lexists(path)
            run._undo_start = lambda: folder.discard_if_untrained(path, keep_folder=existed)
            with folder.new_run(path) as partial:
                run._save(states, partial)
                run._write_settings(partial)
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
                files = state.AGENT_FILE, checkpoints.TRAINING_FILE
                newest, content = checkpoints.read_newest(path, *files)
            saved, training = ranks.gather(content)[0]
            planned, given = split(changes)
            agent, changed = loading.reopened(saved, env, given, modules)
            ranks.attach(agent)
            with trees.well_formed(newest):
                plan, eval_origin = checkpoints.plan_from_tree(training)
                run = cls(agent, path, plan)
                run.seconds, run.reached = float(training["seconds"]), bool(training["reached"])
                run.changes = [*training["changes"], *changed]
                run._change_plan(planned)
                _follow_changes(agent, changed, training["ranks"])
                if not run.is_finished:
                    _require_eval_env(eval_origin, planned)
                if run.is_finished and set(given) - {"device"} and changed:
                    raise RecurlError(
                        f"{path} is finished. To train on with new settings, raise its steps."
                    )
                if run.is_finished:
                    attributes.restore_values(agent, training["ranks"][0]["values"])
                else:
                    records.compare_versions(training["versions"], agent)
                    state.restore_process(agent, _own_share(training["ranks"], ranks))
                    here = agent.envs.description.fingerprint
                    is_elsewhere = training["env_made"] not in (None, here)
                    if is_elsewhere and run.plan.stop_at_return is not None:
                        agent.tracker.recent.clear()  # returns earned there must not meet it
            if run.is_writer:
                run._take_over(newest, plan, training["ranks"], bool(changed or planned))
            run._lock = lock.pop_all()
            return run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self._lock.close()
        if self._evaluator:
            self._evaluator.close()
        needs_mending = isinstance(error, Exception) and not isinstance(error, CannotWrite)
        if needs_mending and self._undo_start:  # after a full disk, `resume` is the way on
            self._undo_start()

    @property
    def is_finished(self) -> bool:
        return self.reached or self.agent.steps >= self.plan.steps

    @property
    def stopped_by(self) -> int:
        """The number of the signal that has left the run unfinished, or 0."""
        return 0 if self.is_finished else self.signal

    def updates(
        self, should_stop: Callable[[Metrics], bool] = lambda metrics: False
    ) -> Generator[Metrics, None, None]:
        """Trains to the end of the plan, or until Ctrl-C or SIGTERM; the metrics of each update.

        `should_stop` sees them before they are logged.
        """
        if self.is_finished:
            return
        agent, plan = self.agent, self.plan
        with (
            self._logging(),
            StopRequest() as request,
            self._saving_on_failure(request),
            credentials.kept_out_of_errors(agent.settings.env_kwargs, plan.eval_env_kwargs),
        ):
            began, before = time.monotonic() - self.seconds, agent.steps
            left, target = plan.steps - agent.steps, plan.stop_at_return
            for metrics in agent.updates(left, stop_at_return=target, since=0):
                self.seconds = round(time.monotonic() - began, 4)
                self.reached = agent.tracker.has_reached(target)
                try:
                    metrics |= self._evaluation(before)
                    stops: int = should_stop(metrics)
                finally:
                    self._record(metrics)
                self.signal, stops, is_due = agent.ranks.all_reduce_max(
                    request.signal, stops, self._is_due(before)
                )
                ends = self.is_finished or self.signal or stops
                if ends or is_due:
                    self._save(self._capture(), self.path)
                yield metrics
                if ends:
                    self.signal = self.signal or request.signal
                    return
                before = agent.steps

    def _check_plan(self) -> None:
        """Refuses now what would fail only after some training."""
        if self.plan.tensorboard:
            optional("tensorboard", "tensorboard")
        has_eval_env = self.plan.has_eval_env or self.eval_env is not None
        if (self.plan.eval_every or has_eval_env) and not self.is_finished:
            self._evaluator = Evaluator(self.path, self.agent, self.plan, self.eval_env)
            if has_eval_env:
                self._evaluator.check()

    def _take_over(
        self, checkpoint: Path, old_plan: Plan, states: list[dict[str, Any]], has_changed: bool
    ) -> None:
        self._check_plan()
        if not self.is_finished:
            folder.tidy(self.path, checkpoint)
            if has_changed:  # at once, or a kill would undo the change
                self._save(states, self.path)
            self._write_settings(self.path)
        elif self.plan.tensorboard and not old_plan.tensorboard:
            MetricsLog(self.path, self.agent.steps, tensorboard=True).close()

    def _write_settings(self, path: Path) -> None:
        eval_env = None
        if self.eval_env is not None:
            name = getattr(self.eval_env, "__name__", type(self.eval_env).__name__)
            eval_env = f"{name} #{self._evaluator.fingerprint}" if self._evaluator else name
        records.write_settings(path, self.agent, self.plan, eval_env, self.changes)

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
    def _saving_on_failure(self, request: StopRequest) -> Iterator[None]:
        """Saves what was learned before an env, a rank or an update failed."""
        try:
            yield
        except Exception as error:
            if not self.is_writer or isinstance(error, CannotWrite):
                raise
            is_sound = all(weight.isfinite().all() for weight in self.agent.parameters())
            if is_sound and self.agent.steps > self._saved_steps:
                own = state.of_process(self.agent, with_envs=False)  # they may be mid-rollout
                with contextlib.suppress(CannotWrite):  # the first cause matters more
                    self._save([own], self.path)
            if request.signal and self._saved_steps == self.agent.steps < self.plan.steps:
                self.signal = request.signal  # it has ended the envs' processes too
                logger.warning("The signal has stopped the envs too (%r).", error)
                return
            if self.agent.steps:
                held = counted(self._saved_steps, "step")
                logger.error("Training failed. %s holds %s.", self.path, held)
            raise

    def _evaluation(self, before: int) -> Metrics:
        every = self.plan.eval_every or max(1, self.plan.steps // _EVALUATIONS)
        if self._evaluator and (self.is_finished or self._has_passed(every, before)):
            return self._evaluator.keep_best()
        return {}

    def _record(self, metrics: Metrics) -> None:
        if self._log:  # a callback may have added anything
            row = {str(k): v for k, v in metrics.items() if isinstance(v, numbers.Real)}
            self._log.write(
                {"steps": 0, "seconds": self.seconds} | row | {"steps": self.agent.steps}
            )

    def _has_passed(self, every: int, before: int) -> bool:
        return self.agent.steps // every > before // every

    def _is_due(self, before: int) -> bool:
        if every := self.plan.checkpoint_every:
            return self._has_passed(every, before)
        return self.is_writer and time.monotonic() > self._next_save

    def _capture(self) -> list[dict[str, Any]]:
        return self.agent.ranks.gather(state.of_process(self.agent))

    def _save(self, states: list[dict[str, Any]], path: Path) -> None:
        if not self.is_writer:
            return
        began = time.monotonic()
        training = checkpoints.plan_to_tree(self.plan, self.eval_env) | {
            "env_made": self.agent.envs.description.fingerprint,
            "seconds": self.seconds,
            "reached": self.reached,
            "changes": self.changes,
            "versions": records.versions(self.agent),
            "ranks": states,
        }
        if self._log:
            self._log.sync()
        with folder.new_checkpoint(
            path, self.agent.steps, self.plan.keep_checkpoints
        ) as checkpoint:
            trees.write(checkpoint / checkpoints.TRAINING_FILE, training)
            self.agent.save(checkpoint)
        now = time.monotonic()
        self._saved_steps = self.agent.steps
        self._next_save = now + max(_CHECKPOINT_SECONDS, (now - began) / _CHECKPOINT_SHARE)

    def _change_plan(self, changes: dict[str, Any]) -> None:
        """A run that stopped at its return goes on with a new target, or with new `steps`."""
        changes, self.eval_env = without_eval_env(changes)
        if "eval_env_kwargs" in changes and "eval_env" not in changes:  # key by key
            added = Plan(eval_env_kwargs=changes["eval_env_kwargs"]).eval_env_kwargs
            changes["eval_env_kwargs"] = self.plan.eval_env_kwargs | added
        old, new = self.plan, self.plan.changed(changes)
        if self.reached and new.stop_at_return != old.stop_at_return:
            self.reached = False
        elif self.reached and old.steps != new.steps > self.agent.steps:
            self.reached, new = False, new.changed({"stop_at_return": None})
        self.plan = new


def _follow_changes(agent: Agent, changes: list[dict[str, Any]], by_rank: list[state.Tree]) -> None:
    """A number that `build` has copied from a changed setting must not get its old value back."""
    moves = [(change["from"], change["to"]) for change in changes]
    for name, built in attributes.values(agent).items():
        for saved in (process["values"] for process in by_rank):
            pair = saved.get(name), built
            if all(isinstance(number, int | float) for number in pair) and pair in moves:
                saved[name] = built


def _own_share(by_rank: list[state.Tree], ranks: Ranks) -> state.Tree:
    """With another number of ranks the envs are divided otherwise; the rest is the same on all."""
    return by_rank[ranks.rank] if len(by_rank) == ranks.size else by_rank[0] | {"collector": None}


def _require_eval_env(source: EnvDescription, planned: dict[str, Any]) -> None:
    """An error unless the env that a run evaluated on can be made again, or another is named."""
    if "eval_env" not in planned and source.function:
        raise RecurlError(
            f"This run evaluates on an env that was made in Python ({source.function}). Pass "
            "eval_env again; eval_env=None (--eval-env none) takes the env that it trains on."
        )
    if "eval_env" not in planned and source.id:
        trusted(source.id)
    given = convert("eval_env_kwargs", planned.get("eval_env_kwargs", {}), dict, Rule())
    is_replaced = {"eval_env", "eval_env_kwargs"} <= planned.keys()
    if not is_replaced and (lacking := source.with_kwargs(given).lacking):
        raise RecurlError(
            f"The eval_env_kwargs {', '.join(lacking)} are not saved, as no credential or Python "
            "object is. Give them again."
        )
