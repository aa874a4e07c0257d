"""Frames of Polars. A lazy one is collected, and its result is lazy again."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from thence._frames.base import Frame, Piece
from thence._native import Rows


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
        return pl.DataFrame(rows)

    def take(self, places: Sequence[int], numbers: Rows | None) -> list[Any]:
        chosen = self._only(places)
        if numbers is not None:
            chosen = chosen.select(pl.all().gather(self.of(numbers).to_series()))
        return chosen.get_columns()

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
