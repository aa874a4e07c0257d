//! Reads the body of a request, within limits of size and time.

use std::pin::Pin;
use std::task::{Context, Poll};

use axum::body::Body;
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body as HttpBody, Frame, Incoming, SizeHint};
use thence_error::Result;
use tokio::runtime::Handle;
use tokio::time::timeout;

use crate::codes::{PROTOCOL, TOO_LARGE, refuse};
use crate::listener::PATIENCE;

pub async fn collect(body: Body, max_bytes: usize) -> Result<Vec<u8>> {
    let mut collected = Vec::new();
    read(body, max_bytes, |bytes| {
        collected.extend_from_slice(bytes);
        Ok(())
    })
    .await?;
    Ok(collected)
}

/// Passes the body to `take` as it arrives. Fails if it is longer than `max_bytes`.
pub async fn read(
    mut body: Body,
    max_bytes: usize,
    mut take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let mut bytes = 0;
    while bytes as u64 + body.size_hint().lower() <= max_bytes as u64 {
        let frame = timeout(PATIENCE, body.frame())
            .await
            .map_err(|_| refuse(PROTOCOL.with_status(408), "the body has stopped coming"))?;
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

/// A body whose unread rest is read and discarded when it is dropped. A client that is still sending
/// would otherwise see a broken pipe, and never the refusal.
pub struct Discarding {
    /// `None` only while it is being dropped.
    body: Option<Incoming>,
    /// The most bytes to discard.
    max_bytes: usize,
    runtime: Handle,
}

impl Discarding {
    pub fn new(body: Incoming, max_body: usize) -> Self {
        let max_bytes = max_body.max(64 << 20).saturating_mul(16);
        Self { body: Some(body), max_bytes, runtime: Handle::current() }
    }
}

impl HttpBody for Discarding {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.body.as_mut().map_or(Poll::Ready(None), |body| Pin::new(body).poll_frame(context))
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map(Incoming::size_hint).unwrap_or_default()
    }
}

impl Drop for Discarding {
    fn drop(&mut self) {
        if let Some(rest) = self.body.take().filter(|body| !body.is_end_stream()) {
            let discard = read(Body::new(rest), self.max_bytes, |_| Ok(()));
            self.runtime.spawn(async { _ = timeout(PATIENCE / 3, discard).await });
        }
    }
}
