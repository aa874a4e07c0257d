//! The HTTP routes.

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use arrow::ipc::reader::StreamReader;
use reqwest::Method;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;

use crate::harness::{FOREVER, TestServer, answer, status, until};

#[tokio::test]
async fn unknown_paths_and_wrong_methods_are_errors_in_json() {
    let server = TestServer::start();
    let cases = [
        (Method::GET, "/health", 200, None),
        (Method::GET, "/health?probe=1", 200, None),
        (Method::HEAD, "/console.js", 200, None),
        (Method::HEAD, "/metrics", 200, None),
        (Method::GET, "/health/", 404, None),
        (Method::POST, "/nope", 404, None),
        (Method::GET, "/v1/tables/t", 404, None),
        (Method::POST, "/v1/tables/rows", 404, None),
        (Method::POST, "/v1/tables/t/rows/1", 404, None),
        (Method::POST, "/health", 405, Some("GET, HEAD")),
        (Method::DELETE, "/metrics", 405, Some("GET, HEAD")),
        (Method::GET, "/v1/query", 405, Some("POST")),
        (Method::OPTIONS, "/v1/cancel", 405, Some("POST")),
        (Method::PUT, "/v1/tables/t/rows", 405, Some("POST")),
    ];
    for (method, path, status, allowed) in cases {
        let response = server.request(method, path).send().await.unwrap();
        let header = |name| response.headers().get(name).map(|value| value.to_str().unwrap());
        assert_eq!(response.status(), status, "{path}");
        assert_eq!(header("allow"), allowed, "{path}");
        assert_eq!(header("x-content-type-options"), Some("nosniff"), "{path}");
        assert_eq!(header("cache-control"), Some("no-store"), "{path}");
        assert!(status == 200 || header("content-type") == Some("application/json"), "{path}");
    }
}

#[tokio::test]
async fn a_query_takes_parameters_and_answers_in_each_format() {
    let server = TestServer::start();
    let body = json!({"sql": "SELECT i + $1 AS n, $2 AS s FROM range(2)", "params": [5, "a,'b"]});
    let ask = async |media| {
        let request = server.post("/v1/query", &body).header("accept", media);
        request.send().await.unwrap().bytes().await.unwrap()
    };
    let (_, found) = answer(server.post("/v1/query", &body)).await;
    assert_eq!(found["rows"], json!([{"n": 5, "s": "a,'b"}, {"n": 6, "s": "a,'b"}]));
    assert_eq!(found["columns"][0], json!({"name": "n", "type": "BIGINT"}));
    assert_eq!(ask("text/csv").await, "n,s\n5,\"a,'b\"\n6,\"a,'b\"\n");
    let lines = "{\"n\":5,\"s\":\"a,'b\"}\n{\"n\":6,\"s\":\"a,'b\"}\n";
    assert_eq!(ask("application/x-ndjson").await, lines);
    let stream = ask("application/vnd.apache.arrow.stream").await;
    let batch = StreamReader::try_new(&stream[..], None).unwrap().next().unwrap().unwrap();
    assert_eq!(batch.column(0).as_primitive::<Int64Type>().values(), &[5, 6]);
    assert_eq!(status(server.query("SELECT 1").header("accept", "image/png")).await, "406 08P01");
    assert_eq!(status(server.post("/v1/query", "{")).await, "400 08P01");
    assert_eq!(status(server.query("SELECT nope")).await, "400 42703");
}

