"""`python -m truestep`, and the `truestep` command."""

import sys


def run() -> int:
    try:
        from truestep.tools.cli.main import main  # here, so that Ctrl-C is quiet during the imports too

        return main()
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(run())
