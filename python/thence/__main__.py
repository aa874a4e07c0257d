"""The `thence` command."""

import sys

from thence import _native


def main() -> int:
    return _native.main(["thence", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
