//! Standard input or a named pipe, which can be read only once, for any number of readers.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use thence_files::{Error, Result};
use thence_sql::run::lock;

use super::spawn;

/// The pipe is read while some reader has less than this waiting.
const AHEAD_BYTES: usize = 1 << 20;

#[derive(Default)]
struct Shared {
    /// What no reader has yet begun on, and then what each has yet to take.
    queues: Vec<VecDeque<u8>>,
    is_shared_out: bool,
    end: Option<Result<()>>,
}

#[derive(Clone)]
pub struct Pipe(Arc<(Mutex<Shared>, Condvar)>);

impl Pipe {
    pub fn open(path: String) -> Result<Self> {
        let pipe = Self(Arc::new((
            Mutex::new(Shared { queues: vec![VecDeque::new()], ..Shared::default() }),
            Condvar::new(),
        )));
        let own = pipe.clone();
        spawn(move || {
            let end =
                own.fill(&path).map_err(|cause| Error::io("read the input", cause).in_file(&path));
            lock(&own.0.0).end = Some(end);
            own.0.1.notify_all();
        })?;
        Ok(pipe)
    }

    fn fill(&self, path: &str) -> io::Result<()> {
        let mut input: Box<dyn Read> =
            if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let ((shared, changed), mut buffer) = (&*self.0, vec![0; 256 << 10]);
        loop {
            let is_full = |own: &mut Shared| {
                own.queues[usize::from(own.is_shared_out)..]
                    .iter()
                    .all(|queue| queue.len() >= AHEAD_BYTES)
            };
            drop(changed.wait_while(lock(shared), is_full));
            match input.read(&mut buffer) {
                Ok(0) => return Ok(()),
                Ok(count) => {
                    let mut own = lock(shared);
                    let first = usize::from(own.is_shared_out);
                    own.queues[first..].iter_mut().for_each(|queue| queue.extend(&buffer[..count]));
                    changed.notify_all();
                }
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
        }
    }

    /// What has come so far, once that is more than `known` bytes or `patience` has passed, and
    /// whether that is all there will be for now. No reader has been added yet.
    pub fn peek(&self, known: usize, patience: Duration) -> (Vec<u8>, bool) {
        let is_old = |own: &mut Shared| own.queues[0].len() <= known && own.end.is_none();
        let (own, _) = self
            .0
            .1
            .wait_timeout_while(lock(&self.0.0), patience, is_old)
            .unwrap_or_else(PoisonError::into_inner);
        (
            own.queues[0].iter().copied().collect(),
            own.end.is_some() || own.queues[0].len() >= AHEAD_BYTES,
        )
    }

    /// A reader from the first byte. All are added before any reads.
    pub fn add_reader(&self) -> usize {
        let mut own = lock(&self.0.0);
        let all = own.queues[0].clone();
        own.queues.push(all);
        own.queues.len() - 1
    }

    /// Waits for more bytes, and takes up to `most`. Returns false at the end.
    pub fn read(&self, reader: usize, most: usize, into: &mut Vec<u8>) -> Result<bool> {
        let (shared, changed) = &*self.0;
        let mut own = lock(shared);
        (own.is_shared_out, own.queues[0]) = (true, VecDeque::new());
        changed.notify_all();
        let is_dry = |own: &mut Shared| own.queues[reader].is_empty() && own.end.is_none();
        let mut own = changed.wait_while(own, is_dry).unwrap_or_else(PoisonError::into_inner);
        if own.queues[reader].is_empty() {
            return own.end.clone().unwrap_or(Ok(())).map(|()| false);
        }
        let queue = &mut own.queues[reader];
        let count = queue.as_slices().0.len().min(most);
        into.extend_from_slice(&queue.as_slices().0[..count]);
        queue.drain(..count);
        changed.notify_all();
        Ok(true)
    }
}
