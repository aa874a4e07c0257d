//! Passwords and tokens.

use std::io::Read;
use std::path::Path;

use sha2::{Digest, Sha256};
use thence_error::{Error, ErrorKind, Result};

use crate::file_error;

/// A secret is accepted without a user name, so it must be too long to guess.
const MIN_LENGTH: usize = 16;

/// A password or token. It has no `Debug` or `Display`, so that it reaches no message by accident.
#[derive(Clone)]
pub struct Secret(String);

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system has randomness");
    bytes
}

/// The token in an `Authorization` header.
pub fn bearer(header: &str) -> Option<&str> {
    let (scheme, token) = header.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

impl Secret {
    pub fn new(text: &str) -> Result<Self> {
        if text.len() < MIN_LENGTH || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            let message = format!(
                "a secret has at least {MIN_LENGTH} characters, all ASCII and none a space"
            );
            return Err(
                Error::new(ErrorKind::Usage, message).help("make one with: openssl rand -hex 16")
            );
        }
        Ok(Self(text.to_owned()))
    }

    pub fn generate() -> Self {
        Self(format!("{:032x}", u128::from_ne_bytes(random())))
    }

    /// Reads a file that holds one secret. Fails if every user may read or change the file.
    pub fn read(path: &Path) -> Result<Self> {
        let unreadable = |cause| {
            file_error(
                format!("cannot read the secret: {cause}"),
                path,
                "name a file that holds only the secret",
            )
        };
        let mut file = std::fs::File::open(path).map_err(unreadable)?;
        #[cfg(unix)]
        if std::os::unix::fs::MetadataExt::mode(&file.metadata().map_err(unreadable)?) & 0o006 != 0
        {
            return Err(file_error(
                "the secret is open to every user of this machine",
                path,
                "run chmod 600 on it",
            ));
        }
        let mut text = String::new();
        file.read_to_string(&mut text).map_err(unreadable)?;
        Self::new(text.trim()).map_err(|error| error.in_file(&path.to_string_lossy()))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Whether `given` is this secret. Digests are compared, so timing reveals nothing of it.
    pub fn matches(&self, given: &str) -> bool {
        Sha256::digest(given) == Sha256::digest(&self.0)
    }
}
