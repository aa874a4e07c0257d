"""The server's HTTP routes."""

import gzip
import http.client
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from openapi_spec_validator import validate
from prometheus_client.parser import text_string_to_metric_families

ARROW = "application/vnd.apache.arrow.stream"
TABLE = "CREATE TABLE t (zip TEXT, n INT NOT NULL, ts TIMESTAMP, x DOUBLE DEFAULT 0.5)"
ROWS = "/v1/tables/t/rows"


def test_each_format_has_the_commands_rows(server, thence):
    query = "SELECT i, 'a,\"' || i AS s, nullif(i % 3, 0) / 4 AS x, [i] AS l FROM range(50000)"
    lines = thence("sql", query, "--format", "jsonl")
    rows = [json.loads(line) for line in lines.splitlines()]

    def ask(accept):
        return server.call("/v1/query", {"sql": query}, Accept=accept)[1]

    found = ask("*/*")
    assert (found["rows"], found["row_count"]) == (rows, 50000)
    assert found["columns"][3] == {"name": "l", "type": "BIGINT[]"}
    assert ask("application/x-ndjson").decode() == lines
    assert ask("application/json;q=0.5, text/csv").decode() == thence("sql", query)
    assert pa.ipc.open_stream(ask(ARROW)).read_all().to_pylist() == rows
    assert server.call("/v1/query", {"sql": query}, Accept="image/png")[0] == 406


def test_parameters_stay_values(server):
    text = "'; DROP TABLE t; --"
    assert server.sql("SELECT $1, $2 + 1, 2 IN $3", [text, 1.5, [1, 2]]) == [(text, 2.5, True)]
    assert server.sql("CREATE TEMP VIEW v AS SELECT $a AS a; FROM v", {"a": None}) == [(None,)]


def test_errors_say_what_and_where(server):
    status, found = server.call("/v1/query", {"sql": "SELECT 1,\n nope"})
    assert (status, *map(found["error"].get, ["code", "line", "column"])) == (400, "42703", 2, 2)
    for body in (
        "",
        "[]",
        '{"query": "SELECT 1"}',
        '{"sql": ";"}',
        "[" * 9999,
        '{"sql": "SELECT 1", "params": 1}',
    ):
        assert server.call("/v1/query", body)[0] == 400
    assert [
        server.call(*request)[0] for request in [("/nope",), ("/v1/query",), ("/health", "")]
    ] == [
        404,
        405,
        405,
    ]


def test_a_result_streams_and_a_late_error_leaves_it_unfinished(server):
    connection = server.connection()
    connection.request("POST", "/v1/query", json.dumps({"sql": "FROM range(1000000000000)"}))
    assert b'"rows":[{"i":0},{"i":1},' in connection.getresponse().read(100)
    connection.close()
    with pytest.raises(http.client.IncompleteRead) as raised:
        server.sql("SELECT i, 1 // (i - 3000000) FROM range(4000000)")
    assert b"division by zero" in raised.value.partial[-300:]


def test_rows_in_each_format(server):
    server.sql(TABLE)
    stream = io.BytesIO()
    table = pa.table({"n": [3], "zip": ["007"], "x": [2]})
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write(table)
    bodies = [
        ("text/csv", "\ufeffN;zip;ts\r\n1;007;2024-06-01\r\n".encode()),
        ("application/x-ndjson", b'{"n": 2, "zip": "007"}'),
        (ARROW, stream.getvalue()),
        ("application/octet-stream", gzip.compress(b"n,zip\n4,12\n")),
    ]
    for media, body in bodies:
        status, found = server.call(ROWS, body, Content_Type=media)
        assert (status, found.get("rows")) == (200, 1), found
    first = ("007", 1, "2024-06-01T00:00:00", 0.5)
    assert server.sql("FROM t") == [
        first,
        ("007", 2, None, 0.5),
        ("007", 3, None, 2),
        ("12", 4, None, 0.5),
    ]
    assert server.call("/v1/tables/nope/rows", "n\n1\n")[0] == 404
    assert server.call(ROWS, "<n/>", Content_Type="text/xml")[0] == 415


@pytest.mark.parametrize(
    ("last", "words"),
    [
        ('{"n": "x"}', "200001"),
        ('{"n": 1', "200001"),
        ('{"n": null}', "null"),
        ('{"n": 1, "m": 1}', "no column"),
        ('{"n": 1.5}', "200001"),
        ('{"n": 3000000000}', "200001"),
    ],
)
def test_one_bad_row_keeps_all_out(server, last, words):
    server.sql(TABLE)
    status, found = server.call(ROWS, '{"n": 1}\n' * 200_000 + last)
    assert (status, words in json.dumps(found)) == (400, True), found
    assert server.sql("SELECT count(*) FROM t") == [(0,)]


def test_a_key_writes_once_whoever_retries(server):
    server.sql(TABLE)

    def send(body="n\n1\n2\n"):
        return server.call(ROWS, body, Idempotency_Key="first")

    with ThreadPoolExecutor(8) as pool:
        assert [response[1]["rows"] for response in pool.map(lambda _: send(), range(8))] == [2] * 8
    server.kill()
    server.start()
    assert (send()[1]["rows"], send("n\n3\n")[0]) == (2, 409)
    assert server.sql("SELECT n FROM t") == [(1,), (2,)]


def test_check(server):
    server.sql("CREATE TABLE p (t BIGINT, x DOUBLE) WITH (known = 't')")
    leak = {"sql": "SELECT t, avg(x) OVER () AS mean FROM p"}
    assert server.call("/v1/check", leak)[1]["jobs"][0]["leaks"][0]["columns"] == ["mean"]
    assert server.call("/v1/check", leak | {"allow": ["mean"]})[1]["ok"]


def test_health_metrics_and_openapi(server):
    server.sql('CREATE TABLE "a""\\\nb" AS SELECT 1 AS n')
    assert server.call("/health") == (200, {"status": "ok"})
    families = text_string_to_metric_families(server.call("/metrics")[1].decode())
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    assert samples["thence_table_rows", 'a"\\\nb', "consuming"] == 1
    assert (
        samples["thence_statements_total", "ok"] == samples["thence_statement_seconds_count",] == 1
    )
    document = server.call("/openapi.json")[1]
    validate(document)
    for path, methods in document["paths"].items():
        found = server.call(re.sub("{.*}", "t", path), "" if "post" in methods else None)
        assert "route" not in str(found[1])


def test_values_as_text_keep_what_json_numbers_lose(server):
    query = "SELECT 'nan'::DOUBLE AS a, 1.50::DECIMAL(5, 2) AS b, [1.0] AS c, NULL::INT AS d"
    found = server.call("/v1/query", {"sql": query, "as_text": True})[1]
    assert found["rows"] == [{"a": "NaN", "b": "1.50", "c": "[1.0]", "d": None}]
    assert found["columns"][1] == {"name": "b", "type": "DECIMAL(5,2)"}
