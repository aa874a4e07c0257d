//! The rows of a source that is a query, or whose times are expressions.

use datafusion_common::tree_node::Transformed;
use datafusion_expr::LogicalPlan;
use sqlparser::ast;
use thence_error::{Result, lock};
use thence_files::input::fold_name;
use thence_functions::MapDataFusionError;
use thence_parser::{Command, Script, ScriptText};
use thence_store::Object;

use super::nodes::{columns, project};
use super::{Binder, bound_row_expression, days};
use crate::definitions::View;
use crate::file_table::FileTable;
use crate::logical::{Site, What};
use crate::source::{self, Declared, Derivation, Source, column};

/// Removes the marks that say that a file is undeclared, since the source declares what is made of it.
fn as_declared(plan: LogicalPlan) -> Result<LogicalPlan> {
    let unmarked = plan.transform_up_with_subqueries(|node| match Site::of(&node) {
        Some(site) if matches!(site.mark.what, What::File(_)) => {
            Ok(Transformed::yes(site.input.clone()))
        }
        _ => Ok(Transformed::no(node)),
    });
    Ok(unmarked.map_df_err()?.data)
}

/// Looks for dates among the timestamps of the column `known`. Returns `rows`, made to fail at a time
/// that the next-day rule would mistake, and whether there may be any.
fn watching_dates(
    rows: LogicalPlan,
    known: &str,
    declared: &Declared,
) -> Result<(LogicalPlan, bool)> {
    let known = column(&rows, known)?.0;
    let origins = days::file_columns(&rows, &known);
    let has_dates = days::hides_dates(&rows, &known)
        || origins.iter().any(|(file, column)| file.columns[*column].has_bare_dates);
    let origin = |file: &FileTable| {
        let found =
            origins.iter().find(|(other, _)| std::sync::Arc::ptr_eq(&file.columns, &other.columns));
        found.map(|(_, column)| *column).filter(|_| declared.delay.is_none())
    };
    Ok((source::waited_for(rows.clone(), origin)?, has_dates))
}

impl Source {
    /// Notes which of the declared times, beyond a file's own `known` column, may have bare dates.
    pub(super) fn watch_dates(&mut self, mut rows: LogicalPlan) -> Result<LogicalPlan> {
        let Some(declared) = &mut self.times else { return Ok(rows) };
        if !self.derivation.is_none() {
            (rows, declared.has_bare_dates) = watching_dates(rows, &declared.known, declared)?;
        }
        for index in 0..declared.later.len() {
            let has_dates;
            (rows, has_dates) = watching_dates(rows, &declared.later[index].known, declared)?;
            declared.later[index].has_bare_dates = has_dates;
        }
        Ok(rows)
    }
}

impl Binder<'_> {
    /// Plans a source's rows, with nothing yet said of their times.
    pub fn source_rows(&mut self, source: &Source) -> Result<LogicalPlan> {
        let Derivation { query, columns: computed } = &source.derivation;
        let mut rows = match query {
            Some((sql, folder)) => {
                let name = format!("the source {}", source.name);
                let text = ScriptText {
                    name,
                    text: sql.clone(),
                    folder: folder.clone(),
                    ..ScriptText::default()
                };
                self.query_rows(&source.name, text)?
            }
            None => self.scan_file(source.request.clone())?.0,
        };
        for (name, text) in computed {
            let value =
                bound_row_expression(text, rows.schema(), false, &self.state.environment)?.0;
            let mut all = columns(&rows);
            let replaced = column(&rows, name).ok().map(|(column, _)| column);
            match all.iter_mut().find(|column| Some(&**column) == replaced.as_ref()) {
                Some(column) => {
                    let (table, name) = column.qualified_name();
                    *column = value.alias_qualified(table, name);
                }
                None => all.push(value.alias(name)),
            }
            rows = project(rows, all)?;
        }
        Ok(rows)
    }

    /// Plans the query of the `CREATE SOURCE` statement in `text`.
    fn query_rows(&mut self, name: &str, text: ScriptText) -> Result<LogicalPlan> {
        let statement = Script::of(text)?.statements.remove(0);
        let Command::CreateSource { from, .. } = statement.command else {
            unreachable!("it made the source")
        };
        let ast::Expr::Subquery(query) = *from else { unreachable!("it had a query") };
        let earlier = lock(&self.state.evaluated).len();
        let view = View { columns: Vec::new(), query: *query, text: statement.text };
        let rows = self.defined_rows(Object::Source, &fold_name(name), &view)?;
        for (plan, _) in &mut lock(&self.state.evaluated)[earlier..] {
            *plan = as_declared(plan.clone())?;
        }
        as_declared(rows)
    }
}
