"""The cluster and the bucket that `scripts/cluster start` provides. `CLUSTER_PORT` says where."""

import os
import re
import subprocess
import uuid
from pathlib import Path

import boto3
import pytest
from conftest import BINARY
from running import text_of, until

needs_cluster = pytest.mark.skipif("CLUSTER_PORT" not in os.environ, reason="there is no cluster")
SCHEDULER = f"127.0.0.1:{os.environ.get('CLUSTER_PORT')}"


def run(*arguments, code=0, **options):
    done = subprocess.run(
        [BINARY, *arguments], capture_output=True, text=True, timeout=120, **options
    )
    assert done.returncode == code, done.stderr
    return done


def write_sides(rows, suffix="csv"):
    """Neither is in order. A third of the rows have one key, and a few lack a key or a time."""
    side = """SELECT CASE WHEN i % 3 = 0 THEN 'hot'
            WHEN i % 101 > 0 THEN 'k' || i * {0} % 257 END AS k,
        CASE WHEN i % 103 > 0 THEN i * {0} % 9973 END AS t, i * 11 % 500 AS e, i AS {1}
        FROM range({2})"""
    sides = [("left", 7919, "a", rows), ("right", 104729, "b", 2 * rows)]
    run(
        "sql",
        ";".join(f"COPY ({side.format(*spec[1:])}) TO '{spec[0]}.{suffix}'" for spec in sides),
    )


class Cluster:
    """One of a test's own, to break. Its scheduler and executors all get the `flags`."""

    def __init__(self, *flags):
        self.flags, self.processes = flags, []
        self.address = self.start("scheduler", "--bind", "127.0.0.1:0", "--broadcast", "0")
        os.mkdir("temp")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()

    def start(self, *arguments, before=()):
        name = f"log{len(self.processes)}"
        with open(name, "w") as log:
            self.processes.append(
                subprocess.Popen([*before, BINARY, "cluster", *arguments, *self.flags], stderr=log)
            )
        return until(lambda: re.search(r"listening on (.*)\n", text_of(name)))[1]

    def add(self, before=()):
        flags = "--scheduler", self.address, "--threads", "1", "--temp-dir", "temp"
        return self.start("executor", *flags, before=before)

    def files(self):
        return [
            name for _, _, names in os.walk("temp") for name in names if name != "executor.lock"
        ]

    def job(self, query, *flags):
        """It has begun to shuffle."""
        command = [BINARY, "sql", query, "--cluster", self.address, *flags]
        job = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        self.processes.append(job)
        until(self.files)
        return job


class Folder:
    """A prefix of its own in the bucket."""

    def __init__(self):
        self.client, self.prefix = boto3.client("s3"), uuid.uuid4().hex
        self.url = f"s3://data/{self.prefix}"

    def put(self, path, name=None):
        self.client.put_object(
            Bucket="data", Key=f"{self.prefix}/{name or path}", Body=Path(path).read_bytes()
        )

    def get(self, name):
        return self.client.get_object(Bucket="data", Key=f"{self.prefix}/{name}")["Body"].read()

    def names(self):
        found = self.client.list_objects_v2(Bucket="data", Prefix=self.prefix).get("Contents", [])
        return sorted(
            entry["Key"].split("/", 1)[1] for entry in found if not entry["Key"].endswith("/")
        )
