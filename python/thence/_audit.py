"""Testing a function for look-ahead, by running it on data that is cut off."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from thence import _frames, _native, _values
from thence._arguments import QuestionArguments, ResourceArguments, SourceArguments
from thence._errors import UsageError
from thence._progress import progress, tell
from thence._values import Duration, Names, Zone


@dataclass(frozen=True, eq=False)
class Source:
    """A frame, and when each of its rows became known.

    Attributes:
        data: A frame of pandas, Polars or pyarrow.
        known: Its column of known times. With none, the source never changes.
        delay: Its rows are usable only from known + delay.
        timezone: The zone of its times that have none.
    """

    data: Any = field(repr=False)
    _: KW_ONLY
    known: str | None = None
    delay: Duration | None = None
    timezone: Zone | None = None


@dataclass(frozen=True, repr=False)
class AuditReport:
    """What an audit found. It is true if it found no look-ahead, and its text says why not.

    Attributes:
        verdict: "passed", "look-ahead", "unrepeatable" if two runs on the same data differed, or
            "undeclared" if a query reads a file that has no declared times.
        columns: The columns whose values changed.
        rows_changed: Whether some rows were there in one run, and not in another.
        cuts: The times at which the sources were cut off.
        example: The first row that differed: "whole" on all the data, and "other" at "cut".
    """

    verdict: Literal["passed", "look-ahead", "unrepeatable", "undeclared"]
    columns: list[str]
    rows_changed: bool
    cuts: list[str]
    example: dict[str, Any] | None
    text: str

    @property
    def ok(self) -> bool:
        """Whether it passed."""
        return self.verdict == "passed"

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.text


def report(
    engine: _native.Engine, job: object, question: QuestionArguments, cuts: int, quiet: bool
) -> AuditReport:
    with progress(quiet) as watch:
        answer = engine.audit(job, question, str(cuts), watch)
    found = json.loads(answer["json"])
    tell(found["notices"], quiet)
    difference = found["difference"] or {}
    return AuditReport(
        verdict=found["verdict"],
        columns=list(difference.get("columns", ())),
        rows_changed=bool(difference.get("removed") or difference.get("added")),
        cuts=found["cuts"],
        example=difference.get("example"),
        text=answer["text"],
    )


def audit(
    function: Callable[..., Any],
    sources: Mapping[str, Any],
    *,
    time: str | None = None,
    allow: Names = None,
    cuts: int = 16,
    quiet: bool = False,
) -> AuditReport:
    """Tests whether later data changes a function's earlier rows.

    The function runs twice on the whole frames, then on copies that are cut off at some of their
    known times. The rows up to each cut must not change.

    >>> assert thence.audit(features, {"prices": thence.Source(prices, known="date")})

    Args:
        function: It takes the frames by name, or else in order, and returns a frame.
        sources: A `Source` for each frame. Anything else is passed as it is.
        time: The result's column of known times. The default is the first source's.
        allow: Columns that look ahead on purpose, such as a training label.
        cuts: How many times to cut at.
        quiet: Show no progress, and give no `Notice` warnings.
    """
    given = {
        name: value if isinstance(value, Source) else Source(value)
        for name, value in sources.items()
    }
    frames = {name: _frames.hold(source.data, name) for name, source in given.items()}
    timed = []
    for name, source in given.items():
        if source.known is None:
            if source.delay is not None or source.timezone is not None:
                raise UsageError(f"{name} has a delay or a zone, but no times\nhelp: give known=")
        elif frame := frames[name]:
            rows = frame.rows([_native.find_column(frame.names, source.known, name)])
            declaration = SourceArguments(
                name=name,
                data=rows,
                known=source.known,
                delay=_values.text(source.delay),
                timezone=_values.text(source.timezone),
            )
            timed.append(declaration)
        else:
            raise UsageError(
                f"{name} cannot be cut off, as it is not a frame\nhelp: read it with pandas, "
                "Polars or pyarrow first; the command `thence audit` cuts files"
            )
    if not timed:
        raise UsageError('no source has times\nhelp: give one as thence.Source(frame, known="…")')
    by_name = _takes_names(function, list(given))

    def call(masks: Sequence[_native.Rows] | None) -> _native.Rows:
        kept = dict(zip((declaration.name for declaration in timed), masks or (), strict=False))
        cut = {n: f.cut(kept.get(n)) if f else given[n].data for n, f in frames.items()}
        made = function(**cut) if by_name else function(*cut.values())
        if not isinstance(rows := _frames.table(made, "the function's result"), _native.Rows):
            raise UsageError("the function gave text\nhelp: return a frame")
        return rows

    job = getattr(function, "__name__", "the function"), timed, call
    engine = _native.Engine(ResourceArguments(cluster=""), None)
    return report(engine, job, QuestionArguments(time, _values.names(allow)), cuts, quiet)


def _takes_names(function: Callable[..., Any], names: Sequence[str]) -> bool:
    try:
        inspect.signature(function).bind(**dict.fromkeys(names))
    except (TypeError, ValueError):
        return False
    return True
