//! Handles one client's messages, in the simple query protocol and the extended one.

mod copying;
mod cursors;
mod portals;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use arrow::compute::concat_batches;
use pgwire::messages::data::{NoData, ParameterDescription};
use pgwire::messages::extendedquery::{Bind, BindComplete, CloseComplete, Parse, ParseComplete};
use pgwire::messages::response::{EmptyQueryResponse, ReadyForQuery, TransactionStatus};
use pgwire::messages::startup::ParameterStatus;
use pgwire::messages::{PgWireBackendMessage as Reply, PgWireFrontendMessage as Message};
use thence_engine::tables::Phase;
use thence_error::{Error, ErrorKind, Result};

use self::cursors::{Cursor, no_cursor};
use self::portals::Portal;
use super::commands::{SessionCommand, SessionState, TIME_ZONE};
use super::lookups::LookupCache;
use super::prepared::PreparedStatement;
use super::values::{DataRows, Formats};
use super::wire::{Wire, fatal};
use super::{CurrentTicket, parameters, values};
use crate::codes::{Code, PROTOCOL, SHUTDOWN, SYNTAX, TOO_LARGE, code, refuse, shutting_down};
use crate::running::{ClientSession, ResultSender};
use crate::tickets::StatementIntent;

/// The limits on one connection's prepared statements and portals. Each portal may have a thread.
const MAX_STATEMENTS: usize = 10_000;
const MAX_PORTALS: usize = 16;

struct NamedStatement {
    /// `None` for an empty query.
    prepared: Option<Arc<PreparedStatement>>,
    types: Vec<u32>,
    /// The types of the result's columns, as last described to the client.
    told: Option<Vec<u32>>,
    lookup: LookupCache,
}

pub struct Connection<'w> {
    wire: &'w mut Wire,
    client: ClientSession,
    state: SessionState,
    current: CurrentTicket,
    statements: BTreeMap<String, NamedStatement>,
    portals: BTreeMap<String, Portal>,
    cursors: BTreeMap<String, Cursor>,
    /// The time zone of which the client was last told.
    reported_zone: Option<thence_kernels::Zone>,
    /// The statement being processed, in which an error's position is reported.
    latest: Option<Arc<PreparedStatement>>,
}

fn no_statement(name: &str) -> Error {
    refuse(Code("26000", 400), format!("prepared statement \"{name}\" does not exist"))
}

fn too_many(what: &str, limit: usize) -> Error {
    refuse(TOO_LARGE, format!("a connection has at most {limit} {what}")).help("close some")
}

impl<'w> Connection<'w> {
    pub fn new(
        wire: &'w mut Wire,
        client: ClientSession,
        state: SessionState,
        current: CurrentTicket,
    ) -> Self {
        Self {
            reported_zone: state.zone(),
            cursors: BTreeMap::new(),
            wire,
            client,
            state,
            current,
            statements: BTreeMap::new(),
            portals: BTreeMap::new(),
            latest: None,
        }
    }

    pub async fn run(mut self) -> Result<()> {
        // After an error in the extended protocol, messages are skipped until the next Sync.
        let server = self.client.server.clone();
        let mut is_idle = true;
        let mut has_failed = false;
        self.ready().await?;
        loop {
            let message = tokio::select! {
                biased;
                () = server.context.draining.wait(), if is_idle && self.portals.is_empty() => return Err(fatal(SHUTDOWN, shutting_down().to_string())),
                message = self.wire.read() => message?,
            };
            is_idle = matches!(message, Message::Sync(_))
                || (matches!(message, Message::Query(_)) && !has_failed);
            self.latest = None;
            let result = match message {
                Message::Terminate(_) => return Ok(()),
                Message::Sync(_) => Ok(()),
                _ if has_failed => continue,
                Message::Query(query) => self.simple(&query.query).await,
                Message::Parse(parse) => self.parse(parse),
                Message::Bind(bind) => {
                    self.infer_types(&bind).await;
                    self.bind(bind)
                }
                Message::Describe(describe) if describe.target_type == b'S' => {
                    self.describe(&describe.name.unwrap_or_default()).await
                }
                Message::Describe(describe) => self.with_portal(describe.name, None).await,
                Message::Execute(execute) => {
                    self.with_portal(
                        execute.name,
                        Some(
                            usize::try_from(execute.max_rows)
                                .ok()
                                .filter(|max_rows| *max_rows > 0)
                                .unwrap_or(usize::MAX),
                        ),
                    )
                    .await
                }
                Message::Close(close) => {
                    let name = close.name.unwrap_or_default();
                    if close.target_type == b'S' {
                        _ = self.statements.remove(&name)
                    } else {
                        _ = self.portals.remove(&name)
                    }
                    self.wire.put(Reply::CloseComplete(CloseComplete::new()));
                    Ok(())
                }
                Message::Flush(_) => self.wire.flush().await,
                Message::CopyData(_) | Message::CopyDone(_) | Message::CopyFail(_) => Ok(()),
                _ => Err(fatal(PROTOCOL, "this message is out of place")),
            };
            has_failed = result.is_err() && !is_idle;
            match result {
                Err(error) if error.kind == ErrorKind::ClosedPipe => return Err(error),
                Err(error) => {
                    tracing::trace!(process = self.state.process, sqlstate = %code(&error).sqlstate(), "Postgres command failed");
                    self.client.catalog.transaction().iter().for_each(|open| open.fail());
                    self.wire.error(
                        &error,
                        self.latest.as_ref().and_then(|prepared| prepared.position(&error)),
                    );
                    self.wire.flush().await?;
                }
                Ok(()) => self.wire.put_bytes(&[]).await?,
            }
            if is_idle {
                self.ready().await?;
            }
        }
    }

