"""Delimited text, as programs and people save it."""

import gzip
import io
import itertools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..catalog.tables import distinct
from ..errors import InputError
from .header import COMMENT, LINES_INSPECTED, MISSING, NUMERAL, PLAIN, Header, filled, find_header, is_row, split

_COMMA_NUMBER = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_BLANK = re.compile(r'\n[ \t,;|"]*(?=\n)')
_EXACTLY = {} if tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1) else {"float_precision": "round_trip"}


class Text(NamedTuple):
    """A table, and the comment lines around it."""

    columns: dict[str, pd.Series | np.ndarray]
    comments: list[str]


def read_text(path: Path, label_column: str | None = None) -> Text:
    """Read a table under its header, whatever lies above that. ``label_column`` is kept as text."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            text = _BLANK.sub("", f"\n{file.read()}\n")
    except UnicodeDecodeError as error:
        raise InputError(
            "it is not UTF-8 text. Save it as UTF-8, or give it the extension of its real format."
        ) from error
    header = find_header(text)
    comments = list(COMMENT.finditer(text)) if "#" in text or "%" in text else []
    names, among_rows = header.names, [comment[1] for comment in comments if comment.start() >= header.end]
    distinct(filter(None, names), "column")
    labels = [i for i, name in enumerate(names) if name and name.casefold() == (label_column or "").casefold()]
    frame = _parse(COMMENT.sub("", text[header.end :]) if among_rows else text[header.end :], header, labels)
    for comment in among_rows:
        _refuse_if_a_row(comment, header, starts_with_text=frame[0].dtype.kind == "O")
    columns = {name: frame[i] if i in labels else as_numbers(name, frame[i]) for i, name in enumerate(names) if name}
    return Text(columns, [comment[1] for comment in comments])


def as_numbers(name: str, column: pd.Series) -> np.ndarray:
    """A column's values, with an error if a stray entry has turned numbers into text."""
    if column.dtype.kind == "O":
        text = column.dropna().astype(str).str.strip()
        if text.head(1000).str.fullmatch(NUMERAL.pattern).mean() > 0.5:
            strays = text[pd.to_numeric(text, errors="coerce").isna()]
            if strays.empty:
                return pd.to_numeric(column).to_numpy()
            row, value = min(strays.items(), key=lambda stray: bool(_COMMA_NUMBER.fullmatch(stray[1])))
            raise InputError(
                f"column {name!r} holds {value!r} in data row {row + 1}, which is not a plain number. Mend it."
            )
    return column.to_numpy()


def _parse(rows: str, header: Header, labels: list[int]) -> pd.DataFrame:
    separator, names, _ = header
    first_rows = [split(x[1], separator) for x in itertools.islice(PLAIN.finditer(rows), LINES_INSPECTED)]
    width, needed = max(len(names), len(first_rows[0])), filled(names)
    try:
        frame = pd.read_csv(
            io.BytesIO(rows.encode()),
            sep=r"\s+" if separator == " " else separator,
            names=range(width),
            decimal=_decimal_mark([field for row in first_rows for field in row]),
            dtype=dict.fromkeys(labels, str),
            na_values={i: MISSING for i in range(width) if i not in labels},
            keep_default_na=False,
            skipinitialspace=True,
            **_EXACTLY,
        )
    except pd.errors.ParserError as error:
        raise InputError(
            f"its rows do not all fit the header. Counting the header as line 1: {error}".strip()
        ) from error
    if frame.iloc[:, len(names) :].notna().any(axis=None):
        raise InputError(f"some rows have more values than the header has names ({len(names)}).")
    # pandas fills a short row with NaN, and cannot know which of its values is the missing one.
    last = frame[needed - 1]
    for line in PLAIN.findall(rows) if (last.isna() | (last == "")).any() else ():
        if len(split(line, separator)) < needed:
            raise InputError(f"the line {line[:60]!r} has too few values. It is cut short, or is no row of the table.")
    return frame


def _refuse_if_a_row(comment: str, header: Header, starts_with_text: bool) -> None:
    """A row can start like a comment: with ``#N/A``, or with an event called ``# 2``."""
    fields = split(comment, header.separator)
    is_glued = re.match(r"[#%]\w", fields[0])
    if len(fields) == len(header.names) and (is_glued or (starts_with_text and fields[0][1:] and is_row(fields))):
        raise InputError(f"the line {comment[:60]!r} could be a comment or a row. Delete it, or mend its first value.")


def _decimal_mark(fields: list[str]) -> str:
    with_comma = list(filter(_COMMA_NUMBER.fullmatch, fields))
    if with_comma and all(map(_MAYBE_THOUSANDS.fullmatch, with_comma)):
        raise InputError(
            f"the comma in {with_comma[0]!r} could mark decimals or thousands. Save it with decimal points only."
        )
    return "," if with_comma else "."
