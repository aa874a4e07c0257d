"""Transactions, conflicts and dropped tables, through the command, the server and Python."""

import contextlib
import json
import os
import shutil
import stat
import subprocess
from pathlib import Path

import psycopg
import pytest
import thence as package
from conftest import BINARY
from psycopg import errors
from running import Running, append, text_of, until

pytestmark = pytest.mark.usefixtures("thence")

COMMAND = [BINARY, "sql", "--db", "db"]
HOURS = """CREATE TABLE t (v INT, ts TIMESTAMP) WITH (time = 'ts');
INSERT INTO t VALUES (1, '2024-01-01'), (2, '2024-01-02'); CREATE TABLE u (v INT, ts TIMESTAMP)"""
FIRST_DAY = "FOR PERIOD FROM '2024-01-01' TO '2024-01-02'"
SECOND_DAY = "FOR PERIOD FROM '2024-01-02' TO '2024-01-03'"


def sql(text, code=0):
    done = subprocess.run([*COMMAND, text], capture_output=True, text=True, timeout=120)
    assert done.returncode == code, done.stderr
    return done.stderr if code else done.stdout.split()[1:]


def files():
    return sorted(path for path in Path("db").rglob("*") if path.is_file())


@contextlib.contextmanager
def held_up(text):
    """A statement that reads `gate.csv`, and so has begun and cannot end until the block has."""
    os.mkfifo("gate.csv")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, text], **pipes) as process:
        with open("gate.csv", "w") as gate:
            yield process
            gate.write("n\n10\n")
        process.out, process.error = process.communicate(timeout=120)
    os.remove("gate.csv")


ADDED = "INSERT INTO t VALUES (7, '2024-01-01')"
ADDED_LATER = "INSERT INTO t VALUES (7, '2024-01-05')"
PLUS_TEN = "SELECT v + n AS v, ts FROM t, 'gate.csv'"
REFRESH = f"INSERT OVERWRITE u {PLUS_TEN}"
LOAD = "INSERT INTO u SELECT n, NULL FROM 'gate.csv'"
CORRECTION = f"INSERT OVERWRITE t {FIRST_DAY} {PLUS_TEN} WHERE ts < '2024-01-02'"


@pytest.mark.parametrize(
    ("slow", "rival", "is_conflict", "in_t", "in_u"),
    [
        (f"INSERT OVERWRITE t {PLUS_TEN}", ADDED, True, "1 2 7", ""),
        (f"CREATE OR REPLACE TABLE t AS {PLUS_TEN}", ADDED, True, "1 2 7", ""),
        (f"INSERT INTO t {PLUS_TEN}", ADDED, True, "1 2 7", ""),
        (f"INSERT OVERWRITE t {PLUS_TEN}", "MAINTAIN t", False, "11 12", ""),
        (CORRECTION, ADDED, True, "1 2 7", ""),
        (CORRECTION, f"{ADDED_LATER}; MAINTAIN t", False, "2 7 11", ""),
        (CORRECTION, f"INSERT OVERWRITE t {FIRST_DAY} FROM u", True, "2", ""),
        (CORRECTION, f"INSERT OVERWRITE t {SECOND_DAY} FROM u", False, "11", ""),
        (REFRESH, ADDED, False, "1 2 7", "11 12"),
        (REFRESH, "INSERT OVERWRITE t FROM u", True, "", ""),
        (REFRESH, f"{ADDED}; INSERT INTO u FROM t", True, "1 2 7", "1 2 7"),
        (LOAD, "CREATE OR REPLACE TABLE u AS FROM t", True, "1 2", "1 2"),
    ],
)
def test_a_write_fails_if_what_it_read_has_changed(slow, rival, is_conflict, in_t, in_u):
    sql(HOURS)
    with held_up(slow) as process:
        sql(rival)
    assert (process.returncode != 0, "conflict" in process.error) == (is_conflict, is_conflict)
    found = [" ".join(sql(f"SELECT v FROM {name} ORDER BY v")) for name in "tu"]
    assert found == [in_t, in_u]


def test_a_stream_stops_when_its_table_is_dropped():
    Path("a.csv").write_text("v\n1\n")
    sql("CREATE TABLE t (v INT)")
    with Running("--db", "db", "--follow", "INSERT INTO t FROM 'a.csv'") as job:
        until(lambda: sql("FROM t"))
        sql("DROP TABLE t")
        append("a.csv", "2\n")
        assert job.process.wait(60) == 1
    assert "the table t has been dropped" in text_of("stderr")


@pytest.mark.parametrize("tables", ["t, 'gate.csv'", "'gate.csv', t"])
def test_a_dropped_table_outlives_its_readers(tables):
    sql("CREATE TABLE t AS FROM range(100000)")
    with held_up(f"SELECT sum(i + n) AS total FROM {tables}") as process:
        sql("DROP TABLE t")
    assert process.out.split()[1:] == [str(sum(range(10, 100010)))], process.error
    sql("DROP TABLE IF EXISTS t")
    assert not list(Path("db/tables").iterdir())


