//! Functions on JSON, which is held as text. Numbers keep the digits that they were written with.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Int64Array, ListBuilder, StringArray, StringBuilder};
use arrow::datatypes::DataType;
use datafusion_expr::ScalarUDF;
use serde_json::value::RawValue;
use thence_error::{Error, Result, query_error};
use thence_files::text::quote;

use crate::native::{Call, Literals, Native, all, compiled, takes, takes_text};

/// A step of a path.
enum Step {
    /// An object's key. If it is a number, then also an array's index.
    Key(String),
    /// An array's index. If it is negative, it counts from the end.
    Index(i64),
}

fn bad_path(path: &str) -> Error {
    query_error(format!("{} is not a path to one JSON value", quote(path)))
        .help("write a key, or a path such as '$.a.b[0]' or '/a/b/0'")
}

/// Parses a key, a JSON Pointer, or a JSONPath that has no wildcards.
fn steps(path: &str) -> Result<Vec<Step>> {
    if let Some(pointer) = path.strip_prefix('/') {
        let key = |key: &str| Step::Key(key.replace("~1", "/").replace("~0", "~"));
        return Ok(pointer.split('/').map(key).collect());
    }
    let Some(mut rest) = path.strip_prefix('$') else { return Ok(vec![Step::Key(path.into())]) };
    let mut steps = Vec::new();
    while !rest.is_empty() {
        let (step, after) = next_step(rest).ok_or_else(|| bad_path(path))?;
        steps.push(step);
        rest = after;
    }
    Ok(steps)
}

fn next_step(path: &str) -> Option<(Step, &str)> {
    if let Some(quoted) = path.strip_prefix(".\"") {
        let (key, rest) = quoted.split_once('"')?;
        Some((Step::Key(key.into()), rest))
    } else if let Some(bare) = path.strip_prefix('.') {
        let (key, rest) = bare.split_at(bare.find(['.', '[']).unwrap_or(bare.len()));
        (!matches!(key, "" | "*" | "**")).then(|| (Step::Key(key.into()), rest))
    } else {
        let (index, rest) = path.strip_prefix('[')?.split_once(']')?;
        Some((Step::Index(index.trim_start_matches('#').parse().ok()?), rest))
    }
}

fn items(value: &RawValue) -> Vec<&RawValue> {
    serde_json::from_str(value.get()).unwrap_or_default()
}

fn child<'a>(value: &'a RawValue, step: &Step) -> Option<&'a RawValue> {
    let index = match step {
        Step::Key(key) if value.get().starts_with('{') => {
            return serde_json::from_str::<BTreeMap<String, &RawValue>>(value.get())
                .ok()?
                .remove(key);
        }
        Step::Key(key) => key.parse().ok()?,
        Step::Index(index) => *index,
    };
    let items = items(value);
    let from_start = if index < 0 { index + items.len() as i64 } else { index };
    items.get(usize::try_from(from_start).ok()?).copied()
}

/// Returns the value at each row's path. The outer `None` is for a null argument, and the inner
/// for a path that leads nowhere.
fn found<'a>(call: &Call<'a>) -> Result<Vec<Option<Option<&'a RawValue>>>> {
    let mut last = None;
    let mut find = |(text, path): (&'a str, &'a str)| {
        let root: &RawValue = serde_json::from_str(text).map_err(|cause| {
            query_error(format!("{} is not JSON: {cause}", quote(text)))
                .help("keep the rows for which json_valid is true")
        })?;
        Ok(compiled(&mut last, path, steps)?.iter().try_fold(root, child))
    };
    let mut paths = (call.arguments.len() > 1).then(|| call.texts(1).iter());
    let mut path = || paths.as_mut().map_or(Some("$"), |paths| paths.next().flatten());
    call.texts(0).iter().map(|text| text.zip(path()).map(&mut find).transpose()).collect()
}

fn without_spaces(value: &RawValue) -> String {
    let mut is_quoted = false;
    let mut is_escaped = false;
    let is_kept = |character: &char| {
        is_quoted ^= *character == '"' && !is_escaped;
        is_escaped = *character == '\\' && !is_escaped;
        is_quoted || !character.is_ascii_whitespace()
    };
    value.get().chars().filter(is_kept).collect()
}

fn as_text(value: &RawValue) -> Option<String> {
    serde_json::from_str(value.get()).unwrap_or_else(|_| Some(without_spaces(value)))
}

fn type_name(value: &RawValue) -> &'static str {
    match value.get().as_bytes()[0] {
        b'{' => "OBJECT",
        b'[' => "ARRAY",
        b'"' => "VARCHAR",
        b't' | b'f' => "BOOLEAN",
        b'n' => "NULL",
        _ if value.get().parse::<u64>().is_ok() => "UBIGINT",
        _ if value.get().parse::<i64>().is_ok() => "BIGINT",
        _ => "DOUBLE",
    }
}

fn keys(values: Vec<Option<Option<&RawValue>>>) -> ArrayRef {
    let mut lists = ListBuilder::new(StringBuilder::new());
    for value in values {
        lists.append_option(value.flatten().map(|value| {
            let object: serde_json::Map<_, _> =
                serde_json::from_str(value.get()).unwrap_or_default();
            object.into_iter().map(|(key, _)| Some(key))
        }));
    }
    Arc::new(lists.finish())
}

/// A function of the values at a path, which may be left out or be an array's index.
fn at_path(
    name: &str,
    returns: DataType,
    result: fn(Vec<Option<Option<&RawValue>>>) -> ArrayRef,
) -> Native {
    let types = move |given: &[DataType], _: Literals<'_>| {
        let fits = match given {
            [text] => takes_text(text),
            [text, path] => takes_text(text) && (takes_text(path) || path.is_integer()),
            _ => false,
        };
        fits.then(|| (vec![DataType::Utf8; given.len()], returns.clone()))
    };
    Native::new(name, "JSON text and a path", types, move |call| Ok(result(found(&call)?)))
}

pub fn functions() -> Vec<ScalarUDF> {
    use DataType::{Boolean, Int64, Utf8};
    all([
        at_path("json_extract", Utf8, |values| {
            Arc::new(StringArray::from_iter(
                values.into_iter().map(|value| value?.map(without_spaces)),
            ))
        }),
        at_path("json_extract_string", Utf8, |values| {
            Arc::new(StringArray::from_iter(values.into_iter().map(|value| as_text(value??))))
        }),
        at_path("json_exists", Boolean, |values| {
            Arc::new(BooleanArray::from_iter(
                values.into_iter().map(|value| Some(value?.is_some())),
            ))
        }),
        at_path("json_type", Utf8, |values| {
            Arc::new(StringArray::from_iter(values.into_iter().map(|value| value?.map(type_name))))
        }),
        at_path("json_array_length", Int64, |values| {
            Arc::new(Int64Array::from_iter(
                values.into_iter().map(|value| Some(items(value??).len() as i64)),
            ))
        }),
        at_path("json_keys", DataType::new_list(Utf8, true), keys),
        Native::new("json_valid", "text", takes(&[Utf8], 1, Boolean), |call| {
            let is_valid = |text| serde_json::from_str::<&RawValue>(text).is_ok();
            Ok(Arc::new(BooleanArray::from_iter(
                call.texts(0).iter().map(|text| text.map(is_valid)),
            )))
        }),
    ])
}
