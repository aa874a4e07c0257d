"""A column of text has one type, whichever of its parts are read through a dictionary."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import thence

ROWS = 70_000


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.string_view()], ids=str)
@pytest.mark.parametrize("stored", ["frame", "parquet"])
def test_parts_whose_text_repeats_meet_parts_whose_text_does_not(tmp_path, kind, stored):
    texts = [f"t{row % 3}" for row in range(ROWS)] + [f"unique {row}" for row in range(ROWS)]
    rows = pa.table({"n": range(2 * ROWS), "text": pa.array(texts, kind)})
    db = thence.connect()
    if stored == "parquet":
        pq.write_table(rows, tmp_path / "r.parquet", row_group_size=ROWS)
        db.source("r", tmp_path / "r.parquet")
    else:
        db.source("r", pa.Table.from_batches(rows.to_batches(ROWS)))

    def run(query):
        return list(db.sql(query).rows())

    kept = [(n, text) for n, text in enumerate(texts) if n % 10_000 == 1]
    some = "(FROM r WHERE n % 10000 = 1)"
    assert run(f"SELECT n, text FROM range({2 * ROWS}) t(i) JOIN {some} ON i = n") == kept
    assert run(f"FROM {some} ORDER BY n DESC") == kept[::-1]
    assert run(f"SELECT DISTINCT text FROM {some}") == list(dict.fromkeys((t,) for _, t in kept))
