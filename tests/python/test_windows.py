"""Window functions and float aggregates, against pandas and exact arithmetic."""

import math
import statistics
from collections import Counter
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import thence


def rows(seed, count, groups=3):
    rng = np.random.default_rng(seed)
    x = pd.Series(rng.normal(100, 1, count)).where(rng.random(count) > 0.1)
    hours = pd.to_timedelta(rng.integers(0, 40, count).cumsum(), unit="h")
    keys = rng.integers(0, groups, count)
    return pd.DataFrame({"k": keys, "ts": pd.Timestamp("2024-01-01") + hours, "x": x})


def result(query, frame, **options):
    db = thence.connect(**options)
    db.source("t", frame)
    return db.sql(query).to_pandas()


@pytest.mark.parametrize("alpha", [0.02, 0.5, 1])
def test_exponential_weights_agree_with_pandas(alpha):
    frame = rows(1, 400)
    ours = result(
        f"""SELECT ewma(x, {alpha}) OVER w AS mean, ewm_std(x, {alpha}) OVER w AS spread,
                   ewma(x, INTERVAL '50 hours') OVER w AS timed,
                   ewm_std(x, {alpha}) OVER (w ROWS 20 PRECEDING) AS recent
            FROM t WINDOW w AS (PARTITION BY k ORDER BY ts)""",
        frame,
    )
    for _, part in frame.groupby("k"):
        found = ours.loc[part.index]
        np.testing.assert_allclose(found["mean"], part.x.ewm(alpha=alpha).mean())
        np.testing.assert_allclose(found.spread, part.x.ewm(alpha=alpha).std())
        np.testing.assert_allclose(found.timed, part.x.ewm(halflife="50h", times=part.ts).mean())
        recent = [last.ewm(alpha=alpha).std().iloc[-1] for last in part.x.rolling(21)]
        np.testing.assert_allclose(found.recent, recent)


@pytest.mark.parametrize("second", ["0", "1.5", "x", "INTERVAL '1 month'", "INTERVAL '0 days'"])
def test_a_bad_decay_is_refused(second):
    with pytest.raises(thence.Error, match="not an alpha or a half-life"):
        result(f"SELECT ewma(x, {second}) OVER (ORDER BY ts) FROM t", rows(1, 5))


def test_a_quantile_of_a_long_frame_agrees_with_pandas():
    frame = rows(2, 5_000)
    ours = result("SELECT quantile_cont(x, 0.3) OVER (ROWS 1499 PRECEDING) AS q FROM t", frame)
    np.testing.assert_allclose(ours.q, frame.x.rolling(1_500, min_periods=1).quantile(0.3))


def deviation(values):
    return np.median(np.abs(values - np.median(values)))


def commonest(values):
    return Counter(values).most_common(1)[0][0]


@pytest.mark.parametrize("frame", [7, 1_200, None], ids=["short", "long", "growing"])
@pytest.mark.parametrize(
    ("call", "model"),
    [
        ("median(x)", np.median),
        ("quantile_cont(x, 0.9)", lambda values: np.quantile(values, 0.9)),
        ("quantile_disc(x, 0.25)", lambda values: np.quantile(values, 0.25, method="inverted_cdf")),
        ("median(x::DECIMAL(9, 3))", np.median),
        ("mad(x)", deviation),
        ("mode(x)", commonest),
        ("sum(DISTINCT x)", lambda values: math.fsum(set(values))),
        ("avg(DISTINCT x)", lambda values: math.fsum(set(values)) / len(set(values))),
        ("sum(DISTINCT round(x * 100)::BIGINT)", lambda values: sum(set(np.round(values * 100)))),
    ],
)
def test_an_aggregate_that_needs_every_value_agrees_with_numpy(call, model, frame):
    given = rows(5, 2_500).round({"x": 2}).dropna()
    start = "UNBOUNDED" if frame is None else frame - 1
    ours = result(f"SELECT {call} OVER (ROWS {start} PRECEDING) AS v FROM t", given).v
    theirs = given.x.rolling(frame or len(given), min_periods=1).apply(model, raw=True)
    np.testing.assert_allclose(ours.astype(float), theirs, rtol=0 if "DISTINCT" in call else 1e-12)


def test_a_moving_kurtosis_agrees_with_pandas_and_forgets_an_outlier():
    given = rows(6, 400).dropna().reset_index()
    theirs = given.x.rolling(30).apply(pd.Series.kurt)
    given.loc[10, "x"] = 1e18
    ours = result("SELECT kurtosis(x) OVER (ROWS 29 PRECEDING) AS v FROM t", given).v
    np.testing.assert_allclose(ours[40:], theirs[40:], atol=1e-9)


