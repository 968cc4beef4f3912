"""Lists of entities: `Sequence` spaces, `max_entities` and `action_selects`."""

import contextlib
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import recurl
from recurl import RecurlError
from recurl.envs.leaves import Entities
from recurl.envs.spaces import Spaces
from tests.experience.test_compiled import assert_same_rollouts
from tests.objectives.helpers import assert_kernel_equals_definition, shaken
from tests.probes import batches_of, collect

MOST = 5
PAIR = Box(-9, 9, (2,))
MIXED = Dict(
    kind=Discrete(3, start=1), at=PAIR, tags=Tuple([MultiBinary(2), MultiDiscrete([2, 3])])
)
SELECTING = dict(max_entities=MOST, action_selects="offers")


class Offers(gym.Env):
    """Pays 1 for the offer with the highest first number. The second is 100 plus noise."""

    observation_space = Dict(offers=Sequence(Box(-9, 999, (2,)), stack=True), time=Box(0, 9, (1,)))
    action_space = Discrete(MOST)

    def __init__(self, most=MOST):
        self.most = most

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._look(), {}

    def step(self, action):
        assert action < max(1, len(self.offers)), "it chose what is not there"
        reward = len(self.offers) == 0 or action == self.offers[:, 0].argmax()
        self.time += 1
        return self._look(), float(reward), self.time == 5, False, {}

    def _look(self):
        size = self.np_random.integers(self.most + 1), 2
        self.offers = (self.np_random.normal(size=size) + np.array([0, 100])).astype(np.float32)
        return {"offers": self.offers, "time": np.float32([self.time])}


def small(algorithm=recurl.PPO, env=Offers, **settings):
    sizes = dict(seed=0, num_envs=4, rollout_length=8, hidden_size=8, core="gru")
    return algorithm(env, **sizes | SELECTING | settings)


def test_a_list_becomes_rows_with_a_flag_and_one_hot_codes():
    space = Entities(Sequence(Dict(at=PAIR, kind=Discrete(3, start=1))), 3)
    rows = space.encode(({"at": [5, 6], "kind": 3}, {"at": [7, 8], "kind": 1}))
    assert rows.tolist() == [[1, 5, 6, 0, 0, 1], [1, 7, 8, 1, 0, 0], [0] * 6]
    assert space.is_number.tolist() == [False, True, True, False, False, False]


def first_of(stacked, count):
    if isinstance(stacked, dict):
        return {key: first_of(part, count) for key, part in stacked.items()}
    if isinstance(stacked, tuple):
        return tuple(first_of(part, count) for part in stacked)
    return stacked[:count]


@pytest.mark.parametrize("element", [PAIR, Discrete(4), Box(0, 1, (2, 2), np.float64), MIXED])
@pytest.mark.parametrize("stack", [False, True])
@given(lengths=st.lists(st.integers(0, MOST), min_size=1, max_size=3))
def test_lists_and_batches_of_them_are_read_whole(element, stack, lengths):
    sequence = Sequence(element, stack=stack, seed=0)
    stored = Spaces(Entities(sequence, MOST), Discrete(2)).to_json()
    space = Spaces.from_json(stored).observation
    samples = [sequence.sample((MOST, None)) for _ in lengths]  # Gymnasium cannot stack none
    lists = [
        first_of(one, n) if stack else one[:n] for one, n in zip(samples, lengths, strict=True)
    ]
    batch = space.encode(tuple(lists))
    assert batch[..., 0].sum(1).tolist() == lengths
    for one, rows in zip(lists, batch, strict=True):
        np.testing.assert_array_equal(space.encode(one), rows)
        assert space.encode(rows) is rows
        assert data_equivalence(space.decode(rows), one, exact=True)


def logits(agent, offers):
    inputs = agent.spaces.flatten({"offers": offers, "time": [1.0]}, None)
    first = torch.ones(1, dtype=torch.bool)
    features = agent.preprocessor({k: torch.from_numpy(v) for k, v in inputs.items()}, first)
    outputs = agent.network(features, agent.network.initial_state(1), first[None])[0]
    return outputs["action"][0, 0].detach().numpy(), outputs["value"].item()


def test_nothing_depends_on_order_or_padding():
    agent, wider = small().learn(64), small(max_entities=9)
    wider.load_state_dict(agent.state_dict())
    offers, order = np.float32([[1, 99], [-1, 100], [0.5, 102]]), [2, 0, 1]
    scores, value = logits(agent, offers)
    assert len(set(scores[:3])) == 3
    assert (scores[3:] < -1e6).all()
    for other, listed, expected in (
        (agent, offers[order], scores[order]),
        (wider, offers, scores[:3]),
    ):
        found = logits(other, listed)
        assert found[0][:3] == pytest.approx(expected, abs=1e-6)
        assert found[1] == pytest.approx(value, abs=1e-6)
    assert logits(agent, offers[:2])[1] != pytest.approx(value, abs=1e-6)


