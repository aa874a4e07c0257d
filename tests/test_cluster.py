"""A job on a cluster gives the bytes that it gives on one machine, whatever goes wrong."""

import http.server
import os
import random
import re
import signal
import socket
import subprocess
import threading
import time
import urllib.request
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import thence as package
from clustering import SCHEDULER, Cluster, needs_cluster, run, write_sides
from conftest import BINARY
from running import text_of, until
from serving import Server, ticks

pytestmark = [needs_cluster, pytest.mark.usefixtures("thence")]

L, R = "'left.csv' l", "'right.csv' r"
ASOF = f"FROM {L} ASOF LEFT JOIN {R} ON l.k = r.k AND l.t >= r.t"
QUERIES = [
    f"{ASOF} LATEST BY r.e WITHIN 500",
    f"{ASOF} AND l.a % 2 = r.b % 2 WHERE a % 5 > 0",
    f"SELECT a, r.b, s.b {ASOF} ASOF JOIN 'right.csv' s ON l.e = s.e AND nearest(l.t, s.t)",
    f"FROM {L} ASOF JOIN {R} ON l.t < r.t",
    f"FROM {L} ASOF JOIN (FROM range(9) s) ON l.e >= i",
    f"FROM {L} ASOF LEFT JOIN (FROM {R} ORDER BY b > 39000, t) s ON l.k = s.k AND l.t > s.t",
    f"FROM (FROM {L} ORDER BY t) l ASOF JOIN (FROM {R} ORDER BY b > 39000, t) s ON l.k = s.k "
    "AND l.t > s.t",
    f"FROM {L} FULL JOIN {R} ON l.t = r.t AND l.k = r.k",
    f"FROM {L} WHERE t NOT IN (SELECT t FROM {R} WHERE b < 5000 AND t > 0) "
    f"AND a > (SELECT median(b) / 2 FROM {R})",
    f"SELECT k, e % 3, count(*), sum(a), avg(t), min(k) FILTER (t > 9) FROM {L} GROUP BY ALL",
    f"SELECT t, list(a), median(e), count(DISTINCT k) FROM {L} GROUP BY t",
    f"SELECT *, lag(a) OVER (PARTITION BY k ORDER BY e), rank() OVER (ORDER BY t) FROM {L}",
    "SELECT k, product(1 + a / 1e5), kurtosis(a), mad(e), quantile_disc(t, [0.1, 0.9]), "
    "weighted_avg(a, e), approx_count_distinct(t), arg_max(a, t, 3), regr_slope(a / 7, t), "
    f"stddev(a / 7), sum(a / 7) FROM {L} GROUP BY k",
    "SELECT ewma(a, 0.1) OVER w, ewm_std(a, 0.1) OVER w, fill(t) OVER w, "
    "last_value(t IGNORE NULLS) OVER w, corr(a, t) OVER (w ROWS 9 PRECEDING EXCLUDE CURRENT ROW) "
    f"FROM {L} WINDOW w AS (PARTITION BY k ORDER BY a)",
    "CREATE CALENDAR even AS SELECT DATE '2024-01-01' + 2 * i::INT FROM range(999) r(i); "
    "SELECT add_business_days(DATE '2024-02-01', e, 'even'), printf('%05d', a), hash(k), "
    f"try(k::INT), json_extract('[' || a || ']', '$[0]') FROM {L}",
    f"FROM {L} ASOF FULL JOIN {R} ON l.k = r.k AND l.t >= r.t",
    f"SELECT l.e, sum(b / 7) FROM {L} JOIN {R} ON l.k = r.k AND r.t BETWEEN l.t - 5 AND l.t "
    "GROUP BY 1",
    f"PIVOT (SELECT k, e % 4 AS c, a FROM {L}) ON c USING sum(a)",
    f"SELECT k, e FROM {L} UNION SELECT k, e FROM {R} UNION ALL SELECT 'x', unnest([1, 2])",
    f"FROM {L} ORDER BY e DESC LIMIT 100 OFFSET 7",
    f"SELECT count(DISTINCT stamp) FROM (SELECT now() AS stamp FROM {L})",
    "CREATE FUNCTION f(x INT) RETURNS INT LANGUAGE rhai AS 'x * 2'; "
    f"CREATE VIEW v(n) AS SELECT f(a) FROM {L}; FROM v",
]
JOIN = "join", "left.csv", "right.csv", "--at", "t", "--known", "t"
SLOW = "SELECT i % 1000, max(md5(i::TEXT)), count(DISTINCT i % 7) FROM range({}) GROUP BY 1"


def summary(done):
    return re.sub(r"[\d.]+ s\b.*", "", done.stderr)


