"""What thence needs of a library of frames."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from thence._native import Rows

# One of the frame's own columns by its place, or a new one with its name.
Piece = int | tuple[str, Any]


class Frame(ABC):
    """A user's frame. Columns go by their places in `names`, and by the library's own type."""

    names: list[str]

    def __init__(self, data: Any, name: str) -> None:
        self.data, self.name = data, name

    def rows(self, places: Sequence[int] | None = None) -> Rows:
        """All of the columns, of which only those at `places` hold anything."""
        chosen = sorted(set(range(len(self.names)) if places is None else places))
        within = {place: index for index, place in enumerate(chosen)}
        arranged = [(name, within.get(place)) for place, name in enumerate(self.names)]
        return Rows(self.stream(chosen), self.name).arranged(arranged)

    @abstractmethod
    def stream(self, places: Sequence[int]) -> Any:
        """These columns, under any names, with the Arrow C stream interface."""

    @staticmethod
    @abstractmethod
    def of(rows: Rows) -> Any:
        """The library's usual kind of frame."""

    @abstractmethod
    def take(self, places: Sequence[int], numbers: Rows | None) -> list[Any]:
        """These columns at these row numbers, where a null gives a null, or else whole."""

    @abstractmethod
    def beside(self, pieces: Sequence[Piece], matched: Rows | None) -> Any:
        """A frame of the user's kind. With `matched`, it lacks the rows where that is null."""

    @abstractmethod
    def cut(self, mask: Rows | None) -> Any:
        """The rows where `mask` is true, or all, in a frame that may be changed freely."""
