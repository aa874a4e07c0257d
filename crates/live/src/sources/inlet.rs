//! A source that is read on a thread of its own, a little ahead of the job.

use std::sync::mpsc::{Receiver, SyncSender, TryRecvError, sync_channel};

use thence_error::{Result, guard};
use thence_runtime::cancellation::cancelled;

use super::decoder::DecodedChunk;
use super::{Waker, spawn};
use crate::operators::{Lane, Pulled, StreamContext, StreamOperator};
use crate::state::{Restoring, Saving};

/// How many chunks wait for the job, after which the reader waits too.
const READ_AHEAD_CHUNKS: usize = 2;

/// How far a source has been read.
pub trait Bookmark: Clone + Default + Send + 'static {
    /// The change that one chunk makes to the bookmark.
    type Step: Send;

    fn advance(&mut self, step: Self::Step);
    fn save(&self, saving: &mut Saving);
    fn restore(restoring: &mut Restoring) -> Result<Self>;
}

type InletMessage<B> = Result<(DecodedChunk, <B as Bookmark>::Step)>;

/// The reader thread's end of the channel to the job.
pub struct Outlet<B: Bookmark>(SyncSender<InletMessage<B>>, Waker);

impl<B: Bookmark> Outlet<B> {
    pub fn send(&self, decoded: DecodedChunk, step: B::Step) -> Result<()> {
        self.0.send(Ok((decoded, step))).map_err(|_| cancelled())?;
        self.1.wake();
        Ok(())
    }
}

type ReadFn<B> = Box<dyn FnOnce(B, Outlet<B>) -> Result<()> + Send>;

/// What a pull does when no chunk is ready.
#[derive(Clone, Copy)]
pub enum PullMode {
    /// It waits. That suits a source that is sure to have more soon, and so need not yield to other
    /// lanes.
    Blocking,
    NonBlocking,
}

/// What the reader thread is started with.
struct UnstartedReader<B: Bookmark> {
    read: ReadFn<B>,
    sender: SyncSender<InletMessage<B>>,
    waker: Waker,
}

struct Inlet<B: Bookmark> {
    bookmark: B,
    has_ended: bool,
    /// The reader, until it is started at the first pull. By then the bookmark has been restored.
    reader: Option<UnstartedReader<B>>,
    messages: Receiver<InletMessage<B>>,
    mode: PullMode,
}

pub fn lane<B: Bookmark>(
    waker: &Waker,
    mode: PullMode,
    read: impl FnOnce(B, Outlet<B>) -> Result<()> + Send + 'static,
) -> Lane {
    let (sender, messages) = sync_channel(READ_AHEAD_CHUNKS);
    Box::new(Inlet {
        bookmark: B::default(),
        has_ended: false,
        reader: Some(UnstartedReader { read: Box::new(read), sender, waker: waker.clone() }),
        messages,
        mode,
    })
}

impl<B: Bookmark> StreamOperator for Inlet<B> {
    fn pull(&mut self, cx: &mut StreamContext) -> Result<Pulled> {
        if self.has_ended {
            return Ok(Pulled::End);
        }
        if let Some(UnstartedReader { read, sender, waker }) = self.reader.take() {
            let bookmark = self.bookmark.clone();
            spawn(move || {
                if let Err(error) = guard(|| read(bookmark, Outlet(sender.clone(), waker.clone())))
                {
                    _ = sender.send(Err(error));
                }
                drop(sender);
                waker.wake();
            })?;
        }
        let message = match self.mode {
            PullMode::Blocking => self.messages.recv().map_err(|_| TryRecvError::Disconnected),
            PullMode::NonBlocking => self.messages.try_recv(),
        };
        match message {
            Ok(message) => {
                let (decoded, step) = message?;
                self.bookmark.advance(step);
                decoded.enter(cx)
            }
            Err(TryRecvError::Empty) => Ok(Pulled::Waiting),
            Err(TryRecvError::Disconnected) => {
                self.has_ended = true;
                Ok(Pulled::End)
            }
        }
    }

    fn inputs(&mut self) -> Vec<&mut Lane> {
        Vec::new()
    }

    fn reopen(&mut self) -> bool {
        std::mem::take(&mut self.has_ended)
    }

    fn save(&mut self, saving: &mut Saving) -> Result<()> {
        saving.numbers([self.has_ended.into()]);
        self.bookmark.save(saving);
        Ok(())
    }

    fn restore(&mut self, restoring: &mut Restoring) -> Result<()> {
        self.has_ended = restoring.numbers::<1>()? != [0];
        self.bookmark = B::restore(restoring)?;
        Ok(())
    }
}

impl DecodedChunk {
    /// Drops the first `old` rows, which an earlier run has taken. That run also recorded the
    /// rejected rows among them, but if any rows remain, the rejected rows are kept since they may
    /// be new.
    pub fn after(self, old: usize) -> Result<Self> {
        let chunk = self.chunk.slice(old..self.chunk.rows)?;
        Ok(if chunk.rows == 0 { Self::of(chunk) } else { Self { chunk, ..self } })
    }

    /// Adds the row count, notices and rejected rows to the job's, and returns the chunk.
    pub fn enter(self, cx: &mut StreamContext) -> Result<Pulled> {
        cx.read += self.chunk.rows as u64;
        cx.notices.extend(self.notices);
        cx.rejected.absorb(self.rejected)?;
        Ok(Pulled::Chunk(self.chunk))
    }
}
