import re

import pytest

from tests.docs.pages import MANUAL, PAGES, name_of, prose
from tests.tool import ROOT


def links(page):
    """The file and the anchor of each relative link."""
    targets = re.findall(r"\]\(([^):\s]+)\)", re.sub(r"`.*?`", "", prose(page)))
    parts = (target.partition("#") for target in targets)
    return [((page.parent / file).resolve() if file else page, anchor) for file, _, anchor in parts]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    return [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The C++ part\n[a](#the-c-part) [b](page.md#gone) ![c](gone.png)")
    assert broken_links(page) == ["page.md#gone", "gone.png#"]


@pytest.mark.parametrize("index", [ROOT / "README.md", ROOT / "docs/README.md"], ids=name_of)
def test_the_indexes_list_every_page(index):
    assert set(MANUAL) - {file for file, _ in links(index)} <= {index}
