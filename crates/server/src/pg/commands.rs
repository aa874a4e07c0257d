//! The statements that drivers send of their own accord: transactions and settings.
//!
//! Each statement commits by itself. `BEGIN` and `COMMIT` are taken and change nothing, and a
//! `ROLLBACK` that would have to undo a write is an error.

use std::collections::BTreeMap;
use std::time::Duration;

use pgwire::messages::PgWireBackendMessage as Reply;
use pgwire::messages::startup::ParameterStatus;
use thence_files::Result;

use super::wire::Wire;
use crate::access::{Role, random};
use crate::codes::{BAD_SETTING, Code, UNSUPPORTED, refuse};
use crate::running::Client;

pub const VERSION: &str = concat!("15.0 (thence ", env!("CARGO_PKG_VERSION"), ")");

/// Settings that cannot change: each one's name, its value, and other spellings of that.
/// The first [`REPORTED`] are sent at the start.
const FIXED: [(&str, &str, &str); 13] = [
    ("server_version", VERSION, ""),
    ("server_encoding", "UTF8", ""),
    ("client_encoding", "UTF8", "utf-8|unicode"),
    ("DateStyle", "ISO, MDY", "iso|iso, ymd|iso, dmy"),
    ("IntervalStyle", "postgres", ""),
    ("TimeZone", "UTC", "etc/utc|gmt|+00:00|0|local"),
    ("integer_datetimes", "on", ""),
    ("standard_conforming_strings", "on", "true"),
    ("server_version_num", "150000", ""),
    ("transaction_isolation", "read committed", ""),
    ("default_transaction_isolation", "read committed", ""),
    ("max_identifier_length", "63", ""),
    ("bytea_output", "hex", ""),
];
const REPORTED: usize = 8;

