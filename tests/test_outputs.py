"""What an output keeps of the one that it replaces, its checksums, and a reader that goes away."""

import os
import stat
import struct
import subprocess
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from conftest import BINARY
from running import stream, until

pytestmark = pytest.mark.usefixtures("thence")

MIXED = """SELECT i, i % 3 AS few, md5(i::TEXT) AS text, nullif(i % 5, 0)::TEXT AS word,
    [i, NULL] AS list, {'a': i, 'b': 'x'} AS struct, NULL::TEXT AS nothing FROM range(20000) t(i)"""


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize(("folder", "part"), [(0o700, 0o644), (0o755, 0o600), (0o2770, 0o660)])
def test_a_folder_and_its_parts_keep_their_modes(thence, folder, part):
    thence("sql", "SELECT 1 AS a", "-o", "out/")
    os.chmod("out/part-00000.parquet", part)
    os.chmod("out", folder)
    for suffix in "parquet", "csv":
        thence("sql", "SELECT 2 AS a", "-o", "out/", "--format", suffix)
        assert (mode("out"), mode(f"out/part-00000.{suffix}")) == (folder, part)
    assert os.listdir() == ["out"]


@pytest.mark.parametrize(("folder", "part"), [(0o700, 0o644), (0o755, 0o600)])
def test_a_private_folder_is_private_while_it_is_written(thence, folder, part):
    thence("sql", "SELECT 1 AS a", "-o", "out/")
    os.chmod("out/part-00000.parquet", part)
    os.chmod("out", folder)
    command = [BINARY, "stream", "FROM '-'", "-o", "out/"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as job:
        job.stdin.write(b"a\n1\n")
        job.stdin.flush()
        assert mode(until(lambda: next(Path().glob(".thence-*"), None))) == 0o700
    assert job.returncode == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_a_file_keeps_its_owner_and_group(thence):
    Path("out.csv").touch(0o640)
    os.chown("out.csv", 1234, 5678)
    thence("sql", "SELECT 1 AS a", "-o", "out.csv")
    found = os.stat("out.csv")
    assert (found.st_uid, found.st_gid, mode("out.csv")) == (1234, 5678, 0o640)


def test_a_file_keeps_its_access_control_list_or_its_lack_of_one(thence):
    # The owner and user 1234 may read, and the group and others may not.
    entries = (0x01, 6, -1), (0x02, 4, 1234), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    for name in "listed.csv", "plain.csv":
        Path(name).touch(0o640)
    try:
        os.setxattr("listed.csv", "system.posix_acl_access", acl)
    except (AttributeError, OSError):
        pytest.skip("the file system has no access control lists")
    thence("sql", "SELECT 1 AS a", "-o", "listed.csv")
    assert os.getxattr("listed.csv", "system.posix_acl_access") == acl
    os.setxattr(".", "system.posix_acl_default", acl)
    thence("sql", "SELECT 1 AS a", "-o", "plain.csv")
    assert "system.posix_acl_access" not in os.listxattr("plain.csv")


def check_damage_is_noticed(name):
    data = bytearray(Path(name).read_bytes())
    for share in 0.2, 0.5, 0.8:
        damaged = data.copy()
        damaged[int(len(data) * share)] ^= 1
        Path(f"bad-{name}").write_bytes(damaged)
        command = [BINARY, "sql", f"FROM 'bad-{name}'", "--format", "csv"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 1, share
        assert f"bad-{name}" in done.stderr


@pytest.mark.parametrize("column", ["random()", "md5(i::TEXT)"])
@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.csv.zst", "zstd"), ("a.parquet", "snappy"), ("a.parquet", "zstd"), ("a.arrow", "zstd")],
)
def test_one_wrong_bit_is_noticed(thence, name, codec, column):
    query = f"SELECT {column} AS v FROM range(5000) t(i)"
    thence("sql", query, "-o", name, "--compression", codec)
    check_damage_is_noticed(name)


def test_chunks_that_a_join_copies_gain_checksums(thence):
    left = pa.table({"t": range(5_000), "text": [f"{i * 7919:x}" for i in range(5_000)]})
    pq.write_table(left, "left.parquet", data_page_size=1_000, write_batch_size=100)
    Path("right.csv").write_text("t,w\n0,1\n")
    thence("join", "left.parquet", "right.csv", "--at", "t", "--known", "t", "-o", "a.parquet")
    assert pq.read_table("a.parquet", page_checksum_verification=True).select([0, 1]) == left
    check_damage_is_noticed("a.parquet")


def test_other_readers_accept_the_checksums(thence):
    thence("sql", MIXED, "-o", "plain.arrow")
    expected = pyarrow.feather.read_table("plain.arrow").to_pylist()
    thence("sql", MIXED, "-o", "a.arrow", "--compression", "zstd")
    assert pyarrow.feather.read_table("a.arrow").to_pylist() == expected
    thence("sql", MIXED, "-o", "a.parquet")
    assert pq.read_table("a.parquet", page_checksum_verification=True).to_pylist() == expected
    assert duckdb.sql("FROM 'a.parquet'").fetchall() == [tuple(row.values()) for row in expected]
    thence("sql", MIXED + " WHERE false", "-o", "none.arrow", "--compression", "zstd")
    assert pyarrow.feather.read_table("none.arrow").num_rows == 0


@pytest.mark.parametrize("form", ["csv", "table"])
def test_a_script_goes_on_when_its_reader_has_gone(thence, form):
    script = """CREATE TABLE t (a BIGINT); FROM range(9); EXPLAIN FROM t; INSERT INTO t VALUES (1);
        FROM t; COPY t TO 'copy.csv'"""
    reader, writer = os.pipe()
    os.close(reader)
    command = [BINARY, "sql", "--db", "db", "--format", form, script]
    assert subprocess.run(command, stdout=writer).returncode == 0
    os.close(writer)
    assert Path("copy.csv").read_text() == "a\n1\n"


@pytest.mark.parametrize(
    "terms",
    [
        "WITHIN 5",
        "LATEST BY r.e MAX AGE 5",
        "AND r.e <> l.t + 1 WITHIN 5",
        "AND r.e <> l.t + 1 LATEST BY r.e MAX AGE 5",
    ],
)
def test_a_live_join_forgets_keys_that_are_too_old(terms):
    times = range(12_000)
    wide = [f"{t:04000}" for t in times]
    pq.write_table(pa.table({"k": times, "t": times, "e": times, "v": wide}), "r.parquet", 250)
    # Every other row is just too late for its key.
    keys = range(0, 12_000, 10)
    pq.write_table(pa.table({"k": keys, "t": [k + 5 + k // 10 % 2 for k in keys]}), "l.parquet")
    script = "".join(
        f"CREATE SOURCE {name} FROM '{name}.parquet' WITH (key = 'k', known = 't');"
        for name in "lr"
    )
    script += f"SELECT count(v) AS n FROM l ASOF LEFT JOIN r ON l.k = r.k {terms}"
    assert stream(script, "--memory", "32MB").stdout == "n\n600\n"
