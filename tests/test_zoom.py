"""Zooms, against whole boxes of waves and through every command."""

import json

import numpy as np
import pytest

import oracle
import psistream as module
from product import TRAINING, Job, flip, psistream

RUN = "seed-0046"
ZOOM = {
    "simulation": {"grid": 128, "seeds": [46], "scale_factors": [0.05, 0.15]},
    "zoom": {"centre_mpc_h": [0.588, 0.243, 0.107], "radius_mpc_h": 0.25},
}
WHOLE_BOX = {
    "simulation": {"seeds": [46], "grid": 256, "scale_factors": [0.05, 0.15, 0.178]},
    "store": {"fields": ["density", "velocity"]},
}


@pytest.fixture(scope="module")
def whole_box(tmp_path_factory):
    (job := Job(tmp_path_factory.mktemp("whole")).write(WHOLE_BOX)).run()
    return job


def error(job, whole_box, index, radius=0.1):
    zoom = job.open(RUN).isel(time=index)
    return oracle.zoom_error(zoom, whole_box.open(RUN).swap_dims(time="a").density.sel(a=zoom.a).values, 1.0, radius)


@pytest.mark.parametrize("precision", ["f32", "f64"])
def test_the_patch_has_the_whole_boxs_wave_before_and_after_the_hand_over(job, whole_box, precision):
    job.write(ZOOM, simulation={"precision": precision}).run()
    assert error(job, whole_box, 0) < 1e-3 and error(job, whole_box, 1) < 2e-3
    zoom, truth = job.open(RUN).isel(time=1), whole_box.open(RUN).isel(time=1)
    assert zoom.corner.dims == ("axis",) and zoom.patch_side < 0.9
    # The velocity at the peak is the frame's, plus the wave's own.
    psi, spacing = zoom.psi.values, float(zoom.patch_side) / 128
    peak = np.unravel_index(np.abs(psi).argmax(), psi.shape)
    own = [np.angle(np.roll(psi, -1, axis)[peak] / np.roll(psi, 1, axis)[peak]) / (2 * spacing) for axis in range(3)]
    there = dict(zip("xyz", (zoom.corner.values + spacing * np.array(peak)) % 1))
    expected = [float(truth[f"velocity_{axis}"].sel(there, method="nearest")) for axis in "xyz"]
    np.testing.assert_allclose(zoom.frame_velocity + 1.91715e-2 / 2.5 / 0.15 * np.array(own), expected, atol=0.7)
    assert zoom.density.min() > 0 and zoom.density.mean() == pytest.approx(1, abs=1e-4)
    both = job.table("spectra").merge(whole_box.table("spectra"), on=["snapshot", "modes", "k"]).dropna()
    assert len(both) > 6 and (both.power_x / both.power_y - 1).abs().max() < 0.1
    assert job.table("snapshots").mass_error.max() < 1e-5 and job.table("runs").solver[0] == "zoom"


def test_a_patch_that_sheds_its_outskirts_follows_a_peak_that_its_first_cells_could_not(job, whole_box):
    job.write(ZOOM, simulation={"grid": 160, "scale_factors": [0.15, 0.178]}, halos={}).run()
    sides, last = job.open(RUN).patch_side.values, job.table("snapshots").iloc[1]
    assert (
        sides[1] < 0.85 * sides[0] and last.max_density > 300 and last.particle_share < 0.01 and last.mass_error < 1e-4
    )
    assert error(job, whole_box, 1) < 0.01


def test_a_zoom_resumes_to_the_same_bits_from_either_stage(job):
    job.write(ZOOM, store={"restart_seconds": 0}).run()
    for name in ("early", "late"):
        other = job.beside(name).write(ZOOM, store={"restart_seconds": 0})
        state = other.out / "restart" / f"{RUN}.state"
        # The particles make the state of the second stage larger than any of the first.
        other.kill_once(lambda: state.exists() and (name == "early" or state.stat().st_size > 8e6))  # noqa: B023
        other.run("--threads", 3)
        assert other.contents() == job.contents()


@pytest.mark.parametrize(
    ("tables", "limit", "words"),
    [
        ({"simulation": {"grid": 64, "scale_factors": [0.1, 0.2]}}, "grid", "--set simulation.grid="),
        (
            {"simulation": {"grid": 160, "scale_factors": [0.1, 0.2]}, "zoom": {"radius_mpc_h": 0.08}},
            "particles",
            "zoom.radius_mpc_h",
        ),
        (
            {
                "simulation": {"grid": 96, "scale_factors": [0.1, 0.9], "grow_grid": False},
                "zoom": {"centre_mpc_h": [0.1, 0.75, 0.6], "radius_mpc_h": 0.1},
            },
            "rim",
            "rim",
        ),
    ],
)
def test_each_limit_stops_the_run_and_says_what_to_do(job, tables, limit, words):
    assert words in job.write(ZOOM, tables).run(code=3).stderr
    run = job.table("runs").iloc[0]
    assert (run.status, run.exceeded, run.snapshots) == ("unresolved", limit, 1) and run.resolved_until >= 0.1
    psistream("verify", job.out)


