"""Declared sources against a plain model of the rule, and `audit` on a pandas program."""

import csv
import io
import random
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path

import pandas as pd
import pytest
from conftest import BINARY

START = datetime(2024, 1, 1)


def write(name, header, rows):
    with open(name, "w", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows])


def standing(rows, at, wait, deletes):
    """The last version of each key and period that is usable at `at`, unless it is a deletion."""
    usable = [row for row in rows if row["filed"] + wait <= at]
    last = {(row["k"], row["period"]): row for row in sorted(usable, key=lambda row: row["filed"])}
    return [row for row in last.values() if not (deletes and row["gone"])]


@pytest.mark.parametrize("seed", range(12))
def test_joins_and_snapshots_follow_the_declarations(thence, seed):
    rng = random.Random(seed)
    has_hours, deletes, delay = seed % 2, seed % 3 > 0, rng.choice([None, None, 0, 5, 48])
    wait = timedelta(days=has_hours) if delay is None else timedelta(hours=delay)

    def moment(hours):
        return START + timedelta(days=rng.randrange(30), hours=rng.randrange(24) * hours)

    def text(time, hours):
        return time.isoformat() if hours else time.date().isoformat()

    left = [(rng.choice("abc"), moment(has_hours)) for _ in range(300)]
    right = [
        {"id": i, "k": rng.choice("ab"), "period": rng.randrange(8), "filed": moment(0)}
        | {"gone": rng.random() < 0.3}
        for i in range(150)
    ]
    write("l.csv", "k,t", [(k, text(t, has_hours)) for k, t in left])
    cells = [(row | {"filed": text(row["filed"], 0)}).values() for row in right]
    write("r.csv", "id,k,period,filed,gone", cells)
    options = f", delay = '{delay}h'" * (delay is not None) + ", deleted = 'gone'" * deletes
    sources = f"""CREATE SOURCE l FROM 'l.csv' WITH (known = 't');
        CREATE SOURCE r FROM 'r.csv'
        WITH (key = 'k', known = 'filed', event = 'period'{options});"""

    def ids(query):
        out = thence("sql", sources + query, "--memory", rng.choice(["1MB", "1GB"]))
        return [int(row["id"]) if row["id"] else None for row in csv.DictReader(io.StringIO(out))]

    def chosen(k, at):
        rows = [row for row in standing(right, at, wait, deletes) if row["k"] == k]
        return max(rows, key=lambda row: row["period"])["id"] if rows else None

    assert ids("FROM l ASOF LEFT JOIN r USING (k)") == [chosen(*row) for row in left]
    for _, at in left[:3]:
        expected = sorted(row["id"] for row in standing(right, at, wait, deletes))
        assert ids(f"FROM r FOR SYSTEM_TIME AS OF '{text(at, has_hours)}'") == expected


PROGRAM = """
import sys
import pandas as pd

source, out, kind = sys.argv[1:]
frame = {"parquet": pd.read_parquet, "arrow": pd.read_feather}[source.split(".")[-1]](source)
frame = frame.reset_index().sort_values("day")
assert frame.k.dtype == "category"
frame["running"] = frame.groupby("k", observed=True).v.cumsum() / 3
if kind == "leak":
    frame["scaled"] = frame.v / frame.v.max()
frame.to_parquet(out)
"""


@pytest.mark.parametrize(("name", "kind"), [("t.parquet", "safe"), ("t.arrow", "leak")])
def test_audits_pandas_in_its_own_formats(tmp_path, name, kind):
    days = pd.date_range(START, periods=40, name="day")
    frame = pd.DataFrame({"k": pd.Categorical(["a", "b"] * 20), "v": range(1, 41)}, index=days)
    {"t.parquet": frame.to_parquet, "t.arrow": frame.to_feather}[name](tmp_path / name)
    flags = f"--source t={name} --known t=day --cuts 2 --out-format parquet".split()
    program = [sys.executable, "-c", PROGRAM, "{t}", "{out}", kind]
    command = [Path(BINARY).resolve(), "audit", *flags, "--", *program]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == (kind == "leak"), done.stderr
    assert ('changed "scaled"' in done.stderr, '"running"' in done.stderr) == (
        kind == "leak",
        False,
    )
