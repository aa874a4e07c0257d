//! How much of the machine a job may use.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use sysinfo::{MemoryRefreshKind, RefreshKind, System};
use thence_error::Result;
use thence_storage::{Location, Sandbox};

use crate::{MemoryPool, Reservation};

/// Below this much memory each, more workers would cut the work too fine, and the pages that each
/// decodes would take the job past its limit.
const WORKER_BYTES: usize = 128 << 20;

#[derive(Clone, Debug)]
pub struct Resources {
    /// Bytes for all the data that the job holds. More than this goes to `temp_dir`.
    pub memory: usize,
    /// The pool that the job reserves its memory in, which other jobs may share.
    pub memory_pool: Arc<MemoryPool>,
    pub workers: usize,
    /// Decoded bytes in one unit of work. A worker may hold about three times as much.
    pub part_bytes: usize,
    pub temp_dir: PathBuf,
    /// The folder that relative input paths start from. Empty for the current folder.
    pub folder: PathBuf,
    /// Limits what the job may reach. With none, it may reach all that the user can.
    pub sandbox: Option<Arc<Sandbox>>,
}

impl Default for Resources {
    fn default() -> Self {
        Self::new(None, None, None)
    }
}

impl Resources {
    /// The defaults are half the machine's (or container's) memory, and all its cores.
    pub fn new(memory: Option<usize>, threads: Option<usize>, temp_dir: Option<PathBuf>) -> Self {
        let memory = memory.unwrap_or_else(|| machine_memory() / 2).max(1 << 20);
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let workers = threads.unwrap_or_else(cores).clamp(1, (memory / WORKER_BYTES).max(2));
        let part_bytes = (memory / (4 * workers.max(2))).min(128 << 20);
        Self {
            memory,
            memory_pool: MemoryPool::new(memory),
            workers,
            part_bytes,
            temp_dir: temp_dir.unwrap_or_else(std::env::temp_dir),
            folder: PathBuf::new(),
            sandbox: None,
        }
    }

    /// Returns resources with this memory and at most these workers, and the same memory pool,
    /// sandbox and temporary folder.
    pub fn within(&self, memory: usize, workers: usize) -> Self {
        Self {
            sandbox: self.sandbox.clone(),
            memory_pool: self.memory_pool.clone(),
            ..Self::new(Some(memory), Some(workers), Some(self.temp_dir.clone()))
        }
    }

    /// Starts a reservation in the job's memory pool.
    pub fn reservation(&self) -> Reservation {
        self.memory_pool.reservation()
    }

    /// Resolves an input's name against [`Self::folder`], unless it is remote.
    pub fn resolve(&self, name: &Path) -> Location {
        Location::new(name).starting_from(&self.folder)
    }

    /// See [`Sandbox::may_read`].
    pub fn may_read(&self, path: &Path, name: &Path) -> Result<()> {
        self.sandbox.iter().try_for_each(|sandbox| sandbox.may_read(path, name))
    }
}

fn machine_memory() -> usize {
    let ram = MemoryRefreshKind::nothing().with_ram();
    let system = System::new_with_specifics(RefreshKind::nothing().with_memory(ram));
    if system.total_memory() == 0 {
        return 4 << 30;
    }
    let total = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
    usize::try_from(total).unwrap_or(usize::MAX)
}
