//! The `thence` command: arguments in, progress and messages out.

mod arguments;
mod audit;
mod check;
mod interrupt;
mod join;
mod progress;
mod reading;
mod repl;
mod script;
mod sql;
mod summary;
mod table;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use console::style;
use thence_files::{Error, ErrorKind, Excerpt};

use crate::arguments::{Cli, Command};

// It keeps freed pages for the next part, where the system's allocator would fault them in again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A query's tree is walked by recursion, in frames that are far larger when not optimized. Only the
/// pages that are used take any memory.
const STACK_BYTES: usize = if cfg!(debug_assertions) { 1 << 30 } else { 256 << 20 };

fn main() -> ExitCode {
    let cli = Cli::parse();
    // A panic in a worker or a decoder comes back as an error, which is reported once.
    if std::env::var_os("RUST_BACKTRACE").is_none() {
        std::panic::set_hook(Box::new(|_| {}));
    }
    interrupt::listen();

    let work = || thence_files::guard(|| run(cli.command));
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(work);
    let thread = thread.map_err(|cause| Error::io("start a thread", cause));
    match thread.and_then(|thread| thread.join().expect("the guard catches a panic")) {
        Ok(code) => code,
        Err(error) if error.kind == ErrorKind::ClosedPipe => ExitCode::SUCCESS,
        Err(error) => {
            report(&error);
            ExitCode::from(if error.kind == ErrorKind::Usage { 2 } else { 1 })
        }
    }
}

fn run(command: Command) -> thence_files::Result<ExitCode> {
    match command {
        Command::Join(arguments) => join::run(*arguments)?,
        Command::Sql(arguments) => sql::run(*arguments)?,
        Command::Check(arguments) => return Ok(check::run(*arguments)),
        Command::Audit(arguments) => return Ok(audit::run(*arguments)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "thence", &mut script);
            print(&script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn print(bytes: &[u8]) -> thence_files::Result<()> {
    std::io::stdout().write_all(bytes).map_err(|cause| Error::io("write the output", cause))
}

/// Writes a line to standard error. If that is closed, there is nowhere left to say so.
fn say(line: impl std::fmt::Display) {
    _ = writeln!(std::io::stderr(), "{line}");
}

fn note(notice: &str) {
    say(format_args!("{}: {}", style("note").cyan().bold().for_stderr(), table::printable(notice)));
}

/// A line of a query, with marks under the place. A long line is shown only near it.
fn show(Excerpt { characters, text, .. }: &Excerpt) {
    let text: Vec<char> = text.replace('\t', " ").chars().collect();
    let start = (characters.start - 1).min(text.len());
    let (from, to) = (start.saturating_sub(60), text.len().min(start + 80));
    let shown = |range: std::ops::Range<usize>| table::printable(&String::from_iter(&text[range]));
    let before = console::measure_text_width(&shown(from..start));
    let width = console::measure_text_width(&shown(start..(characters.end - 1).clamp(start, to)));
    let bar = style("|").blue().for_stderr();
    say(format_args!("   {bar} {}", shown(from..to)));
    say(format_args!(
        "   {bar} {}{}",
        " ".repeat(before),
        style("^".repeat(width.max(1))).red().for_stderr()
    ));
}

fn report(error: &Error) {
    say(format_args!(
        "{}: {}",
        style("error").red().bold().for_stderr(),
        table::printable(&error.message)
    ));
    let place = error.place.to_string();
    if !place.is_empty() {
        say(format_args!("  {} {}", style("-->").blue().for_stderr(), table::printable(&place)));
    }
    error.place.excerpt.iter().for_each(show);
    let bug = "this is a fault in thence; please report it, with the command and the column types";
    if let Some(help) = error.help.as_deref().or((error.kind == ErrorKind::Internal).then_some(bug))
    {
        let lines: Vec<String> = help.lines().map(table::printable).collect();
        say(format_args!(
            "{}: {}",
            style("help").cyan().bold().for_stderr(),
            lines.join("\n      ")
        ));
    }
}
