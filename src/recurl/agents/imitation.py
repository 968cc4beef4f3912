"""What learning from demonstrations takes: logged episodes, or a teacher."""

from typing import Any

from recurl.agents import references
from recurl.agents.base import Agent
from recurl.agents.offline import Offline
from recurl.envs.normalizers import OBSERVATIONS
from recurl.errors import RecurlError
from recurl.experience.offline.teachers import (
    BatchTeacher,
    FunctionTeacher,
    Labelled,
    PolicyTeacher,
    Teacher,
)
from recurl.experience.source import Source
from recurl.policy.acting import Actor
from recurl.settings import BCSettings
from recurl.settings.fields import Recorded


class Imitator(Offline):
    """Its rollouts have the extra "label" [T, B, K]: the action to imitate at each valid row."""

    settings_class = BCSettings
    settings: BCSettings

    def _lesson_in(self, keywords: dict[str, Any]) -> tuple[str, Any]:
        """`data` or `teacher`. A new one replaces a saved agent's other."""
        found = {name: references.given(keywords, name) for name in ("data", "teacher")}
        found = {name: value for name, value in found.items() if value is not None}
        new = {name: value for name, value in found.items() if not isinstance(value, Recorded)}
        if len(new or found) != 1:
            raise RecurlError(
                "BC learns from one of data= and teacher=. For both, learn from the data first, "
                "and then pass that agent as warm_start."
                if found
                else "BC needs something to imitate: pass data=episodes, or teacher=agent."
            )
        ((name, lesson),) = (new or found).items()
        keywords["teacher" if name == "data" else "data"] = None
        return name, lesson

    def _source_of(self, name: str, given: Any, envs: Source | None) -> Source:
        if name == "data":
            return super()._source_of(name, given, envs)
        if envs is None:
            raise RecurlError("A student acts while it learns from a teacher, so it needs an env.")
        self._lesson[name] = given
        return Labelled(envs, self._teacher(given))

    def _teacher(self, teacher: Any) -> Teacher:
        spaces, key, maker = self.spaces, self.settings.teacher_input, self.envs.maker
        assert maker is not None
        owner = getattr(teacher, "__self__", teacher)  # as in teacher=agent.predict
        own: Teacher
        if isinstance(owner, Agent | Actor):
            policy = (
                owner.test_policy(True, self.rng) if isinstance(owner, Agent) else owner._policy
            )
            if (trials := policy.history.trial_episodes) != self.settings.trial_episodes:
                raise RecurlError(f"The student needs the teacher's trial_episodes={trials}.")
            own = PolicyTeacher(policy, spaces, key)
            reads_raw = isinstance(owner, Actor) or owner.settings.space_rules > 2
        elif maker.device and not hasattr(owner, "predict"):
            own, reads_raw = BatchTeacher(teacher, spaces, key, maker.device), False
        else:
            own = FunctionTeacher(teacher, spaces, key)
            reads_raw = own.normalizer is not None
        if not reads_raw and (wrapper := maker.factory.normalized.get(OBSERVATIONS)):
            raise RecurlError(
                f"The student switches {wrapper} off, so the teacher would get raw observations. "
                "Pass the env without it, and a teacher that applies its own statistics."
            )
        return own
