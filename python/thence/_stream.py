"""A query that runs live."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from thence import _native, _values
from thence._arguments import OutputArguments, Path, StreamArguments, expanded
from thence._errors import UsageError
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

    def __init__(self, engine: _native.Engine, arguments: StreamArguments, quiet: bool) -> None:
        self._engine = engine
        self._arguments = arguments
        self._quiet = quiet

    def _notify(self, notice: str) -> None:
        tell([notice], self._quiet)

    def _parts(self) -> Iterator[_native.Rows]:
        if not self._arguments.script[-1].is_query:
            raise UsageError("an INSERT gives no rows\nhelp: call run()")
        stream = self._engine.live(self._arguments, self._notify)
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
        return self._run(
            OutputArguments.of(output, format, compression), checkpoint, checkpoint_every
        )

    def run(
        self,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: Duration | None = None,
    ) -> StreamReport:
        """Runs an `INSERT INTO` until its input ends.

        Its offsets are committed with its rows, so a later run goes on from there.
        """
        if self._arguments.script[-1].is_query:
            raise UsageError("only an INSERT is run\nhelp: iterate over a query, or write it")
        return self._run(None, checkpoint, checkpoint_every)

    def _run(
        self, output: OutputArguments | None, checkpoint: Path | None, every: Duration | None
    ) -> StreamReport:
        arguments = replace(
            self._arguments,
            output=output,
            checkpoint=expanded(checkpoint),
            checkpoint_every=_values.text(every),
        )
        result = self._engine.run_live(arguments, self._notify)
        tell(result["notices"], self._quiet)
        return StreamReport(result["read"], result["written"], result["late"], result["rejected"])
