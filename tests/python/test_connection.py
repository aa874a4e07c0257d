"""SQL from Python: results, parameters, views, functions and `check`."""

import datetime as dt
import pickle
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import thence

EXAMPLES = Path(__file__).parents[2] / "examples"
JOINED = "SELECT p.*, f.eps FROM prices p ASOF LEFT JOIN filings f ON p.tic = f.tic"
EPS = [1.10, 1.25, 1.25, 1.18, 1.31, 0.10, 0.12]


@pytest.fixture
def db():
    with thence.connect() as db:
        db.source("prices", pd.read_csv(EXAMPLES / "prices.csv"), key="tic", known="date")
        db.source("filings", EXAMPLES / "filings.csv", key="tic", known="filed", event="period")
        yield db


def test_every_way_out_gives_the_same_rows(db, tmp_path):
    result = db.sql(JOINED)
    assert result.columns == ["tic", "date", "close", "eps"]
    assert result.write(tmp_path / "out.parquet") == 7
    for frame in [
        result.to_pandas(),
        result.to_polars(),
        result.to_arrow(),
        pa.Table.from_batches(result),
        pl.concat(result.batches("polars")),
        pd.concat(result.batches("pandas")),
        pa.table(result),
        pl.DataFrame(result),
        duckdb.sql("SELECT * FROM result"),
        pl.read_parquet(tmp_path / "out.parquet"),
    ]:
        assert pa.table(frame)["eps"].to_pylist() == EPS
    assert list(result.head(1).rows()) == [("ACME", dt.date(2024, 1, 15), 41.2, 1.1)]
    assert db.sql(f"{JOINED} WHERE false").to_polars().schema == result.to_polars().schema


def test_pandas_gets_exact_numbers_that_it_can_change(db):
    frame = db.sql(
        "FROM (VALUES (9007199254740993, true, 1.5::DOUBLE), (NULL, NULL, 2))"
    ).to_pandas()
    assert frame.dtypes.astype(str).tolist() == ["Int64", "boolean", "float64"]
    frame.iloc[0, 2] = 3
    assert frame.iloc[0].tolist() == [9007199254740993, True, 3]


def test_a_result_is_lazy_and_batches_come_before_the_end(db):
    seen = []
    db.function("spy", lambda i: seen.append(len(i)) or i, int, batch=True)
    result = db.sql("SELECT spy(i) AS i FROM range(1000000000000)")
    assert not seen
    batches = iter(result)
    assert next(batches)["i"][5].as_py() == 5
    assert 0 < sum(seen) < 10_000_000


@pytest.mark.parametrize(
    "value",
    [
        None,
        True,
        -(2**63),
        0.1,
        float("inf"),
        "'; DROP VIEW x; -- $a ? \\",
        b"\0\xff",
        Decimal("-1.10"),
        dt.date(2024, 2, 29),
        dt.datetime(2024, 2, 29, 1, 2, 3, 4),
        dt.datetime(2024, 2, 29, tzinfo=dt.timezone(dt.timedelta(hours=9))),
        [1, None, 3],
        np.int8(3),
        np.float32(0.5),
        np.bool_(True),
        pd.Timestamp("2024-01-01 10:00"),
    ],
)
def test_a_parameter_is_a_value(db, value):
    assert list(db.sql("SELECT $a, '$a'", params={"a": value}).rows()) == [(value, "$a")]


def test_parameters_by_place_in_lists_and_missing(db):
    query = "SELECT count(*) FROM prices WHERE tic IN ? AND date - ? > DATE '2024-02-01'"
    assert list(db.sql(query, [{"BOLT", "X"}, dt.timedelta(days=1)]).rows()) == [(1,)]
    assert list(db.sql(query, [[], dt.timedelta(0)]).rows()) == [(0,)]
    with pytest.raises(thence.QueryError, match=r"no value for \$tic"):
        db.sql("SELECT $tic")
    with pytest.raises(thence.UsageError, match="cannot be dict"):
        db.sql("SELECT ?", [{}])


def test_views_are_checked_as_a_whole(db):
    db.sql(f"{JOINED} WHERE p.tic = $tic", {"tic": "ACME"}).view("joined")
    db.view("level", "SELECT *, close / avg(close) OVER () AS level FROM joined")
    assert db.check("SELECT date, eps FROM level").time == "date"
    assert db.sql("SELECT eps FROM level").to_polars()["eps"].to_list() == EPS[:5]
    with pytest.raises(thence.LookAheadError, match="whole partition") as caught:
        db.check(db.sql("FROM level"))
    assert pickle.loads(pickle.dumps(caught.value)).columns == ["level"]
    assert db.check("FROM level", allow="level")
    assert db.audit("FROM level").columns == ["level"]
    assert db.audit("FROM joined")
    with pytest.raises(thence.Error, match="joined"):
        db.sql("FROM level").view("joined")
    assert len(db.sql("FROM level").to_arrow()) == 5


