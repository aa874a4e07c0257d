//! The values that a JSON key has had, and the type that follows from them.
//!
//! Shapes of separate chunks and files add up to the shape of the whole. A value inside a list or
//! an object gets its type by the rules of a column: numbers keep every digit, a string is text or
//! a time, and what has no one shape stays JSON text.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{ArrayRef, ListArray, NullArray, StringArray, StructArray};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{DataType, Field, FieldRef, Fields};
use foldhash::HashMap;
use serde_json::value::RawValue;
use thence_error::{Error, Result};

use super::fold_name;
use super::json_line::{JsonKey, JsonObject};
use crate::Fault;
use crate::conform::conform;
use crate::errors::damaged;
use crate::limits::check_columns;
use crate::names::pair_names;
use crate::text::{Decimal, Kind, Misread, Profile, Spelling, Times, convert};

/// A summary of the JSON values that one key has had.
#[derive(Clone, Debug, Default)]
pub(super) struct JsonShape {
    has_strings: bool,
    has_numbers: bool,
    /// Whether a number has a decimal point.
    pub has_fractions: bool,
    has_bools: bool,
    /// What the scalars inside a list or an object spell. For a top-level column, a survey finds
    /// that out instead.
    profile: Option<Box<Profile>>,
    items: Option<Box<JsonShape>>,
    members: Option<Members>,
}

/// An object's keys in order of first appearance, each with its shape.
#[derive(Clone, Debug, Default)]
pub(super) struct Members {
    pub positions: HashMap<String, usize>,
    pub shapes: Vec<(String, JsonShape)>,
}

impl Members {
    pub fn entry(&mut self, name: &str) -> &mut JsonShape {
        let position = self.positions.get(name).copied().unwrap_or_else(|| {
            self.positions.insert(name.to_owned(), self.shapes.len());
            self.shapes.push((name.to_owned(), JsonShape::default()));
            self.shapes.len() - 1
        });
        &mut self.shapes[position].1
    }

    fn names(&self) -> Vec<&str> {
        self.shapes.iter().map(|(name, _)| name.as_str()).collect()
    }

    /// Whether there are more keys than a table may have columns, which makes this a map in all but
    /// name.
    fn is_too_wide(&self) -> bool {
        check_columns(self.shapes.len()).is_err()
    }

    pub fn add(&mut self, other: &Self, names: KeyMatching) {
        let partners = match names {
            KeyMatching::Exact => Vec::new(),
            KeyMatching::Folded => pair_names(&other.names(), &self.names()),
        };
        for (index, (name, shape)) in other.shapes.iter().enumerate() {
            match partners.get(index) {
                Some(&Some(partner)) => self.shapes[partner].1.add(shape, names),
                _ if self.is_too_wide() => return,
                _ => self.entry(name).add(shape, names),
            }
        }
    }
}

/// How keys are matched. Within a file case tells them apart, and between files it does not.
#[derive(Clone, Copy)]
pub(super) enum KeyMatching {
    Exact,
    Folded,
}

fn parse<'a, T: serde::Deserialize<'a>>(json: &'a str) -> Result<T> {
    serde_json::from_str(json).map_err(|cause| damaged("JSON", cause))
}

/// A string's text, or any other value as it is written.
pub(super) fn cell(json: &str) -> Result<Cow<'_, str>> {
    Ok(if json.starts_with('"') { parse::<JsonKey>(json)?.0 } else { Cow::Borrowed(json) })
}

impl JsonShape {
    /// Whether any value is a list or an object.
    pub fn is_nested(&self) -> bool {
        self.items.is_some() || self.members.is_some()
    }

    /// Records one value of a column, given as JSON text.
    #[inline]
    pub fn observe(&mut self, json: &str) -> Result<()> {
        match json.as_bytes()[0] {
            b'"' => self.has_strings = true,
            b't' | b'f' => self.has_bools = true,
            b'n' => {}
            b'[' | b'{' => return self.observe_contents(json),
            _ => {
                self.has_numbers = true;
                self.has_fractions = self.has_fractions || json.bytes().any(|byte| byte == b'.');
            }
        }
        Ok(())
    }

