"""The types that queries are generated over, and the values at which engines tend to differ."""

from dataclasses import dataclass
from datetime import date, datetime, time, timezone
from decimal import Decimal
from math import inf, nan

import pyarrow as pa

NEW_YORK = "America/New_York"
HOUR = 3_600 * 10**9


@dataclass(frozen=True)
class Pool:
    """Values of one type. `sql` names the type in a cast, if it has a name."""

    arrow: pa.DataType
    sql: str | None
    values: list


def stamps(*texts, zone=None):
    return [datetime.fromisoformat(text).replace(tzinfo=zone) for text in texts]


CLOCKS = stamps(
    "2024-01-31 09:30:00", "2024-02-29 00:00:00", "2021-01-03 23:59:59.999999",
    "2024-12-30 12:00:00.250", "1969-12-31 23:59:58.500", "2024-03-10 02:30:00",
    "2024-11-03 01:30:00", "2000-01-01 00:00:00",
)  # fmt: skip
FAR = stamps("1500-03-01 06:00:00", "9999-12-30 10:00:00")
# Around both of New York's clock changes, and a day before each.
INSTANTS = stamps(
    "2024-03-10 06:59:30", "2024-03-10 07:00:30", "2024-03-09 07:30:00", "2024-11-03 05:30:00",
    "2024-11-03 06:30:00", "2024-11-02 05:30:00", "2024-01-01 03:00:00.125", "1969-07-21 02:56:15",
    "2200-07-01 03:30:00", zone=timezone.utc,
)  # fmt: skip
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -2.5, 3.75, 100.0, nan, -nan, inf, -inf]
TEXTS = ["", "a", "abc", "ABC", " a b ", "a,b,,c", "naïve Ünï", "日本語", "a%_\\b", "ab\nab", "12"]
CASTABLE = [
    "", " 12 ", "-7", "+3", "1.5", "2.5", "1e3", "007", "300", "99999999999999999999", "nan",
    "-inf", "Infinity", "true", "F", "yes", "1", "0", "abc", "2024-02-29", "2023-02-29",
    "1500-01-01", "2024-03-10 02:30:00", "2024-03-10T12:00:00.5", "2024-03-10 12:00:00+02",
    "9999-12-31 23:59:59", "10:30", "23:59:59.25", "1 day", "-36 hours", "1 year 2 months",
    "1.5 days", "2 days 01:30:00", "[1, 2]", "[]", "{a,b}", "0.125",
]  # fmt: skip
INTERVALS = [
    (0, 0, 0), (0, 1, 0), (0, 0, 24 * HOUR), (0, 0, 25 * HOUR), (1, 0, 0), (0, 30, 0), (0, 45, 0),
    (14, 3, 5 * HOUR + 1_500_000_000), (0, -1, 0), (-1, 0, 0), (0, 0, -HOUR // 2), (0, 7, 0),
]  # fmt: skip

TYPES = {
    "boolean": Pool(pa.bool_(), "BOOLEAN", [True, False]),
    "tinyint": Pool(pa.int8(), "TINYINT", [0, 1, -1, 7, 127, -128]),
    "integer": Pool(pa.int32(), "INTEGER", [0, 1, -1, 2, -7, 25, 2**31 - 1, -(2**31)]),
    "bigint": Pool(pa.int64(), "BIGINT", [0, 1, -1, 3, -7, 1250, 2**53 + 1, 2**63 - 1, -(2**63)]),
    "ubigint": Pool(pa.uint64(), "UBIGINT", [0, 1, 6, 2**64 - 1]),
    "float": Pool(pa.float32(), "FLOAT", FLOATS),
    "double": Pool(pa.float64(), "DOUBLE", [*FLOATS, 0.1, 1234.5678, 1e-7, 1e18, -1e300]),
    "decimal": Pool(
        pa.decimal128(10, 2),
        "DECIMAL(10, 2)",
        [Decimal(text) for text in ["0", "1", "-1", "0.5", "2.5", "-2.55", "0.1", "99999999.99"]],
    ),
    "text": Pool(pa.string(), "VARCHAR", TEXTS),
    "blob": Pool(pa.binary(), None, [b"", b"ab", b"\x00\xff"]),
    "date": Pool(pa.date32(), "DATE", [stamp.date() for stamp in CLOCKS + FAR] + [date(1, 1, 1)]),
    "timestamp": Pool(pa.timestamp("us"), "TIMESTAMP", CLOCKS + FAR),
    "nanos": Pool(pa.timestamp("ns"), "TIMESTAMP_NS", CLOCKS),
    "utc": Pool(pa.timestamp("us", "UTC"), "TIMESTAMPTZ", INSTANTS),
    "zoned": Pool(pa.timestamp("us", NEW_YORK), None, INSTANTS),
    "time": Pool(pa.time64("us"), "TIME", [time(0), time(9, 30), time(23, 59, 59, 500_000)]),
    "interval": Pool(pa.month_day_nano_interval(), "INTERVAL", INTERVALS),
    "elapsed": Pool(
        pa.duration("us"),
        None,
        [hours * HOUR // 1_000 for hours in [0, 1, 24, 53, -53, 1_440]] + [1_500_000],
    ),
    "integers": Pool(
        pa.list_(pa.int64()), None, [[], [1], [3, 1, 2], [1, None, 1, -7], [None], [0, 3, 3]]
    ),
    "doubles": Pool(
        pa.list_(pa.float64()), None, [[], [2.5, -1.0, 0.5], [-nan, 1.0, None], [inf, -0.0, 0.0]]
    ),
    "texts": Pool(pa.list_(pa.string()), None, [[], ["b", "", "a"], ["abc", None, "abc"]]),
    "struct": Pool(
        pa.struct([("a", pa.int64()), ("b", pa.string())]),
        None,
        [{"a": 1, "b": "x"}, {"a": 1, "b": None}, {"a": None, "b": ""}, {"a": -2, "b": "y"}],
    ),
}

# Values for one purpose, such as a position in a text.
SPECIAL = {
    "small": Pool(pa.int64(), "BIGINT", [-5, -2, -1, 0, 1, 2, 3, 12]),
    "count": Pool(pa.int64(), "BIGINT", [1, 2, 3, 12]),
    "year": Pool(pa.int64(), "BIGINT", [1500, 1969, 2023, 2024, 9999]),
    "epoch": Pool(pa.int64(), "BIGINT", [0, -1, 1_710_054_000, -14_831_769_600, 253_402_214_400]),
    "modest": Pool(pa.float64(), "DOUBLE", [0.0, 1.0, -1.5, 2.25, 0.1, 100.0, 1e9]),
    # Sums of their products keep nearly all their digits, in either engine.
    "tame": Pool(pa.float64(), "DOUBLE", [0.0, 1.0, -1.5, 2.25, 0.125, 12.0]),
    "needle": Pool(pa.string(), "VARCHAR", ["", "a", "b", "ab", ",", " ", "ï", "本"]),
    "like": Pool(pa.string(), "VARCHAR", ["", "%", "a%", "_b_", "%\\%%", "a\\b", "%Ü%", "ab_ab"]),
    "regex": Pool(pa.string(), "VARCHAR", ["", "a.*", "(a)(b)?", "^[A-Z]+$", "\\d", "\\w+", "b|c"]),
    "castable": Pool(pa.string(), "VARCHAR", CASTABLE),
    "iso": Pool(pa.string(), "VARCHAR", ["2024-02-29", "2024-03-10 02:30:00", "1969-12-31"]),
    "vector": Pool(pa.list_(pa.float64()), None, [[1.0, 2.0], [-3.0, 0.5], [0.0, 4.0]]),
    "lists": Pool(pa.list_(pa.list_(pa.int64())), None, [[], [[1, 2], [3, 4]], [[1], None, []]]),
    "map": Pool(pa.map_(pa.string(), pa.int64()), None, [[], [("a", 1), ("b", None)]]),
}  # fmt: skip
POOLS = TYPES | SPECIAL

WHOLE = ["tinyint", "integer", "bigint", "ubigint"]
NUMBERS = [*WHOLE, "float", "double", "decimal"]
STAMPS = ["timestamp", "nanos", "utc", "zoned"]
LISTS = ["integers", "doubles", "texts"]
CLASSES = {
    "whole": WHOLE,
    "number": NUMBERS,
    "stamp": STAMPS,
    "moment": ["date", *STAMPS],
    "local": ["date", "timestamp", "nanos"],
    "length": ["interval", "elapsed"],
    "list": LISTS,
    "flat": [name for name in TYPES if name not in [*LISTS, "struct"]],
    "any": list(TYPES),
}


def literal(pool, value):
    """The value in SQL, or None if its type has no name."""
    if pool.sql is None:
        return None
    if value is None:
        return f"CAST(NULL AS {pool.sql})"
    if pool.sql == "INTERVAL":
        value = f"{value[0]} months {value[1]} days {value[2] // 1_000} microseconds"
    return f"CAST('{value}' AS {pool.sql})"
