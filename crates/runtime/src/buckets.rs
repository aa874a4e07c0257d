//! Rows partitioned into numbered buckets: in memory while a spill budget lasts, then on disk.
//!
//! Workers sort each batch by bucket and store it whole. A bucket is the list of its fragments of
//! those batches, in the order that they were added. However many buckets there are, they share
//! one temporary file, written in long runs.

use std::cell::LazyCell;
use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array, make_array};
use arrow::buffer::Buffer;
use arrow::compute::{concat_batches, take};
use arrow::datatypes::{ArrowNativeType, DataType, Field, Schema};
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::StreamWriter;
use thence_error::{Result, lock};
use thence_storage::{SharedFile, spill_error};

use crate::{MemoryPool, Reservation, Resources};

/// Writing a fragment takes two more copies of it, so a bucket that has most of a batch's rows spills
/// them in fragments of this size.
const SPILLED_FRAGMENT_BYTES: usize = 1 << 20;

/// The bytes that a batch's own rows take up.
pub fn batch_bytes(batch: &RecordBatch) -> usize {
    let bytes = |array: &dyn Array| {
        array.to_data().get_slice_memory_size().unwrap_or_else(|_| array.get_buffer_memory_size())
    };
    batch.columns().iter().map(|array| bytes(array)).sum()
}

/// Makes a batch with unnamed columns from at least one array.
pub fn batch_of(arrays: Vec<ArrayRef>) -> Result<RecordBatch> {
    Ok(RecordBatch::try_from_iter_with_nullable(arrays.into_iter().map(|array| ("", array, true)))?)
}

/// The memory that several [`Buckets`] may use between them before they spill to disk.
/// Its clones share it.
#[derive(Clone)]
pub struct SpillBudget {
    limit: usize,
    pool: Arc<MemoryPool>,
    held: Arc<Mutex<Reservation>>,
    temp_dir: Arc<Path>,
    spilled: Arc<AtomicU64>,
}

impl SpillBudget {
    /// Rows that wait may have a quarter of a job's memory. The rest is for its tables, and the
    /// parts that its workers hold.
    pub fn limit_of(memory: usize) -> usize {
        memory / 4
    }

    pub fn of(resources: &Resources) -> Self {
        Self {
            limit: Self::limit_of(resources.memory),
            pool: resources.memory_pool.clone(),
            held: Arc::new(resources.reservation().into()),
            temp_dir: resources.temp_dir.as_path().into(),
            spilled: Arc::default(),
        }
    }

    /// Returns how many bytes have been spilled to disk.
    pub fn spilled(&self) -> u64 {
        self.spilled.load(Ordering::Relaxed)
    }

    fn count_spill(&self, bytes: u64) {
        self.pool.count_spill(bytes);
        if self.spilled.fetch_add(bytes, Ordering::Relaxed) == 0 {
            tracing::debug!("spilling to {}", self.temp_dir.display());
        }
    }

    fn take(&self, bytes: usize) -> bool {
        let mut held = lock(&self.held);
        let total = held.bytes() + bytes;
        total <= self.limit && held.try_resize(total)
    }

    fn give_back(&self, bytes: usize) {
        let mut held = lock(&self.held);
        let total = held.bytes() - bytes;
        held.resize(total);
    }
}

/// The rows of one batch that belong to one bucket.
#[derive(Clone)]
struct Fragment {
    rows: u32,
    /// Its size in memory.
    bytes: usize,
    location: FragmentLocation,
}

#[derive(Clone)]
enum FragmentLocation {
    Memory { batch: Arc<RecordBatch>, start: u32 },
    Disk { offset: u64 },
}

/// A stored batch whose rows are in no bucket until it is passed to [`Buckets::add`].
pub struct Scattered(Vec<(u32, Fragment)>);

/// Neighbouring rows of one bucket.
pub struct BucketSlice(Vec<Fragment>);

