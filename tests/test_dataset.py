"""The output folder: its readers, what may be added to it, and the exchange with NumPy."""

import hashlib
import itertools
import json
import os
import shutil

import duckdb
import numpy as np
import pandas
import pytest
import xarray

import oracle
from product import BLOCK, ROOT, TABLE, TRAINING, flip, psistream


def test_xarray_opens_a_run_with_names_coordinates_and_units(job):
    job.run()
    run = job.open()
    assert run.psi.dims == run.potential.dims == ("time", "x", "y", "z")
    assert (run.psi.dtype, run.potential.dtype) == (np.complex64, np.float32)
    assert set(run.coords) == {"a", "x", "y", "z"} and list(run.a) == [0.02, 0.03] and run.x[1] == 1 / 32
    assert (run.x.units, run.potential.units, run.seed) == ("Mpc/h", "km2 s-2", 0)
    assert float((abs(run.psi) ** 2).mean()) == pytest.approx(1, abs=1e-5)
    xarray.testing.assert_identical(run, xarray.open_zarr(job.out / "runs/seed-0000.zarr", consolidated=False))


def test_pyarrow_pandas_duckdb_and_query_agree(job):
    job.out = job.folder / "it's [a] 100% odd name"
    job.write(TRAINING).run()
    shutil.copytree(job.out / "catalog", job.folder / "catalog")
    database = duckdb.connect()
    for table in ("runs", "snapshots", "spectra", "training", "evaluation"):
        database.read_parquet(f"{job.folder}/catalog/{table}/*.parquet").create_view(table)
        [answer] = json.loads(psistream("query", job.out, f"SELECT count(*) n FROM {table}", "--format", "json").stdout)
        assert answer["n"] == len(job.table(table)) == len(pandas.read_parquet(job.out / "catalog" / table)) > 0
        assert f"{table}: " in psistream("query", job.out).stdout
    sql = """SELECT a, max(power) AS peak FROM runs JOIN snapshots USING (run_id) JOIN spectra USING (run_id, snapshot)
             WHERE status = 'complete' AND seed < 5 GROUP BY a ORDER BY a"""
    header, *lines = psistream("query", job.out, sql, "--format", "csv").stdout.splitlines()
    assert header == "a,peak" and [tuple(map(float, line.split(","))) for line in lines] == database.sql(sql).fetchall()


def test_a_small_dataset_lists_its_rows_in_the_order_of_its_runs(job):
    job.write(simulation={"seeds": list(range(40)), "scale_factors": {"from": 0.02, "to": 0.03, "count": 6}}).run()
    for _ in range(5):
        done = psistream("--threads", 4, "query", job.out, "SELECT run_id FROM spectra", "--format", "csv")
        ids = done.stdout.split()[1:]
        assert len(ids) > 3000 and ids == sorted(ids)


def test_a_filter_on_run_id_gives_the_same_rows_and_opens_no_other_block(job):
    seeds = [0, *range(1025, 1030)]
    job.write(simulation={"seeds": seeds}).run()
    job.beside("learner").write(base={}, train={**TRAINING["train"], "dataset": "job"}).run()
    ids = [f"'seed-{seed:04}'" for seed in seeds]
    naming_runs = [
        f"run_id = {ids[1]}",
        f"{ids[1]} = run_id AND snapshot = 0",
        f"run_id = {ids[1]} OR run_id = {ids[3]}",
        f"run_id IN ({', '.join(ids[1:])})",
        "run_id = 'none'",
    ]
    others = [f"run_id != {ids[1]}", f"run_id = {ids[1]} OR snapshot = 0", f"run_id NOT IN ({', '.join(ids[1:])})"]
    database = duckdb.connect()
    database.register("snapshots", job.table("snapshots").astype({"run_id": object, "checksum": object}))

    def check(folder, condition):
        sql = f"SELECT run_id, snapshot FROM snapshots WHERE {condition} ORDER BY 1, 2"
        rows = json.loads(psistream("query", folder, sql, "--format", "json").stdout)
        assert [tuple(row.values()) for row in rows] == database.sql(sql).fetchall(), condition

    # The learner's folder has the rows of all runs in one file.
    for folder, condition in itertools.product([job.out, job.folder / "learner"], naming_runs + others):
        check(folder, condition)
    flip(job.out / "catalog/snapshots" / BLOCK)
    for condition in naming_runs:
        check(job.out, condition)
    for condition in others:
        psistream("query", job.out, f"SELECT * FROM snapshots WHERE {condition}", code=1)


