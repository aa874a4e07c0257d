#!/usr/bin/env python3
"""Times the 22 queries of TPC-H on Parquet files, beside DuckDB, and checks that they agree.

The first run has DuckDB's `tpch` extension write the tables and the queries. thence is timed as a
whole process, and DuckDB without its start-up. These are not audited TPC-H results.
"""

import argparse
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
from timing import warm_start

TABLES = ["customer", "lineitem", "nation", "orders", "part", "partsupp", "region", "supplier"]


def generate(folder: Path, scale: float) -> None:
    db = duckdb.connect()
    db.execute(f"INSTALL tpch; LOAD tpch; CALL dbgen(sf = {scale})")
    folder.mkdir(parents=True, exist_ok=True)
    for table in TABLES:
        db.table(table).write_parquet(str(folder / f"{table}.parquet"))
    for number, query in db.sql("FROM tpch_queries()").fetchall():
        (folder / f"q{number}.sql").write_text(query)


def views(query: str) -> str:
    used = [table for table in TABLES if table in query.replace(",", " ").split()]
    return "".join(f"CREATE VIEW {table} AS FROM '{table}.parquet';\n" for table in used)


def time_thence(thence: Path, folder: Path, query: str, out: Path) -> float:
    warm_start(1)
    start = time.perf_counter()
    subprocess.run([thence, "sql", views(query) + query, "-o", out], cwd=folder, check=True)
    return time.perf_counter() - start


def time_duckdb(folder: Path, query: str) -> tuple[float, list[tuple[object, ...]]]:
    db = duckdb.connect(config={"file_search_path": str(folder)})
    db.execute("SET enable_progress_bar = false")
    warm_start(1)
    start = time.perf_counter()
    rows = db.execute(views(query) + query).fetchall()
    return time.perf_counter() - start, rows


def agree(ours: list[tuple[object, ...]], theirs: list[tuple[object, ...]]) -> bool:
    def same(one: object, other: object) -> bool:
        if isinstance(one, float) or isinstance(other, float):
            return math.isclose(float(str(one)), float(str(other)), rel_tol=1e-9)
        return one == other

    cells = (pair for rows in zip(ours, theirs, strict=True) for pair in zip(*rows, strict=True))
    return len(ours) == len(theirs) and all(same(*pair) for pair in cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--thence", type=Path, required=True)
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir(), "thence-bench"))
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("queries", type=int, nargs="*", default=range(1, 23))
    args = parser.parse_args()
    folder = args.data.resolve() / f"tpch-{args.scale}"
    if not (folder / "q22.sql").exists():
        generate(folder, args.scale)

    totals = [0.0, 0.0]
    out = folder / "result.parquet"
    for number in args.queries:
        query = (folder / f"q{number}.sql").read_text()
        ours, theirs = [], []
        for _ in range(args.runs):
            ours.append(time_thence(args.thence.resolve(), folder, query, out))
            seconds, rows = time_duckdb(folder, query)
            theirs.append(seconds)
        if not agree(duckdb.read_parquet(str(out)).fetchall(), rows):
            sys.exit(f"the results of query {number} differ")
        mine, peer = statistics.median(ours), statistics.median(theirs)
        totals = [totals[0] + mine, totals[1] + peer]
        print(
            f"{number:3}  thence {mine:5.2f} s  DuckDB {peer:5.2f} s  {mine / peer:5.2f}x as long"
        )
    mine, peer = totals
    print(f"all  thence {mine:5.2f} s  DuckDB {peer:5.2f} s  {mine / peer:5.2f}x as long")


if __name__ == "__main__":
    main()
