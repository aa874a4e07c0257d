//! Symbolic terms for the values of a row, and the *laws* (inequalities) that hold between them in
//! every row.
//!
//! A time counts nanoseconds, and a number billionths. Two expressions that compute the same thing
//! from the same terms are the same term.

use arrow::datatypes::DataType;
use foldhash::HashMap;
use thence_kernels::calendar::{DAY, SECOND};
use thence_kernels::{Disambiguation, Unit, Zone};

/// The number 1, in billionths.
pub const ONE: i128 = 1_000_000_000;
pub const ONE_DAY: i128 = DAY as i128;

/// An upper bound on any change of a zone's clocks.
pub const CLOCK_CHANGE: i128 = 2 * 3_600 * SECOND as i128;

/// A symbolic value, as an index into [`TermTable`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Term(usize);

/// The term for zero. A constant is an offset from it.
pub const ZERO: Term = Term(0);

/// `term + offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OffsetTerm {
    pub term: Term,
    pub offset: i128,
}

impl OffsetTerm {
    pub fn plus(self, offset: i128) -> Self {
        Self { offset: self.offset.saturating_add(offset), ..self }
    }
}

impl From<Term> for OffsetTerm {
    fn from(term: Term) -> Self {
        Self { term, offset: 0 }
    }
}

/// What `low <= high` says where either may be null. It always holds if neither is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nulls {
    Together,
    /// `low` may be null by itself.
    Low,
    /// `high` may be null by itself.
    High,
    Either,
}

/// The inequality `low <= high`, stored under the term `low`.
#[derive(Clone, Copy, Debug)]
pub struct Inequality {
    pub high: OffsetTerm,
    pub nulls: Nulls,
}

/// The length of a bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BucketLength {
    Fixed(i128),
    Months(i64),
}

/// How a term is computed from other terms.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TermShape {
    /// A value of which nothing is known: a column, or what an operator made of many rows.
    Fresh,
    /// A time plus a number of months, by a zone's calendar if one is given.
    Months(OffsetTerm, i64, Option<Zone>),
    /// The instant at which a zone's clocks show this local time.
    Instant(OffsetTerm, Zone),
    /// The start of the bucket that contains this time.
    Floor(OffsetTerm, BucketLength),
    /// Any other function, by its name.
    Call(String, Vec<OffsetTerm>),
}

struct TermEntry {
    shape: TermShape,
    /// Every value of the term is a multiple of this.
    grain: i128,
    laws: Vec<Inequality>,
}

/// What a proof assumes of known times that are read on a zone's clocks.
#[derive(Clone, Copy, PartialEq)]
pub enum KnownReadings {
    /// One may be a reading that the clocks skip.
    MayBeSkipped,
    AllReal,
}

/// The interned terms of one proof, with their laws.
pub struct TermTable {
    entries: Vec<TermEntry>,
    known: HashMap<TermShape, Term>,
    /// The terms that are the known columns of sources.
    known_times: Vec<Term>,
    /// The local times that some step reads as the later of their two instants. The left time of
    /// an as-of join is read as the earlier, which no later reading of the clock comes before.
    read_late: Vec<OffsetTerm>,
    readings: KnownReadings,
}

fn gcd(a: i128, b: i128) -> i128 {
    if b == 0 { a.saturating_abs() } else { gcd(b, a % b) }
}

/// Returns the type's *grain*, which all its values are multiples of, or `None` if adding to the
/// type is not exact.
pub fn grain(data_type: &DataType) -> Option<i128> {
    match data_type {
        DataType::Date32 => Some(ONE_DAY),
        DataType::Timestamp(unit, _) => Some(Unit::from(*unit).nanos().into()),
        DataType::Decimal128(_, scale @ 0..=9) => Some(ONE / 10i128.pow(*scale as u32)),
        other => other.is_integer().then_some(ONE),
    }
}

/// Returns the shortest and the longest duration of this many months.
pub fn month_lengths(months: i64) -> [i128; 2] {
    let [short, long] = [28, 31].map(|days| i128::from(months) * days * ONE_DAY);
    [short.min(long), short.max(long)]
}

impl TermTable {
    pub fn new(readings: KnownReadings) -> Self {
        let zero = TermEntry {
            shape: TermShape::Call(String::new(), Vec::new()),
            grain: 0,
            laws: Vec::new(),
        };
        Self {
            entries: vec![zero],
            known: HashMap::default(),
            known_times: Vec::new(),
            read_late: Vec::new(),
            readings,
        }
    }

