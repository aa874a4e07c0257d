//! Evaluates DataFusion's expressions on our batches.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, RecordBatchOptions};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, FieldRef, SchemaRef};
use datafusion_common::{Column, DFSchema};
use datafusion_expr::{Expr, ExprSchemable};
use datafusion_physical_expr::PhysicalExpr;
use thence_error::{Error, ErrorCode, Result};
use thence_files::input::plain_type;
use thence_files::output::{MatchedRows, to_text};
use thence_files::text::quote;
use thence_functions::{MapDataFusionError, Risk, exactly, physical, tidy};
use thence_runtime::cancellation::check_cancelled;

use crate::Batch;
use crate::conjunction::{Conjunction, is_of_a_row};
use crate::pacing::SlicePace;

/// A compiled expression, which materializes only the columns that it reads.
pub struct Expression {
    physical: Arc<dyn PhysicalExpr>,
    /// The batch's columns that the expression reads. `schema` has the types that it expects.
    pub inputs: Vec<usize>,
    schema: SchemaRef,
    /// The result's type, which is a [`plain_type`].
    pub data_type: DataType,
    pub text: String,
    /// The index of the batch's column, if the expression is only a column reference.
    pub column: Option<usize>,
    pub is_volatile: bool,
    /// How some row may make it fail.
    pub risk: Risk,
    pace: Option<SlicePace>,
    /// The parts of a [condition](Self::condition), for a batch on which the whole fails.
    conjunction: Option<Conjunction>,
}

enum ExpressionRole {
    Value,
    Condition,
}

/// Casts the leading columns of `rows` to `types`.
pub fn with_types<'t>(
    rows: &RecordBatch,
    types: impl IntoIterator<Item = &'t DataType>,
) -> Result<RecordBatch> {
    let mut columns = rows.columns().to_vec();
    for (column, to) in columns.iter_mut().zip(types) {
        *column = exactly(column, to)?;
    }
    crate::record(columns, rows.num_rows())
}

/// Casts `arrays` to the types of `schema`, as the record batch that DataFusion expects.
pub fn as_expected(arrays: &[ArrayRef], rows: usize, schema: &SchemaRef) -> Result<RecordBatch> {
    let arrays =
        arrays.iter().zip(schema.fields()).map(|(array, field)| exactly(array, field.data_type()));
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(schema.clone(), arrays.collect::<Result<_>>()?, &options)?)
}

/// Returns the rows in which a test is true, and not null.
pub fn truths(test: &ArrayRef) -> Result<BooleanBuffer> {
    let (values, nulls) = exactly(test, &DataType::Boolean)?.as_boolean().clone().into_parts();
    Ok(nulls.map_or(values.clone(), |validity| &values & validity.inner()))
}

impl Expression {
    pub fn can_fail(&self) -> bool {
        self.risk != Risk::None
    }

    /// Compiles `expr`, which must have no subquery, for batches of this `schema`.
    pub fn new(expr: Expr, schema: &DFSchema) -> Result<Self> {
        Self::compile(expr, schema, ExpressionRole::Value)
    }

    /// Compiles the condition of a filter or a join, for which a null is as good as false.
    pub fn condition(expr: Expr, schema: &DFSchema) -> Result<Self> {
        Self::compile(expr, schema, ExpressionRole::Condition)
    }

    fn compile(expr: Expr, schema: &DFSchema, role: ExpressionRole) -> Result<Self> {
        let expr = expr.unalias_nested().data;
        let index_of = |column: &Column| schema.index_of_column(column).map_df_err();
        let mut inputs =
            expr.column_refs().into_iter().map(index_of).collect::<Result<Vec<_>>>()?;
        inputs.sort_unstable();
        inputs.dedup();
        let fields = inputs.iter().map(|&input| {
            let (table, field) = schema.qualified_field(input);
            (table.cloned(), Arc::new(field.as_ref().clone().with_nullable(true)))
        });
        let input_schema =
            DFSchema::new_with_metadata(fields.collect(), Default::default()).map_df_err()?;
        Ok(Self {
            physical: physical(&expr, &input_schema)?,
            data_type: plain_type(&expr.get_type(&input_schema).map_df_err()?),
            text: thence_functions::text_of(&expr),
            column: matches!(expr, Expr::Column(_)).then(|| inputs[0]),
            is_volatile: expr.is_volatile(),
            risk: thence_functions::risk(&expr, &input_schema),
            pace: SlicePace::of(&expr, &input_schema),
            conjunction: match role {
                ExpressionRole::Value => None,
                ExpressionRole::Condition => Conjunction::of(&expr, &input_schema)?,
            },
            schema: input_schema.inner().clone(),
            inputs,
        })
    }

