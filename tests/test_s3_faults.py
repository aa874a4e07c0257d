"""S3 at its worst: lost answers, limits, and objects that change or have odd names."""

import contextlib
import itertools
import re
import subprocess

import pytest
from conftest import BINARY
from running import text_of, until
from s3_mock import Bucket

pytestmark = pytest.mark.usefixtures("thence")

SMALL, LARGE = "SELECT 1 AS a", "SELECT repeat('x', 99999) AS a FROM range(200)"
WRITTEN = {SMALL: b"a\n1\n", LARGE: b"a\n" + (b"x" * 99_999 + b"\n") * 200}
ENDINGS = pytest.mark.parametrize(
    ("query", "ending"), [(SMALL, "put"), (LARGE, "complete")], ids=["whole", "in parts"]
)
# The client does not try again after this, which keeps the tests short.
FAILURE = 400, "", {}


@pytest.fixture
def bucket():
    with Bucket() as bucket:
        yield bucket


def fail(bucket, lost=(), refused=()):
    """A lost operation is done, and a refused one is not. Both are answered with an error."""

    def intercept(operation, key, perform):
        answer = FAILURE if operation in refused else perform()
        return FAILURE if operation in lost else answer

    bucket.intercept = intercept


@ENDINGS
def test_an_upload_whose_answer_is_lost_is_recognised(bucket, query, ending):
    fail(bucket, lost=[ending])
    bucket.run("sql", query, "-o", "s3://data/out.csv")
    assert bucket.objects == {"out.csv": WRITTEN[query]}


@ENDINGS
def test_an_upload_that_cannot_be_looked_for_says_so(bucket, query, ending):
    fail(bucket, lost=[ending], refused=["head"])
    assert "cannot tell" in bucket.run("sql", query, "-o", "s3://data/out.csv", code=1).stderr


@ENDINGS
def test_a_refused_upload_leaves_a_folder_as_it_was(bucket, query, ending):
    words = "--format", "csv", "-o", "s3://data/out/"
    bucket.run("sql", query.replace("AS a", "AS b"), *words)
    before = dict(bucket.objects)
    bucket.intercept = lambda operation, key, perform: (
        FAILURE if operation == ending and "part-" in key else perform()
    )
    said = bucket.run("sql", query, *words, code=1).stderr
    assert "may have" not in said
    assert bucket.objects == before
    assert not bucket.uploads


def test_a_folder_that_is_half_replaced_says_so(bucket):
    bucket.intercept = lambda operation, key, perform: (
        FAILURE if operation == "put" and key.endswith("_SUCCESS") else perform()
    )
    assert "may have new parts" in bucket.run("sql", SMALL, "-o", "s3://data/out/", code=1).stderr


def test_a_folder_may_be_larger_than_one_copy(bucket):
    bucket.copy_limit = 1_000
    bucket.objects["out/part-00001.csv"] = b"a\nold\n"
    bucket.run("sql", LARGE, "--format", "csv", "-o", "s3://data/out/")
    assert bucket.objects == {"out/part-00000.csv": WRITTEN[LARGE], "out/_SUCCESS": b""}


def test_a_name_that_exists_is_no_pattern(bucket):
    names = "x[1].csv", "x1.csv", "d[1]/a.csv", "d1/a.csv", "q?.csv", "q1.csv", "y[.csv", "e1.csv"
    bucket.objects = {name: f"name\n{name}\n".encode() for name in names} | {"e[1].csv": b""}
    for path, found in [
        ("x[1].csv", "x[1].csv"),
        ("x[12].csv", "x1.csv"),
        ("q?.csv", "q?.csv"),
        ("y[.csv", "y[.csv"),
        ("d[1]", "d[1]/a.csv"),
        ("d[1]/", "d[1]/a.csv"),
        ("d[1]/*.csv", "d[1]/a.csv"),
        ("d[12]/*.csv", "d1/a.csv"),
    ]:
        assert bucket.run("sql", f"FROM 's3://data/{path}'").stdout == f"name\n{found}\n"
    assert "empty" in bucket.run("sql", "FROM 's3://data/e[1].csv'", code=1).stderr


@pytest.mark.parametrize("change", ["replaced", "replaced unheeded", "removed"])
def test_an_object_that_changes_under_a_query_is_an_error(bucket, change):
    bucket.objects["in.csv"] = b"v\n" + b"1\n" * 100_000
    bucket.heeds_if_match = change != "replaced unheeded"

    reads = itertools.count(1)

    def intercept(operation, key, perform):
        answer = perform()
        if operation == "get" and next(reads) == 2:
            bucket.objects = {} if change == "removed" else {key: b"v\n" + b"2\n" * 100_000}
        return answer

    bucket.intercept = intercept
    said = bucket.run("sql", "SELECT sum(v) FROM 's3://data/in.csv'", code=1).stderr
    assert "changed while it was being read" in said
    assert "s3://data/in.csv" in said


def test_a_cluster_places_parts_that_are_too_large_to_copy(bucket):
    bucket.copy_limit = 10
    with contextlib.ExitStack() as stack:

        def start(role, *flags):
            log = stack.enter_context(open(role, "w"))
            command = [BINARY, "cluster", role, *flags]
            process = subprocess.Popen(command, stderr=log, env=bucket.environment())
            stack.callback(stack.enter_context(process).terminate)
            return until(lambda: re.search(r"listening on (\S+)", text_of(role)))[1]

        address = start("scheduler", "--bind", "127.0.0.1:0")
        start("executor", "--scheduler", address, "--temp-dir", ".")
        bucket.run("sql", "FROM range(999)", "-o", "s3://data/out/", "--cluster", address)
    assert "out/_SUCCESS" in bucket.objects
    assert not any(".thence-" in name for name in bucket.objects)
    assert bucket.run("sql", "FROM 's3://data/out'").stdout.split()[1:] == [*map(str, range(999))]


def test_a_missing_bucket_is_told_from_a_key_of_that_name(bucket):
    def answer(code, key):
        body = f"<Error><Code>{code}</Code><Key>{key}</Key></Error>"
        return lambda *_: (404, body, {})

    bucket.intercept = answer("NoSuchBucket", "a.csv")
    for arguments in ["FROM 's3://data/a.csv'"], [SMALL, "-o", "s3://data/a.csv"]:
        assert "there is no such bucket" in bucket.run("sql", *arguments, code=1).stderr
    bucket.intercept = answer("NoSuchKey", "NoSuchBucket")
    assert "no such bucket" not in bucket.run("sql", "FROM 's3://data/NoSuchBucket'", code=1).stderr
