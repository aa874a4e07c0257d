"""Frames of pandas. A level of the index that has a name, or holds times, is one more column."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from thence._errors import DataError
from thence._frames.base import Frame, Piece
from thence._native import Rows

# A float holds every whole number up to this.
_EXACT = 2**53
_FEW_ROWS = 100_000


class PandasFrame(Frame):
    def __init__(self, data: Any, name: str) -> None:
        super().__init__(data, name)
        self.frame = data.to_frame() if isinstance(data, pd.Series) else data
        column_names, index = [str(label) for label in self.frame.columns], self.frame.index
        has_times = isinstance(index, pd.DatetimeIndex | pd.PeriodIndex)
        labels = ["index"] if has_times and index.name is None else index.names
        levels = {str(label): level for level, label in enumerate(labels) if label is not None}
        levels = {label: level for label, level in levels.items() if label not in column_names}
        self.levels, self.names = list(levels.values()), [*levels, *column_names]

    def _column(self, place: int) -> Any:
        if place < len(self.levels):
            return pd.Series(self.frame.index.get_level_values(self.levels[place]), copy=False)
        return self.frame.iloc[:, place - len(self.levels)]

    def stream(self, places: Sequence[int]) -> Any:
        def array(place: int) -> Any:
            column = self._column(place)
            # Nothing about a period is known before it ends.
            if isinstance(column.dtype, pd.PeriodDtype):
                column = column.dt.end_time
            if isinstance(column.dtype, pd.SparseDtype):
                column = column.sparse.to_dense()
            if _is_plain(column, "M") and len(column):
                # NaT is the least number, and pyarrow's own search for it is slow.
                ticks = column.to_numpy().view("int64")
                if ticks.min() > np.iinfo("int64").min:
                    return pa.array(ticks).view(pa.from_numpy_dtype(column.dtype))
            try:
                return pa.array(column, from_pandas=True)
            except (pa.ArrowException, OverflowError, TypeError) as cause:
                error = DataError(
                    f"cannot read a column as one type: {cause.args[0]}\n"
                    f'  --> {self.name}, column "{self.names[place]}"\n'
                    "help: convert it with astype, or drop it"
                )
                error.file, error.column = self.name, self.names[place]
                raise error from None

        return pa.table([array(place) for place in places], [str(place) for place in places])

    @staticmethod
    def of(rows: Rows) -> Any:
        table = pa.table(rows)
        frame = pd.DataFrame(dict(enumerate(map(_series, table.columns))), copy=False)
        frame.columns = table.column_names
        return frame

    def take(self, places: Sequence[int], numbers: Rows | None) -> list[Any]:
        if numbers is None:
            return [self._column(place) for place in places]
        given = pa.table(numbers)[0]
        rows = given.cast(pa.int64()).fill_null(-1).to_numpy()
        take = partial(_take, rows=rows, has_gaps=given.null_count > 0)
        # pandas lets go of the GIL while it takes.
        with ThreadPoolExecutor(os.cpu_count() if len(rows) > _FEW_ROWS else 1) as threads:
            return list(threads.map(take, [self._column(place) for place in places]))

    def beside(self, pieces: Sequence[Piece], matched: Rows | None) -> Any:
        labels, columns, index = [], [], self.frame.index
        for piece in pieces:
            if not isinstance(piece, int):
                labels.append(piece[0])
                columns.append(piece[1])
            elif piece >= len(self.levels):
                labels.append(self.frame.columns[piece - len(self.levels)])
                columns.append(self._column(piece))
        # With the same index throughout, nothing is aligned or copied.
        plain = {place: column.set_axis(index) for place, column in enumerate(columns)}
        joined = pd.DataFrame(plain, index=index, copy=False)
        joined.columns = pd.Index(labels, name=self.frame.columns.name, tupleize_cols=False)
        joined.attrs = self.frame.attrs
        return joined if matched is None else joined[pa.table(matched)[0].is_valid().to_numpy()]

    def cut(self, mask: Rows | None) -> Any:
        kept = (self.data if mask is None else self.data[pa.table(mask)[0].to_numpy()]).copy()
        # A frame that had been read back then would have had no gaps in its row numbers.
        index = self.data.index
        is_counted = index.name is None and index.equals(pd.RangeIndex(len(index)))
        return kept.reset_index(drop=True) if is_counted else kept


def _is_plain(column: Any, kinds: str) -> bool:
    return isinstance(column.dtype, np.dtype) and column.dtype.kind in kinds


def _take(column: Any, rows: Any, has_gaps: bool) -> Any:
    """Gaps make floats of whole numbers, as in pandas, unless that would round one."""
    if has_gaps and _is_plain(column, "iub"):
        is_small = column.empty or column.dtype.itemsize < 8
        is_exact = is_small or max(int(column.max()), -int(column.min())) <= _EXACT
        if column.dtype.kind == "b" or not is_exact:
            column = pd.Series(pd.array(column.to_numpy()), copy=False)
    if _is_plain(column, "iubfcO"):
        taken = pd.api.extensions.take(column.to_numpy(), rows, allow_fill=has_gaps)
    else:
        # The function above passes an axis, which not every extension array accepts.
        taken = column.array.take(rows, allow_fill=has_gaps)
    return pd.Series(taken, dtype=taken.dtype, copy=False)


def _series(column: Any) -> Any:
    """By the same rule as `_take`. Dates are datetime64, and not objects."""
    if column.null_count and (pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)):
        whole = pd.Series(column.drop_null().to_numpy(), copy=False)
        is_valid = column.is_valid().to_numpy()
        return _take(whole, np.where(is_valid, np.cumsum(is_valid) - 1, -1), True)
    series = column.to_pandas(date_as_object=False)
    # pyarrow may lend its own memory, which cannot be written to.
    return series.copy() if _is_plain(series, "iufMm") else series
