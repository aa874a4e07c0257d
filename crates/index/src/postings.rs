//! Postings: each distinct value, in order, with the rows that have it. This is the inverted index;
//! with its running counts it is the range index; and on a segment in that order it is the sorted
//! index.
//!
//! ```text
//! row    0   1   2   3   4          value   rows before   rows
//! value  de  us  de  fr  us         de      0             {0, 2}
//!                                   fr      2             {3}
//!                                   us      3             {1, 4}
//! ```
//!
//! The count of any range is the difference of two running counts, and reads no rows. The values
//! are in blocks, and the tail has the first of each, so a probe reads one block for each end of a
//! range.

use std::ops::Range;
use std::sync::OnceLock;

use roaring::RoaringBitmap;
use thence_error::Result;

use crate::wire::{WireReader, damaged, put, put_values};
use crate::{Built, Coded, IndexBody, Set, Value, gaps};

const BLOCK_VALUES: usize = 256;

pub struct Postings {
    body: Box<dyn IndexBody>,
    rows: u32,
    /// The first value of each block.
    firsts: Vec<Value>,
    blocks: Vec<ValueBlock>,
}

struct ValueBlock {
    rows_before: u64,
    /// The offset in the body at which the row lists begin.
    lists_start: u64,
    /// The bytes of the body that hold the values, which follow the row lists.
    values: Range<u64>,
    entries: OnceLock<BlockEntries>,
}

struct BlockEntries {
    values: Vec<Value>,
    /// For each value and for the end: the rows before it, and where its list begins.
    marks: Vec<(u64, u64)>,
    is_bitmap: Vec<bool>,
}

/// Appends one value's rows, and returns whether it wrote them as a roaring bitmap.
fn encode(rows: &[u32], total_rows: u32, out: &mut Vec<u8>) -> bool {
    let runs = 1 + rows.windows(2).filter(|pair| pair[0] + 1 != pair[1]).count();
    let is_bitmap =
        rows.len() > 32 && (rows.len() > total_rows as usize / 16 || runs < rows.len() / 4);
    if is_bitmap {
        let mut bitmap =
            RoaringBitmap::from_sorted_iter(rows.iter().copied()).expect("they ascend");
        bitmap.optimize();
        bitmap.serialize_into(out).expect("a vector takes any bytes");
    } else {
        gaps::encode(rows, total_rows, out);
    }
    is_bitmap
}

impl Postings {
    pub fn build(Coded { values, codes }: &Coded) -> Built {
        let mut starts = vec![0; values.len() + 1];
        codes.iter().for_each(|&code| starts[code as usize + 1] += 1);
        (0..values.len()).for_each(|code| starts[code + 1] += starts[code]);
        let mut rows = vec![0; codes.len()];
        let mut next = starts.clone();
        for (row, &code) in (0..).zip(codes) {
            rows[next[code as usize]] = row;
            next[code as usize] += 1;
        }

        let Built { mut body, mut tail } = Built::new();
        put(&mut tail, codes.len() as u64);
        put_values(&mut tail, values.iter().step_by(BLOCK_VALUES));
        for (block, first) in values.chunks(BLOCK_VALUES).zip((0..).step_by(BLOCK_VALUES)) {
            let start = body.len();
            let mut entries = Vec::new();
            put_values(&mut entries, block.iter());
            for code in first..first + block.len() {
                let value_rows = &rows[starts[code]..starts[code + 1]];
                let before = body.len();
                let is_bitmap = encode(value_rows, codes.len() as u32, &mut body);
                put(&mut entries, value_rows.len() as u64);
                put(&mut entries, ((body.len() - before) as u64) << 1 | u64::from(is_bitmap));
            }
            [starts[first], body.len() - start, entries.len()]
                .into_iter()
                .for_each(|number| put(&mut tail, number as u64));
            body.extend(entries);
        }
        Built { body, tail }
    }

    pub fn open(tail: &[u8], body: Box<dyn IndexBody>) -> Result<Self> {
        let mut tail = WireReader::of_tail(tail)?;
        let rows = tail.number()? as u32;
        let firsts = tail.values()?;
        let mut end = 0;
        let block = |_| {
            let rows_before = tail.number()?;
            let start = end;
            let middle = start + tail.number()?;
            end = middle + tail.number()?;
            Ok(ValueBlock {
                rows_before,
                lists_start: start,
                values: middle..end,
                entries: OnceLock::new(),
            })
        };
        Ok(Self { blocks: firsts.iter().map(block).collect::<Result<_>>()?, body, rows, firsts })
    }

    /// Estimates the bytes of memory that the index holds once all its blocks are loaded.
    pub fn weight(&self) -> u64 {
        self.blocks
            .iter()
            .map(|block| block.values.end - block.values.start + 56 * BLOCK_VALUES as u64)
            .sum()
    }

    fn entries(&self, block: usize) -> Result<&BlockEntries> {
        let ValueBlock {
            rows_before,
            lists_start: start,
            values: Range { start: middle, end },
            entries,
        } = &self.blocks[block];
        if let Some(entries) = entries.get() {
            return Ok(entries);
        }
        let bytes = self.body.read(*middle..*end)?;
        let mut reader = WireReader(&bytes);
        let values = reader.values()?;
        let mut marks = vec![(*rows_before, *start)];
        let mut is_bitmap = Vec::new();
        for index in 0..values.len() {
            let (rows, offset) = marks[index];
            let count = reader.number()?;
            let length = reader.number()?;
            marks.push((rows + count, offset + (length >> 1)));
            is_bitmap.push(length & 1 == 1);
        }
        Ok(entries.get_or_init(|| BlockEntries { values, marks, is_bitmap }))
    }

    /// Finds the first value that is not under `value`, and returns its block and its index there.
    fn seek(&self, value: &Value) -> Result<(usize, usize)> {
        let block = self.firsts.partition_point(|first| first <= value).saturating_sub(1);
        Ok((block, self.entries(block)?.values.partition_point(|stored| stored < value)))
    }

    pub fn count(&self, set: &Set) -> Result<u64> {
        let before = |value| {
            self.seek(value).and_then(|(block, index)| Ok(self.entries(block)?.marks[index].0))
        };
        set.ranges().iter().map(|Range { start, end }| Ok(before(end)? - before(start)?)).sum()
    }

    pub fn rows(&self, set: &Set) -> Result<RoaringBitmap> {
        let mut rows = RoaringBitmap::new();
        let mut scattered = Vec::new();
        for Range { start, end } in set.ranges() {
            let first = self.seek(start)?;
            let last = self.seek(end)?;
            for block in first.0..=last.0 {
                let BlockEntries { values, marks, is_bitmap } = self.entries(block)?;
                let from = if block == first.0 { first.1 } else { 0 };
                let to = if block == last.0 { last.1 } else { values.len() };
                let bytes = self.body.read(marks[from].1..marks[to].1)?;
                for index in from..to {
                    let [start, end] = [index, index + 1]
                        .map(|boundary| (marks[boundary].1 - marks[from].1) as usize);
                    if is_bitmap[index] {
                        rows |= RoaringBitmap::deserialize_from(&bytes[start..end])
                            .map_err(|_| damaged())?;
                    } else {
                        let count = (marks[index + 1].0 - marks[index].0) as usize;
                        gaps::decode(&bytes[start..end], count, self.rows, |row| {
                            scattered.push(row)
                        });
                    }
                }
            }
        }
        scattered.sort_unstable();
        Ok(rows | RoaringBitmap::from_sorted_iter(scattered).map_err(|_| damaged())?)
    }
}
