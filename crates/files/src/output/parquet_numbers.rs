//! Parquet chunks of 32- and 64-bit values, encoded a run at a time.
//!
//! An as-of join repeats each right row for as long as it stands. The library's writer would hash
//! and compare every copy, which profiles as most of such a join. Here the work is in proportion to
//! the runs: each is looked up in the dictionary once, and written as a run.

use std::hash::{BuildHasher, Hash};

use arrow::array::{Array, ArrayRef, UInt32Array};
use arrow::datatypes::{ArrowNativeType, DataType, ToByteSlice};
use bytes::Bytes;
use foldhash::quality::RandomState;
use parquet::basic::{Encoding, Type as Physical};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::file::metadata::{ColumnChunkMetaData, OffsetIndexBuilder};
use parquet::file::statistics::{Statistics, ValueStatistics};
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;
use thence_error::{Error, ErrorKind, Result};

use super::{ColumnChunk, Compression, hybrid};

pub(super) const PAGE_ROWS: usize = 1 << 16;

/// More distinct values than this are written plainly.
const MAX_DICTIONARY: usize = 1 << 17;

const NULL: u32 = u32::MAX;

/// Row indices, run-length encoded. No run crosses a page.
pub(super) struct Runs {
    pub indices: UInt32Array,
    pages: Vec<PageRuns>,
}

struct PageRuns {
    rows: usize,
    /// The row index of each run, or [`NULL`].
    heads: Vec<u32>,
    /// The length of each run. `None` when runs are too few to pay, and each head is one row.
    lengths: Option<Vec<u32>>,
}

impl Runs {
    pub fn of(indices: &UInt32Array) -> Self {
        let page = |start: usize| {
            let page = indices.slice(start, PAGE_ROWS.min(indices.len() - start));
            let mut heads = page.values().to_vec();
            if let Some(nulls) = page.nulls() {
                (!nulls.inner()).set_indices().for_each(|row| heads[row] = NULL);
            }
            let rows = heads.len();
            if heads.iter().zip(&heads[1..]).filter(|(a, b)| a != b).count() > rows / 2 {
                return PageRuns { rows, heads, lengths: None };
            }
            let runs = heads.chunk_by(|a, b| a == b).map(|run| (run[0], run.len() as u32));
            let (heads, lengths) = runs.unzip();
            PageRuns { rows, heads, lengths: Some(lengths) }
        };
        let pages = (0..indices.len()).step_by(PAGE_ROWS).map(page).collect();
        Self { indices: indices.clone(), pages }
    }

    /// The row of each run that has one.
    pub fn rows(&self) -> impl Iterator<Item = usize> {
        let heads = self.pages.iter().flat_map(|page| &page.heads);
        heads.filter(|&&row| row != NULL).map(|&row| row as usize)
    }
}

/// Which rows of an array to encode.
#[derive(Clone, Copy)]
pub(super) enum ChosenRows<'r> {
    All,
    Matched(&'r Runs),
    /// All rows, in pages of this many, with an offset index.
    Indexed(usize),
}

impl ColumnChunk {
    /// Encodes `array` as a chunk with an offset index. `None` unless the values are numbers or
    /// times of 32 or 64 bits.
    pub fn of_numbers(
        array: &ArrayRef,
        leaf: &ColumnDescPtr,
        page_rows: usize,
    ) -> Result<Option<Self>> {
        encode(array, ChosenRows::Indexed(page_rows), leaf, Compression::Snappy)
    }
}

