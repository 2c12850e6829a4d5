import pytest
import torch

import recorder
from analyzer.words import printable
from tests.analyzer.graph import programs


def written(trace, *options):
    output = trace.with_suffix(".html")
    result = programs.run("report", trace, "-o", output, *options)
    assert result.exit_code == 0, result.output
    return output


@pytest.fixture(scope="module")
def bad(traces):
    return written(traces / "bad.h5")


def view_box(page):
    return [float(number) for number in page.get_attribute(".viewport svg", "viewBox").split()]


def test_the_finding_its_source_and_the_other_analyses_are_shown(visit, bad):
    page = visit(bad)
    assert "inf born in step 2, backward: SqrtBackward0" in page.inner_text("h1")
    assert "return squared.sqrt()" in page.inner_text("#finding .source .bad")
    assert "first nan: step 2" in page.text_content("#timeline")
    assert page.locator("#timeline .chart").first.locator("circle").count() == 3
    assert "non-finite" in page.locator("#gradients tr", has_text="and 13 more").inner_text()
    assert page.locator("#gradients .bar").count() == 8


def test_a_click_on_a_box_shows_its_details(visit, bad):
    page = visit(bad)
    page.locator(".viewport .node", has_text="SumBackward0").click()
    assert page.inner_text("#details h2") == "SumBackward0"
    page.locator(".viewport .node", has_text="CULPRIT").click()
    details = page.inner_text("#details")
    assert "made by aten.sqrt" in details
    assert "1 inf" in details
    page.get_by_role("button", name="Ops", exact=True).click()
    page.locator(".viewport .node", has_text="CULPRIT").click()
    assert page.inner_text("#details h2") == "aten.sqrt"


def test_the_graph_pans_and_zooms(visit, bad):
    page = visit(bad)
    before = page.inner_text("#details")
    page.locator(".viewport .node", has_text="SumBackward0").hover()
    left, _, width, _ = view_box(page)
    page.mouse.down()
    page.mouse.move(100, 400, steps=3)
    page.mouse.up()
    assert view_box(page)[0] > left
    assert page.inner_text("#details") == before  # a drag is no click
    page.get_by_role("button", name="Zoom in").click()
    assert view_box(page)[2] == pytest.approx(width / 1.4)
    page.hover(".viewport")
    zoomed = page.get_attribute(".viewport svg", "viewBox")
    page.keyboard.down("Control")
    page.mouse.wheel(0, 100)
    page.wait_for_selector(f'.viewport svg:not([viewBox="{zoomed}"])')
    assert view_box(page)[2] > width / 1.4


def test_the_op_table_is_searchable_and_its_rows_open(visit, bad):
    page = visit(bad)
    page.fill("#ops input[type=search]", "TANH forward blocks.1")
    rows = page.locator("#ops tbody tr")
    assert rows.count() > 0
    assert all("blocks.1" in text for text in rows.all_inner_texts())
    rows.filter(has_text="aten.tanh").first.click()
    assert page.inner_text("#details h2") == "aten.tanh"
    page.fill("#ops input[type=search]", "no such op")
    assert page.inner_text("#op-count").startswith("0 of ")


def test_names_stay_text(visit, bad):
    page = visit(bad)
    page.get_by_role("button", name="Ops", exact=True).click()
    page.get_by_role("button", name="Fit").click()
    page.locator(".viewport .node", has_text="</script></td><img").click()
    assert printable(programs.HOSTILE) in page.inner_text("#details")
    assert page.locator("img").count() == 0
    assert page.evaluate("window.hacked") is None


def test_the_theme_follows_the_system_and_the_button(visit, bad):
    page = visit(bad, color_scheme="dark")

    def brightness():
        fills = "[document.body, document.querySelector('.viewport polygon')].map((node) => getComputedStyle(node))"
        colours = page.evaluate(f"(([page, graph]) => [page.backgroundColor, graph.fill])({fills})")
        return [int(colour[4:].split(",")[0]) for colour in colours]

    assert max(brightness()) < 60
    page.click("#theme")
    assert min(brightness()) > 200


def test_against_adds_the_diff(visit, traces):
    page = visit(written(traces / "clean.h5", "--against", traces / "other.h5"))
    assert page.inner_text("h1 .badge") == "DIFFERENT"
    assert "different: step 0, forward" in page.inner_text("#diff")
    assert page.locator("#diff .chart").count() == 1


def test_a_trace_with_no_model_or_no_op_still_opens(visit, tmp_path):
    recorder.record(lambda: torch.ones(2).sum(), tmp_path / "tiny.h5")
    assert visit(written(tmp_path / "tiny.h5")).inner_text("#op-count") == "2 of 2 ops"
    recorder.record(lambda: None, tmp_path / "empty.h5")
    page = visit(written(tmp_path / "empty.h5"))
    assert page.inner_text("h1 .badge") == "INCONCLUSIVE"
    assert "no op was recorded" in page.inner_text("#finding")
