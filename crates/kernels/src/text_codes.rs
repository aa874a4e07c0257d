//! Finds the rows of a text column that repeat an earlier one, so that each text is made a key once.

use std::hash::Hash;

use arrow::array::{Array, AsArray, GenericStringArray, OffsetSizeTrait, UInt32Array};
use arrow::datatypes::DataType;
use foldhash::HashMap;

/// Codes pay if the rows are at least this many times their distinct texts.
const ROWS_FOR_EACH_TEXT: usize = 4;

/// The first row of each distinct text, called its *head*, and for each row the index of its head.
pub struct TextCodes {
    pub heads: UInt32Array,
    /// Null where the text is.
    pub codes: UInt32Array,
}

impl TextCodes {
    /// Returns `None` unless the array is of texts that mostly repeat.
    pub fn of(array: &dyn Array) -> Option<Self> {
        match array.data_type() {
            DataType::Utf8 => Self::with_offsets(array.as_string::<i32>()),
            DataType::LargeUtf8 => Self::with_offsets(array.as_string::<i64>()),
            // A view is the text itself if that is short, and else says where it is.
            DataType::Utf8View => match array.as_string_view() {
                texts if texts.data_buffers().is_empty() => {
                    let views = &texts.views()[..];
                    Self::by(texts, |row| views[row])
                }
                texts => Self::by(texts, |row| texts.value(row)),
            },
            _ => None,
        }
    }

    fn with_offsets<O: OffsetSizeTrait>(texts: &GenericStringArray<O>) -> Option<Self> {
        let bytes = texts.value_data();
        let offsets = texts.value_offsets();
        // A short text and its length are one number, which is quicker to hash and to compare.
        let span =
            |row: usize| (offsets[row].as_usize(), (offsets[row + 1] - offsets[row]).as_usize());
        let word = |row: usize| {
            let (start, length) = span(row);
            u64::from_le_bytes(block(bytes, start)) & ((1 << (8 * length)) - 1)
                | (length as u64) << 56
        };
        let two_words = |row: usize| {
            let (start, length) = span(row);
            u128::from_le_bytes(block(bytes, start)) & ((1 << (8 * length)) - 1)
                | (length as u128) << 120
        };
        // The joined bits are below a power of two if each length is.
        match offsets.windows(2).fold(0, |bits, ends| bits | (ends[1] - ends[0]).as_usize()) {
            ..8 => Self::by(texts, word),
            8..16 => Self::by(texts, two_words),
            _ => Self::by(texts, |row| texts.value(row)),
        }
    }

    /// Rows with the same `identity` have the same text.
    #[inline]
    fn by<I: Eq + Hash + Copy>(texts: &dyn Array, identity: impl Fn(usize) -> I) -> Option<Self> {
        let rows = texts.len();
        let nulls = texts.nulls();
        let mut known = HashMap::<I, u32>::default();
        let mut heads = Vec::new();
        let mut codes = vec![0; rows];
        // Where runs are short, whether one goes on is a guess that costs more than a lookup.
        let has_runs =
            (1..rows.min(64)).filter(|&row| identity(row) != identity(row - 1)).count() < 8;
        let mut row = 0;
        while row < rows {
            let start = row;
            row += 1;
            if nulls.is_some_and(|nulls| nulls.is_null(start)) {
                continue;
            }
            let key = identity(start);
            let code = match known.get(&key) {
                Some(&code) => code,
                None if heads.len() >= rows / ROWS_FOR_EACH_TEXT => return None,
                None => {
                    heads.push(start as u32);
                    *known.entry(key).or_insert(heads.len() as u32 - 1)
                }
            };
            codes[start] = code;
            while has_runs && row < rows && identity(row) == key {
                codes[row] = code;
                row += 1;
            }
        }
        let codes = UInt32Array::new(codes.into(), nulls.cloned());
        (!heads.is_empty()).then(|| Self { heads: heads.into(), codes })
    }
}

/// Reading on into the next text and masking it off is quicker than copying just this one.
#[inline(always)]
fn block<const N: usize>(bytes: &[u8], start: usize) -> [u8; N] {
    bytes[start..].first_chunk().copied().unwrap_or_else(|| padded(&bytes[start..]))
}

#[cold]
#[inline(never)]
fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use arrow::array::StringArray;
    use arrow::compute::take;

    use super::*;

    #[test]
    fn the_heads_and_the_codes_give_the_texts_back() {
        let mut random = fastrand::Rng::with_seed(1);
        for (longest, run) in [(3, 1), (3, 50), (12, 1), (30, 1)] {
            let text = |number: usize| match number {
                0 => None,
                1 => Some(String::new()),
                _ => Some("\0".repeat(number % longest) + &(number / longest).to_string()),
            };
            let drawn = (0..1_000).flat_map(|_| vec![text(random.usize(..90)); run]);
            let texts: StringArray = drawn.collect();
            let TextCodes { heads, codes } = TextCodes::of(&texts).unwrap();
            let again = take(&take(&texts, &heads, None).unwrap(), &codes, None).unwrap();
            assert_eq!(again.to_data(), texts.to_data());
            assert_eq!(heads.len(), 89);
        }
    }
}
