"""SAC's gradient step with its losses compiled, for agents that change nothing that it stands for.

`algorithms/sac.py` is the definition. Tests, and the audit of an agent, hold this to it.
"""

import functools
import math
from typing import Any

import torch

from recurl.agents.optim import Adam
from recurl.agents.stock import runs_stock
from recurl.cores.base import State
from recurl.experience.trajectory import Trajectory
from recurl.networks.distributions import SquashedGaussian
from recurl.networks.joining import Joined
from recurl.ops import network, soft_loss
from recurl.ops.clipped_loss import Gradient
from recurl.ops.noise import normal_like
from recurl.ops.program import Opaque, Program, has_hooks, is_stock

_STANDS_FOR = "learn_from", "gradient_step", "action_outputs", "remember", "returns"


class StockStep:
    """`SAC.learn_from`, within one update. Use `of`."""

    def __init__(self, agent: Any, compiled: network.Compiled) -> None:
        self._agent, self._compiled, self._networks = agent, compiled, _networks(agent)
        self._optimizers = agent.optimizer, agent.critic_optimizer, agent.temperature_optimizer
        self._joined: Any = Joined.of(*self._networks.values())
        self._d_log_alpha = torch.zeros_like(agent.log_alpha)
        self._loss: Any = None
        self._steps_again: list[Any] = []

    @classmethod
    def of(cls, agent: Any) -> "StockStep | None":
        """None unless all is stock, and every weight is one that an optimiser moves directly."""
        if not runs_stock(agent, "sac", *_STANDS_FOR) or agent.stores_state:
            return None
        critics = agent.critic, agent.target.module
        if not (is_stock(agent.target, "follow") and all(is_stock(c, "forward") for c in critics)):
            return None
        others = *critics, *(critic.twins for critic in critics)
        encoder, networks = Joined.of(*_networks(agent).values()), _networks(agent).values()
        if not (
            encoder
            and type(agent.distribution) is SquashedGaussian
            and is_stock(agent.distribution, "rsample")
        ):
            return None
        if any(has_hooks(part) or not is_stock(part, "forward") for part in (*others, *networks)):
            return None
        like = torch.empty(
            0, encoder.joined_size + 2 * agent.distribution.entries, device=agent.device
        )
        compiled = network.compile(lambda program, _: _describe(agent, encoder, program), like)
        initial = [part for one in networks for part in one.initial_state(1).values()]
        if not compiled or any(part.requires_grad for part in initial):
            return None
        learning = [(x, x) for x in (*compiled.weights, agent.log_alpha) if x.requires_grad]
        step = cls(agent, compiled)
        are_ours = all(type(one) is Adam and is_stock(one, "step") for one in step._optimizers)
        if not are_ours:
            return None
        sides = agent.network.parameters(), agent.critic.parameters(), [agent.log_alpha]
        owned = [{id(p) for g in one.param_groups for p in g["params"]} for one in step._optimizers]
        is_each_its_own = owned == [set(map(id, side)) for side in sides]
        is_all = sorted(i for own in owned for i in own) == sorted(id(x) for x, _ in learning)
        return step if is_each_its_own and is_all and Gradient(learning).is_direct else None

    def __call__(self, batch: Trajectory) -> None:
        agent, max_norm = self._agent, self._agent.settings.max_grad_norm
        metrics, losses, gradient = self.gradient(batch)
        agent.tracker.add_means(metrics, None)
        for index, (optimizer, loss) in enumerate(
            zip(self._optimizers, losses.items(), strict=True)
        ):
            agent.tracker.add_means(dict([loss]), None)
            if self._steps_again[index]:
                agent.tracker.add_means({"gradient_norm": self._steps_again[index]()}, None)
                continue
            owned = {id(p) for group in optimizer.param_groups for p in group["params"]}
            own = Gradient([pair for pair in gradient.pairs if id(pair[0]) in owned])
            agent._descend([own], optimizer, batch.valid)
            self._steps_again[index] = optimizer.repeater(max_norm)

    def gradient(self, batch: Trajectory) -> tuple[dict[str, float], dict[str, float], Gradient]:
        """The metrics, the mean of each loss, and the gradient of their sum."""
        agent, settings, burn_in = self._agent, self._agent.settings, self._agent.replay.burn_in
        features, (_, columns) = agent.features(batch), batch.valid.shape
        x = self._joined.joined(features).unflatten(0, batch.valid.shape)
        state: State = {}
        with torch.no_grad():
            for prefix, one in self._networks.items() if burn_in else ():
                early = {name: value[: burn_in * columns] for name, value in features.items()}
                _, after = one.remember(early, one.initial_state(columns), batch.first[:burn_in])
                state |= {prefix + name: value for name, value in after.items()}
        parts = [part[burn_in:] for part in (x, normal_like(batch.action), batch.action)]
        steps = {
            name: getattr(batch, name)[burn_in:] for name in ("terminated", "truncated", "valid")
        }
        if self._loss is None or self._loss.shape != steps["valid"].shape:
            initial = {
                p + k: v
                for p, one in self._networks.items()
                for k, v in one.initial_state(columns).items()
            }
            self._loss = soft_loss.on(
                self._compiled, initial, steps["valid"].shape, settings.n_step, settings.gamma
            )
            self._steps_again = [None] * 3  # since the gradients lie elsewhere now

        log_alpha, reward = agent.log_alpha.item(), agent.reward_scale(batch.reward)[burn_in:]
        alpha = math.exp(log_alpha)
        q, entropy, actor, critic = self._loss(
            parts, state, batch.first[burn_in:], alpha, reward=reward, **steps
        )
        excess = (
            entropy - settings.target_entropy * agent.spaces.action_size
            if steps["valid"].any()
            else 0
        )
        self._d_log_alpha.fill_(excess)
        return (
            {"q": q, "entropy": entropy, "temperature": alpha},
            {"actor_loss": actor, "critic_loss": critic, "temperature_loss": log_alpha * excess},
            Gradient([*self._loss.gradients, (agent.log_alpha, self._d_log_alpha)]),
        )


def _networks(agent: Any) -> dict[str, Any]:
    return {
        "actor/": agent.network,
        "critic/": agent.critic.network,
        "target/": agent.target.module.network,
    }


def _describe(agent: Any, joined: Joined, program: Program) -> None:
    def memory(one: Any, program: Program, x: int) -> int:
        return one.memory_as_layers(program, joined.select(program, x, one.encoder))

    def actor(program: Program, x: int) -> int:
        return program.module(agent.network.heads["action"], memory(agent.network, program, x))

    if not all(is_stock(one, "remember", "read") for one in _networks(agent).values()):
        raise Opaque
    critics = [
        (functools.partial(memory, one.network), one.twins)
        for one in (agent.critic, agent.target.module)
    ]
    soft_loss.describe(program, agent.distribution.entries, actor, *critics)
