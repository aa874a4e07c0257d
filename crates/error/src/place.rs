//! Where an error is: in a file, or in the text of a query.

use std::fmt;
use std::ops::Range;

/// A line of a text file or a row of any other, counted from 1.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub enum Position {
    Line(u64),
    Row(u64),
    /// A message's offset in a partition, counted from 0.
    Offset(u64),
}

impl Position {
    pub fn number(self) -> u64 {
        let (Self::Line(number) | Self::Row(number) | Self::Offset(number)) = self;
        number
    }

    /// Returns a position of the same kind, at `number`.
    pub fn with(self, number: u64) -> Self {
        match self {
            Self::Line(_) => Self::Line(number),
            Self::Row(_) => Self::Row(number),
            Self::Offset(_) => Self::Offset(number),
        }
    }
}

/// Where an error is, in a file or a query, as far as that is known.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Place {
    pub file: Option<String>,
    pub position: Option<Position>,
    pub column: Option<String>,
    pub excerpt: Option<Excerpt>,
}

/// Some characters on one line of a query.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Excerpt {
    /// The line's number. Lines and characters count from 1.
    pub line: u64,
    pub characters: Range<usize>,
    /// The whole line.
    pub text: String,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let position = self.position.map(|position| match position {
            Position::Line(line) => format!("line {line}"),
            Position::Row(row) => format!("row {row}"),
            Position::Offset(offset) => format!("offset {offset}"),
        });
        let character =
            self.excerpt.as_ref().map(|excerpt| format!("column {}", excerpt.characters.start));
        let column = character.or(self.column.as_ref().map(|name| format!("column {name:?}")));
        let words: Vec<String> =
            [self.file.clone(), position, column].into_iter().flatten().collect();
        f.write_str(&words.join(", "))
    }
}
