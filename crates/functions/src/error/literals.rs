//! Spells the literals in DataFusion's text of an expression as SQL.

use std::sync::LazyLock;

use arrow::array::AsArray;
use datafusion_common::ScalarValue;
use regex::{Captures, Regex};
use thence_files::output::to_text;

static LITERAL: LazyLock<Regex> = LazyLock::new(|| {
    let forms = [
        r"(?:(?:U?Int|Float)\d\d?|Boolean)\((?<number>[^()]*)\)",
        r#"(?:\w*Utf8\w*|Date32)\("(?<text>(?s:.*?))"\)"#,
        r"Decimal\d+\((?<decimal>-?[\d.]+),\d+,-?\d+\)",
        r#"Timestamp(?<unit>\w+)\((?<ticks>-?\d+), (?:None|Some\("(?<zone>[^"]*)"\))\)"#,
        r#"IntervalMonthDayNano\("\w+ \{ months: (?<months>-?\d+), days: (?<days>-?\d+), nanoseconds: (?<nanoseconds>-?\d+) \}"\)"#,
        "(?<prefix>rhai_)",
    ];
    Regex::new(&format!(r"\b(?:{})", forms.join("|"))).expect("the pattern is valid")
});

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
    } else if group("prefix").is_some() {
        Some(String::new())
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
    let texts = to_text(&scalar(Some(ticks), zone.map(Into::into)).to_array().ok()?).ok()?;
    Some(format!("{keyword} '{}'", texts.as_string::<i32>().iter().next()??))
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
