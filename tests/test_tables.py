"""Spectrum tables, as Boltzmann codes and people save them."""

import json

import numpy as np
import pytest

import oracle
from product import ROOT, START, TABLE, psistream

K, POWER = np.loadtxt(TABLE, unpack=True)
TODAY = np.loadtxt(ROOT / "data/axioncamb_m2.5e-22_matterpower_z0.dat", usecols=1)
TRANSFER = ROOT / "data/axioncamb_m2.5e-22_transfer_z127.dat"
# That of those tables.
H = 0.7
OWN = {"h": H, "omega_b": 0.0457}
# Past k = 2, the slope of cold matter.
COLD = np.where(K < 2, POWER, POWER[K < 2][-1] * (K / K[K < 2][-1]) ** -2.55)


def rows(*columns, gap=" "):
    return [gap.join(f"{value:.17e}" for value in row) for row in zip(*columns)]


def with_table(job, text, cosmology=None, **spectrum):
    (job.folder / "table.dat").write_bytes(text if isinstance(text, bytes) else "\n".join(text).encode())
    simulation = {"grid": 16, "seeds": [0], "scale_factors": [START], "precision": "f64"}
    initial = {"spectrum": {"file": "table.dat", "redshift": 127, **spectrum}}
    return job.write(simulation=simulation, initial=initial, cosmology=cosmology or {})


def power(job):
    job.run()
    return job.table("spectra").power[:4]


@pytest.mark.parametrize(
    "text",
    [
        ["k,P", *rows(K, POWER, gap=",")],
        ["Linear spectrum, z = 127", "", "k [h/Mpc]\tP", *rows(K, POWER, gap="\t"), "", ""],
        ["," + row for row in rows(K[::-1], POWER[::-1], gap=",")],
        "\r\n\r\n".join(rows(K, POWER, gap=";")).encode("utf-8-sig"),
        "\r\n".join(rows(K, POWER, gap="\t")).encode("utf-16"),
    ],
    ids=["csv", "titled", "falling", "windows", "utf-16"],
)
def test_a_table_gives_one_spectrum_however_it_was_saved(job, text):
    assert list(power(with_table(job, text))) == list(power(with_table(job.beside("clean"), rows(K, POWER))))


def test_every_layout_and_redshift_gives_one_spectrum(job):
    cosmology = {"sigma8": 0.8}
    expected = power(with_table(job, rows(K, POWER), cosmology))
    transfer, other = np.sqrt(POWER / K**0.965), np.ones_like(K)
    header = "# 1:k (h/Mpc)  2:d_g  3:d_tot  4:phi"
    for layout, text in {
        "log10-power": rows(np.log10(K), np.log10(POWER)),
        "camb-transfer": rows(K, *[other] * 5, transfer, transfer, other),
        "axioncamb-transfer": rows(K, *[1e5 * other] * 6, other, transfer),
        "class-transfer": [header, *rows(K, other, -transfer * K**2, other)],
    }.items():
        assert "layout" in with_table(job.beside(layout), text).refusal()
        np.testing.assert_allclose(power(with_table(job.beside(layout), text, cosmology, layout=layout)), expected)


def test_the_fuzzy_cutoff_is_applied_to_a_cold_table(job):
    x = 2.22 * 2.5 ** (1 / 25 - np.log(2.5) / 1000) * K / (9 * np.sqrt(2.5))
    cutoff = np.sin(x**2.5) / (x**2.5 * (1 + 0.16 * 2.5**-0.05 * x**3.5))
    cold = 1e-2 * K / (1 + (K / 0.02) ** 3.6) * 2e5
    found = power(with_table(job, rows(K, cold), fuzzy_cutoff=True))
    expected = power(with_table(job.beside("fuzzy"), rows(K, cold * cutoff**2)))
    np.testing.assert_allclose(found[:1], expected[:1], rtol=0.01)


