"""Columns of a CSV file as people save it, of a Parquet file, or of a DataFrame; read by pandas."""

import csv
import itertools
import os
import re
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray

from recurl.errors import RecurlError, optional, unknown

BOOLEAN = ("false", "true")

_EMPTY = ("", "-", "nan", "na", "n/a", "#n/a", "null", "<na>", "nat")
_FLAGS = dict.fromkeys(("1", "true", "yes", "y", "on", "wahr", "vrai"), 1.0)
_FLAGS |= dict.fromkeys(("0", "false", "no", "n", "off", "falsch", "faux"), 0.0)
_AMOUNT = re.compile(r"\W*\d[\d ]*([.,:/]\d|-\d+-|[%$€£°])|[$€£] ?\d")
# A number with this decimal mark, and the other one between its thousands.
_NUMBER = r"[+-]?(?:(?:[1-9]\d{{0,2}}(?:[{1}]\d{{3}})+|\d+)(?:[{0}]\d*)?|[{0}]\d+)(?:e[+-]?\d+)?"
_NOTATIONS = {".": _NUMBER.format(".", ","), ",": _NUMBER.format(",", ".")}
_MOST_TITLE_LINES, _MOST_CATEGORIES = 200, 256


def folded(text: object) -> str:
    """What is left of a name without its letter case and spare spaces."""
    return " ".join(unicodedata.normalize("NFC", str(text)).lower().split())


