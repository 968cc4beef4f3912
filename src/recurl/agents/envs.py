"""`agent.envs`: the envs that an agent trains on, and those that it is evaluated on."""

import bisect
import contextlib
import copy
import dataclasses
import io
import logging
import operator
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any, Self

import cloudpickle
import numpy as np

from recurl import credentials
from recurl.agents.configure import env_factory
from recurl.agents.env_controls import EnvControls
from recurl.agents.env_description import EnvDescription
from recurl.agents.evaluation import EvaluationEnvs
from recurl.agents.opponents import opponent_from
from recurl.envs.changes import Change, compacted
from recurl.envs.factory import EnvFactory, EnvLike
from recurl.envs.fingerprint import position
from recurl.envs.layers import name_of, package_of
from recurl.envs.maker import EnvMaker
from recurl.envs.spaces import Spaces
from recurl.envs.vector.base import EnvBatch
from recurl.errors import RecurlError
from recurl.experience.collector import Collector
from recurl.settings import Settings

logger = logging.getLogger("recurl")


class AgentEnvs(EnvControls):
    """The envs that an agent trains on. `evaluation` has the same methods, for the others.

    A run's checkpoint brings changes back on resuming; a saved agent has none.
    """

    checkpoint_only = True

    def __init__(
        self,
        env: EnvLike | Spaces,
        maker: EnvMaker | None,
        settings: Settings,
        spaces: Spaces,
        actor_spaces: Spaces,
    ) -> None:
        super().__init__()
        self.num_envs = settings.num_envs
        self.maker = maker  # None if the agent was loaded without envs
        self.evaluation = EvaluationEnvs(self)
        self.description = EnvDescription.of(env, settings.env_kwargs)
        self.opponent = maker.opponent if maker else opponent_from(settings.opponent)
        self.package: str | None = None
        """That of the training envs, while they are open."""
        self._settings = settings  # only those that cannot change are read
        self._spaces, self._actor_spaces = spaces, actor_spaces
        self._collector: Collector | None = None  # of training
        self._batch: EnvBatch | None = None  # its envs; it may step them in another form
        self._steps = self._counted = 0  # of the training envs; the collector's, before a rollout
        self._settled = self._oldest_reset = 0  # steps: no episode in a checkpoint begins earlier
        self._only_env: Any = None  # if training steps just one, in this process
        self._has_played = self._was_lent = False  # since the last rollout
        self._position: int | None = None  # of an env that was given, after that rollout
        if maker:
            first = maker.unopened[0]
            self.package = package_of(first)
            self.description = dataclasses.replace(
                self.description, name=name_of(first), fingerprint=maker.fingerprint()
            )

    @property
    def id(self) -> str | None:
        """The id from which, with `env_kwargs`, the env can be made again."""
        return None if self.description.lacking else self.description.id

    # Opening.

    def open_for_training(self, rng: np.random.Generator, size: int = 0) -> Collector:
        """A collector on `size` new envs, by default `num_envs`."""
        assert self.maker is not None
        first, workers = self.maker.unopened[:1], int(self._settings.workers)
        self._batch = batch = self._open(self.maker, size, workers).for_training(on_device=False)
        if first and not workers and (self._settings.num_envs == 1 or self.maker.size):
            self._only_env = first[0]
        self._collector = Collector(batch, self._spaces, rng, self._settings.log_info)
        self._repeat(self.changes)
        return self._collector

    def open_for_playing(
        self, maker: EnvMaker, rng: np.random.Generator, size: int = 0, opponent: Any = None
    ) -> Collector:
        """A collector for `test_policy`, on envs that need only have the actor's inputs."""
        maker.play_against(self.opponent if opponent is None else opponent_from(opponent))
        batch = self._open(maker, size, 0)
        return Collector(batch, self._actor_spaces, rng, self._settings.log_info)

    def factory_for(
        self, env: EnvLike | None, kwargs: Mapping[str, Any] | None = None
    ) -> EnvFactory:
        """What makes `env`, or else the agent's own, with `kwargs` over any that it has saved."""
        given = dict(kwargs or {})
        if env is None and self.maker is not None:
            if not self.maker.can_make:
                raise RecurlError("The agent trains on the env it was given; pass another as env=.")
            return self.maker.factory.with_kwargs(given)
        env = self.description.with_kwargs(given).usable_id() if env is None else env
        return env_factory(env, self.description.kwargs_for(env, given), self._settings)

    def maker_of(self, env: EnvLike) -> EnvMaker:
        """For envs from `factory_for`; an error unless the actor can play on them."""
        added = self._spaces.agent_ids.added if self._spaces.agent_ids else ()
        keys = tuple(key for key in added if key in self._actor_spaces.keys)
        maker = EnvMaker(env, added=keys, max_entities=self._settings.max_entities)
        if self._actor_spaces is self._spaces:
            self._spaces.check_same(maker.spaces)
        else:
            self._actor_spaces.check_within(maker.spaces)
        return maker

    def only_env_from(self, factory: EnvFactory) -> Any:
        """The one env that training steps, if `factory` makes that same env; else None."""
        is_same = self.package and self.maker and self.maker.factory.is_like(factory)
        return self._only_env if is_same else None

    def close(self) -> None:
        """Closes those of evaluation. The training envs are their collector's to close."""
        self.package = None
        self.evaluation.close()

    # Keeping training in step with its envs.

    def before_rollout(self) -> None:
        """An error if the envs lack a change: one made in this process, or before resuming."""
        if self.maker and self.maker.shared:
            self.maker.shared.require_unchanged()
        if names := sorted(self.lacking | self.evaluation.lacking):
            raise RecurlError(
                f"What agent.envs gave to {', '.join(names)} is not saved, as no credential or "
                "Python object is. Give it again in resume's on_start, or in env_kwargs."
            )
        self._counted = self._collector.steps if self._collector else 0

    def were_stepped_elsewhere(self) -> bool:
        """Whether the env has been stepped outside training, and so left the memory behind."""
        may_have = self._has_played and self._position is not None
        return self._was_lent or (may_have and self._position != position(self._only_env))

    def after_rollout(self) -> None:
        self._has_played = self._was_lent = False
        if self.maker and not self.maker.can_make:
            self._position = position(self._only_env)
        if self._collector:
            self._steps += self._collector.steps - self._counted
            longest = int(self._collector.stats.lengths.max()) + 1
            # An episode that has just ended is still played again, and began a rollout earlier.
            self._settled, self._oldest_reset = self._oldest_reset, self._steps - longest

    def note_play(self) -> None:
        """The agent acts outside training, perhaps in the very env that it trains on."""
        self._has_played = True

    def note_loan(self) -> None:
        self._was_lent = True

    def beside_workers(self) -> contextlib.AbstractContextManager[None]:
        """Around envs that run in this process: what they do to shared values is no change."""
        shared = self.maker and self.maker.shared
        return shared.tolerating() if shared else contextlib.nullcontext()

    # Changes.

    def state_dict(self) -> dict[str, Any]:
        self._compact()
        evaluation = self.evaluation.state_dict()
        return {"steps": self._steps, "training": self._to_tree(self.changes)} | evaluation

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.changes = self._from_tree(saved["training"], self.description.kwargs)
        self.evaluation.load_state_dict(saved)
        self._steps = operator.index(saved["steps"])
        self._repeat(self.changes)

    @contextlib.contextmanager
    def _reached(self) -> Iterator[EnvBatch]:
        if self._batch is None:
            raise RecurlError("This agent has no envs. Give it some: recurl.load(path, env=...).")
        was_in_place = self._position is not None and self._position == position(self._only_env)
        yield self._batch
        if was_in_place:  # a change is no step
            self._position = position(self._only_env)

    def _record(self, change: Change) -> None:
        super()._record(change._replace(step=self._steps))
        self._compact()
        if self.maker and self.maker.shared:  # the user has taken charge of telling the workers
            self.maker.shared.accept()

    def _compact(self) -> None:
        """Recent changes stay, so that running episodes can be played again as they were."""
        count = bisect.bisect_left(self.changes, self._settled, key=lambda change: change.step)
        self.changes[:count] = compacted(self.changes[:count])

    def _repeat(self, changes: list[Change]) -> None:
        """On training envs that are new."""
        if (batch := self._batch) is None or not changes:
            return
        for change in changes:
            if change.values and len(change.values) not in (1, batch.num_envs):
                raise RecurlError(
                    f"{change.name} was set for each of {len(change.values)} envs, and now there "
                    f"are {batch.num_envs}. Keep their number."
                )
        recent = [change._replace(step=change.step - self._steps) for change in changes]
        before_any_reset = sum(change.step == 0 for change in changes)
        batch.restore_changes(recent[:before_any_reset])
        if recent[before_any_reset:]:
            batch.reset(0)  # the others may rely on what that sets
            batch.restore_changes(recent[before_any_reset:])

    # Copies.

    def with_credentials(self) -> list[str]:
        """The names of the envs' arguments and changes that hold one."""
        function = self.maker.factory.env if self.maker else None
        given = [*self._settings.env_kwargs.items(), *getattr(function, "keywords", {}).items()]
        for change in (*self.changes, *self.evaluation.changes):
            given.append((change.name, [change.values, change.arguments, dict(change.keywords)]))
        return sorted({name for name, value in given if credentials.found_in({name: value})})

    def for_a_copy(self) -> Self:
        """What a copy of the agent gets: no envs in other processes, which it would take away."""
        if not (self.maker and _holds_a_pipe(self.maker, self._collector)):
            return self
        logger.warning("The envs run in other processes, so the agent's copy has none.")
        other = copy.copy(self)
        other.maker = other._batch = other._collector = other._only_env = other._position = None
        other.evaluation = EvaluationEnvs(other)
        return other

    def _open(self, maker: EnvMaker, size: int, workers: int) -> EnvBatch:
        settings = self._settings
        return maker.open(
            size or settings.num_envs,
            settings.trial_episodes,
            settings.action_masks,
            workers,
            settings.log_info,
        )


def _holds_a_pipe(*things: object) -> bool:
    """Whether a copy of `things` would hold a pipe, and close the original's when it is dropped."""
    pipes = []

    class Search(cloudpickle.Pickler):
        def persistent_id(self, thing: Any) -> int | None:
            if isinstance(thing, Connection):
                pipes.append(thing)
            return 0 if pipes else None

    with contextlib.suppress(Exception):  # the real copy will say what else it cannot take
        Search(io.BytesIO(), buffer_callback=lambda _: None).dump(things)
    return bool(pipes)
