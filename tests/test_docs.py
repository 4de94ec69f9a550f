"""The Python examples of each page run, in order, in one new interpreter."""

import re

import pytest

from support import ROOT, output_of

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


# tests/cluster runs those that need several nodes.
ON_ONE_NODE = [page for page in PAGES if examples(page) and page.name != "cluster.md"]


@pytest.mark.parametrize("page", ON_ONE_NODE, ids=lambda page: page.name)
def test_examples_run(page, daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORD_SOCKET", daemon.socket)
    script = tmp_path / "page.py"
    script.write_text(
        examples(page) + '\nif __name__ == "__main__":\n    print("reached the end")\n'
    )
    output = output_of(
        "os.execv(sys.executable, [sys.executable, sys.argv[1]])", script, cwd=tmp_path
    )
    assert output.endswith("reached the end")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_tests_that_are_named_exist():
    named = re.findall(r"`([\w/]+\.(?:py|c))::(\w+)`", (ROOT / "docs/reliability.md").read_text())
    assert named
    for file, test in named:
        assert f" {test}(" in (ROOT / "tests" / file).read_text()
