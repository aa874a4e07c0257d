//! Functions that are only another way to write an expression.

use thence_parser::{Macro, terms};

/// A synonym's name, parameters and body. A synonym with the name of a real function replaces it
/// only for that number of arguments.
type Synonym = (&'static str, &'static str, &'static str);

const ARG_MAX: &str =
    "first_value(x ORDER BY by DESC) FILTER (WHERE x IS NOT NULL AND by IS NOT NULL)";
const ARG_MIN: &str = "first_value(x ORDER BY by) FILTER (WHERE x IS NOT NULL AND by IS NOT NULL)";

const ARG_MAX_K: &str = "list_slice(array_agg(x ORDER BY by DESC) \
    FILTER (WHERE x IS NOT NULL AND by IS NOT NULL), 1, greatest(k, 0))";
const ARG_MIN_K: &str = "list_slice(array_agg(x ORDER BY by) \
    FILTER (WHERE x IS NOT NULL AND by IS NOT NULL), 1, greatest(k, 0))";

const AGGREGATES: &[Synonym] = &[
    ("approx_count_distinct", "x", "count(DISTINCT x)"),
    ("arbitrary", "x", "first_value(x)"),
    ("arg_max", "x by", ARG_MAX),
    ("arg_max", "x by k", ARG_MAX_K),
    ("arg_min", "x by", ARG_MIN),
    ("arg_min", "x by k", ARG_MIN_K),
    ("argmax", "x by", ARG_MAX),
    ("argmin", "x by", ARG_MIN),
    ("count", "", "count(*)"),
    ("count_if", "x", "sum(CAST(CAST(x AS BOOLEAN) AS BIGINT))"),
    ("countif", "x", "count_if(x)"),
    ("favg", "x", "avg(CAST(x AS DOUBLE))"),
    ("first", "x", "first_value(x)"),
    ("fsum", "x", "sum(CAST(x AS DOUBLE))"),
    ("geomean", "x", "exp(avg(ln(x)))"),
    ("geometric_mean", "x", "geomean(x)"),
    ("group_concat", "x", "string_agg(x, ',')"),
    ("group_concat", "x separator", "string_agg(x, separator)"),
    (
        "json_group_array",
        "x",
        "CAST('[' || string_agg(coalesce(to_json(x), 'null'), ',') || ']' AS JSON)",
    ),
    (
        "json_group_object",
        "key x",
        "CAST('{' || string_agg(substr(left(json_object(key, x), -1), 2), ',') || '}' AS JSON)",
    ),
    ("kahan_sum", "x", "fsum(x)"),
    ("last", "x", "last_value(x)"),
    ("list", "x", "array_agg(x)"),
    ("listagg", "x", "string_agg(x, ',')"),
    ("listagg", "x separator", "string_agg(x, separator)"),
    ("max", "x k", "max_k(x, k)"),
    ("max_by", "x by", ARG_MAX),
    ("max_by", "x by k", ARG_MAX_K),
    ("min", "x k", "min_k(x, k)"),
    ("min_by", "x by", ARG_MIN),
    ("min_by", "x by k", ARG_MIN_K),
    ("quantile", "x share", "quantile_disc(x, share)"),
    ("sem", "x", "stddev_pop(x) / sqrt(count(x))"),
    ("string_agg", "x", "string_agg(x, ',')"),
    ("sumkahan", "x", "fsum(x)"),
    ("variance", "x", "var_samp(x)"),
    ("wavg", "x weight", "weighted_avg(x, weight)"),
    (
        "weighted_avg",
        "x weight",
        "sum(x * weight) / sum(CASE WHEN x IS NOT NULL THEN weight ELSE 0 END)",
    ),
];

const SCALARS: &[Synonym] = &[
    ("array_to_json", "items", "to_json(items)"),
    ("ceiling", "x", "ceil(x)"),
    ("century", "t", "CAST(date_part('century', t) AS BIGINT)"),
    ("date_add", "t span", "t + span"),
    ("datediff", "part a b", "date_diff(part, a, b)"),
    ("day", "t", "CAST(date_part('day', t) AS BIGINT)"),
    ("dayname", "t", "strftime(t, '%A')"),
    ("dayofmonth", "t", "day(t)"),
    ("dayofweek", "t", "CAST(date_part('dow', t) AS BIGINT)"),
    ("dayofyear", "t", "CAST(date_part('doy', t) AS BIGINT)"),
    ("decade", "t", "CAST(date_part('decade', t) AS BIGINT)"),
    ("divide", "a b", "a // b"),
    ("epoch", "t", "date_part('epoch', t)"),
    ("epoch_ns", "t", "to_epoch_nanos(t)"),
    ("epoch_us", "t", "to_epoch_micros(t)"),
    ("even", "x", "CASE WHEN x < 0 THEN floor(x / 2) ELSE ceil(x / 2) END * 2"),
    ("fdiv", "a b", "floor(a / b)"),
    ("fmod", "a b", "a::DOUBLE % b + CASE WHEN a::DOUBLE % b * sign(b) < 0 THEN b ELSE 0 END"),
    ("hour", "t", "CAST(date_part('hour', t) AS BIGINT)"),
    ("if", "test a b", "CASE WHEN test THEN a ELSE b END"),
    ("ifnull", "a b", "coalesce(a, b)"),
    ("isfinite", "x", "abs(CAST(x AS DOUBLE)) < CAST('inf' AS DOUBLE)"),
    ("isinf", "x", "abs(CAST(x AS DOUBLE)) = CAST('inf' AS DOUBLE)"),
    ("isodow", "t", "CAST(date_part('isodow', t) AS BIGINT)"),
    ("isoyear", "t", "CAST(date_part('isoyear', t) AS BIGINT)"),
    ("json_quote", "x", "to_json(x)"),
    ("julian", "t", "epoch(CAST(t AS TIMESTAMP)) / 86400 + 2440588"),
    ("lcase", "text", "lower(text)"),
    ("list_cosine_similarity", "a b", "1 - cosine_distance(a, b)"),
    ("list_dot_product", "a b", "inner_product(a, b)"),
    ("list_first", "items", "items[1]"),
    ("list_last", "items", "items[-1]"),
    ("list_min", "items", "array_min(items)"),
    ("list_reverse_sort", "items", "list_sort(items, 'DESC')"),
    ("list_unique", "items", "len(list_distinct(items))"),
    ("make_timestamp", "micros", "from_epoch_micros(micros)"),
    (
        "make_timestamp",
        "y m d h mi s",
        "make_date(y, m, d) + make_time(h, mi, CAST(floor(s) AS BIGINT)) \
         + INTERVAL (CAST(round((s - floor(s)) * 1000000) AS BIGINT)) MICROSECOND",
    ),
    ("microsecond", "t", "CAST(date_part('microsecond', t) AS BIGINT)"),
    ("millisecond", "t", "CAST(date_part('millisecond', t) AS BIGINT)"),
    ("minute", "t", "CAST(date_part('minute', t) AS BIGINT)"),
    ("mod", "a b", "a % b"),
    ("month", "t", "CAST(date_part('month', t) AS BIGINT)"),
    ("monthname", "t", "strftime(t, '%B')"),
    ("nvl", "a b", "coalesce(a, b)"),
    ("nvl2", "test a b", "CASE WHEN test IS NULL THEN b ELSE a END"),
    ("prefix", "text start", "starts_with(text, start)"),
    ("quarter", "t", "CAST(date_part('quarter', t) AS BIGINT)"),
    ("rank_dense", "", "dense_rank()"),
    ("regexp_extract", "text pattern", "regexp_extract(text, pattern, 0)"),
    ("regexp_full_match", "text pattern", "text SIMILAR TO pattern"),
    ("regexp_matches", "text pattern", "regexp_like(text, pattern)"),
    ("regexp_matches", "text pattern flags", "regexp_like(text, pattern, flags)"),
    (
        "round_even",
        "x places",
        "CASE WHEN abs(x * 10 ^ places % 1) = 0.5 THEN round(x / 2, places) * 2 ELSE round(x, places) END",
    ),
    ("row_to_json", "fields", "to_json(fields)"),
    ("second", "t", "CAST(date_part('second', t) AS BIGINT)"),
    ("sign", "x", "CAST(nanvl(signum(x), 0) AS TINYINT)"),
    ("split", "text separator", "string_to_array(text, separator)"),
    ("str_split", "text separator", "string_to_array(text, separator)"),
    ("string_split", "text separator", "string_to_array(text, separator)"),
    ("strlen", "text", "octet_length(text)"),
    ("struct_extract", "fields name", "get_field(fields, name)"),
    ("suffix", "text ending", "ends_with(text, ending)"),
    ("to_days", "n", "INTERVAL (n) DAY"),
    ("to_hours", "n", "INTERVAL (n) HOUR"),
    ("to_microseconds", "n", "INTERVAL (n // 1000000) SECOND + INTERVAL (n % 1000000) MICROSECOND"),
    ("to_milliseconds", "n", "INTERVAL (n // 1000) SECOND + INTERVAL (n % 1000) MILLISECOND"),
    ("to_minutes", "n", "INTERVAL (n) MINUTE"),
    ("to_months", "n", "INTERVAL (n) MONTH"),
    ("to_quarters", "n", "INTERVAL (n * 3) MONTH"),
    ("to_seconds", "n", "INTERVAL (n) SECOND"),
    ("to_weeks", "n", "INTERVAL (n) WEEK"),
    ("to_years", "n", "INTERVAL (n) YEAR"),
    ("ucase", "text", "upper(text)"),
    ("unicode", "text", "CASE WHEN text = '' THEN -1 ELSE ascii(text) END"),
    ("week", "t", "CAST(date_part('week', t) AS BIGINT)"),
    ("weekday", "t", "dayofweek(t)"),
    ("weekofyear", "t", "week(t)"),
    ("xor", "a b", "(a | b) - (a & b)"),
    ("year", "t", "CAST(date_part('year', t) AS BIGINT)"),
    ("yearweek", "t", "isoyear(t) * 100 + week(t)"),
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
