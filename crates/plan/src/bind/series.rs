//! The rows of `range`, `generate_series` and `unnest` in `FROM`. Their arguments may read the
//! relations to their left.

use std::sync::Arc;

use datafusion_expr::LogicalPlan;
use sqlparser::ast::{Expr, FunctionArg, Ident, Select, SelectItem, SetExpr};
use thence_error::{ErrorCode, Result, query_error};
use thence_parser::terms;

use super::Binder;
use super::arguments::{TableArgument, split};
use super::nodes::scan;
use super::scope::Scope;
use crate::logical::Series;

impl Binder<'_> {
    /// Plans the items of `lists`, side by side, in columns called `name`.
    pub fn unnested(
        &mut self,
        lists: Vec<Expr>,
        name: &str,
        earlier: Option<&Arc<Scope>>,
    ) -> Result<LogicalPlan> {
        let item = |list| SelectItem::ExprWithAlias {
            expr: terms::call("unnest".into(), [list]),
            alias: name.into(),
        };
        let select = Select { projection: lists.into_iter().map(item).collect(), ..terms::star() };
        let query = terms::query(SetExpr::Select(select.into()));
        match earlier {
            Some(left) => self.lateral(query, left),
            None => self.subquery(query),
        }
    }

    /// Plans a call of `range` or `generate_series`.
    pub fn series(
        &mut self,
        function: &str,
        arguments: Vec<FunctionArg>,
        earlier: Option<&Arc<Scope>>,
    ) -> Result<LogicalPlan> {
        let arguments: Vec<TableArgument> =
            arguments.into_iter().map(split).collect::<Result<_>>()?;
        let mut is_count = |value: &Expr| {
            self.constant(value.clone()).is_ok_and(|value| !value.data_type().is_temporal())
        };
        if arguments.iter().any(|(name, _)| name.is_some())
            || arguments.iter().all(|(_, value)| is_count(value))
        {
            return scan(function, Arc::new(self.counted(arguments, function)?));
        }
        let list = terms::call(function.into(), arguments.into_iter().map(|(_, value)| value));
        self.unnested(vec![list], "i", earlier)
    }

    /// Reads the constant bounds of a series of whole numbers, which is made as it is read.
    fn counted(&mut self, arguments: Vec<TableArgument>, function: &str) -> Result<Series> {
        let usage = || {
            query_error("this takes whole numbers: (end), (start, end) or (start, end, step)")
                .coded(ErrorCode::UndefinedFunction)
        };
        let mut bounds = [Some(0), None, Some(1)];
        let first = usize::from(arguments.len() == 1);
        for (index, (name, value)) in arguments.into_iter().enumerate() {
            let named = |name: Ident| {
                ["start", "end", "step"]
                    .iter()
                    .position(|parameter| name.value.eq_ignore_ascii_case(parameter))
            };
            let bound =
                name.map_or(Some(first + index), named).and_then(|index| bounds.get_mut(index));
            *bound.ok_or_else(usage)? =
                Some(self.text(value)?.parse::<i64>().map_err(|_| usage())?);
        }
        let [Some(start), Some(end), Some(step @ (..=-1 | 1..))] = bounds else {
            return Err(usage());
        };
        let length = (i128::from(end) - i128::from(start)) * i128::from(step.signum())
            + i128::from(function != "range");
        let rows = (length.max(0) as u128).div_ceil(step.unsigned_abs().into());
        Ok(Series { start, step, rows: u64::try_from(rows).map_err(|_| usage())? })
    }
}
