"""Parquet written by other tools goes through a join, and those tools read the result."""

from datetime import datetime

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

VALUES = """
    i::TINYINT, i::UINTEGER, i::UBIGINT + 18000000000000000000::UBIGINT, (i / 3)::FLOAT, i / 7,
    (i / 4)::DECIMAL(4, 2), (i / 4)::DECIMAL(15, 2), (i / 4)::DECIMAL(38, 9), i % 2 = 0,
    'é' || i, i::VARCHAR::BLOB, md5(i::VARCHAR)::UUID, json_object('n', i), [i, NULL],
    {'a': i, 'b': [{'c': 'x'}]}, MAP {'k': i}, DATE '9999-12-31' - i::INT,
    TIME '01:02:03' + to_seconds(i), make_timestamp_ns(i), to_timestamp(i),
    make_timestamp(i * 1000)::TIMESTAMP_MS, to_months(i::INT) + to_days(i::INT) + to_seconds(i)
"""


@pytest.mark.parametrize("flags", [[], ["--inner"], ["--memory", "1MB", "--compression", "zstd"]])
def test_every_duckdb_type_survives(thence, flags):
    db = duckdb.connect()
    rows = "SELECT t, CASE WHEN t % 5 > 0 THEN t % 90 END AS i FROM range(300) _(t)"
    names = ", ".join(f"c{n}" for n in range(22))
    db.execute(f"COPY (FROM (SELECT t, {VALUES} FROM ({rows})) _(t, {names})) TO 'l.parquet'")
    db.execute("COPY (FROM 'l.parquet' WHERE t % 3 = 0) TO 'r.parquet'")
    thence("join", "l.parquet", "r.parquet", "--at", "t", "--known", "t", "-o", "o.parquet", *flags)
    expected = "FROM 'l.parquet' l ASOF JOIN 'r.parquet' r ON l.t >= r.t ORDER BY l.t"
    assert db.sql("FROM 'o.parquet'").types == db.sql(expected).types
    as_text = "SELECT COLUMNS(*)::VARCHAR FROM ({})".format
    assert db.sql(as_text("FROM 'o.parquet'")).fetchall() == db.sql(as_text(expected)).fetchall()
    assert pq.read_table("o.parquet").num_rows == 300


@pytest.mark.parametrize("step", [1, 3, 1000])
def test_three_readers_agree_on_our_pages(thence, step):
    left = pl.select(t=pl.int_range(200_000))
    row = pl.col("t") // step
    right = left.gather_every(step, offset=5).with_columns(
        few=(row % 7).cast(pl.Int32),
        gaps=pl.when(row % 11 > 3).then(row % 5_000 / 8),
        unique=row.hash(),
        none=pl.lit(None, pl.Int64),
        label=(row % 3).cast(pl.String).cast(pl.Categorical),
    )
    left.write_parquet("l.parquet")
    right.write_parquet("r.parquet")
    thence("join", "l.parquet", "r.parquet", "--at", "t", "--known", "t", "-o", "o.parquet")
    expected = left.join_asof(right, on="t", coalesce=False)
    assert pl.read_parquet("o.parquet").schema == expected.schema
    assert pl.read_parquet("o.parquet").equals(expected)
    assert pl.from_arrow(pq.read_table("o.parquet")).rows() == expected.rows()
    assert duckdb.sql("FROM 'o.parquet'").fetchall() == expected.rows()
    # A filter reads the statistics.
    top = duckdb.sql(f"SELECT count(*) FROM 'o.parquet' WHERE \"unique\" >= {1 << 63}").fetchall()
    assert top == [((expected["unique"] >= 1 << 63).sum(),)]


def test_sparks_old_timestamps_do_not_wrap(thence):
    times = pa.array([datetime(1, 1, 1), datetime(2024, 1, 1), datetime(9999, 12, 31)])
    pq.write_table(pa.table({"t": times}), "t.parquet", use_deprecated_int96_timestamps=True)
    printed = thence("join", "t.parquet", "t.parquet", "--at", "t", "--known", "t", "--strict")
    assert printed.splitlines()[-1] == "9999-12-31T00:00:00,2024-01-01T00:00:00"
