//! The casts that come before DataFusion's own coercion, where its choice of a type would lose
//! values. See [`types::lossless`].

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion_common::config::ConfigOptions;
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{DFSchema, Result, ScalarValue};
use datafusion_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Union, cast, lit};
use datafusion_optimizer::AnalyzerRule;
use datafusion_optimizer::analyzer::type_coercion::TypeCoercionRewriter;
use thence_error::{ErrorCode, query_error};
use thence_functions::{external, types};
use thence_kernels::Number;

use super::comparisons::compared;
use super::{frames, wide};

#[derive(Debug)]
pub struct Coercion;

impl AnalyzerRule for Coercion {
    fn name(&self) -> &str {
        "lossless coercion"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let mut has_changed = false;
        let rewritten = plan.transform_up_with_subqueries(|plan| {
            let coerced = wide::rewrite_exprs(plan, |expr, schema| {
                expr.transform_up(|term| coerce(term, schema))
            })?;
            has_changed |= coerced.transformed;
            if has_changed { coerced.map_data(wide::recomputed) } else { Ok(coerced) }
        });
        Ok(rewritten?.data)
    }
}

/// Coerces one expression, with our casts and then DataFusion's.
pub fn coerce_term(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let expr = expr.transform_up(|term| coerce(term, schema))?.data;
    Ok(expr.rewrite(&mut TypeCoercionRewriter::new(schema))?.data)
}

fn coerce(mut term: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let together = |terms: Vec<&mut Expr>| {
        if terms.len() < 2 {
            return Ok(false);
        }
        let types: Vec<_> = terms.iter().filter_map(|term| term.get_type(schema).ok()).collect();
        let time = types.iter().find(|data_type| data_type.is_temporal());
        if let Some((time, number)) =
            time.zip(types.iter().find(|data_type| data_type.is_numeric()))
        {
            let error = query_error(format!(
                "{} and {} have no type in common",
                types::name(time),
                types::name(number)
            ));
            return Err(external(
                error.help("write a time as one, as in DATE '2024-01-31' or INTERVAL '7 days'"),
            ));
        }
        Ok(unify(terms, schema))
    };
    let has_cast_operands = together(compared(&mut term))?;
    let has_changed = match &mut term {
        Expr::Case(case) => {
            let values = case.when_then_expr.iter_mut().map(|(_, value)| &mut **value);
            together(values.chain(case.else_expr.as_deref_mut()).collect())?
        }
        Expr::ScalarFunction(call) if UNIFYING.contains(&call.name()) => {
            together(call.args.iter_mut().collect())?
        }
        Expr::ScalarFunction(call)
            if call.name() == "concat_ws"
                && call
                    .args
                    .iter()
                    .any(|term| term.get_type(schema).is_ok_and(|given| given.is_nested())) =>
        {
            return Err(external(
                query_error("concat_ws takes no list").help("use array_to_string"),
            ));
        }
        // The function would spell the items differently from a cast, so they are cast first.
        Expr::ScalarFunction(call) if call.name() == "array_to_string" && !call.args.is_empty() => {
            let list = call.args[0].get_type(schema)?;
            let is_flat = types::item_of(&list).is_some_and(DataType::is_primitive);
            if is_flat {
                call.args[0] = cast(
                    std::mem::take(&mut call.args[0]),
                    DataType::new_list(DataType::Utf8, true),
                );
            }
            is_flat
        }
        Expr::WindowFunction(call)
            if call.params.args.is_empty() && PICKING.contains(&call.fun.name()) =>
        {
            let error = query_error(format!("{} needs a value to take", call.fun.name()));
            return Err(external(error.coded(ErrorCode::UndefinedFunction)));
        }
        Expr::WindowFunction(call) => frames::settle(call, schema)?,
        _ => false,
    };
    Ok(Transformed::new_transformed(term, has_cast_operands || has_changed))
}

/// The window functions that give their first argument in some other row.
const PICKING: [&str; 5] = ["lag", "lead", "first_value", "last_value", "nth_value"];

/// The functions whose arguments all take one type.
const UNIFYING: [&str; 5] = ["coalesce", "make_array", "greatest", "least", "nullif"];

