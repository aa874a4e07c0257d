"""Inputs, outputs, checkpoints and databases in a real S3 server."""

import http.server
import os
import random
import subprocess
import threading
import time
from pathlib import Path

import pytest
from clustering import SCHEDULER, Folder, needs_cluster, run, write_sides
from conftest import BINARY
from running import Running, append, stream, until

pytestmark = [needs_cluster, pytest.mark.usefixtures("thence")]

PLACES = pytest.mark.parametrize("place", [(), ("--cluster", SCHEDULER)], ids=["here", "cluster"])
JOIN = "--by", "k", "--at", "t", "--known", "t", "--event", "e"


@pytest.fixture
def s3():
    return Folder()


@PLACES
@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl.gz", "arrow"])
def test_a_join_from_s3_to_s3(s3, suffix, place):
    write_sides(20_000, suffix)
    names = [f"left.{suffix}", f"right.{suffix}"]
    for name in names:
        s3.put(name)
    run("join", *(f"{s3.url}/{name}" for name in names), *JOIN, "-o", f"{s3.url}/out.csv", *place)
    assert s3.get("out.csv").decode() == run("join", *names, *JOIN).stdout


@PLACES
def test_folders_globs_and_partitions(s3, place):
    Path("a.csv").write_text("n\n1\n")
    for name in "t/day=2/a b.csv", "t/day=1/a.csv", "t/_SUCCESS", "t2/day=3/a.csv":
        s3.put("a.csv", name)
    for name, days in ("t", "12"), ("t/", "12"), ("t*/*/a.csv", "13"):
        assert run("sql", f"SELECT day FROM '{s3.url}/{name}'", *place).stdout.split()[1:] == list(
            days
        )
    for rows in 50_000, 3:
        run("sql", f"COPY (FROM range({rows})) TO '{s3.url}/out/'", *place)
        assert run("sql", f"FROM '{s3.url}/out'").stdout == run("sql", f"FROM range({rows})").stdout
    assert [name for name in s3.names() if name.startswith("out")] == [
        "out/_SUCCESS",
        "out/part-00000.parquet",
    ]


def test_a_large_output_goes_in_parts_or_not_at_all(s3):
    query = "SELECT i, repeat('x', 200) AS s, 1 // (i - {}) AS n FROM range(200000)"
    run("sql", query.format(199_999), "-o", f"{s3.url}/out.csv", code=1)
    assert s3.names() == []
    assert not s3.client.list_multipart_uploads(Bucket="data", Prefix=s3.prefix).get("Uploads")
    run("sql", query.format(-1), "-o", f"{s3.url}/out.csv")
    assert s3.get("out.csv").decode() == run("sql", query.format(-1)).stdout
    assert run("sql", f"SELECT count(s) AS n FROM '{s3.url}/out.csv'").stdout == "n\n200000\n"


def test_errors_and_a_profile(s3):
    assert "found no files" in run("sql", f"FROM '{s3.url}/a.csv'", code=1).stderr
    Path("a.csv").write_text("n\n1\n")
    s3.put("a.csv")
    wrong = os.environ | {"AWS_SECRET_ACCESS_KEY": "hunter2"}
    said = run("sql", f"FROM '{s3.url}/a.csv'", env=wrong, code=1).stderr
    assert "AWS_SECRET_ACCESS_KEY" in said
    assert "hunter2" not in said
    rest = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    keys = "".join(f"{name.lower()} = {os.environ[name]}\n" for name in os.environ.keys() - rest)
    Path("keys").write_text(f"[other]\naws_access_key_id = x\n[work]\n{keys}")
    profile = {
        "AWS_PROFILE": "work",
        "AWS_SHARED_CREDENTIALS_FILE": "keys",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    assert run("sql", f"FROM '{s3.url}/a.csv'", env=rest | profile).stdout == "n\n1\n"


@PLACES
def test_a_database_with_writers_that_race(s3, place):
    def sql(text):
        return run("sql", "--db", s3.url, text, *place).stdout.split()[1:]

    sql(
        "CREATE TABLE t (who INT, n INT, ts DATE) WITH (time = 'ts', grace = 0); CREATE INDEX "
        "ON t (n)"
    )
    inserts = [
        ";".join(f"INSERT INTO t VALUES ({who}, {n}, '2024-01-0{1 + n % 2}')" for n in range(30))
        for who in range(3)
    ]
    writers = [subprocess.Popen([BINARY, "sql", "--db", s3.url, script]) for script in inserts]
    assert [writer.wait(100) for writer in writers] == [0] * 3
    before = sql("FROM t")
    assert len(set(before)) == len(before) == 90
    assert (
        sql(
            "MAINTAIN TABLE t; ALTER TABLE t ADD COLUMN m AS (n + 1); RELOAD TABLE t; "
            "SELECT * EXCLUDE (m) FROM t"
        )
        == before
    )
    assert sql("SELECT sum(m) FROM t WHERE n = 7") == ["24"]
    sql("DROP TABLE t")
    assert not [name for name in s3.names() if name.startswith("tables")]


def test_a_store_that_ignores_conditions_is_refused():
    class Careless(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            self.wfile.write(b'HTTP/1.0 200 OK\r\nETag: "1"\r\nContent-Length: 0\r\n\r\n')

        def do_POST(self):
            self.do_PUT()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Careless) as store:
        threading.Thread(target=store.serve_forever, daemon=True).start()
        env = os.environ | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{store.server_port}"}
        said = run("sql", "--db", "s3://data/db", "CREATE TABLE t (n INT)", env=env, code=1).stderr
        store.shutdown()
    assert "ignores conditional writes" in said


@pytest.mark.parametrize("target", ["object", "file", "table"])
def test_a_stream_writes_once_through_kills(s3, target):
    source = "CREATE SOURCE a FROM 'a.csv' WITH (known = 't');"
    query = (
        "SELECT window_end AS t, sum(v) AS total FROM tumble(TABLE(a), DESCRIPTOR(t), 7) GROUP BY 1"
    )
    out = f"{s3.url}/out.csv" if target == "object" else "out.csv"
    job = source + query, "-o", out, "--checkpoint", f"{s3.url}/state", "--checkpoint-every", "20ms"
    read = "sql", f"FROM '{out}'"
    if target == "table":
        table = "CREATE TABLE IF NOT EXISTS sums (t BIGINT, total BIGINT);"
        job, read = (
            ("--db", s3.url, f"{table}{source}INSERT INTO sums {query}"),
            ("sql", "--db", s3.url, "FROM sums"),
        )
    Path("a.csv").write_text("t,v\n0,0\n")
    rng = random.Random(1)
    for start in range(1, 400, 100):
        with Running("--follow", *job):
            for t in range(start, start + 100):
                append("a.csv", f"{t},{t * t}\n")
                time.sleep(rng.random() / 100)
    with Running("--follow", *job) as last:
        time.sleep(2)
        assert last.stop() == 130
    until(lambda: any("state" in name for name in s3.names()))
    assert run(*read).stdout == stream(source + query).stdout.rsplit("\n", 2)[0] + "\n"
