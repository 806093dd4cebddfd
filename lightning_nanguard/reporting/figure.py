"""The picture of a run-up: each layer's gradient norm over the steps before a failure."""

from importlib.util import find_spec
from typing import Any

from lightning_nanguard.base import text
from lightning_nanguard.checks.trend import RunUp
from lightning_nanguard.incident import Incident, title

_MAX_LABELS = 24
_LEAST_COLUMNS = 12
_RED = "#e4002b"


def draw(incident: Incident, run_up: RunUp) -> Any:
    """Return RGB pixels, or ``None`` without matplotlib or without gradients."""
    if not run_up.layers or find_spec("matplotlib") is None:
        return None
    import matplotlib
    import numpy as np
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 11}):
        figure = Figure(figsize=(9, min(8.5, 3.2 + 0.22 * len(run_up.layers))), dpi=100, layout="constrained")
        (top, corner), (heat, legend) = figure.subplots(2, 2, height_ratios=(1, 3), width_ratios=(40, 1))
        corner.axis("off")
        top.sharex(heat)
        top.plot(np.where(np.isfinite(run_up.losses), run_up.losses, np.nan), marker=".", color="#333333")
        top.set_ylabel("loss")
        top.tick_params(labelbottom=False)
        top.axvline(len(run_up.steps) - 1, color=_RED)
        culprit = "unknown" if incident.culprit is None else title(incident.culprit)
        figure.suptitle(f"Step {incident.global_step}: {_clip(culprit, 80)}", fontsize=11, fontweight="bold")
        image = _draw_norms(heat, run_up)
        figure.colorbar(image, cax=legend, label="log10 of the gradient norm")
        legend.set_visible(image.get_array().count() > 0)
        last = len(run_up.steps) - 1
        heat.set_xlim(min(0, last - _LEAST_COLUMNS) - 0.5, last + 0.5)
        _label_axes(heat, run_up, incident)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        return np.asarray(canvas.buffer_rgba())[..., :3].copy()


def _draw_norms(axes: Any, run_up: RunUp) -> Any:
    import numpy as np

    norms = np.array(list(run_up.layers.values()))
    is_bad = ~np.isfinite(norms)
    logs = np.ma.log10(np.ma.masked_array(np.where(is_bad, 0, norms), is_bad))
    image = axes.imshow(logs, aspect="auto", interpolation="nearest", cmap="viridis")
    overlay = np.zeros((*norms.shape, 4))
    overlay[is_bad] = (0.89, 0, 0.17, 1)
    axes.imshow(overlay, aspect="auto", interpolation="nearest")
    return image


def _guilty_rows(names: list[str], module: str | None) -> list[int]:
    """An op in a module without weights is marked by the layers of its parent."""
    while module:
        if rows := [row for row, name in enumerate(names) if f"{name}.".startswith(f"{module}.")]:
            return rows
        module = module.rpartition(".")[0]
    return []


def _label_axes(axes: Any, run_up: RunUp, incident: Incident) -> None:
    names, last = list(run_up.layers), len(run_up.steps) - 1
    columns = list(range(last, -1, -max(1, round(len(run_up.steps) / 8))))
    axes.set_xticks(columns, [f"{run_up.steps[i]}" + ("\nbad" if i == last else "") for i in columns])
    axes.get_xticklabels()[0].set_color(_RED)
    axes.set_xlabel("global step (red: NaN or Inf)")

    guilty = _guilty_rows(names, None if incident.culprit is None else incident.culprit.module)
    spacing = -(-len(names) // _MAX_LABELS)
    rows = [row for row in range(0, len(names), spacing) if not guilty or abs(row - guilty[0]) >= spacing] + guilty[:1]
    axes.set_yticks(rows, [_clip(text.printable(names[row]), 36) for row in rows])
    if guilty:
        axes.get_yticklabels()[-1].set(color=_RED, fontweight="bold")
        margin = max(0.5, len(names) / 100)  # so that the frame never hides the rows inside it
        axes.axhspan(guilty[0] - margin, guilty[-1] + margin, fill=False, edgecolor="white", linestyle="--")


def _clip(label: str, length: int) -> str:
    return label if len(label) <= length else "…" + label[1 - length :]
