//! The queries that a database's sessions have prepared, with their plans.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use arrow::datatypes::DataType;
use sqlparser::ast::Query;
use thence_error::lock;
use thence_parser::Literal;
use thence_plan::definitions::Version;
use thence_plan::reusable::ReusablePlan;
use thence_plan::shape::Shape;
use thence_runtime::{Reservation, Resources};

const MAX_QUERIES: usize = 256;
const MAX_BYTES: usize = 16 << 20;
/// The plans may take one part in this many of the memory.
const MEMORY_SHARE: usize = 16;

/// All that a query's plan depends on, but for its tables' definitions.
#[derive(PartialEq)]
pub(crate) struct QueryKey {
    /// The query, with placeholders for its deferred parameters.
    pub query: Query,
    /// The type of each deferred parameter, by the index of its placeholder.
    pub types: Vec<Option<DataType>>,
    pub definitions: Version,
}

/// A plan that was made with the parameters' values written into the query.
#[derive(Clone)]
pub(crate) struct SpecificPlan {
    pub values: Arc<[Option<Literal>]>,
    pub plan: ReusablePlan,
}

/// A plan that was made with placeholders, and so serves other values too.
#[derive(Clone)]
pub(crate) enum GenericPlan {
    /// The query has had only one set of values.
    NotMade,
    /// The plan has differed from this many specific plans, and agreed with none.
    Unconfirmed(ReusablePlan, usize),
    Confirmed(ReusablePlan),
    /// The query needs a specific plan for each set of values.
    Unsuitable,
}

/// A query over tables, with its plans.
pub(crate) struct PreparedQuery {
    pub key: QueryKey,
    /// The bound definition of each table that planning looked at, by folder.
    pub tables: Vec<(String, Arc<Shape>)>,
    pub notices: Vec<String>,
    /// The latest specific plan.
    pub specific: Mutex<SpecificPlan>,
    pub generic: Mutex<GenericPlan>,
}

struct Cached {
    hash: u64,
    memory: Reservation,
    prepared: Arc<PreparedQuery>,
}

/// The most recently used prepared queries.
#[derive(Default)]
pub struct PlanCache {
    /// The latest comes first.
    queries: Mutex<VecDeque<Cached>>,
    hasher: foldhash::fast::RandomState,
    plannings: AtomicU64,
}

impl PlanCache {
    /// How many times a query has been bound and optimized because the cache had no plan for it.
    pub fn plannings(&self) -> u64 {
        self.plannings.load(Ordering::Relaxed)
    }

    pub(crate) fn count_planning(&self) {
        self.plannings.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn get(&self, key: &QueryKey) -> Option<Arc<PreparedQuery>> {
        let hash = self.hasher.hash_one(&key.query);
        let mut queries = lock(&self.queries);
        let index =
            queries.iter().position(|cached| cached.hash == hash && cached.prepared.key == *key)?;
        let cached = queries.remove(index)?;
        let prepared = cached.prepared.clone();
        queries.push_front(cached);
        Some(prepared)
    }

    /// Adds a query, in place of any that has the same key. It is left out if the memory pool is full.
    pub(crate) fn insert(&self, prepared: PreparedQuery, resources: &Resources) {
        let hash = self.hasher.hash_one(&prepared.key.query);
        // A generic plan may join the specific one.
        let bytes = 2 * lock(&prepared.specific).plan.bytes();
        let max_bytes = MAX_BYTES.min(resources.memory / MEMORY_SHARE);
        let mut memory = resources.reservation();
        if bytes > max_bytes || !memory.try_resize(bytes) {
            return;
        }
        let mut queries = lock(&self.queries);
        queries.retain(|cached| cached.hash != hash || cached.prepared.key != prepared.key);
        queries.push_front(Cached { hash, memory, prepared: Arc::new(prepared) });
        let mut total = 0;
        let fits = |cached: &&Cached| {
            total += cached.memory.bytes();
            total <= max_bytes
        };
        let kept = queries.iter().take(MAX_QUERIES).take_while(fits).count();
        let evicted = queries.split_off(kept);
        // Freeing plans takes a while, so other sessions do not wait for it.
        drop(queries);
        drop(evicted);
    }
}