def test_a_table_is_dropped_on_a_full_disk():
    Path("db").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", "db"]).returncode:
        pytest.skip("this user cannot mount a small disk")
    try:
        sql("CREATE TABLE t AS FROM range(100000); CREATE TABLE u AS SELECT 1")
        with pytest.raises(OSError, match="No space"):
            Path("db/filler").write_bytes(bytes(2 << 20))
        assert sql("DROP TABLE t; INSERT INTO u VALUES (2); SHOW TABLES") == ["u"]
    finally:
        subprocess.run(["umount", "db"], check=True)


def test_a_damaged_table_harms_no_other_and_can_be_replaced():
    sql("CREATE TABLE hurt AS SELECT 1 AS v; CREATE TABLE well AS SELECT 2 AS v")
    max(Path("db/tables").glob("hurt-*/log/*")).write_text("?")
    listing = [*COMMAND, "SELECT table_name, rows FROM system.tables"]
    done = subprocess.run(listing, capture_output=True, text=True, check=True)
    assert done.stdout.split()[1:] == ["hurt,", "well,1"] and "hurt cannot be read" in done.stderr
    sql("CREATE FUNCTION f(x) AS x; CREATE INDEX i ON well (v); DROP INDEX i; MAINTAIN well")
    assert sql("CREATE OR REPLACE TABLE hurt AS FROM well; FROM hurt") == ["2"]


def holders(phrase):
    """The permissions of each file that has it."""
    return [stat.S_IMODE(path.stat().st_mode) for path in files() if phrase in path.read_bytes()]


def test_a_password_is_private_and_goes_with_its_source():
    source = "SOURCE s (v INT) FROM 'kafka://127.0.0.1:9/t' WITH (sasl.password = '{}')"
    sql(f"CREATE TABLE t (v INT); CREATE {source.format('first-phrase')}; MAINTAIN t")
    assert holders(b"first-phrase") == [0o600]
    sql(f"CREATE OR REPLACE {source.format('second-phrase')}")
    sql(f"BEGIN; CREATE OR REPLACE {source.format('third-phrase')}; ROLLBACK")
    assert (holders(b"second-phrase"), holders(b"-phrase")) == ([0o600], [0o600])
    sql("DROP SOURCE s")
    assert holders(b"-phrase") == []


def test_format_1_gives_up_its_passwords_and_refuses_copies_that_it_cannot_tell():
    shutil.copytree(Path(__file__).parent / "stored/password-and-rollup/db", "db")
    assert holders(b"kept-phrase") and holders(b"dropped-phrase")
    sql("MAINTAIN t")
    assert (holders(b"kept-phrase"), holders(b"dropped-phrase")) == ([0o600], [])
    assert sql("SELECT name FROM system.definitions") == ["kept", "t"]

    late = "VALUES (5, '2024-01-01 10:10:00')"
    assert "INSERT OVERWRITE" in sql(f"INSERT INTO t {late}", 1)
    sql(f"INSERT OVERWRITE t {FIRST_DAY} {late}; MAINTAIN t; INSERT INTO t {late}; MAINTAIN t")
    assert sql("SELECT n FROM t") == ["5"]


def test_a_script_is_all_or_nothing_between_begin_and_commit():
    sql(HOURS)
    before = files()
    writes = """CREATE TABLE w AS FROM range(70000); CREATE VIEW x AS FROM w;
        INSERT INTO u SELECT i, NULL FROM x; DROP TABLE t"""
    assert sql(f"BEGIN; {writes}; SELECT count(*) FROM u; ROLLBACK") == ["70000"]
    assert "no column" in sql(f"BEGIN; {writes}; SELECT nope; COMMIT", 1)
    assert "has no end" in sql(f"BEGIN; {writes}", 1)
    assert "read-only" in sql(f"BEGIN READ ONLY; {writes}; COMMIT", 1)
    assert "semicolon" in sql("BEGIN DROP TABLE t; COMMIT", 1)
    assert files() == before
    sql(f"BEGIN; {writes}; COMMIT")
    assert sql("SELECT table_name, rows FROM system.tables") == ["u,70000", "w,70000"]


def test_a_transaction_gives_what_its_statements_give_one_by_one():
    steps = f"""INSERT INTO t VALUES (3, '2024-01-01 05:00:00'), (4, '2024-01-03'); FROM t;
        INSERT INTO t SELECT i, '2024-01-02' FROM range(70000);
        INSERT INTO t VALUES (5, '2024-01-01');
        ALTER TABLE t ADD COLUMN w INT; CREATE FUNCTION f(x) AS -x;
        ALTER TABLE t ADD COLUMN d AS (f(v));
        INSERT INTO t VALUES (6, '2024-01-04', 1); CREATE INDEX ON t (v); RELOAD t;
        INSERT OVERWRITE t {SECOND_DAY} SELECT max(v), max(ts), count(*) FROM t WHERE v > 9; FROM t;
        INSERT OVERWRITE t {FIRST_DAY} SELECT -v, ts, w FROM t WHERE ts < '2024-01-02'; FROM t"""
    after = "FROM t; SELECT missing_segments FROM system.indexes"
    alone = sql(f"{HOURS}; {steps}; RELOAD t; {after}")
    shutil.rmtree("db")
    assert sql(f"{HOURS}; BEGIN; {steps}; COMMIT; {after}") == alone


