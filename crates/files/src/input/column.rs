//! A table's columns: their types, and finding them by name.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use parquet::schema::types::TypePtr;
use thence_error::{Error, ErrorCode, ErrorKind, Result};
use unicode_normalization::UnicodeNormalization;

use super::conform::common_type;
use super::json_shape::{Names, Shape};
use crate::text::{Decimal, Spelling, quote, trim};
use crate::uuid::{has_uuids, text_field};

/// Where a column's type comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Typing {
    /// The file, or the user, states it.
    Declared,
    /// The cells are JSON strings or a workbook's text, which may hold times but not numbers.
    TextOrTimes,
    /// The cells are text that may spell anything.
    Inferred,
}

#[derive(Clone, Debug)]
pub struct Column {
    /// The column as its file declares it.
    pub field: FieldRef,
    /// The type of the arrays that parts give: see [`plain_type`]. UUIDs are text.
    pub data_type: DataType,
    pub typing: Typing,
    /// The column's type in a Parquet file, which can say more than Arrow's.
    pub stored: Option<TypePtr>,
    /// The decimal mark of numbers that the format itself types, as JSON and workbooks do. No guess
    /// or flag may change it.
    pub(super) decimal: Option<Decimal>,
    /// Whether the column is known to have no values in its file, so that it goes with any type.
    pub(super) is_blank: bool,
    /// The kinds of value that the column has in JSON files.
    pub(super) shape: Option<Arc<Shape>>,
}

impl Column {
    pub(super) fn declared(field: FieldRef, stored: Option<TypePtr>) -> Self {
        let data_type = plain_type(text_field(&field).data_type());
        let typing = Typing::Declared;
        Self { field, data_type, typing, stored, decimal: None, is_blank: false, shape: None }
    }

    pub(super) fn text(name: &str, typing: Typing) -> Self {
        Self { typing, ..Self::declared(Arc::new(Field::new(name, DataType::Utf8, true)), None) }
    }

    pub fn name(&self) -> &str {
        self.field.name()
    }

    pub fn is_text(&self) -> bool {
        matches!(self.data_type, DataType::Utf8 | DataType::LargeUtf8)
    }

    /// Returns a column that holds the values of both, when files of one table disagree, or `None`
    /// if there is no such type.
    pub(super) fn widen(&self, other: &Self, given: Spelling) -> Option<Self> {
        let of_type = |data_type| Arc::new(Field::new(self.name(), data_type, true));
        if self.is_blank || other.is_blank {
            let filled = if other.is_blank { self } else { other };
            let field = filled.field.as_ref().clone().with_name(self.name()).with_nullable(true);
            return Some(Self { field: Arc::new(field), ..filled.clone() });
        }
        if let (Some(ours), Some(theirs)) = (&self.shape, &other.shape) {
            let mut shape = Shape::clone(ours);
            shape.add(theirs, Names::Folded);
            return Some(shape.into_column(self.name(), given));
        }
        if self.decimal.zip(other.decimal).is_some_and(|(ours, theirs)| ours != theirs) {
            return None;
        }
        let a = &self.data_type;
        let b = &other.data_type;
        let typing = if other.typing == Typing::Inferred { other.typing } else { self.typing };
        let column = if a == b && has_uuids(&self.field) == has_uuids(&other.field) {
            let stored = self.stored.clone().filter(|_| self.stored == other.stored);
            Self { stored, ..self.clone() }
        } else if typing == Typing::Inferred && !a.is_nested() && !b.is_nested() {
            Self::declared(of_type(DataType::LargeUtf8), None)
        } else {
            Self::declared(of_type(common_type(a, b)?), None)
        };
        Some(Self { typing, decimal: self.decimal.or(other.decimal), shape: None, ..column })
    }
}

/// Returns the type for the same values in a layout that shares nothing between rows: no
/// dictionaries, views or runs. Any rows of such an array can be copied, counted and spilled alone.
pub fn plain_type(data_type: &DataType) -> DataType {
    let plain = |field: &FieldRef| {
        Arc::new(field.as_ref().clone().with_data_type(plain_type(field.data_type())))
    };
    match data_type {
        DataType::Dictionary(_, values) => plain_type(values),
        DataType::RunEndEncoded(_, values) => plain_type(values.data_type()),
        DataType::Utf8View => DataType::LargeUtf8,
        DataType::BinaryView => DataType::LargeBinary,
        DataType::Date64 => DataType::Date32,
        DataType::List(item) | DataType::ListView(item) => DataType::List(plain(item)),
        DataType::LargeList(item) | DataType::LargeListView(item) => {
            DataType::LargeList(plain(item))
        }
        DataType::FixedSizeList(item, length) => DataType::FixedSizeList(plain(item), *length),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(plain).collect()),
        DataType::Map(entries, sorted) => DataType::Map(plain(entries), *sorted),
        other => other.clone(),
    }
}