@pytest.mark.parametrize("query", QUERIES, ids=range(len(QUERIES)))
def test_sql_gives_the_same_bytes(query):
    write_sides(20_000)
    assert run("sql", query, "--cluster", SCHEDULER).stdout == run("sql", query).stdout


@pytest.mark.parametrize(
    "flags",
    [
        "--by k --event e",
        "--by k,e --inner --strict",
        "--by k --direction nearest --within 9",
        "--delay 5",
        "--by k --select a,b --format jsonl",
    ],
)
@pytest.mark.parametrize("rows", [0, 50, 20_000])
def test_join_gives_the_same_bytes_and_the_same_summary(flags, rows):
    write_sides(rows)
    here = run(*JOIN, *flags.split())
    there = run(*JOIN, *flags.split(), env=os.environ | {"THENCE_CLUSTER": SCHEDULER})
    assert (there.stdout, summary(there)) == (here.stdout, summary(here))


@pytest.mark.parametrize(
    "query",
    [
        ASOF,
        f"SELECT b, a, l.t AS at, a + b, l.k {ASOF}",
        f"SELECT a, l.k {ASOF}",
        f"{ASOF} WHERE a % 3 > 0",
        f"SELECT *, lag(a) OVER (PARTITION BY k ORDER BY e) FROM {L}",
        f"SELECT *, 1 FROM {L} LEFT JOIN {R} ON a = b",
        f"SELECT *, 1 FROM {L}",
    ],
)
def test_parquet_columns_that_the_client_copies_line_up_with_the_rest(query):
    write_sides(20_000)
    pq.write_table(pl.read_csv("left.csv").to_arrow(), "left.parquet", row_group_size=7_000)
    query = query.replace("left.csv", "left.parquet")
    run("sql", query, "-o", "here.parquet")
    run("sql", query, "-o", "there.parquet", "--cluster", SCHEDULER)
    assert pq.read_table("there.parquet") == pq.read_table("here.parquet")


def test_a_type_that_only_the_last_row_shows_and_the_first_bad_row():
    rows = "".join(f"{i},{i % 7}\n" for i in range(300_000))
    Path("a.csv").write_text(f"n,m\n{rows},\n0.5,1\n")
    for query, code in (
        ("SELECT m, max(n) FROM 'a.csv' GROUP BY 1", 0),
        ("SELECT 1 // m FROM 'a.csv'", 1),
    ):
        here, there = (
            run("sql", query, code=code),
            run("sql", query, "--cluster", SCHEDULER, code=code),
        )
        assert (there.stdout, there.stderr) == (here.stdout, here.stderr)


def test_numbers_come_back_bit_for_bit_however_they_are_packed():
    rng, rows = random.Random(1), 3_000
    odd = [-0.0, float("nan"), float("inf"), 0.1 + 0.2, 1e300, 2.0**53, 5e-324, None]
    cents = [rng.randrange(-(10**6), 10**6) / 100 for _ in range(rows)]
    columns = {f"odd{value}": [*cents[:2_500], value, *cents[2_501:]] for value in odd}
    columns |= {f"all{value}": pa.array([value] * rows, pa.float64()) for value in odd}
    columns |= {
        f"scale{scale}": [rng.randrange(999) / 10**scale for _ in cents] for scale in range(8)
    }
    for bits in (7, 15, 31, 62):
        for step in (2**bits - 1, 2**bits):
            columns[f"step{step}"] = [step * (row >= 1_024) for row in range(rows)]
    for kind, ends in [(pa.int64(), [-(2**63), 2**63 - 1]), (pa.int32(), [-(2**31), 2**31 - 1])]:
        columns[f"ends{kind}"] = pa.array(rng.choices(ends, k=rows), kind)
    small = pa.array(rng.choices([None, *range(200)], k=rows), pa.int32())
    for kind in (pa.uint32(), pa.uint64(), pa.float32(), pa.date32(), pa.time32("ms")):
        columns[str(kind)] = small.cast(kind)
    for kind in (pa.timestamp("ns", "+05:30"), pa.timestamp("us", "Asia/Tokyo"), pa.duration("us")):
        columns[str(kind)] = small.cast(pa.int64()).cast(kind)
    pq.write_table(pa.table(columns), "numbers.parquet")
    query = "FROM 'numbers.parquet' ORDER BY step127"
    assert run("sql", query, "--cluster", SCHEDULER).stdout == run("sql", query).stdout


