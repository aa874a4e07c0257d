//! The server's users, and what each may do.

use std::net::SocketAddr;
use std::path::Path;

use pgwire::api::auth::Password;
use pgwire::api::auth::sasl::scram::{SCRAM_ITERATIONS, gen_salted_password};
use sha2::{Digest, Sha256};
use thence_access::tls::{Identity, TlsAcceptor};
use thence_access::{Owner, Peer, Secret, Token, file_error, is_loopback, random};
use thence_error::{Error, ErrorKind, Position, Result};
use tokio::net::TcpStream;

use crate::codes::{STRANGER, refuse};
use crate::settings::ServerSettings;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Read,
    Write,
}

struct User {
    /// `None` for the owner's token, which is accepted with any name.
    name: Option<String>,
    role: Role,
    secret: Secret,
    salted: Vec<u8>,
}

pub struct Authenticator {
    users: Vec<User>,
    /// The operating-system user who is let in, if there are no credentials.
    owner: Option<Owner>,
    pepper: [u8; 32],
    pub tls: Option<TlsAcceptor>,
}

/// Returns the error that refuses a [`Peer::Stranger`].
pub fn stranger() -> Error {
    refuse(STRANGER, "this server lets in only the operating-system user who started it")
        .help("connect as that user, or start the server with --credentials FILE")
}

impl Authenticator {
    pub fn new(settings: &ServerSettings) -> Result<Self> {
        let tls = settings.tls.as_ref().map(Identity::acceptor).transpose()?;
        let mut access = Self { users: Vec::new(), owner: None, pepper: random(), tls };
        settings.credentials.iter().try_for_each(|file| access.read(file))?;
        match [settings.pg, settings.http].into_iter().find(|address| !is_loopback(*address)) {
            Some(open) if access.users.is_empty() || access.tls.is_none() => Err(Error::new(
                ErrorKind::Usage,
                format!("{open} is not loopback, so it needs credentials and TLS"),
            )
            .help("pass --credentials FILE, --tls-cert FILE and --tls-key FILE")),
            _ => Ok(access),
        }
    }

    /// Lets in the owner, if there are no credentials. A token's file is named for the `http` port.
    pub fn or_owner(mut self, http: SocketAddr) -> Result<Self> {
        if self.users.is_empty() {
            let owner = Owner::new(http)?;
            if let Some(token) = owner.token() {
                self.add(None, Role::Write, token.secret.clone());
            }
            self.owner = Some(owner);
        }
        Ok(self)
    }

    fn add(&mut self, name: Option<&str>, role: Role, secret: Secret) {
        let salt = self.salt(name.unwrap_or_default());
        let salted = gen_salted_password(secret.expose(), &salt, SCRAM_ITERATIONS);
        self.users.push(User { name: name.map(str::to_owned), role, secret, salted });
    }

    fn read(&mut self, file: &Path) -> Result<()> {
        let form = "write a line for each user: a name, read or write, and a secret";
        let text = std::fs::read_to_string(file).map_err(|cause| {
            file_error(format!("cannot read the credentials: {cause}"), file, form)
        })?;
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let here =
                |error: Error| error.in_file(&file.to_string_lossy()).at(Position::Line(number));
            let (name, role, secret) = match line.split_whitespace().collect::<Vec<_>>()[..] {
                [] => continue,
                [first, ..] if first.starts_with('#') => continue,
                [name, "read", secret] => (name, Role::Read, secret),
                [name, "write", secret] => (name, Role::Write, secret),
                _ => return Err(here(file_error("this is not a user", file, form))),
            };
            let is_same =
                |user: &User| user.name.as_deref() == Some(name) || user.secret.matches(secret);
            if self.users.iter().any(is_same) {
                let message = "an earlier user has this name or this secret";
                return Err(here(file_error(message, file, "give each user their own")));
            }
            self.add(Some(name), role, Secret::new(secret).map_err(here)?);
        }
        if self.users.is_empty() {
            return Err(file_error("the credentials name no user", file, form));
        }
        Ok(())
    }

    pub fn identify(&self, accepted: &TcpStream) -> Peer {
        self.owner.as_ref().map_or(Peer::Unproven, |owner| owner.identify(accepted))
    }

    /// Returns the owner's token, if the owner must present one.
    pub fn token(&self) -> Option<&Token> {
        self.owner.as_ref()?.token()
    }

    pub fn token_file(&self) -> Option<&Path> {
        self.token().map(|token| token.file.as_path())
    }

    fn salt(&self, name: &str) -> Vec<u8> {
        Sha256::new().chain_update(self.pepper).chain_update(name).finalize()[..16].to_vec()
    }

    /// Returns a user's salted password and role. An unknown name gets a random password, so that
    /// it fails in the same way as a wrong password.
    pub fn password(&self, name: &str) -> (Password, Option<Role>) {
        let is_named = |user: &&User| user.name.as_ref().is_none_or(|known| known == name);
        match self.users.iter().find(is_named) {
            Some(user) => {
                let salt = self.salt(user.name.as_deref().unwrap_or_default());
                (Password::new(Some(salt), user.salted.clone()), Some(user.role))
            }
            None => (Password::new(Some(self.salt(name)), random::<32>().to_vec()), None),
        }
    }

    pub fn bearer(&self, token: &str) -> Option<Role> {
        self.users.iter().find(|user| user.secret.matches(token)).map(|user| user.role)
    }
}
