//! Reading what an earlier stage has sent.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::{cast, interleave};
use arrow::datatypes::{DataType, UInt32Type, UInt64Type};
use serde::{Deserialize, Serialize};
use thence_files::input::Size;
use thence_files::{Result, lock, record};

use crate::packet::{FAILED, Trailer, decode};
use crate::{ROW_BITS, ShuffleReader, from_json};

/// What a task says when it ends.
#[derive(Clone, Serialize, Deserialize)]
pub struct Note {
    pub stage: usize,
    pub task: usize,
    pub executor: String,
    pub seconds: f64,
    /// What it sent on.
    pub rows: u64,
    pub bytes: u64,
    /// JSON.
    pub said: String,
}

#[derive(Clone, Default)]
pub struct Notes(Arc<Mutex<BTreeMap<(usize, usize), Note>>>);

impl Notes {
    /// Those that have come with the rows that have been read, by stage and task.
    pub fn all(&self) -> Vec<Note> {
        lock(&self.0).values().cloned().collect()
    }
}

/// How rows from several senders become one sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    InTurn,
    /// In turn, and the last column becomes each row's number, as if so many senders came before the first.
    Numbered(usize),
    /// By the numbers in the last column, which is dropped.
    Merged,
}

type Batches = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

pub struct Inbox {
    shuffle_reader: Arc<dyn ShuffleReader>,
    /// By sender.
    blocks: Vec<usize>,
    notes: Notes,
    /// An estimate.
    pub size: Size,
}

impl Inbox {
    pub fn new(shuffle_reader: Arc<dyn ShuffleReader>, notes: &Notes) -> Result<Self> {
        let mut by_sender = BTreeMap::new();
        for (block, bytes) in shuffle_reader.blocks().into_iter().enumerate() {
            let Some(first) = shuffle_reader.open(block)?.next().transpose()? else { continue };
            let (trailer, _) = Trailer::of(&first)?;
            let rows = bytes as f64 / trailer.bytes.max(1) as f64 * f64::from(trailer.rows);
            // Of a task that ran twice, the later bundle replaces the earlier.
            by_sender.insert(trailer.sender, (block, Size { rows: rows as u64, bytes }));
        }
        Ok(Self {
            shuffle_reader,
            blocks: by_sender.values().map(|own| own.0).collect(),
            notes: notes.clone(),
            size: by_sender.values().map(|own| own.1).sum(),
        })
    }

    /// Text may come as dictionaries, unless the rows are merged.
    pub fn rows(&self, arrival: Arrival) -> Batches {
        let shuffle_reader = self.shuffle_reader.clone();
        let notes = self.notes.clone();
        let blocks = self.blocks.clone().into_iter().map(move |block| -> Batches {
            let notes = notes.clone();
            let packets = shuffle_reader
                .open(block)
                .unwrap_or_else(|error| Box::new([Err(error)].into_iter()));
            Box::new(packets.filter_map(move |own| {
                own.and_then(|own| unpack(&own, arrival, &notes)).transpose()
            }))
        });
        if arrival != Arrival::Merged {
            return Box::new(blocks.flatten());
        }
        let mut heads: Vec<_> = blocks
            .map(|own| (own, RecordBatch::new_empty(arrow::datatypes::Schema::empty().into())))
            .collect();
        Box::new(std::iter::from_fn(move || merge(&mut heads).transpose()))
    }
}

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
            from_json::<Vec<Note>>(&body)?.into_iter().map(|own| ((own.stage, own.task), own)),
        );
        return Ok(None);
    }
    let mut arrays = decode(body)?;
    match (arrival, arrays.last_mut()) {
        (Arrival::Numbered(earlier), Some(places)) => {
            let first = (earlier as u64 + u64::from(sender)) << ROW_BITS | before;
            *places = Arc::new(
                places
                    .as_primitive::<UInt32Type>()
                    .unary::<_, UInt64Type>(|own| first + u64::from(own)),
            );
        }
        (Arrival::Merged, _) => {
            let plain = |own: &ArrayRef| {
                if let DataType::Dictionary(_, values) = own.data_type() {
                    cast(own, values)
                } else {
                    Ok(own.clone())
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

/// The next rows of some bundles, each beside what is left of its last batch. Rows with one number
/// are all in one bundle.
fn merge(heads: &mut Vec<(Batches, RecordBatch)>) -> Result<Option<RecordBatch>> {
    for (batches, rest) in heads.iter_mut().filter(|own| own.1.num_rows() == 0) {
        batches.next().transpose()?.into_iter().for_each(|own| *rest = own);
    }
    heads.retain(|own| own.1.num_rows() > 0);
    let Some(end) = heads.iter().filter_map(|own| numbers(&own.1).last().copied()).min() else {
        return Ok(None);
    };
    let mut job_spec: Vec<(u64, u32, u32)> = Vec::new();
    let counts: Vec<usize> =
        heads.iter().map(|own| numbers(&own.1).partition_point(|number| *number <= end)).collect();
    for (place, (head, &count)) in (0..).zip(heads.iter().zip(&counts)) {
        job_spec.extend(
            (0..).zip(&numbers(&head.1)[..count]).map(|(row, number)| (*number, place, row)),
        );
    }
    let picks = sorted(job_spec);
    let column = |column: usize| {
        interleave(
            &heads.iter().map(|own| own.1.column(column) as &dyn Array).collect::<Vec<_>>(),
            &picks,
        )
    };
    let arrays = (0..heads[0].1.num_columns() - 1).map(column).collect::<Result<_, _>>()?;
    heads
        .iter_mut()
        .zip(counts)
        .for_each(|((_, rest), count)| *rest = rest.slice(count, rest.num_rows() - count));
    record(arrays, picks.len()).map(Some)
}

/// Each row's bundle and place, by number. Where every row has come back once, its number says where it goes.
fn sorted(mut job_spec: Vec<(u64, u32, u32)>) -> Vec<(usize, usize)> {
    let least = job_spec.iter().map(|own| own.0).min().unwrap_or(0);
    let mut picks = vec![(usize::MAX, 0); job_spec.len()];
    let mut fits = |&(number, block, row): &(u64, u32, u32)| {
        picks
            .get_mut((number - least) as usize)
            .filter(|own| own.0 == usize::MAX)
            .map(|own| *own = (block as usize, row as usize))
    };
    if job_spec.iter().all(|own| fits(own).is_some()) {
        return picks;
    }
    job_spec.sort_by_key(|own| own.0);
    job_spec.into_iter().map(|own| (own.1 as usize, own.2 as usize)).collect()
}
