//! Our words for the messages of DataFusion that speak of its own workings.

use std::sync::LazyLock;

use regex::Regex;
use thence_error::{Error, query_error};

/// One kind of message, whose types have their SQL names already.
struct Phrase {
    theirs: &'static str,
    /// The whole of the new message, in which `$1` is the first group of `theirs`.
    ours: &'static str,
    help: Option<&'static str>,
}

const fn phrase(theirs: &'static str, ours: &'static str, help: Option<&'static str>) -> Phrase {
    Phrase { theirs, ours, help }
}

const CAST_IT: Option<&str> = Some("cast it");
const CAST_THEM: Option<&str> = Some("cast them to one");
const IN_STEPS: Option<&str> = Some("compute it in a subquery first");

/// The first that matches is used.
#[rustfmt::skip]
const PHRASES: &[Phrase] = &[
    // Calls.
    phrase(r"[Ff]unction '([^']+)' requires .+?, but received (.+?) \(DataType", "$1 does not take an argument of type $2", CAST_IT),
    phrase(r"[Ff]unction '([^']+)' expect\w+ .*?received (\d+)", "$1 does not take $2 argument(s)", None),
    phrase(r"^(?:Function )?'([^']+)' does not support zero arguments", "$1 does not take 0 argument(s)", None),
    phrase(r"Failed to coerce arguments to satisfy a call to '([^']+)' function: coercion from (.*?) to the signature", "$1 does not take ($2)", None),
    phrase(r"^(?:The )?[Ff]unction '([^']+)' (?:failed to match any|expect)", "$1 does not take these arguments", None),
    phrase(r"^Substring without for/from", "substr takes text, a start and perhaps a length", None),
    phrase(r"^Cannot access field .*?: type (.+) is not Struct", "$1 has no fields", None),
    phrase(r"^Aggregate function calls cannot be nested", "an aggregate cannot be inside another", IN_STEPS),
    phrase(r"^Aggregate function calls cannot contain window", "a window function cannot be inside an aggregate", IN_STEPS),
    phrase(r"^Window function calls cannot be nested", "a window function cannot be inside another", IN_STEPS),
    phrase(r"^Aggregate schema has wrong number", "this GROUP BY has a key that cannot be grouped by", IN_STEPS),
    phrase(r"^FILTER clause can only be used with aggregate window", "only an aggregate takes a FILTER", None),
    phrase(r"^No functions registered with this context", "this function needs OVER (…)", None),
    phrase(r"^(?:\[return_type\] )?(\w+) not supported for (\w+)$", "$1 does not take an argument of type $2", CAST_IT),
    phrase(r"^\w+Accumulator\b.*? for \(?(.+?)(?: -->.*)?$", "this aggregate of $1", CAST_IT),
    phrase(r"^Regular expression did not compile: .*error: (.+?) ~~", "the regular expression is wrong: $1", None),
    // Operators.
    phrase(r"^Invalid arithmetic operation: !(.+)", "cannot negate $1", None),
    phrase(r"^Invalid (?:\w+ )+operation: (.+)", "cannot compute $1", None),
    phrase(r"^Cannot coerce arithmetic expression (.+) to valid types", "cannot compute $1", None),
    phrase(r"^Cannot (?:get result|infer common \w+) type for .*?operation ([^:]+)", "cannot compute $1", None),
    phrase(r"^There isn't a common type to coerce (.+) in (.+) expression", "$2 takes text, not $1", None),
    phrase(r"^expr type (.+) can't cast to (.+) in (?:InSubquery|SetComparison)", "$1 cannot be compared with $2", None),
    phrase(r"^Cannot create filter with non-boolean predicate .* returning (.+)", "a condition must be BOOLEAN, not $1", None),
    // Values that must have one type.
    phrase(r"^Failed to coerce \w+ \((.*)\) and \w+ \((.*)\) to common", "$1 and $2 have no type in common", CAST_THEM),
    phrase(r"^Failed to coerce \w+ \((.*)\) to common", "these values have no type in common: $1", CAST_THEM),
    phrase(r"^Failed to coerce types (.+) in BETWEEN", "$1 have no type in common", CAST_THEM),
    phrase(r"^Failed to unify argument types of \w+: \[(.*)\]", "these values have no type in common: $1", CAST_THEM),
    // What is not supported.
    phrase(r"^Unsupported ast node in sqltorel", "an expression of this kind", None),
    phrase(r"^Dot access not supported", "a dot after a value that has no fields", None),
    phrase(r"^Unnest should be rewritten", "unnest in this place", IN_STEPS),
    phrase(r"^physical plan is not yet implemented for GROUPING", "grouping in this place", None),
    phrase(r"^\w+ operator '\w+' is not supported", "this operator", None),
    phrase(r"^Unsupported Interval Expression", "an INTERVAL of this form", Some("write its units out, as in INTERVAL '1 day 2 hours'")),
    phrase(r"^Invalid HexStringLiteral (.*)", "$1 is not hexadecimal", None),
    phrase(r"^Unsupported Value '", "a literal of this kind is not supported", None),
    // Any other message that ends in the dump of a Rust value.
    phrase(r#"^([^'"]*?)[:,]? (?:\w+\()*\[?[A-Z]\w+ \{ \w+: "#, "$1", None),
];

/// Returns the error for a message of DataFusion's, in our words if we have some.
pub(super) fn in_our_words(message: &str) -> Option<Error> {
    static PATTERNS: LazyLock<Vec<Regex>> = LazyLock::new(|| {
        PHRASES.iter().map(|phrase| Regex::new(phrase.theirs).expect("it is valid")).collect()
    });
    PHRASES.iter().zip(&*PATTERNS).find_map(|(phrase, pattern)| {
        let mut ours = String::new();
        pattern.captures(message)?.expand(phrase.ours, &mut ours);
        Some(phrase.help.into_iter().fold(query_error(ours), Error::help))
    })
}
