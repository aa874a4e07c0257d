//! Delta encoding of numeric columns for a shuffle.
//!
//! Times, ids and prices differ little from row to row, so a column is sent as the *steps* (deltas)
//! between its values, if they fit a narrower type. That halves a typical shuffle, and unlike a
//! general compressor it costs less than the copying that it saves. Every value comes back bit for
//! bit.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayData, ArrayRef, ArrowPrimitiveType, AsArray, PrimitiveArray, make_array,
};
use arrow::buffer::{Buffer, NullBuffer};
use arrow::datatypes::{ArrowNativeType, DataType, Int8Type, Int16Type, Int32Type};
use serde::{Deserialize, Serialize};
use thence_error::Result;

use crate::garbled;

/// The factors that make whole numbers of floats with 0, 2, 4 or 6 decimals.
const SCALES: [u32; 4] = [1, 100, 10_000, 1_000_000];
/// Adding this to a float rounds it to a whole number, and leaves that in the low bits.
const ROUNDER: f64 = (3u64 << 51) as f64;
/// How many values are tested at a time, so that a column that will not narrow is given up early.
const STRIDE: usize = 1 << 10;

/// What is needed to rebuild a column from its steps.
#[derive(Serialize, Deserialize)]
pub struct Recipe {
    data_type: String,
    first: i64,
    /// For a column of floats, the factor that made them whole numbers.
    scale: Option<u32>,
}

fn word_of(float: f64, scale: f64) -> i64 {
    (float * scale + ROUNDER).to_bits() as i64
}

fn float_of(word: i64, scale: f64) -> f64 {
    (f64::from_bits(word as u64) - ROUNDER) / scale
}

/// Whether every float survives scaling to a whole number and back. Each chunk is tested with no
/// branch, so that the test is vectorized.
fn is_exact(floats: &[f64], scale: f64) -> bool {
    let lost = |lost, &float: &f64| {
        lost | (float_of(word_of(float, scale), scale).to_bits() ^ float.to_bits())
    };
    // Machines differ in what arithmetic does to a NaN's bits. Any later NaN is too long a step.
    floats[0].is_finite() && floats.chunks(STRIDE).all(|part| part.iter().fold(0, lost) == 0)
}

fn steps<'v, V: Copy>(
    values: &'v [V],
    word: &'v impl Fn(V) -> i64,
) -> impl Iterator<Item = i64> + 'v {
    values.iter().zip(&values[1..]).map(|(&last, &next)| word(next).wrapping_sub(word(last)))
}

fn array_of<T: ArrowPrimitiveType>(
    steps: impl Iterator<Item = T::Native>,
    nulls: Option<&NullBuffer>,
) -> ArrayRef {
    let steps: Vec<_> = std::iter::once(T::Native::default()).chain(steps).collect();
    Arc::new(PrimitiveArray::<T>::new(steps.into(), nulls.cloned()))
}

/// Returns the first value as an integer, and the steps, unless they would save nothing. The values
/// under nulls are encoded too.
fn stepped<V: ArrowNativeType>(
    data: &ArrayData,
    word: impl Fn(V) -> i64,
) -> Option<(i64, ArrayRef)> {
    let values = &data.buffer::<V>(0)[..data.len()];
    let nulls = data.nulls();
    let mut bits = 0;
    for start in (0..values.len()).step_by(STRIDE) {
        let part = &values[start..values.len().min(start + STRIDE + 1)];
        bits = steps(part, &word).fold(bits, |bits, step| bits | (step ^ (step >> 63)));
        if bits >> (4 * size_of::<V>() - 1) != 0 {
            return None;
        }
    }
    let deltas = steps(values, &word);
    let array = match bits {
        ..0x80 => array_of::<Int8Type>(deltas.map(|step| step as i8), nulls),
        0x80..0x8000 => array_of::<Int16Type>(deltas.map(|step| step as i16), nulls),
        _ => array_of::<Int32Type>(deltas.map(|step| step as i32), nulls),
    };
    Some((word(values[0]), array))
}

/// Encodes a column as steps. Returns `None` for a column that is sent as it is.
pub fn narrow(array: &ArrayRef) -> Option<(Recipe, ArrayRef)> {
    if array.is_empty() {
        return None;
    }
    let data = array.to_data();
    let mut scale = None;
    let (first, steps) = match (array.data_type(), array.data_type().primitive_width()?) {
        (DataType::Float64, _) => {
            let floats = &data.buffer::<f64>(0)[..data.len()];
            let parts =
                f64::from(*scale.insert(
                    SCALES.into_iter().find(|&candidate| is_exact(floats, candidate.into()))?,
                ));
            stepped(&data, |float| word_of(float, parts))
        }
        (_, 8) if !matches!(array.data_type(), DataType::Interval(_)) => {
            stepped(&data, |word: i64| word)
        }
        (_, 4) => stepped::<i32>(&data, i64::from),
        _ => None,
    }?;
    Some((Recipe { data_type: array.data_type().to_string(), first, scale }, steps))
}

impl Recipe {
    fn sums<V: ArrowNativeType>(
        &self,
        steps: &ArrayRef,
        value: impl Fn(i64) -> V,
    ) -> Option<Buffer> {
        let mut word = self.first;
        let mut next = |step: i64| {
            word = word.wrapping_add(step);
            value(word)
        };
        Some(Buffer::from_vec(match steps.data_type() {
            DataType::Int8 => each::<Int8Type, _>(steps, &mut next),
            DataType::Int16 => each::<Int16Type, _>(steps, &mut next),
            DataType::Int32 => each::<Int32Type, _>(steps, &mut next),
            _ => return None,
        }))
    }

    /// Rebuilds the column that [`narrow`] encoded as `steps`.
    pub fn widen(&self, steps: &ArrayRef) -> Result<ArrayRef> {
        let data_type: DataType = self.data_type.parse().map_err(garbled)?;
        let values = match (self.scale.map(f64::from), data_type.primitive_width()) {
            (Some(scale), _) => self.sums(steps, |word| float_of(word, scale)),
            (_, Some(4)) => self.sums(steps, |word| word as i32),
            _ => self.sums(steps, |word| word),
        };
        let data = ArrayData::builder(data_type)
            .len(steps.len())
            .nulls(steps.nulls().cloned())
            .buffers(values.into_iter().collect());
        Ok(make_array(data.build().map_err(garbled)?))
    }
}

fn each<T: ArrowPrimitiveType<Native: Into<i64>>, V>(
    steps: &ArrayRef,
    mut next: impl FnMut(i64) -> V,
) -> Vec<V> {
    steps.as_primitive::<T>().values().iter().map(|&step| next(step.into())).collect()
}
