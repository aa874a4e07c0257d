//! Joins on keys, or on none. Rows follow the left side, a row's matches come in right order, and
//! unmatched right rows come last.
//!
//! A right side that fits in memory is one [`JoinTable`], and the left streams past it. Otherwise
//! both sides are [partitioned].
//!
//! Inequalities between the sides are served by [an index](ranges) of each key's rows.

mod partitioned;
mod ranges;
mod reduction;
mod table;
mod tournament;
mod versions;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use arrow::array::{BooleanArray, RecordBatch, UInt32Array, new_empty_array, new_null_array};
use arrow::datatypes::DataType;
use datafusion_expr::JoinType;
use thence_error::Result;
use thence_kernels::ranges::Wanted;
use thence_plan::logical::RowLimit;
use thence_runtime::{PairsTried, ready, then};

use self::reduction::Reduction;
use self::table::{JoinTable, weight};
use crate::batch::{BatchColumn, record};
use crate::context::{BatchSize, ScanContext, too_large};
use crate::expression::Expression;
use crate::keys::KeyColumns;
use crate::node::{Batches, Operator};
use crate::scan::BATCH_ROWS;
use crate::{Batch, Node, QueryContext};

pub use self::ranges::{BoundExprs, RangeCondition};
pub use self::versions::VersionRanking;

/// Matching pairs, as left row indices and right row indices. The left ones ascend, and the matches
/// of one left row are in right order.
type Pairs = (Vec<u32>, Vec<u32>);

/// The hash join operator. It builds on the right side and probes with the left.
pub struct Join {
    pub kind: JoinType,
    pub keys: [KeyColumns; 2],
    /// How many columns each side has, before those computed for the join.
    pub widths: [usize; 2],
    /// The condition beyond the keys, over the left columns followed by the right.
    pub condition: Option<Expression>,
    /// The same condition in parts, if it has bounds.
    pub ranges: Option<RangeCondition>,
    /// Which of its matches each left row keeps, if not all.
    pub limit: Option<RowLimit>,
    /// What to tell the user of a join that goes through more pairs than its query needs.
    pub why_pairs: OnceLock<String>,
    /// For an as-of join that must keep every version: which one match a left row gets.
    pub versions: Option<VersionRanking>,
    /// For `NOT IN`, where a null key on either side might be any value.
    pub is_null_aware: bool,
    /// Which of the left columns and the right will be read.
    pub wanted: Vec<bool>,
    /// For each side, its keys that filter the other.
    pub(super) reductions: [Vec<Reduction>; 2],
    /// The right side, if the left comes a [step](Node::step) at a time.
    pub(super) loaded: OnceLock<(JoinTable, Facts)>,
}

/// The state that all the buckets of one join share.
#[derive(Default)]
pub(super) struct Facts {
    /// What `NOT IN` must know of the whole right side.
    has_rows: AtomicBool,
    has_null: AtomicBool,
    /// The number of left rows in all the buckets.
    left_rows: usize,
}

/// A batch of output, with each row's left row and right row.
type Joined<'a> = (Batch<'a>, Vec<u32>, UInt32Array);

/// Left rows that make few enough pairs to be joined at once.
struct LeftPiece<'a> {
    batch: Batch<'a>,
    /// Its pairs, if they have been found already.
    pairs: Option<Pairs>,
}

impl<'a> From<Batch<'a>> for LeftPiece<'a> {
    fn from(batch: Batch<'a>) -> Self {
        Self { batch, pairs: None }
    }
}

/// Whether a table has the last of the right rows that a left batch will meet.
#[derive(Clone, Copy, PartialEq, Eq)]
enum TablePosition {
    Last,
    MoreFollow,
}

fn empty_batch<'t>(types: impl Iterator<Item = &'t DataType>) -> Result<RecordBatch> {
    record(types.map(new_empty_array).collect(), 0)
}

impl Join {
    pub fn keeps_right(&self) -> bool {
        matches!(self.kind, JoinType::Right | JoinType::Full)
    }

    fn gives_right(&self) -> bool {
        matches!(self.kind, JoinType::Inner | JoinType::Left | JoinType::Right | JoinType::Full)
    }

    /// Which of a left row's matches must be found.
    fn wanted_pairs(&self) -> Wanted {
        match self.limit {
            _ if !self.gives_right() => Wanted::Any,
            Some(RowLimit { skip, fetch }) => Wanted::First(skip.saturating_add(fetch)),
            None => Wanted::All,
        }
    }

    /// Whether the join gives all the rows in range of each left row.
    pub fn lists_ranges(&self) -> bool {
        self.ranges.is_some() && self.wanted_pairs() == Wanted::All
    }

    /// Shows a long run's progress: this `share` of the left rows has been tried against `table`.
    fn report(&self, table: &JoinTable, rows: usize, share: f64, query: &QueryContext) {
        if let Some(reason) = self.why_pairs.get() {
            let pairs = table.pairs_listed.swap(0, Ordering::Relaxed);
            query.progress.advance_pairs(
                &thence_functions::tidy(reason),
                PairsTried { rows: rows as u64, pairs, share },
            );
        }
    }