def test_psycopg_commits_rolls_back_and_is_cut_off(server):
    def values():
        return [row[0] for row in server.sql("FROM t")]

    with server.connect(autocommit=False) as db:
        db.execute("CREATE TABLE t (v INT)")
        db.cursor().executemany("INSERT INTO t VALUES (%s)", [(1,), (2,)])
        listed = "SELECT column_name FROM information_schema.columns WHERE table_name = 't'"
        assert db.execute(listed).fetchall() == [("v",)]
        assert server.refusal("FROM t")[1] == "42P01"
    assert values() == [1, 2]

    with server.connect(autocommit=False) as db:
        db.execute("INSERT OVERWRITE t VALUES (3)")
        with pytest.raises(errors.InvalidTextRepresentation):
            db.execute("INSERT INTO t VALUES ('four')")
        with pytest.raises(errors.InFailedSqlTransaction):
            db.execute("SELECT 1")
        assert db.execute("COMMIT").statusmessage == "ROLLBACK"

        db.execute("INSERT INTO t VALUES (5)")
        with pytest.raises(errors.UndefinedColumn), db.transaction():
            db.execute("INSERT OVERWRITE t VALUES (6)")
            db.execute("SELECT nope")
        server.sql("INSERT INTO t VALUES (7)")
        assert db.execute("FROM t").fetchall() == [(1,), (2,), (7,), (5,)]
    assert values() == [1, 2, 7, 5]

    before = files()
    db = server.connect(autocommit=False)
    db.execute("INSERT OVERWRITE t FROM range(70000)")
    assert len(list(Path("db").rglob("*.parquet"))) == 1
    db.close()
    until(
        lambda: not [path for path in files() if path.suffix == ".parquet" and path not in before]
    )
    assert values() == [1, 2, 7, 5]


def test_a_client_that_has_looked_cannot_write_over_what_came_since(server):
    server.sql("CREATE TABLE t AS SELECT 100 AS balance")
    with server.connect(autocommit=False) as one, server.connect(autocommit=False) as other:
        for db in one, other:
            (balance,) = db.execute("FROM t").fetchone()
            db.execute("INSERT OVERWRITE t VALUES (%s)", [balance - 30])
        one.commit()
        with pytest.raises(errors.SerializationFailure):
            other.commit()
        assert other.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
    assert server.sql("FROM t") == [(70,)]


def test_a_pipeline_begins_with_the_commit_that_makes_it_and_its_table(thence):
    from serving import Server

    Path("in").mkdir()
    Path("in/a.csv").write_text("v\n1\n")
    with Server("--allow-read", "in") as server:
        with server.connect(autocommit=False) as db:
            db.execute("CREATE TABLE t (v INT)")
            db.execute("CREATE PIPELINE p AS INSERT INTO t FROM 'in/a.csv'")
        assert until(lambda: server.sql("FROM t")) == [(1,)]


def test_a_transaction_over_http_is_one_request(server):
    server.sql("CREATE TABLE t (v INT)")
    assert "has no end" in server.refusal("BEGIN; INSERT INTO t VALUES (1)")[2]
    script = "INSERT INTO t VALUES (2); BEGIN; INSERT INTO t VALUES (3); SELECT nope; COMMIT"
    error = server.call("/v1/query", {"sql": script})[1]["error"]
    assert (error["code"], [write["statement"] for write in error["committed"]]) == ("42703", [1])
    assert server.refusal("BEGIN READ ONLY; DROP TABLE t; COMMIT")[:2] == (403, "25006")
    assert server.sql("BEGIN; INSERT INTO t VALUES (4); COMMIT; FROM t") == [(2,), (4,)]


def test_a_posted_row_that_lacks_a_key_takes_its_default(server):
    server.sql("CREATE TABLE t (id INT, n INT DEFAULT 1, s TEXT NOT NULL DEFAULT 'none')")
    rows = [{"id": 1, "n": 5, "S": "007"}, {"id": 2}, {"id": 3, "n": None}]
    body = "".join(json.dumps(row) + "\n" for row in rows)
    assert server.call("/v1/tables/t/rows", body)[0] == 200
    assert server.sql("FROM t") == [(1, 5, "007"), (2, 1, "none"), (3, None, "none")]


def test_python_has_transactions():
    with package.connect("db") as db:
        db.sql("CREATE TABLE t (v INT)")
        db.sql("BEGIN")
        db.sql("INSERT INTO t VALUES (1)")
        assert (list(db.sql("FROM t").rows()), sql("FROM t")) == ([(1,)], [])
        db.sql("COMMIT; BEGIN; INSERT INTO t VALUES (2)")
        with pytest.raises(package.Error):
            db.sql("INSERT INTO t VALUES ('three')")
        with pytest.raises(package.Error, match="rolled back"):
            db.sql("COMMIT")
        db.sql("BEGIN; INSERT INTO t VALUES (4)")
    assert sql("FROM t") == ["1"]
