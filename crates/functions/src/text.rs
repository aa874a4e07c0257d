//! The functions of text in which DataFusion's meaning is not DuckDB's, or that it cannot cancel.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, Int32Array, Int64Array, ListBuilder, StringArray, StringBuilder,
};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion_expr::ScalarUDF;
use thence_error::{Result, query_error};
use thence_runtime::cancellation::check_cancelled;

use crate::native::{Call, Literals, Native, all, takes, takes_text};
use crate::types;

/// Returns the characters from `start` up to `end`, counted from 0.
fn characters(text: &str, start: usize, end: usize) -> &str {
    if text.is_ascii() {
        return &text[start.min(text.len())..end.min(text.len())];
    }
    let byte = |position| text.char_indices().nth(position).map_or(text.len(), |(byte, _)| byte);
    &text[byte(start)..byte(end)]
}

/// A negative start counts from the end, and a negative length takes what is before the start.
fn substring(text: &str, start: i64, length: Option<i64>) -> &str {
    let start =
        if start < 0 { start.saturating_add(text.chars().count() as i64) } else { start - 1 };
    let other = length.map_or(i64::MAX, |length| start.saturating_add(length));
    characters(text, start.min(other).max(0) as usize, start.max(other).max(0) as usize)
}

fn substr(call: Call<'_>) -> Result<ArrayRef> {
    let mut lengths = (call.arguments.len() > 2).then(|| call.integers(2).iter());
    let parts = call.texts(0).iter().zip(call.integers(1)).map(|(text, start)| {
        let length = match &mut lengths {
            Some(lengths) => Some(lengths.next().flatten()?),
            None => None,
        };
        Some(substring(text?, start?, length))
    });
    Ok(Arc::new(parts.collect::<StringArray>()))
}

/// The name of the function behind `text[from:to]`.
pub const TEXT_SLICE: &str = "text slice";

/// Both ends are included and count from 1, or if they are negative back from the last character.
fn slice(call: Call<'_>) -> Result<ArrayRef> {
    let parts = call.texts(0).iter().zip(call.integers(1)).zip(call.integers(2));
    let parts = parts.map(|((text, from), to)| {
        let length = text?.chars().count() as i64;
        let [from, to] =
            [from?, to?].map(|end| if end < 0 { end.saturating_add(length + 1) } else { end });
        let start = from.max(1) - 1;
        Some(characters(text?, start as usize, to.max(start) as usize))
    });
    Ok(Arc::new(parts.collect::<StringArray>()))
}

/// Makes `lpad` or `rpad`, according to `name`.
fn pad(name: &'static str) -> Native {
    let padded = move |((text, width), filler): ((&str, i64), &str)| {
        let kept = characters(text, 0, width.max(0) as usize);
        let missing = width.max(0) as usize - kept.chars().count();
        if missing > 0 && filler.is_empty() {
            return Err(query_error("there is nothing to pad with"));
        }
        let filler: String = filler.chars().cycle().take(missing).collect();
        Ok(if name == "lpad" { [&filler, kept].concat() } else { [kept, &filler].concat() })
    };
    let types = takes(&[DataType::Utf8, DataType::Int64, DataType::Utf8], 2, DataType::Utf8);
    // Numbers are often padded with zeros.
    let types = move |given: &[DataType], literals: Literals<'_>| match given {
        [number, rest @ ..] if number.is_integer() => {
            types(&[&[DataType::Utf8], rest].concat(), literals)
        }
        _ => types(given, literals),
    };
    Native::new(name, "text, a width and perhaps what to pad with", types, move |call| {
        let mut fillers = (call.arguments.len() > 2).then(|| call.texts(2).iter());
        let mut filler = || fillers.as_mut().map_or(Some(" "), |fillers| fillers.next().flatten());
        let rows = call.texts(0).iter().zip(call.integers(1));
        let texts = rows.map(|(text, width)| text.zip(width).zip(filler()).map(padded).transpose());
        Ok(Arc::new(texts.collect::<Result<StringArray>>()?))
    })
}

/// An empty separator stands between every two characters.
fn split<'t>(text: &'t str, separator: &'t str) -> Box<dyn Iterator<Item = &'t str> + 't> {
    if separator.is_empty() {
        Box::new(text.split_inclusive(|_| true))
    } else {
        Box::new(text.split(separator))
    }
}

fn split_part(call: Call<'_>) -> Result<ArrayRef> {
    let rows = call.texts(0).iter().zip(call.texts(1)).zip(call.integers(2));
    let parts = rows.map(|((text, separator), position)| {
        let text = text?;
        let separator = separator?;
        let position = position?;
        let index = if position < 0 {
            position + split(text, separator).count() as i64
        } else {
            position - 1
        };
        Some(
            usize::try_from(index)
                .ok()
                .and_then(|index| split(text, separator).nth(index))
                .unwrap_or(""),
        )
    });
    Ok(Arc::new(parts.collect::<StringArray>()))
}

