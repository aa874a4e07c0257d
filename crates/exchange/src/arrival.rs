//! Putting the rows of several senders in one sequence.
//!
//! The thread that fetches packets only decides which rows go together. Unpacking and interleaving
//! them is left for workers, so that a client with many cores is not held to the pace of one.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::buffer::ScalarBuffer;
use arrow::compute::{cast, interleave};
use arrow::datatypes::{DataType, UInt32Type, UInt64Type};
use thence_error::{Result, lock};
use thence_runtime::record;

use crate::ROW_BITS;
use crate::packet::{PackedColumns, Trailer};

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

/// A packet that holds rows.
pub struct RowPacket {
    pub trailer: Trailer,
    pub columns: PackedColumns,
}

/// One sender's packets.
pub type RowPackets = Box<dyn Iterator<Item = Result<RowPacket>> + Send>;

impl Arrival {
    pub(crate) fn arrange(
        self,
        senders: impl Iterator<Item = RowPackets> + Send + 'static,
    ) -> Box<dyn Iterator<Item = Result<PackedRows>> + Send> {
        let earlier_senders = match self {
            Self::InTurn => None,
            Self::Numbered(earlier) => Some(earlier),
            Self::Merged => {
                let mut inputs =
                    senders.map(|packets| MergeInput { packets, rest: None }).collect();
                return Box::new(std::iter::from_fn(move || merge(&mut inputs).transpose()));
            }
        };
        Box::new(
            senders.flatten().map(move |packet| {
                Ok(PackedRows(Packing::Whole { packet: packet?, earlier_senders }))
            }),
        )
    }
}

/// Rows that have been fetched, for any thread to unpack.
pub struct PackedRows(Packing);

enum Packing {
    /// A packet, whose rows are to be numbered if `earlier_senders` is set.
    Whole { packet: RowPacket, earlier_senders: Option<usize> },
    /// Rows of several senders, which are to be interleaved.
    Merged(Vec<PacketSlice>),
}

impl PackedRows {
    /// About how many bytes the rows will take up.
    pub fn bytes(&self) -> usize {
        match &self.0 {
            Packing::Whole { packet, .. } => packet.trailer.bytes as usize,
            Packing::Merged(slices) => slices.iter().map(PacketSlice::bytes).sum(),
        }
    }

    /// Returns the rows. Text may come as dictionaries, unless the rows are merged.
    pub fn unpack(self) -> Result<RecordBatch> {
        let (RowPacket { trailer, columns }, earlier_senders) = match self.0 {
            Packing::Whole { packet, earlier_senders } => (packet, earlier_senders),
            Packing::Merged(slices) => return interleaved(&slices),
        };
        let mut arrays: Vec<_> =
            (0..columns.count()).map(|column| columns.unpack(column)).collect::<Result<_>>()?;
        if let (Some(earlier), Some(row_indices)) = (earlier_senders, arrays.last_mut()) {
            let first = (earlier as u64 + u64::from(trailer.sender)) << ROW_BITS | trailer.before;
            *row_indices = Arc::new(
                row_indices
                    .as_primitive::<UInt32Type>()
                    .unary::<_, UInt64Type>(|row| first + u64::from(row)),
            );
        }
        record(arrays, trailer.rows as usize)
    }
}

/// A packet that is being merged. Its rows may fall in several steps, and the first of those to
/// need them unpacks them for all.
struct MergingPacket {
    packet: RowPacket,
    numbers: ScalarBuffer<u64>,
    /// The columns before the numbers, without dictionaries.
    arrays: Mutex<Option<Vec<ArrayRef>>>,
}

impl MergingPacket {
    fn arrays(&self) -> Result<Vec<ArrayRef>> {
        let mut arrays = lock(&self.arrays);
        if let Some(arrays) = &*arrays {
            return Ok(arrays.clone());
        }
        let columns = &self.packet.columns;
        let plain = |column: usize| {
            let array = columns.unpack(column)?;
            match array.data_type() {
                DataType::Dictionary(_, values) => Ok(cast(&array, values)?),
                _ => Ok(array),
            }
        };
        Ok(arrays.insert((0..columns.count() - 1).map(plain).collect::<Result<_>>()?).clone())
    }
}

