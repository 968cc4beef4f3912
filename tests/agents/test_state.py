"""What was trained is what is saved, checkpointed and copied."""

import collections
import copy

import pytest
import torch
from torch import nn

import recurl
from recurl.storage import trees
from tests.runs.helpers import ALGORITHMS, CARTPOLE, env_for, small


def made(algorithm):
    return recurl.algorithms.by_name(algorithm)(env_for(algorithm), **small(algorithm))


def assert_same_weights(agent, other):
    for key in "weights", "other_weights":
        torch.testing.assert_close(agent.state()[key], other.state()[key], rtol=0, atol=0)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_full_state_carries_training_on_exactly(algorithm):
    agent, other = made(algorithm), made(algorithm)
    agent.collector.expect_checkpoints(), other.collector.expect_checkpoints()
    other.load_state(trees.unpack(trees.pack(agent.learn(80).state(full=True))))
    assert_same_weights(agent.learn(60), other.learn(60))


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "bc"])
def test_the_format_has_no_private_name(algorithm):
    if algorithm == "bc":
        agent = recurl.BC(CARTPOLE, teacher=made("ppo"), **small("bc"))
    else:
        agent = made(algorithm)
    state = agent.learn(40).state(full=True)
    process = state["process"]
    names = [*state["parts"], *process["parts"], *process["values"], *process["generators"]]
    assert [name for name in names if name.startswith("_")] == []
    assert state["other_weights"] == {}


class Curiosity:
    """Not a module, as is common."""

    def __init__(self):
        self.model = nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2))
        self.optimizer = torch.optim.Adam(self.model.parameters())


class Scattered(recurl.A2C):
    def build(self):
        super().build()
        self.members = [nn.Linear(1, 1), {"deep": (nn.Linear(1, 1),)}]
        self.curiosity, self.log_scale = Curiosity(), torch.zeros(1, requires_grad=True)
        hidden = nn.Linear(1, 1)
        self.hidden = lambda x: hidden(x)
        self.trained = [self.log_scale, *hidden.parameters(), *self.members[0].parameters()]
        self.trained += self.members[1]["deep"][0].parameters()
        self.others = [torch.optim.RMSprop(self.trained)]
        self.recent, self.visits = collections.deque(maxlen=3), collections.Counter()
        self.state = "a name that users may have taken"

    def update(self, rollout):
        super().update(rollout)
        self.recent.append(self.rng.random())
        self.visits[int(rollout.action.sum()), 0] += 1
        x = torch.tensor([[sum(self.recent)], [float(len(self.visits))]])
        outputs = self.members[0](x), self.members[1]["deep"][0](x), self.hidden(x), self.log_scale
        optimizers = self.curiosity.optimizer, *self.others
        for optimizer in optimizers:
            optimizer.zero_grad()
        sum((y - 1).square().sum() for y in (*outputs, self.curiosity.model(x))).backward()
        for optimizer in optimizers:
            optimizer.step()

    def everything(self):
        return [*self.trained, *self.curiosity.model.state_dict().values()]


def test_weights_are_saved_wherever_an_algorithm_holds_them(tmp_path, caplog):
    agent = Scattered(CARTPOLE, **small("a2c")).learn(60)
    agent.save(tmp_path)
    torch.testing.assert_close(recurl.load(tmp_path).everything(), agent.everything())
    assert not caplog.text


def test_such_an_algorithm_resumes_exactly(tmp_path):
    alone = recurl.train(Scattered(CARTPOLE, **small("a2c")), tmp_path / "alone", 200)
    stopped = Scattered(CARTPOLE, **small("a2c"))
    recurl.train(stopped, tmp_path / "run", 200, callback=lambda metrics: metrics["steps"] < 90)
    resumed = recurl.resume(tmp_path / "run")
    torch.testing.assert_close(resumed.everything(), alone.everything(), rtol=0, atol=0)
    assert (resumed.recent, resumed.visits) == (alone.recent, alone.visits)


def test_weights_that_find_no_place_or_no_value_are_named(tmp_path, caplog):
    agent = Scattered(CARTPOLE, **small("a2c"))
    agent.members[1] = {"renamed": nn.Linear(1, 1)}
    agent.save(tmp_path)
    recurl.load(tmp_path)
    assert "no place for members.1.renamed.weight" in caplog.text
    assert "lacks members.1.deep.0.weight" in caplog.text


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix, self.layers, self.last = torch.randn(2, 4), [nn.Linear(4, 4)], nn.Linear(4, 3)

    def forward(self, x):
        return self.last(self.layers[0](x @ self.matrix))


def test_an_encoders_unregistered_weights_are_saved(tmp_path):
    agent, x = recurl.PPO(CARTPOLE, **small(encoder=Projection())), torch.ones(1, 2)
    agent.save(tmp_path)
    loaded = recurl.load(tmp_path, encoder=Projection())
    assert loaded.settings.encoder(x).equal(agent.settings.encoder(x))


def test_a_clone_has_the_weights_and_trains_apart():
    agent = made("drqn").learn(60)
    before, clone = copy.deepcopy(agent.state()["weights"]), agent.clone(CARTPOLE, learning_rate=0)
    assert_same_weights(agent, clone)
    assert (clone.steps, clone.replay.transitions) == (agent.steps, 0)
    assert clone.learn(90).optimizer.param_groups[0]["lr"] == 0
    torch.testing.assert_close(agent.state()["weights"], before, rtol=0, atol=0)
    with pytest.raises(recurl.RecurlError, match="hidden_size cannot change"):
        agent.clone(CARTPOLE, hidden_size=4)


def test_load_gives_what_was_last_saved_into_a_run(tmp_path):
    recurl.train(made("ppo"), tmp_path, 100)
    made("a2c").learn(1).save(tmp_path)
    assert type(recurl.load(tmp_path)) is recurl.A2C
    assert recurl.resume(tmp_path, steps=150).steps == recurl.load(tmp_path).steps