def test_the_statistics_are_those_of_the_elements_that_are_there():
    preprocessor = small().preprocessor
    rows = torch.zeros(1, 2, MOST, 3)
    rows[0, 0, :2], rows[0, 1, 0] = torch.tensor([[1, 1, 10], [1, 2, 10]]), torch.tensor([1, 6, 40])
    inputs = {"obs['offers']": rows}
    preprocessor.update(inputs, torch.ones(1, 2, dtype=torch.bool))
    found = preprocessor({"obs['offers']": rows[0]}, torch.zeros(2, dtype=torch.bool))
    expected = [[1, (1 - 3) / (14 / 3) ** 0.5, -(0.5**0.5)], [1, -((3 / 14) ** 0.5), -(0.5**0.5)]]
    np.testing.assert_allclose(found["obs['offers']"][0], expected + [[0] * 3] * 3, rtol=1e-5)
    assert found["action_mask"].sum(1).tolist() == [2, 1]


def test_the_envs_own_mask_counts_too():
    agent, offers = small(), {"offers": np.ones((3, 2)), "time": [0]}
    for mask, allowed in ([0, 1, 1, 1, 1], {1, 2}), ([0, 0, 0, 0, 1], {4}):
        assert {int(agent.predict(offers, action_mask=mask)[0]) for _ in range(30)} == allowed
    lists = {"offers": [np.ones((0, 2)), np.ones((1, 2))], "time": np.zeros((2, 1))}
    assert agent.predict(lists)[0].tolist() == [0, 0]


@pytest.mark.slow
def test_it_learns_to_select_also_from_longer_lists():
    settings = dict(core="none", num_envs=8, rollout_length=32, gamma=0.0, learning_rate=5e-3)
    agent = small(env_kwargs={"most": 3}, **settings).learn(3000)
    assert recurl.evaluate(agent, lambda: Offers(MOST), episodes=50).mean > 4.5  # chance is 2.7


@pytest.mark.parametrize("algorithm", [recurl.A2C, recurl.DRQN, recurl.R2D2])
def test_other_algorithms_select_and_are_saved(algorithm, tmp_path):
    replay = dict(learning_starts=32, bptt_length=4, batch_size=2)
    agent = small(algorithm, **({} if algorithm is recurl.A2C else replay))
    before = agent.policy_network.heads["action"].of_row.weight.clone()
    agent.learn(100).save(tmp_path)
    assert not torch.equal(before, agent.policy_network.heads["action"].of_row.weight)
    loaded = recurl.load(tmp_path)
    assert recurl.evaluate(loaded, Offers).mean == recurl.evaluate(agent).mean


class Alone(gym.ObservationWrapper):
    def __init__(self):
        super().__init__(Offers())
        self.observation_space = Sequence(Box(-9, 999, (2,)))

    def observation(self, observation):
        return tuple(observation["offers"])


@pytest.mark.slow
def test_every_way_of_stepping_gives_the_same_agent():
    def weights(env, **settings):
        with contextlib.closing(small(env=env, action_selects="obs", **settings)) as agent:
            return agent.learn(64).state_dict()

    expected = weights(Alone)
    torch.testing.assert_close(weights(Alone, workers=2), expected)
    torch.testing.assert_close(weights(gym.vector.SyncVectorEnv([Alone] * 4)), expected)


def test_a_run_resumes_exactly(tmp_path):
    whole = recurl.train(small(), tmp_path / "whole", 96)
    recurl.train(small(), tmp_path / "parts", 20)
    resumed = recurl.resume(tmp_path / "parts", env=Offers, steps=96)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())


def test_a_teacher_gets_lists_and_recordings_are_learned_from():
    lengths = set()

    def teacher(observation):
        lengths.add(len(offers := observation["offers"]))
        return offers[:, 0].argmax() if len(offers) else 0

    student = small(recurl.BC, teacher=teacher).learn(64)
    assert lengths == set(range(MOST + 1))
    assert small(recurl.BC, data=recurl.record(student, episodes=4)).learn(1).steps


@pytest.mark.slow
def test_it_is_exported_and_audited(tmp_path):
    agent = small().learn(64)
    assert "the same actions" in str(recurl.export(agent, tmp_path / "agent.onnx"))
    assert not recurl.audit(agent, seconds=600).findings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(max_entities=None), r"obs\['offers'\] is a list, so pass max_entities"),
        (dict(max_entities=3), "(?i)env .*has [45] elements, but max_entities is 3"),
        (dict(action_selects="time"), r"the lists are \['offers'\]"),
        (dict(actor_inputs=["time"]), "must read the list"),
        (dict(env="CartPole-v1"), "has none"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(RecurlError, match=message):
        small(**settings).learn(64)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [(recurl.R2D2, {"dueling": True}, "dueling=False"), (recurl.HybridDQN, {}, "Use PPO")],
)
def test_a_head_that_cannot_select_is_refused_when_it_is_made(algorithm, settings, message):
    with pytest.raises(RecurlError, match=message):
        small(algorithm, **settings)


