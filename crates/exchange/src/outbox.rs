//! Partitioning a task's rows into packets, and sending them to the next stage.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::sync::Arc;
use std::time::Instant;

use arrow::array::{ArrayRef, UInt32Array};
use arrow::compute::take;
use serde::Serialize;
use thence_error::{Error, Result};
use thence_kernels::Keys;
use thence_storage::spill_error;

use crate::packet::{EncodedRows, Trailer, encode};
use crate::{Note, Notes, ROW_BITS, StageTask, to_json};

/// A batch is sent in packets of about these bytes at most. Each repeats any dictionary, and a
/// join looks that up again, so smaller ones are slower.
const PACKET_BYTES: usize = 4 << 20;
/// The round of hashing that a shuffle uses. It differs from every round in which one machine
/// partitions the same keys again.
const ROUND: u64 = u64::MAX;

/// Whether each row's index in its batch goes with it, as a last column. A receiver needs that to
/// number the rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowIndices {
    Appended,
    Omitted,
}

/// Where the rows with a null key go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NullKeys {
    /// All go to the first receiver, as a group must.
    Together,
    /// Each goes to a receiver that its sender chooses, since it matches nothing.
    Anywhere,
}

/// Turns batches into packets, on any thread.
#[derive(Clone, Copy)]
pub struct Partitioner {
    receivers: usize,
    sender: usize,
}

/// A batch that has been split into packets.
pub struct PartitionedBatch {
    rows: usize,
    /// Each packet, after its receiver.
    packets: Vec<(usize, EncodedRows)>,
}

/// Splits a batch into `(start, length)` runs, each large enough for about `ways` packets.
fn runs(
    arrays: &[ArrayRef],
    rows: usize,
    ways: usize,
) -> impl Iterator<Item = (usize, usize)> + use<> {
    let bytes: usize =
        arrays.iter().map(|array| array.to_data().get_slice_memory_size().unwrap_or(0)).sum();
    let length = rows.div_ceil(bytes.div_ceil(ways * PACKET_BYTES).max(1)).max(1);
    (0..rows).step_by(length).map(move |start| (start, length.min(rows - start)))
}

impl Partitioner {
    /// Returns each row's receiver, by its key.
    pub fn by_key(self, keys: &Keys, null_keys: NullKeys) -> Vec<u32> {
        let mut receivers = keys.buckets(self.receivers, ROUND);
        let home = match null_keys {
            NullKeys::Together => 0,
            NullKeys::Anywhere => self.sender % self.receivers,
        };
        keys.nulls().iter().for_each(|nulls| {
            (!nulls.inner()).set_indices().for_each(|row| receivers[row] = home as u32)
        });
        receivers
    }

    /// Returns each row's receiver, such that numbered rows from `senders` tasks are in turn again.
    pub fn by_number(self, numbers: &[u64], senders: usize) -> Vec<u32> {
        let homes: Vec<u32> =
            (0..senders).map(|sender| (sender * self.receivers / senders) as u32).collect();
        numbers.iter().map(|number| homes[(number >> ROW_BITS) as usize]).collect()
    }

    /// Splits a batch into packets, given each row's receiver.
    pub fn scatter(
        self,
        arrays: &[ArrayRef],
        receivers: &[u32],
        row_indices: RowIndices,
    ) -> Result<PartitionedBatch> {
        let mut packets = Vec::new();
        for (start, length) in runs(arrays, receivers.len(), self.receivers) {
            let mut indices =
                vec![Vec::with_capacity(length / self.receivers * 5 / 4); self.receivers];
            (start as u32..)
                .zip(&receivers[start..][..length])
                .for_each(|(row, receiver)| indices[*receiver as usize].push(row));
            for (receiver, indices) in indices
                .into_iter()
                .map(UInt32Array::from)
                .enumerate()
                .filter(|partition| !partition.1.is_empty())
            {
                let rows = indices.len();
                let mut taken = arrays
                    .iter()
                    .map(|array| take(array, &indices, None))
                    .collect::<Result<Vec<_>, _>>()?;
                if row_indices == RowIndices::Appended {
                    taken.push(Arc::new(indices));
                }
                packets.push((receiver, encode(taken, rows)?));
            }
        }
        Ok(PartitionedBatch { rows: receivers.len(), packets })
    }

