//! Who may connect, to the server and to the cluster alike.
//!
//! With no credentials, a port is on loopback and lets in only its [`Owner`]. Any other address
//! needs a [`Secret`] and [`tls`].
//!
//! This crate is internal to thence, and its interface may change in any release.

mod owner;
mod secret;
mod sockets;
pub mod tls;

use std::net::SocketAddr;
use std::path::Path;

use thence_error::{Error, ErrorKind};
use tokio::io::{AsyncRead, AsyncWrite};

pub use self::owner::{Owner, Peer, Token};
pub use self::secret::{Secret, bearer, random};

/// A socket, with or without TLS.
pub trait Transport: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Transport for T {}

/// Whether `address` is on loopback. An IPv4 address that is written as IPv6 counts too.
pub fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

/// An error in a file of credentials or keys.
pub fn file_error(message: impl Into<String>, file: &Path, help: &str) -> Error {
    Error::new(ErrorKind::Usage, message).in_file(&file.to_string_lossy()).help(help)
}
