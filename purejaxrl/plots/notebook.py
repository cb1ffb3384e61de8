"""Display of a changing figure in a Jupyter notebook."""

import sys
from typing import TYPE_CHECKING

from purejaxrl.type_aliases import Untyped

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def is_in_notebook() -> bool:
    """Returns whether this process is a notebook kernel."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


class NotebookOutput:
    """A single cell output, which is created on first use and then updated in place."""

    def __init__(self) -> None:
        self._display_handle: Untyped = None

    def show_figure(self, figure: "Figure") -> None:
        """Replaces the contents of the output with `figure`."""
        from IPython.display import display

        self._display_handle = self._display_handle or display({}, raw=True, display_id=True)
        self._display_handle.update(figure)
