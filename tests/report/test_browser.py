"""The page in a real browser. `visit` also fails a test on any request or console message."""

import re

import pytest
from report import planted

from normprobe import diagnose, write_report
from normprobe.report.comparison import Comparison
from normprobe.report.page import page_html
from normprobe.report.subject import subjects_of
from normprobe.report.write import report_page

RUNS = {
    "two blocks, one step": lambda: [planted.training(1, {"layers": 2})],
    "96 blocks": lambda: [planted.training(12, {"layers": 96}, slope=1.06)],
    "ends in NaN": lambda: [planted.training(40, nan_from=30)],
    "two depths": lambda: [
        planted.training(25, {"layers": 3}, name="shallow"),
        planted.training(30, {"layers": 8}, slope=2, name="deep"),
    ],
    "weights only": lambda: [planted.checkpoints()],
    "no stack": lambda: [planted.training(25, {})],
    "no steps": lambda: [planted.training(0)],
}


def page_file(runs, folder):
    path = folder / "report.html"
    path.write_text(page_html(report_page(Comparison(subjects_of(runs)))), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def run():
    return planted.training(50, {"layers": 8}, slope=2, spike=(33, "layers.5"))


@pytest.fixture(scope="module")
def report(run, tmp_path_factory):
    return write_report(run, tmp_path_factory.mktemp("report"))


def figure(page, name):
    return page.locator(f'figure[data-name="{name}"]').first


def hover(page, plot, across, down):
    plot.scroll_into_view_if_needed()
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    box = plot.bounding_box()
    page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"])
    tip = page.locator("#tip")
    assert tip.is_visible()
    rows = {
        row.locator("span").inner_text(): float(row.locator("b").inner_text())
        for row in tip.locator("div").all()[1:]
    }
    return tip.locator("div").first.inner_text(), rows


def pick(chart, step):
    slider = chart.locator("input")
    slider.fill(str(slider.get_attribute("data-steps").split().index(str(step))))


def measured(run, metric, site, step):
    return run.select(metric, step).set_index("site").loc[site, "value"]


@pytest.mark.parametrize("case", RUNS)
def test_every_kind_of_run_fits_a_phone_and_every_control_runs(case, visit, tmp_path):
    page = visit(page_file(RUNS[case](), tmp_path), width=360, color_scheme="dark")
    page.evaluate("""() => {
        for (const fold of document.querySelectorAll("details")) fold.open = true;
        for (const input of document.querySelectorAll("input")) {
            for (const value of [0, input.max]) {
                input.value = value;
                input.dispatchEvent(new Event("input"));
            }
        }
        for (const plot of document.querySelectorAll(".plot")) {
            const { x, y } = plot.getBoundingClientRect();
            const inside = { clientX: x + 90, clientY: y + 90 };
            plot.dispatchEvent(new PointerEvent("pointermove", inside));
        }
        for (const heading of document.querySelectorAll("th")) heading.click();
    }""")
    assert page.locator(".verdict p").is_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert not re.search(r"\b(undefined|None|nan)\b", page.inner_text("body"))


def test_the_verdict_comes_first_and_each_finding_has_its_place_marked(run, report, visit):
    page = visit(report)
    vanishing, spike = diagnose(run)
    assert vanishing.message.startswith(page.inner_text(".verdict p"))
    first, second = page.locator("article").all()
    assert first.bounding_box()["y"] < 900
    assert spike.message in second.inner_text() and spike.advice in second.inner_text()
    step, block = second.locator(".pin text").all_text_contents()
    assert step == "step 33" and block.startswith("block 5: ")
    # The figure and the key figures give the number that the sentence gives.
    (ratio,) = re.findall(r"1/[\d,.]+\d", vanishing.message)
    assert f"{ratio} of block 7" in first.locator(".pin text").all_text_contents()
    assert ratio in page.locator(".figures dd").all_inner_texts()


def test_hover_gives_the_recorded_value(run, report, visit):
    page = visit(report)
    heading, rows = hover(page, figure(page, "gradient-by-depth").locator(".plot"), 3 / 7, 0.5)
    assert heading == "block 3"
    assert rows == pytest.approx(
        {
            "step 49": measured(run, "grad_norm", "layers.3", 49),
            "at the start (step 0)": measured(run, "grad_norm", "layers.3", 0),
        },
        rel=1e-3,
    )
    plot = figure(page, "gradient-heatmap").locator(".plot")
    heading, rows = hover(page, plot, 33.5 / 50, 1 - 5.5 / 8)
    assert heading == "step 33 · block 5"
    assert rows["gradient norm"] == pytest.approx(measured(run, "grad_norm", "layers.5", 33), 1e-3)


def test_hover_names_each_runs_own_block_where_depths_differ(visit, tmp_path):
    shallow, deep = runs = RUNS["two depths"]()
    page = visit(page_file(runs, tmp_path))
    heading, rows = hover(page, figure(page, "gradient-by-depth").locator(".plot"), 4 / 7, 0.3)
    assert heading == "block 4"
    assert rows == pytest.approx(
        {
            "deep": measured(deep, "grad_norm", "layers.4", 24),
            "shallow, block 1": measured(shallow, "grad_norm", "layers.1", 24),
        },
        rel=1e-3,
    )


def test_the_picker_redraws_the_line_and_the_axis_under_it(run, report, visit):
    page = visit(report)
    chart = figure(page, "gradient-by-depth")
    calm = chart.locator(".y-ticks text").all_text_contents()
    pick(chart, 10)
    assert chart.locator(".y-ticks text").all_text_contents() == calm
    pick(chart, 33)
    assert chart.locator("output").inner_text() == "33"
    assert "step 33" in chart.locator(".legend").inner_text()
    spike = measured(run, "grad_norm", "layers.5", 33)
    assert hover(page, chart.locator(".plot"), 5 / 7, 0.1)[1]["step 33"] == pytest.approx(
        spike, 1e-3
    )
    # Read the spike off the picture, as a person would: by its height between two ticks.
    (y0, low), *_, (y1, high) = (
        (float(tick.get_attribute("y")[:-1]), float(tick.text_content().replace(",", "")))
        for tick in chart.locator(".y-ticks text").all()
    )
    path = chart.locator(".trace .stroke").last.get_attribute("d")
    y = float(path[1:].split()[2 * 5 + 1]) / page.evaluate("SIDE") * 100
    assert low * (high / low) ** ((y - y0) / (y1 - y0)) == pytest.approx(spike, rel=0.02)


def test_the_theme_follows_the_system_and_the_switch(report, visit):
    def brightness(page):
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.search(r"\d+", colour)[0])

    page = visit(report, color_scheme="dark")
    assert brightness(page) < 40
    page.click("#theme")
    assert brightness(page) > 220


