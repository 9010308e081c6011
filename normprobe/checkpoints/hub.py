"""Fetches weights from the Hugging Face hub: `name`, `name@revision`, or `name@step*,main`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path

from normprobe.checkpoints.checkpoint import MODEL_FILES, Checkpoint, open_checkpoint, read_json
from normprobe.checkpoints.formats import naming_faults
from normprobe.errors import NormProbeError

_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@.+)?", re.ASCII)


def is_id(source: str) -> bool:
    return bool(_ID.fullmatch(source))


def fetch_checkpoints(source: str) -> list[Checkpoint]:
    repository = source.partition("@")[0]
    with _naming_hub_faults(source):
        return [_fetch_checkpoint(repository, revision) for revision in _revisions(source)]


def fetch_config(source: str) -> Checkpoint:
    """The model's description, without its weights."""
    repository, _, revision = source.partition("@")
    with _naming_hub_faults(source):
        path = _fetch(repository, revision or None, "config.json")
    if path is None:
        raise _not_found(source, "config.json")
    return Checkpoint(
        source, path.parent, {}, config=read_json(path), hub=(repository, revision or None)
    )


def _revisions(source: str) -> list[str | None]:
    from huggingface_hub import list_repo_refs

    repository, _, wanted = source.partition("@")
    revisions: list[str | None] = []
    for pattern in wanted.split(","):
        if not set(pattern) & set("*?["):
            revisions.append(pattern.strip() or None)
            continue
        refs = list_repo_refs(repository)
        names = [ref.name for ref in [*refs.branches, *refs.tags] if fnmatchcase(ref.name, pattern)]
        if not names:
            raise NormProbeError(f"No revision of {repository} matches {pattern}.")
        revisions += sorted(names)
    return list(dict.fromkeys(revisions))


def _fetch_checkpoint(repository: str, revision: str | None) -> Checkpoint:
    name = _name(repository, revision)
    _fetch(repository, revision, "config.json")
    path = next(filter(None, (_fetch(repository, revision, file) for file in MODEL_FILES)), None)
    if path is None:
        raise _not_found(name, "safetensors or pytorch_model.bin weights")
    if path.name.startswith("adapter"):
        _fetch(repository, revision, "adapter_config.json")
    if path.suffix == ".json":
        with naming_faults(path):
            shards = set(read_json(path)["weight_map"].values())
        for shard in sorted(shards):
            _fetch(repository, revision, shard)
    checkpoint = open_checkpoint(path)
    checkpoint.name, checkpoint.hub = name, (repository, revision)
    return checkpoint


def fetch_file(repository: str, revision: str | None, file: str) -> Path | None:
    with _naming_hub_faults(repository):
        return _fetch(repository, revision, file)


def is_cached(repository: str, revision: str | None, file: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(repository, file, revision=revision), str)


def _fetch(repository: str, revision: str | None, file: str) -> Path | None:
    """None where the repository has no such file or, with no network, the cache has none.

    Ask for config.json first. That brings the cache's revision up to date, so that what the cache
    knows of other files, their absence included, needs no request.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    known = try_to_load_from_cache(repository, file, revision=revision)
    if known is not None and file != "config.json":
        return Path(known) if isinstance(known, str) else None
    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except LocalEntryNotFoundError as error:
        # Each further file would wait through the client's retries, to no end.
        if try_to_load_from_cache(repository, "config.json", revision=revision) is None:
            raise NormProbeError(
                f"{_name(repository, revision)} does not exist as a path, is not in the cache, and "
                "cannot be fetched from the Hugging Face hub. Check the name and the network."
            ) from error
        return None
    except EntryNotFoundError:
        return None


def _name(repository: str, revision: str | None) -> str:
    return f"{repository}@{revision}" if revision else repository


def _not_found(source: str, what: str) -> NormProbeError:
    return NormProbeError(f"{source} does not exist as a path, and has no {what} on the hub.")


@contextmanager
def _naming_hub_faults(source: str) -> Iterator[None]:
    if find_spec("huggingface_hub") is None:
        raise NormProbeError(
            f"{source} does not exist as a path. To read hub models, install "
            "`normprobe[transformers]`."
        )
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise NormProbeError(
            f"{source} is gated. Accept its terms on the hub, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise NormProbeError(f"The hub has no such revision: {source}.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise NormProbeError(
            f"{source} does not exist as a path or as a model on the Hugging Face hub. For a "
            "private model, run `hf auth login`."
        ) from error
    except NormProbeError:
        raise
    except Exception as error:  # The hub client lets its HTTP library's own errors through.
        cause = str(error).strip().partition("\n")[0]
        raise NormProbeError(
            f"{source} does not exist as a path, and cannot be fetched from the hub: {cause}"
        ) from error
