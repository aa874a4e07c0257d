//! The right side, read as batches of its output columns followed by its times as ticks.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, PrimitiveArray, RecordBatch};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{ArrowPrimitiveType, DataType, Decimal128Type, Field, Schema, SchemaRef};
use thence_files::input::{Part, PartSize, Size, Slice};
use thence_files::output::Palette;
use thence_files::{Error, ErrorKind, Fault, Result};
use thence_kernels::{Event, Keys, Known, Step, Tick, Usable, Versions};

use super::axis::Wait;
use super::clock::{Clock, Ticks};
use super::keys::KeyReader;
use super::left::census;
use super::payload::Payload;
use crate::SideCounts;

/// The values of an array whose type is laid out as `T`.
pub(crate) fn ticks<T: Tick>(array: &dyn Array) -> ScalarBuffer<T> {
    let data = array.to_data();
    ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
}

pub(crate) fn ticks_array<T: Tick>(ticks: ScalarBuffer<T>) -> ArrayRef {
    Arc::new(PrimitiveArray::<T::Arrow>::new(ticks, None))
}

pub(crate) struct Right<'a> {
    keys: KeyReader,
    known: Clock,
    event: Option<Clock>,
    wait: Wait,
    pub(super) payload: Payload<'a>,
    part_size: PartSize,
    /// Where a batch has its known, event and usable ticks. A time that is stored as ticks is not
    /// held twice, so these may be output columns, and may be the same.
    places: [usize; 3],
    schema: SchemaRef,
    /// The schema with the key as a last column.
    keyed: SchemaRef,
}

/// Right rows, none with a null key or time.
pub(crate) struct RightPart {
    pub keys: Keys,
    pub batch: RecordBatch,
    pub counts: SideCounts,
}

/// The times of a batch of right rows.
pub(crate) struct Times<T: Tick>([ScalarBuffer<T>; 3]);

impl<T: Tick> Times<T> {
    pub fn versions(&self) -> Versions<'_, T> {
        let [known, event, usable] = &self.0;
        Versions { known: Known(known), event: Event(event), usable: Usable(usable) }
    }

    pub fn usable(&self) -> &[T] {
        &self.0[2]
    }
}

impl<'a> Right<'a> {
    pub(super) fn new(
        keys: KeyReader,
        (known, event, wait): (Clock, Option<Clock>, Wait),
        payload: Payload<'a>,
        part_size: PartSize,
        wide: bool,
    ) -> Self {
        let mut types: Vec<DataType> =
            payload.output_columns().into_iter().map(|c| c.data_type).collect();
        let mut place = |clock: Option<&Clock>| {
            let is_stored = |clock: &&Clock| {
                !wide && clock.is_stored_in(&payload.table.columns()[clock.column].data_type)
            };
            let stored = clock
                .filter(is_stored)
                .and_then(|clock| payload.columns.iter().position(|&c| c == clock.column));
            stored.unwrap_or_else(|| {
                types.push(if wide { Decimal128Type::DATA_TYPE } else { DataType::Int64 });
                types.len() - 1
            })
        };
        let of_known = place(Some(&known));
        let of_event = event.as_ref().map_or(of_known, |event| place(Some(event)));
        let of_usable = if matches!(wait, Wait::None) { of_known } else { place(None) };
        let schema = |types: &[DataType]| {
            Arc::new(Schema::new(
                types.iter().map(|t| Field::new("", t.clone(), true)).collect::<Vec<_>>(),
            ))
        };
        let (schema, keyed) = (schema(&types), schema(&[types, vec![keys.data_type()]].concat()));
        Self {
            keys,
            known,
            event,
            wait,
            payload,
            part_size,
            places: [of_known, of_event, of_usable],
            schema,
            keyed,
        }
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
        let size = self.payload.table.size(&self.scanned());
        let added = &self.schema.fields()[self.payload.columns.len()..];
        let added: usize =
            added.iter().filter_map(|field| field.data_type().primitive_width()).sum();
        Size { bytes: size.bytes.saturating_add(size.rows.saturating_mul(added as u64)), ..size }
    }

