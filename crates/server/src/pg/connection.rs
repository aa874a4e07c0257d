//! One client's messages, in the simple protocol and the extended one.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use pgwire::messages::data::{NoData, ParameterDescription};
use pgwire::messages::extendedquery::{
    Bind, BindComplete, CloseComplete, Parse, ParseComplete, PortalSuspended,
};
use pgwire::messages::response::{
    CommandComplete, EmptyQueryResponse, ReadyForQuery, TransactionStatus,
};
use pgwire::messages::{PgWireBackendMessage as Reply, PgWireFrontendMessage as Message};
use thence_files::{Error, ErrorKind, Result, lock};
use thence_sql::tables::Phase;
use thence_sql::{Catalog, Outcome};

use super::commands::{Command, State};
use super::prepared::{Bound, Prepared};
use super::values::{self, Formats, Rows};
use super::wire::{Wire, fatal};
use super::{Current, parameters};
use crate::codes::{Code, PROTOCOL, SHUTDOWN, SYNTAX, TOO_LARGE, UNSUPPORTED, refuse};
use crate::running::{Client, Event, Outlet, ResultPart, Running, execute};

/// What one connection may keep: prepared statements, and portals, each of which may have a thread.
const MAX_STATEMENTS: usize = 10_000;
const MAX_PORTALS: usize = 16;

enum Item {
    Columns(SchemaRef),
    Rows(Rows),
}

struct Statement {
    /// An empty query has none.
    prepared: Option<Arc<Prepared>>,
    types: Vec<u32>,
    /// The types of its columns, as the client last heard them.
    told: Option<Vec<u32>>,
}

#[derive(Default)]
struct Portal {
    statement: String,
    prepared: Option<Arc<Prepared>>,
    bound: Option<Bound>,
    formats: Formats,
    running: Option<Running<Item, (Outcome, Catalog)>>,
    schema: Option<SchemaRef>,
    /// Those that have been made and not sent.
    rows: Rows,
    has_ended: bool,
}

pub struct Connection<'w> {
    wire: &'w mut Wire,
    client: Client,
    state: State,
    current: Current,
    statements: BTreeMap<String, Statement>,
    portals: BTreeMap<String, Portal>,
    /// What an error would be in.
    latest: Option<Arc<Prepared>>,
}

fn no_statement(name: &str) -> Error {
    refuse(Code("26000", 400), format!("prepared statement \"{name}\" does not exist"))
}

fn too_many(what: &str, most: usize) -> Error {
    refuse(TOO_LARGE, format!("a connection has at most {most} {what}")).help("close some")
}

