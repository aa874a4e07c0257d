//! The left side: its keys and times on the way in, and its rows on the way out.

use std::ops::Range;

use arrow::array::{Array, BooleanArray};
use arrow::buffer::NullBuffer;
use arrow::compute::filter;
use thence_error::Result;
use thence_files::input::{Part, PartSize, Share, Size, Slice};
use thence_files::output::{Block, Columns, Encoded, Encoder, OutputColumn, OutputFormat};
use thence_kernels::{Keys, Tick};

use super::keys::KeyReader;
use super::layout::{OutputLayout, Side};
use super::payload::Payload;
use crate::{AsOfPlan, JoinOptions, LeftRows, Matched, SideCounts, TimeCells};

pub(crate) struct Left<'a> {
    keys: KeyReader,
    /// The index of the time column.
    at: usize,
    payload: Payload<'a>,
    /// Every column that a scan must be able to give.
    scanned: Vec<usize>,
    part_size: PartSize,
    layout: &'a OutputLayout,
    inner: bool,
    /// For each output column, whether its Parquet chunks are copied without being decoded.
    copied: Vec<bool>,
    share: Option<Share>,
}

/// Counts a part's rows, and returns those that have both a key and all their times.
pub(super) fn count_valid_rows(
    part: &Part<'_>,
    keys: &Keys,
    times: Option<NullBuffer>,
) -> (SideCounts, Option<NullBuffer>) {
    let count =
        |nulls: &Option<NullBuffer>| nulls.as_ref().map_or(0, |nulls| nulls.null_count() as u64);
    let keyed = keys.nulls();
    let valid =
        NullBuffer::union(keyed.as_ref(), times.as_ref()).filter(|valid| valid.null_count() > 0);
    let null_keys = count(&keyed);
    let null_times = count(&valid) - count(&keyed);
    (SideCounts { rows: part.rows() as u64, null_keys, null_times, tally: part.tally() }, valid)
}

impl<'a> Left<'a> {
    pub(super) fn new(
        keys: KeyReader,
        at: usize,
        payload: Payload<'a>,
        part_size: PartSize,
        layout: &'a OutputLayout,
        options: &JoinOptions,
    ) -> Self {
        let scanned = [keys.indices(), vec![at], payload.columns.clone()].concat();
        let inner = options.inner && !options.holds_left;
        let output = &options.output;
        let mut copied = vec![false; payload.columns.len()];
        if output.format == OutputFormat::Parquet && !inner {
            copied =
                payload.table.copyable(&payload.columns, &scanned, part_size, output.compression);
        }
        Self { keys, at, payload, scanned, part_size, layout, inner, copied, share: None }
    }

    /// Restricts later scans to `share`. A share is cut into parts differently, so no Parquet chunk
    /// is copied.
    pub(super) fn share(&mut self, share: Option<Share>) {
        self.share = share;
        self.copied.fill(false);
    }

    pub(super) fn output_columns(&self) -> Vec<OutputColumn> {
        let columns = self.payload.output_columns().into_iter().zip(&self.copied);
        columns.map(|(column, &copied)| OutputColumn { copied, ..column }).collect()
    }

    pub fn size(&self) -> Size {
        self.payload.table.size(&self.scanned)
    }

    pub fn scan(&self) -> impl Iterator<Item = Result<Slice<'a>>> + use<'a> {
        self.payload.table.scan_share(&self.scanned, self.part_size, self.share)
    }

    pub fn read<T: Tick>(&self, part: &Part<'_>, as_of: &AsOfPlan) -> Result<LeftRows<T>> {
        let keys = self.keys.read(part)?;
        let array = part.arrays(&[self.at])?.remove(0);
        let locate_error = &|fault| part.locate_error(self.at, fault);
        let (at, timed) = as_of.left_times(TimeCells { array, locate_error })?;
        let (counts, valid) = count_valid_rows(part, &keys, timed);
        Ok(LeftRows { keys, at, valid, counts })
    }

    /// Encodes a part's rows, each beside the right row that it matched.
    pub fn emit(&self, encoder: &Encoder, matched: Matched<Part<'_>>) -> Result<Encoded> {
        let Matched { ref part, matched_rows, mut row_indices } = matched;
        let keep = row_indices
            .nulls()
            .filter(|_| self.inner)
            .map(|matched| BooleanArray::from(matched.inner().clone()));
        if let Some(keep) = &keep {
            row_indices = filter(&row_indices, keep)?.to_data().into();
        }
        let mut groups = Vec::new();
        for (side, range) in self.layout.stretches.iter().cloned() {
            if side == Side::Right {
                groups.push(Columns::Matched {
                    matched_rows: matched_rows.clone(),
                    columns: range,
                    row_indices: row_indices.clone(),
                });
                continue;
            }
            let mut start = range.start;
            for alike in self.copied[range].chunk_by(|a, b| a == b) {
                groups.push(self.columns(
                    encoder,
                    part,
                    start..start + alike.len(),
                    keep.as_ref(),
                )?);
                start += alike.len();
            }
        }
        encoder.encode(Block { rows: row_indices.len(), groups })
    }

    /// Returns a range of neighbouring output columns, in the form that takes the least work.
    fn columns(
        &self,
        encoder: &Encoder,
        part: &Part<'_>,
        range: Range<usize>,
        keep: Option<&BooleanArray>,
    ) -> Result<Columns> {
        let columns = &self.payload.columns[range.clone()];
        if self.copied[range.start] {
            let chunks =
                columns.iter().map(|&column| part.chunks(column)).collect::<Result<Vec<_>>>()?;
            return Ok(Columns::Chunks(chunks.into_iter().flatten().collect()));
        }
        if let Some(lines) =
            encoder.separator().and_then(|separator| part.lines(columns, separator))
        {
            return Ok(Columns::Lines(match keep {
                Some(keep) => lines.filter(keep.values().iter()),
                None => lines,
            }));
        }
        let mut arrays = self.payload.typed(part, range, &part.arrays(columns)?)?;
        if let Some(keep) = keep {
            arrays = arrays.iter().map(|array| filter(array, keep)).collect::<Result<_, _>>()?;
        }
        Ok(Columns::Arrays(arrays))
    }
}
