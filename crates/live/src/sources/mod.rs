//! Where rows come from. Each source's state is how far the job has taken it.

mod decoder;
mod heads;
mod inlet;
mod origin;
mod pipe;
mod replay;
mod tail;
mod topic;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use thence_files::{Error, ErrorKind, Result};

pub use self::decoder::Decoder;
pub use self::heads::Heads;
pub use self::origin::{EXTRA_COLUMNS, Trace};
pub use self::replay::{computed, replayed};
pub use self::tail::{followed, piped};
pub use self::topic::partitions;

/// How a source tells a waiting job that it has more.
#[derive(Clone)]
pub struct Bell(SyncSender<()>);

pub struct Ear(Receiver<()>);

pub fn bell() -> (Bell, Ear) {
    let (sender, receiver) = sync_channel(1);
    (Bell(sender), Ear(receiver))
}

impl Bell {
    pub fn ring(&self) {
        _ = self.0.try_send(());
    }
}

impl Ear {
    pub fn wait(&self, most: Duration) {
        _ = self.0.recv_timeout(most);
    }
}

/// Tells the user something at once, from any thread.
pub type Notify = Arc<dyn Fn(&str) + Send + Sync>;

pub fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "cancelled")
}

fn changed(name: &str) -> Error {
    Error::new(ErrorKind::Usage, "this is not the input that the checkpoint has read from")
        .in_file(name)
        .help("put it back as it was, or start afresh with an empty --checkpoint folder")
}

pub fn spawn(work: impl FnOnce() + Send + 'static) -> Result<std::thread::JoinHandle<()>> {
    // A thread may compile or walk a plan.
    std::thread::Builder::new()
        .stack_size(256 << 20)
        .spawn(work)
        .map_err(|cause| Error::io("start a thread", cause))
}
