"""What `write_report` says, and what it does to its folder."""

import re
import shutil

import numpy as np
import pytest
from diagnosis.synthetic import Sketch, drop, scale
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from report import planted

from normprobe import NormProbeError, diagnose, write_report
from normprobe.record import MODEL, Info, Layout, Recorder, Site, Stack, reasons
from normprobe.report.chart import Chart
from normprobe.report.comparison import Comparison
from normprobe.report.document import Card, Grid
from normprobe.report.page import page_html
from normprobe.report.subject import subjects_of
from normprobe.report.terminal import summary_lines
from normprobe.report.write import report_page


def page_of(*runs):
    return report_page(Comparison(subjects_of(runs)))


def parts(page, kind):
    return [part for section in page.sections for part in section.parts if isinstance(part, kind)]


def charts(page):
    return {chart.name: chart for chart in parts(page, Chart)}


def test_the_folder_follows_the_run_and_keeps_the_users_files(tmp_path):
    figures = tmp_path / "figures"
    assert write_report(planted.training(12), str(tmp_path)) == tmp_path / "report.html"
    for name in (
        "gradient-by-depth",
        "activation-by-depth",
        "gradient-heatmap",
        "parameter-growth",
    ):
        assert Image.open(figures / f"{name}.png").width > 1000
    shutil.copy(figures / "gradient-heatmap.png", figures / "kept.png")
    (figures / "weight-scale.png").write_text("mine")
    write_report(planted.checkpoints([0]), tmp_path)
    assert {path.stem for path in figures.iterdir()} == {"kept", "weight-scale", "weight-scale-2"}
    assert (figures / "weight-scale.png").read_text() == "mine"


def test_a_run_name_cannot_steer_a_figure_out_of_its_folder(tmp_path, quick_figures):
    runs = [planted.training(1, slope=4, name=name) for name in ("../../a", "..\\..\\a")]
    write_report(runs, tmp_path / "out")
    assert {path.parent for path in tmp_path.rglob("*.png")} == {tmp_path / "out" / "figures"}
    assert len(list(tmp_path.rglob("finding-*.png"))) == 2


def test_bad_arguments_are_named(tmp_path):
    run = planted.training(1)
    (tmp_path / "file").touch()
    for runs, folder, cause in (
        ([], "out", "1 to 200 runs"),
        ([run] * 201, "out", "got 201"),
        ("runs/base", "out", "load_run"),
        (run, "file", "Cannot write"),
    ):
        with pytest.raises(NormProbeError, match=cause):
            write_report(runs, tmp_path / folder)
    assert not (tmp_path / "out").exists()


def test_each_stack_has_a_panel_with_the_frames_values():
    run = planted.training(5, {"encoder": 3, "decoder": 5})
    blocks = run.select("grad_norm", 4).query("role == 'block'")
    panels = charts(page_of(run))["gradient-by-depth"].panels
    assert [panel.title for panel in panels] == ["encoder", "decoder"]
    for panel in panels:
        assert panel.y.scale == "log"
        assert list(panel.lines[-1].y) == list(blocks[blocks["stack"] == panel.title]["value"])


def test_blocks_that_share_their_weights_are_shown_by_their_stream_and_by_parameter():
    blocks = [f"layer#{call}" for call in range(3)]
    shared = Site("layer.weight", "parameter", "ffn", "layer", shape=(4, 4))
    recorder = Recorder(Layout([Stack("layer", blocks)], {shared.name: shared}), Info())
    stream = dict(zip(blocks, [1.0, 2.0, 3.0], strict=True))
    recorder.add_step(0, {"grad_norm": {shared.name: 5.0}, "act_grad_norm": stream})
    found = charts(page_of(recorder.run()))
    assert list(found["gradient-by-depth"].panels[0].lines[0].y) == [1, 2, 3]
    (panel,) = found["gradient-by-parameter"].panels
    assert panel.title.startswith("shared") and list(panel.lines[0].y) == [5]


def test_a_run_that_ends_in_nan_opens_on_its_last_sound_step_and_offers_the_first_bad_one():
    page = page_of(planted.training(400, {"layers": 2}, nan_from=333))
    chart = charts(page)["gradient-by-depth"]
    assert page.tone == "error" and page.figures["loss"].endswith("→ NaN")
    assert chart.step == 332 and 333 in chart.steps


@pytest.mark.parametrize("steps", [1, 7, 23, 67])
def test_the_key_figure_is_the_ratio_that_the_finding_gives(steps):
    run = planted.training(steps, slope=5)
    (ratio,) = re.findall(r"1/[\d,.]+\d", diagnose(run)[0].message)
    assert page_of(run).figures["gradient, first block over last"] == ratio


def test_a_cut_gradient_is_shown_after_the_cut_and_beside_the_blocks_that_go_on():
    sketch = Sketch()
    sketch.explained = [("h.3.mlp.weight", "grad_norm", reasons.NO_GRADIENT, 25)]
    run = sketch.run(40, lambda step, values: step >= 25 and drop(values, "grad_norm", "h.3.mlp"))
    (card,) = parts(page_of(run), Card)
    history, peers = card.chart.panels
    assert [line.x[-1] for line in history.lines] == [39, 24]
    assert (peers.title, peers.marks[0].label) == ("at step 39", "block 3: no gradient")


