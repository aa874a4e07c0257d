"""Seeded random queries about what was known at each row's time, against trying every pair.

DuckDB is the model. It gets each snapshot spelled out, and the order of rows that thence promises.
The rows are late, tied, corrected, withdrawn and null. `THENCE_CASES=2000` runs more queries, and
`THENCE_SEED` runs others.
"""

import math
import os
import random
import re
import subprocess
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import BINARY

FIRST_SEED = int(os.environ.get("THENCE_SEED", 0))
CASES = int(os.environ.get("THENCE_CASES", 160))
QUERIES_PER_RUN = 20

# Each source's options, and the rows of it that were current at the time t.
LATEST = "QUALIFY row_number() OVER (PARTITION BY {} ORDER BY arrived DESC, seq DESC) = 1"
SOURCES = {
    "appended": ("event = 'paid', append_only = true", "FROM pay WHERE arrived <= t"),
    "delayed": ("delay = '5h'", "FROM pay WHERE arrived + INTERVAL 5 HOUR <= t"),
    "restated": ("event = 'paid'", f"FROM pay WHERE arrived <= t {LATEST.format('shop, paid')}"),
    "corrected": (
        "event = 'paid', id = 'id', deleted = 'gone'",
        f"FROM (FROM pay WHERE arrived <= t {LATEST.format('id')} OR id IS NULL) WHERE NOT gone",
    ),
    "closed": (
        "deleted = 'gone'",
        """FROM pay WHERE arrived <= t QUALIFY NOT bool_or(gone) OVER (PARTITION BY shop
           ORDER BY arrived, seq ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING)""",
    ),
}
DECLARED = (
    "CREATE SOURCE labels FROM 'labels.parquet' WITH (key = 'shop', known = 'ts');"
    + "".join(
        f"CREATE SOURCE {name} FROM 'pay.parquet' "
        f"WITH (key = 'shop', known = 'arrived', {options});"
        for name, (options, _) in SOURCES.items()
    )
)

KEYS = ["p.shop = l.shop"] * 4 + [
    "true", "p.shop IS NOT DISTINCT FROM l.shop", "p.shop = l.shop AND l.card = p.card",
]  # fmt: skip
BOUNDS = [
    "p.arrived <= l.ts", "l.ts > p.arrived", "p.paid > l.ts - INTERVAL '2 days'",
    "p.paid >= l.opened", "p.paid BETWEEN l.opened AND l.ts", "p.paid > l.ts - INTERVAL '1 month'",
    "p.arrived >= date_trunc('week', l.ts)", "(p.until IS NULL OR l.ts < p.until)",
    "p.paid < l.ts AND p.until > l.opened", "(l.opened IS NULL OR p.paid >= l.opened)",
    "p.cents < l.cap", "p.card >= l.card", "p.wild <= l.cap / 2", "NOT (p.price > l.cap)",
    "l.ts - p.paid < INTERVAL '3 days'", "p.paid::DATE < l.ts",
]  # fmt: skip
TESTS = ["p.cents > 10", "l.cap > 10", "p.card <> 'c1'", "p.seq % 7 <> l.n % 7", "p.card = l.card"]
AGGREGATES = [
    "count(*)", "count(p.cents)", "sum(p.cents)", "avg(p.cents)", "sum(p.wild)", "avg(p.wild)",
    "sum(p.price)", "avg(p.price)", "min(p.wild)", "max(p.wild)", "max(p.card)", "min(p.paid)",
    "stddev(p.cents)", "var_pop(p.cents / 8)", "covar_samp(p.cents, p.seq)", "bool_or(p.gone)",
    "regr_sxy(p.cents, p.seq)", "regr_avgx(p.cents, p.seq)", "regr_count(p.cents, p.id)",
    "count(DISTINCT p.card)", "count(DISTINCT p.cents)", "sum(DISTINCT p.cents)",
    "median(p.cents::DOUBLE)", "quantile_cont(p.seq::DOUBLE, 0.3)", "arg_max(p.card, p.seq)",
    "arg_min(p.cents, p.seq)", "first(p.cents ORDER BY p.paid DESC, p.seq)",
    "last(p.card ORDER BY p.seq)", "sum(ln(p.cents + 1))", "count_if(p.paid > l.opened)",
    "sum(CASE WHEN p.paid > l.ts - INTERVAL '1 day' THEN p.cents END)",
    "sum(CASE WHEN p.paid > l.opened THEN p.cents ELSE 0 END)", "sum(coalesce(p.cents, 1))",
    "string_agg(p.card ORDER BY p.seq)", "max(p.cents - l.cap)",
]  # fmt: skip


