//! Spells the literals, and the names that the planner has made up, in DataFusion's text of an expression as SQL.

use std::sync::LazyLock;

use arrow::array::AsArray;
use datafusion_common::ScalarValue;
use regex::{Captures, Regex};
use thence_files::output::to_text;

static LITERAL: LazyLock<Regex> = LazyLock::new(|| {
    let forms = [
        r#"(?<null>(?:\w*(?:Utf8|Binary)\w*|Timestamp\w+|Decimal\d+)\((?:NULL|None)(?:,[^()]*(?:\([^()]*\))?)?\)|(?:Date\d\d|Time\d\d\w+|Duration\w+|Interval\w+)\("NULL"\)|(?:Large|FixedSize)?List\((?:NULL)?\))"#,
        r"(?:(?:U?Int|Float)\d\d?|Boolean)\((?<number>[^()]*)\)",
        r#"(?:\w*Utf8\w*|Date32)\("(?<text>(?s:.*?))"\)"#,
        r"Decimal\d+\((?<decimal>-?[\d.]+),\d+,-?\d+\)",
        r#"Timestamp(?<unit>\w+)\((?<ticks>-?\d+), (?:None|Some\("(?<zone>[^"]*)"\))\)"#,
        r#"IntervalMonthDayNano\("\w+ \{ months: (?<months>-?\d+), days: (?<days>-?\d+), nanoseconds: (?<nanoseconds>-?\d+) \}"\)"#,
        r#"(?<clock>Time\d\d|Duration)(?<clock_unit>\w+)\("(?<clock_ticks>-?\d+)"\)"#,
        r#"(?:Large|FixedSize)?Binary(?:View)?\((?:\d+, )?"(?<bytes>[\d,]*)"\)"#,
        r"(?:(?:Large|FixedSize)?List|Map)\((?<list>\[(?s:.*?)\])\)",
        r"Struct\((?<record>\{(?s:.*?)\})\)",
        r"__(?:scalar|correlated)_sq_(?<subquery>\d+)",
        r"(?<unnest>__unnest_placeholder)",
        r"(?<hidden>rhai_|__common_expr_\d+)",
        r"(?<mark>(?:identity|summable)\()",
    ];
    Regex::new(&format!(r"(?<step>__step_\d+)|\b(?:{})", forms.join("|")))
        .expect("the pattern is valid")
});

/// The groups of [`LITERAL`] that always become the same word.
const WORDS: [(&str, &str); 5] =
    [("null", "NULL"), ("unnest", "unnest"), ("hidden", ""), ("step", ""), ("mark", "(")];

const DAY: i64 = 86_400_000_000_000;

/// Rewrites DataFusion's text of an expression, with its literals as a user writes them.
///
/// Apply it once, and never to a whole message: a user's value may look like such a literal.
pub fn tidy(text: &str) -> String {
    let respell = |found: &Captures| spelled(found).unwrap_or_else(|| found[0].to_owned());
    LITERAL.replace_all(text, respell).into_owned()
}

fn spelled(found: &Captures) -> Option<String> {
    let group = |name: &str| found.name(name).map(|group| group.as_str());
    let integer = |name: &str| group(name)?.parse::<i64>().ok();
    if let Some(number) = group("number").or(group("decimal")) {
        Some(number.to_owned())
    } else if let Some(text) = group("text") {
        Some(format!("'{text}'"))
    } else if let Some(unit) = group("unit") {
        timestamp(unit, integer("ticks")?, group("zone"))
    } else if let Some(unit) = group("clock_unit") {
        let ticks = integer("clock_ticks")?.checked_mul(nanoseconds_in(unit)?)?;
        if group("clock") == Some("Duration") {
            return Some(interval(0, ticks / DAY, ticks % DAY));
        }
        Some(format!("TIME '{}'", as_text(ScalarValue::Time64Nanosecond(Some(ticks)))?))
    } else if let Some(bytes) = group("bytes") {
        let escaped = |byte: &str| Some(format!("\\x{:02X}", byte.parse::<u8>().ok()?));
        let bytes = bytes.split_terminator(',').map(escaped).collect::<Option<String>>()?;
        Some(format!("'{bytes}'::BLOB"))
    } else if let Some(nested) = group("list").or(group("record")) {
        Some(nested.to_owned())
    } else if let Some(number) = group("subquery") {
        Some(format!("subquery{number}"))
    } else if let Some((_, word)) = WORDS.into_iter().find(|(name, _)| group(name).is_some()) {
        Some(word.to_owned())
    } else {
        Some(interval(integer("months")?, integer("days")?, integer("nanoseconds")?))
    }
}

fn timestamp(unit: &str, ticks: i64, zone: Option<&str>) -> Option<String> {
    let keyword = if zone.is_some() { "TIMESTAMPTZ" } else { "TIMESTAMP" };
    let scalar = match unit {
        "Second" => ScalarValue::TimestampSecond,
        "Millisecond" => ScalarValue::TimestampMillisecond,
        "Microsecond" => ScalarValue::TimestampMicrosecond,
        "Nanosecond" => ScalarValue::TimestampNanosecond,
        _ => return None,
    };
    Some(format!("{keyword} '{}'", as_text(scalar(Some(ticks), zone.map(Into::into)))?))
}

fn nanoseconds_in(unit: &str) -> Option<i64> {
    let units = ["Nanosecond", "Microsecond", "Millisecond", "Second"];
    Some(1000_i64.pow(units.iter().position(|known| *known == unit)? as u32))
}

fn as_text(value: ScalarValue) -> Option<String> {
    let texts = to_text(&value.to_array().ok()?).ok()?;
    Some(texts.as_string::<i32>().iter().next()??.to_owned())
}

fn interval(months: i64, days: i64, nanoseconds: i64) -> String {
    let seconds = nanoseconds / 1_000_000_000;
    let counts = [
        (months / 12, "year"),
        (months % 12, "month"),
        (days, "day"),
        (seconds / 3600, "hour"),
        (seconds / 60 % 60, "minute"),
        (seconds % 60, "second"),
        (nanoseconds / 1_000_000 % 1000, "millisecond"),
        (nanoseconds / 1000 % 1000, "microsecond"),
        (nanoseconds % 1000, "nanosecond"),
    ];
    let parts: Vec<String> = counts
        .into_iter()
        .filter(|(count, _)| *count != 0)
        .map(|(count, unit)| format!("{count} {unit}{}", if count.abs() == 1 { "" } else { "s" }))
        .collect();
    if parts.is_empty() {
        "INTERVAL '0 seconds'".to_owned()
    } else {
        format!("INTERVAL '{}'", parts.join(" "))
    }
}
