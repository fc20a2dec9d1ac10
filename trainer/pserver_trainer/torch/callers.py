"""Tells which library is calling, where torch offers no hook and the right answer depends on who asks."""

import sys


def caller() -> str:
    """The name of the Python module that called the function that calls this."""
    return str(sys._getframe(2).f_globals.get("__name__"))
