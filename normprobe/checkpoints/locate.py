"""Finds the checkpoints that a source stands for."""

import re
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path

from normprobe.checkpoints import hub
from normprobe.checkpoints.checkpoint import (
    MODEL_FILES,
    SHARD,
    Checkpoint,
    files_in,
    open_checkpoint,
    read_json,
)
from normprobe.checkpoints.formats import DISTRIBUTED_INDEX, naming_faults
from normprobe.checkpoints.stored import NoWeightsError
from normprobe.errors import NormProbeError

Source = str | PathLike[str]

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pth.tar", ".index.json", ".gguf")
_COMPANION = re.compile(
    r"(optim|scheduler|scaler|rng_state|random_states|training_args).*|.*optim_states\.pt"
)
_TRAINER_FOLDER = re.compile(r"checkpoint-\d+")
# The second part of a model that was split between devices. Its number is no step.
_SECOND_RANK = re.compile(r"consolidated\.01\.pth|mp_rank_01.*|.*rank[-_]?0*1(\D.*)?")
# Deep enough for lightning_logs/version_0/checkpoints.
_MAX_DEPTH = 3


def local_path(source: Source) -> Path | None:
    """The existing path that `source` names, or None for a hub id."""
    if source == "":
        raise NormProbeError("A source is empty. Is a shell variable not set?")
    path = Path(source).expanduser()
    with naming_faults(path):
        if path.exists():
            return path
    if "://" in str(source):
        raise NormProbeError(f"{source} is a URL. Give a path, or a hub id such as owner/name.")
    # A mistyped path should be reported as one, and not be sent to the hub.
    is_file = path.name.lower().endswith((*_SUFFIXES, ".json"))
    if not isinstance(source, str) or is_file or not hub.is_id(source):
        raise NormProbeError(f"{source} does not exist.")
    if "@" not in source and path.parent.name and path.parent.exists():
        raise NormProbeError(f"{source} does not exist. For the hub model, write {source}@main.")
    return None


def find_checkpoints(source: Source) -> list[Checkpoint]:
    path = local_path(source)
    if path is None:
        return hub.fetch_checkpoints(str(source))
    if path.name.lower() == "config.json":
        path = path.parent
    if not path.is_dir():
        _refuse_split_model(path)
        return [open_checkpoint(_index_of(path))]
    found, passed_over = [], []
    for file in _search(path, _MAX_DEPTH):
        try:
            found.append(open_checkpoint(file))
        except NoWeightsError as error:
            if file.name.lower() in MODEL_FILES:
                raise
            passed_over.append((file, error))
        _refuse_split_model(file)
    if not found:
        raise passed_over[0][1] if passed_over else NormProbeError(_nothing_in(path))
    if passed_over:
        names = ", ".join(str(file.relative_to(path)) for file, _ in passed_over[:5])
        found[0].notes.append(f"No weights were found in {names}.")
    if _model_file(files_in(path)) and len(found) > 1:
        found[0].notes.append(
            "The model at the top of the folder is not part of the series. To inspect it alone, "
            "give its weights file."
        )
    return found


def find_config(source: Source) -> Checkpoint:
    """The description of a model, with no weights."""
    path = local_path(source)
    if path is None:
        return hub.fetch_config(str(source))
    folder = path if path.is_dir() else path.parent
    is_config = path.suffix.lower() == ".json" and not path.name.lower().endswith(_SUFFIXES)
    file = path if is_config else files_in(folder).get("config.json")
    if file is None:
        raise NormProbeError(f"{source} has no config.json to make fresh weights from.")
    return Checkpoint(str(source), file.parent, {}, config=read_json(file))


def without_repeats(sources: Iterable[Source]) -> list[Source]:
    """`sources` with the shards of one checkpoint, as a shell pattern gives them, named once."""
    distinct: dict[Source, Source] = {}
    for source in sources:
        path = Path(source).expanduser()
        distinct.setdefault(_index_of(path) if SHARD.fullmatch(path.name) else source, source)
    return list(distinct.values())


def _search(folder: Path, depth: int) -> Iterator[Path]:
    inside = files_in(folder)
    trainer = [path for name, path in inside.items() if _TRAINER_FOLDER.fullmatch(name)]
    if model := _model_file(inside):
        # Other subfolders of a model hold exports and extra modules.
        if len(trainer) < 2:
            yield model
            return
        inside = {path.name: path for path in trainer}
    elif any(name.endswith(".distcp") for name in inside):
        raise NormProbeError(f"{folder} has no {DISTRIBUTED_INDEX} file: its save did not finish.")
    yield from dict.fromkeys(
        _index_of(path)
        for name, path in inside.items()
        if name.endswith(_SUFFIXES) and not _COMPANION.fullmatch(name) and not path.is_dir()
    )
    for name, path in inside.items():
        if depth and not name.startswith(".") and not _COMPANION.fullmatch(name) and path.is_dir():
            files = list(_search(path, depth - 1))
            if not files and path in trainer:
                raise NormProbeError(f"{path} holds no weights. Is it still being written?")
            yield from files


def _model_file(inside: dict[str, Path]) -> Path | None:
    return next((inside[n] for n in (*MODEL_FILES, DISTRIBUTED_INDEX) if n in inside), None)


def _index_of(path: Path) -> Path:
    """The one file that stands for all the shards beside `path`."""
    if path.suffix.lower() == ".distcp":
        return path.with_name(DISTRIBUTED_INDEX)
    if not (shard := SHARD.fullmatch(path.name)) or not path.parent.is_dir():
        return path
    stem, count, suffix = shard.groups()
    first = path.with_name(f"{stem}-{1:0{len(count)}}-of-{count}{suffix}")
    index = files_in(path.parent).get(f"{stem}{suffix}.index.json".lower())
    return index or (first if first.exists() else path)


def _refuse_split_model(path: Path) -> None:
    if not re.search(r"consolidated\.\d|rank[-_]?\d", path.name, re.I) or "zero_pp" in path.name:
        return
    for name in files_in(path.parent):
        if _SECOND_RANK.fullmatch(name) and not _COMPANION.fullmatch(name):
            raise NormProbeError(
                f"{path} is one rank's part of a model, and {name} is another. Merge the parts "
                "with the library that wrote them."
            )


def _nothing_in(folder: Path) -> str:
    message = f"{folder} holds no checkpoint: no safetensors, .bin, .pt, .pth or .ckpt weights."
    if "config.json" in files_in(folder):
        return f"{message} --init measures fresh weights made from its config.json."
    return message
