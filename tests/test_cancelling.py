"""A statement that is cancelled stops, whatever it is doing, and a script says what it has left."""

import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from clustering import Cluster, run
from conftest import BINARY
from running import until
from serving import Server, ticks

pytestmark = pytest.mark.usefixtures("thence")

FOREVER = "SELECT max(i % 7) FROM range(1000000000000)"
SPIN = """CREATE TEMP FUNCTION spin(n BIGINT) RETURNS BIGINT LANGUAGE rhai
    AS 'let s = n; for j in 0..200000 { s += j } s';"""
FRAME = "OVER (ORDER BY i ROWS 200000 PRECEDING) AS w FROM range(400000)"
# Each would spend minutes in one task, between two of the pool's looks at the flag.
LONG_TASKS = {
    "script": f"{SPIN} SELECT sum(spin(i)) FROM range(8000)",
    "constant": "SELECT levenshtein(repeat('a', 500000), repeat('b', 500000))",
    "accumulator": f"SELECT max(w) FROM (SELECT sum(DISTINCT i) {FRAME})",
    "matches": "SELECT regexp_replace(repeat('A', 500000), '.*[^A-Z]|[A-Z]', 'b', 'g')",
    "mode": f"SELECT max(w) FROM (SELECT mode(i) {FRAME})",
    "patterns": r"SELECT count(*) FROM range(8000) WHERE i::TEXT ~ ('\w{40}' || i)",
}


def is_running(server, count):
    return f"\nthence_statements_running {count}\n".encode() in server.call("/metrics")[1]


def gets_busy(process):
    before = ticks(process)
    until(lambda: ticks(process) > before + 60)


def is_idle(process):
    before = ticks(process)
    time.sleep(0.5)
    return ticks(process) - before < 5


@pytest.mark.parametrize("name", LONG_TASKS)
def test_a_long_task_stops_when_its_client_goes(name):
    with Server() as server:
        connection = server.connection()
        connection.request("POST", "/v1/query", json.dumps({"sql": LONG_TASKS[name]}))
        gets_busy(server.process)
        connection.close()
        until(lambda: is_running(server, 0), seconds=20)


def test_a_script_that_is_cancelled_says_what_has_committed():
    script = f"""CREATE TABLE t (n INT); CREATE TEMP VIEW v AS SELECT 1; FROM v;
        INSERT INTO t VALUES (1), (2); INSERT INTO t {FOREVER}; INSERT INTO t VALUES (3)"""
    with Server() as server, ThreadPoolExecutor() as threads:
        answer = threads.submit(server.call, "/v1/query", {"sql": script, "id": "mine"})
        until(lambda: server.call("/v1/query", {"sql": "FROM t"})[1].get("rows"))
        assert server.call("/v1/query", {"sql": "SELECT 1", "id": "mine"})[0] == 409
        assert server.call("/v1/cancel", {"id": "other"}) == (200, {"found": False})
        assert server.call("/v1/cancel", {"id": "mine"}) == (200, {"found": True})
        error = answer.result(60)[1]["error"]
        assert error["code"] == "57014"
        assert error["committed"] == [
            {"statement": 1, "sql": "CREATE TABLE t (n INT)", "row_count": None},
            {"statement": 4, "sql": "INSERT INTO t VALUES (1), (2)", "row_count": 2},
        ]
        assert server.sql("FROM t") == [(1,), (2,)]
        assert server.call("/v1/query", {"sql": "SELECT 1", "id": "mine"})[0] == 200


def test_a_script_that_fails_says_what_has_committed():
    with Server() as server:
        server.sql("CREATE TABLE t (n INT)")
        script = "INSERT INTO t VALUES (1); INSERT INTO t VALUES (1 // 0); DROP TABLE t"
        error = server.call("/v1/query", {"sql": script})[1]["error"]
        assert [write["statement"] for write in error["committed"]] == [1]
        assert server.call("/v1/query", {"sql": "FROM nothing"})[1]["error"]["committed"] == []


def test_an_executor_stops_when_its_client_is_killed():
    with Cluster() as cluster:
        cluster.add()
        job = subprocess.Popen([BINARY, "sql", LONG_TASKS["script"], "--cluster", cluster.address])
        cluster.processes.append(job)
        gets_busy(cluster.processes[1])
        job.kill()
        until(lambda: is_idle(cluster.processes[1]), seconds=20)


READER = """import sys, thence
# With so little memory it reads only a few small batches ahead.
db = thence.connect(cluster=sys.argv[1], threads=1, memory="32MB")
batches = db.sql(sys.argv[2]).batches()
first = len(next(batches))
print("reading", flush=True)
input()
print(first + sum(map(len, batches)))"""


def test_a_result_is_kept_for_a_suspended_client_and_not_for_a_dead_one():
    def reader():
        query = "SELECT repeat('x', 100) || i FROM range(500000)"
        command = [sys.executable, "-c", READER, cluster.address, query]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        cluster.processes.append(process)
        assert process.stdout.readline() == b"reading\n"
        return process

    with Cluster() as cluster:
        cluster.add(), cluster.add()
        slow = reader()
        slow.send_signal(signal.SIGSTOP)
        kept = set(cluster.files())
        dead = reader()
        assert set(cluster.files()) > kept > set()
        dead.kill()
        until(lambda: set(cluster.files()) == kept)
        slow.send_signal(signal.SIGCONT)
        assert slow.communicate(b"\n", timeout=60)[0] == b"500000\n"
        until(lambda: not cluster.files())


def test_work_that_is_cut_into_steps_gives_what_it_would_whole():
    def one(query):
        return run("sql", query).stdout.splitlines()[1]

    lists = "SELECT i, unnest(range(n)) AS a, unnest(range(n // 3)) AS b"
    lists += " FROM (SELECT i, [2, 150000, 0, 70000, 3][i + 1] AS n FROM range(5))"
    expected = [
        (i, a, a if a < n // 3 else "")
        for i, n in enumerate([2, 150_000, 0, 70_000, 3])
        for a in range(n)
    ]
    assert run("sql", lists).stdout.splitlines()[1:] == [f"{i},{a},{b}" for i, a, b in expected]
    ranks = "SELECT i * 7919 % 300007 AS k, row_number() OVER (ORDER BY k) AS n FROM range(300007)"
    assert one(f"SELECT count(*) FROM ({ranks}) WHERE n = k + 1") == "300007"
    swapped = r"regexp_replace(repeat('abé', 900), '(a)(b)', '\2$\1', 'g')"
    assert one(f"SELECT {swapped}, regexp_count(repeat('abé', 900), 'b.')") == "b$aé" * 900 + ",900"
    assert (
        one(
            "SELECT levenshtein('kitten', 'sïtting'), levenshtein('', 'ab'), levenshtein('a', NULL)"
        )
        == "4,2,"
    )
    times = "SELECT range(TIMESTAMP '2000-01-01', TIMESTAMP '2001-01-01', INTERVAL 1 MILLISECOND)"
    assert "would make more than" in run("sql", times, code=1).stderr
