//! Finds the range of rows in each row's window frame.

use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::{cast, partition};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type};
use datafusion_common::ScalarValue;
use datafusion_expr::{WindowFrame, WindowFrameBound, WindowFrameUnits};
use thence_error::{Result, query_error};
use thence_functions::order::sort_form;
use thence_functions::types::{is_calendar, tick, zone_of};
use thence_functions::{exactly, shifted, ticks};
use thence_kernels::calendar::DAY;

use thence_parser::Exclusion;

use super::Window;

/// The columns of a [`Window`], sorted by its partitions and then by its order.
pub struct Sorted<'a> {
    window: &'a Window,
    pub rows: &'a RecordBatch,
    pub partitions: Vec<Range<usize>>,
    /// The rows that need a result. Any others are there only to be seen.
    pub needed: Range<usize>,
    /// If the rows are some of a partition: how many come before them, and how many it has in all.
    pub whole: Option<(usize, usize)>,
    peers: OnceCell<Vec<Range<usize>>>,
    /// The frames that were found last, which the next call often has too.
    last_frames: RefCell<Option<(WindowFrame, RowRanges)>>,
}

pub type RowRanges = Rc<Vec<Range<usize>>>;

/// Returns the runs of rows that are equal in their first `columns` columns.
pub fn runs(rows: &RecordBatch, columns: usize) -> Result<Vec<Range<usize>>> {
    let keys = rows.columns()[..columns].iter().map(sort_form).collect::<Result<Vec<_>>>()?;
    Ok(if keys.is_empty() {
        std::iter::once(0..rows.num_rows()).collect()
    } else {
        partition(&keys)?.ranges()
    })
}

/// Which end of a frame a bound is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Start,
    Stop,
}

/// The direction of a bound from its row, and its distance, which is null if it is unbounded.
fn signed_offset(bound: &WindowFrameBound) -> (i64, &ScalarValue) {
    match bound {
        WindowFrameBound::Preceding(offset) => (-1, offset),
        WindowFrameBound::CurrentRow => (0, &ScalarValue::UInt64(Some(0))),
        WindowFrameBound::Following(offset) => (1, offset),
    }
}

/// How many rows, or runs of peers, a bound lies after its row.
fn steps_to(bound: &WindowFrameBound) -> isize {
    const UNBOUNDED: u64 = 1 << 62;
    let (sign, offset) = signed_offset(bound);
    let count = match offset {
        ScalarValue::UInt64(Some(count)) => UNBOUNDED.min(*count),
        _ if offset.is_null() => UNBOUNDED,
        _ => 0,
    };
    sign as isize * count as isize
}

/// The place that is `steps` rows after `edge`, or the nearest within the partition.
#[inline]
fn row_edge(edge: usize, steps: isize, partition: &Range<usize>) -> usize {
    edge.saturating_add_signed(steps).max(partition.start).min(partition.end)
}

impl<'a> Sorted<'a> {
    pub fn of_partitions(
        window: &'a Window,
        rows: &'a RecordBatch,
        partitions: Vec<Range<usize>>,
    ) -> Self {
        Self { partitions, ..Self::of_one(window, rows, 0..rows.num_rows()) }
    }

    /// Wraps the rows of a single partition, of which those in `needed` need a result.
    pub fn of_one(window: &'a Window, rows: &'a RecordBatch, needed: Range<usize>) -> Self {
        let partitions = std::iter::once(0..rows.num_rows()).collect();
        Self {
            window,
            rows,
            partitions,
            needed,
            whole: None,
            peers: OnceCell::new(),
            last_frames: RefCell::default(),
        }
    }

    /// Each partition, with its runs of rows that the order does not tell apart.
    pub fn peers(&self) -> Result<impl Iterator<Item = (&Range<usize>, &[Range<usize>])>> {
        let mut rest = match self.peers.get() {
            Some(peers) => &peers[..],
            None => {
                let peers = runs(self.rows, self.window.partitions + self.window.order.len())?;
                self.peers.get_or_init(|| peers)
            }
        };
        Ok(self.partitions.iter().map(move |partition| {
            let count = rest.partition_point(|run| run.start < partition.end);
            (partition, rest.split_off(..count).unwrap_or_default())
        }))
    }

    /// Each row that needs a result, with its partition.
    pub fn wanted(&self) -> impl Iterator<Item = (usize, &Range<usize>)> {
        let rows = |partition| self.needed_among(partition).map(move |row| (row, partition));
        self.partitions.iter().flat_map(rows)
    }

