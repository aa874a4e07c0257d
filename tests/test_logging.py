"""What a job tells of itself: the log, and the retries in EXPLAIN ANALYZE."""

import subprocess
from pathlib import Path

import pytest
from conftest import BINARY

LATE_DECIMAL = "v\n" + "1\n" * 400_000 + "0.5\n"


@pytest.fixture
def thence(tmp_path, monkeypatch):
    """Runs the command in a scratch folder, and returns both of its outputs."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, check=True: subprocess.run(
        [BINARY, *arguments], capture_output=True, text=True, check=check
    )


def retries(text):
    return [line.split("again: ")[1] for line in text.splitlines() if " again: " in line]


def test_the_log_is_silent_until_it_is_asked_for(thence, monkeypatch):
    Path("a.csv").write_text("v\n1\n")
    assert thence("sql", "-q", "FROM 'a.csv'").stderr == ""
    verbose = thence("sql", "-q", "-v", "FROM 'a.csv'")
    assert verbose.stdout == "v\n1\n"
    assert "DEBUG" in verbose.stderr and "opening a.csv" in verbose.stderr

    monkeypatch.setenv("THENCE_LOG", "thence_store=debug")
    log = thence("sql", "-q", "--db", "db", "CREATE TABLE t AS FROM 'a.csv'").stderr
    assert "committing" in log and "opening" not in log


def test_a_name_cannot_forge_a_line_of_the_log(thence):
    Path("a\nb.csv").write_text("v\n1\n")
    assert "opening a\\nb.csv" in thence("sql", "-q", "-v", "FROM 'a\nb.csv'").stderr


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        ("SELECT sum(v) FROM 'a.csv'", "a sample did not show every type"),
        ("SELECT i FROM range(200000) t(i) GROUP BY i", "the groups outgrew memory"),
    ],
)
def test_explain_analyze_says_why_a_query_started_again(thence, query, reason):
    Path("a.csv").write_text(LATE_DECIMAL)
    plan = thence("sql", "--memory", "2MB", f"EXPLAIN ANALYZE {query}").stdout
    assert retries(plan) == [reason]


def test_an_error_that_no_type_would_cure_is_not_run_twice(thence):
    Path("a.csv").write_text("v\n" + "1\n" * 400_000)
    failed = thence("sql", "-v", "SELECT sum(1 // (v - 1)) FROM 'a.csv'", check=False)
    assert failed.returncode == 1 and "division by zero" in failed.stderr
    assert retries(failed.stderr) == []


def test_an_error_that_a_wrong_guess_caused_is_cured(thence):
    Path("a.csv").write_text("v\n" + "4611686018427387904\n" * 100_000 + "1e0\n")
    done = thence("sql", "-v", "SELECT max(v * 4) > 1e19 AS large FROM 'a.csv'")
    assert done.stdout == "large\ntrue\n"
    assert retries(done.stderr) == ["a sample did not show every type"]
