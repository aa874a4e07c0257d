//! Ids for a set of keys that is complete, to be searched many times.

use crate::key_table::each;
use crate::keys::KeyEntries;
use crate::{KeyTable, Keys, NO_KEY};

/// A bitmap may have this many words however few keys there are, and two more for each.
const FREE_WORDS: u64 = 1 << 14;

/// Numbers distinct keys from zero, in no particular order.
pub enum KeyIndex {
    /// Integers that lie close together. Each has a bit, and its id is the count of those before it.
    /// Keys that are searched in order are then found in order, which a hash would not do.
    Dense {
        least: i64,
        words: Vec<Word>,
    },
    Hashed(KeyTable),
}

#[derive(Clone, Copy, Default)]
pub struct Word {
    bits: u64,
    before: u32,
}

impl KeyIndex {
    /// Indexes `keys`, and returns each row's id.
    pub fn new(keys: &Keys) -> (Self, Vec<u32>) {
        if let Some(index) = Self::dense(keys) {
            let ids = index.find(keys);
            return (index, ids);
        }
        let mut table = KeyTable::default();
        let ids = table.intern(keys);
        (Self::Hashed(table), ids)
    }

    fn dense(keys: &Keys) -> Option<Self> {
        let KeyEntries::Integers(values) = &keys.entries else { return None };
        let least = arrow::compute::min(values)?;
        let last_word = arrow::compute::max(values)?.abs_diff(least) / 64;
        // Clearing words that a few keys will never use would cost a small join more than its work.
        let most = FREE_WORDS.min(256 * values.len() as u64) + 2 * values.len() as u64;
        let mut words =
            (last_word < most).then(|| vec![Word::default(); last_word as usize + 1])?;
        for offset in values.iter().flatten().map(|key| key.abs_diff(least)) {
            words[(offset / 64) as usize].bits |= 1 << (offset % 64);
        }
        let mut count = 0;
        for word in &mut words {
            word.before = count;
            count += word.bits.count_ones();
        }
        Some(Self::Dense { least, words })
    }

    /// Each row's id, or [`NO_KEY`].
    pub fn find(&self, keys: &Keys) -> Vec<u32> {
        let (least, words, values) = match (self, &keys.entries) {
            (Self::Hashed(table), _) => return table.find(keys),
            (Self::Dense { least, words }, KeyEntries::Integers(values)) => (*least, words, values),
            _ => unreachable!("both sides of a join have one kind of key"),
        };
        let id = |&key: &i64| {
            let offset = key.wrapping_sub(least) as u64;
            match usize::try_from(offset / 64).ok().and_then(|index| words.get(index)) {
                Some(Word { bits, before }) if bits >> (offset % 64) & 1 == 1 => {
                    before + (bits & ((1 << (offset % 64)) - 1)).count_ones()
                }
                _ => NO_KEY,
            }
        };
        keys.by_row(each(values, values.values().iter(), id), NO_KEY)
    }

    /// How many distinct keys there are.
    pub fn count(&self) -> usize {
        match self {
            Self::Dense { words, .. } => {
                words.last().map_or(0, |last| (last.before + last.bits.count_ones()) as usize)
            }
            Self::Hashed(table) => table.count(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn a_key_is_found_only_if_it_was_given() {
        let mut random = fastrand::Rng::with_seed(1);
        for (base, step) in [(-70, 1), (i64::MAX - 500, 1), (i64::MIN, 1), (0, 1 << 40)] {
            let mut draw = |count| -> Vec<Option<i64>> {
                let key = |_| (random.u8(..9) > 0).then(|| base + random.i64(0..=500) * step);
                (0..count).map(key).collect()
            };
            let given = draw(200);
            let sought = [draw(500), vec![Some(i64::MIN), Some(i64::MAX), Some(0)]].concat();
            let (index, ids) = KeyIndex::new(&Keys::integers(given.clone().into()));
            let model: BTreeMap<i64, u32> =
                given.iter().zip(ids).filter_map(|(key, id)| Some(((*key)?, id))).collect();
            let mut numbers: Vec<u32> = model.values().copied().collect();
            numbers.sort_unstable();
            assert!(numbers.into_iter().eq(0..index.count() as u32));
            let expected =
                |key: &Option<i64>| key.and_then(|key| model.get(&key).copied()).unwrap_or(NO_KEY);
            assert_eq!(
                index.find(&Keys::integers(sought.clone().into())),
                Vec::from_iter(sought.iter().map(expected))
            );
        }
    }
}
