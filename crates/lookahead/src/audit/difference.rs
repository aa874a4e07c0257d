//! Finds how two sets of rows differ, ignoring their order and how their values are spelled.

use std::cmp::Ordering;

use thence_files::text::parse_time;

/// The tolerance for floats: relative to the larger value, or absolute if both are below 1.
const TOLERANCE: f64 = 1e-9;

/// The maximum number of unmatched rows of one time that are compared all against all.
const MAX_EXHAUSTIVE_ROWS: usize = 300;

/// How the run on whole sources differs from the other runs. Each count is the greatest that any
/// one cut showed.
#[derive(Clone, Debug)]
pub struct Difference {
    /// The number of cuts that showed a difference.
    pub cuts: usize,
    pub columns: Vec<ColumnChange>,
    pub changed: u64,
    /// The number of rows that only the whole run has.
    pub removed: u64,
    /// The number of rows that only the other run has.
    pub added: u64,
    /// The earliest differing row, at the first cut that showed one.
    pub example: Example,
}

/// The number of rows in which one column changed.
#[derive(Clone, Debug)]
pub struct ColumnChange {
    pub column: String,
    pub rows: u64,
}

/// One differing row, to show to the user.
#[derive(Clone, Debug)]
pub struct Example {
    pub cut: Option<String>,
    pub names: Vec<String>,
    /// The row in the whole run, and in the other.
    pub rows: [Option<Vec<Option<String>>>; 2],
    /// The indices of the columns that differ, if both runs have the row.
    pub differing: Vec<usize>,
}

impl Difference {
    pub(super) fn merge(mut self, later: Self) -> Self {
        for change in later.columns {
            match self.columns.iter_mut().find(|existing| existing.column == change.column) {
                Some(existing) => existing.rows = existing.rows.max(change.rows),
                None => self.columns.push(change),
            }
        }
        let changed = self.changed.max(later.changed);
        let removed = self.removed.max(later.removed);
        let added = self.added.max(later.added);
        Self { cuts: self.cuts + later.cuts, changed, removed, added, ..self }
    }
}

/// A cell as it is compared. The types of a program's output are inferred from its cells, so `1`
/// may come as `1.0` in another run.
#[derive(PartialEq, PartialOrd)]
enum CellValue {
    Null,
    /// A number, with its exact value if it is an integer.
    Number(f64, Option<i128>),
    Time(i128),
    Text(String),
}

pub(super) struct Cell {
    value: CellValue,
    text: Option<String>,
}

pub(super) type CellRow = Vec<Cell>;

impl Cell {
    pub fn new(text: Option<&str>, is_text: bool) -> Self {
        let value = match text {
            None => CellValue::Null,
            Some(text) if is_text => CellValue::Text(text.to_owned()),
            Some(text) => match (text.parse::<f64>(), parse_time(text, None)) {
                (Ok(number), _) if !number.is_nan() => CellValue::Number(number, text.parse().ok()),
                (_, Ok(moment)) => CellValue::Time(moment.since_epoch()),
                _ if ["true", "false"].iter().any(|word| text.eq_ignore_ascii_case(word)) => {
                    CellValue::Text(text.to_lowercase())
                }
                _ => CellValue::Text(text.to_owned()),
            },
        };
        Self { value, text: text.map(str::to_owned) }
    }

    fn agrees(&self, other: &Self) -> bool {
        match (&self.value, &other.value) {
            (CellValue::Number(_, Some(a)), CellValue::Number(_, Some(b))) => a == b,
            (CellValue::Number(a, _), CellValue::Number(b, _)) => {
                a == b || (a - b).abs() / a.abs().max(b.abs()).max(1.0) <= TOLERANCE
            }
            (a, b) => a == b,
        }
    }

    fn order(&self, other: &Self) -> Ordering {
        self.value.partial_cmp(&other.value).expect("no number is NaN")
    }
}

/// Returns the indices of the columns in which two rows disagree.
fn differing_columns<'r>(a: &'r CellRow, b: &'r CellRow) -> impl Iterator<Item = usize> + 'r {
    (0..a.len()).filter(|&column| !a[column].agrees(&b[column]))
}

/// Sorts each side so that rows that agree are likely to have the same rank. Returns the order of
/// the sort columns, and each side's sorted row indices.
fn ranked(sides: &[Vec<CellRow>; 2]) -> (Vec<usize>, [Vec<usize>; 2]) {
    // Text and times come first, since they tend to say which row is which, and floats last.
    let mut columns: Vec<usize> = (0..sides.iter().flatten().next().map_or(0, Vec::len)).collect();
    let kind = |cell: &Cell| {
        if let CellValue::Number(_, whole) = cell.value { 1 + u8::from(whole.is_none()) } else { 0 }
    };
    columns
        .sort_by_cached_key(|&column| sides.iter().flatten().map(|row| kind(&row[column])).max());
    let indices = sides.each_ref().map(|rows| {
        let mut indices: Vec<usize> = (0..rows.len()).collect();
        let order = |a: &CellRow, b: &CellRow| {
            columns
                .iter()
                .map(|&column| a[column].order(&b[column]))
                .find(|ordering| ordering.is_ne())
        };
        indices.sort_by(|&a, &b| order(&rows[a], &rows[b]).unwrap_or(Ordering::Equal));
        indices
    });
    (columns, indices)
}

