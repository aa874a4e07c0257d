//! Casts from text. Each gives a null for a text that it cannot read.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BooleanArray, ListBuilder, StringArray, StringBuilder,
};
use arrow::compute::is_not_null;
use arrow::compute::kernels::zip::zip;
use arrow::datatypes::{DataType, Float64Type, TimeUnit};
use thence_error::Result;
use thence_files::text::{Form, parse_time, present, trim};
use thence_kernels::Disambiguation;
use thence_kernels::calendar::DAY;

use crate::arrays::{Conversion, or_null};
use crate::clocks::in_type;
use crate::types::{is_calendar, zone_of};

pub fn conversion(to: &DataType) -> Option<Conversion> {
    Some(match to {
        DataType::Interval(_) => text_to_interval,
        DataType::Time32(_) | DataType::Time64(_) => text_to_time_of_day,
        DataType::Binary | DataType::LargeBinary => text_to_blob,
        _ if is_calendar(to) => text_to_time,
        _ if to.is_numeric() => text_to_number,
        _ => return None,
    })
}

fn text_to_time(texts: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let texts = or_null(texts, &DataType::Utf8)?;
    let zone = zone_of(to);
    let ends = match to {
        DataType::Timestamp(TimeUnit::Nanosecond, _) => ["1677-09-23", "2262-04-10"],
        _ => ["0001-01-01", "9999-12-31"],
    };
    let read = |text: &str| {
        // No time is infinite, so the first and the last day stand in.
        let end = ["-infinity", "infinity"].iter().position(|word| text.eq_ignore_ascii_case(word));
        let text = end.map_or(text, |end| ends[end]);
        let moment =
            parse_time(present(text)?, None).ok().filter(|moment| moment.form != Form::Period)?;
        Some(match zone {
            _ if *to == DataType::Date32 => i128::from(moment.days) * i128::from(DAY),
            Some(zone) if moment.form != Form::Instant => {
                zone.to_instant(moment.since_epoch(), Disambiguation::Later)
            }
            _ => moment.since_epoch(),
        })
    };
    in_type(texts.as_string::<i32>().iter().map(|text| text.and_then(read)), to)
}

/// Rewrites any `01:30:00` in an interval's text as words, which is all that Arrow reads. A bare
/// number is seconds.
pub fn in_words(text: &str) -> String {
    if text.trim().parse::<f64>().is_ok() {
        return format!("{} seconds", text.trim());
    }
    let word = |word: &str| {
        let sign = if word.starts_with('-') { "-" } else { "" };
        let parts =
            word.trim_start_matches(['-', '+']).splitn(3, ':').zip(["hours", "minutes", "seconds"]);
        if word.contains(':') {
            parts.map(|(count, unit)| format!("{sign}{count} {unit}")).collect::<Vec<_>>().join(" ")
        } else {
            word.to_owned()
        }
    };
    text.split_whitespace().map(word).collect::<Vec<_>>().join(" ")
}

fn text_to_interval(texts: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let texts = or_null(texts, &DataType::Utf8)?;
    or_null(
        &texts.as_string::<i32>().iter().map(|text| text.map(in_words)).collect::<StringArray>(),
        to,
    )
}

fn text_to_number(texts: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let quick = or_null(texts, to)?;
    if quick.null_count() == texts.null_count() && !to.is_decimal() {
        return Ok(quick);
    }
    let texts = or_null(texts, &DataType::Utf8)?;
    let plain =
        |text| if to.is_decimal() { without_exponent(trim(text)) } else { trim(text).to_owned() };
    let trimmed: StringArray =
        texts.as_string::<i32>().iter().map(|text| text.map(plain)).collect();
    let exact = or_null(&trimmed, to)?;
    if !to.is_integer() {
        return Ok(exact);
    }
    // Past 2^53 a float would change the digits.
    let floats = or_null(&trimmed, &DataType::Float64)?;
    let floats = floats
        .as_primitive::<Float64Type>()
        .unary_opt::<_, Float64Type>(|x| (x.abs() < 9e15).then(|| x.round()));
    let is_exact: BooleanArray = is_not_null(&exact)?;
    Ok(zip(&is_exact, &exact, &or_null(&floats, to)?)?)
}

