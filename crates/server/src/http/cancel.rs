//! `POST /v1/cancel`, which cancels a running query by the id that its client gave it.
//!
//! Closing the connection stops a query too, but then its client never learns what had committed.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};

use serde::Deserialize;
use serde_json::json;
use thence_error::{Result, lock};

use super::{Request, Response, token, whole_body};
use crate::Server;
use crate::codes::{Code, PROTOCOL, refuse};
use crate::running::{Ticket, cancelled_by_client};

const MAX_ID_BYTES: usize = 255;

/// A query's id with its user's token, so that each user has separate ids.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    token: Option<String>,
    id: String,
}

impl Key {
    fn new(request: &Request, id: String) -> Result<Self> {
        if id.is_empty() || id.len() > MAX_ID_BYTES {
            return Err(refuse(PROTOCOL, format!("an id has from 1 to {MAX_ID_BYTES} bytes")));
        }
        Ok(Self { token: token(request).map(str::to_owned), id })
    }
}

/// The queries that have an id and are running.
#[derive(Clone, Default)]
pub struct Requests(Arc<Mutex<HashMap<Key, Arc<Ticket>>>>);

/// A guard that keeps a query cancellable by its id until it is dropped.
pub struct Registration {
    requests: Requests,
    key: Key,
}

impl Requests {
    pub(super) fn register(
        &self,
        request: &Request,
        id: String,
        ticket: &Arc<Ticket>,
    ) -> Result<Registration> {
        let key = Key::new(request, id)?;
        match lock(&self.0).entry(key.clone()) {
            Entry::Occupied(_) => {
                Err(refuse(Code("55006", 409), "a query with this id is running")
                    .help("wait for its answer, or give this one another id"))
            }
            Entry::Vacant(entry) => {
                entry.insert(ticket.clone());
                Ok(Registration { requests: self.clone(), key })
            }
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock(&self.requests.0).remove(&self.key);
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Asked {
    id: String,
}

pub async fn post(server: &Server, request: &mut Request) -> Result<Response> {
    let body = whole_body(request, 16 * MAX_ID_BYTES).await?;
    let Asked { id } = serde_json::from_slice(&body).map_err(|cause| {
        refuse(PROTOCOL, format!("cannot read the body: {cause}"))
            .help(r#"send {"id": "the query's id"}"#)
    })?;
    let key = Key::new(request, id)?;
    let ticket = lock(&server.requests.0).get(&key).cloned();
    if let Some(ticket) = &ticket {
        ticket.cancel(cancelled_by_client());
    }
    Ok(super::json(&json!({"found": ticket.is_some()})))
}
