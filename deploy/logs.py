"""One log format for every process of a cluster."""

import contextlib
import json
import logging
from datetime import datetime, timezone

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
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def log_to(handler: logging.Handler, source: str, log_format: LogFormat = "text") -> None:
    """Send all logs to `handler`: our packages' from INFO up, and libraries' from WARNING up."""
    text = logging.Formatter(f"%(asctime)s %(levelname)s {source}: %(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonFormatter(source) if log_format == "json" else text)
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
