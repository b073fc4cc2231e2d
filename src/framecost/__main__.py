"""The `framecost` program."""

import signal


def main() -> None:
    # Until the command line has its own handler, Ctrl-C ends the process without a traceback.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from framecost import cli

    cli.main()


if __name__ == "__main__":
    main()
