//! Cuts one side of a join down to the keys that the other side has.
//!
//! The filter goes as near to the scan as it can, beneath other joins and groupings. It leaves the
//! order of rows as it is, and spares most of what a better order of joins would:
//!
//! ```text
//! supplier JOIN lineitem JOIN nation (one row)
//!     nation is read first, and its key filters supplier
//!     supplier is now small, so it is read next, and its keys filter lineitem
//!     the first join's table holds only the rows that will match
//! ```
//!
//! The right side is read first, unless the left is likely to be the smaller.

use std::sync::{Arc, Mutex};

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::buffer::BooleanBuffer;
use datafusion_expr::JoinType;
use thence_error::{Result, lock};
use thence_functions::Risk;
use thence_kernels::{KeyIndex, NO_KEY};
use thence_plan::logical::CONDITION_SHARE;
use thence_runtime::{batch_bytes, ready, then};

use super::Join;
use crate::context::ScanContext;
use crate::group::Group;
use crate::keys::{KeyColumns, is_whole};
use crate::node::{Batches, Operator};
use crate::rows::{Filter, Project};
use crate::{Batch, Node};

/// A right side of fewer rows costs too little to be worth cutting down.
const FEW_ROWS: f64 = 65_536.0;

/// The share of rows that is taken to pass one join's keys.
const KEYS_SHARE: f64 = 0.1;

/// The most bytes that a row is taken to keep alive, if it can still name its line in a file.
const LINE_BYTES: f64 = 1_024.0;

/// The keys that one column of a join's side has, if they have been read.
type SharedKeys = Arc<Mutex<Option<Arc<KeyIndex>>>>;

fn one_column(column: usize) -> KeyColumns {
    KeyColumns { columns: vec![column], nulls_match: vec![false] }
}

/// The operator that drops rows whose key a join above will not find.
struct KeyFilter {
    column: usize,
    keys: SharedKeys,
}

impl Operator for KeyFilter {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let batches = node.inputs[0].scan(cx)?;
        let Some(keys) = lock(&self.keys).clone() else { return Ok(batches) };
        Ok(then(batches, move |batch: Batch<'a>| {
            let ids = keys.find(&one_column(self.column).read(&batch)?);
            let keep = BooleanBuffer::collect_bool(ids.len(), |row| ids[row] != NO_KEY);
            // Dropping a few rows would copy the rest for nothing.
            let is_worth_it = 4 * keep.count_set_bits() < 3 * batch.rows;
            if is_worth_it { batch.keep(keep, node.types()) } else { Ok(batch) }
        }))
    }
}

/// A key column of one side, whose values filter the other side.
pub struct Reduction {
    column: usize,
    keys: SharedKeys,
    /// The most rows that can reach the filter.
    filtered_rows: f64,
}

/// A guess at a node's rows: how many there can be, and what share of those there are.
#[derive(Clone, Copy)]
struct Estimate {
    most: f64,
    share: f64,
}

impl Estimate {
    fn of(node: &Node) -> Self {
        let inputs: Vec<Self> = node.inputs.iter().map(Self::of).collect();
        let times = |share: f64| Self { share: inputs[0].share * share, ..inputs[0] };
        if let Some(filter) = node.operator::<Filter>() {
            return times(CONDITION_SHARE.powi(filter.parts.len().max(1) as i32));
        } else if node.operator::<KeyFilter>().is_some_and(|filter| lock(&filter.keys).is_some()) {
            return times(KEYS_SHARE);
        }
        match (node.operator::<Join>().map(|join| join.kind), &inputs[..]) {
            // Each row of the larger side is taken to have one match.
            (Some(JoinType::Inner), [left, right]) => {
                Self { most: left.most.max(right.most), ..times(right.share) }
            }
            (Some(JoinType::LeftSemi), [_, right]) => times(right.share),
            (Some(_), _) | (_, [_]) => inputs[0],
            (_, []) => Self { most: node.size.map_or(0.0, |size| size.rows as f64), share: 1.0 },
            _ => Self { most: inputs.iter().map(|input| input.rows()).sum(), share: 1.0 },
        }
    }

    fn rows(self) -> f64 {
        self.most * self.share
    }
}

/// Returns the input of `node` that `column` comes from, and its index there, if dropping rows by it
/// there does no more than dropping them after. So nothing between may fail on a row, but for a
/// value that overflows and that the result would not have used.
fn origin(node: &Node, column: usize) -> Option<(usize, usize)> {
    if let Some(project) = node.operator::<Project>() {
        let picked = project.picked[column];
        let is_safe = project.computed.iter().all(|expr| expr.risk <= Risk::Overflow);
        (is_safe && picked < node.inputs[0].outputs.len()).then_some((0, picked))
    } else if let Some(group) = node.operator::<Group>() {
        group.keys.get(column).map(|&key| (0, key))
    } else if let Some(join) = node.operator::<Join>() {
        let is_safe = join.is_reducible() && join.condition.iter().all(|test| !test.can_fail());
        match column.checked_sub(join.widths[0]) {
            _ if !is_safe || join.keeps_right() => None,
            None => Some((0, column)),
            Some(column) => (join.kind == JoinType::Inner).then_some((1, column)),
        }
    } else {
        let is_safe_filter =
            node.operator::<Filter>().is_some_and(|filter| !filter.test.can_fail());
        (is_safe_filter || node.operator::<KeyFilter>().is_some()).then_some((0, column))
    }
}

/// Whether a filter on `column` can go beneath a join or a grouping, and so spare it work.
fn spares_work(node: &Node, column: usize) -> bool {
    origin(node, column).is_some_and(|(input, column)| {
        node.operator.holds_table() || spares_work(&node.inputs[input], column)
    })
}

