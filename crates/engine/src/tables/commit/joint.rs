//! The commit of several tables, or of the catalog, as a [`JointCommit`].

use thence_error::Result;
use thence_store::{Change, Decision, JointCommit, Manifest};

use super::validation::crowded;
use super::{Commit, TableChange};

/// The grace period, in milliseconds, of a table that is too damaged to give its own.
const USUAL_GRACE: i64 = 3_600_000;

/// A joint commit whose tables have their intents, and whose reads have been checked.
pub(super) struct Intended<'c> {
    joint: JointCommit<'c>,
    /// The least catalog sequence among the reads that were not checked.
    precedes: Option<u64>,
}

impl<'c> Commit<'c> {
    /// Takes the steps before the catalog is asked, so nothing is committed if it fails. Returns
    /// `None` if there is nothing to commit after all.
    pub(super) fn intend(&self, changes: &[TableChange<'_>]) -> Result<Option<Intended<'c>>> {
        let mut joint = JointCommit::begin(self.store)?;
        for planned in changes {
            let holds = |latest: &Manifest, change: &Change| self.holds(planned, latest, change);
            let (change, rows) = planned.change.clone();
            if !joint.intend(&planned.staged.table, change, rows, holds)? {
                return Ok(None);
            }
        }
        let mut unchecked = Vec::new();
        for table in self.sources() {
            let latest = joint.look_at(&table)?.ok_or_else(crowded)?;
            unchecked.extend(self.check_reads(&table, &latest)?);
        }
        Ok(Some(Intended { joint, precedes: unchecked.into_iter().min() }))
    }

    /// Asks the catalog to commit, and returns whether it did.
    pub(super) fn decide(&self, intended: Intended<'c>) -> Result<bool> {
        let Intended { joint, precedes } = intended;
        let grace = |folder: &str| {
            let snapshot = self
                .maintenance(&self.store.table(folder))
                .and_then(|maintenance| maintenance.snapshot());
            snapshot.map_or(USUAL_GRACE, |snapshot| snapshot.layout().settings.grace)
        };
        match joint.decide(|catalog| self.entries(catalog, precedes), grace)? {
            Decision::Committed => Ok(true),
            Decision::Withdrawn => Ok(false),
            Decision::Overtaken => Err(crowded()),
        }
    }
}