    async fn ready(&mut self) -> Result<()> {
        let status = match self.client.catalog.transaction().map(|open| open.phase()) {
            None | Some(Phase::Ended) => TransactionStatus::Idle,
            Some(Phase::Open) => TransactionStatus::Transaction,
            Some(Phase::Failed) => TransactionStatus::Error,
        };
        let is_in_block = !matches!(status, TransactionStatus::Idle);
        self.portals.retain(|_, portal| is_in_block && !portal.has_ended);
        if std::mem::replace(&mut self.reported_zone, self.state.zone()) != self.state.zone() {
            let status = ParameterStatus::new(TIME_ZONE.to_owned(), self.state.show(TIME_ZONE)?);
            self.wire.put(Reply::ParameterStatus(status));
        }
        self.wire.put(Reply::ReadyForQuery(ReadyForQuery::new(status)));
        self.wire.flush().await
    }

    /// Runs a simple query. None of its statements runs unless all have parsed.
    async fn simple(&mut self, text: &str) -> Result<()> {
        let mut statements = Vec::new();
        for prepared in PreparedStatement::all(text)? {
            self.latest = Some(prepared.clone());
            statements
                .push((prepared.bind(Vec::new(), &self.state, &self.client.catalog)?, prepared));
        }
        if statements.is_empty() {
            self.wire.put(Reply::EmptyQueryResponse(EmptyQueryResponse::new()));
        }
        for (bound, prepared) in statements {
            self.latest = Some(prepared.clone());
            let bound = if prepared.depends_on_session() {
                prepared.bind(Vec::new(), &self.state, &self.client.catalog)?
            } else {
                bound
            };
            let is_binary =
                self.fetched_cursor(&prepared)?.is_some_and(|cursor| cursor.declaration.is_binary);
            let formats = Formats::new(vec![is_binary.into()], self.state.zone())?;
            let mut portal =
                Portal { prepared: Some(prepared), bound, formats, ..Portal::default() };
            if let Some(schema) = self.columns(&mut portal).await? {
                self.wire.put(values::description(&schema, &portal.formats)?);
            }
            self.execute(&mut portal, usize::MAX).await?;
        }
        Ok(())
    }

    fn parse(&mut self, Parse { name, query, type_oids: mut types, .. }: Parse) -> Result<()> {
        let name = name.unwrap_or_default();
        let mut statements = PreparedStatement::all(&query)?;
        let count = statements.first().map_or(0, |prepared| prepared.parameters()).max(types.len());
        if statements.len() > 1 {
            return Err(refuse(SYNTAX, "a prepared statement is one statement")
                .help("send them one by one, or with no parameters"));
        } else if !name.is_empty() && self.statements.contains_key(&name) {
            return Err(refuse(
                Code("42P05", 400),
                format!("prepared statement \"{name}\" exists already"),
            ));
        } else if self.statements.len() >= MAX_STATEMENTS && !self.statements.contains_key(&name) {
            return Err(too_many("prepared statements", MAX_STATEMENTS));
        } else if count > u16::MAX.into() {
            return Err(refuse(
                TOO_LARGE,
                format!("a statement has at most {} parameters", u16::MAX),
            ));
        }
        types.resize(count, 0);
        types
            .iter_mut()
            .filter(|oid| **oid == postgres_types::Type::UNKNOWN.oid())
            .for_each(|oid| *oid = 0);
        self.statements.insert(
            name,
            NamedStatement {
                prepared: statements.pop(),
                types,
                told: None,
                lookup: LookupCache::default(),
            },
        );
        self.wire.put(Reply::ParseComplete(ParseComplete::new()));
        Ok(())
    }

