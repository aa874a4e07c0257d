"""What a job shows on the side: its progress, and its notices."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from thence._errors import Notice

Watch = Callable[[float | None, str | None], None] | None

_PATIENCE = 1.0
_WIDTH = 30


@contextmanager
def progress(quiet: bool) -> Iterator[Watch]:
    """Draws a bar in a terminal or a notebook once the work has taken a second, then wipes it.

    Anywhere, it gives one `Notice` if the engine knows why the work is slow.
    """
    if quiet:
        yield None
        return
    out, started, drawn, has_told = sys.stderr, time.monotonic(), "", False
    in_notebook = type(out).__module__.startswith("ipykernel")
    has_bar = in_notebook or (hasattr(out, "isatty") and out.isatty())
    # A notebook paints standard error as a failure.
    out = sys.stdout if in_notebook else out

    def draw(done: float | None, why_slow: str | None) -> None:
        nonlocal drawn, has_told
        if (taken := time.monotonic() - started) < _PATIENCE:
            return
        if why_slow and not has_told:
            has_told = True
            tell([why_slow], quiet)
        if has_bar:
            bar = "" if done is None else f"[{'#' * int(done * _WIDTH):{_WIDTH}}] {done:4.0%} "
            drawn = f"thence {bar}{taken:.0f} s".ljust(len(drawn))
            print(f"\r{drawn}", end="", file=out, flush=True)

    try:
        yield draw
    finally:
        if drawn:
            print(f"\r{' ' * len(drawn)}\r", end="", file=out, flush=True)


def tell(notices: Iterable[str], quiet: bool) -> None:
    """Warns at the user's own line."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(os.path.dirname(__file__) + os.sep):
        frame, level = frame.f_back, level + 1
    for notice in () if quiet else notices:
        warnings.warn(notice, Notice, stacklevel=level)
