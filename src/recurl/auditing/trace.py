"""What the probes record and the checks read. Arrays only: a trace keeps no graph alive."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy import ndarray

from recurl.auditing.findings import Finding
from recurl.auditing.sites import Site


@dataclass(eq=False)
class Network:
    """One set of recurrent weights. A target network is another, though its values are equal."""

    name: str
    pieces: list[slice]
    """Where each layer's h, c, ... lies in a flattened state."""
    fingerprints: set[float]
    """Of each value that its weights had. Networks that share one are copies."""
    onlooker: bool = False
    """It acts only because the audit makes it, without a state: just its inputs mean anything."""
    frozen: bool = False
    """None of its weights asks for gradient."""
    made_at: Site | None = None
    fed_back: bool = False
    """Its input is computed from its own earlier output, as a world model's sampled latent is."""
    changed_at: int = 0
    """The last update that changed the weights."""

    def is_copy_of(self, other: "Network") -> bool:
        return self.pieces == other.pieces and bool(self.fingerprints & other.fingerprints)


class Move(NamedTuple):
    """An operation that picked, moved or masked a tensor's values."""

    operation: str
    site: Site
    tick: int
    mask_from: tuple[Site, ...] = ()
    """The lines that made the other operand, latest first."""


@dataclass(eq=False)
class Call:
    """One call of a recurrent module. Wide inputs and states are sketched to a few columns."""

    network: Network
    stack: tuple[Site, ...]
    x: ndarray  # [T, B, K]
    lengths: ndarray  # [B]
    start: ndarray  # [B, S]
    end: ndarray  # [B, S]
    resets: ndarray  # [T, B]: the module itself replaced the state before this step
    tick: int
    update: int
    """How many calls of an env's `step`, and how many updates, came before it."""
    observations: ndarray | None = None  # [T, B, F]: what the encoder made `x` from, if known
    input_from: tuple[Move, ...] = ()
    state_from: tuple[Move, ...] = ()
    """The last lines that picked, moved or masked the input and the state, latest first."""

    @property
    def site(self) -> Site:
        return self.stack[0]

    @property
    def width(self) -> int:
        return len(self.lengths)

    def last_input(self, column: int) -> ndarray:
        return self.x[self.lengths[column] - 1, column]


Row = tuple[Call, int]
"""One column of one call."""


@dataclass(eq=False)
class Reading:
    """Where one loss's gradient went in one call."""

    direct: ndarray  # [T, B]: the loss reads this step's output, other than through the state
    flows: ndarray  # [T, B]: gradient comes back to this step from a later one
    unpacked_padding: int = 0
    """How many steps the loss reads of those that unpacking the output added."""
    masked: ndarray | None = None  # [T, B]: the loss reads a head that got zeros for this step


@dataclass(eq=False)
class Sample:
    """A gradient map before a column is chosen."""

    steps: list[tuple[Call, int]]
    loss_steps: list[int]
    size: ndarray  # [len(loss_steps), len(steps), B]


@dataclass(eq=False)
class Backward:
    site: Site
    readings: dict[Call, Reading] = field(default_factory=dict)
    sample: Sample | None = None
    widest: Site | None = None
    """The line that reduces the most terms to one number."""


Ending = Literal["terminated", "truncated", "both", "done", "cut"]
"""An env that says only `done` may mean either flag. A `reset` that no flag asked for cuts."""
Autoreset = Literal["same-step", "next-step", "none", "unknown"]


@dataclass(eq=False)
class Answer:
    """What one call of an env returned, to be played back to a replay of the program."""

    call: tuple[str, str]
    """The names of the class and of the method."""
    pickled: bytes
    """The result, and the env's attributes that the call changed."""
    is_reset: bool = False
    inner: list["Answer"] = field(default_factory=list)
    """The answers given during a `reset`. They stand for it if its object is no env."""


