"""A `thence stream` that is running, and waiting on what it does."""

import os
import subprocess
import time
from pathlib import Path

from conftest import BINARY


def until(test, seconds=60):
    """Waits for something that is bound to happen."""
    deadline = time.monotonic() + seconds
    while not (found := test()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.01)
    return found


def text_of(path):
    return Path(path).read_text() if Path(path).exists() else ""


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


class Running:
    """Its standard output and error go to files in the current folder."""

    def __init__(self, *arguments):
        with open("stdout", "w") as out, open("stderr", "w") as errors:
            command = [BINARY, "stream", *arguments]
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=out, stderr=errors
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def send(self, text):
        self.process.stdin.write(text.encode())
        self.process.stdin.flush()

    def gives(self, expected, path="stdout"):
        until(lambda: len(text_of(path)) >= len(expected) or self.process.poll() is not None)
        assert text_of(path) == expected, text_of("stderr")

    def says(self, words):
        until(lambda: words in text_of("stderr") or self.process.poll() is not None)
        assert words in text_of("stderr")

    def checkpoints(self, folder):
        """Waits until it has begun to write a checkpoint, or has ended."""
        until(lambda: os.path.isdir(folder))
        before = os.stat(folder).st_mtime_ns
        until(lambda: os.stat(folder).st_mtime_ns != before or self.process.poll() is not None)

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)


def stream(*arguments, stdin=None, code=0):
    """Runs one to its end."""
    command = [BINARY, "stream", *arguments]
    done = subprocess.run(command, input=stdin or "", capture_output=True, text=True, timeout=120)
    assert done.returncode == code, done.stderr
    return done
