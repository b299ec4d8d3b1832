"""The errors, grouped by whose fault they are. A bug is none of these, and keeps its traceback."""


class KvferryError(Exception):
    """An error whose message is complete, and fit to show to a user without a traceback."""


class ConfigError(KvferryError):
    """The settings, the model or the machine cannot work. Trying again will not help."""


class WireError(KvferryError):
    """A peer sent something malformed, unauthenticated or out of range."""


class UnreachableError(KvferryError):
    """A router or the controller gave no answer. It may be restarting."""


class TransportError(KvferryError):
    """Bytes could not be moved to a peer."""


class RankError(KvferryError):
    """Another rank of this worker is gone or late, so the whole worker must be replaced."""
