//! Join keys in a form where equal values have equal bytes, whatever type they were stored as.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array, LargeBinaryArray};
use arrow::array::{NullBufferBuilder, UInt32Array};
use arrow::buffer::{NullBuffer, OffsetBuffer, ScalarBuffer};
use arrow::compute::{filter, take};
use arrow::datatypes::{Int64Type, UInt32Type};
use arrow::error::ArrowError;
use foldhash::quality::FixedState;

use crate::Number;

/// The value of one key column in one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyPart<'a> {
    Text(&'a [u8]),
    Number(Number),
    /// Nanoseconds from 1970.
    Time(i128),
    Bool(bool),
}

impl<'a> KeyPart<'a> {
    /// Appends a tag and a body that says where it ends, so `(ab, c)` differs from `(a, bc)`.
    #[inline]
    fn encode(self, out: &mut Vec<u8>) {
        match self {
            Self::Text(text) => {
                out.push(b's');
                push_varint(out, text.len() as i128);
                out.extend_from_slice(text);
            }
            Self::Number(number) => {
                out.push(b'n');
                push_varint(out, number.digits());
                push_varint(out, number.exponent().into());
            }
            Self::Time(nanos) => {
                out.push(b't');
                push_varint(out, nanos);
            }
            Self::Bool(value) => out.push(value.into()),
        }
    }

    fn decode(bytes: &mut &'a [u8]) -> Option<Self> {
        Some(match *bytes.split_off_first()? {
            b's' => {
                let length = pop_varint(bytes)? as usize;
                Self::Text(bytes.split_off(..length)?)
            }
            b'n' => Self::Number(Number::new(pop_varint(bytes)?, pop_varint(bytes)? as i32)),
            b't' => Self::Time(pop_varint(bytes)?),
            value => Self::Bool(value != 0),
        })
    }
}

