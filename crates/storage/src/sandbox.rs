//! What a job may reach, when its SQL comes from someone who is not the machine's user.
//!
//! A path is judged by where it leads, after `..` and links. A refusal is the same whether or not
//! the file exists.

use std::path::{Component, Path, PathBuf};

use thence_error::{Error, ErrorCode, ErrorKind, Result};

use crate::Location;

/// Prefixes of the Kafka settings that can name no file, host or program.
const HARMLESS: [&str; 17] = [
    "security.protocol",
    "sasl.mechanism",
    "sasl.username",
    "sasl.password",
    "ssl.ca.pem",
    "ssl.certificate.pem",
    "ssl.key.pem",
    "ssl.key.password",
    "ssl.keystore.password",
    "ssl.endpoint.identification.algorithm",
    "enable.ssl.certificate.verification",
    "client.id",
    "client.rack",
    "group.id",
    "isolation.level",
    "fetch.wait.max.ms",
    "fetch.min.bytes",
];
/// Kafka settings that name a file, which must be readable in the sandbox.
const KEY_FILES: [&str; 4] =
    ["ssl.ca.location", "ssl.certificate.location", "ssl.key.location", "ssl.keystore.location"];

/// The paths that a job may read or write, and the Kafka brokers that it may connect to.
#[derive(Debug, Default)]
pub struct Sandbox {
    readable: Vec<PathBuf>,
    writable: Vec<PathBuf>,
    /// Paths that are out of reach even inside a readable or writable one.
    private: Vec<PathBuf>,
    brokers: Vec<String>,
}

/// The paths from which a [`Sandbox`] is made.
pub struct SandboxPaths<'a> {
    pub readable: &'a [PathBuf],
    /// Paths that are readable too.
    pub writable: &'a [PathBuf],
    /// Paths that are out of reach even inside the others. They need not exist.
    pub private: &'a [PathBuf],
}

/// Resolves links and `..` in a path, whose last components need not exist.
fn resolved(path: &Path) -> Option<PathBuf> {
    if Location::new(path).local().is_none() {
        return (!path.components().any(|component| component == Component::ParentDir))
            .then(|| path.to_owned());
    }
    let path = std::path::absolute(path).ok()?;
    let existing = path.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok())?;
    let rest = path.strip_prefix(existing).ok()?;
    let is_plain = rest.components().all(|component| matches!(component, Component::Normal(_)));
    existing
        .canonicalize()
        .ok()
        .filter(|_| is_plain)
        .map(|canonical| canonical.components().chain(rest.components()).collect())
}

fn refusal(message: String, flag: &str) -> Error {
    Error::new(ErrorKind::Denied, message).help(format!("its operator can allow that with {flag}"))
}

impl Sandbox {
    pub fn new(paths: SandboxPaths<'_>, brokers: Vec<String>) -> Result<Self> {
        let absent = |path: &Path| {
            Error::new(ErrorKind::Usage, "there is no such file or folder")
                .coded(ErrorCode::UndefinedObject)
                .in_file(&path.to_string_lossy())
                .help("create it first")
        };
        let existing = |path: &PathBuf| {
            let exists = |target: &PathBuf| Location::new(target).local().is_none_or(Path::exists);
            resolved(path).filter(exists).ok_or_else(|| absent(path))
        };
        let writable: Vec<PathBuf> = paths.writable.iter().map(existing).collect::<Result<_>>()?;
        let readable: Vec<PathBuf> = paths.readable.iter().map(existing).collect::<Result<_>>()?;
        let private = paths.private.iter().map(|path| resolved(path).ok_or_else(|| absent(path)));
        Ok(Self {
            readable: [readable, writable.clone()].concat(),
            writable,
            private: private.collect::<Result<_>>()?,
            brokers,
        })
    }

    fn holds(&self, allowed: &[PathBuf], path: &Path) -> bool {
        let is_in =
            |roots: &[PathBuf], target: &Path| roots.iter().any(|root| target.starts_with(root));
        // A device or a pipe may never end, and the standard streams are the server's own.
        let is_data = |target: &Path| !target.exists() || target.is_file() || target.is_dir();
        path != Path::new("-")
            && !path.starts_with("/dev")
            && resolved(path).is_some_and(|target| {
                is_in(allowed, &target) && !is_in(&self.private, &target) && is_data(&target)
            })
    }

    /// Fails unless `path` is readable. `path` is the user's `name`, which the error shows, or one
    /// of the files that it stands for.
    pub fn may_read(&self, path: &Path, name: &Path) -> Result<()> {
        let refused =
            || refusal(format!("the server may not read '{}'", name.display()), "--allow-read DIR");
        self.holds(&self.readable, path).then_some(()).ok_or_else(refused)
    }

    pub fn may_write(&self, path: &Path) -> Result<()> {
        let refused = || {
            refusal(format!("the server may not write '{}'", path.display()), "--allow-write DIR")
        };
        self.holds(&self.writable, path).then_some(()).ok_or_else(refused)
    }

    /// Fails unless all the comma-separated `brokers`, and all the Kafka `settings`, are allowed.
    pub fn may_connect(&self, brokers: &str, settings: &[(String, String)]) -> Result<()> {
        if let Some(other) = brokers
            .split(',')
            .find(|broker| !self.brokers.iter().any(|known| known.eq_ignore_ascii_case(broker)))
        {
            return Err(refusal(
                format!("the server may not connect to {other}"),
                "--allow-kafka HOST:PORT",
            ));
        }
        settings.iter().try_for_each(|(name, value)| {
            match name.strip_prefix("kafka.").unwrap_or(name) {
                name if KEY_FILES.contains(&name) => {
                    self.may_read(Path::new(value), Path::new(value))
                }
                name if HARMLESS.iter().any(|prefix| name.starts_with(prefix)) => Ok(()),
                name => Err(Error::new(
                    ErrorKind::Denied,
                    format!("the server takes no Kafka setting {name}"),
                )
                .help(format!(
                    "it takes {}, {}",
                    HARMLESS.join(", "),
                    KEY_FILES.join(", ")
                ))),
            }
        })
    }
}
