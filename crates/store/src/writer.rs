//! Writes rows as segments of plain Parquet. Workers encode row groups, and one thread writes them
//! in order.

use std::io;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::compute::concat;
use arrow::datatypes::{DataType, Field as ArrowField, FieldRef, Schema};
use parquet::arrow::arrow_writer::{ArrowRowGroupWriterFactory, compute_leaves};
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use parquet::basic::{Compression, Encoding};
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};
use parquet::file::writer::SerializedFileWriter;
use thence_error::{Error, Result};
use thence_files::output::{ColumnChunk, write_row_group};
use thence_index::{Bounds, Cells, PAGE_ROWS};
use thence_runtime::{Pool, batch_bytes};

use crate::checked::Checking;
use crate::{DataFile, Drafts, Field, Label, ORDINAL, Segment};

/// Each row group repeats the dictionaries, so they are large. Pages keep a point lookup small.
const GROUP_ROWS: usize = 1 << 19;
const SAMPLE_ROWS: usize = 1 << 12;

/// How a column chunk is encoded.
#[derive(Clone, Copy)]
enum ChunkEncoding {
    Dictionary,
    /// Whole numbers, as packed differences.
    Delta,
    Plain,
}

fn properties() -> WriterPropertiesBuilder {
    WriterProperties::builder()
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_data_page_row_count_limit(PAGE_ROWS)
        .set_write_batch_size(PAGE_ROWS / 4)
        .set_dictionary_page_size_limit(2 << 20)
}

impl ChunkEncoding {
    fn properties(self, data_type: &DataType) -> WriterProperties {
        let direct = properties().set_dictionary_enabled(false);
        match self {
            Self::Dictionary => properties().set_compression(Compression::SNAPPY),
            Self::Delta => direct.set_encoding(Encoding::DELTA_BINARY_PACKED),
            Self::Plain if data_type.is_primitive() => direct.set_compression(Compression::SNAPPY),
            Self::Plain => direct.set_compression(Compression::ZSTD(Default::default())),
        }
        .build()
    }

    /// Chooses the encoding from a sample, since a dictionary that overflows has cost its time for
    /// nothing.
    fn of(array: &ArrayRef) -> Result<Self> {
        let data_type = array.data_type();
        if !Cells::takes(data_type) {
            return Ok(Self::Dictionary);
        }
        let sample = array.slice(0, array.len().min(SAMPLE_ROWS));
        let digests = Cells::of(&sample)?.digests();
        let distinct = foldhash::HashSet::from_iter(&digests).len();
        if !data_type.is_integer() && !data_type.is_temporal() {
            return Ok(if 100 * distinct < 99 * digests.len() {
                Self::Dictionary
            } else {
                Self::Plain
            });
        }
        let Bounds(least, greatest, _) = Bounds::of(&sample)?;
        let range =
            greatest.whole().zip(least.whole()).map_or(0, |(greatest, least)| greatest - least);
        Ok(if 4 * distinct < digests.len() && range > 16 * distinct as i128 {
            Self::Dictionary
        } else {
            Self::Delta
        })
    }
}

/// The rows of one row group, and whether they begin a segment.
struct RowGroup {
    label: Label,
    is_first: bool,
    batches: Vec<RecordBatch>,
    rows: usize,
    bytes: usize,
}

struct EncodedGroup {
    chunks: Vec<ColumnChunk>,
    bounds: Vec<Option<Bounds>>,
}

/// The segment file that is being written.
struct OpenFile {
    writer: SerializedFileWriter<Checking>,
    label: Label,
    rows: u64,
    bounds: Vec<Option<Bounds>>,
}

pub struct SegmentWriter<'d> {
    pub drafts: &'d Drafts<'d>,
    /// The fields to store. If the ordinal is not among them, ordinals count from 0 in the order
    /// that the rows are given.
    pub fields: Vec<Field>,
    /// The template for each segment, which supplies all that does not depend on its rows.
    pub like: Segment,
    pub segment_rows: u64,
    pub group_bytes: usize,
}

