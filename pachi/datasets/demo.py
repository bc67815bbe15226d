"""The demo slide, assembled from the H&E picture that the tiatoolbox package carries."""

from pathlib import Path

from pachi.datasets.discovery import Slide

DEMO_FINGERPRINT = "demo-1"
DEMO_MPP = 0.5
DEMO_NOTE = (
    "Demo, not a patient's slide: one sample picture, repeated on glass at a nominal pixel size. "
    "Its call means nothing."
)
_LAYOUT = (" ## ", "####", "### ")


def demo_slide(folder: Path) -> Slide:
    return Slide("demo", str(folder / "demo.tiff"), extra={"note": DEMO_NOTE})


def write_demo(path: Path) -> None:
    import numpy as np

    from pachi._plumbing.pixels import sample_picture
    from pachi.slides.pyramid import write_pyramid

    picture = sample_picture()
    side, margin = len(picture), len(picture) // 2
    shape = len(_LAYOUT) * side + 2 * margin, len(_LAYOUT[0]) * side + 2 * margin, 3
    pixels = np.full(shape, 244, np.uint8)
    for row, column in np.argwhere(np.array([list(line) for line in _LAYOUT]) == "#"):
        # Mirrored, so that neighbours meet without a seam.
        piece = picture[:: 1 - 2 * (row % 2), :: 1 - 2 * (column % 2)]
        pixels[margin + row * side :, margin + column * side :][:side, :side] = piece
    write_pyramid(path, pixels, DEMO_MPP)
