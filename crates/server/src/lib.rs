//! The server: one process that answers queries, ingests rows and maintains its tables.
//!
//! ```text
//! pg ───┐                                  pipelines   a thread for each
//!       ├─ running   a thread for each
//! http ─┘            statement             maintenance one thread seals, and one does the rest
//! ```
//!
//! Sockets belong to a few asynchronous threads, which never run SQL. All durable state is in the
//! database's folder, so the server is one more writer of it, and `kill -9` loses nothing.
//!
//! This crate is internal to thence, and its interface may change in any release.

mod access;
mod codes;
mod context;
mod http;
mod listener;
mod maintenance;
mod metrics;
mod pg;
mod pipelines;
mod running;
mod server;
mod service;
mod settings;
mod signal;
mod tickets;

pub use self::service::Service;
pub use self::settings::ServerSettings;
