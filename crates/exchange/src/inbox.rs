//! Reading what an earlier stage has sent.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use arrow::buffer::Buffer;
use serde::{Deserialize, Serialize};
use thence_error::{Result, lock};
use thence_files::input::Size;

use crate::arrival::{Arrival, PackedRows, RowPacket, RowPackets};
use crate::packet::{FAILED, PackedColumns, Trailer};
use crate::{ShuffleReader, from_json};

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

    /// Fetches the rows, and leaves the work of unpacking them to whoever takes them.
    pub fn rows(&self, arrival: Arrival) -> Box<dyn Iterator<Item = Result<PackedRows>> + Send> {
        let shuffle_reader = self.shuffle_reader.clone();
        let notes = self.notes.clone();
        let blocks = self.blocks.clone().into_iter().map(move |block| -> RowPackets {
            let notes = notes.clone();
            let packets = shuffle_reader
                .open(block)
                .unwrap_or_else(|error| Box::new([Err(error)].into_iter()));
            Box::new(packets.filter_map(move |packet| {
                packet.and_then(|packet| open(&packet, &notes)).transpose()
            }))
        });
        arrival.arrange(blocks)
    }
}

/// Returns a packet's rows. One that holds notes adds them to `notes`, and has no rows.
fn open(packet: &Buffer, notes: &Notes) -> Result<Option<RowPacket>> {
    let (trailer, body) = Trailer::of(packet)?;
    if trailer.before == FAILED {
        Err(from_json(&body)?)
    } else if trailer.rows == 0 {
        lock(&notes.0).extend(
            from_json::<Vec<Note>>(&body)?.into_iter().map(|note| ((note.stage, note.task), note)),
        );
        Ok(None)
    } else {
        Ok(Some(RowPacket { trailer, columns: PackedColumns::read(body)? }))
    }
}
