//! Reading one side's key columns as [`Keys`].

use std::borrow::Cow;
use std::convert::identity;

use arrow::array::{
    Array, ArrayRef, AsArray, Int64Array, LargeBinaryArray, StringArray, UInt32Array,
};
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, Date32Type, Int64Type, UInt32Type};
use thence_error::{Error, Result};
use thence_files::input::Part;
use thence_files::output::to_text;
use thence_files::text::{
    Form, Kind, Misread, Moment, Numeric, Spelling, parse_bool, parse_integer, parse_number,
    parse_time, present, trim,
};
use thence_kernels::{Disambiguation, KeyBuilder, KeyPart, Keys, Number, TextCodes, Unit, Zone};
use unicode_normalization::UnicodeNormalization;

use crate::arrays::ticks;
use crate::times::{Forms, numbers};

pub(super) struct KeyColumn {
    pub column: usize,
    /// The kind as which both sides are compared.
    pub kind: Kind,
    /// Whether a cell that is not of that kind becomes a text key. Otherwise it is an error.
    pub or_text: bool,
    /// Whether to trim padding and normalize Unicode accents, as hand-typed files need.
    pub tidies: bool,
    pub forms: Forms,
    pub spelling: Spelling,
    pub zone: Option<Zone>,
}

#[derive(Default)]
pub(super) struct KeyReader {
    pub columns: Vec<KeyColumn>,
    /// Whether the key is one column of 64-bit whole numbers on both sides.
    pub is_integer: bool,
}

/// A key column's values, ready to be read by row.
enum KeyCells {
    Text(StringArray),
    Bytes(LargeBinaryArray),
    Typed(ArrayRef, Box<dyn Fn(usize) -> Result<Option<KeyPart<'static>>, Misread>>),
}

impl KeyReader {
    /// The type of [`Keys::to_array`].
    pub fn data_type(&self) -> DataType {
        if self.is_integer || self.columns.is_empty() {
            DataType::Int64
        } else {
            DataType::LargeBinary
        }
    }

    pub fn indices(&self) -> Vec<usize> {
        self.columns.iter().map(|key| key.column).collect()
    }

    pub fn read(&self, part: &Part<'_>) -> Result<Keys> {
        match &self.columns[..] {
            [] => return Ok(Keys::constant(part.rows())),
            [key] if self.is_integer => return key.integers(part).map(Keys::integers),
            // Text cannot fail to read, so no dictionary entry needs a row at which to locate an
            // error.
            [key] if key.kind == Kind::Text || key.or_text => {
                if let Some(coded) = part.coded(key.column)? {
                    let coded = coded.as_dictionary::<UInt32Type>();
                    let entries = [key.cells(coded.values())?];
                    let entries = self.encode(part, &entries, 0..coded.values().len(), identity)?;
                    return Ok(entries.with_codes(coded.keys().clone()));
                }
            }
            _ => {}
        }
        let arrays = part.arrays(&self.indices())?;
        if let [texts] = &arrays[..]
            && let Some(TextCodes { heads, codes }) = TextCodes::of(texts)
        {
            let entries = [self.columns[0].cells(&take(texts, &heads, None)?)?];
            let row_of = |entry| heads.value(entry) as usize;
            return Ok(self.encode(part, &entries, 0..heads.len(), row_of)?.with_codes(codes));
        }
        let cells = self.columns.iter().zip(&arrays).map(|(key, array)| key.cells(array));
        let cells = cells.collect::<Result<Vec<_>>>()?;
        // A file sorted by key repeats each for many rows, which then share one entry.
        let mut heads = Vec::new();
        let mut codes = Vec::with_capacity(part.rows());
        for row in 0..part.rows() {
            if row == 0 || !cells.iter().all(|cells| cells.repeats(row)) {
                heads.push(row);
            }
            codes.push(heads.len() as u32 - 1);
        }
        let entries = self.encode(part, &cells, heads.iter().copied(), identity)?;
        Ok(if heads.len() == codes.len() {
            entries
        } else {
            entries.with_codes(UInt32Array::from(codes))
        })
    }

