//! The two halves of an output: the [`Encoder`] that workers share, and the [`Writer`] that keeps
//! order.

use std::io;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use flate2::write::GzEncoder;
use parquet::file::writer::SerializedFileWriter;
use thence_error::{Error, Result};
use thence_storage::{Destination, OutputFolder};

use super::checksums::zstd_frame;
use super::ipc::IpcWriter;
use super::parquet::{ParquetEncoder, write_row_group};
use super::{
    Block, Chunk, Compression, OutputColumn, OutputFormat, Preview, Receiver, Target, WriteOptions,
    delimited, jsonl,
};
use crate::input::{conform, plain_type};
use crate::uuid::{has_uuids, text_field};

pub struct Encoder(Encoding);

enum Encoding {
    Delimited(u8, Option<Compression>),
    Jsonl(Vec<OutputColumn>, Option<Compression>),
    Parquet(ParquetEncoder),
    Arrow(SchemaRef),
    Table,
}

/// A block that is ready for the [`Writer`].
pub struct Encoded(EncodedPart);

enum EncodedPart {
    Nothing,
    Bytes(Vec<u8>),
    RowGroup(Vec<Chunk>),
    Batch(RecordBatch),
    Preview(Preview),
}

/// Writes encoded blocks in order. Dropping it before [`Writer::finish`] leaves no trace.
pub struct Writer(Writing, Option<OutputFolder>);

enum Writing {
    Text(Destination),
    Parquet(Box<SerializedFileWriter<Destination>>),
    Arrow(Box<IpcWriter>),
    Table(Preview),
    Memory(Arc<dyn Receiver>),
}

pub fn open(
    options: &WriteOptions,
    columns: &[OutputColumn],
    temp_dir: &Path,
) -> Result<(Encoder, Writer)> {
    let WriteOptions { target, format, compression } = options;
    if let Target::Memory(receiver) = target {
        let schema = Arc::new(Schema::new(columns.iter().map(frame_field).collect::<Vec<_>>()));
        receiver.start(schema.clone())?;
        return Ok((
            Encoder(Encoding::Arrow(schema)),
            Writer(Writing::Memory(receiver.clone()), None),
        ));
    } else if let Some(parts) = options.folder().as_ref().map(OutputFolder::new).transpose()? {
        let (encoder, Writer(writing, _)) =
            open(&options.part(parts.home_of_one().name(), 0), columns, temp_dir)?;
        return Ok((encoder, Writer(writing, Some(parts))));
    }
    let mut destination = Destination::create(target.location().as_ref(), temp_dir)?;
    let (encoding, writing) = match format {
        OutputFormat::Table => (Encoding::Table, Writing::Table(Preview::new(columns))),

        OutputFormat::Parquet => {
            let (encoder, writer) = ParquetEncoder::open(columns, *compression, destination)?;
            (Encoding::Parquet(encoder), Writing::Parquet(Box::new(writer)))
        }
        OutputFormat::Arrow => {
            let schema = Arc::new(Schema::new(columns.iter().map(file_field).collect::<Vec<_>>()));
            let writer =
                IpcWriter::open(destination, &schema, *compression == Some(Compression::Zstd))?;
            (Encoding::Arrow(schema), Writing::Arrow(Box::new(writer)))
        }
        _ => {
            let (header, Encoder(encoding)) = text(options, columns)?;
            destination.write_all(&header).map_err(write_error)?;
            (encoding, Writing::Text(destination))
        }
    };
    Ok((Encoder(encoding), Writer(writing, None)))
}

/// Returns the header of a text format, and the encoder for its rows.
pub fn text(options: &WriteOptions, columns: &[OutputColumn]) -> Result<(Vec<u8>, Encoder)> {
    let names = columns.iter().map(|c| c.field.name().as_str());
    let compression = options.compression;
    let (header, encoding) = match options.format.separator() {
        Some(separator) => {
            (delimited::header(names, separator), Encoding::Delimited(separator, compression))
        }
        None => (Vec::new(), Encoding::Jsonl(columns.to_vec(), compression)),
    };
    // Even with no rows, a compressed file must be a valid one.
    Ok((compress(header, compression)?, Encoder(encoding)))
}

impl Encoded {
    /// Returns the bytes that an encoder from [`text`] has made.
    pub fn into_text(self) -> Vec<u8> {
        if let EncodedPart::Bytes(bytes) = self.0 { bytes } else { Vec::new() }
    }
}

