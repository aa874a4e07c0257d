//! A query on Postgres's catalog, in our dialect.
//!
//! Most of that catalog is about what we have none of, such as triggers and foreign keys. A `SELECT`
//! that needs a row of such a table has no rows, so it is replaced whole, with all its exotic SQL.

use std::ops::ControlFlow;

use sqlparser::ast::{
    self, BinaryOperator, Expr, Ident, JoinOperator, ObjectName, Query, Select, SelectItem,
    SetExpr, TableFactor, Value,
};
use sqlparser::ast::{VisitMut, VisitorMut, visit_expressions_mut};
use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::parser::Parser;

use super::{FUNCTIONS, PREFIX, has_table};

/// What is left of a `SELECT` that has no rows.
const NEVER: &str = "0 = 1";

fn expr(text: &str) -> Expr {
    Parser::new(&PostgreSqlDialect {})
        .try_with_sql(text)
        .and_then(|mut own| own.parse_expr())
        .unwrap_or(Expr::value(Value::Null))
}

/// In lower case: any schema, and the name in it.
fn parts(name: &ObjectName) -> (String, String) {
    let mut all =
        name.0.iter().rev().filter_map(|own| own.as_ident()).map(|own| own.value.to_lowercase());
    let last = all.next().unwrap_or_default();
    (all.next().unwrap_or_default(), last)
}

fn is_never(body: &SetExpr) -> bool {
    match body {
        SetExpr::Select(select) => {
            select.selection.as_ref().is_some_and(|own| own.to_string() == NEVER)
        }
        SetExpr::Query(query) => is_never(&query.body),
        SetExpr::SetOperation { left, right, .. } => is_never(left) && is_never(right),
        _ => false,
    }
}

fn name_of(term: &Expr) -> Option<Ident> {
    match term {
        Expr::Identifier(own) => Some(own.clone()),
        Expr::CompoundIdentifier(all) => all.last().cloned(),
        Expr::Function(call) => Some(Ident::with_quote('"', parts(&call.name).1)),
        Expr::Cast { expr, .. } | Expr::Nested(expr) => name_of(expr),
        _ => None,
    }
}

struct Rewriter {
    /// Whether it asks which columns an index has, as only a key's could matter.
    hides_indexes: bool,
}

impl Rewriter {
    /// What a relation with no rows goes by.
    fn empty(&self, relation: &TableFactor) -> Option<String> {
        match relation {
            TableFactor::Table { name, alias, .. } => {
                let own = parts(name).1;
                let is_empty = own.strip_prefix(PREFIX).is_some_and(|own| {
                    !has_table(own) || (own == "pg_index" && self.hides_indexes)
                });
                is_empty.then(|| alias.as_ref().map_or(own, |own| own.name.value.clone()))
            }
            TableFactor::Derived { subquery, alias, .. } if is_never(&subquery.body) => {
                Some(alias.as_ref()?.name.value.clone())
            }
            TableFactor::NestedJoin { table_with_joins: own, .. } => {
                let inner = own
                    .joins
                    .iter()
                    .filter(|own| !is_left(&own.join_operator))
                    .map(|own| &own.relation);
                inner.chain([&own.relation]).find_map(|own| self.empty(own))
            }
            _ => None,
        }
    }

