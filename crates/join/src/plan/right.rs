//! The right side, read as batches of its output columns followed by its times as ticks.

use thence_error::Result;
use thence_files::input::{Part, PartSize, Share, Size, Slice};
use thence_kernels::Tick;

use super::keys::KeyReader;
use super::left::count_valid_rows;
use super::payload::Payload;
use crate::{AsOfPlan, KeptColumn, RightPart, RightSchema, RightTimeColumns, TimeCells, TimedRows};

pub(crate) struct Right<'a> {
    keys: KeyReader,
    times: RightTimeColumns,
    pub(super) payload: Payload<'a>,
    part_size: PartSize,
    pub schema: RightSchema,
    pub(super) share: Option<Share>,
}

impl<'a> Right<'a> {
    pub(super) fn new(
        as_of: &AsOfPlan,
        keys: KeyReader,
        times: RightTimeColumns,
        payload: Payload<'a>,
        part_size: PartSize,
    ) -> Self {
        let kept = payload.columns.iter().zip(payload.output_columns()).map(|(&column, output)| {
            KeptColumn {
                column,
                stored_type: payload.table.columns()[column].data_type.clone(),
                output_type: output.data_type,
            }
        });
        let schema = as_of.right_schema(kept.collect(), keys.data_type(), times);
        Self { keys, times, payload, part_size, schema, share: None }
    }

    /// The output columns, then the known time and any event.
    fn decoded(&self) -> Vec<usize> {
        self.payload
            .columns
            .iter()
            .copied()
            .chain([self.times.known])
            .chain(self.times.event)
            .collect()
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

    pub fn read<T: Tick>(&self, part: &Part<'_>, as_of: &AsOfPlan) -> Result<RightPart> {
        let keys = self.keys.read(part)?;
        let decoded = part.arrays(&self.decoded())?;
        let (output, times) = decoded.split_at(self.payload.columns.len());
        let locate_in = |column| move |fault| part.locate_error(column, fault);
        let locate_event = self.times.event.map(locate_in);
        let known =
            TimeCells { array: times[0].clone(), locate_error: &locate_in(self.times.known) };
        let event = locate_event
            .as_ref()
            .map(|locate_error| TimeCells { array: times[1].clone(), locate_error });
        let TimedRows { times, has_times, .. } = as_of.right_times::<T>(known, event)?;

        let arrays = self.payload.typed(part, 0..output.len(), output)?;
        let (counts, valid) = count_valid_rows(part, &keys, has_times);
        Ok(RightPart { counts, ..self.schema.part(keys, arrays, times, valid)? })
    }
}