/// The field of a column's arrays. Metadata about another type would mislead, so it is dropped.
fn plain_field(column: &OutputColumn) -> Field {
    if *column.field.data_type() == column.data_type {
        return column.field.as_ref().clone().with_nullable(true);
    }
    Field::new(column.field.name(), column.data_type.clone(), true)
}

/// The field to write to a file: [`plain_field`], except that UUIDs that were read as text are
/// UUIDs again.
pub(super) fn file_field(column: &OutputColumn) -> Field {
    let field = column.field.as_ref();
    if has_uuids(field) && plain_type(text_field(field).data_type()) == column.data_type {
        return field.clone().with_data_type(plain_type(field.data_type())).with_nullable(true);
    }
    plain_field(column)
}

/// The field to give a receiver in memory: [`plain_field`], except that dictionaries of text stay
/// dictionaries.
fn frame_field(column: &OutputColumn) -> Field {
    match column.field.data_type() {
        DataType::Dictionary(..) if column.data_type.is_string() => Field::new_dictionary(
            column.field.name(),
            DataType::Int32,
            column.data_type.clone(),
            true,
        ),
        _ => plain_field(column),
    }
}

impl Encoder {
    pub fn encode(&self, block: Block) -> Result<Encoded> {
        Ok(Encoded(match &self.0 {
            _ if block.rows == 0 => EncodedPart::Nothing,
            Encoding::Delimited(separator, compression) => {
                EncodedPart::Bytes(compress(delimited::encode(block, *separator)?, *compression)?)
            }
            Encoding::Jsonl(columns, compression) => {
                EncodedPart::Bytes(compress(jsonl::encode(block, columns)?, *compression)?)
            }
            Encoding::Parquet(encoder) => EncodedPart::RowGroup(encoder.encode(block)?),
            Encoding::Arrow(schema) => {
                let options = RecordBatchOptions::new().with_row_count(Some(block.rows));
                let arrays = block.into_arrays()?.into_iter().zip(schema.fields());
                let arrays = arrays
                    .map(|(array, field)| conform(&array, field.data_type()))
                    .collect::<Result<_, _>>()?;
                EncodedPart::Batch(RecordBatch::try_new_with_options(
                    schema.clone(),
                    arrays,
                    &options,
                )?)
            }
            Encoding::Table => EncodedPart::Preview(Preview::of(block)?),
        }))
    }

    /// The separator that a block's [`super::Lines`] must use. `None` unless the output is
    /// delimited.
    pub fn separator(&self) -> Option<u8> {
        match self.0 {
            Encoding::Delimited(separator, _) => Some(separator),
            _ => None,
        }
    }
}

impl Writer {
    pub fn write(&mut self, encoded: Encoded) -> Result<()> {
        match (&mut self.0, encoded.0) {
            (_, EncodedPart::Nothing) => {}
            (Writing::Text(file), EncodedPart::Bytes(bytes)) => {
                file.write_all(&bytes).map_err(write_error)?
            }
            (Writing::Parquet(writer), EncodedPart::RowGroup(chunks)) => {
                write_row_group(writer, chunks)?
            }
            (Writing::Arrow(writer), EncodedPart::Batch(batch)) => writer.write(&batch)?,
            (Writing::Memory(receiver), EncodedPart::Batch(batch)) => receiver.add(batch)?,
            (Writing::Table(preview), EncodedPart::Preview(next)) => preview.extend(next),
            _ => unreachable!("an encoder and its writer have one format"),
        }
        Ok(())
    }

    /// Makes the output appear.
    pub fn finish(self) -> Result<Option<Preview>> {
        let destination = match self.0 {
            Writing::Text(destination) => destination,
            Writing::Parquet(writer) => writer.into_inner()?,
            Writing::Arrow(writer) => writer.finish()?,
            Writing::Memory(_) => return Ok(None),
            Writing::Table(preview) => return Ok(Some(preview)),
        };
        match self.1 {
            Some(parts) => parts.commit_one(destination)?,
            None => destination.commit()?,
        }
        Ok(None)
    }
}

/// Compresses one block. Both gzip and zstd allow frames end to end, so each worker compresses its
/// own.
fn compress(bytes: Vec<u8>, compression: Option<Compression>) -> Result<Vec<u8>> {
    match compression {
        Some(Compression::Zstd) => zstd_frame(&bytes, 3),
        Some(Compression::Gzip) => {
            let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::new(3));
            encoder.write_all(&bytes).and_then(|()| encoder.finish())
        }
        _ => Ok(bytes),
    }
    .map_err(write_error)
}

pub(super) fn write_error(cause: io::Error) -> Error {
    Error::io("write the output", cause)
}
