"""Each test runs in Chromium and in Firefox."""

import re

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

import analyzer
from analyzer.words import printable
from tests.analyzer.graph.programs import HOSTILE
from tests.analyzer.report import programs
from tests.analyzer.report.browsers import DESKTOP, PHONE

BOX, SEARCH, OP_ROWS = ".viewport .node", "#ops input[type=search]", "#ops tbody tr"


def view_box(page):
    text = page.run("return document.querySelector('.viewport svg').getAttribute('viewBox')")
    return [float(number) for number in text.split()]


def click_box(page, text):
    page.click("#graph button", "Fit")
    page.click(BOX, text)


def search(page, words):
    page.run("arguments[0].focus(); arguments[0].select()", page.one(SEARCH))
    page.press(words, Keys.ENTER)
    return [row.split("\t") for row in page.texts(OP_ROWS)]


def go_back(page):
    before = page.run("const hash = location.hash; history.back(); return hash")
    page.until(lambda: page.run("return location.hash") != before)


def test_the_finding_its_source_and_the_other_analyses_are_shown(visit):
    page = visit("bad")
    assert "inf born in step 2, backward: SqrtBackward0" in page.text("h1")
    assert "return squared.sqrt()" in page.text("#finding .source .bad")
    assert "shifted.log()" not in page.text("#finding")
    page.click("#finding button", "More lines")
    assert "shifted.log()" in page.text("#finding")
    assert "first nan: step 2" in page.texts("#timeline text")
    assert len(page.all("#timeline .chart:first-of-type circle")) == 3
    assert any("and 13 more\tnon-finite" in row for row in page.texts("#gradients tr"))
    assert len(page.all("#gradients .bar")) == 8


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["laptop", "phone"])
def test_the_first_screen_has_the_whole_line_and_the_remedy(visit, size):
    for name, line_end in (("watched", "-1).contiguous())"), ("gpt2", "torch.pow(input, 3.0))))")):
        page = visit(name, size=size)
        assert page.texts("#finding .bad code")[-1].endswith(line_end)
        assert page.is_in_sight("h1, #finding .bad code, #finding .help")
        assert page.run("return document.documentElement.scrollWidth <= innerWidth")


def test_the_sample_and_the_spike_of_a_watched_run(visit):
    page = visit("watched")
    assert page.text("#finding .data") == f"data: dataset[{programs.BAD_SAMPLE}], in batch 125 of epoch 0"
    assert re.match(rf"spike: in step 110 .*dataset\[{programs.SPIKE_SAMPLE}\]", page.text("#finding .spike"))
    assert "spike in step 110" in page.texts("#timeline .spike")
    page.click("#finding .spike button")
    assert (page.text("#details h2"), "op 110:" in page.text("#details")) == ("aten.stack", True)
    axes = page.texts("#timeline text.step")  # though only three steps have activations
    assert axes == ["step 0", "64", "127"] * len(page.all("#timeline .chart"))
    assert page.all("#activation-chart")


def test_how_the_program_met_the_nan_and_what_it_only_noticed(visit):
    page = visit("raised")
    assert "multinomial raised on it" in page.text("#finding .met")
    assert page.text("#finding .noted code") == "torch.multinomial(logits.softmax(-1), 1)"
    page = visit("noticed")
    assert page.text("h1 .badge") == "CLEAN"
    assert re.match(r"noticed: nan from aten.div .* 0 / 0.* read by .item\(\)", page.text("#finding .noticed"))
    assert page.text("#finding .noted code") == "precision = hits / hits.sum()"
    assert page.is_in_sight("#finding .noticed, #finding .noted")


def test_a_backward_culprit_shows_its_own_operands_and_each_leads_to_its_producer(visit):
    page = visit("bad")
    for graph in ("Ops", "Autograd graph"):
        page.click("#graph button", graph)
        click_box(page, "CULPRIT")
        assert page.texts("#details [data-list=inputs] strong") == ["1.0", "0.0"]
        assert page.texts("#details [data-list=outputs] strong") == ["1 inf"]
    page.click("#details [data-list=inputs] .item", "0.0")
    assert page.text("#details h2") == "aten.mul in SqrtBackward0"
    page.click("#details [data-list=inputs] .item")
    assert page.text("#details h2") == "aten.sqrt"


def test_a_folded_box_opens_down_to_its_ops_and_closes(visit):
    page = visit("gpt2", fragment="graph=1")
    outermost = page.texts(BOX)
    for fold in ("h.1 ... ln_f", "h.2.attn", "h.2.attn.c_attn"):
        click_box(page, fold)
        assert page.text(".trail strong") == f"transformer.{fold}"
    click_box(page, "aten.addmm")
    assert "forward · transformer.h.2.attn.c_attn" in page.text("#details")
    page.press(Keys.ESCAPE, Keys.ESCAPE)  # the details, then the fold
    assert page.text(".trail strong") == "transformer.h.2.attn"
    page.click(".trail button", "Ops")
    assert page.texts(BOX) == outermost


