//! Patterns: taking and replacing what matches a regular expression, and the escapes of `LIKE`.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, ListBuilder, StringArray, StringBuilder};
use arrow::datatypes::DataType;
use datafusion_expr::ScalarUDF;
use regex::{Regex, RegexBuilder};
use thence_error::{Result, query_error};
use thence_runtime::cancellation::check_cancelled;

use crate::native::{Call, Native, all, compiled, takes};

/// The longest text, in bytes, that is replaced without checking for cancellation. All its matches
/// are soon found, even if each search reads to its end.
const SHORT_TEXT: usize = 1 << 10;

fn regex(pattern: &str, flags: &str) -> Result<Regex> {
    let mut builder = RegexBuilder::new(&if flags.contains('l') {
        regex::escape(pattern)
    } else {
        pattern.to_owned()
    });
    for flag in flags.chars() {
        match flag {
            'c' | 'i' => builder.case_insensitive(flag == 'i'),
            's' => builder.dot_matches_new_line(true),
            'm' => builder.multi_line(true),
            'g' | 'l' => continue,
            _ => {
                return Err(query_error(format!("'{flag}' is not a flag of a pattern"))
                    .help("the flags are c, g, i, l, m and s"));
            }
        };
    }
    builder.build().map_err(|cause| query_error(cause.to_string()))
}

fn regexp_extract(call: Call<'_>) -> Result<ArrayRef> {
    let mut last = None;
    let mut extract = |((text, pattern), group): ((_, _), i64)| {
        let found = compiled(&mut last, pattern, |pattern| regex(pattern, ""))?.captures(text);
        Ok(found.and_then(|found| found.get(group as usize)).map_or("", |found| found.as_str()))
    };
    let rows = call.texts(0).iter().zip(call.texts(1)).zip(call.integers(2));
    let found = rows
        .map(|((text, pattern), group)| text.zip(pattern).zip(group).map(&mut extract).transpose());
    Ok(Arc::new(found.collect::<Result<StringArray>>()?))
}

type Cut = for<'t> fn(&Regex, &'t str, usize) -> Result<Vec<Option<&'t str>>>;

/// A function that cuts a text into pieces by a pattern, and perhaps a group's number.
fn pieces(name: &str, wanted: &'static [DataType], cut: Cut) -> Native {
    let returns = DataType::new_list(DataType::Utf8, true);
    Native::new(name, "text and a pattern", takes(wanted, 2, returns), move |call| {
        let mut last = None;
        let mut lists = ListBuilder::new(StringBuilder::new());
        let mut groups = (call.arguments.len() > 2).then(|| call.integers(2).iter());
        for (text, pattern) in call.texts(0).iter().zip(call.texts(1)) {
            let group = groups.as_mut().map_or(Some(0), |groups| groups.next().flatten());
            let pieces = text.zip(pattern).zip(group).map(|((text, pattern), group)| {
                cut(
                    compiled(&mut last, pattern, |pattern| regex(pattern, ""))?,
                    text,
                    group as usize,
                )
            });
            lists.append_option(pieces.transpose()?);
        }
        Ok(Arc::new(lists.finish()))
    })
}

fn all_matches<'t>(regex: &Regex, text: &'t str, group: usize) -> Result<Vec<Option<&'t str>>> {
    let part = |groups: regex::Captures<'t>| {
        check_cancelled().map(|()| groups.get(group).map(|found| found.as_str()))
    };
    regex.captures_iter(text).map(part).collect()
}

fn between_matches<'t>(regex: &Regex, text: &'t str, _: usize) -> Result<Vec<Option<&'t str>>> {
    regex.split(text).map(|piece| check_cancelled().map(|()| Some(piece))).collect()
}

/// The functions that give lists.
pub fn cutters() -> Vec<ScalarUDF> {
    use DataType::{Int64, Utf8};
    all([
        pieces("regexp_extract_all", &[Utf8, Utf8, Int64], all_matches),
        pieces("regexp_split_to_array", &[Utf8, Utf8], between_matches),
    ])
}

/// Translates a replacement in which `\1` is a group and `$` is itself into the regex crate's
/// syntax.
fn expansion(replacement: &str, regex: &Regex) -> Result<String> {
    let mut spelled = String::new();
    let mut characters = replacement.chars();
    while let Some(character) = characters.next() {
        match (character, (character == '\\').then(|| characters.next()).flatten()) {
            ('$', _) => spelled += "$$",
            (_, None | Some('\\')) => spelled.push(character),
            (_, Some(group))
                if group
                    .to_digit(10)
                    .is_some_and(|group| (group as usize) < regex.captures_len()) =>
            {
                spelled += &format!("${{{group}}}")
            }
            (_, Some(other)) => {
                return Err(query_error(format!("the pattern has no group \\{other}"))
                    .help("write \\\\ for a backslash"));
            }
        }
    }
    Ok(spelled)
}

