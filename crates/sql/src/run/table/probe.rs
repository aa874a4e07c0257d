//! Which of a segment's rows may pass, by its bounds and its indexes.

use std::sync::Arc;

use thence_files::{Error, Result, lock};
use thence_index::{Postings, RoaringBitmap, Set, Test};
use thence_store::{Method, Opened, Segment};

use super::TableReader;

/// An index is passed over if it finds more than one row in so many: a scan is then the quicker.
/// A range is dearer, as it merges the rows of many values.
const SHARE_OF_POINTS: u64 = 4;
const SHARE_OF_RANGE: u64 = 16;
/// Each value that a Bloom filter is asked for brings one page in a hundred that is read in vain.
const MAX_POINTS: usize = 32;

pub struct Probed {
    /// What the segment's bounds leave to ask.
    pub test: Test,
    /// The filters that are still to be computed.
    pub open: Vec<usize>,
    /// `None` is all.
    pub rows: Option<RoaringBitmap>,
}

/// Rows among which are all that pass, and whether they are just those.
type Found = Option<(RoaringBitmap, bool)>;

impl TableReader {
    /// `None` if its bounds rule it out.
    pub(super) fn bounded(&self, segment: &Segment) -> Option<Probed> {
        let verdict = |column, set: &Set| self.snapshot.layout().verdict(segment, column, set);
        let tests: Vec<Test> = self.filters.iter().map(|own| own.1.given(&verdict)).collect();
        let open = (0..tests.len()).filter(|&own| tests[own] != Test::TRUE).collect();
        let narrowed = lock(&self.narrowed).clone();
        let keys = narrowed.map(|own| {
            if own.needs(segment, &(0..usize::MAX)) {
                own.test.given(&verdict)
            } else {
                Test::FALSE
            }
        });
        let test = Test::combine(true, tests.into_iter().chain(keys));
        (test != Test::FALSE).then_some(Probed { test, open, rows: None })
    }

    /// What `ask` gets from one of the table's indexes, if the segment has it. A damaged one gives nothing.
    pub(super) fn ask<T>(
        &self,
        segment: &Segment,
        index: usize,
        ask: impl FnOnce(&Opened) -> Result<Option<T>>,
    ) -> Option<T> {
        let table = &self.snapshot.table;
        let layout = self.snapshot.layout();
        let wanted = &layout.indexes[index];
        let opened = table.index(layout, segment, wanted);
        match opened.and_then(|own: Option<Arc<Opened>>| own.map_or(Ok(None), |own| ask(&own))) {
            Ok(found) => found.inspect(|_| _ = lock(&self.used).insert(index)),
            Err(Error { message, .. }) => {
                let stored = segment.index(wanted)?;
                let notice = format!(
                    "{}: {message}; the index {} was bypassed, and RELOAD TABLE or MAINTAIN TABLE builds it again",
                    table.label(&stored.file.name),
                    wanted.name
                );
                // A reader may have no right to write, and then only a reload finds it.
                _ = lock(&self.damaged).insert(notice).then(|| table.forget(stored));
                None
            }
        }
    }

    fn indexes_on(&self, column: usize, is_bloom: bool) -> impl Iterator<Item = usize> {
        let all = &self.snapshot.layout().indexes;
        (0..all.len()).filter(move |&own| {
            all[own].columns == [column]
                && all[own].method != Method::StarTree
                && (all[own].method == Method::Bloom) == is_bloom
        })
    }

    fn postings<T>(
        &self,
        segment: &Segment,
        column: usize,
        ask: impl Fn(&Postings) -> Result<Option<T>>,
    ) -> Option<T> {
        self.indexes_on(column, false).find_map(|index| {
            self.ask(segment, index, |own| {
                if let Opened::Postings(own) = own { ask(own) } else { Ok(None) }
            })
        })
    }

