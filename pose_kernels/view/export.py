"""PNG and GIF export."""

from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import matplotlib.style
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from PIL import Image
from tqdm import tqdm

from .renderer import SceneRenderer
from .scene import Scene
from .style import COLORS, HEAD_TINT, INFERRED_TINT, LEFT_TINT, TRACK_COLORS
from .viewpoint import Viewpoint

Size = tuple[int, int]  # width and height in pixels

_DIAGONAL_INCHES = 9.0  # constant, so that text and lines keep their proportions at any size


def write_png(file: BinaryIO, scene: Scene, viewpoint: Viewpoint, size: Size, title: str) -> None:
    """Write the first frame of `scene`."""
    (image,) = _render_frames(scene, viewpoint, size, title, [0])
    image.save(file, "png")


def write_gif(
    file: BinaryIO, scene: Scene, viewpoint: Viewpoint, size: Size, title: str, fps: float
) -> None:
    """Write all frames of `scene` as a loop, at `fps` images per second."""
    rows = tqdm(range(len(scene.frames)), unit="frame", leave=False, disable=None)
    palette, images = _make_palette(scene), _render_frames(scene, viewpoint, size, title, rows)
    first, *rest = (image.quantize(palette=palette, dither=Image.Dither.NONE) for image in images)
    # GIF durations are in centiseconds. Rounding the timestamps preserves the mean rate.
    centiseconds = np.diff(np.round(100 * np.arange(len(scene.frames) + 1) / fps)).clip(2, 60_000)
    duration = (10 * centiseconds).astype(int).tolist() if rest else 1000
    first.save(file, "gif", save_all=True, append_images=rest, duration=duration, loop=0)


def _render_frames(
    scene: Scene, viewpoint: Viewpoint, size: Size, title: str, rows: Iterable[int]
) -> Iterator[Image.Image]:
    """Yield an image per row. The static background is drawn once."""
    with matplotlib.style.context("default"):
        dpi = float(np.hypot(*size)) / _DIAGONAL_INCHES
        # The half pixel prevents truncation from losing a row or column.
        figure = Figure((np.add(size, 0.5) / dpi).tolist(), dpi, facecolor=COLORS["background"])
        canvas: Any = FigureCanvasAgg(figure)
        renderer = SceneRenderer(figure.add_axes((0, 0, 1, 1)), scene, viewpoint)
        caption: Any = {"y": 0.018, "size": 8, "color": COLORS["text"], "parse_math": False}
        figure.text(0.015, s=title, **caption)
        canvas.draw()
        background = canvas.copy_from_bbox(figure.bbox)
        for row in rows:
            canvas.restore_region(background)
            status = f"frame {scene.frames[row]}  ·  tiles {scene.tile_size:g} m"
            counter = figure.text(0.985, s=status, ha="right", **caption)
            for artist in [counter, *renderer.draw_people(row)]:
                figure.draw_artist(artist)
                artist.remove()
            yield Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def _make_palette(scene: Scene) -> Image.Image:
    """Return each color with a ramp to the floor's. All frames share it, to prevent flicker."""
    white, floor = (np.array(to_rgb(COLORS[name])) for name in ("background", "floor"))
    colors = [*map(to_rgb, COLORS.values()), *np.linspace(to_rgb(COLORS["text"]), white, 14)]
    for index in np.unique(scene.track_id[scene.track_id >= 0] % len(TRACK_COLORS)):
        color = np.array(to_rgb(TRACK_COLORS[index]))
        colors += [color + tint * (white - color) for tint in (LEFT_TINT, HEAD_TINT, INFERRED_TINT)]
        colors += [*np.linspace(color, floor, 8, endpoint=False)]
    palette = Image.new("P", (1, 1))
    palette.putpalette(np.round(255 * np.array(colors)).astype(np.uint8).tobytes())
    return palette
