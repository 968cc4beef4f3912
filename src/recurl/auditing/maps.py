"""The pictures of an audit, as numbers."""

from dataclasses import dataclass

USEFUL = 1e-6
"""Gradient below this share of the largest is lost in float32 rounding."""


@dataclass(frozen=True)
class GradientMap:
    """size[i][s] = |d loss(loss_steps[i]) / d input(s)|, along one column of a real batch."""

    size: list[list[float]]
    loss_steps: list[int]
    episode_starts: list[int]

    def by_distance(self) -> list[float]:
        """Mean gradient size 0, 1, 2, ... steps before the loss, wherever any arrives."""
        arrived: dict[int, list[float]] = {}
        for step, row in zip(self.loss_steps, self.size, strict=True):
            for source, size in enumerate(row[: step + 1]):
                if size > 0:
                    arrived.setdefault(step - source, []).append(size)
        sizes = (arrived.get(distance, [0.0]) for distance in range(max(arrived, default=-1) + 1))
        return [sum(found) / len(found) for found in sizes]

    def useful_reach(self) -> int:
        """The steps within which gradient keeps a millionth of its largest size."""
        sizes = self.by_distance()
        floor = USEFUL * max(sizes, default=0.0)
        return max((distance + 1 for distance, size in enumerate(sizes) if size > floor), default=0)

    def crosses(self, loss_step: int, input_step: int) -> bool:
        """Whether an episode starts after the input, and no later than the loss."""
        return any(input_step < start <= loss_step for start in self.episode_starts)


@dataclass(frozen=True)
class CreditMap:
    """size[k][j]: how much the reward of an episode's step k moves the targets of some steps.

    Column 0 is all other episodes. Then come the episode's own steps 0, 1, 2, ..., the last
    standing for every later one too. A row's largest is 1, and None is not known.
    """

    size: list[list[float | None]]

    def columns(self) -> list[str]:
        steps = [str(step) for step in range(len(self.size[0]) - 1)]
        return ["other episodes", *steps[:-1], f"{steps[-1]}+"]
