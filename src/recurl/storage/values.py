"""Users' values, such as an env's arguments, as trees that can be saved. Nothing is pickled.

`freeze` gives `[kind, *parts]`, and `thaw` builds only the kinds that are listed here.
"""

import datetime
import io
import json
import sys
import zlib
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

_MAX_DEPTH = 20
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_TIMES = {kind.__name__: kind for kind in (datetime.date, datetime.datetime, datetime.time)}
_LONGEST_SHOWN = 1000  # characters


def is_plain(value: object, depth: int = _MAX_DEPTH) -> bool:
    """Whether it is made of text, numbers, None, lists, tuples and dicts."""
    if isinstance(value, dict):
        has_tuples = any(isinstance(key, tuple) for key in value)
        return not has_tuples and is_plain([*value, *value.values()], depth)
    if isinstance(value, list | tuple):
        return depth > 0 and all(is_plain(item, depth - 1) for item in value)
    return value is None or isinstance(value, str | int | float)


def freeze(value: Any) -> list[Any] | None:
    """The tree from which `thaw` makes an equal value; None if there is none."""
    try:
        return _freeze(value, _MAX_DEPTH)
    except (TypeError, ValueError):
        return None


def thaw(frozen: list[Any]) -> Any:
    kind, *parts = frozen
    if kind == "plain":
        return parts[0]
    if kind == "npy":
        return np.load(io.BytesIO(parts[0].tobytes()), allow_pickle=False)
    return _BUILDERS[kind](*map(thaw, parts))


def shown(value: Any) -> Any:
    """`value` for a config file. What JSON cannot say briefly is described under "$python"."""
    if is_plain(value) and len(json.dumps(value, indent=2)) <= _LONGEST_SHOWN:
        return json.loads(json.dumps(value))
    if isinstance(value, np.generic) and is_plain(value.item()):
        return value.item()
    name = getattr(value, "__name__", None) or type(value).__name__
    if (frozen := freeze(value)) is None:
        return {"$python": str(name)}
    return {"$python": f"{name} #{_checksum(frozen):08x}"}


def _freeze(value: Any, depth: int) -> list[Any]:
    if depth < 0:
        raise ValueError("it is nested too deeply")
    if isinstance(value, np.generic):
        return ["scalar", _freeze(np.asarray(value), depth)]
    if value is None or type(value) in (str, int, float, bool):
        return ["plain", value]
    if type(value) in (np.ndarray, np.memmap) and value.dtype != object:
        np.save(file := io.BytesIO(), value, allow_pickle=False)
        return ["npy", np.frombuffer(file.getbuffer(), np.uint8)]
    kind, *parts = _taken_apart(value)
    frozen = [kind, *(_freeze(part, depth - 1) for part in parts)]
    if kind in ("frame", "series") and not (again := thaw(frozen)).equals(value):
        raise ValueError(f"it would come back as {again!r:.80}")
    return frozen


def _taken_apart(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    if kind in _SEQUENCES.values():
        return kind.__name__, *(sorted(value, key=repr) if kind in (set, frozenset) else value)
    if kind is dict:
        return "dict", *value.items()
    if kind in (range, slice):
        return kind.__name__, value.start, value.stop, value.step
    if kind is bytes:
        return "bytes", np.frombuffer(value, np.uint8)
    if isinstance(value, PurePath):
        return "path", str(value)
    if kind in _TIMES.values() and getattr(value, "tzinfo", None) in (None, datetime.UTC):
        return kind.__name__, value.isoformat()
    if kind is datetime.timedelta:
        return "timedelta", value.days, value.seconds, value.microseconds
    if kind is np.ndarray:
        return "objects", value.shape, *value.flat
    if kind is torch.Tensor:
        return "tensor", value.numpy()
    return _pandas_apart(value)


def _pandas_apart(value: Any) -> tuple[Any, ...]:
    pandas, kind = sys.modules.get("pandas"), type(value)
    if pandas is None:
        raise TypeError(kind)
    if kind is pandas.DataFrame:
        return "frame", value.index, value.columns, *(_column(c) for _, c in value.items())
    if kind is pandas.Series:
        return "series", value.index, value.name, _column(value)
    if kind is pandas.Timestamp:
        return "first", pandas.DatetimeIndex([value])
    if kind is pandas.Timedelta:
        return "first", pandas.TimedeltaIndex([value])
    if kind is pandas.RangeIndex:
        return "range_index", range(value.start, value.stop, value.step), value.name
    if kind is pandas.MultiIndex:
        return "multi_index", *map(value.get_level_values, range(value.nlevels))
    if isinstance(value, pandas.Index):
        return "index", _column(value), value.name, getattr(value, "freqstr", None)
    raise TypeError(kind)


def _column(values: Any) -> tuple[Any, ...]:
    """A Series or Index as an array, and what turns that into its dtype."""
    dtype, array = values.dtype, values.array
    if isinstance(dtype, np.dtype):
        return "dtype", values.to_numpy(), str(dtype)
    if hasattr(dtype, "categories"):
        return "categories", array.codes, dtype.categories, dtype.ordered
    if hasattr(dtype, "tz"):
        return "zone", array.tz_convert(None).to_numpy(), str(dtype.tz)
    return "dtype", values.to_numpy(object, na_value=None), str(dtype)


def _series(column: tuple[Any, ...]) -> Any:
    pandas, (how, array, *details) = _pandas(), column
    if how == "categories":
        return pandas.Series(pandas.Categorical.from_codes(array, *details))
    if how == "zone":
        if "/" in details[0] and details[0].startswith("dateutil"):  # that would open a file
            raise ValueError(details[0])
        return pandas.Series(array).dt.tz_localize("UTC").dt.tz_convert(details[0])
    return pandas.Series(array, dtype=details[0])


def _frame(index: Any, names: Any, *columns: tuple[Any, ...]) -> Any:
    frame = _pandas().DataFrame(dict(enumerate(map(_series, columns))), range(len(index)))
    return frame.set_axis(index).set_axis(names, axis=1)


def _index(column: tuple[Any, ...], name: Any, frequency: str | None) -> Any:
    series = _series(column)
    index = _pandas().Index(series, series.dtype).rename(name)
    return type(index)(index, freq=frequency) if frequency else index


def _pandas() -> Any:
    import pandas

    return pandas


def _checksum(frozen: Any, so_far: int = 0) -> int:
    if not isinstance(frozen, list):
        is_array = isinstance(frozen, np.ndarray)
        return zlib.crc32(frozen if is_array else repr(frozen).encode(), so_far)
    for part in frozen:
        so_far = _checksum(part, so_far)
    return so_far


_BUILDERS: dict[str, Callable[..., Any]] = {
    **{name: lambda *items, kind=kind: kind(items) for name, kind in _SEQUENCES.items()},
    **{name: kind.fromisoformat for name, kind in _TIMES.items()},
    "dict": lambda *items: dict(items),
    "range": range,
    "slice": slice,
    "bytes": np.ndarray.tobytes,
    "path": Path,
    "timedelta": datetime.timedelta,
    "scalar": lambda array: array[()],
    "objects": lambda shape, *items: np.fromiter(items, object, len(items)).reshape(shape),
    "tensor": torch.from_numpy,
    "frame": _frame,
    "series": lambda index, name, column: _series(column).set_axis(index).rename(name),
    "first": lambda index: index[0],
    "index": _index,
    "range_index": lambda rows, name: _pandas().RangeIndex(rows, name=name),
    "multi_index": lambda *levels: _pandas().MultiIndex.from_arrays(levels),
}
