//! Dictionary-encodes a column: its distinct values in order, and each row's index among them.

use std::hash::Hash;

use arrow::array::{Array, AsArray};
use arrow::datatypes::UInt32Type;
use foldhash::HashMap;
use thence_error::Result;

use crate::{Cells, Value};

/// A dictionary-encoded column. `values` are sorted, and `codes` has each row's index in them.
pub struct Coded {
    pub values: Vec<Value>,
    pub codes: Vec<u32>,
}

/// Builds a [`Coded`] column from arrays. Until [`Self::finish`] sorts them, codes count from 1 in
/// order of appearance, and 0 is null.
#[derive(Default)]
pub struct Coder {
    narrow: HashMap<i64, u32>,
    wide: HashMap<i128, u32>,
    bytes: HashMap<Box<[u8]>, u32>,
    codes: Vec<u32>,
}

fn intern<K: Hash + Eq>(known: &mut HashMap<K, u32>, value: Option<K>) -> u32 {
    let next = known.len() as u32 + 1;
    value.map_or(0, |value| *known.entry(value).or_insert(next))
}

impl Coder {
    /// Appends the rows of `array`, which may be a dictionary with `u32` codes.
    pub fn add(&mut self, array: &dyn Array) -> Result<()> {
        match array.as_dictionary_opt::<UInt32Type>() {
            Some(coded) => {
                let entry_codes = self.codes_of(coded.values())?;
                self.codes.extend(
                    coded
                        .keys()
                        .iter()
                        .map(|code| code.map_or(0, |code| entry_codes[code as usize])),
                );
            }
            None => {
                let row_codes = self.codes_of(array)?;
                self.codes.extend(row_codes);
            }
        }
        Ok(())
    }

    fn codes_of(&mut self, array: &dyn Array) -> Result<Vec<u32>> {
        Ok(match Cells::of(array)? {
            Cells::Narrow(cells) => {
                cells.iter().map(|cell| intern(&mut self.narrow, cell)).collect()
            }
            Cells::Wide(cells) => cells.iter().map(|cell| intern(&mut self.wide, cell)).collect(),
            Cells::Bytes(cells) => {
                let code = |cell: Option<&[u8]>| {
                    let known = cell.and_then(|bytes| self.bytes.get(bytes)).copied();
                    known.unwrap_or_else(|| intern(&mut self.bytes, cell.map(Into::into)))
                };
                cells.iter().map(code).collect()
            }
        })
    }

    pub fn finish(self) -> Coded {
        let Self { narrow, wide, bytes, mut codes } = self;
        let wholes = narrow.into_iter().map(|(value, code)| (value.into(), code)).chain(wide);
        let mut entries: Vec<(Value, u32)> = wholes
            .map(|(value, code)| (Value::Whole(value), code))
            .chain(bytes.into_iter().map(|(value, code)| (Value::Bytes(value), code)))
            .chain([(Value::Null, 0)])
            .collect();
        let mut sorted_codes = vec![0; entries.len()];
        let mut is_used = vec![false; entries.len()];
        codes.iter().for_each(|&code| is_used[code as usize] = true);
        entries.retain(|(_, code)| is_used[*code as usize]);
        entries.sort_unstable();
        (0..)
            .zip(&entries)
            .for_each(|(sorted_code, (_, code))| sorted_codes[*code as usize] = sorted_code);
        codes.iter_mut().for_each(|code| *code = sorted_codes[*code as usize]);
        Coded { values: entries.into_iter().map(|(value, _)| value).collect(), codes }
    }
}
