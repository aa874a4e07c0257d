"""Where thence may differ from DuckDB.

Each of `DIFFERENCES` is keyed by words from its entry in `docs/sql.md`, and a test fails if those
words are not there. `REFUSALS` are the errors that thence may give where DuckDB has an answer.
"""

import json
import math
import re
import statistics
from dataclasses import dataclass

from engines import Refused


def leaves(value):
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def is_nan(value):
    return isinstance(value, float) and math.isnan(value)


def is_wild(value):
    return isinstance(value, float) and not math.isfinite(value * value)


def null_for_nan(ours, theirs):
    return all(
        our is None if is_nan(their) else our == their or math.isclose(our, their, abs_tol=1e-9)
        for our, their in zip(leaves(ours), leaves(theirs), strict=True)
    )


def is_near_zero(ours, theirs):
    """DuckDB's rounding can leave a little where the true answer is zero."""
    return ours == 0 and isinstance(theirs, float) and abs(theirs) < 1e-12


def within(nanos):
    def is_near(ours, theirs):
        pairs = zip(leaves(ours), leaves(theirs), strict=True)
        return not isinstance(theirs, Refused) and all(
            our == their or abs(our - their) < nanos for our, their in pairs
        )

    return is_near


def is_same_json(ours, theirs):
    """Whether two documents differ only in how they spell numbers, with null for NaN."""
    return isinstance(theirs, str) and json.loads(ours) == json.loads(
        theirs, parse_constant=lambda _: None
    )


def is_for_its_types(answer):
    return isinstance(answer, Refused) and str(answer).startswith(("Binder", "Not implemented"))


@dataclass
class Allowed:
    """A difference in a case that matches `case`, where some argument passes `given`, and the two
    answers pass `answers`."""

    case: str = ""
    given: object = None
    answers: object = None

    def covers(self, difference):
        return (
            re.search(self.case, str(difference.case))
            and (not self.given or any(map(self.given, leaves(difference.arguments))))
            and (not self.answers or self.answers(difference.ours, difference.theirs))
        )


# What thence computes and DuckDB refuses. Each has one natural meaning.
EXTENSIONS = [
    r"^\+|^date [-+] u?bigint|^u?bigint \+ date|^date_add\(date, u?bigint|nanos",
    r"^(sum|avg|mean|fmod|gcd|lcm|make_date|make_time|flatten|to_timestamp)\(|'week'",
    r"^(round|trunc)\(decimal|^(array|row)_to_json\(",
    r"^(geomean|geometric_mean|wavg|weighted_avg)\(",
    r"^(chr|octet_length|isinf|isfinite|epoch_us|epoch_ns|count_?if|week(ofyear)?|strlen)\(",
    r"ubigint|- time$|, time\)",
    # A value is taken as its text, or text as a value.
    r"\btexts?\b|^blob .*LIKE",
    r"^(char(acter)?_length|reverse|left|right|lpad|rpad|translate|concat|concat_ws|strptime|try_strptime)\(",
    r"\|\| |(list|array)_(concat|cat|append|prepend)\(",
]
INFINITE_TIME = Allowed("AS (DATE|TIMESTAMP)|strptime", lambda value: value in ("-inf", "Infinity"))
NOT_UTF8 = Allowed("blob", lambda value: value == b"\x00\xff")

