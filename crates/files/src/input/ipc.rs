//! Arrow IPC, as a file (Feather 2) or as a stream.

use std::io::{BufRead, BufReader, Seek};

use arrow::array::{RecordBatch, RecordBatchReader};
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use arrow::ipc::reader::{FileReader, StreamReader, read_footer_length};
use arrow::ipc::writer::{FileWriter, StreamWriter};
use thence_error::{Error, ErrorKind, Result};
use thence_runtime::batch_bytes;
use thence_storage::SharedFile;

use super::copying::kept;
use super::reader::{FileScan, Out, Reader, RowFilter, scan_decoded};
use super::source::ByteSource;
use super::{FileColumn, PartSize, Size};
use crate::errors::decode;

const FORMAT: &str = "Arrow";

pub(super) struct IpcReader {
    source: ByteSource,
    schema: SchemaRef,
    length: u64,
}

impl IpcReader {
    pub fn open(source: ByteSource) -> Result<Self> {
        let schema = batches(&source, None)?.schema();
        if is_file(&source)? && has_unlisted_bytes(&source.file()?) == Some(true) {
            let message = "the Arrow file has rows that its footer does not list";
            return Err(Error::new(ErrorKind::Malformed, message).help(
                "Arrow files cannot be joined end to end; put them in a folder and read that",
            ));
        }
        Ok(Self { length: source.estimated_length()?, source, schema })
    }
}

/// Whether the source is in Arrow's file format, and not its stream format.
fn is_file(source: &ByteSource) -> Result<bool> {
    Ok(source.head(6)? == b"ARROW1")
}

/// Whether a file has more between its last batch and its footer than padding and an end mark. Of
/// two files end to end, the second's footer would be read, and would point into the first.
fn has_unlisted_bytes(file: &SharedFile) -> Option<bool> {
    let end = file.size().checked_sub(10)?;
    let length = read_footer_length(file.read_range(end, 10).ok()?.try_into().ok()?).ok()?;
    let start = end.checked_sub(length as u64)?;
    let bytes = file.read_range(start, length).ok()?;
    let footer = arrow::ipc::root_as_footer(&bytes).ok()?;
    let blocks = footer.recordBatches().into_iter().chain(footer.dictionaries()).flatten();
    let ends = blocks.map(|block| {
        i128::from(block.offset())
            + i128::from(block.metaDataLength())
            + i128::from(block.bodyLength())
    });
    Some(i128::from(start) - ends.max()? > 128)
}

/// Streams end to end, as appending to a file leaves them. The library stops after the first.
struct Streams {
    current: StreamReader<BufReader<SharedFile>>,
    columns: Option<Vec<usize>>,
    file: SharedFile,
    /// The schema of all the columns, before any projection.
    schema: SchemaRef,
}

impl Streams {
    fn open(file: SharedFile, columns: Option<Vec<usize>>) -> Result<Self, ArrowError> {
        let schema = StreamReader::try_new(file.at(0), None)?.schema();
        let current = StreamReader::try_new(BufReader::new(file.at(0)), columns.clone())?;
        Ok(Self { current, columns, file, schema })
    }

    fn next_batch(&mut self) -> Result<Option<RecordBatch>, ArrowError> {
        loop {
            if let Some(batch) = self.current.next() {
                return batch.map(Some);
            } else if self.current.get_mut().fill_buf()?.is_empty() {
                return Ok(None);
            }
            let offset = self.current.get_mut().stream_position()?;
            let next = StreamReader::try_new(self.file.at(offset), None);
            if !next.is_ok_and(|next| next.schema().fields() == self.schema.fields()) {
                return Err(ArrowError::IpcError(format!(
                    "the stream ends at byte {offset}, and what follows is not one of the same columns"
                )));
            }
            let rest = BufReader::new(self.file.at(offset));
            self.current = StreamReader::try_new(rest, self.columns.clone())?;
        }
    }
}

impl Iterator for Streams {
    type Item = Result<RecordBatch, ArrowError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_batch().transpose()
    }
}

impl RecordBatchReader for Streams {
    fn schema(&self) -> SchemaRef {
        self.current.schema()
    }
}

fn batches(source: &ByteSource, columns: Option<Vec<usize>>) -> Result<Box<dyn RecordBatchReader>> {
    let file = source.file()?;
    Ok(if is_file(source)? {
        Box::new(decode(FORMAT, || FileReader::try_new(BufReader::new(file), columns))?)
    } else {
        Box::new(decode(FORMAT, || Streams::open(file, columns))?)
    })
}

impl Reader for IpcReader {
    fn columns(&self) -> Vec<FileColumn> {
        self.schema.fields().iter().map(|field| FileColumn::declared(field.clone(), None)).collect()
    }

    fn copy(&self, keeps: RowFilter<'_>, out: Out<'_>) -> Result<()> {
        let mut reader = batches(&self.source, None)?;
        let mut each = |write: &mut dyn FnMut(&RecordBatch) -> Result<(), ArrowError>| {
            while let Some(batch) = decode(FORMAT, || reader.next().transpose())? {
                write(&kept(&batch, keeps)?)?;
            }
            Ok::<_, thence_error::Error>(())
        };
        if is_file(&self.source)? {
            let mut writer = FileWriter::try_new(out, &self.schema)?;
            each(&mut |batch| writer.write(batch))?;
            Ok(writer.finish()?)
        } else {
            let mut writer = StreamWriter::try_new(out, &self.schema)?;
            each(&mut |batch| writer.write(batch))?;
            Ok(writer.finish()?)
        }
    }

    fn size(&self, columns: &[usize]) -> Size {
        let width =
            |column: usize| self.schema.field(column).data_type().primitive_width().unwrap_or(16);
        let row_bytes: usize = (0..self.schema.fields().len()).map(width).sum();
        let rows = self.length / row_bytes.max(1) as u64;
        Size { rows, bytes: rows * columns.iter().map(|&column| width(column) as u64).sum::<u64>() }
    }

    fn scan(&self, columns: Vec<usize>, size: PartSize) -> Result<FileScan<'_>> {
        let mut batches = batches(&self.source, Some(columns.clone()))?;
        let mut rest: Option<(RecordBatch, usize)> = None;
        let parts = std::iter::from_fn(move || {
            let (batch, rows) = match rest.take() {
                Some(rest) => rest,
                None => match decode(FORMAT, || batches.next().transpose()).transpose()? {
                    Ok(batch) => {
                        let whole = Size {
                            rows: batch.num_rows() as u64,
                            bytes: batch_bytes(&batch) as u64,
                        };
                        (batch, whole.rows_in(size))
                    }
                    Err(error) => return Some(Err(error)),
                },
            };
            if batch.num_rows() > rows {
                rest = Some((batch.slice(rows, batch.num_rows() - rows), rows));
            }
            Some(Ok(batch.slice(0, rows.min(batch.num_rows()))))
        });
        Ok(scan_decoded(parts, columns, 0))
    }
}
