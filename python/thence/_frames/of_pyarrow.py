"""Tables, batches and readers of pyarrow."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from thence._frames.base import Frame, Piece
from thence._native import Rows


class ArrowFrame(Frame):
    def __init__(self, data: Any, name: str) -> None:
        super().__init__(data, name)
        self.table = data if isinstance(data, pa.Table) else pa.table(data)
        self.names = self.table.column_names

    def stream(self, places: Sequence[int]) -> Any:
        return self.table.select(places)

    @staticmethod
    def of(rows: Rows) -> Any:
        return pa.table(rows)

    def take(self, places: Sequence[int], numbers: Rows | None) -> list[Any]:
        chosen = self.table.select(places)
        taken = chosen if numbers is None else _take(chosen, self.of(numbers).column(0))
        return list(zip(taken.schema, taken.columns, strict=True))

    def beside(self, pieces: Sequence[Piece], matched: Rows | None) -> Any:
        def column(piece: Piece) -> tuple[Any, Any]:
            if isinstance(piece, int):
                return self.table.field(piece), self.table.column(piece)
            name, (field, values) = piece
            return field.with_name(name).with_nullable(True), values

        fields, columns = zip(*map(column, pieces), strict=True)
        joined = pa.Table.from_arrays(columns, schema=pa.schema(fields, self.table.schema.metadata))
        return self._kept(joined, None if matched is None else self.of(matched)[0].is_valid())

    def cut(self, mask: Rows | None) -> Any:
        return self._kept(self.table, None if mask is None else self.of(mask)[0])

    def _kept(self, table: Any, mask: Any) -> Any:
        if mask is not None:
            table = _take(table, pc.indices_nonzero(mask.combine_chunks()))
        if isinstance(self.data, pa.RecordBatch):
            whole = [column.combine_chunks() for column in table.columns]
            return pa.RecordBatch.from_arrays(whole, schema=table.schema)
        return table.to_reader() if isinstance(self.data, pa.RecordBatchReader) else table


def _take(table: Any, numbers: Any) -> Any:
    def take(column: Any) -> Any:
        # pyarrow cannot take from views, and takes from short offsets only up to 2 GB.
        roomy = {"string": pa.large_string(), "binary": pa.large_binary()}
        try:
            return column.take(numbers)
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
            if wide := roomy.get(str(column.type).removesuffix("_view")):
                return column.cast(wide).take(numbers).cast(column.type)
            raise

    fields = [field.with_nullable(True) if numbers.null_count else field for field in table.schema]
    schema = pa.schema(fields, table.schema.metadata)
    return pa.Table.from_arrays([take(column) for column in table.columns], schema=schema)
