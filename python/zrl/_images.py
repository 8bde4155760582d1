"""Writes the images of rows that are held in Python to files beside the rows' own."""

import base64
import hashlib
import io
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

IMAGE_COLUMNS = ("image", "images")
PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


def is_pil_image(value: Any) -> bool:
    # Pillow is optional, and only a program that has imported it can hold one of its images.
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def without_decoding(data: Any) -> Any:
    """Makes a `datasets.Dataset` yield its images' files, which are smaller and faster than their pixels."""
    datasets = sys.modules.get("datasets")
    # A transform of the user's may need the pixels.
    if datasets is None or not isinstance(data, datasets.Dataset) or data.format["type"] is not None:
        return data
    for name, feature in data.features.items():
        if isinstance(feature, datasets.Image):
            data = data.cast_column(name, datasets.Image(decode=False))
        elif isinstance(getattr(feature, "feature", None), datasets.Image):
            data = data.cast_column(name, datasets.List(datasets.Image(decode=False)))
    return data


class ImageFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def in_cell(self, column: str, value: Any) -> Any:
        """Returns a cell with a path for each image. The user's own paths start at the working directory."""
        if column.lower() in IMAGE_COLUMNS:
            return self._reference(value)
        if isinstance(value, list | tuple):
            return [self.in_cell(column, item) for item in value]
        if not isinstance(value, Mapping):
            return value
        is_image_part = isinstance(value.get("type"), str) and value["type"] in ("image", "image_url")
        if is_image_part or (set(value) == {"bytes", "path"}):
            return self._reference(value)
        return {key: self.in_cell(column, item) for key, item in value.items()}

    def save(self, image: Any) -> str:
        """Writes a PIL image or a file's bytes, and returns a path that is the same for the same image."""
        if is_pil_image(image):
            from PIL import ImageOps

            upright, buffer = ImageOps.exif_transpose(image), io.BytesIO()
            (upright if upright.mode in PNG_MODES else upright.convert("RGB")).save(
                buffer, "PNG", compress_level=1
            )
            image = buffer.getvalue()
        name = f"image-{hashlib.sha256(image).hexdigest()[:32]}"
        (self._folder / name).write_bytes(image)
        return name

    def _reference(self, value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") and getattr(value, "ndim", 0) == 1 else value
        if is_pil_image(value) or isinstance(value, bytes | bytearray):
            return self.save(value)
        if isinstance(value, list | tuple):
            return [self._reference(item) for item in value]
        if isinstance(value, Mapping) and value.get("bytes"):
            return self._reference(value["bytes"])
        if isinstance(value, Mapping):
            names_image = ("image", "image_url", "url", "path")
            return {key: self._reference(item) if key in names_image else item for key, item in value.items()}
        if isinstance(value, str) and value.startswith("data:") and len(value) > 1 << 20:
            # A row has a limit on its size, and a file of its own a much higher one.
            return self.save(base64.b64decode(value.partition(",")[2]))
        is_file = isinstance(value, str | os.PathLike) and os.path.isfile(value)
        return os.path.abspath(value) if is_file else value
