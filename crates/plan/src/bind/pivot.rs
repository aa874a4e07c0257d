//! `PIVOT` and `UNPIVOT`.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::DataType;
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{Column, ScalarValue, UnnestOptions};
use datafusion_expr::utils::{conjunction, find_aggregate_exprs};
use datafusion_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, cast, lit};
use datafusion_functions_nested::make_array::make_array;
use sqlparser::ast;
use sqlparser::ast::{ExprWithAlias, NullInclusion, PivotValueSource, SelectItem, Spanned};
use sqlparser::tokenizer::Span;
use thence_error::{Error, ErrorKind, Result, query_error};
use thence_files::limits::COLUMNS;
use thence_files::output::to_text;
use thence_functions::{BUILT_IN, MapDataFusionError, types};
use thence_parser::Point;
use thence_parser::clauses::{PivotClauses, UnpivotClauses};

use super::nodes::{project, renamed};
use super::scope::Scope;
use super::{Binder, columns};
use crate::file_table::distinct_names;
use crate::logical;

/// A new column's name, and the value that each pivoted expression has in it.
type Heading = (String, Vec<Expr>);

/// Returns the columns of `source` that none of `used` refers to.
fn others<'e>(source: &Scope, used: impl Iterator<Item = &'e Expr>) -> Vec<(String, Expr)> {
    let used: foldhash::HashSet<&Column> = used.flat_map(Expr::column_refs).collect();
    let columns = source.schema().columns().into_iter().filter(|column| !used.contains(column));
    columns.map(|column| (column.name.clone(), Expr::Column(column))).collect()
}

/// Rewrites an expression so that each aggregate in it sees only the rows that pass `test`.
fn narrowed(aggregate: &Expr, test: Option<&Expr>) -> Result<Expr> {
    let narrowed = aggregate.clone().transform_up(|mut term| {
        if let Expr::AggregateFunction(call) = &mut term {
            let filters =
                call.params.filter.take().map(|filter| *filter).into_iter().chain(test.cloned());
            call.params.filter = conjunction(filters).map(Box::new);
        }
        Ok(Transformed::yes(term))
    });
    Ok(narrowed.map_df_err()?.data)
}

/// Groups by the first `keys` of `columns`, and computes the rest.
fn grouped(source: &Scope, columns: &[(String, Expr)], keys: usize) -> Result<LogicalPlan> {
    let calls = find_aggregate_exprs(columns.iter().map(|(_, expr)| expr));
    let computed: Vec<&Expr> = columns[..keys].iter().map(|(_, key)| key).chain(&calls).collect();
    let mut aliased =
        computed.iter().enumerate().map(|(index, &expr)| expr.clone().alias(format!("#{index}")));
    let keys: Vec<Expr> = aliased.by_ref().take(keys).collect();
    let grouped =
        LogicalPlanBuilder::from(source.plan.clone()).aggregate(keys, aliased).map_df_err()?;

    let rebase = |term: Expr| {
        Ok(match computed.iter().position(|&expr| *expr == term) {
            Some(index) => Transformed::yes(Expr::Column(Column::from_name(format!("#{index}")))),
            None => Transformed::no(term),
        })
    };
    let names = distinct_names(columns.iter().map(|(name, _)| name.as_str()));
    let outputs = columns.iter().zip(names).map(|((_, expr), name)| {
        Ok(expr.clone().transform_down(rebase).map_df_err()?.data.alias(name))
    });
    project(grouped.build().map_df_err()?, outputs.collect::<Result<_>>()?)
}

