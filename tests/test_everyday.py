"""The forms of `everyday.sql`, against DuckDB. A few may be refused, and none may be wrong."""

import datetime
import decimal
import json
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest
import thence

LINES = Path(__file__).with_name("everyday.sql").read_text().splitlines()
FORMS = [line for line in LINES if line and not line.startswith("--")]
STATEMENTS = ["SELECT", "FROM", "WITH", "VALUES", "PIVOT", "UNPIVOT", "CREATE", "SET", "COPY"]
ROWS = """k,x,y,day,ts,name,doc
a,1,1.5,2024-01-31,2024-01-31 09:31:05.25,Acme Inc,"{""a"":1,""b"":{""c"":""d""},""list"":[1,2]}"
a,4,,2024-02-29,2024-02-29 16:00:00,Bolt Co,"{""a"": null, ""list"": []}"
a,9,-2.25,2024-05-01,2024-05-01 00:00:01,Core Labs,{}
b,2,7.5,2023-12-31,2023-12-31 23:59:59,Acme Inc,"{""a"": 3, ""b"": [4]}"
b,16,0.75,2024-01-02,2024-01-02 12:00:00,Dyno,"{""b"": {""c"": 5.5}}"
b,5,12,2024-07-04,2024-07-04 10:15:00,Echo co,
"""


def plain(value):
    """A value without the differences of type that the manual lists."""
    if isinstance(value, float | decimal.Decimal | int) and not isinstance(value, bool):
        return f"{round(float(value), 12) + 0.0:.10g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if isinstance(value, pa.MonthDayNano):
        days = 30 * value.months + value.days
        return str(datetime.timedelta(days, microseconds=value.nanoseconds // 1000))
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    return str(value)


def answer(form, engine, folder, monkeypatch):
    folder.mkdir()
    monkeypatch.chdir(folder)
    Path("t.csv").write_text(ROWS)
    Path("u.csv").write_text("\n".join(ROWS.splitlines()[:3]))
    script = form if form.split()[0] in STATEMENTS else f"SELECT {form} FROM 't.csv'"
    result = engine.connect().sql(script)
    rows = (
        result.fetchall()
        if engine is duckdb
        else zip(*pa.table(result).to_pydict().values(), strict=True)
    )
    return sorted(json.dumps(plain(row)) for row in rows)


def test_nineteen_forms_in_twenty_work_and_the_rest_are_refused(tmp_path, monkeypatch):
    refused, wrong = [], []
    for number, form in enumerate(FORMS):
        theirs = answer(form, duckdb, tmp_path / f"theirs{number}", monkeypatch)
        try:
            ours = answer(form, thence, tmp_path / f"ours{number}", monkeypatch)
        except thence.Error as error:
            refused.append(f"{form}: {error.message}")
            continue
        if ours != theirs:
            wrong.append(f"{form}: {ours} is not {theirs}")
    if wrong or len(refused) > len(FORMS) / 20:
        pytest.fail("\n".join([f"of {len(FORMS)} forms", *refused, "wrong:", *wrong]), False)
