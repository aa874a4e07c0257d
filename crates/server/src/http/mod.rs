//! The HTTP server: its routes, and who may call them.

mod cancel;
mod formats;
mod query;
mod rows;
mod script;

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::header::HeaderValue;
use hyper::{Method, StatusCode, header};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value, json};
use thence_access::{Peer, bearer, is_loopback};
use thence_error::{Error, Result};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::access::{Role, stranger};
use crate::codes::{CROWDED, Code, DENIED, PROTOCOL, TOO_LARGE, UNKNOWN_USER, code, refuse};
use crate::listener::{PATIENCE, Stream, Visitor};
use crate::running::Client;
use crate::{Server, metrics};

pub use self::cancel::Requests;

type Request = hyper::Request<Incoming>;
type Response = hyper::Response<UnsyncBoxBody<Bytes, Error>>;

const JSON: &str = "application/json";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The static responses, which need no token: each one's path, media type and body.
const FILES: [(&str, &str, &str); 8] = [
    ("/", "text/html; charset=utf-8", include_str!("../../console/index.html")),
    ("/console.css", "text/css; charset=utf-8", include_str!("../../console/console.css")),
    ("/console.js", SCRIPT, include_str!("../../console/console.js")),
    ("/charts.js", SCRIPT, include_str!("../../console/charts.js")),
    ("/page.js", SCRIPT, include_str!("../../console/page.js")),
    ("/revisions.js", SCRIPT, include_str!("../../console/revisions.js")),
    ("/openapi.json", JSON, include_str!("openapi.json")),
    ("/health", JSON, "{\"status\":\"ok\"}\n"),
];

const HEADERS: [(&str, &str); 4] = [
    (
        "content-security-policy",
        "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

fn reply(
    media: &'static str,
    body: impl Body<Data = Bytes, Error = Error> + Send + 'static,
) -> Response {
    let mut response = Response::new(body.boxed_unsync());
    for (name, value) in HEADERS.into_iter().chain([("content-type", media)]) {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

fn whole(media: &'static str, bytes: impl Into<Bytes>) -> Response {
    reply(media, Full::new(bytes.into()).map_err(|never| match never {}))
}

fn json(value: &Value) -> Response {
    whole(JSON, format!("{value}\n"))
}

fn error_json(error: &Error) -> Value {
    let mut details = error.json();
    (details["code"], details["field"]) = (code(error).0.into(), error.place.column.clone().into());
    details
}

fn failure(error: &Error) -> Response {
    failure_with(error, error_json(error))
}

/// Builds the response for an error. `details` are those of [`error_json`], and any more.
fn failure_with(error: &Error, details: Value) -> Response {
    let mut response = json(&json!({"error": details}));
    let status = code(error).1;
    *response.status_mut() =
        StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let extra = match status {
        401 => (header::WWW_AUTHENTICATE, "Bearer"),
        503 => (header::RETRY_AFTER, "1"),
        _ => return response,
    };
    response.headers_mut().insert(extra.0, HeaderValue::from_static(extra.1));
    response
}

/// Returns a header's value. A value that is not ASCII reads as empty.
fn header<'r>(request: &'r Request, name: &str) -> Option<&'r str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Refuses requests from other sites' pages. Such a page either names its own origin, or has
/// pointed its own host name at loopback (DNS rebinding).
fn check_origin(server: &Server, request: &Request) -> Result<()> {
    let host = header(request, "host").unwrap_or("localhost");
    let name = host
        .rsplit_once(':')
        .filter(|parts| parts.1.parse::<u16>().is_ok())
        .map_or(host, |parts| parts.0);
    let is_named =
        |name: &str| server.settings.hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(name));
    let is_local = name.eq_ignore_ascii_case("localhost")
        || name.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback());
    // Off loopback the server may have any number of names, and the token is what keeps a page out.
    if !is_local && !is_named(name) && !is_named(host) && is_loopback(server.settings.http) {
        return Err(refuse(DENIED, "the Host is not a name of this server")
            .help("its operator can add one with --allow-host NAME"));
    }
    let is_own = |origin: &str| {
        origin
            .split_once("://")
            .is_some_and(|parts| parts.1.eq_ignore_ascii_case(host) || is_named(parts.1))
    };
    header(request, "origin")
        .is_none_or(is_own)
        .then_some(())
        .ok_or_else(|| refuse(DENIED, "a page of another origin may not call this server"))
}

async fn whole_body(request: &mut Request, max_bytes: usize) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    read(request, max_bytes, |bytes| {
        body.extend_from_slice(bytes);
        Ok(())
    })
    .await?;
    Ok(body)
}

