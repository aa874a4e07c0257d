//! The error message for each reason that a cell could not be read.

use thence_error::{Error, ErrorCode, ErrorKind, Setting, message};

use super::misread::Misread;
use super::spoiled::is_spoiled;
use super::time::MONTH_NAMES;
use crate::Fault;

impl Misread {
    pub fn fault(self, row: usize, text: &str) -> Fault {
        let (wanted, reason, help) = match self {
            Self::NotBool => {
                ("true or false", String::new(), "correct the value, or leave it empty".into())
            }
            Self::NotNumber => (
                "a number",
                String::new(),
                message!(
                    "correct the value, or leave it empty; {} sets the decimal mark",
                    Setting::Decimal
                ),
            ),
            Self::AmbiguousNumber => (
                "a number",
                ": the mark could set off decimals or thousands".to_owned(),
                message!(
                    "pass {} or {}",
                    Setting::Decimal.to("point"),
                    Setting::Decimal.to("comma")
                ),
            ),
            Self::NotTime => (
                "a time",
                String::new(),
                "write it as 2024-01-31, 2024-01-31 09:30:00 or 2024-01-31T09:30:00+01:00, \
                 or leave it empty"
                    .into(),
            ),
            Self::NoSuchDay => (
                "a date",
                ": the calendar has no such day".to_owned(),
                "correct the value, or leave it empty".into(),
            ),
            Self::OtherOrder => (
                "a date",
                ": its day and month are the other way round from the rest".to_owned(),
                message!(
                    "correct the value, or set each side's order, as in {}",
                    Setting::DateOrder.on_right("mdy")
                ),
            ),
            Self::AmbiguousDate(first, second) => {
                let month = |number: u8| MONTH_NAMES[usize::from(number) - 1];
                let reason =
                    format!(": it could be {first} {} or {} {second}", month(second), month(first));
                (
                    "a date",
                    reason,
                    message!(
                        "pass {} or {}",
                        Setting::DateOrder.to("dmy"),
                        Setting::DateOrder.to("mdy")
                    ),
                )
            }
            Self::TooFine => (
                "a time",
                ": it is finer than a nanosecond".to_owned(),
                "round it to nine decimals".into(),
            ),
            Self::Misfit => (
                "the same type as the rest of its column",
                String::new(),
                message!("correct the value, or keep the column as text with {}", Setting::Text),
            ),
        };
        let help = if is_spoiled(text) {
            message!(
                "correct the value or leave it empty, or keep the column as text with {}",
                Setting::Text
            )
        } else {
            help
        };
        let message = format!("cannot read {} as {wanted}{reason}", quote(text));
        Fault {
            row,
            error: Error::new(ErrorKind::Type, message).coded(ErrorCode::InvalidValue).help(help),
        }
    }
}

/// Formats a user's text for a message: in quotes, escaped, and cut to a readable length.
pub fn quote(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}
