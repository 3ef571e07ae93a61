"""The error for misuse that spconv reports with an assertion."""


class Misuse(ValueError, AssertionError):
    """Caught by handlers written for either library."""
