"""The exceptions that forearm raises deliberately."""


class ForearmError(Exception):
    """A run cannot continue. The message names the cause and the next step."""


class InputError(ForearmError):
    """A model, file or setting that the user supplied is invalid."""