/// A literal such as `1.10` as the decimal that it spells.
pub fn as_decimal(expr: &Expr) -> Option<Expr> {
    let Expr::Literal(ScalarValue::Float64(Some(float)), _) = expr else { return None };
    let number = Number::from_float(*float).filter(|number| number.decimals() <= 18)?;
    let digits = number.scaled(number.decimals()).filter(|digits| digits.abs() < 1 << 60)?;
    let precision = digits.unsigned_abs().max(1).ilog10().max(number.decimals()) + 1;
    Some(lit(ScalarValue::Decimal128(Some(digits), precision as u8, number.decimals() as i8)))
}

/// The type of values that stand together, if DataFusion would choose another.
fn overriding(types: &[DataType]) -> Option<DataType> {
    let mut distinct: Vec<&DataType> = types.iter().collect();
    distinct.sort();
    distinct.dedup();
    let differs =
        |left: &&DataType| distinct.iter().any(|right| types::lossless(left, right).is_some());
    distinct.iter().any(differs).then(|| types::common(types)).flatten()
}

/// Casts terms that stand together to one type, and returns whether any has changed.
pub fn unify(mut terms: Vec<&mut Expr>, schema: &DFSchema) -> bool {
    let type_of = |term: &Expr| term.get_type(schema).unwrap_or(DataType::Null);
    let mut types: Vec<DataType> = terms.iter().map(|term| type_of(term)).collect();
    let mut has_changed = false;
    if types.iter().any(DataType::is_decimal) {
        for (term, data_type) in terms.iter_mut().zip(&mut types) {
            if let Some(decimal) = as_decimal(term) {
                *data_type = type_of(&decimal);
                **term = decimal;
                has_changed = true;
            }
        }
    }
    // Beside times, text is read as a time.
    let is_time = |data_type: &DataType| {
        types::is_calendar(data_type) || types::is_text(data_type) || data_type.is_null()
    };
    let has_time = types.iter().any(types::is_calendar) && types.iter().all(is_time);
    let times = || types::common(types.iter().filter(|other| !types::is_text(other)));
    let common = if has_time { times().filter(types::is_calendar) } else { overriding(&types) };
    let Some(common) = common else { return has_changed };
    for (term, data_type) in terms.into_iter().zip(&types) {
        if *data_type != common {
            *term = cast(std::mem::take(term), common.clone());
            has_changed = true;
        }
    }
    has_changed
}

/// Casts each column of a union's sides to one type, if DataFusion would choose another.
pub fn unify_sides(mut union: Union) -> Result<Union> {
    let common = |column: usize| {
        let sides = union.inputs.iter().map(|side| side.schema().field(column).data_type().clone());
        overriding(&sides.collect::<Vec<_>>())
    };
    let common: Vec<_> = (0..union.schema.fields().len()).map(common).collect();
    if common.iter().all(Option::is_none) {
        return Ok(union);
    }
    for side in &mut union.inputs {
        let columns = side.schema().columns().into_iter().zip(&common);
        let exprs = columns.map(|(column, common)| match common {
            Some(common) => cast(Expr::Column(column.clone()), common.clone())
                .alias_qualified(column.relation, column.name),
            None => Expr::Column(column),
        });
        *side = Arc::new(wide::projection(exprs.collect(), side.clone())?);
    }
    Union::try_new_with_loose_types(union.inputs)
}

/// Applies [`unify`] to each column of `VALUES`, to which DataFusion has added casts of its own.
pub fn unify_values(plan: LogicalPlan) -> Result<LogicalPlan> {
    let LogicalPlan::Values(values) = &plan else { return Ok(plan) };
    let schema = DFSchema::empty();
    // A cast that the user wrote is of text, or stands inside a call.
    let written = |value: &Expr| match value {
        Expr::Cast(cast) if cast.expr.get_type(&schema).is_ok_and(|from| from.is_primitive()) => {
            (*cast.expr).clone()
        }
        other => other.clone(),
    };
    let mut rows = values.values.clone();
    let mut has_changed = false;
    for column in 0..values.schema.fields().len() {
        let mut cells: Vec<Expr> = rows.iter().map(|row| written(&row[column])).collect();
        if unify(cells.iter_mut().collect(), &schema) {
            rows.iter_mut().zip(cells).for_each(|(row, cell)| row[column] = cell);
            has_changed = true;
        }
    }
    if has_changed { LogicalPlanBuilder::values(rows)?.build() } else { Ok(plan) }
}