/// Settings that are remembered, and their defaults. Only the first does anything.
const FREE: [(&str, &str); 9] = [
    ("statement_timeout", "0"),
    ("application_name", ""),
    ("search_path", "public"),
    ("extra_float_digits", "1"),
    ("client_min_messages", "notice"),
    ("lock_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    ("row_security", "on"),
    ("jit", "off"),
];

#[derive(Clone)]
pub enum Command {
    Begin,
    Commit,
    Rollback,
    Savepoint(String),
    RollbackTo(String),
    /// With no value, it resets. The name `all` is every setting.
    Set(String, Option<String>),
    Show(String),
    Deallocate(String),
    Discard,
    /// It has this tag, and no effect.
    Nothing(&'static str),
}

impl Command {
    /// `None` for a statement that is the engine's.
    pub fn of(words: &[String]) -> Result<Option<Self>> {
        let all: Vec<&str> = words.iter().take(64).map(String::as_str).collect();
        let bare = |word: &str| word.trim_matches(['"', '\'']).to_owned();
        let name = |words: &[&str]| match words {
            ["time", "zone"] => "timezone".to_owned(),
            ["transaction", "isolation", "level"] => "transaction_isolation".to_owned(),
            words => bare(&words.concat()).to_lowercase(),
        };
        let set = |name: String, value: &[&str]| {
            Self::Set(
                name,
                (value != ["default"]).then(|| {
                    value
                        .iter()
                        .map(|own| bare(own))
                        .collect::<String>()
                        .replace(',', ", ")
                        .replace("  ", " ")
                }),
            )
        };
        Ok(Some(match all[..] {
            ["begin", ..] | ["start", "transaction", ..]
                if all.contains(&"serializable") || all.contains(&"repeatable") =>
            {
                return Err(refuse(
                    UNSUPPORTED,
                    "each statement reads its own snapshot, and commits by itself",
                )
                .help("use READ COMMITTED"));
            }
            ["begin", ..] | ["start", "transaction", ..] => Self::Begin,
            ["commit" | "end", ..] => Self::Commit,
            ["rollback", .., point] if all.contains(&"to") => Self::RollbackTo(bare(point)),
            ["rollback" | "abort", ..] => Self::Rollback,
            ["savepoint", point] => Self::Savepoint(bare(point)),
            ["release", ..] => Self::Nothing("RELEASE"),
            ["unlisten", ..] => Self::Nothing("UNLISTEN"),
            ["close", "all"] => Self::Nothing("CLOSE CURSOR ALL"),
            ["deallocate", .., statement] => Self::Deallocate(bare(statement)),
            ["discard", "all"] => Self::Discard,
            ["set" | "reset", "thence", ..] | ["show", "tables"] => return Ok(None),
            ["set", "transaction", ..] | ["set", "session", "characteristics", ..] => {
                Self::Nothing("SET")
            }
            ["set", "time", "zone", ref value @ ..]
            | ["set", "session" | "local", "time", "zone", ref value @ ..] => {
                set("timezone".to_owned(), value)
            }
            ["set", "names", ref value @ ..] => set("client_encoding".to_owned(), value),
            ["set", "session" | "local", own, "to" | "=", ref value @ ..]
            | ["set", own, "to" | "=", ref value @ ..] => set(name(&[own]), value),
            ["reset", ref own @ ..] => Self::Set(name(own), None),
            ["show", ref own @ ..] => Self::Show(name(own)),
            [
                "declare" | "fetch" | "prepare" | "execute" | "listen" | "update" | "delete"
                | "truncate" | "grant",
                ..,
            ] => {
                return Err(refuse(UNSUPPORTED, format!("there is no {}", all[0].to_uppercase()))
                    .help("results stream with no cursor, and INSERT OVERWRITE replaces rows"));
            }
            ["copy", ..]
                if all
                    .windows(2)
                    .any(|own| own == ["from", "stdin"] || own == ["to", "stdout"]) =>
            {
                return Err(refuse(UNSUPPORTED, "COPY does not go through this connection")
                    .help("POST rows to /v1/tables/NAME/rows, and save a query with psql --csv"));
            }
            _ => return Ok(None),
        }))
    }
}

#[derive(Clone)]
pub struct State {
    pub user: String,
    pub process: i32,
    is_read_only: bool,
    settings: BTreeMap<&'static str, String>,
    /// In a transaction: the writes that it has committed, and how many it had at each savepoint.
    pub block: Option<(u64, BTreeMap<String, u64>)>,
}

impl State {
    /// A setting at the start that cannot be had is passed over, as [`Self::report`] tells the client.
    pub fn new(user: &str, given: &BTreeMap<String, String>, client: &mut Client) -> Self {
        let mut state = Self {
            user: user.to_owned(),
            process: i32::from_ne_bytes(random()) & i32::MAX,
            is_read_only: client.role == Role::Read,
            settings: BTreeMap::new(),
            block: None,
        };
        let options =
            given.get("options").into_iter().flat_map(|own| own.split_whitespace()).filter_map(
                |own| own.trim_start_matches("-c").trim_start_matches('-').split_once('='),
            );
        for (name, value) in given.iter().map(|own| (&**own.0, &**own.1)).chain(options) {
            _ = state.set(&name.to_lowercase(), Some(value), client);
        }
        state
    }

    pub fn report(&self, wire: &mut Wire) {
        for name in FIXED[..REPORTED].iter().map(|own| own.0).chain(["application_name"]) {
            wire.put(Reply::ParameterStatus(ParameterStatus::new(
                name.to_owned(),
                self.show(name).unwrap_or_default(),
            )));
        }
    }

    pub fn show(&self, name: &str) -> Result<String> {
        let read_only = ("transaction_read_only", if self.is_read_only { "on" } else { "off" });
        let found = FIXED
            .iter()
            .map(|own| (own.0, own.1))
            .chain(FREE)
            .chain([read_only])
            .find(|own| own.0.eq_ignore_ascii_case(name));
        let (name, default) = found
            .ok_or_else(|| refuse(Code("42704", 400), format!("there is no setting {name}")))?;
        Ok(self.settings.get(name).map_or(default, String::as_str).to_owned())
    }

    fn set(&mut self, name: &str, value: Option<&str>, client: &mut Client) -> Result<()> {
        let Some(&(name, default)) = FREE.iter().find(|own| own.0 == name) else {
            let (now, spellings) = (
                self.show(name)?,
                FIXED.iter().find(|own| own.0.eq_ignore_ascii_case(name)).map_or("", |own| own.2),
            );
            let is_same = value.is_none_or(|value| {
                spellings.split('|').chain([&*now]).any(|own| own.eq_ignore_ascii_case(value))
            });
            return is_same
                .then_some(())
                .ok_or_else(|| refuse(UNSUPPORTED, format!("{name} is always {now}")));
        };
        let value = value.unwrap_or(default);
        if name == FREE[0].0 {
            let limit = value
                .parse()
                .map(Duration::from_millis)
                .or_else(|_| thence_live::duration(&value.replace(' ', "").replace("min", "m")));
            let limit = limit.map_err(|help| {
                refuse(BAD_SETTING, format!("{name} cannot be '{value}'")).help(help)
            })?;
            client.timeout = client
                .server
                .settings
                .timeout
                .into_iter()
                .chain(Some(limit).filter(|own| !own.is_zero()))
                .min();
        }
        self.settings.insert(name, value.to_owned());
        Ok(())
    }

    /// Returns its tag.
    pub fn run(&mut self, command: &Command, client: &mut Client) -> Result<&'static str> {
        let undo = |writes: u64| {
            let refusal = || {
                refuse(
                    UNSUPPORTED,
                    format!("cannot roll back {writes} statement(s): each has committed by itself"),
                )
                .help("INSERT OVERWRITE replaces rows")
            };
            (writes == 0).then_some("ROLLBACK").ok_or_else(refusal)
        };
        let tag = match command {
            Command::Begin => {
                self.block.get_or_insert_default();
                "BEGIN"
            }
            Command::Commit => {
                self.block = None;
                "COMMIT"
            }
            Command::Rollback => undo(self.block.take().map_or(0, |own| own.0))?,
            Command::RollbackTo(point) => undo(
                self.block
                    .as_ref()
                    .map_or(0, |(writes, points)| writes - points.get(point).unwrap_or(&0)),
            )?,
            Command::Savepoint(point) => {
                self.block
                    .iter_mut()
                    .for_each(|(writes, points)| _ = points.insert(point.clone(), *writes));
                "SAVEPOINT"
            }
            Command::Set(name, Some(value)) => {
                self.set(name, Some(value), client).map(|()| "SET")?
            }
            Command::Set(name, None) if name != "all" => {
                self.set(name, None, client).map(|()| "RESET")?
            }
            Command::Set(..) => {
                FREE.iter().try_for_each(|own| self.set(own.0, None, client)).map(|()| "RESET")?
            }
            Command::Discard => {
                (*client, self.settings) =
                    (Client::new(client.server.clone(), client.role), BTreeMap::new());
                "DISCARD ALL"
            }
            Command::Show(_) => "SHOW",
            Command::Deallocate(name) => {
                if name == "all" {
                    "DEALLOCATE ALL"
                } else {
                    "DEALLOCATE"
                }
            }
            Command::Nothing(tag) => tag,
        };
        Ok(tag)
    }
}
