//! Parquet files. A part is one row group where it can be, and then its columns are decoded only
//! on demand, by a worker, or copied to the output without being decoded at all.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, IntervalMonthDayNanoArray, RecordBatch};
use arrow::datatypes::{
    DataType, Field, IntervalDayTimeType, IntervalMonthDayNano, IntervalUnit,
    IntervalYearMonthType, Schema, TimeUnit, TimestampSecondType,
};
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader,
    ParquetRecordBatchReaderBuilder, RowGroups,
};
use parquet::arrow::{ArrowWriter, ProjectionMask, parquet_to_arrow_field_levels};
use parquet::basic::{Compression, Type as Physical};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::properties::WriterProperties;
use parquet::schema::types::TypePtr;
use thence_error::{Position, Result};
use thence_storage::SharedFile;

use super::copying::kept;
use super::parquet_bytes::ParquetBytes;
use super::parquet_pages::GroupPages;
use super::reader::{FileScan, Out, PendingRows, Reader, RowFilter, Rows, scan_decoded};
use super::source::ByteSource;
use super::{FileColumn, PartSize, Size, parquet_footer};
use crate::conform::plain_type;
use crate::errors::{damaged, decode};
use crate::nested::{any_leaf, leaves, map_leaf_types, map_leaves};
use crate::output::ColumnChunk;

const FORMAT: &str = "Parquet";

/// Row groups smaller than this are read several at a time.
const FEW_ROWS: usize = 16_384;

pub(super) struct ParquetReader {
    source: ByteSource,
    columns: Vec<FileColumn>,
    /// For each column, the range of its Parquet leaf columns.
    leaves: Vec<Range<usize>>,
    /// The footer, with a schema that decodes each column to its plain type where it can.
    plain: ArrowReaderMetadata,
    /// The footer again, with a schema that decodes text as dictionaries, and the months of
    /// intervals in place of their days.
    other: ArrowReaderMetadata,
    /// Whether parquet-rs wrote the file. Parquet's intervals are unsigned, but that writer stores
    /// negative ones in two's complement.
    has_signed_intervals: bool,
}

/// Row groups that make one part, or, with `batch_rows`, one row group that makes several.
struct GroupRun {
    groups: Range<usize>,
    first_row: u64,
    rows: usize,
    batch_rows: Option<usize>,
}

impl ParquetReader {
    pub fn open(source: ByteSource) -> Result<Self> {
        let file = source.file()?;
        let footer = decode(FORMAT, || parquet_footer::load(&file))?;
        let schema = footer.parquet_schema();
        let stored = schema.root_schema().get_fields();
        if stored.len() != footer.schema().fields().len() {
            return Err(damaged(FORMAT, "it has a group with no columns"));
        }
        let mut leaves = vec![0..0; stored.len()];
        for leaf in 0..schema.num_columns() {
            let range = &mut leaves[schema.get_column_root_idx(leaf)];
            *range = if Range::is_empty(range) { leaf } else { range.start }..leaf + 1;
        }
        let fields = footer.schema().fields().iter().zip(stored);
        let columns =
            fields.map(|(field, stored)| FileColumn::declared(field.clone(), Some(stored.clone())));
        let columns = columns.collect();
        let plain = footer.clone();
        let other = footer.clone();
        let writer = footer.metadata().file_metadata().created_by().unwrap_or_default();
        let has_signed_intervals = writer.starts_with("parquet-rs");
        let mut reader = Self { source, columns, leaves, plain, other, has_signed_intervals };
        reader.choose_types(&footer, &file)?;
        Ok(reader)
    }

    fn largest_group(&self) -> usize {
        self.plain
            .metadata()
            .row_groups()
            .iter()
            .map(|group| group.num_rows() as usize)
            .max()
            .unwrap_or(0)
    }

    /// Corrects the library's choice of type where it would lose something or cost a copy.
    fn choose_types(&mut self, footer: &ArrowReaderMetadata, file: &SharedFile) -> Result<()> {
        let mut plain = Vec::new();
        let mut other = Vec::new();
        for index in 0..self.columns.len() {
            let column = &self.columns[index];
            let mut far = self.far_leaves(footer, file, index)?;
            if is_stored_text(column) {
                plain.push(plain_type(column.field.data_type()));
                other.push(DataType::Dictionary(DataType::UInt32.into(), DataType::Utf8.into()));
                continue;
            }
            far.reverse();
            let field = map_leaf_types(&column.field, |leaf| match (far.pop(), leaf) {
                (Some(true), DataType::Timestamp(_, zone)) => {
                    Some(DataType::Timestamp(TimeUnit::Microsecond, zone.clone()))
                }
                _ => None,
            });
            let with_intervals = |unit| {
                map_leaf_types(&field, |leaf| is_interval(leaf).then_some(DataType::Interval(unit)))
            };
            plain.push(with_intervals(IntervalUnit::DayTime).data_type().clone());
            other.push(with_intervals(IntervalUnit::YearMonth).data_type().clone());
            let field = Arc::new(with_intervals(IntervalUnit::MonthDayNano));
            self.columns[index] = FileColumn::declared(field, column.stored.clone());
        }
        (self.plain, self.other) = (with_types(footer, plain)?, with_types(footer, other)?);
        Ok(())
    }

