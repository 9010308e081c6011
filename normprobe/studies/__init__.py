"""The papers' findings as studies, and the comparison of variants at one shape.

A study is one file under `claims/`. `trial` is what it measures with, `jobs` runs and caches its
arms, `verdict` judges them, and `pages` and `markdown` publish the result.
"""

from normprobe.studies.catalogue import HEADLINE, all_studies
from normprobe.studies.comparison import compare_variants
from normprobe.studies.reproduction import Reproduction, reproduce
from normprobe.studies.study import Criterion, Study
from normprobe.studies.training import Recipe
from normprobe.studies.trial import Trial
from normprobe.studies.verdict import Result

__all__ = [
    "HEADLINE",
    "Criterion",
    "Recipe",
    "Reproduction",
    "Result",
    "Study",
    "Trial",
    "all_studies",
    "compare_variants",
    "reproduce",
]
