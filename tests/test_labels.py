"""An `.npz` keeps its cosmology, its seed and its standing through export, import and a new start."""

import numpy as np
import pytest

from product import psistream

COSMOLOGY = {"h": 0.7, "omega_b": 0.045}
SEED = 2**60 + 1


@pytest.fixture
def exported(job):
    job.write(cosmology=COSMOLOGY, simulation={"seeds": [SEED]}).run()
    psistream("export", job.out, "--run", f"seed-{SEED}", "--a", 0.02, "--out", job.folder / "one.npz")
    return job


def restart(job, name="restart", file="one.npz", seeds=None, **cosmology):
    initial, simulation = {"spectrum": None, "file": file, "redshift": 49}, {"seeds": seeds, "scale_factors": [0.03]}
    return job.beside(name).write(cosmology=COSMOLOGY | cosmology, initial=initial, simulation=simulation)


def imported(job, file="one.npz", a=0.02, extra="", code=0, **cosmology):
    other, settings = job.beside("imported"), (f"{key} = {value}" for key, value in (COSMOLOGY | cosmology).items())
    snapshot = ["[[snapshot]]", f"file = '{file}'", "run = 'box'", f"a = {a}", extra]
    other.file.write_text("\n".join(["box_mpc_h = 1.0", "[cosmology]", *settings, *snapshot]))
    message = psistream("import", other.file, "--out", other.out, code=code).stderr
    return message if code else other


def test_a_round_trip_keeps_the_seed_and_sigma8(exported):
    (again := restart(exported)).run()
    columns = ["seed", "split_key", "sigma8"]
    for other in (again, imported(exported)):
        assert other.table("runs")[columns].equals(exported.table("runs")[columns])
    np.testing.assert_allclose(again.open("file").psi[0], exported.open(f"seed-{SEED}").psi[1], atol=1e-3)


@pytest.mark.parametrize("change", [{"axion_mass_ev": 1e-22}, {"h": 1.0}, {"omega_m": 0.3}, {"sigma8": 0.6}])
def test_another_cosmology_is_refused(exported, change):
    [name] = change
    assert f"its {name} is" in restart(exported, **change).refusal()
    assert f"its {name} is" in imported(exported, code=2, **change)


def test_what_only_shaped_the_spectrum_may_be_left_out(exported):
    (again := restart(exported, omega_b=0.0)).run()
    assert again.table("runs").omega_b[0] == imported(exported, omega_b=0.0).table("runs").omega_b[0] == 0.045


def test_a_folder_gives_one_file_one_seed(exported):
    np.save(exported.folder / "bare.npy", np.load(exported.folder / "one.npz")["psi"])
    restart(exported, file="bare.npy").run()
    assert "seed 1 here" in restart(exported, file="bare.npy", seeds=[1]).run(code=2).stderr
    imported(exported, "bare.npy", extra="seed = 5")
    assert "seed 1 here" in imported(exported, "bare.npy", extra="seed = 1", code=2)


def test_another_seed_is_refused(exported):
    assert "its seed is" in restart(exported, seeds=[3]).refusal()
    assert "its seed is" in imported(exported, extra="seed = 3", code=2)


def test_files_without_a_seed_are_different_universes(exported):
    psi, seeds = np.load(exported.folder / "one.npz")["psi"], set()
    for name, array in {"a": psi, "b": psi[::-1], "c": psi}.items():
        np.save(exported.folder / f"{name}.npy", array)
        (job := restart(exported, name, f"{name}.npy")).run()
        seeds.add(job.table("runs").seed[0])
    assert len(seeds) == 2 and 0 not in seeds


def test_an_unresolved_snapshot_stays_so(job):
    job.write(cosmology=COSMOLOGY, simulation={"grid": 16, "seeds": [1], "allow_unresolved": True}).run()
    psistream("export", job.out, "--run", "seed-0001", "--a", 0.03, "--out", job.folder / "late.npz")
    late = dict(np.load(job.folder / "late.npz"))
    # The label counts, and so does the field where there is no label.
    np.savez(job.folder / "labelled.npz", **late | {"psi": np.ones((16, 16, 16), complex)})
    np.save(job.folder / "bare.npy", late["psi"])
    for file in ("labelled.npz", "bare.npy"):
        other = imported(job, file, a=0.03)
        assert list(other.table("runs").status) == ["unresolved"] and other.table("spectra").power.isna().all()
        other.out.rename(job.folder / f"{file}.out")
    start = restart(job, file="late.npz")
    settings = ["simulation.grid=16", f"initial.redshift={1 / 0.03 - 1}", "simulation.scale_factors=[0.04]"]
    assert "unresolved" in start.refusal(*(f"--set={setting}" for setting in settings))
