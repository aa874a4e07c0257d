"""A float sum is the exact sum, rounded once, in whichever way thence comes to compute it."""

import csv
import io
import math
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest


def floats(rng, count, digits):
    return rng.normal(size=count) * 10.0 ** rng.integers(-digits, digits + 1, count)


def rows(text):
    return list(csv.reader(io.StringIO(text)))[1:]


@pytest.mark.parametrize("kind", ["", "LEFT"])
@pytest.mark.parametrize(
    ("argument", "model"),
    [
        ("x", lambda x, late: x),
        ("coalesce(x * 2, 0.1)", lambda x, late: 0.1 if x is None else x * 2),
        ("CASE WHEN p.t > l.t - 9 THEN x ELSE 0 END", lambda x, late: x if late else 0.0),
    ],
)
def test_in_a_range_join_whose_outer_rows_share_groups(thence, kind, argument, model):
    rng = np.random.default_rng(1)
    times, values = rng.integers(0, 900, 400), floats(rng, 400, 25)
    pq.write_table(pa.table({"t": times, "x": values}), "p.parquet")
    pq.write_table(pa.table({"g": np.arange(1000) % 7, "t": np.arange(1000)}), "l.parquet")
    query = f"""SELECT g, sum({argument}) FROM 'l.parquet' l
        {kind} JOIN 'p.parquet' p ON p.t <= l.t AND p.t > l.t - 30 GROUP BY g ORDER BY g"""
    assert "every pair" not in thence("sql", f"EXPLAIN {query}")
    terms = [[] for _ in range(7)]
    for at in range(1000):
        pairs = [(x, t > at - 9) for t, x in zip(times, values, strict=True) if at - 30 < t <= at]
        terms[at % 7] += [model(*pair) for pair in pairs or [(None, False)] * bool(kind)]
    expected = [math.fsum(term for term in group if term is not None) for group in terms]
    assert [float(total) for _, total in rows(thence("sql", query))] == expected


@pytest.mark.parametrize(("digits", "is_stored"), [(3, True), (60, False)])
def test_in_a_star_tree(thence, digits, is_stored):
    rng = np.random.default_rng(2)
    values = floats(rng, 3_000, digits)
    values[5] = math.inf
    pq.write_table(pa.table({"g": np.arange(3_000) % 3, "h": values > 0, "x": values}), "t.parquet")
    script = """CREATE TABLE t AS FROM 't.parquet';
        CREATE INDEX ON t USING star_tree (h, g) WITH (aggregates = 'sum(x)', max_leaf_rows = 1);
        RELOAD TABLE t"""
    thence("sql", "--db", "db", script)
    query = "SELECT sum(x), avg(x) FROM t GROUP BY g"
    totals = [math.fsum(values[group::3]) for group in range(3)]
    found = rows(thence("sql", "--db", "db", query))
    assert [list(map(float, row)) for row in found] == [[total, total / 1_000] for total in totals]
    if is_stored:
        assert "[0 rows read" in thence("sql", "--db", "db", f"EXPLAIN ANALYZE {query}")


def test_in_each_result_of_trigger_counting(thence):
    values = floats(np.random.default_rng(3), 200, 12)
    with open("a.csv", "w") as file:
        file.write("x\n" + "".join(f"{float(value)!r}\n" for value in values))
    query = "SELECT count(*) AS n, sum(x) AS s, var_pop(x) AS v FROM 'a.csv' TRIGGER COUNTING 7"
    results = list(csv.DictReader(io.StringIO(thence("stream", query))))
    assert results[-1]["n"] == "200"
    for result in results:
        terms = [Fraction(value) for value in values[: int(result["n"])]]
        assert float(result["s"]) == float(sum(terms))
        spread = sum(term * term for term in terms) * len(terms) - sum(terms) ** 2
        assert float(result["v"]) == float(spread) / len(terms) / len(terms)