    /// For each leaf of a column, whether it has old 96-bit timestamps that would wrap round as
    /// 64-bit nanoseconds.
    fn far_leaves(
        &self,
        footer: &ArrowReaderMetadata,
        file: &SharedFile,
        column: usize,
    ) -> Result<Vec<bool>> {
        let stored = &footer.parquet_schema().columns()[self.leaves[column].clone()];
        let is_int96 = || stored.iter().map(|leaf| leaf.physical_type() == Physical::INT96);
        let mut far = vec![false; stored.len()];
        if !is_int96().any(|is_int96| is_int96) {
            return Ok(far);
        }
        let fields = footer.schema().fields();
        let mut flags = is_int96();
        let in_seconds = map_leaf_types(&fields[column], |_| {
            flags.next()?.then_some(DataType::Timestamp(TimeUnit::Second, None))
        });
        let mut types: Vec<DataType> = fields.iter().map(|f| f.data_type().clone()).collect();
        types[column] = in_seconds.data_type().clone();
        let groups = 0..footer.metadata().num_row_groups();
        let is_far = |seconds: i64| seconds.unsigned_abs() >= i64::MAX as u64 / 1_000_000_000;
        for batch in read(file, &with_types(footer, types)?, groups, &[column], 1 << 16)? {
            let arrays = leaves(batch?.column(0));
            for ((far, array), is_int96) in far.iter_mut().zip(arrays).zip(is_int96()) {
                *far |= is_int96
                    && array.as_primitive::<TimestampSecondType>().iter().flatten().any(is_far);
            }
            if far.iter().copied().eq(is_int96()) {
                break;
            }
        }
        Ok(far)
    }

    fn has_intervals(&self, column: usize) -> bool {
        any_leaf(&self.columns[column].field, &|leaf| is_interval(leaf.data_type()))
    }

    fn chunks(&self, group: usize, column: usize) -> &[ColumnChunkMetaData] {
        &self.plain.metadata().row_group(group).columns()[self.leaves[column].clone()]
    }

    fn group_size(&self, group: usize, columns: &[usize]) -> Size {
        let chunks = columns.iter().flat_map(|&column| self.chunks(group, column));
        let rows = self.plain.metadata().row_group(group).num_rows().max(0) as u64;
        Size { rows, bytes: chunks.map(decoded_bytes).fold(0, u64::saturating_add) }
    }

    fn cuts(&self, columns: &[usize], part: PartSize) -> Vec<GroupRun> {
        let mut cuts = Vec::<GroupRun>::new();
        let mut first_row = 0;
        for group in 0..self.plain.metadata().num_row_groups() {
            let size = self.group_size(group, columns);
            let rows = size.rows as usize;
            let max_rows = size.rows_in(part);
            match cuts.last_mut() {
                _ if rows == 0 => {}
                Some(last)
                    if rows < FEW_ROWS && last.is_small() && last.rows + rows <= max_rows =>
                {
                    (last.groups.end, last.rows) = (group + 1, last.rows + rows);
                }
                _ => {
                    let batch_rows =
                        (rows > max_rows).then(|| rows.div_ceil(rows.div_ceil(max_rows)));
                    cuts.push(GroupRun { groups: group..group + 1, first_row, rows, batch_rows });
                }
            }
            first_row += size.rows;
        }
        cuts
    }

    fn batches(
        &self,
        file: &SharedFile,
        groups: Range<usize>,
        columns: &[usize],
        rows: usize,
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
        // The library reads an interval's months, or its days and milliseconds, but not both.
        let is_signed = self.has_signed_intervals;
        let intervals = (0..columns.len()).filter(|&i| self.has_intervals(columns[i]));
        let (indices, intervals): (Vec<_>, Vec<_>) = intervals.map(|i| (i, columns[i])).unzip();
        let months = (!indices.is_empty())
            .then(|| read(file, &self.other, groups.clone(), &intervals, rows));
        let mut months = months.transpose()?;
        Ok(read(file, &self.plain, groups, columns, rows)?.map(move |batch| {
            let Some(months) = months.as_mut().and_then(Iterator::next) else { return batch };
            let mut arrays = batch?.columns().to_vec();
            for (&index, months) in indices.iter().zip(months?.columns()) {
                let mut months = leaves(months).into_iter();
                arrays[index] = map_leaves(&arrays[index], &mut |leaf| {
                    let months = months.next().filter(|_| is_interval(leaf.data_type()));
                    Ok(months
                        .map_or(leaf.clone(), |months| whole_intervals(&months, leaf, is_signed)))
                })?;
            }
            Ok(RecordBatch::try_from_iter(arrays.into_iter().map(|array| ("", array)))?)
        }))
    }
}

