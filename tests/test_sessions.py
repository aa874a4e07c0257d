"""Temporary tables, variables, samples, partitioned output, and functions with built-in names."""

import subprocess
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.dataset
import pytest
import thence as library
from conftest import BINARY

SOURCE = "CREATE SOURCE s FROM 's.csv' WITH (known = 't');"


def rows(script, connection=None):
    return list((connection or library.connect()).sql(script).rows())


def test_a_temporary_table_keeps_the_rows_that_it_was_given(thence):
    Path("t.csv").write_text("x\n1\n2\n")
    db = library.connect()
    db.sql("CREATE TEMP TABLE kept AS FROM 't.csv'")
    Path("t.csv").unlink()
    db.sql("CREATE OR REPLACE TEMP TABLE kept AS SELECT 10 * x AS x FROM kept")
    assert rows("FROM kept", db) == [(10,), (20,)]
    db.sql("DROP TABLE kept")
    with pytest.raises(library.Error, match="there is no table or view kept"):
        rows("FROM kept", db)


def test_no_row_goes_to_the_table_that_a_temporary_one_hides(thence):
    db = library.connect("db")
    db.sql("CREATE TABLE t AS SELECT 1 AS x; CREATE TEMP TABLE t AS SELECT 2 AS x")
    with pytest.raises(library.Error, match="t is a temporary table"):
        db.sql("INSERT INTO t VALUES (3)")
    assert rows("DROP TABLE t; FROM t", db) == [(1,)]


def test_a_summary_takes_columns_of_any_type():
    values = (
        r"[1] a, {'x': 1} b, NULL c, true d, INTERVAL 1 DAY e, '\x00ff'::BLOB f, 1.5::DECIMAL g"
    )
    found = rows(f"SELECT max, null_percentage FROM (SUMMARIZE SELECT {values})")
    assert [nulls for _, nulls in found] == [0, 0, 100, 0, 0, 0, 0]
    assert [greatest for greatest, _ in found[:6]] == [
        "[1]",
        "{'x': 1}",
        None,
        "true",
        "1 day",
        "00ff",
    ]


@pytest.mark.parametrize(
    "value",
    [
        "'it''s'",
        "0.1 + 0.2",
        "1e300",
        "NULL::DATE",
        "DATE '2024-02-29'",
        "INTERVAL 14 MONTH",
        "true",
        "TIMESTAMP '2024-11-03 01:30:00.5' AT TIME ZONE 'America/New_York'",
        "(SELECT 7)",
        "[1, 2]",
    ],
)
def test_a_variable_has_its_value_and_its_type(value):
    found = rows(f"""SET VARIABLE v = (SELECT 1 FROM range(1)); SET VARIABLE V = {value};
        SELECT getvariable('v') IS NOT DISTINCT FROM {value},
               arrow_typeof(getvariable('v')) = arrow_typeof({value})""")
    assert found == [(True, True)]


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ("SET VARIABLE top = 2; SELECT t, x / getvariable('top') FROM s", 0),
        ("SET VARIABLE top = (SELECT max(x) FROM s); SELECT t, x / getvariable('top') FROM s", 1),
        ("CREATE TEMP TABLE top AS SELECT max(x) AS m FROM s; SELECT t, x / m FROM s, top", 1),
        ("FROM s USING SAMPLE 1", 1),
    ],
)
def test_check_is_not_fooled_by_a_kept_result(thence, script, code):
    Path("s.csv").write_text("t,x\n1,1\n2,5\n")
    done = subprocess.run([BINARY, "check", SOURCE + script], capture_output=True, check=False)
    assert done.returncode == code, done.stderr


def test_a_sample_is_spread_out_and_depends_only_on_its_seed(thence):
    def sample(clause, threads):
        query = f"SELECT i FROM range(100000) r {clause}"
        return [int(i) for i in thence("sql", query, "--threads", threads).split()[1:]]

    for clause in ["USING SAMPLE 1000 ROWS", "TABLESAMPLE 1%"]:
        found = sample(clause, "1")
        assert found == sample(clause, "3") == sorted(set(found))
        assert found != sample(f"{clause} REPEATABLE (7)", "1")
        assert len(found) == pytest.approx(1000, abs=100)
        assert sum(found) / len(found) == pytest.approx(50_000, abs=3000)


def test_partitions_read_back_here_and_in_peers(thence):
    keys = ["a", "a/b=c", "..", "é %41", None]
    table = pa.table({"k": keys * 4000, "n": [i % 3 for i in range(20000)], "x": range(20000)})
    db = library.connect()
    db.source("t", table)
    db.sql("COPY t TO 'parts' (PARTITION_BY (k, n))")
    expected = sorted(zip(*table.to_pydict().values(), strict=True), key=lambda row: row[2])
    query = "SELECT k, n, x FROM 'parts/*/*/*.parquet' ORDER BY x"
    assert rows(query) == duckdb.sql(query).fetchall() == expected
    theirs = pyarrow.dataset.dataset("parts", partitioning="hive").to_table().sort_by("x")
    assert theirs["k"].to_pylist() == keys * 4000
    with pytest.raises(library.Error, match="has more than parts in it"):
        db.sql("COPY t TO 'parts' (PARTITION_BY n)")


def test_a_word_for_null_does_not_make_its_column_text(thence):
    Path("t.csv").write_text("x,k\n9,?\n?,a\n10,-\n")
    assert thence("sql", "FROM read_csv('t.csv', nullstr => '?')") == "x,k\n9,\n,a\n10,-\n"
    assert rows("SELECT max(x) FROM read_csv('t.csv', nullstr => '?')") == [(10,)]


@pytest.mark.parametrize("name", ["product", "mad", "hash", "add_business_days", "ewma", "age"])
def test_a_program_may_define_a_name_that_has_become_built_in(name):
    call = f"SELECT {name}(i, 2, 3) FROM range(2)"
    assert rows(f"CREATE FUNCTION {name}(a, b, c) RETURN a + b + c; {call}") == [(5,), (6,)]
    db = library.connect()
    db.function(name, lambda a, b, c: a + b + c, "BIGINT")
    assert rows(call, db) == [(5,), (6,)]
