//! The rows that a join has read, matched and left without a match.

use std::collections::BTreeSet;
use std::ops::AddAssign;

use thence_files::input::Tally;
use thence_files::output::push_time;
use thence_files::text::quote;
use thence_kernels::{Key, KeyPart};

/// A join's row counts. They are the same whatever the strategy, the threads or the memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Counts {
    pub left: SideCounts,
    pub right: SideCounts,
    pub matched: u64,
    /// Left rows whose match has an earlier twin, with the same key and times.
    pub tied: u64,
    pub lacking: Lacking,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct SideCounts {
    pub rows: u64,
    pub null_keys: u64,
    /// Rows that have a key but lack a time.
    pub null_times: u64,
    pub tally: Tally,
}

impl AddAssign for SideCounts {
    fn add_assign(&mut self, other: Self) {
        self.rows += other.rows;
        self.null_keys += other.null_keys;
        self.null_times += other.null_times;
        self.tally += other.tally;
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.left += other.left;
        self.right += other.right;
        self.matched += other.matched;
        self.tied += other.tied;
        self.lacking.rows += other.lacking.rows;
        other.lacking.keys.iter().for_each(|key| self.lacking.add(key.borrow(), 0));
    }
}

/// Left rows whose key is in no usable right row.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Lacking {
    pub rows: u64,
    /// The least [`Self::MAX_KEYS`] keys, so that the order in which they are met does not matter.
    keys: BTreeSet<OwnedKey>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
enum OwnedKey {
    Integer(i64),
    Encoded(Vec<u8>),
}

impl OwnedKey {
    fn borrow(&self) -> Key<'_> {
        match self {
            Self::Integer(value) => Key::Integer(*value),
            Self::Encoded(bytes) => Key::Encoded(bytes),
        }
    }
}

impl Lacking {
    /// Distinct keys are counted up to this many.
    pub const MAX_KEYS: usize = 1_000;

    pub(crate) fn add(&mut self, key: Key<'_>, rows: u64) {
        self.rows += rows;
        if self.keys.len() == Self::MAX_KEYS
            && self.keys.last().is_some_and(|last| last.borrow() <= key)
        {
            return;
        }
        self.keys.insert(match key {
            Key::Integer(value) => OwnedKey::Integer(value),
            Key::Encoded(bytes) => OwnedKey::Encoded(bytes.to_vec()),
        });
        if self.keys.len() > Self::MAX_KEYS {
            self.keys.pop_last();
        }
    }

    /// The distinct keys, spelled for a message.
    pub fn keys(&self) -> impl ExactSizeIterator<Item = String> {
        self.keys.iter().map(|key| {
            let parts: Vec<String> = key.borrow().parts().into_iter().map(spell).collect();
            if parts.len() == 1 { parts.concat() } else { format!("({})", parts.join(", ")) }
        })
    }
}

fn spell(part: KeyPart<'_>) -> String {
    match part {
        KeyPart::Text(bytes) => quote(&String::from_utf8_lossy(bytes)),
        KeyPart::Number(number) => number.to_string(),
        KeyPart::Bool(value) => value.to_string(),
        KeyPart::Time(nanos) => {
            let mut text = Vec::new();
            push_time(&mut text, nanos);
            String::from_utf8_lossy(&text).into_owned()
        }
    }
}
