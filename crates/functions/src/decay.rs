//! `ewma` and `ewm_std`, whose weights fall exponentially by rows or by time. They agree with pandas'
//! `ewm`, with its default settings.
//!
//! The binder adds the window's time as a third argument, which only a half-life reads.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Field, FieldRef, Float64Type, Int64Type};
use datafusion_common::{Result as Planned, ScalarValue};
use datafusion_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, Signature, Volatility};
use datafusion_physical_expr::PhysicalExpr;
use datafusion_physical_expr::expressions::Literal;
use thence_error::{Result, query_error};
use thence_kernels::calendar::DAY;
use thence_kernels::decay::{Decay, Decayed};

use crate::native::takes_number;
use crate::{external, ticks, types};

#[derive(Debug, PartialEq, Eq, Hash)]
struct Weighted(&'static str, Signature);

pub fn functions() -> [AggregateUDF; 2] {
    ["ewma", "ewm_std"]
        .map(|name| Weighted(name, Signature::user_defined(Volatility::Immutable)).into())
}

/// What one call computes.
#[derive(Clone, Copy, Debug)]
pub struct Weighting {
    pub decay: Decay,
    is_mean: bool,
}

impl Weighting {
    /// Reads a call of the function `name`, if it is one of these. `time` is the type of its last
    /// argument.
    pub fn of(
        name: &str,
        arguments: &[Arc<dyn PhysicalExpr>],
        time: &DataType,
    ) -> Result<Option<Self>> {
        if !matches!(name, "ewma" | "ewm_std") {
            return Ok(None);
        }
        let decay = match arguments[1].downcast_ref::<Literal>().map(Literal::value) {
            Some(&ScalarValue::Float64(Some(alpha))) if alpha > 0.0 && alpha <= 1.0 => {
                Some(Decay::PerRow(1.0 - alpha))
            }
            Some(ScalarValue::IntervalMonthDayNano(Some(span))) if span.months == 0 => {
                let nanos = f64::from(span.days) * DAY as f64 + span.nanoseconds as f64;
                (nanos > 0.0).then(|| Decay::HalfLife(nanos / types::tick(time) as f64))
            }
            _ => None,
        };
        let decay = decay.ok_or_else(|| {
            query_error(format!("the second argument of {name} is not an alpha or a half-life")).help(
                "give a constant above 0 and at most 1, or an INTERVAL above zero in days or less",
            )
        })?;
        Ok(Some(Self { decay, is_mean: name == "ewma" }))
    }

    pub fn finish(self, sums: Decayed) -> Option<f64> {
        if self.is_mean { Some(sums.mean) } else { sums.deviation() }
    }
}

impl AggregateUDFImpl for Weighted {
    fn name(&self) -> &str {
        self.0
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn coerce_types(&self, given: &[DataType]) -> Planned<Vec<DataType>> {
        use DataType::Float64;
        match given {
            [x, alpha, time @ ..] if takes_number(x) && takes_number(alpha) && time.len() < 2 => {
                Ok([&[Float64, Float64], time].concat())
            }
            [x, span, time]
                if takes_number(x) && types::is_length(span) && types::is_calendar(time) =>
            {
                Ok(vec![Float64, types::INTERVAL, time.clone()])
            }
            _ => Err(external(
                query_error(format!("{} takes a number, and an alpha or a half-life", self.0))
                    .help(
                        "write ewma(x, 0.1), or ewma(x, INTERVAL '3 days') OVER (ORDER BY a time)",
                    ),
            )),
        }
    }

    fn return_type(&self, _: &[DataType]) -> Planned<DataType> {
        Ok(DataType::Float64)
    }

    fn state_fields(&self, arguments: StateFieldsArgs) -> Planned<Vec<FieldRef>> {
        let field = |index| {
            let data_type = if index < 2 { DataType::Int64 } else { DataType::Float64 };
            Field::new(format!("{}[{index}]", arguments.name), data_type, true).into()
        };
        Ok((0..6).map(field).collect())
    }

    fn accumulator(&self, arguments: AccumulatorArgs) -> Planned<Box<dyn Accumulator>> {
        if arguments.is_distinct || !arguments.order_bys.is_empty() {
            let error = query_error(format!("{} takes no DISTINCT or ORDER BY", self.0));
            return Err(external(error.help("order its window")));
        }
        let time = arguments.expr_fields[arguments.exprs.len() - 1].data_type();
        let weighting = Weighting::of(self.0, arguments.exprs, time).map_err(external)?;
        Ok(Box::new(Running { weighting: weighting.expect("it is ours"), rows: 0, sums: None }))
    }
}

#[derive(Debug)]
struct Running {
    weighting: Weighting,
    /// How many rows there have been. One with a null ages the others too.
    rows: i64,
    sums: Option<Decayed>,
}

impl Accumulator for Running {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Planned<()> {
        let decay = self.weighting.decay;
        let times = matches!(decay, Decay::HalfLife(_)).then(|| ticks(&values[2]));
        let times = times.transpose().map_err(external)?;
        for (row, value) in values[0].as_primitive::<Float64Type>().iter().enumerate() {
            self.rows += 1;
            let position = match &times {
                Some(times) => times.is_valid(row).then(|| times.value(row)),
                None => Some(self.rows),
            };
            if let Some(later) = value.zip(position).map(|(value, at)| Decayed::of(value, at)) {
                self.sums = Some(self.sums.map_or(later, |earlier| decay.merge(earlier, later)));
            }
        }
        Ok(())
    }

    fn evaluate(&mut self) -> Planned<ScalarValue> {
        Ok(self.sums.and_then(|sums| self.weighting.finish(sums)).into())
    }

    fn state(&mut self) -> Planned<Vec<ScalarValue>> {
        let floats = self.sums.map(|sums| [sums.weights, sums.pairs, sums.mean, sums.squares]);
        let positions = [self.rows.into(), self.sums.map(|sums| sums.position).into()];
        Ok(positions.into_iter().chain(floats.unwrap_or_default().map(ScalarValue::from)).collect())
    }

    /// Takes up the state of one accumulator, which this one must not have added to.
    fn merge_batch(&mut self, states: &[ArrayRef]) -> Planned<()> {
        let [rows, position] = [0, 1].map(|index| states[index].as_primitive::<Int64Type>());
        let [weights, pairs, mean, squares] =
            [2, 3, 4, 5].map(|index| states[index].as_primitive::<Float64Type>().value(0));
        self.rows = rows.value(0);
        let position = position.iter().next().flatten();
        self.sums = position.map(|position| Decayed { position, weights, pairs, mean, squares });
        Ok(())
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}
