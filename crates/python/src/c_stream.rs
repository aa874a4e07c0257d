//! Reading an Arrow C stream. Each of its arrays is a struct, whose rows may be null. Arrow's own
//! reader drops those nulls and shows the bytes beneath them, and no safe call gives the struct.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::sync::Arc;

use arrow::array::{Array, RecordBatch, RecordBatchOptions, StructArray};
use arrow::compute::{is_null, nullif};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use arrow::error::ArrowError;
use arrow::ffi::{FFI_ArrowArray, FFI_ArrowSchema, from_ffi_and_data_type};
use arrow::ffi_stream::FFI_ArrowArrayStream;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

pub struct CStream(FFI_ArrowArrayStream);

impl CStream {
    /// Takes the stream of anything with `__arrow_c_stream__`.
    pub fn of(data: &Bound<'_, PyAny>) -> PyResult<Self> {
        let capsule = data.call_method0("__arrow_c_stream__")?.cast_into::<PyCapsule>()?;
        let pointer = capsule.pointer_checked(Some(c"arrow_array_stream"))?;
        // SAFETY: a capsule of this name holds a stream, which its consumer may move out.
        Ok(Self(unsafe { FFI_ArrowArrayStream::from_raw(pointer.as_ptr().cast()) }))
    }

    /// Every column may hold nulls, since any row may be one.
    pub fn schema(&mut self) -> Result<SchemaRef, ArrowError> {
        let get_schema = self.callback(self.0.get_schema)?;
        let mut schema = FFI_ArrowSchema::empty();
        // SAFETY: the stream is not released, and the callback is its own.
        let code = unsafe { get_schema(&raw mut self.0, &raw mut schema) };
        self.check(code)?;
        let Schema { fields, metadata } = Schema::try_from(&schema)?;
        let fields = fields.iter().map(|field| field.as_ref().clone().with_nullable(true));
        Ok(Arc::new(Schema::new_with_metadata(fields.collect::<Vec<_>>(), metadata)))
    }

    /// `schema` is what [`Self::schema`] gave.
    pub fn next_batch(&mut self, schema: &SchemaRef) -> Result<Option<RecordBatch>, ArrowError> {
        let get_next = self.callback(self.0.get_next)?;
        let mut array = FFI_ArrowArray::empty();
        // SAFETY: the stream is not released, and the callback is its own.
        let code = unsafe { get_next(&raw mut self.0, &raw mut array) };
        self.check(code)?;
        if array.is_released() {
            return Ok(None);
        }
        let data_type = DataType::Struct(schema.fields().clone());
        // SAFETY: each array of a stream has the type of the stream's schema.
        let rows = StructArray::from(unsafe { from_ffi_and_data_type(array, data_type) }?);
        let mut columns = rows.columns().to_vec();
        if rows.null_count() > 0 {
            let missing = is_null(&rows)?;
            columns =
                columns.iter().map(|column| nullif(column, &missing)).collect::<Result<_, _>>()?;
        }
        let options = RecordBatchOptions::new().with_row_count(Some(rows.len()));
        RecordBatch::try_new_with_options(schema.clone(), columns, &options).map(Some)
    }

    fn callback<F>(&self, callback: Option<F>) -> Result<F, ArrowError> {
        let used = || ArrowError::CDataInterface("the stream has been read already".into());
        self.0.release.and(callback).ok_or_else(used)
    }

    fn check(&mut self, code: c_int) -> Result<(), ArrowError> {
        if code == 0 {
            return Ok(());
        }
        let get_last_error = self.callback(self.0.get_last_error)?;
        // SAFETY: the last call failed, so the stream gives null, or a string that lasts until the next.
        let reason = unsafe {
            let text = get_last_error(&raw mut self.0);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        };
        Err(ArrowError::CDataInterface(reason.unwrap_or_else(|| format!("error {code}"))))
    }
}
