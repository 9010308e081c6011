"""Runs each arm at each seed as a job of its own, and keeps the results so that work resumes."""

import json
import multiprocessing
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from normprobe.errors import NormProbeError
from normprobe.studies.catalogue import all_studies
from normprobe.studies.study import CannotMeasureError, Study
from normprobe.studies.trial import SCALES, Trial
from normprobe.studies.verdict import Result, judge

OnProgress = Callable[[str, int, int], None]


def slug(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text.lower()).strip("-")


@dataclass(frozen=True)
class Job:
    study: str
    arm: str
    seed: int
    scale: str
    device: str
    cache: Path

    @property
    def run_folder(self) -> Path:
        return self.cache / self.study / f"{slug(self.arm)}-{self.seed}"

    @property
    def file(self) -> Path:
        return self.run_folder.with_name(f"{self.run_folder.name}.json")

    @property
    def stores_run(self) -> bool:
        study = all_studies()[self.study]
        return self.seed == 0 and self.arm in (next(iter(study.arms)), *study.also_stored)

    def run(self) -> str | None:
        """Measure and cache. If that cannot be done here, return the reason."""
        trial, start = Trial(self.seed, SCALES[self.scale], self.device), time.process_time()
        try:
            readings = all_studies()[self.study].arms[self.arm](trial)
        except CannotMeasureError as error:
            return str(error)
        if self.stores_run and (run := trial.first_run) is not None:
            run.info.name = f"{self.study}: {self.arm}"
            run.info.command = f"normprobe reproduce {self.study} --scale {self.scale}"
            run.save(self.run_folder, overwrite=True)
        stored = {name: np.asarray(value, float).tolist() for name, value in readings.items()}
        draft = self.file.with_suffix(".part")
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps({"seconds": time.process_time() - start, "readings": stored}))
        draft.replace(self.file)
        return None


def plan_jobs(study: Study, scale: str, device: str, cache: Path) -> list[Job]:
    seeds = range(SCALES[scale].seeds(study.seeds))
    return [Job(study.id, arm, seed, scale, device, cache) for arm in study.arms for seed in seeds]


def run_jobs(jobs: Sequence[Job], workers: int, on_progress: OnProgress) -> dict[str, str]:
    """Run those that are not cached. Returns the reason for each study that had to be skipped."""
    waiting = [job for job in jobs if not job.file.exists()]
    skipped: dict[str, str] = {}
    workers = min(workers, len(waiting))
    finished = _in_workers(waiting, workers, skipped) if workers > 1 else _here(waiting, skipped)
    left = list(waiting)
    with closing(finished):
        while left:
            on_progress(left[0].study, len(jobs) - len(left), len(jobs))
            left.remove(next(finished))
    return skipped


def gather(study: Study, jobs: Sequence[Job]) -> Result:
    stored = {
        arm: [json.loads(job.file.read_text()) for job in jobs if job.arm == arm]
        for arm in study.arms
    }
    data = {
        arm: {name: np.array([s["readings"][name] for s in seeds]) for name in seeds[0]["readings"]}
        for arm, seeds in stored.items()
    }
    return judge(study, data, sum(seed["seconds"] for seeds in stored.values() for seed in seeds))


def _here(jobs: Sequence[Job], skipped: dict[str, str]) -> Generator[Job]:
    # One thread, as in a worker, so that the numbers do not depend on the worker count.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for job in jobs:
            if job.study not in skipped and (reason := job.run()):
                skipped[job.study] = reason
            yield job
    finally:
        torch.set_num_threads(threads)


def _in_workers(jobs: Sequence[Job], workers: int, skipped: dict[str, str]) -> Generator[Job]:
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)
    try:
        futures = {pool.submit(job.run): job for job in jobs}
        for future in as_completed(futures):
            job = futures[future]
            if not future.cancelled() and (reason := future.result()):
                skipped.setdefault(job.study, reason)
                for doomed in (f for f, other in futures.items() if other.study == job.study):
                    doomed.cancel()
            yield job
    except BrokenProcessPool as error:
        raise NormProbeError(
            "A worker process died, perhaps for want of memory. Repeat the command with fewer "
            "--workers, and it resumes."
        ) from error
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        # A job can take minutes, and Ctrl-C should not wait for it.
        for worker in set(multiprocessing.active_children()) - others:
            worker.terminate()


def _start_worker() -> None:
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)