@pytest.mark.parametrize("steps", [1, 5])
def test_a_first_loss_far_too_high_is_shown_against_guessing(steps):
    def alter(step, values):
        scale(values, "loss", MODEL, 10), scale(values, "act_rms", "head", 40)

    (card,) = parts(page_of(Sketch().run(steps, alter)), Card)
    (panel,) = card.chart.panels
    assert panel.lines[0].y[0] == pytest.approx(46)
    assert (panel.marks[-1].label, panel.marks[-1].y) == ("guessing", np.log(100))


def test_a_series_gets_its_growth_law_on_a_log_step_axis_and_no_gradient_figure():
    found = charts(page_of(planted.checkpoints()))
    assert set(found) == {"parameter-growth", "distance-moved", "weight-scale"}
    assert "a·√t" in found["parameter-growth"].caption
    assert found["parameter-growth"].panels[0].x.scale == "log-count"


def test_an_exponent_at_the_end_of_its_search_is_given_as_a_bound():
    def alter(step, values):
        values["param_norm"] = dict.fromkeys(values["param_norm"], 1 + (step / 19) ** 12)

    html = page_html(page_of(Sketch(2).run(20, alter)))
    assert ">≥ 6</td>" in html and "6.00 ±" not in html


def test_what_was_not_measured_is_said_so_and_not_drawn():
    sketch = Sketch()
    sketch.explained = [("h.2", "act_rms", "it was never called")]
    page = page_of(sketch.run(1, lambda step, values: drop(values, "act_rms", "h.2")))
    assert list(charts(page)["activation-by-depth"].panels[0].lines[0].x) == [0, 1, 3, 4, 5]
    html = page_html(page)
    stroke = re.search(r'"activation-by-depth".*?class="stroke" d="(.*?)"', html, re.DOTALL)[1]
    assert [len(piece.split()) // 2 for piece in stroke.split("M")[1:]] == [2, 3]
    assert "it was never called" in html and ">not measured</td>" in html


def test_a_run_with_no_steps_is_not_called_healthy():
    page = page_of(planted.training(0))
    assert (page.tone, page.badge) == ("plain", "not checked")


def test_runs_of_different_depths_share_an_axis_and_keep_their_colours():
    shallow = planted.training(30, {"layers": 3}, name="shallow")
    deep = planted.training(40, {"blocks": 9}, nan_from=25, name="deep")
    page = page_of(shallow, deep)
    assert page.headline.startswith("1 of 2 runs needs attention. In deep: The first NaN")
    table = parts(page, Grid)[0]
    assert page.sections[0].parts == [table] and table.rows[1][-1].startswith("step 25, block ")
    (panel,) = charts(page)["gradient-by-depth"].panels
    assert [(line.x[0], line.x[-1], len(line.x)) for line in panel.lines] == [(0, 1, 3), (0, 1, 9)]
    drawn = [*charts(page).values(), *(card.chart for card in parts(page, Card))]
    pens = {
        (line.label, line.pen)
        for chart in drawn
        for panel in chart.panels
        for line in getattr(panel, "lines", ())
        if line.label in ("shallow", "deep")
    }
    assert pens == {(row[0].text, row[0].pen) for row in table.rows}


def test_among_many_runs_the_failing_one_stands_open_with_its_figure():
    runs = [planted.training(1, name=f"run {n}", slope=4 if n == 5 else 1) for n in range(7)]
    (card,) = parts(page_of(*runs), Card)
    assert card.where.startswith("run 5") and card.chart is not None


def test_the_page_stops_growing_with_the_steps():
    layout = planted.layout_of({"layers": 2})

    def size(steps):
        recorder, noise = Recorder(layout, Info()), np.random.default_rng(0)
        for step, (loss, *rms) in enumerate(noise.lognormal(0, 0.1, (steps, 3)).tolist()):
            stream = dict(zip(layout.stacks[0].blocks, rms, strict=True))
            recorder.add_step(step, {"loss": {MODEL: loss}, "act_rms": stream})
        return len(page_html(page_of(recorder.run())))

    assert size(20_000) < 1.1 * size(2_000)


METRICS = ["loss", "grad_norm", "act_rms", "act_max", "param_norm", "update_norm", "act_grad_norm"]
ODD = st.sampled_from([0.0, np.nan, np.inf, 1e-200, 1e200, None])
DAMAGE = st.tuples(
    st.sampled_from(METRICS), st.sampled_from(["", "h.0", "h.1"]), st.integers(0, 6), ODD
)


@pytest.mark.filterwarnings("error")
@settings(max_examples=30)
@given(st.integers(1, 3), st.integers(1, 7), st.lists(DAMAGE, max_size=4), st.booleans())
def test_any_damage_to_a_run_still_gives_a_page_with_every_finding(depth, steps, damage, compare):
    def alter(step, values):
        for metric, prefix, start, value in damage:
            if step >= start and value is None:
                drop(values, metric, prefix)
            elif step >= start:
                hit = [site for site in values.get(metric, ()) if site.startswith(prefix)]
                values.get(metric, {}).update(dict.fromkeys(hit, value))

    run = Sketch(depth).run(steps, alter)
    comparison = Comparison(subjects_of([run, *[Sketch(2).run(3)] * compare]))
    html = page_html(report_page(comparison))
    assert all(f"</span> {finding.id}</h3>" in html for finding in diagnose(run))
    assert comparison.tally in list(summary_lines(comparison))[-1].plain
