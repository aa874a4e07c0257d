"""`thence.join` on frames, against pandas, Polars and the command."""

import datetime as dt
import inspect
import re
import subprocess
import sys
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import polars.testing
import pyarrow as pa
import pytest
import thence

pytestmark = pytest.mark.filterwarnings("ignore::thence.Notice")
ROLES = {"by": "k", "at": "t", "known": "u"}
KINDS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "table": pa.Table.from_pandas,
    "batch": pa.RecordBatch.from_pandas,
    "reader": lambda frame: pa.Table.from_pandas(frame).to_reader(max_chunksize=7),
    "duckdb": duckdb.from_df,
}


def frames(seed, rows=60):
    rng = np.random.default_rng(seed)

    def side(count, time):
        hours = pd.to_timedelta(rng.integers(0, 90, count), unit="h")
        keys = pd.array(rng.choice(["a", "b", "c", "a long key, " * 3], count), dtype="str")
        return pd.DataFrame({"k": keys, time: pd.Timestamp("2024-03-09") + hours})

    left, right = side(rng.integers(0, rows), "t"), side(rng.integers(0, rows), "u")
    left["n"], right["v"] = np.arange(len(left)), np.arange(len(right)) + 0.5
    right["e"] = right["u"] - pd.to_timedelta(rng.integers(0, 30, len(right)), unit="h")
    return left, right


def rows_of(frame):
    if isinstance(frame, pl.LazyFrame):
        frame = frame.collect()
    if isinstance(frame, pd.DataFrame):
        frame = frame.reset_index(drop=True)
    return pa.table(frame).to_pylist()


@pytest.mark.parametrize("seed", range(60))
def test_agrees_with_merge_asof(seed):
    left, right = frames(seed, 60 if seed % 20 else 200_000)
    rng = np.random.default_rng(seed)
    direction, strict = rng.choice(["backward", "forward", "nearest"]), bool(rng.integers(2))
    within = pd.Timedelta(hours=int(rng.integers(9))) if rng.integers(2) else None
    if direction != "backward":  # pandas takes the first of equal rows ahead
        right = right.drop_duplicates(["k", "u"])
    expected = pd.merge_asof(
        left.sort_values("t", kind="stable"),
        right.sort_values("u", kind="stable"),
        by="k",
        left_on="t",
        right_on="u",
        direction=direction,
        tolerance=within,
        allow_exact_matches=not strict,
    )
    found = thence.join(left, right, **ROLES, direction=direction, strict=strict, within=within)
    pd.testing.assert_frame_equal(found, expected.sort_values("n").set_axis(left.index))


@pytest.mark.parametrize("seed", range(30))
def test_agrees_with_join_asof_on_two_times(seed):
    left, right = map(pl.from_pandas, frames(seed, 60 if seed % 10 else 200_000))
    newest = pl.col("e") == pl.col("e").cum_max().over("k")
    current = right.sort("u", maintain_order=True).filter(newest)
    expected = left.sort("t").join_asof(
        current, by="k", left_on="t", right_on="u", check_sortedness=False
    )
    found = thence.join(left, right, **ROLES, event="e", threads=1 + seed % 3)
    polars.testing.assert_frame_equal(found, expected.sort("n"))


@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("right_kind", [*KINDS, "path"])
@pytest.mark.parametrize("left_kind", [*KINDS, "path"])
def test_every_kind_gives_one_answer_of_the_left_kind(left_kind, right_kind, inner, tmp_path):
    def made(kind, frame, name):
        if kind != "path":
            return KINDS[kind](frame)
        frame.to_parquet(tmp_path / name)
        return tmp_path / name

    (left, right), options = frames(5), {**ROLES, "inner": inner, "select": ["v", "n", "k", "e"]}
    expected = rows_of(thence.join(left, right, **options))
    given = made(left_kind, left, "l.parquet")
    found = thence.join(given, made(right_kind, right, "r.parquet"), **options)
    assert type(found) is (thence.Result if left_kind in ("path", "duckdb") else type(given))
    assert rows_of(found) == expected
    assert any(row["v"] is None for row in expected) != inner


