#!/usr/bin/env python3
"""Holds a server under load: 100,000 rows a second come in while 32 clients query, windows move and
a new column is reloaded. Then it is killed under that load, and started again.

Every count must be whole batches, with all that had been acknowledged and none that had not been
sent. Exits 1 at a failed query, a wrong count, or a row that is lost or doubled.
"""

import argparse
import asyncio
import io
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import ads
import numpy as np
import polars as pl
from clients import Client, Server
from cluster import megabytes_of
from dashboards import QUERIES
from throughput import CLIENTS, INDEXED

RATE, BATCH, WRITERS = 100_000, 20_000, 4
TABLE = f"""CREATE TABLE ads ({ads.COLUMNS}, batch INT, day DATE AS (ts::DATE))
    WITH (time = 'ts', bucket = '1m', buffer = '30s', flush_rows = 1000000, grace = '1m');
    {"".join(f"CREATE INDEX ON ads USING {index};" for index in ads.INDEXES)}"""


class Load:
    def __init__(self) -> None:
        rng = np.random.default_rng(1)
        self.frames = [ads.frame(rng, BATCH, range(1)) for _ in range(50)]
        self.start, self.sent, self.acknowledged = time.time(), 0, 0
        self.unanswered: dict[int, bytes] = {}
        self.waits: list[float] = []

    async def post(self, client: Client, batch: int) -> None:
        await client.post(
            "/v1/tables/ads/rows", self.unanswered[batch], f"Idempotency-Key: {batch}\r\n"
        )
        del self.unanswered[batch]
        self.acknowledged += 1

    async def write(self, client: Client, first: int) -> None:
        for batch in range(first, sys.maxsize, WRITERS):
            due, body = self.start + batch * BATCH / RATE, io.BytesIO()
            await asyncio.sleep(due - time.time())
            times = pl.lit(int(due * 1e6)).cast(pl.Datetime("us"))
            rows = self.frames[batch % len(self.frames)].with_columns(ts=times, batch=batch)
            rows.write_ipc_stream(body)
            self.unanswered[batch], self.sent = body.getvalue(), self.sent + 1
            await self.post(client, batch)
            if await client.sql(f"SELECT count(*) FROM ads WHERE batch = {batch}") != [[BATCH]]:
                sys.exit(f"batch {batch} was acknowledged, and is not all there")

    async def query(self, client: Client, seed: int) -> None:
        rng = random.Random(seed)
        while True:
            make: Callable[[random.Random], str] = rng.choice(INDEXED)
            least, asked = self.acknowledged * BATCH, time.perf_counter()
            if make is QUERIES["sum by country"]:
                found = await client.sql("SELECT country, count(*) FROM ads GROUP BY country")
                rows = sum(row[1] for row in found)
                if rows % BATCH or not least <= rows <= self.sent * BATCH:
                    sys.exit(f"a count of {rows} is wrong")
            else:
                await client.sql(make(rng))
            self.waits.append(1_000 * (time.perf_counter() - asked))

    async def watch(self, server: Server, seconds: int) -> None:
        print("seconds  rows a second  queries a second  median ms  99% ms  median MB  most MB")
        for tenth in range(1, 11):
            before, sizes = self.acknowledged, []
            while time.time() < self.start + tenth * seconds / 10:
                sizes.append(megabytes_of(server.process.pid, "VmRSS"))
                await asyncio.sleep(0.25)
            waits, self.waits = statistics.quantiles(self.waits, n=100) + [len(self.waits)], []
            rates = [(self.acknowledged - before) * BATCH * 10 / seconds, waits[-1] * 10 / seconds]
            cells = [
                tenth * seconds / 10,
                *rates,
                waits[49],
                waits[98],
                statistics.median(sizes),
                max(sizes),
            ]
            print(
                *(
                    f"{cell:{width}.0f}"
                    for cell, width in zip(cells, [7, 14, 17, 10, 7, 10, 8], strict=True)
                ),
                flush=True,
            )
            if tenth == 3:
                await Client(server.port).sql(
                    "ALTER TABLE ads ADD COLUMN price AS (cost / nullif(clicks, 0))"
                )
        while not self.unanswered:
            await asyncio.sleep(0)


async def run(start: Callable[[], Server], seconds: int) -> None:
    server = start()
    try:
        await Client(server.port).sql(TABLE)
        load = Load()
        work = [load.write(Client(server.port), writer) for writer in range(WRITERS)]
        work += [load.query(Client(server.port), seed) for seed in range(CLIENTS)]
        tasks = [
            asyncio.create_task(coroutine) for coroutine in [load.watch(server, seconds), *work]
        ]
        for done in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            done.result()
        server.kill()
        for task in tasks:
            task.cancel()
        server = start()
        client, again = Client(server.port), list(load.unanswered)
        for batch in again:
            await load.post(client, batch)
        counts = await client.sql("SELECT count(*) FROM ads GROUP BY batch")
        if counts != [[BATCH]] * load.sent:
            sys.exit("rows were lost or doubled")
        print(
            f"killed with {len(again)} batch(es) unanswered; "
            f"{load.sent * BATCH} rows are there once"
        )
        tasks_run = await client.sql("SELECT kind, state, count(*) FROM system.tasks GROUP BY ALL")
        print(*(f"{count} {kind} {state}" for kind, state, count in tasks_run), sep=", ")
        if not {"move", "reload"} <= {kind for kind, state, _ in tasks_run if state == "done"}:
            sys.exit("no move or no reload has run: give it more --seconds")
    finally:
        server.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--thence", required=True, help="the release binary")
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--memory", default="2GB")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(
            run(lambda: Server(args.thence, Path(folder), "--memory", args.memory), args.seconds)
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())
