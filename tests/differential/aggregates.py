"""Comparing an aggregate with its oracle: whole, by groups and over frames, and in a stream."""

import itertools

import pyarrow as pa
from engines import Refused, in_duckdb, in_thence, plain
from scalars import Difference, differs, each_row

GROUPS = 30
TRAILING = [
    "ROWS 2 PRECEDING",
    "ROWS BETWEEN 3 PRECEDING AND 2 PRECEDING",
    "RANGE 1 PRECEDING",
    "ROWS UNBOUNDED PRECEDING",
]
LEADING = [
    "ROWS BETWEEN 1 PRECEDING AND 1 FOLLOWING",
    "ROWS BETWEEN 1 FOLLOWING AND UNBOUNDED FOLLOWING",
]


def endings(case, rng):
    """What may follow the call, each with whether it can run in a stream."""
    if " OVER " in case.text:
        return [(" FROM given", False)]
    grouped = [(" FROM given GROUP BY g", not case.is_stray), (" FROM given", False)]
    frames = [] if case.is_stray else [*rng.sample(TRAILING, 2), rng.choice(LEADING)]
    over = " OVER (PARTITION BY g ORDER BY i {}) FROM given"
    return grouped + [(over.format(frame), frame in TRAILING) for frame in frames]


def differences(case, rng):
    def group():
        # A few values for each group, so that they repeat, and so that many groups have no NaN.
        palettes = [rng.choices(values, k=rng.randint(1, 4)) for values in case.values]
        return [tuple(map(rng.choice, palettes)) for _ in range(rng.randint(1, 7))]

    def run(engine, query, groups, **options):
        """One answer for each group. A window's is the list of its rows' values."""
        labels = [label for label, rows in enumerate(groups) for _ in rows]
        table = case.table(list(itertools.chain(*groups))).append_column("g", pa.array(labels))
        found = iter(plain(engine(query, table, **options)))
        return [
            [next(found) for _ in rows] if " OVER " in query else next(found) for rows in groups
        ]

    everything = [group() for _ in range(GROUPS)]
    for ending, is_live in endings(case, rng):
        query = f"SELECT {case.spelled(case.columns)}{ending}"
        twin = f"SELECT {case.spelled(case.columns, case.oracle)}{ending}"
        twin += " ORDER BY i" if " OVER " in twin else " ORDER BY g" if "GROUP" in ending else ""
        groups = everything if "ORDER BY" in twin.rsplit("given", 1)[1] else everything[:1]
        try:
            run(in_thence, query, [[(None,) * len(case.pools)]])
            refusal = None
        except Refused as error:
            refusal = error
            if case.is_stray:
                return
        theirs = each_row(lambda some, twin=twin: run(in_duckdb, twin, some), groups)
        pairs = [(groups[place], wanted) for place, wanted in theirs]
        answered = [pair for pair in pairs if not isinstance(pair[1], Refused)]
        if refusal:
            yield from (Difference(case, (), refusal, pair[1], ending) for pair in answered[:1])
            continue
        failing = [pair for pair in pairs if isinstance(pair[1], Refused)]
        trials = [(answered, False), (failing[:1], False), (answered[:6] * is_live, True)]
        for some, live in trials:
            ours = lambda part, query=query, live=live: run(in_thence, query, part, live=live)  # noqa: E731
            for place, answer in each_row(ours, [rows for rows, _ in some], 1) if some else []:
                rows, wanted = some[place]
                if differs(case, answer, wanted):
                    yield Difference(case, tuple(rows), answer, wanted, ending + " live" * live)
