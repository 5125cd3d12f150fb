"""The README and the manual: their code runs, and the commands and names in them exist."""

import re
from pathlib import Path

import pytest

from tests.helpers import run_program

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS = {"safetensors": r"\.save|\.load\b", "distributed": "distributed", "scipy": "scipy", "fastapi": "fastapi"}
NEEDS |= {"opentelemetry.sdk": "opentelemetry", "pandas": "pandas", "httpx": "httpx"}

# As `python -m asyncio` does it: one namespace, one loop, one context, and `await` allowed at the top level.
RUNNER = """
import ast, asyncio, inspect, os, sys, tempfile

async def run_all(blocks):
    for block in blocks:
        result = eval(block, vars(sys.modules["__main__"]))
        if block.co_flags & inspect.CO_COROUTINE:
            await result

sys.path.insert(0, os.getcwd())
blocks = [compile(source, {page!r}, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT) for source in {sources!r}]
with tempfile.TemporaryDirectory() as _folder:
    os.chdir(_folder)
    if any(block.co_flags & inspect.CO_COROUTINE for block in blocks):
        asyncio.run(run_all(blocks))
    else:
        for _block in blocks:
            exec(_block)
print("ran", {count})
"""


def blocks_of(page, language):
    """Each padded with blank lines, so that a traceback gives the page's own line numbers."""
    text = page.read_text()
    found = re.finditer(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in found]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page, "python")], ids=lambda page: page.name)
def test_the_python_blocks_of_a_page_run_in_order(page):
    sources = blocks_of(page, "python")
    for package, pattern in NEEDS.items():
        if re.search(pattern, "".join(sources)):
            pytest.importorskip(package)
    assert run_program(RUNNER.format(page=str(page), sources=sources, count=len(sources))).endswith(
        f"ran {len(sources)}"
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_make_targets_and_files_that_a_page_names_exist(page):
    text = page.read_text()
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    assert set(re.findall(r"(?:^|`)make ([\w-]+)", text, re.MULTILINE)) <= targets
    for path in re.findall(r"(?<![\w/.])(?:examples|benchmarks|tests|tools|docs)/[\w/-]+\.(?:py|md|sh)", text):
        assert (ROOT / path).exists(), path