@pytest.mark.parametrize(
    ("text", "settings", "words"),
    [
        (rows(K[K < 10], POWER[K < 10]), {}, "higher k"),
        (rows(K[K > 8], POWER[K > 8]), {}, "lower k"),
        (rows(K[K > 1], POWER[K > 1]), {"layout": "camb-transfer"}, "σ8"),
        (rows(K, np.sqrt(POWER / K)), {}, "camb-transfer"),
        (rows(POWER, K), {}, "first column"),
        (["# k in 1/Mpc", "# k in h/Mpc", *rows(K, POWER)], {}, "two units"),
        (TRANSFER.read_bytes(), {"layout": "camb-transfer"}, "axioncamb-transfer"),
        (["# 1:k 2:d_g 3:d_b 4:d_tot", *rows(K, POWER, POWER)], {"layout": "class-transfer"}, "set `column`"),
        (bytes(range(256)) * 99, {}, "initial.spectrum.file"),
    ],
    ids=["short", "late", "no-sigma8", "transfer", "swapped", "units", "axioncamb", "stale", "binary"],
)
def test_a_table_is_never_guessed_at_or_extrapolated(job, text, settings, words):
    assert words in with_table(job, text, **settings).refusal()


@pytest.mark.parametrize(
    "text",
    [
        ["# linear power at redshift z=127", "# k [Mpc^(-1)]  P [Mpc^3]", *rows(H * K, POWER / H**3)],
        ["k (1/Mpc),P (Mpc/h)^3", *rows(H * K, POWER, gap=",")],
        ["# k [1/Mpc]  P", *rows(H * K, POWER / H**3)],
        ["# k [h/kpc]  P [(kpc/h)^3]", *rows(K / 1e3, POWER * 1e9)],
        ["# k [h*Mpc^-1]  P", *rows(K, POWER)],
        [",k,P", *(f"{index},{row}" for index, row in enumerate(rows(K, POWER, gap=",")))],
        ['"k" "P"', *(f'"{index + 1}" {row}' for index, row in enumerate(rows(K, POWER)))],
        [",0,1", *(f"{index},{row}" for index, row in enumerate(rows(K, POWER, gap=",")))],
        ["P,k,", *(f"{row},{index}" for index, row in enumerate(rows(POWER, K, gap=",")))],
        ["# k [h/cMpc]  P [(cMpc/h)^3]", *rows(K, POWER)],
        ["P,k", *rows(POWER, K, gap=",")],
        ["z\tk\tP_nl\tP_lin", *rows(127 + 0 * K, K, 2 * POWER, POWER, gap="\t")],
        ["# k [h/Mpc]  Delta^2(k)", *rows(K, K**3 * POWER / 2 / np.pi**2)],
        ["# log10(k)  ln(P)", *rows(np.log10(K), np.log(POWER))],
        [f"{row},linear theory" for row in rows(K, POWER, gap=",")],
        ["model k P", *(f"fdm {row}" for row in rows(K, POWER))],
    ],
    ids=lambda text: text[0][:30],
)
def test_what_a_header_says_is_honoured(job, text):
    clean = with_table(job.beside("clean"), rows(K, POWER), OWN)
    np.testing.assert_allclose(power(with_table(job, text, OWN)), power(clean), rtol=1e-9)


GAP = (K < 3) | (K > 30)


@pytest.mark.parametrize(
    ("text", "cosmology", "settings", "words"),
    [
        (["# at redshift z=127", *rows(K, POWER)], {}, {"redshift": 99}, ["is 99", "z = 127"]),
        (["# a = 0.01", *rows(K, POWER)], {}, {}, ["is 127", "z = 99"]),
        (["k P(z=99) P(z=127)", *rows(K, POWER, POWER)], {}, {"column": 2}, ["z = 99"]),
        (["k P_nl", *rows(K, POWER)], {}, {}, ["nonlinear"]),
        (["# Non-linear matter power spectrum", *rows(K, POWER)], {}, {}, ["nonlinear"]),
        (["# k [h70/Mpc]  P", *rows(K, POWER)], {}, {}, ["not understood"]),
        (["# k  T(k)", *rows(K, POWER)], {}, {}, ["camb-transfer"]),
        (["# log k  log P", *rows(np.log(K), np.log(POWER))], {}, {}, ["base"]),
        (["k,P_cdm,P_axion", *rows(K, COLD, POWER, gap=",")], {}, {}, ["`column`"]),
        (rows(K, POWER / (2 * np.pi) ** 3), {}, {}, ["σ8 = 0.05"]),
        (rows(K[K > 1], POWER[K > 1] / (2 * np.pi) ** 3), {}, {}, ["σ8"]),
        (rows(K, TODAY), {}, {}, ["σ8 = 7"]),
        (rows(K, COLD), {}, {}, ["fuzzy_cutoff"]),
        (rows(K, POWER), {}, {"fuzzy_cutoff": True}, ["twice"]),
        (rows(K, POWER), {"axion_mass_ev": 1e-21}, {}, ["2.5e-22 eV", "1e-21 eV"]),
        (rows(K, POWER), {"axion_mass_ev": 1e-22}, {}, ["2.5e-22 eV"]),
        (rows(K, POWER), {"axion_mass_ev": 1e-21, "h": 1.0}, {}, ["2.5e-22 eV"]),
        (rows(H * K, POWER / H**3), {}, {}, ["units of k"]),
        (rows(K[GAP], POWER[GAP]), {}, {}, ["gap"]),
        (rows(K[::30], POWER[::30]), {}, {}, ["gap"]),
    ],
    ids=lambda value: "table" if isinstance(value, list) and len(value) > 9 else None,
)
def test_a_table_that_contradicts_its_settings_is_refused(job, text, cosmology, settings, words):
    message = with_table(job, text, OWN | cosmology, **settings).refusal()
    assert all(word in message for word in words), message
    if "allow_unusual" in message or "table's header says" in message:
        psistream("plan", with_table(job, text, OWN | cosmology, allow_unusual=True, **settings).file)


