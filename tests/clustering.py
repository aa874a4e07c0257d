"""The cluster and the bucket that `scripts/cluster start` provides. `CLUSTER_PORT` says where."""

import os
import subprocess
import uuid
from pathlib import Path

import boto3
import pytest
from conftest import BINARY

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
    run("sql", ";".join(f"COPY ({side.format(*own[1:])}) TO '{own[0]}.{suffix}'" for own in sides))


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
        return sorted(own["Key"].split("/", 1)[1] for own in found if not own["Key"].endswith("/"))
