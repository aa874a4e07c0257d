//! Excel workbooks. A sheet is written out as CSV, so that its header is found by the same rules.
//! The types of its cells then say what each column may be.

use std::io::{BufReader, BufWriter, Write};
use std::path::Path;

use calamine::{DataRef, Reader, SheetType, SheetVisible, Xlsx};
use foldhash::HashSet;
use thence_error::{Error, ErrorCode, ErrorKind, Message, Result, Setting, message};
use thence_storage::{SharedFile, spill_error};

use super::csv::CsvReader;
use super::source::ByteSource;
use super::xlsx_cells::{ColumnStyle, DateSystem, LastCells};
use super::{Encoding, FileColumn, ReadOptions, find_column, fold_name};
use crate::errors::{damaged, decode};
use crate::limits::check_columns;
use crate::output::push_cell;
use crate::text::{Decimal, quote};

const FORMAT: &str = "an xlsx workbook";

/// The most rows that a sheet can have.
const MAX_ROWS: u32 = 1 << 20;

type Workbook = Xlsx<BufReader<SharedFile>>;

/// Reads the sheet that the user names, else the first with the expected columns, else the first.
pub(super) fn open(
    source: &ByteSource,
    options: &ReadOptions,
    temp_dir: &Path,
    notices: &mut Vec<Message>,
) -> Result<CsvReader> {
    let file = source.file()?;
    let mut workbook = decode(FORMAT, || Xlsx::new(BufReader::new(file)))?;
    let mut sheets = workbook.sheets_metadata().to_vec();
    sheets.retain(|sheet| sheet.typ == SheetType::WorkSheet);
    sheets.sort_by_key(|sheet| sheet.visible != SheetVisible::Visible);
    let mut names: Vec<&str> = sheets.iter().map(|sheet| sheet.name.as_str()).collect();
    if let Some(wanted) = &options.sheet {
        let position = find_column(&names, wanted).map_err(|_| {
            let sheets: Vec<String> = names.iter().map(|name| quote(name)).collect();
            Error::new(ErrorKind::Usage, format!("there is no sheet {}", quote(wanted)))
                .coded(ErrorCode::UndefinedObject)
                .help(format!("the sheets are {}", sheets.join(", ")))
        })?;
        names = vec![names[position]];
    }

    let encoding = Some(Encoding::UTF_8);
    let options = ReadOptions { separator: Some(b','), encoding, ..options.clone() };
    let mut best: Option<(usize, CsvReader, Vec<Message>)> = None;
    let mut failure = None;
    for name in &names {
        let mut said = Vec::new();
        if names.len() > 1 {
            said.push(message!("reading the sheet {} (see {})", quote(name), Setting::Sheet));
        }
        let (text, written) = write_csv(&mut workbook, name, options.spelling.decimal, temp_dir)?;
        let mut reader = match CsvReader::open(ByteSource::temporary(text), &options, &mut said) {
            Ok(reader) => reader,
            Err(error) => {
                failure.get_or_insert(error);
                continue;
            }
        };
        let start = reader.data_start();
        for (column, (last, decimal)) in reader.columns.iter_mut().zip(written) {
            let typed = if options.legacy_types {
                column.clone()
            } else {
                last.column(column.name(), start)
            };
            *column = FileColumn { decimal, ..typed };
        }
        let present: HashSet<String> = reader.names().iter().map(|name| fold_name(name)).collect();
        let lacking =
            options.expected.iter().filter(|name| !present.contains(&fold_name(name))).count();
        if best.as_ref().is_none_or(|(fewest, ..)| lacking < *fewest) {
            best = Some((lacking, reader, said));
        }
        if lacking == 0 {
            break;
        }
    }
    let no_sheets = || damaged(FORMAT, "it has no sheets");
    let (_, reader, said) = best.ok_or_else(|| failure.unwrap_or_else(no_sheets))?;
    notices.extend(said);
    Ok(reader)
}

/// Calls `each` with the row, the column and the value of every cell that has one.
fn cells(
    workbook: &mut Workbook,
    sheet: &str,
    mut each: impl FnMut(u32, u32, &DataRef) -> Result<()>,
) -> Result<()> {
    let mut reader = decode(FORMAT, || workbook.worksheet_cells_reader(sheet))?;
    let mut last = None;
    while let Some(cell) = decode(FORMAT, || reader.next_cell())? {
        let (row, column) = cell.get_position();
        if last.replace((row, column)) >= Some((row, column)) || row >= MAX_ROWS {
            return Err(damaged(FORMAT, "its cells are out of order"));
        }
        if *cell.get_value() != DataRef::Empty {
            each(row, column, cell.get_value())?;
        }
    }
    Ok(())
}

/// For each column, its last cells and the decimal mark of its numbers.
type WrittenColumns = Vec<(LastCells, Option<Decimal>)>;

/// Writes a sheet to a temporary CSV file, with one line for each row, so that line numbers are row
/// numbers.
fn write_csv(
    workbook: &mut Workbook,
    sheet: &str,
    decimal: Option<Decimal>,
    temp_dir: &Path,
) -> Result<(SharedFile, WrittenColumns)> {
    let dates = if workbook.has_1904_epoch() { DateSystem::From1904 } else { DateSystem::From1900 };
    let mut first = u32::MAX;
    let mut end = 0;
    let mut styles = Vec::new();
    cells(workbook, sheet, |_, column, value| {
        check_columns(column as usize)?;
        first = first.min(column);
        end = end.max(column + 1);
        styles.resize_with(end as usize, ColumnStyle::default);
        styles[column as usize].observe(value);
        Ok(())
    })?;
    let mut last_cells = vec![LastCells::default(); styles.len()];

    let file = SharedFile::temporary(temp_dir)?;
    let mut out = BufWriter::new(file.clone());
    let mut line = Vec::new();
    let mut text = String::new();
    let mut current = 0;
    let mut separators = 0;
    let mut offset = 0;
    let mut end_line = |line: &mut Vec<u8>, separators: u32, breaks: u32| {
        if !line.is_empty() {
            line.resize(line.len() + (end - first - 1 - separators) as usize, b',');
        }
        line.resize(line.len() + breaks as usize, b'\n');
        let written = out.write_all(line).map_err(|cause| spill_error(temp_dir, cause));
        let length = line.len();
        line.clear();
        written.map(|()| length)
    };
    cells(workbook, sheet, |row, column, value| {
        if row > current {
            offset += end_line(&mut line, separators, row - current)?;
            current = row;
            separators = 0;
        }
        line.resize(line.len() + (column - first - separators) as usize, b',');
        separators = column - first;
        text.clear();
        let style = &styles[column as usize];
        style.spell(value, dates, decimal, &mut text).expect("writing to a string");
        last_cells[column as usize].observe(value, &text, offset + line.len());
        push_cell(&mut line, text.as_bytes(), b',');
        Ok(())
    })?;
    end_line(&mut line, separators, 1)?;
    out.flush().map_err(|cause| spill_error(temp_dir, cause))?;
    let marks = styles.iter().map(|style| style.decimal(decimal));
    Ok((file, last_cells.into_iter().zip(marks).skip(first as usize).collect()))
}