    pub fn scan(&self) -> impl Iterator<Item = Result<Slice<'a>>> {
        self.payload.table.scan(&self.scanned(), self.part_size)
    }

    pub fn read<T: Tick>(&self, slice: Slice<'_>) -> Result<RightPart> {
        let part = slice.load()?;
        let mut keys = self.keys.read(&part)?;
        let decoded = part.arrays(&self.decoded())?;
        let (output, clocks) = decoded.split_at(self.payload.columns.len());
        let (known, mut timed) = self.known.read::<T>(&part, &clocks[0], 0)?;
        let event =
            self.event.as_ref().map(|event| event.read(&part, &clocks[1], 0)).transpose()?;
        let usable = match &self.wait {
            Wait::None => known.clone(),
            Wait::NextDay => self.known.read(&part, &clocks[0], 1)?.0,
            Wait::Delay(delay) => self.delayed(&part, &(known.clone(), timed.clone()), delay)?,
        };
        let (event, about) = event.unwrap_or_else(|| (known.clone(), None));
        timed = NullBuffer::union(timed.as_ref(), about.as_ref());

        let mut arrays = self.payload.typed(&part, 0..output.len(), output)?;
        for (place, ticks) in self.places.into_iter().zip([known, event, usable]) {
            if place == arrays.len() {
                arrays.push(ticks_array(ticks));
            }
        }
        let mut batch = RecordBatch::try_new(self.schema.clone(), arrays)?;
        let (counts, valid) = census(&part, &keys, timed);
        if let Some(valid) = valid {
            let keep = BooleanArray::from(valid.into_inner());
            (keys, batch) = (keys.filter(&keep)?, filter_record_batch(&batch, &keep)?);
        }
        Ok(RightPart { keys, batch, counts })
    }

    fn delayed<T: Tick>(
        &self,
        part: &Part<'_>,
        (known, timed): &Ticks<T>,
        delay: &Step,
    ) -> Result<ScalarBuffer<T>> {
        let usable = |(row, &known): (usize, &T)| match super::is_valid(timed.as_ref(), row) {
            false => Ok(known),
            true => T::try_from(delay.after(known.into())).map_err(|_| {
                let error =
                    Error::new(ErrorKind::Overflow, "the delay takes this time out of range");
                part.blame(self.known.column, Fault { row, error })
            }),
        };
        known.iter().enumerate().map(usable).collect::<Result<Vec<T>>>().map(Into::into)
    }

    /// A part's batch with its keys as a last column.
    pub fn keyed(&self, part: &RightPart) -> Result<RecordBatch> {
        let arrays = [part.batch.columns(), &[part.keys.to_array()?]].concat();
        Ok(RecordBatch::try_new(self.keyed.clone(), arrays)?)
    }

    pub fn keyed_schema(&self) -> &SchemaRef {
        &self.keyed
    }

    /// The keys of a batch that [`Right::keyed`] made.
    pub fn keys_of(&self, batch: &RecordBatch) -> Keys {
        Keys::from_array(batch.column(batch.num_columns() - 1))
    }

    pub fn times_of<T: Tick>(&self, batch: &RecordBatch) -> Times<T> {
        Times(self.places.map(|place| ticks(batch.column(place))))
    }

    /// The output columns, which come first in every batch.
    pub fn output_of<'b>(&self, batch: &'b RecordBatch) -> &'b [ArrayRef] {
        &batch.columns()[..self.payload.columns.len()]
    }

    pub fn palette(&self, batch: &RecordBatch) -> Arc<Palette> {
        Palette::new(self.output_of(batch).to_vec(), batch.num_rows())
    }

    /// The palette of a part in which nothing matched.
    pub fn empty_palette(&self) -> Arc<Palette> {
        self.palette(&RecordBatch::new_empty(self.schema.clone()))
    }
}
