"""Comparing a scalar expression with its oracle: on columns, on literals, and in a stream."""

import itertools
from dataclasses import dataclass

from edges import POOLS, literal
from engines import Refused, in_duckdb, in_thence, plain, same
from forms import Case

MOST_ROWS = 150


@dataclass
class Difference:
    """`ours` and `theirs` are values, or the `Refused` that an engine gave."""

    case: Case
    arguments: tuple
    ours: object
    theirs: object
    mode: str = "columns"

    def __str__(self):
        ours, theirs = (repr(answer)[:150] for answer in (self.ours, self.theirs))
        return f"{self.case} of {self.arguments!r} on {self.mode}: {ours}, not {theirs}"


def each_row(run, rows, most_failures=3):
    """Yields each row's place and answer. It halves the rows until one that fails stands alone.

    That takes many queries, so after a few failures it passes over any other rows that fail.
    """
    waiting = [range(len(rows))]
    while waiting:
        places = waiting.pop()
        try:
            yield from zip(places, run([rows[place] for place in places]), strict=True)
        except Refused as error:
            if len(places) == 1:
                most_failures -= 1
                yield places[0], error
            elif most_failures > 0:
                waiting += [places[len(places) // 2 :], places[: len(places) // 2]]


def differs(case, answer, wanted):
    if isinstance(answer, Refused):
        return not isinstance(wanted, Refused) and not case.is_stray
    return not same(answer, wanted, case.tolerance)


def expected(case, rows):
    if callable(case.oracle):
        return [case.oracle(*row) for row in rows]
    expression = case.spelled(case.columns, case.oracle)
    try:
        found = plain(in_duckdb(f"SELECT TRY([{expression}]) FROM given", case.table(rows)))
        return [Refused("this value") if boxed is None else boxed[0] for boxed in found]
    except Refused as error:
        if str(error).startswith(("Binder", "Catalog", "Parser")):
            return [error] * len(rows)
    query = f"SELECT {expression} FROM given"
    found = each_row(lambda some: plain(in_duckdb(query, case.table(some))), rows, len(rows))
    return [answer for _, answer in found]


def differences(case, rng):
    def ours(rows, arguments=case.columns, live=False):
        query = f"SELECT {case.spelled(arguments)} FROM given"
        return plain(in_thence(query, case.table(rows), live))

    rows = list(itertools.product(*case.values))
    rows = rng.sample(rows, min(len(rows), MOST_ROWS))
    try:
        in_thence(f"SELECT {case.spelled(case.columns)} FROM given", case.table(rows).slice(0, 0))
        refusal = None
    except Refused as error:
        refusal = error
        if case.is_stray:
            return
    pairs = list(zip(rows, expected(case, rows), strict=True))
    answered = [pair for pair in pairs if not isinstance(pair[1], Refused)]
    if refusal:
        # DuckDB takes a cast between any two types, and then fails at each value.
        values = [wanted for _, wanted in answered if wanted not in (None, [], [None])]
        yield from (Difference(case, (), refusal, wanted, "types") for wanted in values[:1])
        return

    # Each row that fails costs a query, so only a few are tried.
    failing = [pair for pair in pairs if isinstance(pair[1], Refused) and None not in pair[0]]
    agreed = []
    for some in filter(None, [answered, *([pair] for pair in failing[:3])]):
        for place, answer in each_row(ours, [row for row, _ in some]):
            row, wanted = some[place]
            if differs(case, answer, wanted):
                yield Difference(case, row, answer, wanted)
            elif not isinstance(answer, Refused):
                agreed.append((row, wanted))

    # The optimizer has rules of its own for constants.
    for row, wanted in agreed[:2]:
        spelled = [literal(POOLS[pool], value) for pool, value in zip(case.pools, row, strict=True)]
        arguments = [
            text if text and rng.random() < 0.7 else column
            for text, column in zip(spelled, case.columns, strict=True)
        ]
        [(_, answer)] = each_row(lambda rows, arguments=arguments: ours(rows, arguments), [row])
        if differs(case, answer, wanted):
            yield Difference(case, row, answer, wanted, f"literals {arguments}")

    if agreed and not case.is_stray:
        rows = [row for row, _ in agreed[:6]]
        for (row, wanted), answer in zip(agreed, ours(rows, live=True), strict=False):
            if differs(case, answer, wanted):
                yield Difference(case, row, answer, wanted, "a stream")
