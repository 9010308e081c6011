"""Runs studies and publishes them."""

import json
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from normprobe import __version__
from normprobe.checkpoints import usable_device
from normprobe.checkpoints.text import describe_text
from normprobe.errors import NormProbeError
from normprobe.record import load_run
from normprobe.studies import markdown, pages
from normprobe.studies.catalogue import HEADLINE, all_studies, find_studies
from normprobe.studies.folder import RESULTS, choose_folder, open_cache, other_reports
from normprobe.studies.jobs import Job, OnProgress, gather, plan_jobs, run_jobs, slug
from normprobe.studies.machine import cores
from normprobe.studies.palette import write_small_page
from normprobe.studies.trial import SCALES
from normprobe.studies.verdict import Result

# Each worker holds its own copy of torch and, in one study, of BERT.
_MOST_DEFAULT_WORKERS = 8


@dataclass(frozen=True)
class Reproduction:
    folder: Path
    results: list[Result]
    scale: str
    device: str

    @property
    def caveat(self) -> str:
        return SCALES[self.scale].caveat

    def to_json(self) -> dict[str, Any]:
        studies = [result.to_json() for result in self.results]
        return {"studies": studies, "scale": self.scale, "device": self.device, **_versions()}


def reproduce(
    ids: Sequence[str] = HEADLINE,
    out: Path | None = None,
    *,
    scale: str = "standard",
    device: str = "cpu",
    workers: int | None = 1,
    overwrite: bool = False,
    reuse: bool = False,
    on_progress: OnProgress = lambda stage, done, total: None,
) -> Reproduction:
    """Measure and judge these studies, and write their pages. A call that was cut off resumes.

    Args:
        workers: Processes of one thread each; None gives one a core. With more than one, the
            calling script needs the usual `if __name__ == "__main__"` guard.
        overwrite: Replace the finished results that `out` holds.
        reuse: Keep their measurements, and so only judge and draw them again.
    """
    studies = find_studies(ids)
    if scale not in SCALES:
        raise NormProbeError(f"No scale {scale!r}. Choose from: {', '.join(SCALES)}.")
    on_cpu = usable_device(device).type == "cpu"
    workers = workers or (min(cores(), _MOST_DEFAULT_WORKERS) if on_cpu else 1)
    ids, setup = [study.id for study in studies], slug(f"{__version__} {scale} {device}")
    folder = choose_folder(out, ids, setup, overwrite=overwrite)
    try:
        with open_cache(folder, ids, setup, reuse=reuse) as cache:
            plans = {study.id: plan_jobs(study, scale, device, cache) for study in studies}
            jobs = [job for plan in plans.values() for job in plan]
            skipped = run_jobs(jobs, workers, on_progress)
            results = [
                Result(s, {}, [], reason=skipped[s.id])
                if s.id in skipped
                else gather(s, plans[s.id])
                for s in studies
            ]
            reproduction = Reproduction(folder, results, scale, device)
            for done, result in enumerate(results):
                on_progress("drawing", done, len(results))
                _publish_study(reproduction, result, plans[result.study.id])
            _publish_index(reproduction)
    except OSError as error:
        raise NormProbeError(f"Cannot write to {folder}: {error}.") from error
    return reproduction


def _publish_study(whole: Reproduction, result: Result, jobs: Sequence[Job]) -> None:
    folder = whole.folder / result.study.id
    stored = [] if result.reason else [job for job in jobs if job.run_folder.exists()]
    places = {job: Path() if job is jobs[0] else Path(slug(job.arm)) for job in stored}
    for job, place in places.items():
        load_run(job.run_folder).save(folder / place, overwrite=True)
    runs = [f"{(result.study.id / place).as_posix()}/ ({job.arm})" for job, place in places.items()]
    facts = _facts(whole, [result]) | {"Stored runs, of the first seed": "; ".join(runs)}
    write_small_page(pages.study_page(result, whole.caveat, facts), folder)
    text = markdown.study_markdown(result, whole.caveat, facts)
    (folder / markdown.README).write_text(text, encoding="utf-8")


def _publish_index(whole: Reproduction) -> None:
    facts, others = _facts(whole, whole.results), other_reports(whole.folder)
    text = markdown.index_markdown(whole.results, whole.caveat, facts, others)
    (whole.folder / markdown.README).write_text(text, encoding="utf-8")
    (whole.folder / RESULTS).write_text(json.dumps(whole.to_json(), indent=1) + "\n")
    write_small_page(pages.index_page(whole.results, whole.caveat, facts, others), whole.folder)


def _facts(whole: Reproduction, results: Sequence[Result]) -> dict[str, str]:
    ids = [result.study.id for result in results]
    words = ["normprobe reproduce", *(["--all"] if ids == list(all_studies()) else ids)]
    words += [f"--scale {whole.scale}"] * (whole.scale != "standard")
    words += [f"--device {whole.device}"] * (whole.device != "cpu")
    return {
        "Command": " ".join(words),
        "Text": f"{describe_text(None)}, in windows of 32 bytes unless a setting says otherwise",
        "CPU time of the measurements": f"{sum(result.cpu_seconds for result in results):,.0f} s",
        "Versions": ", ".join(f"{name} {version}" for name, version in _versions().items()),
    }


def _versions() -> dict[str, str]:
    return {
        "normprobe": __version__,
        "torch": torch.__version__,
        "python": platform.python_version(),
    }
