//! `WITH RECURSIVE`: the first rows, then each round's in turn. One round must fit in memory.

use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;
use arrow::compute::filter_record_batch;
use thence_error::{Error, ErrorKind, Result, lock};
use thence_kernels::KeyTable;
use thence_runtime::{Buckets, batch_bytes, ready, then};

use crate::accumulation::first_appearances;
use crate::context::{BatchSize, ScanContext, too_large};
use crate::limits::ROUNDS;
use crate::node::{Batches, Operator};
use crate::rows::conform;
use crate::spool::Spool;
use crate::{Node, keys};

/// The rows that the last round added.
#[derive(Clone, Default)]
pub struct LastRound(Arc<Mutex<Vec<RecordBatch>>>);

impl Operator for LastRound {
    fn scan<'s, 'a>(&'a self, _: &'a Node, _: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        Ok(ready(lock(&self.0).clone().into_iter().map(|batch| Ok(batch.into()))))
    }
}

pub struct Recursion {
    pub last: LastRound,
    pub is_distinct: bool,
}

impl Operator for Recursion {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let all = Buckets::new(&cx.query.spill_budget);
        let mut seen = KeyTable::default();
        for round in 0..ROUNDS {
            let mut added = Vec::new();
            let mut bytes = 0;
            for batch in cx.workers.run(then(node.inputs[round.min(1)].scan(cx)?, |batch| {
                conform(batch, node)?.record()
            })) {
                let mut batch = batch?;
                if self.is_distinct {
                    let known = seen.count();
                    let ids = seen.intern(&keys::whole(batch.columns(), batch.num_rows())?);
                    batch = filter_record_batch(&batch, &first_appearances(&ids, known))?;
                }
                bytes += batch_bytes(&batch);
                if bytes + seen.memory() > cx.query.table_bytes() {
                    return Err(too_large("one round of WITH RECURSIVE", "check its condition"));
                }
                all.add(all.keep(batch.clone(), 0)?);
                added.extend((batch.num_rows() > 0).then_some(batch));
            }
            if added.is_empty() {
                return Ok(Spool(Arc::new(all)).scan(cx.with_batches(BatchSize::Large)));
            }
            *lock(&self.last.0) = added;
        }
        Err(Error::new(
            ErrorKind::Limit,
            format!("WITH RECURSIVE ran for more than {ROUNDS} rounds"),
        )
        .help("give it a condition that ends it; range() counts"))
    }

    fn holds_table(&self) -> bool {
        true
    }
}