/// Passes the body to `take` as it arrives. Fails if it is longer than `max_bytes`.
async fn read(
    request: &mut Request,
    max_bytes: usize,
    mut take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let body = request.body_mut();
    let mut bytes = 0;
    while bytes as u64 + body.size_hint().lower() <= max_bytes as u64 {
        let frame = timeout(PATIENCE, body.frame())
            .await
            .map_err(|_| refuse(Code(PROTOCOL.0, 408), "the body has stopped coming"))?;
        let Some(frame) = frame else { return Ok(()) };
        let data = frame
            .map_err(|_| refuse(PROTOCOL, "the body is cut short"))?
            .into_data()
            .unwrap_or_default();
        bytes += data.len();
        take(&data)?;
    }
    Err(refuse(TOO_LARGE, format!("the body is larger than the limit of {max_bytes} bytes"))
        .help("send it in parts, or give the server a larger --max-body"))
}

fn token(request: &Request) -> Option<&str> {
    header(request, "authorization").and_then(bearer)
}

fn authenticate(server: &Server, request: &Request, peer: Peer) -> Result<Role> {
    if peer == Peer::Owner {
        return Ok(Role::Write);
    }
    token(request).and_then(|token| server.access.bearer(token)).ok_or_else(|| {
        let place = server.access.token_file().map(|file| format!("; it is in {}", file.display()));
        refuse(UNKNOWN_USER, "the token is missing or wrong")
            .help(format!("send Authorization: Bearer SECRET{}", place.unwrap_or_default()))
    })
}

async fn route(server: Arc<Server>, request: &mut Request, visitor: &Visitor) -> Result<Response> {
    check_origin(&server, request)?;
    let path = request.uri().path().to_owned();
    let file = FILES.into_iter().find(|file| file.0 == path);
    let table = path.strip_prefix("/v1/tables/").and_then(|rest| rest.strip_suffix("/rows"));
    let is_post = table.is_some() || ["/v1/query", "/v1/check", "/v1/cancel"].contains(&&*path);
    if visitor.peer == Peer::Stranger && path != "/health" {
        return Err(stranger());
    } else if !["/health", "/v1/cancel"].contains(&&*path) && !visitor.take_slot().await {
        let message =
            format!("too many connections: the limit is {}", server.settings.max_connections);
        return Err(refuse(CROWDED, message)
            .help("try again, or give the server a larger --max-connections"));
    } else if !is_post && file.is_none() && path != "/metrics" {
        return Err(refuse(Code(PROTOCOL.0, 404), "there is no such route")
            .help("/openapi.json lists them"));
    } else if !if is_post {
        request.method() == Method::POST
    } else {
        [Method::GET, Method::HEAD].contains(request.method())
    } {
        let (method, allowed) = if is_post { ("POST", "POST") } else { ("GET", "GET, HEAD") };
        let mut response =
            failure(&refuse(Code(PROTOCOL.0, 405), format!("this route takes {method}")));
        response.headers_mut().insert(header::ALLOW, HeaderValue::from_static(allowed));
        return Ok(response);
    } else if let Some((_, media, text)) = file {
        return Ok(whole(media, text));
    }
    let client = Client::new(server.clone(), authenticate(&server, request, visitor.peer)?);
    match (&*path, table) {
        (_, Some(table)) => rows::post(client, table, request).await,
        ("/v1/query", _) => query::run(client, request).await,
        ("/v1/cancel", _) => cancel::post(&server, request).await,
        ("/v1/check", _) => query::check(client, request).await,
        _ => tokio::task::block_in_place(|| metrics::text(&server))
            .map(|text| whole("text/plain; version=0.0.4; charset=utf-8", text)),
    }
}

async fn answer(
    server: Arc<Server>,
    mut request: Request,
    visitor: &Visitor,
) -> Result<Response, Infallible> {
    let max_bytes = server.settings.max_body;
    let mut response =
        route(server, &mut request, visitor).await.unwrap_or_else(|error| failure(&error));
    if !visitor.has_slot() {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    // A client that is still sending would see a broken pipe, and never the refusal.
    if !request.body().is_end_stream() && header(&request, "expect").is_none() {
        tokio::spawn(timeout(PATIENCE / 3, async move {
            read(&mut request, 16 * max_bytes.max(64 << 20), |_| Ok(())).await
        }));
    }
    Ok(response)
}

pub async fn serve(server: Arc<Server>, socket: TcpStream, visitor: Arc<Visitor>) {
    let stream: Box<dyn Stream> = match &server.access.tls {
        None => Box::new(socket),
        Some(tls) => match timeout(PATIENCE / 3, tls.accept(socket)).await {
            Ok(Ok(stream)) => Box::new(stream),
            _ => return,
        },
    };
    let service = hyper::service::service_fn(|request| answer(server.clone(), request, &visitor));
    let mut builder = hyper::server::conn::http1::Builder::new();
    let mut connection = std::pin::pin!(
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(PATIENCE)
            .serve_connection(TokioIo::new(stream), service)
    );
    tokio::select! {
        _ = connection.as_mut() => return,
        () = server.draining() => connection.as_mut().graceful_shutdown(),
    }
    _ = connection.await;
}
