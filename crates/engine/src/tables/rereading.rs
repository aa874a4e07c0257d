//! Reading a file's cells as the types of the columns that they are loaded into.
//!
//! A query over a text file has the types that its cells suggest, and such a guess can lose what
//! was typed: `1.10` is the number 1.1. So where a file's column reaches a table unchanged, the
//! scan reads it a second time, for the table. The rest of the query keeps the guess, and if
//! nothing uses that, the optimizer drops it.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion_expr::{Distinct, Expr, ExprSchemable, LogicalPlan, TableScan};
use thence_error::Result;
use thence_functions::MapDataFusionError;
use thence_plan::bind;
use thence_plan::file_table::FileTable;
use thence_plan::logical::provenance::{InputColumn, column_at};
use thence_plan::logical::{AsOf, extension, provenance};
use thence_plan::placement::Placement;

/// One of a plan's columns, and the table's column that it fills.
#[derive(Clone, Copy)]
pub struct TargetColumn<'t> {
    pub column: usize,
    pub data_type: &'t DataType,
    pub placement: Placement,
}

/// A plan with more columns, and for each target the index of the column that rereads it, if there
/// is one.
type Reread = (LogicalPlan, Vec<Option<usize>>);

/// Returns a plan of the same rows, and for each target the value to store, before it is cast to
/// the column's type.
pub fn values(plan: LogicalPlan, targets: &[TargetColumn<'_>]) -> Result<(LogicalPlan, Vec<Expr>)> {
    let (wider, columns) = reread(&plan, targets)?;
    let value = |(target, reread_column): (&TargetColumn<'_>, Option<usize>)| match reread_column {
        Some(column) => column_at(wider.schema(), column),
        None => column_at(plan.schema(), target.column),
    };
    let values = targets.iter().zip(columns).map(value).collect();
    Ok((wider, values))
}

fn reread(plan: &LogicalPlan, targets: &[TargetColumn<'_>]) -> Result<Reread> {
    let unchanged = || Ok((plan.clone(), vec![None; targets.len()]));
    let is_set = |key: &Expr| matches!(key, Expr::GroupingSet(_));
    match plan {
        _ if targets.is_empty() => return unchanged(),
        LogicalPlan::TableScan(scan) => return at_scan(scan, targets)?.map_or_else(unchanged, Ok),
        LogicalPlan::Union(_) => return through_union(plan, targets),
        LogicalPlan::Aggregate(groups) if groups.group_expr.iter().any(is_set) => {
            return unchanged();
        }
        _ => {}
    }
    let mut inputs: Vec<_> = provenance::inputs(plan).into_iter().cloned().collect();
    let mut asked = vec![Vec::new(); inputs.len()];
    for (index, target) in targets.iter().enumerate() {
        // A checkpoint holds the rows of such an operator, so their columns must stay as they are.
        if holds_rows(plan) && matches!(target.data_type, DataType::Timestamp(..)) && is_live(plan)
        {
            continue;
        }
        for (input, expr) in provenance::definitions(plan, target.column) {
            // A cast that the user wrote is inside a function, so this one only lines types up.
            let bare = if let Expr::Cast(cast) = &expr { &cast.expr } else { &expr };
            let column = bare.try_as_col().filter(|_| !is_unnested(plan, bare));
            let column = column.and_then(|name| inputs[input].schema().maybe_index_of_column(name));
            asked[input].extend(column.map(|column| (index, TargetColumn { column, ..*target })));
        }
    }
    let mut found = Vec::new();
    let mut wanted = Vec::new();
    for (input, asked) in asked.into_iter().enumerate() {
        let (indices, targets): (Vec<_>, Vec<_>) = asked.into_iter().unzip();
        let places;
        (inputs[input], places) = reread(&inputs[input], &targets)?;
        for (index, column) in indices.into_iter().zip(places) {
            found.extend(column.map(|_| index));
            wanted.extend(column.map(|column| InputColumn { input, column }));
        }
    }
    if wanted.is_empty() {
        return unchanged();
    }
    let (lifted, columns) = provenance::lifted(plan, inputs, &wanted)?;
    let mut places = vec![None; targets.len()];
    found.into_iter().zip(columns).for_each(|(index, column)| places[index] = Some(column));
    Ok((lifted, places))
}

fn holds_rows(plan: &LogicalPlan) -> bool {
    use LogicalPlan::{Aggregate, Sort, Window};
    matches!(plan, Aggregate(_) | Sort(_) | Window(_) | LogicalPlan::Distinct(Distinct::All(_)))
        || extension::<AsOf>(plan).is_some()
}

fn is_live(plan: &LogicalPlan) -> bool {
    extension::<thence_plan::logical::Watermarked>(plan).is_some()
        || plan.inputs().into_iter().any(is_live)
}

fn is_unnested(plan: &LogicalPlan, column: &Expr) -> bool {
    let LogicalPlan::Unnest(unnest) = plan else { return false };
    column.try_as_col().is_some_and(|column| unnest.exec_columns.contains(column))
}

fn at_scan(scan: &TableScan, targets: &[TargetColumn<'_>]) -> Result<Option<Reread>> {
    let Some(mut file) = FileTable::of(scan).cloned() else { return Ok(None) };
    let again = targets.iter().map(|target| {
        file.columns[target.column].for_target(target.data_type, target.placement, file.is_live())
    });
    let again: Vec<_> = again.collect();
    let places = file.add_readings(again);
    let plan = bind::scan(scan.table_name.table(), Arc::new(file))?;
    Ok(Some((plan, places)))
}

/// Rereads through a union. Each side casts its own values, so that they never pass through the
/// sides' common type.
fn through_union(union: &LogicalPlan, targets: &[TargetColumn<'_>]) -> Result<Reread> {
    let sides = union.inputs().into_iter().map(|side| reread(side, targets));
    let sides = sides.collect::<Result<Vec<_>>>()?;
    let is_reread = |index: &usize| sides.iter().any(|(_, places)| places[*index].is_some());
    let indices: Vec<usize> = (0..targets.len()).filter(is_reread).collect();
    let mut places = vec![None; targets.len()];
    if indices.is_empty() {
        return Ok((union.clone(), places));
    }
    let mut widened = Vec::new();
    for (before, (side, columns)) in union.inputs().into_iter().zip(sides) {
        let extra = |&index: &usize| {
            let TargetColumn { column, data_type, placement } = targets[index];
            let value = columns[index].map_or(column_at(before.schema(), column), |place| {
                column_at(side.schema(), place)
            });
            let from = value.get_type(side.schema()).map_df_err()?;
            Ok(placement.cast(value, &from, data_type))
        };
        let extras = indices.iter().map(extra).collect::<Result<_>>()?;
        widened.push((side, extras));
    }
    let (plan, columns) = provenance::widened_union(union, widened)?;
    indices.into_iter().zip(columns).for_each(|(index, column)| places[index] = Some(column));
    Ok((plan, places))
}