def test_pandas_keeps_its_index_and_types_and_copies_no_left_column():
    zoned = pd.to_datetime(["2024-03-10 01:30", None, "2024-03-10 03:30"]).tz_localize("US/Eastern")
    left = pd.DataFrame(
        {
            "k": pd.Categorical(["b", "a", "a"], ["z", "b", "a"], ordered=True),
            "t": zoned,
            "x": [1.5, 2.5, 3.5],
            "odd": [{"a": 1}, "text", 3],
        },
        index=pd.Index([7, 7, 2], name="row"),
    )
    right = pd.DataFrame(
        {
            "k": ["a"],
            "u": zoned[:1].tz_convert("Asia/Tokyo"),
            "grade": pd.Categorical(["x"], ["y", "x"]),
            "count": pd.array([3], "Int8"),
            "flag": [True],
            "id": [2**53 + 1],
            "small": [4],
            "quarter": pd.PeriodIndex(["2023Q4"], freq="Q"),
            "thing": [Decimal("1.10")],
        }
    )
    found = thence.join(left, right, **ROLES)
    pd.testing.assert_frame_equal(found[left.columns], left)
    assert np.shares_memory(found["x"].to_numpy(), left["x"].to_numpy())
    widened = {"flag": "boolean", "id": "Int64", "small": "float64"}
    expected = right.drop(columns="k").astype(widened).reindex([-1, -1, 0]).set_axis(left.index)
    pd.testing.assert_frame_equal(found[expected.columns], expected)
    found.iloc[0, 2] = found.loc[2, "small"] = 0
    assert left["x"].iloc[0] == 1.5


def test_an_index_can_hold_the_keys_and_times():
    left, right = frames(5)
    found = thence.join(left.set_index(["k", "t"]), right.set_index("u"), **ROLES)
    pd.testing.assert_frame_equal(found, thence.join(left, right, **ROLES).set_index(["k", "t"]))
    days = pd.date_range("2024-03-30", periods=3)
    quarters = pd.Series([1.0], pd.PeriodIndex(["2024Q1"], freq="Q"), name="gdp")
    found = thence.join(pd.Series(0, days, name="x"), quarters, at="index", known="index")
    assert found["gdp"].notna().tolist() == [False, False, True]


def test_polars_and_pyarrow_keep_their_types():
    left = pl.DataFrame({"k": ["a", "b"], "t": [1, 2], "nothing": [None, None]})
    left = left.cast({"k": pl.Categorical})
    right = pl.DataFrame({"k": ["b"], "u": [0], "g": ["x"], "l": [[1, 2]], "s": [{"a": 1}]})
    right = right.cast({"k": pl.Enum(["c", "b"]), "g": pl.Enum(["y", "x"])})
    found = thence.join(left, right, **ROLES)
    assert found.schema == {**left.schema, **right.drop("k").schema}
    assert found.drop(left.columns).rows() == [(None,) * 4, (0, "x", [1, 2], {"a": 1})]
    table, views = pa.table(left), pa.table(right.with_columns(w=pl.lit("text")))
    joined = thence.join(table, views, **ROLES)
    assert joined["w"].type == pa.string_view() and joined["w"].to_pylist() == [None, "text"]
    assert joined["t"].chunk(0).buffers()[1].address == table["t"].chunk(0).buffers()[1].address


def test_writes_what_the_command_writes(tmp_path):
    left, right = frames(5)
    left.to_parquet(tmp_path / "l.parquet")
    right.to_parquet(tmp_path / "r.parquet")
    report = thence.join(
        left, right, **ROLES, delay=dt.timedelta(hours=2), output=tmp_path / "o.csv"
    )
    words = [
        "join",
        "l.parquet",
        "r.parquet",
        "--by",
        "k",
        "--at",
        "t",
        "--known",
        "u",
        "--delay",
        "2h",
    ]
    printed = subprocess.check_output([sys.executable, "-m", "thence", *words], cwd=tmp_path)
    assert (tmp_path / "o.csv").read_bytes() == printed
    assert report.left_rows == len(left)
    assert report.matched == pd.read_csv(tmp_path / "o.csv")["v"].count()


def test_has_every_option_of_the_command():
    usage = subprocess.check_output([sys.executable, "-m", "thence", "join", "-h"], text=True)
    flags = {flag.replace("-", "_") for flag in re.findall(r"^ +(?:-\w, )?--([\w-]+)", usage, re.M)}
    assert flags - {"help"} == set(inspect.signature(thence.join).parameters) - {"left", "right"}


