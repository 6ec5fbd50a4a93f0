"""A refusal is written for the command line, but a suite and Python give the same options by their keys."""

import re
from collections.abc import Container, Iterator
from contextlib import contextmanager

from genbench.spec.errors import BadInput, CannotStart

# A command in backticks is for a shell, whoever reads it.
_FLAG = re.compile(r"`[^`]*`|(?<![^\s(])--([a-z][a-z-]*)")


@contextmanager
def flags_as_keys(keys: Container[str]) -> Iterator[None]:
    """A refusal raised within says `max_length` for --max-length, if that is one of `keys`."""

    def as_key(match: re.Match[str]) -> str:
        key = (match[1] or "").replace("-", "_")
        return key if key in keys else match[0]

    try:
        yield
    except (BadInput, CannotStart) as error:
        error.args = (_FLAG.sub(as_key, str(error)),)
        raise