    /// If it `must_know`, no row will be read, and so even a large bitmap is worth having.
    fn find(&self, segment: &Segment, test: &Test, must_know: bool) -> Found {
        match test {
            Test::In(column, set) => {
                let exact = |postings: &Postings| {
                    let count = postings.count(set)?;
                    let is_sorted = segment.sorted_by.first()
                        == Some(&self.snapshot.layout().fields[*column].key);
                    let is_few = |set: &Set, count: u64| {
                        let is_points = set.points(MAX_POINTS).is_some();
                        is_sorted
                            || (is_points && must_know)
                            || count
                                <= segment.rows
                                    / if is_points { SHARE_OF_POINTS } else { SHARE_OF_RANGE }
                    };
                    if is_few(set, count) {
                        return postings.rows(set).map(Some);
                    }
                    // Leaving out a few rows saves little, unless it saves reading any.
                    let others = set.complement();
                    let mut all = RoaringBitmap::new();
                    all.insert_range(0..segment.rows as u32);
                    (must_know && is_few(&others, segment.rows - count))
                        .then(|| Ok(all - postings.rows(&others)?))
                        .transpose()
                };
                let pages = |own: &Opened| match (own, set.points(MAX_POINTS)) {
                    (Opened::Bloom(bloom), Some(points)) => bloom.rows(&points).map(Some),
                    _ => Ok(None),
                };
                let rough = || {
                    self.indexes_on(*column, true).find_map(|index| self.ask(segment, index, pages))
                };
                self.postings(segment, *column, exact)
                    .map(|own| (own, true))
                    .or_else(|| Some((rough()?, false)))
            }
            Test::All(parts) => {
                let found: Vec<Found> =
                    parts.iter().map(|own| self.find(segment, own, must_know)).collect();
                let is_whole = found.iter().all(Option::is_some);
                found
                    .into_iter()
                    .flatten()
                    .reduce(|a, b| (a.0 & b.0, a.1 && b.1))
                    .map(|(rows, is_exact)| (rows, is_exact && is_whole))
            }
            Test::Any(parts) if self.is_indexed(test, true) => {
                parts.iter().try_fold((RoaringBitmap::new(), true), |a, own| {
                    self.find(segment, own, must_know).map(|b| (a.0 | b.0, a.1 && b.1))
                })
            }
            _ => None,
        }
    }

    /// Whether the table's indexes could answer it, exactly or, if `roughly` will do, in part.
    fn is_indexed(&self, test: &Test, roughly: bool) -> bool {
        match test {
            Test::In(column, _) => self
                .indexes_on(*column, false)
                .chain(self.indexes_on(*column, true).filter(|_| roughly))
                .next()
                .is_some(),
            Test::All(parts) if roughly => parts.iter().any(|own| self.is_indexed(own, roughly)),
            Test::All(parts) | Test::Any(parts) => {
                parts.iter().all(|own| self.is_indexed(own, roughly))
            }
            Test::Opaque => false,
        }
    }

    /// Narrows a segment's rows by its indexes. If only their count is wanted, it tries harder to leave no filter open.
    pub(super) fn indexed(&self, segment: &Segment, mut probed: Probed, is_count: bool) -> Probed {
        let must_know = is_count && self.is_indexed(&probed.test, false);
        let mut answered = Vec::new();
        for part in probed.test.parts() {
            if let Some((rows, is_exact)) = self.find(segment, part, must_know) {
                probed.rows = Some(probed.rows.take().into_iter().fold(rows, |a, b| a & b));
                answered.extend(is_exact.then_some(part));
            }
        }
        // The sets of one column have been made one, which implies each of them.
        let implies = |known: &Test, part: &Test| {
            known == part || matches!((known, part), (Test::In(a, _), Test::In(b, _)) if a == b)
        };
        let verdict = |column, set: &Set| self.snapshot.layout().verdict(segment, column, set);
        let is_answered = |test: Test| {
            test.parts().iter().all(|part| answered.iter().any(|known| implies(known, part)))
        };
        probed.open.retain(|&own| {
            answered.is_empty() || !is_answered(self.filters[own].1.given(&verdict))
        });
        probed
    }

    /// How many of its rows pass, if that is known with no row found.
    pub(super) fn counted(&self, segment: &Segment, test: &Test) -> Option<u64> {
        match test {
            Test::In(column, set) => {
                self.postings(segment, *column, |own| own.count(set).map(Some))
            }
            _ => (*test == Test::TRUE).then_some(segment.rows),
        }
    }
}
