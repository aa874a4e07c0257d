"""A file that changes while a batch query reads it is an error, and never a mix of versions."""

import gzip
import os
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from conftest import BINARY

pytestmark = pytest.mark.usefixtures("thence")


def encoded(suffix, value):
    """Any two values of one digit give files of one length."""
    if suffix in ("parquet", "arrow"):
        write = pq.write_table if suffix == "parquet" else pyarrow.feather.write_feather
        write(pa.table({"t": range(100), "v": [value] * 100}), "scratch")
        return Path("scratch").read_bytes()
    if suffix == "jsonl":
        return "".join(f'{{"t": {t}, "v": {value}}}\n' for t in range(100)).encode()
    text = ("t,v\n" + "".join(f"{t},{value}\n" for t in range(100))).encode()
    return gzip.compress(text, compresslevel=0) if suffix == "csv.gz" else text


def replace(path, data):
    Path("new").write_bytes(data)
    os.replace("new", path)


def rewrite_and_hide(path, data):
    before = path.stat()
    # The kernel's clock for files is coarse.
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        with path.open("r+b") as file:
            file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut(path, data):
    os.truncate(path, len(data) // 2)


def grow(path, data):
    with path.open("ab") as file:
        file.write(data)


def remove(path, _):
    path.unlink()


def check_refused(arguments, path, change):
    """The command opens `path` and then waits for the pipe `gate`, while the file is changed."""
    suffix = path.name.split(".", 1)[1]
    path.write_bytes(encoded(suffix, 1))
    os.mkfifo("gate")
    job = subprocess.Popen([BINARY, *arguments, "-o", "out.csv"], stderr=subprocess.PIPE, text=True)
    with open("gate", "w") as gate:
        change(path, encoded(suffix, 2))
        gate.write("t,w\n0,0\n")
    said = job.communicate(timeout=120)[1]
    assert job.returncode == 1, said
    assert "changed while it was being read" in said
    assert path.name in said
    assert not Path("out.csv").exists()


@pytest.mark.parametrize("change", [replace, rewrite_and_hide, cut, grow, remove])
@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "jsonl", "parquet", "arrow"])
def test_a_join_names_the_file(suffix, change):
    path = Path(f"in.{suffix}")
    check_refused(["join", path, "gate", "--at", "t", "--known", "t"], path, change)


def test_a_query_names_the_file():
    query = "SELECT sum(v) FROM 'in.parquet', read_csv('gate')"
    check_refused(["sql", query], Path("in.parquet"), replace)


def test_a_change_between_statements_is_no_error(thence):
    script = "COPY (SELECT 1 AS v) TO 'a.csv'; CREATE SOURCE a FROM 'a.csv'; FROM a;"
    assert thence("sql", script + "COPY (SELECT 2 AS v) TO 'a.csv'; FROM a") == "v\n1\nv\n2\n"
