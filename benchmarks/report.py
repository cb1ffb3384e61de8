"""Regenerates the manual's tables and figures from `results/`. It does not import JAX.

In each page, the text between `<!-- name arguments -->` and `<!-- end -->` is replaced by
`doc_tables.RENDERERS[name](*arguments)`.
"""

import re
from pathlib import Path

from doc_figures import plot_minatar_curves, plot_time_to_score
from doc_tables import RENDERERS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FIGURES = {"time-to-score.png": plot_time_to_score, "minatar.png": plot_minatar_curves}
_GENERATED_SECTION = re.compile(r"<!-- (\w+)(.*?) -->\n.*?<!-- end -->", re.DOTALL)


def render_tables(text):
    """Returns the Markdown `text` with each generated section rendered from the result files."""

    def render_section(match):
        name, arguments = match.groups()
        return f"<!-- {name}{arguments} -->\n{RENDERERS[name](*arguments.split())}\n<!-- end -->"

    return _GENERATED_SECTION.sub(render_section, text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(render_tables(page.read_text("utf-8")), "utf-8")
    for filename, plot_figure in FIGURES.items():
        plot_figure().savefig(ROOT / "docs" / "figures" / filename)
