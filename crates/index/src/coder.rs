//! A column as its distinct values in order, and each row's place among them.

use std::hash::Hash;

use arrow::array::{Array, AsArray};
use arrow::datatypes::UInt32Type;
use foldhash::HashMap;
use thence_files::Result;

use crate::{Cells, Value};

pub struct Coded {
    pub values: Vec<Value>,
    pub codes: Vec<u32>,
}

/// Codes count from 1 in order of appearance, and 0 is null.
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
    /// The array may be a dictionary with `u32` codes.
    pub fn add(&mut self, array: &dyn Array) -> Result<()> {
        match array.as_dictionary_opt::<UInt32Type>() {
            Some(coded) => {
                let own = self.codes_of(coded.values())?;
                self.codes.extend(
                    coded.keys().iter().map(|code| code.map_or(0, |code| own[code as usize])),
                );
            }
            None => {
                let own = self.codes_of(array)?;
                self.codes.extend(own);
            }
        }
        Ok(())
    }

    fn codes_of(&mut self, array: &dyn Array) -> Result<Vec<u32>> {
        Ok(match Cells::of(array)? {
            Cells::Narrow(cells) => cells.iter().map(|own| intern(&mut self.narrow, own)).collect(),
            Cells::Wide(cells) => cells.iter().map(|own| intern(&mut self.wide, own)).collect(),
            Cells::Bytes(cells) => {
                let code = |own: Option<&[u8]>| {
                    let known = own.and_then(|own| self.bytes.get(own)).copied();
                    known.unwrap_or_else(|| intern(&mut self.bytes, own.map(Into::into)))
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
        let mut places = vec![0; entries.len()];
        let mut is_used = vec![false; entries.len()];
        codes.iter().for_each(|&code| is_used[code as usize] = true);
        entries.retain(|(_, code)| is_used[*code as usize]);
        entries.sort_unstable();
        (0..).zip(&entries).for_each(|(place, (_, code))| places[*code as usize] = place);
        codes.iter_mut().for_each(|code| *code = places[*code as usize]);
        Coded { values: entries.into_iter().map(|(value, _)| value).collect(), codes }
    }
}
