#!/usr/bin/env python3
"""Times three jobs on ticks beside QuestDB, which has an operator for each. Needs Java 17.

QuestDB is a warm server with its tables loaded. thence is a new process that reads Parquet. Both
reduce the joined rows to one number. Exits 1 where the numbers differ.
"""

import argparse
import json
import math
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import quote
from urllib.request import urlopen

from feature_jobs import HORIZON_SECONDS, JOBS

TOTAL = "SELECT sum(n) + sum(mean) + sum(high) FROM"
MIDS = " + ".join(f"sum(mid{seconds})" for seconds in HORIZON_SECONDS)
HORIZONS = ", ".join(f"{seconds}s" for seconds in HORIZON_SECONDS)
OURS = {
    "as-of": "SELECT sum(bid) FROM l ASOF JOIN r USING (sym, ts)",
    "quotes": f"{TOTAL} ({JOBS['quotes'].thence})",
    "markouts": f"SELECT {MIDS} FROM ({JOBS['markouts'].thence})",
}
THEIRS = {
    # With this many symbols, the join takes many times as long without the hint.
    "as-of": "SELECT /*+ asof_dense(l r) */ sum(bid) FROM l ASOF JOIN r ON (sym)",
    "quotes": f"""{TOTAL} (
        SELECT count(bid) n, avg(bid) mean, max(ask) high
        FROM l WINDOW JOIN r ON (l.sym = r.sym)
        RANGE BETWEEN 59999999 microseconds PRECEDING AND CURRENT ROW EXCLUDE PREVAILING)""",
    "markouts": f"""SELECT sum((bid + ask) / 2)
        FROM l HORIZON JOIN r ON (l.sym = r.sym) LIST ({HORIZONS}) AS h""",
}


def ask(port: int, query: str) -> float:
    with urlopen(f"http://127.0.0.1:{port}/exec?query={quote(query)}") as reply:
        rows = json.load(reply).get("dataset")
    return float(rows[0][0]) if rows else math.nan


@contextmanager
def questdb(jar: Path, imports: Path) -> Iterator[int]:
    """Runs a server that listens only for HTTP on loopback, and yields its port."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    environment = {
        **os.environ,
        "QDB_HTTP_NET_BIND_TO": f"127.0.0.1:{port}",
        "QDB_CAIRO_SQL_COPY_ROOT": str(imports),
        "QDB_QUERY_TIMEOUT": "600s",
    }
    for service in ["HTTP_MIN", "LINE_TCP", "LINE_UDP", "PG", "TELEMETRY"]:
        environment[f"QDB_{service}_ENABLED"] = "false"
    java: list[str | Path] = ["java", "-p", jar, "-m", "io.questdb/io.questdb.ServerMain"]
    with (
        tempfile.TemporaryDirectory() as home,
        subprocess.Popen([*java, "-d", home], env=environment, stdout=subprocess.DEVNULL) as server,
    ):
        try:
            while server.poll() is None:
                try:
                    ask(port, "SELECT 1")
                    break
                except OSError:
                    time.sleep(0.5)
            yield port
        finally:
            server.kill()


def warm_median(job: Callable[[], float], runs: int) -> tuple[float, float]:
    """The median seconds, leaving out a first run, and that run's answer."""
    answer, seconds = job(), []
    for _ in range(runs):
        start = time.perf_counter()
        job()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), answer


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--thence", required=True, help="the release binary")
    parser.add_argument("--jar", type=Path, required=True, help="org.questdb:questdb:9.3.4")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir()) / "thence-bench")
    args = parser.parse_args()
    paths = dict(zip("lr", JOBS["quotes"].files(args.data, args.scale, args.seed), strict=True))
    sources = "".join(f"CREATE SOURCE {name} FROM '{path}';" for name, path in paths.items())

    def thence(query: str) -> float:
        return float(subprocess.check_output([args.thence, "sql", sources + query]).split()[-1])

    with questdb(args.jar, args.data) as port:
        for name, path in paths.items():
            rows = f"(SELECT * FROM read_parquet('{path.name}')), CAST(sym AS SYMBOL CAPACITY 8192)"
            ask(port, f"CREATE TABLE {name} AS {rows} TIMESTAMP(ts) PARTITION BY DAY BYPASS WAL")
        for job, query in OURS.items():
            theirs, expected = warm_median(partial(ask, port, THEIRS[job]), args.runs)
            ours, answer = warm_median(partial(thence, query), args.runs)
            if not math.isclose(answer, expected, rel_tol=1e-9):
                sys.exit(f"{job}: thence gives {answer}, and QuestDB {expected}")
            print(f"{job:9}thence{ours:6.2f} s  QuestDB{theirs:6.2f} s  lead {theirs / ours:.2f}x")
    return 0


if __name__ == "__main__":
    sys.exit(main())