impl Binder<'_> {
    /// Expands, names and plans `items` as a `SELECT` list would.
    fn items(
        &mut self,
        items: Vec<ExprWithAlias>,
        source: &Arc<Scope>,
    ) -> Result<Vec<(String, Expr)>> {
        let mut planned = Vec::new();
        for ExprWithAlias { expr, alias } in items {
            let item = match alias {
                Some(alias) => SelectItem::ExprWithAlias { expr, alias },
                None => SelectItem::UnnamedExpr(expr),
            };
            for (name, expr) in columns::expand(item, source)? {
                planned.push((name, self.expression(expr, source)?.unalias()));
            }
        }
        Ok(planned)
    }

    pub fn pivot(&mut self, source: &Arc<Scope>, clauses: PivotClauses) -> Result<LogicalPlan> {
        let PivotClauses { aggregates, on, values, default, group_by: group } = clauses;
        let unnamed = |exprs: Vec<ast::Expr>| {
            exprs.into_iter().map(|expr| ExprWithAlias { expr, alias: None }).collect()
        };
        let span = aggregates[0].expr.span();
        let names_each = aggregates.len() > 1 || aggregates[0].alias.is_some();
        let aggregates = self.items(aggregates, source)?;
        if aggregates.iter().any(|(_, expr)| find_aggregate_exprs([expr]).is_empty()) {
            return Err(query_error("PIVOT needs an aggregate")
                .help("first(x) takes a value as it is")
                .point(span));
        }
        let on_span = Span::union_iter(on.iter().map(Spanned::span));
        let on: Vec<Expr> =
            self.items(unnamed(on), source)?.into_iter().map(|(_, expr)| expr).collect();
        let mut columns = match group {
            Some(group) => self.items(unnamed(group), source)?,
            None => others(source, on.iter().chain(aggregates.iter().map(|(_, expr)| expr))),
        };
        let keys = columns.len();
        let default = default.map(|default| self.expression(default, source)).transpose()?;
        for (heading, values) in self.headings(source, &on, values, on_span).point(span)? {
            let test = conjunction(on.iter().cloned().zip(values).map(|(on, value)| on.eq(value)));
            for (name, aggregate) in &aggregates {
                let or = |value, default: &Expr| {
                    BUILT_IN.scalar["coalesce"].call(vec![value, default.clone()])
                };
                let value = default.iter().fold(narrowed(aggregate, test.as_ref())?, or);
                columns.push((
                    if names_each { format!("{heading}_{name}") } else { heading.clone() },
                    value,
                ));
            }
        }
        Ok(self.with_span(
            grouped(source, &columns, keys).point(span)?,
            logical::What::Select(Vec::new()),
            span,
        ))
    }

    /// Evaluates one entry of a pivot's `IN` list, which must have `width` parts.
    fn listed(
        &mut self,
        ExprWithAlias { expr, alias }: ExprWithAlias,
        width: usize,
    ) -> Result<Heading> {
        let parts = if let ast::Expr::Tuple(parts) = expr { parts } else { vec![expr] };
        if parts.len() != width {
            return Err(query_error(format!("each value must have {width} part(s)")));
        }
        // DuckDB takes a bare word here as text.
        let value = |part| match part {
            ast::Expr::Identifier(word) => Ok(ScalarValue::from(word.value)),
            part => self.constant(part),
        };
        let values = parts.into_iter().map(value).collect::<Result<Vec<_>>>()?;
        let name = values.iter().map(ScalarValue::to_string).collect::<Vec<_>>().join("_");
        Ok((alias.map_or(name, |alias| alias.value), values.into_iter().map(lit).collect()))
    }

    /// Returns a pivot's new columns. Unless the values are listed, it runs a query to find them.
    fn headings(
        &mut self,
        source: &Arc<Scope>,
        on: &[Expr],
        values: PivotValueSource,
        span: Span,
    ) -> Result<Vec<Heading>> {
        let (lists, sorts) = match values {
            PivotValueSource::List(listed) => {
                return listed.into_iter().map(|item| self.listed(item, on.len())).collect();
            }
            PivotValueSource::Subquery(query) if on.len() == 1 => {
                (vec![self.subquery(*query)?], false)
            }
            PivotValueSource::Subquery(_) => {
                return Err(query_error("a subquery lists the values of one column"));
            }
            PivotValueSource::Any(_) => (
                on.iter()
                    .map(|on| project(source.plan.clone(), vec![on.clone()]))
                    .collect::<Result<_>>()?,
                true,
            ),
        };
        let mut headings = vec![Heading::default()];
        for list in lists {
            let value = Expr::Column(Column::from_name("value"));
            let distinct = |list: LogicalPlanBuilder| {
                let list = list.filter(value.clone().is_not_null())?.distinct()?;
                if sorts { list.sort([value.clone().sort(true, false)])? } else { list }.build()
            };
            let list = self.to_evaluate(
                distinct(renamed(list, ["value".to_owned()])?.into()).map_df_err()?,
                span,
            )?;
            let distinct_values = self.state.environment.evaluator.column(&list, COLUMNS + 1)?;
            if headings.len() * distinct_values.len() > COLUMNS {
                let error = Error::new(
                    ErrorKind::Limit,
                    format!("the pivot would have more than {COLUMNS} columns"),
                );
                return Err(error.help("filter the rows first, or list the values with IN"));
            }
            let texts = to_text(&distinct_values)?;
            for (name, values) in std::mem::take(&mut headings) {
                for (row, text) in texts.as_string::<i32>().iter().flatten().enumerate() {
                    let value =
                        lit(ScalarValue::try_from_array(&distinct_values, row).map_df_err()?);
                    let name =
                        if values.is_empty() { text.to_owned() } else { format!("{name}_{text}") };
                    headings.push((name, [&values[..], &[value]].concat()));
                }
            }
        }
        Ok(headings)
    }

    /// Plans `UNPIVOT`. Each row becomes a list of names and a list of values, and both are
    /// unnested.
    pub fn unpivot(&mut self, source: &Arc<Scope>, clauses: UnpivotClauses) -> Result<LogicalPlan> {
        let UnpivotClauses { columns, name, value, nulls } = clauses;
        let ast::Expr::Identifier(value) = value else {
            return Err(query_error("UNPIVOT makes one column of values").point(value.span()));
        };
        let span = columns[0].expr.span();
        let unpivoted = self.items(columns, source)?;
        let mut common = DataType::Null;
        for (column, expr) in &unpivoted {
            let column_type = expr.get_type(source.schema()).map_df_err()?;
            common =
                thence_functions::types::common_type(&common, &column_type).ok_or_else(|| {
                    let column_type = types::name(&column_type);
                    let common = types::name(&common);
                    query_error(format!(
                        "{column} is {column_type}, but the columns before it are {common}"
                    ))
                    .help("leave it out, or cast them all, as in COLUMNS(* EXCLUDE (k))::DOUBLE")
                    .point(span)
                })?;
        }
        let kept = others(source, unpivoted.iter().map(|(_, expr)| expr));
        let names = distinct_names(
            kept.iter().map(|(name, _)| name.as_str()).chain([&*name.value, &*value.value]),
        );
        let labels = make_array(unpivoted.iter().map(|(name, _)| lit(name)).collect());
        let values =
            make_array(unpivoted.into_iter().map(|(_, expr)| cast(expr, common.clone())).collect());
        let exprs = kept.into_iter().map(|(_, expr)| expr).chain([labels, values]);
        let lists = project(
            source.plan.clone(),
            exprs.zip(&names).map(|(expr, name)| expr.alias(name)).collect(),
        )?;

        let unnested: Vec<Column> =
            names[names.len() - 2..].iter().map(Column::from_name).collect();
        let has_value = Expr::Column(unnested[1].clone()).is_not_null();
        let rows = LogicalPlanBuilder::from(lists)
            .unnest_columns_with_options(unnested, UnnestOptions::new())
            .map_df_err()?;
        if nulls == Some(NullInclusion::IncludeNulls) {
            rows
        } else {
            rows.filter(has_value).map_df_err()?
        }
        .build()
        .map_df_err()
    }
}
