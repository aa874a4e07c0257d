//! Writes Parquet: one row group for each block, its chunks either copied or encoded by a worker.

use std::io;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, FixedSizeBinaryArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, IntervalMonthDayNanoType, IntervalUnit, Schema, TimeUnit};
use bytes::Bytes;
use parquet::arrow::arrow_writer::{ArrowRowGroupWriterFactory, compute_leaves};
use parquet::arrow::{ArrowSchemaConverter, add_encoded_arrow_schema_to_metadata};
use parquet::basic::Repetition;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::{ColumnDescPtr, Type, TypePtr};
use thence_error::{Error, ErrorKind, Result, Setting, catch_panic, message};
use thence_storage::Destination;

use super::block::pick;
use super::fields::file_field;
use super::parquet_chunk::ColumnChunk;
use super::parquet_numbers::{ChosenRows, Runs};
use super::{Block, Columns, Compression, OutputColumn, parquet_numbers, parquet_text};
use crate::conform::conform;
use crate::errors::write_error;
use crate::nested::{map_leaf_types, map_leaves};

/// How one column is encoded.
struct ColumnEncoder {
    field: Field,
    /// The schema of a file that has only this column.
    root: TypePtr,
    first_leaf: ColumnDescPtr,
    factory: ArrowRowGroupWriterFactory,
}

pub(super) struct ParquetEncoder {
    /// An encoder for each column that is not copied.
    columns: Vec<ColumnEncoder>,
    compression: Compression,
}

impl ParquetEncoder {
    pub fn open(
        columns: &[OutputColumn],
        compression: Option<Compression>,
        destination: Destination,
    ) -> Result<(Self, SerializedFileWriter<Destination>)> {
        let compression = compression.unwrap_or(Compression::Snappy);
        let mut properties = WriterProperties::builder()
            // The name also tells a reader that intervals are unsigned, as those of parquet-rs are
            // not.
            .set_created_by(format!(
                "thence version {} (build parquet-rs)",
                env!("CARGO_PKG_VERSION")
            ))
            .set_compression(compression.codec())
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true)
            .set_data_page_row_count_limit(parquet_numbers::PAGE_ROWS)
            .set_write_batch_size(8_192)
            .build();
        let shared = Arc::new(properties.clone());
        let mut encoders = Vec::new();
        let mut types = Vec::new();
        let mut declared = Vec::new();
        for column in columns {
            if let (Some(stored), true) = (&column.stored, column.copied) {
                types.push(stored.clone());
                declared.push(map_leaf_types(&column.field, interval_bytes));
                continue;
            }
            let plain = file_field(column);
            let field = map_leaf_types(&plain, |leaf| interval_bytes(leaf).or(in_millis(leaf)));
            let stored = parquet_type(&plain, column)?;
            let single_column_writer =
                SerializedFileWriter::new(io::sink(), root(vec![stored.clone()])?, shared.clone())?;
            let factory = ArrowRowGroupWriterFactory::new(
                &single_column_writer,
                Arc::new(Schema::new(vec![field.clone()])),
            );
            // Dictionaries and views are stored as plain values are, so the reader gets them back.
            let as_declared = field == plain && *column.field.data_type() != DataType::Date64;
            declared.push(match as_declared {
                true => column.field.as_ref().clone().with_nullable(true),
                false => field.clone(),
            });
            encoders.push(ColumnEncoder {
                field,
                root: single_column_writer.schema_descr().root_schema_ptr(),
                first_leaf: single_column_writer.schema_descr().column(0),
                factory,
            });
            types.push(stored);
        }
        add_encoded_arrow_schema_to_metadata(&Schema::new(declared), &mut properties);
        let writer = SerializedFileWriter::new(destination, root(types)?, Arc::new(properties))?;
        Ok((Self { columns: encoders, compression }, writer))
    }

    pub fn encode(&self, block: Block) -> Result<Vec<ColumnChunk>> {
        let mut chunks = Vec::new();
        let mut encoders = self.columns.iter();
        for group in block.groups {
            match group {
                Columns::Chunks(copied) => chunks.extend(copied),
                Columns::Matched { matched_rows, columns, row_indices } => {
                    let runs = Runs::of(&row_indices);
                    for (array, encoder) in matched_rows.arrays[columns].iter().zip(&mut encoders) {
                        self.column(encoder, array, Some(&runs), &mut chunks)?;
                    }
                }
                group => {
                    for (array, encoder) in group.into_arrays()?.iter().zip(&mut encoders) {
                        self.column(encoder, array, None, &mut chunks)?;
                    }
                }
            }
        }
        chunks.into_iter().map(ColumnChunk::checked).collect()
    }

    fn column(
        &self,
        encoder: &ColumnEncoder,
        array: &ArrayRef,
        runs: Option<&Runs>,
        chunks: &mut Vec<ColumnChunk>,
    ) -> Result<()> {
        let ColumnEncoder { field, root, first_leaf, factory } = encoder;
        let rows = runs.map_or(ChosenRows::All, ChosenRows::Matched);
        if array.data_type() == field.data_type()
            && let Some(chunk) = parquet_numbers::encode(array, rows, first_leaf, self.compression)?
        {
            chunks.push(chunk);
            return Ok(());
        }
        let found = runs.is_none().then(|| parquet_text::runs_in(array)).flatten();
        if let Some(runs) = runs.or(found.as_ref()).filter(|_| field.data_type().is_string())
            && let Some(chunk) = parquet_text::encode(array, runs, first_leaf, self.compression)?
        {
            chunks.push(chunk);
            return Ok(());
        }
        let array = runs.map_or(Ok(array.clone()), |runs| pick(array, &runs.indices))?;
        let array = map_leaves(&array, &mut |leaf| match leaf.data_type() {
            DataType::Interval(_) => stored_intervals(leaf),
            _ => Ok(leaf.clone()),
        });
        let array = array
            .and_then(|array| conform(&array, field.data_type()))
            .map_err(|error| error.in_column(field.name()))?;
        // The library gives up a chunk's bytes only to a file.
        let mut file = SerializedFileWriter::new(Vec::new(), root.clone(), Arc::default())?;
        let mut group = file.next_row_group()?;
        for (mut writer, leaf) in
            factory.create_column_writers(0)?.into_iter().zip(compute_leaves(field, &array)?)
        {
            writer.write(&leaf)?;
            writer.close()?.append_to_row_group(&mut group)?;
        }
        let group = group.close()?;
        file.flush().map_err(write_error)?;
        let bytes = Bytes::from(std::mem::take(file.inner_mut()));
        for metadata in group.columns() {
            let (start, length) = metadata.byte_range();
            let bytes = bytes.slice(start as usize..(start + length) as usize);
            chunks.push(ColumnChunk::copied(bytes, metadata, array.len())?);
        }
        Ok(())
    }
}

