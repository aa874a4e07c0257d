//! `thence check`: proves from its plan that a query has no look-ahead.

use clap::Args;
use thence_files::input::Extent;
use thence_lookahead::{Judgement, Question};
use thence_runtime::Resources;

use crate::flags::QuestionFlags;
use crate::judging::{AnswerFlags, each_query};
use crate::script::ScriptFlags;

pub const EXAMPLES: &str = "\
Examples:
  Each price with the latest filing that was known by then:
    thence check \"
      CREATE SOURCE prices  FROM 'prices.csv'  WITH (key = 'tic', known = 'date');
      CREATE SOURCE filings FROM 'filings.csv' WITH (key = 'tic', known = 'filed', event = 'period');
      SELECT p.*, f.eps FROM prices p ASOF LEFT JOIN filings f ON p.tic = f.tic\"

  A training set, whose label looks ahead on purpose:
    thence check -f training.sql --time date --allow next_return";

#[derive(Args)]
pub struct CheckCommand {
    #[command(flatten)]
    statements: ScriptFlags,
    #[command(flatten)]
    question: QuestionFlags,
    #[command(flatten)]
    answer: AnswerFlags,
}

pub fn run(CheckCommand { statements, question, answer }: CheckCommand) -> u8 {
    let question = Question::from(question);
    answer.give(&question, || {
        let session = statements.session(Resources::default(), None)?;
        each_query(session, &statements, |session, statement| {
            let planner = session.planner(Extent::Sample)?;
            let verdict = thence_lookahead::check(&planner, statement, &question)?;
            Ok(Judgement::of_verdict(&statement.label(), verdict))
        })
    })
}
