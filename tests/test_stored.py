"""What earlier releases stored still opens. `stored/` has a sample of each format version."""

import shutil
from pathlib import Path

import pytest
from running import stream, text_of

ROWS = "".join(f"{i - i * 7 % 3},{'xy'[i * i % 3]},{i * 37 % 11 / 4}\n" for i in range(100))


@pytest.mark.usefixtures("thence")
@pytest.mark.parametrize("folder", sorted((Path(__file__).parent / "stored").glob("checkpoint-*")))
def test_a_checkpoint_goes_on(folder):
    """Each was stopped after 56 rows."""
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    before, whole = text_of("out.csv"), stream("-f", "job.sql", stdin=ROWS).stdout
    assert 1 < before.count("\n") < whole.count("\n")
    # A job that began again would write over this.
    Path("out.csv").write_text(before.upper())
    stream("-f", "job.sql", "-o", "out.csv", "--checkpoint", "state", stdin=ROWS)
    assert text_of("out.csv") == before.upper() + whole[len(before) :]