def test_tables_sort_by_number_and_the_legend_singles_out_a_line(report, visit):
    page = visit(report)
    page.get_by_text("The numbers, as a table").click()
    table = page.locator("table", has_text="largest activation")
    for _ in range(2):
        table.get_by_text("gradient norm").click()
    assert table.locator("td:first-child").all_inner_texts() == [
        f"layers.{block}" for block in reversed(range(8))
    ]
    chart = figure(page, "activation-by-depth")
    chart.locator(".legend > span", has_text="RMS").focus()
    assert chart.locator(".trace:not(.faded)").get_attribute("data-label") == "RMS"


def test_it_reads_without_javascript_and_its_pictures_exist(report, visit):
    page = visit(report, java_script_enabled=False)
    chart = figure(page, "gradient-by-depth")
    assert chart.locator(".trace .stroke").last.bounding_box()["width"] > 500
    assert chart.locator("input").is_hidden() and page.locator("#theme").is_hidden()
    links = {link.get_attribute("href") for link in page.locator(".heading a").all()}
    assert links == {f"figures/{path.name}" for path in report.parent.glob("figures/*")}


def test_a_notebook_shows_a_working_page_and_keeps_its_own_style(run, visit, tmp_path):
    notebook = tmp_path / "notebook.html"
    cell = run._repr_html_()
    notebook.write_text(f'<!doctype html><meta charset="utf-8"><h1>notes</h1>{cell}', "utf-8")
    page = visit(notebook)
    inner = page.frame_locator("iframe")
    chart = figure(inner, "gradient-by-depth")
    pick(chart, 10)
    assert chart.locator("output").inner_text() == "10"
    inner.locator("nav a", has_text="Weights").click()
    assert inner.locator("h1").inner_text() == "planted"
    assert 0 < inner.locator("h2", has_text="Weights").bounding_box()["y"] < 400
    assert page.evaluate("getComputedStyle(document.querySelector('h1')).fontSize") == "32px"


def test_names_stay_text(visit, tmp_path):
    runs = [
        planted.training(25, {planted.HOSTILE: 4}, slope=4, name=name, model=name, notes=[name])
        for name in (planted.HOSTILE, f"{planted.HOSTILE} too")
    ]
    for shown in (runs[:1], runs):
        page = visit(page_file(shown, tmp_path))
        assert page.inner_text("h1").startswith(planted.HOSTILE)
        assert planted.HOSTILE in page.inner_text(".verdict p")
        chart = figure(page, "gradient-by-depth")
        assert chart.locator("h4").inner_text() == planted.HOSTILE
        pick(chart, 3)
        labels = hover(page, chart.locator(".plot"), 0.5, 0.5)[1]
        assert page.locator("img, i").count() == 0
    assert set(labels) == {run.info.name for run in runs}