    /// Collects a value for each of the [wanted](Self::wanted) rows, in a loop that knows its length.
    pub fn for_wanted<T>(&self, value: impl Fn(usize, &Range<usize>) -> T) -> Vec<T> {
        let mut values = Vec::with_capacity(self.needed.len());
        for partition in &self.partitions {
            values.extend(self.needed_among(partition).map(|row| value(row, partition)));
        }
        values
    }

    fn needed_among(&self, rows: &Range<usize>) -> Range<usize> {
        rows.start.max(self.needed.start)..rows.end.min(self.needed.end)
    }

    /// The column that the window is ordered by, if there is just one.
    pub fn only_key(&self) -> Option<&ArrayRef> {
        (self.window.order.len() == 1).then(|| self.key())
    }

    /// What is left of each of the `frames` of the needed rows, under an `EXCLUDE` clause: the rows
    /// before the gap, any within it, and those after it.
    pub fn without(
        &self,
        frames: &[Range<usize>],
        exclusion: Exclusion,
    ) -> Result<Vec<[Range<usize>; 3]>> {
        let units = match exclusion {
            Exclusion::CurrentRow => WindowFrameUnits::Rows,
            _ => WindowFrameUnits::Groups,
        };
        let own_row = WindowFrameBound::CurrentRow;
        let gaps = self.frames(&WindowFrame::new_bounds(units, own_row.clone(), own_row))?;
        let pieces = |((frame, gap), row): ((&Range<usize>, Range<usize>), usize)| {
            let within = |edge: usize| edge.clamp(frame.start, frame.end);
            let spared = row + usize::from(exclusion == Exclusion::Ties);
            [
                frame.start..within(gap.start),
                within(row)..within(spared),
                within(gap.end)..frame.end,
            ]
        };
        Ok(frames.iter().zip(gaps.iter().cloned()).zip(self.needed.clone()).map(pieces).collect())
    }

    /// The frame of each row that needs a result.
    pub fn frames(&self, frame: &WindowFrame) -> Result<RowRanges> {
        if let Some((_, frames)) = self.last_frames.take().filter(|(last, _)| last == frame) {
            self.last_frames.replace(Some((frame.clone(), frames.clone())));
            return Ok(frames);
        }
        let frames: RowRanges = if frame.units == WindowFrameUnits::Rows {
            let [first, last] = [&frame.start_bound, &frame.end_bound].map(steps_to);
            let frames = self.for_wanted(|row, partition| {
                let start = row_edge(row, first, partition);
                start..row_edge(row + 1, last, partition).max(start)
            });
            frames.into()
        } else {
            let starts = self.edges(frame.units, &frame.start_bound, End::Start, 0)?;
            let stops = self.edges(frame.units, &frame.end_bound, End::Stop, 0)?;
            Rc::new(
                starts.into_iter().zip(stops).map(|(start, stop)| start..stop.max(start)).collect(),
            )
        };
        self.last_frames.replace(Some((frame.clone(), frames.clone())));
        Ok(frames)
    }

    /// Returns the first row that the frame of any row yet to come can hold.
    pub fn still_needed(&self, frame: &WindowFrame) -> Result<usize> {
        // A month before 31 March at 01:00 is earlier than a month before 30 March at 23:00.
        let slack = match &frame.start_bound {
            WindowFrameBound::Preceding(ScalarValue::IntervalMonthDayNano(Some(span)))
                if span.months != 0
                    || (span.days != 0 && zone_of(self.key().data_type()).is_some()) =>
            {
                2 * DAY
            }
            _ => 0,
        };
        let last = Self::of_one(self.window, self.rows, self.needed.end - 1..self.needed.end);
        Ok(last.edges(frame.units, &frame.start_bound, End::Start, slack)?[0])
    }

    fn key(&self) -> &ArrayRef {
        self.rows.column(self.window.partitions)
    }

    /// One end of each frame. A frame of times is widened by `slack` nanoseconds.
    fn edges(
        &self,
        units: WindowFrameUnits,
        bound: &WindowFrameBound,
        end: End,
        slack: i64,
    ) -> Result<Vec<usize>> {
        let (sign, offset) = signed_offset(bound);
        if offset.is_null() {
            return Ok(self.for_wanted(|_, rows| if sign < 0 { rows.start } else { rows.end }));
        } else if units == WindowFrameUnits::Range && sign != 0 && !self.key().data_type().is_null()
        {
            return self.by_value(offset, sign, end, slack);
        }
        let is_stop = usize::from(end == End::Stop);
        let steps = steps_to(bound);
        if units == WindowFrameUnits::Rows {
            return Ok(self.for_wanted(|row, partition| row_edge(row + is_stop, steps, partition)));
        }
        let mut edges = Vec::with_capacity(self.needed.len());
        for (partition, runs) in self.peers()? {
            for (number, run) in runs.iter().enumerate() {
                let next = runs.get((number + is_stop).saturating_add_signed(steps));
                let wanted = self.needed_among(run).len();
                edges.extend(std::iter::repeat_n(
                    next.map_or(partition.end, |run| run.start),
                    wanted,
                ));
            }
        }
        Ok(edges)
    }

