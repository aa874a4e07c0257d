//! A job's three outputs: its results, its late rows and its rejected rows.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, new_null_array};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use thence_error::Result;
use thence_exec::Rejected;
use thence_files::output::{WriteOptions, to_text};

use crate::checkpoint::SPOOLS;
use crate::chunk::Chunk;
use crate::operators::StreamContext;
use crate::options::Options;
use crate::origin::EXTRA_COLUMNS;
use crate::per_output::PerOutput;
use crate::sinks;
use crate::sinks::{
    CheckpointedJob, Committed, Output, Sink, SinkContext, TableSink, TopicSink, WrittenBytes,
    named,
};
use crate::sources::Heads;

/// The column that is true in a row that withdraws an earlier one.
pub const RETRACT: &str = "_retract";

pub enum ResultSink {
    Sink(Box<dyn Sink>),
    Topic(Box<TopicSink>),
    Table(Box<TableSink>),
}

/// What a job's checkpoint holds of its outputs.
#[derive(Clone, Copy)]
pub struct OutputCheckpoint<'c> {
    /// The local folder of the [`SPOOLS`].
    pub spools: &'c Path,
    pub committed: PerOutput<Committed>,
}

pub struct Outputs {
    results: ResultSink,
    schema: SchemaRef,
    late: Option<(Box<dyn Sink>, SchemaRef)>,
    rejects: Option<Box<dyn Sink>>,
}

/// Returns the schema of the late rows: the columns of all the sources, merged by name, and then
/// [`EXTRA_COLUMNS`]. A column that has two types becomes text.
fn late_schema(columns: &[Field]) -> SchemaRef {
    let types = [DataType::Utf8, DataType::Int64, DataType::Utf8];
    let extra = EXTRA_COLUMNS
        .into_iter()
        .zip(types)
        .map(|(name, data_type)| Field::new(name, data_type, true));
    let mut fields: Vec<Field> = Vec::new();
    for field in columns.iter().cloned().chain(extra) {
        match fields.iter_mut().find(|existing| existing.name() == field.name()) {
            Some(existing) if existing.data_type() != field.data_type() => {
                existing.set_data_type(DataType::Utf8)
            }
            Some(_) => {}
            None if field.data_type().is_null() => {
                fields.push(field.with_data_type(DataType::Utf8))
            }
            None => fields.push(field),
        }
    }
    Arc::new(Schema::new(fields))
}

impl Outputs {
    /// Opens the Kafka sink, if the output is a topic. It is opened before the other outputs, since
    /// the topic decides which checkpoint is valid.
    pub fn topic(
        output: &Output,
        schema: &SchemaRef,
        job: Option<CheckpointedJob<'_>>,
        interval: std::time::Duration,
        heads: &Heads,
    ) -> Result<Option<TopicSink>> {
        let Output::Topic(url, format) = output else { return Ok(None) };
        TopicSink::open(url, *format, schema, job, interval, heads).map(Some)
    }

    /// Opens the outputs. `opened` is a topic or table sink that the caller has opened already.
    /// `sources` has the columns of all the sources.
    pub fn open(
        options: &Options,
        opened: Option<ResultSink>,
        schema: SchemaRef,
        sources: &[Field],
        temp_dir: &Path,
        checkpoint: Option<OutputCheckpoint<'_>>,
    ) -> Result<Self> {
        let committed = checkpoint.map(|checkpoint| checkpoint.committed).unwrap_or_default();
        let open =
            |spool: &str, committed: Committed, options: &WriteOptions, schema: &SchemaRef| {
                let checkpoint =
                    checkpoint.map(|checkpoint| (checkpoint.spools.join(spool), committed));
                sinks::open(options, schema, SinkContext { temp_dir, checkpoint })
            };
        let results = match (opened, &options.output) {
            (None, Output::Write(write_options)) => {
                ResultSink::Sink(open(SPOOLS.results, committed.results, write_options, &schema)?)
            }
            (opened, _) => opened.expect("the caller has opened it"),
        };
        let late = options
            .late_file
            .as_ref()
            .map(|late_file| open(SPOOLS.late, committed.late, late_file, &late_schema(sources)))
            .transpose()?;
        let rejects = options
            .rejects
            .as_ref()
            .map(|rejects_file| {
                open(
                    SPOOLS.rejected,
                    committed.rejected,
                    rejects_file,
                    Rejected::default().batch()?.schema_ref(),
                )
            })
            .transpose()?;
        Ok(Self { results, schema, late: late.map(|sink| (sink, late_schema(sources))), rejects })
    }