    /// Encodes some `rows` of `cells`. `in_part` gives such a row's index in the part.
    fn encode(
        &self,
        part: &Part<'_>,
        cells: &[KeyCells],
        rows: impl Iterator<Item = usize>,
        in_part: impl Fn(usize) -> usize,
    ) -> Result<Keys> {
        let mut builder = KeyBuilder::default();
        for row in rows {
            let mut present = true;
            for (key, cells) in self.columns.iter().zip(cells) {
                let pushed = key.push(cells, row, &mut builder);
                present &= pushed.map_err(|misread| {
                    key.locate_error(part, &cells.array().slice(row, 1), in_part(row), misread)
                })?;
            }
            builder.close(present);
        }
        Ok(builder.finish())
    }
}

impl KeyCells {
    fn array(&self) -> &dyn Array {
        match self {
            Self::Text(cells) => cells,
            Self::Bytes(cells) => cells,
            Self::Typed(array, _) => array,
        }
    }

    /// Whether a row is known to equal the row before it.
    #[inline]
    fn repeats(&self, row: usize) -> bool {
        let Self::Text(cells) = self else { return false };
        cells.value(row) == cells.value(row - 1) && cells.is_null(row) == cells.is_null(row - 1)
    }
}

impl KeyColumn {
    fn integers(&self, part: &Part<'_>) -> Result<Int64Array> {
        let array = part.arrays(&[self.column])?.remove(0);
        if !matches!(array.data_type(), DataType::Utf8 | DataType::LargeUtf8) {
            return Ok(cast(&array, &DataType::Int64)?.as_primitive::<Int64Type>().clone());
        }
        let cells = cast(&array, &DataType::Utf8)?;
        let integer = |(row, cell): (usize, Option<&str>)| {
            let Some(text) = cell.and_then(present) else { return Ok(None) };
            let whole = parse_integer(text, self.spelling.decimal);
            let whole = whole.and_then(|whole| whole.try_into().map_err(|_| Misread::Misfit));
            whole
                .map(Some)
                .map_err(|misread| self.locate_error(part, &cells.slice(row, 1), row, misread))
        };
        cells.as_string::<i32>().iter().enumerate().map(integer).collect()
    }

    fn cells(&self, array: &ArrayRef) -> Result<KeyCells> {
        let kind = self.kind;
        let zone = self.zone;
        let typed = |read| Ok(KeyCells::Typed(array.clone(), read));
        match array.data_type() {
            DataType::Utf8 | DataType::LargeUtf8 => {
                Ok(KeyCells::Text(cast(array, &DataType::Utf8)?.as_string().clone()))
            }
            DataType::FixedSizeBinary(16) if self.tidies => Ok(KeyCells::Text(uuids(array))),
            DataType::Binary | DataType::LargeBinary | DataType::FixedSizeBinary(_) => {
                Ok(KeyCells::Bytes(cast(array, &DataType::LargeBinary)?.as_binary().clone()))
            }
            DataType::Null => typed(Box::new(|_| Ok(None))),
            DataType::Boolean => {
                let values = array.as_boolean().values().clone();
                typed(Box::new(move |row| Ok(Some(KeyPart::Bool(values.value(row))))))
            }
            DataType::Date32 => {
                let days = array.as_primitive::<Date32Type>().values().clone();
                typed(Box::new(move |row| Ok(Some(time(Moment::date(days[row].into()), zone)))))
            }
            DataType::Timestamp(unit, stated) => {
                let stored = ticks::<i64>(array);
                let unit = i128::from(Unit::from(*unit).nanos());
                let zone = zone.filter(|_| stated.is_none());
                typed(Box::new(move |row| {
                    Ok(Some(local_time(i128::from(stored[row]) * unit, zone)))
                }))
            }
            number if number.is_numeric() => {
                let number = numbers(array)?;
                typed(Box::new(move |row| {
                    number(row).map(|n| of_number(n, kind, zone)).transpose()
                }))
            }
            _ => Ok(KeyCells::Text(to_text(array)?.as_string().clone())),
        }
    }

