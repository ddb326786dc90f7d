"""Resolution of a model name to its files. It does not import torch, so an invalid name fails quickly."""

__lazy_modules__ = ["huggingface_hub", "huggingface_hub.errors"]

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

from forearm.core.errors import InputError
from forearm.core.hashing import compute_hash
from forearm.runs.directory import RunDirectory, is_run_directory

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
WEIGHTS_PATTERN = "*.safetensors"
SMALL_FILE_PATTERNS = ("*.json", "*.jinja", "*.txt", "*.model", ADAPTER_WEIGHTS_FILE)
IGNORED_FILE_PATTERNS = ("*/*", "consolidated*")
MAX_HASHED_FILE_BYTES = 256 * 2**20


@dataclass(frozen=True)
class ModelFiles:
    name: str
    revision: str
    """The hub commit or a hash of the files. For an adapter, it also covers the base model."""
    base_model: str
    """The hub id or absolute directory of the model, without any adapter."""
    base_revision: str
    model_directory: Path
    tokenizer_directory: Path
    adapter_directory: Path | None = None

    @property
    def is_hub_model(self) -> bool:
        return not Path(self.base_model).is_absolute()

    def download_weights(self) -> Path:
        """Download the base model's weights if necessary, and return `model_directory`."""
        if self.is_hub_model:
            _download_snapshot(self.base_model, self.base_revision, (WEIGHTS_PATTERN,))
        if not any(self.model_directory.glob(WEIGHTS_PATTERN)):
            raise InputError(
                f"{self.base_model} has no .safetensors weights, and forearm does not load pickle files. "
                "Convert the weights to safetensors."
            )
        return self.model_directory


def is_endpoint(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def resolve_model(name: str, *, requires_chat_template: bool = True) -> ModelFiles:
    """Resolve a hub id, a model directory, a PEFT adapter or a run directory, without downloading weights."""
    if is_endpoint(name):
        raise InputError(
            "This operation requires a model's weights, which an endpoint does not provide. "
            "Pass a hub id or a directory."
        )
    directory, revision = _resolve_directory(name)
    model_files = ModelFiles(
        name=name,
        revision=revision,
        base_model=str(directory) if Path(name).is_dir() else name,
        base_revision=revision,
        model_directory=directory,
        tokenizer_directory=directory,
    )
    if (directory / ADAPTER_CONFIG_FILE).exists():
        model_files = _resolve_base_model(model_files)
    if not (model_files.model_directory / "config.json").exists():
        raise InputError(
            f"{model_files.base_model} is not a model: it has no config.json or {ADAPTER_CONFIG_FILE}."
        )
    if requires_chat_template and not _has_chat_template(model_files.tokenizer_directory):
        raise InputError(f"{name} has no chat template. Pass an instruction-tuned model.")
    return model_files


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error


def get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _resolve_base_model(adapter_files: ModelFiles) -> ModelFiles:
    adapter_directory = adapter_files.model_directory
    adapter_config = read_json_object(adapter_directory / ADAPTER_CONFIG_FILE)
    if not (adapter_directory / ADAPTER_WEIGHTS_FILE).exists():
        raise InputError(
            f"{adapter_files.name} has no {ADAPTER_WEIGHTS_FILE}, and forearm does not load pickle files. "
            "Convert the adapter to safetensors."
        )
    base_model = adapter_config.get("base_model_name_or_path")
    if not base_model or not isinstance(base_model, str):
        raise InputError(
            f"The adapter {adapter_files.name} has no base model. "
            f"Set base_model_name_or_path in its {ADAPTER_CONFIG_FILE}."
        )
    model_directory, base_revision = _resolve_directory(base_model, adapter_config.get("revision"))
    has_tokenizer = (adapter_directory / "tokenizer_config.json").exists()
    return replace(
        adapter_files,
        revision=compute_hash(base_revision, adapter_files.revision),
        base_model=str(model_directory) if Path(base_model).is_dir() else base_model,
        base_revision=base_revision,
        model_directory=model_directory,
        tokenizer_directory=adapter_directory if has_tokenizer else model_directory,
        adapter_directory=adapter_directory,
    )


def _resolve_directory(name: str, revision: str | None = None) -> tuple[Path, str]:
    """Return the local directory of `name`, and its revision."""
    path = Path(name)
    if is_run_directory(path):
        path = RunDirectory(path).adapter_directory
        if not path.is_dir():
            raise InputError(f"The run {name} has no adapter: it is unfinished, or it trained no model.")
    if path.is_dir():
        fingerprints = [_fingerprint_file(file) for file in sorted(path.iterdir()) if file.is_file()]
        return path.resolve(), compute_hash(fingerprints)
    if path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"Unknown model {name}: it is not a directory. Check the path.")
    snapshot_directory = _download_snapshot(name, revision, SMALL_FILE_PATTERNS)
    return snapshot_directory, snapshot_directory.name


def _fingerprint_file(path: Path) -> tuple[object, ...]:
    status = path.stat()
    if status.st_size > MAX_HASHED_FILE_BYTES:
        return path.name, status.st_size, status.st_mtime_ns
    with path.open("rb") as file:
        return path.name, hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _download_snapshot(repo_id: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(
                repo_id,
                revision=revision,
                allow_patterns=list(patterns),
                ignore_patterns=list(IGNORED_FILE_PATTERNS),
            )
        )
    except GatedRepoError as error:
        raise InputError(f"{repo_id} is gated. Accept its terms on the hub, then set HF_TOKEN.") from error
    except (HFValidationError, HfHubHTTPError, LocalEntryNotFoundError) as error:
        if isinstance(error, LocalEntryNotFoundError) and not isinstance(error.__cause__, HfHubHTTPError):
            raise InputError(
                f"Cannot download {repo_id}: the hub is unreachable, and the model is not cached. "
                "Check the network connection, or pass a directory."
            ) from error
        raise InputError(
            f"Unknown model {repo_id}: it is not a directory, and the hub does not serve it. "
            "Check the name, and set HF_TOKEN if it is private or gated."
        ) from error


def _has_chat_template(tokenizer_directory: Path) -> bool:
    if any(tokenizer_directory.glob("chat_template.*")):
        return True
    config_file = tokenizer_directory / "tokenizer_config.json"
    return config_file.exists() and bool(read_json_object(config_file).get("chat_template"))
