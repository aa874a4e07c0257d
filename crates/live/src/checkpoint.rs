//! A job's checkpoint folder. Each file in it is replaced whole, after what it speaks of is on disk.
//!
//! ```text
//! job         which job this is, and the first rows of its inputs; written once
//! state       the sources' offsets, the operators' state, and the length of each output
//! state.next  the same, while a Kafka transaction that goes with it is being committed
//! lock        held by the one process that runs the job
//! ```
//!
//! A file is batches of rows in an [envelope](thence_store::envelope). A job that writes to a table
//! commits its state there, and the `state` here is empty.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use thence_files::{Error, ErrorKind, Result};
use thence_store::envelope::{Envelope, decode_all, encode};

use crate::state::{Restoring, Saving};

pub const ENVELOPE: Envelope = Envelope {
    kind: "checkpoint",
    version: "1",
    cure: "put back a copy, or start afresh with an empty folder",
};

pub const JOB: &str = "job";
pub const STATE: &str = "state";
pub const NEXT: &str = "state.next";

pub struct Folder {
    pub path: PathBuf,
    _lock: File,
    /// The write that is going on behind the job.
    behind: Option<JoinHandle<Result<()>>>,
}

fn failed(doing: &'static str, path: &Path) -> impl Fn(io::Error) -> Error + use<> {
    let name = path.to_string_lossy().into_owned();
    move |cause| Error::io(doing, cause).in_file(&name)
}

pub fn sealed(Saving(batches): Saving) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    batches.iter().try_for_each(|batch| encode(batch, &mut body)).map(|()| ENVELOPE.seal(&body))
}

/// Makes a rename or a new file in this folder last.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(if folder.as_os_str().is_empty() { Path::new(".") } else { folder })?.sync_all()
}

fn write(path: &Path, saving: Saving, outputs: Vec<File>) -> Result<()> {
    let bytes = sealed(saving)?;
    let partial = path.with_extension("partial");
    let steps = || {
        outputs.iter().try_for_each(File::sync_data)?;
        let mut file = File::create(&partial)?;
        file.write_all(&bytes)?;
        file.sync_all()?;
        fs::rename(&partial, path)?;
        sync_folder(path.parent().unwrap_or(path))
    };
    steps().map_err(failed("write the checkpoint", path))
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            fs::create_dir_all(path)?;
            sync_folder(path.parent().unwrap_or(path))?;
            File::create(path.join("lock"))
        };
        let lock = open().map_err(failed("open the checkpoint folder", path))?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            let error =
                Error::new(ErrorKind::Usage, "another process is running from this checkpoint");
            return Err(error
                .in_file(&path.to_string_lossy())
                .help("stop it, or give this job a folder of its own"));
        }
        Ok(Self { path: path.to_owned(), _lock: lock, behind: None })
    }

    pub fn read(&self, name: &str) -> Result<Option<Restoring>> {
        let path = self.path.join(name);
        let bytes = match fs::read(&path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(failed("read the checkpoint", &path))?,
        };
        let batches = ENVELOPE
            .open(&bytes)
            .and_then(decode_all)
            .map_err(|error| error.in_file(&path.to_string_lossy()))?;
        Ok(Some(Restoring(batches.into_iter())))
    }

    pub fn has_state(&self) -> bool {
        [STATE, NEXT].iter().any(|name| self.path.join(name).exists())
    }

    pub fn is_busy(&self) -> bool {
        self.behind.as_ref().is_some_and(|own| !own.is_finished())
    }

    /// Waits for the last write.
    pub fn settle(&mut self) -> Result<()> {
        self.behind.take().map_or(Ok(()), |own| {
            own.join()
                .unwrap_or_else(|_| Err(Error::new(ErrorKind::Internal, "a checkpoint panicked")))
        })
    }

    /// Begins to write a file, once `outputs` are on disk. The job need not wait for that.
    pub fn write(&mut self, name: &str, saving: Saving, outputs: Vec<File>) -> Result<()> {
        self.settle()?;
        let path = self.path.join(name);
        let thread = std::thread::Builder::new().spawn(move || write(&path, saving, outputs));
        self.behind = Some(thread.map_err(|cause| Error::io("start a thread", cause))?);
        Ok(())
    }

    /// Makes the next state the state, or drops it.
    pub fn decide(&self, is_committed: bool) -> Result<()> {
        let next = self.path.join(NEXT);
        let done = if is_committed {
            fs::rename(&next, self.path.join(STATE))
        } else {
            fs::remove_file(&next)
        };
        done.and_then(|()| sync_folder(&self.path)).map_err(failed("write the checkpoint", &next))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        _ = self.settle();
    }
}
