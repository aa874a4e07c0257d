//! The one place that classifies and rewords the errors of DataFusion and Arrow.
//!
//! The variant decides wherever it can. DataFusion's planner has one variant for nearly everything,
//! so its fixed phrases are read here, outside any literal. Errors from running a query may quote
//! the data, so their text is kept as it is, unless it is about a type.

use std::sync::LazyLock;

use arrow::error::ArrowError;
use datafusion_common::{DataFusionError, SchemaError};
use regex::Regex;
use thence_error::{Error, ErrorCode, query_error};

use super::literals::tidy;
use super::phrases::in_our_words;
use super::type_names::respell_types;

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

pub(super) fn translate(error: &DataFusionError) -> Error {
    use DataFusionError as Theirs;
    match error {
        Theirs::Context(_, inner) | Theirs::Diagnostic(_, inner) => translate(inner),
        Theirs::Shared(inner) => translate(inner),
        Theirs::Collection(all) if !all.is_empty() => translate(&all[0]),
        Theirs::External(cause) => match cause.downcast_ref::<Error>() {
            Some(ours) => ours.clone(),
            None => query_error(on_one_line(&cause.to_string())),
        },
        Theirs::ArrowError(cause, _) => of_arrow(cause),
        Theirs::Execution(text) if !text.contains(COERCION_FAILED) => of_execution(text),
        Theirs::NotImplemented(what) => unsupported(what),
        Theirs::SQL(..) => query_error(on_one_line(&error.message())).coded(ErrorCode::Syntax),
        Theirs::SchemaError(cause, _) => reworded(&error.message()).coded(match **cause {
            SchemaError::FieldNotFound { .. } => ErrorCode::UndefinedColumn,
            _ => ErrorCode::AmbiguousColumn,
        }),
        other => of_planning(&other.message()),
    }
}

fn of_arrow(error: &ArrowError) -> Error {
    match error {
        ArrowError::DivideByZero => query_error("division by zero")
            .coded(ErrorCode::DivisionByZero)
            .help("divide by nullif(x, 0) to get a null"),
        ArrowError::ArithmeticOverflow(_) => {
            query_error("overflow: the result is too large for its type")
                .coded(ErrorCode::NumericOverflow)
                .help("cast an operand to DOUBLE or DECIMAL(38, 0) first")
        }
        ArrowError::OffsetOverflowError(_) => Error::column_too_large(),
        ArrowError::CastError(what) | ArrowError::ParseError(what) => {
            of_running(what).coded(ErrorCode::InvalidValue)
        }
        ArrowError::ComputeError(what) => of_execution(what),
        ArrowError::InvalidArgumentError(what) | ArrowError::NotYetImplemented(what) => {
            of_running(what)
        }
        other => query_error(on_one_line(&other.to_string())),
    }
}

fn of_execution(text: &str) -> Error {
    // A value comes only after a quote, a bracket or a colon.
    static OVERFLOW: LazyLock<Regex> = LazyLock::new(|| pattern(r"^[\w ]*\b[Oo]verflow"));
    of_running(text).coded(OVERFLOW.is_match(text).then_some(ErrorCode::NumericOverflow))
}

fn of_running(text: &str) -> Error {
    static OF_TYPES: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"\b(?:[Tt]ypes?|[Cc]ast\w*|operation|expect\w*|[Uu]nsupported|store in a|did not compile)\b",
        )
    });
    let message = on_one_line(text.strip_prefix("Execution error: ").unwrap_or(text));
    if OF_TYPES.is_match(text) { in_sql_terms(&message) } else { query_error(message) }
}

fn in_sql_terms(message: &str) -> Error {
    let message = respell_types(message);
    in_our_words(&message).unwrap_or_else(|| query_error(message))
}

fn unsupported(what: &str) -> Error {
    if let Some(term) = what.strip_prefix("Physical plan does not support logical expression ") {
        // The rest is a dump of the expression, which begins with its variant.
        let variant = term.split(|letter: char| !letter.is_alphanumeric()).next();
        let (subject, cure) = match variant.unwrap_or_default() {
            "OuterReferenceColumn" => ("a column of an outer query", "write it as a join"),
            "ScalarSubquery" | "InSubquery" | "Exists" | "SetComparison" => {
                ("a subquery", "write it as a join")
            }
            "AggregateFunction" => ("an aggregate", "compute it in a subquery first"),
            "WindowFunction" => ("a window function", "compute it in a subquery first"),
            _ => ("an expression of this kind", "compute it in a subquery first"),
        };
        return query_error(format!("this is not supported: {subject} in this place")).help(cure);
    }
    let error = reworded(what);
    Error { message: format!("this is not supported: {}", error.message).into(), ..error }
        .coded(what.starts_with("Unsupported SQL type").then_some(ErrorCode::UndefinedObject))
}

const COERCION_FAILED: &str = "user-defined coercion failed with";

fn of_planning(text: &str) -> Error {
    static TEXT_LITERAL: LazyLock<Regex> = LazyLock::new(|| pattern(r#"(?s)Utf8\w*\(".*?"\)"#));
    let phrases = TEXT_LITERAL.replace_all(text, "");
    if phrases.contains("Fail to find the coerced type") {
        return query_error("these values have no type in common")
            .coded(ErrorCode::DatatypeMismatch)
            .help("cast them to one");
    }
    let codes = [
        ("must appear in the GROUP BY", ErrorCode::Grouping),
        (COERCION_FAILED, ErrorCode::UndefinedFunction),
        ("No function matches", ErrorCode::UndefinedFunction),
        ("failed to match any signature", ErrorCode::UndefinedFunction),
    ];
    let found = codes.into_iter().find(|(phrase, _)| phrases.contains(phrase));
    reworded(text).coded(found.map(|(_, code)| code))
}

/// Rewrites a planner's message, without its prefixes, its list of signatures or its request for a
/// bug report.
fn reworded(text: &str) -> Error {
    static NOISE: LazyLock<Regex> = LazyLock::new(|| {
        let kinds = format!(
            r"(?:Error during planning|(?:Execution|Internal|External|Invalid argument|Cast|Parser) error|Function '[^']+' {COERCION_FAILED}): "
        );
        let tails = r"\.?\s*(?:No function matches|This issue was likely).*";
        pattern(&format!(r#"(?s)(?<literal>Utf8\w*\(".*?"\))|{kinds}|{tails}"#))
    });
    in_sql_terms(&tidy(&on_one_line(&NOISE.replace_all(text, "$literal"))))
}

fn on_one_line(text: &str) -> String {
    text.lines().map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>().join(" ")
}
