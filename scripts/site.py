"""Hooks for MkDocs, by which pages that are written as plain Markdown also serve as the site.

The README, the changelog and the scripts in docs/examples become pages. Blocks of `math` become MathML, which a browser
typesets without a script or a network.
"""

import re
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {
        name: (ROOT / source).read_text("utf-8").replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")
        for name, source in [("index.md", "README.md"), ("changelog.md", "CHANGELOG.md")]
    }
    for script in (ROOT / "docs" / "examples").glob("*.py"):
        code = script.read_text("utf-8")
        pages[f"examples/{script.stem}.md"] = f"# {script.name}\n\n[Download]({script.name})\n\n```python\n{code}```\n"
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    def typeset(block: re.Match[str]) -> str:
        return f'<div class="formula">{convert(block[1], display="block")}</div>'

    markdown = re.sub(r"\]\(examples/(\w+)\.py\)", r"](examples/\1.md)", markdown)
    return re.sub(r"```math\n(.*?)\n```", typeset, markdown, flags=re.DOTALL)