impl<'d> SegmentWriter<'d> {
    fn arrow_fields(&self) -> Vec<FieldRef> {
        self.fields
            .iter()
            .map(|field| Arc::new(ArrowField::new(&field.name, field.data_type.clone(), true)))
            .collect()
    }

    fn groups(
        &self,
        mut runs: impl Iterator<Item = Result<(Label, RecordBatch)>>,
    ) -> impl Iterator<Item = Result<RowGroup>> {
        let mut held = None::<(Label, RecordBatch)>;
        let mut last = None::<Label>;
        let mut in_segment = 0;
        let mut next = move || {
            let mut group: Option<RowGroup> = None;
            while let Some((label, batch)) =
                held.take().map(Ok).or_else(|| runs.next()).transpose()?
            {
                let rows = batch.num_rows();
                if rows == 0 {
                    continue;
                }
                let is_first = last.as_ref() != Some(&label) || in_segment == self.segment_rows;
                if group.as_ref().is_some_and(|group| {
                    is_first || group.rows == GROUP_ROWS || group.bytes >= self.group_bytes
                }) {
                    held = Some((label, batch));
                    break;
                }
                let filling = group.get_or_insert_with(|| RowGroup {
                    label: label.clone(),
                    is_first,
                    batches: Vec::new(),
                    rows: 0,
                    bytes: 0,
                });
                last = Some(label.clone());
                in_segment = if is_first { 0 } else { in_segment };
                let width = batch_bytes(&batch).div_ceil(rows).max(1);
                let room = (self.group_bytes - filling.bytes)
                    .div_ceil(width)
                    .min(GROUP_ROWS - filling.rows);
                let taken = rows.min(room).min((self.segment_rows - in_segment) as usize);
                filling.batches.push(batch.slice(0, taken));
                filling.rows += taken;
                filling.bytes += taken * width;
                in_segment += taken as u64;
                held = Some((label, batch.slice(taken, rows - taken)));
            }
            Ok(group)
        };
        std::iter::from_fn(move || next().transpose())
    }

    fn encode(&self, batches: &[RecordBatch]) -> Result<EncodedGroup> {
        let mut encoded = EncodedGroup { chunks: Vec::new(), bounds: Vec::new() };
        for (column, field) in self.arrow_fields().into_iter().enumerate() {
            let array = match batches {
                [only] => only.column(column).clone(),
                _ => concat(
                    &batches.iter().map(|batch| batch.column(column).as_ref()).collect::<Vec<_>>(),
                )?,
            };
            let array = arrow::compute::cast(&array, field.data_type())?;
            let schema = Arc::new(Schema::new(vec![field.clone()]));
            let root = ArrowSchemaConverter::new().convert(&schema)?.root_schema_ptr();
            let style = ChunkEncoding::of(&array)?;
            let properties = style.properties(field.data_type());
            let alone = SerializedFileWriter::new(io::sink(), root, Arc::new(properties))?;
            if matches!(style, ChunkEncoding::Dictionary)
                && field.data_type().is_primitive()
                && let Some(chunk) =
                    ColumnChunk::of_numbers(&array, &alone.schema_descr().column(0), PAGE_ROWS)?
            {
                encoded.chunks.push(chunk);
                encoded.bounds.push(Some(Bounds::of(&array)?));
                continue;
            }
            let writers =
                ArrowRowGroupWriterFactory::new(&alone, schema).create_column_writers(0)?;
            let mut stated = None;
            for (mut writer, leaf) in writers.into_iter().zip(compute_leaves(&field, &array)?) {
                writer.write(&leaf)?;
                let chunk = writer.close()?;
                stated = chunk.close().metadata.statistics().cloned();
                encoded.chunks.push(chunk.into());
            }
            let stated = stated.as_ref().filter(|_| field.data_type().is_string());
            // The Parquet library has compared every text already, so its statistics serve as
            // bounds.
            let bounds = match stated
                .and_then(|statistics| statistics.min_bytes_opt().zip(statistics.max_bytes_opt()))
            {
                Some((least, greatest)) => {
                    let [least, greatest] =
                        [least, greatest].map(|bytes| thence_index::Value::Bytes(bytes.into()));
                    Some(Bounds(least, greatest, array.null_count() > 0))
                }
                None => Cells::takes(field.data_type()).then(|| Bounds::of(&array)).transpose()?,
            };
            encoded.bounds.push(bounds);
        }
        Ok(encoded)
    }

