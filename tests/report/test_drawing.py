"""Thinning, scales, marks and PNGs."""

import io
import math

import matplotlib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.colors import to_rgb
from PIL import Image

from normprobe.report import theme
from normprobe.report.chart import Axis, Chart, Heatmap, Line, Lines, Mark
from normprobe.report.document import Page, Section
from normprobe.report.page import page_html
from normprobe.report.plot import draw
from normprobe.report.png import png_bytes
from normprobe.report.scale import Scale
from normprobe.report.subject import distinct, named_axis
from normprobe.report.thinning import extremes, medians

STEP, LOG = Axis("step", "count"), Axis("value", "log")
LONG = np.arange(100_000)


def chart_of(panel, title="title"):
    return Chart("chart", title, [panel])


def pixels(chart):
    return np.asarray(Image.open(io.BytesIO(png_bytes(chart, {}))).convert("RGB"))


@given(st.lists(st.floats(), min_size=1, max_size=300), st.integers(2, 40))
def test_thinning_keeps_the_ends_the_extremes_and_the_first_nan(values, points):
    kept = extremes(np.linspace(0, 1, len(values)), np.array(values), points)
    assert len(kept) <= 1.5 * points + 2 and {0, len(values) - 1} <= set(kept)
    if finite := [value for value in values if math.isfinite(value)]:
        assert {min(finite), max(finite)} <= {values[index] for index in kept}
    broken = [index for index, value in enumerate(values) if not math.isfinite(value)]
    assert set(broken[:1]) <= set(kept)


def test_the_running_median_ignores_a_spike_and_breaks_where_all_is_nan():
    values = np.array([1, 1e9, 2, 5, np.nan, 5, np.nan, np.inf, np.nan])
    np.testing.assert_array_equal(medians(np.arange(9) / 8.5, values, 3)[1], [2, 5, np.nan])


def test_one_step_in_100_000_shows_in_a_line_and_in_a_heatmap():
    values = np.random.default_rng(0).lognormal(0, 0.1, (len(LONG), 4))
    values[61_234, 2], values[80_001, 1] = 500, np.nan
    lines = Lines("", [Line("", LONG, values[:, 2], style="noisy")], STEP, LOG)
    heatmap = Heatmap("", LONG, values, STEP, Axis("block", "count"), LOG)
    chart = Chart("long", "long", [lines, heatmap])
    (trace,), raster = draw(chart).plots[0].traces, draw(chart).plots[1].raster
    assert trace.at[trace.values == 500].tolist() == [61_234]
    for found, step, block in (
        (raster.values == 500, 61_234, 2),
        (np.isnan(raster.values), 80_001, 1),
    ):
        ((column, row),) = np.argwhere(found)
        assert row == block and raster.spans[column][0] <= step <= raster.spans[column][1]
    assert len(page_html(Page("", "", [Section("", [chart])]))) < 100_000


def test_a_heatmap_tells_nan_zero_and_unmeasured_apart():
    values, present = [[1.0, 9.0], [0.0, np.nan], [np.nan, 3.0]], [[1, 1], [1, 1], [0, 1]]
    drawing = draw(chart_of(Heatmap("", range(3), values, STEP, STEP, LOG, np.bool_(present))))
    image = drawing.plots[0].raster.pixels
    assert image[-1, 450].tolist() == [0, 0, 0, 255] and image[-1, -1, 3] == 0
    stripes = {tuple(pixel[:3] / 255) for pixel in image[0, 400:500]}
    assert stripes == set(map(to_rgb, theme.NONFINITE))
    assert drawing.key == "Red stripes: NaN or inf. Black: 0. Blank: not measured."


@settings(max_examples=200)
@given(
    st.lists(st.floats(-1e100, 1e100), min_size=1, max_size=4), st.sampled_from(["linear", "log"])
)
def test_a_scale_holds_its_data_and_each_tick_says_where_it_stands(values, kind):
    scale = Scale.fit(Axis(scale=kind), [values], pad=0.07)
    places = scale([value for value in values if value > 0 or scale.kind == "linear"])
    assert ((places >= 0) & (places <= 1)).all()
    for place, text in scale.ticks():
        assert scale(float(text.replace(",", ""))) == pytest.approx(place, abs=0.01)


