//! How two sets of rows differ, whatever their order and however their values are spelled.

use std::cmp::Ordering;

use thence_files::text::parse_time;

/// Floats agree to this share of the larger, or to this much if both are below 1.
const TOLERANCE: f64 = 1e-9;

/// The most unmatched rows of one time that are each tried against all the others.
const FEW: usize = 300;

/// Counts are those of the cut at which each was greatest.
#[derive(Clone, Debug)]
pub struct Difference {
    /// How many cuts showed one.
    pub cuts: usize,
    pub columns: Vec<Change>,
    pub changed: u64,
    /// Rows that only the whole run has, and rows that only the other has.
    pub removed: u64,
    pub added: u64,
    /// The earliest, at the first cut.
    pub example: Example,
}

#[derive(Clone, Debug)]
pub struct Change {
    pub column: String,
    pub rows: u64,
}

#[derive(Clone, Debug)]
pub struct Example {
    pub cut: Option<String>,
    pub names: Vec<String>,
    /// The row in the whole run, and in the other.
    pub rows: [Option<Vec<Option<String>>>; 2],
    /// The places in which they differ, if both are there.
    pub places: Vec<usize>,
}

impl Difference {
    pub(super) fn merge(mut self, later: Self) -> Self {
        for change in later.columns {
            match self.columns.iter_mut().find(|own| own.column == change.column) {
                Some(own) => own.rows = own.rows.max(change.rows),
                None => self.columns.push(change),
            }
        }
        let changed = self.changed.max(later.changed);
        let removed = self.removed.max(later.removed);
        let added = self.added.max(later.added);
        Self { cuts: self.cuts + later.cuts, changed, removed, added, ..self }
    }
}

/// A program's output takes its types from its cells, so `1` may come as `1.0` in another run.
#[derive(PartialEq, PartialOrd)]
enum Value {
    Null,
    /// And its exact value, if it is whole.
    Number(f64, Option<i128>),
    Time(i128),
    Text(String),
}

pub(super) struct Cell {
    value: Value,
    text: Option<String>,
}

pub(super) type Row = Vec<Cell>;

impl Cell {
    pub fn new(text: Option<&str>, is_text: bool) -> Self {
        let value = match text {
            None => Value::Null,
            Some(text) if is_text => Value::Text(text.to_owned()),
            Some(text) => match (text.parse::<f64>(), parse_time(text, None)) {
                (Ok(number), _) if !number.is_nan() => Value::Number(number, text.parse().ok()),
                (_, Ok(moment)) => Value::Time(moment.since_epoch()),
                _ if ["true", "false"].iter().any(|own| text.eq_ignore_ascii_case(own)) => {
                    Value::Text(text.to_lowercase())
                }
                _ => Value::Text(text.to_owned()),
            },
        };
        Self { value, text: text.map(str::to_owned) }
    }

    fn agrees(&self, other: &Self) -> bool {
        match (&self.value, &other.value) {
            (Value::Number(_, Some(a)), Value::Number(_, Some(b))) => a == b,
            (Value::Number(a, _), Value::Number(b, _)) => {
                a == b || (a - b).abs() / a.abs().max(b.abs()).max(1.0) <= TOLERANCE
            }
            (a, b) => a == b,
        }
    }

    fn order(&self, other: &Self) -> Ordering {
        self.value.partial_cmp(&other.value).expect("no number is NaN")
    }
}

fn places<'r>(a: &'r Row, b: &'r Row) -> impl Iterator<Item = usize> + 'r {
    (0..a.len()).filter(|&place| !a[place].agrees(&b[place]))
}

/// Each side's places, in an order in which the rows that agree are likely to be level.
fn ranked(sides: &[Vec<Row>; 2]) -> (Vec<usize>, [Vec<usize>; 2]) {
    // Text and times come first, since they tend to say which row is which, and floats last.
    let mut columns: Vec<usize> = (0..sides.iter().flatten().next().map_or(0, Vec::len)).collect();
    let kind = |cell: &Cell| {
        if let Value::Number(_, whole) = cell.value { 1 + u8::from(whole.is_none()) } else { 0 }
    };
    columns
        .sort_by_cached_key(|&column| sides.iter().flatten().map(|row| kind(&row[column])).max());
    let places = sides.each_ref().map(|rows| {
        let mut places: Vec<usize> = (0..rows.len()).collect();
        let order = |a: &Row, b: &Row| {
            columns.iter().map(|&own| a[own].order(&b[own])).find(|own| own.is_ne())
        };
        places.sort_by(|&a, &b| order(&rows[a], &rows[b]).unwrap_or(Ordering::Equal));
        places
    });
    (columns, places)
}

