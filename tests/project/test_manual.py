"""The manual stays short, current and connected."""

import re

import pytest

from docs import build
from tests.support.serving import ROOT

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_reference_is_current():
    assert build.PAGE.read_text() == build.render(), "run python -m docs.build"


@pytest.mark.parametrize("page", [*MANUAL, ROOT / "tests/chaos/README.md"], ids=lambda p: p.name)
def test_every_relative_link_and_anchor_resolves(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= 18_000
