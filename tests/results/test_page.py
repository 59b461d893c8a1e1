"""The page in a real browser, with no network."""

import html
import json
import re
import shutil
import subprocess

import pytest

from mc2_harness.results.record import Status, WrongOutput
from mc2_harness.results.report.merge import merge
from mc2_harness.results.report.page import PAGE_SIZE, write_html
from tests.results.samples import record, stored_run, timing

pytestmark = pytest.mark.slow

NAME = "=</script><script>document.title='ran'</script><img src=x>\"'用例"
PROBE = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const shown = (selector) =>
  all(selector).filter((e) => e.getClientRects().length).map((e) => e.textContent.trim());
const set = (id, value) => {
  document.getElementById(id).value = value;
  document.getElementById(id).dispatchEvent(new Event("input"));
};
const seen = {
  title: document.title, images: all("img").length, start: shown("#cases .name"), faults: shown(".fault h3"),
  tiles: shown("div.tile"), ranks: shown("figcaption b"), commands: shown("article code"),
  timed: shown(".speed .name"),
  dots: all(".speed circle").map((dot) => dot.cx.baseVal.valueInSpecifiedUnits),
  pixels: [...all("canvas")[0].getContext("2d").getImageData(0, 0, 2, 1).data],
};
all("#cases .more")[0].click();
seen.more = shown("#cases .name");
for (const words of ["CASE_59", "npu region", "<img", "no such words"]) {
  set("words", words);
  seen[words] = [shown("#cases .name"), shown("article .name"), shown("#nothing").length];
}
set("words", "");
set("status", "CRASH");
seen.crashed = shown("#cases .name");
document.body.textContent = JSON.stringify(seen);
</script>"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    browser = shutil.which("chromium") or pytest.skip("chromium is not installed")
    out = tmp_path_factory.mktemp("page")
    wrong = [
        WrongOutput(rank=rank, output=NAME, shape=[1, 2], wrong_elements=1, error_map=[tiles])
        for rank, tiles in enumerate(["09", "09", "90", "09"])
    ]
    records = [
        record(1, Status.FAIL, fault="region", wrong_outputs=wrong, case_name=NAME, message=NAME, repro=NAME),
        record(2, Status.FAIL, fault="region", timing=timing(1, valid=False)),
        record(3, Status.CRASH, ranks=[1]),
        record(4, timing=timing(100)),
        record(5, timing=timing(200)),
        *(record(number) for number in range(6, 60)),
    ]
    runs = [stored_run(out, records, chip="910B"), stored_run(out, [record(60, device="cpu")], device="cpu")]
    page = out / "report.html"
    write_html(merge(runs), page)
    page.write_bytes(page.read_bytes() + PROBE.encode())
    offline = [
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--no-proxy-server",
    ]
    command = [browser, "--headless", "--no-sandbox", f"--user-data-dir={out / 'profile'}", *offline]
    dom = subprocess.run(
        [*command, "--dump-dom", page.as_uri()], capture_output=True, check=True, timeout=120
    )
    return json.loads(html.unescape(re.search("<body.*?>(.*)</body>", dom.stdout.decode(), re.S)[1]))


def test_names_stay_text(seen):
    assert (seen["title"], seen["images"]) == ("MC2 Test report", 0)
    assert NAME in seen["start"] and NAME in seen["commands"]


def test_devices_are_counted_apart(seen):
    assert seen["tiles"] == [
        "0 of 1 failed on cpu: 1 passed, 0 skipped. This says nothing about an NPU.",
        "3 of 59 failed on npu 910B: 56 passed, 0 skipped",
    ]


def test_failures_are_grouped_and_drawn_by_rank(seen):
    assert seen["faults"] == ["region 2", "CRASH 1"]
    assert seen["ranks"] == ["ranks 0-1, 3", "rank 2"]
    right_green, wrong_red, wrong_green = (seen["pixels"][index] for index in (1, 4, 5))
    assert right_green > 230 and wrong_red > 3 * wrong_green


def test_valid_timings_are_plotted_slowest_first(seen):
    assert seen["timed"] == ["case_5", "case_4"]
    assert seen["dots"][0] < seen["dots"][2] and seen["dots"][1] < seen["dots"][3]


def test_long_lists_open_on_demand(seen):
    assert (len(seen["start"]), len(seen["more"])) == (PAGE_SIZE, 60)


def test_the_filter_reaches_every_case(seen):
    assert seen["CASE_59"] == [["case_59"], [], 0]
    assert seen["npu region"] == [[NAME, "case_2"], [NAME, "case_2"], 0]
    assert seen["<img"] == [[NAME], [NAME], 0]
    assert seen["no such words"] == [[], [], 1]
    assert seen["crashed"] == ["case_3"]