impl BucketSlice {
    pub fn rows(&self) -> usize {
        self.0.iter().map(|fragment| fragment.rows as usize).sum()
    }
}

struct SpillFile {
    file: SharedFile,
    /// The Arrow IPC schema message, which every fragment's reader needs first.
    header: Buffer,
    end: AtomicU64,
}

/// Numbered lists of rows, which keep their order and spill when a [`SpillBudget`] runs out.
pub struct Buckets {
    spill_budget: SpillBudget,
    taken: AtomicUsize,
    disk: OnceLock<SpillFile>,
    fragments: Mutex<Vec<Vec<Fragment>>>,
}

impl Buckets {
    pub fn new(spill_budget: &SpillBudget) -> Self {
        let spill_budget = spill_budget.clone();
        Self { spill_budget, taken: 0.into(), disk: OnceLock::new(), fragments: Mutex::default() }
    }

    /// Stores a batch, given each row's bucket. All batches have one schema, with no dictionaries.
    pub fn scatter(&self, batch: &RecordBatch, buckets: &[u32]) -> Result<Scattered> {
        let mut counts = vec![0u32; buckets.iter().max().map_or(0, |&last| last as usize + 1)];
        buckets.iter().for_each(|&bucket| counts[bucket as usize] += 1);
        let starts: Vec<u32> = counts
            .iter()
            .scan(0, |sum, count| Some(std::mem::replace(sum, *sum + count)))
            .collect();
        // The copy also frees a slice from the larger batch that it would keep alive.
        let sorted = sort_by_bucket(batch, buckets, starts.clone())?;
        let row_bytes = batch_bytes(&sorted).div_ceil(sorted.num_rows().max(1)).max(1);
        let max_rows = (SPILLED_FRAGMENT_BYTES / row_bytes).max(1) as u32;
        self.store(sorted, (0..).zip(starts.into_iter().zip(counts)), max_rows)
    }

    /// As [`Buckets::scatter`], when all rows are for one bucket.
    pub fn keep(&self, batch: RecordBatch, bucket: u32) -> Result<Scattered> {
        self.keep_in_pieces(batch, bucket, usize::MAX)
    }

    /// As [`Buckets::keep`], but the rows can be read back about `max_bytes` at a time.
    pub fn keep_in_pieces(
        &self,
        batch: RecordBatch,
        bucket: u32,
        max_bytes: usize,
    ) -> Result<Scattered> {
        let rows = batch.num_rows() as u32;
        let pieces = batch_bytes(&batch).div_ceil(max_bytes.max(1)).max(1);
        let length = batch.num_rows().div_ceil(pieces).max(1);
        let piece = |start: u32| (bucket, (start, (rows - start).min(length as u32)));
        self.store(batch, (0..rows).step_by(length).map(piece), u32::MAX)
    }

