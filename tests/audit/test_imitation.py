"""The audit of a clone."""

import pytest

import recurl

pytestmark = pytest.mark.slow

SMALL = {"seed": 0, "hidden_size": 8, "num_envs": 3, "rollout_length": 7}


class Forgetful(recurl.BC):
    def losses(self, batch):
        batch.first[:] = False
        return super().losses(batch)


@pytest.mark.parametrize(
    ("algorithm", "lesson", "verdict"),
    [(recurl.BC, "data", "clean"), (recurl.BC, "teacher", "clean"), (Forgetful, "data", "faulty")],
)
def test_a_clone_is_audited_on_what_it_learns_from(algorithm, lesson, verdict):
    teacher = recurl.PPO("CartPole-v1", **SMALL)
    given = recurl.record(teacher, episodes=4) if lesson == "data" else teacher
    agent = algorithm("CartPole-v1", **{lesson: given}, **SMALL, batch_size=3, epochs=1)
    report = recurl.audit(agent, updates=4, episodes=6, seconds=600)
    assert report.verdict == verdict, str(report)
