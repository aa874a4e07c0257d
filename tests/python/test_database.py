"""`thence.connect(DIR)`."""

import multiprocessing
import re

import polars as pl
import pytest
import thence


def one(db, query, params=None):
    return next(db.sql(query, params).rows())


def read(db, query):
    """The rows and the segments that a query reads, and the indexes that it uses."""
    plan = "".join(line for (line,) in db.sql(f"EXPLAIN ANALYZE {query}").rows())
    rows, segments = re.search(r"(\d+) rows read from (\d+) of", plan).groups()
    return int(rows), int(segments), re.findall(r"\((\w+) on", plan)


def test_what_can_be_stored_outlasts_the_connection(tmp_path):
    (tmp_path / "a.csv").write_text("k,t\nit's,1\nb,2\n")
    with thence.connect(tmp_path / "db") as db:
        db.source("file", tmp_path / "a.csv", key="k", known="t")
        db.source("frame", pl.DataFrame({"n": [1, 2]}), static=True)
        db.sql("FROM file WHERE k = $k OR t > ?", {"k": "it's", "1": 1}).head(1).view("first")
        db.view("passing", "FROM frame")
        db.sql("CREATE TABLE t AS FROM passing; INSERT INTO t VALUES (?)", [3])
        db.check("CREATE VIEW tried AS FROM file; FROM tried")
        db.function("half", lambda n: n / 2, returns=float, pure=True)
        with pytest.raises(thence.QueryError, match="session's own"):
            db.sql("ALTER TABLE t ADD COLUMN h DOUBLE AS (half(n))")
        assert db.stream("INSERT INTO t SELECT t * 10 FROM file").run().written == 2
    db = thence.connect(tmp_path / "db")
    assert db.sql("FROM system.definitions").to_polars()["name"].to_list() == ["file", "first", "t"]
    assert list(db.sql("FROM first").rows()) == [("it's", 1)]
    assert one(db, "SELECT list(n) FROM t") == ([1, 2, 3, 10, 20],)


def test_a_result_reads_the_table_as_it_is_when_used_and_one_snapshot_throughout(tmp_path):
    db = thence.connect(tmp_path)
    db.sql("CREATE TABLE t WITH (flush_rows = 1000) AS FROM range(20000)")
    count, batches = db.sql("SELECT count(*) FROM t"), db.sql("FROM t").batches()
    first = next(batches).num_rows
    db.sql("INSERT OVERWRITE t VALUES (1); MAINTAIN TABLE t")
    assert (first + sum(batch.num_rows for batch in batches), next(count.rows())) == (20000, (1,))


def test_a_forked_process_can_write(tmp_path):
    db = thence.connect(tmp_path)
    db.sql("CREATE TABLE t AS FROM range(1)")
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=db.sql, args=["INSERT INTO t FROM range(5)"]) for _ in range(3)]
    for step in ("start", "join"):
        for child in children:
            getattr(child, step)()
    assert one(db, "SELECT count(*) FROM t") == (16,)


def test_queries_read_only_what_they_need(tmp_path):
    db = thence.connect(tmp_path)
    db.sql("""CREATE TABLE t (ts BIGINT, k INT, u BIGINT, x DOUBLE)
        WITH (time = 'ts', flush_rows = 20000);
        CREATE INDEX ON t (k); CREATE INDEX ON t USING bloom (u); CREATE INDEX ON t USING range (x);
        INSERT INTO t SELECT i, i % 100, i * 7919 % 200003, i % 1000 / 10 FROM range(200000)""")
    assert read(db, "SELECT count(*) FROM t WHERE k = 5 OR NOT x >= 1") == (
        0,
        0,
        ["inverted", "range"],
    )
    assert read(db, "FROM t WHERE k IN (5, 6) AND ts < 40000") == (800, 2, ["inverted"])
    assert read(db, "FROM t WHERE u = 7919")[0] < 40_000
    assert read(db, "FROM t WHERE k > 5") == (200_000, 10, [])
    join = "FROM (VALUES (5, 70000), (6, 199999)) l(k, ts) ASOF JOIN t USING (k, ts)"
    assert read(db, join)[1] == 2
    db.sql("INSERT INTO t SELECT i, i % 100, 0, 0 FROM range(1000); SET thence.use_indexes = false")
    assert read(db, "FROM t WHERE k = 5") == (201_000, 11, [])
    db.sql("RESET thence.use_indexes")
    assert read(db, "FROM t WHERE k = 5") == (2_010, 11, ["inverted"])
