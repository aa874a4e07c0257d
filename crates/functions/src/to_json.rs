//! The functions that make JSON.
//!
//! JSON is held as text, so its type cannot tell it from a string. Instead, as in SQLite, an argument
//! is JSON if it is a call of [a function that gives JSON](gives_json).

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use arrow::datatypes::DataType;
use datafusion_expr::ScalarUDF;
use serde_json::Value;
use thence_error::{Result, query_error};

use crate::arrays::or_null;
use crate::lists::item_range;
use crate::native::{Call, Literals, Native, all};
use crate::spelling::spelled;
use crate::types::{is_text, item_of};

/// The name of the function behind a cast to `JSON`, which leaves text as it is.
pub const AS_JSON: &str = "as json";

/// The binder makes JSON of the values that these two functions are given.
pub const JSON_ARRAY: &str = "json_array";
pub const JSON_OBJECT: &str = "json_object";

/// Whether the text that the function called `name` returns is JSON.
pub fn gives_json(name: &str) -> bool {
    [AS_JSON, JSON_ARRAY, JSON_OBJECT, "json", "json_extract", "to_json"].contains(&name)
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

fn array<'a>(items: impl Iterator<Item = Option<&'a str>>) -> String {
    format!("[{}]", items.map(|item| item.unwrap_or("null")).collect::<Vec<_>>().join(","))
}

fn object<'a>(entries: impl Iterator<Item = (&'a str, Option<&'a str>)>) -> String {
    let entry =
        |(key, value): (_, Option<_>)| format!("{}:{}", quoted(key), value.unwrap_or("null"));
    format!("{{{}}}", entries.map(entry).collect::<Vec<_>>().join(","))
}

fn cell(texts: &StringArray, row: usize) -> Option<&str> {
    texts.is_valid(row).then(|| texts.value(row))
}

/// Encodes each value as JSON. A null stays null.
fn encoded(values: &ArrayRef) -> Result<StringArray> {
    let rows = || (0..values.len()).map(|row| values.is_valid(row).then_some(row));
    Ok(match (values.data_type(), item_of(values.data_type())) {
        (_, Some(item)) => {
            let lists = or_null(values, &DataType::new_list(item.clone(), true))?;
            let lists = lists.as_list::<i32>();
            let items = encoded(lists.values())?;
            let list = |row| Some(array(item_range(lists, row)?.map(|index| cell(&items, index))));
            (0..lists.len()).map(list).collect()
        }
        (DataType::Struct(fields), _) => {
            let columns = values.as_struct().columns().iter().map(encoded);
            let columns = columns.collect::<Result<Vec<_>>>()?;
            let names = || fields.iter().map(|field| field.name().as_str());
            let entries = |row| names().zip(columns.iter().map(move |column| cell(column, row)));
            rows().map(|row| Some(object(entries(row?)))).collect()
        }
        (DataType::Map(..), _) => {
            let maps = values.as_map();
            let keys = spelled(maps.keys())?;
            let items = encoded(maps.values())?;
            let entry = |index| (keys.as_string::<i32>().value(index), cell(&items, index));
            let indices =
                |row: usize| maps.offsets()[row] as usize..maps.offsets()[row + 1] as usize;
            rows().map(|row| Some(object(indices(row?).map(entry)))).collect()
        }
        (other, _) => {
            let is_bare = other.is_numeric() || *other == DataType::Boolean;
            let scalar = |text: &str| match text {
                "nan" | "inf" | "-inf" if is_bare => "null".to_owned(),
                _ if is_bare => text.to_owned(),
                _ => quoted(text),
            };
            spelled(values)?.as_string::<i32>().iter().map(|text| text.map(scalar)).collect()
        }
    })
}

fn objects(call: Call<'_>) -> Result<ArrayRef> {
    let pairs = || (0..call.arguments.len()).step_by(2);
    if pairs().any(|key| call.texts(key).null_count() > 0) {
        return Err(query_error("a key of a JSON object cannot be null").help("use coalesce"));
    }
    let entry = |key: usize, row| (call.texts(key).value(row), cell(call.texts(key + 1), row));
    let rows = (0..call.rows).map(|row| object(pairs().map(|key| entry(key, row))));
    Ok(Arc::new(StringArray::from_iter_values(rows)))
}

fn arrays(call: Call<'_>) -> Result<ArrayRef> {
    let items = |row| {
        (0..call.arguments.len()).map(|index| call.texts(index)).map(move |texts| cell(texts, row))
    };
    Ok(Arc::new(StringArray::from_iter_values((0..call.rows).map(|row| array(items(row))))))
}

pub fn functions() -> Vec<ScalarUDF> {
    let one = |given: &[DataType], _: Literals<'_>| {
        (given.len() == 1).then(|| (given.to_vec(), DataType::Utf8))
    };
    let texts = |multiple: usize| {
        move |given: &[DataType], _: Literals<'_>| {
            let fits = given.len().is_multiple_of(multiple);
            fits.then(|| (vec![DataType::Utf8; given.len()], DataType::Utf8))
        }
    };
    all([
        Native::new("to_json", "one value", one, |call| Ok(Arc::new(encoded(&call.arguments[0])?))),
        Native::new(AS_JSON, "one value", one, |call| match &call.arguments[0] {
            text if is_text(text.data_type()) => or_null(text, &DataType::Utf8),
            other => Ok(Arc::new(encoded(other)?)),
        }),
        Native::new(JSON_ARRAY, "any values", texts(1), arrays),
        Native::new(JSON_OBJECT, "keys, each followed by its value", texts(2), objects),
    ])
}
