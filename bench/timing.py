"""Runs tools in turn on one job, and prints their medians beside each other."""

import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Tool:
    command: list[str | Path]
    out: Path
    self_timed: bool  # it prints its own seconds, which leave out its start-up


@dataclass(frozen=True)
class Figures:
    seconds: float
    peak_mb: int
    out_mb: int
    fingerprint: Hashable


def warm_start(gigabytes: int = 6) -> None:
    """Flushes what the last tool has left unwritten, and touches more memory than any tool will. A
    virtual machine may have given its idle pages back to its host, and the first touch of such a
    page is many times as slow. Huge pages serve tools that use either size."""
    os.sync()
    with mmap.mmap(-1, gigabytes << 30, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(len(memory) // mmap.PAGESIZE)


def cold_start() -> None:
    """Waits for a virtual machine to give its idle pages back."""
    time.sleep(15)


def measure(tool: Tool) -> tuple[float, int] | None:
    """Seconds and peak resident MB of one run, or None if it fails."""
    tool.out.unlink(missing_ok=True)
    with tempfile.NamedTemporaryFile("r") as usage:
        timed = ["/usr/bin/time", "-f", "%M", "-o", usage.name, *tool.command]
        start = time.perf_counter()
        done = subprocess.run(timed, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - start
        if done.returncode:
            print(*done.stderr.splitlines()[-12:], sep="\n", file=sys.stderr)
            return None
        return float(done.stdout) if tool.self_timed else seconds, int(usage.read()) // 1024


def race(
    job: str,
    tools: dict[str, Tool],
    runs: int,
    fingerprint: Callable[[Path], Hashable],
    start: Callable[[], None] = lambda: None,
) -> dict[str, Figures]:
    """The figures of the tools that finish. Exits if their results differ."""
    taken: dict[str, list[tuple[float, int]]] = {name: [] for name in tools}
    for _ in range(runs):
        for name in list(taken):
            tools[name].out.unlink(missing_ok=True)
            start()
            if run := measure(tools[name]):
                taken[name].append(run)
            else:
                print(f"{job:10}{name:17} failed", flush=True)
                del taken[name]
    found = {}
    for name, figures in taken.items():
        out = tools[name].out
        seconds, peak = statistics.median(s for s, _ in figures), max(mb for _, mb in figures)
        size = out.stat().st_size >> 20
        found[name] = Figures(seconds, peak, size, fingerprint(out))
        print(f"{job:10}{name:17}{seconds:7.2f} s{peak:7} MB peak{size:6} MB out", flush=True)
        out.unlink()
    if len({figures.fingerprint for figures in found.values()}) > 1:
        sys.exit(f"the results differ: { {name: f.fingerprint for name, f in found.items()} }")
    return found


def leads(results: dict[str, dict[str, Figures]], ours: int, need: float) -> int:
    """Prints each lead, and returns 1 if one is under `need` or fewer than `ours` finished."""
    short = False
    for job, found in results.items():
        thence_tools = [tool for tool in found if tool.startswith("thence")]
        peers = [figures.seconds for tool, figures in found.items() if tool not in thence_tools]
        short |= len(thence_tools) < ours
        for tool in thence_tools if peers else []:
            lead = min(peers) / found[tool].seconds
            print(f"{job}: {tool} leads the fastest peer by {lead:.2f}x")
            short |= lead < need
    return int(short)
