//! Converts errors between DataFusion and thence, and locates them in the query's text.

mod literals;
mod translation;

use std::sync::LazyLock;

use datafusion_common::DataFusionError;
use regex::{Captures, Regex};
use sqlparser::tokenizer::Span;
use thence_files::{Error, ErrorCode, ErrorKind, Excerpt};

pub use self::literals::tidy;
use self::translation::translate;

pub fn query_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Query, message)
}

pub fn several_rows() -> Error {
    query_error("a subquery that stands for a value has more than one row")
        .coded(ErrorCode::CardinalityViolation)
        .help("aggregate it, or add LIMIT 1")
}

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

/// Wraps one of our errors, so that it passes through DataFusion unchanged.
pub fn external(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

/// Converts the error in one of DataFusion's results to ours, so that `?` can be used on it.
pub trait MapDataFusionError<T> {
    fn map_df_err(self) -> Result<T, Error>;
}

impl<T, E: Into<DataFusionError>> MapDataFusionError<T> for Result<T, E> {
    fn map_df_err(self) -> Result<T, Error> {
        self.map_err(|error| translate(&error.into()))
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
