"""No error, plan or column name shows the internals of a dependency.

By default a seeded slice of the generated queries is run. `THENCE_CASES=all` runs many more, and
`THENCE_SEED` picks others.
"""

import os
import random
import re

import pytest
import thence

VALUES = {
    "i": "1",
    "f": "1.5",
    "n": "1.5::DECIMAL(9, 2)",
    "b": "true",
    "s": "'a'",
    "d": "DATE '2024-01-31'",
    "ts": "TIMESTAMP '2024-01-31 10:00:00'",
    "tz": "TIMESTAMPTZ '2024-01-31 10:00:00+00'",
    "tm": "TIME '10:30:00'",
    "iv": "INTERVAL '1 day'",
    "bl": "'ab'::BLOB",
    "li": "[1, 2]",
    "ls": "['a']",
    "st": "{'a': 1, 'b': 'x'}",
    "mp": "MAP {'a': 1}",
    "u": "3::UBIGINT",
    "z": "NULL",
    "big": "9223372036854775807",
    "neg": "-1",
    "gap": "TIMESTAMP '2024-01-31' - TIMESTAMP '2024-01-01'",
}
TYPES = """
    BOOLEAN; TINYINT; INTEGER; UBIGINT; FLOAT; DOUBLE; DECIMAL(4, 1); DECIMAL(50, 1); DECIMAL(3, 9)
    VARCHAR; DATE; TIME; TIMESTAMP; TIMESTAMPTZ; TIMESTAMP_NS; INTERVAL; BLOB; INT[]; DATE[]; UUID
    JSON; BIT; TIMETZ; INT[2]
"""
OPERATORS = """
    +; -; *; /; //; %; ||; =; <; AND; LIKE; ILIKE; ~; &; <<; @>; ^; ->
    IS DISTINCT FROM; AT TIME ZONE
"""

