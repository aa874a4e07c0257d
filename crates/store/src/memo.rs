//! What has been read of a segment's files, kept in the memory pool's cache until it is evicted or
//! the segment goes.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use thence_error::{Result, lock};
use thence_runtime::{CacheSlot, MemoryPool};

/// One segment's slots in the cache, by name.
#[derive(Default)]
pub struct Memo(Mutex<BTreeMap<String, CacheSlot>>);

/// A clone starts empty, since a copy of a segment is another segment, with other files.
impl Clone for Memo {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Memo {
    /// Returns the value cached under `name`, or calls `load` for the value and its size in bytes.
    pub fn get<T: Any + Send + Sync>(
        &self,
        name: &str,
        memory: &Arc<MemoryPool>,
        load: impl FnOnce() -> Result<(T, u64)>,
    ) -> Result<Arc<T>> {
        if let Some(value) = lock(&self.0).get(name).and_then(CacheSlot::get) {
            return Ok(value);
        }
        let (value, bytes) = load()?;
        let value = Arc::new(value);
        let mut slots = lock(&self.0);
        let slot = slots.entry(name.to_owned()).or_insert_with(|| memory.cache_slot());
        slot.set(value.clone(), bytes);
        Ok(value)
    }
}
