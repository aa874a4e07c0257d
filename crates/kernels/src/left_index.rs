//! The as-of rule with the left rows indexed, for a backward join to right rows in any order.
//!
//! Each key's left rows are sorted by time. A right row *contends* only for the first of them that
//! sees it. Once all have contended, each left row keeps its winner or takes that of the row before
//! it, whichever has the greater rank:
//!
//! ```text
//! left rows       Dec 1      Feb 9     Mar 9      Apr 9
//! contenders      Q2, Q3     Q4        Q3         none
//! winner          Q3         Q4        Q4         Q4
//! ```
//!
//! The invariant: a right row is dropped only if no left row sees it, or if a contender for the same
//! left row has a later event. So memory is proportional to the left side, however many right rows
//! pass. Threads may offer rows in any order, which changes only how soon a loser is dropped.

use std::hash::BuildHasher;
use std::hint::{black_box, select_unpredictable};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU32};

use arrow::array::LargeBinaryArray;
use foldhash::quality::RandomState;

use crate::keys::KeyEntries;
use crate::{BestMatch, Key, KeyTable, Keys, RowsByKey, Rule, Tick, Versions};

/// Rows are looked up this many at a time, one step for all before the next, so that their cache
/// misses overlap.
const STRIDE: usize = 256;

/// A key that has at most this many left rows is searched with no branch.
const FEW_ROWS: usize = 6;

/// A larger shard than this would not stay in the cache.
const MAX_CACHED_BYTES: usize = 8 << 20;

const SLOT_BITS: u32 = 24;

/// The bit of [`KeyEntry::rows`] that says that some right row has the key.
const HAS_RIGHT_ROW: u32 = 1 << 31;

/// Where a left row is in a [`LeftIndex`]: its shard, and its place among that shard's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub u32);

impl Slot {
    pub const MAX_SHARDS: usize = 1 << (32 - SLOT_BITS);
    /// One fewer than there are bits for, which leaves [`Self::NONE`] free.
    pub const MAX_SHARD_ROWS: usize = (1 << SLOT_BITS) - 1;
    pub const NONE: Self = Self(u32::MAX);

    pub fn new(shard: usize, place: usize) -> Self {
        Self((shard as u32) << SLOT_BITS | place as u32)
    }

    pub fn shard(self) -> usize {
        (self.0 >> SLOT_BITS) as usize
    }

    pub fn place(self) -> usize {
        self.0 as usize & Self::MAX_SHARD_ROWS
    }
}

/// Divides keys among shards, which can then be built in parallel.
pub struct Sharding {
    state: RandomState,
    count: usize,
}

impl Sharding {
    pub fn new(count: usize) -> Self {
        assert!((1..=Slot::MAX_SHARDS).contains(&count));
        Self { state: RandomState::default(), count }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// Each row's shard.
    pub fn shards(&self, keys: &Keys) -> Vec<u32> {
        self.words(keys).into_iter().map(|word| self.locate(word).0).collect()
    }

    /// A word for each row: its integer key, or a hash of its encoded one.
    fn words(&self, keys: &Keys) -> Vec<u64> {
        let words = match &keys.entries {
            KeyEntries::Integers(values) => values.values().iter().map(|&key| key as u64).collect(),
            KeyEntries::Encoded(values) => {
                values.iter().map(|key| self.state.hash_one(key)).collect()
            }
        };
        keys.by_row(words, 0)
    }

    /// A word's shard, and its hash within the shard.
    #[inline]
    fn locate(&self, word: u64) -> (u32, u32) {
        let hash = self.state.hash_one(word);
        (scaled((hash >> 32) as u32, self.count) as u32, hash as u32)
    }
}

/// Maps a hash to a number below `count`.
#[inline]
fn scaled(hash: u32, count: usize) -> usize {
    ((u64::from(hash) * count as u64) >> 32) as usize
}

/// A key, and where its left rows are. It has no rows if it is vacant.
#[derive(Default)]
struct KeyEntry {
    word: u64,
    start: u32,
    rows: AtomicU32,
}

impl KeyEntry {
    #[inline]
    fn places(&self) -> Range<usize> {
        let start = self.start as usize;
        start..start + self.count()
    }

