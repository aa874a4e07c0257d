//! Spells an expression as its user wrote it, without the parser's [marks](crate::marks).

use std::convert::Infallible;
use std::ops::ControlFlow;

use sqlparser::ast::{
    BinaryOperator, Expr, Ident, TableFactor, TableVersion, VisitMut, VisitorMut, WindowType,
};

use crate::clauses::SnapshotTime;
use crate::frames::move_exclusion_to_keys;

struct Unmarker;

impl VisitorMut for Unmarker {
    type Break = Infallible;

    fn post_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Infallible> {
        if let TableFactor::Table { with_hints, version, .. } = table
            && let [only] = &with_hints[..]
            && let Ok(snapshot) = SnapshotTime::of(only)
        {
            if let crate::clauses::Versions::AsOf(time) = snapshot.versions {
                *version = Some(TableVersion::ForSystemTimeAsOf(*time));
            }
            with_hints.clear();
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, term: &mut Expr) -> ControlFlow<Infallible> {
        if let Expr::BinaryOp { op: arrow @ BinaryOperator::HashArrow, .. } = term {
            *arrow = BinaryOperator::Arrow;
        } else if let Expr::Function(call) = term
            && let Some(WindowType::WindowSpec(window)) = &mut call.over
            && let Some(exclusion) = move_exclusion_to_keys(window)
        {
            window.partition_by.pop();
            let text = format!("({window} EXCLUDE {})", exclusion.words());
            call.over = Some(WindowType::NamedWindow(Ident::new(text)));
        }
        ControlFlow::Continue(())
    }
}

pub fn as_written(expr: &Expr) -> String {
    let mut expr = expr.clone();
    _ = expr.visit(&mut Unmarker);
    expr.to_string()
}
