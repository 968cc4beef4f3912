"""What recurl's own agents need, to be seen as clearly as a script."""

from typing import Any

from torch import Tensor

from recurl.agents.base import Agent
from recurl.agents.exploration import BonusFade
from recurl.auditing.probes.cores import CoreProbe
from recurl.auditing.probes.patches import Patches
from recurl.auditing.trace import Trace
from recurl.networks.change import Change
from recurl.networks.network import Network
from recurl.networks.normalization import RewardScale
from recurl.networks.preprocessing import Preprocessor
from recurl.policy.policy import Policy


def fit(trace: Trace, patches: Patches, in_replays: Patches, cores: CoreProbe) -> None:
    """The patches `in_replays` stay active there."""

    def hold_statistics(update: Any, *args: Any, **kwargs: Any) -> None:
        """Running statistics are held still, like the weights."""
        if not trace.recording:
            update(*args, **kwargs)

    def without_bonus(advance: Any, *args: Any, **kwargs: Any) -> float:
        """The novelty bonus is a statistic of the whole rollout, and so is its weight.

        Through it, any reward or observation would rightly move the targets of every episode.
        """
        return 0.0 if trace.recording else advance(*args, **kwargs)

    def with_onlookers(
        make: Any, agent: Agent, network: Any = None, *args: Any, **kwargs: Any
    ) -> Policy:
        """A critic that never acts is shown each observation, so that its inputs can be told."""
        policy: Policy = make(agent, network, *args, **kwargs)
        if network is not None or not trace.recording:
            return policy
        acting = set(agent.network.modules())
        others = [
            module
            for module in agent.modules()
            if isinstance(module, Network)
            and module not in acting
            and any(weight.requires_grad for weight in module.core.parameters())
        ]
        cores.onlookers |= {other.core for other in others}
        onlookers = [make(agent, other) for other in others]

        def show(_: Policy, arguments: tuple[Any, Any, Tensor]) -> None:
            inputs, _, first = arguments
            for onlooker in onlookers:
                onlooker(inputs, onlooker.initial_state(len(first)), first)

        policy.register_forward_pre_hook(show)
        return policy

    def with_new_workers(updates: Any, agent: Agent, *args: Any, **kwargs: Any) -> Any:
        """Those from before the audit are outside its sandbox. New episodes start others."""
        if agent.settings.workers and agent.collector and not trace.ticks:
            agent.collector.restart()
        return updates(agent, *args, **kwargs)

    patches.wrap(Agent, "updates", with_new_workers)
    in_replays.wrap(Preprocessor, "update", hold_statistics)
    in_replays.wrap(Change, "update", hold_statistics)
    in_replays.wrap(RewardScale, "update", hold_statistics)
    in_replays.wrap(BonusFade, "advance", without_bonus)
    patches.wrap(Agent, "policy", with_onlookers)
