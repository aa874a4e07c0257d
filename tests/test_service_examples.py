"""The manual's examples that start a service. Each runs on ports of its own."""

import json
import os
import re
import socket
import subprocess
import uuid
from pathlib import Path

import pytest
from clustering import needs_cluster
from conftest import BINARY

pytestmark = pytest.mark.usefixtures("thence")
ROOT = Path(__file__).parent.parent


def example(page, language="sh"):
    return (ROOT / "docs" / page).read_text().split(f"```{language}\n")[1].split("```")[0]


def run(script, **variables):
    for name in "examples", "scripts":
        Path(name).symlink_to(ROOT / name)
    variables["PATH"] = f"{BINARY.parent}:{os.environ['PATH']}"
    command = ["bash", "-ec", script]
    return subprocess.check_output(command, env=os.environ | variables, text=True, timeout=120)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@pytest.mark.skipif("KAFKA_PORT" not in os.environ, reason="there is no broker")
def test_kafka():
    suffix = uuid.uuid4().hex
    script = re.sub(
        r"(topic |put |get |9092/)(trades|bars)", rf"\1\g<2>{suffix}", example("kafka.md")
    )
    printed = run(script.replace("9092", os.environ["KAFKA_PORT"]))
    assert [json.loads(line)["high"] for line in printed.splitlines()] == [41.35, 8.35, 41.3, 8.29]


def test_the_server():
    pipeline = """CREATE TABLE minutes (t TIMESTAMP, sym TEXT, high DOUBLE);
        CREATE SOURCE trades FROM 'examples/trades.csv' WITH (known = 'ts', max_diff = '5s');"""
    Path("pipeline.sql").write_text(pipeline + example("server.md", "sql"))
    script = f"""trap 'kill $(jobs -p); wait' EXIT
        {example("server.md")}
        psql -X -v ON_ERROR_STOP=1 -h 127.0.0.1 -p 5433 thence -f pipeline.sql"""
    printed = run(script.replace("5433", free_port()).replace("8080", free_port()))
    assert re.search(r"ACME \| 2023-12-31 \| 2024-02-08 \| 1.25", printed)
    assert "tic,date,close\nCORE,2024-06-03,12.5\n" in printed
    assert printed.endswith("DROP PIPELINE\n")


@needs_cluster
def test_the_cluster():
    port = str(int(os.environ["CLUSTER_PORT"]) + 20)
    script = "trap 'scripts/cluster stop' EXIT\n" + example("cluster.md")
    s3 = str(int(os.environ["AWS_ENDPOINT_URL"].rsplit(":", 1)[1]) + 20)
    printed = run(script.replace("50050", port), CLUSTER_PORT=port, S3_PORT=s3)
    assert printed == "tic,max(eps)\nACME,1.31\nBOLT,0.12\n"
