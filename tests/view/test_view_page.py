"""The HTML page, in a real browser."""

import base64
import io
import os
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from selenium.webdriver.support.ui import Select, WebDriverWait

from pose_kernels.models.cli import main
from pose_kernels.view.style import TRACK_COLORS
from tests.models.dataset_fixtures import make_rig, write_tracks
from tests.view.rendering import JOINTS, find_pixels, make_two_people, render_images

_BROWSER_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync
    --disable-background-networking --disable-component-update --disable-dev-shm-usage
    --window-size=800,700"""


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not program or not driver:
        pytest.skip("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # Chromium does not start as root with its sandbox.
    for flag in [*_BROWSER_FLAGS.split(), *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


class Page:
    def __init__(self, browser, poses, *options, playing=False):
        self.browser, self.file = browser, poses.with_suffix(".html")
        assert main(list(map(str, ["view", poses, *options]))) == 0
        motion = {"name": "prefers-reduced-motion", "value": "" if playing else "reduce"}
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [motion]})
        browser.get(self.file.as_uri())
        self.wait_until(lambda: self["counter"].text)

    def __getitem__(self, name):
        return self.browser.find_element("id", name)

    def wait_until(self, condition):
        WebDriverWait(self.browser, 60, 0.02).until(lambda _: condition())

    @property
    def frame(self):
        return int(self["counter"].text.split()[1])

    def press_keys(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def find_track_pixels(self, track_id):
        """Return the canvas pixels in the track's color, after the next redraw."""
        script = "requestAnimationFrame(() => arguments[1](arguments[0].toDataURL()))"
        url = self.browser.execute_async_script(script, self["scene"])
        image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
        return find_pixels(np.asarray(image.convert("RGB")), TRACK_COLORS[track_id])

    def is_centered(self, track_id):
        pixels, size = self.find_track_pixels(track_id), self["scene"].size
        offset = (pixels.min(0) + pixels.max(0) - (size["width"], size["height"])) / 2
        return (np.abs(offset) < 20).all()


@pytest.fixture
def open_page(browser):
    yield lambda *arguments, **options: Page(browser, *arguments, **options)
    # A request that the content security policy blocked would be logged too.
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


@pytest.fixture
def poses(tmp_path):
    people = make_two_people(100)
    people[:50, 1] = people[60:, 0, 15] = np.nan
    return write_tracks(
        tmp_path / "a.npz", people, JOINTS, first=300, cameras=make_rig(4), fps=25.0
    )


def test_page_plays_pauses_and_seeks(open_page, poses):
    page = open_page(poses, playing=True)
    page.wait_until(lambda: page.frame > 302)
    page["play"].click()
    paused = page.frame
    page.find_track_pixels(0)
    assert (page["play"].text, page.frame) == ("Play", paused)
    page.press_keys(Keys.HOME, Keys.RIGHT, Keys.RIGHT, Keys.LEFT)
    assert (
        page.frame == 301 and len(page.find_track_pixels(0)) and not len(page.find_track_pixels(1))
    )
    slider = page["seek"]
    ActionChains(page.browser, 0).move_to_element_with_offset(
        slider, slider.size["width"] // 4, 0
    ).click().perform()
    assert 372 <= page.frame <= 378 and len(page.find_track_pixels(1))
    page.press_keys(Keys.END)
    assert page["counter"].text.startswith("frame 399 · 0:04.0 of 0:04.0")
    page.press_keys(" ")
    page.wait_until(lambda: page.frame < 399)


def test_page_matches_the_png(open_page, poses, tmp_path):
    page = open_page(poses, "--frames", "380", "--azimuth", 20)
    size = "{width}x{height}".format(**page["scene"].size)
    (image,) = render_images(
        poses, tmp_path / "a.png", "--frames", "380", "--azimuth", 20, "--size", size
    )
    for track in (0, 1):
        drawn, expected = page.find_track_pixels(track), find_pixels(image, TRACK_COLORS[track])
        np.testing.assert_allclose(drawn.max(0), expected.max(0), atol=3)
        np.testing.assert_allclose(drawn[:, 0].min(), expected[:, 0].min(), atol=3)


def test_page_orbits_zooms_pans_and_follows(open_page, poses):
    page = open_page(poses, "--azimuth", 0)
    page.press_keys(Keys.END)
    scene, start = page["scene"], page.find_track_pixels(0)

    def start_actions():
        return ActionChains(page.browser, 0).move_to_element_with_offset(scene, -300, 0)

    assert start[:, 0].mean() < page.find_track_pixels(1)[:, 0].mean()
    start_actions().click_and_hold().move_by_offset(600, 0).release().perform()
    assert page.find_track_pixels(0)[:, 0].mean() > page.find_track_pixels(1)[:, 0].mean()
    page["reset"].click()
    assert np.array_equal(page.find_track_pixels(0), start)

    start_actions().key_down(Keys.SHIFT).click_and_hold().move_by_offset(60, 0).release().perform()
    ActionChains(page.browser).key_up(Keys.SHIFT).perform()
    assert page.find_track_pixels(0)[:, 0].mean() - start[:, 0].mean() == pytest.approx(60, abs=10)
    start_actions().scroll_from_origin(ScrollOrigin.from_element(scene), 0, -270).perform()
    page.wait_until(lambda: np.ptp(page.find_track_pixels(0)[:, 1]) > 1.4 * np.ptp(start[:, 1]))

    start_actions().key_down(Keys.SHIFT).click_and_hold().move_by_offset(0, 200).release().perform()
    ActionChains(page.browser).key_up(Keys.SHIFT).perform()
    Select(page["follow"]).select_by_value("1")
    assert page.is_centered(1)
    page["top"].click()
    assert np.ptp(page.find_track_pixels(1)[:, 1]) < 0.5 * np.ptp(start[:, 1])