    pub fn evaluate(&self, batch: &Batch<'_>) -> Result<ArrayRef> {
        if batch.rows == 0 {
            return Ok(arrow::array::new_empty_array(&self.data_type));
        }
        let input =
            as_expected(&batch.arrays(self.inputs.iter().copied())?, batch.rows, &self.schema)?;
        let evaluate = |rows: &RecordBatch| {
            let value =
                self.physical.evaluate(rows).and_then(|value| value.into_array(rows.num_rows()));
            match (value.map_df_err(), &self.conjunction) {
                (Err(error), Some(conjunction)) if is_of_a_row(&error) => conjunction.test(rows),
                (value, _) => exactly(&value?, &self.data_type),
            }
        };
        match &self.pace {
            Some(pace) => pace.run(&input, evaluate),
            None => check_cancelled().and_then(|()| evaluate(&input)),
        }
    }

    /// Evaluates the expression as a predicate.
    pub fn test(&self, batch: &Batch<'_>) -> Result<BooleanArray> {
        Ok(exactly(&self.evaluate(batch)?, &DataType::Boolean)?.as_boolean().clone())
    }

    /// Returns the rows in which a condition that cannot fail is true.
    pub fn truths(&self, batch: &Batch<'_>) -> Result<BooleanBuffer> {
        let values =
            self.once_each(batch).map_or_else(|| self.evaluate(batch), |values| values.array());
        truths(&values?)
    }

    /// Gives the values of [`Self::evaluate`], but computes them once for each entry of a small
    /// dictionary. Returns `None` if that does not apply.
    fn once_each<'a>(&self, batch: &Batch<'a>) -> Option<crate::BatchColumn<'a>> {
        let &[input] = &self.inputs[..] else { return None };
        let coded = match &batch.columns[input] {
            crate::BatchColumn::Stored(..) if self.schema.field(0).data_type().is_string() => {
                &crate::BatchColumn::of_coded(&batch.coded(input).ok()?)?
            }
            other => other,
        };
        let crate::BatchColumn::Matched(matched_rows, column, row_indices) = coded else {
            return None;
        };
        let entries = &matched_rows.arrays()[*column];
        (!self.is_volatile && 2 * entries.len() < batch.rows).then_some(())?;
        let entries_and_null = arrow::compute::concat(&[
            entries,
            &arrow::array::new_null_array(entries.data_type(), 1),
        ])
        .ok()?;
        // An entry that fails may be one that no row has.
        let values = self
            .evaluate(&Batch::new(
                vec![entries_and_null.clone(); input + 1],
                entries_and_null.len(),
            ))
            .ok()?;
        let row_indices = if row_indices.null_count() == 0 {
            row_indices.clone()
        } else {
            row_indices.iter().map(|row_index| row_index.unwrap_or(entries.len() as u32)).collect()
        };
        Some(crate::BatchColumn::Matched(
            MatchedRows::new(vec![values], entries_and_null.len()),
            0,
            row_indices,
        ))
    }

    /// Returns the expression's values, or an error that names the first row to fail.
    pub fn column_of<'a>(&self, batch: &mut Batch<'a>) -> Result<crate::BatchColumn<'a>> {
        match self
            .column
            .map(|index| batch.columns[index].clone())
            .or_else(|| self.once_each(batch))
        {
            Some(column) => Ok(column),
            None => batch
                .attempt(
                    None,
                    |rows| self.evaluate(rows),
                    |error, row| self.locate_error(error, row),
                )
                .map(crate::BatchColumn::Array),
        }
    }

    /// Evaluates the expression as a predicate, like [`Self::test`], with false for each null.
    pub fn test_of(&self, batch: &mut Batch<'_>) -> Result<BooleanArray> {
        Ok(truths(&self.column_of(batch)?.array()?)?.into())
    }

    /// Adds to an error what was being computed, and from which values. `row` has one row.
    pub fn locate_error(&self, mut error: Error, row: &Batch<'_>) -> Error {
        // These errors come from expressions that the user did not write.
        if matches!(
            error.code,
            Some(ErrorCode::CardinalityViolation | ErrorCode::AggregateOverflow)
        ) {
            return error;
        }
        let value = |(&input, field): (&usize, &FieldRef)| {
            let array = row.array(input).ok()?;
            let texts = to_text(&array).ok()?;
            let text = texts.as_string::<i32>().iter().next()?.unwrap_or("NULL");
            let is_text = thence_functions::types::is_text(array.data_type()) && array.is_valid(0);
            Some(format!(
                "{} = {}",
                tidy(field.name()),
                if is_text { quote(text) } else { text.to_owned() }
            ))
        };
        let values: Vec<String> =
            self.inputs.iter().zip(self.schema.fields()).take(6).filter_map(value).collect();
        error.message += &format!(", in {}", tidy(&self.text));
        if !values.is_empty() {
            error.message += &format!(" with {}", values.join(", "));
        }
        match &self.schema.fields()[..] {
            [only] if row.lineage.is_some() => error.in_column(only.name()),
            _ => error,
        }
    }
}
