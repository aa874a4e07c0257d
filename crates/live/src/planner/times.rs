//! Which of a stream's columns keep pace with its watermark.
//!
//! A watermark is on one column, the *base*. Any function of it that never falls, such as
//! `window_end` or `ts + INTERVAL '1s'`, has a watermark too: the function of the base's.

use std::sync::Arc;

use arrow::array::{Array, Int64Array};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::{DataType, Field, Schema};
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{DFSchema, ScalarValue};
use datafusion_expr::expr::ScalarFunction;
use datafusion_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator, col, lit};
use thence_files::Result;
use thence_kernels::calendar::SECOND;
use thence_kernels::{NO_WATERMARK, Pace};
use thence_sql::run::{Batch, Expression, ticks};
use thence_sql::types::{is_calendar, is_time, zone_of};
use thence_sql::{EARLIER, IDENTITY, LATER, MapDataFusionError, WINDOW_END, WINDOW_START};

const BASE: &str = "base";

/// The column that a stream's watermark is on.
#[derive(Clone)]
pub struct Base {
    pub name: String,
    pub data_type: DataType,
    pub pace: Pace,
}

#[derive(Clone, PartialEq)]
pub struct Timed {
    /// Of a base time, the least that the column can be.
    floor: Expr,
    /// Whether the column is just that, so that rows in time order are in its order.
    pub is_exact: bool,
}

/// The functions that never fall as one argument rises, if the others are constant.
fn rises(name: &str, arguments: &[Expr], schema: &DFSchema) -> bool {
    let is_positive = |own: &Expr| {
        own.as_literal().is_none_or(|own| own.cast_to(&DataType::Int64).ok() > Some(0i64.into()))
    };
    match name {
        "+" | "epoch_ms" | "date_trunc" | "time_bucket" | "last_day" | IDENTITY | WINDOW_END
        | WINDOW_START => true,
        "-" => arguments[0].as_literal().is_none(),
        "*" => arguments.iter().all(is_positive),
        _ if name.starts_with("CAST ") => {
            arguments[0].get_type(schema).is_ok_and(|from| is_time(&from))
        }
        _ => ["from_epoch_", "to_epoch_", "to_timestamp"].iter().any(|own| name.starts_with(own)),
    }
}

/// More than any change of a zone's clocks.
fn clock_change() -> Expr {
    lit(ScalarValue::new_interval_mdn(0, 0, 2 * 3_600 * SECOND))
}

/// Whether a call casts between a timestamp with no zone and one in a zone whose clocks change.
fn is_across_zone(name: &str, arguments: &[Expr], call: &Expr, schema: &DFSchema) -> bool {
    let types = || arguments[0].get_type(schema).ok().zip(call.get_type(schema).ok());
    name.starts_with("CAST ")
        && types().is_some_and(|(from, to)| match (&from, &to) {
            (DataType::Timestamp(_, None), zoned) | (zoned, DataType::Timestamp(_, None)) => {
                zone_of(zoned).is_some_and(|zone| !zone.is_fixed())
            }
            _ => false,
        })
}

/// Adding months is not such a function: it takes 30 and 31 January to one day.
fn is_step(expr: &Expr) -> bool {
    expr.as_literal().is_some_and(
        |own| !matches!(own, ScalarValue::IntervalMonthDayNano(Some(span)) if span.months != 0),
    )
}

impl Timed {
    pub fn base() -> Self {
        Self { floor: col(BASE), is_exact: true }
    }

    pub fn is_base(&self) -> bool {
        *self == Self::base()
    }

    pub fn is_window(&self) -> bool {
        self.floor
            .exists(|own| {
                Ok(matches!(own, Expr::ScalarFunction(call) if call.name() == WINDOW_END))
            })
            .unwrap_or(false)
    }

    pub fn is_window_end(&self) -> bool {
        matches!(&self.floor, Expr::ScalarFunction(call) if call.name() == WINDOW_END)
    }