    /// Stores a batch that is sorted by bucket. `ranges` gives each bucket's first row and count. A
    /// range that is spilled is cut into fragments of at most `max_rows`.
    fn store(
        &self,
        sorted: RecordBatch,
        ranges: impl Iterator<Item = (u32, (u32, u32))>,
        max_rows: u32,
    ) -> Result<Scattered> {
        let ranges = ranges.filter(|(_, (_, rows))| *rows > 0);
        let bytes = batch_bytes(&sorted);
        let sorted = Arc::new(sorted);
        if self.spill_budget.take(bytes) {
            self.taken.fetch_add(bytes, Ordering::Relaxed);
            let fragment = |(bucket, (start, rows))| {
                let bytes = (bytes as u64 * u64::from(rows) / sorted.num_rows() as u64) as usize;
                let location = FragmentLocation::Memory { batch: sorted.clone(), start };
                (bucket, Fragment { rows, bytes, location })
            };
            return Ok(Scattered(ranges.map(fragment).collect()));
        }

        let mut writer = StreamWriter::try_new(Vec::new(), sorted.schema_ref())?;
        let disk = self.disk(std::mem::take(writer.get_mut()))?;
        let mut fragments = Vec::new();
        let mut pending = Vec::new();
        let cut = |(bucket, (first, rows)): (u32, (u32, u32))| {
            let fragment =
                move |offset: u32| (bucket, (first + offset, max_rows.min(rows - offset)));
            (0..rows).step_by(max_rows as usize).map(fragment)
        };
        let mut ranges = ranges.flat_map(cut).peekable();
        while let Some((bucket, (start, rows))) = ranges.next() {
            let before = writer.get_ref().len();
            writer.write(&sorted.slice(start as usize, rows as usize))?;
            pending.push((bucket, rows, before, writer.get_ref().len() - before));
            // Writing while the bytes are still in the cache beats one large write.
            if writer.get_ref().len() >= 256 << 10 || ranges.peek().is_none() {
                let base = self.append(disk, writer.get_ref())?;
                writer.get_mut().clear();
                fragments.extend(pending.drain(..).map(|(bucket, rows, start, bytes)| {
                    let location = FragmentLocation::Disk { offset: base + start as u64 };
                    (bucket, Fragment { rows, bytes, location })
                }));
            }
        }
        Ok(Scattered(fragments))
    }

    /// Puts a stored batch's rows after those already in their buckets.
    pub fn add(&self, scattered: Scattered) {
        let mut buckets = lock(&self.fragments);
        for (bucket, fragment) in scattered.0 {
            if buckets.len() <= bucket as usize {
                buckets.resize_with(bucket as usize + 1, Vec::new);
            }
            buckets[bucket as usize].push(fragment);
        }
    }

    /// Returns how many rows and bytes a bucket has.
    pub fn size(&self, bucket: usize) -> (usize, usize) {
        let buckets = lock(&self.fragments);
        let fragments = buckets.get(bucket).into_iter().flatten();
        fragments.fold((0, 0), |(rows, bytes), f| (rows + f.rows as usize, bytes + f.bytes))
    }

    /// A bucket's rows in order, as batches of about `max_bytes`.
    pub fn read(
        &self,
        bucket: usize,
        max_bytes: usize,
    ) -> impl Iterator<Item = Result<RecordBatch>> {
        self.pieces(bucket, max_bytes).into_iter().map(|piece| self.load(&piece))
    }

    /// The batches of [`Buckets::read`], for workers to load.
    pub fn pieces(&self, bucket: usize, max_bytes: usize) -> Vec<BucketSlice> {
        let mut pieces = Vec::<BucketSlice>::new();
        let mut bytes = 0;
        for fragment in lock(&self.fragments).get(bucket).into_iter().flatten() {
            bytes += fragment.bytes;
            match pieces.last_mut() {
                Some(piece) if bytes <= max_bytes => piece.0.push(fragment.clone()),
                _ => {
                    pieces.push(BucketSlice(vec![fragment.clone()]));
                    bytes = fragment.bytes;
                }
            }
        }
        pieces
    }

    /// Loads some of a bucket's rows, of which there is at least one.
    pub fn load_rows(&self, bucket: usize, rows: Range<usize>) -> Result<RecordBatch> {
        let mut overlapping = Vec::new();
        let mut start = 0;
        for fragment in &lock(&self.fragments)[bucket] {
            let end = start + fragment.rows as usize;
            let within = rows.start.max(start)..rows.end.min(end);
            if !within.is_empty() {
                overlapping.push((
                    BucketSlice(vec![fragment.clone()]),
                    within.start - start,
                    within.len(),
                ));
            }
            start = end;
        }
        let load = |(slice, offset, length)| Ok(self.load(&slice)?.slice(offset, length));
        let batches = overlapping.into_iter().map(load).collect::<Result<Vec<_>>>()?;
        Ok(concat_batches(batches[0].schema_ref(), &batches)?)
    }

