//! Where rows go. A sink takes each as soon as it is sure, and waits if its reader is behind.

mod file;
mod log;
mod table;
mod topic;

use std::fs::File;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::SchemaRef;
use thence_files::output::{OutputFormat, WriteOptions};
use thence_files::{Error, ErrorKind, Result};

pub use self::file::{SinkContext, open};
pub use self::log::{Committed, Written};
pub use self::table::TableSink;
pub use self::topic::TopicSink;
use crate::kafka::Address;

#[derive(Clone)]
pub enum Output {
    Write(WriteOptions),
    /// A Kafka address, and the format of its messages.
    Topic(String, OutputFormat),
}

impl Output {
    pub fn topic(url: &str, format: Option<OutputFormat>) -> Result<Self> {
        Address::parse(url)?;
        match format.unwrap_or(OutputFormat::Jsonl) {
            format @ (OutputFormat::Jsonl | OutputFormat::Csv | OutputFormat::Tsv) => {
                Ok(Self::Topic(url.to_owned(), format))
            }
            _ => Err(Error::new(ErrorKind::Usage, "a Kafka message is one row of text")
                .help("choose jsonl, csv or tsv")),
        }
    }
}

pub trait Sink {
    fn write(&mut self, batch: RecordBatch) -> Result<()>;

    /// For a checkpoint: what it has written, and the file that must be on disk for that to hold.
    fn mark(&mut self) -> Result<(Written, Option<File>)> {
        Ok((Written::default(), None))
    }

    /// No more rows will come in this run.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Gives columns the names and the very types of a schema.
pub fn named(columns: &[ArrayRef], schema: &SchemaRef) -> Result<RecordBatch> {
    thence_sql::run::as_expected(columns, columns[0].len(), schema)
}
