"""One name stands for one thing."""

import re
from collections import defaultdict

from support import ROOT


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for path in (ROOT / "src").rglob("*.py"):
        for name in re.findall(r"(?m)^ *class (\w+)[(:\[]", path.read_text()):
            files[name].append(str(path.relative_to(ROOT)))
    assert len(files) > 100
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
