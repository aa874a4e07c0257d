"""What the server does by itself: pipelines and upkeep, through failures and `kill -9`."""

import contextlib
import http.client
import random
import threading
import time
from pathlib import Path

import pytest
from running import append, text_of, until
from serving import Server

pytestmark = pytest.mark.usefixtures("thence")

SUMS = "SELECT window_end, sum(v) FROM tumble(TABLE(a), DESCRIPTOR(t), 10) GROUP BY 1"


def status(server, columns):
    return server.sql(f"SELECT {columns} FROM system.pipelines")[0]


def test_a_pipeline_pauses_resumes_and_says_what_went_wrong():
    Path("a.csv").write_text("t,v\n1,1\n12,2\n3,4\n")
    with Server("--allow-read", "a.csv") as server:
        server.sql(
            "CREATE TABLE sums (t BIGINT, v BIGINT); CREATE SOURCE a "
            "FROM 'a.csv' WITH (known = 't')"
        )
        assert (
            "ORDER BY"
            in server.refusal("CREATE PIPELINE p AS INSERT INTO sums FROM a ORDER BY v")[2]
        )
        assert (
            "late"
            in server.refusal(f"CREATE PIPELINE p WITH (late = 'x') AS INSERT INTO sums {SUMS}")[2]
        )
        server.sql(f"CREATE PIPELINE p AS INSERT INTO sums {SUMS}")
        assert "late = 'drop'" in until(lambda: status(server, "last_error")[0])
        replace = "CREATE OR REPLACE PIPELINE p WITH (late = 'drop'{}) AS INSERT INTO sums " + SUMS
        server.sql(replace.format(""))
        until(
            lambda: (
                status(server, "state, rows_written, late_rows, watermark")
                == ("running", 1, 1, "12")
            )
        )
        assert text_of("db/pipelines/p.late.csv").splitlines()[1].startswith("3,4,")
        server.sql("PAUSE PIPELINE p")
        append("a.csv", "25,8\n")
        server.kill()
        server.start()
        until(lambda: status(server, "state") == ("paused",))
        assert server.sql("FROM sums") == [(10, 1)]
        server.sql("RESUME PIPELINE p")
        until(lambda: server.sql("FROM sums") == [(10, 1), (20, 2)])

        append("a.csv", "26,oops\n31,16\n")
        until(lambda: "line 6" in str(status(server, "last_error")))
        server.sql(replace.format(", bad_rows = 'drop'"))
        until(lambda: status(server, "state, rejected_rows, rows_written") == ("running", 1, 3))
        assert server.sql("FROM sums") == [(10, 1), (20, 2), (30, 8)]

        server.sql("CREATE OR REPLACE SOURCE a FROM 'a.csv' WITH (known = 't', max_diff = 5)")
        server.sql("PAUSE PIPELINE p; RESUME PIPELINE p")
        until(lambda: "has changed" in status(server, "last_error")[0])
        assert server.sql("DROP PIPELINE p; FROM system.pipelines") == []


def test_a_pipeline_that_is_edited_or_renamed_goes_on_unless_it_is_to_start_again():
    Path("a.csv").write_text("n\n1\n")
    with Server("--allow-read", "a.csv") as server:

        def holds(*numbers):
            until(lambda: server.sql("FROM t") == [(number,) for number in numbers])

        server.sql("CREATE TABLE t (n INT); CREATE PIPELINE p AS INSERT INTO t FROM 'a.csv'")
        holds(1)
        negated = "AS INSERT INTO t SELECT -n FROM 'a.csv'"
        server.sql(f"CREATE OR REPLACE PIPELINE p {negated}")
        append("a.csv", "2\n")
        holds(1, -2)
        assert "the pipeline p loads" in server.refusal(f"CREATE PIPELINE q {negated}")[2]
        server.sql(f"DROP PIPELINE p; CREATE PIPELINE q {negated}")
        append("a.csv", "3\n")
        holds(1, -2, -3)

        distinct = "AS INSERT INTO t SELECT DISTINCT n FROM 'a.csv'"
        assert "cannot go on" in server.refusal(f"CREATE OR REPLACE PIPELINE q {distinct}")[2]
        server.sql(f"CREATE OR REPLACE PIPELINE q WITH (checkpoint = 'again') {distinct}")
        holds(1, -2, -3, 1, 2, 3)
        server.sql("CREATE OR REPLACE TABLE t (n BIGINT)")
        holds(1, 2, 3)


