#!/usr/bin/env python3
"""Times `thence stream` on the ticks data beside batch peers and Flink, and measures its latency.

The jobs are bars, bars-csv, join, subquery, keys and latency. bars-csv also times Flink, if it has
been installed with `pip install apache-flink` and there is Java.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import compare
import features
import polars as pl
from feature_jobs import JOBS
from peers import PEERS
from timing import Figures, Tool, leads, race, warm_start
from workloads import MAIN, files

VALUES = "count(*) AS n, min(price) AS low, max(price) AS high, sum(size) AS volume"
BARS = f"""
    SELECT sym, window_start, {VALUES}
    FROM tumble(source => TABLE(trades), time_field => DESCRIPTOR(ts),
                window_length => INTERVAL '1 minute')
    GROUP BY sym, window_start, window_end"""
TOTALS = "SELECT ts, sum(x) OVER (PARTITION BY sym ORDER BY ts) AS total FROM t"
KEYS_MEMORY = "256MB"


def source(name: str, path: Path | str) -> str:
    return f"CREATE SOURCE {name} FROM '{path}' WITH (key = 'sym', known = 'ts');"


def duckdb_bars(trades: str, out: str) -> float:
    import duckdb

    db = duckdb.connect()
    db.execute("SET preserve_insertion_order = false; SET enable_progress_bar = false")
    start = time.perf_counter()
    db.execute(f"""COPY (SELECT sym, date_trunc('minute', ts) AS window_start, {VALUES}
                         FROM '{trades}' GROUP BY ALL) TO '{out}'""")
    return time.perf_counter() - start


def flink_bars(trades: str, out: str) -> float:
    """One task reads the file, so that its watermark is the file's. Java's start is not timed."""
    from pyflink.table import EnvironmentSettings, TableEnvironment

    env = TableEnvironment.create(EnvironmentSettings.in_streaming_mode())
    env.get_config().set("parallelism.default", "1")
    env.get_config().set("pipeline.object-reuse", "true")
    files = "'connector' = 'filesystem', 'format' = 'csv', 'path'"
    env.execute_sql(f"""
        CREATE TABLE trades (sym STRING, ts TIMESTAMP(3), price DOUBLE, size BIGINT,
                             WATERMARK FOR ts AS ts)
        WITH ({files} = '{trades}.bare')""")
    with tempfile.TemporaryDirectory() as folder:
        env.execute_sql(f"""
            CREATE TABLE bars (sym STRING, window_start TIMESTAMP(3), n BIGINT, low DOUBLE,
                               high DOUBLE, volume BIGINT) WITH ({files} = '{folder}')""")
        start = time.perf_counter()
        env.execute_sql(f"""
            INSERT INTO bars SELECT sym, window_start, {VALUES}
            FROM TABLE(TUMBLE(TABLE trades, DESCRIPTOR(ts), INTERVAL '1' MINUTE))
            GROUP BY sym, window_start, window_end""").wait()
        seconds = time.perf_counter() - start
        parts = [part.read_bytes() for part in Path(folder).glob("part-*")]
        Path(out).write_bytes(b"".join([b"sym,window_start,n,low,high,volume\n", *parts]))
    return seconds


def bars_fingerprint(out: Path) -> tuple[int, int]:
    frame = pl.scan_csv(out, infer_schema=False) if out.suffix == ".csv" else pl.scan_parquet(out)
    minute = pl.col("window_start").cast(pl.String).str.slice(11, 5)
    values = pl.col("n", "low", "high", "volume").cast(pl.Float64)
    rows, digest = (
        frame.select(pl.len(), pl.struct("sym", minute, values).hash().sum()).collect().row(0)
    )
    return rows, digest


def ours(script: str, out: Path, args: argparse.Namespace) -> Tool:
    return Tool([args.thence, "stream", script, "-o", out], out, self_timed=False)


def bars(job: str, args: argparse.Namespace) -> dict[str, Figures]:
    trades, suffix = files("ticks", args.data, args.scale, args.seed)[0], "parquet"
    if job == "bars-csv":
        stored, trades, suffix = trades, trades.with_suffix(".csv"), "csv"
        # Flink cannot pass over a header.
        for path in (file for file in (trades, Path(f"{trades}.bare")) if not file.exists()):
            rows = pl.scan_parquet(stored)
            rows.sink_csv(
                path,
                check_extension=False,
                datetime_format="%F %T%.3f",
                include_header=path == trades,
            )
    tools = {}
    for peer in ["duckdb", *(["flink"] if suffix == "csv" and find_spec("pyflink") else [])]:
        out = args.data / f"out-{peer}.{suffix}"
        tools[peer] = Tool([sys.executable, __file__, "--peer", peer, trades, out], out, True)
    tools["thence stream"] = ours(
        source("trades", trades) + BARS, args.data / f"out.{suffix}", args
    )
    return race(job, tools, args.runs, bars_fingerprint, partial(warm_start, 1))


def join(args: argparse.Namespace) -> dict[str, Figures]:
    (left, right), tools = files("ticks", args.data, args.scale, args.seed), {}
    for peer in PEERS:
        out, script = args.data / f"out-{peer}.parquet", Path(__file__).with_name("peers.py")
        tools[peer] = Tool([sys.executable, script, peer, "ticks", left, right, out], out, True)
    query = "SELECT l.*, r.* EXCLUDE (sym) FROM l ASOF LEFT JOIN r ON l.sym = r.sym"
    script_text = source("l", left) + source("r", right) + query
    tools["thence stream"] = ours(script_text, args.data / "out.parquet", args)
    return race("join", tools, args.runs, partial(compare.fingerprint, MAIN["ticks"]), warm_start)


def subquery(args: argparse.Namespace) -> dict[str, Figures]:
    """The `quotes` job of features.py, beside its peers' batches."""
    job, tools = JOBS["quotes"], {}
    left, right = job.files(args.data, args.scale, args.seed)
    for peer in features.PEERS:
        out = args.data / f"out-{peer}.parquet"
        peers = features.__file__
        tools[peer] = Tool(
            [sys.executable, peers, "peer", peer, "quotes", left, right, out], out, True
        )
    script = source("l", left) + source("r", right) + job.thence
    tools["thence stream"] = ours(script, args.data / "out.parquet", args)
    return race("subquery", tools, args.runs, partial(features.totals, job), warm_start)


