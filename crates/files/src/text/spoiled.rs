//! Cells that stand where a number or a time should, and are neither: `#DIV/0!`, `$12`, `5%`, `-`.
//!
//! They do not make their column one of text, in which 9 would be greater than 100. The column
//! keeps the type of its other cells, and reading such a cell is an error at its line.

use super::{Decimal, parse_number, present};

const CURRENCIES: [&str; 12] =
    ["US$", "R$", "C$", "A$", "HK$", "USD", "EUR", "GBP", "JPY", "CHF", "CAD", "AUD"];

pub(super) fn is_spoiled(text: &str) -> bool {
    is_spreadsheet_error(text) || !text.contains(char::is_alphanumeric) || is_decorated_number(text)
}

/// Whether `text` is a spreadsheet's error value. Excel translates its errors, as in `#WERT!` and
/// `#¡VALOR!`. LibreOffice numbers some.
fn is_spreadsheet_error(text: &str) -> bool {
    match text.strip_prefix('#') {
        Some("NV" | "N/D" | "N/B" | "GETTING_DATA") => true,
        Some(word) => word.ends_with(['!', '?']) && !word.contains(char::is_lowercase),
        None => text.strip_prefix("Err:").is_some_and(|code| code.parse::<u16>().is_ok()),
    }
}

fn is_decorated_number(text: &str) -> bool {
    let is_sign = |c: char| matches!(c, '$' | '%' | '<' | '>' | '~' | '*' | '¢'..='¥' | '\u{20a0}'..='\u{20c0}');
    let is_trimming = |c: char| is_sign(c) || c.is_whitespace() || "-+−()=".contains(c);
    let unnamed =
        CURRENCIES.iter().find_map(|name| text.strip_prefix(name).or(text.strip_suffix(name)));
    if unnamed.is_none() && !text.contains(is_sign) {
        return false;
    }
    present(unnamed.unwrap_or(text).trim_matches(is_trimming)).is_some_and(|number| {
        [Decimal::Point, Decimal::Comma]
            .into_iter()
            .any(|mark| parse_number(number, Some(mark)).is_ok())
    })
}
