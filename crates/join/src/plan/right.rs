//! The right side, read as batches of its output columns followed by its times as ticks.

use arrow::buffer::NullBuffer;
use thence_error::Result;
use thence_files::input::{Part, PartSize, Share, Size, Slice};
use thence_kernels::Tick;

use super::clock::TickReader;
use super::keys::KeyReader;
use super::lag::Lag;
use super::left::count_valid_rows;
use super::payload::Payload;
use crate::{RightPart, RightSchema};

pub(crate) struct Right<'a> {
    keys: KeyReader,
    pub(super) known: TickReader,
    event: Option<TickReader>,
    lag: Lag,
    pub(super) payload: Payload<'a>,
    part_size: PartSize,
    pub schema: RightSchema,
    pub(super) share: Option<Share>,
}

impl<'a> Right<'a> {
    pub(super) fn new(
        keys: KeyReader,
        (known, event, lag): (TickReader, Option<TickReader>, Lag),
        payload: Payload<'a>,
        part_size: PartSize,
        wide: bool,
    ) -> Self {
        let types = payload.output_columns().into_iter().map(|c| c.data_type).collect();
        let stored = |clock: &TickReader| {
            let is_stored = clock.is_stored_in(&payload.table.columns()[clock.column].data_type);
            payload.columns.iter().position(|&column| is_stored && column == clock.column)
        };
        let times = (stored(&known), event.as_ref().map(stored), lag.is_some());
        let schema = RightSchema::new(types, keys.data_type(), times, wide);
        Self { keys, known, event, lag, payload, part_size, schema, share: None }
    }

    /// The output columns, then the known time and any event.
    fn decoded(&self) -> Vec<usize> {
        let clocks = [&self.known].into_iter().chain(&self.event);
        self.payload.columns.iter().copied().chain(clocks.map(|clock| clock.column)).collect()
    }

    fn scanned(&self) -> Vec<usize> {
        [self.decoded(), self.keys.indices()].concat()
    }

    pub fn size(&self) -> Size {
        self.schema.with_ticks(self.payload.table.size(&self.scanned()))
    }

    pub fn scan(&self) -> impl Iterator<Item = Result<Slice<'a>>> + use<'a> {
        self.payload.table.scan_share(&self.scanned(), self.part_size, self.share)
    }

    pub fn read<T: Tick>(&self, part: &Part<'_>) -> Result<RightPart> {
        let keys = self.keys.read(part)?;
        let decoded = part.arrays(&self.decoded())?;
        let (output, clocks) = decoded.split_at(self.payload.columns.len());
        let known = self.known.read::<T>(part, &clocks[0])?;
        let locate_error = |fault| part.locate_error(self.known.column, fault);
        let usable = self.lag.usable((&self.known, &clocks[0]), &known, &locate_error)?;
        let (known, mut timed) = known;
        let event = self.event.as_ref().map(|event| event.read(part, &clocks[1])).transpose()?;

        let (event, about) = event.unwrap_or_else(|| (known.clone(), None));
        timed = NullBuffer::union(timed.as_ref(), about.as_ref());

        let arrays = self.payload.typed(part, 0..output.len(), output)?;
        let (counts, valid) = count_valid_rows(part, &keys, timed);
        Ok(RightPart { counts, ..self.schema.part(keys, arrays, [known, event, usable], valid)? })
    }
}
