#!/usr/bin/env python3
"""Times thence's as-of join beside its peers, file to file, and checks that they agree.

Needs GNU time and `pip install -r bench/requirements.txt`. Prints medians, peak memory and the
lead over the fastest peer. Exits 1 where the results differ or a lead is under --need.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import chart
import polars as pl
from peers import PEERS, condition
from timing import Figures, Tool, cold_start, leads, race, warm_start
from workloads import MAIN, WORKLOADS, Workload, files


def join_command(w: Workload, left: Path, right: Path) -> list[str | Path]:
    command: list[str | Path] = ["join", left, "-" if w.piped else right]
    command += ["--at", w.at, "--known", w.known]
    command += ["--by", w.by] if w.by else []
    return command + (["--event", w.event] if w.event else [])


def sql_command(w: Workload, left: Path, right: Path) -> list[str | Path]:
    columns = "l.*, r.*" + f" EXCLUDE ({w.by})" * bool(w.by)
    join = f"'{left}' l ASOF LEFT JOIN '{'-' if w.piped else right}' r ON {condition(w)}"
    return ["sql", f"SELECT {columns} FROM {join}" + f" LATEST BY r.{w.event}" * bool(w.event)]


def thence(w: Workload, words: list[str | Path], right: Path, args: argparse.Namespace) -> Tool:
    out = args.data / f"out-thence-{words[0]}.{w.suffix}"
    command = [args.thence, *words, "-o", out]
    command += ["--compression", "snappy"] if w.suffix == "parquet" else []
    command += ["--memory", args.memory] if args.memory else []
    pipe: list[str | Path] = ["sh", "-c", 'cat "$0" | "$@"', right] if w.piped else []
    return Tool(pipe + command, out, self_timed=False)


def fingerprint(w: Workload, out: Path) -> tuple[int, int, int]:
    """Rows, columns, and a hash of which left row got which right row, whatever their order."""
    frame = pl.scan_csv(out, try_parse_dates=True) if w.suffix == "csv" else pl.scan_parquet(out)
    payload = pl.nth(2, -1).cast(pl.Float64)  # one column from each side
    pair = pl.struct(pl.nth(0), pl.col(w.at, "id").cast(pl.Int64), payload).hash()
    rows, digest = frame.select(pl.len(), pair.sum()).collect().row(0)
    return rows, len(frame.collect_schema()), digest


def decoded(w: Workload, left: Path, right: Path) -> list[str | Path]:
    """Each file, and its columns that a join must decode. The left's others can be copied."""
    schema = pl.scan_csv(right) if w.suffix == "csv" else pl.scan_parquet(right)
    return [left, ",".join(filter(None, [w.by, w.at])), right, ",".join(schema.collect_schema())]


def compare(name: str, args: argparse.Namespace) -> dict[str, Figures]:
    w = WORKLOADS[name]
    left, right = files(name, args.data, args.scale, args.seed)
    tools = {}
    for peer in args.peers or (["duckdb"] if args.memory else PEERS):
        out = args.data / f"out-{peer}.{w.suffix}"
        script = [sys.executable, Path(__file__).with_name("peers.py"), peer, name]
        command = [*script, left, right, out, *([args.memory] if args.memory else [])]
        tools[peer] = Tool(command, out, self_timed=True)
    for words in [join_command(w, left, right), sql_command(w, left, right)]:
        tools[f"thence {words[0]}"] = thence(w, words, right, args)
    start = cold_start if args.cold else warm_start
    found = race(name, tools, args.runs, partial(fingerprint, w), start)
    if args.floor and (ours := found.get("thence join")):
        out = args.data / "out-floor"
        tool = Tool([args.floor, out, str(ours.out_mb << 20), *decoded(w, left, right)], out, False)
        floor = race(name, {"floor": tool}, args.runs, lambda _: None, start)["floor"].seconds
        print(f"{name}: the join takes {ours.seconds / floor:.2f}x as long as the floor")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(MAIN), help=", ".join(WORKLOADS))
    parser.add_argument("--thence", required=True, help="the release binary")
    parser.add_argument("--peers", type=lambda text: text.split(","), help=", ".join(PEERS))
    parser.add_argument("--memory", help="a limit for thence and DuckDB, such as 256MB")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cold", action="store_true", help="pause before each run")
    parser.add_argument("--floor", help="the release build of the example `floor`")
    parser.add_argument("--need", type=float, default=0.0)
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the times in")
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir()) / "thence-bench")
    args = parser.parse_args()
    results = {name: compare(name, args) for name in args.workloads}
    if args.chart:
        chart.draw(results, args.chart)
    return leads(results, 2, args.need)


if __name__ == "__main__":
    sys.exit(main())
