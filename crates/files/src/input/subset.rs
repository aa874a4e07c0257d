//! Copies of a table's files with only some of their rows, for another program to read.
//!
//! Text is copied line by line, so that its encoding, its title rows and its spellings stay.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use flate2::write::GzEncoder;
use thence_error::{Error, ErrorKind, Position, Result, Setting, message};
use thence_storage::root_of;

use super::encoding::Text;
use super::reader::Reader;
use super::source::read_error;
use super::{Format, PartSize, Table};
use crate::output::Compression;

/// Says of each row in turn whether to keep it.
pub type Keeps<'k> = &'k mut dyn FnMut() -> Result<bool>;

pub(super) type Out<'o> = &'o mut (dyn Write + Send);

impl Table {
    /// Whether any of the table's files is a workbook, whose copy is CSV.
    pub fn is_workbook(&self) -> bool {
        self.files.iter().any(|file| file.format == Format::Xlsx)
    }

    /// Writes the copies inside `folder`, and returns the file, folder or pattern that names them.
    pub fn copy_rows(&self, keeps: Keeps<'_>, folder: &Path) -> Result<PathBuf> {
        let root = root_of(self.location.name());
        let moved = |path: &Path| {
            let relative = path.strip_prefix(root).unwrap_or(path).components();
            let mut moved = folder.join(
                relative
                    .filter(|component| matches!(component, Component::Normal(_)))
                    .collect::<PathBuf>(),
            );
            if Format::of_name(&moved.file_name().unwrap_or_default().to_string_lossy())
                == Some(Format::Xlsx)
            {
                moved.set_extension("csv");
            }
            moved
        };
        for file in &self.files {
            let path = moved(file.location.name());
            fs::create_dir_all(path.parent().unwrap_or(folder)).map_err(write_error)?;
            let mut out = BufWriter::new(File::create(&path).map_err(write_error)?);
            let mut copy =
                |out: Out<'_>| file.reader.copy(keeps, out).map_err(|error| file.explain(error));
            match Compression::of_name(&path.to_string_lossy()) {
                Some(Compression::Gzip) => {
                    let mut encoder = GzEncoder::new(&mut out, flate2::Compression::fast());
                    copy(&mut encoder)?;
                    encoder.finish().map_err(write_error)?;
                }
                Some(_) => {
                    let mut encoder = zstd::Encoder::new(&mut out, 1).map_err(write_error)?;
                    encoder.include_checksum(true).map_err(write_error)?;
                    copy(&mut encoder)?;
                    encoder.finish().map_err(write_error)?;
                }
                None => copy(&mut out)?,
            }
            out.flush().map_err(write_error)?;
        }
        Ok(moved(self.location.name()))
    }
}

pub(super) fn write_error(cause: io::Error) -> Error {
    Error::io("write a copy", cause)
        .help(message!("{} names another folder for it", Setting::TempDir))
}

pub(super) fn kept(batch: &RecordBatch, keeps: Keeps<'_>) -> Result<RecordBatch> {
    let mask: Vec<bool> = (0..batch.num_rows()).map(|_| keeps()).collect::<Result<_>>()?;
    Ok(filter_record_batch(batch, &BooleanArray::from(mask))?)
}

/// Copies the lines of the rows to keep. A row has the lines from its own up to the next row's. The
/// lines before the first row are always kept.
pub(super) fn copy_lines(
    reader: &dyn Reader,
    (text, newline): (&Text, u8),
    keeps: Keeps<'_>,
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
