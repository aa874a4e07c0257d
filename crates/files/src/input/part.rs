//! Cutting a table into parts: runs of its rows, which are the unit of work.

use std::iter::repeat_n;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, StringArray, new_null_array};
use arrow::datatypes::DataType;
use thence_error::{Error, ErrorKind, Position, Result};

use super::json_shape::JsonDecoder;
use super::reader::{PendingRows, Rows};
use super::table::{ColumnOrigin, TableFile};
use super::{Format, PartSize, Share, Table, Tally, Unreadable, conform};
use crate::Fault;
use crate::output::{ColumnChunk, Lines};
use crate::text::Spelling;

impl Table {
    /// Cuts the table into slices, the same way each time. Their parts can give `columns`.
    pub fn scan(
        &self,
        columns: &[usize],
        size: PartSize,
    ) -> impl Iterator<Item = Result<Slice<'_>>> + use<'_> {
        self.scan_share(columns, size, None)
    }

    /// As [`Self::scan`], for one `share` of the table. A share is cut by the table's size alone,
    /// so that every process cuts alike.
    pub fn scan_share(
        &self,
        columns: &[usize],
        mut size: PartSize,
        share: Option<Share>,
    ) -> impl Iterator<Item = Result<Slice<'_>>> + use<'_> {
        let columns = columns.to_vec();
        let mut before = 0;
        let rows_of = |file: &TableFile, columns: &[usize]| {
            file.reader.size(&file.stored(columns)).rows.max(1)
        };
        let wanted = share.map(|share| {
            let total: u64 = self.files.iter().map(|file| rows_of(file, &columns)).sum();
            let max_rows = ((16 << 20) / self.size(&columns).row_bytes()).clamp(1, 1 << 20);
            size = PartSize {
                bytes: 32 << 20,
                text_bytes: 16 << 20,
                rows: (total as usize / (16 * share.count)).clamp(1, max_rows),
            };
            share.of(total)
        });
        self.files.iter().flat_map(move |file| {
            let stored = file.stored(&columns);
            let scan = match &wanted {
                None => file.reader.scan(stored, size),
                Some(wanted) => {
                    let start = before;
                    let rows = rows_of(file, &columns);
                    before += rows;
                    match wanted.start.saturating_sub(start).min(rows)
                        ..wanted.end.saturating_sub(start).min(rows)
                    {
                        range if range.is_empty() => Ok(Box::new(std::iter::empty()) as _),
                        range => file.reader.scan_near(
                            stored,
                            size,
                            range.start..if range.end == rows { u64::MAX } else { range.end },
                            rows,
                        ),
                    }
                }
            };
            let (scan, failure) = match scan {
                Ok(scan) => (Some(scan), None),
                Err(error) => (None, Some(Err(error))),
            };
            scan.into_iter().flatten().chain(failure).map(move |pending| match pending {
                Ok(pending) => Ok(Slice { table: self, file, pending }),
                Err(error) => Err(file.explain(error)),
            })
        })
    }
}

/// A part before the work of parsing it, which belongs on a worker.
pub struct Slice<'a> {
    pub(super) table: &'a Table,
    pub(super) file: &'a TableFile,
    pub(super) pending: PendingRows<'a>,
}

impl<'a> Slice<'a> {
    pub fn load(self) -> Result<Part<'a>> {
        let Self { table, file, pending } = self;
        Ok(Part { table, file, rows: pending().map_err(|error| file.explain(error))? })
    }
}

/// A run of rows from one of a table's files, whose columns can be decoded.
pub struct Part<'a> {
    table: &'a Table,
    file: &'a TableFile,
    rows: Box<dyn Rows + 'a>,
}

