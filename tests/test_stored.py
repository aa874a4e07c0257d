"""What earlier releases stored still opens. `stored/` has a sample of each format version."""

import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import BINARY
from running import Running, stream, text_of, until

ROWS = "".join(f"{i - i * 7 % 3},{'xy'[i * i % 3]},{i * 37 % 11 / 4}\n" for i in range(100))


@pytest.mark.usefixtures("thence")
@pytest.mark.parametrize("folder", sorted((Path(__file__).parent / "stored").glob("checkpoint-*")))
def test_a_checkpoint_goes_on(folder):
    """Each was stopped after 56 rows. One holds values whose types have since changed."""
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    before, whole = text_of("out.csv"), stream("-f", "job.sql", stdin=ROWS).stdout
    assert 1 < before.count("\n") < whole.count("\n")
    # A job that began again would write over this.
    Path("out.csv").write_text(before.upper())
    stream("-f", "job.sql", "-o", "out.csv", "--checkpoint", "state", stdin=ROWS)
    assert text_of("out.csv") == before.upper() + whole[len(before) :]


JOB = """CREATE SOURCE a FROM 'a.csv' WITH (known = 't');
INSERT INTO sums SELECT window_end, sum(v) FROM tumble(TABLE(a), DESCRIPTOR(t), 7) GROUP BY 1"""
QUERIES = """FROM ads; FROM sums; FROM made; SELECT doubled(4);
FROM ads WHERE country = 'us' AND cost BETWEEN 0.5 AND 1; FROM ads WHERE twice = 100;
FROM ads WHERE clicks = 3; SELECT country, avg(clicks), max(cost) FROM ads GROUP BY ALL;
SELECT * EXCLUDE (bytes) FROM system.indexes; MAINTAIN TABLE ads; FROM ads"""


@pytest.mark.usefixtures("thence")
@pytest.mark.parametrize("folder", sorted((Path(__file__).parent / "stored").glob("database-*")))
def test_a_database_answers_as_a_new_one_and_its_stream_goes_on(folder):
    """Each one's stream was stopped after 30 rows."""

    def sql(db, *args):
        done = subprocess.run([BINARY, "sql", "--db", db, *args], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    shutil.copytree(folder, ".", dirs_exist_ok=True)
    Path("a.csv").write_text("t,v\n" + "".join(f"{i},{i * i}\n" for i in range(50)))
    assert sql("db", "SELECT count(*) AS n FROM sums") == "n\n4\n"
    sql("new", "-f", "made.sql")
    for db in "db", "new":
        with Running("--db", db, "--follow", JOB):
            until(lambda db=db: sql(db, "SELECT max(t) AS t FROM sums") == "t\n49\n")
    assert sql("db", QUERIES) == sql("new", QUERIES)
