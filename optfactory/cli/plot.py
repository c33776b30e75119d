"""Draw recipes' schedules."""

from collections.abc import Mapping
from pathlib import Path

from optfactory.errors import ArgumentError, PluginError

Curve = Mapping[int, float]


def plot_curves(curves: Mapping[str, Curve], path: Path) -> None:
    """Write one panel for each curve, in the format that the path's suffix names."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise PluginError(
            "--plot needs matplotlib. Install it with: pip install 'optfactory[plot]'"
        ) from error
    figure = Figure(figsize=(7, 0.6 + 2.4 * len(curves)), layout="constrained")
    formats = figure.canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ArgumentError(f"Cannot draw {str(path)!r}. End its name in .png, .svg or .pdf.")
    for axes, (label, curve) in zip(
        figure.subplots(len(curves), squeeze=False).flat, curves.items(), strict=True
    ):
        axes.plot(list(curve), list(curve.values()))
        axes.set_ylabel(label, parse_math=False)
        axes.set_xlabel("update")
        axes.grid(alpha=0.3)
    try:
        figure.savefig(path)
    except (OSError, RuntimeError) as error:
        raise ArgumentError(f"Cannot write {str(path)!r}: {error}") from error
