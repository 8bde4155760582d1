"""Returns a model's files as they are uploaded, without the paths of the machine that trained it.

A local path gives away a user's name and folders, and nobody who downloads the model can load from it.
"""

import json
import os
import re
from pathlib import Path, PurePath

ADAPTER_CONFIG = "adapter_config.json"
CONFIG = "config.json"
CARD = "README.md"
# The Hub's cache keeps a revision in a folder that is named after the repository and the commit.
CACHED_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})/?$")
QUOTED_PATH = re.compile(r"""(?<=["'`])[^"'`\n]*/[^"'`\n]*(?=["'`])""")
CHECKSUM = re.compile(r"\n<!-- zrl card \w+ -->\n")
BASE_LINE = re.compile(r"^- Base model: .*$", re.MULTILINE)


def published_files(folder: Path, working_directory: Path) -> dict[str, Path | bytes]:
    """Returns each file's path, or its new content, by its name in the repository."""
    files: dict[str, Path | bytes] = {
        path.relative_to(folder).as_posix(): path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not {".git", ".cache"} & set(path.relative_to(folder).parts)
    }
    if not files:
        raise FileNotFoundError(f"{folder} holds no model")
    card = (folder / CARD).read_text(encoding="utf-8", errors="replace") if CARD in files else ""
    new_card = QUOTED_PATH.sub(lambda match: without_folder(match[0], working_directory), card)

    if CONFIG in files:
        config = json.loads((folder / CONFIG).read_bytes())
        if os.path.isabs(config.get("_name_or_path") or ""):
            del config["_name_or_path"]
            files[CONFIG] = as_file(config)
    if ADAPTER_CONFIG in files:
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        base = config.get("base_model_name_or_path") or ""
        if os.path.isabs(base):
            # The folder's bare name will not do, since it could be the id of another model on the Hub.
            snapshot = CACHED_SNAPSHOT.search(base)
            hub_id = snapshot[1].replace("--", "/") if snapshot else None
            revision = snapshot[2] if snapshot else None
            files[ADAPTER_CONFIG] = as_file(
                {**config, "base_model_name_or_path": hub_id, "revision": revision}
            )
            new_card = with_base(new_card, hub_id, revision)

    # A card without zrl's tag is the user's own, and is uploaded as it is.
    if new_card != card and "\n- zrl\n" in card:
        files[CARD] = CHECKSUM.sub("", new_card).encode()
    return files


def without_folder(text: str, working_directory: Path) -> str:
    """Returns the last name of a local path, and any other text, such as a Hub id, as it is."""
    path = PurePath(text)
    # A glob or a function's name may follow the folder, so only the folder has to exist.
    is_local = text.startswith(("~/", "../")) or os.path.isdir(working_directory / path.parent)
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", text) and not os.path.exists(working_directory / path)
    return path.name if is_local and path.name and len(path.parts) > 1 and not is_hub_id else text


def with_base(card: str, hub_id: str | None, revision: str | None) -> str:
    if hub_id is None:
        note = " It was a local folder, so load it yourself and pass it to `PeftModel.from_pretrained`."
        return BASE_LINE.sub(lambda line: line[0] + note, card, count=1)
    line = f"- Base model: `{hub_id}` at revision `{revision}`. Its licence applies to this model too."
    return BASE_LINE.sub(lambda _: line, card, count=1).replace("---\n", f"---\nbase_model: {hub_id}\n", 1)


def as_file(config: dict[str, object]) -> bytes:
    return (json.dumps(config, indent=2) + "\n").encode()
