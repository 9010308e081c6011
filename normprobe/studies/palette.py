"""Writes a page with palette PNGs, a third of the size, since the studies' are kept in git."""

from contextlib import suppress
from pathlib import Path

from PIL import Image, UnidentifiedImageError
from PIL.PngImagePlugin import PngInfo

from normprobe.report.document import Page
from normprobe.report.figure_files import FOLDER
from normprobe.report.page import write_page


def write_small_page(page: Page, folder: Path) -> None:
    write_page(page, folder)
    for path in (folder / FOLDER).glob("*.png"):
        with suppress(UnidentifiedImageError, IsADirectoryError):  # Then it is a user's file.
            _shrink(path)


def _shrink(path: Path) -> None:
    with Image.open(path) as image:
        signature = image.info.get("Software", "")
        if path.is_symlink() or not signature.endswith(f"<{path.name}>"):
            return
        small = image.convert("RGB").quantize(method=Image.Quantize.FASTOCTREE)
    # Quantizing blends the white background with its neighbours.
    small.putpalette([255 if level > 252 else level for level in small.getpalette() or []])
    info = PngInfo()
    info.add_text("Software", signature)
    small.save(path, pnginfo=info)