#[tokio::test]
async fn posted_rows_are_written_once_for_each_key() {
    let server = TestServer::start();
    server.csv(r#"CREATE TABLE "a/b c" (n INT NOT NULL)"#).await;
    let post = |path, rows| server.post(path, rows).header("idempotency-key", "first");
    for path in ["/v1/tables/a%2Fb%20c/rows", "/v1/tables/a/b%20c/rows"] {
        assert_eq!(answer(post(path, "n\n1\n2\n")).await.1["rows"], 2);
        assert_eq!(answer(post(path, "n\n3\n")).await.0, 409);
        assert_eq!(answer(server.post(path, "{\"n\": 4}\n{\"n\": null}")).await.0, 400);
    }
    assert_eq!(server.csv(r#"FROM "a/b c""#).await, "1\n2");
    for path in ["/v1/tables/nope/rows", "/v1/tables/%FF/rows", "/v1/tables//rows"] {
        assert_eq!(status(server.post(path, "n\n1\n")).await, "404 42P01");
    }
}

#[tokio::test]
async fn a_cancelled_script_lists_what_it_has_committed() {
    let server = TestServer::start();
    server.csv("CREATE TABLE t (n INT)").await;
    let script = json!({"sql": format!("INSERT INTO t VALUES (1); {FOREVER}"), "id": "slow"});
    let cancel = async || answer(server.post("/v1/cancel", json!({"id": "slow"}))).await.1;
    assert_eq!(cancel().await["found"], false);
    let running = tokio::spawn(answer(server.post("/v1/query", &script)));
    until(async || server.csv("FROM t").await == "1").await;
    assert_eq!(status(server.post("/v1/query", &script)).await, "409 55006");
    assert_eq!(cancel().await["found"], true);
    let (status, body) = running.await.unwrap();
    assert_eq!(status, 504);
    let committed = json!([{"statement": 1, "sql": "INSERT INTO t VALUES (1)", "row_count": 1}]);
    assert_eq!(body["error"]["committed"], committed);
}

#[tokio::test]
async fn a_late_error_reaches_a_client_that_is_behind() {
    let server = TestServer::start();
    let sql = "SELECT repeat('x', 60), 1 // (i - 150000) FROM range(150001)";
    let body = json!({"sql": sql}).to_string();
    let request = format!(
        "POST /v1/query HTTP/1.1\r\nhost: localhost\r\naccept: text/csv\r\n\
         authorization: Bearer {}\r\ncontent-length: {}\r\n\r\n{body}",
        server.secret.as_deref().unwrap_or("none"),
        body.len()
    );
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(64 << 10).unwrap();
    let mut socket = socket.connect(server.http).await.unwrap();
    socket.write_all(request.as_bytes()).await.unwrap();
    let mut response = Vec::new();
    let mut piece = vec![0; 32 << 10];
    while let length @ 1.. = socket.read(&mut piece).await.unwrap() {
        response.extend_from_slice(&piece[..length]);
        // Reading slowly keeps the server's socket full.
        tokio::time::sleep(std::time::Duration::from_millis(3)).await;
    }
    let response = String::from_utf8(response).unwrap();
    assert!(response.starts_with("HTTP/1.1 200"), "{}", &response[..100]);
    let last_line = response.trim_end().lines().last().unwrap();
    assert!(last_line.contains(r#""code":"22012""#), "{last_line}");
    assert!(!response.ends_with("0\r\n\r\n"), "the body must be left unfinished");
}

#[tokio::test]
async fn metrics_count_statements_rows_and_connections() {
    let server = TestServer::start();
    assert_eq!(server.metric(r#"thence_statements_total{outcome="error"}"#).await, Some(0.0));
    server.csv("CREATE TABLE \"a\"\"\\\nb\" AS SELECT 1 AS n; CREATE TABLE t (n INT)").await;
    assert_eq!(status(server.post("/v1/tables/t/rows", "n\n1\n2\n3\n")).await, "200");
    assert_eq!(status(server.query("SELECT nope")).await, "400 42703");
    let _connected = server.connect().await;
    let expected = [
        (r#"thence_statements_total{outcome="ok"}"#, 2.0),
        (r#"thence_statements_total{outcome="error"}"#, 1.0),
        ("thence_statement_seconds_count", 3.0),
        (r#"thence_statement_seconds_bucket{le="+Inf"}"#, 3.0),
        ("thence_statements_running", 0.0),
        ("thence_posted_rows_total", 3.0),
        (r#"thence_connections{port="pg"}"#, 1.0),
        (r#"thence_table_rows{table="a\"\\\nb",tier="consuming"}"#, 1.0),
        (r#"thence_table_rows{table="t",tier="consuming"}"#, 3.0),
        (r#"thence_table_rows{table="t",tier="offline"}"#, 0.0),
    ];
    for (series, value) in expected {
        assert_eq!(server.metric(series).await, Some(value), "{series}");
    }
    let response = server.get("/metrics").send().await.unwrap();
    assert_eq!(response.headers()["content-type"], "text/plain; version=0.0.4; charset=utf-8");
    let text = response.text().await.unwrap();
    assert!(text.contains("# TYPE thence_statements_total counter\n"), "{text}");
    assert!(text.contains("thence_statement_seconds_bucket{le=\"30\"} "), "{text}");
}
