//! `COPY … FROM STDIN` and `COPY … TO STDOUT`, in Postgres's text, CSV and binary formats.

mod loading;
mod records;
mod writing;

use std::ops::Range;

use thence_error::{Error, Result};

use super::words::{identifier, string};
use crate::codes::{SYNTAX, UNSUPPORTED, refuse};

pub use self::loading::load;
pub use self::writing::BINARY_TRAILER;

const BINARY_SIGNATURE: &[u8] = b"PGCOPY\n\xff\r\n\0";

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    Text,
    Csv,
    Binary,
}

#[derive(Clone)]
pub struct CopyFormat {
    pub layout: Layout,
    delimiter: u8,
    null: String,
    has_header: bool,
    quote: u8,
    escape: u8,
}

/// `COPY … FROM STDIN`.
#[derive(Clone)]
pub struct CopyIn {
    pub table: String,
    /// With none, the data has all the columns that take a value.
    pub columns: Vec<String>,
    pub format: CopyFormat,
}

pub enum Copy {
    In(CopyIn),
    /// The query is these words of the statement.
    OutOfQuery(Range<usize>, CopyFormat),
    OutOfText(String, CopyFormat),
}

fn unexpected(word: &str) -> Error {
    refuse(SYNTAX, format!("COPY does not expect {word} here"))
        .help("its options are FORMAT text|csv|binary, HEADER, DELIMITER, NULL, QUOTE and ESCAPE")
}

impl CopyFormat {
    /// Parses the options, in parentheses or in the older form without them.
    fn parse(words: &[&str]) -> Result<Self> {
        let is_noise = |word: &&str| ["with", "as", "(", ")", ",", "using"].contains(word);
        let words: Vec<&str> = words.iter().copied().filter(|word| !is_noise(word)).collect();
        let mut layout = Layout::Text;
        let (mut delimiter, mut null, mut quote, mut escape) = (None, None, None, None);
        let mut has_header = false;
        let mut rest = &words[..];
        while let Some(option) = rest.split_off_first() {
            let mut text = || {
                rest.split_off_first()
                    .and_then(|word| string(word))
                    .ok_or_else(|| unexpected(option))
            };
            let mut character = || match text()?.as_bytes() {
                &[byte] if !b"\r\n".contains(&byte) => Ok(Some(byte)),
                _ => Err(refuse(UNSUPPORTED, format!("COPY's {option} is one character of ASCII"))),
            };
            match option.trim_matches(['\'', '"']).to_lowercase().as_str() {
                "format" => {}
                "text" => layout = Layout::Text,
                "csv" => layout = Layout::Csv,
                "binary" => layout = Layout::Binary,
                "delimiter" | "delimiters" => delimiter = character()?,
                "quote" => quote = character()?,
                "escape" => escape = character()?,
                "null" => null = Some(text()?),
                "encoding" if text()?.to_lowercase().replace('-', "") == "utf8" => {}
                flag @ ("header" | "freeze") => {
                    let value = rest.first().map(|word| word.trim_matches('\'').to_lowercase());
                    let given = match value.as_deref() {
                        Some("true" | "on" | "1") => Some(true),
                        Some("false" | "off" | "0") => Some(false),
                        _ => None,
                    };
                    rest = &rest[usize::from(given.is_some())..];
                    has_header = if flag == "header" { given.unwrap_or(true) } else { has_header };
                }
                _ => return Err(unexpected(option)),
            }
        }
        let is_csv = layout == Layout::Csv;
        let quote = quote.unwrap_or(b'"');
        let format = Self {
            layout,
            delimiter: delimiter.unwrap_or(if is_csv { b',' } else { b'\t' }),
            null: null.unwrap_or(if is_csv { "" } else { "\\N" }.to_owned()),
            has_header,
            quote,
            escape: escape.unwrap_or(quote),
        };
        let clashes = match layout {
            Layout::Csv => format.delimiter == quote,
            _ => format.delimiter.is_ascii_alphanumeric() || b"\\.".contains(&format.delimiter),
        };
        if clashes || format.null.as_bytes().contains(&format.delimiter) {
            return Err(refuse(UNSUPPORTED, "COPY's delimiter could be mistaken for data")
                .help("choose another"));
        }
        Ok(format)
    }
}

impl Copy {
    /// Parses a statement's words. Returns `None` unless it copies through the connection.
    pub fn parse(words: &[String]) -> Result<Option<Self>> {
        if words[0] != "copy" {
            return Ok(None);
        }
        let words: Vec<&str> = words.iter().map(String::as_str).collect();
        let is_direction = |pair: &[&str]| pair == ["from", "stdin"] || pair == ["to", "stdout"];
        let Some(direction) = words.windows(2).rposition(is_direction) else { return Ok(None) };
        let format = CopyFormat::parse(&words[direction + 2..])?;
        let is_out = words[direction] == "to";
        let (table, columns) = match &words[1..direction] {
            ["(", _, .., ")"] if is_out => {
                return Ok(Some(Self::OutOfQuery(2..direction - 1, format)));
            }
            [schema, ".", table, columns @ ..]
                if thence_parser::is_default_schema(&identifier(schema)) =>
            {
                (table, columns)
            }
            [table, columns @ ..] => (table, columns),
            [] => return Err(unexpected(words[direction])),
        };
        let columns: Vec<&str> = match columns {
            [] => Vec::new(),
            ["(", listed @ .., ")"]
                if listed.iter().skip(1).step_by(2).all(|word| *word == ",") =>
            {
                listed.iter().copied().step_by(2).collect()
            }
            [other, ..] => return Err(unexpected(other)),
        };
        Ok(Some(if is_out {
            let selected = if columns.is_empty() { "*".to_owned() } else { columns.join(", ") };
            Self::OutOfText(format!("SELECT {selected} FROM {table}"), format)
        } else {
            let columns = columns.into_iter().map(identifier).collect();
            Self::In(CopyIn { table: identifier(table), columns, format })
        }))
    }
}
