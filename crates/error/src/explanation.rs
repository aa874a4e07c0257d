//! An error as text: what, where, and what to do next.

use std::ops::Range;

use unicode_width::UnicodeWidthStr;

use crate::error::{Error, ErrorKind};
use crate::place::Excerpt;
use crate::printable::printable;

const REPORT_IT: &str =
    "this is a fault in thence; please report it, with the command and the column types";

/// A part of an explanation that a terminal may colour.
#[derive(Clone, Copy)]
pub enum Highlight {
    /// The arrow before the place, and the bar beside the query.
    Gutter,
    /// The marks under the faulty span.
    Underline,
    /// The word before the cure.
    Label,
}

impl Error {
    /// Returns the message, the place and the cure, on several lines of plain text.
    pub fn explanation(&self) -> String {
        self.highlighted_explanation(|_, text| text.to_owned())
    }

    pub fn highlighted_explanation(&self, paint: impl Fn(Highlight, &str) -> String) -> String {
        let mut lines = vec![printable(&self.message)];
        let place = self.place.to_string();
        if !place.is_empty() {
            lines.push(format!("  {} {}", paint(Highlight::Gutter, "-->"), printable(&place)));
        }
        if let Some(excerpt) = &self.place.excerpt {
            let bar = paint(Highlight::Gutter, "|");
            let Snippet { text, indent, width } = Snippet::of(excerpt);
            let marks = paint(Highlight::Underline, &"^".repeat(width.max(1)));
            lines.push(format!("   {bar} {text}"));
            lines.push(format!("   {bar} {}{marks}", " ".repeat(indent)));
        }
        let is_internal = self.kind == ErrorKind::Internal;
        if let Some(help) = self.help.as_deref().or(is_internal.then_some(REPORT_IT)) {
            let help: Vec<String> = help.lines().map(printable).collect();
            lines.push(format!("{}: {}", paint(Highlight::Label, "help"), help.join("\n      ")));
        }
        lines.join("\n")
    }
}

/// A line of a query as it is shown. A long line is cut to the part near the faulty span.
struct Snippet {
    text: String,
    /// The terminal columns before the span.
    indent: usize,
    /// The terminal columns that the span takes.
    width: usize,
}

impl Snippet {
    fn of(Excerpt { characters, text, .. }: &Excerpt) -> Self {
        let text: Vec<char> = text.replace('\t', " ").chars().collect();
        let start = (characters.start - 1).min(text.len());
        let from = start.saturating_sub(60);
        let to = text.len().min(start + 80);
        let shown = |range: Range<usize>| printable(&String::from_iter(&text[range]));
        Self {
            text: shown(from..to),
            indent: shown(from..start).width(),
            width: shown(start..(characters.end - 1).clamp(start, to)).width(),
        }
    }
}