fn string_to_array(call: Call<'_>) -> Result<ArrayRef> {
    let mut lists = ListBuilder::new(StringBuilder::new());
    for (text, separator) in call.texts(0).iter().zip(call.texts(1)) {
        match (text, separator) {
            (Some(text), Some(separator)) => lists.append_value(split(text, separator).map(Some)),
            (text, _) => lists.append_option(text.map(|text| [Some(text)])),
        }
    }
    Ok(Arc::new(lists.finish()))
}

/// Makes a function that counts the characters of a text, or the items of a list.
fn length(name: &str) -> Native {
    let types = |given: &[DataType], _: Literals<'_>| {
        match given {
            [
                DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _),
            ] => Some(DataType::List(item.clone())),
            [text] => takes_text(text).then_some(DataType::Utf8),
            _ => None,
        }
        .map(|argument_type| (vec![argument_type], DataType::Int64))
    };
    Native::new(name, "text or a list", types, |call| {
        Ok(match call.arguments[0].as_string_opt::<i32>() {
            Some(texts) => Arc::new(
                texts.iter().map(|text| Some(text?.chars().count() as i64)).collect::<Int64Array>(),
            ),
            None => cast(
                &arrow::compute::kernels::length::length(&call.arguments[0])?,
                &DataType::Int64,
            )?,
        })
    })
}

/// Returns the Levenshtein distance. It can be cancelled, since the cost is the product of the two
/// lengths, and one pair of values can take hours.
fn edit_distance(from: &str, to: &str, costs: &mut Vec<i32>) -> Result<i32> {
    costs.clear();
    costs.extend(0..=to.chars().count() as i32);
    for old in from.chars() {
        check_cancelled()?;
        let mut diagonal = costs[0];
        costs[0] += 1;
        let mut left = costs[0];
        for (cost, new) in costs[1..].iter_mut().zip(to.chars()) {
            left = (diagonal + i32::from(old != new)).min(left.min(*cost) + 1);
            diagonal = std::mem::replace(cost, left);
        }
    }
    Ok(costs[costs.len() - 1])
}

fn levenshtein(call: Call<'_>) -> Result<ArrayRef> {
    let mut costs = Vec::new();
    let pairs = call.texts(0).iter().zip(call.texts(1));
    let distances = pairs.map(|(from, to)| {
        from.zip(to).map(|(from, to)| edit_distance(from, to, &mut costs)).transpose()
    });
    Ok(Arc::new(distances.collect::<Result<Int32Array>>()?))
}

pub fn functions() -> Vec<ScalarUDF> {
    use DataType::{Int64, Utf8};
    let bytes = Native::new(
        "octet_length",
        "text or a blob",
        |given, _| {
            matches!(given, [blob] if blob.is_binary())
                .then(|| (vec![DataType::Binary], DataType::Int32))
        },
        |call| Ok(arrow::compute::kernels::length::length(&call.arguments[0])?),
    );
    let type_name = Native::new(
        "typeof",
        "one value",
        |given, _| (given.len() == 1).then(|| (given.to_vec(), Utf8)),
        |call| {
            Ok(Arc::new(StringArray::new_repeated(
                types::name(call.arguments[0].data_type()),
                call.rows,
            )))
        },
    );
    all([
        Native::new(
            "substr",
            "text, a start and perhaps a length",
            takes(&[Utf8, Int64, Int64], 2, Utf8),
            substr,
        ),
        Native::new(
            "levenshtein",
            "two texts",
            takes(&[Utf8, Utf8], 2, DataType::Int32),
            levenshtein,
        ),
        Native::new(
            TEXT_SLICE,
            "text and two whole numbers",
            takes(&[Utf8, Int64, Int64], 3, Utf8),
            slice,
        ),
        pad("lpad"),
        pad("rpad"),
        Native::new(
            "split_part",
            "text, a separator and a place",
            takes(&[Utf8, Utf8, Int64], 3, Utf8),
            split_part,
        ),
        Native::new(
            "string_to_array",
            "text and a separator",
            takes(&[Utf8, Utf8], 2, DataType::new_list(Utf8, true)),
            string_to_array,
        )
        .or(datafusion_functions_nested::string::string_to_array_udf()),
        length("length"),
        length("len"),
        length("character_length").or(datafusion_functions::unicode::character_length()),
        bytes.or(datafusion_functions::string::octet_length()),
        type_name,
    ])
}
