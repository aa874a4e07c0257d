//! The values of a row as terms, and what is true of them whatever the row.
//!
//! A time counts nanoseconds, and a number billionths. Two expressions that compute the same thing
//! from the same terms are the same term.

use arrow::datatypes::DataType;
use foldhash::HashMap;
use thence_kernels::calendar::{DAY, SECOND};
use thence_kernels::{Disambiguation, Unit, Zone};

pub const ONE: i128 = 1_000_000_000;
pub const ONE_DAY: i128 = DAY as i128;

/// More than any change of a zone's clocks.
pub const CLOCK_CHANGE: i128 = 2 * 3_600 * SECOND as i128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Term(usize);

pub const ZERO: Term = Term(0);

/// `term + offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Point {
    pub term: Term,
    pub offset: i128,
}

impl Point {
    pub fn plus(self, offset: i128) -> Self {
        Self { offset: self.offset.saturating_add(offset), ..self }
    }
}

impl From<Term> for Point {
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

/// Some term is at most `high`.
#[derive(Clone, Copy, Debug)]
pub struct Edge {
    pub high: Point,
    pub nulls: Nulls,
}

/// The length of a bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Width {
    Fixed(i128),
    Months(i64),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Shape {
    /// A value of which nothing is known: a column, or what an operator made of many rows.
    Fresh,
    /// So many months later, by a zone's calendar or else by the numbers as they are.
    Months(Point, i64, Option<Zone>),
    /// The instant at which a zone's clocks show this.
    Instant(Point, Zone),
    /// The start of its bucket.
    Floor(Point, Width),
    /// Any other function, by its name.
    Call(String, Vec<Point>),
}

struct Entry {
    shape: Shape,
    /// Every value is a multiple of this.
    grain: i128,
    laws: Vec<Edge>,
}

pub struct Terms {
    entries: Vec<Entry>,
    known: HashMap<Shape, Term>,
    /// The terms that are the known columns of sources.
    known_times: Vec<Term>,
    /// The local times that some step reads as the later of their two instants. The left time of
    /// an as-of join is read as the earlier, which no later reading of the clock comes before.
    read_late: Vec<Point>,
    /// Whether no known time is a reading that a zone's clocks skip.
    are_known_times_real: bool,
}

fn gcd(a: i128, b: i128) -> i128 {
    if b == 0 { a.saturating_abs() } else { gcd(b, a % b) }
}

/// What every value of a type is a multiple of, if adding to it is exact.
pub fn grain(data_type: &DataType) -> Option<i128> {
    match data_type {
        DataType::Date32 => Some(ONE_DAY),
        DataType::Timestamp(unit, _) => Some(Unit::from(*unit).nanos().into()),
        DataType::Decimal128(_, scale @ 0..=9) => Some(ONE / 10i128.pow(*scale as u32)),
        other => other.is_integer().then_some(ONE),
    }
}

/// The least and the greatest length of so many months.
pub fn month_lengths(months: i64) -> [i128; 2] {
    let [short, long] = [28, 31].map(|days| i128::from(months) * days * ONE_DAY);
    [short.min(long), short.max(long)]
}

impl Terms {
    pub fn new(are_known_times_real: bool) -> Self {
        let zero =
            Entry { shape: Shape::Call(String::new(), Vec::new()), grain: 0, laws: Vec::new() };
        Self {
            entries: vec![zero],
            known: HashMap::default(),
            known_times: Vec::new(),
            read_late: Vec::new(),
            are_known_times_real,
        }
    }

    /// Every term so far is below this, and no later one is.
    pub fn next(&self) -> Term {
        Term(self.entries.len())
    }

    pub fn shape(&self, term: Term) -> &Shape {
        &self.entries[term.0].shape
    }

    pub fn laws(&self, term: Term) -> &[Edge] {
        &self.entries[term.0].laws
    }

    pub fn grain(&self, point: Point) -> i128 {
        gcd(self.entries[point.term.0].grain, point.offset)
    }

    pub fn fresh(&mut self, data_type: &DataType) -> Point {
        let term = self.next();
        let grain = grain(data_type).unwrap_or(1);
        self.entries.push(Entry { shape: Shape::Fresh, grain, laws: Vec::new() });
        term.into()
    }

    /// `low <= high` as an edge from `low`'s term. Between whole days, a part of a day is nothing.
    pub fn edge(&self, low: Point, high: Point, nulls: Nulls) -> Edge {
        let grain = gcd(self.grain(low.term.into()), self.grain(high.term.into())).max(1);
        let offset = high.offset.saturating_sub(low.offset);
        Edge {
            high: Point { offset: offset.saturating_sub(offset.rem_euclid(grain)), ..high },
            nulls,
        }
    }

    pub fn law(&mut self, low: Point, high: Point, nulls: Nulls) {
        let edge = self.edge(low, high, nulls);
        self.entries[low.term.0].laws.push(edge);
    }

