"""Generated queries, against DuckDB or another oracle.

By default a seeded slice of each form's cases is run. `THENCE_CASES=all` runs every case, and
`THENCE_SEED` picks another slice and other values.
"""

import os
import random
import re
from pathlib import Path

import aggregate_forms
import aggregates
import pyarrow as pa
import pytest
import scalar_forms
import scalars
import thence
from documented import DIFFERENCES, is_documented
from engines import in_thence
from forms import cases

SEED = os.environ.get("THENCE_SEED", "0")
FORMS = [(form, scalars) for form in scalar_forms.FORMS]
FORMS += [(form, aggregates) for form in aggregate_forms.FORMS]


def template(form):
    return form if isinstance(form, str) else form[0]


def chosen(form):
    """One case in twenty of the types that the form takes, and one of another type."""
    everything, rng = list(cases(form)), random.Random(SEED + template(form))
    if os.environ.get("THENCE_CASES") == "all":
        return everything
    taken = [case for case in everything if not case.is_stray]
    strays = [case for case in everything if case.is_stray]
    return rng.sample(taken, 1 + len(taken) // 20) + rng.sample(strays, min(len(strays), 1))


@pytest.mark.parametrize(("form", "kind"), FORMS, ids=[template(form)[:60] for form, _ in FORMS])
def test_a_form_agrees_with_its_oracle(form, kind):
    found = [
        str(difference)
        for case in chosen(form)
        for difference in kind.differences(case, random.Random(SEED + str(case)))
        if not is_documented(difference)
    ]
    assert not found, "\n".join(found[:20])


# These have no one answer to compare, and have tests of their own here or in the .slt files.
OF_THEIR_OWN = {
    *["now", "current_timestamp", "current_date", "today", "current_time", "version"],
    *["random", "rand", "uuid", "grouping", "ewma", "ewm_std"],
    *["add_business_days", "business_days_between"],
    *["approx_median", "approx_percentile_cont", "approx_percentile_cont_with_weight"],
}
# The planner calls these for operators and subqueries, which have forms.
OF_THE_PLANNER = {"identity", "summable", "interval_times"}


def test_every_function_has_a_form():
    texts = {case.text for form, _ in FORMS for case in cases(form)}
    called = {name for text in texts for name in re.findall(r"(\w+)\(", text)}
    offered = {name for name in thence._native.function_names() if name.isidentifier()}
    assert offered - called - OF_THEIR_OWN - OF_THE_PLANNER == set()


def test_each_difference_is_in_the_manual():
    manual = " ".join((Path(__file__).parents[2] / "docs/sql.md").read_text().split())
    assert [words for words in DIFFERENCES if words not in manual] == []


@pytest.mark.parametrize(
    "call",
    [
        "approx_median(x)",
        "approx_percentile_cont(x, 0.5)",
        "approx_percentile_cont_with_weight(x, 1.0, 0.5)",
    ],
)
def test_an_approximate_median_is_near(call):
    values = random.Random(SEED).sample(range(10_001), 10_001)
    table = pa.table({"x": pa.array(values, pa.float64())})
    assert in_thence(f"SELECT {call} FROM given", table)[0].as_py() == pytest.approx(5_000, abs=100)


def test_chance_and_the_clock():
    query = """SELECT count(DISTINCT uuid()) = 999 AND count(DISTINCT rand()) = 999
        AND min(random()) >= 0 AND max(random()) < 1 AND now() = current_timestamp
        AND today() = now()::DATE AND current_date = today() AND hour(current_time) = hour(now())
        AND version() LIKE 'thence %' FROM given"""
    assert in_thence(query, pa.table({"i": range(999)}))[0].as_py() is True
