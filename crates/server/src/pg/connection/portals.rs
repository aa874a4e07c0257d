//! Portals: statements that have their parameters, and whose rows are sent as the client asks for them.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use pgwire::messages::PgWireBackendMessage as Reply;
use pgwire::messages::data::NoData;
use pgwire::messages::extendedquery::PortalSuspended;
use pgwire::messages::response::{CommandComplete, EmptyQueryResponse};
use thence_engine::{Catalog, Session};
use thence_error::Result;
use thence_exec::Outcome;
use thence_parser::Parameter;

use super::Connection;
use super::cursors::no_cursor;
use crate::codes::{Code, UNSUPPORTED, refuse};
use crate::pg::commands::SessionCommand;
use crate::pg::lookups::CompiledLookup;
use crate::pg::prepared::{BoundStatement, Destination, PreparedStatement};
use crate::pg::values::{self, DataRows, Formats};
use crate::running::{
    ResultPart, ResultSender, RunningStatement, StatementEvent, execute, intent_of,
};
use crate::tickets::StatementIntent;

pub(super) enum PortalItem {
    Columns(SchemaRef),
    Rows(DataRows),
}

#[derive(Default)]
pub(super) struct Portal {
    pub statement: String,
    pub prepared: Option<Arc<PreparedStatement>>,
    pub bound: Option<BoundStatement>,
    pub formats: Formats,
    pub running: Option<RunningStatement<PortalItem, (Outcome, Catalog)>>,
    pub schema: Option<SchemaRef>,
    /// The rows that have been encoded, and not yet sent.
    pub rows: DataRows,
    /// Whether those are all the rows, as a lookup has given them.
    pub is_looked_up: bool,
    /// The parameters, if the statement is to be compiled as a lookup once it has run.
    pub compiles_with: Option<Vec<Parameter>>,
    pub has_ended: bool,
}

impl Connection<'_> {
    /// Sends a portal's next `rows` rows, or describes the portal if `rows` is `None`. A portal
    /// that fails is dropped.
    pub(super) async fn with_portal(
        &mut self,
        name: Option<String>,
        rows: Option<usize>,
    ) -> Result<()> {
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

    pub(super) async fn columns(&mut self, portal: &mut Portal) -> Result<Option<SchemaRef>> {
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

    pub(super) async fn execute(&mut self, portal: &mut Portal, max_rows: usize) -> Result<()> {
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
