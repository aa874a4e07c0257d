//! Reads and writes Postgres messages on a socket. pgwire encodes and decodes them.

use bytes::BytesMut;
use pgwire::messages::response::{ErrorResponse, NoticeResponse};
use pgwire::messages::{
    DecodeContext, PgWireBackendMessage as Reply, PgWireFrontendMessage as Message,
};
use thence_access::Transport;
use thence_error::{Error, ErrorKind, Result, catch_panic};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::codes::{PROTOCOL, TOO_LARGE, code, coded};
use crate::listener::PATIENCE;

/// How much output is buffered before it is flushed, and how much input is read ahead while a
/// statement runs.
const BUFFER_BYTES: usize = 64 << 10;

pub struct Wire {
    pub stream: Box<dyn Transport>,
    pub input: BytesMut,
    output: BytesMut,
    pub context: DecodeContext,
    /// The size limit of an incoming message, in bytes.
    pub largest: usize,
}

/// Builds an error that ends the connection.
pub fn fatal(code: crate::codes::Code, message: impl Into<String>) -> Error {
    coded(ErrorKind::ClosedPipe, code, message)
}

fn gone() -> Error {
    fatal(PROTOCOL, "the client has gone")
}

/// Whether a message's query is valid UTF-8. The decoder would put U+FFFD in place of what it
/// cannot read. `Parse` has a name before its query.
fn has_utf8_query(message: &[u8]) -> bool {
    let is_utf8 = |text: &[u8]| std::str::from_utf8(text).is_ok();
    match message[0] {
        b'Q' => is_utf8(&message[5..]),
        b'P' => message[5..].split(|byte| *byte == 0).take(2).all(is_utf8),
        _ => true,
    }
}

/// Replaces each NUL, which would end a field early.
pub fn c_string(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}

fn fields(severity: &str, code: &str, message: &str) -> Vec<(u8, String)> {
    [(b'S', severity), (b'V', severity), (b'C', code), (b'M', message)]
        .map(|(kind, text)| (kind, c_string(text)))
        .into()
}

impl Wire {
    pub fn new(stream: Box<dyn Transport>) -> Self {
        Self {
            stream,
            input: BytesMut::new(),
            output: BytesMut::new(),
            context: DecodeContext::default(),
            largest: 10_000,
        }
    }

    async fn fill(&mut self) -> Result<()> {
        self.input.reserve(8 << 10);
        self.stream
            .read_buf(&mut self.input)
            .await
            .ok()
            .filter(|count| *count > 0)
            .map(drop)
            .ok_or_else(gone)
    }

    pub async fn read(&mut self) -> Result<Message> {
        loop {
            let start = usize::from(!self.context.awaiting_frontend_startup);
            let length = self
                .input
                .get(start..)
                .and_then(|rest| rest.first_chunk())
                .map(|prefix| u32::from_be_bytes(*prefix) as usize);
            let malformed = || fatal(PROTOCOL, "this is not a message of the Postgres protocol");
            match length {
                Some(..4) => return Err(malformed()),
                Some(length) if length > self.largest => {
                    return Err(fatal(
                        TOO_LARGE,
                        format!("a message is larger than the limit of {} bytes", self.largest),
                    ));
                }
                // The decoder trusts a message's own counts, so it sees that message alone.
                Some(length) if self.input.len() >= start + length => {
                    let mut bytes = self.input.split_to(start + length);
                    if start == 1 && !has_utf8_query(&bytes) {
                        return Err(fatal(
                            crate::codes::Code("22021", 400),
                            "the query is not UTF-8",
                        ));
                    }
                    let message = catch_panic(|| Message::decode(&mut bytes, &self.context))
                        .ok()
                        .and_then(|decoded| decoded.ok()?)
                        .ok_or_else(malformed)?;
                    if !bytes.is_empty() && self.context.awaiting_frontend_ssl {
                        self.context.awaiting_frontend_ssl = false;
                        bytes.unsplit(std::mem::take(&mut self.input));
                        self.input = bytes;
                        continue;
                    }
                    return Ok(message);
                }
                _ if self.input.is_empty() => self.fill().await?,
                _ => tokio::time::timeout(PATIENCE, self.fill()).await.map_err(|_| gone())??,
            }
        }
    }

    /// Reads ahead, and returns only if the client disconnects.
    pub async fn closed(&mut self) -> Error {
        while self.input.len() < BUFFER_BYTES {
            if let Err(error) = self.fill().await {
                return error;
            }
        }
        std::future::pending().await
    }

    pub fn put(&mut self, reply: Reply) {
        reply.encode(&mut self.output).expect("no reply of ours is too large");
    }

    /// Queues messages that are already encoded, and flushes if the buffer is full.
    pub async fn put_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        self.output.extend_from_slice(bytes);
        if self.output.len() < BUFFER_BYTES { Ok(()) } else { self.flush().await }
    }

    pub async fn flush(&mut self) -> Result<()> {
        self.stream.write_all_buf(&mut self.output).await.map_err(|_| gone())?;
        self.stream.flush().await.map_err(|_| gone())
    }

    pub fn notice(&mut self, text: &str) {
        self.put(Reply::NoticeResponse(NoticeResponse::new(fields("NOTICE", "00000", text))));
    }

    /// Queues an error response. `position` counts the query's characters from 1.
    pub fn error(&mut self, error: &Error, position: Option<usize>) {
        let mut error_fields = fields(
            if error.kind == ErrorKind::ClosedPipe { "FATAL" } else { "ERROR" },
            code(error).sqlstate(),
            &error.message,
        );
        let place =
            Some(error.place.to_string()).filter(|place| !place.is_empty() && position.is_none());
        let more = [
            (b'H', error.help.as_deref().map(str::to_owned)),
            (b'W', place),
            (b'P', position.map(|position| position.to_string())),
        ];
        error_fields
            .extend(more.into_iter().filter_map(|(kind, text)| Some((kind, c_string(&text?)))));
        self.put(Reply::ErrorResponse(ErrorResponse::new(error_fields)));
    }
}