/// Normalizes a name for comparison: its case, its white space and its Unicode form.
pub fn fold_name(name: &str) -> String {
    let words = trim(name).split_whitespace().collect::<Vec<_>>().join(" ");
    words.to_lowercase().nfc().collect()
}

/// For each of `names`, the position of its partner among `others`: the same name if it is there,
/// else one that is left over and the same by [`fold_name`].
pub(super) fn pair_names(names: &[&str], others: &[&str]) -> Vec<Option<usize>> {
    let mut partners = vec![None; names.len()];
    let mut is_taken = vec![false; others.len()];
    for key in [str::to_owned as fn(&str) -> String, fold_name] {
        let mut free = HashMap::<String, Vec<usize>>::new();
        for index in (0..others.len()).rev().filter(|&index| !is_taken[index]) {
            free.entry(key(others[index])).or_default().push(index);
        }
        for (name, partner) in
            names.iter().zip(&mut partners).filter(|(_, partner)| partner.is_none())
        {
            *partner = free.get_mut(&key(name)).and_then(Vec::pop);
            partner.iter().for_each(|&index| is_taken[index] = true);
        }
    }
    partners
}

/// The position of `wanted` among `names`: as written if it is there, else by [`fold_name`].
pub fn find_column(names: &[&str], wanted: &str) -> Result<usize> {
    let positions = |fits: &dyn Fn(&str) -> bool| -> Vec<usize> {
        (0..names.len()).filter(|&i| fits(names[i])).collect()
    };
    let folded = fold_name(wanted);
    let mut candidates = positions(&|name| name == wanted);
    if candidates.is_empty() {
        candidates = positions(&|name| fold_name(name) == folded);
    }
    match candidates[..] {
        [position] => Ok(position),
        [] => Err(Error::new(ErrorKind::Column, format!("there is no column {}", quote(wanted)))
            .coded(ErrorCode::UndefinedColumn)
            .help(suggestion(names, &folded))),
        [first, second, ..] => Err(Error::new(
            ErrorKind::Column,
            format!("{} could mean column {} or {}", quote(wanted), first + 1, second + 1),
        )
        .help("give one of them another name")),
    }
}

fn suggestion(names: &[&str], folded: &str) -> String {
    let mut shown: Vec<String> = names.iter().take(12).map(|name| quote(name)).collect();
    if names.len() > shown.len() {
        shown.push(format!("and {} more", names.len() - shown.len()));
    }
    let columns = format!("the columns are {}", shown.join(", "));
    let likeness = |name: &&str| {
        let name: String = fold_name(name).chars().take(100).collect();
        strsim::jaro_winkler(&name, folded)
            .max(strsim::normalized_damerau_levenshtein(&name, folded))
    };
    let nearest =
        names.iter().map(|name| (likeness(name), name)).max_by(|a, b| a.0.total_cmp(&b.0));
    match nearest {
        Some((likeness, name)) if likeness >= 0.6 => {
            format!("did you mean {}? T{}", quote(name), &columns[1..])
        }
        _ => columns,
    }
}

/// Numbers the repeats of a name, `a`, `a_1`, `a_2`, and returns the names that were repeated.
pub(super) fn make_distinct(columns: &mut [Column]) -> Vec<String> {
    let mut taken: HashSet<String> = columns.iter().map(|c| c.name().to_owned()).collect();
    let mut counts = HashMap::new();
    let mut repeated = Vec::new();
    for column in columns {
        let name = column.name().to_owned();
        let Some(count) = counts.get_mut(&name) else {
            counts.insert(name, 0);
            continue;
        };
        if *count == 0 {
            repeated.push(name.clone());
        }
        let renamed = loop {
            *count += 1;
            let renamed = format!("{name}_{count}");
            if taken.insert(renamed.clone()) {
                break renamed;
            }
        };
        column.field = Arc::new(column.field.as_ref().clone().with_name(renamed));
    }
    repeated
}
