"""The error that kshot raises for anything its user can mend."""


class KshotError(ValueError):
    """Bad input or a request that cannot be met. The message is one line: the cause, then the fix."""