    #[inline]
    fn count(&self) -> usize {
        (self.rows.load(Relaxed) & !HAS_RIGHT_ROW) as usize
    }
}

/// One cache line of an open-addressed table. Its entries fill from the first, and a key that finds
/// it full goes in the next group.
#[derive(Default)]
#[repr(align(64))]
struct KeyGroup([KeyEntry; 4]);

impl KeyGroup {
    /// Returns the first entry that has this word, or else the last entry. It has no branch.
    #[inline]
    fn likeliest(&self, word: u64) -> &KeyEntry {
        let [first @ .., last] = &self.0;
        first
            .iter()
            .rfold(last, |later, entry| select_unpredictable(entry.word == word, entry, later))
    }
}

struct LeftRow<T> {
    at: T,
    /// The event of one of the row's contenders, [clamped]: the latest, unless threads raced.
    latest_event: AtomicI64,
}

/// Clamping keeps the order of times, though it may make some equal.
#[inline]
fn clamped<T: Tick>(time: T) -> i64 {
    time.into().clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

/// The left rows of some keys.
pub struct Shard<T> {
    groups: Vec<KeyGroup>,
    /// The rows by key and time, and then [`FEW_ROWS`] more that are only padding.
    rows: Vec<LeftRow<T>>,
    /// The key of each of `rows`, unless the entries' words are the keys.
    encoded: Option<LargeBinaryArray>,
}

impl<T: Tick> Shard<T> {
    /// Indexes left rows, and returns the one that is at each place.
    pub fn new(sharding: &Sharding, keys: &Keys, at: &[T]) -> (Self, Vec<u32>) {
        assert!(at.len() <= Slot::MAX_SHARD_ROWS && keys.codes.is_none());
        let mut table = KeyTable::default();
        let ids = table.intern(keys);
        let mut by_key = RowsByKey::new(&ids, table.count());
        let words = sharding.words(keys);
        let mut groups = Vec::new();
        groups.resize_with(table.count() / 2 + 1, KeyGroup::default);
        for key in 0..table.count() {
            let rows = by_key.of_mut(key);
            rows.sort_unstable_by_key(|&row| at[row as usize]);
            let word = words[rows[0] as usize];
            let mut group = scaled(sharding.locate(word).1, groups.len());
            while groups[group].0[3].count() > 0 {
                group = (group + 1) % groups.len();
            }
            let entries = &mut groups[group].0;
            let vacant = entries.iter().filter(|entry| entry.count() > 0).count();
            let places = by_key.span(key);
            let rows = AtomicU32::new(places.len() as u32);
            entries[vacant] = KeyEntry { word, start: places.start as u32, rows };
        }
        let order = by_key.all().to_vec();
        let times = order.iter().map(|&row| at[row as usize]).chain([T::default(); FEW_ROWS]);
        let rows = times.map(|at| LeftRow { at, latest_event: i64::MIN.into() }).collect();
        let encoded = match &keys.entries {
            KeyEntries::Integers(_) => None,
            KeyEntries::Encoded(values) => Some(LargeBinaryArray::from_iter_values(
                order.iter().map(|&row| values.value(row as usize)),
            )),
        };
        (Self { groups, rows, encoded }, order)
    }

    pub fn memory(&self) -> usize {
        let keys = self.encoded.as_ref().map_or(0, arrow::array::Array::get_buffer_memory_size);
        size_of_val(&self.groups[..]) + size_of_val(&self.rows[..]) + keys
    }

    fn key(&self, entry: &KeyEntry) -> Key<'_> {
        match &self.encoded {
            Some(keys) => Key::Encoded(keys.value(entry.start as usize)),
            None => Key::Integer(entry.word as i64),
        }
    }

    fn entries(&self) -> impl Iterator<Item = &KeyEntry> {
        self.groups.iter().flat_map(|group| &group.0)
    }

    /// Searches from a row's first group for the entry of its key, or else a vacant one.
    #[inline]
    fn find(&self, group: usize, word: u64, keys: &Keys, row: usize) -> &KeyEntry {
        let entry = self.groups[group].likeliest(word);
        if self.encoded.is_none() & ((entry.word == word) | (entry.count() == 0)) {
            return entry;
        }
        let mut entries =
            self.groups[group..].iter().chain(&self.groups).flat_map(|group| &group.0);
        let ends_search = |entry: &&KeyEntry| {
            entry.count() == 0 || (entry.word == word && self.key(entry) == keys.get(row))
        };
        entries.find(ends_search).expect("half the entries are vacant")
    }

    /// The first of some places whose left row sees a row that is usable at `usable`, or their end.
    #[inline]
    fn first_to_see(&self, rule: &Rule, places: Range<usize>, usable: T) -> usize {
        let is_early = |left: &LeftRow<T>| !rule.sees(left.at, usable);
        let count = places.len();
        if count > FEW_ROWS {
            return places.start + self.rows[places].partition_point(is_early);
        }
        let rows = self.rows[places.start..][..FEW_ROWS].iter().enumerate();
        places.start
            + rows.map(|(index, left)| usize::from((index < count) & is_early(left))).sum::<usize>()
    }

    /// The keys that no right row has had, each with its number of left rows.
    pub fn lacking(&self) -> impl Iterator<Item = (Key<'_>, usize)> {
        let lacks = |entry: &&KeyEntry| (1..HAS_RIGHT_ROW).contains(&entry.rows.load(Relaxed));
        self.entries().filter(lacks).map(|entry| (self.key(entry), entry.count()))
    }

    /// Brings the shard into the cache if that is quicker than `lookups` that each miss it.
    pub fn prepare_for(&self, lookups: usize) {
        if self.memory() <= MAX_CACHED_BYTES && lookups >= self.groups.len() / 8 {
            let rows_in_a_line = size_of::<KeyGroup>() / size_of::<LeftRow<T>>();
            fetch(self.groups.iter().map(|group| group.0[0].word));
            fetch(self.rows.iter().step_by(rows_in_a_line).map(|left| clamped(left.at) as u64));
        }
    }

    /// Returns the match of the left row at each place, given all the shard's contenders in input
    /// order: their `slots`, and their times.
    pub fn matches(
        &self,
        rule: &Rule,
        slots: &[Slot],
        versions: Versions<'_, T>,
    ) -> Vec<Option<BestMatch>> {
        let rank = |best: Option<BestMatch>| best.map(|best| versions.rank(best.row as usize));
        let mut matches = vec![None; self.rows.len() - FEW_ROWS];
        for (row, slot) in (0..).zip(slots) {
            let winner = &mut matches[slot.place()];
            let challenger = Some(versions.rank(row as usize));
            if challenger >= rank(*winner) {
                *winner = Some(BestMatch { row, tied: challenger == rank(*winner) });
            }
        }
        for entry in self.entries() {
            let mut best = None;
            for place in entry.places() {
                if rank(matches[place]) > rank(best) {
                    best = matches[place];
                }
                let is_kept = !rule.has_limits()
                    || rank(best).is_some_and(|rank| rule.keeps(self.rows[place].at, rank));
                matches[place] = best.filter(|_| is_kept);
            }
        }
        matches
    }
}

/// Right rows that may yet win, and the left row that each contends for.
pub struct Contenders {
    pub rows: Vec<u32>,
    pub slots: Vec<Slot>,
}

/// All the left rows that have a key and a time.
pub struct LeftIndex<T> {
    pub sharding: Sharding,
    pub shards: Vec<Shard<T>>,
}

impl<T: Tick> LeftIndex<T> {
    #[inline]
    fn latest_event(&self, slot: Slot) -> &AtomicI64 {
        &self.shards[slot.shard()].rows[slot.place()].latest_event
    }