    fn table(
        &self,
        mut rights: Vec<RecordBatch>,
        node: &Node,
        query: &QueryContext,
    ) -> Result<(JoinTable, Facts)> {
        let facts = Facts::default();
        if rights.is_empty() {
            rights.push(empty_batch(node.inputs[1].types())?);
        }
        rights.iter().try_for_each(|right| self.learn(&facts, &right.clone().into()))?;
        Ok((JoinTable::new(self, rights, query)?, facts))
    }

    pub(super) fn load(
        &self,
        rights: Vec<RecordBatch>,
        node: &Node,
        query: &QueryContext,
    ) -> Result<()> {
        if rights.iter().map(weight).sum::<usize>() > query.share.memory {
            return Err(too_large("the static side of a stream's join", "filter it first"));
        }
        _ = self.loaded.set(self.table(rights, node, query)?);
        Ok(())
    }

    pub(super) fn fan_out(&self) -> usize {
        self.loaded.get().map_or(1, |(table, _)| table.fan_out.max(1))
    }

    /// Joins a left batch with only the given right rows.
    pub fn against<'a>(
        &self,
        right: Option<RecordBatch>,
        left: Batch<'a>,
        node: &Node,
        query: &QueryContext,
    ) -> Result<Batch<'a>> {
        let (table, facts) = self.table(right.into_iter().collect(), node, query)?;
        self.once(&table, &facts, left.into())
    }

    fn once<'a>(&self, table: &JoinTable, facts: &Facts, left: LeftPiece<'a>) -> Result<Batch<'a>> {
        let matched = &mut vec![0; left.batch.rows];
        Ok(self.probe(table, left, matched, TablePosition::Last, facts)?.0)
    }

    /// Records in `facts` what `NOT IN` needs to know of a right batch.
    fn learn(&self, facts: &Facts, right: &Batch<'_>) -> Result<()> {
        if self.is_null_aware {
            facts.has_rows.fetch_or(right.rows > 0, Ordering::Relaxed);
            facts.has_null.fetch_or(
                right.array(self.keys[1].columns[0])?.logical_null_count() > 0,
                Ordering::Relaxed,
            );
        }
        Ok(())
    }

    /// Joins a left batch with `table`. `counts` has each left row's number of matches in earlier
    /// tables, to which it adds. Rows that depend on it are emitted only for the last table.
    fn probe<'a>(
        &self,
        table: &JoinTable,
        LeftPiece { batch: left, pairs }: LeftPiece<'a>,
        counts: &mut [u32],
        position: TablePosition,
        facts: &Facts,
    ) -> Result<Joined<'a>> {
        let is_last = position == TablePosition::Last;
        let (mut lefts, mut rights) = pairs.map_or_else(|| table.pairs(self, &left), Ok)?;
        let RowLimit { skip, fetch } =
            self.limit.unwrap_or(RowLimit { skip: 0, fetch: usize::MAX });
        let mut count = |row: u32| {
            let count = &mut counts[row as usize];
            std::mem::replace(count, count.saturating_add(1)) as usize
        };
        if self.limit.is_some() {
            let is_kept = |&(row, _): &(u32, u32)| {
                count(row).checked_sub(skip).is_some_and(|nth| nth < fetch)
            };
            (lefts, rights) = lefts.into_iter().zip(rights).filter(is_kept).unzip();
        } else if self.kind != JoinType::Inner {
            lefts.iter().for_each(|&row| _ = count(row));
        }
        let mut matched: Vec<bool> = counts.iter().map(|&count| count as usize > skip).collect();
        if self.is_null_aware && facts.has_rows.load(Ordering::Relaxed) {
            let has_null = facts.has_null.load(Ordering::Relaxed);
            let nulls = self.keys[0].read(&left)?.nulls();
            (0..left.rows).for_each(|row| {
                matched[row] |= has_null || nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
            });
        }
        let rows = |wanted: Option<bool>| {
            (0..if is_last { matched.len() as u32 } else { 0 })
                .filter(|&row| wanted.is_none_or(|w| w == matched[row as usize]))
                .collect::<Vec<_>>()
        };
        let mut rights = UInt32Array::from(rights);
        match self.kind {
            JoinType::Left | JoinType::Full if is_last && matched.contains(&false) => {
                let pairs = lefts
                    .iter()
                    .copied()
                    .zip(&rights)
                    .chain(rows(Some(false)).into_iter().map(|row| (row, None)));
                let mut pairs: Vec<(u32, Option<u32>)> = pairs.collect();
                pairs.sort_by_key(|&(row, _)| row);
                lefts = pairs.iter().map(|pair| pair.0).collect();
                rights = pairs.iter().map(|pair| pair.1).collect();
            }
            _ if self.gives_right() => {}
            kind => {
                lefts = rows((kind != JoinType::LeftMark).then_some(kind == JoinType::LeftSemi));
                rights = UInt32Array::new_null(lefts.len());
            }
        }
        let mut both = table.beside(
            self,
            left,
            &|column| self.wanted[column],
            lefts.clone(),
            rights.clone(),
        )?;
        if !self.gives_right() {
            both.columns.truncate(self.widths[0]);
        }
        if self.kind == JoinType::LeftMark {
            both.columns.push(BatchColumn::Array(Arc::new(BooleanArray::from(
                matched[..lefts.len()].to_vec(),
            ))));
        }
        Ok((both, lefts, rights))
    }

    /// Builds the output for unmatched right rows, with nulls on their left.
    fn alone<'a>(&self, table: &JoinTable, node: &Node, rows: &[u32]) -> Result<Batch<'a>> {
        let nulls = node
            .types()
            .take(self.widths[0])
            .map(|data_type| new_null_array(data_type, rows.len()));
        let all = (0..rows.len() as u32).collect();
        table.beside(
            self,
            Batch::new(nulls.collect(), rows.len()),
            &|column| self.wanted[column],
            all,
            rows.to_vec().into(),
        )
    }

    fn stream<'s, 'a>(
        &'a self,
        table: JoinTable,
        facts: Facts,
        lefts: Batches<'s, 'a>,
        node: &'a Node,
        cx: ScanContext<'s, 'a>,
    ) -> Result<Batches<'s, 'a>> {
        let table = Arc::new(table);
        let lefts = if table.fan_out > 2 {
            let table = table.clone();
            let max_pairs = max_pairs(node, cx.query);
            // An output that is not much larger than its input may keep the input's batches.
            let max_whole = cx.query.piece_bytes() / (8 * (node.outputs.len() + 2));
            let cut = move |batch: Batch<'a>| {
                let most = max_pairs.max(max_whole.min(2 * batch.rows));
                if let pairs @ Some(_) = table.few_pairs(self, &batch, most)? {
                    return Ok((Some(Ok(LeftPiece { batch, pairs })), None));
                }
                Ok((None, Some(table.cuts(self, batch, max_pairs)?)))
            };
            ready(cx.workers.run(then(lefts, cut)).flat_map(|cut| {
                let (whole, cuts) = cut.unwrap_or_else(|error| (Some(Err(error)), None));
                whole.into_iter().chain(cuts.into_iter().flatten().map(|cut| cut.map(Into::into)))
            }))
        } else {
            then(lefts, |batch| Ok(batch.into()))
        };
        let shared = table.clone();
        let leaves = node.inputs[0].all().into_iter().filter_map(|node| node.size);
        let all_rows = leaves.map(|size| size.rows).max().unwrap_or(u64::MAX).max(1);
        let query = cx.query;
        let joined = then(lefts, move |left: LeftPiece<'a>| {
            let rows = left.batch.rows;
            let joined = self.once(&shared, &facts, left)?;
            self.report(&shared, rows, rows as f64 / all_rows as f64, query);
            Ok(joined)
        });
        if !self.keeps_right() {
            return Ok(joined);
        }
        // The unmatched rows are known only once every probe has ended.
        let rest = std::iter::once(()).flat_map(move |()| {
            table
                .unmatched()
                .chunks(BATCH_ROWS)
                .map(|rows| self.alone(&table, node, rows))
                .collect::<Vec<_>>()
        });
        Ok(ready(cx.workers.run(joined).chain(rest)))
    }
}

