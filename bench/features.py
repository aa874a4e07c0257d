#!/usr/bin/env python3
"""Times features as known then, file to file: plain SQL in thence, beside its peers' best rewrites.

Peers may write rows in any order, and are timed without their start-up. Exits 1 where the results
differ or a lead is under --need.
"""

import argparse
import math
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import duckdb
import polars as pl
from feature_jobs import JOBS, FeatureJob
from timing import Figures, Tool, leads, race, warm_start

ENGINES: dict[str, Literal["in-memory", "streaming"]] = {
    "polars-in-memory": "in-memory",
    "polars-streaming": "streaming",
}
PEERS = [*ENGINES, "duckdb"]


@dataclass(frozen=True, eq=False)
class Totals:
    """Exact counts, and sums that tools may round differently."""

    counts: tuple[int, ...]
    sums: tuple[float, ...]

    def __hash__(self) -> int:
        return hash(self.counts)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Totals)
            and self.counts == other.counts
            and all(map(partial(math.isclose, rel_tol=1e-9), self.sums, other.sums))
        )


def totals(job: FeatureJob, out: Path) -> Totals:
    rows, features = pl.scan_parquet(out), pl.col(job.features)
    weight = pl.col(job.tag).to_physical().hash() % 1_000
    counts = rows.select(pl.len(), features.count()).collect().row(0)
    sums = rows.select((features.cast(pl.Float64).abs() * weight).sum()).collect().row(0)
    return Totals(counts, sums)


def run_peer(peer: str, name: str, left: str, right: str, out: str) -> float:
    job = JOBS[name]
    db = duckdb.connect(config={"preserve_insertion_order": False})
    db.execute("SET enable_progress_bar = false")
    db.execute(f"CREATE VIEW l AS FROM '{left}'; CREATE VIEW r AS FROM '{right}'")
    start = time.perf_counter()
    if peer in ENGINES:
        rows = job.polars(pl.scan_parquet(left), pl.scan_parquet(right))
        rows.sink_parquet(out, compression="snappy", engine=ENGINES[peer])
    else:
        db.execute(f"COPY ({job.duckdb}) TO '{out}'")
    return time.perf_counter() - start


def compare(name: str, args: argparse.Namespace) -> dict[str, Figures]:
    job = JOBS[name]
    left, right = job.files(args.data, args.scale, args.seed)
    tools = {}
    for peer in args.peers:
        out = args.data / f"out-{peer}.parquet"
        command = [sys.executable, __file__, "peer", peer, name, left, right, out]
        tools[peer] = Tool(command, out, self_timed=True)
    out = args.data / "out-thence.parquet"
    command = [args.thence, "sql", job.script(left, right), "-o", out]
    command += ["--memory", args.memory] if args.memory else []
    tools["thence"] = Tool(command, out, self_timed=False)
    return race(name, tools, args.runs, partial(totals, job), partial(warm_start, 3))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--thence", required=True, help="the release binary")
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--memory", help="a limit for thence, such as 256MB")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--need", type=float, default=0.0)
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir()) / "thence-bench")
    args = parser.parse_args()
    return leads({name: compare(name, args) for name in args.jobs}, 1, args.need)


if __name__ == "__main__":
    if sys.argv[1:2] == ["peer"]:
        print(run_peer(*sys.argv[2:]))
    else:
        sys.exit(main())
