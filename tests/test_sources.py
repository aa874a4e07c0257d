"""Declared sources against a plain model of the rule, and `audit` on a pandas program."""

import csv
import io
import random
import subprocess
import sys
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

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

    def text(when, hours):
        return when.isoformat() if hours else when.date().isoformat()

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
    hidden = "(SELECT k, filed AS day, id FROM (FROM r WHERE id >= 0 AND NOT gone))"
    if deletes:
        assert ids(f"FROM l ASOF LEFT JOIN {hidden} USING (k)") == [chosen(*row) for row in left]
    for _, at in left[:3]:
        expected = sorted(row["id"] for row in standing(right, at, wait, deletes))
        assert ids(f"FROM r FOR SYSTEM_TIME AS OF '{text(at, has_hours)}'") == expected


def run(*arguments, stdin=None):
    return subprocess.run(
        [BINARY, *arguments], input=stdin, capture_output=True, text=True, check=False
    )


def column(out, name):
    return [row[name] for row in csv.DictReader(io.StringIO(out))]


@pytest.mark.parametrize("zone", [None, "America/New_York"])
def test_bare_dates_among_timestamps_wait_alike_everywhere(thence, zone):
    rng, march = random.Random(1), datetime(2024, 3, 1)
    left = sorted(march + timedelta(hours=rng.randrange(5, 480, 6)) for _ in range(100))
    left = sorted(left + [march + timedelta(days=day) for day in range(20)])
    known = sorted(march + timedelta(hours=rng.randrange(0, 480, 6)) for _ in range(30))
    # The first bare date comes after the rows from which types are guessed.
    known = [march - timedelta(seconds=2500 - second) for second in range(2500)] + known
    write("l.csv", "t", [[at] for at in left])
    cells = [filed.date() if filed.time() == time() else filed for filed in known]
    write("r.csv", "id,filed", enumerate(cells))

    def chosen(at):
        wait = lambda filed: timedelta(days=filed.time() == time())  # noqa: E731
        return str(max(row for row, filed in enumerate(known) if filed + wait(filed) <= at))

    option = f", timezone = '{zone}'" if zone else ""
    query = f"""CREATE SOURCE l FROM 'l.csv' WITH (known = 't');
        CREATE SOURCE r FROM 'r.csv' WITH (known = 'filed'{option});
        SELECT t, id FROM l ASOF JOIN r"""
    flags = ["--timezone", zone] if zone else []
    for out in [
        thence("join", "l.csv", "r.csv", "--at=t", "--known=filed", *flags),
        thence("sql", "--check", query),
        thence("stream", query),
    ]:
        assert column(out, "id") == [chosen(at) for at in left]
    thence("audit", "--cuts=3", query)
    undeclared = run("sql", "FROM 'l.csv' ASOF JOIN 'r.csv' ON t >= filed")
    assert "has dates with no hour" in undeclared.stderr
    plain = query.replace("ASOF JOIN r", "JOIN r ON filed <= t")
    assert "may look ahead" in run("check", plain).stderr


ZONES = [
    "Asia/Tokyo",
    "America/New_York",
    "Europe/London",
    "UTC",
    "Pacific/Auckland",
    "Etc/GMT+12",
]


@pytest.mark.parametrize("zones", list(zip(ZONES, ZONES[1:] + ZONES[:1], strict=True)))
@pytest.mark.parametrize("order", [1, -1])
def test_a_day_is_usable_once_it_has_ended_in_its_zone(thence, zones, order):
    left, right = zones[::order]
    days = [date(2024, 3, 1) + timedelta(day) for day in range(40)]
    write("days.csv", "day", [[day] for day in days])

    def end(day, zone):
        return datetime.combine(day + timedelta(1), time(), ZoneInfo(zone)).astimezone(UTC)

    def chosen(at):
        usable = [day for day in days if day <= at and end(day, right) <= end(at, left)]
        return str(max(usable, default=""))

    sources = f"""CREATE SOURCE l FROM 'days.csv' WITH (known = 'day', timezone = '{left}');
        CREATE SOURCE r FROM 'days.csv' WITH (known = 'day', timezone = '{right}');"""
    query = sources + "SELECT l.day, r.day AS seen FROM l ASOF LEFT JOIN r"
    for out in [thence("sql", "--check", query), thence("stream", query)]:
        assert column(out, "seen") == [chosen(day) for day in days]
    same_day = sources + "SELECT l.day FROM l JOIN r ON l.day = r.day"
    leaks = any(chosen(day) != str(day) for day in days)
    assert run("check", same_day).returncode == leaks


def test_a_stream_refuses_what_it_cannot_tell(thence):
    write("l.csv", "t", [["2024-02-08 09:30:00"]])
    write("r.csv", "filed", [["2024-01-05 00:00:00"], ["2024-02-08 00:00:00"]])
    query = """CREATE SOURCE l FROM 'l.csv' WITH (known = 't');
        CREATE SOURCE r FROM 'r.csv' WITH (known = 'filed'); FROM l ASOF JOIN r"""
    done = run("stream", query)
    assert (done.returncode > 0, "is a midnight" in done.stderr) == (True, True)


def test_a_stream_loads_cells_as_the_table_has_them(thence):
    script = """CREATE TABLE t (v TEXT, p DECIMAL(20, 2), filed TIMESTAMP) WITH (known = 'filed');
        INSERT INTO t FROM '-'"""
    rows = "v,p,filed\n1.10,12345678901234567.89,2024-02-08 17:00:00\n+49,1,2024-02-09\n"
    done = run("stream", "--db=db", script.replace("TABLE", "TABLE IF NOT EXISTS"), stdin=rows)
    assert done.returncode == 0, done.stderr
    assert thence("sql", "--db=db", "FROM t").splitlines()[1:] == [
        "1.10,12345678901234567.89,2024-02-08T17:00:00",
        "+49,1.00,2024-02-09T23:59:59.999999",
    ]


@pytest.mark.parametrize(
    ("join", "note"),
    [
        ("ASOF JOIN r ON day >= filed", "ties"),
        ("ASOF JOIN r ON day >= filed AND v <> year(day)", "ties"),
        ("ASOF JOIN r ON day >= filed LATEST BY period, v", None),
        ("ASOF JOIN (FROM r WHERE v = 1) ON day >= period", "does not bound r.filed"),
        ("ASOF JOIN (FROM r WHERE v = 1) MATCH_CONDITION (day >= period) ON day >= filed", None),
    ],
)
def test_an_as_of_join_says_what_is_doubtful(thence, join, note):
    write("l.csv", "day", [["2024-08-01"]])
    write("r.csv", "period,filed,v", [["2024-06-30", "2024-07-20", v] for v in (1, 2)])
    source = "CREATE SOURCE r FROM 'r.csv' WITH (known = 'filed', event = 'period');"
    done = run("sql", f"{source} SELECT v FROM 'l.csv' {join}")
    assert done.returncode == 0, done.stderr
    assert [note in line for line in done.stderr.splitlines()] == [True] * (note is not None)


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