def test_query_names_a_mistake_and_writes_nothing(job):
    job.run()
    assert "seed" in psistream("query", job.out, "SELECT sed FROM runs", code=2).stderr
    psistream("query", job.out, f"COPY runs TO '{job.folder}/copy.parquet'", code=2)
    assert not (job.folder / "copy.parquet").exists()
    long = "SELECT seed FROM runs WHERE " + " OR ".join(f"seed > {i}" for i in range(1000))
    assert psistream("query", job.out, long, "--format", "csv").stdout == "seed\n1\n"
    assert "data_loss" in psistream("query", job.out, "SELECT * FROM training").stdout
    assert "not a psistream folder" in psistream("query", job.folder, "SELECT 1", code=2).stderr


def test_query_has_the_usual_functions_on_text(job):
    job.run()
    sql = "SELECT substr(run_id, 6), substring(run_id FROM 1 FOR 4), position('-' IN run_id) FROM runs WHERE seed = 1"
    assert psistream("query", job.out, sql, "--format", "csv").stdout.splitlines()[-1] == "0001,seed,5"


def test_a_folder_records_no_absolute_path_and_works_wherever_it_is_moved(job):
    np.save(
        job.folder / "psi.npy", 1 + 0.01 * oracle.resample(np.random.default_rng(0).normal(size=(4, 4, 4)), 32) + 0j
    )
    own = job.beside("own").write(initial={"spectrum": None, "file": "psi.npy"}, simulation={"seeds": None})
    learner = job.beside("learner").write(base={}, train={**TRAINING["train"], "dataset": "job"}, report={})
    for each in (job.write(TRAINING, report={}), own, learner):
        each.run()
    moved = job.folder / "moved"
    moved.mkdir()
    (job.folder / "psi.npy").unlink()
    for each in (job, own, learner):
        each.out = each.out.rename(moved / each.out.name)
        before = each.times()
        for path in before:
            assert all(os.fsencode(place) not in path.read_bytes() for place in (job.folder, ROOT)), path
        psistream("run", each.out / "pipeline.toml", "--out", each.out)
        assert {path.suffix for path, time in each.times().items() if time != before[path]} <= {".png", ".html"}
    psistream("evaluate", learner.out)


def test_a_finished_job_is_left_alone_and_its_record_runs_again(job):
    job.write(TRAINING).run()
    before = job.times()
    job.run()
    psistream("run", job.out / "pipeline.toml", "--out", job.out)
    assert job.times() == before
    row = job.table("runs").iloc[0]
    assert json.loads(row.settings)["cosmology"]["h"] == 1 and row.format_version == 2
    assert row.input_sha256 == hashlib.sha256(TABLE.read_bytes()).hexdigest()


def test_more_seeds_and_sweep_values_extend_a_dataset(job):
    def sweep(job, masses, seeds):
        tables = {"initial": {"spectrum": None}, "sweep": {'"cosmology.axion_mass_ev"': masses}}
        job.write(tables, simulation={"seeds": seeds}).run()

    sweep(job, [2.5e-22], [1])
    first = job.shard("axion_mass_ev-2.5e-22_seed-0001").stat().st_mtime_ns
    sweep(job, [1e-22, 2.5e-22], [1, 0])
    sweep(whole := job.beside("whole"), [2.5e-22, 1e-22], [0, 1])
    assert job.contents() == whole.contents() and len(job.table("runs")) == 4
    assert job.shard("axion_mass_ev-2.5e-22_seed-0001").stat().st_mtime_ns == first


def test_listed_cases_set_things_together_and_combine_with_a_sweep(job):
    job.write(simulation={"seeds": [0], "grid": None}, sweep={"simulation.precision": ["f32", "f64"]})
    cases = '[[case]]\nname = "small"\nsimulation = { grid = 16, box_mpc_h = 0.5 }\n'
    job.file.write_text(job.file.read_text() + cases + '[[case]]\nname = "large"\n"simulation.grid" = 32\n')
    job.run()
    assert job.table("runs").groupby(["grid", "box_mpc_h"]).size().to_dict() == {(16, 0.5): 2, (32, 1.0): 2}
    assert job.open("small_precision-f64_seed-0000").psi.dtype == np.complex128
    psistream("run", job.out / "pipeline.toml", "--out", job.out)


def test_runs_that_never_began_do_not_bind_the_next_command(job):
    late = {"simulation": {"seeds": [0, 1, 2], "scale_factors": [1.0]}, "initial": {"redshift": 0.5}}
    assert "below zero" in job.write(late).run(code=2).stderr
    job.write().run()
    assert "not finished" not in psistream("verify", job.out).stdout


def test_a_sweep_that_a_fixed_table_cannot_follow_is_refused(job):
    for key, values in {"axion_mass_ev": [1e-22, 2e-22], "omega_m": [0.27, 0.3]}.items():
        assert "would not follow" in job.write(sweep={f"cosmology.{key}": values}).refusal()
    job.write(sweep={"cosmology.axion_mass_ev": [2.5e-22]}).run()
    assert "would not follow" in job.write(sweep={"cosmology.axion_mass_ev": [1e-22]}).run(code=2).stderr


