//! What cells of text mean: numbers and times as people spell them, and each column's type.

mod convert;
mod explanation;
mod misread;
mod number;
mod profile;
mod spoiled;
mod time;

pub use convert::{Cells, convert};
pub use explanation::quote;
pub use misread::Misread;
pub use number::{Decimal, Numeric, parse_integer, parse_number};
pub use profile::{Kind, Numbers, Profile, Times};
pub use time::{DateOrder, Form, Moment, parse_time, plain_date};

/// The conventions of one column. `None` means that a cell which depends on it is an error.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Spelling {
    pub date_order: Option<DateOrder>,
    pub decimal: Option<Decimal>,
}

/// Removes padding: white space, and the NULs that fixed-width exports leave.
#[inline]
pub fn trim(text: &str) -> &str {
    let is_bare = |byte: Option<&u8>| byte.is_some_and(u8::is_ascii_graphic);
    if is_bare(text.as_bytes().first()) && is_bare(text.as_bytes().last()) {
        return text;
    }
    text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\0' | '\u{feff}' | '\u{200b}'))
}

/// Trims a cell of numbers or times, or returns `None` if it stands for a missing value. In a
/// column of text such words are ordinary values: `NA` is a ticker.
#[inline(always)]
pub fn present(text: &str) -> Option<&str> {
    match text.as_bytes() {
        [b'!'..=b'~', .., b'0'..=b'9'] | [b'0'..=b'9'] => Some(text),
        _ => unless_missing(trim(text)),
    }
}

fn unless_missing(text: &str) -> Option<&str> {
    const WORDS: [&str; 12] =
        ["", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "nat", "null", "none", "\\n", "."];
    (!WORDS.iter().any(|word| text.eq_ignore_ascii_case(word))).then_some(text)
}

pub fn parse_bool(text: &str) -> Result<bool, Misread> {
    match text.len() {
        4 if text.eq_ignore_ascii_case("true") => Ok(true),
        5 if text.eq_ignore_ascii_case("false") => Ok(false),
        _ => Err(Misread::NotBool),
    }
}
