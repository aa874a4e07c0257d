//! Spells the Arrow types in DataFusion's messages by their SQL names.

use std::sync::LazyLock;

use arrow::datatypes::DataType;
use regex::Regex;

use crate::types;

/// Matches the first word of a type, or else a quoted value or a dotted name, which are the user's.
static START: LazyLock<Regex> = LazyLock::new(|| {
    let simple = r"U?Int(?:8|16|32|64)|Float(?:16|32|64)|Date(?:32|64)|(?:Large)?(?:Utf8|Binary)(?:View)?|String|Boolean|Null";
    let compound = r"Decimal\d+|Time(?:32|64|stamp)|Duration|Interval|(?:Large|FixedSize)?List(?:View)?|FixedSizeBinary|Struct|Map|Dictionary";
    let pattern =
        format!(r#"\B'[^']*'|"[^"]*"|\.\w+|\b(?:(?<compound>{compound})\(|(?<simple>{simple})\b)"#);
    Regex::new(&pattern).expect("the pattern is valid")
});

/// Respells each type in a message, whose literals have been [tidied](super::tidy) already.
pub(super) fn respell_types(message: &str) -> String {
    let mut respelled = String::new();
    let mut copied = 0;
    let mut searched = 0;
    while let Some(found) = START.captures_at(message, searched) {
        searched = found.get_match().end();
        let Some(word) = found.name("compound").or(found.name("simple")) else { continue };
        if found.name("compound").is_some() {
            searched = word.end() + bracketed_length(&message[word.end()..]);
        }
        respelled += &message[copied..word.start()];
        respelled += &sql_name(word.as_str(), &message[word.start()..searched]);
        copied = searched;
    }
    respelled + &message[copied..]
}

/// The length of the parentheses that `text` begins with, and of all between them.
fn bracketed_length(text: &str) -> usize {
    let mut depth = 0;
    let closes_first = |byte: u8| {
        depth += i32::from(byte == b'(') - i32::from(byte == b')');
        depth == 0
    };
    text.bytes().position(closes_first).map_or(text.len(), |last| last + 1)
}

/// Names the type whose whole text is `written`, and whose first word is `word`.
fn sql_name(word: &str, written: &str) -> String {
    match (written.parse::<DataType>(), word) {
        (Ok(data_type), _) => types::name(&data_type),
        // DataFusion also has debug forms, and names of its own, which Arrow does not parse.
        (_, "String") => "VARCHAR".to_owned(),
        (_, "Duration") => "INTERVAL".to_owned(),
        (_, "Time32" | "Time64") => "TIME".to_owned(),
        (_, list) if list.contains("List") => {
            let inside = &written[word.len()..];
            let item = START.captures_iter(inside).find_map(|found| {
                let word = found.name("compound").or(found.name("simple"))?;
                let rest = &inside[word.end()..];
                let end =
                    word.end() + if rest.starts_with('(') { bracketed_length(rest) } else { 0 };
                Some(sql_name(word.as_str(), &inside[word.start()..end]))
            });
            item.map_or("LIST".to_owned(), |item| item + "[]")
        }
        _ => word.trim_end_matches(|letter: char| letter.is_ascii_digit()).to_uppercase(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn types_are_respelled_and_the_users_words_are_not() {
        let cases = [
            (r#"got Timestamp(µs, "UTC") and Int64"#, "got TIMESTAMP WITH TIME ZONE and BIGINT"),
            ("List(Field { data_type: Int64, nullable: true }).", "BIGINT[]."),
            ("List(List(String)) isn't Utf8", "VARCHAR[][] isn't VARCHAR"),
            (
                r#"'Int64', "Utf8" and t.Date32 as Date32"#,
                r#"'Int64', "Utf8" and t.Date32 as DATE"#,
            ),
        ];
        for (theirs, ours) in cases {
            assert_eq!(respell_types(theirs), ours);
        }
    }
}