def test_following_an_absent_track_keeps_the_frame_and_the_view(open_page, poses):
    page = open_page(poses)
    start = page.find_track_pixels(0)
    Select(page["follow"]).select_by_value("1")
    assert np.array_equal(page.find_track_pixels(0), start)
    assert (page.frame, page["notice"].text) == (300, "Track 1 is absent in this frame")
    page.press_keys(Keys.END)
    assert page.is_centered(1) and not page["notice"].is_displayed()


def test_keys_reach_the_player_after_a_control_was_used(open_page, poses):
    page = open_page(poses)
    for menu, value in ("speed", "0.1"), ("follow", "0"):
        Select(page[menu]).select_by_value(value)
        frame = page.frame
        page[menu].send_keys(Keys.RIGHT)
        assert (page.frame, page[menu].get_attribute("value")) == (frame + 1, value)
    page.press_keys(" ")
    assert page["play"].text == "Pause"
    page["reset"].click()
    page.press_keys(" ")
    assert page["play"].text == "Play"
    Select(page["follow"]).select_by_value("0")
    page["reset"].send_keys(" ")  # with the keyboard's focus, Space presses the button
    assert (page["play"].text, page["follow"].get_attribute("value")) == ("Play", "-1")


@pytest.fixture
def phone(browser):
    metrics = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    yield
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_a_pinch_zooms_and_keeps_following(open_page, poses, phone):
    page = open_page(poses)
    Select(page["follow"]).select_by_value("0")
    height = np.ptp(page.find_track_pixels(0)[:, 1])
    for kind, spread in ("touchStart", 60), ("touchMove", 50), ("touchMove", 30), ("touchEnd", 0):
        points = [{"x": 150, "y": 200}, {"x": 150 + spread, "y": 200}] if spread else []
        page.browser.execute_cdp_cmd(
            "Input.dispatchTouchEvent", {"type": kind, "touchPoints": points}
        )
    assert np.ptp(page.find_track_pixels(0)[:, 1]) == pytest.approx(height / 2, rel=0.15)
    assert page["follow"].get_attribute("value") == "0" and page.is_centered(0)


def test_a_phone_frames_the_people_in_a_steady_layout(open_page, tmp_path, phone):
    options = {"first": 999_995, "cameras": make_rig(4), "camera_names": ["W" * 20] * 4}
    page = open_page(write_tracks(tmp_path / "a.npz", make_two_people(), JOINTS, **options))
    assert np.ptp(page.find_track_pixels(0)[:, 1]) > 0.3 * page["scene"].size["height"]
    names = "scene", "seek", "play", "speed", "follow", "top", "reset"
    layout = [page[name].rect for name in names]
    assert all(min(box["width"], box["height"]) >= 44 for box in layout)
    assert all(0 <= box["x"] <= 390 - box["width"] for box in layout)
    page.press_keys(Keys.END)
    assert [page[name].rect for name in names] == layout
    assert page["counter"].get_property("scrollWidth") <= page["counter"].get_property(
        "clientWidth"
    )

    page.browser.execute_script("""
        const {prototype} = CanvasRenderingContext2D, {fillText} = prototype;
        window.spans = [];
        prototype.fillText = function (text, x, y) {
          const {width} = this.measureText(text);
          if (text.length > 1) spans.push([x - width / 2, x + width / 2]);
          fillText.call(this, text, x, y);
        };""")
    page.press_keys("-" * 6)
    page.find_track_pixels(0)
    spans = np.array(page.browser.execute_script("return spans"))
    assert len(spans) and spans.min() >= 0 and spans.max() <= 390


def test_text_is_escaped_and_nothing_is_fetched(open_page, tmp_path):
    text = "</script><!--<b id='bold'>\"Zoë\" & $data ${script} \\u003c"
    names = [text, "b", "c"]
    poses = write_tracks(
        tmp_path / "a.npz", make_two_people(), JOINTS, cameras=make_rig(3), camera_names=names
    )
    page = open_page(poses, "--title", text)
    assert page.browser.title == page["title"].text == text
    assert not page.browser.find_elements("id", "bold") and len(page.find_track_pixels(0))
    assert not re.search("https?:", page.file.read_text("utf-8"))


def test_last_frame_of_a_long_recording_is_decoded_exactly(open_page, tmp_path):
    round_trip = np.concatenate([make_two_people(100), make_two_people(100)[::-1]])
    round_trip[90:110, 1] = np.nan
    people = np.tile(round_trip, (100, 1, 1, 1))
    page = open_page(write_tracks(tmp_path / "a.npz", people, JOINTS))
    start = page.find_track_pixels(1)
    page.press_keys(Keys.END)
    assert page.frame == 19_999 and np.array_equal(page.find_track_pixels(1), start)
    assert page.file.stat().st_size < people.size
