//! Copying the rows of one file that a filter keeps.
//!
//! Text is copied line by line, so that its encoding, its title rows and its spellings stay.

use std::io;
use std::io::{BufRead, BufReader};

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use thence_error::{Error, ErrorKind, Position, Result, Setting, message};

use super::encoding::TextSource;
use super::reader::{Out, PartSize, Reader, RowFilter};
use super::source::read_error;

pub(super) fn write_error(cause: io::Error) -> Error {
    Error::io("write a copy", cause)
        .help(message!("{} names another folder for it", Setting::TempDir))
}

pub(super) fn kept(batch: &RecordBatch, keeps: RowFilter<'_>) -> Result<RecordBatch> {
    let mask: Vec<bool> = (0..batch.num_rows()).map(|_| keeps()).collect::<Result<_>>()?;
    Ok(filter_record_batch(batch, &BooleanArray::from(mask))?)
}

/// Copies the lines of the rows to keep. A row has the lines from its own up to the next row's. The
/// lines before the first row are always kept.
pub(super) fn copy_lines(
    reader: &dyn Reader,
    text: &TextSource,
    newline: u8,
    keeps: RowFilter<'_>,
    out: Out<'_>,
) -> Result<()> {
    let mut stream = BufReader::new(text.source.stream()?);
    let end = text.stored(newline);
    let mut bytes = vec![0; text.bom];
    io::Read::read_exact(&mut stream, &mut bytes).map_err(read_error)?;
    out.write_all(&bytes).map_err(write_error)?;
    let mut next = 1;
    let mut copy_up_to = |line: u64, is_kept: bool| {
        while next < line {
            bytes.clear();
            while !(bytes.ends_with(&end) && bytes.len().is_multiple_of(end.len())) {
                if stream.read_until(end[end.len() - 1], &mut bytes).map_err(read_error)? == 0 {
                    next = line - 1;
                    break;
                }
            }
            out.write_all(if is_kept { &bytes } else { &[] }).map_err(write_error)?;
            next += 1;
        }
        Ok::<_, Error>(())
    };
    let mut last = (0, true);
    let size = PartSize { bytes: 4 << 20, text_bytes: 1 << 20, rows: 1 << 20 };
    for pending in reader.scan(Vec::new(), size)? {
        let rows = pending?()?;
        for row in 0..rows.count() {
            let line = rows.position(row).number();
            let is_kept = keeps()?;
            if last == (line, !is_kept) {
                let error =
                    Error::new(ErrorKind::Malformed, "the file has more than one kind of line end");
                return Err(error.at(Position::Line(line)).help("save it again, with one kind"));
            }
            copy_up_to(line, last.1)?;
            last = (line, is_kept);
        }
    }
    copy_up_to(u64::MAX, last.1)
}
