"""Opens a page in the system's Chromium with no network, and asks what a reader would see."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 760}
_PATIENCE_MS = 120_000
expect.set_options(timeout=_PATIENCE_MS)

# Each piece of visible text that is too small, too faint, squeezed into a narrow column, or off the page.
_UNREADABLE = r"""() => {
  const channels = (colour) => colour.match(/[\d.]+/g).map(Number);
  const light = (colour) => channels(colour).slice(0, 3)
    .map((c) => (c / 255 <= 0.04045 ? c / 255 / 12.92 : ((c / 255 + 0.055) / 1.055) ** 2.4))
    .reduce((sum, c, i) => sum + c * [0.2126, 0.7152, 0.0722][i], 0.05);
  const ground = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return channels(colour)[3] === 0 ? ground(node.parentElement) : colour;
  };
  const found = [];
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    const text = texts.currentNode.data.trim(), parent = texts.currentNode.parentElement;
    const range = document.createRange();
    range.selectNode(texts.currentNode);
    const box = range.getBoundingClientRect(), lines = range.getClientRects().length;
    if (!text || !lines || !parent.checkVisibility() || !parent.closest("main")) continue;
    const style = getComputedStyle(parent);
    const pair = [light(parent instanceof SVGElement ? style.fill : style.color), light(ground(parent))];
    if (parseFloat(style.fontSize) < 12) found.push(`small: ${text}`);
    if (Math.max(...pair) / Math.min(...pair) < 4.5) found.push(`faint: ${text}`);
    if (lines > 2 && text.length / lines < 8) found.push(`squeezed: ${text}`);
    if (box.left < 0 || box.right > innerWidth) found.push(`off the page: ${text}`);
  }
  return found;
}"""
_FIRST_SCREEN = """() => {
  const seen = [];
  const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    const range = document.createRange();
    range.selectNode(texts.currentNode);
    const box = range.getBoundingClientRect();
    const isShown = box.height && texts.currentNode.parentElement.checkVisibility();
    if (isShown && box.top >= 0 && box.bottom <= innerHeight) seen.push(texts.currentNode.data);
  }
  return seen.join(" ").replace(/\\s+/g, " ");
}"""


@contextmanager
def chromium():
    program = shutil.which("chromium") or pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=["--disable-gpu", "--disable-software-rasterizer"]
        )


@contextmanager
def opened(browser, path, address="", viewport=DESKTOP, **options):
    """A script error or a request for anything but the file itself fails the test."""
    with browser.new_context(viewport=viewport, offline=True, **options) as context:
        context.set_default_timeout(_PATIENCE_MS)
        page, troubles = context.new_page(), []
        page.on("pageerror", lambda error: troubles.append(error.stack))
        page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
        page.on("request", lambda sent: sent.url.startswith(("file:", "data:")) or troubles.append(sent.url))
        page.goto(path.as_uri() + address)
        yield page
        assert not troubles, troubles


def draw_plots(page):
    """Scrolls past every plot, so that each is drawn. Returns them."""
    plots = page.locator(".plot").all()
    for each in plots:
        each.scroll_into_view_if_needed()
        each.locator(".xtitle").wait_for()
    page.evaluate("scrollTo(0, 0)")
    return plots


def unreadable_text(page):
    return page.evaluate(_UNREADABLE)


def first_screen(page):
    return page.evaluate(_FIRST_SCREEN)
