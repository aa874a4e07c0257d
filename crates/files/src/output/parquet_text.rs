//! Parquet chunks of text that comes in runs or is already numbered, as a join's right rows and a
//! dictionary's entries are. Each value is hashed once, however many rows have it.

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use foldhash::HashMap;
use parquet::data_type::ByteArray;
use parquet::file::statistics::ValueStatistics;
use parquet::schema::types::ColumnDescPtr;
use thence_error::Result;

use super::parquet_numbers::{ChosenRows, Dictionary, NumberColumn, Runs};
use super::{ColumnChunk, Compression};

/// Longer text is left to the library, which knows how to shorten its statistics.
const MAX_TEXT_BYTES: usize = 64;

/// The first row of each row's run of equal texts. `None` unless the first runs are long, as those of
/// a sorted key are.
pub(super) fn runs_in(array: &ArrayRef) -> Option<Runs> {
    const SAMPLE: usize = 1_024;

    let texts = array.as_string_opt::<i64>()?;
    // Short texts compare faster in a loop than by a call of `memcmp`.
    let is_same =
        |one: &str, other: &str| one.len() == other.len() && one.bytes().eq(other.bytes());
    let continues = |row: usize| {
        texts.is_valid(row) == texts.is_valid(row - 1)
            && is_same(texts.value(row), texts.value(row - 1))
    };
    if texts.len() < SAMPLE || (1..SAMPLE).filter(|&row| !continues(row)).count() > SAMPLE / 8 {
        return None;
    }
    let mut head = 0;
    let heads = (0..texts.len()).map(|row| {
        if row > 0 && !continues(row) {
            head = row as u32;
        }
        head
    });
    Some(Runs::of(&UInt32Array::from_iter_values(heads)))
}

/// Encodes the rows of `array` that `runs` picks. `None` unless they are short texts that repeat.
pub(super) fn encode(
    array: &ArrayRef,
    runs: &Runs,
    leaf: &ColumnDescPtr,
    compression: Compression,
) -> Result<Option<ColumnChunk>> {
    let rows = runs.indices.len();
    let Some(texts) = array.as_string_opt::<i64>() else { return Ok(None) };
    if compression == Compression::Gzip || texts.len() > 4 * rows {
        return Ok(None);
    }
    let mut codes = vec![u32::MAX; texts.len()];
    let mut code_of = HashMap::<&str, u32>::default();
    let mut entries = Vec::new();
    for row in runs.rows() {
        if codes[row] == u32::MAX && texts.is_valid(row) {
            let text = texts.value(row);
            if text.len() > MAX_TEXT_BYTES || code_of.len() > rows / 4 {
                return Ok(None);
            }
            let next = code_of.len() as u32;
            codes[row] = *code_of.entry(text).or_insert_with(|| {
                entries.extend((text.len() as u32).to_le_bytes());
                entries.extend(text.as_bytes());
                next
            });
        }
    }
    let (Some(least), Some(greatest)) = (code_of.keys().min(), code_of.keys().max()) else {
        return Ok(None);
    };

    let codes: ArrayRef =
        std::sync::Arc::new(UInt32Array::new(codes.into(), texts.nulls().cloned()));
    let column = NumberColumn { array: &codes, rows: ChosenRows::Matched(runs), leaf, compression };
    let pages = column.pages::<u32>();
    let dictionary = Dictionary {
        entries: &entries,
        count: code_of.len(),
        codes: pages.iter().map(|page| &page.words[..]).collect(),
    };
    let statistics = |nulls| {
        let [least, greatest] = [least, greatest].map(|text| Some(ByteArray::from(*text)));
        ValueStatistics::new(least, greatest, None, Some(nulls), false).into()
    };
    column.write(&pages, Some(dictionary), statistics).map(Some)
}
