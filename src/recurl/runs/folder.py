"""Where things are in a run's folder, and who may write there. No torch is imported."""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from itertools import count, takewhile
from pathlib import Path

from recurl.errors import RecurlError
from recurl.storage.files import rename, writing
from recurl.storage.locks import exclusive

CONFIG = "config.json"
ENV_MADE = "env_made"  # the key in there that tells apart envs which have no id
PINNED = "pinned"  # in a study: the defaults that it began with, if those were others
VERSIONS = "versions.json"
CHANGES = "changes.json"
METRICS = "metrics.jsonl"
METRICS_CSV = "metrics.csv"
EVENTS = "tensorboard"
BEST = "best"
CHECKPOINTS = "checkpoints"
LOCK = ".lock"
STUDY = "study.json"
BEST_CONFIG = "best.json"
STUDY_RUNS = "runs"

_CHECKPOINT = re.compile(r"(\d+)-step-(\d+)", re.ASCII)


def checkpoints(run: Path) -> list[Path]:
    """The checkpoints that were written to the end, newest first."""
    found = [path for path in (run / CHECKPOINTS).glob("*") if _CHECKPOINT.fullmatch(path.name)]
    return sorted(found, key=_serial, reverse=True)


def seeds(path: Path) -> list[Path]:
    """The runs that `--seeds` put under `path`."""
    found = [run for run in path.glob("seed-*") if checkpoints(run)]
    return sorted(found, key=lambda run: (len(run.name), run.name))


def is_study(path: Path) -> bool:
    return os.path.isfile(path / STUDY)


def runs_in(path: Path) -> list[Path]:
    """`path` if it is a run; otherwise the runs, and the folders of seeds, that it holds."""
    if checkpoints(path):
        return [path]
    children = sorted(child for child in path.glob("*") if not child.name.endswith(".partial"))
    found = seeds(path) or [r for c in children for r in ([c] if checkpoints(c) else seeds(c))]
    if not found:
        raise missing(path, "run")
    return found


def require_run(path: Path) -> None:
    if not checkpoints(path):
        raise missing(path, "run")


def missing(path: Path, what: str) -> RecurlError:
    if runs := seeds(path):
        return RecurlError(f"{path} holds a run for each seed. Name one, such as {runs[0]}.")
    if is_study(path):
        return RecurlError(f"{path} holds a study. Its best runs are in {path / STUDY_RUNS}.")
    if path.is_file():
        return RecurlError(f"{path} is a file. Name the folder of a {what} that recurl wrote.")
    if not path.is_dir():
        return RecurlError(f"There is no folder {path}. Name the folder of a {what}.")
    return RecurlError(f"{path} holds no {what}. `recurl train ENV --out RUN` makes one.")


def steps_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


@contextlib.contextmanager
def new_checkpoint(run: Path, steps: int, kept: int = 2) -> Iterator[Path]:
    """A folder to fill. It takes its name when it is whole; only then do older ones go."""
    older = checkpoints(run)
    path = run / CHECKPOINTS / f"{_serial(older[0]) + 1 if older else 0:06}-step-{steps}"
    for leftover in path.parent.glob("*.partial"):
        shutil.rmtree(leftover, ignore_errors=True)
    with _staged(path, path.with_name(f"{path.name}.partial")) as partial:
        yield partial
    for stale in older[kept - 1 :]:
        doomed = stale.with_name(f"{stale.name}.partial")  # so that no reader finds half of it
        with contextlib.suppress(OSError):
            shutil.rmtree(stale.replace(doomed))


def tidy(run: Path, whole: Path) -> None:
    """Drops half-written files, and sets aside the damaged checkpoints newer than `whole`."""
    with writing(run):
        for name in CONFIG, VERSIONS, CHANGES, METRICS, METRICS_CSV, f"{BEST}/agent*":
            for leftover in run.glob(f"{name}.*.partial"):
                leftover.unlink()
        for damaged in takewhile(lambda path: path != whole, checkpoints(run)):
            aside = damaged.with_name(f"{damaged.name}.damaged")
            shutil.rmtree(aside, ignore_errors=True)
            rename(damaged, aside)


