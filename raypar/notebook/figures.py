"""The ranks' backend for matplotlib: figures go to the notebook."""

from __future__ import annotations

import base64
import io
import sys
from typing import Any

from matplotlib._pylab_helpers import Gcf
from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg

from raypar.notebook import wire

FigureCanvas = FigureCanvasAgg
FigureManager = FigureManagerBase


def show(*args: Any, **kwargs: Any) -> None:
    for manager in Gcf.get_all_fig_managers():
        show_figure(manager.canvas.figure)


def show_figure(figure: Any) -> None:
    picture = io.BytesIO()
    Gcf.destroy_fig(figure)  # First, so that one that cannot be drawn does not fail every later cell.
    figure.savefig(picture, format="png", bbox_inches="tight")
    sys.stdout.write(
        wire.pack({"image/png": base64.b64encode(picture.getvalue()).decode(), "text/plain": repr(figure)})
    )