# In these, ? is a value, @ a type, $ an operator and # a subquery.
EXPRESSIONS = """
    ? $ ?; ? $ ?; ? $ ?; ? $ ?; - ?; NOT ?; ? IS TRUE; ? IN (?, ?); ? BETWEEN ? AND ?
    CAST(? AS @); CAST(? AS @); CAST(? AS @); TRY_CAST(? AS @); CAST(? AS STRUCT(a @)); @ 'x'
    CASE WHEN ? THEN ? ELSE ? END; CASE ? WHEN ? THEN ? END; [?, ?]; (?)[?]; (?)[?:?]; (?).a
    {'a': ?}; (?, ?); MAP {?: ?}; INTERVAL (?) DAY; INTERVAL '1 fortnight'; ? SIMILAR TO ?
    ? = ANY (?); ? > ALL (?); ? IN (SELECT ?); ? IN (SELECT ?, ?); (SELECT ?, ?); ? COLLATE nocase
    EXTRACT(year FROM ?); SUBSTRING(? FROM ? FOR ?); POSITION(? IN ?); TRIM(BOTH ? FROM ?)
    OVERLAY(? PLACING ? FROM ?); ? LIKE ? ESCAPE 'ab'; CEIL(? TO DAY); CONVERT(?, @); x -> ?
    unnest(?); unnest(unnest(?)); list_transform(?, x -> x $ ?); list_filter(?, x -> ?)
    sum(?) OVER (ORDER BY ? RANGE BETWEEN ? PRECEDING AND CURRENT ROW)
    max(?) OVER (ORDER BY ? ROWS BETWEEN ? PRECEDING AND ? FOLLOWING)
    count(*) OVER (GROUPS 1 PRECEDING); count(*) OVER (ORDER BY ?, ? RANGE 1 PRECEDING)
    count(*) OVER (ROWS BETWEEN 1 FOLLOWING AND 1 PRECEDING); count(*) OVER (PARTITION BY ?)
    count(*) OVER (ROWS BETWEEN UNBOUNDED FOLLOWING AND CURRENT ROW); count(DISTINCT ?, ?)
    sum(sum(?)); sum(lag(?) OVER ()); lag(lag(?) OVER ()) OVER (); lag(?) FILTER (WHERE ?) OVER ()
    sum(?) FILTER (WHERE ?); sum(?) WITHIN GROUP (ORDER BY ?); list(DISTINCT ? ORDER BY ?)
    lag(?); grouping(?); abs(x => ?); abs(*); ? + count(*); #; ? = #; sum(#); lag(#) OVER ()
"""
CLAUSES = """
    SELECT % FROM t; SELECT % FROM t; SELECT % FROM t; SELECT % FROM t; EXPLAIN SELECT % FROM t
    SELECT % FROM t; SELECT % FROM t; FROM t WHERE %; FROM t ORDER BY %; FROM t LIMIT %
    SELECT count(*) FROM t GROUP BY %; SELECT s FROM t GROUP BY s HAVING %; FROM t QUALIFY %
    SELECT DISTINCT s FROM t ORDER BY %; SELECT DISTINCT ON (%) s FROM t; VALUES (%), (?)
    FROM t JOIN range(2) r(k) ON %; FROM t FULL JOIN range(2) r(k) ON %; FROM range(%)
    SELECT % FROM t UNION SELECT ? FROM t; SELECT % FROM t EXCEPT SELECT ? FROM t
    FROM t, LATERAL (SELECT %); SELECT 1 FROM t GROUP BY ROLLUP (%, ?); EXPLAIN FROM t WHERE %
    WITH RECURSIVE r AS (SELECT % AS k FROM t UNION SELECT ? FROM r, t) FROM r LIMIT 1
"""
SUBQUERIES = """
    (SELECT max(o.i) FROM t o WHERE o.s = t.s); (SELECT t.i + o.i FROM t o ORDER BY t.s LIMIT 1)
    EXISTS (FROM t o WHERE o.i > t.i LIMIT t.i); (SELECT sum(t.i)); t.i IN (SELECT unnest(t.li))
    (SELECT lag(t.i) OVER () FROM t o); (SELECT k FROM range(t.i) r(k))
    (SELECT o.i FROM t o FULL JOIN t p ON o.i = t.i); (SELECT t.i UNION SELECT t.s)
"""
STATEMENTS = """
    SELECT TOP 1 i FROM t; FROM t SORT BY i; FROM t DISTRIBUTE BY i; FROM t TABLESAMPLE (1)
    FROM t LIMIT 1 BY s; FROM t ORDER BY 99; FROM t ORDER BY 0; SELECT i FROM t GROUP BY 9
    FROM t ORDER BY i WITH FILL; FROM t |> AGGREGATE sum(s); FROM t |> DROP i; FROM t |> CALL f()
    WITH a AS (FROM t), a AS (FROM t) FROM a; WITH a(x, y) AS (SELECT 1) FROM a; VALUES (1), (1, 2)
    WITH RECURSIVE r AS (SELECT 1 k UNION SELECT k, k FROM r) FROM r; FROM t LIMIT -1; TABLE t
    SELECT i FROM t GROUP BY i WITH ROLLUP; SELECT * ILIKE 'i' FROM t; SELECT $1; SELECT @x
    SELECT X'zz'; SELECT B'01'; SELECT 1e999999; SELECT 1 FROM t LATERAL VIEW explode(li) e AS x
    SELECT {'a': 1, 'a': 2}; SELECT MAP {1: 1, 1: 2}; SELECT MAP {NULL: 1}; SELECT ROW(1, 2).c9
    SELECT (1, 2) IN (SELECT 1, 2); SELECT ARRAY(SELECT 1); SELECT i IS NORMALIZED FROM t
    SELECT s REGEXP 'a' FROM t; SELECT s ~ '(' FROM t; SELECT i XOR i FROM t
    SELECT INTERVAL '1' DAY TO HOUR; SELECT 'a'::CHAR(1 CHARACTERS); SELECT s:a FROM t
    SELECT count(*) OVER (ORDER BY i ROWS 'a' PRECEDING) FROM t; SELECT t FROM t
    SELECT nth_value() OVER () FROM t; SELECT regexp_count(i, gap) FROM t; SELECT list_to_string()
    SELECT rank() FROM t; SELECT avg(NULL); SELECT sqrt(neg) FROM t
    SELECT regexp_match(s, '(') FROM t
"""