def test_both_executors_work_and_only_needed_columns_are_sent():
    write_sides(20_000)
    plan = run("sql", f"EXPLAIN ANALYZE SELECT a, b {ASOF}", "--cluster", SCHEDULER).stdout
    assert "Scan right.csv: k, t, b\n" in plan
    assert plan.count("partitioned by") == 2
    tasks = re.findall(r"task \d on (\S+): .* (\d+) rows", plan)
    assert len({task[0] for task in tasks}) == 2
    assert all(15_000 < int(task[1]) < 25_000 for task in tasks if task in tasks[2:4])
    small = f"EXPLAIN FROM {L} ASOF JOIN range(9) ON e >= i"
    assert run("sql", small, "--cluster", SCHEDULER).stdout.count("Stage") == 1


@pytest.mark.parametrize("job", [("sql", ASOF), (*JOIN, "--by", "k"), JOIN])
def test_executors_write_a_folders_parts(job):
    write_sides(20_000)
    run(*job, "-o", "out/")
    here = pq.read_table("out")
    run(*job, "-o", "out/", "--cluster", SCHEDULER)
    assert sorted(os.listdir("out")) == ["part-00000.parquet", "part-00001.parquet"]
    assert pq.read_table("out") == here
    run("sql", f"SELECT 1 // (a - 19999) FROM {L}", "-o", "out/", "--cluster", SCHEDULER, code=1)
    assert pq.read_table("out") == here
    assert sorted(os.listdir()) == ["left.csv", "out", "right.csv"]


def test_python_and_what_cannot_be_shipped():
    write_sides(50)
    db = package.connect(cluster=SCHEDULER)
    db.source("frame", pl.DataFrame({"k": ["hot"], "t": [9000]}), key="k", known="t")
    db.source("rights", "right.csv", key="k", known="t")
    query = "SELECT b + $1 FROM frame ASOF JOIN rights USING (k)"
    latest = run("sql", f"SELECT arg_max(b, t) + 1 FROM {R} WHERE k = 'hot' AND t <= 9000")
    assert list(db.sql(query, [1]).rows()) == [(int(latest.stdout.split()[-1]),)]
    package.join("left.csv", "right.csv", at="t", known="t", output="o.csv", cluster=SCHEDULER)
    assert text_of("o.csv") == run(*JOIN).stdout
    with socket.socket() as deaf, pytest.raises(package.FileError, match="cannot reach"):
        deaf.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{deaf.getsockname()[1]}"
        package.join("left.csv", "right.csv", at="t", known="t", cluster=nowhere)

    db.function("twice", lambda x: 2 * x, returns=int)
    with pytest.raises(package.UsageError, match="Python function twice cannot be sent"):
        db.sql("SELECT twice(t) FROM rights").to_arrow()
    for job in ("sql", "FROM '-'"), ("join", "-", *JOIN[2:]):
        assert "standard input" in run(*job, "--cluster", SCHEDULER, input="t\n1\n", code=2).stderr


@pytest.fixture
def cluster(thence):
    with Cluster() as started:
        yield started


@pytest.mark.parametrize("delay", [0, 1.5])
def test_a_killed_executor_changes_nothing(cluster, delay):
    query = SLOW.format(600_000)
    cluster.add(), cluster.add()
    job = cluster.job(query)
    time.sleep(delay)
    cluster.processes[1].kill()
    assert job.communicate(timeout=60) == (run("sql", query).stdout, "")
    cluster.add()
    until(lambda: not cluster.files())


def alone_at_work(processes):
    before = {process: ticks(process) for process in processes}
    time.sleep(0.3)
    busy = [process for process in processes if ticks(process) - before[process] > 2]
    return len(busy) == 1 and busy[0]


def with_a_slow_key(rows, repeats):
    slow = f"md5(repeat(i::TEXT, CASE WHEN i < 50 THEN 1 ELSE {repeats} END + n - n))"
    keyed = f"SELECT i, least(i, 50) AS k, count(*) OVER (PARTITION BY k) AS n FROM range({rows})"
    return f"SELECT k, {slow} AS m FROM ({keyed})"


def last_at_work(cluster):
    """The executor with the slow key, once the other has done its share of the second stage."""
    until(lambda: list(Path("temp").glob("**/2/*/*")))
    return until(lambda: alone_at_work(cluster.processes[1:3]))


@pytest.mark.parametrize("around", ["{}", "SELECT k % 3, count(*), max(m) FROM ({}) GROUP BY 1"])
def test_a_task_that_ends_twice_counts_once(cluster, around):
    query = around.format(with_a_slow_key(6_000, 6_000))
    cluster.add(), cluster.add()
    job = cluster.job(query)
    last_at_work(cluster).kill()
    assert job.communicate(timeout=120) == (run("sql", query).stdout, "")


