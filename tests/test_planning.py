"""Plans grow no faster than their queries, and wide relations give the right answers."""

import subprocess
from pathlib import Path

import duckdb
import pytest
from conftest import BINARY

ADJUSTED = "SELECT k, CASE WHEN x > 5 THEN x - 1 ELSE x END AS x FROM {before}"


def chain(step, length, first="FROM 'a.csv'"):
    steps = (f", s{n + 1} AS ({step.format(before=f's{n}')})" for n in range(length))
    return f"WITH s0 AS ({first}){''.join(steps)}, last AS (FROM s{length}) "


@pytest.mark.parametrize(
    ("step", "query"),
    [
        (ADJUSTED, "FROM last WHERE x > 2"),
        (ADJUSTED + " WHERE x > 2", "FROM last"),
        (ADJUSTED + " GROUP BY ALL", "FROM last WHERE x > 2"),
        (ADJUSTED, "SELECT l.* FROM last l JOIN 'a.csv' r ON l.k = r.k AND l.x > 2"),
    ],
)
def test_a_filter_is_not_copied_at_each_step_of_a_chain(thence, step, query):
    Path("a.csv").write_text("k,x\n1,1\n2,2\n3,40\n")
    assert thence("sql", chain(step, 14) + query) == "k,x\n3,26\n"
    short, long = (thence("sql", f"EXPLAIN {chain(step, n)}{query}").count("CASE") for n in (7, 14))
    assert 0 < long <= 4 * short


def test_a_simple_condition_passes_one_that_is_held(thence):
    Path("a.csv").write_text("k,x\n1,1\n2,2\n3,40\n")
    plan = thence("sql", f"EXPLAIN {chain(ADJUSTED, 10)} FROM last WHERE x > 2 AND k = 3")
    assert "k = 3" in plan.splitlines()[-2]


def test_a_held_condition_still_guards_the_next(thence):
    Path("a.csv").write_text("k,x\n0,1\n3,40\n")
    query = chain(ADJUSTED, 10) + "FROM (FROM last WHERE x > 2) WHERE chr(k + 47)::INT = 2"
    assert thence("sql", query) == "k,x\n3,30\n"


@pytest.fixture
def wide(thence):
    """Writes 300 columns, with r * 1000 + c in row r of column c. Returns a result's text."""

    def text(*rows):
        header = [f"c{column}" for column in range(300)]
        lines = ([str(row * 1000 + column) for column in range(300)] for row in rows)
        return "".join(",".join(line) + "\n" for line in (header, *lines))

    Path("w.csv").write_text(text(2, 1, 3))
    return text


@pytest.mark.parametrize(
    ("query", "rows"),
    [
        ("FROM 'w.csv'", [2, 1, 3]),
        ("SELECT * FROM 'w.csv' w WHERE w.C299 > 2000 ORDER BY c7 DESC", [3, 2]),
        ("FROM 'w.csv' ORDER BY 300 LIMIT 1 OFFSET 1", [2]),
        ("FROM 'w.csv' ORDER BY nullif(c0, 3000) NULLS FIRST", [3, 1, 2]),
        ("FROM 'w.csv' ORDER BY row_number() OVER (ORDER BY c0 DESC)", [3, 2, 1]),
        ("WITH a AS (FROM 'w.csv' LIMIT 2), b AS (FROM a) FROM (FROM b) ORDER BY c1", [1, 2]),
        ("FROM 'w.csv' a WHERE EXISTS (FROM 'w.csv' b WHERE b.c0 > a.c0)", [2, 1]),
        ("(FROM 'w.csv' LIMIT 1) UNION ALL FROM 'w.csv' ORDER BY c0", [1, 2, 2, 3]),
        ("SELECT * REPLACE (c0 + 0 AS c0) FROM 'w.csv' WHERE c1 > 2000 ORDER BY c0 DESC", [3, 2]),
        ("SELECT * EXCLUDE (z) FROM (SELECT *, -c0 AS z FROM 'w.csv') ORDER BY z", [3, 2, 1]),
        ("SELECT * EXCLUDE (z) FROM (SELECT *, -c0 AS z FROM 'w.csv' ORDER BY z LIMIT 1)", [3]),
        ("FROM 'w.csv' EXCEPT (FROM 'w.csv' WHERE c0 > 1000)", [1]),
    ],
)
def test_a_wide_file_is_filtered_and_sorted(thence, wide, query, rows):
    assert thence("sql", query) == wide(*rows)


def test_a_wide_table_is_filled_and_read(thence, wide):
    script = """CREATE TABLE t AS FROM 'w.csv' LIMIT 1;
        INSERT INTO t FROM 'w.csv' WHERE c0 <> 2000 ORDER BY c0"""
    thence("sql", "--db", "db", script)
    assert thence("sql", "--db", "db", "FROM t WHERE c5 > 0 ORDER BY c9 DESC") == wide(3, 2, 1)