fn root(fields: Vec<TypePtr>) -> Result<TypePtr> {
    Ok(Arc::new(Type::group_type_builder("schema").with_fields(fields).build()?))
}

/// Maps a type in seconds to one in milliseconds, since Parquet has no unit of seconds.
fn in_millis(data_type: &DataType) -> Option<DataType> {
    match data_type {
        DataType::Timestamp(TimeUnit::Second, zone) => {
            Some(DataType::Timestamp(TimeUnit::Millisecond, zone.clone()))
        }
        DataType::Time32(TimeUnit::Second) => Some(DataType::Time32(TimeUnit::Millisecond)),
        _ => None,
    }
}

/// Maps an interval type to 12 bytes. The library cannot write whole intervals itself, and Arrow's
/// readers expect them as bytes.
fn interval_bytes(data_type: &DataType) -> Option<DataType> {
    matches!(data_type, DataType::Interval(_)).then_some(DataType::FixedSizeBinary(12))
}

/// The library's Parquet type for a field, with any annotation from the input that Arrow lacks.
fn parquet_type(field: &Field, column: &OutputColumn) -> Result<TypePtr> {
    let field = &map_leaf_types(field, |leaf| match leaf {
        // Parquet has one type of interval, which the library gives only for this unit.
        DataType::Interval(_) => Some(DataType::Interval(IntervalUnit::DayTime)),
        _ => in_millis(leaf),
    });
    let converted =
        catch_panic(|| ArrowSchemaConverter::new().convert(&Schema::new(vec![field.clone()])));
    let converted = converted
        .and_then(|result| result.map_err(|cause| cause.to_string()))
        .map_err(|cause| {
            Error::new(
                ErrorKind::Usage,
                format!("Parquet cannot hold {}: {cause}", field.data_type()),
            )
            .in_column(field.name())
            .help(message!(
                "write Arrow or JSON Lines, or leave the column out with {}",
                Setting::Select
            ))
        })?;
    let converted = converted.root_schema().get_fields()[0].clone();
    let leaf = |physical| {
        Type::primitive_type_builder(field.name(), physical).with_repetition(Repetition::OPTIONAL)
    };
    match (converted.as_ref(), column.stored.as_deref()) {
        (
            Type::PrimitiveType { physical_type, type_length, .. },
            Some(Type::PrimitiveType { physical_type: stored, basic_info, precision, .. }),
        ) if physical_type == stored
            && *precision <= 0
            && basic_info.logical_type_ref().is_some() =>
        {
            let annotated = leaf(*stored).with_logical_type(basic_info.logical_type_ref().cloned());
            Ok(Arc::new(annotated.with_length(*type_length).build()?))
        }
        _ => Ok(converted),
    }
}

/// Encodes intervals as three little-endian words: months, days and milliseconds. Readers take the
/// milliseconds as unsigned, so a negative number of them would come back as 49 days.
fn stored_intervals(intervals: &ArrayRef) -> Result<ArrayRef> {
    let intervals = cast(intervals, &DataType::Interval(IntervalUnit::MonthDayNano))?;
    let mut bytes = Vec::<u8>::with_capacity(intervals.len() * 12);
    for interval in intervals.as_primitive::<IntervalMonthDayNanoType>() {
        let interval = interval.unwrap_or_default();
        let millis = u32::try_from(interval.nanoseconds / 1_000_000).ok();
        let millis = millis.filter(|_| interval.nanoseconds % 1_000_000 == 0).ok_or_else(|| {
            let message = "Parquet holds the time of an interval only in whole milliseconds, \
                           from 0 to 1,193 hours";
            Error::new(ErrorKind::Usage, message)
                .help("write its seconds, as in epoch(x), or write Arrow")
        })?;
        let words = [interval.months as u32, interval.days as u32, millis];
        bytes.extend(words.map(u32::to_le_bytes).as_flattened());
    }
    Ok(Arc::new(FixedSizeBinaryArray::new(12, bytes.into(), intervals.logical_nulls())))
}
