"""`-v`, `RUST_LOG` and `--log-format json`."""

import json
import re

from product import TRAINING, psistream


def test_by_default_a_log_line_is_only_its_message(job):
    lines = job.run().stderr.splitlines()
    assert lines and all(re.fullmatch(r"(simulate|store): \d/\d \w+, done in [\d.]+ s", line) for line in lines)


def test_each_stage_and_each_run_has_a_span_on_whichever_thread_it_works(job):
    events = job.write(TRAINING, report={}).logs("-v")

    def spans(message):
        found = [event for event in events if event["fields"]["message"] == message]
        return {tuple(span.get("id", span["name"]) for span in event.get("spans", [])) for event in found}

    runs = job.table("runs").run_id
    assert spans("took a snapshot") == {(run, "simulate") for run in runs}
    assert spans("queued its rows") == {(run, "store") for run in runs}
    assert spans("validated") == {("train",)}
    closed = {event["span"]["name"] for event in events if "time.busy" in event["fields"]}
    assert closed == {"prepare", "run", "simulate", "store", "load", "train", "evaluate", "report"}


def test_more_is_logged_only_when_asked_for(job, monkeypatch):
    def log(name, *flags):
        return job.beside(name).run(*flags).stderr

    verbose = log("verbose", "-v")
    assert 'run{id="seed-0001"}:simulate' in verbose and "took a snapshot" in verbose and "took a step" not in verbose
    assert "took a step" in log("very", "-vv")
    monkeypatch.setenv("RUST_LOG", "psistream::dataset=debug")
    chosen = log("chosen")
    assert "committed" in chosen and "took a snapshot" not in chosen and "simulate: 2/2" in chosen
    monkeypatch.setenv("RUST_LOG", "psistream=debgu")
    assert "`psistream=debgu` in RUST_LOG is ignored" in job.beside("mistyped").logs()[0]["fields"]["message"]
    monkeypatch.setenv("RUST_LOG", "off")
    assert log("quiet") == ""
    assert "fix: use 36" in job.refusal("--set", "simulation.grid=33")


def test_a_failure_is_the_last_line_of_a_json_log(job):
    done = psistream("--log-format", "json", "run", job.file, "--set", "simulation.grid=33", code=2, cwd=job.folder)
    assert json.loads(done.stderr)["level"] == "ERROR" and "fix: use 36" in json.loads(done.stderr)["fields"]["message"]
    last = job.write(simulation={"scale_factors": [0.02, 0.5]}).logs(code=3)[-1]
    assert last["level"] == "ERROR" and "2 runs stopped unresolved" in last["fields"]["message"]
