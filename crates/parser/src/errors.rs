//! Locates errors in a query's text, and words their advice for someone who writes SQL.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use sqlparser::tokenizer::Span;
use thence_error::{Error, Excerpt};

/// Gives an error a location in the query's text.
pub trait Point {
    /// Points the error at `span`, unless code closer to the fault has located it already.
    fn point(self, span: Span) -> Self;
}

impl Point for Error {
    fn point(mut self, Span { start, end }: Span) -> Self {
        if start.line > 0 && self.place.excerpt.is_none() && self.place.file.is_none() {
            let end = if end.line == start.line { end.column as usize } else { usize::MAX };
            let characters = start.column as usize..end;
            self.place.excerpt =
                Some(Excerpt { line: start.line, characters, text: String::new() });
        }
        self
    }
}

impl<T> Point for Result<T, Error> {
    fn point(self, span: Span) -> Self {
        self.map_err(|error| error.point(span))
    }
}

/// Rewrites a reader's advice, with the flags of `thence join` spelled as arguments of `read_csv`.
pub fn in_sql_words(advice: &str) -> String {
    static FLAG: LazyLock<Regex> = LazyLock::new(|| {
        let flags = "separator|encoding|skip-rows|pad-rows|sheet|decimal|date-order|text|select";
        let epoch = r"--epoch s\|ms\|us\|ns\|excel";
        let quoted = r#""(?:[^"\\]|\\.)*""#;
        Regex::new(&format!(r"{quoted}|--({flags})(?: (?:right=)?(dmy|mdy|point|comma))?|{epoch}"))
            .expect("the pattern is valid")
    });
    let respell = |found: &Captures| {
        let name = found.get(1).map_or(String::new(), |name| name.as_str().replace('-', "_"));
        match (name.as_str(), found.get(2)) {
            // What is in quotes is the user's.
            _ if found[0].starts_with('"') => found[0].to_owned(),
            ("", _) => "from_epoch_seconds or its kin".to_owned(),
            ("select", _) => "EXCLUDE".to_owned(),
            ("pad_rows", _) => "read_csv(…, pad_rows => true)".to_owned(),
            (name, Some(value)) => format!("read_csv(…, {name} => '{}')", value.as_str()),
            (name, None) => format!("read_csv(…, {name} => …)"),
        }
    };
    if advice.contains("--") {
        FLAG.replace_all(advice, respell).into_owned()
    } else {
        advice.to_owned()
    }
}

/// Suggests the name that is most like `wanted`, if any is close enough.
pub fn did_you_mean<'a>(wanted: &str, names: impl Iterator<Item = &'a str>) -> Option<String> {
    let likeness = |name: &'a str| (strsim::jaro_winkler(&name.to_lowercase(), wanted), name);
    let nearest = names.map(likeness).max_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(a.1)))?;
    (nearest.0 > 0.8).then(|| format!("did you mean {}?", nearest.1))
}
