"""An agent's policy as a C99 source and its header, which need only `math.h`."""

import math
import re
import shutil
import subprocess
import tempfile
import textwrap
import zlib
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, MultiBinary
from numpy import ndarray

from recurl.envs.leaves import Entities, Leaf, codes
from recurl.errors import RecurlError
from recurl.exporting.c.layers import table
from recurl.exporting.c.step import step_code
from recurl.exporting.check import Agreement, Reference, Steps
from recurl.policy.policy import Policy
from recurl.version import __version__

Labels = Sequence[tuple[str, Sequence[str]]]
"""For each entry of a flat observation or action: its name, and those of its codes."""

_SEAL = "/* Written by recurl.export, which replaces it only if unedited. CRC-32: {:08x} */\n"
_TEST_STEPS, _TEST_FLOATS = 48, 1024  # the most that the self-test records


def is_exported(path: Path) -> bool:
    """Whether the file is as `export` left it, whatever git has made of its line ends."""
    text = path.read_text("utf-8", "replace")
    return text == _sealed(text.partition("\n")[2])


class Source:
    """The two files for a policy. Whatever has no code in C is refused here, by name."""

    def __init__(self, policy: Policy, takes_mask: bool, path: Path) -> None:
        if not re.fullmatch(r"[\w .+-]+", path.stem) or path.stem.lower() == "math":
            raise RecurlError(f"C cannot include a header named {path.stem!r}. Try policy.c.")
        self.policy, self.takes_mask, self.path = policy, takes_mask, path
        name = re.sub(r"\W", "_", path.stem, flags=re.ASCII)
        self.name = name if name[0].isalpha() else f"policy_{name}"
        self.macro = self.name.upper()
        self.code = step_code(policy, takes_mask, self.macro)

    def files(
        self, steps: Steps, reference: Reference, title: str, labels: Mapping[str, Labels]
    ) -> dict[Path, bytes]:
        texts = {
            self.path.with_suffix(".h"): self._header(title, labels),
            self.path: self._source(steps, reference),
        }
        return {path: _sealed(text).encode() for path, text in texts.items()}

    def check(self, files: dict[Path, bytes], steps: Steps, reference: Reference) -> Agreement:
        """Compiles the files, and runs their self-test and all the `steps`."""
        if not (compiler := next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)):
            return Agreement(0, 0, None)
        rows = self._rows(steps)
        with tempfile.TemporaryDirectory() as name:
            folder, program = Path(name), Path(name, "check.exe")
            for path, data in files.items():
                (folder / path.name).write_bytes(data)
            (main := folder / f"{self.name}_main.c").write_text(self._main(), "utf-8")
            _run([compiler, "-std=c99", "-O1", "-o", program, main, folder / self.path.name, "-lm"])
            text = "\n".join(rows.ravel().astype(str))
            actions = np.array(_run([program], text).split(), float)
        by_env = actions.reshape(*rows.shape[:2], -1)
        return reference.compare(by_env.swapaxes(0, 1), steps)

    def _header(self, title: str, labels: Mapping[str, Labels]) -> str:
        spaces, history, macro = self.policy.spaces, self.policy.history, self.macro
        observation = _entries("observation", spaces.leaves, labels.get("observations"))
        parts = [part.leaf for part in spaces.parts]
        lines = [*observation, *_entries("action", parts, labels.get("actions"))]
        sizes = {"OBSERVATION": sum(math.prod(leaf.shape) for leaf in spaces.leaves)}
        sizes |= {"ACTION": spaces.action_size}
        fields = [f"float memory[{self.code.memory_size}];"] * bool(self.code.memory_size)
        fields += ["int has_stepped;"]
        reset = "Call it at each episode's start, the first included."
        if self.takes_mask:
            sizes["MASK"] = spaces.flags_under()
            lines += ["action_mask: for each value of each discrete entry, whether it is allowed"]
        if history.prev_reward:
            lines += ["reward: the raw one for the last action; anything at the first step"]
        if history.trial_episodes > 1:
            fields += ["int is_start;", "long episodes;"]
            reset += (
                f"\n   Memory lasts for trials of {history.trial_episodes} episodes, so set the "
                "state to {0} before the first call."
            )
        return _template("policy.h.in").format(
            name=self.name,
            macro=macro,
            title=_as_comment(f"{title}. Exported by recurl {__version__}."),
            sizes="\n".join(f"#define {macro}_{key}_SIZE {size}" for key, size in sizes.items()),
            fields=_indented(fields),
            reset=reset,
            arguments=_indented(map(_as_comment, lines), 5),
            step=self._signature(),
        )

    def _source(self, steps: Steps, reference: Reference) -> str:
        code = self.code
        rows, actions, tolerance = self._recorded(steps, reference)
        tests = {"test_inputs": rows, "test_actions": actions, "test_tolerances": tolerance}
        text = _template("policy.c.in").format(
            name=self.name,
            macro=self.macro,
            stem=self.path.stem,
            kernels="\n\n".join(_kernels_for("\n".join(code.step + code.reset))),
            tables="\n\n".join(code.tables),
            reset=_indented(code.reset),
            step=self._signature(),
            body=_indented([f"float work[{code.work_size}];", *code.step]),
            test_tables="\n\n".join(table(name, values) for name, values in tests.items()),
            test_steps=len(rows),
            row_size=rows.shape[1],
            take_row=_indented(self._take_row(), 8),
        )
        return text

    def _main(self) -> str:
        return _template("check.c.in").format(
            name=self.name,
            macro=self.macro,
            stem=self.path.stem,
            row_size=self._reward_column() + 1,
            take_row=_indented(self._take_row(), 8),
        )

    def _signature(self) -> str:
        more = ", const unsigned char *action_mask" * self.takes_mask
        more += ", float reward" * self.policy.history.prev_reward
        own = f"{self.name}_state *state, const float *observation, float *action"
        return f"int {self.name}_step({own}{more})"

    def _rows(self, steps: Steps) -> ndarray:
        """[B, T, N]: 2 at a trial's start and 1 at an episode's; observation; mask; reward."""
        names = [leaf.name for leaf in self.policy.spaces.leaves] + [
            "action_mask"
        ] * self.takes_mask
        arrays = [
            steps.start + steps.first.astype(int),
            *(steps.inputs[name] for name in names),
            steps.reward,
        ]
        flat = [np.reshape(array, (*steps.start.shape, -1)).astype(np.float32) for array in arrays]
        return np.concatenate(flat, 2).swapaxes(0, 1)

    def _reward_column(self) -> int:
        spaces = self.policy.spaces
        observation = sum(math.prod(leaf.shape) for leaf in spaces.leaves)
        return 1 + observation + spaces.flags_under() * self.takes_mask

    def _take_row(self) -> list[str]:
        """The statements that step the policy on one of `_rows`, and set `result`."""
        macro, lines, more = self.macro, [], ""
        if self.policy.history.trial_episodes > 1:
            lines += ["if (row[0] > 1.0f) state->episodes = 0;"]
        lines += [f"if (row[0] > 0.0f) {self.name}_reset(state);"]
        if self.takes_mask:
            lines += [
                f"unsigned char mask[{macro}_MASK_SIZE];",
                f"for (long i = 0; i < {macro}_MASK_SIZE; i++)",
                f"    mask[i] = row[1 + {macro}_OBSERVATION_SIZE + i] > 0.0f;",
            ]
            more = ", mask"
        more += f", row[{self._reward_column()}]" * self.policy.history.prev_reward
        return [*lines, f"const int result = {self.name}_step(state, row + 1, action{more});"]

    def _recorded(self, steps: Steps, reference: Reference) -> tuple[ndarray, ndarray, ndarray]:
        """For the self-test: the first steps of two envs, each up to a choice that is close."""
        rows = self._rows(steps)
        length = max(2, min(_TEST_STEPS, _TEST_FLOATS // rows.shape[2]) // 2)
        is_close, tolerance = reference.is_close.T, reference.tolerance.swapaxes(0, 1).copy()
        tolerance[is_close] = 1e30  # another machine's rounding may choose the other
        taken = np.zeros(is_close.shape, bool)
        taken[:2, :length] = True
        if self.policy.history.prev_action:
            taken &= is_close.cumsum(1) - is_close == 0
        return rows[taken], reference.actions.swapaxes(0, 1)[taken], tolerance[taken]


def _sealed(text: str) -> str:
    return _SEAL.format(zlib.crc32(text.encode())) + text


def _template(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")


def _kernels_for(statements: str) -> list[str]:
    """Just the functions that are called, since compilers warn of the others."""
    needed: list[str] = []
    for function in reversed(_template("kernels.c").strip().split("\n\n")[1:]):
        name = re.findall(r"^static \w+ (\w+)\(", function, re.MULTILINE)[0]
        if re.search(rf"\b{name}\(", "\n".join([statements, *needed])):
            needed.insert(0, function)
    return needed


def _entries(root: str, leaves: list[Leaf], labels: Labels | None) -> list[str]:
    """A line on each run of entries with equal bounds; or on each entry, if those have names."""
    lines, at = [], 0
    for leaf in leaves:
        size, space = math.prod(leaf.shape), leaf.space
        if isinstance(space, Entities):
            lines += _list_entries(f"{root}[{at} to {at + size - 1}]: {leaf.name}", space)
            at += size
            continue
        if isinstance(space, Box):
            low, high = space.low.ravel(), space.high.ravel()
        else:
            counts, low = codes(space)
            high = low + counts - 1
        cuts = 1 + np.flatnonzero((low[1:] != low[:-1]) | (high[1:] != high[:-1]))
        for own in np.split(np.arange(size), size if labels else cuts):
            name, values = labels[at + own[0]] if labels else (leaf.name, ())
            place = f"{at + own[0]}" + f" to {at + own[-1]}" * (len(own) > 1)
            span = f"from {low[own[0]]:g} to {high[own[0]]:g}"
            span = (
                ", ".join(f"{k} = {v}" for k, v in enumerate(values, low[own[0]]))
                if values
                else span
            )
            lines.append(
                f"{root}[{place}]: {name}, {'' if isinstance(space, Box) else 'whole, '}{span}"
            )
        at += size
    return lines


def _list_entries(title: str, space: Entities) -> list[str]:
    most, size = space.shape
    lines, at = [f"{title}, {most} rows of {size}; those after the last element are all 0"], 1
    lines += ["  row[0]: 1"]
    for part, width in zip(space.parts, space.widths, strict=True):
        coding = "" if isinstance(part.space, Box | MultiBinary) else ", one-hot"
        lines += [f"  row[{at}{f' to {at + width - 1}' * (width > 1)}]: {part.name}{coding}"]
        at += width
    return lines


def _as_comment(text: str) -> str:
    """Without what could end a comment, splice a line or form a trigraph."""
    return re.sub(r"[^\w .,:;=%/()\[\]'+-]", "_", text, flags=re.ASCII)


def _indented(lines: Iterable[str], width: int = 4) -> str:
    return textwrap.indent("\n".join(lines), " " * width)


def _run(command: list[str | Path], given: str = "") -> str:
    try:
        done = subprocess.run(
            command, input=given, capture_output=True, text=True, errors="replace"
        )
        problem = (
            f"{done.stderr.strip():.600} (status {done.returncode})" if done.returncode else ""
        )
    except OSError as error:
        problem = str(error)
    if problem:
        raise RecurlError(f"The C export failed its check, so no file was written: {problem}")
    return done.stdout
