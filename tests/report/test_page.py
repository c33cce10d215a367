"""The pages, in headless Chromium."""

import re
import shutil
from contextlib import closing

import pytest

from dllm_runner import evaluate
from dllm_runner.cli.main import main
from dllm_runner.report.comparison import compare
from dllm_runner.report.comparison_views import write_comparison_page
from dllm_runner.report.replay_page import write_replay
from dllm_runner.report.run_page import write_report
from dllm_runner.results.answers import Answer, Trace
from dllm_runner.results.journal import Journal, Label
from tests import tiny

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update "
    "--disable-sync"
)
MARKUP = "</script><img src=x onerror=\"document.title='changed'\"><b>bold</b> \ud83d"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=FLAGS.split())
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    """Opens a file on a phone's screen. The page may log no error, and load nothing else."""
    page = browser.new_page(viewport={"width": 360, "height": 740})
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))

    def go(path):
        page.goto(path.as_uri())
        return page

    yield go
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.close()
    assert problems == []


def test_samples_can_be_filtered_searched_and_paged(make_run, visit):
    special = {
        3: {"replies": [" "]},
        250: {"finish_reasons": ["length"], "replies": ["a Needle"]},
        7: {"details": {"verdicts": ["passed"]}, "extracted": {"sanitized": "code"}},
        449: {"details": {"verdicts": ["timeout"]}, "prompt": "needle"},
    }
    folder = make_run("run", {"quiz": [1, 1, 0] * 150, "exam": [0]}, sample=lambda i: special.get(i, {}))
    page = visit(write_report(folder))
    ids = page.locator(".sample summary .note")
    expect(page.locator("#count")).to_have_text("1 to 20 of 451")
    page.click("#next")
    expect(ids.first).to_have_text("quiz 20")
    tagged = {"empty": "quiz 3", "cut off": "quiz 250", "timeout": "quiz 449", "sanitized: passed": "quiz 7"}
    for tag, found in tagged.items():
        page.select_option("#filter", tag)
        expect(ids).to_have_text([found])
    page.select_option("#filter", "")
    page.fill("#search", "NEEDLE")
    expect(ids).to_have_text(["quiz 250", "quiz 449"])
    page.select_option("#filter", "wrong")
    expect(ids).to_have_text(["quiz 449"])
    page.select_option("#task", "exam")
    expect(page.locator("#count")).to_have_text("No sample matches.")


def test_text_from_a_model_or_a_data_set_is_shown_as_text(make_run, visit, tmp_path):
    texts = {"prompt": MARKUP, "replies": [MARKUP], "extracted": {"none": MARKUP}, "target": MARKUP, "keys": ["k"]}
    tasks = {"<b>$x$": [0], "中文": [0], "c": [0]}
    folder = make_run("run", tasks, sample=lambda _: texts, warnings=[MARKUP], model={"name": "<b>model"})
    with closing(Journal(folder / "journal.jsonl", {}, {})) as journal:
        journal.append(Label("k", "c", 0, 0, 0), Answer("end", text=MARKUP, trace=Trace([1], [MARKUP], [0], [0.5])))
    page = visit(write_report(folder))
    page.click(".sample summary")
    expect(page.locator(".canvas")).to_contain_text("<b>bold</b>")
    expect(page.locator(".warning")).to_contain_text("<b>bold</b>")
    assert (page.title(), page.locator("b, img:not(.plot)").count()) == ("<b>model", 0)
    assert page.locator(".plot").evaluate("image => image.naturalWidth") > 0

    write_comparison_page(compare([folder, make_run("right", {"<b>$x$": [1]})]), tmp_path / "comparison.html")
    page = visit(tmp_path / "comparison.html")
    expect(page.locator("table").last).to_contain_text("<b>bold</b>")
    assert page.locator("b, img:not(.plot)").count() == 0
    assert page.locator(".plot").evaluate("image => image.naturalWidth") > 0


def test_a_flipped_document_opens_to_its_target_and_both_whole_replies(make_run, visit, tmp_path):
    replies = {"a": "First.\n" + "Think. " * 100 + "So no.", "b": f"Second.\n{MARKUP[:-2]}"}
    runs = [
        make_run(name, {"quiz": [name == "b"] * 12}, sample=lambda _, reply=reply: {"replies": [reply]})
        for name, reply in replies.items()
    ]
    write_comparison_page(compare(runs), tmp_path / "comparison.html")
    page = visit(tmp_path / "comparison.html")
    page.click(".folded > summary")
    page.locator(".texts > summary").last.click()
    assert page.locator(".texts pre:visible").all_text_contents() == ["Question 11 of quiz?", "yes", *replies.values()]


