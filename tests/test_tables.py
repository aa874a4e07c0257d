"""Tables on a real disk: other readers, other processes, `kill -9` and a full disk."""

import os
import random
import resource
import signal
import subprocess
import time
from pathlib import Path

import duckdb
import polars as pl
import pyarrow.parquet as pq
import pytest
from conftest import BINARY
from running import Running, append, stream, until

pytestmark = pytest.mark.usefixtures("thence")

COMMAND = [BINARY, "sql", "--db", "db"]


def sql(text, code=0, **options):
    done = subprocess.run([*COMMAND, text], capture_output=True, text=True, **options)
    assert done.returncode == code, done.stderr
    return done.stderr if code else done.stdout.splitlines()[1:]


def test_any_tool_reads_a_segment():
    sql("""CREATE TABLE t WITH (time = 'ts', sort = 's') AS
        SELECT i, (i % 7)::INT AS n, nullif(i % 5, 0) / 4 AS x, 's' || i % 9 AS s,
            md5(i::TEXT) AS h,
          (i / 8)::DECIMAL(9, 3) AS p, TIMESTAMP '2024-01-01' + i * INTERVAL '1 second' AS ts
        FROM range(100000); MAINTAIN TABLE t; COPY t TO 'all.parquet'""")
    paths, expected = sql("SELECT path FROM system.segments"), pl.read_parquet("all.parquet")
    readers = pl.read_parquet, lambda path: pl.DataFrame(pq.read_table(path))
    for read in [*readers, lambda path: duckdb.read_parquet(path).pl()]:
        found = pl.concat(map(read, paths)).sort("_ordinal").drop("_ordinal")
        assert len(paths) == 2 and found.equals(expected)


def test_stored_definitions_work_from_another_folder_and_check_stores_none(thence):
    Path("p.csv").write_text("tic,day\nA,2024-03-01\n")
    sql("""CREATE SOURCE p FROM 'p.csv' WITH (key = 'tic', known = 'day');
        CREATE TABLE f (tic TEXT, filed DATE, eps DOUBLE) WITH (key = 'tic', known = 'filed');
        INSERT INTO f VALUES ('A', '2024-02-01', 1), ('A', '2024-04-01', 2);
        CREATE FUNCTION cents(x) AS 100 * x; CREATE TEMP VIEW gone AS SELECT 1;
        CREATE VIEW v AS SELECT p.*, cents(eps) FROM p ASOF JOIN f USING (tic)""")
    Path("elsewhere").mkdir()
    os.chdir("elsewhere")
    assert thence("sql", "--db", "../db", "FROM v").endswith("A,2024-03-01,100.0\n")
    assert "point in time" in thence("check", "--db", "../db", "CREATE VIEW w AS FROM v; FROM w")
    assert "no look-ahead found" in thence("audit", "--db", "../db", "FROM v")
    leak = [BINARY, "check", "--db", "../db", "SELECT day, eps FROM p JOIN f USING (tic)"]
    assert subprocess.run(leak, capture_output=True).returncode == 1
    os.chdir("..")
    assert sql("SELECT name FROM system.definitions ORDER BY 1") == ["cents", "f", "p", "v"]


def test_many_small_inserts_leave_few_files():
    sql("CREATE TABLE t (n INT) WITH (flush_rows = 20, grace = 0)")
    Path("all.sql").write_text("".join(f"INSERT INTO t VALUES ({n});" for n in range(1010)))
    subprocess.run([*COMMAND, "-f", "all.sql"], check=True)
    assert sql("MAINTAIN TABLE t; FROM t") == [str(n) for n in range(1010)]
    assert sum(len(files) for _, _, files in os.walk("db")) < 6


def test_writers_and_upkeep_under_kill_lose_no_acknowledged_row():
    sql("""CREATE TABLE t (who INT, n INT, ts TIMESTAMP, d AS (n + 1))
        WITH (time = 'ts', flush_rows = 40);
        CREATE INDEX ON t (n)""")
    rng, acknowledged = random.Random(1), set()
    for round in range(12):
        scripts = []
        for who in (2 * round, 2 * round + 1):
            rows = f"SELECT {who}, {{0}}, DATE '2024-01-01' + ((i + {{0}}) % 9)::INT FROM range(3)"
            steps = (f"INSERT INTO t {rows}; SELECT '{who},{{0}}' AS done;" for _ in range(400))
            scripts.append("".join(step.format(n) for n, step in enumerate(steps)))
        scripts.append("MAINTAIN TABLE t;" * 400)
        running = [
            subprocess.Popen([*COMMAND, script], stdout=subprocess.PIPE, text=True)
            for script in scripts
        ]
        acknowledged |= {running[0].stdout.readline(), running[0].stdout.readline()}
        time.sleep(rng.random() / 3)
        assert sql("SELECT count(*) % 3 FROM t") == ["0"]
        for process in running:
            process.kill()
            acknowledged |= set(process.stdout)
            assert process.wait() in (0, -signal.SIGKILL)
    found = sql(
        "SELECT who || ',' || n FROM t GROUP BY 1 HAVING count(*) = 3 AND min(d) = min(n) + 1"
    )
    assert sql("SELECT count(*) FROM t") == [str(3 * len(found))]
    assert len(acknowledged) > 12 and {ack.strip() for ack in acknowledged} - {"done"} <= set(found)


