//! The star-tree: aggregates by some dimensions, precomputed for every subset of them.
//!
//! Rows with equal dimensions become one *record*. The records are split by each dimension in turn,
//! until few enough are left for a leaf. Beside the children for its values, a node has a *star*
//! child, whose records are merged again without that dimension.
//!
//! ```text
//! country  browser  clicks                    root 15
//! de       edge     1                ┌───────────┼───────────┐
//! de       opera    2              de 3        us 12       * 15
//! us       edge     3             edge 1      edge 7      edge 8
//! us       edge     4             opera 2     opera 5     opera 7
//! us       opera    5
//! ```
//!
//! A query goes to the matching children of a dimension that it uses, and to the star of one that
//! it does not. Where it uses none further down, it takes the node's own total. The invariant: the
//! records that a query reaches count each of its rows exactly once.

mod build;

use std::ops::Range;
use std::sync::OnceLock;

use thence_error::Result;

use crate::wire::{WireReader, damaged};
use crate::{IndexBody, Set, Value};

const BLOCK_RECORDS: usize = 1 << 11;

/// A node of the tree. Its total is the record that has the node's own index. The root is node 0.
#[derive(Clone, Default)]
struct StarNode {
    /// The node's value in the dimension that its parent splits, as a code.
    code: u32,
    /// The node's records, if it is a leaf.
    records: Range<usize>,
    /// The indices of the node's children, in order of their codes. Any star child comes just after
    /// them.
    children: Range<usize>,
    has_star: bool,
}

/// Aggregated records, stored by column.
#[derive(Default)]
pub struct Records {
    /// For each dimension, the records' indices in its [values](StarTree::values).
    pub codes: Vec<Vec<u32>>,
    /// For each measure, the records' aggregate states.
    pub cells: Vec<Vec<i128>>,
}

pub struct StarTree {
    body: Box<dyn IndexBody>,
    values: Vec<Vec<Value>>,
    measures: usize,
    nodes: Vec<StarNode>,
    blocks: Vec<(Range<u64>, OnceLock<Records>)>,
    records: usize,
}

impl StarTree {
    pub fn open(tail: &[u8], body: Box<dyn IndexBody>) -> Result<Self> {
        let mut tail = WireReader::of_tail(tail)?;
        let values = (0..tail.size()?).map(|_| tail.values()).collect::<Result<_>>()?;
        let measures = tail.size()?;
        let records = tail.size()?;
        let count = tail.size()?;
        let node = |_| {
            let code = tail.number()? as u32;
            let has_star = tail.number()? == 1;
            let mut range = || tail.size().and_then(|start| Ok(start..start + tail.size()?));
            Ok(StarNode { code, has_star, records: range()?, children: range()? })
        };
        let nodes = (0..count).map(node).collect::<Result<_>>()?;
        let mut end = 0;
        let block = |_| {
            let start = end;
            end += tail.number()?;
            Ok((start..end, OnceLock::new()))
        };
        let blocks = (0..records.div_ceil(BLOCK_RECORDS)).map(block).collect::<Result<_>>()?;
        Ok(Self { body, values, measures, nodes, blocks, records })
    }

    /// Estimates the bytes of memory that the tree holds once all its blocks are loaded.
    pub fn weight(&self) -> u64 {
        let values: usize = self.values.iter().map(Vec::len).sum();
        (self.records * (4 * self.values.len() + 16 * self.measures)
            + 48 * (values + self.nodes.len())) as u64
    }

    /// A dimension's distinct values, in order.
    pub fn values(&self, dimension: usize) -> &[Value] {
        &self.values[dimension]
    }