/// Returns the rows of each side that agree with none of the other's, in their original order.
fn unmatched(sides: [Vec<CellRow>; 2]) -> [Vec<CellRow>; 2] {
    let (columns, ranks) = ranked(&sides);
    let mut next = [0, 0];
    let mut left_over = [Vec::new(), Vec::new()];
    while let Some((&a, &b)) = ranks[0].get(next[0]).zip(ranks[1].get(next[1])) {
        let a = &sides[0][a];
        let b = &sides[1][b];
        match columns.iter().find(|&&column| !a[column].agrees(&b[column])) {
            None => next = next.map(|position| position + 1),
            Some(&column) => {
                let side = usize::from(a[column].order(&b[column]).is_gt());
                left_over[side].push(ranks[side][next[side]]);
                next[side] += 1;
            }
        }
    }
    (0..2).for_each(|side| left_over[side].extend(&ranks[side][next[side]..]));
    // Floats that differ in their last digits may have sorted either way.
    if let [ours, others] = &mut left_over
        && ours.len().max(others.len()) <= MAX_EXHAUSTIVE_ROWS
    {
        ours.retain(|&a| {
            let found = others
                .iter()
                .position(|&b| differing_columns(&sides[0][a], &sides[1][b]).next().is_none());
            found.map(|index| others.swap_remove(index)).is_none()
        });
    }
    let mut left_over = left_over.into_iter();
    sides.map(|rows| {
        let kept: foldhash::HashSet<usize> = left_over.next().into_iter().flatten().collect();
        rows.into_iter()
            .enumerate()
            .filter(|(index, _)| kept.contains(index))
            .map(|(_, row)| row)
            .collect()
    })
}

/// Accumulates the differences at one cut.
pub(super) struct DifferenceCounter {
    names: Vec<String>,
    cut: Option<String>,
    /// The number of changed rows in each column.
    columns: Vec<u64>,
    changed: u64,
    removed: u64,
    added: u64,
    example: Option<Example>,
}

impl DifferenceCounter {
    pub fn new(names: Vec<String>, cut: Option<String>) -> Self {
        Self {
            columns: vec![0; names.len()],
            names,
            cut,
            changed: 0,
            removed: 0,
            added: 0,
            example: None,
        }
    }

    /// Adds the rows that each run has for one time.
    pub fn add(&mut self, sides: [Vec<CellRow>; 2]) {
        let [whole, other] = &sides;
        if whole.len() == other.len()
            && whole.iter().zip(other).all(|(a, b)| differing_columns(a, b).next().is_none())
        {
            return;
        }
        let sides = unmatched(sides);
        let [whole, other] = &sides;
        if whole.len() != other.len() {
            self.removed += whole.len() as u64;
            self.added += other.len() as u64;
            return self.show(if whole.len() > other.len() {
                [whole.first(), None]
            } else {
                [None, other.first()]
            });
        }
        // The job may or may not keep its row order, so pair the rows both by position and by rank,
        // and use the pairing in which fewer cells differ.
        let [first, second] = ranked(&sides).1;
        let mut by_rank: Vec<(usize, usize)> = first.into_iter().zip(second).collect();
        by_rank.sort_unstable();
        let pairings = [(0..whole.len()).map(|index| (index, index)).collect(), by_rank];
        let cells = |pairs: &&Vec<(usize, usize)>| {
            pairs
                .iter()
                .map(|&(a, b)| differing_columns(&whole[a], &other[b]).count())
                .sum::<usize>()
        };
        for &(a, b) in pairings.iter().min_by_key(cells).into_iter().flatten() {
            let differing: Vec<usize> = differing_columns(&whole[a], &other[b]).collect();
            if !differing.is_empty() {
                differing.into_iter().for_each(|column| self.columns[column] += 1);
                self.changed += 1;
                self.show([Some(&whole[a]), Some(&other[b])]);
            }
        }
    }

    fn show(&mut self, rows: [Option<&CellRow>; 2]) {
        self.example.get_or_insert_with(|| Example {
            cut: self.cut.clone(),
            names: self.names.clone(),
            rows: rows.map(|row| row.map(|row| row.iter().map(|cell| cell.text.clone()).collect())),
            differing: rows[0]
                .zip(rows[1])
                .map_or(Vec::new(), |(a, b)| differing_columns(a, b).collect()),
        });
    }

    pub fn finish(self) -> Option<Difference> {
        let Self { changed, removed, added, .. } = self;
        let columns = self.names.into_iter().zip(self.columns).filter(|(_, rows)| *rows > 0);
        let columns = columns.map(|(column, rows)| ColumnChange { column, rows }).collect();
        Some(Difference { cuts: 1, columns, changed, removed, added, example: self.example? })
    }
}
