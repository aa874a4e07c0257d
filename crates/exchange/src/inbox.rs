//! Reading what an earlier stage has sent.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::{cast, interleave};
use arrow::datatypes::{DataType, Schema, UInt32Type, UInt64Type};
use serde::{Deserialize, Serialize};
use thence_error::{Result, lock};
use thence_files::input::Size;
use thence_runtime::record;

use crate::packet::{FAILED, Trailer, decode};
use crate::{ROW_BITS, ShuffleReader, from_json};

/// What a task reports when it ends: its statistics, and a report for the client.
#[derive(Clone, Serialize, Deserialize)]
pub struct Note {
    pub stage: usize,
    pub task: usize,
    pub executor: String,
    pub seconds: f64,
    /// How many rows the task sent on.
    pub rows: u64,
    pub bytes: u64,
    /// The task's report, as JSON.
    pub report: String,
}

/// The notes that have been received, shared by the readers of a task's or a client's inputs.
#[derive(Clone, Default)]
pub struct Notes(Arc<Mutex<BTreeMap<(usize, usize), Note>>>);

impl Notes {
    /// Returns the notes that came with the rows read so far, in order of stage and task.
    pub fn all(&self) -> Vec<Note> {
        lock(&self.0).values().cloned().collect()
    }
}

/// How rows from several senders become one sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    /// All the rows of each sender, in order of sender.
    InTurn,
    /// As `InTurn`, and the last column becomes each row's number, as if this many senders came
    /// before the first.
    Numbered(usize),
    /// Merged by the row numbers in the last column, which is dropped.
    Merged,
}

type ReceivedBatches = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

/// The rows that one stage has sent to one receiver.
pub struct Inbox {
    shuffle_reader: Arc<dyn ShuffleReader>,
    /// The index of each sender's shuffle block, in order of sender.
    blocks: Vec<usize>,
    notes: Notes,
    /// The estimated size of all the rows.
    pub size: Size,
}

impl Inbox {
    pub fn new(shuffle_reader: Arc<dyn ShuffleReader>, notes: &Notes) -> Result<Self> {
        let mut by_sender = BTreeMap::new();
        for (block, bytes) in shuffle_reader.blocks().into_iter().enumerate() {
            let Some(first) = shuffle_reader.open(block)?.next().transpose()? else { continue };
            let (trailer, _) = Trailer::of(&first)?;
            let rows = bytes as f64 / trailer.bytes.max(1) as f64 * f64::from(trailer.rows);
            // If a task ran twice, its later shuffle block replaces the earlier.
            by_sender.insert(trailer.sender, (block, Size { rows: rows as u64, bytes }));
        }
        Ok(Self {
            shuffle_reader,
            blocks: by_sender.values().map(|sent| sent.0).collect(),
            notes: notes.clone(),
            size: by_sender.values().map(|sent| sent.1).sum(),
        })
    }

    /// Reads the rows. Text may come as dictionaries, unless the rows are merged.
    pub fn rows(&self, arrival: Arrival) -> ReceivedBatches {
        let shuffle_reader = self.shuffle_reader.clone();
        let notes = self.notes.clone();
        let blocks = self.blocks.clone().into_iter().map(move |block| -> ReceivedBatches {
            let notes = notes.clone();
            let packets = shuffle_reader
                .open(block)
                .unwrap_or_else(|error| Box::new([Err(error)].into_iter()));
            Box::new(packets.filter_map(move |packet| {
                packet.and_then(|packet| unpack(&packet, arrival, &notes)).transpose()
            }))
        });
        if arrival != Arrival::Merged {
            return Box::new(blocks.flatten());
        }
        let mut heads: Vec<_> = blocks
            .map(|batches| MergeInput {
                batches,
                rest: RecordBatch::new_empty(Schema::empty().into()),
            })
            .collect();
        Box::new(std::iter::from_fn(move || merge(&mut heads).transpose()))
    }
}