    /// Adds to `gone` the relations of the left joins that it takes out.
    fn select(&self, select: &mut Select, gone: &mut Vec<String>) {
        let mut is_empty = false;
        for from in &mut select.from {
            from.joins.retain(|join| {
                let found = self.empty(&join.relation);
                is_empty |= found.is_some() && !is_left(&join.join_operator);
                gone.extend(found.clone());
                found.is_none()
            });
            is_empty |= self.empty(&from.relation).is_some();
        }
        forget(select, gone);
        if !is_empty {
            return;
        }
        let counts = |item: &SelectItem| item.to_string().to_lowercase().starts_with("count(");
        let has_row = select.projection.iter().any(counts)
            && select.group_by == ast::GroupByExpr::Expressions(Vec::new(), Vec::new());
        let column = |item: &SelectItem| {
            let name = if let SelectItem::ExprWithAlias { alias, .. } = item {
                alias.to_string()
            } else {
                "oid".to_owned()
            };
            format!("{} AS {name}", if counts(item) { "0" } else { "NULL" })
        };
        let columns = select.projection.iter().map(column).collect::<Vec<_>>().join(", ");
        if let Expr::Subquery(query) =
            expr(&format!("(SELECT {columns} WHERE {})", if has_row { "1 = 1" } else { NEVER }))
            && let SetExpr::Select(own) = *query.body
        {
            *select = *own;
        }
    }
}

/// Makes nulls of the columns of relations that have gone. psql names a constraint's with no table.
fn forget(tree: &mut impl VisitMut, gone: &[String]) {
    _ = visit_expressions_mut(tree, |term| {
        let is_gone = match &*term {
            Expr::CompoundIdentifier(all) => gone.contains(&all[0].value),
            Expr::Identifier(own) => {
                own.value.starts_with("con") && gone.iter().any(|own| own == "con")
            }
            _ => false,
        };
        if is_gone {
            *term = expr("(NULL)");
        }
        ControlFlow::<()>::Continue(())
    });
}

fn is_left(join: &JoinOperator) -> bool {
    matches!(join, JoinOperator::Left(_) | JoinOperator::LeftOuter(_))
}

fn each_select(body: &mut SetExpr, visit: &mut impl FnMut(&mut Select)) {
    match body {
        SetExpr::Select(select) => visit(select),
        SetExpr::SetOperation { left, right, .. } => {
            [left, right].into_iter().for_each(|own| each_select(own, visit))
        }
        _ => {}
    }
}

fn cast(value: &Expr, to: &str) -> Option<Expr> {
    let is_named = matches!(value, Expr::Value(own) if !matches!(own.value, Value::Number(..)))
        || value.to_string().contains("AS TEXT")
        || value.to_string().ends_with("::TEXT");
    Some(expr(&match to.to_lowercase().trim_start_matches("pg_catalog.") {
        kind @ ("regclass" | "regtype") if is_named => format!("{PREFIX}to_{kind}({value})"),
        kind @ ("regclass" | "regtype") => format!("{PREFIX}{kind}out({value})"),
        "oid" | "int8" | "int4" | "int2" => format!("CAST({value} AS BIGINT)"),
        "bool" => format!("CAST({value} AS BOOLEAN)"),
        "text" | "name" | "\"char\"" | "char" | "bpchar" | "varchar" | "regproc"
        | "regnamespace" | "regrole" => format!("CAST({value} AS TEXT)"),
        other if other.ends_with("[]") => value.to_string(),
        _ => return None,
    }))
}

impl VisitorMut for Rewriter {
    type Break = ();