class Cells:
    """The columns `names`, without empty rows. Every error names the row and the column."""

    def __init__(self, source: Any, names: Sequence[str]) -> None:
        self._pandas = pandas = optional("pandas", "tables")
        self.source, self._first_row = "the DataFrame", 0
        if isinstance(source, str | os.PathLike):
            path = Path(source).expanduser()
            self.source = str(source)
            try:
                frame = self._read(path, names)
            except (OSError, ValueError, csv.Error) as error:
                if isinstance(error, RecurlError):
                    raise
                cause = getattr(error, "strerror", None) or str(error).strip()
                raise RecurlError(f"Cannot read {source}: {cause}.") from error
        elif isinstance(source, pandas.DataFrame):
            frame = self._chosen(source, names)
        else:
            raise RecurlError(
                f"A table is a CSV file, a Parquet file or a pandas DataFrame, not {source!r:.80}."
            )
        self._columns = {name: self._tidied(frame[name]) for name in names}
        # Files that were joined repeat their header.
        columns = self._columns.items()
        is_blank = np.all([c.isna() | c.isin([folded(name)]) for name, c in columns], 0)
        self._columns = {name: column[~is_blank] for name, column in self._columns.items()}
        self.rows: ndarray = frame.index.to_numpy()[~is_blank] + self._first_row
        """As a spreadsheet numbers them; those of a DataFrame or a Parquet file count from 0."""
        if not len(self.rows):
            raise RecurlError(f"There is no row of data in {self.source}.")

    def error(self, index: int, name: str, problem: str) -> RecurlError:
        return RecurlError(f"In {self.source}, row {self.rows[index]}, column {name!r}: {problem}.")

    def require(self, is_right: ndarray, name: str, problem: str) -> None:
        """`problem` may show the first wrong cell as {cell}."""
        if not is_right.all():
            cell = self._columns[name].iloc[index := int(is_right.argmin())]
            shown = f"{cell!r:.60}" if isinstance(cell, str) else str(cell)
            raise self.error(index, name, problem.replace("{cell}", shown))

    def is_empty(self, name: str) -> ndarray:
        return self._columns[name].isna().to_numpy()

    def has_order(self, name: str) -> bool:
        """Whether the column declares its categories."""
        return self._columns[name].dtype == "category"

    def values(self, name: str) -> tuple[ndarray, tuple[str, ...]]:
        """Numbers, with NaN for an empty cell; and if they are codes, the category of each."""
        column = self._columns[name]
        if column.dtype == "category":
            codes = column.cat.codes.to_numpy()
            return np.where(codes < 0, np.nan, codes), tuple(map(folded, column.cat.categories))
        if column.dtype.kind == "b":
            return column.to_numpy(float, na_value=np.nan), BOOLEAN
        if column.dtype.kind in "mMc":
            raise self.error(0, name, "a time or a complex number cannot be read as a number")
        numbers = self._numbers(name)
        is_text = np.isnan(numbers) & ~self.is_empty(name)
        if not is_text.any():
            return numbers, ()
        codes, labels = self._pandas.factorize(column, sort=True)
        if all(label in _FLAGS for label in labels):
            return np.array([*map(_FLAGS.get, labels), np.nan])[codes], BOOLEAN
        # Amounts with a unit, or with a slip among them, must not pass for categories.
        are_amounts = len(labels) > 16 and all(re.match(r"\W*\d", label) for label in labels)
        are_amounts |= len(labels) > _MOST_CATEGORIES or any(map(_AMOUNT.match, labels))
        if are_amounts or not np.isnan(numbers).all():
            hint = "Write plain numbers; for categories, pass a DataFrame with that dtype"
            self.require(~is_text, name, f"{{cell}} is not a number. {hint}")
        return np.where(codes < 0, np.nan, codes), tuple(labels)

    def groups(self, name: str) -> ndarray:
        """A code for each distinct cell, in their natural order whatever that of the rows."""
        codes, labels = self._pandas.factorize(self._columns[name], sort=True)
        numbers = self._pandas.to_numeric(np.asarray(labels, str), errors="coerce")
        return np.argsort(np.argsort(numbers, kind="stable"))[codes]

    def times(self, name: str) -> list[ndarray]:
        """Numbers or seconds. There are two readings if day and month could be swapped."""
        pandas, column = self._pandas, self._columns[name]
        if column.dtype == "category":
            column = self._columns[name] = self._tidied(column.astype(str))
        if column.dtype.kind not in "mM":
            is_date = column.head(1).astype(str).str.fullmatch(r"\d+\.\d+\.\d+").all()
            if not is_date and not np.isnan((numbers := self._numbers(name))[0]):
                self.require(np.isfinite(numbers), name, "{cell} is not a number, as others are")
                return [numbers]
        readings = [column] if column.dtype.kind in "mM" else self._dates(column.str.upper())
        known = [reading.notna().to_numpy() for reading in readings]
        self.require(max(known, key=np.sum), name, "{cell} is no time or date like the others")
        whole = (x for x, is_known in zip(readings, known, strict=True) if is_known.all())
        return [((x - x.min()) / pandas.Timedelta(seconds=1)).to_numpy(float) for x in whole]

    def _dates(self, column: Any) -> list[Any]:
        pandas, first = self._pandas, column.iloc[0]
        if re.fullmatch(r"\d+:\d\d(:\d\d([.,]\d+)?)?", first):
            column = column.str.replace(",", ".") + ":00" * (first.count(":") == 1)
            return [pandas.to_timedelta(column, errors="coerce")]
        with warnings.catch_warnings(action="ignore"):  # of the very doubt that is settled here
            if first[:4].isdigit():
                is_iso = re.fullmatch(r"\d{4}-\d\d-\d\d([T ]\d\d:[^M]*)?", first)
                forms = [("ISO8601" if is_iso else "mixed", False)]
            else:
                guess = pandas.tseries.api.guess_datetime_format
                forms = [(guess(first, order) or "mixed", order) for order in (False, True)]
            return [
                pandas.to_datetime(column, format=form, dayfirst=order, utc=True, errors="coerce")
                for form, order in forms
            ]

    def _numbers(self, name: str) -> ndarray:
        """NaN where a cell is none. 1.234 and 1,234 are read as the table's other cells suggest."""
        column = self._columns[name]
        if column.dtype.kind in "biuf":
            return column.to_numpy(float, na_value=np.nan)
        text = column.fillna("").str.replace(r"[ '](\d{3})\b", r"\1", regex=True)
        text = text.str.replace("\u2212", "-")
        fits = {mark: text.str.fullmatch(form).to_numpy(bool) for mark, form in _NOTATIONS.items()}
        is_number = fits["."] | fits[","]
        marks = {mark for mark, fit in fits.items() if (fit == is_number).all()}
        if not marks:
            usual = max(fits.values(), key=np.sum)
            self.require(usual == is_number, name, "{cell} has another decimal mark than others")
        if len(marks) == 2:
            has_comma = text.str.contains(",", regex=False).to_numpy(bool) & is_number
            marks = self._decimal_marks() or (marks if has_comma.any() else {"."})
        if len(marks) == 2:
            is_clear = ~(text.str.contains("[.,]").to_numpy(bool) & is_number)
            problem = "{cell} may have decimals or thousands. Save it with decimal points alone"
            self.require(is_clear, name, problem)
        mark = marks.pop()
        text = text[is_number].str.replace(".,".replace(mark, ""), "").str.replace(mark, ".")
        numbers = np.full(len(column), np.nan)
        numbers[is_number] = text.astype(float)
        return numbers

    def _decimal_marks(self) -> set[str]:
        """Those that some cell has beyond doubt."""
        marks = set()
        for column in self._columns.values():
            text = column.dropna().head(10_000).astype(str)
            point, comma = (text.str.fullmatch(form) for form in _NOTATIONS.values())
            marks |= {m for m, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()}
        return marks

    def _tidied(self, column: Any) -> Any:
        """Text is folded, and its signs for nothing become empty cells."""
        if column.dtype.kind in "biufmMc" or column.dtype == "category":
            return column
        text = column.astype("string").fillna("")
        if len(untidy := np.flatnonzero(~text.str.fullmatch("[-+.,:0-9e]*").to_numpy(bool))):
            codes, distinct = self._pandas.factorize(text.iloc[untidy])
            text.iloc[untidy] = np.array([*map(folded, distinct)], object)[codes]
        return text.mask(text.isin(_EMPTY))

    def _read(self, path: Path, names: Sequence[str]) -> Any:
        with path.open("rb") as file:
            magic = file.read(4)
        if magic == b"PAR1":
            optional("pyarrow", "tables")
            return self._chosen(self._pandas.read_parquet(path), names)
        detect = optional("charset_normalizer", "tables").from_path
        found = detect(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1)
        found = min(
            found, key=lambda match: "utf_8" not in match.could_be_from_charset, default=None
        )
        if (
            found is None
            or magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
            or magic[:2] == b"\x1f\x8b"
        ):
            raise ValueError("it is neither text nor Parquet. Save it as CSV, or pass a DataFrame")
        encoding = "utf-8-sig" if "utf_8" in found.could_be_from_charset else found.encoding
        skipped, delimiter, header = _header(path, encoding, names)
        places, self._first_row = self._places(header, names), skipped + 1
        options = {"dtype": str, "keep_default_na": False, "skip_blank_lines": False}
        chunks, spare = [], len(header)
        with self._pandas.read_csv(
            path,
            sep=delimiter,
            encoding=encoding,
            skiprows=skipped,
            names=range(spare + 1),
            skipinitialspace=True,
            chunksize=100_000,
            **options,
        ) as reader:
            for chunk in reader:
                if len(long := chunk.index[chunk[spare].fillna("").str.strip() != ""]):
                    raise ValueError(f"row {long[0] + skipped + 1} has more cells than the header")
                chunks.append(chunk[places].set_axis(names, axis=1))
        return self._pandas.concat(chunks).iloc[1:]

    def _chosen(self, frame: Any, names: Sequence[str]) -> Any:
        indexed = [key for key in frame.index.names if key is not None and key not in frame.columns]
        frame = frame.reset_index(indexed) if indexed else frame
        chosen = frame.iloc[:, self._places(list(frame.columns), names)]
        return chosen.set_axis(names, axis=1).reset_index(drop=True)

    def _places(self, header: list[Any], names: Sequence[str]) -> list[int]:
        places = []
        for name in names:
            found = [i for i, cell in enumerate(header) if str(cell).strip() == name]
            found = found or [i for i, cell in enumerate(header) if folded(cell) == folded(name)]
            if not found:
                raise RecurlError(f"In {self.source}: {unknown('column', name, map(str, header))}")
            if len(found) > 1:
                raise RecurlError(f"In {self.source}, {len(found)} columns are named {name!r}.")
            places += found
        return places


def _header(path: Path, encoding: str, names: Sequence[str]) -> tuple[int, str, list[str]]:
    """The row and delimiter that show most of the `names`: the rows above, it, and the cells."""
    wanted, candidates = set(map(folded, names)), []
    for delimiter in ",;\t|":
        with path.open(encoding=encoding, newline="") as file:
            lines = itertools.islice(file, _MOST_TITLE_LINES)
            rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            candidates += [(at, delimiter, row) for at, row in enumerate(rows)]
    return max(
        candidates,
        key=lambda c: (len(wanted.intersection(map(folded, c[2]))), len(c[2]) > 1, -c[0]),
        default=(0, ",", []),
    )