    /// The term of this shape. `laws` states what is true of it, the first time that it is met.
    pub fn derive(
        &mut self,
        shape: Shape,
        grain: i128,
        laws: impl FnOnce(&mut Self, Point),
    ) -> Point {
        if let Some(&term) = self.known.get(&shape) {
            return term.into();
        }
        let term = self.next();
        self.known.insert(shape.clone(), term);
        self.entries.push(Entry { shape, grain, laws: Vec::new() });
        laws(self, term.into());
        term.into()
    }

    /// Makes `point`, which is fresh, the term of this shape.
    pub fn identify(&mut self, shape: Shape, point: Point) {
        self.known.insert(shape, point.term);
    }

    /// States that `moved` lies between `from + least` and `from + most`.
    pub fn between(&mut self, moved: Point, from: Point, [least, most]: [i128; 2]) {
        self.law(from.plus(least), moved, Nulls::Together);
        self.law(moved, from.plus(most), Nulls::Together);
    }

    pub fn months(&mut self, from: Point, months: i64, zone: Option<Zone>) -> Point {
        if months == 0 {
            return from;
        }
        let zone = zone.filter(|zone| !is_utc(*zone));
        let slack = zone.map_or(0, |_| CLOCK_CHANGE);
        let grain = gcd(self.grain(from), zone.map_or(ONE_DAY, |_| SECOND.into()));
        self.derive(Shape::Months(from, months, zone), grain, |terms, moved| {
            let [least, most] = month_lengths(months);
            terms.between(moved, from, [least - slack, most + slack]);
            if let Shape::Floor(_, Width::Months(width)) = *terms.shape(from.term)
                && (from.offset, zone) == (0, None)
                && width < months
            {
                let end = terms.months(from, width, None);
                terms.law(end, moved, Nulls::Together);
            }
        })
    }

    pub fn instant(&mut self, local: Point, zone: Zone, reading: Disambiguation) -> Point {
        self.read_late.extend((reading == Disambiguation::Later).then_some(local));
        if zone.is_fixed() {
            return local.plus(zone.to_instant(0, Disambiguation::Later));
        }
        self.derive(Shape::Instant(local, zone), gcd(self.grain(local), SECOND.into()), |_, _| {})
    }

    pub fn floor(&mut self, inside: Point, width: Width) -> Point {
        let (grain, longest) = match width {
            Width::Fixed(width) if ONE_DAY % width == 0 && self.grain(inside) % width == 0 => {
                return inside;
            }
            Width::Fixed(width) => (gcd(width, ONE_DAY), width),
            Width::Months(months) => (ONE_DAY, month_lengths(months)[1]),
        };
        self.derive(Shape::Floor(inside, width), grain, |terms, start| {
            terms.between(start, inside, [1 - longest, 0]);
            // A bucket of months ends where the next begins, however long it is.
            if let Width::Months(months) = width {
                let end = terms.months(start, months, None);
                terms.law(inside.plus(1), end, Nulls::Together);
            }
        })
    }

    /// A float plus a constant. It rounds, so only the direction is sure.
    pub fn nudge(&mut self, from: Point, by: i128) -> Point {
        self.derive(
            Shape::Call("nudge".into(), vec![from, Point::from(ZERO).plus(by)]),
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
        let zone = |entry: &Entry| match entry.shape {
            Shape::Instant(local, zone) if self.known_times.contains(&local.term) => Some(zone),
            _ => None,
        };
        self.entries.iter().filter_map(zone).collect()
    }

    /// Whether a later reading of the clock than `local` is never an earlier instant. A reading that
    /// the clocks skip is an exception: 02:30 stands for 03:30, which is after 03:10.
    pub fn keeps_order(&self, local: Point) -> bool {
        let is_known_time = local.offset == 0 && self.known_times.contains(&local.term);
        !self.read_late.contains(&local)
            || self.grain(local) % ONE_DAY == 0
            || (is_known_time && self.are_known_times_real)
    }

    /// The one term of which this is a function that keeps nulls, if there is one.
    pub fn null_with(&self, term: Term) -> Option<Term> {
        match *self.shape(term) {
            Shape::Months(from, ..) | Shape::Instant(from, _) | Shape::Floor(from, _) => {
                Some(from.term)
            }
            _ => None,
        }
    }

    /// The same, if the function also never falls.
    pub fn rises_with(&self, term: Term) -> Option<Term> {
        let rises = match *self.shape(term) {
            // With hours, 30 January at 23:00 passes 31 January at 01:00.
            Shape::Months(from, _, zone) => zone.is_none() && self.grain(from) % ONE_DAY == 0,
            Shape::Instant(local, _) => self.keeps_order(local),
            _ => true,
        };
        self.null_with(term).filter(|_| rises)
    }

    /// The terms of which this is a function, unless it is fresh.
    pub fn arguments(&self, term: Term) -> Option<&[Point]> {
        match self.shape(term) {
            Shape::Fresh => None,
            Shape::Months(from, ..) | Shape::Instant(from, _) | Shape::Floor(from, _) => {
                Some(std::slice::from_ref(from))
            }
            Shape::Call(_, arguments) => Some(arguments),
        }
    }
}

pub fn is_utc(zone: Zone) -> bool {
    zone.is_fixed() && zone.to_local(0) == 0
}
