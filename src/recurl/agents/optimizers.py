"""An agent's optimisers, and which setting feeds which of their options."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from recurl.agents import attributes
from recurl.agents.optim import Adam, Muon, Optimizer
from recurl.errors import RecurlError
from recurl.networks.network import Network
from recurl.settings import ALGORITHMS, Settings
from recurl.settings.common import OptimizerSettings
from recurl.settings.fields import describe

_RATES = "learning_rate", "_lr"  # how the name of a learning rate ends
_OTHERS = {"core_learning_rate"} | {  # the built-in settings that are no optimiser's option
    name
    for algorithm in ALGORITHMS.values()
    for name in describe(algorithm.settings_class)
    if not name.endswith((*_RATES, "adam_epsilon"))
}
_TAKEN_FROM = "taken_from"  # in a group of core weights: its parent's index, and each one's place


class _Link(NamedTuple):
    """In group i of the optimiser, the `option` is `ratios[i]` times the `setting`."""

    optimizer: Optimizer
    option: str
    setting: str
    ratios: list[float | None]


class Optimizers:
    """Makes them, and carries later changes of the settings into their groups."""

    def __init__(self, agent: nn.Module) -> None:
        self._agent, self._links = agent, list[_Link]()
        self.steps_in_update = 0  # of any of them

    def make(
        self,
        settings: Settings,
        parameters: Iterable[Tensor],
        kind: Callable[..., Optimizer] | None,
        options: dict[str, Any],
    ) -> Any:
        """See `Agent.make_optimizer`."""
        fed = {option: name for option, name in options.items() if isinstance(name, str)}
        values = options | {option: getattr(settings, name) for option, name in fed.items()}
        kind = kind or (Muon if _wants_muon(settings) else Adam)
        optimizer = kind([{"params": list(parameters)}], **values)  # a group may be empty
        self._links += [_Link(optimizer, option, name, []) for option, name in fed.items()]
        return optimizer

    def lack_muon(self, settings: Settings) -> bool:
        """Whether the settings ask for Muon, and `build` has made none."""
        optimizers = attributes.optimizers(self._agent).values()
        return _wants_muon(settings) and not any(isinstance(one, Muon) for one in optimizers)

    def finish(self, settings: Settings) -> None:
        """After `build`, which may have added groups, and made optimisers by hand."""
        if self.lack_muon(settings):
            raise RecurlError(
                "This algorithm builds its own optimiser, which Muon cannot replace. Set "
                "optimizer='adam', and its own is used; or make it with self.make_optimizer."
            )
        self._link(settings)
        self.set_core_rate(settings.core_learning_rate)

    def follow(self, old: Settings, new: Settings, names: Collection[str]) -> None:
        """Sets the options that the settings `names` feed. Groups keep their ratios."""
        self._link(old)
        fed = {link.setting for link in self._links} | {"core_learning_rate"}
        if lost := [name for name in names if name.endswith(_RATES) and name not in fed]:
            raise RecurlError(
                f"No optimiser was made with {lost[0]}, so changing it would do nothing. Edit the "
                "param_groups, or make the optimiser with self.make_optimizer."
            )
        for optimizer, option, setting, ratios in self._links:
            for index, group in enumerate(optimizer.param_groups if setting in names else ()):
                parent, *is_core = group.get(_TAKEN_FROM, [index])
                ratio = ratios[parent] if parent < len(ratios) else None
                if ratio is not None and not (is_core and option == "lr"):
                    group[option] = ratio * getattr(new, setting)
                    group |= {"scheduled_lr": None} if option == "lr" else {}
        if "core_learning_rate" in names:
            self.set_core_rate(new.core_learning_rate)

    def set_core_rate(self, rate: float | None) -> None:
        """Moves the cores' weights into groups with this rate; with None, back where they were."""
        networks = (module for module in self._agent.modules() if isinstance(module, Network))
        cores = {id(weight) for network in networks for weight in network.core.parameters()}
        for optimizer in attributes.optimizers(self._agent).values():
            _rejoin(groups := optimizer.param_groups)
            for index, group in enumerate(groups.copy() if rate is not None else ()):
                weights = group["params"]
                if places := [i for i, weight in enumerate(weights) if id(weight) in cores]:
                    own = {"params": [weights[i] for i in places], _TAKEN_FROM: [index, *places]}
                    groups.append(group | own | {"lr": rate, "scheduled_lr": None})
                    group["params"] = [weight for weight in weights if id(weight) not in cores]

    def _link(self, settings: Settings) -> None:
        """An option of an optimiser made by hand follows the one setting that it equals."""
        optimizers = list(attributes.optimizers(self._agent).values())
        self._links = [link for link in self._links if link.optimizer in optimizers]
        numbers = {k: v for k, v in vars(settings).items() if k not in _OTHERS and type(v) is float}
        for optimizer in set(optimizers) - {link.optimizer for link in self._links}:
            first = optimizer.param_groups[0]
            for option in first.keys() & {"lr", "eps", "momentum", "weight_decay", "alpha"}:
                value = first.get(f"initial_{option}", first[option])
                equal = [k for k, v in numbers.items() if type(value) is float and v == value]
                if len(equal) == 1 and (option == "lr" or not equal[0].endswith(_RATES)):
                    self._links.append(_Link(optimizer, option, equal[0], []))
        for optimizer, option, setting, ratios in self._links:
            if not ratios:
                value = getattr(settings, setting)
                ratios += [_ratio(group, option, value) for group in optimizer.param_groups]


def _ratio(group: dict[str, Any], option: str, value: float) -> float | None:
    own = group.get(f"initial_{option}", group[option])
    return 1.0 if own == value else own / value if value else None


def _wants_muon(settings: Settings) -> bool:
    return isinstance(settings, OptimizerSettings) and settings.optimizer == "muon"


def _rejoin(groups: list[dict[str, Any]]) -> None:
    for group in groups:
        if _TAKEN_FROM in group:
            index, *places = group[_TAKEN_FROM]
            for place, weight in zip(places, group["params"], strict=True):
                groups[index]["params"].insert(place, weight)
    groups[:] = [group for group in groups if _TAKEN_FROM not in group]