/// Some consecutive rows of a packet.
struct PacketSlice {
    source: Arc<MergingPacket>,
    rows: Range<usize>,
}

impl PacketSlice {
    fn whole(packet: RowPacket) -> Result<Self> {
        let numbers = packet.columns.unpack(packet.columns.count() - 1)?;
        let numbers = numbers.as_primitive::<UInt64Type>().values().clone();
        let rows = 0..numbers.len();
        Ok(Self {
            source: Arc::new(MergingPacket { packet, numbers, arrays: Mutex::default() }),
            rows,
        })
    }

    fn numbers(&self) -> &[u64] {
        &self.source.numbers[self.rows.clone()]
    }

    fn bytes(&self) -> usize {
        self.source.packet.trailer.bytes as usize * self.rows.len() / self.source.numbers.len()
    }

    /// Takes off the rows whose numbers are at most `last`.
    fn take_through(&mut self, last: u64) -> Self {
        let start = self.rows.start;
        self.rows.start += self.numbers().partition_point(|number| *number <= last);
        Self { source: self.source.clone(), rows: start..self.rows.start }
    }
}

/// A sender whose rows are being merged.
struct MergeInput {
    packets: RowPackets,
    /// What is left of the current packet.
    rest: Option<PacketSlice>,
}

/// Takes from each sender the rows that no later packet can precede. Rows with one number all come
/// from one sender.
fn merge(inputs: &mut Vec<MergeInput>) -> Result<Option<PackedRows>> {
    for MergeInput { packets, rest } in inputs.iter_mut() {
        if rest.as_ref().is_none_or(|rest| rest.rows.is_empty()) {
            *rest = packets.next().transpose()?.map(PacketSlice::whole).transpose()?;
        }
    }
    inputs.retain(|input| input.rest.is_some());
    let last_numbers = inputs.iter().filter_map(|input| input.rest.as_ref()?.numbers().last());
    let Some(&last) = last_numbers.min() else { return Ok(None) };
    let slices =
        inputs.iter_mut().flat_map(|input| &mut input.rest).map(|rest| rest.take_through(last));
    Ok(Some(PackedRows(Packing::Merged(slices.filter(|slice| !slice.rows.is_empty()).collect()))))
}

fn interleaved(slices: &[PacketSlice]) -> Result<RecordBatch> {
    let mut numbered_rows = Vec::with_capacity(slices.iter().map(|slice| slice.rows.len()).sum());
    for (index, slice) in (0..).zip(slices) {
        let rows = (slice.rows.start as u32..).zip(slice.numbers());
        numbered_rows.extend(rows.map(|(row, number)| (*number, index, row)));
    }
    let indices = sorted(numbered_rows);
    let sources: Vec<_> =
        slices.iter().map(|slice| slice.source.arrays()).collect::<Result<_>>()?;
    let column = |column: usize| {
        let arrays: Vec<&dyn Array> = sources.iter().map(|arrays| &*arrays[column]).collect();
        interleave(&arrays, &indices)
    };
    record((0..sources[0].len()).map(column).collect::<Result<_, _>>()?, indices.len())
}

/// Orders `(number, slice, row)` entries by number, and returns each one's slice and row index. If
/// the numbers have no gaps or repeats, each gives its row's position and no sort is needed.
fn sorted(mut numbered_rows: Vec<(u64, u32, u32)>) -> Vec<(usize, usize)> {
    let first_number = numbered_rows.iter().map(|row| row.0).min().unwrap_or(0);
    let mut indices = vec![(usize::MAX, 0); numbered_rows.len()];
    let mut fits = |&(number, slice, row): &(u64, u32, u32)| {
        indices
            .get_mut((number - first_number) as usize)
            .filter(|slot| slot.0 == usize::MAX)
            .map(|slot| *slot = (slice as usize, row as usize))
    };
    if numbered_rows.iter().all(|row| fits(row).is_some()) {
        return indices;
    }
    numbered_rows.sort_by_key(|row| row.0);
    numbered_rows.into_iter().map(|row| (row.1 as usize, row.2 as usize)).collect()
}