impl GroupRun {
    fn is_small(&self) -> bool {
        self.batch_rows.is_none() && self.rows < FEW_ROWS * self.groups.len().min(16)
    }
}

fn is_interval(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Interval(_))
}

/// Whether a column is text both once read and in the file. A UUID is text only once read.
fn is_stored_text(column: &FileColumn) -> bool {
    column.is_text() && plain_type(column.field.data_type()) == column.data_type
}

fn with_types(footer: &ArrowReaderMetadata, types: Vec<DataType>) -> Result<ArrowReaderMetadata> {
    if footer.schema().fields().iter().map(|field| field.data_type()).eq(&types) {
        return Ok(footer.clone());
    }
    let fields = footer.schema().fields().iter().zip(types);
    let fields: Vec<Field> =
        fields.map(|(field, to)| field.as_ref().clone().with_data_type(to)).collect();
    let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
    decode(FORMAT, || ArrowReaderMetadata::try_new(footer.metadata().clone(), options))
}

fn read(
    file: &SharedFile,
    footer: &ArrowReaderMetadata,
    groups: Range<usize>,
    columns: &[usize],
    rows: usize,
) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
    let mut batches = decode(FORMAT, || {
        let schema = footer.parquet_schema();
        let wanted = ProjectionMask::roots(schema, columns.iter().copied());
        let levels = parquet_to_arrow_field_levels(schema, wanted, Some(footer.schema().fields()))?;
        let pages = GroupPages { file: file.clone(), footer: footer.metadata().clone(), groups };
        ParquetRecordBatchReader::try_new_with_row_groups(
            &levels,
            &pages,
            rows.min(pages.num_rows()),
            None,
        )
    })?;
    Ok(std::iter::from_fn(move || decode(FORMAT, || batches.next().transpose()).transpose()))
}

fn whole_intervals(months: &ArrayRef, days: &ArrayRef, is_signed: bool) -> ArrayRef {
    let months = months.as_primitive::<IntervalYearMonthType>().values();
    let pairs = months.iter().zip(days.as_primitive::<IntervalDayTimeType>());
    let whole = pairs.map(|(&months, rest)| {
        let (days, millis) = rest.map(|rest| (rest.days, rest.milliseconds))?;
        let millis = if is_signed { i64::from(millis) } else { i64::from(millis as u32) };
        Some(IntervalMonthDayNano::new(months, days, millis * 1_000_000))
    });
    Arc::new(whole.collect::<IntervalMonthDayNanoArray>())
}

fn decoded_bytes(chunk: &ColumnChunkMetaData) -> u64 {
    let values = chunk.num_values();
    let bytes = match chunk.column_type() {
        Physical::BOOLEAN => values / 8,
        Physical::INT32 | Physical::FLOAT => values.saturating_mul(4),
        Physical::INT64 | Physical::DOUBLE | Physical::INT96 => values.saturating_mul(8),
        Physical::FIXED_LEN_BYTE_ARRAY => {
            values.saturating_mul(chunk.column_descr().type_length().max(16).into())
        }
        Physical::BYTE_ARRAY => {
            // A dictionary hides how long the values are. The largest is a fair sample.
            let sample = chunk.statistics().and_then(|s| s.max_bytes_opt()).map_or(16, <[u8]>::len);
            let guess = chunk.uncompressed_size().max(values.saturating_mul(sample as i64));
            chunk
                .unencoded_byte_array_data_bytes()
                .unwrap_or(guess)
                .saturating_add(values.saturating_mul(8))
        }
    };
    bytes.max(0) as u64
}

impl Reader for ParquetReader {
    fn copy(&self, keeps: RowFilter<'_>, out: Out<'_>) -> Result<()> {
        let file = self.source.file()?;
        let footer = decode(FORMAT, || parquet_footer::load(&file))?;
        let builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(ParquetBytes(file), footer);
        // Other programs keep their own types, and the name of an index, here.
        let notes = builder.metadata().file_metadata().key_value_metadata().cloned();
        let properties = WriterProperties::builder().set_key_value_metadata(notes).build();
        let mut writer = ArrowWriter::try_new(out, builder.schema().clone(), Some(properties))?;
        let mut batches = decode(FORMAT, || builder.build())?;
        while let Some(batch) = decode(FORMAT, || batches.next().transpose())? {
            writer.write(&kept(&batch, keeps)?)?;
        }
        Ok(writer.close().map(drop)?)
    }

    fn columns(&self) -> Vec<FileColumn> {
        self.columns.clone()
    }

