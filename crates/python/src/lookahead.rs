//! `check` and `audit`, in the words and the JSON of the command.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray};
use pyo3::prelude::*;
use thence_cli::check::{Judged, check_allowed};
use thence_files::Result;
use thence_files::input::Extent;
use thence_lookahead::{AuditSubject, Function, Question};
use thence_sql::Session;

use crate::engine::Declaration;
use crate::frame::Rows;
use crate::running::Line;
use crate::statement::Statement;

/// The time, and the columns that may look ahead.
pub type Asked = (Option<String>, Vec<String>);

/// The text, and the JSON.
pub type Answer = (String, String);

#[derive(FromPyObject)]
pub enum Audited {
    Query(Statement),
    /// Its name, its sources that have times, and what takes a mask for each and gives [`Rows`].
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
        refusals.iter().map(|own| thence_cli::explanation(own, false)).collect();
    Ok((
        if refusals.is_empty() { lines.join("\n") } else { refusals.join("\n\n") },
        json.to_string(),
    ))
}

pub fn check(
    session: &Session,
    statement: &thence_sql::Statement,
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
    // Its own queries would each start the bar again.
    let planner = session.unwatched().planner(Extent::Whole)?;
    let judge = |label, job: AuditSubject<'_>| {
        let found = thence_lookahead::audit(&planner, job, &question, cuts, &progress)?;
        answer(thence_cli::audit::judged(label, found), &question)
    };
    match job {
        Audited::Query(statement) => judge(statement.0.label(), AuditSubject::Query(&statement.0)),
        Audited::Function(name, sources, callable) => {
            let sources = sources.into_iter().map(|own| own.source(&planner).map(Arc::new));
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
