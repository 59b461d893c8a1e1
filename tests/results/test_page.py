"""The pages in a real browser, with no network."""

import shlex
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from mc2_harness.cli.main import main
from mc2_harness.results.database.connection import Database
from mc2_harness.results.database.upload import upload
from mc2_harness.results.pages.night import write_html
from mc2_harness.results.record import CaseForm, Margin, Status, Waiver, Waivers, WrongOutput
from mc2_harness.results.report.merge import merge
from mc2_harness.results.store import Run, load_run
from tests.browser import DESKTOP, PHONE, chromium, draw_plots, first_screen, opened, unreadable_text
from tests.results.nights import OPERATORS, START, form, night, timed
from tests.results.samples import OP, info, record, stored_run, timing

pytestmark = pytest.mark.slow

NAME = "=</script><script>document.title='ran'</script><a href=x><img src=x>\"'用例"
screens = pytest.mark.parametrize(
    "screen",
    [
        pytest.param({"viewport": viewport, "color_scheme": scheme}, id=f"{viewport['width']}-{scheme}")
        for viewport in (DESKTOP, PHONE)
        for scheme in ("light", "dark")
    ],
)


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def red_night(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "night.html"
    write_html(merge(night(), night(is_baseline=True)), path)
    return path


def page_of(folder, records, **options):
    write_html(merge([stored_run(folder, records)], **options), folder / "page.html")
    return folder / "page.html"


@screens
def test_the_first_screen_says_why_the_night_is_red_and_every_view_is_readable(browser, red_night, screen):
    with opened(browser, red_night, **screen) as page:
        seen = first_screen(page)
        assert "Red: 5 failures (3 new), 1 regression, 1 missing result, 1 flaky case" in seen
        assert f"New failures in {OPERATORS[-1]} (3 on 910D) Regressions in {OPERATORS[0]}" in seen
        assert "npu 910B : 359 PASS, 1 FAIL" in seen and "3 new failures" in seen
        red, green, blue = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/g)")
        assert (int(red) + int(green) + int(blue) < 200) == (screen["color_scheme"] == "dark")
        [picture] = draw_plots(page)
        box = picture.locator(".hm image").bounding_box()
        assert box["width"] > 240 and box["height"] > 180
        assert picture.locator(".ytick text").all_text_contents() == ["0", "256", "512", "768", "1024"]
        assert unreadable_text(page) == []
        for tab in ("Operators", "Cases", "Speed", "Runs"):
            page.click(f"nav >> text={tab}")
            expect(page.locator("[aria-current]")).to_have_text(tab)
            draw_plots(page)
            assert unreadable_text(page) == []
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_filter_shows_its_matches_and_survives_leaving(browser, red_night, viewport):
    with opened(browser, red_night, viewport=viewport) as page:
        page.fill("#words", "Q17_fp16_row12")
        assert "2 of 720 cases" in first_screen(page) and "m=192 k=1024 n=512 · fp16" in first_screen(page)
        for words, count in {"m=16": 60, "case 1 910d": 30, "no such words": 0, "case 2": 60}.items():
            page.fill("#words", words)
            assert f" {count} of 720 cases" in first_screen(page)
        page.goto("data:text/plain,elsewhere")
        page.go_back()
        expect(page.locator("#words")).to_have_value("case 2")
        names = page.locator(".name").all_text_contents()
        assert len(names) == 25 and all("_row2_" in name for name in names)
        page.click(".more")
        expect(page.locator(".name")).to_have_count(50)


def test_counts_lead_to_their_cases_and_a_case_gives_its_command(browser, red_night):
    with opened(browser, red_night, permissions=["clipboard-read"]) as page:
        assert page.locator("#operators tbody th").first.inner_text() == OPERATORS[-1]
        page.click("a.tile >> text=regression")
        expect(page.locator("#cases .status")).to_have_text(["SLOWER"])
        assert "TFLOPS per rank" in page.inner_text(".body") and "of the limit" in page.inner_text(".body")
        page.focus(".body a")
        page.keyboard.press("Tab")
        command = shlex.split(page.inner_text("code:focus"))
        assert command[:4] == ["cd", "/data/night build", "&&", "mc2-test"]
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        assert shlex.split(page.evaluate("navigator.clipboard.readText()")) == command
        page.go_back()
        page.click(".culprits a")
        expect(page.locator("#cases .status")).to_have_text(["FAIL"] * 3)


def test_a_curve_has_four_plots_with_intervals_its_baseline_and_its_failed_point(browser, red_night):
    with opened(browser, red_night, f"#view=speed&op={OPERATORS[-1]}&target=npu+910D") as page:
        assert "fused is faster from m=128" in first_screen(page)
        plots = draw_plots(page)
        assert [each.locator(".ytitle").text_content() for each in plots] == [
            *("µs", "cascade / fused", "TFLOPS per rank", "GB/s")
        ]
        for each in plots:
            fused, baseline, *_ = each.evaluate("plot => plot.data")
            assert [value is None for value in fused["y"]] == [m == 1024 for m in fused["x"]]
            assert all(baseline["y"]) and fused["error_y"]["array"][0] > 0
            assert {"crossover", "FAIL"} <= set(each.locator(".shape-label-text").all_text_contents())
        assert "no valid timing (FAIL)" in page.inner_text("#speed")


