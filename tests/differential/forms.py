"""Templates of expressions, and the cases that each one expands to.

In a template, `{pool}` is an argument drawn from a pool or a class of pools in `edges.py`, `{same}`
is another argument of the first one's type, and `<a|b>` is each of those words in turn. The oracle
is the same text in DuckDB, unless another is given: DuckDB's SQL or a Python function. There `{0}`
is the first argument, and `<0>` the first choice of words.
"""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

import pyarrow as pa
from edges import CLASSES, POOLS, TYPES

ARGUMENT = re.compile(r"\{([a-z]+)\}")
CHOICE = re.compile(r"<([^<>|]*(?:\|[^<>|]*)+)>")


@dataclass(frozen=True)
class Case:
    text: str
    oracle: str | Callable
    pools: tuple[str, ...]
    # Whether an argument has a type that the template does not promise to take.
    is_stray: bool = False

    def __str__(self):
        return self.spelled(self.pools)

    def spelled(self, arguments, text=None):
        return re.sub(r"\{(\d)\}", lambda found: arguments[int(found[1])], text or self.text)

    @property
    def columns(self):
        return [f"c{place}" for place in range(len(self.pools))]

    @property
    def values(self):
        """Each argument's values. A stray number may stand for a size, so none is large."""

        def fits(value):
            return not (
                self.is_stray and isinstance(value, int | float | Decimal) and abs(value) > 1e4
            )

        return [[*filter(fits, POOLS[pool].values), None] for pool in self.pools]

    @property
    def tolerance(self):
        return 1e-6 if "float" in self.pools or "FLOAT" in self.text else 1e-11

    def table(self, rows):
        arrays = {
            name: pa.array([row[place] for row in rows], POOLS[pool].arrow)
            for place, (name, pool) in enumerate(zip(self.columns, self.pools, strict=True))
        }
        return pa.table({"i": range(len(rows))} | arrays)


def cases(form):
    """The cases of a template, or of a pair of a template and its oracle."""
    template, oracle = (form, None) if isinstance(form, str) else form
    names, places = ARGUMENT.findall(template), itertools.count()
    template = ARGUMENT.sub(lambda _: f"{{{next(places)}}}", template)
    signatures = [
        tuple(pools[0] if pool == "same" else pool for pool in pools)
        for pools in itertools.product(*(CLASSES.get(name, [name]) for name in names))
    ]
    strays = [
        (*signatures[0][:place], pool, *signatures[0][place + 1 :])
        for place in range(len(names) if oracle is None and " OVER " not in template else 0)
        for pool in TYPES
    ]
    for words in itertools.product(*(choice.split("|") for choice in CHOICE.findall(template))):
        chosen = iter(words)
        text = CHOICE.sub(lambda _, chosen=chosen: next(chosen), template)
        twin = oracle or text
        if isinstance(oracle, str):
            twin = re.sub(r"<(\d)>", lambda found, words=words: words[int(found[1])], oracle)
        for pools in dict.fromkeys(signatures + strays):
            # One session of DuckDB cannot stand for two zones.
            if not {"utc", "zoned"} <= set(pools):
                yield Case(text, twin, pools, pools not in signatures)
