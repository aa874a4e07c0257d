//! Handles one client's messages, in the simple query protocol and the extended one.

mod copying;
mod cursors;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use pgwire::messages::data::{NoData, ParameterDescription};
use pgwire::messages::extendedquery::{
    Bind, BindComplete, CloseComplete, Parse, ParseComplete, PortalSuspended,
};
use pgwire::messages::response::{
    CommandComplete, EmptyQueryResponse, ReadyForQuery, TransactionStatus,
};
use pgwire::messages::startup::ParameterStatus;
use pgwire::messages::{PgWireBackendMessage as Reply, PgWireFrontendMessage as Message};
use thence_engine::tables::Phase;
use thence_engine::{Catalog, Session};
use thence_error::{Error, ErrorKind, Result};
use thence_exec::Outcome;
use thence_parser::Parameter;

use self::cursors::{Cursor, no_cursor};
use super::commands::{SessionCommand, SessionState, TIME_ZONE};
use super::lookups::{CompiledLookup, LookupCache};
use super::prepared::{BoundStatement, Destination, PreparedStatement};
use super::values::{DataRows, Formats};
use super::wire::{Wire, fatal};
use super::{CurrentTicket, parameters, values};
use crate::codes::{
    Code, PROTOCOL, SHUTDOWN, SYNTAX, TOO_LARGE, UNSUPPORTED, code, refuse, shutting_down,
};
use crate::running::{
    ClientSession, ResultPart, ResultSender, RunningStatement, StatementEvent, execute, intent_of,
};
use crate::tickets::StatementIntent;

/// The limits on one connection's prepared statements and portals. Each portal may have a thread.
const MAX_STATEMENTS: usize = 10_000;
const MAX_PORTALS: usize = 16;

enum PortalItem {
    Columns(SchemaRef),
    Rows(DataRows),
}

struct NamedStatement {
    /// `None` for an empty query.
    prepared: Option<Arc<PreparedStatement>>,
    types: Vec<u32>,
    /// The types of the result's columns, as last described to the client.
    told: Option<Vec<u32>>,
    lookup: LookupCache,
}

#[derive(Default)]
struct Portal {
    statement: String,
    prepared: Option<Arc<PreparedStatement>>,
    bound: Option<BoundStatement>,
    formats: Formats,
    running: Option<RunningStatement<PortalItem, (Outcome, Catalog)>>,
    schema: Option<SchemaRef>,
    /// The rows that have been encoded, and not yet sent.
    rows: DataRows,
    /// Whether those are all the rows, as a lookup has given them.
    is_looked_up: bool,
    /// The parameters, if the statement is to be compiled as a lookup once it has run.
    compiles_with: Option<Vec<Parameter>>,
    has_ended: bool,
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

    /// Sends a portal's next `rows` rows, or describes the portal if `rows` is `None`. A portal
    /// that fails is dropped.
    async fn with_portal(&mut self, name: Option<String>, rows: Option<usize>) -> Result<()> {
        let name = name.unwrap_or_default();
        if let (Some(cursor), None) = (self.cursors.get(&name), rows) {
            let formats = Formats::new(vec![cursor.declaration.is_binary.into()], None)?;
            self.wire.put(values::description(&cursor.schema, &formats)?);
            return Ok(());
        }
        let mut portal = self.portals.remove(&name).ok_or_else(|| {
            refuse(Code("34000", 400), format!("portal \"{name}\" does not exist"))
        })?;
        self.latest = portal.prepared.clone();
        let schema = self.columns(&mut portal).await?;
        let types = schema.as_ref().map(values::oids);
        let told = self.statements.get_mut(&portal.statement).map(|statement| &mut statement.told);
        match rows {
            None => {
                told.into_iter().for_each(|told| told.clone_from(&types));
                self.wire.put(schema.map_or(Ok(Reply::NoData(NoData::new())), |schema| {
                    values::description(&schema, &portal.formats)
                })?);
            }
            // Drivers recognize this exact message, and prepare the statement again.
            Some(_) if told.is_some_and(|told| told.is_some() && *told != types) => {
                return Err(refuse(UNSUPPORTED, "cached plan must not change result type"));
            }
            Some(rows) => self.execute(&mut portal, rows).await?,
        }
        self.portals.insert(name, portal);
        Ok(())
    }

