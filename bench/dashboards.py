#!/usr/bin/env python3
"""Times warm dashboard queries through Python, beside DuckDB and ClickHouse, plain and tuned.

Each query runs with new constants every time, no tool has a cache of results or conditions, and all
answers must agree. The databases are kept in --data, and used again. Needs `pip install .`
"""

import argparse
import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import ads
import duckdb
import thence
from chdb import session

Ask = Callable[[str], Iterable[Sequence[Any]]]


def narrow(rng: random.Random) -> str:
    low = rng.randrange(9_990)
    return f"SELECT count(*) FROM ads WHERE cost BETWEEN {low / 100} AND {(low + 9) / 100}"


QUERIES: dict[str, Callable[[random.Random], str]] = {
    "sum by country": lambda rng: (
        f"SELECT country, sum(clicks) + {rng.randrange(10**6)} FROM ads GROUP BY country"
    ),
    "sum by day": lambda rng: (
        f"SELECT day, sum(clicks) FROM ads WHERE country = '{rng.choice(ads.COUNTRIES)}' "
        f"AND browser = '{rng.choice(ads.BROWSERS)}' GROUP BY day"
    ),
    "rare campaign": lambda rng: (
        f"SELECT count(*) FROM ads WHERE campaign = {rng.randrange(5_000, ads.CAMPAIGNS)}"
    ),
    "cost range": narrow,
    "one user": lambda rng: f"SELECT * FROM ads WHERE user_id = {rng.randrange(ads.USERS)}",
    "no index": lambda rng: (
        f"SELECT browser, max(user_id), sum(campaign) FROM ads WHERE clicks <> {rng.randrange(10)} "
        "GROUP BY browser"
    ),
}

DUCKDB_TUNING = [
    f"CREATE INDEX by_{column} ON ads ({column})" for column in ("campaign", "cost", "user_id")
]
CLICKHOUSE_TUNING = """,
    INDEX by_user user_id TYPE bloom_filter(0.01) GRANULARITY 1,
    PROJECTION by_country (SELECT country, sum(clicks) GROUP BY country),
    PROJECTION by_day (SELECT country, browser, day, sum(clicks) GROUP BY country, browser, day),
    PROJECTION by_campaign (SELECT campaign, count() GROUP BY campaign),
    PROJECTION by_cost (SELECT cost, count() GROUP BY cost)"""


def open_thence(source: Path, folder: Path, indexes: Sequence[str] = ads.INDEXES) -> Ask:
    db = thence.connect(folder, quiet=True)
    if not folder.exists():
        db.sql(
            f"""CREATE TABLE ads ({ads.COLUMNS}, day DATE AS (ts::DATE))
            WITH (time = 'ts', grace = 0);
            INSERT INTO ads FROM '{source}'"""
        )
        # The sorted index rewrites the segments, so it comes first.
        for index in sorted(indexes, key=lambda spec: not spec.startswith("sorted")):
            start = time.perf_counter()
            db.sql(f"CREATE INDEX ON ads USING {index}; RELOAD TABLE ads")
            print(f"{source.stem}: built {index.split()[0]} in {time.perf_counter() - start:.1f} s")
        db.sql("MAINTAIN TABLE ads")
    for kind, size in db.sql("SELECT kind, bytes FROM system.indexes").rows():
        print(f"{source.stem}: {kind} has {size / 2**20:.1f} MB")
    return lambda sql: list(db.sql(sql).rows())


def open_duckdb(source: Path, path: Path, tuning: list[str]) -> Ask:
    is_new, db = not path.exists(), duckdb.connect(path)
    db.sql("SET enable_progress_bar = false")
    if is_new:
        db.sql(f"CREATE TABLE ads AS SELECT *, ts::DATE AS day FROM '{source}'")
        db.sql("; ".join([*tuning, "CHECKPOINT"]))
    if tuning:
        db.sql("SET index_scan_percentage = 0.002")
    return lambda sql: db.execute(sql).fetchall()


