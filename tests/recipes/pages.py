"""Taking a recipe's code from its page, so that the tests run what readers copy."""

import re

from tests.support.tools import ROOT


def section(page, heading):
    text = (ROOT / "docs" / page).read_text()
    return text.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def blocks(text):
    """The Python blocks by their first line's comment, such as "settings.py". "" has none."""
    return dict(re.findall(r"^```python\n(?:# ([^\n]*)\n)?(.*?)^```", text, re.S | re.M))
