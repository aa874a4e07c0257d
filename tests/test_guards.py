"""What the server refuses: strangers, its own files, other origins, and too much of anything."""

import json
import os
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest
from conftest import BINARY
from running import text_of, until
from serving import Server, make_certificate

pytestmark = pytest.mark.usefixtures("thence")

FOREVER = "SELECT max(i % 7) FROM range(1000000000000)"
WRITER, READER = "w" * 16, "r" * 16
SECURE = "--credentials", "users", "--tls-cert", "cert.pem", "--tls-key", "key.pem"


def running(server, count):
    return f"\nthence_statements_running {count}\n".encode() in server.call("/metrics")[1]


def secure():
    Path("users").write_text(f"# The team\nann write {WRITER}\r\nbob read {READER}\n")
    make_certificate()


def test_it_leaves_loopback_only_with_credentials_and_tls():
    secure()
    for flags in (
        ["--pg=0.0.0.0:0"],
        ["--http=0.0.0.0:0", *SECURE[:2]],
        ["--http=[::]:0", *SECURE[2:]],
    ):
        done = subprocess.run(
            [BINARY, "serve", "--db", "db", *flags], capture_output=True, timeout=60
        )
        assert (done.returncode, b"needs credentials and TLS" in done.stderr) == (2, True)
    Path("users").write_text("\nann write hunter2\n")
    done = subprocess.run([BINARY, "serve", "--db", "db", *SECURE], capture_output=True, timeout=60)
    assert b"users, line 2" in done.stderr
    assert b"hunter2" not in done.stderr


def test_users_and_roles():
    secure()
    with Server(*SECURE, "--allow-write", ".") as server:
        ask = {"sql": "SELECT 1"}
        assert server.call("/health")[0] == 200
        assert server.call("/v1/query", ask)[0] == server.call("/metrics")[0] == 401
        assert server.call("/v1/query", ask, Authorization=f"Bearer {WRITER}x")[0] == 401
        for user, password, mode in (
            ("ann", READER, "require"),
            ("eve", WRITER, "require"),
            ("ann", WRITER, "disable"),
        ):
            with pytest.raises(psycopg.OperationalError, match=r"password authentication|only TLS"):
                server.connect(user=user, password=password, sslmode=mode)
        trust = {"sslmode": "verify-ca", "sslrootcert": "cert.pem", "require_auth": "scram-sha-256"}
        with server.connect(user="ann", password=WRITER, **trust) as db:
            db.execute("CREATE TABLE t AS SELECT 1 AS n; CREATE VIEW v AS FROM t")
            for name in "users", "key.pem", "*", "db/catalog":
                with pytest.raises(psycopg.errors.InsufficientPrivilege):
                    db.execute(f"FROM '{name}'")
        server.headers = {"Authorization": f"Bearer {READER}"}
        writes = [
            "INSERT INTO t VALUES (2)",
            "DROP TABLE t",
            "CREATE VIEW w AS FROM t",
            "COPY t TO 'a.csv'",
            "MAINTAIN TABLE t",
            "SELECT 1; ALTER TABLE t ADD COLUMN m INT",
            "CREATE FUNCTION f(x) AS x",
            "CREATE TABLE u AS FROM t",
            "DROP VIEW v",
            "CREATE PIPELINE p AS INSERT INTO t FROM t",
        ]
        with server.connect(user="bob", password=READER, **trust) as db:
            for write in writes:
                assert server.refusal(write)[:2] == (403, "25006"), write
                with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
                    db.execute(write)
        assert server.call("/v1/tables/t/rows", "n\n2\n")[0] == 403
        assert server.sql("CREATE TEMP VIEW w AS FROM v; FROM w") == [(1,)]
        assert WRITER not in text_of("log")


def test_sql_reaches_only_the_files_that_were_allowed(thence):
    for name in "open/a.csv", "open/sub/b.csv", "out/c.csv", "secret/d.csv", "open2/e.csv":
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("t\n1\n")
    for link, target in (
        ("open/sub/link.csv", "secret/d.csv"),
        ("open/door", "secret"),
        ("out/link.csv", "secret/new.csv"),
    ):
        Path(link).symlink_to(Path(target).resolve())
    os.mkfifo("open/pipe")
    thence("sql", "--db", "db", "CREATE VIEW old AS FROM 'secret/d.csv'; CREATE TABLE t (t BIGINT)")
    thence("sql", "--db", "db", "CREATE SOURCE older FROM 'secret/d.csv' WITH (known = 't')")
    paths = [
        "secret/d.csv",
        "secret/none.csv",
        "open/../secret/d.csv",
        "open/sub/link.csv",
        "open/sub",
        "open/door",
        "open/*/d.csv",
        "open/s*/../../secret/*",
        "open2/e.csv",
        "*/d.csv",
        "-",
        "/dev/stdin",
        "db",
        "open/pipe",
        "open/none/../../secret/d.csv",
        "s3://bucket/a.csv",
        str(Path("secret/d.csv").resolve()),
    ]
    reads = [
        "FROM '{}'",
        "DESCRIBE FROM read_csv('{}')",
        "CREATE SOURCE s FROM '{}' WITH (static = true)",
        "CREATE VIEW v AS SELECT (SELECT max(t) FROM '{}')",
        "CREATE PIPELINE p AS INSERT INTO t FROM '{}'",
    ]
    outputs = [
        "secret/new.csv",
        "open/new.csv",
        "out/../new.csv",
        "out/link.csv",
        "-",
        "db/new.csv",
        "s3://bucket/a.csv",
    ]
    queries = [read.format(path) for read in reads for path in paths] + [
        f"COPY t TO '{path}'" for path in outputs
    ]
    with Server("--allow-read", "open", "--allow-write", "out") as server:
        for query in [*queries, "FROM old", "FROM older", 'FROM "secret/d.csv"', "FROM secret.csv"]:
            assert server.refusal(query)[:2] == (403, "42501"), query
        script = "CREATE FUNCTION f() RETURNS INT LANGUAGE rhai AS 'import \"secret/d\"; 1'"
        assert server.refusal(script)[0] == 400
        assert server.sql(
            "COPY (FROM 'open/sub/../*.csv') TO 'out/new.csv'; FROM 'out/new.csv'"
        ) == [(1,)]
    assert os.listdir("secret") == ["d.csv"]


