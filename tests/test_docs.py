"""Run every Python code block of README.md and docs/*.md."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CODE_BLOCKS = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", CODE_BLOCKS)
def test_code_blocks_run_and_print(page, capsys):
    exec("\n".join(CODE_BLOCKS[page]), {"__name__": "__main__"})
    assert capsys.readouterr().out
