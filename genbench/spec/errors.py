"""The failures that genbench expects, and reports without a traceback."""


class BadInput(Exception):
    """The request cannot run as given. The message names the remedy; the exit code is 2."""


class ModelUnavailable(BadInput):
    """A model could not be found, fetched or read."""


class DeviceLost(BadInput):
    """The host keeps the device from this process. No fault of the case's, so `resume` runs it again."""


class CannotStart(Exception):
    """The checks before a run failed, through no fault in the request."""


class Unsupported(Exception):
    """A sound request that this model, engine or target cannot serve. A finding, not a fault."""


class DoesNotFit(Exception):
    """The sizes alone show that the device's memory is too small. The case is skipped."""


def summarize(error: BaseException, limit: int = 400) -> str:
    """One line for an exception that a library raised."""
    text = " ".join(str(error).split())
    if len(text) > limit:
        text = text[:limit] + "..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
