"""The file formats of figures, and saving to them. This module does not import matplotlib."""

from pathlib import Path
from typing import TYPE_CHECKING

from purejaxrl.errors import ConfigError
from purejaxrl.paths import StrPath, to_local_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FIGURE_SUFFIXES = (".png", ".pdf", ".svg")


def validate_figure_path(path: StrPath, *extra_suffixes: str) -> Path:
    """Returns `path` as a local path, or raises `ConfigError` for an unsupported suffix.

    Callers validate the path before training, so that an invalid one wastes no computation.
    """
    local_path = to_local_path("the figure path", path)
    suffixes = (*extra_suffixes, *_FIGURE_SUFFIXES)
    if local_path.suffix.lower() not in suffixes:
        raise ConfigError(f"the figure path must end in {', '.join(suffixes)}, got {local_path}")
    return local_path


def save_figure(figure: "Figure", path: Path) -> None:
    """Saves `figure` to `path`, and creates the parent directory if it is missing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
