//! Functions on JSON, which is held as text. Numbers keep the digits that they were written with.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Int64Array, ListArray, ListBuilder, StringArray, StringBuilder,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field};
use datafusion_expr::ScalarUDF;
use indexmap::IndexMap;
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
    /// Every value of an object.
    AllKeys,
    /// Every item of an array.
    AllItems,
}

fn bad_path(path: &str) -> Error {
    query_error(format!("{} is not a JSON path", quote(path)))
        .help("write a key, or a path such as '$.a.b[0]', '$.a[*].b' or '/a/b/0'")
}

/// Parses a key, a JSON Pointer, or a JSONPath.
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
        match key {
            "" | "**" => None,
            "*" => Some((Step::AllKeys, rest)),
            _ => Some((Step::Key(key.into()), rest)),
        }
    } else if let Some(rest) = path.strip_prefix("[*]") {
        Some((Step::AllItems, rest))
    } else {
        let (index, rest) = path.strip_prefix('[')?.split_once(']')?;
        Some((Step::Index(index.trim_start_matches('#').parse().ok()?), rest))
    }
}

/// Whether a path can lead to many values.
fn has_wildcard(steps: &[Step]) -> bool {
    steps.iter().any(|step| matches!(step, Step::AllKeys | Step::AllItems))
}

/// An object's keys and values, in the order in which they were written.
fn entries(value: &RawValue) -> IndexMap<String, &RawValue> {
    serde_json::from_str(value.get()).unwrap_or_default()
}

fn items(value: &RawValue) -> Vec<&RawValue> {
    serde_json::from_str(value.get()).unwrap_or_default()
}

fn child<'a>(value: &'a RawValue, step: &Step) -> Option<&'a RawValue> {
    let index = match step {
        Step::Key(key) if value.get().starts_with('{') => return entries(value).swap_remove(key),
        Step::Key(key) => key.parse().ok()?,
        Step::Index(index) => *index,
        Step::AllKeys | Step::AllItems => return None,
    };
    let items = items(value);
    let from_start = if index < 0 { index + items.len() as i64 } else { index };
    items.get(usize::try_from(from_start).ok()?).copied()
}

/// The values that a path leads to, in the document's order.
fn descendants<'a>(root: &'a RawValue, steps: &[Step]) -> Vec<&'a RawValue> {
    let children = |value, step: &Step| match step {
        Step::AllKeys => entries(value).into_values().collect(),
        Step::AllItems => items(value),
        _ => Vec::from_iter(child(value, step)),
    };
    steps.iter().fold(vec![root], |values, step| {
        values.into_iter().flat_map(|value| children(value, step)).collect()
    })
}

/// Follows each row's path from the root of its document. A null argument gives `None`.
fn follow<'a, T>(
    call: &Call<'a>,
    find: impl Fn(&'a RawValue, &[Step]) -> Result<T>,
) -> Result<Vec<Option<T>>> {
    let mut last = None;
    let mut find = |(text, path): (&'a str, &'a str)| {
        let root: &RawValue = serde_json::from_str(text).map_err(|cause| {
            query_error(format!("{} is not JSON: {cause}", quote(text)))
                .help("keep the rows for which json_valid is true")
        })?;
        find(root, compiled(&mut last, path, steps)?)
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

/// The value at a row's path. The outer `None` is for a null argument, and the inner for a path that
/// leads nowhere.
type Found<'a> = Option<Option<&'a RawValue>>;

fn keys(values: Vec<Found<'_>>) -> ArrayRef {
    let mut lists = ListBuilder::new(StringBuilder::new());
    for value in values {
        lists.append_option(value.flatten().map(|value| entries(value).into_keys().map(Some)));
    }
    Arc::new(lists.finish())
}

/// Returns the list of each row's results, for a path with a wildcard.
fn of_each(call: &Call<'_>, result: fn(Vec<Found<'_>>) -> ArrayRef) -> Result<ArrayRef> {
    let rows = follow(call, |root, steps| Ok(descendants(root, steps)))?;
    let offsets =
        OffsetBuffer::from_lengths(rows.iter().map(|row| row.as_ref().map_or(0, Vec::len)));
    let valid = rows.iter().map(Option::is_some).collect();
    let items =
        result(rows.into_iter().flatten().flatten().map(|value| Some(Some(value))).collect());
    let field = Field::new_list_field(items.data_type().clone(), true);
    Ok(Arc::new(ListArray::try_new(field.into(), offsets, items, Some(valid))?))
}

fn name_for_wildcard(name: &str) -> String {
    format!("{name} of each")
}

/// If `path` has a wildcard, returns the name of the function that gives a list in place of the one
/// called `name`. There is such a function only if `name` takes a path.
pub fn for_wildcard(name: &str, path: &str) -> Option<String> {
    let is_wild = name.starts_with("json_") && has_wildcard(&steps(path).ok()?);
    is_wild.then(|| name_for_wildcard(name))
}

/// Makes a function of the value at a path, which may be left out or be an array's index. With it
/// comes its twin [for a wildcard](for_wildcard).
fn at_path(name: &str, returns: DataType, result: fn(Vec<Found<'_>>) -> ArrayRef) -> [Native; 2] {
    const USAGE: &str = "JSON text and a path";
    let types = |returns: DataType| {
        move |given: &[DataType], _: Literals<'_>| {
            let fits = match given {
                [text] => takes_text(text),
                [text, path] => takes_text(text) && (takes_text(path) || path.is_integer()),
                _ => false,
            };
            fits.then(|| (vec![DataType::Utf8; given.len()], returns.clone()))
        }
    };
    let of_one = Native::new(name, USAGE, types(returns.clone()), move |call| {
        let values = follow(&call, |root, steps| {
            if has_wildcard(steps) {
                return Err(query_error("a JSON path with a wildcard cannot be computed")
                    .help("write the whole path in quotes"));
            }
            Ok(steps.iter().try_fold(root, child))
        });
        Ok(result(values?))
    });
    let lists = types(DataType::new_list(returns, true));
    [
        of_one,
        Native::new(&name_for_wildcard(name), USAGE, lists, move |call| of_each(&call, result)),
    ]
}

fn extracted(values: Vec<Found<'_>>) -> ArrayRef {
    Arc::new(StringArray::from_iter(values.into_iter().map(|value| value?.map(without_spaces))))
}

pub fn functions() -> Vec<ScalarUDF> {
    use DataType::{Boolean, Int64, Utf8};
    let of_paths = [
        at_path("json_extract", Utf8, extracted),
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
    ];
    let of_documents = [
        Native::new("json", "text", takes(&[Utf8], 1, Utf8), |call| {
            Ok(extracted(follow(&call, |root, _| Ok(Some(root)))?))
        }),
        Native::new("json_valid", "text", takes(&[Utf8], 1, Boolean), |call| {
            let is_valid = |text| serde_json::from_str::<&RawValue>(text).is_ok();
            Ok(Arc::new(BooleanArray::from_iter(
                call.texts(0).iter().map(|text| text.map(is_valid)),
            )))
        }),
    ];
    all(of_paths.into_iter().flatten().chain(of_documents))
}
