//! The logical node of `ASOF JOIN`. Conditions on the right side alone are a filter beneath it.

use std::cmp::Ordering;
use std::fmt;

use datafusion_common::DFSchemaRef;
use datafusion_common::tree_node::Transformed;
use datafusion_expr::{Expr, ExprSchemable, LogicalPlan, UserDefinedLogicalNodeCore};
use thence_error::Result;
use thence_functions::MapDataFusionError;
use thence_join::Terms;
use thence_kernels::Direction;

use super::names::{columns, named_as};
use super::{behind_barrier, by_side, extension, side_by_side};

/// An as-of join, which matches each left row with at most one right row by their keys and times.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AsOf {
    pub inputs: [LogicalPlan; 2],
    pub schema: DFSchemaRef,
    pub keys: Vec<KeyPair>,
    /// The left row's time.
    pub at: Expr,
    /// The time at which a right row became known, which is compared with `at`.
    pub known: Expr,
    /// The event, then whatever else ranks right rows before their known time does.
    pub events: Vec<Expr>,
    /// The condition that a left row must meet to have any candidate.
    pub gate: Option<Expr>,
    /// The condition that a left row and a candidate must meet together.
    pub condition: Option<Expr>,
    pub deletions: Option<Deletions>,
    /// The right columns that the join does not give as they are. An optimized plan has none.
    pub masks: Vec<Mask>,
    pub terms: Terms,
    pub is_inner: bool,
}

/// A right column, and what stands in its place: its value if that was known by the left row's time.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Mask {
    pub column: Expr,
    pub value: Expr,
}

/// The right rows that withdraw earlier ones.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Deletions {
    pub test: Expr,
    /// The values that a deletion shares with the rows that it withdraws.
    pub subject: Vec<Expr>,
}

impl Deletions {
    pub fn exprs(&self) -> impl Iterator<Item = &Expr> {
        [&self.test].into_iter().chain(&self.subject)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KeyPair {
    pub left: Expr,
    pub right: Expr,
    pub nulls_match: bool,
}

/// Each side's keys, in the types in which they are compared.
pub fn key_exprs(plans: [&LogicalPlan; 2], keys: &[KeyPair]) -> Result<[Vec<Expr>; 2]> {
    let mut exprs = [Vec::new(), Vec::new()];
    for KeyPair { left, right, .. } in keys {
        let left_type = left.get_type(plans[0].schema()).map_df_err()?;
        let right_type = right.get_type(plans[1].schema()).map_df_err()?;
        let common = thence_functions::types::common_type(&left_type, &right_type)
            .ok_or_else(|| thence_functions::types::incomparable(&left_type, &right_type))?;
        let common = thence_files::input::plain_type(&common);
        exprs[0].push(left.clone().cast_to(&common, plans[0].schema()).map_df_err()?);
        exprs[1].push(right.clone().cast_to(&common, plans[1].schema()).map_df_err()?);
    }
    Ok(exprs)
}

impl AsOf {
    pub fn plan(self) -> Result<LogicalPlan> {
        Ok(behind_barrier(Self { schema: side_by_side(&self.inputs).map_df_err()?, ..self }))
    }

    /// The left time as the query has it, which is never before the one that the join reads.
    pub fn written_at(&self) -> &Expr {
        super::as_written(&self.at)
    }

    fn exprs_mut(&mut self) -> impl Iterator<Item = &mut Expr> {
        let keys = self.keys.iter_mut().flat_map(|key| [&mut key.left, &mut key.right]);
        let times = [&mut self.at, &mut self.known].into_iter().chain(&mut self.events);
        let deletions = self
            .deletions
            .iter_mut()
            .flat_map(|deletions| [&mut deletions.test].into_iter().chain(&mut deletions.subject));
        let masks = self.masks.iter_mut().flat_map(|mask| [&mut mask.column, &mut mask.value]);
        keys.chain(times)
            .chain(&mut self.gate)
            .chain(&mut self.condition)
            .chain(deletions)
            .chain(masks)
    }

    /// Moves the masks of each join in `plan` to a projection above it.
    pub(super) fn lower_masks(plan: LogicalPlan) -> datafusion_common::Result<LogicalPlan> {
        let lower = |node: LogicalPlan| {
            let Some(join) = extension::<Self>(&node).filter(|join| !join.masks.is_empty()) else {
                return Ok(Transformed::no(node));
            };
            let value = |column: Expr| {
                join.masks
                    .iter()
                    .find(|mask| mask.column == column)
                    .map_or(column, |mask| mask.value.clone())
            };
            let values = named_as(&join.schema, columns(&join.schema).map(value));
            let unmasked = behind_barrier(Self { masks: Vec::new(), ..join.clone() });
            super::wide::projection(values, unmasked.into()).map(Transformed::yes)
        };
        Ok(plan.transform_up_with_subqueries(lower)?.data)
    }
}

impl fmt::Display for KeyPair {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let is = if self.nulls_match { "IS NOT DISTINCT FROM" } else { "=" };
        write!(f, "{} {is} {}", self.left.schema_name(), self.right.schema_name())
    }
}

impl PartialOrd for AsOf {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

impl UserDefinedLogicalNodeCore for AsOf {
    fn name(&self) -> &str {
        "AsOfJoin"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        self.inputs.iter().collect()
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        self.clone().exprs_mut().map(std::mem::take).collect()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Terms { direction, strict, within, max_age, wait, .. } = self.terms;
        let at = self.written_at().schema_name();
        let known = self.known.schema_name();
        let or_equal = if strict { "" } else { "=" };
        write!(f, "ASOF {} join: ", if self.is_inner { "inner" } else { "left" })?;
        self.keys.iter().try_for_each(|key| write!(f, "{key} AND "))?;
        match direction {
            Direction::Backward => write!(f, "{at} >{or_equal} {known}")?,
            Direction::Forward => write!(f, "{at} <{or_equal} {known}")?,
            Direction::Nearest => write!(f, "nearest({at}, {known})")?,
        }
        match wait.delay {
            Some(delay) => write!(f, " + {delay}")?,
            None if wait.next_day => write!(f, " + 1d")?,
            None => {}
        }
        self.gate
            .iter()
            .chain(&self.condition)
            .try_for_each(|test| write!(f, " AND {}", test.schema_name()))?;
        for (index, event) in self.events.iter().enumerate() {
            write!(f, "{} {}", if index == 0 { " LATEST BY" } else { "," }, event.schema_name())?;
        }
        self.deletions
            .iter()
            .try_for_each(|deletions| write!(f, " UNTIL {}", deletions.test.schema_name()))?;
        within.iter().try_for_each(|span| write!(f, " WITHIN {span}"))?;
        max_age.iter().try_for_each(|span| write!(f, " MAX AGE {span}"))
    }

    fn with_exprs_and_inputs(
        &self,
        exprs: Vec<Expr>,
        inputs: Vec<LogicalPlan>,
    ) -> datafusion_common::Result<Self> {
        let inputs = inputs.try_into().expect("rules keep the number of inputs");
        let mut changed = Self { schema: side_by_side(&inputs)?, inputs, ..self.clone() };
        changed.exprs_mut().zip(exprs).for_each(|(expr, new)| *expr = new);
        Ok(changed)
    }

    fn necessary_children_exprs(&self, output: &[usize]) -> Option<Vec<Vec<usize>>> {
        let exprs = self.expressions();
        let used = exprs
            .iter()
            .flat_map(Expr::column_refs)
            .filter_map(|column| self.schema.maybe_index_of_column(column));
        Some(by_side(&self.inputs, used.chain(output.iter().copied()).collect()))
    }
}