    /// Returns the next event of a portal's statement. The first call starts the statement.
    async fn next(
        &mut self,
        portal: &mut Portal,
        bound: &BoundStatement,
    ) -> Result<StatementEvent<PortalItem, (Outcome, Catalog)>> {
        let running = match &mut portal.running {
            Some(running) => running,
            slot => {
                let server = self.client.server.clone();
                let state = self.state.clone();
                let formats = portal.formats.clone();
                let shared = bound.clone();
                let work = move |mut session, sender: ResultSender<_, _>| {
                    let send = move |piece| match piece {
                        ResultPart::Columns(schema) => sender.send(PortalItem::Columns(schema)),
                        ResultPart::Rows(batch) => {
                            sender.send(PortalItem::Rows(DataRows::of(&batch, &formats)?))
                        }
                    };
                    let outcome = shared.within(&mut session, &state, |session, statement| {
                        execute(&server, session, statement, send)
                    })?;
                    Ok((outcome, session.catalog))
                };
                let intent = intent_of(&self.client.catalog, [&*bound.statement]);
                self.client.catalog.transaction().map_or(Ok(()), |open| open.check_open())?;
                if intent == StatementIntent::Write {
                    self.state.check_writable()?;
                }
                slot.insert(self.client.start(intent, work).await?)
            }
        };
        self.next_event(running).await
    }

    /// Compiles a portal's statement as a lookup for its later runs, if that is due and it is one.
    async fn compile_lookup(&mut self, portal: &mut Portal, bound: &BoundStatement) -> Option<()> {
        let values = portal.compiles_with.take()?;
        let schema = portal.schema.clone()?;
        let order = portal.prepared.as_ref()?.parameter_order()?;
        let statement = bound.statement.clone();
        let work = move |session: Session, _: ResultSender<(), _>| {
            let lookup = session.prepare_lookup(&statement);
            Ok(lookup.and_then(|lookup| CompiledLookup::new(lookup, order, &values, schema)))
        };
        let compiled =
            self.client.start(StatementIntent::Read, work).await.ok()?.end().await.ok()?;
        // The name may have been given to another statement since the portal was bound.
        let named = self.statements.get_mut(&portal.statement)?;
        Arc::ptr_eq(named.prepared.as_ref()?, portal.prepared.as_ref()?)
            .then(|| named.lookup.set(compiled))
    }

    async fn columns(&mut self, portal: &mut Portal) -> Result<Option<SchemaRef>> {
        let Some(prepared) =
            portal.prepared.as_ref().filter(|prepared| prepared.destination.is_none())
        else {
            return Ok(None);
        };
        if let Some(cursor) = self.fetched_cursor(prepared)? {
            portal.formats.check_count(cursor.schema.fields().len())?;
            portal.schema = Some(cursor.schema.clone());
        } else if let Some(bound) =
            portal.bound.clone().filter(|bound| bound.gives_rows() && portal.schema.is_none())
            && let StatementEvent::Item(PortalItem::Columns(schema)) =
                self.next(portal, &bound).await?
        {
            portal.formats.check_count(schema.fields().len())?;
            portal.schema = Some(schema);
        }
        Ok(portal.schema.clone())
    }

