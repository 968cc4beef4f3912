"""What people do to an agent in ordinary PyTorch, where a compiled path or a copy could miss it."""

import dataclasses
import threading

import pytest
import torch
from torch import nn

import recurl
from recurl import PPO, SAC
from recurl.agents.optim import Adam
from recurl.algorithms.sac import Critic
from recurl.settings import PPOSettings

SMALL = {"seed": 0, "num_envs": 2, "rollout_length": 16, "hidden_size": 16, "core": "gru"}
REPLAY = {"learning_starts": 32, "batch_size": 4, "bptt_length": 4, "critic_sizes": (16,)}
REPLAY |= SMALL | {"buffer_size": 1000, "train_every": 2}


def flat(agent):
    return torch.cat([p.detach().flatten() for p in agent.parameters()])


def readable(algorithm):
    return type("Readable", (algorithm,), {"losses": lambda s, b: dict(algorithm.losses(s, b))})


def follow_into_new_memory(agent):
    def follow(rate):
        for own, original in zip(agent.target.parameters(), agent.critic.parameters(), strict=True):
            own.data = (1 - rate) * own.data + rate * original.data

    agent.target.follow = follow


def give_the_actor_the_critics_trunk(agent):
    agent.optimizer = Adam([*agent.network.parameters(), *agent.critic.network.parameters()], 1e-3)
    agent.critic_optimizer = Adam(agent.critic.twins.parameters(), 1e-3)


def use_an_own_critic(agent):
    class Doubled(Critic):
        def forward(self, memory, action):
            return 2 * super().forward(memory, action)

    agent.critic.__class__ = Doubled


def step_into_new_memory(agent):
    class Descent(Adam):
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.data = p.data - 0.05 * p.grad

    agent.optimizer = Descent(agent.parameters(), 0.05)


def learn_a_gain_in_a_hook(agent):
    agent.gain = nn.Parameter(torch.ones(3))
    agent.optimizer.add_param_group({"params": [agent.gain]})
    agent.preprocessor.register_forward_hook(
        lambda module, inputs, features: {k: v * agent.gain for k, v in features.items()}
    )


@pytest.mark.parametrize(
    ("algorithm", "settings", "habit"),
    [
        (SAC, REPLAY, follow_into_new_memory),
        (SAC, REPLAY | {"shared_core": False}, give_the_actor_the_critics_trunk),
        (SAC, REPLAY, use_an_own_critic),
        (PPO, SMALL, step_into_new_memory),
        (PPO, SMALL, learn_a_gain_in_a_hook),
    ],
)
def test_a_changed_agent_learns_what_the_algorithms_file_says(algorithm, settings, habit):
    agents = [kind("Pendulum-v1", **settings) for kind in (algorithm, readable(algorithm))]
    for agent in agents:
        habit(agent)
        agent.learn(32)
    torch.testing.assert_close(*map(flat, agents), atol=2e-4, rtol=0)


class Reinitializing(PPO):
    def build(self):
        super().build()
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.orthogonal_(module.weight)


def test_a_new_learning_rate_leaves_the_users_modules_alone(tmp_path):
    agent = Reinitializing("CartPole-v1", encoder=nn.Linear(4, 8), **SMALL).learn(32)
    trained = flat(agent)
    agent.save(tmp_path / "agent")
    agent.settings = dataclasses.replace(agent.settings, learning_rate=1e-6)
    loaded = recurl.load(tmp_path / "agent", encoder=nn.Linear(4, 8), learning_rate=1e-6)
    for one in (agent, loaded):
        assert torch.equal(flat(one), trained)
        assert one.optimizer.param_groups[0]["lr"] == 1e-6


def test_a_rate_that_cannot_be_applied_is_not_stored():
    agent = PPO("CartPole-v1", learning_rate=0.01, **SMALL)
    agent.optimizer = torch.optim.SGD(agent.parameters(), 0.5)
    with pytest.raises(recurl.RecurlError, match="param_groups"):
        agent.settings = dataclasses.replace(agent.settings, learning_rate=1e-6)
    assert agent.settings.learning_rate == 0.01


def test_a_subclasss_own_setting_reaches_its_optimiser():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Settings(PPOSettings):
        inertia: float = 0.9

    class WithMomentum(PPO):
        settings_class = Settings

        def build(self):
            super().build()
            self.optimizer = torch.optim.SGD(self.parameters(), 0.1, self.settings.inertia)

    agent = WithMomentum("CartPole-v1", **SMALL)
    agent.settings = dataclasses.replace(agent.settings, inertia=0.1)
    assert agent.optimizer.param_groups[0]["momentum"] == 0.1


def test_torchs_scheduler_multiplies_the_schedule_once():
    agent = PPO("CartPole-v1", learning_rate_schedule="linear", epochs=1, minibatches=1, **SMALL)
    agent.optimizer, used = torch.optim.SGD(agent.parameters(), 0.1), []
    scheduler = torch.optim.lr_scheduler.ExponentialLR(agent.optimizer, 0.5)
    agent.optimizer.register_step_pre_hook(
        lambda optimizer, *_: used.append(optimizer.param_groups[0]["lr"] / (1 - agent.progress))
    )
    for _ in agent.updates(128):
        scheduler.step()
    assert used[:4] == pytest.approx([0.1, 0.05, 0.025, 0.0125])


def test_moments_stay_with_their_parameters_when_a_group_is_edited():
    weights = [[nn.Parameter(torch.ones(size)) for size in (2, 500)] for _ in "12"]
    optimizers = Adam(weights[0], 0.1), torch.optim.Adam(weights[1], 0.1, eps=1e-5)
    for own, optimizer in zip(weights, optimizers, strict=True):
        for step in range(3):
            for weight in own:
                weight.grad = torch.full_like(weight, step - len(weight) / 100)
            optimizer.step()
            optimizer.param_groups[0]["params"] = own[1:]
    torch.testing.assert_close(*weights)


def test_a_seed_that_build_sets_holds():
    class Projecting(PPO):
        def build(self):
            super().build()
            torch.manual_seed(7)
            self.projection = torch.randn(2)

    expected = torch.randn(2, generator=torch.Generator().manual_seed(7))
    assert torch.equal(Projecting("CartPole-v1", **SMALL).projection, expected)


def test_added_dropout_repeats_beside_another_thread():
    done, weights = threading.Event(), []
    threading.Thread(target=done.wait, args=(60,)).start()
    for _ in "12":
        agent = PPO("CartPole-v1", **SMALL)
        agent.network.encoder.mlp.append(nn.Dropout(0.3))
        weights.append(flat(agent.learn(32)))
    done.set()
    assert torch.equal(*weights)


def test_on_a_frozen_trunk_each_head_has_its_own_backward():
    agent = PPO("CartPole-v1", **SMALL)
    agent.network.requires_grad_(False).heads.requires_grad_(True)
    for name, output in agent.unroll(agent.network, agent.collect(agent.collector)).items():
        output.sum().backward()
        assert agent.network.heads[name][-1].bias.grad.eq(output[..., 0].numel()).all()


def test_turning_reward_scaling_off_leaves_rewards_raw():
    agent = PPO("CartPole-v1", normalize_rewards=True, **SMALL).learn(64)
    agent.settings = dataclasses.replace(agent.settings, normalize_rewards=False)
    assert agent.learn(32).reward_scale(torch.ones(1)).item() == pytest.approx(1, abs=1e-3)