fn replace_all<'t>(regex: &Regex, text: &'t str, expansion: &str) -> Result<Cow<'t, str>> {
    if text.len() <= SHORT_TEXT {
        return Ok(regex.replace_all(text, expansion));
    }
    let mut replaced = String::with_capacity(text.len());
    let mut copied = 0;
    for groups in regex.captures_iter(text) {
        check_cancelled()?;
        let whole = groups.get_match();
        replaced += &text[copied..whole.start()];
        groups.expand(expansion, &mut replaced);
        copied = whole.end();
    }
    Ok(Cow::Owned(replaced + &text[copied..]))
}

/// Counts matches, as DataFusion's function does, but can be cancelled between two of them.
fn regexp_count(call: Call<'_>) -> Result<ArrayRef> {
    let mut last = None;
    let mut count = |(text, pattern)| {
        let regex = compiled(&mut last, pattern, |pattern| regex(pattern, ""))?;
        regex.find_iter(text).try_fold(0, |count, _| check_cancelled().map(|()| count + 1))
    };
    let rows = call.texts(0).iter().zip(call.texts(1));
    let counts = rows.map(|(text, pattern)| text.zip(pattern).map(&mut count).transpose());
    Ok(Arc::new(counts.collect::<Result<Int64Array>>()?))
}

fn regexp_replace(call: Call<'_>) -> Result<ArrayRef> {
    let flags = if call.arguments.len() > 3 { call.word(3)? } else { Some("") };
    let mut last_pattern = None;
    let mut last_replacement = None;
    let mut replace = |(((text, pattern), replacement), flags): (((_, _), _), &str)| {
        let regex = compiled(&mut last_pattern, pattern, |pattern| regex(pattern, flags))?;
        let spelled = compiled(&mut last_replacement, (pattern, replacement), |_| {
            expansion(replacement, regex)
        })?;
        if flags.contains('g') {
            replace_all(regex, text, spelled)
        } else {
            Ok(regex.replace(text, spelled.as_str()))
        }
    };
    let rows = call.texts(0).iter().zip(call.texts(1)).zip(call.texts(2));
    let texts = rows.map(|((text, pattern), with)| {
        text.zip(pattern).zip(with).zip(flags).map(&mut replace).transpose()
    });
    Ok(Arc::new(texts.collect::<Result<StringArray>>()?))
}

/// The name of the function that rewrites a `LIKE` pattern and its escape character as a pattern
/// whose escape is the backslash.
pub const LIKE_PATTERN: &str = "like pattern";

fn like_pattern(call: Call<'_>) -> Result<ArrayRef> {
    let respelled = |(pattern, escape): (&str, &str)| {
        let mut spelled = String::new();
        let mut characters = pattern.chars();
        if escape.chars().count() > 1 {
            return Err(query_error("an ESCAPE is one character"));
        }
        while let Some(character) = characters.next() {
            if escape.contains(character) {
                spelled.extend([
                    '\\',
                    characters
                        .next()
                        .ok_or_else(|| query_error("the pattern ends with its ESCAPE"))?,
                ]);
            } else {
                spelled
                    .extend(std::iter::repeat_n(character, if character == '\\' { 2 } else { 1 }));
            }
        }
        Ok(spelled)
    };
    let rows = call.texts(0).iter().zip(call.texts(1));
    Ok(Arc::new(
        rows.map(|(pattern, escape)| pattern.zip(escape).map(respelled).transpose())
            .collect::<Result<StringArray>>()?,
    ))
}

pub fn functions() -> Vec<ScalarUDF> {
    use DataType::{Int64, Utf8};
    all([
        Native::new(LIKE_PATTERN, "text", takes(&[Utf8, Utf8], 2, Utf8), like_pattern),
        Native::new(
            "regexp_count",
            "text and a pattern",
            takes(&[Utf8, Utf8], 2, Int64),
            regexp_count,
        )
        .or(datafusion_functions::regex::regexp_count()),
        Native::new(
            "regexp_extract",
            "text, a pattern and perhaps a group's number",
            takes(&[Utf8, Utf8, Int64], 3, Utf8),
            regexp_extract,
        ),
        Native::new(
            "regexp_replace",
            "text, a pattern, a replacement and perhaps flags",
            takes(&[Utf8, Utf8, Utf8, Utf8], 3, Utf8),
            regexp_replace,
        )
        .with_constant(3),
    ])
}
