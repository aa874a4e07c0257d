//! Who may connect, and how.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pgwire::api::auth::Password;
use pgwire::api::auth::sasl::scram::{SCRAM_ITERATIONS, gen_salted_password};
use sha2::{Digest, Sha256};
use thence_files::{Error, ErrorKind, Position, Result};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};

use crate::Settings;

/// A token is tried with no name, so it must be too long to guess.
const SHORTEST_SECRET: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Read,
    Write,
}

/// No secret is kept, but only what proves one.
struct User {
    name: String,
    role: Role,
    salted: Vec<u8>,
    token: [u8; 32],
}

pub struct Access {
    /// With none, anyone who can reach the port may write.
    users: Vec<User>,
    pepper: [u8; 32],
    pub tls: Option<TlsAcceptor>,
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system has randomness");
    bytes
}

fn usage(message: impl Into<String>, file: &Path, help: &str) -> Error {
    Error::new(ErrorKind::Usage, message).in_file(&file.to_string_lossy()).help(help)
}

fn acceptor((certificate, key): &(PathBuf, PathBuf)) -> Result<TlsAcceptor> {
    let unreadable = |what: &'static str, file| {
        move |_| usage(format!("cannot read {what}"), file, "name a file in PEM, with no password")
    };
    let chain = CertificateDer::pem_file_iter(certificate)
        .and_then(Iterator::collect)
        .map_err(unreadable("a certificate", certificate))?;
    let private = PrivateKeyDer::from_pem_file(key).map_err(unreadable("a private key", key))?;
    #[allow(
        deprecated,
        reason = "ring has no post-quantum exchange, but builds with only a C compiler"
    )]
    let config = ServerConfig::builder_with_provider(Arc::new(crypto::ring::default_provider()))
        .with_safe_default_protocol_versions()
        .expect("ring has them")
        .with_no_client_auth()
        .with_single_cert(chain, private)
        .map_err(|cause| {
            usage(
                format!("cannot use the certificate: {cause}"),
                certificate,
                "give it with its own key",
            )
        })?;
    Ok(Arc::new(config).into())
}

impl Access {
    pub fn new(settings: &Settings) -> Result<Self> {
        let mut access = Self {
            users: Vec::new(),
            pepper: random(),
            tls: settings.tls.as_ref().map(acceptor).transpose()?,
        };
        settings.credentials.iter().try_for_each(|own| access.read(own))?;
        match [settings.pg, settings.http].into_iter().find(|own| !own.ip().is_loopback()) {
            Some(open) if access.is_open() || access.tls.is_none() => Err(Error::new(
                ErrorKind::Usage,
                format!("{open} is not loopback, so it needs credentials and TLS"),
            )
            .help("pass --credentials FILE, --tls-cert FILE and --tls-key FILE")),
            _ => Ok(access),
        }
    }

    fn read(&mut self, file: &Path) -> Result<()> {
        let form = "write a line for each user: a name, read or write, and a secret";
        let text = std::fs::read_to_string(file)
            .map_err(|cause| usage(format!("cannot read the credentials: {cause}"), file, form))?;
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let wrong = |message, help| Err(usage(message, file, help).at(Position::Line(number)));
            let (name, role, secret) = match line.split_whitespace().collect::<Vec<_>>()[..] {
                [] => continue,
                [first, ..] if first.starts_with('#') => continue,
                [name, "read", secret] => (name, Role::Read, secret),
                [name, "write", secret] => (name, Role::Write, secret),
                _ => return wrong("this is not a user".to_owned(), form),
            };
            let (token, make) =
                (Sha256::digest(secret).into(), "make one with: openssl rand -hex 16");
            if secret.len() < SHORTEST_SECRET || !secret.is_ascii() {
                return wrong(
                    format!("a secret has at least {SHORTEST_SECRET} characters, all ASCII"),
                    make,
                );
            } else if self.users.iter().any(|own| own.name == name || own.token == token) {
                return wrong("an earlier user has this name or this secret".to_owned(), make);
            }
            let salted = gen_salted_password(secret, &self.salt(name), SCRAM_ITERATIONS);
            self.users.push(User { name: name.to_owned(), role, salted, token });
        }
        if self.is_open() { Err(usage("the credentials name no user", file, form)) } else { Ok(()) }
    }

    pub fn is_open(&self) -> bool {
        self.users.is_empty()
    }

    fn salt(&self, name: &str) -> Vec<u8> {
        Sha256::new().chain_update(self.pepper).chain_update(name).finalize()[..16].to_vec()
    }

    /// An unknown name gets a password too, so that it fails as a wrong one does.
    pub fn password(&self, name: &str) -> (Password, Option<Role>) {
        let user = self.users.iter().find(|own| own.name == name);
        (
            Password::new(
                Some(self.salt(name)),
                user.map_or(random::<32>().to_vec(), |own| own.salted.clone()),
            ),
            user.map(|own| own.role),
        )
    }

    /// Digests are compared, so the time that it takes tells nothing of a token.
    pub fn bearer(&self, token: Option<&str>) -> Option<Role> {
        if self.is_open() {
            return Some(Role::Write);
        }
        let digest: [u8; 32] = Sha256::digest(token?).into();
        self.users.iter().find(|own| own.token == digest).map(|own| own.role)
    }
}
