"""The errors that our own checks raise, as opposed to a ValueError or TypeError that comes from a bug."""


class BadInput(Exception):
    """An argument or a message that a check has found wrong. Callers see it as one of the two kinds below."""


class BadValue(BadInput, ValueError):
    """An input of the right type, with a value that is not allowed."""


class BadType(BadInput, TypeError):
    """An input of the wrong type."""


class DeviceError(RuntimeError):
    """A device cannot be used. The message gives the remedy."""


def one_line(error: BaseException) -> str:
    """A shard that cannot start reports one line, and CuPy's messages have many."""
    return " ".join(str(error).split())
