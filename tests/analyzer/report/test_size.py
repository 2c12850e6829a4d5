import json
import math
import re
import shutil

import torch

import recorder
from analyzer.findings.report import report
from analyzer.reading.run import Run
from analyzer.render.report import MOST_BYTES, to_html
from analyzer.render.report.blocks import Budget
from analyzer.render.report.charts import chart
from tests.analyzer.graph import programs


def data_of(page):
    return json.loads(re.search(rb'type="application/json">(.*?)</script>', page)[1])


def test_a_trace_with_more_ops_and_text_than_fit_keeps_the_culprit_and_says_what_is_missing(tmp_path):
    weight = torch.ones(2, requires_grad=True)
    with recorder.Recorder(tmp_path / "run.h5") as rec:
        rec.name(weight, "<" * 10_000)  # read by every op, and six bytes a character once escaped
        x = weight
        for _ in range(2_000):
            x = x * weight
        (-x).log().sum().backward(inputs=[x])
    result = programs.run("report", tmp_path / "run.h5", "-o", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_bytes()
    data = data_of(page)
    assert len(page) < MOST_BYTES == 5_000_000
    assert [op["title"] for op in data["ops"] if op["style"] == "culprit"] == ["aten.log"]
    missing, total = (int(n.replace(",", "")) for n in re.search(r"([\d,]+) of ([\d,]+) ops", result.stdout).groups())
    assert total - missing == len(data["ops"])
    assert f"{missing:,} of {total:,} ops".encode() in page


def test_a_small_trace_is_whole(traces):
    with Run([traces / "clean.h5"]) as run:
        page, _ = to_html(report(run))
        assert len(data_of(page)["ops"]) == run.op_count


def test_a_thinned_chart_keeps_spikes_and_nans():
    numbers = [1.0] * 100_000
    numbers[31_337], numbers[77_776], numbers[77_777] = 50.0, 1e19, math.nan
    budget = Budget(1.0, rank=0)
    (block,) = chart("Loss", range(len(numbers)), {"Loss": numbers}, budget)
    points = dict(block["lines"][0]["points"])
    assert len(points) <= 600
    assert (points[31_337], points[77_776]) == (50.0, 1e19)
    assert math.isnan(points[77_777])
    assert "worst step of each stretch" in budget.left_out[0]


def test_the_output_must_be_html_and_not_a_trace(traces, tmp_path):
    result = programs.run("report", traces / "clean.h5", "-o", tmp_path / "r.pdf")
    assert (result.exit_code, "ends in .html" in result.stderr) == (2, True)
    output = shutil.copy(traces / "clean.h5", tmp_path / "r.html")
    assert "is a trace" in programs.run("report", traces / "clean.h5", "-o", output).stderr
    assert output.read_bytes() == (traces / "clean.h5").read_bytes()


def test_a_page_that_must_shrink_still_holds_every_op_that_it_names(traces):
    with Run([traces / "bad.h5"]) as run:
        finding = report(run)
    whole, small = data_of(to_html(finding)[0]), data_of(to_html(finding, most_bytes=150_000)[0])
    assert len(small["ops"]) < len(whole["ops"]) and len(small["graphs"]) < len(whole["graphs"])
    named = set(re.findall(r'"op": "(\d+:\d+)"', json.dumps([small["sections"], small["graphs"]])))
    assert len(named) > 10 and named <= {op["id"] for op in small["ops"]}
