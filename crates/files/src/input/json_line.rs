//! One line of JSON Lines, cut into keys and unparsed values.

use std::borrow::Cow;
use std::fmt;

use memchr::memchr;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use thence_error::{Error, ErrorCode, ErrorKind};

pub(super) fn not_an_object(line: &str, cause: &serde_json::Error) -> Error {
    let text = cause.to_string();
    let reason = text.split(" at line ").next().unwrap_or_default();
    let message =
        format!("cannot read the line as a JSON object: {reason} at character {}", cause.column());
    Error::new(ErrorKind::Malformed, message).coded(ErrorCode::InvalidValue).help(
        match line.as_bytes() {
            [b'[', ..] => {
                "this is a JSON array; put each object on a line of its own, as jq -c '.[]' does"
            }
            _ => "JSON Lines has one whole object on each line, and nothing else",
        },
    )
}

/// The bytes of a JSON text that stand outside its strings, with their offsets.
fn outside_strings(json: &str) -> impl Iterator<Item = (usize, u8)> {
    let mut inside = false;
    let mut escaped = false;
    json.bytes().enumerate().filter(move |&(_, byte)| {
        inside ^= byte == b'"' && !escaped;
        escaped = inside && byte == b'\\' && !escaped;
        !inside
    })
}

pub(super) fn depth(json: &str) -> usize {
    let levels = outside_strings(json).scan(0, |level, (_, byte)| {
        *level = *level + usize::from(b"[{".contains(&byte)) - usize::from(b"]}".contains(&byte));
        Some(*level)
    });
    levels.max().unwrap_or(0)
}

/// Replaces the `NaN` and `Infinity` that Python writes, and JSON lacks, by `null` and `1e999`.
pub(super) fn mend_python_floats(line: &str) -> String {
    let mut mended = String::new();
    let mut copied = 0;
    for (at, _) in outside_strings(line).filter(|(_, byte)| b"NI".contains(byte)) {
        for (word, json) in [("NaN", "null"), ("Infinity", "1e999")] {
            if at >= copied && line[at..].starts_with(word) {
                mended.extend([&line[copied..at], json]);
                copied = at + word.len();
            }
        }
    }
    mended + &line[copied..]
}

/// Fails at an escape for half of a UTF-16 pair, which is no character. Cutting a line into keys
/// and values does not look inside its strings.
pub(super) fn check_surrogates(line: &str) -> Result<(), Error> {
    let unit = |at: usize| u16::from_str_radix(line.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
    let mut from = 0;
    while let Some(distance) = line.as_bytes().get(from..).and_then(|rest| memchr(b'\\', rest)) {
        let at = from + distance;
        from = match (unit(at), unit(at + 6)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => at + 12,
            (Some(0xd800..0xe000), _) => {
                let message = format!("{} is half of a surrogate pair", &line[at..at + 6]);
                return Err(Error::new(ErrorKind::Malformed, message)
                    .help("the string was cut in the middle of a character; remove the escape"));
            }
            _ => at + 2,
        };
    }
    Ok(())
}

/// A string that borrows from the line unless it has escapes.
#[derive(serde::Deserialize)]
pub(super) struct JsonKey<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// An object's keys, with their values still unparsed.
pub(super) struct JsonObject<'a>(pub Vec<(JsonKey<'a>, &'a RawValue)>);

impl<'de> Deserialize<'de> for JsonObject<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(JsonObject(Vec::with_capacity(16)))
    }
}

impl<'de> Visitor<'de> for JsonObject<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}
