//! A right side that several joins of one query read, index or partition only once.

use std::any::Any;
use std::sync::{Arc, Mutex};

use thence_error::{Result, lock};

use crate::Findings;

/// What the first of those joins has made of the right side. They must all read the same rows, by the
/// same keys, times and terms.
#[derive(Default)]
pub struct Arrangements(Mutex<Vec<Arrangement>>);

#[derive(Clone)]
struct Arrangement {
    rows: Arc<dyn Any + Send + Sync>,
    /// The findings of the join that read the rows.
    findings: Arc<Findings>,
}

impl Arrangements {
    /// Returns the arrangement of type `A`, which `make` makes if no join has yet. A join that does not
    /// read the rows itself has what they showed added to its `findings`.
    pub(super) fn get_or_make<A: Any + Send + Sync>(
        shared: Option<&Self>,
        findings: &Arc<Findings>,
        make: impl FnOnce() -> Result<A>,
    ) -> Result<Arc<A>> {
        let Some(Self(made)) = shared else { return make().map(Arc::new) };
        let found = lock(made).iter().find(|made| made.rows.is::<A>()).cloned();
        if let Some(found) = found {
            findings.midnights.see_known_of(&found.findings.midnights);
            return Ok(found.rows.downcast().expect("it has that type"));
        }
        let rows = Arc::new(make()?);
        lock(made).push(Arrangement { rows: rows.clone(), findings: findings.clone() });
        Ok(rows)
    }
}