    /// Returns the next term to be created. Every existing term is below it, and no later one is.
    pub fn next(&self) -> Term {
        Term(self.entries.len())
    }

    pub fn shape(&self, term: Term) -> &TermShape {
        &self.entries[term.0].shape
    }

    pub fn laws(&self, term: Term) -> &[Inequality] {
        &self.entries[term.0].laws
    }

    pub fn grain(&self, point: OffsetTerm) -> i128 {
        gcd(self.entries[point.term.0].grain, point.offset)
    }

    pub fn fresh(&mut self, data_type: &DataType) -> OffsetTerm {
        let term = self.next();
        let grain = grain(data_type).unwrap_or(1);
        self.entries.push(TermEntry { shape: TermShape::Fresh, grain, laws: Vec::new() });
        term.into()
    }

    /// Returns `low <= high` as an edge from `low`'s term. The offset is rounded down to the terms'
    /// common grain: between whole days, a part of a day counts for nothing.
    pub fn edge(&self, low: OffsetTerm, high: OffsetTerm, nulls: Nulls) -> Inequality {
        let grain = gcd(self.grain(low.term.into()), self.grain(high.term.into())).max(1);
        let offset = high.offset.saturating_sub(low.offset);
        Inequality {
            high: OffsetTerm { offset: offset.saturating_sub(offset.rem_euclid(grain)), ..high },
            nulls,
        }
    }

    /// Records that `low <= high` in every row.
    pub fn law(&mut self, low: OffsetTerm, high: OffsetTerm, nulls: Nulls) {
        let edge = self.edge(low, high, nulls);
        self.entries[low.term.0].laws.push(edge);
    }

    /// Returns the term of this shape. If the term is new, calls `laws` to state what is true of
    /// it.
    pub fn derive(
        &mut self,
        shape: TermShape,
        grain: i128,
        laws: impl FnOnce(&mut Self, OffsetTerm),
    ) -> OffsetTerm {
        if let Some(&term) = self.known.get(&shape) {
            return term.into();
        }
        let term = self.next();
        self.known.insert(shape.clone(), term);
        self.entries.push(TermEntry { shape, grain, laws: Vec::new() });
        laws(self, term.into());
        term.into()
    }

    /// Makes `point`, which is fresh, the term of this shape.
    pub fn identify(&mut self, shape: TermShape, point: OffsetTerm) {
        self.known.insert(shape, point.term);
    }

    /// States that `moved` lies between `from + min_offset` and `from + max_offset`.
    pub fn between(
        &mut self,
        moved: OffsetTerm,
        from: OffsetTerm,
        [min_offset, max_offset]: [i128; 2],
    ) {
        self.law(from.plus(min_offset), moved, Nulls::Together);
        self.law(moved, from.plus(max_offset), Nulls::Together);
    }

    pub fn months(&mut self, from: OffsetTerm, months: i64, zone: Option<Zone>) -> OffsetTerm {
        if months == 0 {
            return from;
        }
        let zone = zone.filter(|zone| !is_utc(*zone));
        // From the first of a month no day is clamped, so two moves are one.
        if let TermShape::Months(start, earlier, None) = *self.shape(from.term)
            && zone.is_none()
            && self.is_month_start(from)
        {
            return self.months(start, earlier.saturating_add(months), None);
        }
        let slack = zone.map_or(0, |_| CLOCK_CHANGE);
        let grain = gcd(self.grain(from), zone.map_or(ONE_DAY, |_| SECOND.into()));
        self.derive(TermShape::Months(from, months, zone), grain, |terms, moved| {
            let [shortest, longest] = month_lengths(months);
            terms.between(moved, from, [shortest - slack, longest + slack]);
            if let TermShape::Floor(_, BucketLength::Months(width)) = *terms.shape(from.term)
                && (from.offset, zone) == (0, None)
                && width < months
            {
                let end = terms.months(from, width, None);
                terms.law(end, moved, Nulls::Together);
            }
        })
    }

    pub fn is_month_start(&self, point: OffsetTerm) -> bool {
        point.offset == 0
            && match *self.shape(point.term) {
                TermShape::Floor(_, BucketLength::Months(_)) => true,
                TermShape::Months(from, _, None) => self.is_month_start(from),
                _ => false,
            }
    }

