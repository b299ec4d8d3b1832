"""Finds the JSON texts of a trace in a file, a folder or a tar archive."""

import lzma
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath

from kvferry.text_file import check_size, decode_text, read_text
from protocol.errors import ConfigError

MAX_TRACE_BYTES = 8 << 30
_JSON = (".json", ".jsonl")
_ARCHIVES = (".tar", ".tar.xz", ".tar.gz", ".tar.bz2", ".tgz", ".txz")


def trace_texts(path: Path) -> Iterator[tuple[str, str]]:
    """Yield each file's name, for messages, and its text."""
    total = 0
    for name, text in _texts(path):
        if (total := total + len(text)) > MAX_TRACE_BYTES:
            raise ConfigError(f"{path} holds more than {MAX_TRACE_BYTES >> 30} GiB of JSON")
        yield name, text


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_ARCHIVES)


def _texts(path: Path) -> Iterator[tuple[str, str]]:
    try:
        if path.is_dir():
            files = sorted(file for file in path.iterdir() if _is_json(file))
            if not files:
                raise ConfigError(f"{path} holds no .json or .jsonl file")
            yield from ((str(file), read_text(file)) for file in files)
        elif is_archive(path):
            yield from _members(path)
        else:
            yield str(path), read_text(path)
    except (tarfile.TarError, lzma.LZMAError, zlib.error, EOFError):
        raise ConfigError(f"{path} is not a tar archive, or is cut short or damaged") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror or error}") from None


def _members(path: Path) -> Iterator[tuple[str, str]]:
    with tarfile.open(path) as archive:
        for member in archive:
            wanted = member.isfile() and _is_json(PurePath(member.name))
            if wanted and (file := archive.extractfile(member)):
                name = f"{path}:{member.name}"
                check_size(name, member.size)
                yield name, decode_text(name, file.read())


def _is_json(file: PurePath) -> bool:
    """Hidden files are left out: macOS adds one beside each file that it copies or packs."""
    return file.suffix.lower() in _JSON and not file.name.startswith(".")
