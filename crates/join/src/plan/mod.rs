//! From options and surveyed tables to a [`Plan`]: how to read each side, match, and write.

mod key_kinds;
mod keys;
mod layout;
mod left;
mod payload;
mod right;

use std::sync::Arc;

use thence_error::{Error, ErrorKind, Message, Result, Setting, message};
use thence_files::input::{Extent, Part, PartSize, Share, Size, Slice, Survey, Table};
use thence_files::output::{OutputColumn, OutputFormat};
use thence_files::text::quote;
use thence_kernels::Tick;
use thence_runtime::{Tasks, Workers, ready, then};

use self::layout::OutputLayout;
use self::left::Left;
use self::payload::Payload;
use self::right::Right;
use crate::times::{Terms, TickWidth, TimeColumn, TimeColumns, Timing, Wait};
use crate::{AsOfPlan, JoinOptions, LeftRows, Midnights, RightPart, RightTimeColumns, Sides};

pub use self::layout::{Side, SideColumn};

/// The indices of the columns that the options name, and the layout of the output.
pub(crate) struct JoinColumns {
    /// Each key's column index on the left and on the right.
    keys: Vec<[usize; 2]>,
    at: usize,
    known: usize,
    event: Option<usize>,
    pub layout: OutputLayout,
}

impl JoinColumns {
    pub fn find(options: &JoinOptions, left: &Table, right: &Table) -> Result<Self> {
        let pair = |key: &crate::KeyNames| Ok([left.find(&key.left)?, right.find(&key.right)?]);
        let keys = options.by.iter().map(pair).collect::<Result<Vec<_>>>()?;
        let at = left.find(&options.at)?;
        let known = right.find(&options.known)?;
        Ok(Self {
            at,
            known,
            event: options.event.as_deref().map(|name| right.find(name)).transpose()?,
            layout: OutputLayout::new([left, right], &keys, known, options)?,
            keys,
        })
    }

    /// The left columns that matching reads.
    pub fn left_columns(&self) -> Vec<usize> {
        self.keys.iter().map(|key| key[0]).chain([self.at]).collect()
    }

    pub fn right_columns(&self) -> Vec<usize> {
        self.keys.iter().map(|key| key[1]).chain([self.known]).chain(self.event).collect()
    }
}

pub(crate) struct Plan<'a> {
    pub options: &'a JoinOptions,
    pub as_of: AsOfPlan,
    pub left: Left<'a>,
    pub right: Right<'a>,
    pub columns: Vec<OutputColumn>,
    pub notices: Vec<Message>,
}

impl<'a> Plan<'a> {
    /// Plans a join from the surveys of both sides.
    pub fn new(
        options: &'a JoinOptions,
        join_columns: &'a JoinColumns,
        surveys: &[Survey<'a>; 2],
        extent: Extent,
        width: TickWidth,
    ) -> Result<Self> {
        let [left_survey, right_survey] = surveys;
        let layout = &join_columns.layout;
        let is_typed = options.output.format.separator().is_none();
        for (side, (survey, output)) in
            surveys.iter().zip([&layout.left, &layout.right]).enumerate()
        {
            let typed = output.iter().filter(|_| is_typed).map(|(column, _)| *column);
            let mut needed = join_columns.keys.iter().map(|key| key[side]).chain(typed);
            if extent == Extent::Sample && needed.any(|column| survey.needs_more(column)) {
                return Err(Error::new(ErrorKind::Type, "the sample does not settle every type"));
            }
        }

        let mut notices = Vec::new();
        let timing = timing(options, join_columns, surveys, width, &mut notices)?;
        let [left_keys, right_keys] =
            key_kinds::readers(&join_columns.keys, surveys, options.timezone)?;
        let right_clocks: Vec<_> = [&timing.known].into_iter().chain(&timing.event).collect();
        let left_payload =
            Payload::new(left_survey, &layout.left, &[&timing.at], is_typed, &mut notices);
        let right_payload =
            Payload::new(right_survey, &layout.right, &right_clocks, is_typed, &mut notices);

        let bytes = options.resources.part_bytes;
        let right_size =
            PartSize { bytes, text_bytes: bytes.div_ceil(4).min(8 << 20), rows: 1 << 21 };
        let left_size = left_part_size(options, right_size, right_payload.size().row_bytes());
        let left = Left::new(left_keys, join_columns.at, left_payload, left_size, layout, options);
        let as_of = AsOfPlan { timing, findings: Arc::default() };
        let times = RightTimeColumns { known: join_columns.known, event: join_columns.event };
        let right = Right::new(&as_of, right_keys, times, right_payload, right_size);
        let columns = layout.arrange(left.output_columns(), right.payload.output_columns());
        Ok(Self { options, as_of, left, right, columns, notices })
    }

    /// Once both sides have been read, fails if the known times may be dates stored as midnights.
    pub fn check_midnights(&self) -> Result<()> {
        if !self.as_of.findings.midnights.is_ambiguous() {
            return Ok(());
        }
        let JoinOptions { at, known, .. } = self.options;
        let error = Error::new(ErrorKind::Usage, Midnights::complaint(&quote(known), &quote(at)));
        Err(error.in_file(self.right.payload.table.name()).in_column(known).help(message!(
            "if they are dates, pass {} to use each once its day has ended; \
             if the rows were known at midnight, pass {}",
            Setting::Delay.to("1d"),
            Setting::Delay.to("0s")
        )))
    }

    /// Restricts each side's later scans to its share.
    pub fn share(&mut self, [left, right]: [Option<Share>; 2]) {
        self.left.share(left);
        self.right.share = right;
        self.columns.iter_mut().for_each(|column| column.copied = false);
    }
}

impl<'a> Sides<'a> for &'a Plan<'a> {
    type Part = Part<'a>;