impl Part<'_> {
    pub fn rows(&self) -> usize {
        self.rows.count()
    }

    /// Decodes columns, each to its [`super::FileColumn::data_type`].
    pub fn arrays(&self, columns: &[usize]) -> Result<Vec<ArrayRef>> {
        let stored = self.file.stored(columns);
        let decoded =
            if stored.is_empty() { Vec::new() } else { self.located(self.rows.arrays(&stored))? };
        let array = |&index: &usize| {
            let column = &self.table.columns()[index];
            let array = match &self.file.origins[index] {
                ColumnOrigin::Stored(file_column) => self.with_nulls(
                    &decoded[stored.binary_search(file_column).expect("listed above")],
                )?,
                ColumnOrigin::Constant(None) => new_null_array(&column.data_type, self.rows()),
                ColumnOrigin::Constant(Some(value)) => {
                    Arc::new(StringArray::from_iter_values(repeat_n(value, self.rows())))
                }
            };
            // JSON is decoded only here, where the type that holds every file's values is known.
            if self.file.format == Format::Jsonl
                && column.data_type.is_nested()
                && let Some(texts) = array.as_string_opt::<i32>()
            {
                let decoder =
                    JsonDecoder { shape: column.shape.as_deref(), given: self.table.spelling };
                let decoded = decoder.decode(&Vec::from_iter(texts), &column.data_type);
                return decoded.map_err(|fault| self.locate_error(index, fault));
            }
            let conformed = conform(&array, &column.data_type);
            self.located(conformed.map_err(|error| error.in_column(column.name())))
        };
        columns.iter().map(array).collect()
    }

    /// Applies [`super::ReadOptions::null_texts`] to a column.
    fn with_nulls(&self, cells: &ArrayRef) -> Result<ArrayRef> {
        let null_texts = &self.table.null_texts;
        let Some(texts) = cells.as_string_opt::<i32>().filter(|_| !null_texts.is_empty()) else {
            return Ok(cells.clone());
        };
        let is_null =
            BooleanArray::from_unary(texts, |cell| null_texts.iter().any(|text| text == cell));
        Ok(arrow::compute::nullif(cells, &is_null)?)
    }

    /// A column of text as a dictionary with `u32` codes, if that is how it is stored. Its entries
    /// have the column's type, as another part may give the same column without a dictionary.
    pub fn coded(&self, column: usize) -> Result<Option<ArrayRef>> {
        let table_column = &self.table.columns()[column];
        let coded = match self.file.origins[column] {
            ColumnOrigin::Stored(file_column) if table_column.is_text() => {
                self.located(self.rows.coded(file_column))?
            }
            _ => None,
        };
        let conformed = |coded: ArrayRef| {
            let coded = coded.as_any_dictionary();
            Ok(coded.with_values(self.located(conform(coded.values(), &table_column.data_type))?))
        };
        coded.map(conformed).transpose()
    }

    /// Converts a column of text to the type `to`, without copying its cells first. `None` if they are
    /// not stored so that it can, or one fails.
    pub fn converted(&self, column: usize, to: &DataType, spelling: Spelling) -> Option<ArrayRef> {
        match self.file.origins[column] {
            ColumnOrigin::Stored(file_column) if self.table.null_texts.is_empty() => {
                self.rows.converted(file_column, to, spelling)
            }
            _ => None,
        }
    }

    /// The rows' own text, if writing `columns` with this separator would give exactly that.
    pub fn lines(&self, columns: &[usize], separator: u8) -> Option<Lines> {
        let in_place = |(index, &column): (usize, &usize)| {
            self.file.origins[column] == ColumnOrigin::Stored(index)
        };
        let whole =
            columns.len() == self.table.columns().len() && columns.iter().enumerate().all(in_place);
        (whole && self.table.null_texts.is_empty()).then(|| self.rows.lines(separator))?
    }

    /// The stored chunks of a column that [`Table::copyable`] allowed.
    pub fn chunks(&self, column: usize) -> Result<Vec<ColumnChunk>> {
        let chunks = match self.file.origins[column] {
            ColumnOrigin::Stored(file_column) => self.located(self.rows.chunks(file_column))?,
            ColumnOrigin::Constant(_) => None,
        };
        chunks.ok_or_else(|| Error::new(ErrorKind::Internal, "the part is not one row group"))
    }

    pub fn tally(&self) -> Tally {
        self.rows.tally()
    }

    /// The rows that were rejected, because of [`super::ReadOptions::rejects_bad_rows`].
    pub fn unreadable(&self) -> impl Iterator<Item = Unreadable> {
        let rows = self.rows.unreadable().iter().cloned();
        rows.map(|row| Unreadable { error: row.error.in_file(&self.file.label), ..row })
    }

    /// A row as it stands in a delimited file.
    pub fn text(&self, row: usize) -> Option<&str> {
        self.rows.text(row)
    }

    /// The lines that the rows were read from, and the number of the first.
    pub fn source(&self) -> Option<(Arc<String>, u64)> {
        self.rows.source()
    }

    pub fn name(&self, column: usize) -> &str {
        self.table.columns()[column].name()
    }

    pub fn file(&self) -> &str {
        &self.file.label
    }

    pub fn position(&self, row: usize) -> Position {
        self.rows.position(row)
    }

    /// Adds the file, the position and the column to a cell's error.
    pub fn locate_error(&self, column: usize, fault: Fault) -> Error {
        self.locate_row_error(fault).in_column(self.name(column))
    }

    pub fn locate_row_error(&self, fault: Fault) -> Error {
        fault.error.in_file(&self.file.label).at(self.rows.position(fault.row))
    }

    fn located<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| self.file.explain(error))
    }
}