/// Encodes the chosen rows of a 32- or 64-bit array as one chunk. `None` for other types, and for
/// gzip.
pub(super) fn encode(
    array: &ArrayRef,
    rows: ChosenRows<'_>,
    leaf: &ColumnDescPtr,
    compression: Compression,
) -> Result<Option<ColumnChunk>> {
    use DataType::{Date32, Duration, Float32, Float64, Int32, Int64, Timestamp, UInt32, UInt64};

    let column = NumberColumn { array, rows, leaf, compression };
    let signed = |word: u64| Some(word as i64);
    let double = |word: u64| Some(f64::from_bits(word)).filter(|float| !float.is_nan());
    let float = |word: u32| Some(f32::from_bits(word)).filter(|float| !float.is_nan());
    match (array.data_type(), leaf.physical_type()) {
        _ if compression == Compression::Gzip => return Ok(None),
        (Int32 | Date32, Physical::INT32) => column.encode(|word: u32| Some(word as i32), |v, _| v),
        (UInt32, Physical::INT32) => column.encode(Some::<u32>, |v, _| v as i32),
        (Int64 | Timestamp(..) | Duration(_), Physical::INT64) => column.encode(signed, |v, _| v),
        (UInt64, Physical::INT64) => column.encode(Some::<u64>, |v, _| v as i64),
        // Parquet wants a minimum of zero to be negative, and a maximum of zero positive.
        (Float32, Physical::FLOAT) => {
            column.encode(float, |v, sign| if v == 0.0 { 0.0 * f32::from(sign) } else { v })
        }
        (Float64, Physical::DOUBLE) => {
            column.encode(double, |v, sign| if v == 0.0 { 0.0 * f64::from(sign) } else { v })
        }
        _ => return Ok(None),
    }
    .map(Some)
}

pub(super) struct NumberColumn<'a> {
    pub array: &'a ArrayRef,
    pub rows: ChosenRows<'a>,
    pub leaf: &'a ColumnDescPtr,
    pub compression: Compression,
}

pub(super) struct Dictionary<'a> {
    /// The distinct values, in Parquet's plain encoding.
    pub entries: &'a [u8],
    pub count: usize,
    /// For each page, the entry of each of its words.
    pub codes: Vec<&'a [u32]>,
}

/// One page's values that are not null.
pub(super) struct PageValues<W> {
    rows: usize,
    /// The definition levels, encoded.
    levels: Vec<u8>,
    pub words: Vec<W>,
    /// How often each word repeats, unless each stands once.
    lengths: Option<Vec<u32>>,
    count: usize,
}

