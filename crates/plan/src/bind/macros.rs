//! Calls: finding the function, and expanding it if it is a macro.

use std::ops::ControlFlow;

use sqlparser::ast::{
    BinaryOperator, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Ident,
    ObjectName, ObjectNamePart, Spanned, visit_expressions, visit_expressions_mut,
};
use thence_error::{Error, ErrorCode, ErrorKind, Result, query_error};
use thence_files::input::fold_name;
use thence_functions::BUILT_IN;
use thence_parser::limits::{EXPANSION, NESTING};
use thence_parser::{GET_VARIABLE, Macro, Point, did_you_mean, terms};

use super::expression::{Resolver, flow};
use super::respelling;
use super::scope::Scope;
use crate::definitions::Definitions;
use crate::logical::WATERMARK;

impl Resolver<'_> {
    /// Expands a call of a macro, or checks a call of any other function. The call's arguments have
    /// been resolved already.
    pub fn call(&mut self, expr: &mut Expr) -> Result<()> {
        let Expr::Function(function) = expr else { return Ok(()) };
        let span = function.name.span();
        let name = function.name.to_string().replace('"', "").to_lowercase();
        function.name = ObjectName::from(vec![Ident::with_span(span, &name)]);
        let count =
            if let FunctionArguments::List(list) = &function.args { list.args.len() } else { 0 };
        if let ("sum" | "avg", FunctionArguments::List(list)) = (name.as_str(), &mut function.args)
            && let [FunctionArg::Unnamed(FunctionArgExpr::Expr(term))] = &mut list.args[..]
        {
            *term = terms::call(thence_functions::SUMMABLE.into(), [terms::take(term)]);
        }
        if !self.definitions.has_function(&name) {
            if name == GET_VARIABLE {
                *expr = self.variable(expr).point(span)?;
                return self.resolve(expr);
            } else if respelling::over_window(&name, function) {
                return Ok(());
            } else if let Some(respelled) = respelling::respelled_call(&name, function) {
                *expr = respelled;
                return Ok(());
            } else if let Some((name, mut calls)) = respelling::in_parts(&name, function) {
                if name == "make_array" {
                    calls.iter_mut().try_for_each(|call| self.call(call))?;
                }
                *expr = terms::call(name.into(), calls);
                return Ok(());
            }
        }
        let definitions = self.definitions;
        let is_foreign = definitions.foreign.contains_key(&name);
        if let Some(definition) = definitions.macros.get(&name) {
            *expr = self.expand(&name, definition, function, definitions).point(span)?;
        } else if !is_foreign
            && let Some(definition) = thence_functions::built_in_macro(&name, count)
        {
            // Whatever the user has defined, a built-in macro calls built-in functions.
            *expr =
                self.expand(&name, &definition, function, &Definitions::default()).point(span)?;
        } else if (name.as_str(), count, self.around.macros) == ("watermark", 0, 0)
            && !self.definitions.foreign.contains_key(&name)
        {
            let watermark = self
                .scopes
                .last()
                .and_then(|scope| scope.all.iter().find(|column| column.name == WATERMARK));
            *expr = watermark.map_or_else(terms::null, |column| column.expr.clone());
        } else if !BUILT_IN.has(&name)
            && !self.definitions.scripts.contains_key(&name)
            && !self.definitions.foreign.contains_key(&name)
            && name != "unnest"
        {
            let user_functions = self
                .definitions
                .macros
                .keys()
                .chain(self.definitions.foreign.keys())
                .map(String::as_str);
            let help = match did_you_mean(
                &name,
                user_functions.chain(thence_functions::names().map(|name| name as &str)),
            ) {
                _ if self.definitions.table_macros.contains_key(&name) => {
                    format!("{name} is a table macro, so call it in FROM")
                }
                _ if name == "nearest" => {
                    "nearest(l.t, r.t) is a condition of an ASOF JOIN".to_owned()
                }
                near => near.unwrap_or("CREATE FUNCTION defines one".to_owned()),
            };
            let error = Error::new(ErrorKind::Column, format!("there is no function {name}"))
                .coded(ErrorCode::UndefinedFunction);
            return Err(error.help(help).point(span));
        } else if !BUILT_IN.aggregate.contains_key(&name) && !BUILT_IN.window.contains_key(&name) {
            // DataFusion would silently ignore these modifiers on a scalar function.
            let is_distinct = matches!(&function.args, FunctionArguments::List(list) if list.duplicate_treatment.is_some() || !list.clauses.is_empty());
            if is_distinct || function.over.is_some() || function.filter.is_some() {
                let error =
                    query_error(format!("{name} takes no DISTINCT, ORDER BY, FILTER or OVER"))
                        .coded(ErrorCode::UndefinedFunction);
                return Err(error
                    .help("put it after the aggregate, as in round(avg(x) OVER w, 2)")
                    .point(span));
            }
        }
        Ok(())
    }

    /// Returns an expression for the variable that a call of `getvariable` names.
    fn variable(&self, call: &Expr) -> Result<Expr> {
        let name = match terms::as_call(call) {
            Some((_, [name])) if let Some(Expr::Value(name)) = terms::plain(name) => {
                name.value.clone().into_string()
            }
            _ => None,
        };
        let name = name.ok_or_else(|| query_error("getvariable takes a name in single quotes"))?;
        let kept = Ident::with_quote('"', thence_parser::variable(&name));
        match self.definitions.macros.get(&fold_name(&kept.value)) {
            Some(constant) => Ok(constant.body.clone()),
            None if self.definitions.has_temp_table(&fold_name(&kept.value)) => {
                Ok(Expr::Subquery(terms::query(terms::all_of(terms::table(kept))).into()))
            }
            None => Err(query_error(format!("there is no variable {name}"))
                .coded(ErrorCode::UndefinedObject)
                .help("SET VARIABLE gives it a value")),
        }
    }

    /// Returns a macro's body, with the call's arguments substituted for its parameters. The body
    /// may call `definitions`.
    fn expand(
        &mut self,
        name: &str,
        definition: &Macro,
        call: &Function,
        definitions: &Definitions,
    ) -> Result<Expr> {
        let usage = || {
            query_error(format!("the function is {name}({})", definition.parameters.join(", ")))
                .coded(ErrorCode::UndefinedFunction)
        };
        let FunctionArguments::List(list) = &call.args else { return Err(usage()) };
        let arguments: Option<Vec<&Expr>> = list.args.iter().map(terms::plain).collect();
        let arguments = arguments
            .filter(|given| {
                given.len() == definition.parameters.len() && call.within_group.is_empty()
            })
            .ok_or_else(usage)?;
        if self.around.macros >= NESTING {
            let error =
                Error::new(ErrorKind::Limit, format!("macros are nested more than {NESTING} deep"));
            return Err(error.help("a macro cannot call itself, but a script can"));
        }

        // The body is resolved with the parameters as its only names.
        let mut body = definition.body.clone();
        let scopes = [Scope::empty()?];
        let parameters = definition.parameters.iter().map(Ident::new).collect();
        let mut inner =
            Resolver { scopes: &scopes, aliases: None, parameters, definitions, ..*self };
        inner.around.macros += 1;
        inner.resolve(&mut body).map_err(|mut error| {
            // The body's text may be that of an earlier script.
            error.place.excerpt = None;
            error
        })?;
        self.added = inner.added;
        let has_modifiers = call.filter.is_some()
            || call.over.is_some()
            || call.null_treatment.is_some()
            || list.duplicate_treatment.is_some()
            || !list.clauses.is_empty();
        let mut has_aggregate = false;
        let substituted = visit_expressions_mut(&mut body, |term| {
            has_aggregate |= has_modifiers && pass_modifiers(call, term);
            let Expr::Identifier(used) = term else { return flow(self.count(&terms::null())) };
            if let Some(index) = definition
                .parameters
                .iter()
                .position(|parameter| *parameter == fold_name(&used.value))
            {
                *term = match arguments[index] {
                    bare @ (Expr::Value(_) | Expr::Nested(_) | Expr::CompoundIdentifier(_)) => {
                        bare.clone()
                    }
                    other => Expr::Nested(Box::new(other.clone())),
                };
            }
            flow(self.count(term))
        });
        substituted.break_value().map_or(Ok(()), Err)?;

        if let Expr::Function(body_call) = &mut body
            && let [ObjectNamePart::Identifier(body_name)] = &mut body_call.name.0[..]
        {
            body_name.span = call.name.span();
        }

        if has_modifiers && !has_aggregate {
            return Err(query_error(format!("{name} takes no DISTINCT, ORDER BY, FILTER or OVER"))
                .coded(ErrorCode::UndefinedFunction));
        }
        Ok(Expr::Nested(Box::new(body)))
    }

    /// Counts terms that are being copied in, since copies of copies grow exponentially.
    pub fn count(&mut self, expr: &Expr) -> Result<()> {
        let counted = visit_expressions(expr, |_| {
            self.added += 1;
            if self.added > EXPANSION { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        counted.continue_value().ok_or_else(too_many_terms)
    }
}

/// Gives the modifiers of a macro's `call`, such as `FILTER` and `OVER`, to `term` if that is an
/// aggregate or a window function. Returns whether it is.
fn pass_modifiers(call: &Function, term: &mut Expr) -> bool {
    let Expr::Function(Function {
        name,
        args: FunctionArguments::List(list),
        filter,
        over,
        null_treatment,
        ..
    }) = term
    else {
        return false;
    };
    let name_text = name.to_string();
    if !BUILT_IN.aggregate.contains_key(&name_text) && !BUILT_IN.window.contains_key(&name_text) {
        return false;
    }
    *name = ObjectName::from(vec![Ident::with_span(call.name.span(), name_text)]);
    if let FunctionArguments::List(given) = &call.args {
        list.duplicate_treatment = given.duplicate_treatment.or(list.duplicate_treatment);
        list.clauses.extend(given.clauses.iter().cloned());
    }
    let both = |left, right| Box::new(Expr::BinaryOp { left, op: BinaryOperator::And, right });
    *filter = filter.take().into_iter().chain(call.filter.clone()).reduce(both);
    *over = call.over.clone().or(over.take());
    *null_treatment = call.null_treatment.or(*null_treatment);
    true
}

pub(super) fn too_many_terms() -> Error {
    Error::new(
        ErrorKind::Limit,
        format!("macros and aliases expand to more than {EXPANSION} terms"),
    )
    .help("compute it in steps, with WITH")
}