class Market(Offers):
    """A second list, more actions than offers, and a mask that may allow no offer."""

    observation_space = Dict(Offers.observation_space.spaces | {"rivals": Sequence(MIXED)})
    action_space = Discrete(MOST + 2)

    def step(self, action):
        self.time += 1
        return self._look(), float(action == 1), self.time == 5, False, {}

    def action_masks(self):
        return self.mask

    def _look(self):
        MIXED.seed(int(self.np_random.integers(99)))
        rivals = tuple(MIXED.sample() for _ in range(self.np_random.integers(3)))
        self.mask = np.append(self.np_random.random(MOST + 1) < 0.5, True)
        return super()._look() | {"rivals": rivals}


class Watched(gym.ObservationWrapper):
    def __init__(self):
        super().__init__(Offers())
        image = Box(0, 255, (8, 8, 3), np.uint8)
        self.observation_space = Dict(self.observation_space.spaces | {"image": image})

    def observation(self, observation):
        return observation | {"image": self.np_random.integers(256, size=(8, 8, 3), dtype="u1")}


KINDS = {
    "selecting": {},
    "masked": dict(env=Market),
    "only reading": dict(env=Market, action_selects=None),
    "the list alone": dict(env=Alone, action_selects="obs", core="none"),
    "two networks": dict(env=Market, actor_inputs=["offers"], activation="tanh"),
    "raw": dict(normalize_observations=False, max_entities=9),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_compiled_rollout_and_predict_equal_pytorchs(kind):
    agent = shaken(small(**KINDS[kind]).learn(1))
    assert "network: compiled;" in agent.backend
    assert "predict: compiled" in agent.backend
    assert_same_rollouts(agent)
    inputs = {name: x.flatten(0, 1) for name, x in collect(agent).inputs.items()}
    policy, first = agent.policy(), torch.ones(len(inputs[agent.preprocessor.lists[0]]), dtype=bool)
    state = policy.initial_state(len(first))
    with torch.no_grad():
        found = policy(inputs, state, first)
        with FlopCounterMode(display=False) as counter:  # which takes it to PyTorch
            torch.testing.assert_close(found, policy(inputs, state, first), atol=1e-3, rtol=1e-3)
    assert counter.get_total_flops()


@pytest.mark.parametrize("settings", [*KINDS.values(), {"env": Watched}], ids=[*KINDS, "image"])
def test_the_compiled_network_and_loss_equal_pytorchs(settings, monkeypatch):
    agent = shaken(small(**settings).learn(1))
    batch = agent.sequences_with_targets(collect(agent))

    def gradients():
        agent.zero_grad()
        agent._reduce(agent.losses(batch), batch.valid).backward()
        return [weight.grad.clone() for weight in agent.parameters()]

    found = gradients()
    assert "loss: compiled" in agent.backend
    monkeypatch.setattr("recurl.ops.backend.available", lambda: False)
    torch.testing.assert_close(found, gradients(), atol=1e-3, rtol=2e-3)


def test_sac_reads_a_list_in_its_kernel():
    class Steered(Offers):
        action_space = Box(-1, 1, (1,))

        def step(self, action):
            return super().step(0)

    agent = small(recurl.SAC, Steered, action_selects=None, learning_starts=32, batch_size=2)
    assert_kernel_equals_definition(agent, batches_of(shaken(agent), 2)[-1], 2e-3)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_exported_to_c(kind, tmp_path):
    agent = shaken(small(**KINDS[kind]).learn(1))
    assert "the same actions" in str(recurl.export(agent, tmp_path / "agent.c"))
    if kind == "masked":
        header = (tmp_path / "agent.h").read_text()
        assert "row[1 to 3]: element['kind'], one-hot\n       row[4 to 5]: element['at']" in header


def test_your_encoder_of_a_padded_table_sees_equal_rows_alike():
    class Table(gym.Env):
        observation_space, action_space = Box(0, 20, (4, 3)), Discrete(2)

    rows = torch.tensor([[[3.0, 6, 9], [3, 6, 9], [0, 0, 0], [0, 0, 0]]])
    rows = torch.stack([rows, 2 * rows.roll(1, 1)], 1)

    def read(*layers):
        preprocessor = recurl.PPO(Table, encoder=nn.Sequential(*layers), core="gru").preprocessor
        preprocessor.update({"obs": rows}, torch.ones(1, 2, dtype=torch.bool))
        return preprocessor({"obs": rows[0]}, torch.zeros(2, dtype=torch.bool))["obs"][0]

    found = read(nn.Linear(3, 8), nn.Flatten())
    np.testing.assert_allclose(found, [[0.8**0.5] * 3] * 2 + [[0] * 3] * 2, rtol=1e-6)
    flat = read(nn.Flatten(), nn.Linear(12, 8))  # each entry has weights of its own
    assert not torch.equal(flat[0], flat[1])
