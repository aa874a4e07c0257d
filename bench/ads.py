"""The ads table of the storage benchmarks: seeded, synthetic, 30 days in time order."""

from datetime import date
from pathlib import Path

import numpy as np
import polars as pl

FIRST_DAY = date(2024, 1, 1)
DAYS, CAMPAIGNS, USERS = 30, 10_000, 20_000_000
COUNTRIES = [f"{chr(65 + code // 26)}{chr(65 + code % 26)}" for code in range(200)]
BROWSERS = ["chrome", "safari", "edge", "firefox", "samsung", "opera", "brave", "other"]
LOCALES = [f"l{code:02}" for code in range(40)]

COLUMNS = """ts TIMESTAMP, country VARCHAR, campaign INT, browser VARCHAR, locale VARCHAR,
    user_id BIGINT, clicks INT, cost DOUBLE"""

INDEXES = [
    "inverted (campaign)",
    "range (cost)",
    "bloom (user_id)",
    "sorted (country)",
    """star_tree (day, country, browser, locale)
    WITH (aggregates = 'count(*), sum(clicks), sum(cost), max(cost)', max_leaf_rows = 10000)""",
]


def zipf(rng: np.random.Generator, values: int, rows: int) -> np.ndarray:
    weights = 1 / np.arange(1, values + 1)
    return rng.choice(values, rows, p=weights / weights.sum())


def frame(rng: np.random.Generator, rows: int, days: range) -> pl.DataFrame:
    start = (FIRST_DAY - date(1970, 1, 1)).days * 86_400_000
    millis = start + np.sort(rng.integers(days.start * 86_400_000, days.stop * 86_400_000, rows))
    return pl.DataFrame(
        {
            "ts": pl.Series(millis * 1_000).cast(pl.Datetime("us")),
            "country": pl.Series(COUNTRIES).gather(zipf(rng, len(COUNTRIES), rows)),
            "campaign": zipf(rng, CAMPAIGNS, rows).astype(np.int32),
            "browser": pl.Series(BROWSERS).gather(rng.integers(0, len(BROWSERS), rows)),
            "locale": pl.Series(LOCALES).gather(rng.integers(0, len(LOCALES), rows)),
            "user_id": rng.integers(0, USERS, rows),
            "clicks": rng.integers(0, 10, rows).astype(np.int32),
            "cost": rng.integers(0, 10_000, rows) / 100,
        }
    )


def file(folder: Path, rows: int) -> Path:
    """A Parquet file of so many rows, which is made once."""
    path = folder / f"ads-{rows}.parquet"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(1)
        days = [
            frame(rng, rows // DAYS + (day < rows % DAYS), range(day, day + 1))
            for day in range(DAYS)
        ]
        pl.concat(days).write_parquet(path.with_suffix(".partial"), compression="snappy")
        path.with_suffix(".partial").rename(path)
    return path


def megabytes(path: Path) -> float:
    files = path.rglob("*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files if file.is_file()) / 2**20
