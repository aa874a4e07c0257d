//! The tables that a statement sees and that are stored nowhere as such: those that its transaction
//! has written to, and the system tables.

use std::sync::Arc;

use thence_error::Result;
use thence_files::input::Frame;
use thence_plan::snapshot::Snapshot;
use thence_store::{Drafts, Table};

use super::maintenance::Maintenance;
use super::system::system_table;
use crate::environment::{ComputedTables, Environment};
use crate::transaction::Transaction;

pub(crate) struct Computed;

impl ComputedTables for Computed {
    fn in_transaction(
        &self,
        table: Arc<Table>,
        transaction: &Transaction,
        environment: &Environment,
    ) -> Result<Snapshot> {
        let committed = table.snapshot()?;
        let staged = transaction.staged(&table);
        let defined =
            staged.as_ref().map_or(committed.clone(), |staged| staged.defined(committed.clone()));
        let mut snapshot =
            environment.stored()?.snapshot(table.clone(), defined, &environment.binding())?;
        let recorder = transaction.recorder(
            snapshot.with(committed.clone()),
            environment.catalog.sequence,
            environment.catalog.definitions.foreign.keys().cloned().collect(),
        );
        if let Some(staged) = staged {
            let maintenance = Maintenance::new(table.clone(), environment)?;
            let drafts = Drafts::new(&table);
            snapshot.manifest = staged.view(&committed, &maintenance, &drafts, &snapshot)?;
            transaction.adopt(drafts)?;
        }
        snapshot.recorder = recorder.map(|recorder| Arc::new(recorder) as _);
        Ok(snapshot)
    }

    fn system(&self, name: &str, environment: &Environment) -> Result<(Frame, Vec<String>)> {
        system_table(name, environment)
    }
}
