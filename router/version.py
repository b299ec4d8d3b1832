"""The version of the installed kvferry."""

from importlib import metadata


def version() -> str:
    try:
        return metadata.version("kvferry")
    except metadata.PackageNotFoundError:
        return "unknown"
