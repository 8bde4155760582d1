"""Decodes images, and runs a model's own processor on them."""

import base64
import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from PIL import Image, UnidentifiedImageError
from transformers import AutoProcessor
from transformers.image_utils import load_image

from .._errors import InputError

# A small file can declare a huge image. This many pixels take 240 MB once they are decoded.
MOST_PIXELS = 80_000_000
# Pillow reads some other formats, such as EPS, by running programs on them.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")

# `decode` has its own limit, with a message that gives the image's size.
Image.MAX_IMAGE_PIXELS = None


def decode(encoded: str) -> Image.Image:
    """Returns the image upright and in RGB, as transformers loads it. A fault raises `ValueError`."""
    try:
        image = Image.open(io.BytesIO(base64.b64decode(encoded)), formats=FORMATS)
        if image.width * image.height <= MOST_PIXELS:
            return load_image(image)
    except UnidentifiedImageError:
        raise ValueError(f"it is damaged, or is none of {', '.join(FORMATS)}") from None
    except Exception as error:
        raise ValueError(f"it is damaged ({error})") from None
    raise ValueError(f"it has {image.width} x {image.height} pixels, and the limit is {MOST_PIXELS:,}")


class Processor:
    def __init__(self, folder: str, kwargs: dict[str, Any], placeholder: int) -> None:
        try:
            self._processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise InputError(f"transformers cannot load the model's processor: {error}") from None
        known = self._processor.image_processor.valid_kwargs.__annotations__
        if unknown := [name for name in kwargs if name not in known]:
            raise InputError(
                f"this model's processor has no `{unknown[0]}` for data.processor_kwargs. It has "
                + ", ".join(sorted(known))
            )
        # The folder's files have these settings too, but some processors' own defaults would win over those.
        self._kwargs = kwargs
        self._placeholder = placeholder
        self._layouts: dict[tuple[int, int], dict[str, Any]] = {}
        self._threads = ThreadPoolExecutor(min(torch.get_num_threads(), 8))

    def describe(self, images: list[str]) -> list[dict[str, Any] | str]:
        """Returns each image's `ImageLayout` (src/data/images/processor.rs), or why it has none."""
        return list(self._threads.map(self._describe, images))

    def inputs(self, images: list[str]) -> Iterator[dict[str, Any]]:
        """Yields a tower's inputs for each image. Later images are processed while the caller is busy."""
        return self._threads.map(lambda encoded: self._process(decode(encoded)), images)

    def _describe(self, encoded: str) -> dict[str, Any] | str:
        try:
            image = decode(encoded)
            # An image's tokens follow from its size alone.
            if image.size not in self._layouts:
                self._layouts[image.size] = self._layout(self._process(image))
        except ValueError as error:
            return str(error)
        return self._layouts[image.size]

    def _process(self, image: Image.Image) -> dict[str, Any]:
        return self._processor(
            images=[[image]],
            text=[self._processor.image_token],
            images_kwargs={**self._kwargs, "return_tensors": "pt"},
            text_kwargs={"return_text_replacement_offsets": True, "return_tensors": "pt"},
        )

    def _layout(self, inputs: dict[str, Any]) -> dict[str, Any]:
        tokens = columns = int((inputs["input_ids"] == self._placeholder).sum())
        if not tokens:
            raise ValueError("the processor gives it no token with config.json's image_token_id")
        if "image_grid_thw" in inputs:
            columns = int(inputs["image_grid_thw"][0, 2]) // self._processor.image_processor.merge_size
        return {
            "mark": self._processor.image_token,
            "text": inputs["text_replacement_offsets"][0][0]["replacement"],
            "placeholder": self._placeholder,
            "tokens": tokens,
            "columns": columns,
        }
