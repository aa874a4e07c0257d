//! What a user can say about an input, in place of each guess.

use super::Encoding;
use crate::text::Spelling;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Csv,
    Tsv,
    Parquet,
    Jsonl,
    Arrow,
    Xlsx,
}

impl Format {
    /// The format that a file's name claims, looking past `.gz` and `.zst`.
    pub fn of_name(name: &str) -> Option<Self> {
        let name = name.to_ascii_lowercase();
        let compressed = |word: &&str| matches!(*word, "gz" | "gzip" | "zst" | "zstd");
        let mut words = name.split_once('.')?.1.rsplit('.').skip_while(compressed);
        Some(match words.next()? {
            "csv" => Self::Csv,
            "tsv" | "tab" => Self::Tsv,
            "parquet" | "parq" | "pq" => Self::Parquet,
            "jsonl" | "ndjson" | "json" => Self::Jsonl,
            "arrow" | "arrows" | "feather" | "ipc" => Self::Arrow,
            "xlsx" | "xlsm" => Self::Xlsx,
            _ => return None,
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct ReadOptions {
    pub format: Option<Format>,
    pub separator: Option<u8>,
    pub encoding: Option<Encoding>,
    /// The lines above the header.
    pub skip_rows: Option<usize>,
    /// Whether a row may stop short of the last columns, which are then empty.
    pub pad_rows: bool,
    pub sheet: Option<String>,
    pub spelling: Spelling,
    /// Columns that stay text, whatever they look like.
    pub text: Vec<String>,
    /// Columns that the caller will ask for. They help to find the header and the sheet.
    pub expected: Vec<String>,
}
