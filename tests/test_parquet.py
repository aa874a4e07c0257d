"""Parquet written by other tools goes through a join, and those tools read the result."""

import uuid
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_file_types import column, refusal, rows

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
    source = "SELECT t, CASE WHEN t % 5 > 0 THEN t % 90 END AS i FROM range(300) _(t)"
    names = ", ".join(f"c{n}" for n in range(22))
    db.execute(f"COPY (FROM (SELECT t, {VALUES} FROM ({source})) _(t, {names})) TO 'l.parquet'")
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


def test_old_timestamps_do_not_wrap_at_any_depth(thence):
    far, near = datetime(9999, 12, 31), datetime(2024, 1, 1)
    table = pa.table({"s": [{"n": 1, "since": near, "until": [near, far]}, None]})
    pq.write_table(table, "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    until = [near.isoformat(), far.isoformat()]
    assert column("FROM 'a.parquet'") == [{"n": 1, "since": until[0], "until": until}, None]


@pytest.mark.parametrize("length", ["600 hours", "14 months 2 days 1.125 seconds"])
@pytest.mark.parametrize("query", ["FROM 'a.parquet'", "FROM 'a.parquet' ORDER BY i"])
def test_intervals_survive_at_any_depth(thence, length, query):
    nested = "i, [i, NULL] AS l, {'n': 1, 'm': MAP {1: i}} AS s"
    duckdb.sql(f"COPY (SELECT {nested} FROM (SELECT INTERVAL '{length}' AS i)) TO 'a.parquet'")
    thence("sql", query, "-o", "o.parquet")
    as_text = "SELECT COLUMNS(*)::VARCHAR FROM '{}'".format
    expected = duckdb.sql(as_text("a.parquet")).fetchall()
    assert duckdb.sql(as_text("o.parquet")).fetchall() == expected
    assert pq.read_table("o.parquet").num_rows == 1
    text = expected[0][0]
    for path in "a.parquet", "o.parquet":
        assert rows(f"FROM '{path}'") == [
            {"i": text, "l": [text, None], "s": {"n": 1, "m": {"1": text}}}
        ]


def test_a_negative_time_is_not_written_as_49_days(thence):
    assert "epoch(x)" in refusal("SELECT [INTERVAL '-1 hour'] AS i", "-o", "o.parquet")


@pytest.mark.parametrize("ending", ["", "rarely repeats", "long"])
def test_text_in_runs_is_written_whole_with_its_range(thence, ending):
    runs = [("b", 900), (None, 70), ("", 70), (None, 1), ("é", 70_000), ("e", 1), ("b", 3_000)]
    texts = [text for text, length in runs for _ in range(length)]
    texts += {"": [], "rarely repeats": [f"c{n}" for n in range(40_000)], "long": ["d" * 99]}[
        ending
    ]
    pq.write_table(pa.table({"s": texts}), "a.parquet", use_dictionary=False)
    thence("sql", "SELECT s || '' AS s FROM 'a.parquet'", "-o", "o.parquet")
    written = pq.ParquetFile("o.parquet")
    assert written.read()["s"].to_pylist() == texts
    for group in range(written.num_row_groups):
        values = written.read_row_group(group)["s"]
        present = values.drop_null().to_pylist()
        stored = written.metadata.row_group(group).column(0).statistics
        assert (stored.min, stored.max) == (min(present), max(present))
        assert stored.null_count == values.null_count


def test_intervals_of_parquet_rs_are_signed(thence):
    duckdb.sql(f"COPY (SELECT to_milliseconds({2**32 - 1_000}) AS i) TO 'a.parquet'")
    rename_writer("a.parquet", b"parquet-rs version 59.0.0")
    assert column("FROM 'a.parquet'") == ["-00:00:01"]


@pytest.mark.parametrize("query", ["FROM 'a.parquet'", "FROM 'a.parquet' ORDER BY k"])
def test_a_uuid_is_its_text_and_is_written_as_a_uuid(thence, query):
    key = str(uuid.uuid5(uuid.NAMESPACE_DNS, "thence"))
    duckdb.sql(f"COPY (SELECT '{key}'::UUID AS k, [k, NULL] AS l FROM range(99)) TO 'a.parquet'")
    Path("b.csv").write_text(f"k,v\n{key},7\n")
    joined = f"SELECT DISTINCT k, l, v FROM 'a.parquet' JOIN 'b.csv' USING (k) WHERE l[1] = '{key}'"
    assert rows(joined) == [{"k": key, "l": [key, None], "v": 7}]
    thence("sql", query, "-o", "o.parquet")
    assert duckdb.sql("FROM 'o.parquet'").fetchall() == duckdb.sql("FROM 'a.parquet'").fetchall()
    thence("sql", query, "-o", "o.arrow")
    assert pa.ipc.open_file("o.arrow").read_all()["k"][0].as_py() == uuid.UUID(key)


# Old writers' slips, made by patching a footer. It is in Thrift's compact protocol, where a field
# begins with the step from the last field's number, and its type.
I64, LIST, STRUCT = 6, 9, 12
OLD_ROWS = [{"a": n % 3, "b": f"name {n % 5}"} for n in range(25)]


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


def field(step: int, number: int) -> bytes:
    return bytes([step << 4 | I64]) + varint(2 * number)


def patch_footer(path: str, patch: Callable[[bytes], bytes]) -> None:
    data = Path(path).read_bytes()
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    footer = patch(data[start:-8])
    Path(path).write_bytes(data[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")


def replace_in_footer(path: str, old: bytes, new: bytes) -> None:
    def patch(footer: bytes) -> bytes:
        assert footer.count(old) == 1
        return footer.replace(old, new)

    patch_footer(path, patch)


def rename_writer(path: str, name: bytes) -> None:
    old = pq.read_metadata(path).created_by.encode()
    replace_in_footer(path, varint(len(old)) + old, varint(len(name)) + name)


def write_old_rows(use_dictionary: bool) -> list[pq.ColumnChunkMetaData]:
    options = {"compression": "snappy", "write_statistics": False, "store_schema": False}
    table = pa.Table.from_pylist(OLD_ROWS)
    pq.write_table(table, "a.parquet", use_dictionary=use_dictionary, **options)
    group = pq.read_metadata("a.parquet").row_group(0)
    return [group.column(0), group.column(1)]


def assert_read_and_copied(thence: Callable[..., str], expected: list[dict]) -> None:
    assert pq.read_table("a.parquet").to_pylist() == expected
    assert rows("FROM 'a.parquet'") == expected
    thence("sql", "FROM 'a.parquet'", "-o", "o.parquet")
    assert pq.read_table("o.parquet").to_pylist() == rows("FROM 'o.parquet'") == expected


def test_a_dictionary_at_offset_zero_and_a_private_field(thence):
    for chunk in write_old_rows(use_dictionary=False):
        offset = field(2, chunk.data_page_offset)
        # Field 11 is the offset, field 15 a list of one struct, and field 12 an empty struct.
        private = bytes([4 << 4 | LIST, 1 << 4 | STRUCT]) + field(1, 162) + b"\0"
        back = bytes([STRUCT]) + varint(2 * 12) + b"\0"
        patched = offset + field(2, 0) + private + back + bytes([1 << 4 | LIST])
        replace_in_footer("a.parquet", offset + bytes([4 << 4 | LIST]), patched)
    assert_read_and_copied(thence, OLD_ROWS)


@pytest.mark.parametrize("writer", [b"parquet-mr", b"parquet-mr version 1.2.8 (build abc)"])
def test_a_chunk_whose_length_leaves_out_its_dictionary_header(thence, writer):
    for chunk in write_old_rows(use_dictionary=True):
        # The header ends with the dictionary's encoding, `is_sorted = false` and two stops.
        page = Path("a.parquet").read_bytes()[chunk.dictionary_page_offset :]
        header = page.index(b"\x12\0\0") + 3
        size, offset = chunk.total_compressed_size, field(2, chunk.data_page_offset)
        replace_in_footer("a.parquet", field(1, size) + offset, field(1, size - header) + offset)
    rename_writer("a.parquet", writer)
    assert_read_and_copied(thence, OLD_ROWS)


def test_a_repeated_group_with_no_annotation_in_a_file_that_counts_no_rows(thence):
    table = pa.table({"id": range(6), "phones": [None, [], [1], [2, 3], [None], [4]]})
    pq.write_table(table, "a.parquet", store_schema=False)
    # The group loses its converted type and its logical type, which both say that it is a list.
    replace_in_footer("a.parquet", b"phones\x15\x02\x15\x06\x4c\x3c\0\0", b"phones\x15\x02")
    groups = bytes([1 << 4 | LIST, 1 << 4 | STRUCT])
    replace_in_footer("a.parquet", b"\0" + field(1, 6) + groups, b"\0" + field(1, 0) + groups)
    expected = pq.ParquetFile("a.parquet").read_row_group(0).to_pylist()
    assert expected[3] == {"id": 3, "phones": {"list": [{"element": 2}, {"element": 3}]}}
    assert_read_and_copied(thence, expected)
