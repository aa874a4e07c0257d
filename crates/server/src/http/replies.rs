//! Builds responses, each with the headers that keep other sites' pages from using it.

use axum::body::Body;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use thence_error::Error;

use crate::codes::code;

pub const JSON: &str = "application/json";

const HEADERS: [(&str, &str); 4] = [
    (
        "content-security-policy",
        "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

/// What a route returns.
pub type Reply = Result<Response, ErrorReply>;

/// An error, which becomes a response of JSON.
pub struct ErrorReply(Box<Error>);

impl From<Error> for ErrorReply {
    fn from(error: Error) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for ErrorReply {
    fn into_response(self) -> Response {
        failure(&self.0)
    }
}

pub fn reply(media: &'static str, body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    for (name, value) in HEADERS.into_iter().chain([("content-type", media)]) {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

pub fn json(value: &Value) -> Response {
    reply(JSON, format!("{value}\n"))
}

pub fn error_json(error: &Error) -> Value {
    let mut details = error.json();
    details["code"] = code(error).sqlstate().into();
    details["field"] = error.place.column.clone().into();
    details
}

pub fn failure(error: &Error) -> Response {
    failure_with(error, error_json(error))
}

/// Builds the response for an error. `details` are those of [`error_json`], and any more.
pub fn failure_with(error: &Error, details: Value) -> Response {
    let mut response = json(&json!({"error": details}));
    let status =
        StatusCode::from_u16(code(error).status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    *response.status_mut() = status;
    let (name, value) = match status {
        StatusCode::UNAUTHORIZED => (WWW_AUTHENTICATE, "Bearer"),
        StatusCode::SERVICE_UNAVAILABLE => (RETRY_AFTER, "1"),
        _ => return response,
    };
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    response
}
