"""How large is the page of 10,000 cases, and how long do loading and filtering take in Chromium?"""

import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from mc2_harness.results.pages.night import write_html
from mc2_harness.results.report.merge import merge
from tests.browser import chromium, opened
from tests.results.nights import night

CASES_PER_OPERATOR = 167
LONGEST_WAIT_MS = 100
TYPED = ("q", "q17_fp16", "m=128", "case 2", "910d fail", "no such words", "")
# From the key to the frame that shows its result.
FILTER = """async (words) => {
  const input = document.getElementById("words"), start = performance.now();
  input.value = words;
  input.dispatchEvent(new Event("input"));
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  return performance.now() - start;
}"""


def main() -> int:
    runs, baseline = night(CASES_PER_OPERATOR), night(CASES_PER_OPERATOR, is_baseline=True)
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        path, start = Path(folder, "night.html"), time.perf_counter()
        write_html(merged := merge(runs, baseline), path)
        print(f"{len(merged.entries):,} cases: {path.stat().st_size / 1e6:.1f} MB", end=", ")
        print(f"compared and written in {time.perf_counter() - start:.1f} s")
        with opened(browser, path) as page:
            loaded = page.evaluate("performance.getEntriesByType('navigation')[0].loadEventStart")
            print(f"loaded in {loaded / 1000:.1f} s")
            page.locator(".xtitle").first.wait_for()
            waits = sorted(page.evaluate(FILTER, words) for words in TYPED * 3)
    print(f"filter: median {waits[len(waits) // 2]:.0f} ms, longest {waits[-1]:.0f} ms")
    return int(waits[len(waits) // 2] > LONGEST_WAIT_MS)


if __name__ == "__main__":
    sys.exit(main())