def test_a_fold_that_was_not_drawn_lists_its_ops(visit):
    page = visit("gpt2")
    graph, box = page.run(
        """const { graphs } = JSON.parse(document.getElementById("data").textContent);
        const drawn = graphs.map(({ opens }) => String(opens));
        const folds = graphs.flatMap(({ boxes }, at) => boxes.flatMap(({ span }, box) => (span ? [[at, box]] : [])));
        return folds.findLast((fold) => !drawn.includes(String(fold)));"""
    )
    page.run("location.hash = arguments[0]", f"graph={graph}")
    page.until(lambda: page.all(".trail strong"))
    page.click("#graph button", "Fit")
    page.click(f"#box-{box}")
    module = page.text("#details h2")
    page.click("#details button", "List its ops")
    assert {row.split("\t")[2] for row in page.texts(OP_ROWS)} == {module}


def test_the_mouse_pans_and_zooms(visit):
    page = visit("bad")
    box = page.one(BOX, "CULPRIT")
    left, _, width, _ = view_box(page)
    page.actions().click_and_hold(box).move_by_offset(-30, 0).move_by_offset(-30, 0).release().perform()
    assert view_box(page)[0] > left
    assert not page.all("#details.open")  # a drag is no click
    page.click("#graph button", "+")
    assert view_box(page)[2] == pytest.approx(width / 1.4)
    origin = ScrollOrigin.from_element(page.one(".viewport"))
    page.actions().key_down(Keys.CONTROL).scroll_from_origin(origin, 0, 100).key_up(Keys.CONTROL).perform()
    page.until(lambda: view_box(page)[2] > width / 1.3)


def test_the_keyboard_pans_zooms_opens_and_closes(visit):
    page = visit("bad")
    page.focus(".viewport")
    left, top, width, _ = view_box(page)
    page.press(Keys.RIGHT, Keys.DOWN)
    assert view_box(page)[0] > left and view_box(page)[1] > top
    page.press("+")
    assert view_box(page)[2] == pytest.approx(width / 1.4)
    for _ in page.all(BOX):  # most are out of the frame until Tab reaches them
        page.press(Keys.TAB)
        page.until(lambda: page.is_in_sight(f"{BOX}:focus text"))
    page.focus(BOX, "SumBackward0")
    page.press(Keys.SPACE)
    assert page.text("#details.open h2") == "SumBackward0"
    page.press(Keys.ESCAPE)
    assert not page.all("#details.open")
    page.focus(OP_ROWS, "aten.tanh")
    scrolled = page.run("return scrollY")
    page.press(Keys.SPACE)
    assert (page.text("#details h2"), page.run("return scrollY")) == ("aten.tanh", scrolled)


def test_fingers_tap_pan_and_pinch(visit):
    page = visit("bad", size=PHONE)
    page.touch("#ops tbody tr:nth-child(2) td", ((0, 0), (0, 0)))  # first, since a tap after a swipe only stops it
    page.until(lambda: page.is_in_sight("#details.open h2"))
    page.press(Keys.ESCAPE)
    left, _, width, _ = view_box(page)
    page.touch(".viewport", ((40, 0), (-20, 0)))
    page.until(lambda: view_box(page)[0] > left)
    assert view_box(page)[2] == width
    page.touch(".viewport", ((-30, 0), (-60, 0)), ((30, 0), (60, 0)))
    page.until(lambda: view_box(page)[2] == pytest.approx(width / 2, rel=0.02))
    assert not page.all("#details.open")


def test_the_address_and_back_lead_to_the_same_op_and_search(visit):
    page = visit("bad")
    tanh = search(page, "TANH forward blocks.1")
    assert tanh and all("blocks.1" in row[2] for row in tanh)
    page.click(OP_ROWS, "aten.tanh")
    chosen, copied = page.text("#details"), page.run("return location.hash.slice(1)")
    assert search(page, "zzz") == []
    page.click("#details [data-list=inputs] .item")
    assert page.text("#details") != chosen
    go_back(page)
    assert page.text("#details") == chosen
    go_back(page)  # one search, however many keys
    assert len(page.all(OP_ROWS)) == len(tanh)

    page = visit("bad", fragment=copied)
    assert (page.text("#details"), len(page.all(OP_ROWS))) == (chosen, len(tanh))
    assert page.one(SEARCH).get_property("value") == "TANH forward blocks.1"
    assert page.text("#ops tr.selected").split("\t")[1] == "aten.tanh"


def test_a_wrong_address_does_no_harm(visit):
    page = visit("bad", fragment="op=<img>&graph=length&box=constructor&activation=9999,x&q=constructor&at=none")
    assert "This page holds no op <img>." in page.text("#details")
    assert page.all(BOX)


def test_a_search_lists_births_first_from_the_top_and_masks_last(visit):
    page = visit("long")
    page.run("document.querySelector('#ops .scroll').scrollTop = 500")
    rows = search(page, "nan")
    assert page.run("return document.querySelector('#ops .scroll').scrollTop") == 0
    assert (rows[0][1], rows[0][-1]) == ("aten.log", "culprit")
    assert all("nan" in row[4] for row in rows)
    assert [row[1] for row in search(page, "7: margin")[:2]] == ["aten.log", "aten.add"]
    page = visit("gpt2", fragment="q=h.1.mlp")
    assert [row.split("\t")[-1] for row in page.texts(OP_ROWS)[:2]] == ["culprit", "born here"]
    in_attention = [".attn" in row[2] for row in search(page, "inf")]  # where the masks are, from step 0 on
    assert in_attention == sorted(in_attention) and in_attention[-1] and not in_attention[0]


