"""Asks "did my adaptor help?" of a real Transformer Lab, in Chromium at 1440 pixels.

The app must be running on this machine with a throw-away home folder, since this adds a model, a task and a job to it.
"""

import argparse
import json
import re
import shutil
import tempfile
import time
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from dllm_runner.cli.main import main as dllm_eval
from tests import tiny

ADDRESS = "http://localhost:8338"
FIRST_USER = {"username": "admin@example.com", "password": "admin123"}  # The app creates it.
PATIENCE = 900_000  # Milliseconds. Installing and queuing build an environment with torch.
VERDICT = "toy_colour 0.0%, against 100.0% for the base on 12 shared documents (-100.0 points, worse)."
COMPARISON = "comparison-with-the-base.html"


def prepare(page, home):
    """Signs in, and gives the app a model with an adaptor. Returns the model's folder, and the task's file."""
    assert page.request.post("/auth/cookie/login", form=FIRST_USER).ok
    team = page.request.get("/users/me/teams").json()["teams"][0]["id"]
    page.context.add_cookies([{"name": "tlab_team_id", "value": team, "url": ADDRESS}])
    workspace = home / "orgs" / team / "workspace"
    model = shutil.copytree(tiny.model("llada"), workspace / "models" / "tiny-llada", dirs_exist_ok=True)
    shutil.copytree(tiny.adaptor("llada"), workspace / "adaptors" / "tiny-llada" / "swap", dirs_exist_ok=True)
    details = {"architecture": "LLaDAModelLM", "source": "transformerlab", "model_filename": ""}
    (model / "index.json").write_text(json.dumps({"model_id": model.name, "name": model.name, "json_data": details}))
    page.route(re.compile("/announcements"), lambda route: route.abort())  # One would open over the form.
    greeting = page.get_by_role("dialog").filter(has_text="Welcome to Transformer Lab")
    page.add_locator_handler(greeting.last, lambda dialog: dialog.press("Escape"), no_wait_after=True)
    return model, shutil.copytree(tiny.TINY / "tasks", home / "toys", dirs_exist_ok=True) / "toy_colour.yaml"


def click(scope, role, name):
    scope.get_by_role(role, name=name, exact=True).first.click()


def finished_row(page, name):
    """The job's row, once it has the verdict."""
    row = page.get_by_role("row").filter(has_text=name).filter(has_text=re.compile("Success|FAILED"))
    expect(row).to_be_visible(timeout=PATIENCE)
    expect(row).to_contain_text(VERDICT)
    return row


def classic(page, home, source, name):
    model, task = prepare(page, home)
    assert dllm_eval(["install-plugin", "--app", str(source)]) == 0
    assert page.request.get("/plugins/gallery/dllm_evaluator/install", timeout=PATIENCE).json()["status"] == "success"
    selected = {"foundation": model.name, "foundation_filename": str(model), "adaptor": "swap"}
    page.request.post("/experiment/alpha/update_configs", data=selected | {"foundation_model_architecture": "LLaDA"})

    page.goto("/#/experiment/eval")
    click(page, "button", "Add Task")
    click(page, "menuitem", "Diffusion LLM Evaluator")
    click(page, "tab", "Plugin Config")
    page.locator("#plugin_parameters [name=predefined_tasks]").fill(str(task))
    page.locator("#compare_with_base").check()
    click(page, "tab", "Name")  # Last, since the app would reset the fields here but for our index.json.
    page.get_by_label("Evaluation Task Name").fill(name)
    click(page, "button", "Save Evaluation Task")
    saved = page.get_by_role("row").filter(has_text=name).filter(has_text="Metrics/Tasks")
    expect(saved).to_contain_text(task.name)
    click(saved, "button", "Queue")

    row = finished_row(page, name)
    chips = row.locator(".MuiChip-label").filter(has_text=":")
    expect(chips).to_have_text(["adaptor: 0.00000", "base: 1.00000"])
    assert chips.evaluate_all("all => all.every(chip => chip.scrollWidth <= chip.clientWidth)"), "a number is cut off"
    job = row.locator("td").nth(1).inner_text()
    row.get_by_text("Detailed Report").click()
    expect(page.get_by_role("dialog")).to_contain_text("tiny-llada, no adaptor")
    log = next(home.glob(f"orgs/*/workspace/jobs/{job}/output_{job}.txt")).read_text()
    assert "Traceback" not in log
    return page.request.get(re.search(rf"{ADDRESS}[\w/]+{COMPARISON}", log)[0]).text()


def current(page, home, _, name):
    _, task = prepare(page, home)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "task")
        assert dllm_eval(["install-plugin", "--task", str(folder)]) == 0
        form = folder / "task.yaml"
        form.write_text(form.read_text().replace("name: dllm-evaluator", f"name: {name}"))
        archive = Path(shutil.make_archive(str(folder), "zip", folder))
        upload = {"name": archive.name, "mimeType": "application/zip", "buffer": archive.read_bytes()}
    assert page.request.post("/experiment/alpha/task/create", multipart={"directory_zip": upload}).ok

    def field(title):
        return page.locator(".MuiFormControl-root").filter(has_text=re.compile(rf"^{title}( \(.*\))?:"))

    page.goto("/#/experiment/alpha/tasks")
    click(page.get_by_role("row").filter(has_text=name), "button", "Queue")
    field("Model").locator("input").fill("tiny-llada")
    field("Adaptor").locator("input").fill("swap")
    field("Compare with the base").locator("input").check()
    field("Tasks").locator("input").fill(str(task))
    click(page, "button", "Queue task")

    click(finished_row(page, name), "button", "Artifacts")
    with page.expect_download() as download:
        page.get_by_role("listitem").filter(has_text=COMPARISON).get_by_title("Download").click()
    page.reload()
    page.get_by_text("Evals", exact=True).click()
    click(page.get_by_role("row").filter(has_text=f"{name}: tiny-llada + swap"), "button", "View")
    expect(page.get_by_role("dialog")).to_contain_text("scores of tiny-llada + swap.csv")
    return Path(download.value.path()).read_text()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", choices=("0.30", "0.40"))
    parser.add_argument("home", type=Path, help="The app's .transformerlab folder.")
    parser.add_argument("source", type=Path, nargs="?", help="For 0.30, its checkout, if it runs from one.")
    given = parser.parse_args()
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(base_url=ADDRESS, viewport={"width": 1440, "height": 900})
        tab.set_default_timeout(60_000)
        tab.route(re.compile(f"^(?!{ADDRESS})https?:"), lambda route: route.abort())
        journey = classic if given.version == "0.30" else current
        comparison = journey(tab, given.home, given.source or given.home, f"colours-{time.strftime('%H%M%S')}")
    assert "is worse than the base" in comparison
    print(f"Transformer Lab {given.version}: {VERDICT}")