    /// Postgres names a column after the function or the column that is in it.
    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<()> {
        each_select(&mut query.body, &mut |select| {
            let mut taken = Vec::new();
            for (place, item) in select.projection.iter_mut().enumerate() {
                if let SelectItem::UnnamedExpr(term) = item {
                    let alias = name_of(term)
                        .filter(|own| !taken.contains(&own.value))
                        .unwrap_or(Ident::new(format!("column{}", place + 1)));
                    *item = SelectItem::ExprWithAlias { expr: term.clone(), alias };
                }
                if let SelectItem::ExprWithAlias { alias, .. } = item {
                    taken.push(alias.value.clone());
                }
            }
        });
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<()> {
        let mut gone = Vec::new();
        each_select(&mut query.body, &mut |own| self.select(own, &mut gone));
        forget(&mut query.order_by, &gone);
        query.order_by.take_if(|_| is_never(&query.body));
        ControlFlow::Continue(())
    }

    fn post_visit_table_factor(&mut self, relation: &mut TableFactor) -> ControlFlow<()> {
        if let TableFactor::Table { name, alias, args, .. } = relation {
            let (schema, own) = parts(name);
            let whole = if schema == "information_schema" {
                format!("information_schema_{own}")
            } else {
                own.clone()
            };
            if args.is_some() && thence_sql::is_built_in(&own) {
                *name = ObjectName::from(vec![Ident::new(own)]);
            } else if ["pg_catalog", "information_schema"].contains(&&*schema)
                || (schema.is_empty() && super::is_catalog_table(&own))
            {
                *name = ObjectName::from(vec![Ident::new(format!("{PREFIX}{whole}"))]);
                alias.get_or_insert(ast::TableAlias {
                    explicit: true,
                    name: Ident::with_quote('"', own),
                    columns: Vec::new(),
                    at: None,
                });
            }
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, term: &mut Expr) -> ControlFlow<()> {
        let other = match term {
            Expr::Collate { expr, .. } => Some((**expr).clone()),
            Expr::Cast { expr, data_type, .. } => cast(expr, &data_type.to_string()),
            Expr::CompoundIdentifier(all) if all.len() > 2 => {
                Some(Expr::CompoundIdentifier(all[all.len() - 2..].to_vec()))
            }
            Expr::Identifier(own)
                if ["current_schema", "current_role"].contains(&&*own.value.to_lowercase()) =>
            {
                Some(expr(&format!("{PREFIX}{own}()")))
            }
            Expr::Subquery(query) if is_never(&query.body) => Some(expr("NULL")),
            Expr::Exists { subquery, negated } | Expr::InSubquery { subquery, negated, .. }
                if is_never(&subquery.body) =>
            {
                Some(expr(&negated.to_string()))
            }
            Expr::BinaryOp { left, op: BinaryOperator::PGCustomBinaryOperator(name), right } => {
                name.last().map(|own| expr(&format!("({left} {own} {right})")))
            }
            Expr::AllOp { left, compare_op: BinaryOperator::NotEq, right } => {
                Some(expr(&format!("NOT ({left} = ANY({right}))")))
            }
            Expr::Function(call) => {
                let (schema, own) = parts(&call.name);
                let is_theirs = !schema.is_empty()
                    || ["pg_", "json", "has_"].iter().any(|start| own.starts_with(start))
                    || own.ends_with("_description");
                match (&*own, &call.args) {
                    ("array", ast::FunctionArguments::Subquery(_)) => {
                        Some(expr("CAST(NULL AS TEXT[])"))
                    }
                    ("current_schemas", _) => Some(expr("ARRAY['pg_catalog', 'public']")),
                    (_, ast::FunctionArguments::None) if FUNCTIONS.contains(&&*own) => {
                        Some(expr(&format!("{PREFIX}{own}()")))
                    }

                    _ if FUNCTIONS.contains(&&*own)
                        || !is_theirs
                        || thence_sql::is_built_in(&own) =>
                    {
                        call.name =
                            ObjectName::from(vec![Ident::new(if FUNCTIONS.contains(&&*own) {
                                format!("{PREFIX}{own}")
                            } else {
                                own
                            })]);
                        None
                    }
                    _ => {
                        Some(expr(if own.ends_with("_is_visible") || own.ends_with("_privilege") {
                            "true"
                        } else {
                            "NULL"
                        }))
                    }
                }
            }
            _ => None,
        };
        other.into_iter().for_each(|own| *term = own);
        ControlFlow::Continue(())
    }
}

/// `None` if Postgres would not have read it.
pub fn rewrite(text: &str) -> Option<String> {
    let mut statement = Parser::parse_sql(&PostgreSqlDialect {}, text).ok()?.pop()?;
    _ = statement.visit(&mut Rewriter { hides_indexes: text.to_lowercase().contains("indkey") });
    Some(statement.to_string())
}