    fn sizes(&self) -> [Size; 2] {
        [self.left.size(), self.right.size()]
    }

    fn left<'s>(&self, _: Workers<'s, 'a>) -> Result<Tasks<'s, 'a, Part<'a>>> {
        Ok(then(ready(self.left.scan()), Slice::load))
    }

    fn right<'s>(&self, _: Workers<'s, 'a>) -> Result<Tasks<'s, 'a, Part<'a>>> {
        Ok(then(ready(self.right.scan()), Slice::load))
    }

    fn rows(part: &Part<'a>) -> usize {
        part.rows()
    }

    fn read_left<T: Tick>(&self, part: &Part<'a>) -> Result<LeftRows<T>> {
        self.left.read(part, &self.as_of)
    }

    fn read_right<T: Tick>(&self, part: &Part<'a>) -> Result<RightPart> {
        self.right.read::<T>(part, &self.as_of)
    }
}

/// Chooses the size of left parts. Each becomes one block of output, so its size allows for the
/// right columns.
fn left_part_size(options: &JoinOptions, size: PartSize, right_row_bytes: usize) -> PartSize {
    let (bytes, text_bytes) = match options.output.format {
        // Each part is a row group, and large ones compress and scan better.
        OutputFormat::Parquet | OutputFormat::Arrow => (size.bytes, size.text_bytes),
        // Text is several times the size of its values, and small parts stay in the cache.
        _ => (size.bytes.div_ceil(4), size.text_bytes.min(1 << 20)),
    };
    PartSize { bytes, text_bytes, rows: (bytes / right_row_bytes).clamp(1, size.rows) }
}

/// Plans how the time columns that the options name are read and compared.
fn timing(
    options: &JoinOptions,
    join_columns: &JoinColumns,
    [left, right]: &[Survey<'_>; 2],
    width: TickWidth,
    notices: &mut Vec<Message>,
) -> Result<Timing> {
    let of_right = |column| TimeColumn::surveyed(right, column, options.right.epoch);
    let columns = TimeColumns {
        at: TimeColumn::surveyed(left, join_columns.at, options.left.epoch)?,
        known: of_right(join_columns.known)?,
        event: join_columns.event.map(of_right).transpose()?,
    };
    let JoinOptions { direction, strict, delay, within, max_age, timezone, .. } = *options;
    let wait = Wait { delay, zones: timezone.map(|zone| [zone; 2]), ..Wait::default() };
    let terms = Terms { direction, strict, within, max_age, wait, trusts_midnights: false };
    Timing::surveyed(columns, terms, width, notices)
}