def test_an_executor_is_used_again_after_its_stage_starts_anew(cluster):
    cluster.add(), cluster.add()
    job = cluster.job(with_a_slow_key(500_000, 300))
    (other,) = set(cluster.processes[1:3]) - {last_at_work(cluster)}
    other.kill()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    until(lambda: b'"executors":1' in direct.open(f"http://{cluster.address}/thence").read())
    job.send_signal(signal.SIGINT)
    assert job.wait(30) == 130
    small = "sql", "SELECT sum(i) AS n FROM range(5)", "--cluster", cluster.address
    assert subprocess.check_output([BINARY, *small], timeout=90) == b"n\n10\n"


def test_ctrl_c_cancels_and_leaves_nothing(cluster):
    cluster.add(), cluster.add()
    job = cluster.job(SLOW.format(10**12), "-o", "out/")
    job.send_signal(signal.SIGINT)
    assert job.wait(10) == 130
    until(lambda: not cluster.files())
    assert not [name for name in os.listdir() if "out" in name or "thence" in name]
    assert (
        run("sql", "SELECT sum(i) AS n FROM range(5)", "--cluster", cluster.address).stdout
        == "n\n10\n"
    )


@pytest.mark.parametrize(
    ("killed", "words"), [([0], "lost the scheduler"), ([1, 2], "no executors")]
)
def test_a_cluster_that_goes_is_an_error(cluster, killed, words):
    assert "has no executors" in run("sql", "SELECT 1", "--cluster", cluster.address, code=1).stderr
    cluster.add(), cluster.add()
    job = cluster.job(SLOW.format(10**12), "-o", "out.csv")
    for place in killed:
        cluster.processes[place].kill()
    assert words in job.communicate(timeout=50)[1]
    assert not Path("out.csv").exists()


def test_an_executor_may_start_just_before_its_scheduler(cluster):
    cluster.processes[0].kill()
    cluster.processes[0].wait()
    later = threading.Timer(0.3, cluster.start, ["scheduler", "--bind", cluster.address])
    later.start()
    cluster.add()
    later.join()
    assert run("sql", "SELECT 1 AS n", "--cluster", cluster.address).stdout == "n\n1\n"


def test_a_path_that_an_executor_cannot_see(cluster):
    Path("mine").mkdir()
    Path("mine/a.csv").write_text("n\n1\n")
    hidden = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs none mine && exec "$@"',
        "sh",
    ]
    if subprocess.run([*hidden, "true"]).returncode:
        pytest.skip("a process cannot have its own mounts")
    name = cluster.add(before=hidden)
    said = run("sql", "FROM 'mine/a.csv'", "--cluster", cluster.address, code=1).stderr
    assert f"the executor at {name} cannot see this path\n  --> mine/a.csv" in said


def test_no_scheduler_and_another_version():
    class Later(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b'HTTP/1.0 200 OK\r\n\r\n{"release": "99.0.0"}')

    with http.server.HTTPServer(("127.0.0.1", 0), Later) as later:
        address = f"127.0.0.1:{later.server_port}"
        threading.Thread(target=later.serve_forever, daemon=True).start()
        for job in ("sql", "SELECT 1", "--cluster"), ("cluster", "executor", "--scheduler"):
            assert "has version 99.0.0" in run(*job, address, code=2).stderr
        later.shutdown()
    assert (
        "cannot reach the scheduler" in run("sql", "SELECT 1", "--cluster", address, code=1).stderr
    )


def test_upkeep_builds_on_executors(cluster):
    def sql(db, text, *flags, code=0):
        return run("sql", "--db", db, text, *flags, code=code).stdout

    made = """CREATE TABLE t WITH (time = 'ts', merge = 'dedup', flush_rows = 3000) AS
        SELECT DATE '2024-01-01' + (i // 4000)::INT AS ts, i % 3000 AS n FROM range(12000)"""
    upkeep = """MAINTAIN TABLE t; ALTER TABLE t ADD COLUMN m AS (n % 9);
        CREATE INDEX ON t (m); RELOAD TABLE t"""
    asked = """FROM t; SELECT m, count(*) FROM t WHERE m IN (1, 2) GROUP BY 1;
        SELECT missing_segments FROM system.indexes;
        SELECT tier, rows FROM system.segments"""
    sql("db", made), sql("here", f"{made}; {upkeep}")
    sql("db", "MAINTAIN TABLE t", "--cluster", cluster.address, code=1)
    with Server("--cluster", cluster.address) as server:
        until(lambda: server.sql("FROM system.tasks WHERE error LIKE '%no executors%'"))
        cluster.add(), cluster.add()
        until(lambda: server.sql("SELECT DISTINCT tier FROM system.segments") == [("offline",)])
    sql("db", upkeep, "--cluster", cluster.address)
    assert sql("db", asked, "--cluster", cluster.address) == sql("here", asked)