    /// Makes packets of all the rows, for `receiver`, or with none for every receiver.
    pub fn whole(
        self,
        arrays: &[ArrayRef],
        rows: usize,
        receiver: Option<usize>,
    ) -> Result<PartitionedBatch> {
        let mut packets = Vec::new();
        for (start, length) in runs(arrays, rows, 1) {
            let packet =
                encode(arrays.iter().map(|array| array.slice(start, length)).collect(), length)?;
            packets.extend(
                (1..self.receivers)
                    .filter(|_| receiver.is_none())
                    .map(|other| (other, packet.clone())),
            );
            packets.push((receiver.unwrap_or(0), packet));
        }
        Ok(PartitionedBatch { rows, packets })
    }
}

/// A task's output, which numbers its packets and sends them to the next stage.
pub struct Outbox<'t> {
    task: &'t StageTask<'t>,
    pub partitioner: Partitioner,
    /// The notes that came from the task's inputs, which are passed on when it finishes.
    pub notes: Notes,
    started: Instant,
    rows: u64,
    bytes: u64,
    /// The packets that a cautious job holds back, each after its receiver and its length.
    held: Option<File>,
}

impl<'t> Outbox<'t> {
    pub fn new(task: &'t StageTask<'t>) -> Self {
        let partitioner = Partitioner {
            receivers: task.job_spec.receivers(task.stage),
            sender: task.share.index,
        };
        Self {
            task,
            partitioner,
            notes: Notes::default(),
            started: Instant::now(),
            rows: 0,
            bytes: 0,
            held: None,
        }
    }

    fn failed(&self, cause: std::io::Error) -> Error {
        spill_error(&self.task.pool.resources.temp_dir, cause)
    }

    /// Starts an attempt at the task's rows. Sent packets cannot be taken back, so a retry after
    /// any has gone fails, and the whole job must start again with `is_cautious` set.
    pub fn begin(&mut self) -> Result<()> {
        if self.task.job_spec.is_cautious {
            self.held = Some(
                tempfile::tempfile_in(&self.task.pool.resources.temp_dir)
                    .map_err(|cause| self.failed(cause))?,
            );
        } else if self.bytes > 0 {
            return Err(thence_error::Retry::RowsWithdrawn.into());
        }
        self.rows = 0;
        self.bytes = 0;
        Ok(())
    }

    /// Sends a batch's packets, or in a cautious job holds them back. Batches must come in order.
    pub fn put(&mut self, PartitionedBatch { rows, packets }: PartitionedBatch) -> Result<()> {
        for (receiver, EncodedRows { trailer, body: mut packet }) in packets {
            Trailer { sender: self.partitioner.sender as u32, before: self.rows, ..trailer }
                .append(&mut packet);
            self.bytes += packet.len() as u64;
            let head = ((packet.len() as u128) << 64 | receiver as u128).to_le_bytes();
            match self.held.as_ref() {
                Some(mut file) => file
                    .write_all(&head)
                    .and_then(|()| file.write_all(&packet))
                    .map_err(|cause| self.failed(cause))?,
                None => (self.task.send)(receiver, packet)?,
            }
        }
        self.rows += rows as u64;
        Ok(())
    }

    /// Sends any packets that were held back, and then the task's note. Its `report` goes to
    /// the client by way of each later stage's first task.
    pub fn finish(mut self, report: &impl Serialize) -> Result<()> {
        if let Some(mut file) = self.held.take() {
            file.rewind().map_err(|cause| self.failed(cause))?;
            let mut file = BufReader::new(file);
            let mut head = [0; 16];
            while !file.fill_buf().map_err(|cause| self.failed(cause))?.is_empty() {
                file.read_exact(&mut head).map_err(|cause| self.failed(cause))?;
                let mut packet = vec![0; (u128::from_le_bytes(head) >> 64) as usize];
                file.read_exact(&mut packet).map_err(|cause| self.failed(cause))?;
                (self.task.send)(u128::from_le_bytes(head) as u64 as usize, packet)?;
            }
        }
        let Self { task: StageTask { stage, share, executor, send, .. }, rows, bytes, .. } = self;
        let report = String::from_utf8_lossy(&to_json(report)?).into_owned();
        let seconds = self.started.elapsed().as_secs_f64();
        let note = Note {
            stage: *stage,
            task: share.index,
            executor: (*executor).to_owned(),
            seconds,
            rows,
            bytes,
            report,
        };
        let mut packet = to_json(&[self.notes.all(), vec![note]].concat())?;
        Trailer { sender: share.index as u32, ..Trailer::default() }.append(&mut packet);
        send(0, packet)
    }
}
