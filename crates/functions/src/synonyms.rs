//! Functions that are only another way to write an expression.

use thence_parser::{Macro, terms};

/// A synonym's name, parameters and body. A synonym with the name of a real function replaces it
/// only for that number of arguments.
type Synonym = (&'static str, &'static str, &'static str);

const ARG_MAX: &str =
    "first_value(x ORDER BY by DESC) FILTER (WHERE x IS NOT NULL AND by IS NOT NULL)";
const ARG_MIN: &str = "first_value(x ORDER BY by) FILTER (WHERE x IS NOT NULL AND by IS NOT NULL)";

const QUANTILE_DISC: &str = "list_sort(array_agg(x))[CASE WHEN share BETWEEN 0 AND 1 THEN \
    greatest(1, count(x) - CAST(floor(round(count(x) - count(x) * share, 9)) AS BIGINT)) END]";

const AGGREGATES: &[Synonym] = &[
    ("approx_count_distinct", "x", "count(DISTINCT x)"),
    ("arg_max", "x by", ARG_MAX),
    ("arg_min", "x by", ARG_MIN),
    ("count", "", "count(*)"),
    ("count_if", "x", "sum(CAST(CAST(x AS BOOLEAN) AS BIGINT))"),
    ("countif", "x", "count_if(x)"),
    ("favg", "x", "avg(CAST(x AS DOUBLE))"),
    ("first", "x", "first_value(x)"),
    ("fsum", "x", "sum(CAST(x AS DOUBLE))"),
    ("geomean", "x", "exp(avg(ln(x)))"),
    ("group_concat", "x", "string_agg(x, ',')"),
    ("last", "x", "last_value(x)"),
    ("list", "x", "array_agg(x)"),
    ("mad", "x", "list_mad(array_agg(CAST(x AS DOUBLE)))"),
    ("max", "x k", "max_k(x, k)"),
    ("max_by", "x by", ARG_MAX),
    ("min", "x k", "min_k(x, k)"),
    ("min_by", "x by", ARG_MIN),
    ("quantile", "x share", QUANTILE_DISC),
    ("quantile_disc", "x share", QUANTILE_DISC),
    ("sem", "x", "stddev_pop(x) / sqrt(count(x))"),
    ("string_agg", "x", "string_agg(x, ',')"),
    ("variance", "x", "var_samp(x)"),
    (
        "weighted_avg",
        "x weight",
        "sum(x * weight) / sum(CASE WHEN x IS NOT NULL THEN weight ELSE 0 END)",
    ),
];

const SCALARS: &[Synonym] = &[
    ("century", "t", "CAST(date_part('century', t) AS BIGINT)"),
    ("date_add", "t span", "t + span"),
    ("datediff", "part a b", "date_diff(part, a, b)"),
    ("day", "t", "CAST(date_part('day', t) AS BIGINT)"),
    ("dayofmonth", "t", "day(t)"),
    ("dayname", "t", "strftime(t, '%A')"),
    ("dayofweek", "t", "CAST(date_part('dow', t) AS BIGINT)"),
    ("dayofyear", "t", "CAST(date_part('doy', t) AS BIGINT)"),
    ("decade", "t", "CAST(date_part('decade', t) AS BIGINT)"),
    ("epoch", "t", "date_part('epoch', t)"),
    ("epoch_ns", "t", "to_epoch_nanos(t)"),
    ("epoch_us", "t", "to_epoch_micros(t)"),
    ("hour", "t", "CAST(date_part('hour', t) AS BIGINT)"),
    ("if", "test a b", "CASE WHEN test THEN a ELSE b END"),
    ("ifnull", "a b", "coalesce(a, b)"),
    ("isfinite", "x", "abs(CAST(x AS DOUBLE)) < CAST('inf' AS DOUBLE)"),
    ("isinf", "x", "abs(CAST(x AS DOUBLE)) = CAST('inf' AS DOUBLE)"),
    ("isodow", "t", "CAST(date_part('isodow', t) AS BIGINT)"),
    ("isoyear", "t", "CAST(date_part('isoyear', t) AS BIGINT)"),
    ("lcase", "text", "lower(text)"),
    ("list_min", "items", "array_min(items)"),
    ("make_timestamp", "micros", "from_epoch_micros(micros)"),
    (
        "make_timestamp",
        "y m d h mi s",
        "make_date(y, m, d) + make_time(h, mi, CAST(floor(s) AS BIGINT)) \
         + INTERVAL (CAST(round((s - floor(s)) * 1000000) AS BIGINT)) MICROSECOND",
    ),
    ("monthname", "t", "strftime(t, '%B')"),
    ("minute", "t", "CAST(date_part('minute', t) AS BIGINT)"),
    ("mod", "a b", "a % b"),
    ("month", "t", "CAST(date_part('month', t) AS BIGINT)"),
    ("nvl", "a b", "coalesce(a, b)"),
    ("nvl2", "test a b", "CASE WHEN test IS NULL THEN b ELSE a END"),
    ("quarter", "t", "CAST(date_part('quarter', t) AS BIGINT)"),
    ("regexp_extract", "text pattern", "regexp_extract(text, pattern, 0)"),
    ("regexp_matches", "text pattern", "regexp_like(text, pattern)"),
    ("second", "t", "CAST(date_part('second', t) AS BIGINT)"),
    ("sign", "x", "CAST(nanvl(signum(x), 0) AS TINYINT)"),
    ("split", "text separator", "string_to_array(text, separator)"),
    ("string_split", "text separator", "string_to_array(text, separator)"),
    ("to_days", "n", "INTERVAL (n) DAY"),
    ("to_hours", "n", "INTERVAL (n) HOUR"),
    ("to_minutes", "n", "INTERVAL (n) MINUTE"),
    ("to_months", "n", "INTERVAL (n) MONTH"),
    ("to_seconds", "n", "INTERVAL (n) SECOND"),
    ("to_weeks", "n", "INTERVAL (n) WEEK"),
    ("to_years", "n", "INTERVAL (n) YEAR"),
    ("ucase", "text", "upper(text)"),
    ("weekday", "t", "dayofweek(t)"),
    ("weekofyear", "t", "week(t)"),
    ("week", "t", "CAST(date_part('week', t) AS BIGINT)"),
    ("year", "t", "CAST(date_part('year', t) AS BIGINT)"),
];

/// Returns the macro called `name` that takes this many `arguments`. If there is none, and the name
/// `is_only_synonym`, returns any by that name.
pub fn find(name: &str, arguments: usize, is_only_synonym: bool) -> Option<Macro> {
    let named = || AGGREGATES.iter().chain(SCALARS).filter(|(synonym, ..)| *synonym == name);
    let fitting =
        named().find(|(_, parameters, _)| parameters.split_whitespace().count() == arguments);
    let (_, parameters, body) = fitting.or(named().next_back().filter(|_| is_only_synonym))?;
    Some(Macro {
        parameters: parameters.split_whitespace().map(str::to_owned).collect(),
        body: terms::expr(body),
    })
}

pub fn names() -> impl Iterator<Item = &'static str> {
    AGGREGATES.iter().chain(SCALARS).map(|(name, ..)| *name)
}

pub fn is_aggregate(name: &str) -> bool {
    AGGREGATES.iter().any(|(synonym, ..)| *synonym == name)
}
