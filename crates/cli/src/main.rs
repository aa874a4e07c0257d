//! The `thence` command: arguments in, progress and messages out.

mod arguments;
mod join;
mod progress;
mod reading;
mod summary;
mod table;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use console::style;
use thence_files::{Error, ErrorKind};

use crate::arguments::{Cli, Command};

// It keeps freed pages for the next part, where the system's allocator would fault them in again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let cli = Cli::parse();
    // A panic in a worker or a decoder comes back as an error, which is reported once.
    if std::env::var_os("RUST_BACKTRACE").is_none() {
        std::panic::set_hook(Box::new(|_| {}));
    }
    // Without a handler the signal still ends the process, so a failure here changes little.
    _ = ctrlc::set_handler(|| {
        thence_files::output::abandon_outputs();
        std::process::exit(130);
    });
    match thence_files::guard(|| run(cli.command)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.kind == ErrorKind::ClosedPipe => ExitCode::SUCCESS,
        Err(error) => {
            report(&error);
            ExitCode::from(if error.kind == ErrorKind::Usage { 2 } else { 1 })
        }
    }
}

fn run(command: Command) -> thence_files::Result<()> {
    match command {
        Command::Join(arguments) => join::run(*arguments),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "thence", &mut script);
            print(&script)
        }
    }
}

fn print(bytes: &[u8]) -> thence_files::Result<()> {
    std::io::stdout().write_all(bytes).map_err(|cause| Error::io("write the output", cause))
}

/// Writes a line to standard error. If that is closed, there is nowhere left to say so.
fn say(line: impl std::fmt::Display) {
    _ = writeln!(std::io::stderr(), "{line}");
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
    let bug = "this is a fault in thence; please report it, with the command and the column types";
    if let Some(help) = error.help.as_deref().or((error.kind == ErrorKind::Internal).then_some(bug))
    {
        say(format_args!(
            "{}: {}",
            style("help").cyan().bold().for_stderr(),
            table::printable(help)
        ));
    }
}