/// Adds a filter on `column` beneath `node`, or else above it. Returns the most rows that reach it.
fn with_filter(mut node: Node, column: usize, keys: &SharedKeys) -> (Node, f64) {
    if spares_work(&node, column) {
        let (input, column) = origin(&node, column).expect("it can go beneath");
        let (filtered, rows) = with_filter(node.inputs.remove(input), column, keys);
        node.inputs.insert(input, filtered);
        return (node, rows);
    }
    let rows = Estimate::of(&node).most;
    let outputs = node.moved();
    let size = node.size;
    let filter = KeyFilter { column, keys: keys.clone() };
    (Node::new(String::new(), filter, vec![node], outputs).sized(size), rows)
}

impl Reduction {
    fn publish(&self, batches: &[RecordBatch]) -> Result<()> {
        let arrays: Vec<&dyn Array> =
            batches.iter().map(|batch| &**batch.column(self.column)).collect();
        let values: ArrayRef = arrow::compute::concat(&arrays)?;
        let keys = one_column(0).read(&Batch::new(vec![values.clone()], values.len()))?;
        *lock(&self.keys) = Some(Arc::new(KeyIndex::new(&keys).0));
        Ok(())
    }
}

impl Join {
    fn is_reducible(&self) -> bool {
        self.versions.is_none() && !self.is_null_aware
    }

    /// Adds to the join's `inputs` the filters that its keys can drive.
    pub fn add_reductions(&mut self, inputs: &mut Vec<Node>) {
        let drops_unmatched = [
            matches!(self.kind, JoinType::Inner | JoinType::LeftSemi | JoinType::Right),
            !self.keeps_right(),
        ];
        for side in [0, 1]
            .into_iter()
            .filter(|&side| drops_unmatched[side] && self.is_reducible())
            .collect::<Vec<_>>()
        {
            let KeyColumns { columns, nulls_match } = &self.keys[side];
            for (key, &column) in columns.iter().enumerate().filter(|(key, _)| !nulls_match[*key]) {
                let data_type = &inputs[side].outputs[column].data_type;
                let is_useful = spares_work(&inputs[side], column)
                    || (side == 1 && Estimate::of(&inputs[1]).most >= FEW_ROWS);
                if is_useful && (is_whole(data_type) || data_type.is_string()) {
                    let keys = SharedKeys::default();
                    let (filtered, filtered_rows) = with_filter(inputs.remove(side), column, &keys);
                    inputs.insert(side, filtered);
                    let column = self.keys[1 - side].columns[key];
                    self.reductions[1 - side].push(Reduction { column, keys, filtered_rows });
                }
            }
        }
    }

    /// Filters the left side by the keys of the right, which are in `rights`.
    pub(super) fn reduce_left(&self, rights: &[RecordBatch], node: &Node) -> Result<()> {
        let rows = rights.iter().map(RecordBatch::num_rows).sum::<usize>() as f64;
        // A whole table that is not small mostly has every key that is looked up in it.
        let is_cut_down = 2.0 * rows <= Estimate::of(&node.inputs[1]).most;
        let is_useful = |reduction: &&Reduction| {
            rows * if is_cut_down { 2.0 } else { 64.0 } <= reduction.filtered_rows
        };
        self.reductions[1]
            .iter()
            .filter(is_useful)
            .try_for_each(|reduction| reduction.publish(rights))
    }

    /// Starts on the left side if it may be small, and returns its rows. If it is small, its keys filter
    /// the right side.
    pub(super) fn left_first<'s, 'a>(
        &'a self,
        node: &'a Node,
        cx: ScanContext<'s, 'a>,
    ) -> Result<Option<Batches<'s, 'a>>> {
        self.reductions.iter().flatten().for_each(|reduction| *lock(&reduction.keys) = None);
        if self.reductions[0].is_empty() {
            return Ok(None);
        }
        let [left, right] = [0, 1].map(|side| Estimate::of(&node.inputs[side]));
        let max_bytes = cx.query.table_bytes();
        let first_leaf =
            std::iter::successors(Some(&node.inputs[0]), |node| node.inputs.first()).last();
        let keeps_lines =
            first_leaf.map_or(0.0, |leaf| Estimate::of(leaf).most) * LINE_BYTES <= max_bytes as f64;
        if right.rows() < FEW_ROWS.max(left.rows())
            || (cx.query.rejected_rows().is_some() && !keeps_lines)
        {
            return Ok(None);
        }
        let decode =
            move |batch: Batch<'a>| Ok((batch.record()?, batch.lineage.filter(|_| keeps_lines)));
        let mut lefts = cx.workers.run(then(node.inputs[0].scan(cx)?, decode));
        let mut held = Vec::new();
        let mut rows = 0;
        let mut memory = cx.query.pool.resources.reservation();
        loop {
            let Some((batch, lineage)) = lefts.next().transpose()? else {
                let batches: Vec<RecordBatch> =
                    held.iter().map(|(batch, _): &(RecordBatch, _)| batch.clone()).collect();
                self.reductions[0]
                    .iter()
                    .filter(|_| !batches.is_empty())
                    .try_for_each(|reduction| reduction.publish(&batches))?;
                node.set_note("the left side's keys filter the right");
                break;
            };
            rows += batch.num_rows();
            let bytes = memory.bytes() + batch_bytes(&batch);
            held.push((batch, lineage));
            if 2.0 * rows as f64 > right.most || 4 * bytes > max_bytes || !memory.try_resize(bytes)
            {
                break;
            }
        }
        let all = held.into_iter().map(Ok).chain(lefts);
        Ok(Some(then(ready(all), move |(batch, lineage)| {
            let _held_with_the_rows = &memory;
            Ok(Batch { lineage, ..batch.into() })
        })))
    }
}
