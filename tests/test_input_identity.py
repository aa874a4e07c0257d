"""A job knows its inputs and its outputs again, however they are renamed, replaced or spelled."""

import gzip
import os
import shutil
import subprocess
from pathlib import Path

import openpyxl
import polars as pl
import pytest
from conftest import BINARY
from running import Running, append, stream, text_of, until
from s3_mock import Bucket

pytestmark = pytest.mark.usefixtures("thence")

TABLE = "CREATE TABLE IF NOT EXISTS t (id BIGINT);"
FORMATS = ["csv", "jsonl", "csv.gz", "csv.zst", "parquet", "arrow", "xlsx"]
COUNTS = "SELECT count(*) FROM tumble(TABLE(a), DESCRIPTOR(id), 10) GROUP BY window_end"


def sql(text, db="db"):
    done = subprocess.run([BINARY, "sql", "--db", db, text], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [int(line) for line in done.stdout.split()[1:]]


def load(query, *flags, code=0):
    return stream("--db", "db", f"{TABLE} INSERT INTO t {query}", *flags, code=code).stderr


def lines(*ids):
    return "".join(f"{line}\n" for line in ("id", *ids))


def write(path, *ids):
    """In place, and long enough ago to be complete."""
    Path(path).parent.mkdir(exist_ok=True)
    if path.endswith(".csv"):
        Path(path).write_text(lines(*ids))
    elif path.endswith(".xlsx"):
        book = openpyxl.Workbook()
        for cell in "id", *ids:
            book.active.append([cell])
        book.save(path)
    else:
        made = f"made.{path.split('.', 1)[1]}"
        sql(f"COPY (SELECT unnest({list(ids)}) AS id) TO '{made}'")
        Path(path).write_bytes(Path(made).read_bytes())
    os.utime(path, (0, os.stat(path).st_mtime - 60))


def following(source):
    return Running("--follow", "--checkpoint", "state", "-o", "out.csv", f"FROM '{source}'")


def test_a_load_takes_grown_files_and_new_ones_of_any_name():
    write("in/m.csv", 1, 2)
    load("FROM 'in'")
    append("in/m.csv", "3\n")
    write("in/a.parquet", 4)
    write("in/z.csv", 1, 2)
    assert "4 rows were new" in load("FROM 'in'")
    os.rename("in/a.parquet", "in/b.parquet")
    os.remove("in/z.csv")
    assert "already" in load("FROM 'in'")
    os.rename("in", "done")
    assert "no such file" in load("FROM 'in'", code=1)
    os.mkdir("in")
    assert "nothing was read" in load("FROM 'in'")
    assert sql("FROM t") == [1, 2, 3, 4, 1, 2]


def test_a_load_knows_objects_by_their_tags_and_their_text():
    job = "stream", "--db", "db", f"{TABLE} INSERT INTO t FROM 's3://data/in/'"
    write("in/b.parquet", 2)
    write("in/other.parquet", 9)
    with Bucket() as bucket:
        objects = bucket.objects
        objects["in/m.csv"] = lines(1).encode()
        objects["in/p.parquet"] = Path("in/b.parquet").read_bytes()
        bucket.run(*job)
        objects["in/m.csv"] += b"3\n"
        objects["in/a.csv"] = lines(4).encode()
        objects["in/q.parquet"] = objects.pop("in/p.parquet")
        bucket.run(*job)
        objects["in/q.parquet"] = Path("in/other.parquet").read_bytes()
        assert "replaced" in bucket.run(*job, code=2).stderr
    assert sql("FROM t") == [1, 2, 3, 4]


@pytest.mark.parametrize("ending", FORMATS)
def test_a_replaced_file_stops_a_load_unless_it_is_to_be_read(ending):
    path = f"in/a.{ending}"
    write(path, 1, 2, 3)
    load("FROM 'in'")
    write(path, 1, 5, 3)
    assert "--replaced read" in load("FROM 'in'", code=2)
    assert "replaced or cut short" in load("FROM 'in'", "--replaced", "read")
    assert sql("FROM t") == [1, 2, 3, 1, 5, 3]


def test_a_load_follows_a_log_through_rotations_and_compression():
    write("app.csv", 1)
    load("FROM 'app.csv'")
    append("app.csv", "2\n")
    os.rename("app.csv", "app.csv.2")
    Path("app.csv.1").write_text(lines(3))
    Path("app.csv").write_text(lines(4))
    load("FROM 'app.csv'")
    append("app.csv", "5\n")
    Path("app.csv.3.gz").write_bytes(gzip.compress(Path("app.csv").read_bytes()))
    Path("app.csv").write_text(lines(6))
    load("FROM 'app.csv'")
    assert sql("FROM t") == [1, 2, 3, 4, 5, 6]


def test_a_file_that_is_compressed_in_its_folder_is_not_loaded_again():
    write("in/a.csv", 1)
    load("FROM 'in'")
    Path("in/a.csv.gz").write_bytes(gzip.compress(lines(1, 2).encode()))
    os.remove("in/a.csv")
    load("FROM 'in'")
    with open("in/a.csv.gz", "ab") as file:
        file.write(gzip.compress(b"3\n"))
    load("FROM 'in'")
    assert sql("FROM t") == [1, 2, 3]


def test_a_last_line_that_was_taken_without_its_end_may_not_grow():
    Path("a.csv").write_text("id\n1\n2")
    os.utime("a.csv", (0, 0))
    load("FROM 'a.csv'")
    append("a.csv", "\n3")
    os.utime("a.csv", (0, 0))
    load("FROM 'a.csv'")
    append("a.csv", "4\n")
    assert "a.csv, line 4" in load("FROM 'a.csv'", code=2)
    assert sql("FROM t") == [1, 2, 3]


def test_new_files_may_change_the_types_of_a_load():
    write("in/a.csv", 1)
    load("FROM 'in'")
    write("in/b.csv", "2.0")
    load("FROM 'in'")
    assert sql("FROM t") == [1, 2]


@pytest.mark.parametrize("out", ["out.csv", "out.parquet"])
def test_a_finished_job_adds_new_rows_to_its_file(out):
    write("a.csv", 1, 2, "x")
    job = "CREATE SOURCE a (id INT) FROM 'a.csv' WITH (known = 'id'); SELECT DISTINCT id FROM a"
    words = job, "--checkpoint", "state", "-o", out, "--rejects", "bad.csv"
    stream(*words)
    append("a.csv", "2\ny\n3\n")
    stream(*words)
    assert sql(f"FROM '{out}'") == [1, 2, 3]
    assert pl.read_csv("bad.csv")["row"].to_list() == ["x", "y"]


def test_a_job_that_gave_its_open_windows_refuses_new_rows():
    write("a.csv", 1, 12)
    job = f"{TABLE} CREATE SOURCE a FROM 'a.csv' WITH (known = 'id'); INSERT INTO t {COUNTS}"
    stream("--db", "db", job)
    assert "already" in stream("--db", "db", job).stderr
    append("a.csv", "13\n")
    assert "has new rows" in stream("--db", "db", job, code=2).stderr
    assert "--checkpoint" in stream("--db", "db", job.replace("10", "20"), code=2).stderr
    assert sql("FROM t") == [1, 1]


def test_a_table_may_gain_rows_between_runs_but_not_change_them():
    sql("CREATE TABLE source AS SELECT i AS id FROM range(3) r(i)")
    load("FROM source")
    sql("INSERT INTO source VALUES (3); MAINTAIN TABLE source")
    load("FROM source")
    sql("INSERT OVERWRITE source SELECT unnest([0, 9, 2, 3, 4])")
    assert "table source" in load("FROM source", code=2)
    assert sql("FROM t") == [0, 1, 2, 3]


def test_edits_and_other_spellings_share_one_record_of_the_input():
    write("in/a.csv", 1)
    queries = ["'in/a.csv'", "'./in' WHERE id > 0", f"'{os.getcwd()}/in/*.csv'", "'in/a.csv'"]
    for number, query in enumerate(queries, 2):
        load(f"FROM {query}")
        append("in/a.csv", f"{number}\n")
    write("in/b.csv", 6)
    load("FROM 'in'")
    append("in/b.csv", "7\n")
    load("FROM 'in/a.csv'")
    assert sql("FROM t") == [1, 2, 3, 4, 5, 6]


def test_other_inputs_load_beside_each_other_and_not_twice():
    write("in/a.csv", 1)
    write("in/b.csv", 1)
    write("c.csv", 2)
    load("FROM 'in/a.csv'")
    load("FROM 'in/b.csv'")
    assert "several streams" in load("FROM 'in'", code=2)
    load("FROM 'c.csv' UNION ALL FROM 'in/a.csv'")
    assert "cannot go on" in load("FROM 'c.csv' ORDER BY id", code=2)
    assert sql("FROM t") == [1, 1, 2]


def test_a_job_that_has_written_nothing_starts_again_when_it_is_edited():
    write("a.csv", 1, 2)
    load("FROM 'a.csv' WHERE id > 9")
    load("SELECT sum(id) FROM 'a.csv'")
    assert sql("FROM t") == [3]


def test_the_static_side_of_a_join_may_change_only_if_it_is_declared():
    write("a.csv", 1, 2)
    write("b.csv", 1)
    job = "CREATE SOURCE b FROM 'b.csv' {}; INSERT INTO t FROM 'a.csv' JOIN b USING (id)"
    stream("--db", "db", TABLE + job.format(""))
    append("a.csv", "3\n")
    append("b.csv", "2\n3\n")
    assert "static = true" in stream("--db", "db", job.format(""), code=2).stderr
    stream("--db", "db", job.format("WITH (static = true)"))
    assert sql("FROM t") == [1, 3]


def test_a_table_that_is_replaced_is_loaded_again_only_if_it_is_empty():
    write("a.csv", 1)
    load("FROM 'a.csv'")
    sql("CREATE OR REPLACE TABLE t AS SELECT id::INT AS id FROM t")
    assert "has been replaced" in load("FROM 'a.csv'", code=2)
    sql("INSERT OVERWRITE t FROM t WHERE false")
    load("FROM 'a.csv'")
    assert sql("FROM t") == [1]


def test_an_edit_keeps_the_rows_that_waited_for_the_watermark():
    write("a.csv", 1, 20)
    source = f"{TABLE} CREATE SOURCE a FROM 'a.csv' WITH (known = 'id', max_diff = 5);"
    sql(TABLE)
    with Running("--db", "db", "--follow", f"{source} INSERT INTO t FROM a") as job:
        until(lambda: sql("FROM t") == [1])
        job.stop()
    append("a.csv", "30\n")
    stream("--db", "db", f"{source} INSERT INTO t SELECT -id FROM a")
    assert sql("FROM t") == [1, 20, -30]


@pytest.mark.parametrize("move", [shutil.copytree, shutil.move])
def test_a_project_goes_on_where_it_is_copied_or_moved_to(move, monkeypatch):
    top = Path.cwd()
    os.mkdir("first")
    monkeypatch.chdir("first")
    write("in/a.csv", 1)
    write("in/b.parquet", 2)
    write("in/c.csv", 3)
    load("FROM 'in'")
    monkeypatch.chdir(top)
    move("first", "second")
    monkeypatch.chdir("second")
    os.rename("in/a.csv", "in/d.csv")
    os.remove("in/c.csv")
    append("in/d.csv", "4\n")
    if move is shutil.copytree:
        append("../first/in/c.csv", "99\n")
    load(f"FROM '{os.getcwd()}/in'")
    assert sql("FROM t") == [1, 2, 3, 4]


def test_a_followed_log_is_read_after_it_is_moved_or_deleted():
    write("in/app.csv", 1)
    os.makedirs("far/and/away")
    with following("in") as job, open("in/app.csv", "a", buffering=1) as log:
        job.gives(lines(1), "out.csv")
        os.rename("in/app.csv", "in/app-1.csv")
        log.write("2\n")
        write("in/app.csv", 1)
        job.gives(lines(1, 2, 1), "out.csv")
        os.rename("in/app-1.csv", "far/and/away/old")
        log.write("3\n")
        job.gives(lines(1, 2, 1, 3), "out.csv")
        log.write("4\n")
        os.remove("far/and/away/old")
        job.gives(lines(1, 2, 1, 3, 4), "out.csv")


def test_a_log_that_was_rotated_while_its_job_was_down_gives_its_last_rows():
    write("app.csv", 1)
    with following("app.csv") as job:
        job.gives(lines(1), "out.csv")
        job.stop()
    append("app.csv", "2\n")
    os.rename("app.csv", "yesterday")
    with following("app.csv") as job:
        job.gives(lines(1, 2), "out.csv")
        write("app.csv", 3)
        job.gives(lines(1, 2, 3), "out.csv")


def test_a_large_followed_file_that_is_rewritten_in_the_middle_is_noticed():
    ids = list(range(100_000, 150_000))
    write("a.csv", *ids)
    with following("a.csv") as job:
        job.gives(lines(*ids), "out.csv")
        append("a.csv", "1\n")
        job.gives(lines(*ids, 1), "out.csv")
        with open("a.csv", "r+") as file:
            file.seek(len(lines(*ids[:30_000])))
            file.write("999999")
        job.gives(lines(*ids, 1, *ids[:30_000], 999_999, *ids[30_001:], 1), "out.csv")


def test_a_pipe_that_only_begins_the_same_is_refused():
    words = "FROM '-'", "--checkpoint", "state", "-o", "out.csv"
    stream(*words, stdin=lines(*range(2_000), 1))
    assert "not the input" in stream(*words, stdin=lines(*range(2_000), 2, 3), code=2).stderr
    stream(*words, stdin=lines(*range(2_000), 1, 3))
    assert text_of("out.csv") == lines(*range(2_000), 1, 3)


@pytest.mark.parametrize("other", [lines(1, 7), lines(1, 2, 7), lines(1)])
def test_an_output_that_has_changed_is_left_alone(other):
    write("a.csv", 1, 2)
    words = "FROM 'a.csv'", "--checkpoint", "state", "-o", "out.csv"
    stream(*words)
    Path("out.csv").write_text(other)
    assert "no longer the job's own" in stream(*words, code=2).stderr
    assert text_of("out.csv") == other


def test_an_output_that_is_moved_under_its_job_stops_it():
    write("a.csv", 1)
    with Running("--follow", "FROM 'a.csv'", "-o", "out.csv") as job:
        job.gives(lines(1), "out.csv")
        os.rename("out.csv", "old.csv")
        append("a.csv", "2\n")
        job.says("no longer the job's own")
    assert text_of("old.csv") == lines(1)


def test_damage_to_spooled_rows_is_noticed():
    write("a.csv", "first", "second")
    words = "FROM 'a.csv'", "--checkpoint", "state", "-o", "out.parquet"
    stream(*words)
    assert os.stat("state").st_mode & 0o077 == 0
    spool = Path("state/rows")
    spool.write_bytes(spool.read_bytes().replace(b"second", b"secons"))
    assert "damaged" in stream(*words, code=1).stderr
    assert pl.read_parquet("out.parquet")["id"].to_list() == ["first", "second"]