def test_an_undeclared_frame_is_queried_but_not_proved(db):
    db.source("plain", pl.DataFrame({"tic": ["ACME"]}))
    query = "FROM prices JOIN plain USING (tic)"
    assert len(db.sql(query).to_arrow()) == 5
    with pytest.raises(thence.LookAheadError, match="plain"):
        db.check(query)
    db.source("plain", pl.DataFrame({"tic": ["ACME"]}), static=True)
    assert db.check(query)


def test_functions_by_row_and_by_batch(db):
    @db.function
    def half(x: float) -> float | None:
        return x / 2

    @db.function(returns=pa.date32(), nulls=True, pure=True)
    def or_new_year(day):
        return day or dt.date(2024, 1, 1)

    db.function("twice", lambda x: x.to_numpy(zero_copy_only=False) * 2, "BIGINT", batch=True)
    rows = db.sql("SELECT half(i), half(NULL), twice(i), or_new_year(NULL) FROM range(1, 3)").rows()
    assert list(rows) == [(i / 2, None, 2 * i, dt.date(2024, 1, 1)) for i in (1, 2)]
    assert half(3) == 1.5
    assert db.check("SELECT date, or_new_year(date) FROM prices")
    with pytest.raises(thence.LookAheadError, match="pure=True"):
        db.check("SELECT date, half(close) FROM prices")
    db.function("short", lambda x: x[1:], int, batch=True)
    with pytest.raises(thence.Error, match="2 values for 3 rows"):
        db.sql("SELECT short(i) FROM range(3)").to_arrow()


@pytest.mark.parametrize("batch", [False, True])
def test_a_functions_exception_comes_back_as_itself(db, batch, tmp_path):
    raised = ZeroDivisionError("mine")

    def fail(_):
        raise raised

    db.function(fail, returns=int, batch=batch)
    result = db.sql("SELECT sum(fail(close)) FROM prices")
    for use in [result.to_arrow, lambda: list(result), lambda: result.write(tmp_path / "o.csv")]:
        with pytest.raises(ZeroDivisionError) as caught:
            use()
        assert caught.value is raised
    assert not list(tmp_path.iterdir())


def test_the_preview_is_escaped_and_short(db):
    page = db.sql("""SELECT '<script>' AS "<b>", i FROM range(1000000000000)""")._repr_html_()
    assert "&lt;script&gt;" in page and "<script>" not in page and "<b>" not in page
    assert page.count("<tr>") == 11
    assert (
        str(db.sql("SELECT 'a' || chr(27) AS x, NULL AS y")) == "x        y\na\\u001b  null\n1 row"
    )


def test_statements_other_than_queries(db):
    assert db.sql("CREATE VIEW v AS SELECT 1 AS a") is None
    assert next(db.sql("DESCRIBE v").rows())[0] == "a"
    assert "prices" in str(db.sql("EXPLAIN FROM prices").to_arrow())
    with pytest.raises(thence.Error, match="line 1, column 8"):
        db.sql("SELECT nothing FROM v")
    db.close()
    with pytest.raises(thence.UsageError, match="closed"):
        db.sql("SELECT 1")


def test_a_null_row_of_a_stream_is_nulls(db):
    kind = pa.struct([pa.field("a", pa.int64(), nullable=False), ("b", pa.string())])
    hidden = pa.array([False, False, True])
    structs = pa.StructArray.from_arrays([[1, 2, 3], ["x", "y", "z"]], type=kind, mask=hidden)
    db.source("x", pa.chunked_array([structs[1:]]))
    assert list(db.sql("FROM x").rows()) == [(2, "y"), (None, None)]


def test_polars_gets_an_interval_as_its_length(db):
    query = (
        "SELECT i, [{'i': i}] AS nested FROM (VALUES (INTERVAL '1 month -90 minutes'), (NULL)) t(i)"
    )
    expected = duckdb.sql(query).fetchall()
    assert db.sql(query).to_polars().rows() == expected
    assert [row for batch in db.sql(query).batches("polars") for row in batch.rows()] == expected
    fine = db.sql("SELECT INTERVAL '1 nanosecond' AS i").to_polars()["i"]
    assert fine.dt.total_nanoseconds().to_list() == [1]


@pytest.mark.parametrize("times", [[5, 6], [0, 6]])
@pytest.mark.parametrize(
    "dtype", ["str", "string[pyarrow]", "category", "object", "int64[pyarrow]"]
)
def test_pandas_columns_join_whether_or_not_every_row_matches(times, dtype):
    left = pd.DataFrame({"t": times})
    right = pd.DataFrame({"known": [1, 6], "name": pd.Series([7, 8]).astype(dtype)})
    expected = pd.merge_asof(left, right, left_on="t", right_on="known")["name"]
    pd.testing.assert_series_equal(
        thence.join(left, right, at="t", known="known")["name"], expected
    )
