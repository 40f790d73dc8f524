"""Sweeps over `[train]`, warm starts, and the tables and the report that compare models."""

import json
import shutil

import pytest

import psistream as module
from product import TINY, digests, psistream

SEEDS = {"simulation": {"seeds": {"from": 0, "count": 20}}}
TRAIN = {"train": {"task": "evolution", "factor": 2, "channels": 4, "steps": 60}}
RATES = [0.0001, 0.01, 0.001]


def sweep(job, **lists):
    return job.write(SEEDS, TRAIN, base=TINY, sweep={f'"train.{key}"': values for key, values in lists.items()})


def card(job, model="model"):
    return json.loads((job.out / model / "model.json").read_text())


def test_three_learning_rates_cost_one_simulation_and_one_query_ranks_them(job):
    def snapshots_made(own):
        events = own.logs("-v", "--set", "store.keep_snapshots=false", "--set", "report={}")
        return sum(event["fields"]["message"] == "took a snapshot" for event in events)

    alone = job.beside("alone").write(SEEDS, TRAIN, base=TINY, train={"learning_rate": 0.001})
    assert snapshots_made(sweep(job, learning_rate=RATES)) == snapshots_made(alone)
    ranked = job.query("SELECT * FROM models ORDER BY validation_loss")
    assert sorted(ranked.learning_rate) == sorted(RATES) and ranked.model[0] == "model" != ranked.model[1]
    assert sorted(ranked.model) == ["model", "model-1", "model-2"] and ranked.learning_rate[0] != RATES[0]
    assert job.weights(ranked.set_index("learning_rate").model[0.001]) == alone.weights()

    means = job.table("all_evaluation").query("method == 'model'").groupby("model").density_error.mean()
    assert list(means[ranked.model]) == pytest.approx(list(ranked.density_error))
    for table in ("training", "evaluation"):
        of_best = job.table(f"all_{table}").query("model == 'model'").drop(columns="model")
        assert of_best.equals(job.table(table)) and 3 * len(of_best) == len(job.query(f"SELECT * FROM all_{table}"))
    assert "learning_rate = 0.0001" in (job.out / "report.html").read_text()
    psistream("verify", job.out)


def test_a_sweep_is_left_alone_when_done_and_trains_only_what_is_added(job):
    sweep(job, learning_rate=RATES).run()
    before, weights = job.times(), set(job.table("models").weights_sha256)
    assert "training has begun" not in psistream("run", job.out / "pipeline.toml", "--out", job.out).stderr
    assert job.times() == before
    assert "train: 60/60" in sweep(job, learning_rate=[*RATES, 0.003]).run().stderr
    assert weights < set(job.table("models").weights_sha256) and len(job.table("models")) == 4
    assert (
        "training has begun" not in job.write(SEEDS, TRAIN, base=TINY, train={"learning_rate": RATES[0]}).run().stderr
    )
    assert card(job)["train"]["learning_rate"] == RATES[0] and len(job.table("training")) == 60
    psistream("verify", job.out)


def test_a_killed_sweep_of_unlike_models_ends_as_each_would_alone(job):
    stream = {"simulation": {"seeds": {"from": 0}}, "store": {"keep_snapshots": False, "restart_seconds": 0.02}}
    job.write(TRAIN, stream, base=TINY, sweep={'"train.factor"': [2, 4], '"train.steps"': [100, 200]})
    job.kill_once((job.out / "model-3/checkpoint.state").exists)
    job.run()
    for row in job.table("models").query("(factor == 2) == (steps == 100)").itertuples():
        alone = job.beside(f"alone{row.factor}").write(
            TRAIN, stream, base=TINY, train={"factor": row.factor, "steps": row.steps}
        )
        alone.run()
        assert alone.weights() == job.weights(row.model)


def test_different_networks_are_ranked_by_their_error_and_not_their_losses(job):
    sweep(job, network=["paper", "envelope"]).run()
    models = job.table("models").sort_values("validation_error")
    assert list(models.network) == ["envelope", "paper"] and list(models.model) == ["model", "model-1"]
    assert list(models.learning_rate) == [0.001, 0.0003]


def test_models_that_validate_on_different_runs_are_ranked_on_the_same_ones(job):
    sweep(job, reuse=[0.2, 4]).run("--set", "simulation.seeds={ from = 0 }", "--set", "train.learning_rate=1e-7")
    errors = job.table("models").validation_error
    assert errors[0] <= errors[1] == pytest.approx(errors[0], rel=1e-3)


