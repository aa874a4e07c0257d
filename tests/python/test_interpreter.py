"""Living in an interpreter: the GIL, Ctrl-C, progress, damage, and having no other library."""

import os
import pty
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
import thence

ENDLESS = "SELECT sum(i % 7) FROM range(1000000000000000)"


def test_ctrl_c_interrupts_and_other_threads_run_meanwhile(tmp_path):
    db = thence.connect()
    result = db.sql(ENDLESS)
    for use in [result.to_arrow, lambda: list(result), lambda: result.write(tmp_path / "o.csv")]:
        # The timer needs the GIL to fire.
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            use()
    assert not list(tmp_path.iterdir())
    assert list(db.sql("SELECT 1").rows()) == [(1,)]


def test_long_work_shows_progress_on_a_terminal():
    ours, theirs = pty.openpty()
    program = f"import thence; thence.connect().sql({ENDLESS!r}).to_arrow()"
    with subprocess.Popen([sys.executable, "-c", program], stderr=theirs) as child:
        os.close(theirs)
        try:
            assert os.read(ours, 100).startswith(b"\rthence ")
        finally:
            child.kill()


def test_threads_share_a_connection():
    db = thence.connect()

    def work(n):
        db.view(f"v{n}", "SELECT count(*) FROM range(?)", [n])
        return next(db.sql(f"FROM v{n}").rows())[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(20))) == list(range(20))


def test_a_panic_is_an_exception():
    # The index is past the end of the dictionary, which nothing checks on the way in.
    broken = pa.DictionaryArray.from_arrays(pa.array([9]), pa.array([1.5]), safe=False)
    db = thence.connect()
    db.source("t", pa.table({"x": broken}))
    with pytest.raises(thence.Error):
        db.sql("SELECT x + 1 FROM t").to_arrow()
    with pytest.raises(thence.LimitError):
        db.sql("SELECT " + "(" * 100_000 + "1" + ")" * 100_000)


def test_needs_no_other_library(tmp_path):
    program = """
import sys
sys.modules.update(dict.fromkeys(["pandas", "polars", "pyarrow", "numpy"]))
import thence
open("a.csv", "w").write("t,v\\n1,a\\n3,b\\n")
result = thence.join("a.csv", "a.csv", at="t", known="t", strict=True, select="v_right")
print(list(result.rows()))
try:
    result.to_polars()
except ImportError as error:
    print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed.startswith("[(None,), ('a',)]\n") and "pip install polars" in printed
