"""The exception for unusable input."""


class UserError(Exception):
    """An input could not be used. `message` names the file and the cause; `notes` are further lines."""

    def __init__(self, message: str, *notes: str) -> None:
        super().__init__(message)
        for note in notes:
            self.add_note(note)


def describe_error(error: BaseException) -> str:
    """Return the first line of an exception's message."""
    if isinstance(error, MemoryError):
        return "out of memory."
    return getattr(error, "strerror", None) or str(error).strip().partition("\n")[0] or type(error).__name__
