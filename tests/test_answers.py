"""Answers that depend on more than a function and its arguments."""

import math
import os
import random
import subprocess
import zoneinfo
from fractions import Fraction
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import BINARY


@pytest.mark.parametrize("command", ["sql", "stream"])
def test_a_moving_frame_is_as_good_as_its_rows_taken_alone(thence, command):
    rng = random.Random(1)
    wild = [1e18, -3e25, math.inf, math.nan]
    values = [rng.choice(wild) if rng.random() < 0.03 else 1e9 + rng.random() for _ in range(2_000)]
    pq.write_table(pa.table({"t": range(len(values)), "x": values}), "a.parquet", row_group_size=97)
    query = """CREATE SOURCE a FROM 'a.parquet' WITH (known = 't');
        SELECT sum(x) OVER w, var_pop(x) OVER w FROM a WINDOW w AS (ORDER BY t ROWS 6 PRECEDING)"""
    for row, line in enumerate(thence(command, query).splitlines()[1:]):
        frame = values[max(row - 6, 0) : row + 1]
        total, variance = map(float, line.split(","))
        if not all(map(math.isfinite, frame)):
            assert not math.isfinite(total)
            continue
        mean = sum(map(Fraction, frame)) / len(frame)
        exact = sum((Fraction(value) - mean) ** 2 for value in frame) / len(frame)
        assert (total, variance) == (math.fsum(frame), pytest.approx(float(exact), rel=1e-13))
    assert row == len(values) - 1


def test_a_correlation_by_groups_keeps_the_spread_of_large_values(thence):
    query = "SELECT round(corr(1e12 + i, 1e12 - 2 * i), 9) AS r FROM range(9) GROUP BY i % 2"
    assert thence("sql", query) == "r\n-1.0\n-1.0\n"


def test_a_limit_changes_no_value(thence):
    Path("a.csv").write_text("v\n" + "9\n" * 900_000 + "0.25\n")
    assert thence("sql", "SELECT v, v // 2 AS half FROM 'a.csv' LIMIT 1") == "v,half\n9.0,4.5\n"


def test_a_table_finds_a_nan_of_either_sign(thence):
    pq.write_table(pa.table({"x": [-math.nan, -1.0, math.nan, 2.0]}), "a.parquet")
    thence("sql", "--db", "db", "CREATE TABLE t (x DOUBLE); INSERT INTO t FROM 'a.parquet'")
    counts = "SELECT count(*) AS n FROM t WHERE x > 1; SELECT count(*) AS n FROM t WHERE x < 0"
    assert thence("sql", "--db", "db", counts).split() == ["n", "3", "n", "1"]


@pytest.mark.parametrize(("release", "hour"), [("2999a", "21"), ("2001a", "13")])
def test_the_zone_rules_of_the_system_are_used_if_they_are_newer(tmp_path, release, hour):
    """In these, Berlin has moved to Tokyo's time."""
    tokyo = next(
        path for folder in zoneinfo.TZPATH if (path := Path(folder, "Asia/Tokyo")).exists()
    )
    (tmp_path / "Europe").mkdir()
    (tmp_path / "Europe/Berlin").write_bytes(tokyo.read_bytes())
    (tmp_path / "tzdata.zi").write_text(f"# version {release}\n")
    query = "SELECT hour(TIMESTAMPTZ '2024-01-15 12:00:00Z' AT TIME ZONE 'Europe/Berlin')"
    environment = os.environ | {"TZDIR": str(tmp_path)}
    done = subprocess.run([BINARY, "sql", query], env=environment, capture_output=True, text=True)
    assert done.stdout.split()[-1] == hour
