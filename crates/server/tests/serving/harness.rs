//! Starts a server on ports of its own, and talks to it.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use tempfile::TempDir;
use thence_access::Token;
use thence_runtime::Resources;
use thence_server::{ServerSettings, Service};
use thence_storage::{Sandbox, SandboxPaths};
use tokio::net::TcpStream;
use tokio_postgres::{Client, Config, NoTls, SimpleQueryMessage};
use tokio_util::sync::CancellationToken;

/// A query that runs until it is stopped.
pub const FOREVER: &str = "SELECT sum(i % 7) FROM range(1000000000000000)";

/// Returns the settings of a server whose database is in `folder`, and which may read only the
/// files in its `data`.
pub fn settings(folder: &Path) -> ServerSettings {
    let data = folder.join("data");
    std::fs::create_dir_all(&data).unwrap();
    let paths = SandboxPaths { readable: &[data], writable: &[], private: &[] };
    let sandbox = Sandbox::new(paths, Vec::new()).unwrap();
    let whole = Resources {
        sandbox: Some(Arc::new(sandbox)),
        // The tests' servers share one process, and each counts all its memory.
        ..Resources::new(Some(8 << 30), Some(2), Some(folder.to_owned()))
    };
    let any_port = SocketAddr::from(([127, 0, 0, 1], 0));
    ServerSettings {
        db: folder.join("db"),
        pg: any_port,
        http: any_port,
        maintain_every: Duration::from_millis(50),
        credentials: None,
        tls: None,
        hosts: Vec::new(),
        cluster: None,
        max_body: 1 << 20,
        max_connections: 20,
        timeout: None,
        each: whole.within(64 << 20, 2),
        whole,
        stack_bytes: 64 << 20,
    }
}

pub struct TestServer {
    pub pg: SocketAddr,
    pub http: SocketAddr,
    /// The password and token that calls present, if the server needs one.
    pub secret: Option<String>,
    pub stop: CancellationToken,
    thread: Option<JoinHandle<()>>,
    client: reqwest::Client,
    pub folder: TempDir,
}

impl TestServer {
    pub fn start() -> Self {
        Self::with(|_| {})
    }

    pub fn with(adjust: impl FnOnce(&mut ServerSettings)) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut settings = settings(folder.path());
        adjust(&mut settings);
        let stop = CancellationToken::new();
        let token = stop.clone();
        let (sender, addresses) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            let service = Service::bind(settings).unwrap();
            sender.send((service.pg_address(), service.http_address())).unwrap();
            service.run(&token).unwrap();
        });
        let (pg, http) = addresses.recv().unwrap();
        let client = reqwest::Client::builder()
            .no_proxy()
            .tls_built_in_root_certs(false)
            .pool_max_idle_per_host(0)
            .build()
            .unwrap();
        let secret = Token::of_port(http.port()).map(|secret| secret.expose().to_owned());
        Self { pg, http, secret, stop, thread: Some(thread), client, folder }
    }

    pub fn has_stopped(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.client.request(method, format!("http://{}{path}", self.http));
        self.secret.iter().fold(request, RequestBuilder::bearer_auth)
    }

    pub fn get(&self, path: &str) -> RequestBuilder {
        self.request(Method::GET, path)
    }

    pub fn post(&self, path: &str, body: impl ToString) -> RequestBuilder {
        self.request(Method::POST, path).body(body.to_string())
    }

    pub fn query(&self, sql: &str) -> RequestBuilder {
        self.post("/v1/query", json!({"sql": sql}))
    }

    /// Runs a script over HTTP, and returns its rows as CSV with no header.
    pub async fn csv(&self, sql: &str) -> String {
        let response = self.query(sql).header("accept", "text/csv").send().await.unwrap();
        let status = response.status();
        let text = response.text().await.unwrap();
        assert_eq!(status, 200, "{sql}: {text}");
        text.split_once('\n').map_or("", |(_, rows)| rows.trim_end()).to_owned()
    }

    /// Returns the value of a series, which is a metric's name with any labels.
    pub async fn metric(&self, series: &str) -> Option<f64> {
        let text = self.get("/metrics").send().await.unwrap().text().await.unwrap();
        text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    pub async fn until_running(&self, statements: u32) {
        let expected = Some(statements.into());
        until(async || self.metric("thence_statements_running").await == expected).await
    }

    pub async fn connect(&self) -> Client {
        self.connect_as("ana").await.unwrap()
    }

    pub async fn connect_as(&self, user: &str) -> Result<Client, tokio_postgres::Error> {
        let mut config = Config::new();
        config.user(user).dbname("thence").password(self.secret.as_deref().unwrap_or("none"));
        let socket = TcpStream::connect(self.pg).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let (client, connection) = config.connect_raw(socket, NoTls).await?;
        tokio::spawn(connection);
        Ok(client)
    }
}

impl Drop for TestServer {
    fn drop(&mut self) {
        self.stop.cancel();
        let ended = self.thread.take().map(JoinHandle::join);
        assert!(std::thread::panicking() || ended.is_some_and(|ended| ended.is_ok()));
    }
}

/// Sends a request, and returns the response's status and its body of JSON.
pub async fn answer(request: RequestBuilder) -> (u16, Value) {
    let response = request.send().await.unwrap();
    let status = response.status().as_u16();
    (status, serde_json::from_slice(&response.bytes().await.unwrap()).unwrap())
}

/// Sends a request, and returns the response's status and any SQLSTATE, as in `400 42703`.
pub async fn status(request: RequestBuilder) -> String {
    match answer(request).await {
        (200, _) => "200".to_owned(),
        (status, body) => format!("{status} {}", body["error"]["code"].as_str().unwrap()),
    }
}

/// Runs a simple query, and returns the first column of its rows.
pub async fn column(client: &Client, sql: &str) -> Vec<String> {
    let messages = client.simple_query(sql).await.unwrap();
    let first = |message: &SimpleQueryMessage| match message {
        SimpleQueryMessage::Row(row) => Some(row.get(0).unwrap_or("NULL").to_owned()),
        _ => None,
    };
    messages.iter().filter_map(first).collect()
}

pub fn sqlstate<T>(result: Result<T, tokio_postgres::Error>) -> String {
    result.err().expect("it fails").code().expect("the server says why").code().to_owned()
}

/// Waits for a condition. The time limit only keeps a broken test from hanging.
pub async fn until(mut holds: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !holds().await {
        assert!(started.elapsed() < Duration::from_secs(120), "the condition never held");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