def test_float_aggregates_are_exact_in_any_order():
    rng = np.random.default_rng(3)
    x, y = rng.normal(size=(2, 3_000)) * 10.0 ** rng.integers(-12, 13, (2, 3_000))
    query = """SELECT sum(x), var_samp(x), avg(x), skewness(x), corr(x, y), regr_slope(y, x),
                      (SELECT max(s) FROM (SELECT sum(x) OVER () AS s FROM t)) FROM t"""
    frame = pd.DataFrame({"x": x, "y": y})
    ours = result(query, frame).iloc[0]
    assert ours.iloc[0] == ours.iloc[-1] == float(sum(map(Fraction, x)))
    assert ours.iloc[1] == pytest.approx(statistics.variance(x), rel=1e-15)
    shuffled = pa.Table.from_pandas(frame.sample(frac=1, random_state=1)).to_batches(100)
    assert result(query, pa.Table.from_batches(shuffled), threads=3).iloc[0].equals(ours)


@pytest.mark.parametrize("window", ["ORDER BY ts DESC", "ORDER BY ts::DATE", ""])
def test_a_partition_larger_than_memory_gives_the_same_rows(window):
    calls = [
        "row_number() OVER w", "ntile(7) OVER w", "lag(x, 3 IGNORE NULLS) OVER w",
        "lead(x, 2500 IGNORE NULLS) OVER w", "lead(ts) OVER w", "sum(x) OVER w", "max(x) OVER w",
        "last_value(x IGNORE NULLS) OVER w", "nth_value(x, 5) OVER w", "ewma(x, 0.1) OVER w",
        "avg(x) OVER (w ROWS BETWEEN 700 PRECEDING AND 900 FOLLOWING)",
        "sum(k) OVER (w ROWS BETWEEN UNBOUNDED PRECEDING AND 3 FOLLOWING)",
        "median(x) OVER (w ROWS BETWEEN 5 FOLLOWING AND 9 FOLLOWING)",
        "stddev(x) OVER (w ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)",
        "last_value(x) OVER (w ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)",
        "median(x) OVER (w ROWS UNBOUNDED PRECEDING)", "mad(x) OVER (w ROWS 50 PRECEDING)",
        "kurtosis(x) OVER (w ROWS 50 PRECEDING)", "sum(DISTINCT round(x, 2)) OVER w",
        "quantile_disc(ts, 0.2) OVER (w ROWS 9 PRECEDING)",
        "lag(x, k) OVER w", "lead(x, 40 - 30 * k IGNORE NULLS) OVER w",
        "avg(x) OVER (w ROWS BETWEEN 70 PRECEDING AND 90 FOLLOWING EXCLUDE CURRENT ROW)",
        "stddev(x) OVER (w ROWS BETWEEN 30 PRECEDING AND 30 FOLLOWING EXCLUDE TIES)",
        "last_value(x) OVER (w ROWS 5 PRECEDING EXCLUDE CURRENT ROW)",
        *(f"{call} OVER (w ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)"
          for call in ["median(x)", "quantile_cont(x, 0.1) FILTER (k > 0)", "mode(round(x, 4))"]),
    ]  # fmt: skip
    if window:
        calls += ["fill(x) OVER w", "fill(CASE WHEN x > 103 THEN x END) OVER w"]
        calls += [
            f"{name}() OVER w" for name in ["rank", "dense_rank", "percent_rank", "cume_dist"]
        ]
        calls += ["count(x) OVER (w RANGE BETWEEN INTERVAL 1 MONTH PRECEDING AND CURRENT ROW)"]
        calls += ["min(x) OVER (w GROUPS BETWEEN 2 PRECEDING AND 2 FOLLOWING)"]
    frame = pa.Table.from_batches(pa.Table.from_pandas(rows(4, 16_000)).to_batches(500))
    query = f"SELECT {', '.join(calls)} FROM t WINDOW w AS ({window})"
    pd.testing.assert_frame_equal(
        result(query, frame, memory="2MB"), result(query, frame), check_exact=True
    )


def test_a_quantile_of_a_whole_partition_spills():
    query = """SELECT DISTINCT median(x) OVER (), quantile_cont(x, 0.25) OVER ()
               FROM (SELECT (i * 7919 % 400001)::DOUBLE AS x FROM range(400001))"""
    assert list(thence.connect(memory="2MB").sql(query).rows()) == [(200_000, 100_000)]


def test_one_groups_quantile_spills():
    query = """SELECT quantile_cont(x, 0.333), quantile_disc(x, 0.25)
               FROM (SELECT i * 7919 % 400001 AS x FROM range(400001))"""
    expected = [(pytest.approx(133_200), 100_000)]
    assert list(thence.connect(memory="2MB").sql(query).rows()) == expected
