"""The point-in-time join.

The engine reads only the keys and times of a frame, and answers with the number of the right row
for each left row. The frames' own library then takes those rows and puts them beside the left
columns. So every type survives, and no left column is copied.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from thence import _frames, _native, _values
from thence._arguments import (
    InputArguments,
    JoinArguments,
    OutputArguments,
    Path,
    ResourceArguments,
)
from thence._errors import UsageError
from thence._frames.base import Frame, Piece
from thence._progress import progress, tell
from thence._result import Result
from thence._values import Duration, Names, Zone

_T = TypeVar("_T")
Side = Literal["left", "right"]
# For both inputs, or as {"left": …, "right": …}.
Sided: TypeAlias = _T | Mapping[Side, _T] | None


@dataclass(frozen=True)
class JoinReport:
    """What `join` returns when it writes to a file. A join with windows counts only `left_rows`."""

    left_rows: int
    matched: int | None
    tied: int | None
    right_rows: int | None
    summary: str

    def __str__(self) -> str:
        return self.summary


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
    window: Duration | Sequence[Duration] | None = None,
    aggregate: Names = None,
    id: Names = None,
    append_only: bool = False,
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
        window: In place of one match, aggregate the right rows whose event is within this long
            before `at`, as they were known then. Give a duration, a list, or text such as "1d,7d".
        aggregate: What to compute in each window, as SQL: "count(*), sum(cents) AS total".
        id: With windows, the right columns that a correction shares with the row that it replaces.
        append_only: With windows, your word that no right row corrects another.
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
    if output is None and (format or compression):
        raise UsageError("format and compression are for a file\nhelp: name one with output=")
    at = str(at)
    known = str(known)
    event = None if event is None else str(event)
    aggregates = ", ".join(_values.names(aggregate)) or None
    held = None if output is not None else _frames.hold(left, "the left frame")
    other = _frames.hold(right, "the right frame")
    right_data: _native.Rows | str

    if held is None:
        left_data = _frames.table(left, "the left frame")
        right_data = other.rows() if other else _frames.table(right, "the right frame")
        keys = _pairs(by, left_data.names if isinstance(left_data, _native.Rows) else [])
    else:
        keys = _pairs(by, held.names)
        left_data = _columns_of(held, [*(key for key, _ in keys), at], aggregates)
        if other is None:
            right_data = _frames.table(right, "the right frame")
            if not isinstance(right_data, str):
                other = type(held)(held.of(right_data), "the right frame")
        if other is not None:
            read = [*(key for _, key in keys), known, *_values.names(event), *_values.names(id)]
            right_data = _columns_of(other, read, aggregates)

    def input_of(side: Side, data: _native.Rows | str) -> InputArguments:
        text_columns = _for_side(side, "text", text)
        return InputArguments(
            data=data,
            input_format=_values.text(_for_side(side, "input_format", input_format)),
            separator=_values.text(_for_side(side, "separator", separator)),
            encoding=_values.text(_for_side(side, "encoding", encoding)),
            skip_rows=_values.text(_for_side(side, "skip_rows", skip_rows)),
            pad_rows=bool(pad_rows),
            sheet=_values.text(_for_side(side, "sheet", sheet)),
            decimal=_values.text(_for_side(side, "decimal", decimal)),
            date_order=_values.text(_for_side(side, "date_order", date_order)),
            epoch=_values.text(_for_side(side, "epoch", epoch)),
            text=text_columns.split(",")
            if isinstance(text_columns, str)
            else _values.names(text_columns),
        )

    arguments = JoinArguments(
        left=input_of("left", left_data),
        right=input_of("right", right_data),
        by=keys,
        at=at,
        known=known,
        event=event,
        direction=_values.text(direction),
        strict=bool(strict),
        delay=_values.text(delay),
        within=_values.text(within),
        max_age=_values.text(max_age),
        timezone=_values.text(timezone),
        inner=bool(inner),
        select=_values.names(select),
        window=_lengths(window),
        aggregate=aggregates,
        id=_values.names(id),
        is_append_only=bool(append_only),
        holds_left=held is not None,
        output=None if output is None else OutputArguments.of(output, format, compression),
        resources=ResourceArguments.of(memory, threads, temp_dir, cluster),
    )
    with progress(quiet) as watch:
        result = _native.join(arguments, watch)
    tell(result["notices"], quiet)
    if (rows := result["rows"]) is None:
        return JoinReport(
            left_rows=result["left_rows"],
            matched=result["matched"],
            tied=result["tied"],
            right_rows=result["right_rows"],
            summary=result["summary"],
        )
    if held is None:
        return Result.of(rows)
    return _assemble(held, None if aggregates else other, rows, result["columns"], inner)


def _for_side(side: Side, keyword: str, given: object) -> Any:
    """One side's value of an argument that is for both sides, or is a dict by side."""
    if not isinstance(given, Mapping):
        return given
    for named in given:
        if named not in ("left", "right"):
            raise UsageError(f'{keyword} names the side {named!r}\nhelp: say "left" or "right"')
    return given.get(side)


def _pairs(by: Names | Mapping[str, str], left: Sequence[str]) -> list[tuple[str, str]]:
    """As with the command, "a=b" names a key on each side, unless a column has that very name."""
    if isinstance(by, Mapping):
        return [(str(left_key), str(other)) for left_key, other in by.items()]
    halves = [[key] if key in left else key.split("=", 1) for key in _values.names(by)]
    return [(pair[0], pair[-1]) for pair in halves]


def _lengths(window: Duration | Sequence[Duration] | None) -> list[str]:
    if isinstance(window, str):
        return window.split(",")
    lengths = window if isinstance(window, Sequence) else [window]
    return [text for length in lengths if (text := _values.text(length)) is not None]


def _columns_of(frame: Frame, wanted: Sequence[str], aggregates: str | None) -> _native.Rows:
    """The `wanted` columns, and any whose name stands in `aggregates`."""
    text = (aggregates or "").replace('""', '"').casefold()
    named = [place for place, name in enumerate(frame.names) if text and name.casefold() in text]
    found = [_native.find_column(frame.names, name, frame.name) for name in wanted]
    return frame.rows(found + named)


def _assemble(
    left: Frame,
    right: Frame | None,
    rows: _native.Rows,
    columns: Sequence["_native._JoinedColumn"],
    inner: bool,
) -> Any:
    """`rows` has any columns from a file, then one that is null where none matched."""
    last = len(rows.names) - 1
    matched = rows.arranged([("row", last)])
    indices = [column["index"] for column in columns if not column["is_left"]]
    if not indices:
        taken = []
    elif type(right) is type(left):
        taken = right.take(indices, matched)
    else:
        # The right columns cross to the left side's library as Arrow.
        crossing = range(len(indices))
        if right:
            rows = _native.Rows(right.stream(indices), right.name)
        converted = left.of(rows.arranged([(str(index), index) for index in crossing]))
        taken = type(left)(converted, left.name).take(crossing, matched if right else None)
    new = iter(taken)
    pieces: list[Piece] = [
        column["index"] if column["is_left"] else (column["name"], next(new)) for column in columns
    ]
    return left.beside(pieces, matched if inner else None)