def test_errors_are_typed_and_speak_python(tmp_path):
    left, right = frames(5)
    with pytest.raises(thence.ColumnError, match="the left frame"):
        thence.join(left, right, at="time", known="u")
    with pytest.raises(thence.UsageError, match="`within`"):
        thence.join(left, right, **ROLES, within="soon")
    with pytest.raises(thence.FileError, match="none.csv"):
        thence.join(left, tmp_path / "none.csv", **ROLES)
    with pytest.raises(TypeError, match="cannot be list"):
        thence.join([1], right, **ROLES)
    with pytest.raises(thence.DataError, match='column "k"'):
        thence.join(left.assign(k=[1, *left["k"][1:]]), right, **ROLES)
    (tmp_path / "r.csv").write_text("k,u,v\na,03/04/2024,1\n")
    with pytest.raises(thence.Error, match='date_order="dmy"') as caught:
        thence.join(left, tmp_path / "r.csv", **ROLES)
    assert (caught.value.line, caught.value.column) == (2, "u")
    for order, matches in ("mdy", True), ("dmy", False):
        found = thence.join(left, tmp_path / "r.csv", **ROLES, date_order={"right": order})
        assert found["v"].notna().any() == matches


def test_looking_ahead_warns_at_the_callers_line():
    with pytest.warns(thence.Notice, match="look ahead") as seen:
        thence.join(*frames(5), **ROLES, direction="forward")
    assert seen[0].filename == __file__


@pytest.mark.parametrize("zone", [None, "UTC", "America/New_York"])
def test_refuses_midnights_that_may_be_dates(zone):
    left = pd.DataFrame({"t": pd.to_datetime(["2024-02-08 09:30"]).tz_localize(zone)})
    days = pd.to_datetime(["2024-01-05", "2024-02-08"]).tz_localize(zone)
    right = pd.DataFrame({"u": days, "v": [1, 2]})
    with pytest.raises(thence.UsageError, match=r'(?s)midnight.*delay="1d".*delay="0s"'):
        thence.join(left, right, at="t", known="u")
    assert thence.join(left, right, at="t", known="u", delay="1d")["v"].tolist() == [1]
    assert thence.join(left, right, at="t", known="u", delay="0s")["v"].tolist() == [2]
    # Two columns of midnights compare as days.
    assert thence.join(right[["u"]], right, at="u", known="u")["v"].tolist() == [1, 2]


@pytest.mark.parametrize("kind", ["pandas", "polars", "table"])
@pytest.mark.parametrize("inner", [False, True])
def test_windows_give_what_a_loop_does(kind, inner):
    left, right = frames(3, rows=200)
    right = right[["k", "u"]].assign(cents=np.arange(len(right)))
    expected = []
    for key, at in zip(left.k, left.t, strict=True):
        ages = at - right.u[right.k == key]
        hour, six = (right.cents[ages.index[ages.dt.total_seconds().between(0, most - 1)]]
                     for most in (3_600, 21_600))  # fmt: skip
        if len(six) or not inner:
            expected.append([key, len(hour), hour.sum(), len(six), six.sum()])
    joined = thence.join(
        KINDS[kind](left),
        KINDS[kind](right),
        **ROLES,
        window=["1h", "6h"],
        aggregate=["count(*)", "coalesce(sum(cents), 0) AS total"],
        inner=inner,
    )
    assert type(joined) is type(KINDS[kind](left))
    columns = ["k", "count_1h", "total_1h", "count_6h", "total_6h"]
    assert [list(row.values()) for row in pa.table(joined).select(columns).to_pylist()] == expected
    assert 0 < sum(row[1] for row in expected) < sum(row[3] for row in expected)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"window": "1h"}, "needs both `window`"),
        ({"window": "0s", "aggregate": "count(*)"}, "above zero"),
        ({"window": "1h", "aggregate": "k"}, "not an aggregate"),
        ({"window": "1h", "aggregate": "sum(cnets)"}, 'no column "cnets"'),
        ({"window": "1h", "aggregate": "count(*)) w; SELECT (1"}, "cannot read `aggregate`"),
        ({"window": "1h", "aggregate": "count(*)", "within": "1h"}, "cannot be combined"),
    ],
)
def test_a_bad_window_is_refused(options, said):
    with pytest.raises(thence.Error, match=said):
        thence.join(*frames(3), **ROLES, **options)
