"""The `framecost` program."""

import signal


def main() -> None:
    # Python's own handler would print a traceback for Ctrl-C during the import below. The system's default ends the
    # process quietly, until the command line sets its own handler.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from framecost import cli

    cli.main()


if __name__ == "__main__":
    main()
