"""The report and the diff, in real Chromium."""

import re
from collections import Counter
from html import unescape

import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.report_page import find_chromium, made_up, page_of
from harness.cli.render.html import rows as shown
from harness.cli.render.html.layers import lay_out
from tests.publish.bundles import forge, read_rows
from tests.toy.project import WEIGHTS

pytestmark = pytest.mark.xdist_group("publish")
MARKUP = [
    "</script><script>window.ran = 1</script>",
    '<img src="https://example.invalid/x" onerror="window.ran = 1">',
    "<!-- {{ 7 * 7 }} $x^$ &amp; `a`",
    "\N{CJK UNIFIED IDEOGRAPH-732B} \N{CAT FACE}",
]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=find_chromium())


@pytest.fixture
def visit(browser):
    """No page may ask for anything but itself, or log an error."""
    contexts, trouble = [], []

    def visit(path, **options):
        contexts.append(context := browser.new_context(offline=True, **options))
        page, address = context.new_page(), path.as_uri()
        page.on("request", lambda request: request.url == address or trouble.append(request.url))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error.message))
        page.goto(address)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert trouble == []


def cells(page, selector):
    rows = page.locator(f"{selector} tbody tr")
    return rows.evaluate_all("rows => rows.map(row => [...row.cells].map(x => x.textContent))")


def test_it_leads_with_the_score_and_shows_the_predictions_as_they_are(here, visit):
    page = visit(here / "bundle/report.html", permissions=["clipboard-read", "clipboard-write"])
    for text in ("81.0%", "60.0% to 92.3%", "The evidence holds", "cannot vouch for itself"):
        expect(page.locator("header")).to_contain_text(text)
    rows = read_rows(here / "bundle/evidence/evaluate/predictions.jsonl")
    pairs = Counter((row["label"]["ending"], row["predicted"]["ending"]) for row in rows)
    matrix = cells(page, ".matrix")
    classes = [row[0] for row in matrix]
    assert [[int(x or 0) for x in row[1:]] for row in matrix] == [
        [pairs[label, guess] for guess in classes] for label in classes
    ]
    flipped = {row["id"] for row in rows if row["base"] != row["predicted"]}
    assert {row[2] for row in cells(page, "#flipped")} == flipped != set()
    assert page.locator("svg").count() == 3
    expect(page.locator("#gates svg")).to_contain_text("gdn/torch/fp32")
    page.get_by_label("Copy the digest: adapter").click()
    expect(page.get_by_label("Copy the digest: adapter")).to_have_text("Copied")
    copied = page.evaluate("navigator.clipboard.readText()")
    assert re.fullmatch("88c35afc[0-9a-f]{56}", copied)


def test_the_filter_searches_every_row_and_not_only_those_shown(tmp_path, visit):
    rows = made_up(3_000, answers=False)
    page = visit(page_of(rows, tmp_path))
    assert len(cells(page, "#flipped")) == shown.SHOWN
    page.click("#more")
    assert len(cells(page, "#flipped")) == 5 * shown.SHOWN
    page.select_option("#outcome", "lost")
    lost = sum(row["base"] == row["label"] for row in rows)
    expect(page.locator("#matches")).to_have_text(f"{shown.SHOWN} of {lost} shown")
    page.select_option("#outcome", "")
    page.fill("#words", "2999")
    assert [row[2] for row in cells(page, "#flipped")] == ["2999"]
    matrix = cells(page, ".matrix")
    assert matrix[-1][0] == "135 others"
    assert sum(int(x.replace(",", "") or 0) for row in matrix for x in row[1:]) == len(rows)


@pytest.mark.parametrize("answers", [False, True])
def test_labels_and_texts_stay_text_and_fit_a_phone(tmp_path, visit, answers):
    head, texts = MARKUP[1], [*MARKUP, "w" * 60]
    rows = [
        {"id": text, "label": {head: text}, "predicted": {head: text}, "base": {head: "other"}}
        | ({"cut_off": False} if answers else {})
        for text in texts
    ]
    page = visit(page_of(rows, tmp_path), viewport={"width": 360, "height": 700})
    written = cells(page, "#flipped")
    page.fill("#words", "OTHER")
    assert cells(page, "#flipped") == written == [["gained", head, x, x, "other", x] for x in texts]
    assert MARKUP[0] in cells(page, "#predictions")[0]
    assert (page.evaluate("window.ran"), page.locator("img").count()) == (None, 0)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_name_in_a_chart_stays_text(here, visit):
    def rename(receipt):
        gates = receipt.results["gates"]
        gates["</svg><img> $x^$ \N{CAT FACE}"] = gates.pop("gdn/torch/fp32")

    forge(here / "bundle", parity=rename)
    assert here.harness("report", "bundle", "-o", "page.html")[::2] == (0, "")
    page = visit(here / "page.html")
    expect(page.locator("#gates svg")).to_contain_text("</svg><img> $x^$ \N{CAT FACE}")
    assert page.locator("img").count() == 0


