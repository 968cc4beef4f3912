"""Tensor envs are used as Isaac Lab and rsl_rl use them."""

import gymnasium as gym
import pytest
import torch
from gymnasium.spaces import Discrete
from tensordict import TensorDict

import recurl
from tests.devices.envs import Clocks, IsaacLab, LeggedGym
from tests.probes import collect
from tests.runs.helpers import register

SMALL = dict(seed=0, core="gru", hidden_size=4, rollout_length=6)


def grouped(*names):
    class Grouped(Clocks):
        def get_observations(self):
            return dict.fromkeys(names, super().get_observations()["policy"])

    return Grouped()


@pytest.mark.parametrize(
    ("env", "inputs"),
    [
        (LeggedGym(), ("policy",)),
        (grouped("policy", "critic", "rnd_state"), ("policy",)),
        (grouped("actor", "policy"), ("actor",)),
        (grouped("joints", "camera", "critic"), ("camera", "joints")),
        (grouped("joints", "camera"), None),
    ],
)
def test_the_actor_reads_no_privileged_group(env, inputs):
    assert recurl.PPO(env, **SMALL).settings.actor_inputs == inputs


def test_an_agent_that_was_told_to_read_all_groups_still_does_when_loaded(tmp_path):
    recurl.PPO(Clocks(), actor_inputs=None, **SMALL).save(tmp_path)
    assert recurl.load(tmp_path, env=Clocks()).actor_spaces.keys == ["critic", "policy"]


def test_an_algorithm_that_would_read_a_privileged_group_refuses():
    env = Clocks()
    env.single_action_space = gym.spaces.MultiDiscrete([2, 2])
    with pytest.raises(recurl.RecurlError, match="'critic', which a policy is not meant to read"):
        recurl.DRQN(env)


def test_older_space_rules_do_not_give_the_actor_a_privileged_group():
    assert recurl.PPO(Clocks(), space_rules=2, **SMALL).settings.actor_inputs == ("policy",)


def test_by_its_id_the_env_is_one_batch():
    agent = recurl.PPO(register(IsaacLab), **SMALL)
    assert collect(agent).valid.sum(0).tolist() == [6] * 4


class Buttons(gym.Env):
    """Forbids the action `time % 3`, and notes what it is sent. Episodes last 4 steps."""

    num_envs, device, single_action_space = 2, "cpu", Discrete(3)

    def __init__(self, dtype=torch.bool):
        self.sent, self.mask = [], torch.zeros(2, 3, dtype=dtype)

    def reset(self, *, seed=None, options=None):
        self.episode_length_buf = torch.zeros(2, dtype=torch.long)
        return self.episode_length_buf[:, None].float(), self.extras()

    def extras(self):
        return {"action_mask": self.mask.copy_(self.allowed())}

    def allowed(self):
        return torch.arange(3) != self.episode_length_buf[:, None] % 3

    def step(self, actions):
        self.sent.append(self.allowed().gather(1, actions))  # which needs [N, 1]
        self.episode_length_buf += 1
        ends = self.episode_length_buf == 4
        self.episode_length_buf[ends] = 0
        seen = self.episode_length_buf[:, None].float()
        return seen, torch.ones(2), ends & False, ends, self.extras()


@pytest.mark.parametrize("algorithm", [recurl.PPO, recurl.DRQN])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_mask_in_the_extras_is_obeyed_and_discrete_actions_are_a_column(algorithm, dtype):
    agent = algorithm(env := Buttons(dtype), **SMALL).learn(48)
    assert recurl.evaluate(agent, env, 4).returns == [4] * 4
    assert len(env.sent) > 24
    assert torch.cat(env.sent).all()


@pytest.mark.parametrize(
    ("extras", "words"),
    [
        (lambda self: {"action_mask": self.allowed().float().log()}, "holds -inf"),
        (lambda self: {"action_mask": self.allowed() & (len(self.sent) != 2)}, "step 2.*no action"),
        (lambda self: {"action_mask": self.allowed()} if self.sent else {}, "not from reset"),
        (lambda self: {"action_mask": self.allowed()[:, :2]}, r"must have shape \(2, 3\)"),
    ],
)
def test_a_bad_mask_is_refused_before_any_update(extras, words):
    agent = recurl.PPO(type("Bad", (Buttons,), {"extras": extras})(), **SMALL)
    with pytest.raises(recurl.RecurlError, match=words):
        agent.learn(1)
    assert agent.steps == 0


@pytest.mark.parametrize("algorithm", [recurl.PPO, recurl.DRQN])
@pytest.mark.parametrize("is_before_the_agent", [False, True])
def test_staggered_lengths_outlast_the_reset_but_are_no_returns(algorithm, is_before_the_agent):
    (env := Buttons()).reset()
    agent = None if is_before_the_agent else algorithm(env, action_masks=False, **SMALL)
    env.episode_length_buf = torch.tensor([0, 3])
    agent = agent or algorithm(env, action_masks=False, **SMALL)
    collect(agent)
    assert env.episode_length_buf.tolist() == [2, 1]
    assert [episode[:3] for episode in agent.collector.take_episodes()] == [(0, 4, 4), (1, 4, 4)]


class Endless:
    """It has no reset. Every episode has 7 steps, and earns 7."""

    num_envs, num_actions, device, time = 3, 1, "cpu", 0

    def get_observations(self):
        return torch.zeros(3, 1)

    def step(self, actions):
        self.time += 1
        return torch.zeros(3, 1), torch.ones(3), torch.full([3], self.time % 7 == 0), {}


def test_a_part_of_an_episode_is_neither_evaluated_nor_recorded():
    agent = recurl.PPO(env := Endless(), **SMALL).learn(1)
    assert recurl.evaluate(agent, env, 4).returns == [7] * 4
    env.step(None)
    assert [len(episode.rewards) for episode in recurl.record(agent, env, 4)] == [7] * 4


class InTensorDicts(Clocks):
    """As Isaac Lab's wrapper for rsl_rl answers, with a nested group."""

    def get_observations(self):
        groups = super().get_observations()
        return TensorDict({"policy": groups["policy"], "critic": {"a": groups["critic"]}}, [4])

    def step(self, actions):
        answer = super().step(actions)
        answer[-1]["final_obs"] = TensorDict(answer[-1]["final_obs"], [4])
        return answer


@pytest.mark.parametrize("algorithm", [recurl.PPO, recurl.REINFORCE])
def test_tensordicts_train_the_agent_that_dicts_do(algorithm):
    envs = [kind(gives_finals=True) for kind in (InTensorDicts, Clocks)]
    ours, theirs = (algorithm(env, **SMALL).learn(40) for env in envs)
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))
    actions = [
        agent.predict(env.get_observations(), deterministic=True)[0]
        for agent, env in zip((ours, theirs), envs, strict=True)
    ]
    torch.testing.assert_close(*actions)
    assert recurl.evaluate(ours, envs[0], 4).mean == 8.5
