"""The outcome of a check. A "note" is a limit that need not stop anyone from serving."""

from typing import Any, Literal

from msgspec import Struct

from transport.check import describe


class Verdict(Struct, frozen=True, omit_defaults=True):
    """The outcome of one check, which is one line of the doctor's output."""

    name: str
    status: Literal["ok", "note", "failed"]
    detail: str
    fix: str = ""
    cause: str | None = None
    gb_per_s: float | None = None
    matrix: list[list[str]] | None = None  # Its first row and column name the targets and writers.


def transfer_verdict(name: str, report: dict[str, Any]) -> Verdict:
    if report["ok"]:
        return Verdict(name, "ok", describe(report), gb_per_s=report["gb_per_s"])
    return Verdict(name, "failed", report["detail"], report["fix"], report["cause"])
