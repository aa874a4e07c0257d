//! Removing late rows from one lane, before any operator has buffered them.
//!
//! One test serves every operator. It looks at the time column that the operator uses. A row is
//! late if its value there is below the least value that a row at or after the watermark could
//! have. For a join that is a time below the watermark, and for a window an end that is not above
//! it.

use arrow::array::{Array, AsArray, UInt32Array};
use arrow::datatypes::DataType;
use thence_error::{Error, ErrorKind, Result, Setting, message};
use thence_exec::{RowLocator, from_ticks};
use thence_files::Fault;
use thence_files::output::to_text;
use thence_functions::ticks;
use thence_functions::types::{is_calendar, tick};
use thence_kernels::Pace;
use thence_kernels::calendar::SECOND;

use super::{Lane, Pulled, StreamContext, StreamOperator, chunk};
use crate::chunk::{Chunk, Marks};
use crate::operators::floor::{Base, Floor};

/// The operator that drops a lane's late rows, or fails the job at the first.
pub struct Late {
    pub input: Lane,
    pub column: usize,
    pub floor: Floor,
    pub base: Base,
    /// Whether a row with a null time is late. If not, the downstream operator handles it.
    pub needs_time: bool,
    /// The downstream operator, as error messages name it.
    pub operator: &'static str,
    pub has_failed: bool,
}

pub fn spelled(time: i64, data_type: &DataType) -> String {
    let text = from_ticks(&[time], data_type).and_then(|array| to_text(&array));
    text.map_or(time.to_string(), |text| text.as_string::<i32>().value(0).to_owned())
}

/// Formats a duration, as in `2h17m51.49s`.
fn length(nanos: i128) -> String {
    let minute = 60 * i128::from(SECOND);
    let counts = [
        (nanos / (1_440 * minute), "d"),
        (nanos / (60 * minute) % 24, "h"),
        (nanos / minute % 60, "m"),
    ];
    let whole = counts
        .into_iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, unit)| format!("{count}{unit}"));
    whole
        .chain((nanos % minute > 0).then(|| format!("{}s", (nanos % minute) as f64 / 1e9)))
        .collect()
}

impl Late {
    fn find(&self, chunk: &Chunk) -> Result<Vec<u32>> {
        let Marks { times, before } = chunk.marks();
        let column = &chunk.columns[self.column];
        let suspects = (0u32..)
            .zip(times.values().iter().zip(before))
            .filter(|(_, (time, before))| time < before);
        let mut late: Vec<u32> =
            suspects.map(|(row, _)| row).filter(|&row| column.is_valid(row as usize)).collect();
        if !late.is_empty() {
            let values = ticks(column)?;
            let marks = late.iter().map(|&row| before[row as usize]).collect();
            let floors = self.floor.of(&marks)?;
            let mut floors = floors.iter();
            late.retain(|&row| {
                floors.next().is_some_and(|&floor| values.value(row as usize) < floor)
            });
        }
        if let Some(nulls) = column.logical_nulls().filter(|_| self.needs_time) {
            late.extend((!nulls.inner()).set_indices_u32());
            late.sort_unstable();
        }
        Ok(late)
    }

    fn error(&self, chunk: &Chunk, row: usize) -> Error {
        let Base { name, data_type, pace } = &self.base;
        let Marks { times, before } = chunk.marks();
        let time = times.value(row);
        let watermark = before[row];
        let keeps =
            message!("pass {} or {}", Setting::Late.to("drop"), Setting::LateFile.taking("FILE"));
        let (problem, help) = if times.is_null(row) || chunk.columns[self.column].is_null(row) {
            (format!("it has no {name}"), message!("filter such rows out, or {}", keeps))
        } else {
            let lag = i128::from(watermark) - i128::from(time)
                + if let Pace::Lag(lag) = pace { i128::from(*lag) } else { 0 };
            let lag = match is_calendar(data_type) {
                true => length(lag * i128::from(tick(data_type))),
                false => lag.to_string(),
            };
            let cure = match pace {
                Pace::Lag(_) => format!("max_diff = '{lag}' would have admitted it"),
                Pace::Percentile(_) => {
                    format!("a watermark that lagged {lag} more would have admitted it")
                }
            };
            let [time, watermark] = [time, watermark].map(|ticks| spelled(ticks, data_type));
            (
                format!("its {name} is {time}, but the watermark was {watermark}"),
                message!("{}; to go on without such rows, {}", cure, keeps),
            )
        };
        let shown =
            chunk.trace.shown(row).map_or(String::new(), |text| format!("the row is {text}\n"));
        let error = Error::new(
            ErrorKind::Late,
            format!("a row is too late for {}: {problem}", self.operator),
        );
        chunk
            .trace
            .locate_row_error(Fault { row, error: error.help(message!("{}{}", shown, help)) })
    }

    fn count(&self, chunk: &Chunk, late: &[u32], cx: &mut StreamContext) -> Result<()> {
        // A row may have become several, as in a hop.
        let mut once = late.to_vec();
        once.dedup_by_key(|row| chunk.trace.origin_index(*row as usize));
        cx.late += once.len() as u64;
        if let Some(kept) = &mut cx.kept {
            let late_rows = chunk.take(&once.into())?;
            kept.push(
                late_rows.trace.whole(to_text(&from_ticks(
                    &late_rows.marks().before,
                    &self.base.data_type,
                )?)?)?,
            );
        }
        Ok(())
    }
}

impl StreamOperator for Late {
    fn pull(&mut self, cx: &mut StreamContext) -> Result<Pulled> {
        if let Some(failure) = cx.failure.as_ref().filter(|_| self.has_failed) {
            return Err(failure.clone());
        }
        let chunk = chunk!(self.input.pull(cx)?);
        let late = if chunk.rows == 0 { Vec::new() } else { self.find(&chunk)? };
        let Some(&first) = late.first() else { return Ok(Pulled::Chunk(chunk)) };
        if cx.drops_late {
            self.count(&chunk, &late, cx)?;
            let mut late = late.iter().peekable();
            let kept: UInt32Array =
                (0..chunk.rows as u32).filter(|row| late.next_if_eq(&row).is_none()).collect();
            return chunk.take(&kept).map(Pulled::Chunk);
        }
        // The results that were final before the late row are still emitted.
        self.count(&chunk, &[first], cx)?;
        let first = first as usize;
        self.has_failed = true;
        cx.failure.get_or_insert_with(|| self.error(&chunk, first));
        Ok(Pulled::Chunk(Chunk { frontier: chunk.marks().before[first], ..chunk.slice(0..first)? }))
    }

    fn inputs(&mut self) -> Vec<&mut Lane> {
        vec![&mut self.input]
    }
}