def fill_until_refused(**options):
    """Returns how many rows were acknowledged."""
    for step in range(1, 40):
        rows = 4 * step**3
        insert = f"INSERT INTO t SELECT md5((i * {step})::TEXT), '2024-01-01' FROM range({rows})"
        done = subprocess.run([*COMMAND, insert], capture_output=True, text=True, **options)
        if done.returncode:
            assert "cannot write to the database" in done.stderr
            return sum(4 * earlier_step**3 for earlier_step in range(1, step))
    raise AssertionError("the disk never filled")


def test_a_write_that_the_system_refuses_loses_nothing():
    def limited():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    sql("CREATE TABLE t (s TEXT, ts DATE) WITH (time = 'ts', flush_rows = 20000)")
    rows = fill_until_refused(preexec_fn=limited)
    assert "cannot write to the database" in sql("MAINTAIN TABLE t", 1, preexec_fn=limited)
    assert sql("MAINTAIN TABLE t; SELECT count(s) FROM t") == [str(rows)]


def test_a_full_disk_loses_nothing():
    Path("db").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", "db"]).returncode:
        pytest.skip("this user cannot mount a small disk")
    try:
        sql("CREATE TABLE t (s TEXT, ts DATE) WITH (time = 'ts', flush_rows = 5000)")
        rows = fill_until_refused()
        assert "No space left" in sql("MAINTAIN TABLE t", 1)
        assert sql("SELECT count(s) FROM t") == [str(rows)]
        subprocess.run(["mount", "-o", "remount,size=30m", "db"], check=True)
        assert sql("MAINTAIN TABLE t; SELECT count(s) FROM t") == [str(rows)]
    finally:
        subprocess.run(["umount", "db"], check=True)


def test_a_stream_writes_each_row_once_however_often_it_is_killed():
    job = """CREATE TABLE IF NOT EXISTS sums (t BIGINT, total BIGINT) WITH (flush_rows = 30);
        CREATE SOURCE a FROM 'a.csv' WITH (known = 't');
        INSERT INTO sums
        SELECT window_end, sum(v) FROM tumble(TABLE(a), DESCRIPTOR(t), 7) GROUP BY 1"""
    rng = random.Random(2)
    Path("a.csv").write_text("t,v\n0,0\n")
    for start in range(1, 2001, 200):
        with Running("--db", "db", "--follow", "--checkpoint-every", "5ms", job):
            for piece in range(start, start + 200, 20):
                append("a.csv", "".join(f"{t},{t % 11}\n" for t in range(piece, piece + 20)))
                time.sleep(rng.random() / 25)
    expected = [f"{t + 7},{sum(tick % 11 for tick in range(t, t + 7))}" for t in range(0, 1993, 7)]
    with Running("--db", "db", "--follow", job):
        until(lambda: len(sql("FROM sums")) >= len(expected))
    assert sql("FROM sums") == expected


def test_a_file_is_loaded_once_and_a_pipe_each_time():
    Path("a.csv").write_text("n\n1\n2\n")
    sql("CREATE TABLE t (n INT)")
    load = "--db", "db", "INSERT INTO t FROM 'a.csv'"
    assert "already" not in stream(*load).stderr and "already" in stream(*load).stderr
    for _ in range(2):
        stream(*load, "--checkpoint", "again")
        stream("--db", "db", "INSERT INTO t FROM '-'", stdin="n\n3\n")
    assert sql("FROM t") == ["1", "2", "1", "2", "3", "3"]


def test_a_window_waits_for_a_stream_that_is_catching_up():
    sql("""CREATE TABLE t (ts TIMESTAMP) WITH (time = 'ts');
        COPY (SELECT TIMESTAMP '2024-01-01' + i * INTERVAL '1 second' AS ts
            FROM range(3000000)) TO 'a.csv'""")
    job = "--db", "db", "--follow", "--memory", "16MB", "INSERT INTO t FROM 'a.csv'"
    with Running(*job):
        until(lambda: int(*sql("SELECT count(*) FROM t")) > 100_000)
    moved = "MAINTAIN TABLE t; SELECT tier FROM system.segments ORDER BY max_time DESC LIMIT 1"
    done = subprocess.run([*COMMAND, moved], capture_output=True, text=True, check=True)
    assert "catching up" in done.stderr and "offline" not in done.stdout
    with Running(*job):
        until(lambda: sql("SELECT count(*) FROM t") == ["3000000"])
        until(lambda: sql(moved) == ["offline"])


def test_a_job_is_the_same_from_another_folder_and_after_its_sources_are_said_again():
    Path("a.csv").write_text("t\n1\n2\n")
    Path("elsewhere").mkdir()
    source = "SOURCE a FROM 'a.csv' WITH (known = 't'); CREATE {} VIEW v AS FROM a"
    sql("CREATE TABLE t (t BIGINT); CREATE " + source.format(""))
    stream("--db", "db", "INSERT INTO t FROM v")
    sql("CREATE OR REPLACE " + source.format("OR REPLACE"))
    job = [BINARY, "stream", "--db", "../db", "INSERT INTO t FROM v"]
    subprocess.run(job, cwd="elsewhere", check=True)
    assert sql("FROM t") == ["1", "2"]
