//! Dense ids for keys, so that the matching loops index flat arrays.

use std::hash::BuildHasher;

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
    ids: HashTable<u32>,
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
        if self.words.is_empty() {
            self.ids = HashTable::with_capacity(keys.entry_count().min(FIRST_CAPACITY));
        }
        let Self { ids, state, words, bytes, null } = self;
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

    /// Each row's id, or [`NO_KEY`].
    pub fn find(&self, keys: &Keys) -> Vec<u32> {
        let Self { ids, state, words, bytes, null } = self;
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
        self.ids.capacity() * 5 + self.words.capacity() * 8 + self.bytes.capacity()
    }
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
