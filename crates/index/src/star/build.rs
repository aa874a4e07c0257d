//! Building a star-tree.

use std::ops::Range;

use foldhash::HashMap;
use thence_error::Result;

use super::{BLOCK_RECORDS, Records, StarNode, StarTree};
use crate::wire::{damaged, put, put_signed, put_values};
use crate::{Built, Coded, Fold};

/// Star nodes can double the records at each level. No more stars are added once there are this
/// many records for each original one.
const MAX_GROWTH: usize = 4;

impl Records {
    fn count(&self) -> usize {
        self.cells[0].len()
    }

    /// Orders records by their dimensions from `depth` on.
    fn compare(&self, a: usize, b: usize, depth: usize) -> std::cmp::Ordering {
        let codes = |record: usize| self.codes[depth..].iter().map(move |column| column[record]);
        codes(a).cmp(codes(b))
    }

    fn sorted(&self, records: Range<usize>, depth: usize) -> Vec<usize> {
        let mut order: Vec<usize> = records.collect();
        order.sort_by(|&a, &b| self.compare(a, b, depth));
        order
    }

    /// Merges each group of records into one record.
    fn merged<'g>(
        &self,
        groups: impl Iterator<Item = &'g [usize]> + Clone,
        folds: &[Fold],
    ) -> Self {
        let codes =
            self.codes.iter().map(|column| groups.clone().map(|group| column[group[0]]).collect());
        let cells = self.cells.iter().zip(folds).map(|(column, fold)| {
            groups
                .clone()
                .map(|group| {
                    group
                        .iter()
                        .fold(fold.empty(), |cell, &record| fold.merge(cell, column[record]))
                })
                .collect()
        });
        Self { codes: codes.collect(), cells: cells.collect() }
    }

    fn extend(&mut self, other: Self) {
        self.codes.resize(other.codes.len(), Vec::new());
        self.cells.resize(other.cells.len(), Vec::new());
        self.codes.iter_mut().zip(other.codes).for_each(|(column, more)| column.extend(more));
        self.cells.iter_mut().zip(other.cells).for_each(|(column, more)| column.extend(more));
    }
}

/// Numbers the distinct keys in order of appearance, and returns the first row of each.
fn renumber(keys: &mut [u64]) -> Vec<usize> {
    let mut known = HashMap::default();
    let mut firsts = Vec::new();
    for (row, key) in keys.iter_mut().enumerate() {
        *key = *known.entry(*key).or_insert_with(|| {
            firsts.push(row);
            firsts.len() as u64 - 1
        });
    }
    firsts
}

impl StarTree {
    /// Builds and encodes a star-tree. `fill` is given each row's record, and folds the segment's
    /// rows into the cells of `folds`.
    pub fn build(
        dimensions: &[Coded],
        folds: &[Fold],
        leaf_records: usize,
        fill: impl FnOnce(&[u32], &mut [Vec<i128>]) -> Result<()>,
    ) -> Result<Built> {
        let mut keys = vec![0u64; dimensions[0].codes.len()];
        let mut span = 1u64;
        for Coded { values, codes } in dimensions {
            let count = values.len() as u64;
            span =
                span.checked_mul(count).unwrap_or_else(|| renumber(&mut keys).len() as u64 * count);
            keys.iter_mut()
                .zip(codes)
                .for_each(|(key, &code)| *key = *key * count + u64::from(code));
        }
        let firsts = renumber(&mut keys);
        let mut records = Records {
            codes: dimensions
                .iter()
                .map(|dimension| firsts.iter().map(|&row| dimension.codes[row]).collect())
                .collect(),
            cells: folds.iter().map(|fold| vec![fold.empty(); firsts.len()]).collect(),
        };
        fill(&keys.into_iter().map(|key| key as u32).collect::<Vec<_>>(), &mut records.cells)?;
        records = records.merged(records.sorted(0..firsts.len(), 0).chunks(1), folds);

        let mut nodes = vec![StarNode { records: 0..firsts.len(), ..StarNode::default() }];
        let mut depths = vec![0];
        let mut totals = Records::default();
        let max_records = (MAX_GROWTH * firsts.len()).max(1 << 16);
        let mut node_index = 0;
        while let Some((range, depth)) =
            nodes.get(node_index).map(|node| (node.records.clone(), depths[node_index]))
        {
            let node_records: Vec<usize> = range.clone().collect();
            totals.extend(records.merged([&node_records[..]].into_iter(), folds));
            if node_records.len() > leaf_records && depth < dimensions.len() {
                let start = nodes.len();
                let codes = &records.codes[depth];
                nodes.extend(node_records.chunk_by(|&a, &b| codes[a] == codes[b]).map(|run| {
                    StarNode {
                        code: codes[run[0]],
                        records: run[0]..run[0] + run.len(),
                        ..StarNode::default()
                    }
                }));
                let has_star = nodes.len() > start + 1
                    && depth + 1 < dimensions.len()
                    && records.count() < max_records;
                nodes[node_index] = StarNode {
                    records: 0..0,
                    children: start..nodes.len(),
                    has_star,
                    ..nodes[node_index]
                };
                if has_star {
                    let order = records.sorted(range, depth + 1);
                    let start = records.count();
                    let groups: Vec<_> =
                        order.chunk_by(|&a, &b| records.compare(a, b, depth + 1).is_eq()).collect();
                    records.extend(records.merged(groups.into_iter(), folds));
                    nodes.push(StarNode { records: start..records.count(), ..StarNode::default() });
                }
                depths.resize(nodes.len(), depth + 1);
            }
            node_index += 1;
        }
        totals.extend(records);
        encode(dimensions, &nodes, &totals)
    }
}

/// Serializes the tree. `records` has the nodes' totals, and then the records that the nodes'
/// ranges refer to.
fn encode(dimensions: &[Coded], nodes: &[StarNode], records: &Records) -> Result<Built> {
    let Built { mut body, mut tail } = Built::new();
    put(&mut tail, dimensions.len() as u64);
    dimensions.iter().for_each(|dimension| put_values(&mut tail, dimension.values.iter()));
    let node = |StarNode { code, records, children, has_star }: &StarNode| {
        [
            *code as usize,
            usize::from(*has_star),
            nodes.len() + records.start,
            records.len(),
            children.start,
            children.len(),
        ]
    };
    let numbers = [records.cells.len(), records.count(), nodes.len()]
        .into_iter()
        .chain(nodes.iter().flat_map(node));
    numbers.for_each(|number| put(&mut tail, number as u64));
    for start in (0..records.count()).step_by(BLOCK_RECORDS) {
        let block = start..records.count().min(start + BLOCK_RECORDS);
        let mut bytes = Vec::new();
        let mut column = |values: &mut dyn Iterator<Item = i128>| {
            values.fold(0, |last, current| {
                put_signed(&mut bytes, current.wrapping_sub(last));
                current
            });
        };
        records
            .codes
            .iter()
            .for_each(|codes| column(&mut codes[block.clone()].iter().map(|&code| code.into())));
        records.cells.iter().for_each(|cells| column(&mut cells[block.clone()].iter().copied()));
        let packed = thence_files::output::zstd_frame(&bytes, 3).map_err(|_| damaged())?;
        put(&mut tail, packed.len() as u64);
        body.extend(packed);
    }
    Ok(Built { body, tail })
}
