//! The limits on bodies, connections and time, and shutting down.

use std::time::Duration;

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::{FOREVER, TestServer, column, sqlstate, status, until};

#[tokio::test]
async fn a_client_that_sends_all_of_a_large_body_reads_the_refusal() {
    let server = TestServer::with(|settings| settings.max_body = 1_000);
    let body = vec![b' '; 32 << 20];
    for (path, expected) in [("/v1/query", "HTTP/1.1 413"), ("/nope", "HTTP/1.1 404")] {
        let head = format!(
            "POST {path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {}\r\n\
             content-length: {}\r\n\r\n",
            server.secret.as_deref().unwrap_or("none"),
            body.len()
        );
        let mut socket = TcpStream::connect(server.http).await.unwrap();
        socket.write_all(head.as_bytes()).await.unwrap();
        socket.write_all(&body).await.unwrap();
        let mut start = [0; 12];
        socket.read_exact(&mut start).await.unwrap();
        assert_eq!(str::from_utf8(&start), Ok(expected));
    }
    let client = server.connect().await;
    let long = format!("SELECT '{}'", "x".repeat(1_000));
    assert_eq!(sqlstate(client.simple_query(&long).await), "54000");
}

#[tokio::test]
async fn a_full_port_refuses_work_but_still_cancels() {
    let server = TestServer::with(|settings| settings.max_connections = 1);
    let client = server.connect().await;
    // The write shows, over the other port, that the request has taken the HTTP port's one slot.
    let sql = format!("CREATE TABLE t (n INT); {FOREVER}");
    let running = tokio::spawn(status(server.post("/v1/query", json!({"sql": sql, "id": "slow"}))));
    until(async || client.simple_query("FROM t").await.is_ok()).await;

    let (pg, http) = tokio::join!(server.connect_as("ana"), server.query("SELECT 1").send());
    assert_eq!(sqlstate(pg), "53300");
    let refused = http.unwrap();
    assert_eq!(refused.status(), 503);
    assert_eq!(refused.headers()["retry-after"], "1");
    assert_eq!(refused.headers()["connection"], "close");
    assert_eq!(status(server.get("/health")).await, "200");
    assert_eq!(status(server.post("/v1/cancel", json!({"id": "slow"}))).await, "200");
    assert_eq!(running.await.unwrap(), "504 57014");
}

#[tokio::test]
async fn a_client_cannot_raise_the_time_limit() {
    let server = TestServer::with(|settings| settings.timeout = Some(Duration::from_millis(50)));
    assert_eq!(status(server.query(FOREVER)).await, "504 57014");
    let client = server.connect().await;
    client.batch_execute("SET statement_timeout = 0").await.unwrap();
    assert_eq!(sqlstate(client.simple_query(FOREVER).await), "57014");
}

#[tokio::test]
async fn long_reads_hold_nobody_up_and_stop_when_their_clients_go() {
    let server = TestServer::start();
    // Two workers allow three young reads. These block, since nobody takes their rows.
    let mut unread = Vec::new();
    for _ in 0..4 {
        let endless = server.query("SELECT repeat('x', 100) FROM range(1000000000000)");
        unread.push(endless.send().await.unwrap());
    }
    assert_eq!(server.csv("SELECT 1").await, "1");
    server.until_running(4).await;
    drop(unread);
    server.until_running(0).await;
}

#[tokio::test]
async fn draining_closes_idle_connections_and_lets_running_work_finish() {
    let server = TestServer::start();
    let idle = server.connect().await;
    let mut busy = server.connect().await;
    let transaction = busy.transaction().await.unwrap();
    let portal = transaction.bind("FROM range(3)", &[]).await.unwrap();
    assert_eq!(transaction.query_portal(&portal, 1).await.unwrap().len(), 1);
    assert_eq!(column(&idle, "SELECT 1").await, ["1"]);

    server.stop.cancel();
    until(async || idle.is_closed()).await;
    assert!(!server.has_stopped());
    assert_eq!(transaction.query_portal(&portal, 0).await.unwrap().len(), 2);
    until(async || server.has_stopped()).await;
}
