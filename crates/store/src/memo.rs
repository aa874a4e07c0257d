//! A cache of what has been read of a segment's files, kept for as long as the segment is and
//! memory allows.

use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use thence_error::{Result, lock};

/// The bytes that the segments' caches may still take between them.
#[derive(Clone)]
pub struct Budget(Arc<AtomicU64>);

impl Budget {
    pub fn new(bytes: u64) -> Self {
        Self(Arc::new(bytes.into()))
    }
}

struct Kept {
    name: String,
    value: Arc<dyn Any + Send + Sync>,
    bytes: u64,
    budget: Budget,
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.budget.0.fetch_add(self.bytes, Ordering::Relaxed);
    }
}

/// One segment's cached values, by name.
#[derive(Default)]
pub struct Memo(Mutex<Vec<Kept>>);

/// A clone starts empty, since a copy of a segment is another segment, with other files.
impl Clone for Memo {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Memo {
    /// Returns the value cached under `name`, or calls `load` for the value and its size in bytes.
    /// The value is cached if the budget has room.
    pub fn get<T: Any + Send + Sync>(
        &self,
        name: &str,
        budget: &Budget,
        load: impl FnOnce() -> Result<(T, u64)>,
    ) -> Result<Arc<T>> {
        let known =
            lock(&self.0).iter().find(|kept| kept.name == name).map(|kept| kept.value.clone());
        if let Some(value) = known.and_then(|cached| cached.downcast().ok()) {
            return Ok(value);
        }
        let (value, bytes) = load().map(|(value, bytes)| (Arc::new(value), bytes))?;
        let mut cache = lock(&self.0);
        let take = || {
            budget
                .0
                .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(bytes))
                .is_ok()
        };
        if cache.iter().all(|kept| kept.name != name) && take() {
            cache.push(Kept {
                name: name.to_owned(),
                value: value.clone(),
                bytes,
                budget: budget.clone(),
            });
        }
        Ok(value)
    }
}