def test_a_long_trace_keeps_what_the_page_points_to_and_no_later_step(visit):
    page = visit("long")
    kept = set(page.run("return JSON.parse(document.getElementById('data').textContent).ops.map((op) => op.id)"))
    assert "kept here, out of 9," in page.text("#op-count") and len(kept) < 6_200
    assert max(int(op.partition(":")[0]) for op in kept) == 7
    pointed_to = page.run("return [...document.querySelectorAll('main [data-op]')].map((node) => node.dataset.op)")
    assert set(pointed_to) <= kept
    page.click("#timeline summary", "Closest to the limit")
    page.click("#timeline tr", "1e+30")  # from a step that is far from the culprit's
    assert "op 0:0" in page.text("#details") and "0:300" not in kept


def test_any_module_can_be_charted(visit, traces):
    page = visit("gpt2")
    with analyzer.open(traces / "gpt2.h5") as run:
        modules = {series.name for series in run.timeline().activations}
    assert (
        set(page.run("return [...document.querySelectorAll('#activation-names option')].map((o) => o.value)"))
        == modules
    )
    assert page.texts("#activation-chart .legend button")[0].startswith(programs.OVERFLOWING)
    page.click("#activation-chart .legend button")
    page.focus("#activation-chart input")
    page.press("h.0.ln_2", Keys.ENTER)
    chosen = page.texts("#activation-chart .legend button")
    assert chosen[-1].startswith("transformer.h.0.ln_2") and not chosen[0].startswith(programs.OVERFLOWING)
    assert len(page.all("#activation-chart .line")) == len(chosen)
    page.click("#timeline tr", f"{programs.OVERFLOWING}activation")
    assert page.texts("#activation-chart .legend button")[-1].startswith(programs.OVERFLOWING)
    assert page.texts("#weight-chart .legend button")[0].startswith(f"{programs.OVERFLOWING}.weight")


def test_an_overflow_is_marked_above_the_limit_and_hovering_gives_true_values(visit, traces):
    page = visit("gpt2")
    with analyzer.open(traces / "gpt2.h5") as run:
        numbers = next(one.numbers for one in run.timeline().activations if one.name == programs.OVERFLOWING)
    labels = page.texts("#activation-chart text")
    assert "float16 ends at 65504" in labels and any(label.startswith("first inf: step") for label in labels)
    heights = "return [...document.querySelectorAll(arguments[0])].map((node) => node.getBBox().y)"
    crosses, (limit,) = page.run(heights, "#activation-chart .cross"), page.run(heights, "#activation-chart path.limit")
    assert crosses and max(crosses) < limit
    for target, step, shown in (("circle:nth-of-type(7)", 6, None), (".cross", 8, "nan")):
        page.actions().move_to_element(page.one(f"#activation-chart {target}")).perform()
        heading, first, *_ = page.text("#activation-chart .readout").splitlines()
        value = first.removeprefix(f"{programs.OVERFLOWING}: ")
        assert heading == f"step {step}"
        assert value == shown if shown else float(value) == pytest.approx(numbers[step], rel=1e-6)


def test_shares_of_a_limit_are_plain_percentages(visit):
    page = visit("tiny")
    page.click("#timeline summary", "Closest to the limit")
    assert [text for text in page.texts("#timeline td") if "%" in text] == ["100%", "<0.01%"]


def test_names_stay_text(visit):
    page = visit("bad", fragment="graph=1")
    click_box(page, "</script></td><img")
    assert printable(HOSTILE) in page.text("#details")
    assert not page.all("img")
    assert page.run("return window.hacked") is None


def test_the_theme_follows_the_system_until_another_is_chosen(visit):
    def brightness(page):
        styles = "[document.body, document.querySelector('.viewport polygon')].map((node) => getComputedStyle(node))"
        colours = page.run(f"const [page, graph] = {styles}; return [page.backgroundColor, graph.fill]")
        return [int(colour[4:].split(",")[0]) for colour in colours]

    page = visit("raised")
    assert max(brightness(page)) < 60
    page.click("#theme")
    assert min(brightness(page)) > 200
    page.driver.refresh()
    assert min(brightness(page)) > 200


def test_against_adds_the_diff(visit, traces):
    page = visit("clean", "--against", traces / "other.h5")
    assert page.text("h1 .badge") == "DIFFERENT"
    assert "different: step 0, forward" in page.text("#diff")
    assert len(page.all("#diff .chart")) == 1


def test_a_trace_with_no_model_or_no_op_still_opens(visit):
    assert visit("tiny").text("#op-count") == "2 of 2 ops"
    page = visit("empty")
    assert page.text("h1 .badge") == "INCONCLUSIVE"
    assert "no op was recorded" in page.text("#finding")
