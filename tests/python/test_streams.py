"""A stream as an iterator."""

import pytest
import thence

COUNTS = "SELECT window_end, count(*) FROM tumble(TABLE(a), DESCRIPTOR(t), $length) GROUP BY ALL"


def test_rows_come_while_the_file_grows(tmp_path):
    path, db = tmp_path / "a.csv", thence.connect()
    path.write_text("t\n1\n12\n")
    db.source("a", path, known="t")
    db.function("twice", lambda n: 2 * n, int)
    query = COUNTS.replace("count(*)", "twice(count(*))")
    rows = db.stream(query, {"length": 10}, follow=True).rows()
    assert next(rows) == (10, 2)
    with path.open("a") as file:
        file.write("13\n20\n")
    assert next(rows) == (20, 4)


def test_late_rows_raise_or_are_counted(tmp_path):
    import polars as pl

    db = thence.connect()
    db.source("a", pl.DataFrame({"t": [1, 15, 9]}), known="t", max_diff=2)
    with pytest.raises(thence.LateError, match='late="drop"'):
        list(db.stream(COUNTS, {"length": 10}))
    dropping = db.stream(COUNTS, {"length": 10}, late="drop")
    with pytest.warns(thence.Notice, match="1 late row"):
        assert pl.concat(dropping.batches("polars")).rows() == [(10, 1), (20, 1)]
    with pytest.warns(thence.Notice):
        report = dropping.write(tmp_path / "out.csv", checkpoint=tmp_path / "state")
    assert report == thence.StreamReport(read=3, written=2, late=1, rejected=0)
