//! Views of Arrow arrays as ticks, and of their null masks.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, PrimitiveArray};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use thence_kernels::Tick;

/// The values of an array whose type is laid out as `T`.
pub(crate) fn ticks<T: Tick>(array: &dyn Array) -> ScalarBuffer<T> {
    let data = array.to_data();
    ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
}

pub(crate) fn ticks_array<T: Tick>(ticks: ScalarBuffer<T>) -> ArrayRef {
    Arc::new(PrimitiveArray::<T::Arrow>::new(ticks, None))
}

#[inline]
pub(crate) fn is_valid(valid: Option<&NullBuffer>, row: usize) -> bool {
    valid.is_none_or(|valid| valid.is_valid(row))
}
