//! Arrow IPC, as a file (Feather 2) or as a stream.

use std::io::BufReader;

use arrow::array::{RecordBatch, RecordBatchReader};
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use arrow::ipc::reader::{FileReader, StreamReader};
use arrow::ipc::writer::{FileWriter, StreamWriter};

use super::reader::{Reader, Scan, scan_decoded};
use super::source::Source;
use super::subset::{Keeps, Out, kept};
use super::{Column, PartSize, Size};
use crate::error::decode;
use crate::{Result, batch_bytes};

const FORMAT: &str = "Arrow";

pub(super) struct IpcReader {
    source: Source,
    schema: SchemaRef,
    length: u64,
}

impl IpcReader {
    pub fn open(source: Source) -> Result<Self> {
        let schema = batches(&source, None)?.schema();
        Ok(Self { length: source.estimated_length()?, source, schema })
    }
}

/// Whether it is a file, and not a stream.
fn is_file(source: &Source) -> Result<bool> {
    Ok(source.head(6)? == b"ARROW1")
}

fn batches(source: &Source, columns: Option<Vec<usize>>) -> Result<Box<dyn RecordBatchReader>> {
    let file = BufReader::new(source.file()?);
    Ok(if is_file(source)? {
        Box::new(decode(FORMAT, || FileReader::try_new(file, columns))?)
    } else {
        Box::new(decode(FORMAT, || StreamReader::try_new(file, columns))?)
    })
}

impl Reader for IpcReader {
    fn columns(&self) -> Vec<Column> {
        self.schema.fields().iter().map(|field| Column::declared(field.clone(), None)).collect()
    }

    fn copy(&self, keeps: Keeps<'_>, out: Out<'_>) -> Result<()> {
        let mut all = batches(&self.source, None)?;
        let mut each = |write: &mut dyn FnMut(&RecordBatch) -> Result<(), ArrowError>| {
            while let Some(batch) = decode(FORMAT, || all.next().transpose())? {
                write(&kept(&batch, keeps)?)?;
            }
            Ok::<_, crate::Error>(())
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

    fn scan(&self, columns: Vec<usize>, size: PartSize) -> Result<Scan<'_>> {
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
