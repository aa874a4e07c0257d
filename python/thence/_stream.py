"""A query that runs live."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from thence import _native
from thence._errors import UsageError
from thence._flags import flags
from thence._progress import tell
from thence._result import Library, drain, in_library
from thence._values import Duration


@dataclass(frozen=True)
class StreamReport:
    """The rows of a stream that has ended, over all its runs."""

    read: int
    written: int
    late: int
    rejected: int


class Stream:
    """A live query, from `Connection.stream`. Each use runs it from its start.

    Rows come as soon as they are sure. The query waits while they are not being taken, and stops
    when the iterator is dropped.
    """

    def __init__(
        self,
        engine: _native.Engine,
        script: Sequence[_native.Statement],
        options: dict[str, Any],
        quiet: bool,
    ) -> None:
        self._engine, self._script, self._options, self._quiet = engine, script, options, quiet

    def _notify(self, notice: str) -> None:
        tell([notice], self._quiet)

    def _parts(self) -> Iterator[_native.Rows]:
        if not self._script[-1].is_query:
            raise UsageError("an INSERT gives no rows\nhelp: call run()")
        stream = self._engine.live(self._script, flags(self._options), self._notify)
        yield from drain(stream, self._quiet, shows_progress=False)

    def batches(self, library: Library = "pyarrow") -> Iterator[Any]:
        """The rows as they come, in pyarrow RecordBatches or in DataFrames of pandas or Polars."""
        return in_library(self._parts(), library)

    def __iter__(self) -> Iterator[Any]:
        """The same as `batches()`."""
        return self.batches()

    def rows(self) -> Iterator[tuple[Any, ...]]:
        """Each row as a tuple of Python's own values."""
        return (row for part in self._parts() for row in part.tuples())

    def write(
        self,
        output: str | os.PathLike[str],
        *,
        format: str | None = None,
        compression: str | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: Duration | None = None,
    ) -> StreamReport:
        """Writes to a file or a "kafka://" address until the input ends.

        With a `checkpoint` folder, a run that is stopped or killed can be resumed, and each row is
        written exactly once.
        """
        sink: dict[str, Any] = {"output": output, "format": format, "compression": compression}
        return self._pump(sink | {"checkpoint": checkpoint, "checkpoint_every": checkpoint_every})

    def run(
        self,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: Duration | None = None,
    ) -> StreamReport:
        """Runs an `INSERT INTO` until its input ends.

        Its offsets are committed with its rows, so a later run goes on from there.
        """
        if self._script[-1].is_query:
            raise UsageError("only an INSERT is run\nhelp: iterate over a query, or write it")
        return self._pump({"checkpoint": checkpoint, "checkpoint_every": checkpoint_every})

    def _pump(self, extra_options: dict[str, Any]) -> StreamReport:
        counts, notices = self._engine.pump(
            self._script, flags(self._options | extra_options), self._notify
        )
        tell(notices, self._quiet)
        return StreamReport(*counts)