    /// Adds a row's value to the open key, and returns whether it has one.
    #[inline]
    fn push(
        &self,
        cells: &KeyCells,
        row: usize,
        builder: &mut KeyBuilder,
    ) -> Result<bool, Misread> {
        let tidied;
        let part = match cells {
            _ if cells.array().is_null(row) => None,
            KeyCells::Bytes(cells) => Some(KeyPart::Text(cells.value(row))),
            KeyCells::Typed(_, read) => read(row)?,
            KeyCells::Text(cells) => match self.parse(cells.value(row)) {
                Ok(Some(part)) => Some(part),
                Ok(None) | Err(_) if self.kind == Kind::Text || self.or_text => {
                    tidied = if self.tidies {
                        tidy(cells.value(row))
                    } else {
                        Some(cells.value(row).into())
                    };
                    tidied.as_ref().map(|text| KeyPart::Text(text.as_bytes()))
                }
                other => other?,
            },
        };
        Ok(part.map(|part| builder.push(part)).is_some())
    }

    /// Parses a cell as a value of the key's kind. `None` if it is missing, or the kind is text.
    #[inline]
    fn parse(&self, cell: &str) -> Result<Option<KeyPart<'static>>, Misread> {
        let Some(text) = (self.kind != Kind::Text).then(|| present(cell)).flatten() else {
            return Ok(None);
        };
        Ok(Some(match self.kind {
            Kind::Bool => KeyPart::Bool(parse_bool(text)?),
            Kind::Time => {
                let moment = parse_time(text, self.spelling.date_order)?;
                let mut forms = self.forms;
                forms.add(moment.form);
                if forms != self.forms && !self.or_text {
                    return Err(Misread::Misfit);
                }
                time(moment, self.zone)
            }
            _ => of_number(parse_number(text, self.spelling.decimal)?, self.kind, self.zone)?,
        }))
    }

    fn locate_error(
        &self,
        part: &Part<'_>,
        cell: &dyn Array,
        row: usize,
        misread: Misread,
    ) -> Error {
        match to_text(cell) {
            Ok(text) => {
                part.locate_error(self.column, misread.fault(row, text.as_string::<i32>().value(0)))
            }
            Err(error) => error,
        }
    }
}

/// Text without padding, in Unicode's composed form. `None` if it is blank.
#[inline]
fn tidy(cell: &str) -> Option<Cow<'_, str>> {
    match trim(cell) {
        "" => None,
        text if text.is_ascii() => Some(text.into()),
        text => Some(text.nfc().map(|c| if c == '\u{a0}' { ' ' } else { c }).collect()),
    }
}

fn of_number(
    numeric: Numeric,
    kind: Kind,
    zone: Option<Zone>,
) -> Result<KeyPart<'static>, Misread> {
    let number = match numeric {
        Numeric::Exact(number) => Some(number),
        Numeric::Float(float) => Number::from_float(float),
    };
    if kind == Kind::Time {
        let date = number.and_then(|number| number.scaled(0)).and_then(Moment::compact);
        return date.map(|date| time(date, zone)).ok_or(Misread::NotTime);
    }
    let infinity = if numeric.to_f64().is_sign_positive() { &b"inf"[..] } else { b"-inf" };
    Ok(number.map_or(KeyPart::Text(infinity), KeyPart::Number))
}

fn time(moment: Moment, zone: Option<Zone>) -> KeyPart<'static> {
    local_time(moment.since_epoch(), zone.filter(|_| moment.form != Form::Instant))
}

fn local_time(nanos: i128, zone: Option<Zone>) -> KeyPart<'static> {
    KeyPart::Time(zone.map_or(nanos, |zone| zone.to_instant(nanos, Disambiguation::Later)))
}

/// Formats 16-byte values as UUIDs, the way that a text file spells them.
fn uuids(array: &ArrayRef) -> StringArray {
    let spell = |bytes: &[u8]| {
        let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
    };
    array.as_fixed_size_binary().iter().map(|bytes| bytes.map(spell)).collect()
}
