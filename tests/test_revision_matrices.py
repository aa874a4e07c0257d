"""The tutorial's recipes on the real matrices, where those lie beside the clone."""

import csv
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT.parent / "shared/data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the real files are not here")


def view(example, real):
    views = re.findall(r"CREATE VIEW gdp.*?;", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    [found] = [text for text in views if example in text]
    return found.replace(f"examples/{example}", str(DATA / real))


def test_german_growth_comes_from_one_vintage(thence):
    real = "BBKRT.Q.DE.Y.A.AG1.CA010.A.I.csv"
    query = """SELECT day, now.value / ago.value FROM (SELECT DISTINCT vintage + 1 AS day FROM gdp)
        ASOF JOIN gdp now ON day >= now.vintage LATEST BY now.period
        ASOF JOIN gdp ago ON day >= ago.vintage AND ago.period = add_months(now.period, -12)
        ORDER BY day"""
    lines = thence("sql", view("vintages_by_day.csv", real) + query).splitlines()[1:]
    _, *vintages = zip(*csv.reader((DATA / real).read_text().splitlines()), strict=True)
    series = [[float(cell) for cell in cells if cell] for _, *cells in vintages]
    assert [float(line.split(",")[1]) for line in lines] == [s[-1] / s[-5] for s in series]


def test_american_vintages_cross_the_century(thence):
    query = "SELECT count(*), count(DISTINCT vintage), min(vintage), max(vintage) FROM gdp"
    printed = thence("sql", view("vintages_by_month.csv", "routputMvQd.xlsx") + query)
    assert printed.splitlines()[1] == "135869,712,1965-11-30,2025-02-28"