impl<'w> Connection<'w> {
    pub fn new(wire: &'w mut Wire, client: Client, state: State, current: Current) -> Self {
        Self {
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
        // After an error in the extended protocol, all is passed over until the next Sync.
        let server = self.client.server.clone();
        let mut is_idle = true;
        let mut has_failed = false;
        self.ready().await?;
        loop {
            let message = tokio::select! {
                biased;
                () = server.draining(), if is_idle && self.portals.is_empty() => return Err(fatal(SHUTDOWN, crate::shutting_down().message)),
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
                    self.find_times(&bind).await;
                    self.bind(bind)
                }
                Message::Describe(own) if own.target_type == b'S' => {
                    self.describe(&own.name.unwrap_or_default()).await
                }
                Message::Describe(own) => self.with_portal(own.name, None).await,
                Message::Execute(own) => {
                    self.with_portal(
                        own.name,
                        Some(
                            usize::try_from(own.max_rows)
                                .ok()
                                .filter(|own| *own > 0)
                                .unwrap_or(usize::MAX),
                        ),
                    )
                    .await
                }
                Message::Close(own) => {
                    let name = own.name.unwrap_or_default();
                    if own.target_type == b'S' {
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
                    self.client.catalog.transaction().iter().for_each(|open| open.fail());
                    self.wire
                        .error(&error, self.latest.as_ref().and_then(|own| own.position(&error)));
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
        self.portals.retain(|_, own| is_in_block && !own.has_ended);
        self.wire.put(Reply::ReadyForQuery(ReadyForQuery::new(status)));
        self.wire.flush().await
    }

    /// None runs unless all have parsed.
    async fn simple(&mut self, text: &str) -> Result<()> {
        let mut all = Vec::new();
        for prepared in Prepared::all(text)? {
            self.latest = Some(prepared.clone());
            all.push((prepared.bind(Vec::new(), &self.state, &self.client.catalog)?, prepared));
        }
        if all.is_empty() {
            self.wire.put(Reply::EmptyQueryResponse(EmptyQueryResponse::new()));
        }
        for (bound, prepared) in all {
            self.latest = Some(prepared.clone());
            let bound = if prepared.depends_on_session() {
                prepared.bind(Vec::new(), &self.state, &self.client.catalog)?
            } else {
                bound
            };
            let mut portal = Portal { prepared: Some(prepared), bound, ..Portal::default() };
            if let Some(schema) = self.columns(&mut portal).await? {
                self.wire.put(values::description(&schema, &portal.formats)?);
            }
            self.execute(&mut portal, usize::MAX).await?;
        }
        Ok(())
    }

    fn parse(&mut self, Parse { name, query, type_oids: mut types, .. }: Parse) -> Result<()> {
        let name = name.unwrap_or_default();
        let mut all = Prepared::all(&query)?;
        let count = all.first().map_or(0, |own| own.parameters()).max(types.len());
        if all.len() > 1 {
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
            .filter(|own| **own == postgres_types::Type::UNKNOWN.oid())
            .for_each(|own| *own = 0);
        self.statements.insert(name, Statement { prepared: all.pop(), types, told: None });
        self.wire.put(Reply::ParseComplete(ParseComplete::new()));
        Ok(())
    }

    /// An untyped value with an offset needs the type of where it stands, which says whether that counts.
    async fn find_times(&mut self, bind: &Bind) {
        let name = bind.statement_name.as_deref().unwrap_or_default();
        let Some(Statement { prepared: Some(prepared), types, .. }) = self.statements.get_mut(name)
        else {
            return;
        };
        let is_open = |(oid, value): (&u32, &Option<bytes::Bytes>)| {
            let text = value.as_deref().and_then(|own| std::str::from_utf8(own).ok());
            *oid == 0 && text.and_then(parameters::before_offset).is_some()
        };
        let open: Vec<bool> = types.iter().zip(&bind.parameters).map(is_open).collect();
        if !open.contains(&true) {
            return;
        }
        let prepared = prepared.clone();
        let state = self.state.clone();
        let given = types.clone();
        let work =
            move |mut session, _: Outlet<(), _>| prepared.describe(&mut session, &state, &given);
        // If it cannot be planned, running it will say why.
        if let Ok((found, _)) = async { self.client.start(false, work).await?.end().await }.await {
            (0..open.len()).filter(|own| open[*own]).for_each(|own| types[own] = found[own]);
        }
    }

    fn bind(&mut self, bind: Bind) -> Result<()> {
        let name = bind.portal_name.unwrap_or_default();
        let statement = bind.statement_name.unwrap_or_default();
        let Statement { prepared, types, .. } =
            self.statements.get(&statement).ok_or_else(|| no_statement(&statement))?;
        self.portals.retain(|own, portal| *own != name && !portal.has_ended);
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
        let given = Formats::new(bind.parameter_format_codes)?;
        given.check_count(types.len())?;
        let values = (0..types.len())
            .map(|place| {
                parameters::read(
                    types[place],
                    bind.parameters[place].as_deref(),
                    given.is_binary(place),
                )
            })
            .collect::<Result<_>>()?;
        self.latest = prepared.clone();
        let bound = prepared.as_ref().map_or(Ok(None), |prepared| {
            prepared.bind(values, &self.state, &self.client.catalog)
        })?;
        self.portals.insert(
            name,
            Portal {
                statement,
                prepared: prepared.clone(),
                bound,
                formats: Formats::new(bind.result_column_format_codes)?,
                ..Portal::default()
            },
        );
        self.wire.put(Reply::BindComplete(BindComplete::new()));
        Ok(())
    }

    async fn describe(&mut self, name: &str) -> Result<()> {
        let statement = self.statements.get_mut(name).ok_or_else(|| no_statement(name))?;
        let state = self.state.clone();
        let given = statement.types.clone();
        let mut schema = None;
        if let Some(prepared) = statement.prepared.clone() {
            self.latest = Some(prepared.clone());
            let work = move |mut session, _: Outlet<(), _>| {
                prepared.describe(&mut session, &state, &given)
            };
            (statement.types, schema) = self.client.start(false, work).await?.end().await?;
        }
        statement.told = schema.as_ref().map(values::oids);
        self.wire
            .put(Reply::ParameterDescription(ParameterDescription::new(statement.types.clone())));
        self.wire.put(schema.map_or(Ok(Reply::NoData(NoData::new())), |own| {
            values::description(&own, &Formats::default())
        })?);
        Ok(())
    }

    /// Sends a portal's next `rows`, or with none describes it. One that fails is gone.
    async fn with_portal(&mut self, name: Option<String>, rows: Option<usize>) -> Result<()> {
        let name = name.unwrap_or_default();
        let mut portal = self.portals.remove(&name).ok_or_else(|| {
            refuse(Code("34000", 400), format!("portal \"{name}\" does not exist"))
        })?;
        self.latest = portal.prepared.clone();
        let schema = self.columns(&mut portal).await?;
        let types = schema.as_ref().map(values::oids);
        let told = self.statements.get_mut(&portal.statement).map(|own| &mut own.told);
        match rows {
            None => {
                told.into_iter().for_each(|own| own.clone_from(&types));
                self.wire.put(schema.map_or(Ok(Reply::NoData(NoData::new())), |own| {
                    values::description(&own, &portal.formats)
                })?);
            }
            // Drivers know these words, and prepare the statement again.
            Some(_) if told.is_some_and(|own| own.is_some() && *own != types) => {
                return Err(refuse(UNSUPPORTED, "cached plan must not change result type"));
            }
            Some(rows) => self.execute(&mut portal, rows).await?,
        }
        self.portals.insert(name, portal);
        Ok(())
    }

    /// The next that a portal's statement gives. The first call starts it.
    async fn next(
        &mut self,
        portal: &mut Portal,
        bound: &Bound,
    ) -> Result<Event<Item, (Outcome, Catalog)>> {
        let running = match &mut portal.running {
            Some(running) => running,
            slot => {
                let server = self.client.server.clone();
                let state = self.state.clone();
                let formats = portal.formats.clone();
                let shared = bound.clone();
                let work = move |mut session, outlet: Outlet<_, _>| {
                    let send = move |piece| match piece {
                        ResultPart::Columns(schema) => outlet.send(Item::Columns(schema)),
                        ResultPart::Rows(batch) => {
                            outlet.send(Item::Rows(Rows::of(&batch, &formats)?))
                        }
                    };
                    let outcome = shared.within(&mut session, &state, |session, statement| {
                        execute(&server, session, statement, send)
                    })?;
                    Ok((outcome, session.catalog))
                };
                let writes = !bound.statement.only_reads(&self.client.catalog);
                self.client.catalog.transaction().map_or(Ok(()), |open| open.check_open())?;
                if writes {
                    self.state.check_writable()?;
                }
                slot.insert(self.client.start(writes, work).await?)
            }
        };
        *lock(&self.current) = Some(running.ticket.clone());
        tokio::select! {
            biased;
            event = running.next() => event,
            error = self.wire.closed() => Err(error),
        }
    }

    async fn columns(&mut self, portal: &mut Portal) -> Result<Option<SchemaRef>> {
        if let Some(bound) =
            portal.bound.clone().filter(|own| own.gives_rows() && portal.schema.is_none())
            && let Event::Item(Item::Columns(schema)) = self.next(portal, &bound).await?
        {
            portal.formats.check_count(schema.fields().len())?;
            portal.schema = Some(schema);
        }
        Ok(portal.schema.clone())
    }

    async fn execute(&mut self, portal: &mut Portal, most: usize) -> Result<()> {
        let (Some(prepared), mut sent) = (portal.prepared.clone(), 0) else {
            self.wire.put(Reply::EmptyQueryResponse(EmptyQueryResponse::new()));
            return Ok(());
        };
        let tag = loop {
            let Some(bound) = portal.bound.clone().filter(|_| !portal.has_ended) else {
                match &prepared.command {
                    Some(Command::Control(control)) => {
                        let (tag, notices) = self.state.control(control, &mut self.client).await?;
                        notices.iter().for_each(|notice| self.wire.notice(notice));
                        break tag.to_owned();
                    }
                    Some(Command::Deallocate(name)) => {
                        self.statements.retain(|own, _| own != name && name != "all")
                    }
                    Some(Command::Discard) => self.statements.clear(),
                    _ => {}
                }
                break prepared
                    .command
                    .as_ref()
                    .map_or(Ok(prepared.tag(None, portal.schema.is_some())), |own| {
                        self.state.run(own, &mut self.client).map(str::to_owned)
                    })?;
            };
            let (count, bytes) = portal.rows.take(most - sent);
            self.wire.put_bytes(bytes).await?;
            sent += count;
            if sent == most {
                self.wire.put(Reply::PortalSuspended(PortalSuspended::new()));
                return Ok(());
            }
            match self.next(portal, &bound).await? {
                Event::Item(Item::Rows(rows)) => portal.rows = rows,
                Event::Item(Item::Columns(_)) => {}
                Event::End((outcome, catalog)) => {
                    if bound.statement.defines() {
                        self.client.catalog = catalog;
                    }
                    outcome.notices.iter().for_each(|own| self.wire.notice(own));
                    break prepared.tag(
                        if bound.gives_rows() { Some(sent as u64) } else { outcome.rows },
                        bound.gives_rows(),
                    );
                }
            }
        };
        portal.has_ended = true;
        portal.running = None;
        self.wire.put(Reply::CommandComplete(CommandComplete::new(tag)));
        Ok(())
    }
}
