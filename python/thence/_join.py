"""The point-in-time join.

The engine reads only the keys and times of a frame, and answers with the number of the right row
for each left row. The frames' own library then takes those rows and puts them beside the left
columns. So every type survives, and no left column is copied.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from thence import _frames, _native, _values
from thence._errors import UsageError, respell
from thence._flags import flags
from thence._frames.base import Frame, Piece
from thence._progress import progress, tell
from thence._result import Result
from thence._values import Duration, Names, Zone

_T = TypeVar("_T")
Path = str | os.PathLike[str]
# For both inputs, or as {"left": …, "right": …}.
Sided: TypeAlias = _T | Mapping[Literal["left", "right"], _T] | None


@dataclass(frozen=True)
class JoinReport:
    """What `join` returns when it writes to a file."""

    left_rows: int
    matched: int
    tied: int
    right_rows: int
    summary: str

    def __str__(self) -> str:
        return self.summary


@dataclass(frozen=True)
class Roles:
    by: list[tuple[str, str]]
    at: str
    known: str
    event: str | None
    select: list[str]


def join(
    left: Any,
    right: Any,
    *,
    at: str,
    known: str,
    by: Names | Mapping[str, str] = None,
    event: str | None = None,
    strict: bool = False,
    delay: Duration | None = None,
    within: Duration | None = None,
    max_age: Duration | None = None,
    direction: Literal["backward", "forward", "nearest"] = "backward",
    timezone: Zone | None = None,
    inner: bool = False,
    select: Names = None,
    output: Path | None = None,
    format: str | None = None,
    compression: str | None = None,
    quiet: bool = False,
    memory: str | int | None = None,
    threads: int | None = None,
    temp_dir: Path | None = None,
    cluster: str | None = None,
    input_format: Sided[str] = None,
    separator: Sided[str] = None,
    encoding: Sided[str] = None,
    skip_rows: Sided[int] = None,
    pad_rows: bool = False,
    sheet: Sided[str] = None,
    decimal: Sided[str] = None,
    date_order: Sided[str] = None,
    epoch: Sided[str] = None,
    text: Sided[Names] = None,
) -> Any:
    """Gives each left row the right row that was current at its time.

    Of the right rows with equal keys and known <= at, a left row gets the one with the latest
    event. Ties go to the later known time, then to the later row. Every left row comes out once,
    in left order, and neither input need be sorted.

    Args:
        left, right: A path, a frame of pandas, Polars or pyarrow, or any Arrow C stream.
        at: The left column with each row's own time.
        known: The right column with the time when each row became available. Against times of
            day, a date counts from the next day. If they are all midnights, as pandas makes of
            dates, say which is meant: delay="1d" for dates, or delay="0s" for instants.
        by: Key columns that must be equal, or a dict from left names to right names.
        event: The right column with the time that each row is about. The default is `known`.
        strict: Require known < at.
        delay: A right row is usable only from known + delay. A duration is text such as "400d"
            or "3mo", a timedelta, or a number when times are numbers.
        within: Keep the match only if known >= at - within.
        max_age: Keep the match only if event >= at - max_age.
        direction: Which way to look. "forward" and "nearest" look ahead.
        timezone: The zone of times that have none.
        inner: Drop the left rows that have no match.
        select: The output columns, in order.
        output: A file to write, in `format` and with `compression`.
        quiet: Show no progress, and give no `Notice` warnings.
        memory, threads, temp_dir: Work beyond `memory`, such as "4GB", spills to `temp_dir`.
        cluster: The "host:port" of a scheduler, on whose executors a join of two paths runs.
        input_format, separator, encoding, skip_rows, pad_rows, sheet, decimal, date_order, epoch,
        text: How to read the inputs, as with the command's flags. Give one value for both sides,
            or a dict such as {"right": "dmy"}.

    Returns:
        A frame of the left side's kind, or a `Result` if that is a path or some other stream.
        With `output`, a `JoinReport`.
    """
    given = locals()
    words = flags({name: given[name] for name in join.__annotations__ if name not in _NOT_FLAGS})
    if output is None and (format or compression):
        raise UsageError("format and compression are for a file\nhelp: name one with output=")
    event = None if event is None else str(event)
    roles = Roles([], str(at), str(known), event, _values.names(select))
    held = None if output is not None else _frames.hold(left, "the left frame")
    other = _frames.hold(right, "the right frame")
    sides: list[_native.Rows | str]

    if held is None:
        sides = [_frames.table(left, "the left frame")]
        sides.append(other.rows() if other else _frames.table(right, "the right frame"))
        roles.by.extend(_pairs(by, sides[0].names if isinstance(sides[0], _native.Rows) else []))
    else:
        roles.by.extend(_pairs(by, held.names))
        sides = [_roles_of(held, [*(key for key, _ in roles.by), roles.at])]
        if other is None:
            source = _frames.table(right, "the right frame")
            if isinstance(source, str):
                sides.append(source)
            else:
                other = type(held)(held.of(source), "the right frame")
        if other is not None:
            times = [roles.known, *_values.names(event)]
            sides.append(_roles_of(other, [*(key for _, key in roles.by), *times]))

    with progress(quiet) as watch:
        joined = _native.join(sides, roles, words, held is not None, watch)
    tell(joined["notices"], quiet)
    if (rows := joined["rows"]) is None:
        return JoinReport(*joined["counts"], respell(joined["summary"]))
    if held is None:
        return Result.of(rows)
    return _assemble(held, other, rows, joined["columns"], inner)


_NOT_FLAGS = {"left", "right", "at", "known", "by", "event", "select", "quiet", "return"}


def _pairs(by: Names | Mapping[str, str], left: Sequence[str]) -> list[tuple[str, str]]:
    """As with the command, "a=b" names a key on each side, unless a column has that very name."""
    if isinstance(by, Mapping):
        return [(str(left_key), str(other)) for left_key, other in by.items()]
    halves = [[key] if key in left else key.split("=", 1) for key in _values.names(by)]
    return [(pair[0], pair[-1]) for pair in halves]


def _roles_of(frame: Frame, wanted: Sequence[str]) -> _native.Rows:
    return frame.rows([_native.find_column(frame.names, name, frame.name) for name in wanted])


def _assemble(
    left: Frame,
    right: Frame | None,
    rows: _native.Rows,
    columns: Sequence[tuple[bool, int, str]],
    inner: bool,
) -> Any:
    """`rows` has any columns from a file, then one that is null where none matched."""
    last = len(rows.names) - 1
    matched = rows.arranged([("row", last)])
    places = [place for is_left, place, _ in columns if not is_left]
    if not places:
        taken = []
    elif type(right) is type(left):
        taken = right.take(places, matched)
    else:
        # The right columns cross to the left side's library as Arrow.
        crossing = range(len(places))
        if right:
            rows = _native.Rows(right.stream(places), right.name)
        converted = left.of(rows.arranged([(str(place), place) for place in crossing]))
        taken = type(left)(converted, left.name).take(crossing, matched if right else None)
    new = iter(taken)
    pieces: list[Piece] = [
        place if is_left else (name, next(new)) for is_left, place, name in columns
    ]
    return left.beside(pieces, matched if inner else None)
