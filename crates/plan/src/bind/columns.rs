//! Expands an item of a `SELECT` list into columns. `*` and `COLUMNS(…)` stand for several.

use std::ops::ControlFlow;

use foldhash::HashMap;
use regex::Regex;
use sqlparser::ast::{
    ExcludeSelectItem, Expr, FunctionArg, FunctionArgExpr, Ident, ObjectName, RenameSelectItem,
    SelectItem, SelectItemQualifiedWildcardKind, Spanned, WildcardAdditionalOptions,
    visit_expressions, visit_expressions_mut,
};
use thence_error::{Result, query_error};
use thence_files::input::fold_name;
use thence_parser::{Point, terms};

use super::scope::{Named, Scope};

/// Each column's name, and an expression that has yet to be resolved.
type Items = Vec<(String, Expr)>;

pub(super) fn expand(item: SelectItem, from: &Scope) -> Result<Items> {
    let (expr, alias) = match item {
        SelectItem::UnnamedExpr(expr) => (expr, None),
        SelectItem::ExprWithAlias { expr, alias } => (expr, Some(alias.value)),
        SelectItem::Wildcard(options) => {
            return star(from.visible.iter().collect(), &options, from);
        }
        SelectItem::QualifiedWildcard(
            SelectItemQualifiedWildcardKind::ObjectName(table),
            options,
        ) => {
            let columns = from.of_table(&last(&table).value);
            let table = last(&table);
            return if columns.is_empty() {
                Err(from.missing(Some(table), table))
            } else {
                star(columns, &options, from)
            };
        }
        other => return Err(query_error("this cannot be selected").point(other.span())),
    };
    // A `COLUMNS(…)` inside a subquery is expanded when that subquery is bound.
    let search = |expr: &Expr| match expr {
        Expr::Subquery(_) | Expr::Exists { .. } | Expr::InSubquery { .. } => {
            ControlFlow::Break(None)
        }
        _ => as_columns(expr).map_or(ControlFlow::Continue(()), |argument| {
            ControlFlow::Break(Some(argument.clone()))
        }),
    };
    let Some(argument) = visit_expressions(&expr, search).break_value().flatten() else {
        return Ok(vec![(alias.map_or_else(|| name_of(&expr, from), Ok)?, expr)]);
    };
    let with = |(name, column): (String, Expr)| {
        let mut expr = expr.clone();
        _ = visit_expressions_mut(&mut expr, |term| {
            if as_columns(term) == Some(&argument) {
                *term = column.clone();
            }
            ControlFlow::<()>::Continue(())
        });
        (alias.clone().unwrap_or(name), expr)
    };
    Ok(chosen(&argument, from).point(expr.span())?.into_iter().map(with).collect())
}

/// Returns the argument of `expr` if it is a call of `COLUMNS(…)`.
fn as_columns(expr: &Expr) -> Option<&FunctionArgExpr> {
    match terms::as_call(expr)? {
        (name, [FunctionArg::Unnamed(argument)]) if name.value.eq_ignore_ascii_case("columns") => {
            Some(argument)
        }
        _ => None,
    }
}

fn last(name: &ObjectName) -> &Ident {
    name.0.last().and_then(|part| part.as_ident()).expect("this dialect's names are identifiers")
}

/// Returns the output name of an item with no alias. A column keeps its own spelling, and anything
/// else is named by its text.
fn name_of(expr: &Expr, from: &Scope) -> Result<String> {
    let (table, name) = match expr {
        Expr::Identifier(name) => (None, name),
        Expr::CompoundIdentifier(parts) => (parts.first(), &parts[parts.len() - 1]),
        Expr::Nested(inner) => return name_of(inner, from),
        other => return Ok(thence_parser::as_written(other)),
    };
    Ok(from.find(table, name)?.map_or(&name.value, |column| &column.name).clone())
}