def test_a_model_that_diverges_leaves_the_sweep_and_the_others_go_on(job):
    paper = ["--set", "train.network=paper", "--set", "train.channels=16", "--set", "train.task=super-resolution"]
    assert "(diverged)" in sweep(job, learning_rate=[1.0, 0.001]).run(*paper).stdout
    assert job.table("models").set_index("model").status.to_dict() == {"model": "trained", "model-1": "diverged"}
    assert "train:" not in job.run(*paper).stderr


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"holdout": [0.1, 0.2]}, "same task and runs"),
        ({"channels": [4, 4]}, "same settings"),
        ({"learning_rate": [0.001, 5.0]}, "sweep.train.learning_rate: expected a value"),
    ],
)
def test_a_sweep_that_could_not_be_ranked_is_refused(job, lists, message):
    assert message in sweep(job, **lists).refusal()


def test_earlier_models_are_listed_with_their_scores_on_every_dataset(job):
    for steps in (3, 4):
        job.write(SEEDS, TRAIN, base=TINY, train={"steps": steps}).run()
    (other := job.beside("other").write(base=TINY, simulation={"seeds": [99]})).run()
    psistream("evaluate", job.out / "model-1", "--dataset", other.out)
    scored = job.query("SELECT DISTINCT model, steps, e.dataset FROM models JOIN all_evaluation e USING (model)")
    assert sorted(scored.values.tolist()) == [["model", 4, ""], ["model-1", 3, ""], ["model-1", 3, "../other"]]
    assert set(job.table("evaluation").dataset) == {""} and len(job.table("all_training")) == 7


def test_a_warm_start_takes_the_weights_and_never_scores_what_an_ancestor_saw(job):
    job.write(SEEDS, TRAIN, base=TINY, train={"learning_rate": 0.01}).run()
    child = job.beside("child").write(
        base=TINY, train={"start_from": "job", "steps": 5}, simulation={"seeds": list(range(40, 50))}
    )
    child.run()
    assert child.table("training").data_loss[:3].mean() < 0.8 * job.table("training").data_loss[:3].mean()
    assert child.table("models").parent_sha256[0] == card(job)["weights_sha256"]

    grandchild = job.beside("grandchild").write(
        SEEDS, base=TINY, train={"start_from": "child", "steps": 5, "holdout": 0.6}
    )
    grandchild.run()
    scored = set(grandchild.table("evaluation").merge(grandchild.table("runs")).seed)
    assert scored == set(card(job)["held_out_seeds"]) == set(module.runs(grandchild.out, "held-out").seed)
    assert scored < set(card(grandchild)["held_out_seeds"])
    shutil.rmtree(grandchild.out)
    assert "has seen every held-out seed" in grandchild.refusal("--set", "simulation.seeds=[0, 2, 3, 5]")
    assert "8 here, and 4" in grandchild.refusal("--set", "train.channels=8")
    assert "there is no model" in grandchild.refusal("--set", "train.start_from=nowhere")


def test_a_model_trains_for_longer_in_its_own_folder_once(job):
    job.write(SEEDS, TRAIN, base=TINY, train={"network": "paper", "steps": 5}).run()
    first = job.weights()
    job.write(SEEDS, base=TINY, train={"start_from": "job", "steps": 150}, store={"restart_seconds": 0.02})
    job.kill_once((job.out / "model/checkpoint.state").exists, "--set", "train.steps=5000")
    job.run()
    before = digests(job.out)
    job.run()
    assert digests(job.out) == before and job.weights("model-1") == first and len(job.table("models")) == 3
    assert card(job)["scaling"] == card(job, "model-1")["scaling"]


def test_a_warm_start_says_when_its_parent_cannot_see_a_sampled_setting(job):
    job.write(SEEDS, TRAIN, base=TINY, train={"steps": 2}).run()
    sample = {'"cosmology.sigma8"': {"from": 0.6, "to": 1.0}}
    child = job.beside("child").write(SEEDS, base=TINY, sample=sample, train={"start_from": "job", "steps": 2})
    assert "lacks an input for some sampled setting" in child.run().stderr
    assert "conditions" not in card(child)