def test_it_is_dark_on_a_dark_screen_and_light_on_paper(here, visit):
    def brightness(selector, part):
        colour = page.locator(selector).first.evaluate(f"x => getComputedStyle(x).{part}")
        return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3

    page = visit(here / "bundle/report.html", color_scheme="dark")
    assert brightness("body", "backgroundColor") < 50 < 200 < brightness("svg text", "fill")
    page.emulate_media(media="print")
    assert brightness("svg text", "fill") < 50 < 200 < brightness("body", "backgroundColor")
    expect(page.locator("#filter")).to_be_hidden()


def test_no_arrow_of_the_lineage_runs_through_a_receipt_or_repeats_two_others():
    cites = {"data": [], "build": [], "gate": ["build"], "rows": ["data"]}
    places, routes = lay_out(cites | {"train": ["data", "build", "gate", "lost"]})
    ends = {(route[0], route[-1]) for route in routes}
    edges = [("build", "gate"), ("data", "rows"), ("data", "train"), ("gate", "train")]
    assert ends == {(places[a], places[b]) for a, b in edges}
    [passing] = [place for route in routes for place in route[1:-1]]
    assert passing not in [places[name] for name in cites]


def test_long_texts_are_cut_so_that_the_page_stays_small_and_it_says_so():
    flipped = [{"id": 1, "label": "a" * 900, "was": "b" * 900, "now": "c" * 900}]
    assert shown.flips_of({"head": flipped}, "", "").longest is None
    many = shown.flips_of({"head": flipped * 20_000}, "", "")
    assert (many.longest, len(many.rows[0][3]), many.total) == (200, 200, 20_000)


def test_a_report_never_says_that_it_holds_when_it_does_not(toy, visit):
    def verdict(*target):
        done = toy.harness("report", *target, "-o", "page.html")
        return done.code, visit(toy / "page.html").locator("#verdict h2").text_content()

    assert verdict() == verdict("artifacts/train/adapter") == (0, "The evidence holds")
    (toy / WEIGHTS).write_bytes((toy / WEIGHTS).read_bytes()[:-1] + b"\x01")
    assert verdict() == (1, "The evidence does not hold")
    toy.write("old.json", toy.git("show", "first:receipts/evaluate.json"))
    assert verdict("old.json") == (0, "The evidence holds")
    assert "70.0%" in (toy / "page.html").read_text()
    shallow = toy.clone(toy / "../shallow", "--depth=1")
    unsure = shallow.harness("report", toy / "old.json", "-o", toy / "page.html")
    assert (unsure.code, "It cannot be told" in (toy / "page.html").read_text()) == (3, True)
    refused = toy.harness("report", "artifacts/train/adapter", "-o", "other.html")
    assert (refused.code, (toy / "other.html").exists()) == (1, False)


def test_a_page_replaces_only_a_page_of_ours_that_nothing_has_the_digest_of(here, project):
    project.write("index.html", "<p>My own")
    taken = (
        "params.yaml",
        "index.html",
        "artifacts/train/adapter/x.html",
        here / "bundle/report.html",
    )
    assert [project.harness("report", "-o", path).code for path in taken] == [2] * 4
    assert (project / "index.html").read_text() == "<p>My own"


def test_a_report_of_a_changed_bundle_shows_no_score(here, visit):
    here.edit("bundle/harness.json", "digit", "other")
    assert here.harness("report", "bundle", "-o", "page.html").code == 1
    page = visit(here / "page.html")
    expect(page.locator("#verdict")).to_contain_text("harness.json has changed")
    assert page.locator(".value").count() == 0


def test_a_diff_leads_with_the_change_and_lists_the_rows_that_flipped(toy, visit):
    done = toy.harness("diff", "first", "--html")
    toy.write("page.html", done.out)
    page = visit(toy / "page.html")
    assert (done.code, page.locator(".value").text_content()) == (1, "70.0% → 90.0%")
    expect(page.locator("#changes")).to_contain_text("train.lr")
    flipped = toy.harness("diff", "first", "--json").json["findings"]
    [expected] = [finding["flipped"] for finding in flipped if finding["kind"] == "score"]
    assert [row[2] for row in cells(page, "#flipped")] == [str(row["id"]) for row in expected]
    same = toy.harness("diff", "--html")
    assert (same.code, "<h1>No difference</h1>" in same.out) == (0, True)
    assert toy.harness("diff", "--html", "--json").code == 2
    weights = toy.harness("diff", WEIGHTS, WEIGHTS, "--html")
    assert (weights.code, "The evidence holds" in weights.out) == (0, False)


def test_a_diff_does_not_vouch_for_a_score_that_its_side_has_left_behind(toy):
    def lead():
        page = toy.harness("diff", "--html").out
        return [unescape(x) for x in re.findall(r'(?:class="value"|<h2)>(.*?)<', page)[:2]]

    assert lead() == ["90.0% → 90.0%", "The evidence holds"]
    toy.reissue("gate", verdict="fail")
    assert lead() == ["90.0% → 90.0%", "The evidence does not hold"]
    toy.git("checkout", "receipts")
    toy.git("checkout", "first", "--", "receipts/train.json")
    assert lead()[1] == "The evidence does not hold"
    toy.git("rm", "-q", "receipts/evaluate.json")
    assert lead() == ["90.0% → none", "It cannot be told whether the evidence holds"]
