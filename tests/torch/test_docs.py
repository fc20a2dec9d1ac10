import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["torch.md", "torch-modules.md", "migrating.md"])
def test_the_pages_examples_run(page, tmp_path, monkeypatch):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks), page, "exec"), {"__name__": "page"})