    pub fn instant(
        &mut self,
        local: OffsetTerm,
        zone: Zone,
        reading: Disambiguation,
    ) -> OffsetTerm {
        self.read_late.extend((reading == Disambiguation::Later).then_some(local));
        if zone.is_fixed() {
            return local.plus(zone.to_instant(0, Disambiguation::Later));
        }
        self.derive(
            TermShape::Instant(local, zone),
            gcd(self.grain(local), SECOND.into()),
            |_, _| {},
        )
    }

    pub fn floor(&mut self, inside: OffsetTerm, width: BucketLength) -> OffsetTerm {
        let (grain, longest) = match width {
            BucketLength::Fixed(width)
                if ONE_DAY % width == 0 && self.grain(inside) % width == 0 =>
            {
                return inside;
            }
            BucketLength::Fixed(width) => (gcd(width, ONE_DAY), width),
            BucketLength::Months(months) => (ONE_DAY, month_lengths(months)[1]),
        };
        self.derive(TermShape::Floor(inside, width), grain, |terms, start| {
            terms.between(start, inside, [1 - longest, 0]);
            // A bucket of months ends where the next begins, however long it is.
            if let BucketLength::Months(months) = width {
                let end = terms.months(start, months, None);
                terms.law(inside.plus(1), end, Nulls::Together);
            }
        })
    }

    /// Returns the term for a float plus a constant. The sum rounds, so only its direction is sure.
    pub fn nudge(&mut self, from: OffsetTerm, by: i128) -> OffsetTerm {
        self.derive(
            TermShape::Call("nudge".into(), vec![from, OffsetTerm::from(ZERO).plus(by)]),
            1,
            |terms, moved| {
                let (low, high) = if by < 0 { (moved, from) } else { (from, moved) };
                terms.law(low, high, Nulls::Together);
            },
        )
    }

    pub fn add_known_time(&mut self, term: Term) {
        self.known_times.push(term);
    }

    /// The zones with changing clocks in which some source's known time is read as an instant.
    pub fn zones_of_known_times(&self) -> Vec<Zone> {
        let zone = |entry: &TermEntry| match entry.shape {
            TermShape::Instant(local, zone) if self.known_times.contains(&local.term) => Some(zone),
            _ => None,
        };
        self.entries.iter().filter_map(zone).collect()
    }

    /// Whether a later reading of the clock than `local` is never an earlier instant. A reading
    /// that the clocks skip is an exception: 02:30 stands for 03:30, which is after 03:10.
    pub fn keeps_order(&self, local: OffsetTerm) -> bool {
        let is_known_time = local.offset == 0 && self.known_times.contains(&local.term);
        !self.read_late.contains(&local)
            || self.grain(local) % ONE_DAY == 0
            || (is_known_time && self.readings == KnownReadings::AllReal)
    }

    /// Returns the argument of `term`, if `term` is a one-argument function that preserves nulls.
    pub fn null_with(&self, term: Term) -> Option<Term> {
        match *self.shape(term) {
            TermShape::Months(from, ..)
            | TermShape::Instant(from, _)
            | TermShape::Floor(from, _) => Some(from.term),
            _ => None,
        }
    }

    /// Like [`Self::null_with`], but only if the function is also non-decreasing.
    pub fn rises_with(&self, term: Term) -> Option<Term> {
        let rises = match *self.shape(term) {
            // With hours, 30 January at 23:00 passes 31 January at 01:00.
            TermShape::Months(from, _, zone) => zone.is_none() && self.grain(from) % ONE_DAY == 0,
            TermShape::Instant(local, _) => self.keeps_order(local),
            _ => true,
        };
        self.null_with(term).filter(|_| rises)
    }

    /// Returns the arguments that `term` is computed from, or `None` if it is fresh.
    pub fn arguments(&self, term: Term) -> Option<&[OffsetTerm]> {
        match self.shape(term) {
            TermShape::Fresh => None,
            TermShape::Months(from, ..)
            | TermShape::Instant(from, _)
            | TermShape::Floor(from, _) => Some(std::slice::from_ref(from)),
            TermShape::Call(_, arguments) => Some(arguments),
        }
    }
}

pub fn is_utc(zone: Zone) -> bool {
    zone.is_fixed() && zone.to_local(0) == 0
}
