//! Writing to standard output and standard error.

use std::io::Write;

use console::{Style, style};
use thence_error::{Error, Highlight, Result, printable};

/// Writes to standard output, and flushes it.
pub fn print(bytes: &[u8]) -> Result<()> {
    let mut out = std::io::stdout();
    out.write_all(bytes)
        .and_then(|()| out.flush())
        .map_err(|cause| Error::io("write the output", cause))
}

/// Writes a line to standard error. If that is closed, there is nowhere left to say so.
pub fn say(line: impl std::fmt::Display) {
    _ = writeln!(std::io::stderr(), "{line}");
}

pub fn note(notice: &str) {
    say(format_args!("{}: {}", style("note").cyan().bold().for_stderr(), printable(notice)));
}

pub fn warn(warning: &str) {
    say(format_args!("{}: {warning}", style("warning").yellow().bold().for_stderr()));
}

pub fn report(error: &Error) {
    let explanation = error.highlighted_explanation(|highlight, text| {
        let style = match highlight {
            Highlight::Gutter => Style::new().blue(),
            Highlight::Underline => Style::new().red(),
            Highlight::Label => Style::new().cyan().bold(),
        };
        style.for_stderr().apply_to(text).to_string()
    });
    say(format_args!("{}: {explanation}", style("error").red().bold().for_stderr()));
}
