"""Which side a join holds, and right sides that several as-of joins share."""

import os
import re

import duckdb
import pytest

TABLES = {
    "firms": "SELECT (i * 37) % 120 AS firm, i % 7 AS sector, i AS n FROM range(150) t(i)",
    "prices": """SELECT nullif((i * 7919) % 110, 5) AS firm, i % 13 AS day, i / 8 AS price, i AS n
        FROM range(140000) t(i)""",
    "days": "SELECT 12 - i % 11 AS day, i % 3 AS kind, i AS n FROM range(15) t(i)",
}


def load(tables):
    db = duckdb.connect()
    for name, query in tables.items():
        db.execute(f"CREATE TABLE {name} AS {query}; COPY {name} TO '{name}.parquet'")
    return db, "".join(f"CREATE VIEW {name} AS FROM '{name}.parquet';" for name in tables)


@pytest.mark.parametrize("flags", [[], ["--memory", "1MB"]])
@pytest.mark.parametrize(
    ("keys", "joins"),
    [
        ("sector", "JOIN prices p USING (firm)"),
        ("p.day, f.firm", "LEFT JOIN prices p USING (firm)"),
        ("kind, p.n % 5", "JOIN prices p USING (firm) JOIN days d USING (day) WHERE p.n > f.n"),
    ],
)
def test_groups_keep_their_order_when_the_left_side_is_held(thence, keys, joins, flags):
    db, views = load(TABLES)
    query = f"SELECT {keys}, sum(price), count(*), median(price) FROM firms f {joins} GROUP BY ALL"
    scans = re.findall(r"(firms|prices)\.parquet", thence("sql", f"{views} EXPLAIN {query}"))
    assert scans == ["prices", "firms"]
    thence("sql", views + query, "-o", "out.parquet", *flags)
    first = f"[f.n, p.n{', d.n' if 'days' in joins else ''}]"
    expected = db.sql(f"{query} ORDER BY min({first})").fetchall()
    assert db.sql("FROM 'out.parquet'").fetchall() == expected


def test_an_aggregate_that_sees_the_order_keeps_the_sides(thence):
    db, views = load(TABLES)
    rest = "FROM firms f JOIN prices p USING (firm)"
    [(expected,)] = db.sql(f"SELECT last(p.n ORDER BY f.n, p.n) {rest}").fetchall()
    assert thence("sql", f"{views} SELECT last(p.n) AS n {rest}") == f"n\n{expected}\n"


QUOTES = {
    "trades": "SELECT i % 50 AS sym, i * 7919 % 30011 AS ts FROM range(3000) t(i)",
    "quotes": "SELECT i % 60 AS sym, i * 4999 % 30011 AS ts, i AS bid FROM range(30000) t(i)",
}


def markouts(sides):
    joins = (
        f"ASOF LEFT JOIN {side} q{n} ON t.sym = q{n}.sym AND t.ts + {100 * n} >= q{n}.ts"
        for n, side in enumerate(sides)
    )
    return f"SELECT t.*, q0.bid, q1.bid, q2.bid FROM trades t {' '.join(joins)} ORDER BY t.ts"


@pytest.mark.parametrize("flags", [[], ["--memory", "1MB"]])
@pytest.mark.parametrize(
    "side", ["quotes", "(SELECT sym, ts, max(bid) AS bid FROM quotes GROUP BY ALL)"]
)
def test_as_of_joins_read_one_right_side_once(thence, side, flags):
    db, views = load(QUOTES)
    query = markouts([side] * 3)
    plan = thence("sql", f"{views} EXPLAIN ANALYZE {query}", *flags)
    assert sorted(re.findall(r"quotes\.parquet.*\[(\d+) rows", plan)) == ["0", "0", "30000"]
    thence("sql", views + query, "-o", "out.parquet", *flags)
    assert db.sql("FROM 'out.parquet'").fetchall() == db.sql(query).fetchall()


def test_files_of_one_name_are_not_one_right_side(thence):
    db, views = load(QUOTES)
    os.mkdir("other")
    db.execute("COPY (SELECT * REPLACE (-bid AS bid) FROM quotes) TO 'other/quotes.parquet'")
    query = markouts(["'quotes.parquet'", "'other/quotes.parquet'", "'quotes.parquet'"])
    thence("sql", views + query, "-o", "out.parquet")
    assert db.sql("FROM 'out.parquet'").fetchall() == db.sql(query).fetchall()