    /// Lets right rows contend, and returns those that have not lost already.
    pub fn offer(&self, rule: &Rule, keys: &Keys, versions: Versions<'_, T>) -> Contenders {
        let mut rows = Vec::new();
        let mut slots = Vec::new();
        let vacant = KeyEntry::default();
        let mut homes = Vec::with_capacity(STRIDE);
        let mut found = [(0, 0, &vacant); STRIDE];
        let mut leading = [(0, Slot::NONE); STRIDE];
        // Each step writes every row, and counts only those that pass, as a branch would be a guess.
        for (first, words) in (0..).step_by(STRIDE).zip(self.sharding.words(keys).chunks(STRIDE)) {
            homes.clear();
            homes.extend(words.iter().map(|&word| {
                let (shard, hash) = self.sharding.locate(word);
                (shard as usize, scaled(hash, self.shards[shard as usize].groups.len()))
            }));
            fetch(homes.iter().map(|&(shard, group)| self.shards[shard].groups[group].0[0].word));

            let mut count = 0;
            for ((row, &word), &(shard, group)) in (first..).zip(words).zip(&homes) {
                let entry = self.shards[shard].find(group, word, keys, row);
                found[count] = (row, shard, entry);
                count += usize::from(entry.count() > 0);
            }
            let found = &found[..count];
            fetch(found.iter().map(|&(_, shard, entry)| {
                let left = &self.shards[shard].rows[entry.start as usize..];
                (clamped(left[0].at)
                    ^ clamped(left[FEW_ROWS / 2].at)
                    ^ clamped(left[FEW_ROWS - 1].at)) as u64
            }));

            let mut count = 0;
            for &(row, shard, entry) in found {
                if entry.rows.load(Relaxed) & HAS_RIGHT_ROW == 0 {
                    // Any other thread that stores here stores the same.
                    entry.rows.store(entry.count() as u32 | HAS_RIGHT_ROW, Relaxed);
                }
                let places = entry.places();
                let left = &self.shards[shard];
                let place = left.first_to_see(rule, places.clone(), versions.usable.0[row]);
                let leads =
                    clamped(versions.event.0[row]) >= left.rows[place].latest_event.load(Relaxed);
                leading[count] = (row, Slot::new(shard, place));
                count += usize::from((place < places.end) & leads);
            }
            for &(row, slot) in &leading[..count] {
                // A race may leave the earlier of two events here, which only delays a drop.
                let latest = self.latest_event(slot);
                latest.store(latest.load(Relaxed).max(clamped(versions.event.0[row])), Relaxed);
                rows.push(row as u32);
                slots.push(slot);
            }
        }
        Contenders { rows, slots }
    }

    /// Returns those of some contenders that no other has beaten since.
    pub fn unbeaten(&self, contenders: Contenders, versions: Versions<'_, T>) -> Contenders {
        let Contenders { mut rows, mut slots } = contenders;
        let mut count = 0;
        for index in 0..rows.len() {
            let row = rows[index];
            let slot = slots[index];
            rows[count] = row;
            slots[count] = slot;
            let latest = self.latest_event(slot).load(Relaxed);
            count += usize::from(clamped(versions.event.0[row as usize]) >= latest);
        }
        rows.truncate(count);
        slots.truncate(count);
        Contenders { rows, slots }
    }
}

/// Brings values into the cache. With no branch between the loads, they all wait at once.
#[inline]
fn fetch(values: impl Iterator<Item = u64>) {
    black_box(values.fold(0, |all, value| all ^ value));
}
