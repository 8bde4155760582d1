"""Writes data that is held in Python to a file that zrl reads."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ._errors import InputError


def data_path(data: Any, file: Path) -> str | None:
    """Returns the path of `data`. Rows that are in no file yet are written to `file`, as JSON Lines."""
    if data is None:
        return None
    if isinstance(data, str | os.PathLike):
        return os.fsdecode(data)
    with file.open("w", encoding="utf-8", errors="replace") as lines:
        for number, row in enumerate(rows_of(data)):
            if not isinstance(row, Mapping):
                raise InputError(f"row {number} of the data is {row!r:.60}, which is not a dict")
            lines.write(json.dumps(as_json(row), ensure_ascii=False) + "\n")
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


def as_json(value: Any) -> Any:
    """Converts arrays and tensors to lists, NaN to None, and all else that JSON lacks to text."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return as_json(value.tolist()) if hasattr(value, "tolist") else str(value)
