"""Who the server and the cluster let in: their owner, or else whoever has the secret."""

import contextlib
import os
import re
import socket
import subprocess
from pathlib import Path

import psycopg
import pytest
import thence as package
from clustering import Cluster, run
from running import text_of
from serving import Server, make_certificate

pytestmark = pytest.mark.usefixtures("thence")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")

SECRET = "a-secret-of-the-cluster"
SECURE = "--secret-file", "secret", "--tls-cert", "cert.pem", "--tls-key", "key.pem"
SHUFFLED = "SELECT i % 2 AS k, count(DISTINCT i) AS n FROM range(100) GROUP BY 1 ORDER BY 1"
SHUFFLED_ROWS = "k,n\n0,50\n1,50\n"
ONLY_THE_OWNER = "only the operating-system user who started it"


@contextlib.contextmanager
def another_user():
    os.seteuid(54_321)
    try:
        yield
    finally:
        os.seteuid(0)


def private_file(name, text):
    Path(name).touch(0o600)
    Path(name).write_text(f"{text}\n")


def grpc_status(address, method, *flags, user=None):
    """The HTTP status of a call with no body. It is 200 once past the gate."""
    command = ["curl", "-s", "--noproxy", "*", "--http2-prior-knowledge", "-o", "/dev/null"]
    command += ["-w", "%{http_code}", "-H", "Content-Type: application/grpc", *flags]
    command += ["-X", "POST", f"{address}/{method}"]
    done = subprocess.run(command, capture_output=True, user=user, timeout=60)
    return int(done.stdout)


@needs_root
def test_the_server_refuses_another_user():
    with Server("--max-connections", "2") as server:
        server.sql("CREATE TABLE t (n INT)")
        with another_user():
            assert server.call("/health")[0] == 200
            for path in "/", "/console.js", "/openapi.json", "/metrics":
                assert server.call(path)[0] == 403
            assert server.call("/v1/tables/t/rows", '{"n": 1}')[0] == 403
            error = server.call("/v1/query", {"sql": "INSERT INTO t VALUES (2)"})[1]["error"]
            assert (error["code"], "--credentials" in error["help"]) == ("28000", True)
            with pytest.raises(psycopg.OperationalError, match=ONLY_THE_OWNER):
                server.connect(user="root", sslmode="disable", gssencmode="disable")
            idle = [socket.create_connection(("127.0.0.1", server.pg)) for _ in range(5)]
        with server.connect() as db:
            assert db.execute("FROM t").fetchall() == []
        for connection in idle:
            connection.close()


@pytest.mark.parametrize(
    ("listening", "dialled"), [("[::1]", "::1"), ("127.0.0.1", "::ffff:7f00:1")]
)
def test_the_owner_is_known_over_ipv6(listening, dialled):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("there is no IPv6")
    with Server("--pg", f"{listening}:0") as server, server.connect(host=dialled) as db:
        assert db.execute("SELECT 1").fetchone() == (1,)


@pytest.fixture
def tokens(monkeypatch):
    """As on a system whose kernel does not say who has connected."""
    monkeypatch.setenv("THENCE_OWNER_CHECK", "token")
    monkeypatch.setenv("HOME", os.getcwd())


def test_the_server_can_know_its_owner_by_a_token(tokens):
    with Server() as server:
        file = Path(re.search("is in (.*)", text_of("log"))[1])
        token = file.read_text().strip()
        assert (file.stat().st_mode & 0o077, token in text_of("log")) == (0, False)
        status, answer = server.call("/v1/query", {"sql": "SELECT 1"})
        assert (status, str(file) in answer["error"]["help"]) == (401, True)
        with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
            server.connect(password=SECRET)
        with server.connect(user="anyone", password=token) as db:
            db.execute("CREATE TABLE t AS SELECT 7")
        server.headers = {"Authorization": f"Bearer {token}"}
        assert server.sql("FROM t") == [(7,)]
        server.process.terminate()
        assert (server.process.wait(60), file.exists()) == (0, False)


def test_the_cluster_can_know_its_owner_by_a_token(tokens):
    with Cluster() as cluster:
        executor, _ = cluster.add(), cluster.add()
        job = "sql", SHUFFLED, "--cluster", cluster.address
        assert run(*job).stdout == SHUFFLED_ROWS
        assert ONLY_THE_OWNER in run(*job, env=os.environ | {"HOME": "temp"}, code=1).stderr
        assert grpc_status(executor, "ballista.protobuf.ExecutorGrpc/CancelTasks") == 403


