//! A table's columns: their types, and finding them by name.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};
use parquet::schema::types::TypePtr;
use unicode_normalization::UnicodeNormalization;

use crate::text::{quote, trim};
use crate::{Error, ErrorKind, Result};

/// Where a column's type comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Typing {
    /// The file, or the user, states it.
    Declared,
    /// The cells are JSON strings, which is also how JSON holds times.
    TextOrTimes,
    /// The cells are text that may spell anything.
    Inferred,
}

#[derive(Clone, Debug)]
pub struct Column {
    /// The column as its file declares it.
    pub field: FieldRef,
    /// The type of the arrays that parts give: see [`plain_type`].
    pub data_type: DataType,
    pub typing: Typing,
    /// Its type in a Parquet file, which can say more than Arrow's.
    pub stored: Option<TypePtr>,
}

impl Column {
    pub(super) fn declared(field: FieldRef, stored: Option<TypePtr>) -> Self {
        Self { data_type: plain_type(field.data_type()), field, typing: Typing::Declared, stored }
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

    /// The column that holds the values of both, when files of one table disagree.
    pub(super) fn widen(&self, other: &Self) -> Option<Self> {
        use DataType::{Date32, Decimal128, Float64, Int64, LargeUtf8, Null, Timestamp, UInt64};

        let (a, b) = (&self.data_type, &other.data_type);
        let typing = if other.typing == Typing::Inferred { other.typing } else { self.typing };
        let retyped = |data_type| {
            let field = Arc::new(Field::new(self.name(), data_type, true));
            Some(Self { typing, ..Self::declared(field, None) })
        };
        let is_plain_number = |t: &DataType| t.is_integer() || t.is_floating();
        match (a, b) {
            _ if a == b => {
                let stored = self.stored.clone().filter(|_| self.stored == other.stored);
                Some(Self { typing, stored, ..self.clone() })
            }
            (_, Null) => retyped(a.clone()),
            (Null, _) => retyped(b.clone()),
            _ if self.is_text() && other.is_text() => retyped(LargeUtf8),
            _ if typing == Typing::Inferred && !a.is_nested() && !b.is_nested() => {
                retyped(LargeUtf8)
            }
            _ if a.is_unsigned_integer() && b.is_unsigned_integer() => retyped(UInt64),
            _ if a.is_integer() && b.is_integer() => retyped(Int64),
            _ if is_plain_number(a) && is_plain_number(b) => retyped(Float64),
            (Decimal128(_, s), Decimal128(_, t)) => retyped(Decimal128(38, *s.max(t))),
            (Timestamp(s, zone), Timestamp(t, other)) if zone.is_some() == other.is_some() => {
                retyped(Timestamp(TimeUnit::max(*s, *t), zone.clone()))
            }
            (Date32, _) | (_, Date32) => None,
            _ if a.equals_datatype(b) => retyped(a.clone()),
            _ => None,
        }
    }
}

/// The same values in a layout that shares nothing between rows: no dictionaries, views or runs.
/// Any rows of such an array can be copied, counted and spilled alone.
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

/// How many lists and structs lie inside one another.
pub(super) fn nesting(data_type: &DataType) -> usize {
    match data_type {
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::FixedSizeList(item, _)
        | DataType::Map(item, _) => 1 + nesting(item.data_type()),
        DataType::Struct(fields) => {
            1 + fields.iter().map(|f| nesting(f.data_type())).max().unwrap_or(0)
        }
        _ => 0,
    }
}

/// A name without the case and padding that don't tell columns apart.
pub fn fold_name(name: &str) -> String {
    let words = trim(name).split_whitespace().collect::<Vec<_>>().join(" ");
    words.to_lowercase().nfc().collect()
}

/// The position of `wanted` among `names`: as written if it is there, else by [`fold_name`].
pub fn find_column(names: &[&str], wanted: &str) -> Result<usize> {
    let positions = |fits: &dyn Fn(&str) -> bool| -> Vec<usize> {
        (0..names.len()).filter(|&i| fits(names[i])).collect()
    };
    let folded = fold_name(wanted);
    let mut found = positions(&|name| name == wanted);
    if found.is_empty() {
        found = positions(&|name| fold_name(name) == folded);
    }
    match found[..] {
        [position] => Ok(position),
        [] => Err(Error::new(ErrorKind::Column, format!("there is no column {}", quote(wanted)))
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
    let mut counts = std::collections::HashMap::new();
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
