"""The ``ringd`` command, which becomes the program that lies beside the library."""

import os
import signal
import sys

from ringd._library import program_path


def main() -> None:
    program = program_path()
    # Python ignores these, and the program's children would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(program, ["ringd", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"ringd: cannot run {program}: {error.strerror}; install the package again")


if __name__ == "__main__":
    main()