def listening_ports(process):
    sockets = {os.readlink(path) for path in Path(f"/proc/{process.pid}/fd").iterdir()}
    rows = [line.split() for line in text_of("/proc/net/tcp").splitlines()[1:]]
    return {
        int(row[1][-4:], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets
    }


@needs_root
def test_the_cluster_refuses_another_user():
    with Cluster() as cluster:
        executor = cluster.add()
        calls = [
            (cluster.address, "ballista.protobuf.SchedulerGrpc/GetJobStatus"),
            (cluster.address, "thence/jobs"),
            (executor, "ballista.protobuf.ExecutorGrpc/LaunchMultiTask"),
            (executor, "thence/shuffles/a/1/1/1"),
        ]
        db = package.connect(cluster=cluster.address)
        assert list(db.sql("SELECT 1").rows()) == [(1,)]
        assert [grpc_status(*call) for call in calls] == [200, 200, 200, 404]
        assert [grpc_status(*call, user=54_321) for call in calls] == [403] * 4
        with another_user(), pytest.raises(package.Error, match=ONLY_THE_OWNER):
            list(db.sql("SELECT 1").rows())


def test_the_cluster_has_no_port_that_is_open_to_a_page_or_without_a_key():
    with Cluster() as cluster:
        executor = cluster.add()
        assert grpc_status(cluster.address, "thence/jobs", "--http1.1") == 403
        assert listening_ports(cluster.processes[1]) == {int(executor.split(":")[1])}
        (relay,) = listening_ports(cluster.processes[0]) - {int(cluster.address.split(":")[1])}
        to_executor = "-H", f"Host: {executor}", "-D", "headers"
        grpc_status(
            f"127.0.0.1:{relay}", "ballista.protobuf.ExecutorGrpc/CancelTasks", *to_executor
        )
        assert "grpc-status: 7" in text_of("headers")


def test_a_cluster_leaves_loopback_only_with_a_secret_and_tls():
    for role in ["scheduler", "--bind=0.0.0.0:0"], ["executor", "--bind=0.0.0.0", "--advertise=a"]:
        assert "needs a secret and TLS" in run("cluster", *role, code=2).stderr
        assert "--tls-cert" in run("cluster", *role, *SECURE[:2], code=2).stderr
    make_certificate()
    private_file("secret", "hunter2")
    said = run("cluster", "scheduler", "--bind=127.0.0.1:0", *SECURE, code=2).stderr
    assert ("at least 16" in said, "hunter2" in said) == (True, False)
    private_file("secret", SECRET)
    misnamed = "executor", *SECURE, "--tls-ca=cert.pem", "--advertise=localhost"
    assert "would not trust" in run("cluster", *misnamed, code=2).stderr
    Path("secret").chmod(0o644)
    assert "chmod 600" in run("cluster", "scheduler", "--bind=127.0.0.1:0", *SECURE, code=2).stderr


def test_a_cluster_with_a_secret_as_the_manual_makes_it():
    manual = (Path(__file__).parent.parent / "docs/cluster.md").read_text()
    recipe = manual.split("```bash\n")[1].split("```")[0].replace("10.0.0.", "127.0.0.")
    flags = subprocess.check_output(["bash", "-ec", recipe + "echo $ACCESS"], text=True).split()
    secret = text_of("secret").strip()
    private_file("wrong", SECRET)
    with Cluster(*flags) as cluster:
        executor, _ = cluster.add(), cluster.add()

        def job(file, code=1):
            files = {"THENCE_CLUSTER_SECRET_FILE": file, "THENCE_CLUSTER_TLS_CA": "cert.pem"}
            return run(
                "sql", SHUFFLED, "--cluster", cluster.address, env=os.environ | files, code=code
            )

        assert job("secret", code=0).stdout == SHUFFLED_ROWS
        for file in "", "wrong":
            assert "THENCE_CLUSTER_SECRET_FILE" in job(file).stderr
        in_the_clear = "-H", f"Authorization: Bearer {secret}"
        assert grpc_status(executor, "thence/shuffles/a/1/1/1", *in_the_clear) == 403
        make_certificate()
        assert "TLS failed" in job("secret").stderr
    assert not any(secret in log.read_text() for log in Path().glob("log*"))
