#!/usr/bin/env python3
"""Times loading, adding a column, moving a day and opening a table, the first two beside DuckDB.

Every time is until the change is on disk. Needs a release build of the package: `pip install .`
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path

import ads
import duckdb
import thence

ADDED = "cost / nullif(clicks, 0)"
DIGEST = "SELECT count(*), sum(user_id), count(rate), round(sum(rate) / 1000) FROM ads"


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def load_and_add(source: Path, folder: Path) -> dict[str, float]:
    ours, theirs = thence.connect(folder / "db", quiet=True), duckdb.connect(folder / "ads.duckdb")
    ours.sql(f"CREATE TABLE ads ({ads.COLUMNS}) WITH (time = 'ts')")
    theirs.sql(f"CREATE TABLE ads ({ads.COLUMNS}); SET enable_progress_bar = false")
    load, add = f"INSERT INTO ads FROM '{source}'", "ALTER TABLE ads ADD COLUMN rate DOUBLE"
    found = {
        "load thence": seconds(lambda: ours.sql(load)),
        "load duckdb": seconds(lambda: theirs.sql(f"{load}; CHECKPOINT")),
        "add thence": seconds(lambda: ours.sql(f"{add} AS ({ADDED}); RELOAD TABLE ads")),
        "add duckdb": seconds(
            lambda: theirs.sql(f"{add}; UPDATE ads SET rate = {ADDED}; CHECKPOINT")
        ),
    }
    if list(ours.sql(DIGEST).rows()) != theirs.sql(DIGEST).fetchall():
        sys.exit("the tables differ")
    return found


def move(source: Path, folder: Path, days: int) -> float:
    """The first day of a table of so many, by a process that has not opened it before."""
    end, due = (ads.FIRST_DAY + timedelta(offset) for offset in (days, 3))
    thence.connect(folder, quiet=True).sql(
        f"""CREATE TABLE ads ({ads.COLUMNS}) WITH (time = 'ts');
        INSERT INTO ads FROM '{source}' WHERE ts < '{end}'"""
    )
    db = thence.connect(folder, quiet=True)
    taken = seconds(lambda: db.sql(f"MAINTAIN TABLE ads UNTIL '{due}'"))
    if list(db.sql("SELECT count(*) FROM system.segments WHERE tier = 'offline'").rows()) != [(1,)]:
        sys.exit("one day should have moved")
    return taken


def open_and_scan(source: Path, folder: Path, rows: int) -> dict[str, float]:
    thence.connect(folder, quiet=True).sql(
        f"""CREATE TABLE ads ({ads.COLUMNS}) WITH (time = 'ts', flush_rows = {rows // 10_000});
        INSERT INTO ads FROM '{source}'"""
    )

    def batches(query: str) -> int:
        return sum(batch.num_rows for batch in thence.connect(folder, quiet=True).sql(query))

    if batches("FROM system.segments") < 10_000:
        sys.exit("the table should have 10,000 segments")
    return {
        "open": seconds(partial(batches, "FROM ads LIMIT 0")),
        "scan": seconds(partial(batches, "FROM ads")),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000_000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir()) / "thence-bench")
    args = parser.parse_args()
    source = ads.file(args.data, args.rows)
    jobs: list[Callable[[Path], dict[str, float]]] = [
        partial(load_and_add, source),
        lambda folder: {"move of 3 days": move(source, folder, 3)},
        lambda folder: {"move of 30 days": move(source, folder, 30)},
        lambda folder: open_and_scan(source, folder, args.rows),
    ]
    taken: dict[str, list[float]] = {}
    for job in jobs * args.runs:
        with tempfile.TemporaryDirectory(dir=args.data) as folder:
            for name, seconds in job(Path(folder)).items():
                taken.setdefault(name, []).append(seconds)
    found = {name: statistics.median(all_runs) for name, all_runs in taken.items()}
    for name, seconds in found.items():
        print(f"{name:18}{seconds:8.3f} s")
    for job in ("load", "add"):
        print(
            f"{job}: thence leads DuckDB by {found[f'{job} duckdb'] / found[f'{job} thence']:.2f}x"
        )
    print(
        f"a move in ten times the table: {found['move of 30 days'] / found['move of 3 days']:.2f}x"
    )
    print(f"opening takes {found['open'] / found['scan']:.1%} of a scan")
    return 0


if __name__ == "__main__":
    sys.exit(main())
