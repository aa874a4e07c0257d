"""`thence.audit` on functions of pandas and Polars."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import thence

DAYS = pd.date_range("2024-01-01", periods=40)
CLOSES = np.random.default_rng(1).random(80)
PRICES = pd.DataFrame({"tic": ["a"] * 40 + ["b"] * 40, "date": DAYS.append(DAYS), "close": CLOSES})
SOURCES = {"prices": thence.Source(PRICES, known="date")}


def features(prices):
    closes = prices.groupby("tic")["close"]
    prices["change"] = closes.diff()
    prices["z"] = prices["close"] - closes.transform("mean")
    prices["next"] = closes.shift(-1)
    return prices


def test_names_the_leaking_columns_and_leaves_the_frames_alone():
    report = thence.audit(features, sources=SOURCES, time="date")
    assert not report
    assert (report.verdict, report.columns) == ("look-ahead", ["z", "next"])
    with pytest.raises(AssertionError, match='looks ahead.*"z"'):
        assert report
    assert thence.audit(features, SOURCES, allow=["z", "next"])
    assert list(PRICES) == ["tic", "date", "close"]


def test_takes_polars_an_index_and_static_arguments():
    def running(frame, window):
        return frame.with_columns(mean=pl.col("close").rolling_mean(window, center=window > 2))

    lazy = thence.Source(pl.from_pandas(PRICES[:40]).lazy(), known="date")
    assert thence.audit(running, {"prices": lazy, "days": 2})
    assert thence.audit(running, {"prices": lazy, "days": 3}).columns == ["mean"]
    indexed = {"p": thence.Source(PRICES[:40].set_index("date"), known="date")}
    assert thence.audit(lambda p: p["close"].cummax(), indexed)
    assert thence.audit(lambda p: p[p["close"] > p["close"].median()], indexed).rows_changed


def test_a_delay_is_honoured():
    def joined(prices, news, delay):
        return thence.join(prices, news, at="date", known="date", delay=delay, quiet=True)

    sources = {**SOURCES, "news": thence.Source(PRICES[:40], known="date", delay="2d")}
    assert thence.audit(joined, {**sources, "delay": "2d"})
    assert "close_right" in thence.audit(joined, {**sources, "delay": "1d"}).columns


def test_random_and_failing_functions():
    report = thence.audit(lambda p: p.assign(r=np.random.default_rng().random(len(p))), SOURCES)
    assert (report.verdict, report.columns) == ("unrepeatable", ["r"])
    with pytest.raises(KeyError, match="absent"):
        thence.audit(lambda p: p["absent"], SOURCES)
    with pytest.raises(thence.UsageError, match="no source has times"):
        thence.audit(features, {"prices": PRICES})
