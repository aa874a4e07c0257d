//! Dense ids for keys, so that the matching loops index flat arrays.

use std::hash::BuildHasher;
use std::sync::OnceLock;

use arrow::array::Array;
use foldhash::fast::RandomState;
use hashbrown::HashTable;

use crate::keys::{Key, KeyEntries, Keys};

/// The id of a null key, and of a key that the table lacks.
pub const NO_KEY: u32 = u32::MAX;

/// A new table has room for at most this many of its first keys, which spares it growing through the
/// small sizes.
const FIRST_CAPACITY: usize = 3_584;

/// Numbers distinct keys from zero, in order of first appearance.
#[derive(Default)]
pub struct KeyTable {
    /// Unset for as long as the keys are integers that have come in ascending order. Such a key is
    /// either the last one or new, so it needs no hashing until someone looks one up.
    ids: OnceLock<HashTable<u32>>,
    state: RandomState,
    /// For each id: the integer key, or where the encoded key ends in `bytes`.
    words: Vec<i64>,
    /// The encoded keys, end to end. Empty when the keys are integers.
    bytes: Vec<u8>,
    /// The id of null, among [integers that count it as a key](Keys::integers_or_null).
    null: Option<u32>,
}

impl KeyTable {
    /// Each row's id, adding the keys that are new.
    pub fn intern(&mut self, keys: &Keys) -> Vec<u32> {
        if let KeyEntries::Integers(values) = &keys.entries
            && self.ids.get().is_none()
            && values.null_count() == 0
            && self.words.last().into_iter().chain(values.values()).is_sorted()
        {
            return keys.by_row(self.intern_ascending(values.values()), NO_KEY);
        }
        let Self { ids, state, words, bytes, null } = self;
        ids.get_or_init(|| hashed(state, words, keys.entry_count().min(FIRST_CAPACITY)));
        let ids = ids.get_mut().expect("it was set above");
        let by_entry = match &keys.entries {
            KeyEntries::Integers(values) if keys.null_is_key && values.null_count() > 0 => {
                let id = |key: Option<i64>| match key {
                    Some(key) => intern_integer(ids, state, words, key),
                    None => *null.get_or_insert_with(|| {
                        words.push(0);
                        words.len() as u32 - 1
                    }),
                };
                values.iter().map(id).collect()
            }
            KeyEntries::Integers(values) => {
                each(values, values.values().iter(), |&key| intern_integer(ids, state, words, key))
            }
            KeyEntries::Encoded(values) => each(values, slices(values), |key| {
                let stored = |&id: &u32| encoded(words, bytes, id);
                let rehash = |id: &u32| state.hash_one(stored(id));
                let entry = ids.entry(state.hash_one(key), |id| stored(id) == key, rehash);
                let next = || {
                    bytes.extend_from_slice(key);
                    words.push(bytes.len() as i64);
                    words.len() as u32 - 1
                };
                *entry.or_insert_with(next).get()
            }),
        };
        keys.by_row(by_entry, NO_KEY)
    }

    fn intern_ascending(&mut self, keys: &[i64]) -> Vec<u32> {
        let words = &mut self.words;
        let id = |key: &i64| {
            if words.last() != Some(key) {
                words.push(*key);
            }
            words.len() as u32 - 1
        };
        keys.iter().map(id).collect()
    }

    /// Each row's id, or [`NO_KEY`].
    pub fn find(&self, keys: &Keys) -> Vec<u32> {
        let Self { ids, state, words, bytes, null } = self;
        let ids = ids.get_or_init(|| hashed(state, words, 0));
        let integer = |key: i64| {
            *ids.find(state.hash_one(key), |&id| words[id as usize] == key).unwrap_or(&NO_KEY)
        };
        let by_entry = match &keys.entries {
            KeyEntries::Integers(values) if keys.null_is_key && values.null_count() > 0 => {
                values.iter().map(|key| key.map_or(null.unwrap_or(NO_KEY), integer)).collect()
            }
            KeyEntries::Integers(values) => {
                each(values, values.values().iter(), |&key| integer(key))
            }
            KeyEntries::Encoded(values) => each(values, slices(values), |key| {
                let same = |&id: &u32| encoded(words, bytes, id) == key;
                *ids.find(state.hash_one(key), same).unwrap_or(&NO_KEY)
            }),
        };
        keys.by_row(by_entry, NO_KEY)
    }

