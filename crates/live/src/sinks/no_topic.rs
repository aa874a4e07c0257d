//! The topic sink of a build without Kafka, which can never be opened.

use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use thence_error::{Result, missing_feature};
use thence_files::output::OutputFormat;

use super::{CheckpointedJob, Sink};
use crate::sources::Heads;

pub enum TopicSink {}

impl TopicSink {
    pub fn open(
        _: &str,
        _: OutputFormat,
        _: &SchemaRef,
        _: Option<CheckpointedJob<'_>>,
        _: Duration,
        _: &Heads,
    ) -> Result<Self> {
        Err(missing_feature("Kafka client", "kafka"))
    }

    pub fn id(&self) -> String {
        match *self {}
    }

    pub fn check_id(&self, _: &str) -> Result<()> {
        match *self {}
    }

    pub fn is_open(&self) -> bool {
        match *self {}
    }

    pub fn is_expiring(&self) -> bool {
        match *self {}
    }

    pub fn flush(&self) -> Result<[i64; 2]> {
        match *self {}
    }

    pub fn commit(&mut self) -> Result<()> {
        match *self {}
    }

    pub fn has(&self, _: [i64; 2], _: &Heads) -> Result<Option<bool>> {
        match *self {}
    }
}

impl Sink for TopicSink {
    fn write(&mut self, _: RecordBatch) -> Result<()> {
        match *self {}
    }
}
