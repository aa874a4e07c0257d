"""The exceptions."""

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


def from_engine(
    class_name: str,
    text: str,
    message: str,
    help: str | None,
    file: str | None,
    line: int | None,
    column: str | None,
) -> Error:
    """Builds the exception for an error of the native module."""
    error: Error = globals()[class_name](text)
    error.message = message
    error.help = help
    error.file, error.line, error.column = file, line, column
    return error
