"""Bearer tokens and key files, as both ends read them. No message ever shows a token."""

import os
from pathlib import Path

HEADER = "authorization"
_MAX_LENGTH = 4096


def check_token(token: object, subject: str) -> str:
    if not isinstance(token, str):
        raise TypeError(f"{subject} is a {type(token).__name__}, expected a string")
    token = token.strip()
    if not 0 < len(token) <= _MAX_LENGTH or not all("!" <= character <= "~" for character in token):
        raise ValueError(f"{subject} must be 1 to {_MAX_LENGTH} visible ASCII characters")
    return token


def read_file(path: str | os.PathLike[str], subject: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise ValueError(f"{subject} {os.fspath(path)!r} cannot be read: {error.strerror}") from None


def read_pem(path: str | os.PathLike[str], subject: str) -> bytes:
    data = read_file(path, subject)
    if b"-----BEGIN " not in data:
        raise ValueError(f"{subject} {os.fspath(path)!r} is not a PEM file")
    return data


def find_token(path: str | os.PathLike[str] | None, variable: str) -> str | None:
    """The token in the file `path`, else the one in the environment variable."""
    if path:
        text = read_file(path, "the token file").decode("utf-8-sig", errors="replace")
        return check_token(text, f"the token in {os.fspath(path)!r}")
    return check_token(os.environ[variable], variable) if os.environ.get(variable) else None


def header_value(token: str) -> str:
    return f"Bearer {token}"
