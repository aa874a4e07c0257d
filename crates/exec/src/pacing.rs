//! Evaluating a slow expression a few rows at a time, so that a cancelled job stops soon.
//!
//! One call of a DataFusion kernel takes a whole batch and cannot be stopped. On long text or
//! lists, or with a pattern in each row, that can take minutes. So an expression that may be slow
//! starts on one row, and is given more at once for as long as it is quick. Most soon get whole
//! batches.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::compute::concat;
use datafusion_common::DFSchema;
use datafusion_common::tree_node::TreeNode;
use datafusion_expr::{Expr, ExprSchemable, Operator};
use thence_error::{Error, Result};
use thence_functions::limits::GENERATED_BYTES;
use thence_functions::{GENERATORS, is_foreign, too_much};
use thence_runtime::cancellation::check_cancelled;

/// How long one slice should take, at most.
const SLICE_TIME: Duration = Duration::from_millis(100);
/// A slice has at most this many times the rows of the last.
const GROWTH: usize = 8;
const LARGE_CONSTANT: usize = 4 << 10;

/// The adaptive slice size of one expression that may be slow.
pub struct SlicePace {
    /// How many rows the expression is given at once.
    rows: AtomicUsize,
    /// A function in the expression whose output for a batch is limited, however that is sliced.
    generator: Option<&'static str>,
    is_volatile: bool,
}

/// Whether the root of `expr` works on values that can be of any size.
fn may_be_slow(expr: &Expr, schema: &DFSchema) -> bool {
    use Operator::{RegexIMatch, RegexMatch, RegexNotIMatch, RegexNotMatch};
    let is_unbounded = |expr: &Expr| {
        expr.get_type(schema).is_ok_and(|data_type| {
            data_type.is_string() || data_type.is_binary() || data_type.is_nested()
        })
    };
    match expr {
        Expr::Like(_) | Expr::SimilarTo(_) | Expr::HigherOrderFunction(_) => true,
        Expr::BinaryExpr(binary) => {
            matches!(binary.op, RegexMatch | RegexIMatch | RegexNotMatch | RegexNotIMatch)
        }
        Expr::ScalarFunction(call) => call.args.iter().any(is_unbounded) || is_unbounded(expr),
        // A constant is copied for each row.
        Expr::Literal(value, _) => value.size() > LARGE_CONSTANT,
        _ => false,
    }
}

impl SlicePace {
    /// Returns `None` for an expression that is always quick, or that calls a user's vectorized
    /// function, which keeps whole batches.
    pub fn of(expr: &Expr, schema: &DFSchema) -> Option<Self> {
        let has =
            |test: &dyn Fn(&Expr) -> bool| expr.exists(|part| Ok(test(part))).unwrap_or(false);
        let is_paced = has(&|part| may_be_slow(part, schema))
            && !has(&|part| matches!(part, Expr::ScalarFunction(call) if is_foreign(&call.func)));
        let calls = |name: &&str| {
            has(&|part| matches!(part, Expr::ScalarFunction(call) if call.name() == *name))
        };
        is_paced.then(|| Self {
            rows: 1.into(),
            generator: GENERATORS.into_iter().find(calls),
            is_volatile: expr.is_volatile(),
        })
    }

    /// Calls `evaluate` on `rows` a slice at a time, and joins the results. `rows` is not empty.
    pub fn run(
        &self,
        rows: &RecordBatch,
        evaluate: impl Fn(&RecordBatch) -> Result<ArrayRef>,
    ) -> Result<ArrayRef> {
        let mut parts = Vec::new();
        let mut done = 0;
        let mut bytes = 0;
        while done < rows.num_rows() {
            check_cancelled()?;
            let allowed = self.rows.load(Ordering::Relaxed);
            let count = allowed.min(rows.num_rows() - done);
            let started = Instant::now();
            let part = evaluate(&rows.slice(done, count))?;
            let fitting = (count as f64 * SLICE_TIME.div_duration_f64(started.elapsed())) as usize;
            if fitting < count || count == allowed {
                self.rows.store(fitting.clamp(1, count * GROWTH), Ordering::Relaxed);
            }
            if count == rows.num_rows() {
                return Ok(part);
            }
            bytes += part.to_data().get_slice_memory_size()?;
            if let Some(generator) = self.generator.filter(|_| bytes > GENERATED_BYTES) {
                return Err(too_much(generator));
            }
            // A constant is as large in each row, so its size is known from the first.
            let least = if rows.num_columns() == 0 && !self.is_volatile {
                bytes / (done + count) * rows.num_rows()
            } else {
                bytes
            };
            if least > i32::MAX as usize && !part.data_type().is_nested() {
                return Err(Error::column_too_large());
            }
            parts.push(part);
            done += count;
        }
        Ok(concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
    }
}