/// Returns the columns that the argument of `COLUMNS(…)` selects.
fn chosen(argument: &FunctionArgExpr, from: &Scope) -> Result<Items> {
    let all = || from.visible.iter().collect();
    let text = |expr: &Expr| {
        let text =
            if let Expr::Value(value) = expr { value.value.clone().into_string() } else { None };
        text.ok_or_else(|| {
            query_error("COLUMNS takes *, * EXCLUDE (…), a regular expression or a list of names")
        })
    };
    let columns: Vec<&Named> = match argument {
        FunctionArgExpr::Wildcard => all(),
        FunctionArgExpr::WildcardWithOptions(options) => return star(all(), options, from),
        FunctionArgExpr::QualifiedWildcard(table) => from.of_table(&last(table).value),
        FunctionArgExpr::Expr(Expr::Array(names)) => names
            .elem
            .iter()
            .map(|name| from.get(&Ident::with_span(name.span(), text(name)?)))
            .collect::<Result<_>>()?,
        FunctionArgExpr::Expr(pattern) => {
            let pattern =
                Regex::new(&text(pattern)?).map_err(|cause| query_error(cause.to_string()))?;
            from.visible.iter().filter(|column| pattern.is_match(&column.name)).collect()
        }
    };
    if columns.is_empty() {
        return Err(query_error("no column fits this")
            .help("DESCRIBE lists the columns; (?i) makes a pattern ignore case"));
    }
    star(columns, &WildcardAdditionalOptions::default(), from)
}

/// Applies the `REPLACE`, `RENAME`, `EXCLUDE` and `EXCEPT` options of a `*` to `columns`.
fn star(columns: Vec<&Named>, options: &WildcardAdditionalOptions, from: &Scope) -> Result<Items> {
    if from.all.is_empty() {
        return Err(query_error("* needs a FROM").point(options.wildcard_token.0.span));
    }
    let mut by_name = HashMap::<String, Vec<usize>>::default();
    for (index, column) in columns.iter().enumerate() {
        by_name.entry(fold_name(&column.name)).or_default().push(index);
    }
    let indices = |table: Option<&Ident>, name: &Ident| {
        let mut indices = by_name.get(&fold_name(&name.value)).cloned().unwrap_or_default();
        indices.retain(|&index| table.is_none_or(|table| columns[index].is_in(&table.value)));
        match from.find(table, name) {
            _ if !indices.is_empty() => Ok(indices),
            Ok(None) => Err(from.missing(table, name)),
            _ => Err(query_error(format!("{name} is not among these columns")).point(name.span)),
        }
    };
    let mut items: Vec<_> =
        columns.iter().map(|column| Some((column.name.clone(), column.expr.clone()))).collect();
    for replaced in options.opt_replace.iter().flat_map(|replace| &replace.items) {
        for index in indices(None, &replaced.column_name)? {
            items[index] = Some((columns[index].name.clone(), replaced.expr.clone()));
        }
    }
    let renames = match &options.opt_rename {
        Some(RenameSelectItem::Single(one)) => std::slice::from_ref(one),
        Some(RenameSelectItem::Multiple(all)) => all,
        None => &[],
    };
    for rename in renames {
        for index in indices(None, &rename.ident)? {
            items[index].iter_mut().for_each(|(name, _)| name.clone_from(&rename.alias.value));
        }
    }
    let excluded = match &options.opt_exclude {
        Some(ExcludeSelectItem::Single(one)) => std::slice::from_ref(one),
        Some(ExcludeSelectItem::Multiple(all)) => all,
        None => &[],
    };
    let excluded =
        excluded.iter().map(|name| (name.0[0].as_ident().filter(|_| name.0.len() > 1), last(name)));
    let excepted = options
        .opt_except
        .iter()
        .flat_map(|all| [&all.first_element].into_iter().chain(&all.additional_elements));
    for (table, name) in excluded.chain(excepted.map(|name| (None, name))) {
        indices(table, name)?.into_iter().for_each(|index| items[index] = None);
    }
    Ok(items.into_iter().flatten().collect())
}
