"""File reads whose errors name the file, and atomic writes."""

import os
import tomllib
from pathlib import Path
from typing import Any

import msgspec

from forearm.core.errors import InputError

OWNER_ONLY = 0o600


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid UTF-8 TOML: {error}.") from error


def is_nonempty_path(path: Path) -> bool:
    """Return whether `path` exists and is not an empty directory."""
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


def check_new_path(path: Path) -> None:
    if is_nonempty_path(path):
        raise InputError(f"{path} already exists. Pass a new path as --out.")


def write_documents(output_path: Path, stem: str, *, markdown: str, record: msgspec.Struct) -> None:
    """Write one file if `output_path` ends in .md or .json, and otherwise a directory with both."""
    contents = {".md": markdown.encode(), ".json": msgspec.json.format(msgspec.json.encode(record))}
    if output_path.suffix in contents:
        output_path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(output_path, contents[output_path.suffix])
        return
    output_path.mkdir(parents=True, exist_ok=True)
    for suffix, data in contents.items():
        write_atomic(output_path / f"{stem}{suffix}", data)


def write_atomic(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Write `data` so that, after a crash, `path` contains either its old content or all of `data`."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with open(temporary_path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