def test_sql_connects_only_to_the_brokers_that_were_allowed():
    with (
        socket.create_server(("127.0.0.1", 0)) as other,
        Server("--allow-kafka", "broker.invalid:1") as server,
    ):
        address = f"127.0.0.1:{other.getsockname()[1]}"
        server.sql("CREATE TABLE t (t BIGINT)")
        for place in (
            f"{address}/a",
            f"broker.invalid:1,{address}/a",
            f"broker.invalid:1/a?bootstrap.servers={address}",
            "broker.invalid:1/a?plugin.library.paths=x",
            "broker.invalid:1/a?ssl.ca.location=log",
        ):
            source = (
                f"CREATE OR REPLACE SOURCE a (t BIGINT) FROM 'kafka://{place}' WITH (known = 't')"
            )
            assert (
                server.refusal(f"{source}; CREATE PIPELINE p AS INSERT INTO t FROM a")[1] == "42501"
            )
        other.setblocking(False)
        pytest.raises(BlockingIOError, other.accept)


def test_other_origins_and_hosts():
    with Server("--allow-host", "thence.example") as server:
        local_host = f"localhost:{server.port}"
        cases = [
            (local_host, f"http://{local_host}", 200),
            ("thence.example", "https://thence.example", 200),
            (local_host, "null", 403),
            (local_host, "http://localhost:1", 403),
            ("evil.example", "http://evil.example", 403),
            ("localhost.evil.example", "http://localhost.evil.example", 403),
        ]
        for host, origin, status in cases:
            assert (
                server.call("/v1/query", {"sql": "SELECT 1"}, Host=host, Origin=origin)[0] == status
            )
        assert server.call("/", Host="evil.example")[0] == 403


def test_limits_of_size_time_and_connections():
    with Server(
        "--max-body", "1MB", "--query-timeout", "500ms", "--max-connections", "3"
    ) as server:
        server.sql("CREATE TABLE t (n INT)")
        large = b"n\n" + b"1\n" * 4_000_000
        assert server.call("/v1/tables/t/rows", large)[0] == 413
        assert server.call("/v1/tables/t/rows", iter([large]))[0] == 413
        assert server.refusal(FOREVER)[:2] == (504, "57014")
        held = [server.connect() for _ in range(3)]
        with pytest.raises(psycopg.OperationalError, match="too many connections"):
            server.connect()
        with pytest.raises(psycopg.Error):
            held[0].execute(f"SELECT '{'x' * 2_000_000}'")
        held += [socket.create_connection(("127.0.0.1", server.port)) for _ in range(3)]
        assert server.refusal("SELECT 1")[:2] == (503, "53300")
        assert server.call("/health")[0] == 200
        for connection in held:
            connection.close()
        until(lambda: server.call("/v1/query", {"sql": "FROM t"})[0] == 200)


def test_clients_that_have_come_and_gone_leave_room():
    with Server("--max-connections", "2") as server:
        server.process.send_signal(signal.SIGSTOP)
        for _ in range(100):
            socket.create_connection(("127.0.0.1", server.pg)).close()
        with socket.create_connection(("127.0.0.1", server.pg)) as last:
            last.sendall(b"\0\0\0\x11\0\3\0\0user\0me\0\0")
            server.process.send_signal(signal.SIGCONT)
            assert last.recv(1) == b"R"


def test_limits_of_memory():
    with Server("--memory", "128MB") as server:
        assert server.refusal("SELECT list(i) FROM range(100000000)")[1] == "53200"
        wide = "SELECT max(repeat('x', 3000 + i % 2)) FROM range(1000000000000)"
        with ThreadPoolExecutor(6) as pool:
            asked = [pool.submit(server.refusal, wide) for _ in range(6)]
            first = until(lambda: [future for future in asked if future.done()])[0]
            server.kill()
        assert first.result()[:2] == (503, "53200")


def test_heavy_queries_and_stalled_clients_hold_nobody_up(server):
    stalled = [server.connection() for _ in range(8)]
    for connection, query in zip(stalled, [FOREVER, "FROM range(1000000000000)"] * 4, strict=True):
        connection.request("POST", "/v1/query", json.dumps({"sql": query}))
    stalled += [socket.create_connection(("127.0.0.1", port)) for port in (server.port, server.pg)]
    stalled[-2].sendall(b"POST /v1/query HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
    until(lambda: running(server, 8))
    with server.connect() as db:
        assert db.execute("SELECT 1").fetchall() == server.sql("SELECT 1")
    for connection in stalled:
        connection.close()
    until(lambda: running(server, 0))


def test_sigterm_lets_what_is_running_finish(server):
    idle, connection = server.connect(), server.connection()
    connection.request("POST", "/v1/query", json.dumps({"sql": "FROM range(3000000)"}))
    response = connection.getresponse()
    server.process.terminate()
    until(lambda: "draining" in text_of("log"))
    threading.Event().wait(0.2)
    pytest.raises(ConnectionError, server.call, "/health")
    assert json.load(response)["row_count"] == 3_000_000
    assert server.process.wait(15) == 0
    pytest.raises(psycopg.errors.AdminShutdown, idle.execute, "SELECT 1")
