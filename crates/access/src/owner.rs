//! Letting in only the operating-system user who started this process.
//!
//! Linux reports which user holds the other end of a loopback connection, so that user needs no
//! credentials. Where the kernel cannot report it, the user presents a token, which is in a file
//! that only they can read.

use std::io;
use std::io::Write;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::path::PathBuf;

use thence_error::{Error, ErrorKind, Result};
use tokio::net::TcpStream;

use crate::Secret;
use crate::sockets::SocketTable;

/// The environment variable that, set to `token`, makes a port ask for a token on Linux too.
const VARIABLE: &str = "THENCE_OWNER_CHECK";

/// Recognizes a port's owner, the user who started this process, among those who connect.
pub struct Owner(Proof);

enum Proof {
    Kernel { table: SocketTable, user: u32 },
    Token(Token),
}

/// Who is at the other end of a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Owner,
    /// Another user, or a peer that has closed the connection and so cannot be identified.
    Stranger,
    /// The connection does not identify the peer, who must present a secret.
    Unproven,
}

/// The secret by which a port's owner proves who they are, and the file that holds it.
///
/// Each process makes a new token, so one that a client has sent to the port's next holder is of no
/// use.
pub struct Token {
    pub secret: Secret,
    pub file: PathBuf,
}

impl Owner {
    /// Sets up the owner check for a port that is listening at `address`, on loopback.
    pub fn new(address: SocketAddr) -> Result<Self> {
        let kernel = match std::env::var(VARIABLE).unwrap_or_default().as_str() {
            "" if cfg!(target_os = "linux") => ask_kernel(address.ip()),
            "" | "token" => None,
            other => {
                return Err(Error::new(
                    ErrorKind::Usage,
                    format!("{VARIABLE} cannot be {other:?}"),
                )
                .help("set it to token, or unset it"));
            }
        };
        kernel.map_or_else(|| Token::create(address.port()).map(Proof::Token), Ok).map(Self)
    }

    pub fn token(&self) -> Option<&Token> {
        match &self.0 {
            Proof::Token(token) => Some(token),
            Proof::Kernel { .. } => None,
        }
    }

    pub fn identify(&self, accepted: &TcpStream) -> Peer {
        let Proof::Kernel { table, user } = self.0 else { return Peer::Unproven };
        let Ok(from) = accepted.peer_addr() else { return Peer::Stranger };
        let Ok(to) = accepted.local_addr() else { return Peer::Stranger };
        // A listing can skip a socket while others come and go.
        let holder = (0..3).find_map(|_| table.user(from, to));
        // After a reset, the same addresses may be those of somebody else's new connection.
        let is_same_connection = accepted.peer_addr().is_ok();
        if holder == Some(user) && is_same_connection { Peer::Owner } else { Peer::Stranger }
    }
}

/// Finds a socket table that works, by trying each on a connection of this process to itself. That
/// also tells which user this process runs as.
fn ask_kernel(ip: IpAddr) -> Option<Proof> {
    let listener = TcpListener::bind((ip, 0)).ok()?;
    let to = listener.local_addr().ok()?;
    let client = std::net::TcpStream::connect(to).ok()?;
    let from = client.local_addr().ok()?;
    [SocketTable::Netlink, SocketTable::Proc].into_iter().find_map(|table| {
        let user = table.user(from, to).filter(|&user| !stands_for_others(user))?;
        Some(Proof::Kernel { table, user })
    })
}

/// Whether `user` is the overflow id of a user namespace, which all unmapped users share.
fn stands_for_others(user: u32) -> bool {
    let read = |file| std::fs::read_to_string(file).unwrap_or_default();
    let overflow = read("/proc/sys/kernel/overflowuid").trim().parse().unwrap_or(65_534);
    user == overflow && !read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"])
}

impl Token {
    fn path(port: u16) -> Option<PathBuf> {
        Some(std::env::home_dir()?.join(".thence").join(format!("token-{port}")))
    }

    fn create(port: u16) -> Result<Self> {
        let failed = |cause| {
            Error::io("write a token to ~/.thence", cause)
                .help("set HOME to a folder that you can write")
        };
        let file = Self::path(port).ok_or_else(|| failed(io::ErrorKind::NotFound.into()))?;
        let folder = file.parent().expect("it is in one");
        let secret = Secret::generate();
        std::fs::create_dir_all(folder).map_err(failed)?;
        // Only its owner can read a temporary file, from the moment that it is created.
        let mut staged = tempfile::NamedTempFile::new_in(folder).map_err(failed)?;
        writeln!(staged, "{}", secret.expose()).map_err(failed)?;
        staged.persist(&file).map_err(|cause| failed(cause.error))?;
        Ok(Self { secret, file })
    }

    /// Deletes the token's file, unless the port's next holder has already put its token there.
    pub fn remove_file(&self) {
        if Secret::read(&self.file).is_ok_and(|found| self.secret.matches(found.expose())) {
            _ = std::fs::remove_file(&self.file);
        }
    }

    /// Reads the token for a port on loopback, if the process there has left one for this user.
    pub fn of_port(port: u16) -> Option<Secret> {
        Secret::read(&Self::path(port)?).ok()
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        self.remove_file();
    }
}
