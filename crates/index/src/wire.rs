//! The byte encoding of a stored index: numbers as varints, and whole values as deltas from the one
//! before.

use std::ops::Range;

use bytes::Bytes;
use thence_error::{Error, ErrorKind, Result};

use crate::Value;

/// The format version, which is the first number of every tail.
const VERSION: u64 = 1;

/// Where an index's body is kept.
pub trait IndexBody: Send + Sync {
    fn read(&self, range: Range<u64>) -> Result<Bytes>;
}

impl IndexBody for Bytes {
    fn read(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(self.slice(range.start as usize..range.end as usize))
    }
}

/// An encoded index: a body that is read in pieces, and a tail that says where the pieces are.
pub struct Built {
    pub body: Vec<u8>,
    pub tail: Vec<u8>,
}

impl Built {
    pub(crate) fn new() -> Self {
        let mut tail = Vec::new();
        put(&mut tail, VERSION);
        Self { body: Vec::new(), tail }
    }
}

pub fn damaged() -> Error {
    Error::new(ErrorKind::Malformed, "the index is damaged")
}

fn put_wide(out: &mut Vec<u8>, mut number: u128) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

pub fn put(out: &mut Vec<u8>, number: u64) {
    put_wide(out, number.into());
}

/// Appends a zigzag varint, whose lowest bit is the sign.
pub fn put_signed(out: &mut Vec<u8>, number: i128) {
    put_wide(out, ((number << 1) ^ (number >> 127)) as u128);
}

/// Appends a count, and then each value after a tag: 0 for null, 1 for a delta from the last whole
/// number, or 2 plus the length for bytes.
pub fn put_values<'v>(out: &mut Vec<u8>, values: impl ExactSizeIterator<Item = &'v Value>) {
    put(out, values.len() as u64);
    let mut last = 0i128;
    for value in values {
        match value {
            Value::Whole(whole) => {
                put(out, 1);
                put_signed(out, whole.wrapping_sub(std::mem::replace(&mut last, *whole)));
            }
            Value::Bytes(bytes) => {
                put(out, bytes.len() as u64 + 2);
                out.extend_from_slice(bytes);
            }
            Value::Null | Value::End => put(out, 0),
        }
    }
}

pub struct WireReader<'b>(pub &'b [u8]);

impl<'b> WireReader<'b> {
    pub fn of_tail(tail: &'b [u8]) -> Result<Self> {
        let mut reader = Self(tail);
        match reader.number()? {
            VERSION => Ok(reader),
            other => Err(Error::new(
                ErrorKind::Malformed,
                format!("the index has format version {other}, and this release reads {VERSION}"),
            )),
        }
    }

    fn wide(&mut self) -> Result<u128> {
        let mut number = 0;
        for (index, &byte) in self.0.iter().take(19).enumerate() {
            number |= u128::from(byte & 0x7f) << (7 * index);
            if byte < 0x80 {
                self.0 = &self.0[index + 1..];
                return Ok(number);
            }
        }
        Err(damaged())
    }

    pub fn number(&mut self) -> Result<u64> {
        Ok(self.wide()? as u64)
    }

    pub fn size(&mut self) -> Result<usize> {
        Ok(self.wide()? as usize)
    }

    pub fn signed(&mut self) -> Result<i128> {
        self.wide().map(|zigzag| (zigzag >> 1) as i128 ^ -((zigzag & 1) as i128))
    }

    pub fn values(&mut self) -> Result<Vec<Value>> {
        let count = self.size()?;
        let mut last = 0i128;
        let value = |_| {
            Ok(match self.size()? {
                0 => Value::Null,
                1 => {
                    last = last.wrapping_add(self.signed()?);
                    Value::Whole(last)
                }
                tag => Value::Bytes(self.0.split_off(..tag - 2).ok_or_else(damaged)?.into()),
            })
        };
        (0..count).map(value).collect()
    }
}
