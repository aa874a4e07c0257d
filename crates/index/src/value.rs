//! Values of any type, in the order of SQL's comparisons.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Decimal128Array, Float64Array, Int64Array, LargeBinaryArray,
    UInt64Array,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type, UInt64Type};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use thence_error::Result;
use thence_kernels::{float_of_ordinal, ordinal_of_float};
use twox_hash::XxHash64;

/// A value as the indexes see it. A column has `Whole` values or `Bytes` values, never both.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Value {
    /// A whole number, a count of ticks, a decimal's digits, or a float's [ordinal](ordinal_of_float).
    Whole(i128),
    Bytes(Box<[u8]>),
    Null,
    /// Sorts after every other value, to end a range.
    End,
}

fn of_bytes(bytes: Option<&[u8]>) -> u64 {
    bytes.map_or(0, |bytes| XxHash64::oneshot(0, bytes))
}

fn of_whole(whole: Option<i128>) -> u64 {
    of_bytes(whole.map(i128::to_le_bytes).as_ref().map(|bytes| &bytes[..]))
}

impl Value {
    pub const LEAST: Self = Self::Whole(i128::MIN);

    /// The least value that is greater.
    pub fn next(&self) -> Self {
        match self {
            Self::Whole(whole) => whole.checked_add(1).map_or(Self::Null, Self::Whole),
            Self::Bytes(bytes) => Self::Bytes([bytes, &[0][..]].concat().into()),
            Self::Null | Self::End => Self::End,
        }
    }

    pub fn whole(&self) -> Option<i128> {
        if let Self::Whole(whole) = self { Some(*whole) } else { None }
    }

    /// A hash that stored files depend on, and so never changes.
    pub fn digest(&self) -> u64 {
        if let Self::Bytes(bytes) = self { of_bytes(Some(bytes)) } else { of_whole(self.whole()) }
    }

    /// Builds an array of type `to` from values. This is the inverse of [`Cells::get`].
    pub fn array(values: &[Self], to: &DataType) -> Result<ArrayRef> {
        let wholes = values.iter().map(Self::whole);
        let narrow = || wholes.clone().map(|whole| whole.map(|whole| whole as i64));
        let array: ArrayRef = match to {
            DataType::Decimal128(..) => {
                Arc::new(wholes.collect::<Decimal128Array>().with_data_type(to.clone()))
            }
            DataType::UInt64 => Arc::new(
                wholes.map(|whole| whole.map(|whole| whole as u64)).collect::<UInt64Array>(),
            ),
            _ if to.is_floating() => Arc::new(
                narrow().map(|rank| Some(float_of_ordinal(rank?))).collect::<Float64Array>(),
            ),
            _ if has_bytes(to) => {
                let bytes = values
                    .iter()
                    .map(|value| if let Self::Bytes(bytes) = value { Some(bytes) } else { None });
                Arc::new(bytes.collect::<LargeBinaryArray>())
            }
            DataType::Time32(_) => cast(&narrow().collect::<Int64Array>(), &DataType::Int32)?,
            _ => Arc::new(narrow().collect::<Int64Array>()),
        };
        Ok(cast(&array, to)?)
    }
}

fn has_bytes(data_type: &DataType) -> bool {
    data_type.is_string()
        || matches!(data_type, DataType::Binary | DataType::LargeBinary | DataType::BinaryView)
}

/// An array's values, in the few forms that loops are written for.
pub enum Cells {
    Narrow(Int64Array),
    Wide(Decimal128Array),
    Bytes(LargeBinaryArray),
}

impl Cells {
    /// Whether values of this type can be converted to `Cells`, and so have an order here.
    pub fn takes(data_type: &DataType) -> bool {
        use DataType::{Boolean, Date32, Decimal128, Duration, Time32, Time64, Timestamp};
        data_type.is_integer()
            || data_type.is_floating()
            || has_bytes(data_type)
            || matches!(
                data_type,
                Boolean
                    | Date32
                    | Timestamp(..)
                    | Time32(_)
                    | Time64(_)
                    | Duration(_)
                    | Decimal128(..)
            )
    }

    pub fn of(array: &dyn Array) -> Result<Self> {
        Ok(match array.data_type() {
            DataType::Decimal128(..) => Self::Wide(array.as_primitive::<Decimal128Type>().clone()),
            DataType::UInt64 => Self::Wide(array.as_primitive::<UInt64Type>().unary(i128::from)),
            DataType::Time32(_) => return Self::of(&cast(array, &DataType::Int32)?),
            data_type if data_type.is_floating() => {
                let floats = cast(array, &DataType::Float64)?;
                Self::Narrow(floats.as_primitive::<Float64Type>().unary(ordinal_of_float))
            }
            data_type if has_bytes(data_type) => {
                Self::Bytes(cast(array, &DataType::LargeBinary)?.as_binary().clone())
            }
            _ => Self::Narrow(cast(array, &DataType::Int64)?.as_primitive::<Int64Type>().clone()),
        })
    }

    /// Each row's [`Value::digest`].
    pub fn digests(&self) -> Vec<u64> {
        match self {
            Self::Narrow(cells) => {
                cells.iter().map(|cell| of_whole(cell.map(i128::from))).collect()
            }
            Self::Wide(cells) => cells.iter().map(of_whole).collect(),
            Self::Bytes(cells) => cells.iter().map(of_bytes).collect(),
        }
    }

    pub fn get(&self, row: usize) -> Value {
        match self {
            Self::Narrow(cells) if cells.is_valid(row) => Value::Whole(cells.value(row).into()),
            Self::Wide(cells) if cells.is_valid(row) => Value::Whole(cells.value(row)),
            Self::Bytes(cells) if cells.is_valid(row) => Value::Bytes(cells.value(row).into()),
            _ => Value::Null,
        }
    }
}

/// In JSON: a number, `"#digits"` for one past 64 bits, `"'text"`, or null for [`Value::End`].
impl Serialize for Value {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Whole(whole) => match i64::try_from(*whole) {
                Ok(narrow) => to.serialize_i64(narrow),
                Err(_) => to.collect_str(&format_args!("#{whole}")),
            },
            Self::Bytes(bytes) => {
                let text = str::from_utf8(bytes).map_err(serde::ser::Error::custom)?;
                to.collect_str(&format_args!("'{text}"))
            }
            Self::Null | Self::End => to.serialize_unit(),
        }
    }
}

struct ValueVisitor;

impl de::Visitor<'_> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a bound")
    }

    fn visit_i64<E>(self, whole: i64) -> Result<Value, E> {
        Ok(Value::Whole(whole.into()))
    }

    fn visit_u64<E>(self, whole: u64) -> Result<Value, E> {
        Ok(Value::Whole(whole.into()))
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::End)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Value, E> {
        match text.strip_prefix('\'') {
            Some(text) => Ok(Value::Bytes(text.as_bytes().into())),
            None => text.trim_start_matches('#').parse().map(Value::Whole).map_err(E::custom),
        }
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(ValueVisitor)
    }
}
