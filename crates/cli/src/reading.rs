//! The flags that override guesses about the inputs. Each is for both sides, or for one.

use std::path::PathBuf;

use clap::Args;
use thence_error::Choice;
use thence_files::input::{Encoding, Format, ReadOptions, separator};
use thence_files::text::{DateOrder, Decimal, Spelling};
use thence_join::{Epoch, EpochUnit, Input, Side};
use thence_runtime::quantities::parse_lines;

/// A value, and the side that it is for if it is not for both.
type Sided<T> = (Option<Side>, T);

#[derive(Args)]
#[command(next_help_heading = "Input (for both sides, or for one as in --date-order right=mdy)")]
pub struct InputFlags {
    /// csv, tsv, parquet, jsonl, arrow or xlsx
    #[arg(long, value_name = "FORMAT", value_parser = sided(Format::choose))]
    input_format: Vec<Sided<Format>>,
    /// The character between cells, or the word tab
    #[arg(long, value_name = "CHAR", value_parser = sided(separator))]
    separator: Vec<Sided<u8>>,
    /// Such as utf-8, utf-16, windows-1252 or shift_jis
    #[arg(long, value_name = "NAME", value_parser = sided(str::parse::<Encoding>))]
    encoding: Vec<Sided<Encoding>>,
    /// The number of lines above the header
    #[arg(long, value_name = "N", value_parser = sided(parse_lines))]
    skip_rows: Vec<Sided<usize>>,
    /// Let rows leave out their empty last cells
    #[arg(long)]
    pad_rows: bool,
    /// The sheet of a workbook
    #[arg(long, value_name = "NAME", value_parser = sided(str::parse::<String>))]
    sheet: Vec<Sided<String>>,
    /// The decimal mark: point or comma
    #[arg(long, value_name = "MARK", value_parser = sided(Decimal::choose))]
    decimal: Vec<Sided<Decimal>>,
    /// How to read 03/04/2024: dmy or mdy (or ymd, for 24/04/03)
    #[arg(long, value_name = "ORDER", value_parser = sided(DateOrder::choose))]
    date_order: Vec<Sided<DateOrder>>,
    /// What times stored as numbers count: s, ms, us or ns since 1970, or excel days
    #[arg(long, value_name = "UNIT", value_parser = sided(EpochUnit::choose))]
    epoch: Vec<Sided<EpochUnit>>,
    /// Columns that stay text, whatever they look like
    #[arg(long, value_name = "COLS", value_parser = sided(str::parse::<String>))]
    text: Vec<Sided<String>>,
}

impl InputFlags {
    pub fn input(&self, side: Side, path: PathBuf) -> Input {
        let text = self.text.iter().filter(|(only, _)| only.is_none_or(|only| only == side));
        let read = ReadOptions {
            format: for_side(&self.input_format, side),
            separator: for_side(&self.separator, side),
            encoding: for_side(&self.encoding, side),
            skip_rows: for_side(&self.skip_rows, side),
            pad_rows: self.pad_rows,
            sheet: for_side(&self.sheet, side),
            spelling: Spelling {
                date_order: for_side(&self.date_order, side),
                decimal: for_side(&self.decimal, side),
            },
            text: text.flat_map(|(_, names)| names.split(',')).map(str::to_owned).collect(),
            ..ReadOptions::default()
        };
        Input { path, frame: None, read, epoch: for_side(&self.epoch, side).map(Epoch::from) }
    }
}

/// Returns the last value given for this side alone, or else the last given for both.
fn for_side<T: Clone>(values: &[Sided<T>], side: Side) -> Option<T> {
    let last = |wanted| values.iter().rfind(|(only, _)| *only == wanted);
    last(Some(side)).or(last(None)).map(|(_, value)| value.clone())
}

/// Wraps a value's parser so that it also takes a `left=` or `right=` prefix.
fn sided<T, E>(
    parse: impl Fn(&str) -> Result<T, E> + Clone,
) -> impl Fn(&str) -> Result<Sided<T>, E> + Clone {
    move |text| match text.split_once('=') {
        Some(("left", value)) => Ok((Some(Side::Left), parse(value)?)),
        Some(("right", value)) => Ok((Some(Side::Right), parse(value)?)),
        _ => Ok((None, parse(text)?)),
    }
}