def tables(rng, left_rows, right_rows, shops):
    def maybe(value):
        return None if rng.random() < 0.06 else value

    def hour(most):
        return timedelta(hours=rng.randrange(most))

    hours = rng.choice([30, 1_500])
    start = datetime(2024, 2, 10)
    labels, pay = [], []
    for n in range(left_rows):
        ts = start + hour(hours)
        row = {"shop": rng.randrange(shops), "ts": ts, "opened": ts - hour(hours)}
        row |= {"cap": rng.randrange(40), "card": f"c{rng.randrange(4)}"}
        labels.append({"n": n} | {name: maybe(value) for name, value in row.items()})
    for seq in range(right_rows):
        paid = start + hour(hours)
        wild = rng.choice([math.nan, math.inf, 2.0**60] + [rng.randrange(-80, 80) / 4] * 60)
        row = {"id": rng.randrange(right_rows), "shop": rng.randrange(shops), "paid": paid}
        row |= {"arrived": paid + hour(hours // 4), "until": paid + hour(hours // 2)}
        row |= {"cents": rng.randrange(40), "card": f"c{rng.randrange(5)}", "wild": wild}
        row |= {"price": Decimal(rng.randrange(4_000)) / 100}
        fixed = {"seq": seq, "gone": rng.random() < 0.05}
        pay.append(fixed | {name: maybe(value) for name, value in row.items()})
    if rng.random() < 0.3:
        pay.sort(key=lambda row: row["arrived"] or start)
        pay = [row | {"seq": seq} for seq, row in enumerate(pay)]
    for name, rows in [("labels", labels), ("pay", pay)]:
        pq.write_table(pa.Table.from_pylist(rows), f"{name}.parquet", row_group_size=500)


def right_side(rng):
    """A relation `p`, and the conditions that tie it to the left row `l`."""
    name = rng.choice(list(SOURCES))
    time = rng.choice(["l.ts", "l.ts", "(l.ts - INTERVAL '7 hours')", None, None])
    bounds = rng.sample(BOUNDS, rng.randint(0 if time else 1, 2))
    tests = [rng.choice(KEYS), *bounds, *rng.sample(TESTS, rng.choice([0, 0, 1]))]
    snapshot = f" FOR SYSTEM_TIME AS OF {time}" if time else ""
    return f"{name}{snapshot} p", " AND ".join(tests)


def calls(rng, most=3):
    def call(index):
        test = rng.choice([None, None, rng.choice(BOUNDS + TESTS)])
        return (
            rng.choice(AGGREGATES) + (f" FILTER (WHERE {test})" if test else "") + f" AS a{index}"
        )

    return ", ".join(map(call, range(rng.randint(1, most))))


def lateral(rng):
    rows, test = right_side(rng)
    join = rng.choice([", LATERAL {}", " LEFT JOIN LATERAL {} ON w.a0 IS NOT NULL"])
    inner = f"(SELECT count(*) + l.n AS plus, {calls(rng)} FROM {rows} WHERE {test}) w"
    return f"SELECT l.n, w.* FROM labels l{join.format(inner)}", "l.n"


def scalar(rng):
    rows, test = right_side(rng)
    call = rng.choice([call for call in AGGREGATES if "l." not in call])
    return f"SELECT l.n, (SELECT {call} FROM {rows} WHERE {test}) AS a FROM labels l", "l.n"


def exists(rng):
    rows, test = right_side(rng)
    found = f"{rng.choice(['', 'NOT '])}EXISTS (FROM {rows} WHERE {test})"
    forms = [f"SELECT l.n FROM labels l WHERE {found}", f"SELECT l.n, {found} AS a FROM labels l"]
    return rng.choice(forms), "l.n"


def pairs(rng):
    rows, test = right_side(rng)
    kind = rng.choice(["", "LEFT"] + ([] if "SYSTEM" in rows else ["RIGHT", "FULL"]))
    return f"SELECT l.n, p.seq FROM labels l {kind} JOIN {rows} ON {test}", "l.n, p.seq"


def grouped(rng):
    rows, test = right_side(rng)
    key = rng.choice(["l.n", "l.n", "l.n // 2", "l.shop"])
    kind = rng.choice(["", "LEFT"])
    select = f"SELECT {key} AS g, max(l.cap) AS cap, {calls(rng)}"
    if "SYSTEM" in rows or rng.random() < 0.7:
        return f"{select} FROM labels l {kind} JOIN {rows} ON {test} GROUP BY 1", "min(l.n)"
    swapped = f"{select} FROM {rows} {kind and 'RIGHT'} JOIN labels l ON {test} GROUP BY 1"
    return swapped, "min((p.seq, l.n))"


def first_rows(rng):
    rows, test = right_side(rng)
    order = rng.choice(["p.arrived DESC, ", "p.cents, ", "p.paid DESC, p.card, ", ""]) + "p.seq"
    limit = rng.choice(["1", "3", "1 OFFSET 2"])
    first = f"FROM {rows} WHERE {test} ORDER BY {order} LIMIT {limit}"
    inner = f"SELECT p.seq, p.cents + l.cap AS c {first}"
    if rng.random() < 0.4:
        totals = f"SELECT count(*) AS k, sum(cents) AS c, sum(seq) AS s FROM ({first})"
        return f"SELECT l.n, w.* FROM labels l, LATERAL ({totals}) w", "l.n"
    join = rng.choice([", LATERAL {}", " LEFT JOIN LATERAL {} ON true"])
    return f"SELECT l.n, w.* FROM labels l{join.format(f'({inner}) w')} ORDER BY l.n, w.seq", None


def nearest(rng):
    """A tie may go either way, so only the time is compared."""
    test, order = rng.choice([("<=", "DESC"), ("<", "DESC"), (">=", "ASC")])
    tests = f"{rng.choice(KEYS)} AND p.arrived {test} l.ts AND {rng.choice(TESTS)}"
    inner = f"SELECT p.arrived FROM appended p WHERE {tests} ORDER BY p.arrived {order} LIMIT 1"
    return f"SELECT l.n, w.* FROM labels l LEFT JOIN LATERAL ({inner}) w ON true", "l.n"


def per_change(rng):
    rows = f"{rng.choice(list(SOURCES))} FOR SYSTEM_TIME AS OF l.ts p WHERE {rng.choice(KEYS)}"
    inner = rng.choice([
        f"SELECT seq, cents - lag(cents) OVER (ORDER BY paid, seq) AS a FROM {rows}"
        " ORDER BY seq DESC LIMIT 1",
        "SELECT max(k) AS a, count(*) + l.cap AS b"
        f" FROM (SELECT count(*) AS k FROM {rows} GROUP BY p.card)",
        f"SELECT p.card, sum(cents) AS a FROM {rows} GROUP BY 1 HAVING count(*) > 1",
        f"SELECT string_agg(p.card ORDER BY seq) AS a, count(*) AS b FROM {rows}",
    ])  # fmt: skip
    return f"SELECT l.n, w.* FROM labels l LEFT JOIN LATERAL ({inner}) w ON true ORDER BY ALL", None


SHAPES = (
    [lateral] * 4 + [grouped] * 3 + [first_rows, per_change, pairs] * 2 + [scalar, exists, nearest]
)


def in_model(query, order):
    query = re.sub(r"(\w+) FOR SYSTEM_TIME AS OF (\([^)]*\)|[\w.]+)", r"\1_at(\2)", query)
    return query if order is None else f"{query} ORDER BY {order}"


def model():
    db = duckdb.connect()
    db.sql("CREATE TABLE labels AS FROM 'labels.parquet'; CREATE TABLE pay AS FROM 'pay.parquet'")
    for name, (_, rows) in SOURCES.items():
        db.sql(f"CREATE VIEW {name} AS FROM pay; CREATE MACRO {name}_at(t) AS TABLE {rows}")
    return db


def same(ours, theirs):
    if isinstance(ours, float) and theirs is not None:
        return math.isclose(ours, theirs, rel_tol=1e-9, abs_tol=1e-9) or repr(ours) == repr(theirs)
    return ours == theirs


def results(thence, queries, *flags):
    """Runs the queries in one script, and returns the bytes of each one's result."""
    copies = [f"COPY ({query}) TO '{index}.csv'" for index, query in enumerate(queries)]
    thence("sql", DECLARED + ";".join(copies), *flags)
    return [open(f"{index}.csv", "rb").read() for index in range(len(queries))]


@pytest.mark.parametrize("run", range(max(1, CASES // QUERIES_PER_RUN)))
def test_a_query_gives_what_trying_every_pair_does(thence, run):
    rng = random.Random(FIRST_SEED + run)
    tables(rng, *rng.choice([(60, 300), (200, 40), (90, 200)]), shops=rng.choice([1, 3]))
    cases = [rng.choice(SHAPES)(rng) for _ in range(QUERIES_PER_RUN)]
    copies = [f"COPY ({query}) TO '{index}.parquet'" for index, (query, _) in enumerate(cases)]
    thence("sql", DECLARED + ";".join(copies))
    db = model()
    for index, (query, order) in enumerate(cases):
        ours = db.sql(f"FROM '{index}.parquet'").fetchall()
        theirs = db.sql(in_model(query, order)).fetchall()
        assert len(ours) == len(theirs), query
        for got, expected in zip(ours, theirs, strict=True):
            assert all(map(same, got, expected)), f"{query}\n{got}\n{expected}"


@pytest.mark.parametrize("run", range(max(1, CASES // 80)))
def test_one_huge_key_spills_and_gives_the_same_bytes(thence, run):
    rng = random.Random(FIRST_SEED + run)
    tables(rng, 1_500, 6_000, shops=1)
    swept = [call for call in AGGREGATES if not re.search(r"string_agg|- l\.cap", call)]
    queries = []
    for name in rng.sample(["appended", "restated", "corrected"], 2):
        rows = f"{name} FOR SYSTEM_TIME AS OF l.ts p WHERE p.shop = l.shop"
        window = f" FILTER (WHERE {rng.choice(BOUNDS)})"
        chosen = [call + rng.choice(["", window]) for call in rng.sample(swept, 8)]
        chosen += ["median(p.wild)", "count(DISTINCT p.cents)", "first(p.seq)", "last(p.seq)"]
        queries += [
            f"SELECT w.* FROM labels l, LATERAL (SELECT {', '.join(chosen)} FROM {rows}) w",
            f"SELECT w.* FROM labels l, LATERAL (SELECT seq FROM {rows}"
            " ORDER BY cents LIMIT 2 OFFSET 1) w",
        ]
    little = ["--memory", "1MB", "--threads", "3"]
    for query, ours, usual in zip(
        queries, results(thence, queries, *little), results(thence, queries), strict=True
    ):
        assert ours == usual, query
    analyzed = subprocess.run(
        [BINARY, "sql", f"{DECLARED} EXPLAIN ANALYZE {queries[0]}", "-vv", *little],
        capture_output=True, text=True, check=True,
    )  # fmt: skip
    assert "spilling to" in analyzed.stderr


@pytest.mark.parametrize("run", range(max(1, CASES // 40)))
def test_an_as_of_join_takes_the_latest_row_of_the_snapshot(thence, run):
    rng = random.Random(FIRST_SEED + run)
    tables(rng, 80, 120, shops=3)
    # A correction may move a row to another shop or card, or out of the filter.
    test = rng.choice(["p.shop = l.shop", "p.card = l.card", "p.shop = l.shop AND p.cents > 15"])
    query = f"SELECT l.n, p.seq FROM labels l ASOF LEFT JOIN corrected p ON {test}"
    thence("sql", DECLARED + query, "-o", "joined.parquet")
    db = model()
    expected = f"""SELECT l.n, (
        SELECT seq FROM corrected_at(l.ts) p WHERE {test} AND paid IS NOT NULL
        ORDER BY paid DESC, arrived DESC, seq DESC LIMIT 1) FROM labels l ORDER BY l.n"""
    assert db.sql("FROM 'joined.parquet'").fetchall() == db.sql(expected).fetchall(), query


@pytest.mark.parametrize("run", range(max(1, CASES // 40)))
def test_the_joins_windows_give_what_trying_every_pair_does(thence, run):
    rng = random.Random(FIRST_SEED + run)
    tables(rng, 80, 300, shops=3)
    flags, rows = [
        (["--append-only"], SOURCES["appended"][1]),
        (["--append-only", "--delay", "5h"], SOURCES["delayed"][1]),
        (["--append-only", "--strict"], "FROM pay WHERE arrived < t"),
        (["--id", "id"], f"FROM pay WHERE arrived <= t {LATEST.format('id')} OR id IS NULL"),
    ][run % 4]
    thence(
        "join", "labels.parquet", "pay.parquet", "--by", "shop", "--at", "ts", "--known", "arrived",
        "--event", "paid", "--window", "90m,1mo", "--aggregate", "count(*), max(cents) AS top",
        "-o", "joined.parquet", *flags,
    )  # fmt: skip
    db = model()
    db.sql(f"CREATE MACRO known_at(t) AS TABLE {rows}")
    windows = "".join(
        f""", LATERAL (SELECT count(*) AS count_{name}, max(cents) AS top_{name}
            FROM known_at(l.ts) p WHERE p.shop = l.shop AND paid <= l.ts AND paid > l.ts - {length})
        """
        for name, length in {"90m": "INTERVAL 90 MINUTE", "1mo": "INTERVAL 1 MONTH"}.items()
    )
    ours, theirs = db.sql("FROM 'joined.parquet'"), db.sql(f"FROM labels l{windows} ORDER BY n")
    assert ours.columns == theirs.columns
    assert ours.fetchall() == theirs.fetchall()


def test_the_joins_windows_refuse_a_row_that_may_be_a_correction(thence):
    Path("days.csv").write_text("tic,day\nA,2024-06-01\n")
    filings = "tic,period,filed,eps\nA,2023-12-31,2024-02-01,1\nA,2024-03-31,2024-05-01,2\n"
    join = [
        "join", "days.csv", "filings.csv", "--by", "tic", "--at", "day", "--known", "filed",
        "--event", "period", "--window", "1y", "--aggregate", "sum(eps)",
    ]  # fmt: skip
    Path("filings.csv").write_text(filings)
    assert thence(*join).endswith(",3\n")
    Path("filings.csv").write_text(filings + "A,2023-12-31,2024-05-02,5\n")
    refused = subprocess.run([BINARY, *join], capture_output=True, text=True)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "--id" in refused.stderr and "--append-only" in refused.stderr
    assert thence(*join, "--id", "tic,period").endswith(",7\n")
    assert thence(*join, "--append-only").endswith(",8\n")


def test_a_long_run_over_every_pair_says_so(thence):
    query = """SELECT sum((SELECT sum(b.i % (a.i + 1)) FROM range(3000000) b WHERE b.i < a.i))
               FROM range(3000000) a"""
    command = [BINARY, "sql", query, "--memory", "256MB"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as running:
        said = running.stderr.readline()
        running.terminate()
    assert "every pair" in said
