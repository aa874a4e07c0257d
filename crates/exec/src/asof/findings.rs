//! Acts on what an as-of join finds in its rows: refuses known times that may be dates, and tells of
//! ties.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use thence_error::{Error, ErrorKind, Message, Result};
use thence_join::{Midnights, Timing};
use thence_plan::logical;
use thence_runtime::{Pool, then};

use super::AsOfColumns;
use crate::Node;
use crate::context::ScanContext;
use crate::node::{Batches, Operator};

/// How much of the right side a join has read by the time that it matches a left row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Coverage {
    /// In a batch query it depends on the strategy, so [`AsOfWatch`] decides when to check.
    Batch,
    /// A stream is joined to a static table.
    Whole,
    /// Both sides are streams, so the rows so far must do.
    SoFar,
}

/// When a join's midnights are checked, and how the refusal is worded.
#[derive(Clone)]
pub struct MidnightCheck {
    coverage: Coverage,
    /// The names of the known time and the left time, as the query has them.
    names: [String; 2],
}

impl MidnightCheck {
    pub fn new(join: &logical::AsOf, coverage: Coverage) -> Self {
        let names = [&join.known, join.written_at()].map(|time| time.schema_name().to_string());
        Self { coverage, names }
    }

    /// Fails if a stream's known times are ambiguous midnights. A stream has no end to wait for, so
    /// it is checked as left rows are matched.
    pub fn check_stream(&self, midnights: &Midnights) -> Result<()> {
        let is_due = match self.coverage {
            Coverage::Batch => false,
            Coverage::Whole => true,
            // Any stream that starts at midnight has only midnights at first.
            Coverage::SoFar => !midnights.is_settled() && midnights.spans_days(),
        };
        if is_due && midnights.is_ambiguous() { Err(self.refusal()) } else { Ok(()) }
    }

    fn refusal(&self) -> Error {
        let [known, at] = self.names.each_ref().map(|name| thence_functions::tidy(name));
        Error::new(ErrorKind::Usage, Midnights::complaint(&known, &at)).help(format!(
            "if they are dates, compare with {known} + INTERVAL '1 day', or declare delay = '1d'; \
             if the rows were known at midnight, compare with {known} + INTERVAL '0 hours', or declare delay = '0s'"
        ))
    }
}

/// Reads all the known times of a join's right side, and feeds them to the [`Midnights`].
pub type KnownTimeScan = Box<dyn Fn(&Timing, &Midnights, &Arc<Pool>) -> Result<()> + Send + Sync>;

/// The operator above the as-of join of a batch query, which acts on the join's [findings](thence_join::Findings).
pub struct AsOfWatch {
    times: AsOfColumns,
    /// Set if an index lets the join read only some of its right rows.
    skipped: Option<KnownTimeScan>,
    /// Whether the rows that the join did read were all midnights, so that the rest must be seen.
    needs_all_rows: AtomicBool,
}

impl AsOfWatch {
    pub fn above(join: Node, times: AsOfColumns, skipped: Option<KnownTimeScan>) -> Node {
        let outputs = join.outputs.clone();
        let size = join.size;
        let watch = Self { times, skipped, needs_all_rows: AtomicBool::new(false) };
        Node::new(String::new(), watch, vec![join], outputs).sized(size)
    }

    fn check(&self) -> Result<()> {
        let findings = &self.times.findings;
        if !findings.midnights.is_ambiguous() {
            return Ok(());
        } else if self.skipped.is_none() {
            return Err(self.times.midnight_check.refusal());
        }
        self.needs_all_rows.store(true, Ordering::Relaxed);
        Err(thence_error::Retry::OnlyMidnights.into())
    }
}

impl Operator for AsOfWatch {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let findings = &self.times.findings;
        if let Some(scan_known_times) = &self.skipped
            && self.needs_all_rows.swap(false, Ordering::Relaxed)
        {
            scan_known_times(
                &self.times.plan(thence_join::TickWidth::Wide)?.timing,
                &findings.midnights,
                &cx.query.pool,
            )?;
            if findings.midnights.is_ambiguous() {
                return Err(self.times.midnight_check.refusal());
            }
        }
        let batches = node.inputs[0].scan(cx)?;
        if findings.midnights.is_settled() {
            Ok(batches)
        } else if findings.is_merging() {
            let verdict = std::iter::once_with(|| self.check().err().map(Err));
            Ok(Box::new(batches.chain(verdict.flatten())))
        } else {
            Ok(then(batches, |batch| self.check().map(|()| batch)))
        }
    }

    fn notices(&self) -> Vec<Message> {
        let [known, _] = &self.times.midnight_check.names;
        let tie = self.times.findings.has_tie.load(Ordering::Relaxed).then(|| {
            format!(
                "the as-of join on {} had ties that only row order settled: right rows share a key \
                 and all their times, so add a key, or rank them with LATEST BY",
                thence_functions::tidy(known),
            )
        });
        tie.into_iter().map(Message::from).collect()
    }
}
