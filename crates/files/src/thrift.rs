//! Walking Thrift's compact protocol, in which Parquet writes its footer and its page headers.
//! The Parquet library keeps its own walker private.

use crate::limits::NESTING;

pub(crate) const I32: u8 = 5;
pub(crate) const I64: u8 = 6;
pub(crate) const STRUCT: u8 = 12;
const TRUE: u8 = 1;
const FALSE: u8 = 2;
const BYTE: u8 = 3;
const I16: u8 = 4;
const DOUBLE: u8 = 7;
const BINARY: u8 = 8;
const LIST: u8 = 9;
const SET: u8 = 10;
const MAP: u8 = 11;

/// Says whether to keep a field, from the field numbers that lead to it and its type.
type FieldFilter<'k> = &'k dyn Fn(&[i16], u8) -> bool;

/// Re-encodes the struct at the start of `bytes` with only the fields to keep, and returns it with
/// the original's length. Returns `None` if it is cut short or damaged.
pub(crate) fn filter_struct(bytes: &[u8], keeps: FieldFilter<'_>) -> Option<(Vec<u8>, usize)> {
    let mut copier = Copier { rest: bytes, out: Vec::new(), path: Vec::new(), keeps };
    copier.fields(0)?;
    Some((copier.out, bytes.len() - copier.rest.len()))
}

struct Copier<'a> {
    rest: &'a [u8],
    out: Vec<u8>,
    path: Vec<i16>,
    keeps: FieldFilter<'a>,
}

impl<'a> Copier<'a> {
    fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        let (bytes, rest) = self.rest.split_at_checked(count)?;
        self.rest = rest;
        self.out.extend_from_slice(bytes);
        Some(bytes)
    }

    fn varint(&mut self) -> Option<u64> {
        let last = self.rest.iter().take(10).position(|byte| byte & 0x80 == 0)?;
        let bytes = self.bytes(last + 1)?.iter().rev();
        Some(bytes.fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
    }

    fn fields(&mut self, depth: usize) -> Option<()> {
        let mut number: i16 = 0;
        loop {
            let start = self.out.len();
            let header = self.bytes(1)?[0];
            let wire_type = header & 15;
            number = match header >> 4 {
                _ if header == 0 => return Some(()),
                0 => i16::try_from(self.varint()? >> 1).ok()?,
                step => number.checked_add(step.into())?,
            };
            // A number is written whole, since a step from a field that is left out would be wrong.
            self.out.truncate(start);
            self.out.push(wire_type);
            let mut zigzag = (number as u16) << 1;
            while zigzag >= 0x80 {
                self.out.push(zigzag as u8 | 0x80);
                zigzag >>= 7;
            }
            self.out.push(zigzag as u8);

            self.path.push(number);
            // A Boolean field's value is its type.
            if !matches!(wire_type, TRUE | FALSE) {
                self.value(wire_type, depth + 1)?;
            }
            if !(self.keeps)(&self.path, wire_type) {
                self.out.truncate(start);
            }
            self.path.pop();
        }
    }

    fn value(&mut self, wire_type: u8, depth: usize) -> Option<()> {
        match wire_type {
            _ if depth > NESTING => None,
            TRUE | FALSE | BYTE => self.bytes(1).map(drop),
            I16 | I32 | I64 => self.varint().map(drop),
            DOUBLE => self.bytes(8).map(drop),
            BINARY => {
                let length = usize::try_from(self.varint()?).ok()?;
                self.bytes(length).map(drop)
            }
            LIST | SET => {
                let header = self.bytes(1)?[0];
                let count = if header >> 4 == 15 { self.varint()? } else { (header >> 4).into() };
                (0..count).try_for_each(|_| self.value(header & 15, depth + 1))
            }
            MAP => {
                let count = self.varint()?;
                let types = if count == 0 { 0 } else { self.bytes(1)?[0] };
                (0..count).try_for_each(|_| {
                    self.value(types >> 4, depth + 1)?;
                    self.value(types & 15, depth + 1)
                })
            }
            STRUCT => self.fields(depth),
            _ => None,
        }
    }
}
