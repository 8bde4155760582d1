"""Writes data that is held in Python to a file that zrl reads."""

import datetime
import decimal
import enum
import fractions
import json
import math
import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any, NoReturn

from ._errors import InputError
from ._images import ImageFiles, is_pil_image, without_decoding

# These types have a text that says all about a value, and that is the same in every process.
WRITTEN_AS_TEXT = (
    datetime.date,
    datetime.time,
    datetime.timedelta,
    decimal.Decimal,
    enum.Enum,
    fractions.Fraction,
    PurePath,
    uuid.UUID,
)


def data_path(data: Any, file: Path) -> str | None:
    """Returns the path of `data`. Rows that are in no file yet are written to `file`, as JSON Lines."""
    if data is None:
        return None
    if isinstance(data, str | os.PathLike):
        return os.fsdecode(data)
    images = ImageFiles(file.parent)
    with file.open("w", encoding="utf-8", errors="replace") as lines:
        for number, row in enumerate(rows_of(without_decoding(data))):
            if not isinstance(row, Mapping):
                raise InputError(f"row {number} of the data is {row!r:.60}, which is not a dict")
            lines.write(json.dumps(json_row(row, number, images), ensure_ascii=False) + "\n")
    return str(file)


def rows_of(data: Any) -> Iterable[Any]:
    if hasattr(data, "iter_rows"):
        return data.iter_rows(named=True)
    if hasattr(data, "notna"):
        # pandas has several kinds of missing value, which only it can tell.
        return data.astype(object).where(data.notna(), None).to_dict("records")
    if isinstance(data, Mapping):
        raise InputError(
            f"the data is a dict, with the keys {list(data)!r:.80}. Pass one of its splits, or a list of rows"
        )
    if not isinstance(data, Iterable):
        raise InputError(f"the data is {data!r:.40}. Pass a path, a list of dicts, a Dataset or a frame")
    return data


def json_row(row: Mapping[Any, Any], number: int, images: ImageFiles) -> dict[str, Any]:
    def convert_other(value: Any) -> Any:
        return images.save(value) if is_pil_image(value) else refuse(value)

    converted = {}
    for column, value in row.items():
        try:
            converted[str(column)] = as_json(images.in_cell(str(column), value), convert_other)
        except (InputError, RecursionError) as error:
            reason = error if isinstance(error, InputError) else "it is nested too deeply"
            raise InputError(
                f"in the column `{column}` of row {number}, {reason}. Remove the column, or convert it to "
                "text, numbers, lists or dicts. A function can look an object up by a key that the row holds"
            ) from None
    return converted


def refuse(value: Any) -> NoReturn:
    raise InputError(f"a value of the type {type(value).__name__} cannot be passed on unchanged")


def json_key(key: Any, convert_other: Callable[[Any], Any]) -> str:
    # The conversion is only a check, since it would turn a tuple's brackets into a list's.
    as_json(key, convert_other)
    return str(key)


def as_json(value: Any, convert_other: Callable[[Any], Any] = refuse) -> Any:
    """Converts arrays and tensors to lists, NaN to None, and dates and the like to text."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {json_key(key, convert_other): as_json(item, convert_other) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, convert_other) for item in value]
    if isinstance(value, WRITTEN_AS_TEXT):
        return str(value)
    return as_json(value.tolist(), convert_other) if hasattr(value, "tolist") else convert_other(value)
