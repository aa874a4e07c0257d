//! Finding a delimited file's separator and header from its first lines.

use std::borrow::Cow;
use std::collections::HashSet;
use std::io::Read;

use memchr::{memchr_iter, memchr2};
use thence_error::{Message, Position, Result, Setting, message};

use super::grid::{Grid, GridRow};
use crate::input::chunks::{newline_of, row_too_long, whole_lines};
use crate::input::encoding::TextSource;
use crate::input::source::{empty_file, read_error};
use crate::input::{Format, ReadOptions, fold_name};
use crate::limits::{ROW_BYTES, check_columns};
use crate::text::{Profile, trim};

/// The header is looked for among this many rows, and judged by them.
const SAMPLE_ROWS: usize = 200;

/// How a delimited file is laid out: its separator, its line end and its header.
#[derive(Debug)]
pub(super) struct Dialect {
    pub separator: u8,
    pub newline: u8,
    /// Whether a space follows each separator.
    pub spaced: bool,
    pub names: Vec<String>,
    /// The byte and the line at which the header ends.
    pub data_start: (usize, u64),
    /// The length of a typical row.
    pub row_bytes: usize,
}

impl Dialect {
    pub fn sniff(
        text: &TextSource,
        options: &ReadOptions,
        notices: &mut Vec<Message>,
    ) -> Result<Self> {
        let head = read_head(text, options.skip_rows.unwrap_or(0) + 20)?;
        let newline = newline_of(head.as_bytes());
        let line_at = |at: usize| 1 + memchr_iter(newline, &head.as_bytes()[..at]).count() as u64;

        let stated = excel_separator(&head);
        let skipped = options.skip_rows.unwrap_or(stated.is_some().into());
        let start = (0..skipped).try_fold(0, |at, _| Some(at + line_length(&head[at..])?));
        let start = start.unwrap_or(head.len());
        let body = &head[start..];

        let separators = match options.separator.or(stated) {
            Some(separator) => vec![separator],
            None if options.format == Some(Format::Tsv) => b"\t,;|".to_vec(),
            None => b",;\t|".to_vec(),
        };
        let expected: HashSet<String> =
            options.expected.iter().chain(&options.declared).map(|name| fold_name(name)).collect();
        let samples = separators.into_iter().map(|separator| DialectSample::new(body, separator));
        let mut samples: Vec<DialectSample> = samples.collect();
        // With a header only the first separator can read, that one reports the quote.
        let runaway = samples[0].grid.runaway_quote;
        let usual = samples[0].separator;
        samples.retain(|sample| !sample.rows.is_empty());
        let is_named = |sample: &DialectSample| {
            sample.rows.iter().any(|&row| sample.is_header(row, &expected))
        };
        if !options.declared.is_empty() && (options.no_header || !samples.iter().any(is_named)) {
            let fits =
                |sample: &&DialectSample| sample.rows[0].cells as usize == options.declared.len();
            let separator = samples.iter().find(fits).map_or(usual, |sample| sample.separator);
            let names = options.declared.clone();
            return Ok(Self {
                separator,
                newline,
                spaced: false,
                names,
                data_start: (start, line_at(start)),
                row_bytes: 64,
            });
        }
        let search = options.skip_rows.is_none() && !options.no_header;
        let judged = samples
            .iter()
            .map(|sample| (sample, if search { sample.header(&expected) } else { 0 }));
        // Of equal scores the last wins, so the likeliest separator goes last.
        let Some((sample, header)) =
            judged.rev().max_by_key(|(s, header)| s.score(*header, &expected))
        else {
            return Err(
                runaway.map_or_else(empty_file, |at| super::runaway_quote(line_at(start + at)))
            );
        };

        let row = sample.rows[header];
        let line = line_at(start + row.start as usize);
        check_columns(row.cells as usize).map_err(|error| error.at(Position::Line(line)))?;
        if header > 0 {
            notices.push(message!(
                "the header is on line {}, below a title (see {})",
                line.to_string(),
                Setting::SkipRows
            ));
        }
        let end = start + sample.grid.end(row, row.cells as usize - 1) as usize;
        let (end, names) = match options.no_header {
            true => (start, (0..row.cells).map(|column| format!("column{column}")).collect()),
            false => (end, sample.names(header)),
        };
        let separators =
            (1..row.cells as usize).map(|cell| sample.grid.end(row, cell - 1) as usize);
        let mut followers = separators.filter_map(|at| body.as_bytes().get(at + 1));
        Ok(Self {
            separator: sample.separator,
            newline,
            spaced: row.cells > 1 && followers.all(|byte| b" \r\n".contains(byte)) && {
                body.as_bytes().get(sample.grid.end(row, 0) as usize + 1) == Some(&b' ')
            },
            names,
            data_start: (end, line_at(end)),
            row_bytes: ((head.len() - end) / (sample.grid.rows.len() - header).max(1)).max(1),
        })
    }
}

/// Reads whole lines from the start of the file: at least `lines` of them, within reason.
fn read_head(text: &TextSource, lines: usize) -> Result<String> {
    let mut stream = text.stream(0)?;
    let mut head = Vec::new();
    loop {
        let wanted = head.len().max(60 << 10);
        if stream.by_ref().take(wanted as u64).read_to_end(&mut head).map_err(read_error)? < wanted
        {
            break;
        }
        let count = memchr_iter(newline_of(&head), &head).count();
        if count >= lines || (count + 18 >= lines && head.len() > 1 << 20) || head.len() > ROW_BYTES
        {
            head.truncate(whole_lines(&head));
            if head.is_empty() {
                return Err(row_too_long(1));
            }
            break;
        }
    }
    // Offsets must hold for the stream, so each invalid byte is replaced by exactly one `?`.
    let mut valid = String::with_capacity(head.len());
    for chunk in head.utf8_chunks() {
        valid += chunk.valid();
        valid.extend(chunk.invalid().iter().map(|_| '?'));
    }
    Ok(valid)
}