impl NumberColumn<'_> {
    /// Encodes the chunk. `order` maps a word to the value that statistics compare, and `bound`
    /// converts the minimum (-1) or maximum (1) to its stored type.
    fn encode<W: ArrowNativeType + Hash + Eq, V: PartialOrd + Copy, S>(
        &self,
        order: impl Fn(W) -> Option<V>,
        bound: impl Fn(V, i8) -> S,
    ) -> Result<ColumnChunk>
    where
        Statistics: From<ValueStatistics<S>>,
    {
        let pages = self.pages::<W>();
        let count: usize = pages.iter().map(|page| page.count).sum();
        let dictionary = dictionary(&pages, (count / 4).min(MAX_DICTIONARY));
        let range = match &dictionary {
            Some((entries, _)) => range(entries.iter().filter_map(|&word| order(word))),
            None => {
                range(pages.iter().flat_map(|page| &page.words).filter_map(|&word| order(word)))
            }
        };
        let (least, greatest) =
            range.map(|(least, greatest)| (bound(least, -1), bound(greatest, 1))).unzip();
        let dictionary = dictionary.as_ref().map(|(entries, codes)| Dictionary {
            entries: entries.to_byte_slice(),
            count: entries.len(),
            codes: codes.iter().map(Vec::as_slice).collect(),
        });
        self.write(&pages, dictionary, |nulls| {
            ValueStatistics::new(least, greatest, None, Some(nulls), false).into()
        })
    }

    /// Writes the pages as a chunk. `statistics` is given the number of nulls.
    pub fn write<W: ArrowNativeType>(
        &self,
        pages: &[PageValues<W>],
        dictionary: Option<Dictionary<'_>>,
        statistics: impl FnOnce(u64) -> Statistics,
    ) -> Result<ColumnChunk> {
        let rows: usize = pages.iter().map(|page| page.rows).sum();
        let count: usize = pages.iter().map(|page| page.count).sum();
        let mut out = PageSink::new(self.compression);
        let mut body = Vec::new();
        let encoding =
            if dictionary.is_some() { Encoding::RLE_DICTIONARY } else { Encoding::PLAIN };
        if let Some(Dictionary { entries, count, .. }) = &dictionary {
            let num_values = *count as u32;
            let encoding = Encoding::PLAIN;
            out.push(entries, |buf| Page::DictionaryPage {
                buf,
                num_values,
                encoding,
                is_sorted: false,
            })?;
        }
        let data_offset = out.sink.bytes_written() as i64;
        let mut offset_index = OffsetIndexBuilder::new();
        for (index, page) in pages.iter().enumerate() {
            let start = out.sink.bytes_written();
            body.clear();
            body.extend((page.levels.len() as u32).to_le_bytes());
            body.extend(&page.levels);
            match (&dictionary, &page.lengths) {
                (Some(Dictionary { count, codes, .. }), lengths) => {
                    let width = ((*count).max(2) - 1).ilog2() + 1;
                    body.push(width as u8);
                    hybrid::encode(codes[index], lengths.as_deref(), width, &mut body);
                }
                (None, None) => body.extend(page.words.to_byte_slice()),
                (None, Some(lengths)) => {
                    for (word, &length) in page.words.iter().zip(lengths) {
                        (0..length).for_each(|_| body.extend_from_slice(word.to_byte_slice()));
                    }
                }
            }
            out.push(&body, |buf| Page::DataPage {
                buf,
                num_values: page.rows as u32,
                encoding,
                def_level_encoding: Encoding::RLE,
                rep_level_encoding: Encoding::RLE,
                statistics: None,
            })?;
            offset_index
                .append_offset_and_size(start as i64, (out.sink.bytes_written() - start) as i32);
            offset_index.append_row_count(page.rows as i64);
        }

        let metadata = ColumnChunkMetaData::builder(self.leaf.clone())
            .set_compression(self.compression.codec())
            .set_encodings(vec![Encoding::PLAIN, Encoding::RLE, encoding])
            .set_num_values(rows as i64)
            .set_total_compressed_size(out.sink.bytes_written() as i64)
            .set_total_uncompressed_size(out.uncompressed as i64)
            .set_dictionary_page_offset(dictionary.is_some().then_some(0))
            .set_data_page_offset(data_offset)
            .set_statistics(statistics((rows - count) as u64));
        let offset_index =
            matches!(self.rows, ChosenRows::Indexed(_)).then(|| offset_index.build());
        Ok(ColumnChunk::new(out.sink.into_inner()?.into(), metadata.build()?, rows, offset_index))
    }

    pub fn pages<W: ArrowNativeType>(&self) -> Vec<PageValues<W>> {
        let data = self.array.to_data();
        let words = &data.buffer::<W>(0)[..data.len()];
        let nulls = data.nulls().filter(|nulls| nulls.null_count() > 0);
        let page = |heads: &[u32], lengths: Option<&[u32]>, rows: usize| {
            let is_set =
                |row: u32| row != NULL && nulls.is_none_or(|nulls| nulls.is_valid(row as usize));
            let mut levels = Vec::new();
            if nulls.is_none() && !heads.contains(&NULL) {
                hybrid::encode(&[1], Some(&[rows as u32]), 1, &mut levels);
                let words = heads.iter().map(|&row| words[row as usize]).collect();
                return PageValues {
                    rows,
                    levels,
                    words,
                    lengths: lengths.map(<[u32]>::to_vec),
                    count: rows,
                };
            }
            let set: Vec<u32> = heads.iter().map(|&row| is_set(row).into()).collect();
            hybrid::encode(&set, lengths, 1, &mut levels);
            let words: Vec<W> =
                kept(heads, &set).into_iter().map(|row| words[row as usize]).collect();
            let lengths = lengths.map(|lengths| kept(lengths, &set));
            let count = lengths
                .as_ref()
                .map_or(words.len(), |lengths| lengths.iter().sum::<u32>() as usize);
            PageValues { rows, levels, words, lengths, count }
        };
        let page_rows = match self.rows {
            ChosenRows::Matched(Runs { pages, .. }) => {
                let picked =
                    |runs: &PageRuns| page(&runs.heads, runs.lengths.as_deref(), runs.rows);
                return pages.iter().map(picked).collect();
            }
            ChosenRows::All => PAGE_ROWS,
            ChosenRows::Indexed(rows) => rows,
        };
        let row_indices: Vec<u32> = (0..words.len() as u32).collect();
        row_indices.chunks(page_rows).map(|heads| page(heads, None, heads.len())).collect()
    }
}

