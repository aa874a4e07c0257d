//! Errors between DataFusion and thence, and their place in the query.

use std::sync::LazyLock;

use arrow::error::ArrowError;
use datafusion_common::DataFusionError;
use regex::{Captures, Regex};
use sqlparser::tokenizer::Span;
use thence_files::{Error, ErrorKind, Excerpt};

pub fn query_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Query, message)
}

pub fn several_rows() -> Error {
    query_error("a subquery that stands for a value has more than one row")
        .help("aggregate it, or add LIMIT 1")
}

pub trait Point {
    /// Points at a place in the query, unless code closer to the fault has.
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

/// One of our errors, on its way through DataFusion.
pub fn external(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

/// `?` for DataFusion's results.
pub trait MapDataFusionError<T> {
    fn map_df_err(self) -> Result<T, Error>;
}

impl<T, E: Into<DataFusionError>> MapDataFusionError<T> for Result<T, E> {
    fn map_df_err(self) -> Result<T, Error> {
        self.map_err(|error| translate(&error.into()))
    }
}

fn translate(error: &DataFusionError) -> Error {
    use DataFusionError as Theirs;
    let message = match error {
        Theirs::Context(_, inner) | Theirs::Diagnostic(_, inner) => return translate(inner),
        Theirs::Shared(inner) => return translate(inner),
        Theirs::Collection(all) if !all.is_empty() => return translate(&all[0]),
        Theirs::External(cause) => match cause.downcast_ref::<Error>() {
            Some(ours) => return ours.clone(),
            None => cause.to_string(),
        },
        Theirs::ArrowError(cause, _) => match &**cause {
            ArrowError::DivideByZero => {
                return query_error("division by zero")
                    .help("divide by nullif(x, 0) to get a null");
            }
            ArrowError::ArithmeticOverflow(_) => {
                return query_error("overflow: the result is too large for its type")
                    .help("cast an operand to DOUBLE or DECIMAL(38, 0) first");
            }
            ArrowError::CastError(what) | ArrowError::ComputeError(what) => what.clone(),
            other => other.to_string(),
        },
        Theirs::NotImplemented(what) => format!("this is not supported: {what}"),
        other => other.message().into_owned(),
    };
    if let Some((name, rest)) = message.split_once(" failed to match any signature")
        && let Some((given, _)) =
            rest.split_once("but received ").and_then(|(_, rest)| rest.split_once(" (DataType"))
    {
        let name = name.rsplit(' ').next().unwrap_or_default().trim_matches('\'');
        return query_error(format!("{name} does not take an argument of type {given}"))
            .help("cast it");
    } else if message.contains("Fail to find the coerced type") {
        return query_error("these values have no type in common").help("cast them to one");
    }
    // What follows is a list of signatures, or a request for a bug report.
    static NOISE: LazyLock<Regex> = LazyLock::new(|| {
        let kinds = r"(Error during planning|(Execution|Internal|External) error|Function \S+ user-defined coercion failed with): ";
        Regex::new(&format!(r"(?s){kinds}|\.?\s*(No function matches|This issue was likely).*"))
            .expect("the pattern is valid")
    });
    query_error(NOISE.replace_all(&message, "").split_whitespace().collect::<Vec<_>>().join(" "))
}

/// A reader's advice, with the flags of `thence join` spelled as arguments of `read_csv`.
pub fn in_sql_words(advice: &str) -> String {
    static FLAG: LazyLock<Regex> = LazyLock::new(|| {
        let flags = "separator|encoding|skip-rows|pad-rows|sheet|decimal|date-order|text|select";
        let epoch = r"--epoch s\|ms\|us\|ns\|excel";
        Regex::new(&format!(r"--({flags})(?: (?:right=)?(dmy|mdy|point|comma))?|{epoch}"))
            .expect("the pattern is valid")
    });
    let respell = |found: &Captures| {
        let name = found.get(1).map_or(String::new(), |name| name.as_str().replace('-', "_"));
        match (name.as_str(), found.get(2)) {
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

/// DataFusion's text of an expression, with its literals as a user writes them.
pub fn tidy(text: &str) -> String {
    static LITERAL: LazyLock<Regex> = LazyLock::new(|| {
        let number = r"(?:U?Int|Float)\d\d?|Boolean";
        Regex::new(&format!(
            r#"\b(?:(?:{number})\(([^()]*)\)|(?:\w*Utf8\w*|Date32)\("(.*?)"\))|\brhai_"#
        ))
        .expect("the pattern is valid")
    });
    let respell = |found: &Captures| match (found.get(1), found.get(2)) {
        (_, Some(text)) => format!("'{}'", text.as_str()),
        (number, _) => number.map_or("", |number| number.as_str()).to_owned(),
    };
    LITERAL.replace_all(text, respell).into_owned()
}

/// The name that is most like `wanted`, as a question.
pub fn did_you_mean<'a>(wanted: &str, names: impl Iterator<Item = &'a str>) -> Option<String> {
    let likeness = |name: &'a str| (strsim::jaro_winkler(&name.to_lowercase(), wanted), name);
    let nearest = names.map(likeness).max_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(a.1)))?;
    (nearest.0 > 0.8).then(|| format!("did you mean {}?", nearest.1))
}