    fn sinks(&mut self) -> [Option<&mut dyn Sink>; 3] {
        let results: &mut dyn Sink = match &mut self.results {
            ResultSink::Sink(sink) => sink.as_mut(),
            ResultSink::Topic(sink) => sink.as_mut(),
            ResultSink::Table(sink) => sink.as_mut(),
        };
        [
            Some(results),
            self.late.as_mut().map(|(sink, _)| sink.as_mut() as _),
            self.rejects.as_mut().map(|sink| sink.as_mut() as _),
        ]
    }

    pub fn write(&mut self, Chunk { mut columns, rows, retracts, .. }: Chunk) -> Result<()> {
        if rows == 0 {
            return Ok(());
        } else if columns.len() < self.schema.fields().len() {
            columns
                .push(Arc::new(retracts.unwrap_or_else(|| BooleanArray::from(vec![false; rows]))));
        }
        let batch = named(&columns, &self.schema)?;
        self.sinks().into_iter().flatten().take(1).try_for_each(|sink| sink.write(batch.clone()))
    }

    /// Writes the late and rejected rows of the last pull. Returns the number of rejected rows.
    pub fn write_late_and_rejected(&mut self, cx: &mut StreamContext) -> Result<u64> {
        if let Some(((sink, schema), kept)) = self.late.as_mut().zip(cx.kept.as_mut()) {
            let column =
                |batch: &RecordBatch, field: &Field| match batch.column_by_name(field.name()) {
                    Some(array) if array.data_type() == field.data_type() => Ok(array.clone()),
                    Some(array) => to_text(array),
                    None => Ok(new_null_array(field.data_type(), batch.num_rows())),
                };
            for batch in kept.drain(..) {
                let columns = schema
                    .fields()
                    .iter()
                    .map(|field| column(&batch, field))
                    .collect::<Result<Vec<ArrayRef>>>()?;
                sink.write(named(&columns, schema)?)?;
            }
        }
        let Some(sink) = self.rejects.as_mut().filter(|_| !cx.rejected.is_empty()) else {
            return Ok(0);
        };
        let batch = std::mem::take(&mut cx.rejected).batch()?;
        sink.write(batch.clone()).map(|()| batch.num_rows() as u64)
    }

    /// Returns how much each output has written, and the files to sync before a checkpoint says so.
    pub fn mark(&mut self) -> Result<(PerOutput<WrittenBytes>, Vec<File>)> {
        let mut written_by_output = [WrittenBytes::default(); 3];
        let mut files = Vec::new();
        for (written, sink) in written_by_output.iter_mut().zip(self.sinks()) {
            let file;
            (*written, file) = sink.map_or(Ok(Default::default()), Sink::mark)?;
            files.extend(file);
        }
        Ok((PerOutput::from_array(written_by_output), files))
    }

    /// The Kafka sink, if it has rows to commit.
    pub fn transaction(&mut self) -> Option<&mut TopicSink> {
        match &mut self.results {
            ResultSink::Topic(topic) if topic.is_open() => Some(topic),
            _ => None,
        }
    }

    pub fn table(&mut self) -> Option<&mut TableSink> {
        if let ResultSink::Table(table) = &mut self.results { Some(table) } else { None }
    }

    pub fn finish(&mut self) -> Result<()> {
        self.sinks().into_iter().flatten().try_for_each(Sink::finish)
    }
}
