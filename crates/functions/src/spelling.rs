//! Casts to text, which spell values as DuckDB does. Files spell some of them another way.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use arrow::datatypes::{DataType, Float32Type, Float64Type};
use thence_error::Result;
use thence_files::output::to_text;

use crate::arrays::or_null;
use crate::lists::item_range;
use crate::types::{is_length, is_zoned, item_of};

/// Whether Arrow spells values of this type differently from DuckDB.
pub fn differs(data_type: &DataType) -> bool {
    let is_time =
        matches!(data_type, DataType::Timestamp(..) | DataType::Time32(_) | DataType::Time64(_));
    is_time || is_length(data_type) || data_type.is_floating() || data_type.is_nested()
}

/// Formats a float with Rust's shortest digits. Any exponent has a sign and at least two digits.
fn float(number: impl std::fmt::Debug) -> String {
    let text = format!("{number:?}").to_lowercase();
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

/// Respells a time as files have it, dropping the `T`, the last zeros of a fraction, and an
/// offset's `:00`.
fn time(text: &str, data_type: &DataType) -> String {
    let (clock, offset) = match text.strip_suffix('Z') {
        Some(clock) => (clock, "+00"),
        None if is_zoned(data_type) => text.split_at(text.len() - "+00:00".len()),
        None => (text, ""),
    };
    let clock = if clock.contains('.') { clock.trim_end_matches('0') } else { clock };
    clock.replace('T', " ") + offset.strip_suffix(":00").unwrap_or(offset)
}

/// Spells values as they appear inside a list, a struct or a map, quoted where necessary.
fn nested(values: &ArrayRef) -> Result<Vec<String>> {
    let is_plain = |text: &str| {
        let is_word = !text.is_empty() && text.trim() == text && !text.eq_ignore_ascii_case("null");
        values.data_type().is_nested()
            || (is_word
                && !text.contains(['"', '\'', '(', ')', ',', ':', '=', '[', ']', '{', '}', '\\']))
    };
    let item = |text: Option<&str>| match text {
        None => "NULL".to_owned(),
        Some(text) if is_plain(text) => text.to_owned(),
        Some(text) => quoted(text),
    };
    Ok(spelled(values)?.as_string::<i32>().iter().map(item).collect())
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\\', "\\\\").replace('\'', "\\'"))
}

pub fn spelled(values: &ArrayRef) -> Result<ArrayRef> {
    let rows = || (0..values.len()).map(|row| values.is_valid(row).then_some(row));
    let texts: StringArray = match (values.data_type(), item_of(values.data_type())) {
        (DataType::Float64, _) => {
            values.as_primitive::<Float64Type>().iter().map(|number| number.map(float)).collect()
        }
        (DataType::Float32, _) => {
            values.as_primitive::<Float32Type>().iter().map(|number| number.map(float)).collect()
        }
        (_, Some(item)) => {
            let lists = or_null(values, &DataType::new_list(item.clone(), true))?;
            let lists = lists.as_list::<i32>();
            let items = nested(lists.values())?;
            rows()
                .map(|row| Some(format!("[{}]", items[item_range(lists, row?)?].join(", "))))
                .collect()
        }
        (DataType::Struct(fields), _) => {
            let columns =
                values.as_struct().columns().iter().map(nested).collect::<Result<Vec<_>>>()?;
            let entries = |row: usize| -> Vec<String> {
                fields
                    .iter()
                    .zip(&columns)
                    .map(|(field, texts)| format!("{}: {}", quoted(field.name()), texts[row]))
                    .collect()
            };
            rows().map(|row| Some(format!("{{{}}}", entries(row?).join(", ")))).collect()
        }
        (DataType::Map(..), _) => {
            let maps = values.as_map();
            let keys = nested(maps.keys())?;
            let items = nested(maps.values())?;
            let entries = |row: usize| -> Vec<String> {
                let indices = maps.offsets()[row] as usize..maps.offsets()[row + 1] as usize;
                indices.map(|index| format!("{}={}", keys[index], items[index])).collect()
            };
            rows().map(|row| Some(format!("{{{}}}", entries(row?).join(", ")))).collect()
        }
        (other, _) if differs(other) => to_text(values)?
            .as_string::<i32>()
            .iter()
            .map(|text| Some(time(text?, other)))
            .collect(),
        _ => return or_null(values, &DataType::Utf8),
    };
    Ok(Arc::new(texts))
}