INTERNALS = re.compile(
    r"""\b(U?Int\d+|Float\d\d|\w*Utf8\w*|Date\d\d|Time\d\d\w*|Decimal\d+|Boolean|Null|\w*Binary\w*)\b
    | \b(Timestamp|Interval|Duration|\w*List|Struct|Map|Dictionary|Some|Field)\w*\ ?[({]
    | \b[A-Z][a-z]+[A-Z]\w+ | \b\w+::[a-z_]+\b | \w\ \{\ \w+: | \bNone\b
    | (?i:datafusion|arrow(?!_)|sqlparser|\bbug\b|internal|retract_batch|accumulator|\bud[aw]?f\b
        |coerc|physical|logical|downcast|\bschema\b|signature
        |\w(?<!parse)\ error:|__\w+|summable|identity\()
    """,
    re.VERBOSE,
)


def split(text):
    return [part.strip() for part in re.split(r"[;\n]", text) if part.strip()]


def filled(template, rng):
    def fill(mark):
        if mark[0] == "?":
            name = rng.choice(list(VALUES))
            return rng.choice([name, name, f"({VALUES[name]})"])
        return rng.choice(split({"@": TYPES, "$": OPERATORS, "#": SUBQUERIES}[mark[0]]))

    return re.sub(r"[?@$#]", fill, template)


def calls(rng, rounds):
    names = sorted(name for name in thence._native.function_names() if name.isidentifier())
    for name in names * rounds:
        arguments = ", ".join("?" * rng.choice([0, 1, 1, 1, 2, 2, 2, 3, 4]))
        over = rng.choice(["", "", " OVER (ORDER BY i ROWS 1 PRECEDING)"])
        yield filled(f"SELECT {name}({arguments}){over} FROM t", rng)


def clauses(rng, rounds):
    for expression in split(EXPRESSIONS) * 3 * rounds:
        yield filled(rng.choice(split(CLAUSES)).replace("%", expression), rng)


def statements(_rng, _rounds):
    yield from split(STATEMENTS)
    for value in VALUES.values():
        yield f"EXPLAIN SELECT {value} FROM t WHERE random() > 0"
        yield f"SELECT CASE WHEN i > 0 THEN {value} END IS NULL OR 1 // (i - 1) > 0 FROM t"


def shown(connection, query):
    """Returns the text that a user sees of a query: its error, or else its plan or its names."""
    try:
        result = connection.sql(query)
        if query.startswith("EXPLAIN"):
            return "\n".join(line for (line,) in result.rows())
        return " ".join(result.to_arrow().column_names)
    except thence.InternalError as error:
        return f"internal: {error}"
    except thence.Error as error:
        assert query not in (error.help or "")
        return f"{error.message}\n{error.help or ''}"


def leaks(queries, rounds):
    connection = thence.connect(threads=1, quiet=True)
    row = ", ".join(f"{value} AS {name}" for name, value in VALUES.items())
    table = connection.sql(f"SELECT {row} FROM range(2)").to_arrow()
    connection.source("t", table, static=True)
    for query in queries(random.Random(os.environ.get("THENCE_SEED", "0")), rounds):
        text = shown(connection, query)
        # What the user wrote may be quoted.
        if any(found[0].lower() not in query.lower() for found in INTERNALS.finditer(text)):
            yield query, text


@pytest.mark.parametrize("queries", [calls, clauses, statements])
def test_no_message_shows_internals(queries):
    rounds = 20 if os.environ.get("THENCE_CASES") == "all" else 1
    assert list(leaks(queries, rounds)) == []
