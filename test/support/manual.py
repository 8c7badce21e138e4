"""The manual's Python examples."""

import re

from support.common import ROOT_DIRECTORY


def read_examples():
    """Return the code of docs/guides/python.md by heading."""
    page = (ROOT_DIRECTORY / "docs/guides/python.md").read_text(encoding="utf-8")
    return dict(re.findall(r"(?ms)^## ([^\n]+)\n.*?^```python\n(.*?)^```", page))