    /// `times` are those of the columns of `schema`.
    pub fn of(expr: &Expr, schema: &DFSchema, times: &[Option<Self>]) -> Option<Self> {
        let of = |expr: &Expr| Self::of(expr, schema, times);
        let with = |inner: &Expr, make: &dyn Fn(Box<Expr>) -> Expr| {
            of(inner).map(|own| Self { floor: make(own.floor.into()), ..own })
        };
        if !expr.get_type(schema).is_ok_and(|own| is_time(&own)) {
            return None;
        }
        match expr {
            Expr::Column(column) => times.get(schema.maybe_index_of_column(column)?)?.clone(),
            Expr::Alias(alias) => of(&alias.expr),
            Expr::Cast(cast)
                if is_calendar(&expr.get_type(schema).ok()?)
                    || !is_calendar(&cast.expr.get_type(schema).ok()?) =>
            {
                with(&cast.expr, &|expr| Expr::Cast(datafusion_expr::Cast { expr, ..cast.clone() }))
            }
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
                let is_positive =
                    right.as_literal().and_then(|own| own.cast_to(&DataType::Int64).ok())
                        > Some(0i64.into());
                let binary = |left, right| Expr::BinaryExpr(BinaryExpr::new(left, *op, right));
                match op {
                    Operator::Plus if is_step(left) => {
                        with(right, &|own| binary(left.clone(), own))
                    }
                    Operator::Plus | Operator::Minus if is_step(right) => {
                        with(left, &|own| binary(own, right.clone()))
                    }
                    Operator::Multiply | Operator::Divide if is_positive => {
                        with(left, &|own| binary(own, right.clone()))
                    }
                    _ => None,
                }
            }
            // The second argument counts windows on from the first that holds the time.
            Expr::ScalarFunction(ScalarFunction { func, args })
                if func.name() == WINDOW_END && args[1].as_literal().is_none() =>
            {
                with(&args[0], &|own| func.call(vec![*own, lit(0i64)]))
                    .map(|own| Self { is_exact: false, ..own })
            }
            // Days in a zone are elapsed time, give or take a change of the clocks.
            Expr::ScalarFunction(ScalarFunction { func, args })
                if [LATER, EARLIER].contains(&func.name()) && is_step(&args[1]) =>
            {
                with(&args[0], &|time| func.call(vec![*time, args[1].clone()]) - clock_change())
                    .map(|timed| Self { is_exact: false, ..timed })
            }
            // A zone's clock goes back, and a reading that it skips stands for a later one.
            Expr::ScalarFunction(ScalarFunction { func, args })
                if is_across_zone(func.name(), args, expr, schema) =>
            {
                with(&args[0], &|time| func.call(vec![*time]) - clock_change())
                    .map(|timed| Self { is_exact: false, ..timed })
            }
            Expr::ScalarFunction(ScalarFunction { func, args })
                if rises(func.name(), args, schema) =>
            {
                let mut varying =
                    args.iter().enumerate().filter(|(_, own)| own.as_literal().is_none());
                let (place, inner) = varying.next().filter(|_| varying.next().is_none())?;
                with(inner, &|own| {
                    func.call([&args[..place], &[*own], &args[place + 1..]].concat())
                })
            }
            _ => None,
        }
    }

    /// Those of a plan's columns, if the one at `base` is given a watermark. Others may have been
    /// computed from it already.
    pub fn around(plan: &LogicalPlan, base: usize) -> Vec<Option<Self>> {
        let beneath = match plan {
            LogicalPlan::Projection(own) => {
                let schema = own.input.schema();
                let column = own.expr[base].clone().unalias();
                let times = column
                    .try_as_col()
                    .and_then(|column| schema.maybe_index_of_column(column))
                    .map(|place| Self::around(&own.input, place));
                times.map(|times| {
                    own.expr.iter().map(|expr| Self::of(expr, schema, &times)).collect()
                })
            }
            LogicalPlan::SubqueryAlias(_) | LogicalPlan::Filter(_) | LogicalPlan::Limit(_) => {
                Some(Self::around(plan.inputs()[0], base))
            }
            _ => None,
        };
        beneath
            .unwrap_or_else(|| (0..=base).map(|place| (place == base).then(Self::base)).collect())
    }

    /// The same in terms of `base`, if it depends on nothing else.
    pub fn rebased(&self, base: &Self) -> Option<Self> {
        let stand_in = col("new base");
        let replace = |from: &Expr, to: &Expr, within: Expr| {
            let one = |own: Expr| {
                Ok(if own == *from { Transformed::yes(to.clone()) } else { Transformed::no(own) })
            };
            within.transform_down(one).ok().map(|own| own.data)
        };
        let floor = replace(&base.floor, &stand_in, self.floor.clone())?;
        let is_whole = floor.column_refs().iter().all(|own| own.name != BASE)
            && (self.is_exact || !base.is_exact);
        replace(&stand_in, &col(BASE), floor)
            .filter(|_| is_whole)
            .map(|floor| Self { floor, is_exact: self.is_exact == base.is_exact })
    }

    pub fn floor(&self, base: &Base) -> Result<Floor> {
        let schema =
            DFSchema::try_from(Schema::new(vec![Field::new(BASE, base.data_type.clone(), true)]))
                .map_df_err()?;
        let expression = (self.floor != col(BASE))
            .then(|| Expression::new(self.floor.clone(), &schema))
            .transpose()?;
        Ok(Floor(expression.map(|own| Arc::new((own, base.data_type.clone())))))
    }
}

