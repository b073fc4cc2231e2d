"""What each command does. A command is a function, which the command line and the Python calls both call.

Commands import their machinery when they run, so that --help is instant.
"""
