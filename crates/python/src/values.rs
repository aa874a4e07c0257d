//! Converts between Arrow arrays and Python values.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BooleanArray, Float64Array, Int64Array, StringArray,
};
use arrow::compute::cast;
use arrow::datatypes::{
    DataType, Date32Type, DurationMicrosecondType, Float64Type, Int64Type, TimeUnit, UInt64Type,
};
use chrono::{DateTime, NaiveDate, TimeDelta};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use thence_files::input::plain_type;
use thence_files::output::to_text;
use thence_kernels::Unit;

use crate::errors::Raise;

type PythonValue<'py> = Bound<'py, PyAny>;

fn as_type(array: &ArrayRef, to: &DataType) -> PyResult<ArrayRef> {
    cast(array, to).map_err(thence_error::Error::from).raise()
}

fn each<'py, T: IntoPyObject<'py>>(
    py: Python<'py>,
    values: impl IntoIterator<Item = Option<T>>,
) -> PyResult<Vec<PythonValue<'py>>> {
    values.into_iter().map(|value| value.into_bound_py_any(py)).collect()
}

fn far() -> PyErr {
    PyOverflowError::new_err("a time is outside the years that Python's datetime holds")
}

/// Converts an array to Python values. Times lose any nanoseconds, and those with a zone come in
/// UTC. A type that Python lacks becomes text.
fn values<'py>(py: Python<'py>, array: &ArrayRef) -> PyResult<Vec<PythonValue<'py>>> {
    let array = &as_type(array, &plain_type(array.data_type()))?;
    let or_none = |row: usize, value: PyResult<PythonValue<'py>>| {
        if array.is_null(row) { Ok(py.None().into_bound(py)) } else { value }
    };
    match array.data_type() {
        DataType::Null => each(py, vec![None::<bool>; array.len()]),
        DataType::Boolean => each(py, array.as_boolean()),
        DataType::UInt64 => each(py, array.as_primitive::<UInt64Type>()),
        integer if integer.is_integer() => {
            each(py, as_type(array, &DataType::Int64)?.as_primitive::<Int64Type>())
        }
        float if float.is_floating() => {
            each(py, as_type(array, &DataType::Float64)?.as_primitive::<Float64Type>())
        }
        string if string.is_string() => {
            each(py, as_type(array, &DataType::LargeUtf8)?.as_string::<i64>())
        }
        DataType::Binary | DataType::LargeBinary | DataType::FixedSizeBinary(_) => {
            each(py, as_type(array, &DataType::LargeBinary)?.as_binary::<i64>())
        }
        DataType::Date32 => {
            let date = |days: Option<i32>| {
                days.map(|days| NaiveDate::from_epoch_days(days).ok_or_else(far)).transpose()
            };
            each(
                py,
                array
                    .as_primitive::<Date32Type>()
                    .iter()
                    .map(date)
                    .collect::<PyResult<Vec<_>>>()?,
            )
        }
        DataType::Timestamp(unit, zone) => {
            let moment = |ticks: i64| {
                let micros =
                    (i128::from(ticks) * i128::from(Unit::from(*unit).nanos())).div_euclid(1_000);
                let utc = i64::try_from(micros)
                    .ok()
                    .and_then(DateTime::from_timestamp_micros)
                    .ok_or_else(far)?;
                if zone.is_some() {
                    utc.into_bound_py_any(py)
                } else {
                    utc.naive_utc().into_bound_py_any(py)
                }
            };
            let ticks = as_type(array, &DataType::Int64)?;
            each(
                py,
                ticks
                    .as_primitive::<Int64Type>()
                    .iter()
                    .map(|tick| tick.map(moment).transpose())
                    .collect::<PyResult<Vec<_>>>()?,
            )
        }
        DataType::Duration(_) => {
            let micros = as_type(array, &DataType::Duration(TimeUnit::Microsecond))?;
            each(
                py,
                micros
                    .as_primitive::<DurationMicrosecondType>()
                    .iter()
                    .map(|length| length.map(TimeDelta::microseconds)),
            )
        }
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            let lists = as_type(array, &DataType::LargeList(item.clone()))?;
            let list = |list: Option<ArrayRef>| {
                list.map(|items| PyList::new(py, values(py, &items)?)).transpose()
            };
            each(py, lists.as_list::<i64>().iter().map(list).collect::<PyResult<Vec<_>>>()?)
        }
        DataType::Struct(fields) => {
            let columns = array
                .as_struct()
                .columns()
                .iter()
                .map(|column| values(py, column))
                .collect::<PyResult<Vec<_>>>()?;
            let record = |row: usize| {
                let record = PyDict::new(py);
                fields
                    .iter()
                    .zip(&columns)
                    .try_for_each(|(field, column)| record.set_item(field.name(), &column[row]))?;
                Ok(record.into_any())
            };
            (0..array.len()).map(|row| or_none(row, record(row))).collect()
        }
        other => {
            let texts = values(py, &to_text(array).raise()?)?;
            if !other.is_decimal() {
                return Ok(texts);
            }
            let decimal = py.import("decimal")?.getattr("Decimal")?;
            texts
                .into_iter()
                .map(|text| if text.is_none() { Ok(text) } else { decimal.call1((text,)) })
                .collect()
        }
    }
}

pub fn tuples<'py>(
    py: Python<'py>,
    arrays: &[ArrayRef],
    rows: usize,
) -> PyResult<Vec<Bound<'py, PyTuple>>> {
    let columns = arrays.iter().map(|array| values(py, array)).collect::<PyResult<Vec<_>>>()?;
    (0..rows).map(|row| PyTuple::new(py, columns.iter().map(|column| &column[row]))).collect()
}

/// Converts Python values to an array that can be cast to `wanted`. Times and decimals go by way of
/// their text.
pub fn array(values: &[PythonValue<'_>], wanted: &DataType) -> PyResult<ArrayRef> {
    fn all<'a, 'py, T: FromPyObject<'a, 'py>>(
        values: &'a [PythonValue<'py>],
    ) -> PyResult<Vec<Option<T>>> {
        values
            .iter()
            .map(|value| {
                (!value.is_none()).then(|| value.extract().map_err(Into::into)).transpose()
            })
            .collect()
    }
    Ok(match wanted {
        DataType::Boolean => Arc::new(BooleanArray::from(all::<bool>(values)?)),
        DataType::Binary => Arc::new(BinaryArray::from(all::<&[u8]>(values)?)),
        integer if integer.is_signed_integer() => Arc::new(Int64Array::from(all::<i64>(values)?)),
        float if float.is_floating() => Arc::new(Float64Array::from(all::<f64>(values)?)),
        string if string.is_string() => Arc::new(StringArray::from(all::<String>(values)?)),
        _ => {
            let text = |value: &PythonValue<'_>| {
                (!value.is_none()).then(|| value.str()?.extract::<String>()).transpose()
            };
            Arc::new(StringArray::from(values.iter().map(text).collect::<PyResult<Vec<_>>>()?))
        }
    })
}
