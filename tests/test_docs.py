"""The docs' examples run, and their links lead somewhere."""

import re
import subprocess
import sys

import pytest

import stepwatch
from support import EXAMPLES, ROOT, run_script

PAGES = {
    str(page.relative_to(ROOT)): page for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
}


def blocks(page):
    """Return a page's Python blocks, except those that tests/integrations runs."""
    found = re.findall(r"(?ms)^(<!-- integration -->\n+)?```python\n(.*?)^```", page.read_text())
    return [code for marked, code in found if not marked]


def case_of(name):
    """An example that forbids blocking fails if a busy machine holds its loop."""
    is_timed = any("forbid_blocking(" in code for code in blocks(PAGES[name]))
    return pytest.param(name, marks=[pytest.mark.realtime] if is_timed else [])


@pytest.mark.server
@pytest.mark.parametrize("name", [case_of(name) for name in sorted(PAGES) if blocks(PAGES[name])])
def test_a_pages_examples_run(name, tmp_path):
    calls = "\n[value() for name, value in list(globals().items()) if name.startswith('test_')]\n"
    result = run_script(tmp_path, "\n".join(blocks(PAGES[name])) + calls)
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("name", sorted(PAGES))
def test_a_pages_links_lead_somewhere(name):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_every_public_name_is_in_the_docs():
    text = "".join(page.read_text() for page in PAGES.values())
    names = [*stepwatch.__all__, *stepwatch.exporters.__all__, *stepwatch.testing.__all__]
    assert [name for name in names if not re.search(rf"\b{name}\b", text)] == []


def test_nothing_says_to_install_the_package_by_its_name():
    """It is not on PyPI, so its name finds nothing there, or a stranger's package."""
    by_name = re.compile(r"""(install|add)( -\S+)*[\s'"\\]+stepwatch\b(?!\S* ?@)""")
    paths = [*PAGES.values(), *ROOT.glob("src/**/*.py"), *EXAMPLES.glob("*.py")]
    assert [path for path in paths if by_name.search(path.read_text())] == []


@pytest.mark.server
@pytest.mark.realtime
def test_the_demo():
    command = [sys.executable, EXAMPLES / "demo.py"]
    output = subprocess.run(command, capture_output=True, text=True, timeout=240, check=True).stdout
    lines = (EXAMPLES / "untouched.py").read_text().splitlines()
    [line] = [number for number, text in enumerate(lines, 1) if "model.predict" in text]
    report, comparison = " ".join(output.split()).split("$ stepwatch compare")
    assert re.search(rf"event loop.{{0,200}}untouched.py:{line}\b", report)
    assert re.search(r"`classify` holds the GIL .{0,80} Run \d+ workers", report)
    # How much faster it is depends on the machine, so benchmarks/advice.py checks that.
    counted = map(float, re.findall(r"clients counted (\d+) requests", report))
    served = re.search(r"requests a second served ([\d.]+) ([\d.]+)", comparison).groups()
    assert list(map(float, served)) == pytest.approx(list(counted), rel=0.1)