class Seat(NamedTuple):
    """One of the rows of an env's answer."""

    row: int
    rows: int
    agent: Any = None
    """Its key, if the answer has a dict of agents."""


@dataclass(eq=False)
class EnvStep:
    env: int
    done: ndarray  # [N]
    endings: list[Ending | None]
    reward: ndarray  # [N]
    actions: ndarray | None  # [N], if they are integers
    observations: ndarray | None  # [N, F], if they are small
    vector: bool
    autoreset: Autoreset
    which: ndarray | None  # [N]: the envs that were stepped; None for all
    action_shape: tuple[int, ...]
    site: Site
    answer: Answer | None = None
    absent: ndarray | None = None  # [N]: the rows that had no agent
    agents: tuple[Any, ...] = ()  # [N]: their keys, if it answers with dicts
    pending: ndarray | None = None  # [N]: those that stay at their observation, until a later step


@dataclass(eq=False)
class EnvReset:
    env: int
    observations: ndarray | None  # flat
    which: ndarray | None  # a mask or indices; None for all
    site: Site
    answer: Answer | None = None


@dataclass(eq=False)
class Meeting:
    """An operation that paired rows in packed order with the rows of a constant."""

    site: Site
    call: Call
    batch_sizes: ndarray
    order: ndarray  # [B]: the call's columns, longest first
    values: ndarray  # [N]
    packed: bool
    """The constant came out of a packing too."""
    joined_from: tuple[int, ...]
    """The lengths of the pieces that the constant was concatenated or masked from, if it was."""
    backward: int
    """How many backward passes came before it."""
    joined_at: Site | None = None


@dataclass(eq=False)
class Broadcast:
    """An operation in a loss that stretched a prediction along an axis of a constant."""

    stack: tuple[Site, ...]
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    """Of the prediction and of the constant."""
    is_all_pairs: bool
    """The axis is as long as the batch, like one that the prediction has or was summed over."""
    summed_at: Site | None
    constant: bytes
    backward: int


Event = Call | Backward | EnvStep | EnvReset


@dataclass
class Trace:
    events: list[Event] = field(default_factory=list)
    meetings: list[Meeting] = field(default_factory=list)
    broadcasts: list[Broadcast] = field(default_factory=list)
    findings: dict[str, Finding] = field(default_factory=dict)
    """What a probe could judge on the spot: the first of each code."""
    blind: dict[str, None] = field(default_factory=dict)
    """Reasons why something could not be seen, in order and once each."""
    recording: bool = True
    whole_run: bool = False
    """The program was seen from its start, so it has no older data to learn from."""
    ticks: int = 0
    """Calls of an env's `step`."""
    env_steps: int = 0
    episodes: int = 0
    backwards: int = 0
    updates: int = 0
    rounds: int = 0
    """Turns from acting to learning."""
    moved_at: dict[int, int] = field(default_factory=dict)
    """By a weight's id, the calls of `step` before its last update."""
    ratio_error: float = math.inf
    """The mean size of the log-ratio that was found not to be 0."""
    rewarded: bool = False
    has_time_limit: bool = False
    """An env says that it has one, though no episode may have reached it."""
    has_teams: bool = False
    """An env's rows are agents of one world, who may share their rewards."""

    def add(self, event: Event) -> None:
        if self.recording:
            self.events.append(event)

    def forget(self) -> None:
        """In a forked child: what the parent played is not the child's."""
        self.events.clear()
        self.ticks = self.env_steps = self.episodes = 0

    def found(self, finding: Finding) -> None:
        self.findings.setdefault(finding.code, finding)

    def missed(self, reason: str) -> None:
        self.blind[reason] = None


def close(a: ndarray, b: ndarray, tolerance: float = 1e-4) -> ndarray:
    """Whether rows are equal but for the rounding that another batch size brings."""
    return np.abs(a - b).max(-1) <= tolerance * np.abs(b).max(-1) + 1e-7
