import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parent.parent.parent / "docs/python.md"


@pytest.mark.skipif(not PAGE.exists(), reason="the tests are not in a checkout")
def test_the_examples_run():
    examples = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    assert examples
    exec("".join(examples), {})  # noqa: S102
