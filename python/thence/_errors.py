"""The exceptions, and the engine's messages in Python's words."""

import re
from collections.abc import Sequence


class Error(Exception):
    """The base of thence's exceptions. Its text says what went wrong, where, and what to do.

    The attributes hold the same in parts. Any but `message` may be None.
    """

    help: str | None = None
    file: str | None = None
    line: int | None = None
    column: str | None = None

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.message = text.partition("\n")[0]


class UsageError(Error, ValueError):
    """An argument is wrong, or two contradict each other."""


class ColumnError(Error, LookupError):
    """A column is missing or ambiguous, or cannot do what is asked of it."""


class DataError(Error, ValueError):
    """A value or a file cannot be read."""


class FileError(Error, OSError):
    """The system refused a read or a write."""


class LimitError(Error):
    """A stated limit of size or nesting was passed."""


class QueryError(Error):
    """Some SQL is wrong."""


class LookAheadError(Error):
    """A query may use what was not yet known. `columns` names the columns that may."""

    columns: Sequence[str] = ()


class LateError(Error):
    """A row of a stream came after its watermark."""


class ConflictError(Error):
    """Another writer changed a table first. Nothing was written, and it can be run again."""


class InternalError(Error):
    """A fault in thence. The interpreter and the connection are still sound."""


class Notice(UserWarning):
    """Something worth knowing about a result, such as a guess or a key that never matched."""


_KINDS: dict[str, type[Error]] = {
    "Io": FileError,
    "ClosedPipe": FileError,
    "Usage": UsageError,
    "Column": ColumnError,
    "Type": DataError,
    "Overflow": DataError,
    "Malformed": DataError,
    "Limit": LimitError,
    "Query": QueryError,
    "Late": LateError,
    "Conflict": ConflictError,
    "LookAhead": LookAheadError,
}

_SWITCHES = "strict|inner|pad-rows|follow"
_CHOICES = (
    "date-order|epoch|decimal|direction|encoding|input-format|format|compression|timezone|late"
    "|delay|replaced"
)
_NAMES = "by|at|known|event|within|max-age|select|separator|skip-rows|sheet|text|time|allow"
_LIVE = "late-file|checkpoint|checkpoint-every|idle-timeout|output"
_WORDS = (
    r"dmy|mdy|ymd|[mun]?s|excel|point|comma|utf-\d+|windows-\d+|\w+/\w+|UTC|csv|parquet|jsonl|drop"
    r"|read|\d+[dhs]"
)
# A quoted name or value is the user's own text, and is matched so as to be left alone.
_FLAG = re.compile(
    rf'"[^"\n]*"|(?<![\w-])--(?:({_SWITCHES})|({_CHOICES}) (?:(left|right)=)?({_WORDS})'
    rf"|({_CHOICES}|{_NAMES}|memory|threads|temp-dir|cuts|{_LIVE}))(?![\w-])(?:[= ]<[^>]*>)?"
)


def respell(text: str) -> str:
    """Turns the command's flags into arguments: `--date-order dmy` is `date_order="dmy"`."""

    def argument(found: re.Match[str]) -> str:
        switch, flag, side, value, bare = found.groups()
        name = (switch or flag or bare or "").replace("-", "_")
        if switch:
            return f"{name}=True"
        if flag:
            return f'{name}={{"{side}": "{value}"}}' if side else f'{name}="{value}"'
        return f"`{name}`" if bare else found[0]

    lines = text.split("\n")
    return "\n".join(
        line if line.startswith("   |") else _FLAG.sub(argument, line) for line in lines
    )


def from_engine(
    kind: str,
    text: str,
    message: str,
    help: str | None,
    file: str | None,
    line: int | None,
    column: str | None,
) -> Error:
    error = _KINDS.get(kind, InternalError)(respell(text))
    error.message, error.help = respell(message), help and respell(help)
    error.file, error.line, error.column = file, line, column
    return error
