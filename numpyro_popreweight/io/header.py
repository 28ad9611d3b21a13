"""Finding the header of delimited text.

The rows begin at the first line that holds a number, as the next one does. The header is the line above, or else a
comment above, that has a name for each value and no number. The separator is the first under which there is one.
"""

import csv
import re
from itertools import islice
from typing import NamedTuple

from ..errors import InputError

MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "-nan", "NULL", "null", "None"]
NUMERAL = re.compile(r"[-+−]?(?:\d[\d.,]*|[.,]\d+)(?:[\s'’]\d{3}(?:[.,]\d+)?)*(?:[eEdD][-+]?\d+)?")
COMMENT = re.compile(r'\n([ \t"]*[#%].*)')
# A quoted cell may have several lines.
PLAIN = re.compile(r'\n(?![ \t"]*[#%])((?:(?<=[,;\t\n])"[^"]*"(?=[,;\t\n])|.)+)')
LINES_INSPECTED = 60
_ONE_COLUMN = "\x1f"  # A separator that never occurs.
_SEPARATORS = ("\t", ";", "|", ",", " ", _ONE_COLUMN)
_WORDS = {*MISSING[1:], "inf", "-inf", "Inf", "-Inf", "True", "False", "TRUE", "FALSE"}
_UNIT = re.compile(r"[\[(].*[\])]|[-=:]*")


class Header(NamedTuple):
    """A table's separator and names, and the place in the text where its rows begin."""

    separator: str
    names: list[str]
    end: int


def find_header(text: str) -> Header:
    """``text`` has a newline before each line, and no blank ones."""
    lines = list(islice(PLAIN.finditer(text), LINES_INSPECTED))
    for separator in _SEPARATORS:
        rows = [split(line[1], separator) for line in lines]
        if separator == _ONE_COLUMN and any(is_row(row) and len(re.findall("[.,]", row[0])) > 1 for row in rows):
            break
        for first, row in enumerate(rows):
            if (len(row) < 2 and separator != _ONE_COLUMN) or not all(map(is_row, rows[first : first + 2])):
                continue
            start = lines[first - 1].end() if first else 0
            above = [names for names in rows[:first] if not _are_units(names)][-1:]
            found = [Header(separator, names, start) for names in above]
            for comment in reversed(list(COMMENT.finditer(text, start, lines[first].start()))):
                found.append(Header(separator, split(comment[1].lstrip("#% "), separator), comment.end()))
            found = [header for header in found if _could_name(header.names, row)]
            if not found and [x[0] for x in rows[first : first + 2]] in (
                ["0", "1"],
                ["1", "2"],
            ):  # R names no row numbers.
                found = [Header(separator, ["", *names], start) for names in above if _could_name(["", *names], row)]
            if separator == " " and len(found) > 1 and found[0].end == start:
                raise InputError(f"either {found[0].names} or the comment {found[1].names} is its header. Delete one.")
            if found:
                return found[0]
            if all(is_row([field]) for field in row if field):
                break  # This is no title, so a header further down would leave out data.
    raise InputError(
        "it has no header with rows of numbers under it. The header needs one name, which is no number, for each "
        "column, and the rows' separator."
    )


def split(line: str, separator: str) -> list[str]:
    """A line's fields."""
    line = " ".join(line.split()) if separator == " " else line
    return [field.strip() for field in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def is_row(fields: list[str]) -> bool:
    """Whether any field is a number, or a word that stands for one."""
    return any(field in _WORDS or NUMERAL.fullmatch(field) for field in fields)


def filled(fields: list[str]) -> int:
    """The number of fields, less the empty ones at the end."""
    return max((i + 1 for i, field in enumerate(fields) if field), default=0)


def _could_name(names: list[str], row: list[str]) -> bool:
    fits = filled(names) <= len(row) and filled(row) <= len(names)
    return fits and not _are_units(names) and not any(NUMERAL.fullmatch(x) or x.endswith(",") for x in names)


def _are_units(fields: list[str]) -> bool:
    return all(map(_UNIT.fullmatch, fields))
