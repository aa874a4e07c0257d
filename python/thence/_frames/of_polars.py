"""Frames of Polars. A lazy one is collected, and its result is lazy again."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from thence._frames.base import Frame, Piece
from thence._native import Rows, take

# The engine takes rows of these sooner than Polars does, and they cross unchanged.
_PLAIN = [pl.Int32, pl.Int64, pl.UInt32, pl.UInt64, pl.Float32, pl.Float64, pl.Date, pl.Datetime]


def _is_plain(column: pl.Series) -> bool:
    return column.dtype in _PLAIN and column.n_chunks() == 1 and not column.is_empty()


class PolarsFrame(Frame):
    def __init__(self, data: Any, name: str) -> None:
        super().__init__(data, name)
        self.frame: pl.DataFrame = data.collect() if isinstance(data, pl.LazyFrame) else data
        self.names = self.frame.columns

    def _only(self, places: Sequence[int]) -> pl.DataFrame:
        return pl.DataFrame([self.frame.to_series(place) for place in places])

    def stream(self, places: Sequence[int]) -> Any:
        return self._only(places)

    @staticmethod
    def of(rows: Rows) -> pl.DataFrame:
        # Polars has no type for an interval of the calendar.
        return pl.DataFrame(rows.with_durations())

    def take(self, places: Sequence[int], numbers: Rows | None) -> list[Any]:
        chosen = self._only(places)
        if numbers is None:
            return chosen.get_columns()
        plain = [column for column in chosen if _is_plain(column)]
        others = pl.DataFrame([column for column in chosen if not _is_plain(column)])
        taken = (
            self.of(take(Rows(pl.DataFrame(plain), self.name), numbers)).get_columns()
            if plain
            else []
        )
        if others.width:
            rows = self.of(numbers).to_series()
            taken += others.select(pl.all().gather(rows)).get_columns()
        by_name = {column.name: column for column in taken}
        return [by_name[name] for name in chosen.columns]

    def beside(self, pieces: Sequence[Piece], matched: Rows | None) -> Any:
        def column(piece: Piece) -> Any:
            return (
                self.frame.to_series(piece) if isinstance(piece, int) else piece[1].alias(piece[0])
            )

        mask = None if matched is None else self.of(matched).to_series().is_not_null()
        return self._kept(pl.DataFrame([column(piece) for piece in pieces]), mask)

    def cut(self, mask: Rows | None) -> Any:
        return self._kept(self.frame.clone(), None if mask is None else self.of(mask).to_series())

    def _kept(self, frame: pl.DataFrame, mask: pl.Series | None) -> Any:
        frame = frame if mask is None else frame.filter(mask)
        return frame.lazy() if isinstance(self.data, pl.LazyFrame) else frame