def test_two_pipelines_may_load_one_file_into_one_table():
    Path("a.csv").write_text("n\n1\n2\n")
    with Server("--allow-read", "a.csv") as server:
        server.sql("CREATE TABLE t (n INT)")
        for n in 1, 2:
            server.sql(f"CREATE PIPELINE p{n} AS INSERT INTO t FROM 'a.csv' WHERE n = {n}")
            until(lambda n=n: server.sql("SELECT count(*), max(n) FROM t") == [(n, n)])


def test_tables_are_sealed_moved_reloaded_and_expired(server):
    server.sql("""CREATE TABLE t (ts TIMESTAMP, n INT)
        WITH (time = 'ts', flush_rows = 2, retention = '30d');
        INSERT INTO t SELECT now()::TIMESTAMP - i * INTERVAL '20 days', i FROM range(3);
        ALTER TABLE t ADD COLUMN m AS (n + 1); CREATE INDEX ON t (m)""")
    tiers = "SELECT tier, rows FROM system.segments ORDER BY tier"
    until(lambda: server.sql(tiers) == [("offline", 1), ("realtime", 1)])
    until(lambda: server.sql("SELECT missing_segments FROM system.indexes") == [(0,)])
    assert server.sql("SELECT m FROM t") == [(1,), (2,)]


def test_a_failed_task_is_shown_and_tried_again(server):
    server.sql("""CREATE TABLE t (ts DATE, n INT) WITH (time = 'ts', keep = '1 // n > 0');
        CREATE TABLE u (ts DATE) WITH (time = 'ts');
        INSERT INTO t VALUES ('2024-01-01', 0); INSERT INTO u VALUES ('2024-01-01')""")
    until(lambda: server.sql("FROM system.tasks WHERE state = 'retrying' AND failures = 2"))
    errors = server.sql("SELECT error FROM system.tasks WHERE state = 'failed'")
    assert len(errors) < 6
    assert "division by zero" in errors[0][0]
    server.sql("ALTER TABLE t RESET (keep)")
    until(lambda: server.sql("SELECT tier FROM system.segments") == [("offline",)] * 2)


def test_kill_under_load_loses_no_acknowledged_row_and_doubles_none(server):
    server.sql("""CREATE TABLE t (batch INT, ts DATE, twice AS (2 * batch))
        WITH (time = 'ts', flush_rows = 200); CREATE INDEX ON t (batch)""")
    sent, wrong, done, rng = [0, 0], [], threading.Event(), random.Random(1)

    def write(writer):
        while not done.is_set():
            batch = 2 * sent[writer] + writer
            body = "batch,ts\n" + f"{batch},2024-01-0{1 + batch % 3}\n" * 20
            with contextlib.suppress(OSError, http.client.HTTPException):
                answer = server.call("/v1/tables/t/rows", body, Idempotency_Key=str(batch))
                seen = server.call(
                    "/v1/query", {"sql": f"SELECT count(*) AS n FROM t WHERE batch = {batch}"}
                )
                if answer[0] != 200 or seen[1].get("rows") != [{"n": 20}]:
                    wrong.append((answer, seen))
                sent[writer] += 1

    writers = [threading.Thread(target=write, args=[writer]) for writer in range(2)]
    for thread in writers:
        thread.start()
    try:
        for turn in range(1, 7):
            until(lambda turn=turn: min(sent) > 6 * turn)
            time.sleep(rng.random() / 5)
            server.kill()
            server.start()
        before = list(sent)
        until(lambda: sent[0] > before[0] and sent[1] > before[1])
    finally:
        done.set()
        for thread in writers:
            thread.join()
    batches = sorted(2 * index + writer for writer in range(2) for index in range(sent[writer]))
    assert not wrong
    assert server.sql("SELECT batch, count(*) FROM t GROUP BY 1 ORDER BY 1") == [
        (batch, 20) for batch in batches
    ]
    assert server.sql("FROM system.tasks WHERE kind = 'move' AND state = 'done'")
