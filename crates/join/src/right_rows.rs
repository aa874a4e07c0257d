//! Right rows as the strategies hold them: batches of output columns, then times as ticks.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{ArrowPrimitiveType, DataType, Decimal128Type, Field, Schema, SchemaRef};
use thence_error::Result;
use thence_files::input::Size;
use thence_files::output::MatchedRows;
use thence_kernels::{Event, Keys, Known, Tick, Usable, Versions};

use crate::arrays::{ticks, ticks_array};
use crate::{SideCounts, TickWidth};

/// Right rows, none with a null key or time.
pub struct RightPart {
    pub(crate) keys: Keys,
    pub(crate) batch: RecordBatch,
    pub(crate) counts: SideCounts,
}

/// The known, event and usable times of a batch of right rows.
pub struct RightTimes<T: Tick> {
    pub known: ScalarBuffer<T>,
    pub event: ScalarBuffer<T>,
    pub usable: ScalarBuffer<T>,
}

impl<T: Tick> RightTimes<T> {
    pub fn versions(&self) -> Versions<'_, T> {
        Versions {
            known: Known(&self.known),
            event: Event(&self.event),
            usable: Usable(&self.usable),
        }
    }
}

/// Which of a join's output columns already hold its right times as 64-bit ticks.
pub(crate) struct StoredTimes {
    pub known: Option<usize>,
    /// `None` if the join has no event.
    pub event: Option<Option<usize>>,
    /// Whether rows are usable only some time after they are known.
    pub has_lag: bool,
}

/// The column indices of the ticks in a batch. A time that is stored as ticks is not held twice, so
/// these may be output columns, and may be the same.
#[derive(Clone, Copy)]
struct TickColumns {
    known: usize,
    event: usize,
    usable: usize,
}

/// The layout of a batch of right rows: which columns are output, and which hold ticks.
#[derive(Clone)]
pub struct RightSchema {
    outputs: usize,
    tick_columns: TickColumns,
    schema: SchemaRef,
    /// The schema with the key as a last column.
    keyed: SchemaRef,
}

impl RightSchema {
    /// Lays out batches whose output columns have these `types`.
    pub(crate) fn new(
        mut types: Vec<DataType>,
        key: DataType,
        stored: StoredTimes,
        width: TickWidth,
    ) -> Self {
        let wide = width == TickWidth::Wide;
        let outputs = types.len();
        let mut column_index = |stored: Option<usize>| {
            stored.filter(|_| !wide).unwrap_or_else(|| {
                types.push(if wide { Decimal128Type::DATA_TYPE } else { DataType::Int64 });
                types.len() - 1
            })
        };
        let known = column_index(stored.known);
        let event = stored.event.map_or(known, &mut column_index);
        let usable = if stored.has_lag { column_index(None) } else { known };
        let schema = |types: &[DataType]| {
            let fields = types.iter().map(|data_type| Field::new("", data_type.clone(), true));
            Arc::new(Schema::new(fields.collect::<Vec<_>>()))
        };
        Self {
            outputs,
            tick_columns: TickColumns { known, event, usable },
            schema: schema(&types),
            keyed: schema(&[types, vec![key]].concat()),
        }
    }

    /// Builds a part from the `valid` rows.
    pub fn part<T: Tick>(
        &self,
        mut keys: Keys,
        mut arrays: Vec<ArrayRef>,
        times: RightTimes<T>,
        valid: Option<NullBuffer>,
    ) -> Result<RightPart> {
        let TickColumns { known, event, usable } = self.tick_columns;
        for (index, ticks) in [(known, times.known), (event, times.event), (usable, times.usable)] {
            if index == arrays.len() {
                arrays.push(ticks_array(ticks));
            }
        }
        let mut batch = RecordBatch::try_new(self.schema.clone(), arrays)?;
        if let Some(valid) = valid {
            let keep = BooleanArray::from(valid.into_inner());
            (keys, batch) = (keys.filter(&keep)?, filter_record_batch(&batch, &keep)?);
        }
        Ok(RightPart { keys, batch, counts: SideCounts::default() })
    }

    /// The size of some rows once their ticks are added.
    pub fn with_ticks(&self, size: Size) -> Size {
        let added = self.schema.fields()[self.outputs..].iter();
        let added: usize = added.filter_map(|field| field.data_type().primitive_width()).sum();
        Size { bytes: size.bytes.saturating_add(size.rows.saturating_mul(added as u64)), ..size }
    }

    /// A part's batch with its keys as a last column.
    pub(crate) fn keyed(&self, part: &RightPart) -> Result<RecordBatch> {
        let arrays = [part.batch.columns(), &[part.keys.to_array()?]].concat();
        Ok(RecordBatch::try_new(self.keyed.clone(), arrays)?)
    }

    /// The inverse of [`Self::keyed`]: splits the keys off a batch's last column.
    pub(crate) fn unkeyed(&self, keyed: &RecordBatch) -> Result<RightPart> {
        let batch = RecordBatch::try_new(
            self.schema.clone(),
            keyed.columns()[..keyed.num_columns() - 1].to_vec(),
        )?;
        Ok(RightPart { keys: self.keys_of(keyed), batch, counts: SideCounts::default() })
    }

    pub(crate) fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    pub(crate) fn keyed_schema(&self) -> &SchemaRef {
        &self.keyed
    }

    /// The keys of a batch that [`RightSchema::keyed`] made.
    pub(crate) fn keys_of(&self, batch: &RecordBatch) -> Keys {
        Keys::from_array(batch.column(batch.num_columns() - 1))
    }

    pub(crate) fn times_of<T: Tick>(&self, batch: &RecordBatch) -> RightTimes<T> {
        let TickColumns { known, event, usable } = self.tick_columns;
        let ticks_in = |column| ticks(batch.column(column));
        RightTimes { known: ticks_in(known), event: ticks_in(event), usable: ticks_in(usable) }
    }

    /// The output columns, which come first in every batch.
    pub(crate) fn output_of<'b>(&self, batch: &'b RecordBatch) -> &'b [ArrayRef] {
        &batch.columns()[..self.outputs]
    }

    pub(crate) fn matched_rows(&self, batch: &RecordBatch) -> Arc<MatchedRows> {
        MatchedRows::new(self.output_of(batch).to_vec(), batch.num_rows())
    }

    /// The empty matched rows of a part in which nothing matched.
    pub(crate) fn no_matched_rows(&self) -> Arc<MatchedRows> {
        self.matched_rows(&RecordBatch::new_empty(self.schema.clone()))
    }
}
