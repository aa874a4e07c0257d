//! Testing conditions that are joined by `AND`, when one of them has failed on a batch.
//!
//! A condition fails only on a row that none of the others removes, whatever their order. So the
//! optimizer may merge and reorder filters, and `k <> 0` still guards `6 // k = 2`.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::concat;
use arrow::datatypes::DataType;
use datafusion_common::DFSchema;
use datafusion_expr::Expr;
use datafusion_expr::utils::split_conjunction;
use datafusion_physical_expr::PhysicalExpr;
use thence_error::{Error, ErrorKind, Result};
use thence_functions::{MapDataFusionError, Risk, as_tentative, exactly, physical, risk};
use thence_runtime::cancellation::check_cancelled;

/// The conditions of a filter, each compiled by itself.
pub struct Conjunction(Vec<Condition>);

struct Condition {
    test: Arc<dyn PhysicalExpr>,
    /// Whether the condition is [tested again later](thence_functions::tentative).
    is_tentative: bool,
}

/// Whether `error` may be caused by the values of some rows only.
pub fn is_of_a_row(error: &Error) -> bool {
    matches!(error.kind, ErrorKind::Query | ErrorKind::Type)
}

impl Conjunction {
    /// Returns `None` if `predicate` cannot fail, or if nothing could save a row on which it does.
    pub fn of(predicate: &Expr, schema: &DFSchema) -> Result<Option<Self>> {
        let conditions = split_conjunction(predicate);
        let is_guarded = conditions.len() > 1 && risk(predicate, schema) != Risk::None;
        if !is_guarded && conditions.iter().all(|condition| as_tentative(condition).is_none()) {
            return Ok(None);
        }
        let compile = |condition: &Expr| {
            let is_tentative = as_tentative(condition).is_some();
            Ok(Condition { test: physical(condition, schema)?, is_tentative })
        };
        Ok(Some(Self(conditions.into_iter().map(compile).collect::<Result<_>>()?)))
    }

    /// Returns which rows pass, or the error of a row that no condition removes.
    pub fn test(&self, rows: &RecordBatch) -> Result<ArrayRef> {
        check_cancelled()?;
        let count = rows.num_rows();
        let mut passing = BooleanBuffer::new_set(count);
        let mut pending: Vec<&Condition> = self.0.iter().collect();
        // Each round tries the conditions that have failed again, on the rows that are left.
        let mut failures = loop {
            let mut failures = Vec::new();
            for &condition in &pending {
                match condition.narrow(rows, &passing) {
                    Ok(narrowed) => passing = narrowed,
                    Err(error) if is_of_a_row(&error) => failures.push((condition, error)),
                    Err(error) => return Err(error),
                }
            }
            if failures.is_empty() || failures.len() == pending.len() {
                break failures;
            }
            pending = failures.iter().map(|(condition, _)| *condition).collect();
        };
        match failures.iter().position(|(condition, _)| !condition.is_tentative) {
            None => Ok(Arc::new(BooleanArray::from(passing))),
            // Two conditions may each fail only on rows that the other removes.
            Some(_) if failures.len() > 1 && count > 1 => {
                let first = self.test(&rows.slice(0, count / 2))?;
                let second = self.test(&rows.slice(count / 2, count - count / 2))?;
                Ok(concat(&[&first, &second])?)
            }
            Some(index) => Err(failures.swap_remove(index).1),
        }
    }
}

impl Condition {
    /// Evaluates the condition on the `passing` rows only, and returns those for which it is true.
    fn narrow(&self, rows: &RecordBatch, passing: &BooleanBuffer) -> Result<BooleanBuffer> {
        if passing.count_set_bits() == 0 {
            return Ok(passing.clone());
        }
        let truths = self.test.evaluate_selection(rows, &passing.clone().into());
        let truths = truths.and_then(|truths| truths.into_array(rows.num_rows())).map_df_err()?;
        let truths = exactly(&truths, &DataType::Boolean)?;
        let narrowed = passing & truths.as_boolean().values();
        Ok(truths.nulls().map_or(narrowed.clone(), |validity| &narrowed & validity.inner()))
    }
}
