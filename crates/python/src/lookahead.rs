//! `check` and `audit` for Python, with the same text and JSON as the command line.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray};
use pyo3::prelude::*;
use thence_cli::check::{Judged, check_allowed};
use thence_engine::Session;
use thence_error::Result;
use thence_files::input::Extent;
use thence_lookahead::{AuditSubject, Function, Question};

use crate::engine::Declaration;
use crate::frame::Rows;
use crate::running::Line;
use crate::statement::Statement;

/// The result's time column, and the columns that may look ahead.
pub type Asked = (Option<String>, Vec<String>);

/// A verdict, as text and as JSON.
pub type Answer = (String, String);

#[derive(FromPyObject)]
pub enum Audited {
    Query(Statement),
    /// A function's name, its sources that have known times, and a callable that takes a mask for
    /// each source and returns [`Rows`].
    Function(String, Vec<Declaration>, Py<PyAny>),
}

fn answer(
    Judged { columns, lines, refusals, json, .. }: Judged,
    question: &Question,
) -> Result<Answer> {
    if !columns.is_empty() {
        check_allowed(question, columns.iter())?;
    }
    let refusals: Vec<String> =
        refusals.iter().map(|refusal| thence_cli::explanation(refusal, false)).collect();
    Ok((
        if refusals.is_empty() { lines.join("\n") } else { refusals.join("\n\n") },
        json.to_string(),
    ))
}

pub fn check(
    session: &Session,
    statement: &thence_parser::Statement,
    (time, allowed): Asked,
) -> Result<Answer> {
    let question = Question { time, allowed };
    let verdict = thence_cli::check::verdict(session, statement, &question)?;
    answer(thence_cli::check::judged(statement, verdict), &question)
}

pub fn audit(
    (session, line): (Session, Line),
    job: Audited,
    (time, allowed): Asked,
    cuts: usize,
) -> Result<Answer> {
    let question = Question { time, allowed };
    let progress = session.progress();
    // The audit's own queries would each restart the progress bar.
    let planner = session.unwatched().planner(Extent::Whole)?;
    let judge = |label, job: AuditSubject<'_>| {
        let audit = thence_lookahead::audit(&planner, job, &question, cuts, &progress)?;
        answer(thence_cli::audit::judged(label, audit), &question)
    };
    match job {
        Audited::Query(statement) => judge(statement.0.label(), AuditSubject::Query(&statement.0)),
        Audited::Function(name, sources, callable) => {
            let sources =
                sources.into_iter().map(|declaration| declaration.source(&planner).map(Arc::new));
            let callable = Arc::new(callable);
            let call = |masks: Option<Vec<BooleanArray>>| {
                let rows = |mask: BooleanArray| {
                    Rows::of_arrays(vec![Arc::new(mask.clone()) as ArrayRef], mask.len())
                };
                let masks = masks
                    .map(|masks| masks.into_iter().map(rows).collect::<Result<Vec<_>>>())
                    .transpose()?;
                let callable = callable.clone();
                line.call(move |py| Ok(callable.bind(py).call1((masks,))?.extract::<Rows>()?.0))
            };
            judge(
                name,
                AuditSubject::Function(&Function {
                    sources: sources.collect::<Result<_>>()?,
                    call: &call,
                }),
            )
        }
    }
}