fn max_pairs(node: &Node, query: &QueryContext) -> usize {
    (query.piece_bytes() / (32 * (node.outputs.len() + 2))).clamp(1, 2 * BATCH_ROWS)
}

impl Operator for Join {
    fn step<'a>(&self, _: &Node, left: Batch<'a>, _: &QueryContext) -> Result<Batch<'a>> {
        let (table, facts) = self.loaded.get().expect("its right side has been loaded");
        self.once(table, facts, left.into())
    }

    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let lefts = self.left_first(node, cx)?;
        let mut rights = cx
            .workers
            .run(then(node.inputs[1].scan(cx.with_batches(BatchSize::Large))?, |batch: Batch| {
                batch.record()
            }));
        let mut held = vec![empty_batch(node.inputs[1].types())?];
        let mut bytes = 0;
        let mut memory = cx.query.pool.resources.reservation();
        let facts = Facts::default();
        while let Some(batch) = rights.next().transpose()? {
            self.learn(&facts, &batch.clone().into())?;
            bytes += weight(&batch);
            held.push(batch);
            if bytes > cx.query.table_bytes() || !memory.try_resize(bytes) {
                node.set_note("partitioned");
                return self.spill(
                    lefts,
                    ready(
                        held.into_iter().map(Ok).chain(rights).map(|batch| batch.map(Batch::from)),
                    ),
                    node,
                    cx,
                );
            }
        }
        // The table has a reservation of its own.
        drop(memory);
        if lefts.is_none() {
            self.reduce_left(&held, node)?;
        }
        let table = JoinTable::new(self, held, cx.query)?;
        self.stream(table, facts, lefts.map_or_else(|| node.inputs[0].scan(cx), Ok)?, node, cx)
    }

    fn holds_table(&self) -> bool {
        true
    }
}
