//! A table's definition: its columns, options and indexes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use thence_error::Result;
use thence_files::input::find_column;

use crate::Type;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    pub name: String,
    pub columns: Vec<Column>,
    /// The id of the next column to be added. No id is used twice, so a dropped column's values
    /// never show in a new one of its name.
    pub next_column: u32,
    /// The options as the user wrote them. [`crate::Settings`] parses them.
    pub options: BTreeMap<String, String>,
    pub indexes: Vec<Index>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub id: u32,
    pub name: String,
    #[serde(rename = "type")]
    pub kind: Type,
    /// A derived column's SQL.
    pub expression: Option<String>,
    pub default: Option<String>,
    pub not_null: bool,
}

/// The kind of an index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    Inverted,
    Range,
    Bloom,
    Sorted,
    StarTree,
}

impl Method {
    pub const ALL: [Self; 5] =
        [Self::Inverted, Self::Range, Self::Bloom, Self::Sorted, Self::StarTree];

    pub fn name(self) -> &'static str {
        ["inverted", "range", "bloom", "sorted", "star_tree"][self as usize]
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Index {
    pub name: String,
    pub method: Method,
    pub columns: Vec<String>,
    pub options: BTreeMap<String, String>,
}

impl Definition {
    /// Returns the index of the column with this name, which may be in double quotes.
    pub fn find(&self, name: &str) -> Result<usize> {
        find_column(
            &self.columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>(),
            name.trim().trim_matches('"'),
        )
    }

    pub fn add(&mut self, column: Column) {
        self.columns.push(Column { id: self.next_column, ..column });
        self.next_column += 1;
    }
}
