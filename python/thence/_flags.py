"""Keyword arguments as the command's flags, so that one parser reads both."""

import os
from collections.abc import Mapping
from typing import Any

from thence import _values
from thence._errors import UsageError

_SWITCHES = {"strict", "inner", "pad_rows", "follow"}
_PATHS = {"output", "temp_dir", "checkpoint", "late_file", "rejects"}


def flags(options: Mapping[str, Any]) -> list[str]:
    found = []
    for name, given in options.items():
        flag = "--" + name.replace("_", "-")
        if name in _SWITCHES:
            found += [flag] if given else []
            continue
        for side, value in given.items() if isinstance(given, Mapping) else [(None, given)]:
            if side not in (None, "left", "right"):
                raise UsageError(f'{name} names the side {side!r}\nhelp: say "left" or "right"')
            if name in _PATHS and value is not None:
                value = "./-" if value == "-" else os.path.expanduser(value)
            for text in _values.names(value) if name == "text" else [_values.text(value)]:
                found += [] if text is None else [f"{flag}={side + '=' if side else ''}{text}"]
    return found
