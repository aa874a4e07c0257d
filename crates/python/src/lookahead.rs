//! `check` and `audit` for Python, with the same text and JSON as the command line.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray};
use pyo3::prelude::*;
use thence_engine::Session;
use thence_error::Result;
use thence_files::input::Extent;
use thence_lookahead::{AuditSubject, HostFunction, Judgement, Question};

use crate::arguments::SourceArguments;
use crate::errors::{as_keyword, in_python_words};
use crate::frame::PyRows;
use crate::running::JobChannel;
use crate::statement::PyStatement;

/// The attributes of its namesake in `_arguments.py`.
#[derive(FromPyObject)]
pub struct QuestionArguments {
    time: Option<String>,
    allow: Vec<String>,
}

impl From<QuestionArguments> for Question {
    fn from(QuestionArguments { time, allow }: QuestionArguments) -> Self {
        Self { time, allowed: allow }
    }
}

/// A judgement in Python's words.
#[derive(IntoPyObject)]
pub struct Answer {
    text: String,
    /// The cure for the first refusal.
    help: Option<String>,
    json: String,
}

#[derive(FromPyObject)]
pub enum Audited {
    Query(PyStatement),
    /// A function's name, its sources that have known times, and a callable that takes a mask for
    /// each source and returns [`PyRows`].
    Function(String, Vec<SourceArguments>, Py<PyAny>),
}

fn answer(judgement: Judgement, question: &Question) -> Result<Answer> {
    let Judgement { columns, lines, refusals, json, .. } = judgement;
    question.check_allowed([&columns[..]])?;
    let help = refusals.first().and_then(|refusal| refusal.help.as_ref()).map(in_python_words);
    let refusals: Vec<String> =
        refusals.into_iter().map(|refusal| refusal.spelled(as_keyword).explanation()).collect();
    let text = if refusals.is_empty() { lines.join("\n") } else { refusals.join("\n\n") };
    Ok(Answer { text, help, json: json.to_string() })
}

pub fn check(session: &Session, statement: &PyStatement, question: &Question) -> Result<Answer> {
    let planner = session.planner(Extent::Sample)?;
    let verdict = thence_lookahead::check(&planner, &statement.0, question)?;
    answer(Judgement::of_verdict(&statement.0.label(), verdict), question)
}

pub fn audit(
    session: Session,
    channel: JobChannel,
    job: Audited,
    question: &Question,
    cuts: usize,
) -> Result<Answer> {
    let progress = session.progress();
    // The audit's own queries would each restart the progress bar.
    let planner = session.unwatched().planner(Extent::Whole)?;
    let judge = |label: String, job: AuditSubject<'_>| {
        let audit = thence_lookahead::audit(&planner, job, question, cuts, &progress)?;
        answer(Judgement::of_audit(&label, audit), question)
    };
    match job {
        Audited::Query(statement) => judge(statement.0.label(), AuditSubject::Query(&statement.0)),
        Audited::Function(name, sources, callable) => {
            let sources =
                sources.into_iter().map(|declaration| declaration.source(&planner).map(Arc::new));
            let callable = Arc::new(callable);
            let call = |masks: Option<Vec<BooleanArray>>| {
                let rows = |mask: BooleanArray| {
                    PyRows::of_arrays(vec![Arc::new(mask.clone()) as ArrayRef], mask.len())
                };
                let masks = masks
                    .map(|masks| masks.into_iter().map(rows).collect::<Result<Vec<_>>>())
                    .transpose()?;
                let callable = callable.clone();
                channel
                    .call(move |py| Ok(callable.bind(py).call1((masks,))?.extract::<PyRows>()?.0))
            };
            judge(
                name,
                AuditSubject::Function(&HostFunction {
                    sources: sources.collect::<Result<_>>()?,
                    call: &call,
                }),
            )
        }
    }
}
