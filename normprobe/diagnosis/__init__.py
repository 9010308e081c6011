"""Pure rules from a run to findings. Each threshold stands beside its rule, with its reason."""

from normprobe.diagnosis.depth import DepthProfile, depth_profile
from normprobe.diagnosis.finding import Finding, Severity, reaches
from normprobe.diagnosis.fits import Fit, fit_growth
from normprobe.diagnosis.parting import Divergence, divergence
from normprobe.diagnosis.rules import Check, Review, diagnose, review

__all__ = [
    "Check",
    "DepthProfile",
    "Divergence",
    "Finding",
    "Fit",
    "Review",
    "Severity",
    "depth_profile",
    "diagnose",
    "divergence",
    "fit_growth",
    "reaches",
    "review",
]
