"""Measurements of the labels that a browser displays."""

from itertools import combinations

MIN_FONT_PIXELS = 11
_MEASURE_SCRIPT = """(elements) => elements.filter((element) =>
  // The text in a hidden SVG group still has a box.
  getComputedStyle(element.parentElement).display !== "none").map((element) => {
  const range = document.createRange();
  range.selectNodeContents(element);
  const {left, right, top, bottom} = range.getBoundingClientRect();
  const fontSize = parseFloat(getComputedStyle(element).fontSize);
  const scale = element.getScreenCTM?.()?.a ?? 1;
  return {text: element.textContent, left, right, top, bottom, fontPixels: fontSize * scale};
}).filter(({left, right}) => right > left)"""


def measure_labels(page, selector):
    return page.locator(selector).evaluate_all(_MEASURE_SCRIPT)


def get_label_centers(page, selector):
    """Return the x of each displayed label's center, by its text."""
    return {box["text"]: (box["left"] + box["right"]) / 2 for box in measure_labels(page, selector)}


def list_label_defects(page, selector):
    """Return a description of each label that is too small, is cut off, or overlaps another."""
    boxes = measure_labels(page, selector)
    assert boxes, f"{selector} matches no displayed label"
    width = page.viewport_size["width"]
    defects = [f"too small: {box}" for box in boxes if box["fontPixels"] < MIN_FONT_PIXELS]
    defects += [f"cut off: {box}" for box in boxes if box["left"] < 0 or box["right"] > width]
    return defects + [
        f"overlap: {a}, {b}"
        for a, b in combinations(boxes, 2)
        if max(a["left"], b["left"]) < min(a["right"], b["right"])
        and max(a["top"], b["top"]) < min(a["bottom"], b["bottom"])
    ]
