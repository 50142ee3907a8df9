"""The plan's page, in Chromium."""

import re
import subprocess
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.apps.server.harness import DEMO, ROOT

HEADER = '<ir_version: 9, opset_import: ["" : 20]> model '
AWKWARD = "</title></svg><img src=x onerror=alert(1)>&amp;{} 名前名前名前名前名前名前<b>'"
# Each box's place, and for each edge the boxes at which it starts and ends, and those it touches.
GEOMETRY = """
    const boxes = [...document.querySelectorAll("#graph a > svg")].map((it) =>
        ["x", "y", "width", "height"].map((key) => it[key].baseVal.value));
    const rows = Map.groupBy(boxes.keys(), (k) => boxes[k][1]), tops = [...rows.keys()];
    const boxAt = ({ x, y }, slack) => {
        const top = tops.find((it) => it - slack < y && y < it + boxes[0][3] + slack);
        return rows.get(top)?.find((k) => boxes[k][0] < x && x < boxes[k][0] + boxes[k][2]);
    };
    const edges = [...document.querySelectorAll("#graph path")].map((path) => {
        const length = path.getTotalLength(), at = (share) => path.getPointAtLength(share * length);
        const points = Array.from({ length: 40 }, (_, k) => at(k / 39));
        return [boxAt(at(0), 1), boxAt(at(1), 1), points.some((it) => boxAt(it, -1) >= 0)];
    });
    const reads = [...document.querySelectorAll("tr[id]")].flatMap((row, reader) =>
        [...row.querySelectorAll("td + td a")].map((it) => [+it.text, reader, false]));
    return { boxes, edges, reads };"""


def open_plan(browser: webdriver.Chrome, folder: Path, graph: str | Path, *flags: str) -> None:
    model, page = folder / "model.onnxtxt", folder / "plan.html"
    if isinstance(graph, str):
        model.write_text(HEADER + graph)
    else:
        model = graph
    words = ROOT / "build/bin/smalti", "inspect", model, "--device=cpu", "-o", page, *flags
    subprocess.run(words, check=True)
    browser.set_window_size(1280, 900)
    browser.get(page.as_uri())


def check_geometry(browser: webdriver.Chrome) -> int:
    """Returns the number of kernels."""
    drawn = browser.execute_script(GEOMETRY)
    assert drawn["edges"] == drawn["reads"] != []
    assert len({(x, y) for x, y, _, _ in drawn["boxes"]}) == len(drawn["boxes"])
    assert all(drawn["boxes"][a][1] < drawn["boxes"][b][1] for a, b, _ in drawn["edges"])
    graph = browser.find_element(By.ID, "graph")
    assert graph.rect["x"] + graph.rect["width"] <= 1280
    last = browser.find_element(By.CSS_SELECTOR, f"#g{len(drawn['boxes']) - 1} text.node")
    assert last.rect["height"] >= 11
    return len(drawn["boxes"])


def test_draws_a_profiled_graph_whose_links_lead_somewhere(
    browser: webdriver.Chrome, tmp_path: Path
) -> None:
    open_plan(browser, tmp_path, DEMO / "shapes.onnx", "--profile")
    kernels = check_geometry(browser)
    bars = [it.rect["width"] for it in browser.find_elements(By.CSS_SELECTOR, "#graph .time")]
    assert len(bars) == kernels
    assert "made up: normally distributed" in browser.find_element(By.TAG_NAME, "p").text

    item = browser.find_element(By.CSS_SELECTOR, "#slowest li")
    slowest, time = re.match(r"Kernel (\d+): ([\d.]+ [µm]?s)", item.text).groups()
    assert bars[int(slowest)] == max(bars) > min(bars)
    item.find_element(By.TAG_NAME, "a").click()
    box = browser.find_element(By.CSS_SELECTOR, "#graph :target")
    assert time in box.text
    assert box.find_element(By.CLASS_NAME, "box").value_of_css_property("stroke-width") == "3px"
    box.click()
    assert browser.find_element(By.CSS_SELECTOR, "tr:target").text.split()[1] == slowest
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_names_stay_text(browser: webdriver.Chrome, tmp_path: Path) -> None:
    graph = f'(float[8,8] "{AWKWARD}") => (float[8,8] y) {{ ["{AWKWARD}"] y = Neg("{AWKWARD}") }}'
    open_plan(browser, tmp_path, graph, "--profile")
    assert browser.find_elements(By.CSS_SELECTOR, "img, b, script") == []
    tip = browser.find_element(By.CSS_SELECTOR, "#g0 title").get_attribute("textContent")
    assert AWKWARD in tip and AWKWARD in browser.find_element(By.ID, "k0").text
    label = browser.find_element(By.CSS_SELECTOR, "#g0 .node").text
    assert label.startswith("…") and "名前<b>'" in label and "\ufffd" not in label


@pytest.mark.parametrize("reach", [3, 500])
def test_thousands_of_kernels_stay_legible(
    browser: webdriver.Chrome, tmp_path: Path, reach: int
) -> None:
    """Near sources make it deep, and far ones wide."""
    nodes = " ".join(
        f"v{k} = MatMul(v{max(k - reach + k % 3, 0)}, v{max(k - reach - k % 7, 0)})"
        for k in range(1, 3001)
    )
    outputs = ", ".join(f"float[32,32] v{k}" for k in range(1, 3001))
    open_plan(browser, tmp_path, f"(float[32,32] v0) => ({outputs}) {{ {nodes} }}", "--plan")
    assert check_geometry(browser) >= 2000


def test_divides_the_segments_of_a_run(browser: webdriver.Chrome, tmp_path: Path) -> None:
    graph = """(float[9] x) => (float[] y) {
        a = Relu(x)  u = NonZero(a)  f = Cast<to = 1>(u)  y = Softmax(f) }"""
    open_plan(browser, tmp_path, graph, "--plan")
    lines = browser.find_elements(By.CSS_SELECTOR, "#graph line")
    boxes = browser.find_elements(By.CSS_SELECTOR, "#graph .box")
    assert boxes[0].rect["y"] < lines[0].rect["y"] < boxes[-1].rect["y"]
    assert "Edges across it are not drawn" in browser.find_element(By.TAG_NAME, "body").text