def duckdb_totals(rows: str, out: str) -> float:
    import duckdb

    db = duckdb.connect(config={"memory_limit": KEYS_MEMORY, "preserve_insertion_order": False})
    db.execute(f"SET enable_progress_bar = false; CREATE VIEW t AS FROM '{rows}'")
    start = time.perf_counter()
    db.execute(f"COPY ({TOTALS}) TO '{out}'")
    return time.perf_counter() - start


def keys(args: argparse.Namespace) -> dict[str, Figures]:
    """A running total for each of ten million keys, which come twice each, in little memory."""
    count = round(1e7 * args.scale)
    rows = args.data / f"keys-{args.scale}.parquet"
    times = pl.int_range(2 * count)
    pl.select(ts=times, sym=times * 7_919 % count, x=times % 100).write_parquet(rows)
    theirs, out = args.data / "out-duckdb.parquet", args.data / "out.parquet"
    command = [
        args.thence,
        "stream",
        "--memory",
        KEYS_MEMORY,
        source("t", rows) + TOTALS,
        "-o",
        out,
    ]
    tools = {
        "duckdb": Tool([sys.executable, __file__, "--peer", "totals", rows, theirs], theirs, True),
        "thence stream": Tool(command, out, self_timed=False),
    }
    digest = pl.struct(pl.all().cast(pl.Int64)).hash().sum()
    return race("keys", tools, args.runs, lambda out: pl.read_parquet(out).select(digest).item())


def latency(args: argparse.Namespace, rate: int = 100_000, seconds: int = 20) -> None:
    """From when the row that closes a window was due to be sent, to that window's last bar.

    Windows are 10 ms long and have 50 symbols. Rows are sent each millisecond.
    """
    each, symbols, ticks = rate // 1_000, 50, 1_000 * seconds
    lines = [
        "".join(f"s{row % symbols},{tick},{row}.5,{row}\n" for row in range(each)).encode()
        for tick in range(ticks)
    ]
    script = "CREATE SOURCE trades (sym TEXT, ts BIGINT, price DOUBLE, size BIGINT) FROM '-' "
    script += "WITH (known = 'ts');" + BARS.replace("INTERVAL '1 minute'", "10")
    with tempfile.TemporaryDirectory(dir=args.data) as folder:
        command = [args.thence, "stream", "-q", script, "--checkpoint", folder]
        job = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert job.stdin and job.stdout
        into, start = job.stdin, time.perf_counter() + 0.5

        def send() -> None:
            for tick, text in enumerate(lines):
                time.sleep(max(0, start + tick / 1_000 - time.perf_counter()))
                os.write(into.fileno(), text)
            into.close()

        threading.Thread(target=send).start()
        rows, delays = -1, list[float]()
        while text := os.read(job.stdout.fileno(), 1 << 16):
            rows, now = rows + text.count(b"\n"), time.perf_counter()
            delays += [
                now - start - (window + 1) / 100 for window in range(len(delays), rows // symbols)
            ]
        if job.wait() or len(delays) != ticks // 10:
            sys.exit(f"{len(delays)} windows came, of {ticks // 10}")
    cuts = statistics.quantiles([1_000 * delay for delay in delays], n=100)
    print(
        f"latency: p50 {cuts[49]:.2f} ms, p99 {cuts[98]:.2f} ms, most {1_000 * max(delays):.1f} ms"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    races = {job: partial(bars, job) for job in ["bars", "bars-csv"]}
    races |= {job.__name__: partial(job) for job in [join, subquery, keys]}
    parser.add_argument("jobs", nargs="*", default=[*races, "latency"])
    parser.add_argument("--thence", help="the release binary")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir()) / "thence-bench")
    parser.add_argument("--peer", nargs=3, help="time one peer's job, from a file to a file")
    args = parser.parse_args()
    if args.peer:
        peers = {"duckdb": duckdb_bars, "flink": flink_bars, "totals": duckdb_totals}
        print(peers[args.peer[0]](*args.peer[1:]))
        return 0
    args.data.mkdir(parents=True, exist_ok=True)
    status = leads({job: races[job](args) for job in args.jobs if job != "latency"}, 1, 0)
    if "latency" in args.jobs:
        latency(args)
    return status


if __name__ == "__main__":
    sys.exit(main())
