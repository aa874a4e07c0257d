"""The Python examples of the README, the docs and `examples/`."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [
    page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if "```pycon" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages_print_what_they_say(page, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    text = re.sub(r"^```$", "", page.read_text(), flags=re.M)
    test = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert tried and not failed


def test_the_training_set(tmp_path):
    command = [sys.executable, ROOT / "examples/training_set.py", tmp_path / "out.png"]
    printed = subprocess.check_output(command, text=True)
    assert printed.endswith("leak_free passes\nusual leaks in day, landed, spend\n")
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
