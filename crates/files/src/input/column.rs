//! A table's columns and their types.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use parquet::schema::types::TypePtr;

use super::json_shape::{JsonShape, KeyMatching};
use crate::conform::{common_type, plain_type};
use crate::text::{Decimal, Spelling};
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
pub struct FileColumn {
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
    pub(super) shape: Option<Arc<JsonShape>>,
}

impl FileColumn {
    pub(super) fn declared(field: FieldRef, stored: Option<TypePtr>) -> Self {
        let data_type = plain_type(text_field(&field).data_type());
        let typing = Typing::Declared;
        Self { field, data_type, typing, stored, decimal: None, is_blank: false, shape: None }
    }

    pub(super) fn text(name: &str, typing: Typing) -> Self {
        Self { typing, ..Self::declared(Arc::new(Field::new(name, DataType::Utf8, true)), None) }
    }

    /// Returns the column for a key of this shape.
    pub(super) fn of_json(name: &str, shape: JsonShape, given: Spelling) -> Self {
        let mut column = if shape.is_nested() {
            Self::declared(Arc::new(Field::new(name, shape.data_type(given), true)), None)
        } else if shape.is_only_strings() {
            Self::text(name, Typing::TextOrTimes)
        } else {
            Self::text(name, Typing::Inferred)
        };
        column.is_blank = shape.data_type(given).is_null();
        column.decimal = shape.has_fractions.then_some(Decimal::Point);
        column.shape = Some(Arc::new(shape));
        column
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
            let mut shape = JsonShape::clone(ours);
            shape.add(theirs, KeyMatching::Folded);
            return Some(Self::of_json(self.name(), shape, given));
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

/// Numbers the repeats of a name, `a`, `a_1`, `a_2`, and returns the names that were repeated.
pub(super) fn make_distinct(columns: &mut [FileColumn]) -> Vec<String> {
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
