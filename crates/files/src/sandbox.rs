//! What a job may reach, when its SQL comes from someone who is not the machine's user.
//!
//! A path is judged by where it leads, after `..` and links. A refusal is the same whether or not
//! the file exists.

use std::path::{Component, Path, PathBuf};

use crate::{Error, ErrorKind, Result};

/// Kafka settings that can name no file, host or program. Each stands for all that begin with it.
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
const KEY_FILES: [&str; 4] =
    ["ssl.ca.location", "ssl.certificate.location", "ssl.key.location", "ssl.keystore.location"];

#[derive(Debug, Default)]
pub struct Sandbox {
    readable: Vec<PathBuf>,
    writable: Vec<PathBuf>,
    /// Out of reach even inside those.
    private: Vec<PathBuf>,
    brokers: Vec<String>,
}

/// Where a path leads, though its last parts need not exist.
fn resolved(path: &Path) -> Option<PathBuf> {
    if crate::object::is_remote(path) {
        return (!path.components().any(|own| own == Component::ParentDir))
            .then(|| path.to_owned());
    }
    let path = std::path::absolute(path).ok()?;
    let found = path.ancestors().find(|own| own.symlink_metadata().is_ok())?;
    let rest = path.strip_prefix(found).ok()?;
    let is_plain = rest.components().all(|own| matches!(own, Component::Normal(_)));
    found
        .canonicalize()
        .ok()
        .filter(|_| is_plain)
        .map(|own| own.components().chain(rest.components()).collect())
}

fn refusal(message: String, flag: &str) -> Error {
    Error::new(ErrorKind::Denied, message).help(format!("its operator can allow that with {flag}"))
}

impl Sandbox {
    /// `places` are those to read, those to write too, and those that stay private.
    pub fn new(places: [&[PathBuf]; 3], brokers: Vec<String>) -> Result<Self> {
        let one = |(path, must_exist): (&PathBuf, bool)| {
            resolved(path)
                .filter(|own| !must_exist || own.exists() || crate::object::is_remote(own))
                .ok_or_else(|| {
                    Error::new(ErrorKind::Usage, "there is no such file or folder")
                        .in_file(&path.to_string_lossy())
                        .help("create it first")
                })
        };
        let [readable, writable, private] = [0, 1, 2].map(|kind| {
            places[kind].iter().map(|own| one((own, kind < 2))).collect::<Result<Vec<_>>>()
        });
        let writable = writable?;
        Ok(Self {
            readable: [readable?, writable.clone()].concat(),
            writable,
            private: private?,
            brokers,
        })
    }

    fn holds(&self, places: &[PathBuf], path: &Path) -> bool {
        let is_in = |all: &[PathBuf], own: &Path| all.iter().any(|place| own.starts_with(place));
        // A device or a pipe may never end, and the standard streams are the server's own.
        let is_data = |own: &Path| !own.exists() || own.is_file() || own.is_dir();
        path != Path::new("-")
            && !path.starts_with("/dev")
            && resolved(path).is_some_and(|own| {
                is_in(places, &own) && !is_in(&self.private, &own) && is_data(&own)
            })
    }

    /// `path` is the user's `name`, or one of the files that it stands for.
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

    /// `brokers` have commas between them.
    pub fn may_connect(&self, brokers: &str, settings: &[(String, String)]) -> Result<()> {
        if let Some(other) = brokers
            .split(',')
            .find(|own| !self.brokers.iter().any(|known| known.eq_ignore_ascii_case(own)))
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
                name if HARMLESS.iter().any(|own| name.starts_with(own)) => Ok(()),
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
