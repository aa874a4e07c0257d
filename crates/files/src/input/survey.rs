//! The types and spellings of a table's text columns.
//!
//! A job first surveys a sample and trusts it. Every conversion is strict, so a later cell that
//! would have changed a guess is an [`thence_error::ErrorKind::Type`] error, upon which the job surveys
//! the whole table and starts again. The result is always that of the whole survey.

use arrow::array::AsArray;
use arrow::compute::cast;
use arrow::datatypes::DataType;
use thence_error::{Message, Result, Setting, message};
use thence_runtime::Pool;

use super::{Format, PartSize, Slice, Table, Typing};
use crate::text::{Decimal, Kind, Numbers, Profile, Spelling, quote};

/// How much of a table a survey reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// The first rows.
    Sample,
    Whole,
}

/// What the cells of a table's text columns look like, and the types that follow from that.
pub struct Survey<'a> {
    table: &'a Table,
    profiles: Vec<Profile>,
    /// The conventions that the table's columns agree on.
    common: Spelling,
}

impl<'a> Survey<'a> {
    /// Profiles the columns that have no declared type, and those of `also` that are text.
    pub fn new(table: &'a Table, also: &[usize], extent: Extent, pool: &Pool) -> Result<Self> {
        let table_columns = table.columns();
        let is_open = |&i: &usize| {
            table_columns[i].is_text()
                && (table_columns[i].typing != Typing::Declared || also.contains(&i))
        };
        let columns: Vec<usize> = (0..table_columns.len()).filter(is_open).collect();
        let mut profiles = vec![Profile::default(); table_columns.len()];
        let profile = |slice: Slice<'_>| -> Result<Vec<Profile>> {
            let arrays = slice.load()?.arrays(&columns)?;
            let mut profiles = vec![Profile::default(); columns.len()];
            for (profile, array) in profiles.iter_mut().zip(arrays) {
                let cells = cast(&array, &DataType::Utf8)?;
                cells.as_string::<i32>().iter().flatten().for_each(|cell| profile.observe(cell));
            }
            Ok(profiles)
        };
        let mut add = |part_profiles: Vec<Profile>| {
            columns
                .iter()
                .zip(&part_profiles)
                .for_each(|(&column, profile)| profiles[column].add(profile));
            Ok(())
        };
        let bytes = pool.resources.part_bytes;
        let size = PartSize { bytes, text_bytes: bytes.div_ceil(4).min(1 << 20), rows: 1 << 20 };
        match extent {
            _ if columns.is_empty() => {}
            Extent::Whole => pool.for_each(table.scan(&columns, size), profile, add)?,
            Extent::Sample => {
                let size = PartSize { rows: 2_000, ..size };
                table.scan(&columns, size).take(1).try_for_each(|slice| add(profile(slice?)?))?;
            }
        }
        Ok(Self { table, common: common_spelling(table, &profiles), profiles })
    }

    pub fn table(&self) -> &'a Table {
        self.table
    }

    pub fn profile(&self, column: usize) -> &Profile {
        &self.profiles[column]
    }

    /// Returns a column's date order and decimal mark: as the format says, else the user, else the
    /// column's cells, else the other columns'.
    pub fn spelling(&self, column: usize) -> Spelling {
        let given = self.table.spelling;
        let profile = &self.profiles[column];
        let customary = match self.table.files[0].reader.separator() {
            // Semicolons are common wherever a comma marks the decimals.
            Some(b';') => None,
            Some(separator) if separator != b',' && profile.has_commas => None,
            _ => Some(Decimal::Point),
        };
        let stated = self.table.columns()[column].decimal.or(given.decimal);
        Spelling {
            date_order: given.date_order.or(profile.times.order()).or(self.common.date_order),
            decimal: stated.or(profile.decimal()).or(self.common.decimal).or(customary),
        }
    }

    /// Returns the profile of those cells of a text column that are numbers.
    pub fn numbers(&self, column: usize) -> &Numbers {
        self.profiles[column].numbers(self.spelling(column).decimal)
    }

    /// Returns the kind of value that all the cells of a text column spell.
    pub fn kind(&self, column: usize) -> Kind {
        self.allowed(column, self.profiles[column].kind(self.spelling(column).decimal))
    }

    /// Returns `kind` if the column's [`Typing`] allows it, or else text.
    fn allowed(&self, column: usize, kind: Kind) -> Kind {
        match (self.table.columns()[column].typing, kind) {
            (Typing::Inferred, _) | (Typing::TextOrTimes, Kind::Time) => kind,
            _ => Kind::Text,
        }
    }

    /// Whether a text column's dates could be either way round, for all that the table shows.
    pub fn is_ambiguous(&self, column: usize) -> bool {
        self.kind(column) == Kind::Time
            && self.profiles[column].times.is_ambiguous(self.spelling(column).date_order)
    }

    /// Explains why a column that a user may take for numbers or times stays text.
    pub fn notice(&self, column: usize) -> Option<Message> {
        let profile = &self.profiles[column];
        let name = quote(self.table.columns()[column].name());
        let numbers = self.numbers(column).count;
        let counts = [(numbers + profile.spoiled, "numbers"), (profile.times.count(), "times")];
        let majority = counts.into_iter().find(|(count, _)| count * 2 > profile.values);
        let is_text = self.data_type(column).is_string();
        let reason = match (self.table.columns()[column].typing, self.kind(column), majority) {
            _ if self.is_ambiguous(column) => {
                message!("its days and months cannot be told apart (see {})", Setting::DateOrder)
            }
            (Typing::Inferred, Kind::Text, Some((_, noun))) if is_text => {
                let share = if numbers == 0 && noun == "numbers" { "" } else { "a few of " };
                format!("{share}its cells are not {noun}").into()
            }
            (Typing::TextOrTimes, Kind::Text, Some(_))
                if numbers == profile.values && self.table.files[0].format == Format::Xlsx =>
            {
                "the workbook holds its numbers as text".into()
            }
            _ => return None,
        };
        Some(message!("{}: {} stays text, as {}", self.table.name(), name, reason))
    }

    /// Whether a sample says too little about a column to go on.
    pub fn needs_more(&self, column: usize) -> bool {
        let is_open = self.table.columns()[column].typing != Typing::Declared;
        is_open && (self.profiles[column].values == 0 || self.is_ambiguous(column))
    }

    /// The type that holds a column's values with nothing lost. A cell such as `#DIV/0!` among
    /// numbers has no say, and fails when it is read.
    pub fn data_type(&self, column: usize) -> DataType {
        let profile = &self.profiles[column];
        let decimal = self.spelling(column).decimal;
        let kind = if self.table.legacy_types {
            profile.kind(decimal)
        } else {
            profile.intended_kind(decimal)
        };
        let inferred = match self.allowed(column, kind) {
            Kind::Bool => DataType::Boolean,
            Kind::Number => self.numbers(column).data_type(),
            Kind::Time if !self.is_ambiguous(column) => self.profiles[column].times.data_type(),
            _ => DataType::Utf8,
        };
        if inferred == DataType::Utf8 {
            self.table.columns()[column].data_type.clone()
        } else {
            inferred
        }
    }
}

fn common_spelling(table: &Table, profiles: &[Profile]) -> Spelling {
    fn agreed<T: PartialEq>(mut clues: impl Iterator<Item = T>) -> Option<T> {
        clues.next().filter(|first| clues.all(|clue| clue == *first))
    }
    let of_kind = |kind| {
        let columns = table.columns().iter().zip(profiles);
        columns.filter(move |(_, profile)| profile.kind(profile.decimal()) == kind)
    };
    // The mark of a number that its format types is no clue to how a person wrote the others.
    let written = of_kind(Kind::Number).filter(|(column, _)| column.decimal.is_none());
    Spelling {
        date_order: agreed(of_kind(Kind::Time).filter_map(|(_, cells)| cells.times.shown_order())),
        decimal: agreed(written.filter_map(|(_, cells)| cells.decimal())),
    }
}
