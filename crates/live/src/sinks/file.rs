//! Files, standard output, and a receiver in the same process.
//!
//! Text is appended as it comes. A checkpoint has its length, and a restart cuts it back to that
//! and writes the same rows again. Parquet, Arrow and objects in S3 cannot be read until they are
//! closed, so they appear when the run ends. Until then a checkpointed job keeps their rows in its own folder.

use std::fs::File;
use std::io::{self, BufReader, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use thence_files::output::{
    self, Block, Columns, Encoder, OutputColumn, OutputFormat, Target, WriteOptions, Writer,
};
use thence_files::{Error, ErrorKind, Result, batch_bytes};

use super::Sink;
use crate::checkpoint::sync_folder;
use crate::chunk::joined;
use thence_store::envelope::{decode, encode};

/// A row group has about this much.
const GROUP_BYTES: usize = 8 << 20;

pub struct Means<'m> {
    pub temp_dir: &'m Path,
    /// In a job with a checkpoint: a file that it may use, and the length that is committed.
    pub checkpoint: Option<(PathBuf, u64)>,
}

pub fn columns_of(schema: &SchemaRef) -> Vec<OutputColumn> {
    schema.fields().iter().map(|field| OutputColumn::new(field.as_ref().clone())).collect()
}

pub fn block(batch: &RecordBatch) -> Block {
    Block { rows: batch.num_rows(), groups: vec![Columns::Arrays(batch.columns().to_vec())] }
}

pub fn open(options: &WriteOptions, schema: &SchemaRef, means: Means<'_>) -> Result<Box<dyn Sink>> {
    let columns = columns_of(schema);
    let is_text =
        matches!(options.format, OutputFormat::Csv | OutputFormat::Tsv | OutputFormat::Jsonl);
    let can_append = options.folder().is_none()
        && !matches!(&options.target, Target::File(own) if thence_files::object::is_remote(own));
    match (&options.target, means.checkpoint) {
        (target, checkpoint) if is_text && can_append => {
            let (header, encoder) = output::text(options, &columns)?;
            let mut log = match target {
                Target::File(path) => Log::open(path, checkpoint.map_or(0, |(_, length)| length))?,
                _ => Log { file: None, name: String::new(), length: 0 },
            };
            if log.length == 0 {
                log.append(&header)?;
            }
            Ok(Box::new(Text { log, encoder }))
        }
        (Target::File(_), Some((path, length))) => {
            let (options, temp_dir) = (options.clone(), means.temp_dir.to_owned());
            Ok(Box::new(Spooled {
                log: Log::open(&path, length)?,
                path,
                options,
                schema: schema.clone(),
                temp_dir,
            }))
        }
        _ => Ok(Box::new(Closed::open(options, schema, means.temp_dir)?)),
    }
}

/// A file that only grows, or standard output.
struct Log {
    file: Option<File>,
    name: String,
    length: u64,
}

impl Log {
    fn open(path: &Path, length: u64) -> Result<Self> {
        let name = path.to_string_lossy().into_owned();
        let failed = |cause| Error::io("open the output", cause).in_file(&name);
        let mut file =
            File::options().write(true).create(true).truncate(false).open(path).map_err(failed)?;
        let metadata = file.metadata().map_err(failed)?;
        if metadata.is_file() && metadata.len() < length {
            return Err(Error::new(
                ErrorKind::Usage,
                "the output has lost rows that the checkpoint has committed",
            )
            .in_file(&name)
            .help("put it back as it was, or start afresh with an empty --checkpoint folder"));
        } else if metadata.is_file() {
            file.set_len(length).and_then(|()| file.seek(SeekFrom::End(0))).map_err(failed)?;
            _ = sync_folder(path.parent().unwrap_or(path));
        }
        Ok(Self { length: if metadata.is_file() { length } else { 0 }, file: Some(file), name })
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.length += bytes.len() as u64;
        match &mut self.file {
            Some(file) => file
                .write_all(bytes)
                .map_err(|cause| Error::io("write the output", cause).in_file(&self.name)),
            None => {
                let mut out = io::stdout().lock();
                out.write_all(bytes)
                    .and_then(|()| out.flush())
                    .map_err(|cause| Error::io("write the output", cause))
            }
        }
    }

    fn mark(&self) -> Result<(u64, Option<File>)> {
        let file = self.file.as_ref().filter(|own| own.metadata().is_ok_and(|own| own.is_file()));
        let file = file
            .map(File::try_clone)
            .transpose()
            .map_err(|cause| Error::io("write the output", cause))?;
        Ok((if file.is_some() { self.length } else { 0 }, file))
    }
}

struct Text {
    log: Log,
    encoder: Encoder,
}

impl Sink for Text {
    fn write(&mut self, batch: RecordBatch) -> Result<()> {
        self.log.append(&self.encoder.encode(block(&batch))?.into_text())
    }

    fn mark(&mut self) -> Result<(u64, Option<File>)> {
        self.log.mark()
    }
}

/// The output of a batch query.
struct Closed {
    encoder: Encoder,
    writer: Option<Writer>,
    /// The rows of the next row group.
    held: Vec<RecordBatch>,
    bytes: usize,
    most_bytes: usize,
}

impl Closed {
    fn open(options: &WriteOptions, schema: &SchemaRef, temp_dir: &Path) -> Result<Self> {
        let (encoder, writer) = output::open(options, &columns_of(schema), temp_dir)?;
        let most_bytes = if matches!(options.target, Target::Memory(_)) { 0 } else { GROUP_BYTES };
        Ok(Self { encoder, writer: Some(writer), held: Vec::new(), bytes: 0, most_bytes })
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
        if self.bytes > self.most_bytes { self.flush() } else { Ok(()) }
    }

    fn finish(&mut self) -> Result<()> {
        self.flush()?;
        self.writer.take().map(Writer::finish).transpose().map(drop)
    }
}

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

    fn mark(&mut self) -> Result<(u64, Option<File>)> {
        self.log.mark()
    }

    fn finish(&mut self) -> Result<()> {
        let file = File::open(&self.path)
            .map_err(|cause| Error::io("read the checkpoint", cause).in_file(&self.log.name))?;
        let (mut rows, mut closed) =
            (BufReader::new(file), Closed::open(&self.options, &self.schema, &self.temp_dir)?);
        while let Some(batch) = decode(&mut rows)? {
            closed.write(batch)?;
        }
        closed.finish()
    }
}
