//! The prompt of `thence sql`: history, completion, timing, and Ctrl-C to cancel.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::Instant;

use rustyline::completion::{Completer, FilenameCompleter, Pair};
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{CompletionType, Config, Context, Editor, Helper, Highlighter, Hinter};
use thence_engine::Session;
use thence_error::{Error, ErrorKind, Result, guard};
use thence_files::output::WriteOptions;
use thence_parser::{Script, is_complete};
use thence_runtime::quantities::count;

use crate::execution::Execution;
use crate::interrupt;
use crate::terminal::{report, say};

const KEYWORDS: &str = "ALL ALTER ANALYZE ASOF BETWEEN CASE CAST COLUMNS COPY CREATE DESCRIBE DISTINCT \
    EXCLUDE EXPLAIN FROM FUNCTION GROUP GENERATED HAVING INDEX INSERT INTERVAL MAINTAIN OVERWRITE RELOAD TABLE JOIN LATEST LEFT LIMIT MATCH_CONDITION \
    ORDER OVER PARTITION PIVOT POSITIONAL QUALIFY REPLACE RETURNS SELECT SOURCE SYSTEM_TIME TIMESTAMP UNION UNPIVOT \
    USING VIEW WHERE WITH WITHIN read_csv read_jsonl read_parquet read_xlsx";

const HELP: &str = "End each statement with a semicolon, as in FROM 'prices.csv' LIMIT 5;\n\
    Tab completes, Ctrl-C cancels, and Ctrl-D leaves.";

#[derive(Helper, Highlighter, Hinter)]
struct Completions {
    /// Keywords, functions, views, and the columns of the results so far.
    known: BTreeSet<String>,
    files: FilenameCompleter,
}

/// A line that is not SQL.
enum PromptCommand {
    Quit,
    Help,
}

fn command(line: &str) -> Option<PromptCommand> {
    match line.trim().trim_end_matches(';').trim_start_matches(['.', '\\']) {
        "q" | "quit" | "exit" => Some(PromptCommand::Quit),
        "?" | "help" => Some(PromptCommand::Help),
        _ => None,
    }
}

impl Validator for Completions {
    fn validate(&self, context: &mut ValidationContext<'_>) -> rustyline::Result<ValidationResult> {
        let is_done = is_complete(context.input()) || command(context.input()).is_some();
        Ok(if is_done { ValidationResult::Valid(None) } else { ValidationResult::Incomplete })
    }
}

impl Completer for Completions {
    type Candidate = Pair;

    fn complete(
        &self,
        line: &str,
        end: usize,
        context: &Context<'_>,
    ) -> rustyline::Result<(usize, Vec<Pair>)> {
        if line[..end].matches('\'').count() % 2 == 1 {
            return self.files.complete(line, end, context);
        }
        let start = line[..end].trim_end_matches(|c: char| c.is_alphanumeric() || c == '_').len();
        let typed = line[start..end].to_lowercase();
        let fits = self
            .known
            .iter()
            .filter(|word| !typed.is_empty() && word.to_lowercase().starts_with(&typed));
        let pair = |word: &String| Pair {
            display: thence_error::printable(word),
            replacement: thence_error::printable(word),
        };
        Ok((start, fits.map(pair).collect()))
    }
}

fn history_file() -> Option<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let folder = state.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("thence");
    std::fs::create_dir_all(&folder).ok().map(|()| folder.join("history"))
}

pub fn run(mut session: Session, output: &WriteOptions, execution: &Execution) -> Result<()> {
    let failed = |cause: ReadlineError| {
        Error::new(ErrorKind::Io, format!("cannot use the terminal: {cause}"))
    };
    let config = Config::builder()
        .auto_add_history(true)
        .completion_type(CompletionType::List)
        .max_history_size(5_000);
    let mut editor =
        Editor::<Completions, FileHistory>::with_config(config.map_err(failed)?.build())
            .map_err(failed)?;
    let known = KEYWORDS.split_whitespace().map(str::to_owned).collect();
    editor.set_helper(Some(Completions { known, files: FilenameCompleter::new() }));
    // The prompt works as well with no history, so failures to load or save it are not reported.
    let history = history_file();
    history.iter().for_each(|file| _ = editor.load_history(file));
    say(format_args!("thence {}. {HELP}", env!("CARGO_PKG_VERSION")));

    loop {
        editor.helper_mut().into_iter().for_each(|words| words.known.extend(session.names()));
        let line = match editor.readline("thence> ") {
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            line => line.map_err(failed)?,
        };
        history.iter().for_each(|file| _ = editor.append_history(file));
        let run = || {
            let script = Script::parse("query", &line)?;
            for statement in &script.statements {
                let started = Instant::now();
                session.cancelled().store(false, Ordering::Relaxed);
                let outcome = interrupt::cancels(session.cancelled(), || {
                    execution.run(&mut session, statement, output)
                })?;
                let rows = outcome.rows.map_or(String::new(), |rows| count(rows, "row") + ", ");
                say(format_args!("{rows}{:.3} s", started.elapsed().as_secs_f64()));
                let names = outcome.preview.into_iter().flat_map(|preview| preview.names);
                editor.helper_mut().expect("set above").known.extend(names);
            }
            Ok(())
        };
        match command(&line) {
            Some(PromptCommand::Quit) => return Ok(()),
            Some(PromptCommand::Help) => say(HELP),
            None => guard(run).unwrap_or_else(|error| report(&error)),
        }
    }
}