def test_other_physics_and_other_peoples_files_are_refused_untouched(job):
    shutil.copy(TABLE, table := job.folder / "table.dat")
    job.write(initial={"spectrum": {"file": "table.dat", "redshift": 127}}).run()
    before = job.times()
    assert "cosmology.h is 1.0 there, and 0.7 here" in job.run("--set", "cosmology.h=0.7", code=2).stderr
    table.write_text(table.read_text().replace("0.5065815", "0.6065815"))
    assert "initial.spectrum.file" in job.run(code=2).stderr
    assert job.times() == before

    other = job.beside("other")
    other.out.mkdir()
    (other.out / "thesis.tex").write_text("mine")
    assert "thesis.tex" in other.run(code=2).stderr and len(list(other.out.iterdir())) == 1


def test_rounding_keeps_its_bound_and_saves_space(job):
    job.run()
    rounded = job.beside("rounded").write(store={"mantissa_bits": 8})
    rounded.run()
    exact, found = job.open().psi, rounded.open().psi
    errors = np.abs(found.values.view(np.float32) / exact.values.view(np.float32) - 1)
    assert 0.9 * 2**-9 < errors.max() <= found.max_relative_error == 2**-9
    assert rounded.shard().stat().st_size < 0.65 * job.shard().stat().st_size
    psistream("verify", rounded.out)


def test_export_gives_the_stored_snapshot(job):
    job.run()
    export = ("export", job.out, "--run", "seed-0001", "--out", job.folder / "one.npz", "--a")
    assert "0.03" in psistream(*export, 0.031, code=2).stderr
    psistream(*export, 0.03)
    with np.load(job.folder / "one.npz") as found:
        for name in ("psi", "potential"):
            np.testing.assert_array_equal(found[name], job.open("seed-0001")[name][1])
        assert (found["a"], found["box_mpc_h"], found["axion_mass_ev"]) == (0.03, 1.0, 2.5e-22)
    assert "exists" in psistream(*export, 0.02, code=2).stderr


def test_import_makes_a_dataset_that_verifies_and_trains(job):
    job.write(simulation={"seeds": list(range(6))}).run()
    lines = ["box_mpc_h = 1.0", "[cosmology]", "omega_m = 0.27"]
    for seed in range(6):
        for time, a in [(1, 0.03), (0, 0.02)]:
            psi = np.sqrt(74.9) * job.open(f"seed-{seed:04}").psi[time].values
            np.save(job.folder / f"{seed}-{a}.npy", np.asfortranarray(psi) if seed % 2 else psi.astype(np.complex64))
            lines += ["[[snapshot]]", f'file = "{seed}-{a}.npy"', f'run = "box-{seed}"', f"a = {a}"]
    imported = job.beside("imported")
    imported.file.write_text("\n".join(lines))
    psistream("import", imported.file, "--out", imported.out)
    psistream("verify", imported.out)
    for seed in (0, 1):
        run = imported.open(f"box-{seed}")
        np.testing.assert_allclose(run.psi, job.open(f"seed-{seed:04}").psi, atol=1e-5)
        expected = oracle.potential(run.psi[1].values.astype(complex), oracle.Grid(32), oracle.Universe())
        np.testing.assert_allclose(run.potential[1], expected, atol=1e-4)
    np.testing.assert_allclose(imported.table("snapshots").max_density, job.table("snapshots").max_density, rtol=1e-5)
    job.beside("learner").write(base={}, train={"dataset": "imported", "channels": 4, "steps": 3}).run()

    imported.file.write_text("\n".join(lines).replace('"box-5"', '"../box"'))
    assert "line 50" in psistream("import", imported.file, "--out", job.folder / "bad", code=2).stderr


def test_the_manuals_query_averages_only_where_every_run_is_resolved(job):
    job.write(simulation={"seeds": list(range(6)), "scale_factors": [0.03, 0.06]}).run(code=3)
    sql = (ROOT / "docs/data.md").read_text().split("```sql")[1].split("```")[0]
    found = pandas.DataFrame(json.loads(psistream("query", job.out, sql, "--format", "json").stdout))
    assert set(found.a) == {0.03} and 0.06 in set(job.table("snapshots").a)
    shells = job.table("spectra").query("snapshot == 0").pivot(index="k", columns="run_id", values="power")
    np.testing.assert_allclose(found.power, shells.dropna().mean(axis=1))
    assert 0 < len(shells.dropna()) < len(shells)
    job.beside("learner").write(base={}, train={"dataset": "job", "channels": 4, "steps": 3}).run()
