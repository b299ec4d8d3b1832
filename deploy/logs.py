"""One log format for every process of a cluster."""

import logging

PACKAGES = (
    "decode_worker",
    "deploy",
    "engine",
    "hardware",
    "kvferry",
    "prefill_worker",
    "protocol",
    "router",
    "transport",
)


def log_to(handler: logging.Handler, source: str) -> None:
    """Our own packages report their choices. Libraries are heard only when they warn."""
    handler.setFormatter(
        logging.Formatter(f"%(asctime)s %(levelname)s {source}: %(message)s", "%H:%M:%S")
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)


def log_to_stderr(source: str) -> None:
    log_to(logging.StreamHandler(), source)