/// Decodes a packet. One that holds notes adds them to `notes`, and gives no batch.
fn unpack(
    packet: &arrow::buffer::Buffer,
    arrival: Arrival,
    notes: &Notes,
) -> Result<Option<RecordBatch>> {
    let (Trailer { sender, rows, before, .. }, body) = Trailer::of(packet)?;
    if before == FAILED {
        return Err(from_json(&body)?);
    } else if rows == 0 {
        lock(&notes.0).extend(
            from_json::<Vec<Note>>(&body)?.into_iter().map(|note| ((note.stage, note.task), note)),
        );
        return Ok(None);
    }
    let mut arrays = decode(body)?;
    match (arrival, arrays.last_mut()) {
        (Arrival::Numbered(earlier), Some(row_indices)) => {
            let first = (earlier as u64 + u64::from(sender)) << ROW_BITS | before;
            *row_indices = Arc::new(
                row_indices
                    .as_primitive::<UInt32Type>()
                    .unary::<_, UInt64Type>(|row| first + u64::from(row)),
            );
        }
        (Arrival::Merged, _) => {
            let plain = |array: &ArrayRef| {
                if let DataType::Dictionary(_, values) = array.data_type() {
                    cast(array, values)
                } else {
                    Ok(array.clone())
                }
            };
            arrays = arrays.iter().map(plain).collect::<Result<_, _>>()?;
        }
        _ => {}
    }
    record(arrays, rows as usize).map(Some)
}

fn numbers(batch: &RecordBatch) -> &[u64] {
    batch.column(batch.num_columns() - 1).as_primitive::<UInt64Type>().values()
}

/// A shuffle block that is being merged.
struct MergeInput {
    batches: ReceivedBatches,
    /// What is left of the current batch.
    rest: RecordBatch,
}

/// Merges the next rows of some shuffle blocks by row number. Rows with one number are all in one
/// block.
fn merge(heads: &mut Vec<MergeInput>) -> Result<Option<RecordBatch>> {
    for MergeInput { batches, rest } in heads.iter_mut().filter(|head| head.rest.num_rows() == 0) {
        batches.next().transpose()?.into_iter().for_each(|batch| *rest = batch);
    }
    heads.retain(|head| head.rest.num_rows() > 0);
    let Some(end) = heads.iter().filter_map(|head| numbers(&head.rest).last().copied()).min()
    else {
        return Ok(None);
    };
    let mut numbered_rows: Vec<(u64, u32, u32)> = Vec::new();
    let counts: Vec<usize> = heads
        .iter()
        .map(|head| numbers(&head.rest).partition_point(|number| *number <= end))
        .collect();
    for (block, (head, &count)) in (0..).zip(heads.iter().zip(&counts)) {
        numbered_rows.extend(
            (0..).zip(&numbers(&head.rest)[..count]).map(|(row, number)| (*number, block, row)),
        );
    }
    let indices = sorted(numbered_rows);
    let column = |column: usize| {
        interleave(
            &heads.iter().map(|head| head.rest.column(column) as &dyn Array).collect::<Vec<_>>(),
            &indices,
        )
    };
    let arrays = (0..heads[0].rest.num_columns() - 1).map(column).collect::<Result<_, _>>()?;
    heads.iter_mut().zip(counts).for_each(|(MergeInput { rest, .. }, count)| {
        *rest = rest.slice(count, rest.num_rows() - count)
    });
    record(arrays, indices.len()).map(Some)
}

/// Orders `(number, block, row)` entries by number, and returns each one's block and row index. If
/// the numbers have no gaps or repeats, each gives its row's position and no sort is needed.
fn sorted(mut numbered_rows: Vec<(u64, u32, u32)>) -> Vec<(usize, usize)> {
    let first_number = numbered_rows.iter().map(|row| row.0).min().unwrap_or(0);
    let mut indices = vec![(usize::MAX, 0); numbered_rows.len()];
    let mut fits = |&(number, block, row): &(u64, u32, u32)| {
        indices
            .get_mut((number - first_number) as usize)
            .filter(|slot| slot.0 == usize::MAX)
            .map(|slot| *slot = (block as usize, row as usize))
    };
    if numbered_rows.iter().all(|row| fits(row).is_some()) {
        return indices;
    }
    numbered_rows.sort_by_key(|row| row.0);
    numbered_rows.into_iter().map(|row| (row.1 as usize, row.2 as usize)).collect()
}
