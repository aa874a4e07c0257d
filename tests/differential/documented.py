"""Where thence may differ from DuckDB.

Each of `DIFFERENCES` is keyed by words from its entry in the list of differences in `docs/sql.md`,
and a test fails if those words are not there. `REFUSALS` are the errors that thence may give where
DuckDB has an answer.
"""

import math
import re

from engines import Refused


def text_has(difference, pattern):
    return re.search(pattern, str(difference.case)) is not None


def leaves(value):
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def given(difference, test):
    return any(test(value) for value in leaves(difference.arguments))


def is_nan(value):
    return isinstance(value, float) and math.isnan(value)


def null_for_nan(ours, theirs):
    pairs = zip(leaves(ours), leaves(theirs), strict=True)
    return all(
        a is None if is_nan(b) else a == b or math.isclose(a, b, abs_tol=1e-9) for a, b in pairs
    )


# What thence computes and DuckDB refuses. Each has one natural meaning.
EXTENSIONS = [
    r" (//|\*) |^\+|^date [-+] u?bigint|^u?bigint \+ date|^date_add\(date, u?bigint|nanos",
    r"AS (TIME|BLOB|TIMESTAMP_NS)\)",
    r"^(epoch_ms|skewness|sum|avg|gcd|lcm|make_date|make_time|flatten|to_timestamp)\(|'week'",
    r"^(round|trunc)\(decimal",
    # A value is taken as its text, or text as a value.
    r"\btext\b.*(\btext\b|[<=>|]|LIKE)|[<=>|] text\b|^(CASE|if\(|coalesce|ifnull|nullif|least|greatest).*\btext\b",
    r"^(reverse|left|right|lpad|rpad|translate|concat|concat_ws|strptime|try_strptime)\(",
    r"\|\| |(list|array)_(concat|cat|append|prepend)\(",
]
DIFFERENCES = {
    "gives the answer that it would have": lambda d: (
        isinstance(d.theirs, Refused) and any(text_has(d, pattern) for pattern in EXTENSIONS)
    ),
    "goes by that zone's calendar": lambda d: text_has(d, r"time_bucket\(.*zoned"),
    "are elapsed time": lambda d: text_has(d, "^zoned - (date|timestamp)|^(date|timestamp) - zoned"),
    "NaN has no sign": lambda d: "-nan" in str(d.theirs),
    "no infinite times": lambda d: (
        text_has(d, "AS (DATE|TIMESTAMP)|strptime") and given(d, lambda v: v in ("-inf", "Infinity"))
    ),
    "are missing in a cast": lambda d: d.ours is None and given(d, lambda v: v in ("", "nan")),
    "keeps its instant": lambda d: text_has(d, "AS TIMESTAMP") and given(d, lambda v: "+02" in str(v)),
    "rounds down": lambda d: (
        text_has(d, "AS TIMESTAMP_M?S|epoch_ms")
        and (given(d, lambda v: getattr(v, "microsecond", 0) or ":00.5" in str(v)) or text_has(d, "nanos AS TIMESTAMP_S"))
    ),
    "each of the two hours": lambda d: (
        text_has(d, r"trunc\('hour', zoned|diff\('hour', .*zoned|nanos.*zoned|zoned.*nanos")
        and given(d, lambda v: "2024-11-03 05:30" in str(v))
    ),
    "months and days first": lambda d: (
        text_has(d, "zoned - interval") and given(d, lambda v: v == 14)
    ),
    "letters and digits of every script": lambda d: given(d, lambda v: v == "\\w+"),
    "A null list gives null": lambda d: d.ours is None and d.theirs in ([], False) and None in d.arguments,
    "`sha256` gives a `BLOB`": lambda d: text_has(d, "sha256") and d.ours.hex() == d.theirs,
    "`to_hex` gives lower case": lambda d: text_has(d, "to_hex") and d.ours.upper() == d.theirs,
    "in braces": lambda d: given(d, lambda v: v == "{a,b}"),
    "is UTF-8": lambda d: text_has(d, "blob") and given(d, lambda v: v == b"\x00\xff"),
    "A correlation or a slope": lambda d: text_has(d, "corr|slope") and null_for_nan(d.ours, d.theirs),
    "A quantile of decimals": lambda d: text_has(d, r"quantile_cont\(decimal"),
    "beside an infinity": lambda d: (
        text_has(d, "median|quantile") and given(d, lambda v: v in (math.inf, -math.inf))
        and any(map(is_nan, leaves(d.theirs)))
    ),
    "past 2^53": lambda d: (
        text_has(d, r"^(avg|mean)\((DISTINCT )?u?bigint") and given(d, lambda v: abs(v or 0) > 2**53)
    ),
}  # fmt: skip

REFUSALS = [
    r"overflow|Overflow|out of range|to TIMESTAMP_NS|to type Int64",
    r"square root of a negative",
    r"cannot cast .* to TIME\b",
    r"Aggregate ORDER BY is not implemented for window functions",
    r"a RANGE frame over INTERVAL",
    r"avg does not take an argument of type Interval|avg\(DISTINCT\) of decimals",
    r"Unary operator '-'",
    r"Unsupported (TRY_)?CAST from (Boolean to Decimal|Decimal.* to Boolean)",
]


def is_documented(difference):
    if isinstance(difference.ours, Refused):
        if any(re.search(words, str(difference.ours)) for words in REFUSALS):
            return True
        return DIFFERENCES["no infinite times"](difference) or DIFFERENCES["is UTF-8"](difference)
    return any(test(difference) for test in DIFFERENCES.values())
