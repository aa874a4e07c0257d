"""Keyword arguments reach the engine as they are, and its messages name them."""

import re

import pytest
import thence

ROLES = {"at": "t", "known": "u"}


@pytest.fixture
def sides(tmp_path):
    (tmp_path / "l.csv").write_text("t\n5\n")
    (tmp_path / "r.csv").write_text("u,v\n1,a\n")
    return tmp_path / "l.csv", tmp_path / "r.csv"


@pytest.mark.parametrize(
    ("keyword", "value", "cure"),
    [
        ("direction", "up", "backward, forward, nearest"),
        ("epoch", "days", "s, ms, us, ns, excel"),
        ("input_format", "xml", "csv, tsv, parquet, jsonl, arrow, xlsx"),
        ("compression", "gzip", "none, snappy, zstd"),
        ("date_order", {"right": "ydm"}, "dmy, mdy, ymd"),
        ("skip_rows", -1, "a number of lines"),
        ("memory", "lots", "256MB"),
        ("threads", 0, "1 to 1024"),
    ],
)
def test_a_bad_value_names_its_keyword(sides, tmp_path, keyword, value, cure):
    with pytest.raises(thence.UsageError, match=f"^`{keyword}` cannot be") as caught:
        thence.join(*sides, **ROLES, output=tmp_path / "out.parquet", **{keyword: value})
    assert cure in caught.value.help


def test_a_value_is_not_read_as_a_flag_would_be(sides):
    sides[1].write_text('u,"a,b",left=x\n1,1,2\n')
    joined = thence.join(*sides, **ROLES, text={"right": ["a,b", "left=x"]})
    assert list(joined.rows()) == [(5, 1, "1", "2")]


def test_a_name_that_looks_like_a_flag_is_not_respelled(sides, tmp_path):
    missing = tmp_path / "a --strict --date-order dmy.csv"
    with pytest.raises(thence.FileError, match=re.escape(missing.name)):
        thence.join(sides[0], missing, **ROLES)


def test_a_notice_is_spelled_for_a_join_and_for_sql(sides, tmp_path):
    titled = tmp_path / "a --sheet.csv"
    titled.write_text("Prices\nu,v,w\n1,2,3\n2,3,4\n")
    with pytest.warns(thence.Notice, match=r"a --sheet.csv: .*\(see `skip_rows`\)"):
        thence.join(sides[0], titled, **ROLES)
    with pytest.warns(thence.Notice, match=r"a --sheet.csv: .*read_csv\(…, skip_rows => …\)"):
        thence.connect().sql(f"FROM '{titled}'").to_arrow()


def test_a_stream_is_checked_as_the_command_checks_it(sides, tmp_path):
    db = thence.connect()
    query = f"FROM '{sides[0]}'"
    out = tmp_path / "out.csv"
    with pytest.raises(thence.UsageError, match="a stream is one query"):
        db.stream(f"{query}; {query}")
    with pytest.raises(thence.UsageError, match="`output`, `late_file` and `rejects`"):
        db.stream(query, late_file=out).write(out)
    with pytest.raises(thence.UsageError, match="`checkpoint_every` needs a checkpoint"):
        db.stream(query).write(out, checkpoint_every="1s")
    with pytest.raises(thence.UsageError, match="`late` cannot be"):
        db.stream(query, late="keep").write(out)