def require_free(run: Path) -> None:
    """An error unless a new run may go to `run`: nothing is there, or an empty folder."""
    try:
        os.fsencode(run)
    except UnicodeError:
        raise RecurlError(f"This locale cannot spell {run}. Choose another --out.") from None
    with writing(run):
        if checkpoints(run) or seeds(run) or is_study(run):
            raise RecurlError(
                f"{run} already holds a {'study' if is_study(run) else 'run'}. Carry on with "
                "`recurl resume`, or choose another --out."
            )
        if run.exists() and (not run.is_dir() or not all(map(_is_leftover, run.iterdir()))):
            raise RecurlError(f"{run} exists and is not an empty folder. Choose another --out.")


@contextlib.contextmanager
def new_run(run: Path) -> Iterator[Path]:
    """A folder to put the first checkpoint in. A new `run` appears only with that inside."""
    require_free(run)
    if run.exists():
        with locked(run):
            require_free(run)
            try:
                yield run
            except BaseException:
                with contextlib.suppress(OSError):
                    (run / LOCK).unlink()  # so that an empty folder stays empty
                raise
    else:
        run = run.resolve()
        with _staged(run, run.with_name(f".recurl-{secrets.token_hex(6)}.partial")) as partial:
            yield partial
            require_free(run)  # another may have been quicker


@contextlib.contextmanager
def numbered(stem: Path) -> Iterator[Path]:
    """The first of `stem`-1, `stem`-2... that nobody has. It goes again if it is left empty."""
    had_parent = stem.parent.exists()
    with writing(stem.parent):
        stem.parent.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            with contextlib.suppress(FileExistsError):
                (path := stem.with_name(f"{stem.name}-{number}")).mkdir(parents=True)
                break
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):
            path.rmdir()
            if not had_parent:
                stem.parent.rmdir()


def discard_if_untrained(path: Path, *, keep_folder: bool) -> None:
    """Undoes `new_run` after a failure, so that the mended command finds its place free.

    A run, or all runs of a folder of seeds, stay if any has trained or is in use.
    """
    runs = seeds(path) or [path]
    with contextlib.suppress(OSError, RecurlError):
        with contextlib.ExitStack() as locks:
            for run in runs:
                locks.enter_context(locked(run))
            if any(map(_has_trained, runs)):
                return
            for run in runs:
                for name in CONFIG, VERSIONS, METRICS, METRICS_CSV:
                    (run / name).unlink(missing_ok=True)
                for name in EVENTS, CHECKPOINTS:
                    shutil.rmtree(run / name, ignore_errors=True)
        for run in runs:
            (run / LOCK).unlink()
            if run != path:
                run.rmdir()
        (path / LOCK).unlink(missing_ok=True)
        if not keep_folder:
            path.rmdir()


@contextlib.contextmanager
def locked(run: Path) -> Iterator[None]:
    """Makes this thread the run's only writer."""
    with contextlib.ExitStack() as held:
        with writing(run):
            is_ours = held.enter_context(exclusive(run / LOCK, wait=False))
        if not is_ours:
            raise RecurlError(
                f"Another process is training in {run}, or another thread. "
                "Wait for it to end, or stop it."
            )
        yield


@contextlib.contextmanager
def _staged(path: Path, partial: Path) -> Iterator[Path]:
    new_parents = [parent for parent in path.parents if not os.path.exists(parent)]
    try:
        with writing(path):
            partial.mkdir(parents=True, exist_ok=True)
            yield partial
            rename(partial, path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        for parent in new_parents:
            with contextlib.suppress(OSError):  # it stays if anything is in it
                parent.rmdir()


def _has_trained(run: Path) -> bool:
    has_rows = (run / METRICS).exists() and (run / METRICS).stat().st_size > 0
    return has_rows or any(map(steps_of, checkpoints(run)))


def _is_leftover(path: Path) -> bool:
    """Whether a start that was killed before its first checkpoint left this."""
    if path.name == CHECKPOINTS and path.is_dir():
        return all(child.suffix == ".partial" for child in path.iterdir())
    return path.name == LOCK


def _serial(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[0])