/// Returns the values whose flag is 1. The loop has no branch, since nulls fall unpredictably.
fn kept(values: &[u32], flags: &[u32]) -> Vec<u32> {
    let mut kept = vec![0; values.len() + 1];
    let mut count = 0;
    for (&value, &flag) in values.iter().zip(flags) {
        kept[count] = value;
        count += flag as usize;
    }
    kept.truncate(count);
    kept
}

/// Returns the distinct words and each page's codes, or `None` if there are more than `max_entries`
/// words.
fn dictionary<W: Copy + Hash + Eq>(
    pages: &[PageValues<W>],
    max_entries: usize,
) -> Option<(Vec<W>, Vec<Vec<u32>>)> {
    const STRIDE: usize = 1 << 13;

    // Open addressing over codes alone stays in the cache, where a map of words to codes does not.
    let state = RandomState::default();
    let mut slots = Vec::new();
    let mut entries = Vec::<W>::new();
    let mut codes = Vec::new();
    let first_slot = |slots: &[u32], word: W| state.hash_one(word) as usize & (slots.len() - 1);
    let find = |slots: &[u32], entries: &[W], word: W| {
        let mut slot = first_slot(slots, word);
        while entries.get(slots[slot] as usize).is_some_and(|&entry| entry != word) {
            slot = (slot + 1) & (slots.len() - 1);
        }
        slot
    };
    for page in pages {
        let mut coded = Vec::with_capacity(page.words.len());
        for words in page.words.chunks(STRIDE) {
            let room = 2 * (entries.len() + words.len());
            if slots.len() < room {
                slots = vec![NULL; (2 * room).next_power_of_two()];
                for (code, &entry) in (0..).zip(&entries) {
                    let slot = find(&slots, &entries, entry);
                    slots[slot] = code;
                }
            }
            // Most first guesses are right, and with no branch between them their cache misses
            // overlap.
            let start = coded.len();
            coded.extend(words.iter().map(|&word| slots[first_slot(&slots, word)]));
            for (code, &word) in coded[start..].iter_mut().zip(words) {
                if entries.get(*code as usize) != Some(&word) {
                    let slot = find(&slots, &entries, word);
                    if slots[slot] == NULL {
                        slots[slot] = entries.len() as u32;
                        entries.push(word);
                    }
                    *code = slots[slot];
                }
            }
            // Rows that hardly ever repeat are ids or times: give up early.
            let is_first = codes.is_empty() && page.lengths.is_none();
            if entries.len() > max_entries || (is_first && entries.len() * 100 > coded.len() * 99) {
                return None;
            }
        }
        codes.push(coded);
    }
    (!entries.is_empty()).then_some((entries, codes))
}

fn range<V: PartialOrd + Copy>(mut values: impl Iterator<Item = V>) -> Option<(V, V)> {
    let first = values.next()?;
    Some(values.fold((first, first), |(least, greatest), value| {
        (if value < least { value } else { least }, if value > greatest { value } else { greatest })
    }))
}

/// The pages of one chunk, compressed and with their headers.
struct PageSink {
    sink: TrackedWrite<Vec<u8>>,
    uncompressed: usize,
    compression: Compression,
}

impl PageSink {
    fn new(compression: Compression) -> Self {
        Self { sink: TrackedWrite::new(Vec::new()), uncompressed: 0, compression }
    }

    fn push(&mut self, body: &[u8], page: impl FnOnce(Bytes) -> Page) -> Result<()> {
        let compressed = match self.compression {
            Compression::Snappy => snap::raw::Encoder::new().compress_vec(body).map_err(Into::into),
            Compression::Zstd => super::zstd_frame(body, 1),
            _ => Ok(body.to_vec()),
        };
        let compressed =
            compressed.map_err(|cause| Error::new(ErrorKind::Internal, cause.to_string()))?;
        let page = CompressedPage::new(page(compressed.into()), body.len());
        self.uncompressed +=
            SerializedPageWriter::new(&mut self.sink).write_page(page)?.uncompressed_size;
        Ok(())
    }
}
