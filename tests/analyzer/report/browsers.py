"""Chromium and Firefox behind one small interface. Every click, key and touch is real input, sent by WebDriver."""

import os
import shutil
from urllib.parse import urlsplit

import pytest
from selenium import webdriver
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

DESKTOP, PHONE = (1366, 657), (360, 640)
_PATIENCE = 30  # seconds; only a failing test waits that long

# Runs before the page's own script. The page's policy turns any request into a violation.
_COLLECT_PROBLEMS = """() => {
  window.problems = [];
  addEventListener("error", (event) => problems.push(event.message));
  addEventListener("unhandledrejection", (event) => problems.push(String(event.reason)));
  addEventListener("securitypolicyviolation", (event) => problems.push(`request for ${event.blockedURI}`));
}"""
_PROBLEMS = """return [
  ...window.problems,
  ...performance.getEntriesByType("resource").map(({ name }) => name).filter((name) => !name.startsWith("data:")),
  ...(document.querySelector("main").innerHTML.match(/="[^"]*(NaN|Infinity|undefined)/g) ?? []),
]"""


def _program(*names):
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {names[0]} on PATH")
    return path


def chromium():
    """Both browsers start on a system that prefers the dark theme."""
    options = webdriver.ChromeOptions()
    options.binary_location = _program("chromium", "chromium-browser", "google-chrome")
    options.enable_bidi = True
    for argument in ("headless", "no-sandbox", "disable-dev-shm-usage", "disable-gpu", "disable-smooth-scrolling"):
        options.add_argument(f"--{argument}")
    options.add_argument("--force-dark-mode")
    options.add_argument("--window-size=1400,1000")
    return webdriver.Chrome(options, webdriver.ChromeService(_program("chromedriver")))


def firefox():
    options = webdriver.FirefoxOptions()
    options.binary_location = _program("firefox-esr", "firefox")
    options.enable_bidi = True
    options.add_argument("-headless")
    options.set_preference("layout.css.prefers-color-scheme.content-override", 0)
    options.set_preference("general.smoothScroll", False)
    return webdriver.Firefox(options, webdriver.FirefoxService(_program("geckodriver")))


class Page:
    def __init__(self, driver):
        self.driver = driver
        self._size, self._loads = None, 0
        driver.script.pin(_COLLECT_PROBLEMS)

    def open(self, address, size=DESKTOP):
        """Loads it afresh, even if only its fragment is new."""
        self._loads += 1
        address = urlsplit(address)._replace(query=str(self._loads)).geturl()
        if size != self._size:
            viewport = {"width": size[0], "height": size[1]}
            self.driver.browsing_context.set_viewport(self.driver.current_window_handle, viewport)
            self._size = size
        self.driver.get(address)  # which Firefox may end early, on an event left over from Back
        self.until(lambda: self.run("return document.readyState + location.search") == f"complete?{self._loads}")

    def problems(self):
        return self.run(_PROBLEMS)

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def until(self, condition):
        return WebDriverWait(self.driver, _PATIENCE, poll_frequency=0.02).until(lambda _: condition())

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((node) => node.innerText ?? node.textContent)"
        return self.run(script, selector)

    def text(self, selector):
        return self.texts(selector)[0]

    def one(self, selector, text=""):
        """The first match that holds the text, scrolled into sight."""
        found = self.run(
            """const [selector, text] = arguments;
            const node = [...document.querySelectorAll(selector)].find((each) => each.textContent.includes(text));
            (node?.ownerSVGElement ?? node)?.scrollIntoView({ block: "center" });
            return node;""",
            selector,
            text,
        )
        assert found, f"no {selector} holds {text!r}"
        return found

    def actions(self):
        return webdriver.ActionChains(self.driver, duration=0)

    def click(self, selector, text=""):
        self.actions().click(self.one(selector, text)).perform()

    def press(self, *keys):
        self.actions().send_keys(*keys).perform()

    def focus(self, selector, text=""):
        self.run("arguments[0].focus()", self.one(selector, text))

    def touch(self, selector, *strokes):
        """Each stroke is one finger's start and end, as offsets from the element's centre."""
        element, builder = self.one(selector), ActionBuilder(self.driver)
        # A touch lands on what was last painted.
        self.driver.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")
        for number, (start, end) in enumerate(strokes):
            finger = builder.add_pointer_input("touch", f"finger {number}")
            finger.create_pointer_move(0, *start, origin=element)
            finger.create_pointer_down(button=0)
            finger.create_pointer_move(0, *end, origin=element)
            finger.create_pointer_up(0)
        builder.perform()

    def is_in_sight(self, selector):
        """Whether all of every match is on the screen, with no scrolling of the page or of anything in it."""
        return self.run(
            """const nodes = [...document.querySelectorAll(arguments[0])];
            return nodes.length > 0 && nodes.every((node) => {
              const range = document.createRange();
              range.selectNodeContents(node);
              const { left, top, right, bottom, width } = range.getBoundingClientRect();
              const { clientWidth, clientHeight } = document.documentElement;
              return width > 0 && left >= 0 && top >= 0 && right <= clientWidth && bottom <= clientHeight;
            });""",
            selector,
        )
