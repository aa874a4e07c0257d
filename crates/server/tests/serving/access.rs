//! Who may connect, and what they may reach.

use std::net::SocketAddr;

use thence_error::ErrorKind;
use thence_server::Service;

use crate::harness::{TestServer, column, settings, sqlstate, status};

const WRITER: &str = "the-secret-of-a-writer";
const READER: &str = "the-secret-of-a-reader";

fn with_users() -> TestServer {
    let mut server = TestServer::with(|settings| {
        let file = settings.db.with_file_name("users.txt");
        std::fs::write(&file, format!("ana write {WRITER}\ncharts read {READER}\n")).unwrap();
        settings.credentials = Some(file);
    });
    server.secret = None;
    server
}

#[tokio::test]
async fn every_route_with_data_needs_a_token() {
    let mut server = with_users();
    for secret in [None, Some("not-the-secret-of-anybody")] {
        server.secret = secret.map(str::to_owned);
        for path in ["/v1/query", "/v1/check", "/v1/cancel", "/v1/tables/t/rows"] {
            assert_eq!(status(server.post(path, "{}")).await, "401 28P01", "{path}");
        }
        let refused = server.get("/metrics").send().await.unwrap();
        assert_eq!(refused.status(), 401);
        assert_eq!(refused.headers()["www-authenticate"], "Bearer");
        for path in ["/", "/health", "/openapi.json"] {
            assert_eq!(server.get(path).send().await.unwrap().status(), 200, "{path}");
        }
    }
}

#[tokio::test]
async fn a_user_needs_their_own_password_and_keeps_to_their_role() {
    let mut server = with_users();
    server.secret = Some(WRITER.to_owned());
    server.csv("CREATE TABLE t AS SELECT 1 AS n").await;
    for user in ["charts", "nobody"] {
        assert_eq!(sqlstate(server.connect_as(user).await), "28P01");
    }

    server.secret = Some(READER.to_owned());
    let reader = server.connect_as("charts").await.unwrap();
    assert_eq!(column(&reader, "CREATE TEMP VIEW v AS FROM t; FROM v").await, ["1"]);
    for sql in ["INSERT INTO t VALUES (2)", "DROP TABLE t"] {
        assert_eq!(sqlstate(reader.simple_query(sql).await), "25006");
        assert_eq!(status(server.query(sql)).await, "403 25006");
    }
    assert_eq!(status(server.post("/v1/tables/t/rows", "n\n2\n")).await, "403 25006");
    assert_eq!(server.csv("FROM t").await, "1");
}

#[tokio::test]
async fn another_sites_page_is_refused_on_every_path() {
    let server = TestServer::with(|settings| settings.hosts = vec!["proxy.test".to_owned()]);
    let own_origin = format!("http://{}", server.http);
    for path in ["/health", "/nope", "/v1/query"] {
        for (name, value) in [("origin", "http://other.test"), ("host", "other.test")] {
            assert_eq!(status(server.get(path).header(name, value)).await, "403 42501");
        }
    }
    for (name, value) in [("origin", own_origin.as_str()), ("host", "proxy.test:8080")] {
        assert_eq!(status(server.query("SELECT 1").header(name, value)).await, "200");
    }
}

#[tokio::test]
async fn sql_reads_only_the_allowed_files() {
    let server = TestServer::start();
    let read = |name| format!("FROM '{}'", server.folder.path().join(name).display());
    for name in ["data/a.csv", "b.csv"] {
        std::fs::write(server.folder.path().join(name), "n\n1\n").unwrap();
    }
    assert_eq!(server.csv(&read("data/a.csv")).await, "1");
    for name in ["b.csv", "data/../b.csv"] {
        assert_eq!(status(server.query(&read(name))).await, "403 42501");
    }
}

#[test]
fn an_address_off_loopback_is_refused_without_credentials_and_tls() {
    let folder = tempfile::tempdir().unwrap();
    let mut settings = settings(folder.path());
    settings.http = SocketAddr::from(([0, 0, 0, 0], 0));
    assert_eq!(Service::bind(settings).err().unwrap().kind, ErrorKind::Usage);
}