    /// Infers the type of each untyped parameter that is an array, or that looks like a time with
    /// a UTC offset. The type that its context needs decides whether the offset counts.
    async fn infer_types(&mut self, bind: &Bind) {
        let name = bind.statement_name.as_deref().unwrap_or_default();
        let Some(NamedStatement { prepared: Some(prepared), types, .. }) =
            self.statements.get_mut(name)
        else {
            return;
        };
        let arrays = &prepared.array_parameters;
        let is_open = |(index, (oid, value)): (usize, (&u32, &Option<bytes::Bytes>))| {
            let text = value.as_deref().and_then(|bytes| std::str::from_utf8(bytes).ok());
            *oid == 0
                && (arrays.contains(&index) || text.and_then(parameters::before_offset).is_some())
        };
        let open: Vec<bool> = types.iter().zip(&bind.parameters).enumerate().map(is_open).collect();
        if !open.contains(&true) {
            return;
        }
        let prepared = prepared.clone();
        let state = self.state.clone();
        let given = types.clone();
        let work = move |mut session, _: ResultSender<(), _>| {
            prepared.describe(&mut session, &state, &given)
        };
        // If the statement cannot be planned, running it will say why.
        if let Ok((inferred, _)) =
            async { self.client.start(StatementIntent::Read, work).await?.end().await }.await
        {
            (0..open.len())
                .filter(|index| open[*index])
                .for_each(|index| types[index] = inferred[index]);
        }
    }

    fn bind(&mut self, bind: Bind) -> Result<()> {
        let name = bind.portal_name.unwrap_or_default();
        let statement = bind.statement_name.unwrap_or_default();
        let NamedStatement { prepared, types, lookup, .. } =
            self.statements.get_mut(&statement).ok_or_else(|| no_statement(&statement))?;
        self.portals.retain(|portal_name, portal| *portal_name != name && !portal.has_ended);
        if bind.parameters.len() != types.len() {
            return Err(refuse(
                PROTOCOL,
                format!(
                    "the statement has {} parameter(s), and {} were given",
                    types.len(),
                    bind.parameters.len()
                ),
            ));
        } else if self.portals.len() >= MAX_PORTALS {
            return Err(too_many("open portals", MAX_PORTALS));
        }
        let given = Formats::new(bind.parameter_format_codes, None)?;
        given.check_count(types.len())?;
        let values = (0..types.len())
            .map(|index| {
                parameters::read(types[index], bind.parameters[index].as_deref(), given.of(index))
            })
            .collect::<Result<Vec<_>>>()?;
        self.latest = prepared.clone();
        let formats = Formats::new(bind.result_column_format_codes, self.state.zone())?;
        let mut portal =
            Portal { statement, prepared: prepared.clone(), formats, ..Portal::default() };
        let started = Instant::now();
        if let Some((schema, batches)) = lookup.run(&values, &self.client.catalog) {
            portal.formats.check_count(schema.fields().len())?;
            let rows = batches
                .first()
                .map(|first| concat_batches(first.schema_ref(), &batches))
                .transpose()?;
            portal.rows =
                rows.map_or(Ok(DataRows::default()), |rows| DataRows::of(&rows, &portal.formats))?;
            portal.schema = Some(schema);
            portal.is_looked_up = true;
            self.client.server.context.metrics.lookup(started.elapsed());
        } else if let Some(prepared) = prepared {
            portal.compiles_with = lookup.is_due().then(|| values.clone());
            portal.bound = prepared.bind(values, &self.state, &self.client.catalog)?;
        }
        self.portals.insert(name, portal);
        self.wire.put(Reply::BindComplete(BindComplete::new()));
        Ok(())
    }

    /// Returns the cursor whose rows a statement sends, if it is a `FETCH`.
    fn fetched_cursor(&self, prepared: &PreparedStatement) -> Result<Option<&Cursor>> {
        match &prepared.command {
            Some(SessionCommand::Fetch(fetch)) if fetch.sends_rows => {
                self.cursors.get(&fetch.cursor).map(Some).ok_or_else(|| no_cursor(&fetch.cursor))
            }
            _ => Ok(None),
        }
    }

    async fn describe(&mut self, name: &str) -> Result<()> {
        let prepared = self.statements.get(name).and_then(|statement| statement.prepared.as_ref());
        let cursor = prepared.and_then(|prepared| self.fetched_cursor(prepared).ok()?);
        let fetched = cursor.map(|cursor| cursor.schema.clone());
        let statement = self.statements.get_mut(name).ok_or_else(|| no_statement(name))?;
        let state = self.state.clone();
        let given = statement.types.clone();
        let mut schema = None;
        if let Some(prepared) = statement.prepared.clone() {
            self.latest = Some(prepared.clone());
            let work = move |mut session, _: ResultSender<(), _>| {
                prepared.describe(&mut session, &state, &given)
            };
            (statement.types, schema) =
                self.client.start(StatementIntent::Read, work).await?.end().await?;
        }
        let schema = schema.or(fetched);
        statement.told = schema.as_ref().map(values::oids);
        self.wire
            .put(Reply::ParameterDescription(ParameterDescription::new(statement.types.clone())));
        self.wire.put(schema.map_or(Ok(Reply::NoData(NoData::new())), |schema| {
            values::description(&schema, &Formats::default())
        })?);
        Ok(())
    }
}
