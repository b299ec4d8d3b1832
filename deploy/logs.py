"""One log format for every process of a cluster."""

import atexit
import contextlib
import functools
import json
import logging
import os
import sys
from collections.abc import Callable
from datetime import datetime, timezone

from deploy.log_stream import LogStream
from protocol.cluster import LogFormat

PACKAGES = (
    "decode_worker",
    "deploy",
    "engine",
    "hardware",
    "kv_connector",
    "kvferry",
    "prefill_worker",
    "protocol",
    "router",
    "transport",
    "worker",
)
_EXIT_WAIT_S = 2.0


class _JsonFormatter(logging.Formatter):
    """Formats each record as one line of JSON, for `--log-format json`."""

    def __init__(self, source: str) -> None:
        super().__init__()
        self._source = source

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, timezone.utc)
        line = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "source": self._source,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def _formatter(source: str, log_format: LogFormat) -> logging.Formatter:
    text = logging.Formatter(f"%(asctime)s %(levelname)s {source}: %(message)s", "%H:%M:%S")
    return _JsonFormatter(source) if log_format == "json" else text


def dropped_notice(source: str, log_format: LogFormat, lines: int) -> str:
    message = "%d log lines were dropped, because the log was full, paused or closed"
    record = logging.LogRecord(__name__, logging.WARNING, "", 0, message, (lines,), None)
    return _formatter(source, log_format).format(record)


def protect_output(
    source: str, log_format: LogFormat, on_drop: Callable[[int], None] = lambda lines: None
) -> None:
    """From now on, nothing that this process prints or logs can block it or raise."""
    # If a standard descriptor were closed, a socket would take its number, and get the log.
    while (spare := os.open(os.devnull, os.O_RDONLY)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    notice = functools.partial(dropped_notice, source, log_format)
    errors = LogStream(2, notice, on_drop)
    # One queue for one file keeps the lines in order.
    output = errors if os.path.sameopenfile(1, 2) else LogStream(1, notice, on_drop)
    sys.stdout, sys.stderr = output, errors
    for stream in {output, errors}:
        atexit.register(stream.drain, _EXIT_WAIT_S)


def log_to(handler: logging.Handler, source: str, log_format: LogFormat = "text") -> None:
    """Send all logs to `handler`: our packages' from INFO up, and libraries' from WARNING up."""
    handler.setFormatter(_formatter(source, log_format))
    logging.captureWarnings(log_format == "json")
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)


def log_to_stderr(source: str, log_format: LogFormat = "text") -> None:
    log_to(logging.StreamHandler(), source, log_format)


def as_json_line(line: str, source: str) -> str:
    """Wrap relayed output in JSON unless it is JSON. Ray and native libraries write plain text."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(json.loads(line), dict):
            return line
    record = logging.LogRecord("output", logging.INFO, "", 0, line, None, None)
    return _JsonFormatter(source).format(record)
