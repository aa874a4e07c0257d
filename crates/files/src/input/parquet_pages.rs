//! Gives the Parquet library pages that [we have decompressed](super::snappy).

use std::ops::Range;
use std::sync::Arc;

use parquet::arrow::arrow_reader::RowGroups;
use parquet::basic::Compression;
use parquet::column::page::{Page, PageIterator, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData, RowGroupMetaData};
use parquet::file::serialized_reader::SerializedPageReader;
use thence_storage::SharedFile;

use super::parquet_bytes::ParquetBytes;
use super::snappy::{Compressed, decompress};

/// A page of more compressed bytes than this is not worth holding another beside.
const MAX_PAIRED_BYTES: usize = 2 << 20;

/// Some neighbouring row groups of a file.
pub(super) struct GroupPages {
    pub file: SharedFile,
    pub footer: Arc<ParquetMetaData>,
    pub groups: Range<usize>,
}

impl RowGroups for GroupPages {
    fn num_rows(&self) -> usize {
        self.row_groups().map(|group| group.num_rows() as usize).sum()
    }

    fn column_chunks(&self, leaf: usize) -> Result<Box<dyn PageIterator>> {
        let file = Arc::new(ParquetBytes(self.file.clone()));
        Ok(Box::new(Chunks {
            file,
            footer: self.footer.clone(),
            groups: self.groups.clone(),
            leaf,
        }))
    }

    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(self.footer.row_groups()[self.groups.clone()].iter())
    }

    fn metadata(&self) -> &ParquetMetaData {
        &self.footer
    }
}

/// One leaf column's chunk in each row group.
struct Chunks {
    file: Arc<ParquetBytes>,
    footer: Arc<ParquetMetaData>,
    groups: Range<usize>,
    leaf: usize,
}

impl Chunks {
    fn pages(&self, chunk: &ColumnChunkMetaData, rows: usize) -> Result<Box<dyn PageReader>> {
        let read = |chunk| SerializedPageReader::new(self.file.clone(), chunk, rows, None);
        if chunk.compression() != Compression::SNAPPY {
            return Ok(Box::new(read(chunk)?));
        }
        let as_stored =
            chunk.clone().into_builder().set_compression(Compression::UNCOMPRESSED).build()?;
        Ok(Box::new(SnappyPages { stored: read(&as_stored)?, ahead: None }))
    }
}

impl Iterator for Chunks {
    type Item = Result<Box<dyn PageReader>>;

    fn next(&mut self) -> Option<Self::Item> {
        let group = self.footer.row_group(self.groups.next()?);
        Some(self.pages(group.column(self.leaf), group.num_rows() as usize))
    }
}

impl PageIterator for Chunks {}

struct SnappyPages {
    stored: SerializedPageReader<ParquetBytes>,
    /// The next page, if it was decompressed beside the last.
    ahead: Option<Page>,
}

fn damaged() -> ParquetError {
    ParquetError::General("a page is not valid Snappy".to_owned())
}

fn compressed(page: Option<&Page>) -> Result<Compressed<'_>> {
    let bytes = page.map_or(&[][..], |page| page.buffer());
    // The levels of a page of the second version are not compressed.
    let plain = match page {
        Some(Page::DataPageV2 { is_compressed: false, .. }) => bytes.len(),
        Some(Page::DataPageV2 { def_levels_byte_len, rep_levels_byte_len, .. }) => {
            (*def_levels_byte_len as usize).saturating_add(*rep_levels_byte_len as usize)
        }
        _ => 0,
    };
    let (plain, text) = bytes.split_at_checked(plain).ok_or_else(damaged)?;
    Ok(Compressed { plain, text })
}

fn with_bytes(mut page: Page, bytes: Vec<u8>) -> Page {
    let (Page::DataPage { buf, .. }
    | Page::DataPageV2 { buf, .. }
    | Page::DictionaryPage { buf, .. }) = &mut page;
    *buf = bytes.into();
    page
}

impl PageReader for SnappyPages {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        if let Some(page) = self.ahead.take() {
            return Ok(Some(page));
        }
        let Some(page) = self.stored.get_next_page()? else { return Ok(None) };
        let is_paired = page.buffer().len() <= MAX_PAIRED_BYTES && page.is_data_page();
        let next = if is_paired { self.stored.get_next_page()? } else { None };
        let [first, second] = decompress([compressed(Some(&page))?, compressed(next.as_ref())?])
            .ok_or_else(damaged)?;
        self.ahead = next.map(|next| with_bytes(next, second));
        Ok(Some(with_bytes(page, first)))
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        let Some(page) = &self.ahead else { return self.stored.peek_next_page() };
        Ok(Some(PageMetadata {
            num_rows: if let Page::DataPageV2 { num_rows, .. } = page {
                Some(*num_rows as usize)
            } else {
                None
            },
            num_levels: page.is_data_page().then(|| page.num_values() as usize),
            is_dict: page.is_dictionary_page(),
        }))
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.ahead.take().map_or_else(|| self.stored.skip_next_page(), |_| Ok(()))
    }

    /// To say no is always safe: the library then looks at the next page's levels.
    fn at_record_boundary(&mut self) -> Result<bool> {
        if self.ahead.is_some() { Ok(false) } else { self.stored.at_record_boundary() }
    }
}

impl Iterator for SnappyPages {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}
