//! Sinks for files, standard output, and a receiver in the same process.
//!
//! Text is appended as it comes. A checkpoint has its length and checksum, and a restart truncates
//! it to that length and writes the same rows again. Parquet, Arrow and objects in S3 cannot be
//! read until they are closed, so they appear when the run ends. Until then a checkpointed job
//! spools their rows in its checkpoint folder.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use thence_error::{Error, Result};
use thence_files::output;
use thence_files::output::{
    Block, Columns, Encoder, OutputColumn, OutputFormat, Target, WriteOptions, Writer,
};
use thence_runtime::batch_bytes;
use thence_store::envelope::{decode, encode};

use super::Sink;
use super::log::{Committed, Log, Purpose, WrittenBytes};
use crate::chunk::joined;

/// The approximate size of a row group.
const GROUP_BYTES: usize = 8 << 20;

pub struct SinkContext<'m> {
    pub temp_dir: &'m Path,
    /// For a job with a checkpoint: the path of a spool file, and what is committed of the output.
    pub checkpoint: Option<(PathBuf, Committed)>,
}

pub fn columns_of(schema: &SchemaRef) -> Vec<OutputColumn> {
    schema.fields().iter().map(|field| OutputColumn::new(field.as_ref().clone())).collect()
}

pub fn block(batch: &RecordBatch) -> Block {
    Block { rows: batch.num_rows(), groups: vec![Columns::Arrays(batch.columns().to_vec())] }
}

pub fn open(
    options: &WriteOptions,
    schema: &SchemaRef,
    context: SinkContext<'_>,
) -> Result<Box<dyn Sink>> {
    let columns = columns_of(schema);
    let is_text =
        matches!(options.format, OutputFormat::Csv | OutputFormat::Tsv | OutputFormat::Jsonl);
    let can_append = options.folder().is_none()
        && options.target.location().is_none_or(|location| location.local().is_some());
    match (&options.target, context.checkpoint) {
        (target, checkpoint) if is_text && can_append => {
            let (header, encoder) = output::text(options, &columns)?;
            let committed = checkpoint.map(|(_, committed)| committed).unwrap_or_default();
            let mut log = match target {
                Target::File(path) => Log::open(path, Purpose::Output, committed)?,
                _ => Log::stdout(),
            };
            if log.written().length == 0 {
                log.append(&header)?;
            }
            Ok(Box::new(TextSink { log, encoder }))
        }
        (Target::File(_), Some((path, committed))) => {
            let options = options.clone();
            let temp_dir = context.temp_dir.to_owned();
            Ok(Box::new(Spooled {
                log: Log::open(&path, Purpose::Spool, committed)?,
                path,
                options,
                schema: schema.clone(),
                temp_dir,
            }))
        }
        _ => Ok(Box::new(Closed::open(options, schema, context.temp_dir)?)),
    }
}

struct TextSink {
    log: Log,
    encoder: Encoder,
}

impl Sink for TextSink {
    fn write(&mut self, batch: RecordBatch) -> Result<()> {
        self.log.append(&self.encoder.encode(block(&batch))?.into_text())
    }

    fn mark(&mut self) -> Result<(WrittenBytes, Option<File>)> {
        self.log.mark()
    }

    fn finish(&mut self) -> Result<()> {
        self.log.finish()
    }
}

/// A sink that uses a batch query's writer, whose file is complete only once it is closed.
struct Closed {
    encoder: Encoder,
    writer: Option<Writer>,
    /// The rows of the next row group.
    held: Vec<RecordBatch>,
    bytes: usize,
    max_bytes: usize,
}

impl Closed {
    fn open(options: &WriteOptions, schema: &SchemaRef, temp_dir: &Path) -> Result<Self> {
        let (encoder, writer) = output::open(options, &columns_of(schema), temp_dir)?;
        let max_bytes = if matches!(options.target, Target::Memory(_)) { 0 } else { GROUP_BYTES };
        Ok(Self { encoder, writer: Some(writer), held: Vec::new(), bytes: 0, max_bytes })
    }

    fn flush(&mut self) -> Result<()> {
        let held = std::mem::take(&mut self.held);
        self.bytes = 0;
        match &mut self.writer {
            Some(writer) if !held.is_empty() => {
                writer.write(self.encoder.encode(block(&joined(&held)?))?)
            }
            _ => Ok(()),
        }
    }
}

impl Sink for Closed {
    fn write(&mut self, batch: RecordBatch) -> Result<()> {
        // A small batch costs more than its rows.
        self.bytes += batch_bytes(&batch).max(256 * batch.num_columns());
        self.held.push(batch);
        if self.bytes > self.max_bytes { self.flush() } else { Ok(()) }
    }

    fn finish(&mut self) -> Result<()> {
        self.flush()?;
        self.writer.take().map(Writer::finish).transpose().map(drop)
    }
}

/// A sink that appends rows to a spool file, and converts that to the output when the run ends.
struct Spooled {
    log: Log,
    path: PathBuf,
    options: WriteOptions,
    schema: SchemaRef,
    temp_dir: PathBuf,
}

impl Sink for Spooled {
    fn write(&mut self, batch: RecordBatch) -> Result<()> {
        let mut bytes = Vec::new();
        encode(&batch, &mut bytes)?;
        self.log.append(&bytes)
    }

    fn mark(&mut self) -> Result<(WrittenBytes, Option<File>)> {
        self.log.mark()
    }

    fn finish(&mut self) -> Result<()> {
        self.log.verify_all()?;
        let file = File::open(&self.path).map_err(|cause| {
            Error::io("read the checkpoint", cause).in_file(&self.path.to_string_lossy())
        })?;
        let mut rows = BufReader::new(file);
        let mut closed = Closed::open(&self.options, &self.schema, &self.temp_dir)?;
        while let Some(batch) = decode(&mut rows)? {
            closed.write(batch)?;
        }
        closed.finish()
    }
}
