//! Temporary Arrow files of an audit, whose first column is a time.

use std::fs::File;
use std::io::BufReader;
use std::path::PathBuf;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type};
use arrow::ipc::reader::FileReader;
use datafusion_expr::LogicalPlanBuilder;
use thence_engine::Planner;
use thence_error::{Error, Result};
use thence_files::output::{OutputFormat, Target, WriteOptions};
use thence_functions::MapDataFusionError;
use thence_kernels::Axis;

/// The name of the first column of a sorted result. It starts with a newline, which no user's
/// column name does.
pub const TIME: &str = "\ntime";

/// An integer that sorts in the same order as the time that it stands for.
pub type AxisTick = i128;

/// The tick of a null time, which sorts after all others.
pub const NO_TIME: AxisTick = AxisTick::MAX;

/// A plan's rows, written to an Arrow IPC file.
pub struct SavedRows {
    pub path: PathBuf,
}

pub fn ticks(times: &ArrayRef) -> Result<Vec<AxisTick>> {
    let or_none = |tick: Option<AxisTick>| tick.unwrap_or(NO_TIME);
    Ok(match times.data_type() {
        float if float.is_floating() => {
            let floats = cast(times, &DataType::Float64)?;
            floats
                .as_primitive::<Float64Type>()
                .iter()
                .map(|time| or_none(time.and_then(Axis::float_tick).map(AxisTick::from)))
                .collect()
        }
        exact if exact.is_numeric() => {
            let scale =
                if let DataType::Decimal128(_, scale) | DataType::Decimal256(_, scale) = exact {
                    *scale
                } else {
                    0
                };
            cast(times, &DataType::Decimal128(38, scale))?
                .as_primitive::<Decimal128Type>()
                .iter()
                .map(or_none)
                .collect()
        }
        _ => cast(times, &DataType::Int64)?
            .as_primitive::<Int64Type>()
            .iter()
            .map(|time| or_none(time.map(AxisTick::from)))
            .collect(),
    })
}

impl SavedRows {
    pub fn new(planner: &Planner, rows: LogicalPlanBuilder, path: PathBuf) -> Result<Self> {
        let options =
            WriteOptions::new(Target::File(path.clone()), Some(OutputFormat::Arrow), None)?;
        planner.write(rows.build().map_df_err()?, &options)?;
        Ok(Self { path })
    }

    pub fn batches(&self) -> Result<FileReader<BufReader<File>>> {
        let file =
            File::open(&self.path).map_err(|cause| Error::io("read a temporary file", cause))?;
        Ok(FileReader::try_new_buffered(file, None)?)
    }

    /// The time of each row.
    pub fn ticks(&self) -> Result<impl Iterator<Item = Result<AxisTick>> + use<>> {
        Ok(self.batches()?.flat_map(|batch| {
            let batch_ticks =
                batch.map_err(Error::from).and_then(|batch: RecordBatch| ticks(batch.column(0)));
            let (ticks, error) = batch_ticks
                .map_or_else(|error| (Vec::new(), Some(Err(error))), |ticks| (ticks, None));
            ticks.into_iter().map(Ok).chain(error)
        }))
    }

    /// Counts the rows that have no time.
    pub fn untimed(&self) -> Result<u64> {
        self.ticks()?.map(|tick| Ok(u64::from(tick? == NO_TIME))).sum()
    }
}