/// From the base's watermarks to another column's. With no expression they are the same.
#[derive(Clone)]
pub struct Floor(Option<Arc<(Expression, DataType)>>);

impl Floor {
    pub fn of(&self, watermarks: &ScalarBuffer<i64>) -> Result<ScalarBuffer<i64>> {
        let Some((expression, base)) = self.0.as_deref() else { return Ok(watermarks.clone()) };
        let times = match watermarks.contains(&NO_WATERMARK) {
            true => watermarks.iter().map(|&own| (own != NO_WATERMARK).then_some(own)).collect(),
            false => Int64Array::new(watermarks.clone(), None),
        };
        // A watermark that is below all that the type can hold is as good as none.
        let batch = Batch::new(vec![arrow::compute::cast(&times, base)?], watermarks.len());
        let floors = ticks(&expression.evaluate(&batch)?)?;
        Ok(if floors.null_count() == 0 {
            floors.values().clone()
        } else {
            floors.iter().map(|own| own.unwrap_or(NO_WATERMARK)).collect()
        })
    }

    pub fn at(&self, watermark: i64) -> Result<i64> {
        // The turn of a row that has no time is past any time.
        if self.0.is_none() || watermark == i64::MAX {
            Ok(watermark)
        } else {
            Ok(self.of(&vec![watermark].into())?[0])
        }
    }
}

/// If `expr` is an edge of a window, the time that the window is on. It need have no watermark.
pub fn window_time(expr: &Expr, plan: &LogicalPlan) -> Option<Expr> {
    match expr {
        Expr::Alias(alias) => window_time(&alias.expr, plan),
        Expr::ScalarFunction(call) if call.name() == WINDOW_END => Some(call.args[0].clone()),
        Expr::ScalarFunction(call) if call.name() == WINDOW_START => {
            window_time(&call.args[0], plan)
        }
        Expr::Column(column) => {
            let place = plan.schema().maybe_index_of_column(column)?;
            match plan {
                LogicalPlan::Projection(own) => window_time(&own.expr[place], &own.input),
                LogicalPlan::Aggregate(own) => window_time(own.group_expr.get(place)?, &own.input),
                // The rest begin with the columns of their first input.
                _ => {
                    let input = *plan.inputs().first()?;
                    window_time(&Expr::Column(input.schema().columns().get(place)?.clone()), input)
                }
            }
        }
        _ => None,
    }
}