    /// One end of each `RANGE` frame, at an offset from the row's own key.
    fn by_value(
        &self,
        offset: &ScalarValue,
        sign: i64,
        end: End,
        slack: i64,
    ) -> Result<Vec<usize>> {
        let key = self.key();
        let direction = if self.window.order[0].descending { -1 } else { 1 };
        let Measured { values, moved } = measured(key, offset, sign * direction)?;
        let rising = |value: i128| value.saturating_mul(direction.into());
        let mut edges = Vec::with_capacity(self.needed.len());
        for partition in &self.partitions {
            let nulls = key.slice(partition.start, partition.len()).null_count();
            let (present, absent) = match self.window.order[0].nulls_first {
                true => (
                    partition.start + nulls..partition.end,
                    partition.start..partition.start + nulls,
                ),
                false => {
                    (partition.start..partition.end - nulls, partition.end - nulls..partition.end)
                }
            };
            let mut cursor = present.start;
            for row in self.needed_among(partition) {
                if absent.contains(&row) {
                    edges.push(if end == End::Start { absent.start } else { absent.end });
                    continue;
                }
                // Months are of several lengths, so the cursor sometimes goes back.
                let threshold = rising(moved(row))
                    .saturating_add(i128::from(end == End::Stop) - i128::from(slack));
                while cursor < present.end && rising(values[cursor]) < threshold {
                    cursor += 1;
                }
                while cursor > present.start && rising(values[cursor - 1]) >= threshold {
                    cursor -= 1;
                }
                edges.push(cursor);
            }
        }
        Ok(edges)
    }
}

/// A column's values as whole numbers in the same order, and each row's once an offset is added.
struct Measured {
    values: Vec<i128>,
    moved: Box<dyn Fn(usize) -> i128>,
}

/// Maps a float to an integer of the same order, in which NaN is last.
fn rank(float: f64) -> i128 {
    thence_kernels::ordinal_of_float(if float.is_nan() { f64::NAN } else { float + 0.0 }).into()
}

fn measured(key: &ArrayRef, offset: &ScalarValue, sign: i64) -> Result<Measured> {
    let (values, moved): (Vec<i128>, Box<dyn Fn(usize) -> i128>) = match *offset {
        ScalarValue::IntervalMonthDayNano(Some(span)) if is_calendar(key.data_type()) => {
            let ticks = ticks(key)?;
            let tick = i128::from(tick(key.data_type()));
            let zone = zone_of(key.data_type());
            let values = ticks.values().iter().map(|&ticks| i128::from(ticks) * tick).collect();
            (
                values,
                Box::new(move |row| shifted(i128::from(ticks.value(row)) * tick, span, sign, zone)),
            )
        }
        ScalarValue::Float64(Some(offset)) => {
            let floats =
                cast(key, &DataType::Float64)?.as_primitive::<Float64Type>().values().clone();
            let values = floats.iter().map(|&float| rank(float)).collect();
            (values, Box::new(move |row| rank(floats[row] + sign as f64 * offset)))
        }
        ScalarValue::Decimal128(Some(digits), _, offset_scale) => {
            let scale = match key.data_type() {
                DataType::Decimal32(_, scale)
                | DataType::Decimal64(_, scale)
                | DataType::Decimal128(_, scale) => offset_scale.max(*scale),
                _ => offset_scale,
            };
            let offset = digits
                .saturating_mul(10i128.pow((scale - offset_scale) as u32))
                .saturating_mul(sign.into());
            let numbers = exactly(key, &DataType::Decimal128(38, scale))?;
            let numbers = numbers.as_primitive::<Decimal128Type>().values().clone();
            (numbers.to_vec(), Box::new(move |row| numbers[row].saturating_add(offset)))
        }
        _ => return Err(query_error(format!("a RANGE frame cannot be measured in {offset}"))),
    };
    Ok(Measured { values, moved })
}
