#!/usr/bin/env python3
"""Times an as-of join in SQL on two one-thread executors, beside the same on two local threads.

The results must be equal, order included. It also prints each executor's share of the work, its
peak memory, and the bytes that each stage sends. Needs GNU time.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import polars as pl
from compare import sql_command
from timing import Tool, race, warm_start
from workloads import WORKLOADS, files


@contextmanager
def started(*command: str | Path) -> Iterator[tuple[int, str]]:
    """The process, and where it listens."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            yield process.pid, process.stderr.readline().split()[-1]
        finally:
            process.terminate()


def seconds_of(process: int) -> float:
    fields = Path(f"/proc/{process}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def megabytes_of(process: int, field: str) -> float:
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) / 1024


def in_order(out: Path) -> tuple[int, ...]:
    rows = pl.scan_parquet(out).with_row_index().select(pl.len(), pl.struct(pl.all()).hash().sum())
    return rows.collect(engine="streaming").row(0)


def compare(name: str, args: argparse.Namespace) -> None:
    words = sql_command(WORKLOADS[name], *files(name, args.data, args.scale, 1))
    memory = ["--memory", args.memory] if args.memory else []
    with started(args.thence, "cluster", "scheduler", "--bind", "127.0.0.1:0") as (_, address):
        executor = [args.thence, "cluster", "executor", "--scheduler", address, "--threads", "1"]
        with started(*executor, *memory) as (first, _), started(*executor, *memory) as (second, _):
            tools = {}
            for tool, flags in ("local", ["--threads", "2"]), ("cluster", ["--cluster", address]):
                out = args.data / f"out-{tool}.parquet"
                tools[tool] = Tool([args.thence, *words, "-o", out, *flags, *memory], out, False)
            found = race(name, tools, args.runs, in_order, partial(warm_start, 3))
            print(f"{name}: {found['cluster'].seconds / found['local'].seconds:.2f}x as long")
            work = [seconds_of(first), seconds_of(second)]
            for process, busy in zip([first, second], work, strict=True):
                peak = megabytes_of(process, "VmHWM")
                print(f"  an executor did {busy / sum(work):.0%} of their work, in {peak:.0f} MB")
            if args.scale <= 1:
                explain = [args.thence, "sql", f"EXPLAIN ANALYZE {words[1]}", "--cluster", address]
                for stage in subprocess.check_output(explain, text=True).split("Stage ")[1:]:
                    tasks = re.findall(r"([\d.]+) s, (\d+) rows and (\d+) bytes", stage)
                    taken, rows, sent = (
                        sum(map(float, column)) for column in zip(*tasks, strict=True)
                    )
                    print(
                        f"  stage {stage[0]}: {taken:.2f} s, {rows:.0f} rows, {sent / 1e6:.0f} MB"
                    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["ticks", "features"])
    parser.add_argument("--thence", required=True, help="the release binary")
    parser.add_argument("--memory", help="a limit for each process, such as 256MB")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir()) / "thence-bench")
    args = parser.parse_args()
    for name in args.workloads:
        compare(name, args)
    return 0


if __name__ == "__main__":
    sys.exit(main())