    fn open(&self, label: Label) -> Result<OpenFile> {
        let schema = Arc::new(Schema::new(self.arrow_fields()));
        let (writer, _) = ArrowWriter::try_new(
            self.drafts.create("parquet")?,
            schema,
            Some(properties().build()),
        )?
        .into_serialized_writer()?;
        Ok(OpenFile { writer, label, rows: 0, bounds: Vec::new() })
    }

    /// Finishes a file and returns its segment. `before` is the number of rows in the earlier
    /// segments.
    fn close(
        &self,
        OpenFile { mut writer, label, rows, bounds }: OpenFile,
        before: u64,
    ) -> Result<Segment> {
        let failed = |cause| self.drafts.failed(cause);
        writer.flush().map_err(failed)?;
        let sums = writer.inner_mut().end_body();
        writer.write_all(&sums).map_err(failed)?;
        writer.finish()?;
        let file = writer.inner_mut().finish().map_err(failed)?;
        let columns = self
            .fields
            .iter()
            .zip(bounds)
            .map(|(field, bounds)| (field.key.clone(), bounds.map(Bounds::shortened)))
            .collect();
        let mut segment = Segment {
            rows,
            base: before,
            span: 0..rows,
            partition: label.partition,
            files: vec![DataFile { file, columns }],
            ..self.like.clone()
        };
        if let Some((least, greatest)) =
            segment.bounds(ORDINAL).and_then(|bounds| bounds.0.whole().zip(bounds.1.whole()))
        {
            segment.base = 0;
            segment.span = least as u64..greatest as u64 + 1;
        }
        Ok(segment)
    }

    /// Writes labelled batches as segments. Each batch's columns must match `fields`. A new segment
    /// begins when the label changes or the segment is full.
    pub fn write(
        &self,
        pool: &Pool,
        runs: impl Iterator<Item = Result<(Label, RecordBatch)>>,
    ) -> Result<Vec<Segment>> {
        let mut segments = Vec::new();
        let mut open = None::<OpenFile>;
        let mut before = 0;
        let encode = |group: RowGroup| {
            Ok((self.encode(&group.batches)?, RowGroup { batches: Vec::new(), ..group }))
        };
        let mut close = |open: Option<OpenFile>| {
            segments.extend(
                open.map(|open| self.close(open, before))
                    .transpose()?
                    .inspect(|segment| before += segment.rows),
            );
            Ok(())
        };
        let each = |encoded: (EncodedGroup, RowGroup)| {
            let (EncodedGroup { chunks, bounds }, RowGroup { label, is_first, rows, .. }) = encoded;
            if is_first {
                close(open.replace(self.open(label)?))?;
            }
            let current = open.as_mut().expect("the first group is a first");
            write_row_group(&mut current.writer, chunks)?;
            let earlier =
                std::mem::take(&mut current.bounds).into_iter().chain(std::iter::repeat(None));
            current.bounds = bounds
                .into_iter()
                .zip(earlier)
                .map(|(latest, earlier)| latest.into_iter().chain(earlier).reduce(Bounds::union))
                .collect();
            current.rows += rows as u64;
            Ok(())
        };
        pool.for_each(self.groups(runs), encode, each)
            .and_then(|()| close(open))
            .map_err(|error| self.locate_error(error))?;
        Ok(segments)
    }

    /// Adds the table's location to a failed write, since the Parquet library's errors name no
    /// file.
    fn locate_error(&self, error: Error) -> Error {
        match error.io_cause() {
            Some(cause) if error.place.file.is_none() && error.help.is_none() => self
                .drafts
                .failed(io::Error::other(cause.to_string()))
                .coded(error.code)
                .help("check that its disk has space; all that was committed before is safe"),
            _ => error,
        }
    }
}
