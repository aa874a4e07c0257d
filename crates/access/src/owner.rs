//! Letting in only the operating-system user who started this process.
//!
//! Linux says who holds the other end of a loopback connection, so that user has nothing to show.
//! Where the kernel does not say, the user shows a token, which is in a file that only they can read.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::path::PathBuf;

use thence_files::{Error, ErrorKind, Result};
use tokio::net::TcpStream;

use crate::Secret;
use crate::sockets::SocketTable;

/// Set to `token`, it asks for a token on Linux too.
const VARIABLE: &str = "THENCE_OWNER_CHECK";

/// How a port knows its owner.
pub struct Owner(Proof);

enum Proof {
    Kernel { table: SocketTable, user: u32 },
    Token(Token),
}

/// Who is at the other end of a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Owner,
    /// Another user, or one who has closed the connection and so cannot be told.
    Stranger,
    /// Only a secret can tell.
    Unproven,
}

/// It is new for each process, so one that a client has shown to the port's next holder is of no use.
pub struct Token {
    pub secret: Secret,
    pub file: PathBuf,
}

impl Owner {
    /// For a port that is listening at `address`, on loopback.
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
        let (Ok(from), Ok(to)) = (accepted.peer_addr(), accepted.local_addr()) else {
            return Peer::Stranger;
        };
        // A listing can skip a socket while others come and go.
        let holder = (0..3).find_map(|_| table.user(from, to));
        // After a reset, the same addresses may be those of somebody else's new connection.
        let is_same_connection = accepted.peer_addr().is_ok();
        if holder == Some(user) && is_same_connection { Peer::Owner } else { Peer::Stranger }
    }
}

/// Tries each table on a connection of this process to itself, which also tells who its user is.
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

/// In a user namespace, all users who have no id there are shown with one and the same.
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
        // A temporary file is its user's alone from the start.
        let mut staged = tempfile::NamedTempFile::new_in(folder).map_err(failed)?;
        writeln!(staged, "{}", secret.expose()).map_err(failed)?;
        staged.persist(&file).map_err(|cause| failed(cause.error))?;
        Ok(Self { secret, file })
    }

    /// Unless the port's next holder has already put its own token there.
    pub fn remove_file(&self) {
        if Secret::read(&self.file).is_ok_and(|found| self.secret.matches(found.expose())) {
            _ = std::fs::remove_file(&self.file);
        }
    }

    /// What this user shows to a port on loopback, if the process there has left a token.
    pub fn of_port(port: u16) -> Option<Secret> {
        Secret::read(&Self::path(port)?).ok()
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        self.remove_file();
    }
}