    pub fn key(&self, id: u32) -> Key<'_> {
        if self.bytes.is_empty() {
            Key::Integer(self.words[id as usize])
        } else {
            Key::Encoded(encoded(&self.words, &self.bytes, id))
        }
    }

    /// How many distinct keys there are.
    pub fn count(&self) -> usize {
        self.words.len()
    }

    pub fn memory(&self) -> usize {
        let slots = self.ids.get().map_or(self.words.capacity(), HashTable::capacity);
        slots * 5 + self.words.capacity() * 8 + self.bytes.capacity()
    }
}

/// Returns the ids of distinct integer keys, with room for `more`.
fn hashed(state: &RandomState, words: &[i64], more: usize) -> HashTable<u32> {
    let mut ids = HashTable::with_capacity(words.len() + more);
    let hash = |id: &u32| state.hash_one(words[*id as usize]);
    (0..words.len() as u32).for_each(|id| _ = ids.insert_unique(hash(&id), id, hash));
    ids
}

#[inline(always)]
fn intern_integer(
    ids: &mut HashTable<u32>,
    state: &RandomState,
    words: &mut Vec<i64>,
    key: i64,
) -> u32 {
    // Most rows bring no new key, and a bare search is the quicker.
    if let Some(&id) = ids.find(state.hash_one(key), |&id| words[id as usize] == key) {
        return id;
    }
    let id = words.len() as u32;
    words.push(key);
    ids.insert_unique(state.hash_one(key), id, |&id| state.hash_one(words[id as usize]));
    id
}

#[inline]
fn encoded<'a>(ends: &[i64], bytes: &'a [u8], id: u32) -> &'a [u8] {
    let start = id.checked_sub(1).map_or(0, |previous| ends[previous as usize]);
    &bytes[start as usize..ends[id as usize] as usize]
}

fn slices(values: &arrow::array::LargeBinaryArray) -> impl Iterator<Item = &[u8]> {
    (0..values.len()).map(|entry| values.value(entry))
}

/// The id of each entry, and [`NO_KEY`] for the null ones.
#[inline]
pub(crate) fn each<K>(
    entries: &dyn Array,
    keys: impl Iterator<Item = K>,
    mut id: impl FnMut(K) -> u32,
) -> Vec<u32> {
    match entries.nulls() {
        None => keys.map(id).collect(),
        Some(nulls) => keys.zip(nulls).map(|(key, ok)| if ok { id(key) } else { NO_KEY }).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_follow_first_appearance_whether_or_not_keys_ascend() {
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..500 {
            let mut table = KeyTable::default();
            let mut seen = Vec::new();
            let mut last = -3;
            for _ in 0..4 {
                let least_step = if random.u8(..4) == 0 { -2 } else { 0 };
                let mut values = vec![0; random.usize(..6)];
                for value in &mut values {
                    last += random.i64(least_step..3);
                    *value = last;
                }
                let keys = Keys::integers(values.clone().into());
                let id_of = |seen: &[i64], key: &i64| {
                    seen.iter().position(|other| other == key).map_or(NO_KEY, |id| id as u32)
                };
                if random.u8(..4) == 0 {
                    let expected: Vec<_> = values.iter().map(|key| id_of(&seen, key)).collect();
                    assert_eq!(table.find(&keys), expected, "round {round}");
                }
                for key in &values {
                    if !seen.contains(key) {
                        seen.push(*key);
                    }
                }
                let expected: Vec<_> = values.iter().map(|key| id_of(&seen, key)).collect();
                assert_eq!(table.intern(&keys), expected, "round {round}");
            }
        }
    }
}