    fn observe_contents(&mut self, json: &str) -> Result<()> {
        if json.starts_with('[') {
            let items = self.items.get_or_insert_default();
            let values: Vec<&RawValue> = parse(json)?;
            return values.iter().try_for_each(|value| items.observe_nested(value.get()));
        }
        let members = self.members.get_or_insert_default();
        for (name, value) in parse::<JsonObject>(json)?.0 {
            if !members.is_too_wide() {
                members.entry(&name.0).observe_nested(value.get())?;
            }
        }
        Ok(())
    }

    fn observe_nested(&mut self, json: &str) -> Result<()> {
        if !json.starts_with(['[', '{', 'n']) {
            self.profile.get_or_insert_default().observe(&cell(json)?);
        }
        self.observe(json)
    }

    pub fn add(&mut self, other: &Self, names: KeyMatching) {
        self.has_strings |= other.has_strings;
        self.has_numbers |= other.has_numbers;
        self.has_fractions |= other.has_fractions;
        self.has_bools |= other.has_bools;
        if let Some(profile) = &other.profile {
            self.profile.get_or_insert_default().add(profile);
        }
        if let Some(items) = &other.items {
            self.items.get_or_insert_default().add(items, names);
        }
        if let Some(members) = &other.members {
            self.members.get_or_insert_default().add(members, names);
        }
    }

    /// Makes the strings inside its lists and objects text, even if they spell times or `#DIV/0!`.
    pub fn keep_strings(&mut self) {
        if let Some(profile) = &mut self.profile {
            profile.times = Times::default();
            profile.spoiled = 0;
        }
        self.items.iter_mut().for_each(|items| items.keep_strings());
        let members = self.members.iter_mut().flat_map(|members| &mut members.shapes);
        members.for_each(|(_, shape)| shape.keep_strings());
    }

    /// Whether numbers with JSON's decimal point stand among strings, which may have another mark.
    pub fn mixes_fractions_and_strings(&self) -> bool {
        self.has_fractions && self.has_strings
    }

    fn has_scalars(&self) -> bool {
        self.has_strings || self.has_numbers || self.has_bools
    }

    pub fn is_only_strings(&self) -> bool {
        self.has_strings && !self.has_numbers && !self.has_bools
    }

    fn spelling(&self, given: Spelling) -> Spelling {
        let shown = self.profile.as_ref().and_then(|profile| profile.times.order());
        Spelling { date_order: given.date_order.or(shown), decimal: Some(Decimal::Point) }
    }

    pub fn data_type(&self, given: Spelling) -> DataType {
        match (&self.items, &self.members, self.has_scalars()) {
            (None, None, false) => DataType::Null,
            (None, None, true) => self.scalar_type(given),
            (Some(items), None, false) => DataType::new_list(items.data_type(given), true),
            (None, Some(members), false) if !members.is_too_wide() => {
                let field =
                    |(name, shape): &(String, Self)| Field::new(name, shape.data_type(given), true);
                DataType::Struct(members.shapes.iter().map(field).collect())
            }
            _ => DataType::Utf8,
        }
    }

    fn scalar_type(&self, given: Spelling) -> DataType {
        let Some(profile) = &self.profile else { return DataType::Utf8 };
        let Spelling { date_order, decimal } = self.spelling(given);
        match profile.intended_kind(decimal) {
            Kind::Time if !profile.times.is_ambiguous(date_order) => profile.times.data_type(),
            _ if self.is_only_strings() => DataType::Utf8,
            Kind::Number => profile.numbers(decimal).data_type(),
            Kind::Bool => DataType::Boolean,
            _ => DataType::Utf8,
        }
    }
}

/// Turns values, as JSON texts, into an array of a given type.
#[derive(Clone, Copy)]
pub(super) struct JsonDecoder<'a> {
    /// The values' shape, which says whether days or months come first in their dates.
    pub shape: Option<&'a JsonShape>,
    pub given: Spelling,
}

