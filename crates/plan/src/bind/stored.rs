//! What a database adds to `FROM`: its tables, its stored sources and `system`.

use std::path::Path;
use std::sync::Arc;

use arrow::array::AsArray;
use datafusion_common::DFSchema;
use datafusion_expr::{EmptyRelation, LogicalPlan};
use sqlparser::ast;
use sqlparser::ast::Ident;
use thence_error::{Result, lock, message, query_error};
use thence_functions::{MapDataFusionError, types};
use thence_parser::Command;
use thence_store::Object;

use super::scope::Scope;
use super::{BindEnvironment, Binder, alone};
use crate::file_table::Request;
use crate::source::{Declared, Source};

impl Binder<'_> {
    /// Looks up a table or a stored source in the database by name.
    pub fn stored(&mut self, name: &Ident) -> Result<Option<Arc<Source>>> {
        let environment = &self.state.environment;
        let state = self.state;
        let Some((stored, entry)) = environment
            .definitions
            .stored
            .as_ref()
            .and_then(|stored| Some((stored, stored.entry(Object::Table, &name.value)?)))
        else {
            return Ok(None);
        };
        stored.check_readable(Object::Source, &name.value)?;
        let Some(statement) = stored.statement(Object::Source, &name.value) else {
            let shape = environment.evaluator.snapshot(&entry.folder)?.shape;
            let request =
                Request { table: Some(entry.folder.clone()), ..Request::of(entry.name.clone()) };
            let times = shape.declared();
            return Ok(Some(Arc::new(Source {
                is_undeclared: times.is_none() && !shape.layout.settings.is_static,
                times,
                ..Source::unchanging(&entry.name, request)
            })));
        };
        let Command::CreateSource { name, .. } = &statement.command else {
            return Ok(None);
        };
        let outer = std::mem::replace(&mut *lock(&state.text), statement.text.clone());
        let source = self.declare(statement);
        *lock(&state.text) = outer;
        source.map(|source| Some(Arc::new(source))).map_err(|mut error| {
            // The source's statement may have a password in it, so the error does not quote it.
            if error.place.excerpt.take().is_some() {
                error.message = message!("in the source {}: {}", name.to_string(), error.message);
            }
            error
        })
    }

    pub fn system(&mut self, kind: &str) -> Result<Request> {
        let (frame, notices) = self.state.environment.evaluator.system_table(kind)?;
        lock(&self.state.notices).extend(notices);
        Ok(Request::of_frame(Arc::new(frame)))
    }

    /// Resolves a stored definition's relative path against the folder where it was written.
    pub fn anchored(&self, mut request: Request) -> Request {
        if let Some(folder) =
            lock(&self.state.text).folder.as_ref().filter(|_| request.frame.is_none())
        {
            let paths = [&mut request.path].into_iter().chain(&mut request.options.more_paths);
            for path in paths.filter(|path| !path.contains("://") && *path != "-") {
                *path = folder.join(Path::new(path)).to_string_lossy().into_owned();
            }
        }
        request
    }
}

/// Returns the database's source of this name, with its path as it was written.
pub fn stored_source(name: &str, environment: &BindEnvironment) -> Result<Option<Source>> {
    let Some(statement) = environment
        .definitions
        .stored
        .as_ref()
        .and_then(|stored| stored.statement(Object::Source, name))
    else {
        return Ok(None);
    };
    let mut source =
        alone(environment, |binder| binder.stored(&Ident::new(name)))?.map(Arc::unwrap_or_clone);
    if let Some((source, folder)) = source.as_mut().zip(statement.text.folder.as_ref())
        && !statement.outline().has_text(&source.request.path)
        && let Ok(path) = Path::new(&source.request.path).strip_prefix(folder)
    {
        source.request.path = path.to_string_lossy().into_owned();
    }
    Ok(source)
}

fn no_rows(schema: &Arc<DFSchema>) -> LogicalPlan {
    LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema: schema.clone() })
}

/// Plans an expression over the columns of `schema`.
pub fn row_expression(
    expr: ast::Expr,
    schema: &Arc<DFSchema>,
    environment: &BindEnvironment,
) -> Result<datafusion_expr::Expr> {
    alone(environment, |binder| binder.expression(expr, &Scope::of(no_rows(schema))))
}

/// Fails unless a table's columns can play the roles that it declares.
pub fn check_declared(declared: &Declared, schema: &Arc<DFSchema>) -> Result<()> {
    let plan = no_rows(schema);
    super::sources::check_types(&plan, declared)?;
    declared.max_diff.map_or(Ok(()), |span| {
        crate::source::lag(span, &super::column(&plan, &declared.known)?.1).map(drop)
    })
}

/// Returns an option's value as text. A list of names has commas between them.
pub fn option_text(value: &ast::Expr, environment: &BindEnvironment) -> Result<String> {
    alone(environment, |binder| match value {
        ast::Expr::Nested(_) | ast::Expr::Array(_) | ast::Expr::Tuple(_) => {
            Ok(binder.names(value)?.join(", "))
        }
        ast::Expr::Interval(_) => Ok(binder.duration(value)?.to_string()),
        _ => binder.name(value),
    })
}

/// Evaluates a constant, and returns SQL for a literal of the same value and type.
pub fn literal(value: &ast::Expr, environment: &BindEnvironment) -> Result<String> {
    let quoted = |text: String| ast::Value::SingleQuotedString(text).to_string();
    alone(environment, |binder| {
        let constant = binder.constant(value.clone())?;
        let text = thence_files::output::to_text(&constant.to_array().map_df_err()?)?;
        let text = text
            .as_string::<i32>()
            .iter()
            .next()
            .flatten()
            .map_or("NULL".to_owned(), |text| quoted(text.to_owned()));
        Ok(match constant.data_type() {
            nested if nested.is_nested() => format!("CAST({text} AS {})", types::name(&nested)),
            // SQL's names for types leave out a timestamp's zone.
            flat => format!("arrow_cast({text}, {})", quoted(flat.to_string())),
        })
    })
}

/// Evaluates a constant time as ticks of the type `to`. If `to` is an integer type, an integer is
/// taken as it is.
pub fn ticks(
    time: &ast::Expr,
    to: &arrow::datatypes::DataType,
    environment: &BindEnvironment,
) -> Result<i64> {
    let value = alone(environment, |binder| binder.moment(time))?;
    let from = value.data_type();
    let wrong_kind = |help| {
        query_error(format!(
            "this time is {}, and cannot be {}",
            types::name(&value.data_type()),
            types::name(to)
        ))
        .help(help)
    };
    let read_ticks = || {
        Ok::<_, thence_error::Error>(
            thence_functions::ticks(&value.to_array().map_df_err()?)?.value(0),
        )
    };
    match (from.is_integer(), types::is_calendar(&from), to.is_integer()) {
        (true, _, true) => read_ticks(),
        (_, true, false) => {
            // A row is in a period if its time is not before the first edge, so an edge rounds up.
            let nanos = i128::from(read_ticks()?) * i128::from(types::tick(&from));
            Ok(-(-nanos)
                .div_euclid(types::tick(to).into())
                .clamp(-i128::from(i64::MAX), i64::MAX.into()) as i64)
        }
        (_, _, true) => Err(wrong_kind("give a whole number, as to_epoch_millis does")),
        _ => Err(wrong_kind("write one such as TIMESTAMP '2024-05-15 00:00:00'")),
    }
}