/// The rows of each side that agree with none of the other's, in their own order.
fn unmatched(sides: [Vec<Row>; 2]) -> [Vec<Row>; 2] {
    let (columns, ranks) = ranked(&sides);
    let mut next = [0, 0];
    let mut left_over = [Vec::new(), Vec::new()];
    while let Some((&a, &b)) = ranks[0].get(next[0]).zip(ranks[1].get(next[1])) {
        let a = &sides[0][a];
        let b = &sides[1][b];
        match columns.iter().find(|&&own| !a[own].agrees(&b[own])) {
            None => next = next.map(|own| own + 1),
            Some(&column) => {
                let side = usize::from(a[column].order(&b[column]).is_gt());
                left_over[side].push(ranks[side][next[side]]);
                next[side] += 1;
            }
        }
    }
    (0..2).for_each(|side| left_over[side].extend(&ranks[side][next[side]..]));
    // Floats that differ in their last digits may have sorted either way.
    if let [own, others] = &mut left_over
        && own.len().max(others.len()) <= FEW
    {
        own.retain(|&a| {
            let found =
                others.iter().position(|&b| places(&sides[0][a], &sides[1][b]).next().is_none());
            found.map(|place| others.swap_remove(place)).is_none()
        });
    }
    let mut left_over = left_over.into_iter();
    sides.map(|rows| {
        let kept: foldhash::HashSet<usize> = left_over.next().into_iter().flatten().collect();
        rows.into_iter()
            .enumerate()
            .filter(|(place, _)| kept.contains(place))
            .map(|(_, row)| row)
            .collect()
    })
}

/// The differences at one cut.
pub(super) struct Tally {
    names: Vec<String>,
    cut: Option<String>,
    columns: Vec<u64>,
    /// Changed, removed and added.
    rows: [u64; 3],
    example: Option<Example>,
}

impl Tally {
    pub fn new(names: Vec<String>, cut: Option<String>) -> Self {
        Self { columns: vec![0; names.len()], names, cut, rows: [0; 3], example: None }
    }

    /// Adds the rows that each run has for one time.
    pub fn add(&mut self, sides: [Vec<Row>; 2]) {
        let [whole, other] = &sides;
        if whole.len() == other.len()
            && whole.iter().zip(other).all(|(a, b)| places(a, b).next().is_none())
        {
            return;
        }
        let sides = unmatched(sides);
        let [whole, other] = &sides;
        if whole.len() != other.len() {
            self.rows[1] += whole.len() as u64;
            self.rows[2] += other.len() as u64;
            return self.show(if whole.len() > other.len() {
                [whole.first(), None]
            } else {
                [None, other.first()]
            });
        }
        // The job may keep its rows in one order, or it may not.
        let [first, second] = ranked(&sides).1;
        let mut by_rank: Vec<(usize, usize)> = first.into_iter().zip(second).collect();
        by_rank.sort_unstable();
        let pairings = [(0..whole.len()).map(|place| (place, place)).collect(), by_rank];
        let cells = |pairs: &&Vec<(usize, usize)>| {
            pairs.iter().map(|&(a, b)| places(&whole[a], &other[b]).count()).sum::<usize>()
        };
        for &(a, b) in pairings.iter().min_by_key(cells).into_iter().flatten() {
            let differing: Vec<usize> = places(&whole[a], &other[b]).collect();
            if !differing.is_empty() {
                differing.into_iter().for_each(|place| self.columns[place] += 1);
                self.rows[0] += 1;
                self.show([Some(&whole[a]), Some(&other[b])]);
            }
        }
    }

    fn show(&mut self, rows: [Option<&Row>; 2]) {
        self.example.get_or_insert_with(|| Example {
            cut: self.cut.clone(),
            names: self.names.clone(),
            rows: rows.map(|row| row.map(|row| row.iter().map(|cell| cell.text.clone()).collect())),
            places: rows[0].zip(rows[1]).map_or(Vec::new(), |(a, b)| places(a, b).collect()),
        });
    }

    pub fn finish(self) -> Option<Difference> {
        let [changed, removed, added] = self.rows;
        let columns = self.names.into_iter().zip(self.columns).filter(|(_, rows)| *rows > 0);
        let columns = columns.map(|(column, rows)| Change { column, rows }).collect();
        Some(Difference { cuts: 1, columns, changed, removed, added, example: self.example? })
    }
}
