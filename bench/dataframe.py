#!/usr/bin/env python3
"""Times `thence sql` on everyday work, CSV to CSV, beside DuckDB and Polars, with order kept.

The input is the 1.8M prices of the `rolling` workload. Peers are timed without their start-up,
except in `start`. With --memory, only thence runs, with that limit and without, on jobs that spill.
"""

import argparse
import hashlib
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import polars as pl
from timing import Figures, Tool, leads, race, warm_start
from workloads import files

QUERIES = {
    "compute": "SELECT *, close * volume AS traded FROM {prices} WHERE close > 100",
    "group": """SELECT tic, count(*) AS n, sum(volume) AS volume, min(close) AS low,
        max(close) AS high, avg(close) AS mean, median(close) AS middle
        FROM {prices} GROUP BY tic""",
    "join": "SELECT p.*, f.name, f.sector FROM {prices} p LEFT JOIN {firms} f ON p.tic = f.tic",
    "sort": "SELECT * FROM {prices} ORDER BY close",
}

LARGE = {
    "sort": QUERIES["sort"],
    "median": "SELECT median(close), mode(volume), count(DISTINCT volume) FROM {prices}",
    "group": QUERIES["group"],
    "groups": "SELECT volume, count(*), median(close) FROM {prices} GROUP BY volume",
    "join": """SELECT a.*, b.close AS before FROM {prices} a
        FULL JOIN {prices} b ON a.tic = b.tic AND a.date = b.date + 1""",
    "asof": """SELECT a.*, b.close AS before FROM {prices} a
        ASOF LEFT JOIN {prices} b ON a.tic = b.tic AND a.date > b.date""",
    "window": """SELECT *, lag(close) OVER w AS before, max(close) OVER w AS high FROM {prices}
        WINDOW w AS (PARTITION BY tic ORDER BY date)""",
}


def run_duckdb(job: str, prices: str, firms: str, out: str) -> None:
    import duckdb

    # The input is in order of ticker and date, so these give the order that thence keeps.
    order = {"group": " ORDER BY tic", "join": " ORDER BY p.tic, date", "sort": ", tic, date"}
    query = QUERIES[job].format(prices=f"'{prices}'", firms=f"'{firms}'") + order.get(job, "")
    db = duckdb.connect()
    db.execute("SET enable_progress_bar = false")
    start = time.perf_counter()
    db.execute(f"COPY ({query}) TO '{out}'")
    print(time.perf_counter() - start)


def run_polars(job: str, prices: str, firms: str, out: str) -> None:
    start = time.perf_counter()
    frame, close = pl.scan_csv(prices), pl.col("close")  # dates stay text, which is quicker
    if job == "compute":
        frame = frame.filter(close > 100).with_columns(traded=close * pl.col("volume"))
    elif job == "group":
        frame = frame.group_by("tic", maintain_order=True).agg(
            n=pl.len(),
            volume=pl.col("volume").sum(),
            low=close.min(),
            high=close.max(),
            mean=close.mean(),
            middle=close.median(),
        )
    elif job == "join":
        frame = frame.join(pl.scan_csv(firms), on="tic", how="left", maintain_order="left")
    else:
        frame = frame.sort("close", maintain_order=True)
    frame.sink_csv(out)
    print(time.perf_counter() - start)


def write_firms(prices: Path) -> Path:
    """2,300 firms, among them nine in ten of those that have prices."""
    known = pl.read_csv(prices, columns=["tic"])["tic"].unique(maintain_order=True)
    tickers = [tic for index, tic in enumerate(known) if index % 10][:2_300]
    tickers += [f"X{index}" for index in range(2_300 - len(tickers))]
    path, tic = prices.with_name("firms.csv"), pl.col("tic")
    sector = pl.format("sector {}", pl.int_range(pl.len()) % 11)
    pl.DataFrame({"tic": tickers}).with_columns(name=tic + " Inc", sector=sector).write_csv(path)
    return path


def values(out: Path) -> int:
    """A hash of the rows in order, but for the last digits of floats."""
    frame = pl.read_csv(out).with_columns(pl.col(pl.Float64).cast(pl.Float32))
    return int(frame.with_row_index().hash_rows().sum())


def digest(out: Path) -> str:
    return hashlib.sha256(out.read_bytes()).hexdigest()


def compare(job: str, prices: Path, firms: Path, args: argparse.Namespace) -> dict[str, Figures]:
    out = partial(Path, args.data)
    if job == "start":
        ours = Tool([args.thence, "sql", "SELECT 1", "-o", out("one.csv")], out("one.csv"), False)
        peer = f"import duckdb; open({str(out('none'))!r}, 'w')"
        tools = {"import duckdb": Tool([sys.executable, "-c", peer], out("none"), False)}
        return race(job, tools | {"thence sql": ours}, args.runs, lambda _: None)

    query = (LARGE if args.memory else QUERIES)[job].format(
        prices=f"'{prices}'", firms=f"'{firms}'"
    )
    tools = {}
    command: list[str | Path]
    for peer in [] if args.memory else ["duckdb", "polars"]:
        command = [sys.executable, __file__, "--peer", peer, job, prices, firms, out(f"{peer}.csv")]
        tools[peer] = Tool(command, out(f"{peer}.csv"), self_timed=True)
    for limit in ["", args.memory] if args.memory else [""]:
        command = [args.thence, "sql", query, "-o", out(f"thence{limit}.csv")]
        command += ["--memory", limit] if limit else []
        tools[f"thence {limit or 'sql'}"] = Tool(command, out(f"thence{limit}.csv"), False)
    return race(job, tools, args.runs, digest if args.memory else values, partial(warm_start, 1))


def main() -> int:
    if sys.argv[1:2] == ["--peer"]:
        {"duckdb": run_duckdb, "polars": run_polars}[sys.argv[2]](*sys.argv[3:])
        return 0
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*")
    parser.add_argument("--thence", required=True, help="the release binary")
    parser.add_argument("--memory", help="a limit such as 256MB")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--need", type=float, default=0.0)
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir()) / "thence-bench")
    args = parser.parse_args()
    prices, _ = files("rolling", args.data, args.scale, 1)
    firms, jobs = write_firms(prices), args.jobs or (LARGE if args.memory else [*QUERIES, "start"])
    results = {job: compare(job, prices, firms, args) for job in jobs}
    return leads(results, 2 if args.memory else 1, args.need)


if __name__ == "__main__":
    sys.exit(main())