@pytest.mark.parametrize("last", [0.09, 0.15])
def test_a_patch_that_cannot_hold_the_carrier_solvers_wave_stops_the_run(job, last):
    job.write(ZOOM, simulation={"grid": 32, "scale_factors": [0.02, last]}).run(code=3)
    assert job.table("runs").resolved_until[0] == 0.02 and (job.table("snapshots").grid_error < 0.01).all()


def test_a_halo_of_a_particle_run_is_traced_back(job):
    box = {"simulation": {"box_mpc_h": 4.0, "seeds": [46], "scale_factors": [0.1, 0.2]}}
    (particles := job.beside("particles").write(box, simulation={"solver": "particle-mesh", "grid": 96})).run()
    zoom = {"simulation": {"grid": 128, "scale_factors": [0.02]}, "zoom": {"dataset": "particles", "halo": 0}}
    assert "psistream halos" in job.write(box, zoom).refusal()
    psistream("halos", particles.out)
    for tables, message in [
        ({"zoom": {"halo": 99}}, "no halo 99"),
        ({"zoom": {"snapshot": 5}}, "no snapshot"),
        ({"simulation": {"seeds": [1]}}, "the halo's own seed"),
        ({"simulation": {"box_mpc_h": 2.0}}, "differs in simulation.box_mpc_h"),
    ]:
        assert message in job.write(box, zoom, tables).refusal()
    job.write(box, zoom).run()
    halo, patch = particles.table("halos").query("snapshot == 1").iloc[0], job.open(RUN).isel(time=0)
    recorded = json.loads(job.table("runs").settings[0])["zoom"]
    assert recorded["centre_mpc_h"] == [halo.x, halo.y, halo.z] and recorded["scale_factor"] == 0.2
    wave_mass = 2.775e11 * 0.27 * float((abs(patch.psi) ** 2).mean() * patch.patch_side**3)
    assert 2 * halo.mass < wave_mass < 12 * halo.mass
    offset = (patch.corner.values + float(patch.patch_side) / 2 - recorded["centre_mpc_h"] + 2) % 4 - 2
    assert np.abs(offset).max() < 0.4
    particles.out.rename(job.folder / "moved")
    psistream("run", job.out / "pipeline.toml", "--out", job.out)


def test_every_reader_takes_a_zoom_for_what_it_is(job):
    job.write(ZOOM, store={"mantissa_bits": 10}, halos={}, report={}).run()
    assert module.open_ensemble(job.out).corner.shape == (1, 2, 3)
    exported = job.export("--snapshot", 1, run_id=RUN)
    assert np.array_equal(exported["corner"], job.open(RUN).corner[1]) and exported["patch_side"].shape == ()
    as_start = {
        "simulation": {"grid": 128, "seeds": None, "scale_factors": [0.2]},
        "initial": {"spectrum": None, "file": "exported.npz", "redshift": 1 / 0.15 - 1},
    }
    assert "part of" in job.beside("start").write(as_start).refusal()
    assert (
        "whole box"
        in psistream(
            "export", job.out, "--run", RUN, "--snapshot", 1, "--grid", 8, "--out", job.folder / "x.npz", code=2
        ).stderr
    )
    assert (
        "waves fill only a patch" in (job.out / "report.html").read_text() and (job.out / "report/patch-1.png").exists()
    )
    assert "not foreseen" in psistream("plan", job.file).stdout
    expected = job.contents()
    flip(job.out / "runs" / f"{RUN}.zarr/corner/c.1.0")
    psistream("verify", job.out, code=1)
    job.run()
    assert job.contents() == expected


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"zoom": {"radius_mpc_h": None}}, "names no region"),
        ({"zoom": {"radius_mpc_h": 0.45}}, "run the whole box"),
        ({"zoom": {"radius_mpc_h": 0.01}}, "spreads as a wave"),
        ({"zoom": {"centre_mpc_h": [0.5, 0.5, 1.5]}}, "a point in the box"),
        ({"zoom": {"mesh": 160}}, "no finer than `simulation.grid`"),
        ({"zoom": {"halo": 0}}, "both `dataset` and `halo`"),
        ({"simulation": {"solver": "particle-mesh"}}, "remove `solver`"),
        ({"simulation": {"box_mpc_h": 50.0}}, "needs a mesh of"),
        ({"store": {"fields": ["psi", "velocity"]}}, "the zoom solver has no `velocity`"),
        ({"train": TRAINING["train"]}, "not a zoom's patch"),
    ],
)
def test_what_a_zoom_cannot_do_is_refused(job, tables, message):
    assert message in job.write(ZOOM, tables).refusal()
