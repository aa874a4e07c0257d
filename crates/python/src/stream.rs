//! Streams a query's rows to Python as they are produced. The query waits while they are not being
//! read.

use std::sync::{Arc, Mutex};
use std::thread::ThreadId;

use arrow::array::{RecordBatch, RecordBatchReader};
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use thence_error::{Error, Result};
use thence_files::output::{Once, WriteOptions};

use crate::errors::{Raise, as_keyword, to_engine_error, usage};
use crate::frame::{PyRows, capsule};
use crate::running::{JobChannel, JobEvent, ProgressCallback, RunningJob};

pub fn options(channel: JobChannel) -> WriteOptions {
    let other = channel.clone();
    let receiver = Once::new(
        0,
        move |schema| channel.send(JobEvent::Schema(schema)),
        move |batch| other.send(JobEvent::Batch(batch)),
    );
    WriteOptions::to_memory(Arc::new(receiver))
}

struct StreamReader {
    running: RunningJob<Vec<String>>,
    schema: SchemaRef,
    /// The thread that asked for the stream. Any other reader may be one that Python's thread is
    /// waiting for.
    owner: ThreadId,
}

impl StreamReader {
    fn event(&mut self) -> Result<JobEvent> {
        if std::thread::current().id() == self.owner {
            return Python::attach(|py| self.running.next(py, None)).map_err(to_engine_error);
        }
        loop {
            match self.running.poll() {
                Some(JobEvent::Call(call)) => Python::attach(call),
                Some(event) => return Ok(event),
                None => {}
            }
        }
    }
}

impl Iterator for StreamReader {
    type Item = Result<RecordBatch, ArrowError>;

    fn next(&mut self) -> Option<Self::Item> {
        let error: Error = loop {
            match self.event() {
                Ok(JobEvent::Batch(batch)) => return Some(Ok(batch)),
                Ok(JobEvent::End) => break self.running.finish()?.err()?,
                Ok(_) => {}
                Err(error) => break error,
            }
        };
        // Only text can cross this interface.
        let cause = error.cause.as_ref().and_then(|cause| cause.downcast_ref::<PyErr>());
        let text =
            cause.map_or_else(|| error.clone().spelled(as_keyword).explanation(), PyErr::to_string);
        Some(Err(ArrowError::ExternalError(text.replace('\0', " ").into())))
    }
}

impl RecordBatchReader for StreamReader {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }
}

#[pyclass(name = "Stream", frozen, module = "thence._native")]
pub struct PyStream(Mutex<Option<StreamReader>>);

impl PyStream {
    /// Waits until the query has a schema.
    pub fn new(
        py: Python<'_>,
        mut running: RunningJob<Vec<String>>,
        watch: ProgressCallback<'_, '_>,
    ) -> PyResult<Self> {
        let JobEvent::Schema(schema) = running.next(py, watch)? else {
            py.detach(|| running.finish()).transpose().raise()?;
            return Err(usage("the statement has no rows")).raise();
        };
        Ok(Self(Mutex::new(Some(StreamReader {
            running,
            schema,
            owner: std::thread::current().id(),
        }))))
    }

    fn take(&self) -> PyResult<StreamReader> {
        thence_error::lock(&self.0)
            .take()
            .ok_or_else(|| usage("the stream is in use, or over"))
            .raise()
    }
}

#[pymethods]
impl PyStream {
    /// Returns the next batch, or the notices once the stream has ended.
    fn next(
        &self,
        py: Python<'_>,
        watch: ProgressCallback<'_, '_>,
    ) -> PyResult<(Option<PyRows>, Vec<String>)> {
        let mut reader = self.take()?;
        loop {
            match reader.running.next(py, watch)? {
                JobEvent::Batch(batch) => {
                    *thence_error::lock(&self.0) = Some(reader);
                    return Ok((Some(PyRows::new(batch.schema(), vec![batch])), Vec::new()));
                }
                JobEvent::End => {
                    return Ok((
                        None,
                        py.detach(|| reader.running.finish())
                            .transpose()
                            .raise()?
                            .unwrap_or_default(),
                    ));
                }
                _ => {}
            }
        }
    }

    fn capsule<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyCapsule>> {
        capsule(py, self.take()?)
    }
}