    pub fn load(&self, BucketSlice(fragments): &BucketSlice) -> Result<RecordBatch> {
        let mut decoder = StreamDecoder::new();
        if let Some(disk) = self.disk.get() {
            decoder.decode(&mut disk.header.clone())?;
        }
        let mut batches = Vec::with_capacity(fragments.len());
        for Fragment { rows, bytes, location } in fragments {
            batches.push(match location {
                FragmentLocation::Memory { batch, start } => {
                    batch.slice(*start as usize, *rows as usize)
                }
                FragmentLocation::Disk { offset } => {
                    let disk = self.disk.get().expect("a fragment was written to it");
                    let message = disk.file.read_range(*offset, *bytes);
                    let message =
                        message.map_err(|e| spill_error(&self.spill_budget.temp_dir, e))?;
                    decoder.decode(&mut Buffer::from_vec(message))?.expect("a whole message")
                }
            });
        }
        Ok(concat_batches(batches[0].schema_ref(), &batches)?)
    }

    fn disk(&self, header: Vec<u8>) -> Result<&SpillFile> {
        if let Some(disk) = self.disk.get() {
            return Ok(disk);
        }
        let file = SharedFile::temporary(&self.spill_budget.temp_dir)?;
        Ok(self.disk.get_or_init(|| SpillFile {
            file,
            header: Buffer::from_vec(header),
            end: 0.into(),
        }))
    }

    fn append(&self, disk: &SpillFile, bytes: &[u8]) -> Result<u64> {
        self.spill_budget.count_spill(bytes.len() as u64);
        let offset = disk.end.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        let written = disk.file.at(offset).write_all(bytes);
        written.map(|()| offset).map_err(|cause| spill_error(&self.spill_budget.temp_dir, cause))
    }
}

/// Reorders a batch's rows by bucket, stably. `cursors` are where each bucket's rows begin.
fn sort_by_bucket(
    batch: &RecordBatch,
    buckets: &[u32],
    mut cursors: Vec<u32>,
) -> Result<RecordBatch> {
    // Writing each value to its destination touches one cache line for each bucket. Fetching each
    // destination's value, as `take` does, passes over the whole column once for each bucket.
    fn place<W: ArrowNativeType>(values: impl Iterator<Item = W>, destinations: &[u32]) -> Vec<W> {
        let mut placed = vec![W::default(); destinations.len()];
        values.zip(destinations).for_each(|(value, &index)| placed[index as usize] = value);
        placed
    }
    let next = |&bucket: &u32| {
        cursors[bucket as usize] += 1;
        cursors[bucket as usize] - 1
    };
    let destinations: Vec<u32> = buckets.iter().map(next).collect();
    let order = LazyCell::new(|| UInt32Array::from(place(0u32.., &destinations)));
    let sort = |array: &ArrayRef| {
        let data = array.to_data();
        let values = match data.data_type().primitive_width().filter(|_| data.null_count() == 0) {
            Some(4) => {
                Buffer::from_vec(place(data.buffer::<u32>(0).iter().copied(), &destinations))
            }
            Some(8) if !matches!(data.data_type(), DataType::Interval(_)) => {
                Buffer::from_vec(place(data.buffer::<u64>(0).iter().copied(), &destinations))
            }
            _ => return take(array, &*order, None),
        };
        data.into_builder().offset(0).buffers(vec![values]).build().map(make_array)
    };
    let arrays = batch.columns().iter().map(sort).collect::<Result<_, _>>()?;
    Ok(RecordBatch::try_new(batch.schema(), arrays)?)
}

impl Drop for Buckets {
    fn drop(&mut self) {
        self.spill_budget.give_back(*self.taken.get_mut());
    }
}

/// Makes a batch of `rows` rows with unnamed columns. There may be no arrays.
pub fn record(arrays: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let fields: Vec<Field> =
        arrays.iter().map(|array| Field::new("", array.data_type().clone(), true)).collect();
    let options = arrow::array::RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), arrays, &options)?)
}
