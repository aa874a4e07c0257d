//! The `thence` command: arguments in, progress and messages out.
//!
//! The Python package runs it, and shares its options and its wording. This library is internal to
//! thence, and its interface may change in any release.

pub mod arguments;
pub mod audit;
pub mod check;
pub mod cluster;
mod explanation;
mod interrupt;
pub mod join;
mod progress;
mod reading;
mod repl;
mod screen;
mod script;
mod serve;
mod sql;
pub mod stream;
pub mod summary;
mod table;

use std::ffi::OsString;
use std::io::Write;

use clap::{CommandFactory, Parser};
use console::style;
use thence_error::{Error, ErrorKind};

use crate::arguments::{Cli, Command};

pub use crate::explanation::explanation;

/// The stack size of a thread that runs queries. A query's tree is walked by recursion, in frames
/// that are far larger when not optimized. Only the pages that are used take any memory.
pub const STACK_BYTES: usize = if cfg!(debug_assertions) { 1 << 30 } else { 256 << 20 };

/// Runs the command and returns its exit code. The first argument is the program's name.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let cli = Cli::parse_from(arguments);
    interrupt::listen();

    let work = move || {
        thence_runtime::logging::start(cli.verbose)?;
        thence_error::guard(|| run(cli.command))
    };
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(work);
    let thread = thread.map_err(|cause| Error::io("start a thread", cause));
    match thread.and_then(|thread| thread.join().expect("the guard catches a panic")) {
        Ok(code) => code,
        Err(error) if error.kind == ErrorKind::ClosedPipe => 0,
        Err(error) => {
            report(&error);
            if error.kind == ErrorKind::Usage { 2 } else { 1 }
        }
    }
}

fn run(command: Command) -> thence_error::Result<u8> {
    match command {
        Command::Join(arguments) => join::run(*arguments)?,
        Command::Sql(arguments) => sql::run(*arguments)?,
        Command::Stream(arguments) => return stream::run(*arguments),
        Command::Serve(arguments) => serve::run(*arguments)?,
        Command::Cluster(role) => cluster::run(role)?,
        Command::Check(arguments) => return Ok(check::run(*arguments)),
        Command::Audit(arguments) => return Ok(audit::run(*arguments)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "thence", &mut script);
            print(&script)?;
        }
    }
    Ok(0)
}

fn print(bytes: &[u8]) -> thence_error::Result<()> {
    let mut out = std::io::stdout();
    out.write_all(bytes)
        .and_then(|()| out.flush())
        .map_err(|cause| Error::io("write the output", cause))
}

/// Writes a line to standard error. If that is closed, there is nowhere left to say so.
fn say(line: impl std::fmt::Display) {
    _ = writeln!(std::io::stderr(), "{line}");
}

fn note(notice: &str) {
    say(format_args!(
        "{}: {}",
        style("note").cyan().bold().for_stderr(),
        thence_error::printable(notice)
    ));
}

fn report(error: &Error) {
    say(format_args!("{}: {}", style("error").red().bold().for_stderr(), explanation(error, true)));
}