def test_a_cold_table_suits_a_box_that_lies_far_above_the_cutoff(job):
    psistream("plan", with_table(job, rows(K, COLD), {"axion_mass_ev": 1e-18}).file)


def test_a_newtonian_gauge_and_a_first_row_at_the_least_k_are_accepted(job):
    expected = power(with_table(job, rows(K, POWER), {"sigma8": 0.8}))
    horizon = 0.27**0.5 * 128**0.5 / 2998
    newtonian = -np.sqrt(POWER / K**0.965) * (K**2 + 3 * horizon**2)
    text = ["# 1:k (h/Mpc)  2:d_tot", *rows(K, newtonian)]
    np.testing.assert_allclose(power(with_table(job.beside("gauge"), text, layout="class-transfer")), expected, 0.01)
    text = ["0.01 " + str(np.interp(0.01, K, POWER)), *rows(K[K > 0.0101], POWER[K > 0.0101])]
    np.testing.assert_allclose(power(with_table(job.beside("least"), text, {"sigma8": 0.8})), expected, 1e-3)


@pytest.mark.parametrize("redshift", [0, 9])
def test_a_faint_run_gives_the_table_back_at_its_redshift(job, redshift):
    # With so light a particle, the start's Jeans wavenumber lies among modes that have power.
    universe, grid, faint = oracle.Universe(h=H, m22=0.1), oracle.Grid(32, 4.0), 1e-8 * TODAY
    with_table(job, rows(K, faint), OWN | {"axion_mass_ev": 1e-23}, redshift=redshift, allow_unusual=True)
    settings = ["box_mpc_h=4", "grid=32", f"scale_factors=[{1 / (1 + redshift)}]", "grow_grid=false"]
    job.run("--set", "initial.fixed_amplitude=true", *(f"--set=simulation.{setting}" for setting in settings))
    modes = np.sqrt(oracle.table_spectrum(job.folder / "table.dat")(np.sqrt(grid.k2)) / grid.box**3) * (grid.k2 > 0)
    k, expected, _ = oracle.power_spectrum(np.fft.ifftn(modes, norm="forward").real, grid)
    below = k < universe.jeans_k(START) - np.pi / grid.box
    assert below.sum() >= 5
    np.testing.assert_allclose(job.table("spectra").power[below], expected[below], rtol=0.01)


def test_a_dataset_holds_the_spectrum_that_it_starts_from(job):
    with_table(job, rows(K, POWER)).run()
    [case] = json.loads((job.out / "dataset.json").read_text())["cases"]
    k, held = np.loadtxt(job.out / "initial" / f"{case['case']['id']}.txt", unpack=True)
    assert k[0] == 2 * np.pi
    np.testing.assert_allclose(held, oracle.table_spectrum(TABLE)(k), rtol=1e-9)


def test_the_builtin_spectrum_refuses_a_universe_of_baryons(job):
    job.write(initial={"spectrum": None}, cosmology={"omega_m": 0.045, "omega_b": 0.045, "h": 0.7})
    assert "cosmology.omega_b" in job.refusal()