def open_clickhouse(source: Path, db: Any, name: str, tuning: str) -> Ask:
    db.query("SET use_query_condition_cache = 0, use_query_cache = 0")
    db.query("SET output_format_json_quote_64bit_integers = 0")
    if not int(db.query(f"EXISTS TABLE {name}").data()):
        db.query(
            f"""CREATE TABLE {name} (ts DateTime64(6, 'UTC'), country LowCardinality(String),
            campaign Int32, browser LowCardinality(String), locale LowCardinality(String),
            user_id Int64, clicks Int32, cost Float64, day Date {tuning})
            ENGINE MergeTree ORDER BY {"(country, ts)" if tuning else "ts"}"""
        )
        db.query(f"INSERT INTO {name} SELECT *, toDate(ts, 'UTC') FROM file('{source}')")
        db.query(f"OPTIMIZE TABLE {name} FINAL")

    def ask(sql: str) -> list[Any]:
        text = db.query(sql.replace("FROM ads", f"FROM {name}"), "JSONCompactEachRow").data()
        return [json.loads(line) for line in text.splitlines()]

    return ask


def race(
    tools: dict[str, Ask], make: Callable[[random.Random], str], runs: int
) -> dict[str, float]:
    """Median milliseconds. Each tool answers the same queries, after as many others to warm it."""
    found, answers = {}, set()
    for name, ask in tools.items():
        rng, taken, seen = random.Random(1), [], []
        for sql in [make(rng) for _ in range(2 * runs)]:
            start = time.perf_counter()
            rows = ask(sql)
            taken.append(1_000 * (time.perf_counter() - start))
            seen.append(sorted([str(cell) for cell in row[len(row) > 3 : 7]] for row in rows))
        found[name] = statistics.median(taken[runs:])
        answers.add(str(seen))
    if len(answers) > 1:
        sys.exit(f"the answers differ for {make(random.Random(1))}")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000_000)
    parser.add_argument("--runs", type=int, default=25)
    parser.add_argument("--rebuild", action="store_true", help="load thence's tables again")
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir()) / "thence-bench")
    args = parser.parse_args()
    source, folder = ads.file(args.data, args.rows), args.data / f"dashboards-{args.rows}"
    folder.mkdir(exist_ok=True)
    for name in ("thence", "tenth", "lookup") * args.rebuild:
        shutil.rmtree(folder / name, ignore_errors=True)
    clickhouse = session.Session(str(folder / "clickhouse"))
    tools = {
        "thence": open_thence(source, folder / "thence"),
        "duckdb": open_duckdb(source, folder / "plain.duckdb", []),
        "clickhouse": open_clickhouse(source, clickhouse, "plain", ""),
        "duckdb tuned": open_duckdb(source, folder / "tuned.duckdb", DUCKDB_TUNING),
        "clickhouse tuned": open_clickhouse(source, clickhouse, "tuned", CLICKHOUSE_TUNING),
    }
    ours, theirs = ads.megabytes(folder / "thence"), ads.megabytes(folder / "plain.duckdb")
    print(f"with its indexes {ours:.0f} MB, or {ours / theirs:.2f}x DuckDB's {theirs:.0f} MB")
    print(f"{'ms':16}", *(f"{name:>17}" for name in [*tools, "lead over plain", "over tuned"]))
    for query, make in QUERIES.items():
        thence_ms, *peers = race(tools, make, args.runs).values()
        cells = [thence_ms, *peers, min(peers[:2]) / thence_ms, min(peers[2:]) / thence_ms]
        print(f"{query:16}", *(f"{cell:17.2f}" for cell in cells), flush=True)
    copied = open_thence(source, folder / "lookup", ["lookup (user_id)"])
    found = race(
        {"thence": copied, "duckdb tuned": tools["duckdb tuned"]}, QUERIES["one user"], args.runs
    )
    print("one user, by a lookup index:", *(f"{name} {ms:.2f} ms" for name, ms in found.items()))
    tenth = {"thence": open_thence(ads.file(args.data, args.rows // 10), folder / "tenth")}
    for query in list(QUERIES)[:2]:
        print(f"{query}, on a tenth: {race(tenth, QUERIES[query], args.runs)['thence']:.2f} ms")
    return 0


if __name__ == "__main__":
    sys.exit(main())
