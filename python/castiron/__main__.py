"""The `castiron` command."""

import signal
import sys

from castiron import _native


def main() -> None:
    # Python's own handler would only note an interrupt, for when the command is over.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.command(sys.argv[1:]))


if __name__ == "__main__":
    main()