def test_a_column_named_within_is_an_operand(thence):
    Path("l.csv").write_text("k,t\nx,9\n")
    Path("r.csv").write_text("k,t,within,v\nx,3,false,30\nx,4,true,40\n")
    join = "SELECT v FROM 'l.csv' l ASOF JOIN 'r.csv' r ON l.k = r.k AND l.t >= r.t AND "
    for condition in [
        "NOT within WHERE v > 0",
        "NOT within WITHIN 7",
        "CASE WHEN within THEN false ELSE true END",
        "true IS DISTINCT FROM within AND v > 0",
    ]:
        assert thence("sql", join + condition) == "v\n30\n", condition


WIDE_SELECTS = [
    "SELECT k, {sums} FROM t GROUP BY k ORDER BY 1",
    "SELECT k % 2 AS odd, count(*) AS n, {sums} FROM t WHERE c1 > 1 GROUP BY ALL ORDER BY odd",
    "SELECT {sums} FROM t GROUP BY k + 1 HAVING count(*) > 1 ORDER BY max(c0) DESC",
    "SELECT {sums}, sum(sum(c0)) OVER () AS total FROM t GROUP BY k ORDER BY k",
    "SELECT {sums}, count(DISTINCT k) AS keys FROM t",
    "SELECT {lags} FROM t WINDOW w AS (PARTITION BY k ORDER BY c0) ORDER BY c0",
    "SELECT {lags}, rank() OVER (ORDER BY c1) AS r FROM t WINDOW w AS (ORDER BY c0) QUALIFY r > 2",
    "SELECT *, lag(c0) OVER (ORDER BY c0) AS before FROM t QUALIFY c0 > 2 ORDER BY c0",
    "SELECT {mixed} FROM t ORDER BY -c0",
    "SELECT {mixed}, (SELECT max(c0) FROM t) AS top FROM t ORDER BY c0",
    "SELECT *, (SELECT count(*) FROM t o WHERE o.k = t.k) AS n FROM t ORDER BY c0",
    "SELECT DISTINCT k, COLUMNS('c.*') * 0 FROM t ORDER BY k",
    "SELECT * FROM t a LEFT JOIN t b ON a.c0 = b.c0 + 1 ORDER BY a.c0",
    "SELECT * FROM t a ASOF JOIN t b ON a.k = b.k AND a.c0 > b.c0 ORDER BY a.c0",
    "SELECT * EXCLUDE (c3) FROM t WHERE k IN (SELECT c0 FROM t WHERE c0 < 2) OR c0 = 5 ORDER BY c0",
    "FROM t UNION ALL SELECT * REPLACE (c5 / 2 AS c5) FROM t ORDER BY ALL",
    "FROM t UNION FROM t ORDER BY c0",
    "SELECT f7, f9 FROM (SELECT k, {sums} FROM t GROUP BY k) ORDER BY k",
    "SELECT count(*) FROM (SELECT {sums} FROM t)",
]


@pytest.mark.parametrize("query", WIDE_SELECTS)
def test_a_wide_query_agrees_with_duckdb(thence, query):
    def each(item):
        return ", ".join(item.replace("#", str(column)) for column in range(210))

    thence("sql", f"COPY (SELECT i % 3 AS k, {each('i + # AS c#')} FROM range(6)) TO 't.parquet'")
    query = "WITH t AS (FROM 't.parquet') " + query.format(
        sums=each("sum(c#) AS f#"),
        lags=each("c# - lag(c#) OVER w AS f#"),
        mixed=each("coalesce(nullif(c#, 4), 0) * (k + 1) AS f#"),
    )
    thence("sql", query, "-o", "ours.parquet")
    assert duckdb.sql("FROM 'ours.parquet'").fetchall() == duckdb.sql(query).fetchall()


def test_aliases_that_double_are_computed_once(thence):
    Path("a.csv").write_text("k,x\n0,1\n3,2\n")
    doubled = ", ".join(f"a{n} + a{n} AS a{n + 1}" for n in range(40))
    query = f"SELECT a40 FROM (SELECT x * 3 // k AS a0, {doubled} FROM 'a.csv' WHERE k <> 0)"
    assert thence("sql", query) == f"a40\n{2**41}\n"


def test_a_column_too_large_for_a_batch_is_refused():
    query = "SELECT repeat('x', 999999) FROM range(5500)"
    done = subprocess.run([BINARY, "sql", query], capture_output=True, text=True, check=False)
    assert "more than 2 GB for one batch" in done.stderr
