#!/usr/bin/env python3
"""Times `thence.join` beside Polars and pandas, frame to frame, and checks that they agree.

Each runs in a process of its own, on frames that are already in memory. The peers' times count any
sort and filter that they need for the same rows in the same order. They are told of any order that
the frames have. Needs a release build of the package: `pip install .`
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import polars as pl
import thence
from timing import warm_start
from workloads import MAIN, Workload, files

Join = Callable[[Workload, Any, Any], Any]


def thence_join(w: Workload, left: Any, right: Any) -> Any:
    return thence.join(left, right, by=w.by, at=w.at, known=w.known, event=w.event, quiet=True)


def polars_join(
    w: Workload, left: Any, right: Any, engine: Literal["in-memory", "streaming"]
) -> Any:
    lhs, rhs = left.lazy(), right.lazy()
    if w.order == "none":
        lhs, rhs = lhs.with_row_index("row").sort(w.at), rhs.sort(w.known)
    elif w.order == "time":
        lhs, rhs = lhs.set_sorted(w.at), rhs.set_sorted(w.known)
    else:
        lhs, rhs = lhs.set_sorted(w.by, w.at), rhs.set_sorted(w.by, w.known)
    if w.event:
        rhs = rhs.filter(pl.col(w.event) == pl.col(w.event).cum_max().over(w.by))
    joined = lhs.join_asof(
        rhs, left_on=w.at, right_on=w.known, by=w.by, coalesce=False, check_sortedness=False
    ).drop(f"{w.by}_right", strict=False)
    return (joined.sort("row").drop("row") if w.order == "none" else joined).collect(engine=engine)


def pandas_join(w: Workload, left: Any, right: Any) -> Any:
    import pandas as pd

    if w.order != "time":
        left, right = (
            left.sort_values(w.at, kind="stable"),
            right.sort_values(w.known, kind="stable"),
        )
    if w.event:
        right = right[right[w.event] == right.groupby(w.by, sort=False)[w.event].cummax()]
    known = w.known + "_right" * (w.known == w.at)
    right = right.rename(columns={w.known: known})
    joined = pd.merge_asof(left, right, left_on=w.at, right_on=known, by=w.by)
    return joined if w.order == "time" else joined.set_axis(left.index).sort_index()


TOOLS: dict[str, dict[str, Join]] = {
    "polars": {
        "thence": thence_join,
        "polars": partial(polars_join, engine="in-memory"),
        "polars-streaming": partial(polars_join, engine="streaming"),
    },
    "pandas": {"thence": thence_join, "pandas": pandas_join},
}


def measure(name: str, library: str, tool: str, args: argparse.Namespace) -> tuple[float, str]:
    """The median seconds, and a hash of which right row each left row got, in order."""
    frames: list[Any] = [
        pl.read_parquet(path).rechunk() for path in files(name, args.data, args.scale, args.seed)
    ]
    if library == "pandas":
        frames = [frame.to_pandas() for frame in frames]
    taken = []
    for _ in range(args.runs):
        joined = None
        warm_start(3)
        start = time.perf_counter()
        joined = TOOLS[library][tool](MAIN[name], *frames)
        taken.append(time.perf_counter() - start)
    assert joined is not None
    ids = pl.DataFrame({"id": pl.Series(joined["id"]).cast(pl.Int64)}).with_row_index()
    return statistics.median(taken), f"{joined.shape} {ids.hash_rows().sum()}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["ticks", "filings", "features"])
    parser.add_argument("--libraries", type=lambda text: text.split(","), default=list(TOOLS))
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir()) / "thence-bench")
    parser.add_argument("--only", nargs=3, help="time one workload, library and tool")
    args = parser.parse_args()
    if args.only:
        print(json.dumps(measure(args.only[0], args.only[1], args.only[2], args)))
        return 0
    for name in args.workloads:
        for library in args.libraries:
            found = {}
            for tool in TOOLS[library]:
                command = [sys.executable, *sys.argv, "--only", name, library, tool]
                found[tool] = json.loads(subprocess.check_output(command))
                print(f"{name:10}{library:8}{tool:17}{found[tool][0]:7.2f} s", flush=True)
            if len({digest for _, digest in found.values()}) > 1:
                sys.exit(f"the results differ: {found}")
            ours = found.pop("thence")[0]
            lead = min(seconds for seconds, _ in found.values()) / ours
            print(f"{name}: thence leads {library} by {lead:.2f}x", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