#[inline]
fn push_varint(out: &mut Vec<u8>, value: i128) {
    let mut rest = ((value << 1) ^ (value >> 127)) as u128;
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

fn pop_varint(bytes: &mut &[u8]) -> Option<i128> {
    let length = bytes.iter().position(|&byte| byte < 0x80)? + 1;
    let groups = bytes.split_off(..length)?.iter().rev();
    let value = groups.fold(0u128, |value, &byte| value << 7 | u128::from(byte & 0x7f));
    Some((value >> 1) as i128 ^ -((value & 1) as i128))
}

/// One row's whole key. All keys of one join are of the same variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key<'a> {
    /// The key of a join on one integer column, or on none.
    Integer(i64),
    /// A sequence of [`KeyPart`]s.
    Encoded(&'a [u8]),
}

impl<'a> Key<'a> {
    pub fn parts(self) -> Vec<KeyPart<'a>> {
        match self {
            Self::Integer(value) => vec![KeyPart::Number(Number::new(value.into(), 0))],
            Self::Encoded(mut bytes) => {
                std::iter::from_fn(|| KeyPart::decode(&mut bytes)).collect()
            }
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) enum KeyEntries {
    Integers(Int64Array),
    Encoded(LargeBinaryArray),
}

/// The keys of a run of rows. Rows may share an entry, which is then hashed and looked up once.
#[derive(Clone, Debug)]
pub struct Keys {
    pub(crate) entries: KeyEntries,
    /// Each row's entry. Without codes, row `i` has entry `i`.
    pub(crate) codes: Option<UInt32Array>,
    pub(crate) null_is_key: bool,
}

impl Keys {
    /// The keys of a join with no key columns: all rows are alike.
    pub fn constant(rows: usize) -> Self {
        Self::integers(vec![0].into()).with_codes(vec![0; rows].into())
    }

    pub fn integers(values: Int64Array) -> Self {
        Self { entries: KeyEntries::Integers(values), codes: None, null_is_key: false }
    }

    /// Integers among which null is a key like any other, as in `GROUP BY`. They are only to be
    /// [interned](crate::KeyTable::intern) and put in [buckets](Self::buckets).
    pub fn integers_or_null(mut values: Int64Array) -> Self {
        if values.null_count() > 0 {
            // What lies beneath a null is hashed too.
            let zeroed = values.iter().map(Option::unwrap_or_default).collect();
            values = Int64Array::new(zeroed, values.nulls().cloned());
        }
        Self { null_is_key: true, ..Self::integers(values) }
    }

    /// Spreads these keys, one for each entry of a dictionary, over the rows that refer to them.
    pub fn with_codes(self, codes: UInt32Array) -> Self {
        debug_assert!(self.codes.is_none());
        Self { codes: Some(codes), ..self }
    }

    /// Returns the keys as a dictionary array if that is much smaller, and otherwise as
    /// [`Keys::to_array`] does.
    pub fn to_coded(&self) -> Result<ArrayRef, ArrowError> {
        match (&self.entries, &self.codes) {
            (KeyEntries::Encoded(values), Some(codes)) if 8 * values.len() < codes.len() => {
                Ok(Arc::new(arrow::array::DictionaryArray::try_new(
                    codes.clone(),
                    Arc::new(values.clone()),
                )?))
            }
            _ => self.to_array(),
        }
    }

    /// The inverse of [`Keys::to_array`] and [`Keys::to_coded`].
    pub fn from_array(array: &dyn Array) -> Self {
        if let Some(coded) = array.as_dictionary_opt::<UInt32Type>() {
            return Self::from_array(coded.values()).with_codes(coded.keys().clone());
        }
        match array.as_primitive_opt::<Int64Type>() {
            Some(values) => Self::integers(values.clone()),
            None => Self {
                entries: KeyEntries::Encoded(array.as_binary().clone()),
                codes: None,
                null_is_key: false,
            },
        }
    }

    /// Returns the keys as an array with one value for each row, to travel beside other columns.
    pub fn to_array(&self) -> Result<ArrayRef, ArrowError> {
        let entries: ArrayRef = match &self.entries {
            KeyEntries::Integers(values) => Arc::new(values.clone()),
            KeyEntries::Encoded(values) => Arc::new(values.clone()),
        };
        self.codes.as_ref().map_or(Ok(entries.clone()), |codes| take(&entries, codes, None))
    }

    /// Each row's key, if the keys are plain integers.
    pub fn as_integers(&self) -> Option<&Int64Array> {
        match (&self.entries, &self.codes) {
            (KeyEntries::Integers(values), None) => Some(values),
            _ => None,
        }
    }

    pub fn filter(&self, keep: &BooleanArray) -> Result<Self, ArrowError> {
        self.select(|array| filter(array, keep))
    }

    pub fn take(&self, rows: &UInt32Array) -> Result<Self, ArrowError> {
        self.select(|array| take(array, rows, None))
    }

    pub fn slice(&self, rows: Range<usize>) -> Result<Self, ArrowError> {
        self.select(|array| Ok(array.slice(rows.start, rows.len())))
    }

    fn select(
        &self,
        select: impl Fn(&dyn Array) -> Result<ArrayRef, ArrowError>,
    ) -> Result<Self, ArrowError> {
        let Some(codes) = &self.codes else {
            return Ok(Self::from_array(&select(self.entry_array())?));
        };
        let selected = Self {
            codes: Some(select(codes)?.as_primitive::<UInt32Type>().clone()),
            ..self.clone()
        };
        // Every entry is looked up, whether or not a row has it.
        let is_sparse =
            selected.codes.as_ref().is_some_and(|codes| 2 * codes.len() < self.entry_count());
        Ok(if is_sparse { Self::from_array(&selected.to_array()?) } else { selected })
    }

    /// Which rows have a key. A row with a null in any key column has none.
    pub fn nulls(&self) -> Option<NullBuffer> {
        let missing =
            self.entry_array().nulls().filter(|nulls| nulls.null_count() > 0 && !self.null_is_key);
        match (&self.codes, missing) {
            (None, _) => missing.cloned(),
            (Some(codes), None) => codes.nulls().cloned(),
            (Some(_), Some(missing)) => Some(self.by_row(missing.iter().collect(), false).into()),
        }
    }

    /// The key of a row that has one.
    pub fn get(&self, row: usize) -> Key<'_> {
        let entry = self.codes.as_ref().map_or(row, |codes| codes.value(row) as usize);
        match &self.entries {
            KeyEntries::Integers(values) => Key::Integer(values.value(entry)),
            KeyEntries::Encoded(values) => Key::Encoded(values.value(entry)),
        }
    }

    /// A hash for each row, unrelated to those in a [`crate::KeyTable`].
    pub fn hashes(&self) -> Vec<u64> {
        let state = FixedState::default();
        let hashes = match &self.entries {
            KeyEntries::Integers(values) => {
                values.values().iter().map(|v| state.hash_one(v)).collect()
            }
            KeyEntries::Encoded(values) => {
                (0..values.len()).map(|entry| state.hash_one(values.value(entry))).collect()
            }
        };
        self.by_row(hashes, 0)
    }

    /// Assigns each row to one of `count` buckets. Each `round` partitions with a different hash.
    pub fn buckets(&self, count: usize, round: u64) -> Vec<u32> {
        let state = FixedState::with_seed(round);
        let bucket = |hash| {
            let hash = if round == 0 { hash } else { state.hash_one(hash) };
            (((hash >> 32) * count as u64) >> 32) as u32
        };
        let mut hashes = self.hashes();
        // A null key has the hash of zero, from which no round would part it.
        if let Some(nulls) = self.entry_array().nulls().filter(|_| self.null_is_key) {
            (!nulls.inner()).set_indices().for_each(|row| hashes[row] = !hashes[row]);
        }
        hashes.into_iter().map(bucket).collect()
    }

    /// Turns a value for each entry into a value for each row.
    pub(crate) fn by_row<V: Copy>(&self, by_entry: Vec<V>, null: V) -> Vec<V> {
        let Some(codes) = &self.codes else { return by_entry };
        if codes.null_count() == 0 {
            return codes.values().iter().map(|&code| by_entry[code as usize]).collect();
        }
        codes.iter().map(|code| code.map_or(null, |code| by_entry[code as usize])).collect()
    }

    pub fn entry_count(&self) -> usize {
        self.entry_array().len()
    }

    /// Each row's entry, if rows share them and no entry is null.
    pub fn shared_entries(&self) -> Option<&UInt32Array> {
        self.codes.as_ref().filter(|_| self.entry_array().null_count() == 0)
    }

    fn entry_array(&self) -> &dyn Array {
        match &self.entries {
            KeyEntries::Integers(values) => values,
            KeyEntries::Encoded(values) => values,
        }
    }
}

/// Builds [`Keys`] one entry at a time.
pub struct KeyBuilder {
    bytes: Vec<u8>,
    ends: Vec<i64>,
    nulls: NullBufferBuilder,
}

impl Default for KeyBuilder {
    fn default() -> Self {
        Self { bytes: Vec::new(), ends: vec![0], nulls: NullBufferBuilder::new(0) }
    }
}

impl KeyBuilder {
    /// Adds the next column's value to the open entry.
    #[inline]
    pub fn push(&mut self, part: KeyPart<'_>) {
        part.encode(&mut self.bytes);
    }

    /// Closes the open entry. An entry that is not `present` is null, and matches nothing.
    #[inline]
    pub fn close(&mut self, present: bool) {
        self.ends.push(self.bytes.len() as i64);
        self.nulls.append(present);
    }

    pub fn finish(mut self) -> Keys {
        let offsets = OffsetBuffer::new(ScalarBuffer::from(self.ends));
        let entries = LargeBinaryArray::new(offsets, self.bytes.into(), self.nulls.finish());
        Keys { entries: KeyEntries::Encoded(entries), codes: None, null_is_key: false }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn some_round_parts_a_null_key_from_zero() {
        let keys = Keys::integers_or_null(Int64Array::from(vec![Some(0), None, None]));
        let rounds: Vec<_> = (0..4).map(|round| keys.buckets(64, round)).collect();
        assert!(rounds.iter().all(|buckets| buckets[1] == buckets[2]));
        assert!(rounds.iter().any(|buckets| buckets[0] != buckets[1]));
    }

    #[test]
    fn parts_round_trip() {
        let long = [b'x'; 300];
        let parts = [
            KeyPart::Text(b""),
            KeyPart::Text(&long),
            KeyPart::Number(Number::new(-(10i128.pow(37)) - 1, -3)),
            KeyPart::Time(-5),
            KeyPart::Bool(true),
        ];
        let mut builder = KeyBuilder::default();
        parts.iter().for_each(|part| builder.push(*part));
        builder.close(true);
        assert_eq!(builder.finish().get(0).parts(), parts);
    }
}