    /// Runs a `COPY`, a `DECLARE` or a `FETCH`, and returns its tag. `None` for any other statement.
    async fn transfer(
        &mut self,
        prepared: &PreparedStatement,
        portal: &Portal,
    ) -> Result<Option<String>> {
        Ok(Some(match (&prepared.command, &prepared.destination, &portal.bound) {
            _ if portal.has_ended => return Ok(None),
            (Some(SessionCommand::CopyIn(copy)), ..) => {
                format!("COPY {}", self.copy_in(copy).await?)
            }
            (Some(SessionCommand::Fetch(fetch)), ..) => {
                let verb = if fetch.sends_rows { "FETCH" } else { "MOVE" };
                format!("{verb} {}", self.fetch(fetch, &portal.formats).await?)
            }
            (_, Some(Destination::Copy(format)), Some(query)) => {
                format!("COPY {}", self.copy_out(format, query.clone()).await?)
            }
            (_, Some(Destination::Cursor(cursor)), Some(query)) => {
                self.declare(cursor, query.clone()).await.map(|()| "DECLARE CURSOR".to_owned())?
            }
            _ => return Ok(None),
        }))
    }

    async fn execute(&mut self, portal: &mut Portal, max_rows: usize) -> Result<()> {
        let mut sent = 0;
        let Some(prepared) = portal.prepared.clone() else {
            self.wire.put(Reply::EmptyQueryResponse(EmptyQueryResponse::new()));
            return Ok(());
        };
        let tag = loop {
            if let Some(tag) = self.transfer(&prepared, portal).await? {
                break tag;
            }
            let (count, bytes) = portal.rows.take(max_rows - sent);
            self.wire.put_bytes(bytes).await?;
            sent += count;
            if sent == max_rows {
                self.wire.put(Reply::PortalSuspended(PortalSuspended::new()));
                return Ok(());
            } else if portal.is_looked_up {
                break prepared.tag(Some(sent as u64), true);
            }
            let Some(bound) = portal.bound.clone().filter(|_| !portal.has_ended) else {
                match &prepared.command {
                    Some(SessionCommand::Control(control)) => {
                        let ended = self.state.control(control, &mut self.client).await;
                        let tag = ended.as_ref().map_or("", |(tag, _)| tag);
                        if !self.client.catalog.in_transaction() {
                            self.cursors.retain(|_, cursor| {
                                cursor.is_committed |=
                                    cursor.declaration.is_held && tag == "COMMIT";
                                cursor.is_committed
                            });
                        }
                        let (tag, notices) = ended?;
                        notices.iter().for_each(|notice| self.wire.notice(notice));
                        break tag.to_owned();
                    }
                    Some(SessionCommand::Deallocate(name)) => self
                        .statements
                        .retain(|statement_name, _| statement_name != name && name != "all"),
                    Some(SessionCommand::Discard) => {
                        self.statements.clear();
                        self.cursors.clear();
                    }
                    Some(SessionCommand::Close(None)) => self.cursors.clear(),
                    Some(SessionCommand::Close(Some(name))) => {
                        self.cursors.remove(name).ok_or_else(|| no_cursor(name))?;
                    }
                    _ => {}
                }
                break prepared
                    .command
                    .as_ref()
                    .map_or(Ok(prepared.tag(None, portal.schema.is_some())), |command| {
                        self.state.run(command, &mut self.client).map(str::to_owned)
                    })?;
            };
            match self.next(portal, &bound).await? {
                StatementEvent::Item(PortalItem::Rows(rows)) => portal.rows = rows,
                StatementEvent::Item(PortalItem::Columns(_)) => {}
                StatementEvent::End((outcome, catalog)) => {
                    if bound.statement.may_change_session() {
                        self.client.catalog = catalog;
                    }
                    outcome.notices.iter().for_each(|notice| self.wire.notice(notice));
                    if outcome.notices.is_empty() {
                        self.compile_lookup(portal, &bound).await;
                    }
                    break prepared.tag(
                        if bound.gives_rows() { Some(sent as u64) } else { outcome.rows },
                        bound.gives_rows(),
                    );
                }
            }
        };
        portal.has_ended = true;
        portal.running = None;
        tracing::trace!(process = self.state.process, %tag, "Postgres command");
        self.wire.put(Reply::CommandComplete(CommandComplete::new(tag)));
        Ok(())
    }
}