@pytest.mark.filterwarnings("error")
@given(st.lists(st.floats(), min_size=1, max_size=6), st.sampled_from(["linear", "log"]))
def test_any_floats_can_be_drawn(values, kind):
    x, y = range(len(values)), Axis(scale=kind)
    lines = Lines("", [Line("", x, values)], STEP, y, [Mark("here", 0, values[0])])
    heatmap = Heatmap("", x, np.c_[values], STEP, STEP, y)
    html = page_html(Page("", "", [Section("", [Chart("c", "c", [lines, heatmap])])]))
    drawn = html[html.index("<figure") : html.index("</figure>")]
    assert "nan%" not in drawn and "inf%" not in drawn and "Mnan" not in drawn


def test_a_slight_change_is_not_stretched_over_the_panel():
    panel = Lines("", [Line("", [0, 1], [1.0, 1.05])], STEP, Axis("", "log", least_span=10))
    assert np.ptp(draw(chart_of(panel)).plots[0].traces[0].y) < 0.03


def test_labels_of_marks_at_one_place_do_not_cover_each_other():
    marks = [Mark(f"finding {n}", 5, 5) for n in range(3)]
    panel = Lines("", [Line("", [0, 10], [0, 10])], STEP, Axis(), marks)
    assert len({pin.label_at for pin in draw(chart_of(panel)).plots[0].marks}) == 3


def test_the_png_draws_the_line_where_the_data_lies():
    panel = Lines("", [Line("", [0, 1, 2], [1, 100, 10], theme.SINGLE)], STEP, LOG)
    ink = np.round(np.array(to_rgb(theme.SINGLE.light)) * 255)
    down, across = np.nonzero((pixels(chart_of(panel)) == ink).all(axis=2))
    left, right = down[across.argmin()], down[across.argmax()]
    assert across[down.argmin()] == pytest.approx((across.min() + across.max()) / 2, abs=6)
    assert right == pytest.approx((left + down.min()) / 2, abs=6)


def test_dollars_stay_text_in_a_png_whatever_the_users_settings():
    def title_width(title):
        panel = Lines(title, [Line(title, [0], [1])], Axis(names=[title]), Axis(title))
        return np.ptp(np.flatnonzero((pixels(chart_of(panel, title))[:55] < 128).any(axis=(0, 2))))

    with matplotlib.rc_context({"text.usetex": True}):
        assert title_width("$x^2$") > title_width("x^2") + 20
        assert title_width(r"$\oops{$ 层") > 0
        assert matplotlib.rcParams["text.usetex"]


@given(st.floats(allow_nan=False, min_value=-1e300, max_value=1e300))
def test_a_number_reads_back_within_its_three_digits(value):
    assert float(theme.number(value).replace(",", "")) == pytest.approx(value, rel=5e-3, abs=1e-320)


@given(st.lists(st.text("aA (2)", max_size=5)))
def test_run_names_become_distinct(names):
    assert len({name.casefold() for name in distinct(names)}) == len(names)


def test_long_parameter_names_keep_what_tells_them_apart():
    sites = [f"model.{side}.final_norm.weight" for side in ("encoder", "decoder")] + ["head.bias"]
    assert named_axis(sites).names == ["encoder.final_norm", "decoder.final_norm", "head.bias"]


def test_dots_step_aside_only_where_they_share_a_category():
    def places(*categories):
        lines = [Line(str(n), [at], [1], style="dots") for n, at in enumerate(categories)]
        (plot,) = draw(chart_of(Lines("", lines, Axis(names=["a", "b"]), LOG))).plots
        return [trace.x[0] for trace in plot.traces]

    assert places(0, 1) == [0.25, 0.75]
    assert places(0, 0)[0] < 0.25 < places(0, 0)[1]
