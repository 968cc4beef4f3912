"""Names, parameters, flags and settings may be added, but none may go or change its place."""

import inspect
import pkgutil
from operator import attrgetter

import pytest

import recurl
from recurl import cli
from tests.released import observe
from tests.released.cases import ALGORITHMS, CARTPOLE, small

PINNED = observe.pinned("interface")

# Defaults that were changed on purpose, as {(algorithm, setting): today's}. Saved files hold every
# setting of their time, so they are not affected.
CHANGED_DEFAULTS = {
    ("PPO", "gae_lambda"): 0.8,
    ("SAC", "n_step"): 5,
    ("SAC", "initial_temperature"): 0.02,
    ("SAC", "target_entropy"): -0.5,
}


def find(name):
    """The object, or None for an attribute that only instances have."""
    try:
        return pkgutil.resolve_name(name)
    except AttributeError:
        path, _, member = name.rpartition(".")
        owner = pkgutil.resolve_name(path)
        if not any(member in inspect.get_annotations(base) for base in owner.__mro__):
            assert issubclass(owner, recurl.Agent), f"{name} is gone"
            getattr(small(recurl.PPO if issubclass(recurl.PPO, owner) else recurl.DRQN), member)


def by_kind(words):
    """The positional parameters, and the keyword-only ones, each as {name: default or ""}."""
    pairs = [word.partition("=")[::2] for word in words if word != "**"]
    star = words.index("*") if "*" in words else len(pairs)
    return dict(pairs[:star]), dict(pairs[star + 1 :])


@pytest.mark.parametrize("name", PINNED["names"])
def test_a_name_takes_what_it_took(name):
    found, before = find(name), PINNED["names"][name]
    if before is None:
        return
    now = observe.parameters(found)
    (old_places, old_keywords), (places, keywords) = by_kind(before), by_kind(now)
    assert list(places)[: len(old_places)] == list(old_places)
    assert "**" in now or "**" not in before
    old, new = old_places | old_keywords, places | keywords
    assert {key: new.get(key) for key in old if old[key]} == {k: v for k, v in old.items() if v}
    assert old.keys() <= new.keys()
    assert all(new[key] for key in new.keys() - old.keys()), "a new parameter needs a default"


@pytest.mark.parametrize("command", PINNED["flags"])
def test_a_command_has_its_flags(command):
    assert set(PINNED["flags"][command]) <= set(observe.flags(command))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_algorithm_has_its_settings_with_their_defaults(name):
    before = PINNED["defaults"][name]
    changed = {key: value for (owner, key), value in CHANGED_DEFAULTS.items() if owner == name}
    now = observe.as_json(getattr(recurl, name).settings_class())
    assert {key: now[key] for key in before} == before | changed


@pytest.mark.parametrize("name", ALGORITHMS)
def test_each_setting_is_a_keyword_and_a_flag(name):
    before = PINNED["defaults"][name]
    agent = getattr(recurl, name)("Pendulum-v1" if name == "SAC" else "CartPole-v1", **before)
    assert before | {"seed": agent.settings.seed} == {
        key: observe.as_json(agent.settings)[key] for key in before
    }
    words = {key.replace("_", "-"): value for key, value in before.items() if key != "encoder"}
    assert {f"--{word}" for word in words} <= set(observe.flags("train", "--algo", name.lower()))
    negations = [f"--no-{word}" for word, value in words.items() if isinstance(value, bool)]
    with pytest.raises(SystemExit, match="0"):
        cli.main(["train", "--algo", name.lower(), *negations, "--no-tensorboard", "--help"])


def test_the_attributes_that_the_examples_use():
    agent = small(recurl.PPO)
    metrics = next(agent.updates(1))
    assert {"steps", "episodes", "kl", "explained_variance"} <= metrics.keys()
    assert agent.steps == metrics["steps"] > 0
    assert agent.network.memory_size == agent.settings.hidden_size == 4
    assert 0 <= agent.rng.random() < 1
    assert agent.optimizer.param_groups[0]["lr"] == agent.settings.learning_rate
    for name in "network.remember", "optimizer.add_param_group", "tracker.add", "actor":
        assert callable(attrgetter(name)(agent))
    assert recurl.evaluate(agent, CARTPOLE, episodes=1).mean > 0
    assert recurl.algorithms.__path__
