//! Standard input or a named pipe, which can be read only once, for any number of readers.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io;
use std::io::Read;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use thence_error::{Error, Result, lock};

use super::spawn;

/// The pipe is read while some reader has less than this waiting.
const AHEAD_BYTES: usize = 1 << 20;

#[derive(Default)]
struct Shared {
    /// All the bytes received so far, kept until a reader begins to read.
    first: VecDeque<u8>,
    /// What each reader has yet to take.
    queues: BTreeMap<usize, VecDeque<u8>>,
    is_shared_out: bool,
    end: Option<Result<()>>,
}

impl Shared {
    fn waiting(&mut self) -> impl Iterator<Item = &mut VecDeque<u8>> {
        self.queues.values_mut().chain((!self.is_shared_out).then_some(&mut self.first))
    }
}

#[derive(Clone)]
pub struct Pipe(Arc<(Mutex<Shared>, Condvar)>);

impl Pipe {
    pub fn open(path: String) -> Result<Self> {
        let pipe = Self(Arc::default());
        let filler = pipe.clone();
        spawn(move || {
            let end = filler
                .fill(&path)
                .map_err(|cause| Error::io("read the input", cause).in_file(&path));
            lock(&filler.0.0).end = Some(end);
            filler.0.1.notify_all();
        })?;
        Ok(pipe)
    }

    fn fill(&self, path: &str) -> io::Result<()> {
        let mut input: Box<dyn Read> =
            if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let (shared, changed) = &*self.0;
        let mut buffer = vec![0; 256 << 10];
        loop {
            let is_full =
                |shared: &mut Shared| shared.waiting().all(|queue| queue.len() >= AHEAD_BYTES);
            drop(changed.wait_while(lock(shared), is_full));
            match input.read(&mut buffer) {
                Ok(0) => return Ok(()),
                Ok(count) => {
                    lock(shared).waiting().for_each(|queue| queue.extend(&buffer[..count]));
                    changed.notify_all();
                }
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
        }
    }

    /// Waits until more than `known` bytes have arrived or `patience` has passed. Returns the bytes
    /// so far, and whether that is all there will be for now. Call it before adding any reader.
    pub fn peek(&self, known: usize, patience: Duration) -> (Vec<u8>, bool) {
        let is_old = |shared: &mut Shared| shared.first.len() <= known && shared.end.is_none();
        let (shared, _) = self
            .0
            .1
            .wait_timeout_while(lock(&self.0.0), patience, is_old)
            .unwrap_or_else(PoisonError::into_inner);
        (
            shared.first.iter().copied().collect(),
            shared.end.is_some() || shared.first.len() >= AHEAD_BYTES,
        )
    }

    /// Adds a reader that starts at the first byte. All readers must be added before any reads.
    pub fn add_reader(&self) -> PipeReader {
        let mut shared = lock(&self.0.0);
        let id = shared.queues.last_key_value().map_or(0, |(last, _)| last + 1);
        let queue = shared.first.clone();
        shared.queues.insert(id, queue);
        PipeReader { pipe: self.clone(), id }
    }
}

pub struct PipeReader {
    pipe: Pipe,
    id: usize,
}

impl PipeReader {
    /// Waits for more bytes, and appends up to `max_bytes` to `into`. Returns false at the end.
    pub fn read(&self, max_bytes: usize, into: &mut Vec<u8>) -> Result<bool> {
        let (shared, changed) = &*self.pipe.0;
        let mut shared = lock(shared);
        shared.is_shared_out = true;
        shared.first = VecDeque::new();
        changed.notify_all();
        let is_dry =
            |shared: &mut Shared| shared.queues[&self.id].is_empty() && shared.end.is_none();
        let mut shared = changed.wait_while(shared, is_dry).unwrap_or_else(PoisonError::into_inner);
        let queue = shared.queues.entry(self.id).or_default();
        if queue.is_empty() {
            return shared.end.clone().unwrap_or(Ok(())).map(|()| false);
        }
        let count = queue.as_slices().0.len().min(max_bytes);
        into.extend_from_slice(&queue.as_slices().0[..count]);
        queue.drain(..count);
        changed.notify_all();
        Ok(true)
    }
}

impl Drop for PipeReader {
    fn drop(&mut self) {
        lock(&self.pipe.0.0).queues.remove(&self.id);
    }
}
