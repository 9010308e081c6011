"""Every study at the toy scale, and the arithmetic that turns readings into verdicts."""

import json
import math
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import linregress

from normprobe import load_run
from normprobe.studies import HEADLINE, Criterion, all_studies, reproduce
from normprobe.studies.claims import pretrained
from normprobe.studies.markdown import index_markdown
from normprobe.studies.readings import log_slope, r_squared
from normprobe.studies.verdict import judge


def check_published(result, folder):
    page = folder / result.study.id
    assert result.verdict in ("reproduced", "partly", "not-reproduced")
    assert all(np.isfinite(check.values).all() for check in result.checks)
    assert "toy scale" in (page / "report.html").read_text()
    assert load_run(page).info.name.startswith(result.study.id)
    for readme in (page / "README.md", folder / "README.md"):
        links = re.findall(r"\]\(([^#)]+)\)", readme.read_text())
        assert any(link.endswith(".png") for link in links)
        assert all((readme.parent / link).is_file() for link in links)


@pytest.mark.parametrize("name", [name for name in all_studies() if name != "pretrained"])
def test_each_study_runs_and_is_published(name, tmp_path):
    (result,) = reproduce([name], tmp_path, scale="toy").results
    check_published(result, tmp_path)


def test_pretrained_runs_on_small_models_of_the_same_kinds(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    shape |= {"vocab_size": 300}
    models = {
        "GPT-2": transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape)),
        "BERT": transformers.BertForMaskedLM(transformers.BertConfig(**shape, intermediate_size=8)),
        "T5": transformers.T5ForConditionalGeneration(
            transformers.T5Config(**shape, d_ff=8, num_decoder_layers=2, decoder_start_token_id=0)
        ),
    }
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
        monkeypatch.setitem(pretrained.SOURCES, name, str(tmp_path / name))
    (result,) = reproduce(["pretrained"], tmp_path / "out", scale="toy").results
    check_published(result, tmp_path / "out")
    assert result.data["T5 fresh"]["grad_norm last"].shape == (1, 2)


def test_pretrained_is_skipped_with_a_reason_without_its_models(tmp_path, monkeypatch):
    monkeypatch.setitem(pretrained.SOURCES, "GPT-2", str(tmp_path / "absent"))
    reproduce(["pretrained", "gpt2-init"], tmp_path / "out", scale="toy")
    skipped, other = json.loads((tmp_path / "out" / "results.json").read_text())["studies"]
    assert skipped["verdict"] == "skipped"
    assert "absent" in skipped["reason"]
    assert other["verdict"] != "skipped"


def judged(claims, control):
    values = [*claims, control]
    criteria = [
        Criterion("a | <b>", lambda data, v=v: np.array(v), 0, 1, control=v is control)
        for v in values
    ]
    study = replace(all_studies()[HEADLINE[0]], criteria=criteria, measured="{0} | <b>")
    return judge(replace(study, charts=lambda data: []), {})


@pytest.mark.parametrize(
    ("claims", "control", "verdict"),
    [
        ([[0.5, 0.5, 9]], [0.5], "reproduced"),
        ([[0.5, 9]], [0.5], "not-reproduced"),
        ([[0.5], [-1]], [0.5], "partly"),
        ([[0.5]], [2], "partly"),
        ([[math.nan, math.inf, 0.5]], [0.5], "not-reproduced"),
    ],
)
def test_the_verdict_follows_from_the_data(claims, control, verdict):
    result = judged(claims, control)
    assert result.verdict == verdict
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["verdict"] == verdict


def test_text_cannot_break_the_markdown_table():
    assert r"0.5 \| \<b\>" in index_markdown([judged([[0.5]], [0.5])], "", {})


@given(st.lists(st.floats(0.1, 100), min_size=3, max_size=12, unique_by=round))
def test_fits_equal_scipy(values):
    x, y = np.arange(1, len(values) + 1), np.array(values)
    assert log_slope(x, y) == pytest.approx(linregress(np.log(x), np.log(y)).slope, abs=1e-9)
    assert r_squared(x, [y, 2 * y]) == pytest.approx([linregress(x, y).rvalue ** 2] * 2, abs=1e-9)
