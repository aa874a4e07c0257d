//! A Bloom filter for each page of a column, which says where a value cannot be.
//!
//! A value sets eight bits in one 256-bit block of its page's filter. It has the same block in
//! every page, and those blocks are stored side by side, so one short read probes a whole segment.

use arrow::array::Array;
use roaring::RoaringBitmap;
use thence_error::Result;

use crate::wire::{WireReader, put};
use crate::{Built, Cells, IndexBody, PAGE_ROWS, Value};

/// With this many bits for each distinct value, about one page in 400 is read in vain.
const BITS: usize = 14;
const BLOCK_BYTES: usize = 32;

fn block_of(hash: u64, blocks: usize) -> usize {
    (((hash >> 40) * blocks as u64) >> 24) as usize
}

/// The bits that a hash sets in its block, as (byte index, mask): one bit in each word of four
/// bytes.
fn bits_of(hash: u64) -> impl Iterator<Item = (usize, u8)> {
    (0..8)
        .map(move |word| (hash >> (5 * word)) as usize % 32 + 32 * word)
        .map(|bit| (bit / 8, 1 << (bit % 8)))
}

/// Estimates the number of distinct hashes by linear counting: from how many slots they leave
/// empty.
fn distinct(hashes: &[u64]) -> usize {
    let mut is_empty = [true; PAGE_ROWS];
    hashes.iter().for_each(|&hash| is_empty[hash as usize % PAGE_ROWS] = false);
    let empty = is_empty.iter().filter(|is_empty| **is_empty).count().max(1);
    ((PAGE_ROWS as f64 * (PAGE_ROWS as f64 / empty as f64).ln()) as usize + 1).min(hashes.len())
}

/// Collects the hash of each row of a column, and builds its [`Bloom`] index.
#[derive(Default)]
pub struct BloomBuilder(Vec<u64>);

impl BloomBuilder {
    pub fn add(&mut self, array: &dyn Array) -> Result<()> {
        self.0.extend(Cells::of(array)?.digests());
        Ok(())
    }

    pub fn finish(self) -> Built {
        let max_distinct = self.0.chunks(PAGE_ROWS).map(distinct).max().unwrap_or(1);
        let blocks = (max_distinct * BITS).div_ceil(8 * BLOCK_BYTES);
        let pages = self.0.len().div_ceil(PAGE_ROWS);
        let Built { mut body, mut tail } = Built::new();
        body.resize(blocks * pages * BLOCK_BYTES, 0);
        for (row, &hash) in self.0.iter().enumerate() {
            let start = (block_of(hash, blocks) * pages + row / PAGE_ROWS) * BLOCK_BYTES;
            bits_of(hash).for_each(|(byte, bit)| body[start + byte] |= bit);
        }
        [self.0.len(), blocks].into_iter().for_each(|number| put(&mut tail, number as u64));
        Built { body, tail }
    }
}

pub struct Bloom {
    body: Box<dyn IndexBody>,
    rows: usize,
    blocks: usize,
}

impl Bloom {
    pub fn open(tail: &[u8], body: Box<dyn IndexBody>) -> Result<Self> {
        let mut tail = WireReader::of_tail(tail)?;
        Ok(Self { body, rows: tail.size()?, blocks: tail.size()? })
    }

    /// The rows of the pages that may have one of these values.
    pub fn rows(&self, values: &[Value]) -> Result<RoaringBitmap> {
        let length = self.rows.div_ceil(PAGE_ROWS) * BLOCK_BYTES;
        let mut candidates = RoaringBitmap::new();
        for value in values {
            let hash = value.digest();
            let start = (block_of(hash, self.blocks) * length) as u64;
            for (page, block) in
                self.body.read(start..start + length as u64)?.chunks(BLOCK_BYTES).enumerate()
            {
                if bits_of(hash).all(|(byte, bit)| block[byte] & bit != 0) {
                    candidates.insert_range(
                        (page * PAGE_ROWS) as u32..self.rows.min((page + 1) * PAGE_ROWS) as u32,
                    );
                }
            }
        }
        Ok(candidates)
    }
}