/// Rewrites `1.5e-3` as `0.0015`, with every digit. Any other text stays as it is.
pub fn without_exponent(text: &str) -> String {
    let parts = text
        .split_once(['e', 'E'])
        .and_then(|(number, exponent)| Some((number, exponent.parse::<i8>().ok()?)));
    let Some((number, exponent)) = parts.filter(|_| text.parse::<f64>().is_ok()) else {
        return text.to_owned();
    };
    let unsigned = number.trim_start_matches(['-', '+']);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let digits = [whole, fraction].concat();
    let point = whole.len() as isize + isize::from(exponent);
    let sign = if number.starts_with('-') { "-" } else { "" };
    match usize::try_from(point) {
        Ok(point) if point >= digits.len() => format!("{sign}{digits:0<point$}"),
        Ok(point @ 1..) => format!("{sign}{}.{}", &digits[..point], &digits[point..]),
        _ => format!("{sign}0.{}{digits}", "0".repeat(point.unsigned_abs())),
    }
}

/// Parses times of day. A date may come first, and is dropped. Arrow by itself would read a bare
/// number as a count of ticks.
fn text_to_time_of_day(texts: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    fn clock(text: &str) -> Option<&str> {
        if parse_time(trim(text), None).is_ok_and(|moment| moment.form == Form::Date) {
            return Some("00:00");
        }
        let before = text[..text.find(':')?].rfind([' ', 'T']);
        Some(trim(&text[before.map_or(0, |offset| offset + 1)..]))
    }
    let texts = or_null(texts, &DataType::Utf8)?;
    or_null(&texts.as_string::<i32>().iter().map(|text| clock(text?)).collect::<StringArray>(), to)
}

/// Parses blobs. `\x00ff` is PostgreSQL's spelling of two bytes, and `\x00\xff` is DuckDB's.
fn text_to_blob(texts: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    fn byte(digits: &[u8]) -> Option<u8> {
        let [high, low] = digits else { return None };
        Some((char::from(*high).to_digit(16)? * 16 + char::from(*low).to_digit(16)?) as u8)
    }
    let bytes = |text: &str| {
        let hexadecimal = text
            .strip_prefix("\\x")
            .and_then(|digits| digits.as_bytes().chunks(2).map(byte).collect());
        hexadecimal.or_else(|| {
            let mut pieces = text.split("\\x").map(str::as_bytes);
            let mut bytes = pieces.next()?.to_vec();
            for piece in pieces {
                bytes.push(byte(piece.get(..2)?)?);
                bytes.extend(&piece[2..]);
            }
            Some(bytes)
        })
    };
    let texts = or_null(texts, &DataType::Utf8)?;
    or_null(&texts.as_string::<i32>().iter().map(|text| bytes(text?)).collect::<BinaryArray>(), to)
}

/// The items of `[a, 'b, c', NULL]`, or of the same in braces, as PostgreSQL writes it.
fn items(text: &str) -> Option<Vec<Option<String>>> {
    let inside = |open, close| text.trim().strip_prefix(open)?.strip_suffix(close);
    let mut rest = inside('[', ']').or_else(|| inside('{', '}'))?.trim_start();
    let mut items = Vec::new();
    while !rest.is_empty() {
        let mut depth = 0;
        let mut quote = None;
        let mut is_escaped = false;
        let is_end = |&(offset, character): &(usize, char)| {
            let begins = offset == 0 || depth > 0;
            match (character, quote) {
                _ if std::mem::take(&mut is_escaped) => {}
                ('\\', Some(_)) => is_escaped = true,
                (_, Some(open)) => quote = Some(open).filter(|&open| open != character),
                ('\'' | '"', _) if begins => quote = Some(character),
                ('[' | '{', _) => depth += 1,
                (']' | '}', _) => depth -= 1,
                (',', _) => return depth == 0,
                _ => {}
            }
            false
        };
        let end = rest.char_indices().find(is_end).map_or(rest.len(), |(offset, _)| offset);
        if depth != 0 || quote.is_some() {
            return None;
        }
        items.push(unquoted(rest[..end].trim_end()));
        rest = rest[end..].strip_prefix(',').unwrap_or_default().trim_start();
    }
    Some(items)
}

fn unquoted(item: &str) -> Option<String> {
    let Some(inside) =
        ['\'', '"'].iter().find_map(|&quote| item.strip_prefix(quote)?.strip_suffix(quote))
    else {
        return (!item.eq_ignore_ascii_case("null")).then(|| item.to_owned());
    };
    let mut characters = inside.chars();
    let next = || {
        characters
            .next()
            .map(|first| if first == '\\' { characters.next().unwrap_or(first) } else { first })
    };
    Some(std::iter::from_fn(next).collect())
}

/// Parses each text as a list, whose items are left as text.
pub fn lists(texts: &ArrayRef) -> Result<ArrayRef> {
    let texts = or_null(texts, &DataType::Utf8)?;
    let mut lists = ListBuilder::new(StringBuilder::new());
    texts.as_string::<i32>().iter().for_each(|text| lists.append_option(text.and_then(items)));
    Ok(Arc::new(lists.finish()))
}
