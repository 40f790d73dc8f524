"""The report, as Chromium shows it."""

import os
import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from product import TRAINING, Job, psistream


@pytest.fixture(scope="module")
def show():
    """Opens a folder's page with nothing beside it, and checks what holds for every report."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "install Chromium, as Debian's `chromium`"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, chromium_sandbox=os.geteuid() != 0)

        def show(folder):
            page, requests = browser.new_page(offline=True), []
            page.on("request", lambda request: requests.append(request.url))
            page.set_content((folder / "report.html").read_text())
            assert not [url for url in requests if not url.startswith("data:")]
            images = page.eval_on_selector_all("img", "all => all.map(image => [image.title, image.naturalWidth])")
            assert all(width > 500 and (folder / file).read_bytes()[1:4] == b"PNG" for file, width in images)
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            return page, {file.removeprefix("report/").removesuffix(".png") for file, _ in images}

        yield show
        browser.close()


def test_a_model_and_its_dataset_are_shown(job, show):
    done = job.write(TRAINING, train={"physics": "sp", "steps": 10}, report={}).run()
    page, figures = show(job.out)
    assert "report.html" in done.stdout
    assert {"data-loss", "physics-loss", "power-ratio", "correlation", "density-pdf", "power-0"} <= figures
    assert {"projection-2", "slice-0", "conservation", "resolution", "median-input", "worst-residual"} <= figures
    scores = job.table("evaluation").query("method == 'model'")
    assert float(page.locator("tr.model td").nth(1).inner_text()) == pytest.approx(scores.density_error.mean(), 0.01)
    worst = page.locator("section", has_text="The worst").inner_text()
    assert float(re.search(r"error of (\S+)\.", worst)[1]) == pytest.approx(scores.density_error.max(), 0.01)


def test_unresolved_and_unfinished_runs_stand_out(job, show):
    job.write(simulation={"seeds": list(range(20)), "scale_factors": [0.04, 0.064]}).run("--shard", "0/2", code=3)
    psistream("report", job.out)
    page, runs = show(job.out)[0], job.table("runs")
    assert page.locator("tr.unresolved td:first-child").all_inner_texts() == list(
        runs.query("status == 'unresolved'").run_id
    )
    assert page.locator("tr.unfinished").count() == 10
    colour = "row => getComputedStyle(row).backgroundColor"
    assert page.locator("tbody tr").first.evaluate(colour) != page.locator("tbody tr").last.evaluate(colour)


def test_a_users_text_stays_text(tmp_path, show):
    job = Job(tmp_path, "<img src=x onerror=alert(1)> & <b>")
    job.write(report={}).run()
    page = show(job.out)[0]
    assert page.locator("h1").inner_text() == job.out.name and page.locator("b").count() == 0


@pytest.mark.parametrize(
    "tables",
    [
        {"store": {"keep_snapshots": False}, **TRAINING},
        {"store": {"fields": ["density"]}, "simulation": {"seeds": [0], "scale_factors": [0.02]}},
        {"initial": {"spectrum": None}, "sweep": {'"cosmology.axion_mass_ev"': [2e-22, 3e-22]}},
        {"initial": {"spectrum": None, "file": "uniform.npy"}, "simulation": {"seeds": None}},
    ],
)
def test_whatever_a_folder_lacks_the_rest_is_shown(job, show, tables):
    np.save(job.folder / "uniform.npy", np.ones((32, 32, 32), complex))
    job.write(tables, report={}).run()
    figures = show(job.out)[1]
    assert "resolution" in figures and ("power-cases" in figures) == ("sweep" in tables)
    assert ("slice-0" in figures) == ("train" not in tables)
