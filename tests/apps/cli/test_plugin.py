"""The tutorial's plugin, through the command line."""

import re
from pathlib import Path

import numpy as np
from test_cli import BUILD, ROOT, scratch, smalti  # noqa: F401

MODEL = ROOT / "apps/examples/plugin.onnxtxt"
PLUGIN = ["--plugin", BUILD / "lib/libexample_plugin.so"]
INPUTS = ["-i", "x=x.npy", "-i", "w=w.npy"]


def expected(rows: int) -> np.ndarray:
    random = np.random.default_rng(rows)
    x, w = random.normal(size=(rows, 96)), random.normal(size=(96, 40)) / 10
    np.save("x.npy", x.astype("f4"))
    np.save("w.npy", w.astype("f4"))
    positive = np.maximum(x @ w, 0)
    weights = np.exp(positive + np.sin(positive / 2) ** 2 * 2)
    return weights / weights.sum(1, keepdims=True)


def test_a_saved_engine_needs_its_plugin() -> None:
    smalti("build", MODEL, *PLUGIN, *PLUGIN, "--shape", "x=1..4x96", "-o", "layer.smalti")
    wanted = expected(3)
    done = smalti("run", "layer.smalti", *PLUGIN, *INPUTS, "-o", "out")
    assert "afresh" not in done.stderr
    np.testing.assert_allclose(np.load("out/y.npy"), wanted, rtol=1e-4)
    complaint = smalti("run", "layer.smalti", *INPUTS, status=3).stderr
    assert 'Snake "wavy": no plugin has registered this operator of the domain example' in complaint


def test_a_plugin_takes_the_place_of_an_engines_function() -> None:
    imports = 'opset_import: ["" : 20, "example" : 1]'
    Path("m.onnxtxt").write_text(f"""<ir_version: 10, {imports}>
        m (float[4] x) => (float[4] y) {{ y = example.Snake(x) }}
        <domain: "example", {imports}> Snake (a) => (b) {{ b = Neg(a) }}""")
    np.save("x.npy", np.ones(4, "f4"))
    smalti("build", "m.onnxtxt", "-o", "m.smalti")
    for plugin, wanted in [(PLUGIN, 1 + np.sin(1) ** 2), ([], -1)]:
        smalti("run", "m.smalti", *plugin, "-i", "x.npy", "-o", "out")
        np.testing.assert_allclose(np.load("out/y.npy"), wanted, rtol=1e-6)


def test_the_tools_see_custom_operators() -> None:
    expected(130)
    smalti("compare", MODEL, *PLUGIN, *INPUTS)
    plan = smalti("inspect", MODEL, *PLUGIN, "--plan", "--target", "sm_90a").stdout
    assert len(re.findall("custom_", plan)) == 3
    assert "Relu" in plan and "pointwise" not in plan


def test_a_size_that_the_kernel_fixes_may_change() -> None:
    header = '<ir_version: 10, opset_import: ["" : 20, "example" : 1]>'
    Path("m.onnxtxt").write_text(
        header + "m (float[n,k] x) => (float[n,k] y) { y = example.Softmax(x) }"
    )
    for shape in [(2, 1), (3, 70), (0, 5)]:
        np.save("x.npy", np.ones(shape, "f4"))
        smalti("run", "m.onnxtxt", *PLUGIN, "-i", "x.npy", "-o", "out")
        np.testing.assert_allclose(np.load("out/y.npy"), np.full(shape, 1 / shape[1]), rtol=1e-6)


def test_what_is_not_a_plugin_is_refused() -> None:
    Path("text.so").write_text("text")
    for name, complaint in [
        ("missing.so", "No such file"),
        ("text.so", "cannot load the plugin"),
        (BUILD / "lib/libsmalti.so", "it lacks smaltiRegisterOperators"),
    ]:
        assert complaint in smalti("inspect", MODEL, "--plugin", name, status=2).stderr


def test_the_tutorial_quotes_the_example() -> None:
    source = (ROOT / "apps/examples/plugin.cpp").read_text()
    page = (ROOT / "docs/guide/write-an-operator.md").read_text()
    operators = re.findall(r"^void \w+\(Kernel& k\) \{$.*?^\}$", page, re.DOTALL | re.MULTILINE)
    assert len(operators) == 4
    assert all(operator in source for operator in operators)
