"""The server's page, in Chromium."""

import base64
import json
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.remote.webelement import WebElement
from selenium.webdriver.support.ui import Select, WebDriverWait

from tests.apps.server.harness import (
    AWKWARD_NAME,
    DEMO,
    TWICE,
    Server,
    serving,
    tensor,
    write_models,
)

STAR = (DEMO / "labels.txt").read_text().split().index("star")
DROP = """
    const dataTransfer = new DataTransfer();
    const bytes = Uint8Array.from(atob(arguments[0]), (letter) => letter.charCodeAt(0));
    dataTransfer.items.add(new File([bytes], "dropped"));
    document.querySelector("#drop").dispatchEvent(
        new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));"""


class Page:
    def __init__(self, browser: webdriver.Chrome) -> None:
        self.browser = browser

    def __getitem__(self, identifier: str) -> WebElement:
        return self.browser.find_element(By.ID, identifier)

    def open(self, server: Server) -> None:
        self.browser.get(f"http://127.0.0.1:{server.port}/")

    def shows(self, identifier: str, words: str) -> bool:
        return WebDriverWait(self.browser, 60).until(lambda _: words in self[identifier].text)

    def choose(self, name: str, port: str) -> None:
        self.shows("models", name)
        models = Select(self["models"])
        models.select_by_index([option.text for option in models.options].index(name))
        self.shows("ports", port)

    def run(self, text: str) -> None:
        self["request"].clear()
        self["request"].send_keys(text)
        self["run"].click()


@pytest.fixture
def page(browser: webdriver.Chrome) -> Page:
    return Page(browser)


def test_runs_a_chosen_or_dropped_image(page: Page, server: Server) -> None:
    page.open(server)
    page.choose("shapes, version 1", "[1,3,32,32]")
    page["file"].send_keys(str(DEMO / "sample.png"))
    assert page.shows("results", f"Highest: {STAR} ")
    page.browser.execute_script(DROP, base64.b64encode(b"no image").decode())
    assert page.shows("error", "not an image")
    page.browser.execute_script(DROP, base64.b64encode((DEMO / "sample.png").read_bytes()).decode())
    assert page.shows("results", f"Highest: {STAR} ")


def test_runs_typed_json_and_keeps_a_name_as_text(page: Page, server: Server) -> None:
    page.open(server)
    page.choose(f"{AWKWARD_NAME}, version 1", "[-1,-1]")
    assert not page["image"].is_displayed()
    page["run"].click()  # The example that it offers
    assert page.shows("results", "y: FP32 [1,1]")
    page.run(json.dumps({"inputs": [tensor([1, 2], [1, 2])]}))
    assert page.shows("results", "[-1,-2]")
    page.run(json.dumps({"inputs": [tensor([], [], name="<img src=x>")]}))
    assert page.shows("error", 'no input "<img src=x>"')
    assert page.browser.find_elements(By.TAG_NAME, "img") == []
    assert page.browser.title == "Smalti"


def test_asks_for_the_token(page: Page, tmp_path: Path) -> None:
    (tmp_path / "token").write_text("sesame")
    folder = write_models(tmp_path, {"twice": TWICE})
    with serving(folder, "--token-file", tmp_path / "token") as server:
        page.open(server)
        assert page.shows("error", "Bearer")
        page["token"].send_keys("sesame\n")
        assert page.shows("models", "twice, version 1")