def test_a_real_runs_page_replays_the_denoising_and_lists_each_choice(visit, tmp_path):
    tasks = [tiny.task("toy_add"), tiny.task("toy_colour")]
    evaluate(tiny.model("llada"), tasks, tmp_path, limit=2, factor=0.001, show_progress=False)
    reply, _, choice, _ = tiny.read_lines(tmp_path / "samples.jsonl")
    journal = tiny.read_lines(tmp_path / "journal.jsonl")
    trace = next(line["answer"]["trace"] for line in journal if line.get("key") == reply["keys"][0])
    page = visit(tmp_path / "report.html")
    expect(page.locator("tbody tr").first).to_contain_text("partial, approximate")

    page.locator(".sample summary").first.click()
    expect(page.locator(".canvas")).to_contain_text(reply["replies"][0])
    committed = page.locator(".canvas span:not(.masked)")
    page.locator("[type=range]").fill("3")
    early = [position for position, step in enumerate(trace["steps"]) if step is not None and step < 3]
    assert 0 < len(early) < len(trace["steps"])
    pieces = [trace["pieces"][position].replace("<|endoftext|>", "∎") for position in early]
    assert committed.all_text_contents() == pieces
    step, confidence = trace["steps"][early[0]], trace["confidences"][early[0]]
    expect(committed.first).to_have_attribute("title", re.compile(f"^Step {step + 1}, confidence {confidence:.0%}"))
    page.get_by_role("button", name="Play").click()
    expect(committed.nth(len(early))).to_be_attached()

    page.locator(".sample summary").nth(2).click()
    expect(page.locator(".sample td:last-child")).to_have_text([f"{value:.3f}" for value in choice["replies"]])
    marked = page.locator(".sample tr:has(.tag[data-tag=right]) td:first-child")
    expect(marked).to_have_text([str(choice["target"])])


def test_the_replay_shows_runners_up_and_tokens_that_were_taken_back(visit, tmp_path):
    trace = Trace(
        tokens=[1, 2, 3, None, None],
        pieces=["Given", " one", " two", None, None],
        steps=[None, 0, 3, None, None],
        confidences=[None, 0.9, 0.6, None, None],
        runners_up=[None, [["<b>", 0.052], ["z", 1e-6]], None, None, None],
        taken_back=[[2, " 2nd", 1, 2], [2, " 1st", 0, 1], [3, " gone", 2, 4]],
    )
    answers = [Answer("end", text=" one two", trace=trace), Answer("length", text=MARKUP)]
    write_replay(tmp_path / "replay.html", ["Count", MARKUP], answers)
    page = visit(tmp_path / "replay.html")
    expect(page.locator(".canvas .taken-back")).to_have_text([" 1st", " 2nd", " gone"])
    expect(page.locator("pre").last).to_contain_text("<b>bold</b>")
    page.get_by_title("Step 1, confidence 90%").hover()
    expect(page.locator(".hint")).to_contain_text('Runners-up: "<b>" 5.2%, "z" under 0.1%')
    expect(page.locator(".taken-back").first).to_have_attribute("title", "Step 1, taken back at step 2")
    assert page.locator("b, img").count() == 0

    canvases = []
    for steps in range(6):
        page.locator("[type=range]").fill(str(steps))
        canvases.append("".join(page.locator(".canvas span:visible:not(.masked, .taken-back)").all_text_contents()))
    assert canvases == ["Given", *(f"Given one {rest}" for rest in ("1st", "2nd", "gone", "two gone", "two"))]


@pytest.mark.slow
def test_a_folder_of_runs_is_listed_sorted_by_score_and_linked(make_run, visit, tmp_path):
    for name, right in {"a <b>#1": 9, "deep/er": 100, "low": 2}.items():
        make_run(name, {"t": [1] * right + [0] * (100 - right)})
    make_run("elsewhere", {"u": [1]})
    (tmp_path / "killed").mkdir()
    (tmp_path / "killed/journal.jsonl").touch()
    assert main(["report", str(tmp_path)]) == 0
    page = visit(tmp_path / "runs.html")
    expect(page.locator(".warning")).to_contain_text("killed is left out")

    for order in (["deep/er", "a <b>#1", "low"], ["low", "a <b>#1", "deep/er"]):
        page.get_by_role("button", name=re.compile(r"^t\b")).click()
        expect(page.get_by_role("link")).to_have_text([*order, "elsewhere"])
    page.get_by_role("link", name="a <b>#1").click()
    expect(page.get_by_role("cell", name="9.0%", exact=False).first).to_be_visible()
    assert page.url.endswith("%231/report.html")