def test_a_wide_interval_is_whole_and_neutral_and_a_moe_call_has_its_parts(browser, tmp_path):
    wide = timing(kernels_us={"dispatch": 30, "combine": 45}, kernels_together_us=76)
    wide.cascade.samples_us = [37] * 10 + [213] * 11
    wide.fused.samples_us = [100] * 21
    with opened(browser, page_of(tmp_path, [record(1, timing=wide)]), "#view=speed") as page:
        assert "speed-up 1.50 (0.37 to 2.13)" in page.inner_text(".speed.unclear")
        bar, interval = (page.locator(name).bounding_box() for name in (".bar", ".interval"))
        assert bar["x"] < interval["x"] and interval["x"] + interval["width"] < bar["x"] + bar["width"]
        assert page.inner_text(".reference") == "1 = no gain"
        assert "dispatch 30 – combine 45 – together 76" in first_screen(page)


def test_a_waived_failure_has_its_place_and_tiles_of_zero_are_no_links(browser, tmp_path):
    waivers = Waivers(tables=[Waiver(op=OP, case="case_1", reason="ticket 17")], day=START.date())
    with opened(browser, page_of(tmp_path, [record(1, Status.FAIL), record(2)], waivers=waivers)) as page:
        assert "Green: 1 passed, 1 waived" in first_screen(page) and "0 failures" in first_screen(page)
        page.click("a.tile")
        expect(page.locator("#cases")).to_contain_text("waived: ticket 17")


@pytest.mark.parametrize("version", [1, 2])
def test_a_record_of_an_earlier_format_has_its_page(browser, tmp_path, version):
    run = load_run(Path(__file__).with_name(f"format_{version}"))
    write_html(merge([run]), tmp_path / "page.html")
    with opened(browser, tmp_path / "page.html", "#view=cases") as page:
        assert "Red: 1 failure" in first_screen(page) and "shape not recorded" in first_screen(page)
        expect(page.locator(".body")).to_have_count(len(run.all_cases))
        draw_plots(page)
        assert "in the folder of the run" in page.inner_text("#cases") and unreadable_text(page) == []


def test_users_text_stays_text(browser, tmp_path):
    wrong = [WrongOutput(rank=0, output=NAME, shape=[1, 2], wrong_elements=1, error_map=["09"])]
    texts = dict.fromkeys(("op", "case_name", "message", "repro", "sheet"), NAME) | {"purpose": "performance"}
    records = [
        record(1, Status.FAIL, wrong_outputs=wrong, form=CaseForm(sizes={NAME: 1}), **texts),
        record(2, timing=timing(kernels_us={NAME: 1}), form=CaseForm(sizes={NAME: 2}), **texts),
    ]
    run = stored_run(tmp_path, records, versions={"label": NAME}, command=[NAME])
    write_html(merge([run]), tmp_path / "night.html")
    upload(run, Database(f"sqlite:///{tmp_path}/r.db", tmp_path))
    assert (
        main(["history", "--db", f"sqlite:///{tmp_path}/r.db", "--html", str(tmp_path / "trends.html")]) == 0
    )
    for file, address in (("night", ""), ("night", "#view=speed"), ("trends", "")):
        with opened(browser, tmp_path / f"{file}.html", address) as page:
            assert draw_plots(page) and page.inner_text(".name") == NAME
            assert page.locator("img, svg a, a[href=x]").count() == 0 and page.title().startswith("MC2 Test")


@screens
def test_trends_mark_where_a_case_stepped(browser, tmp_path, screen):
    rng, url = np.random.default_rng(0), f"sqlite:///{tmp_path}/r.db"
    for day in range(12):
        moving = {
            "timing": timed(rng, 100 if day < 5 else 140, 200),
            "margin": Margin(worst_units=1 + (day > 8)),
        }
        records = [record(1, timing=timed(rng, 100, 200)), record(2, form=form(64), **moving)]
        records.append(
            record(3, Status.PASS if day < 11 else Status.CRASH, margin=Margin() if day < 11 else None)
        )
        records.append(record(4, Status.PASS if day < 8 else Status.SKIP, timing=timing()))
        described = info(
            id=f"night{day}", started=START + timedelta(days=day), versions={"label": f"build{day}"}
        )
        upload(Run(tmp_path, described, records), Database(url, tmp_path))
    assert main(["history", "--db", url, "--html", str(tmp_path / "trends.html")]) == 0
    with opened(browser, tmp_path / "trends.html", **screen) as page:
        assert "Trends of 4 cases over 12 runs, 1 failing 1 failing 0 flaky 1 stepped" in first_screen(page)
        assert page.locator(".status").all_text_contents() == ["CRASH", "PASS", "OLD", "PASS"]
        plots = draw_plots(page)
        assert [[shape["x0"] for shape in each.evaluate("plot => plot.layout.shapes")] for each in plots] == [
            *([], [5], [9], [])
        ]
        assert "03-06build5" in plots[1].locator(".xtick").all_text_contents()
        assert unreadable_text(page) == []
