//! `CREATE FUNCTION`. Every function is a macro, and a script's macro casts and calls it.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::DataType;
use sqlparser::ast::{Expr, Ident, Select, SelectItem, SetExpr, visit_expressions_mut};
use thence_files::input::fold_name;
use thence_files::{ErrorKind, Result};

use super::Environment;
use crate::catalog::{Catalog, Macro};
use crate::error::{Point, query_error};
use crate::functions;
use crate::syntax::{Body, Function, terms};

/// Adds a function, and does not try it.
pub fn add_function(name: &Ident, function: &Function, catalog: &mut Catalog) -> Result<()> {
    let folded = fold_name(&name.value);
    let parameters: Vec<String> =
        function.parameters.iter().map(|(name, _)| fold_name(&name.value)).collect();
    if let Some(twice) = (0..parameters.len()).find(|&i| parameters[..i].contains(&parameters[i])) {
        return Err(
            query_error("two parameters have this name").point(function.parameters[twice].0.span)
        );
    }
    if functions::is_aggregate(&folded) {
        return Err(query_error(format!("{name} is a built-in aggregate"))
            .help("choose another name")
            .point(name.span));
    }
    let mut body = match &function.body {
        Body::Sql(body) => (**body).clone(),
        Body::Rhai { script, takes_nulls } => {
            let returns = function.returns.clone().expect("the parser asked for it");
            let returns = super::provider::data_type(returns).point(name.span)?;
            let names = function.parameters.iter().map(|(name, _)| name.value.clone()).collect();
            let compiled = functions::script(&folded, script, names, returns, *takes_nulls)
                .point(name.span)?;
            let call = terms::call(
                compiled.name().into(),
                parameters.iter().map(|name| Expr::Identifier(Ident::new(name))),
            );
            catalog.scripts.insert(compiled.name().to_owned(), Arc::new(compiled));
            call
        }
    };
    _ = visit_expressions_mut(&mut body, |term| {
        if let Expr::Identifier(used) = term
            && let Some(place) = parameters.iter().position(|name| *name == fold_name(&used.value))
            && let Some(data_type) = &function.parameters[place].1
        {
            *term = terms::cast(terms::take(term), data_type.clone());
        }
        ControlFlow::<()>::Continue(())
    });
    let body = function.returns.iter().cloned().fold(body, terms::cast);
    catalog.foreign.remove(&folded);
    catalog.macros.insert(folded, Arc::new(Macro { parameters, body }));
    Ok(())
}

/// Fails unless the function can be called.
pub fn define(name: &Ident, function: &Function, mut environment: Environment) -> Result<()> {
    add_function(name, function, &mut environment.catalog)?;
    let trial = terms::call(name.clone(), function.parameters.iter().map(|_| terms::null()));

    // With no types for its parameters, only its names can be checked now.
    let is_typed = function.parameters.iter().all(|(_, data_type)| data_type.is_some());
    match type_of(trial, &environment) {
        Err(error) if is_typed || error.kind != ErrorKind::Query => Err(error.point(name.span)),
        _ => Ok(()),
    }
}

/// The type that SQL calls by this name.
pub fn named_type(name: &str, environment: &Environment) -> Result<DataType> {
    let named =
        terms::data_type(name).ok_or_else(|| query_error(format!("'{name}' is not a type")))?;
    type_of(terms::cast(terms::null(), named), environment)
}

fn type_of(expr: Expr, environment: &Environment) -> Result<DataType> {
    let select = Select { projection: vec![SelectItem::UnnamedExpr(expr)], ..terms::star() };
    let (plan, _) =
        super::optimized(&terms::query(SetExpr::Select(Box::new(select))), environment)?;
    Ok(plan.schema().field(0).data_type().clone())
}
