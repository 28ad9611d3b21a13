"""Delimited text, as programs and people save it."""

import csv
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..catalog.tables import Table, distinct
from ..errors import InputError

_SEPARATORS = ("\t", ";", "|", ",", " ", "\x1f")  # The last never occurs: it stands for a single column.
_NUMBER = re.compile(r"[-+−]?(\d[\d.,]*|[.,]\d+)([eEdD][-+]?\d+)?")
_COMMA_NUMBER = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_MAYBE_A_VALUE = re.compile(r'"?#\w')  # Such as #N/A, or an event called #1.
_UNIT = re.compile(r"[\[(].*[\])]|-")
_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "-nan", "NULL", "null", "None"]
_LINES_INSPECTED = 60
_EXACTLY = {} if tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1) else {"float_precision": "round_trip"}
Pattern = tuple[bool, ...]
"""Which fields of a line are numbers."""


class Text(NamedTuple):
    """A table, and the comment lines around it."""

    table: Table
    comments: list[str]


def read_text(path: Path, label_column: str | None = None) -> Text:
    """Read a table under its header, whatever lies above that. ``label_column`` is kept as text."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            lines = [line.rstrip("\n") for line in file if line.strip(' \t\n,;|"')]
    except UnicodeDecodeError as error:
        raise InputError(
            "it is not UTF-8 text. Save it as UTF-8, or give it the extension of its real format."
        ) from error
    is_comment = [line.lstrip(' \t"').startswith(("#", "%")) for line in lines]
    plain = [i for i, comment in enumerate(is_comment) if not comment]
    found = next(filter(None, (_header(lines, plain, separator) for separator in _SEPARATORS)), None)
    if found is None:
        raise InputError("it has no header with rows of numbers under it. The header needs one name for each column.")
    separator, names, first = found
    rows = [lines[i] for i in plain if i >= first]
    for line in (lines[i] for i in range(first, len(lines)) if is_comment[i]):
        if _MAYBE_A_VALUE.match(line) and len(_split(line, separator)) == len(names):
            raise InputError(
                f"the line {line[:60]!r} could be a comment or a row. Mend it, or put a space after the #."
            )
    if len(_split(rows[-1], separator)) < len([name for name in names if name]):
        raise InputError(
            f"its last line, {rows[-1][:60]!r}, has too few values. The file is cut short, or has a footer."
        )
    distinct(filter(None, names), "column")
    labels = [i for i, name in enumerate(names) if name.casefold() == (label_column or "").casefold() != ""]
    try:
        frame = pd.read_csv(
            io.StringIO("\n".join(rows)),
            sep=r"\s+" if separator == " " else separator,
            names=range(len(names)),
            decimal=_decimal_mark([x for row in rows[:_LINES_INSPECTED] for x in _split(row, separator)]),
            converters=dict.fromkeys(labels, str.strip),
            na_values={i: _MISSING for i in range(len(names)) if i not in labels},
            keep_default_na=False,
            skipinitialspace=True,
            low_memory=False,
            **_EXACTLY,
        )
    except pd.errors.ParserError as error:
        raise InputError(
            f"its rows do not all fit the header. Counting from the first row of data: {error}".strip()
        ) from error
    if not isinstance(frame.index, pd.RangeIndex):
        raise InputError(f"its first row has more values than the header has names ({len(names)}).")
    table = {
        name: frame[i].to_numpy() if i in labels else _numbers(name, frame[i]) for i, name in enumerate(names) if name
    }
    return Text(table, [line for line, comment in zip(lines, is_comment, strict=True) if comment])


def _split(line: str, separator: str) -> list[str]:
    line = " ".join(line.split()) if separator == " " else line
    return [field.strip() for field in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _header(lines: list[str], plain: list[int], separator: str) -> tuple[str, list[str], int] | None:
    """The separator, the names and the first row of data, if this separator makes a table of the lines."""
    inspected = plain[:_LINES_INSPECTED]
    fields = {i: _split(lines[i], separator) for i in inspected}
    patterns = {i: pattern for i, row in fields.items() if any(pattern := _pattern(row))}
    usual = max(reversed(patterns.values()), key=list(patterns.values()).count, default=())
    if len(usual) < (1 if separator == _SEPARATORS[-1] else 2):
        return None
    ends_in_separator = not any(fields[i][-1] for i in patterns)
    for first in _possible_first_rows(patterns, usual):
        for i in _possible_headers(inspected, first):
            names = _names_at(lines, i, separator)
            if ends_in_separator and len(names) < len(usual):
                names.append("")
            if _names_fit(names, len(usual)):
                return separator, names, i + 1
    return None


def _pattern(fields: list[str]) -> Pattern:
    return tuple(bool(_NUMBER.fullmatch(field)) for field in fields)


def _possible_first_rows(patterns: dict[int, Pattern], usual: Pattern) -> Iterator[int]:
    """The rows of the usual width, down to the first with the usual pattern. A title may pass for an unusual row."""
    for i, pattern in patterns.items():
        if len(pattern) == len(usual):
            yield i
        if pattern == usual:
            return


def _possible_headers(plain: list[int], first: int) -> list[int]:
    """The plain line above the first row of data, and then the comments between the two, from the bottom up."""
    above = max((i for i in plain if i < first), default=-1)
    comments = list(range(first - 1, above, -1))
    return [above, *comments] if above >= 0 else comments


def _names_at(lines: list[str], i: int, separator: str) -> list[str]:
    """The fields of a line or, if it is a row of units, those of the line above."""
    names = _split(lines[i].lstrip("#% "), separator)
    if i > 0 and any(map(_UNIT.fullmatch, names)):
        return _split(lines[i - 1].lstrip("#% "), separator)
    return names


def _names_fit(names: list[str], width: int) -> bool:
    """Whether there is a field for each column, only blanks beyond those, and no number among them."""
    return len(names) >= width and not any(names[width:]) and not any(_pattern(names))


def _decimal_mark(fields: list[str]) -> str:
    with_comma = list(filter(_COMMA_NUMBER.fullmatch, fields))
    if with_comma and all(map(_MAYBE_THOUSANDS.fullmatch, with_comma)):
        raise InputError(
            f"the comma in {with_comma[0]!r} could mark decimals or thousands. Save it with decimal points only."
        )
    return "," if with_comma else "."


def _numbers(name: str, column: pd.Series) -> np.ndarray:
    """A column's values, with an error if a stray entry has turned numbers into text."""
    if column.dtype.kind == "O":
        text = column.dropna().astype(str).str.strip()
        if text.str.fullmatch(_NUMBER.pattern).mean() > 0.5:
            strays = text[pd.to_numeric(text, errors="coerce").isna()]
            if strays.empty:
                return pd.to_numeric(column).to_numpy()
            row, value = min(strays.items(), key=lambda stray: bool(_NUMBER.fullmatch(stray[1])))
            raise InputError(
                f"column {name!r} holds {value!r} in data row {row + 1}, which is not a plain number. Mend it."
            )
    return column.to_numpy()
