//! Binds `CREATE FUNCTION`. Every function becomes a macro or a table macro. For a Rhai script, the macro casts the
//! arguments and calls the compiled script.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::DataType;
use sqlparser::ast::{
    BinaryOperator, Expr, FunctionArg, Ident, Select, SelectItem, SetExpr, TableFactor,
    TableFunctionArgs, visit_expressions, visit_expressions_mut,
};
use thence_error::{ErrorKind, Result, query_error};
use thence_files::input::fold_name;
use thence_parser::{Body, Function, Macro, Point, ScriptText, terms};

use super::BindEnvironment;
use crate::definitions::{Definitions, TableMacro};

/// Adds a function to the catalog, without checking that a call of it can be planned.
pub fn add_function(
    name: &Ident,
    function: &Function,
    text: &Arc<ScriptText>,
    definitions: &mut Definitions,
) -> Result<()> {
    let folded = fold_name(&name.value);
    let parameters: Vec<String> =
        function.parameters.iter().map(|(name, _)| fold_name(&name.value)).collect();
    if let Some(duplicate) =
        (0..parameters.len()).find(|&i| parameters[..i].contains(&parameters[i]))
    {
        return Err(query_error("two parameters have this name")
            .point(function.parameters[duplicate].0.span));
    }
    if thence_functions::is_aggregate(&folded) && thence_functions::is_reserved(&folded) {
        return Err(query_error(format!("{name} is a built-in aggregate"))
            .help("choose another name")
            .point(name.span));
    }
    let mut body = match &function.body {
        Body::Table(query) => {
            let types = function.parameters.iter().map(|(_, data_type)| data_type.clone());
            let parameters = parameters.into_iter().zip(types).collect();
            let definition =
                TableMacro { parameters, query: (**query).clone(), text: text.clone() };
            definitions.macros.remove(&folded);
            definitions.foreign.remove(&folded);
            definitions.table_macros.insert(folded, Arc::new(definition));
            return Ok(());
        }
        Body::Sql(body) => (**body).clone(),
        Body::Rhai { script, takes_nulls } => {
            let returns = function.returns.clone().expect("the parser asked for it");
            let returns = super::provider::data_type(returns).point(name.span)?;
            let names = function.parameters.iter().map(|(name, _)| name.value.clone()).collect();
            let compiled = thence_functions::script(&folded, script, names, returns, *takes_nulls)
                .point(name.span)?;
            let call = terms::call(
                compiled.name().into(),
                parameters.iter().map(|name| Expr::Identifier(Ident::new(name))),
            );
            definitions.scripts.insert(compiled.name().to_owned(), Arc::new(compiled));
            call
        }
    };
    _ = visit_expressions_mut(&mut body, |term| {
        if let Expr::Identifier(used) = term
            && let Some(index) = parameters.iter().position(|name| *name == fold_name(&used.value))
            && let Some(data_type) = &function.parameters[index].1
        {
            *term = terms::cast(terms::take(term), data_type.clone());
        }
        ControlFlow::<()>::Continue(())
    });
    let body = function.returns.iter().cloned().fold(body, terms::cast);
    definitions.foreign.remove(&folded);
    definitions.table_macros.remove(&folded);
    definitions.macros.insert(folded, Arc::new(Macro { parameters, body }));
    Ok(())
}

/// Checks a definition by planning a trial call, with nulls as its arguments.
pub fn define(name: &Ident, function: &Function, mut environment: BindEnvironment) -> Result<()> {
    add_function(name, function, &environment.text, &mut environment.definitions)?;
    if let Body::Table(_) = function.body {
        return try_table_macro(name, function, &environment);
    }
    let trial = terms::call(name.clone(), function.parameters.iter().map(|_| terms::null()));

    // If a parameter has no type, only the names in the body can be checked now.
    let is_typed = function.parameters.iter().all(|(_, data_type)| data_type.is_some());
    match type_of(trial, &environment) {
        Err(error) if is_typed || error.kind != ErrorKind::Query => Err(error.point(name.span)),
        _ => Ok(()),
    }
}

/// Fails if a table macro names something that does not exist. Its arguments may be paths, counts
/// or times, so any other error of a trial call may be the fault of the nulls.
fn try_table_macro(name: &Ident, function: &Function, environment: &BindEnvironment) -> Result<()> {
    let definition = &environment.definitions.table_macros[&fold_name(&name.value)];
    let same_twice = visit_expressions(&definition.query, |term| match term {
        Expr::BinaryOp { left, op: BinaryOperator::Eq, right }
            if let (Expr::Identifier(one), Expr::Identifier(other)) = (&**left, &**right)
                && definition
                    .position(one)
                    .is_some_and(|index| Some(index) == definition.position(other)) =>
        {
            ControlFlow::Break(one.clone())
        }
        _ => ControlFlow::Continue(()),
    });
    if let Some(twice) = same_twice.break_value() {
        return Err(query_error(format!("{twice} is the parameter on both sides of this ="))
            .help("put the table's name before the column, or rename the parameter")
            .point(twice.span));
    }
    let nulls = function.parameters.iter().map(|_| FunctionArg::Unnamed(terms::null().into()));
    let mut trial = terms::table(name.clone());
    if let TableFactor::Table { args, .. } = &mut trial {
        *args = Some(TableFunctionArgs { args: nulls.collect(), settings: None });
    }
    match super::written(&terms::query(terms::all_of(trial)), environment) {
        Err(error) if matches!(error.kind, ErrorKind::Column | ErrorKind::Limit) => {
            Err(error.point(name.span))
        }
        _ => Ok(()),
    }
}

/// Returns the Arrow type for a SQL type name.
pub fn named_type(name: &str, environment: &BindEnvironment) -> Result<DataType> {
    let named =
        terms::data_type(name).ok_or_else(|| query_error(format!("'{name}' is not a type")))?;
    type_of(terms::cast(terms::null(), named), environment)
}

fn type_of(expr: Expr, environment: &BindEnvironment) -> Result<DataType> {
    let select = Select { projection: vec![SelectItem::UnnamedExpr(expr)], ..terms::star() };
    let (_, plan) = super::planned(&terms::query(SetExpr::Select(Box::new(select))), environment)?;
    Ok(plan.schema().field(0).data_type().clone())
}
