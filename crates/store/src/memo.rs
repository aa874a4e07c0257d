//! What has been read of a segment's files, kept for as long as the segment is and memory allows.

use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use thence_files::{Result, lock};

/// The bytes that are left.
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

#[derive(Default)]
pub struct Memo(Mutex<Vec<Kept>>);

/// A copy is another segment, with other files.
impl Clone for Memo {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Memo {
    /// `load` gives the value and its bytes.
    pub fn get<T: Any + Send + Sync>(
        &self,
        name: &str,
        budget: &Budget,
        load: impl FnOnce() -> Result<(T, u64)>,
    ) -> Result<Arc<T>> {
        let known = lock(&self.0).iter().find(|own| own.name == name).map(|own| own.value.clone());
        if let Some(value) = known.and_then(|own| own.downcast().ok()) {
            return Ok(value);
        }
        let (value, bytes) = load().map(|(value, bytes)| (Arc::new(value), bytes))?;
        let mut all = lock(&self.0);
        let take = || {
            budget
                .0
                .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(bytes))
                .is_ok()
        };
        if all.iter().all(|own| own.name != name) && take() {
            all.push(Kept {
                name: name.to_owned(),
                value: value.clone(),
                bytes,
                budget: budget.clone(),
            });
        }
        Ok(value)
    }
}