/// Returns the separator that Excel's `sep=;` states on the first line, if it is there.
fn excel_separator(head: &str) -> Option<u8> {
    match head.strip_prefix('"').unwrap_or(head).as_bytes() {
        &[b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', separator, b'\r' | b'\n' | b'"', ..] => {
            (separator.is_ascii_punctuation() || separator == b'\t').then_some(separator)
        }
        _ => None,
    }
    .filter(|&separator| separator != b'"')
}

/// The length of the first line, with its end.
fn line_length(text: &str) -> Option<usize> {
    let end = memchr2(b'\n', b'\r', text.as_bytes())?;
    Some(end + if text[end..].starts_with("\r\n") { 2 } else { 1 })
}

/// How well a separator explains the first rows. Scores compare field by field.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Score {
    /// How many of the expected names the header has.
    hits: usize,
    /// The share of the rows that are as wide as the header.
    alike_per_mille: usize,
    columns: u32,
}

/// The first rows, as one separator would cut them.
struct DialectSample<'a> {
    text: &'a str,
    separator: u8,
    grid: Grid,
    /// The first rows that are not blank.
    rows: Vec<GridRow>,
}

impl<'a> DialectSample<'a> {
    fn new(text: &'a str, separator: u8) -> Self {
        let grid = Grid::new(text.as_bytes(), separator);
        let mut sample = Self { text, separator, grid, rows: Vec::new() };
        let rows =
            sample.grid.rows.iter().copied().filter(|&row| sample.filled(row).next().is_some());
        sample.rows = rows.take(SAMPLE_ROWS).collect();
        sample
    }

    /// The cells of a row that are not blank.
    fn filled(&self, row: GridRow) -> impl Iterator<Item = Cow<'a, str>> {
        let cells = (0..row.cells as usize).map(move |cell| self.grid.cell(self.text, row, cell));
        cells.filter(|cell| !trim(cell).is_empty())
    }

    /// How many of the expected columns a row names.
    fn hits(&self, row: GridRow, expected: &HashSet<String>) -> usize {
        let names: HashSet<String> = self.filled(row).map(|cell| fold_name(&cell)).collect();
        names.intersection(expected).count()
    }

    /// Whether a row is a header of some declared columns, and not data that happens to hold a
    /// name.
    fn is_header(&self, row: GridRow, declared: &HashSet<String>) -> bool {
        let hits = self.hits(row, declared);
        hits > 0 && (hits == declared.len() || self.is_words(row) && 2 * hits >= declared.len())
    }

    /// Whether no cell is a number or a time.
    fn is_words(&self, row: GridRow) -> bool {
        let mut profile = Profile::default();
        self.filled(row).for_each(|cell| profile.observe(&cell));
        profile.times.count() + profile.numbers(profile.decimal()).count == 0
    }

    /// Returns the index of the header among `rows`.
    fn header(&self, expected: &HashSet<String>) -> usize {
        let hits: Vec<usize> = self.rows.iter().map(|&row| self.hits(row, expected)).collect();
        let max_hits = hits.iter().copied().max().unwrap_or(0);
        let mut widths: Vec<u32> = self.rows.iter().map(|row| row.cells).collect();
        widths.sort_unstable();
        let usual = widths[widths.len() / 2];
        let filled = |index: usize| self.filled(self.rows[index]).count();
        let fullest = (0..self.rows.len()).map(filled).max().unwrap_or(0).min(usual as usize);

        // A title or a note fills few of the columns, and a row of group names skips some.
        let is_full =
            |&index: &usize| self.rows[index].cells >= usual && filled(index) * 2 > fullest;
        let is_words = |&index: &usize| self.is_words(self.rows[index]);
        let candidates = || (0..self.rows.len()).filter(|&index| hits[index] == max_hits);
        if max_hits > 0 {
            let best = candidates().filter(is_full).find(is_words);
            return best.or(candidates().find(is_full)).or(candidates().next()).unwrap_or(0);
        }
        let first = candidates().find(is_full).unwrap_or(0);
        let next = first + 1;
        let has_groups =
            next < self.rows.len() && filled(next) > filled(first) + 1 && is_words(&next);
        let header = if has_groups { next } else { first };
        // A row of values under a narrower row of words is a faulty row under its header.
        let under_header = header == 1 && is_words(&0) && !is_words(&1) && filled(0) > 1;
        if under_header { 0 } else { header }
    }

    /// How well the separator explains the rows: greater is better.
    fn score(&self, header: usize, expected: &HashSet<String>) -> Score {
        let row = self.rows[header];
        let hits = self.hits(row, expected);
        let alike = self.rows[header..].iter().filter(|other| other.cells == row.cells).count();
        let is_table = (row.cells > 1 && (header == 0 || self.is_words(row))) || hits > 0;
        Score {
            hits,
            alike_per_mille: if is_table { alike * 1_000 / self.rows.len() } else { 0 },
            columns: row.cells.min(1_000) * u32::from(is_table),
        }
    }

    /// The header's names. Nameless columns at the end are dropped if they hold nothing.
    fn names(&self, header: usize) -> Vec<String> {
        let cell = |row, cell| trim(&self.grid.cell(self.text, row, cell)).to_owned();
        let row = self.rows[header];
        let mut width = row.cells as usize;
        while self.rows[header..].iter().all(|&row| cell(row, width - 1).is_empty()) {
            width -= 1;
        }
        let name = |i| Some(cell(row, i)).filter(|name| !name.is_empty());
        (0..width).map(|i| name(i).unwrap_or_else(|| format!("column{i}"))).collect()
    }
}
