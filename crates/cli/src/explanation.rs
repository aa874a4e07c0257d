//! An error as text: what, where, and what to do next.

use console::{Style, measure_text_width};
use thence_error::{Error, ErrorKind, Excerpt, printable};

/// Renders an error. With `colours`, the text is coloured if standard error can show that.
pub fn explanation(error: &Error, colours: bool) -> String {
    let paint = |style: Style, text: &str| {
        if colours { style.for_stderr().apply_to(text).to_string() } else { text.to_owned() }
    };
    let mut lines = vec![printable(&error.message)];
    let place = error.place.to_string();
    if !place.is_empty() {
        lines.push(format!("  {} {}", paint(Style::new().blue(), "-->"), printable(&place)));
    }
    if let Some(excerpt) = &error.place.excerpt {
        let bar = paint(Style::new().blue(), "|");
        let (text, before, width) = shown(excerpt);
        let marks = paint(Style::new().red(), &"^".repeat(width.max(1)));
        lines.extend([
            format!("   {bar} {text}"),
            format!("   {bar} {}{marks}", " ".repeat(before)),
        ]);
    }
    let bug = "this is a fault in thence; please report it, with the command and the column types";
    if let Some(help) = error.help.as_deref().or((error.kind == ErrorKind::Internal).then_some(bug))
    {
        let help: Vec<String> = help.lines().map(printable).collect();
        lines.push(format!(
            "{}: {}",
            paint(Style::new().cyan().bold(), "help"),
            help.join("\n      ")
        ));
    }
    lines.join("\n")
}

/// Returns the line of the query to show, then the offset and the width of the marked span in it,
/// in terminal columns. A long line is cut to the part near the span.
fn shown(Excerpt { characters, text, .. }: &Excerpt) -> (String, usize, usize) {
    let text: Vec<char> = text.replace('\t', " ").chars().collect();
    let start = (characters.start - 1).min(text.len());
    let from = start.saturating_sub(60);
    let to = text.len().min(start + 80);
    let shown = |range: std::ops::Range<usize>| printable(&String::from_iter(&text[range]));
    let width = measure_text_width(&shown(start..(characters.end - 1).clamp(start, to)));
    (shown(from..to), measure_text_width(&shown(from..start)), width)
}