DIFFERENCES = {
    "gives the answer that it would have": Allowed(
        "|".join(EXTENSIONS), answers=lambda _, theirs: is_for_its_types(theirs)
    ),
    "or its range": Allowed(
        r" (//|\*) |AS (TIME|BLOB|TIMESTAMP_NS)\)|^(epoch_ms|skewness|kurtosis(_pop)?|divide)\("
        r"|^(avg|mean)\((DISTINCT )?date"
        r"|nanos AS TIMESTAMP_S|nanos [=<] |[=<] nanos",
        answers=lambda _, theirs: isinstance(theirs, Refused),
    ),
    "`1.0 // 0`": Allowed(r"^try\(10 // (float|double|decimal)", lambda value: value == 0),
    "is a half once it is scaled": Allowed(r"^round_even\(decimal::DOUBLE, 1"),
    "the last day of a shorter month": Allowed(r"^date_sub\('month', .*zoned"),
    "keeps its escapes": Allowed(
        r"u00e9", answers=lambda ours, theirs: str(ours).replace("\\u00e9", "é") == theirs
    ),
    "An empty JSON path": Allowed("->>? text", lambda value: value == ""),
    "a backslash escapes": Allowed("LIKE text$", lambda value: "\\" in str(value)),
    "shortest digits": Allowed(r"double AS DECIMAL\(38", lambda value: value == 1e18),
    "beside a `DECIMAL` is a `DOUBLE`": Allowed("float(, | % )decimal|decimal(, | % )float"),
    "goes where nulls do": Allowed(
        r"(^arg_?m..\(.*,|^m.._by\(.*,|ORDER BY) (integers|doubles|texts|struct)[ )](?!.*NULLS)"
    ),
    "takes the type of what fills it": Allowed(r"resize\(texts"),
    "goes by that zone's calendar": Allowed(r"time_bucket\(.*zoned"),
    "are elapsed time": Allowed("^zoned - (date|timestamp)|^(date|timestamp) - zoned"),
    "NaN has no sign": Allowed(answers=lambda _, theirs: "-nan" in str(theirs)),
    "no infinite times": INFINITE_TIME,
    "are missing in a cast": Allowed(
        "CAST|::|[=<] text|text [=<]",
        lambda value: value in ("", "nan"),
        lambda ours, _: ours is None,
    ),
    "keeps its instant": Allowed("AS TIMESTAMP", lambda value: "+02" in str(value)),
    "has no place in a `TIME`": Allowed(
        r"TRY_CAST.* AS TIME\)", lambda value: "+02" in str(value), lambda ours, _: ours is None
    ),
    "rounds down": Allowed(
        "AS TIMESTAMP_M?S|epoch_ms",
        lambda value: getattr(value, "microsecond", 0) or ":00.5" in str(value),
    ),
    "for its types or its range": Allowed(
        r"TRY_CAST.(nanos AS TIMESTAMP_S|\w+ AS TIME\))", answers=lambda _, theirs: theirs is None
    ),
    "each of the two hours": Allowed(
        r"trunc\('hour', zoned|diff\('hour', .*zoned|nanos.*zoned|zoned.*nanos",
        lambda value: "2024-11-03 05:30" in str(value),
    ),
    "months and days first": Allowed("zoned - interval", lambda value: value == 14),
    "letters and digits of every script": Allowed(given=lambda value: value == "\\w+"),
    "A null list gives null": Allowed(
        "list|array",
        lambda value: value is None,
        lambda ours, theirs: ours is None and theirs in ([], False),
    ),
    "`sha256` gives a `BLOB`": Allowed("sha256", answers=lambda ours, theirs: ours.hex() == theirs),
    "`to_hex` gives lower case": Allowed(
        "to_hex", answers=lambda ours, theirs: ours.upper() == theirs
    ),
    "by their length": Allowed(
        r"^(least|greatest|min|max|mode|quantile(_disc)?)\((interval|elapsed)"
    ),
    "only nulls join to empty text": Allowed(
        "to_string|join", answers=lambda ours, theirs: (ours, theirs) == ("", None)
    ),
    "the text of a `BLOB`": Allowed("TRY_CAST.text AS BLOB", answers=lambda _, theirs: not theirs),
    "in braces": Allowed("CAST", lambda value: value == "{a,b}"),
    "but NaN and infinities become `null`": Allowed(
        r"json.*\b(double|float|decimal)|(doubles?|float|decimal)::JSON", answers=is_same_json
    ),
    "is checked only when a function reads it": Allowed(
        "text::JSON", answers=lambda _, theirs: isinstance(theirs, Refused)
    ),
    "is UTF-8": NOT_UTF8,
    "A correlation or a slope": Allowed("corr|slope", answers=null_for_nan),
    "a variance or a regression is NaN": Allowed(
        "^(var|stddev|covar|corr|regr)", is_wild, lambda ours, _: any(map(is_nan, leaves(ours)))
    ),
    "are exact until": Allowed("^(covar|corr|regr|skewness)", answers=is_near_zero),
    "A quantile of decimals": Allowed(r"quantile_cont\(decimal"),
    "mean of elapsed times": Allowed(r"avg\(elapsed", answers=within(1_000_000)),
    "a quantile of timestamps is rounded": Allowed(
        r"^(avg|mean|median|quantile_cont)\((DISTINCT )?(nanos|timestamp|zoned|utc|date)",
        answers=within(100_000),
    ),
    "A fraction of an interval": Allowed(r"^interval [*/] |\* interval", answers=within(10**8)),
    "beside an infinity": Allowed(
        "median|quantile", is_wild, lambda _, theirs: any(map(is_nan, leaves(theirs)))
    ),
    "past 2^53": Allowed(r"^(avg|mean)\(u?bigint", lambda value: abs(value or 0) > 2**53),
}

REFUSALS = [
    r"overflow|Overflow|out of range|to TIMESTAMP_NS|to type BIGINT",
    r"square root of a negative",
    r"cannot cast .* to TIME\b",
    r"Aggregate ORDER BY is not implemented for window functions",
    r"a RANGE frame over INTERVAL",
    r"avg does not take an argument of type INTERVAL|avg\(DISTINCT\) of decimals",
    r"Unary operator '-'",
    r"Unsupported (TRY_)?CAST from (BOOLEAN to DECIMAL|DECIMAL.* to BOOLEAN)",
]


def is_tied_mode(difference):
    """Of a whole table's commonest small integers, DuckDB gives the least, and we the first."""
    is_small = re.search(r"^mode\((u?tinyint|u?smallint|boolean)", str(difference.case))
    if not is_small or difference.mode != " FROM given":
        return False
    tied = statistics.multimode(v for v in leaves(difference.arguments) if v is not None)
    return bool(tied) and (difference.ours, difference.theirs) == (tied[0], min(tied))


def is_documented(difference):
    if isinstance(difference.ours, Refused):
        is_listed = any(re.search(words, str(difference.ours)) for words in REFUSALS)
        return is_listed or INFINITE_TIME.covers(difference) or NOT_UTF8.covers(difference)
    is_allowed = any(allowed.covers(difference) for allowed in DIFFERENCES.values())
    return is_allowed or is_tied_mode(difference)
