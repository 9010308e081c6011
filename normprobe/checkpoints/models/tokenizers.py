"""Finds a model's tokenizer, beside its weights or on the hub."""

from contextlib import suppress
from typing import Any

import transformers

from normprobe.checkpoints import hub
from normprobe.checkpoints.checkpoint import Checkpoint, files_in
from normprobe.checkpoints.locate import local_path
from normprobe.checkpoints.models.libraries import quiet
from normprobe.checkpoints.models.subject import CannotRunError, cause_of

_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt")


def own_tokenizer(origin: Checkpoint, trust_remote_code: bool) -> Any:
    """The tokenizer that came with the checkpoint, or None."""
    if origin.hub:
        return _from_hub(*origin.hub, trust_remote_code)
    # A Trainer often leaves the tokenizer beside its checkpoint folders, not in them.
    parents = [origin.folder.absolute().parent] if origin.step is not None else []
    for folder in [origin.folder, *parents]:
        if files_in(folder).keys() & _FILES:
            return _load(str(folder), trust_remote_code=trust_remote_code)
    return None


def named_tokenizer(source: str, trust_remote_code: bool) -> Any:
    if (path := local_path(source)) is not None:
        folder = path if path.is_dir() else path.parent
        return _load(str(folder), trust_remote_code=trust_remote_code)
    repository, _, revision = source.partition("@")
    hub.fetch_file(repository, revision or None, "config.json")
    if (tokenizer := _from_hub(repository, revision or None, trust_remote_code)) is None:
        raise CannotRunError(f"{source} has no tokenizer")
    return tokenizer


def _from_hub(repository: str, revision: str | None, trust_remote_code: bool) -> Any:
    options = {"revision": revision, "trust_remote_code": trust_remote_code}
    # transformers' own look-ups take minutes when the hub is down, so a downloaded one skips them.
    cached = {name for name in _FILES if hub.is_cached(repository, revision, name)}
    if "tokenizer_config.json" in cached and len(cached) > 1:
        with suppress(CannotRunError):
            return _load(repository, local_files_only=True, **options)
    if any(hub.fetch_file(repository, revision, name) for name in _FILES):
        return _load(repository, **options)
    return None


def _load(source: str, **options: Any) -> Any:
    advice = "Name another with --tokenizer"
    try:
        with quiet():
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, **options)
    except Exception as error:
        raise CannotRunError(
            f"Cannot load the tokenizer of {source} ({cause_of(error)}). {advice}"
        ) from error
    # Where its vocabulary file is absent, transformers makes one of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise CannotRunError(f"The tokenizer of {source} has no vocabulary. {advice}")
    return tokenizer
