//! Marking one partition's rows with its watermark, and noticing a partition that has gone quiet.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::datatypes::DataType;
use thence_error::{Message, Result, Setting, message};
use thence_exec::{from_ticks, watermarks};
use thence_functions::ticks;
use thence_functions::types::{is_calendar, tick};
use thence_kernels::{NO_WATERMARK, Watermark};

use super::late::spelled;
use super::{Lane, Pulled, StreamContext, StreamOperator};
use crate::chunk::{Chunk, Marks};
use crate::state::{Restoring, Saving, checkpoint_mismatch};

/// How long a partition holds rows back before the user is told.
const PATIENCE: Duration = Duration::from_secs(3);

/// The operator that advances one partition's watermark, and marks each row with it.
pub struct Marker {
    pub input: Lane,
    pub column: usize,
    pub data_type: DataType,
    pub watermark: Watermark,
    /// Whether the watermark is appended to the rows as a last column.
    pub shows: bool,
    /// The partition's index in [`Idleness::partitions`].
    pub partition: usize,
}

/// The progress of all a job's partitions, used to time out or report one that is idle.
#[derive(Default)]
pub struct Idleness {
    pub timeout: Option<Duration>,
    pub partitions: Vec<PartitionProgress>,
    /// Whether, in this pull, an operator has had rows that only a watermark held back.
    pub is_stalled: bool,
}

/// One partition's watermark, and how long it has been idle.
pub struct PartitionProgress {
    pub name: Arc<str>,
    data_type: DataType,
    /// The watermark that the partition's rows have reached, not counting idle time-outs.
    reached: i64,
    /// When the partition began to answer pulls with no rows, if it still does.
    quiet: Option<Instant>,
    is_reported: bool,
}

impl PartitionProgress {
    pub fn new(name: Arc<str>, data_type: DataType) -> Self {
        Self { name, data_type, reached: NO_WATERMARK, quiet: None, is_reported: false }
    }

    fn nanos(&self) -> i128 {
        if self.reached == NO_WATERMARK {
            i128::MIN
        } else {
            i128::from(self.reached) * i128::from(self.unit())
        }
    }

    fn unit(&self) -> i64 {
        if is_calendar(&self.data_type) { tick(&self.data_type) } else { 1 }
    }

    fn is_quiet(&self, now: Instant, length: Duration) -> bool {
        self.quiet.is_some_and(|since| now - since >= length)
    }
}

impl Idleness {
    /// Returns the watermark that a timed-out partition adopts: just past the greatest of any
    /// other.
    fn adopted(&self, index: usize, now: Instant) -> Option<i64> {
        let partition = &self.partitions[index];
        self.timeout.filter(|&timeout| partition.is_quiet(now, timeout))?;
        let is_peer = |&(other, peer): &(usize, &PartitionProgress)| {
            other != index
                && peer.reached != NO_WATERMARK
                && is_calendar(&peer.data_type) == is_calendar(&partition.data_type)
        };
        let greatest = self
            .partitions
            .iter()
            .enumerate()
            .filter(is_peer)
            .map(|(_, peer)| peer.nanos())
            .max()?;
        i64::try_from(greatest.div_euclid(partition.unit().into()) + 1).ok()
    }

    /// The least of some partitions' watermarks, as text.
    pub fn least(&self, marks: Vec<(usize, i64)>) -> Option<String> {
        let watermarks = marks.into_iter().map(|(index, mark)| (&self.partitions[index], mark));
        watermarks
            .min_by_key(|(partition, mark)| i128::from(*mark) * i128::from(partition.unit()))
            .map(|(partition, mark)| spelled(mark, &partition.data_type))
    }

    /// Names the quiet partition that is furthest behind, once, if it is holding rows back.
    pub fn notice(&mut self, now: Instant) -> Option<Message> {
        let is_stalled = std::mem::take(&mut self.is_stalled) && self.timeout.is_none();
        let quiet = self
            .partitions
            .iter_mut()
            .filter(|partition| is_stalled && partition.is_quiet(now, PATIENCE));
        let slowest = quiet.min_by_key(|partition| partition.nanos())?;
        let state = match slowest.reached {
            NO_WATERMARK => "has no watermark yet".to_owned(),
            reached => format!("has its watermark at {}", spelled(reached, &slowest.data_type)),
        };
        (!std::mem::replace(&mut slowest.is_reported, true)).then(|| {
            message!(
                "rows are waiting for {}, which is idle and {} (see {})",
                &*slowest.name,
                state,
                Setting::IdleTimeout
            )
        })
    }
}

impl StreamOperator for Marker {
    fn pull(&mut self, cx: &mut StreamContext) -> Result<Pulled> {
        let mut chunk = match self.input.pull(cx)? {
            Pulled::Chunk(chunk) => chunk,
            Pulled::End => {
                cx.idleness.partitions[self.partition].quiet = None;
                return Ok(Pulled::End);
            }
            Pulled::Waiting => {
                cx.idleness.partitions[self.partition].quiet.get_or_insert(cx.now);
                let adopted = cx
                    .idleness
                    .adopted(self.partition, cx.now)
                    .filter(|&watermark| watermark > self.watermark.value());
                adopted.inspect(|&watermark| self.watermark.raise(watermark));
                return Ok(adopted
                    .map_or(Pulled::Waiting, |watermark| Pulled::Chunk(Chunk::empty(watermark))));
            }
        };
        let partition = &mut cx.idleness.partitions[self.partition];
        partition.quiet = None;
        partition.is_reported = false;
        if chunk.rows > 0 {
            let times = ticks(&chunk.columns[self.column])?;
            let marks = watermarks(&mut self.watermark, &times);
            if self.shows {
                chunk.columns.push(from_ticks(&marks[1..], &self.data_type)?);
            }
            if marks[chunk.rows] > marks[0] || partition.reached == NO_WATERMARK {
                partition.reached = marks[chunk.rows];
            }
            chunk.marks = Some(Marks { times, before: marks.slice(0, chunk.rows) });
        }
        Ok(Pulled::Chunk(Chunk { frontier: self.watermark.value(), ..chunk }))
    }

    fn inputs(&mut self) -> Vec<&mut Lane> {
        vec![&mut self.input]
    }

    fn mark(&self) -> Option<(usize, i64)> {
        Some((self.partition, self.watermark.value())).filter(|mark| mark.1 != NO_WATERMARK)
    }

    fn save(&mut self, saving: &mut Saving) -> Result<()> {
        saving.numbers(self.watermark.state());
        Ok(())
    }

    fn restore(&mut self, restoring: &mut Restoring) -> Result<()> {
        self.watermark.restore(&restoring.list()?).ok_or_else(checkpoint_mismatch)
    }
}
