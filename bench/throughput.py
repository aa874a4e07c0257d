#!/usr/bin/env python3
"""Counts the indexed dashboard queries a second that 32 clients get from a server.

The peers are embedded DuckDB with its indexes and, if it is on the path, `clickhouse-server` with
the table sorted by country. All answers must agree. Run `dashboards.py` first, for the tables.
"""

import argparse
import asyncio
import json
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ads
import duckdb
import polars as pl
from clients import Client, Server
from dashboards import QUERIES

CLIENTS = 32
INDEXED = [make for name, make in QUERIES.items() if name != "no index"]
Ask = Callable[[str], Awaitable[Sequence[Sequence[Any]]]]

CLICKHOUSE = """<yandex><listen_host>127.0.0.1</listen_host><http_port>{port}</http_port>
<path>{folder}/</path><mark_cache_size>5368709120</mark_cache_size><timezone>UTC</timezone>
<logger><level>error</level></logger><users_config>config.xml</users_config>
<keep_alive_timeout>60</keep_alive_timeout><quotas><default/></quotas><profiles><default>
<output_format_json_quote_64bit_integers>0</output_format_json_quote_64bit_integers></default></profiles>
<users><default><password/><networks><ip>127.0.0.1</ip></networks><profile>default</profile>
<quota>default</quota></default></users></yandex>"""


@contextmanager
def clickhouse(source: Path, folder: Path) -> Iterator[int]:
    async def load() -> None:
        client = Client(port)
        print("ClickHouse", (await client.post("/", b"SELECT version()")).decode().strip())
        if await client.post("/", b"EXISTS TABLE ads") == b"1\n":
            return
        columns = b"""ts DateTime, country String, campaign Int32, browser String, locale String,
            user_id Int64, clicks Int32, cost Float64, day Date"""
        await client.post(
            "/", b"CREATE TABLE ads (%s) ENGINE MergeTree ORDER BY (country, ts)" % columns
        )
        rows = pl.read_parquet(source).with_columns(
            pl.col("ts").dt.epoch("s"), day=pl.col("ts").dt.date()
        )
        for part in rows.iter_slices(1_000_000):
            text = part.write_csv(include_header=False).encode()
            await client.post("/?query=INSERT+INTO+ads+FORMAT+CSV", text)
        await client.post("/", b"OPTIMIZE TABLE ads FINAL")

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    folder.mkdir(exist_ok=True)
    (folder / "config.xml").write_text(CLICKHOUSE.format(port=port, folder=folder))
    command = ["clickhouse-server", "--config-file=config.xml"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as process:
        try:
            while socket.socket().connect_ex(("127.0.0.1", port)) and process.poll() is None:
                time.sleep(0.1)
            asyncio.run(load())
            yield port
        finally:
            process.terminate()


def of_clickhouse(port: int) -> Ask:
    client = Client(port)

    async def ask(sql: str) -> Any:
        return json.loads(await client.post("/", f"{sql} FORMAT JSONCompact".encode()))["data"]

    return ask


def of_duckdb(db: duckdb.DuckDBPyConnection, threads: ThreadPoolExecutor) -> Ask:
    cursor = db.cursor()
    return lambda sql: asyncio.wrap_future(threads.submit(lambda: cursor.execute(sql).fetchall()))


async def measure(connect: Callable[[], Ask], seconds: float) -> tuple[float, str]:
    """The queries a second, and the answers to some fixed ones."""
    ask, rng, answers = connect(), random.Random(0), []
    for make in INDEXED * 3:
        rows = await ask(make(rng))
        answers.append(sorted([str(cell) for cell in row[len(row) > 3 : 7]] for row in rows))

    async def client(seed: int) -> int:
        ask, rng, count = connect(), random.Random(seed), 0
        while time.perf_counter() < start + seconds:
            await ask(INDEXED[(seed + count) % len(INDEXED)](rng))
            count += 1
        return count

    start = time.perf_counter()
    counts = await asyncio.gather(*map(client, range(CLIENTS)))
    return sum(counts) / (time.perf_counter() - start), str(answers)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--thence", required=True, help="the release binary")
    parser.add_argument("--rows", type=int, default=50_000_000)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir()) / "thence-bench")
    args = parser.parse_args()
    folder = args.data / f"dashboards-{args.rows}"
    with ExitStack() as stack:
        server, db = Server(args.thence, folder / "thence"), duckdb.connect(folder / "tuned.duckdb")
        stack.callback(server.kill)
        db.sql("SET GLOBAL index_scan_percentage = 0.002")
        threads = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        tools: dict[str, Callable[[], Ask]] = {
            "thence": lambda: Client(server.port).sql,
            "duckdb": lambda: of_duckdb(db, threads),
        }
        if shutil.which("clickhouse-server"):
            port = stack.enter_context(
                clickhouse(ads.file(args.data, args.rows), folder / "server")
            )
            tools["clickhouse"] = lambda: of_clickhouse(port)
        found = {
            name: asyncio.run(measure(connect, args.seconds)) for name, connect in tools.items()
        }
    for name, (rate, _) in found.items():
        print(
            f"{name:12} {rate:8.1f} queries a second, thence has {found['thence'][0] / rate:.1f}x"
        )
    if len({answers for _, answers in found.values()}) > 1:
        sys.exit("the answers differ")
    return 0


if __name__ == "__main__":
    sys.exit(main())
