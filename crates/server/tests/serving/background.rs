//! Pipelines and maintenance.

use std::io::Write;

use crate::harness::{TestServer, column, until};

#[tokio::test]
async fn a_pipeline_follows_the_catalog_as_soon_as_a_change_commits() {
    let server = TestServer::start();
    let path = server.folder.path().join("data/a.csv");
    let mut file = std::fs::File::create(&path).unwrap();
    file.write_all(b"n\n1\n").unwrap();
    let pipeline = format!("CREATE PIPELINE p AS INSERT INTO t FROM '{}'", path.display());
    server.csv(&format!("CREATE TABLE t (n INT); {pipeline}")).await;
    until(async || server.csv("FROM t").await == "1").await;
    let written = r#"thence_pipeline_rows_total{pipeline="p"}"#;
    until(async || server.metric(written).await == Some(1.0)).await;

    let client = server.connect().await;
    let state = "SELECT state FROM system.pipelines";
    for pause in ["PAUSE PIPELINE p", "BEGIN; PAUSE PIPELINE p; COMMIT"] {
        let script = format!("{pause}; {state}");
        assert_eq!(column(&client, &script).await, ["paused"]);
        server.csv("RESUME PIPELINE p").await;
        assert_eq!(server.csv(&script).await, "paused");
        server.csv("RESUME PIPELINE p").await;
    }

    file.write_all(b"2\n").unwrap();
    until(async || server.csv("FROM t").await == "1\n2").await;
    file.write_all(b"oops\n").unwrap();
    let failing = r#"thence_pipeline_failing{pipeline="p"}"#;
    until(async || server.metric(failing).await == Some(1.0)).await;
    client.batch_execute("BEGIN; DROP PIPELINE p; COMMIT").await.unwrap();
    assert_eq!(server.metric(failing).await, None);
}

#[tokio::test]
async fn old_rows_move_offline_by_themselves() {
    let server = TestServer::start();
    let table = "CREATE TABLE t (ts TIMESTAMP, n INT) WITH (time = 'ts', flush_rows = 2)";
    let rows = "SELECT TIMESTAMP '2020-01-01' + i * INTERVAL '20 days', i FROM range(3)";
    server.csv(&format!("{table}; INSERT INTO t {rows}")).await;
    let offline = r#"thence_table_rows{table="t",tier="offline"}"#;
    until(async || server.metric(offline).await > Some(0.0)).await;
    let moves = r#"thence_tasks_total{kind="move",outcome="ok"}"#;
    until(async || server.metric(moves).await > Some(0.0)).await;
    assert_eq!(server.csv("SELECT n FROM t").await, "0\n1\n2");
}
