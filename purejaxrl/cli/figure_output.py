"""The flag for the path of a figure, and the saving of the figure."""

from pathlib import Path
from typing import TYPE_CHECKING

from purejaxrl.cli.flags import Flag
from purejaxrl.cli.values import parse_text
from purejaxrl.plots import formats

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def build_figure_flag(description: str, *extra_suffixes: str) -> Flag:
    """Returns a flag whose path is validated during parsing, before any training or match."""

    def parse_path(args: list[str]) -> Path:
        return formats.validate_figure_path(parse_text(args), *extra_suffixes)

    return Flag(None, description, parse_path, "PATH")


def save_and_report_figure(figure: "Figure", path: Path) -> None:
    """Saves `figure` to `path`, and prints the path."""
    formats.save_figure(figure, path)
    print(f"Saved {path}")