    fn size(&self, columns: &[usize]) -> Size {
        let groups = 0..self.plain.metadata().num_row_groups();
        groups.map(|group| self.group_size(group, columns)).sum()
    }

    fn scan(&self, columns: Vec<usize>, size: PartSize) -> Result<FileScan<'_>> {
        self.scan_near(columns, size, 0..u64::MAX, 0)
    }

    fn scan_near(
        &self,
        columns: Vec<usize>,
        size: PartSize,
        wanted: std::ops::Range<u64>,
        rows: u64,
    ) -> Result<FileScan<'_>> {
        // A row group goes to one process, and is not cut for the sake of equal shares.
        let cuts = if rows == 0 {
            self.cuts(&columns, size)
        } else {
            self.cuts(
                &columns,
                PartSize { rows: size.rows.max(self.largest_group().min(1 << 21)), ..size },
            )
        };
        let file = self.source.file()?;
        let parts = cuts.into_iter().filter(move |cut| wanted.contains(&cut.first_row)).flat_map(
            move |cut| -> FileScan<'_> {
                let Some(rows) = cut.batch_rows else {
                    let rows = Box::new(GroupRows { reader: self, file: file.clone(), cut });
                    return Box::new(
                        [Ok(Box::new(move || Ok(rows as Box<dyn Rows>)) as PendingRows)]
                            .into_iter(),
                    );
                };
                match self.batches(&file, cut.groups, &columns, rows) {
                    Ok(batches) => scan_decoded(batches, columns.clone(), cut.first_row),
                    Err(error) => Box::new([Err(error)].into_iter()),
                }
            },
        );
        Ok(Box::new(parts))
    }

    fn keeps_groups(&self, columns: &[usize], part: PartSize) -> bool {
        self.cuts(columns, part).iter().all(|cut| cut.groups.len() == 1 && cut.batch_rows.is_none())
    }

    fn stored_as(&self, column: usize, accepts: &dyn Fn(Compression) -> bool) -> Option<&TypePtr> {
        let groups = 0..self.plain.metadata().num_row_groups();
        let mut chunks = groups.flat_map(|group| self.chunks(group, column));
        self.columns[column]
            .stored
            .as_ref()
            .filter(|_| !(self.has_signed_intervals && self.has_intervals(column)))
            .filter(|_| chunks.all(|chunk| accepts(chunk.compression())))
    }
}

/// A part made of whole row groups, whose columns are decoded on demand.
struct GroupRows<'a> {
    reader: &'a ParquetReader,
    file: SharedFile,
    cut: GroupRun,
}

impl GroupRows<'_> {
    fn only(
        &self,
        mut batches: impl Iterator<Item = Result<RecordBatch>>,
    ) -> Result<Vec<ArrayRef>> {
        let batch = batches.next().transpose()?.filter(|batch| batch.num_rows() == self.cut.rows);
        let short = || damaged(FORMAT, "a column has fewer rows than the footer says");
        Ok(batch.ok_or_else(short)?.columns().to_vec())
    }
}

impl Rows for GroupRows<'_> {
    fn count(&self) -> usize {
        self.cut.rows
    }

    fn arrays(&self, columns: &[usize]) -> Result<Vec<ArrayRef>> {
        self.only(self.reader.batches(
            &self.file,
            self.cut.groups.clone(),
            columns,
            self.cut.rows,
        )?)
    }

    fn coded(&self, column: usize) -> Result<Option<ArrayRef>> {
        let Self { reader, file, cut } = self;
        let is_coded = |chunk: &ColumnChunkMetaData| {
            // A chunk whose dictionary overflowed takes more than a few bytes for each value.
            chunk.encodings().any(|e| e.to_string().ends_with("DICTIONARY"))
                && chunk.uncompressed_size() < chunk.num_values().saturating_mul(6)
        };
        let whole = cut.groups.len() == 1 && is_stored_text(&reader.columns[column]);
        if !whole || !reader.chunks(cut.groups.start, column).iter().all(is_coded) {
            return Ok(None);
        }
        Ok(self.only(read(file, &reader.other, cut.groups.clone(), &[column], cut.rows)?)?.pop())
    }

    fn position(&self, row: usize) -> Position {
        Position::Row(self.cut.first_row + row as u64 + 1)
    }

    fn chunks(&self, column: usize) -> Result<Option<Vec<ColumnChunk>>> {
        let chunk = |metadata: &ColumnChunkMetaData| {
            decode(FORMAT, || {
                let (offset, length) = metadata.byte_range();
                let bytes = self.file.read_range(offset, length as usize)?;
                ColumnChunk::copied(bytes.into(), metadata, self.cut.rows)
            })
        };
        let chunks = self.reader.chunks(self.cut.groups.start, column).iter().map(chunk);
        (self.cut.groups.len() == 1).then(|| chunks.collect()).transpose()
    }
}
