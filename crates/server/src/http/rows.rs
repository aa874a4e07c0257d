//! `POST /v1/tables/NAME/rows`, which loads the request's body into a table.

use axum::Extension;
use axum::body::Body;
use axum::extract::Request;
use axum::http::HeaderMap;
use axum::middleware::Next;
use axum::response::Response;
use percent_encoding::percent_decode_str;
use serde_json::json;
use sha2::{Digest, Sha256};
use sqlparser::ast::Ident;
use thence_engine::Session;
use thence_engine::tables::IdempotencyKey;
use thence_error::{Error, Message, Result};
use thence_files::input::{Format, Upload};

use super::body::read;
use super::guards::header;
use super::replies::Reply;
use super::{no_route, replies};
use crate::codes::{Code, PROTOCOL, coded, refuse};
use crate::running::{ClientSession, ResultSender};
use crate::tickets::StatementIntent;

/// A table's name may have slashes, and a wildcard must end its route, so [`find_table`] checks the
/// path's last segment.
pub const ROUTE: &str = "/v1/tables/{*rest}";
const MAX_KEY_LENGTH: usize = 255;

#[derive(Clone)]
pub struct TableInPath(String);

/// Adds the table that the path names to the request, or answers that there is no such route.
pub async fn find_table(mut request: Request, next: Next) -> Response {
    let rest = request.uri().path().strip_prefix("/v1/tables/");
    let Some(name) = rest.and_then(|rest| rest.strip_suffix("/rows")) else { return no_route() };
    let table = TableInPath(percent_decode_str(name).decode_utf8_lossy().into_owned());
    request.extensions_mut().insert(table);
    next.run(request).await
}

/// Returns the format that a `Content-Type` names, or `None` to detect it from the first bytes. The
/// form type counts as none, since `curl -d` sends it for everything.
fn format_of(media: &str) -> Result<Option<Format>> {
    Ok(match &*media.split(';').next().unwrap_or_default().trim().to_ascii_lowercase() {
        "text/csv" | "application/csv" => Some(Format::Csv),
        "text/tab-separated-values" => Some(Format::Tsv),
        media_type if media_type.contains("json") => Some(Format::Jsonl),
        media_type if media_type.contains("arrow") => Some(Format::Arrow),
        media_type if media_type.contains("parquet") => Some(Format::Parquet),
        "" | "text/plain" | "application/octet-stream" | "application/x-www-form-urlencoded" => {
            None
        }
        _ => {
            return Err(refuse(
                PROTOCOL.with_status(415),
                "the server cannot read this Content-Type",
            )
            .help("send application/x-ndjson, text/csv or application/vnd.apache.arrow.stream"));
        }
    })
}

pub async fn post(
    Extension(TableInPath(table)): Extension<TableInPath>,
    client: ClientSession,
    headers: HeaderMap,
    body: Body,
) -> Reply {
    let context = &client.server.context;
    client.may_write()?;
    let absent = |error: Error| Error {
        help: error.help,
        ..coded(error.kind, Code("42P01", 404), error.message.as_str())
    };
    tokio::task::block_in_place(|| {
        context
            .database
            .stored()
            .and_then(|_| context.database.table(&Ident::new(&table)).map_err(absent))
    })?;
    let format = format_of(header(&headers, "content-type").unwrap_or_default())?;
    let key = header(&headers, "idempotency-key").map(str::to_owned);
    if key.as_ref().is_some_and(|key| !(1..=MAX_KEY_LENGTH).contains(&key.len())) {
        return Err(refuse(
            PROTOCOL,
            format!("an Idempotency-Key has 1 to {MAX_KEY_LENGTH} characters of ASCII"),
        )
        .into());
    }
    let max_bytes = context.settings.max_body;
    let mut hasher = Sha256::new();
    let mut upload = Upload::new(&context.settings.each.temp_dir, max_bytes as u64)?;
    read(body, max_bytes, |bytes| {
        key.iter().for_each(|_| hasher.update(bytes));
        upload.add(bytes)
    })
    .await?;
    if upload.is_empty() {
        return Ok(replies::json(&json!({"rows": 0, "notices": []})));
    }
    let digest: String = hasher.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect();
    let load = move |mut session: Session, _: ResultSender<(), _>| {
        let mut rows = thence_plan::file_table::Request {
            upload: Some(upload.unpacked()?),
            ..thence_plan::file_table::Request::of("body".to_owned())
        };
        rows.options.format = format;
        session.load(&table, rows, key.as_ref().map(|key| IdempotencyKey { key, digest: &digest }))
    };
    let outcome = client.start(StatementIntent::Write, load).await?.end().await?;
    context.metrics.posted(outcome.rows.unwrap_or(0));
    let notices = Vec::from_iter(outcome.notices.iter().map(Message::as_str));
    Ok(replies::json(&json!({"rows": outcome.rows, "notices": notices})))
}