impl JsonDecoder<'_> {
    pub fn decode(self, values: &[Option<&str>], to: &DataType) -> Result<ArrayRef, Fault> {
        match to {
            DataType::Struct(fields) => self.structs(values, fields),
            DataType::List(item) | DataType::LargeList(item) => {
                conform(&self.lists(values, item)?, to).map_err(at(0))
            }
            DataType::Null => match values.iter().position(Option::is_some) {
                Some(row) => Err(Misread::Misfit.fault(row, values[row].unwrap_or_default())),
                None => Ok(Arc::new(NullArray::new(values.len()))),
            },
            _ => {
                let cells = values.iter().enumerate();
                let cells = cells.map(|(row, value)| value.map(cell).transpose().map_err(at(row)));
                let cells = cells.collect::<Result<StringArray, _>>()?;
                let spelling = self.shape.unwrap_or(&JsonShape::default()).spelling(self.given);
                conform(&convert(&cells, to, spelling)?, to).map_err(at(0))
            }
        }
    }

    fn lists(self, values: &[Option<&str>], item: &FieldRef) -> Result<ArrayRef, Fault> {
        let mut items = Vec::new();
        let mut ends = vec![0];
        for (row, value) in values.iter().enumerate() {
            if let Some(json) = value {
                let list: Vec<&RawValue> =
                    parse(json).map_err(|_| Misread::Misfit.fault(row, json))?;
                items.extend(list.into_iter().map(unless_null));
            }
            ends.push(items.len() as i32);
        }
        let inner = Self { shape: self.shape.and_then(|shape| shape.items.as_deref()), ..self };
        let items = inner.decode(&items, item.data_type()).map_err(|fault| Fault {
            row: ends[1..].partition_point(|&end| end as usize <= fault.row).min(values.len() - 1),
            ..fault
        })?;
        let offsets = OffsetBuffer::new(ends.into());
        let lists = ListArray::try_new(item.clone(), offsets, items, nulls(values));
        Ok(Arc::new(lists.map_err(|cause| at(0)(cause.into()))?))
    }

    fn structs(self, values: &[Option<&str>], fields: &Fields) -> Result<ArrayRef, Fault> {
        let numbered = || fields.iter().map(|field| field.name()).zip(0..);
        let exact: HashMap<&str, usize> = numbered().map(|(name, at)| (&**name, at)).collect();
        let folded: HashMap<String, usize> =
            numbered().map(|(name, at)| (fold_name(name), at)).collect();
        // Only one field at a time takes room for the rows that lack it.
        let mut field_values: Vec<Vec<(usize, Option<&str>)>> = vec![Vec::new(); fields.len()];
        for (row, value) in values.iter().enumerate() {
            let Some(json) = value else { continue };
            let object: JsonObject = parse(json).map_err(|_| Misread::Misfit.fault(row, json))?;
            for (name, value) in object.0 {
                if let Some(&index) =
                    exact.get(&*name.0).or_else(|| folded.get(&fold_name(&name.0)))
                {
                    field_values[index].push((row, unless_null(value)));
                }
            }
        }
        let members = self.shape.and_then(|shape| shape.members.as_ref());
        let column = |(field, present): (&FieldRef, Vec<(usize, Option<&str>)>)| {
            let mut cells = vec![None; values.len()];
            present.into_iter().for_each(|(row, value)| cells[row] = value);
            let shape = members
                .and_then(|members| Some(&members.shapes[*members.positions.get(field.name())?].1));
            Self { shape, ..self }.decode(&cells, field.data_type())
        };
        let columns = fields.iter().zip(field_values).map(column).collect::<Result<_, _>>()?;
        let structs =
            StructArray::try_new_with_length(fields.clone(), columns, nulls(values), values.len());
        Ok(Arc::new(structs.map_err(|cause| at(0)(cause.into()))?))
    }
}

fn at(row: usize) -> impl Fn(Error) -> Fault {
    move |error| Fault { row, error }
}

fn unless_null(value: &RawValue) -> Option<&str> {
    Some(value.get()).filter(|&json| json != "null")
}

fn nulls(values: &[Option<&str>]) -> Option<NullBuffer> {
    let nulls: NullBuffer = values.iter().map(Option::is_some).collect();
    (nulls.null_count() > 0).then_some(nulls)
}