    fn block(&self, block: usize) -> Result<&Records> {
        let (range, records) = &self.blocks[block];
        if let Some(records) = records.get() {
            return Ok(records);
        }
        let bytes = zstd::decode_all(&self.body.read(range.clone())?[..]).map_err(|_| damaged())?;
        let mut reader = WireReader(&bytes);
        let count = BLOCK_RECORDS.min(self.records - block * BLOCK_RECORDS);
        let mut column = || {
            let mut last = 0i128;
            let step = |_| {
                reader
                    .signed()
                    .map(|delta| last.wrapping_add(delta))
                    .inspect(|current| last = *current)
            };
            (0..count).map(step).collect::<Result<Vec<i128>>>()
        };
        let codes = self
            .values
            .iter()
            .map(|_| Ok(column()?.into_iter().map(|code| code as u32).collect()))
            .collect::<Result<_>>()?;
        let cells = (0..self.measures).map(|_| column()).collect::<Result<_>>()?;
        Ok(records.get_or_init(|| Records { codes, cells }))
    }

    /// Returns the records that cover the rows whose dimensions are in `sets`, or `None` if more
    /// than `max_records` would be read.
    ///
    /// Only the dimensions that are `wanted` have codes, and the cells are those of `measures`.
    pub fn find(
        &self,
        sets: &[Option<&Set>],
        wanted: &[bool],
        measures: &[usize],
        max_records: usize,
    ) -> Result<Option<Records>> {
        let allowed = |(set, values): (&Option<&Set>, &Vec<Value>)| {
            let mut is_allowed = vec![false; set.map(|_| values.len())?];
            for Range { start, end } in (*set)?.ranges() {
                let [start, end] =
                    [start, end].map(|value| values.partition_point(|stored| stored < value));
                is_allowed[start..end].fill(true);
            }
            Some(is_allowed)
        };
        let allowed: Vec<Option<Vec<bool>>> = sets.iter().zip(&self.values).map(allowed).collect();
        let is_used = |dimension: usize| wanted[dimension] || allowed[dimension].is_some();
        let deepest = (0..wanted.len())
            .rfind(|&dimension| is_used(dimension))
            .map_or(0, |dimension| dimension + 1);

        let mut pending = vec![(0, 0)];
        let mut reached = Vec::new();
        while let Some((node_index, depth)) = pending.pop() {
            let StarNode { records, children, has_star, .. } = &self.nodes[node_index];
            if depth >= deepest {
                reached.push((node_index..node_index + 1, depth));
            } else if children.is_empty() {
                reached.push((records.clone(), depth));
            } else if *has_star && !is_used(depth) {
                pending.push((children.end, depth + 1));
            } else {
                let passes = |&child: &usize| {
                    allowed[depth]
                        .as_ref()
                        .is_none_or(|is_allowed| is_allowed[self.nodes[child].code as usize])
                };
                pending.extend(children.clone().filter(passes).map(|child| (child, depth + 1)));
            }
        }
        if reached.iter().map(|(records, _)| records.len()).sum::<usize>() > max_records {
            return Ok(None);
        }

        let mut found = Records {
            codes: vec![Vec::new(); wanted.len()],
            cells: vec![Vec::new(); measures.len()],
        };
        let mut indices = Vec::new();
        // The totals of neighbours lie side by side.
        reached.dedup_by(|next, last| {
            let touches = next.0.end == last.0.start && next.1 == last.1;
            last.0.start = if touches { next.0.start } else { last.0.start };
            touches
        });
        for (mut records, depth) in reached {
            while !records.is_empty() {
                let Records { codes, cells } = self.block(records.start / BLOCK_RECORDS)?;
                let start = records.start % BLOCK_RECORDS;
                indices.clear();
                indices.extend(start..BLOCK_RECORDS.min(start + records.len()));
                records.start += indices.len();
                for (allowed, codes) in allowed.iter().zip(codes).skip(depth) {
                    allowed.iter().for_each(|is_allowed| {
                        indices.retain(|&index| is_allowed[codes[index] as usize])
                    });
                }
                for ((found, codes), _) in
                    found.codes.iter_mut().zip(codes).zip(wanted).filter(|dimension| *dimension.1)
                {
                    found.extend(indices.iter().map(|&index| codes[index]));
                }
                for (found, &measure) in found.cells.iter_mut().zip(measures) {
                    found.extend(indices.iter().map(|&index| cells[measure][index]));
                }
            }
        }
        Ok(Some(found))
    }
}
