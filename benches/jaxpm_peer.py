"""Takes given particles to a = 1 with JaxPM's forces and FastPM's steps. Prints the time and the spectrum as JSON.

python benches/jaxpm_peer.py PARTICLES.npz BOX START MESH_FACTOR STEPS COMPENSATED
"""

from __future__ import annotations

import json
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import jax_cosmo
import numpy as np
from jaxpm.distributed import fft3d, ifft3d
from jaxpm.growth import Gf, dGfa, growth_factor
from jaxpm.kernels import cic_compensation, fftk, gradient_kernel, invlaplace_kernel

# The public wrappers of these two take only one particle for each cell.
from jaxpm.painting import _cic_paint_impl as cic_paint
from jaxpm.painting import _cic_read_impl as cic_read

OMEGA_M = 0.27


def step_factors(start: float, steps: int) -> np.ndarray:
    """The kick, drift and kick of each step, which keep Zel'dovich's solution (Feng et al. 2016)."""
    cosmology = jax_cosmo.Planck15(Omega_c=OMEGA_M - 0.045, Omega_b=0.045, h=0.7)
    a = jnp.linspace(start, 1, 2 * steps + 1)
    hubble = jnp.sqrt(jax_cosmo.background.Esqr(cosmology, a))
    growth, momentum = growth_factor(cosmology, a), Gf(cosmology, a)
    kick = 1.5 * OMEGA_M / (a**2 * hubble * dGfa(cosmology, a))
    drift = (growth[2::2] - growth[:-2:2]) / momentum[1::2]
    first = (momentum[1::2] - momentum[:-2:2]) * kick[:-2:2]
    return np.stack([first, drift, (momentum[2::2] - momentum[1::2]) * kick[2::2]], -1)


def spectrum(positions: Any, side: int, box: float, shells: int) -> list[float]:
    """In psistream's shells, from cloud-in-cell on a mesh of this `side`, with its window divided out."""
    density = np.asarray(cic_paint(jnp.zeros((side,) * 3), positions), float)
    k = np.meshgrid(*[np.fft.fftfreq(side, 1 / side)] * 3, indexing="ij", sparse=True)
    window = np.sinc(k[0] / side) * np.sinc(k[1] / side) * np.sinc(k[2] / side)
    power = box**3 * np.abs(np.fft.fftn(density / density.mean(), norm="forward")) ** 2 / window**4
    shell = np.rint(np.sqrt(sum(axis**2 for axis in k))).astype(int).ravel()
    return list((np.bincount(shell, power.ravel()) / np.bincount(shell))[1 : shells + 1])


def main(file: str, box: float, start: float, mesh_factor: int, steps: int, compensated: bool) -> None:
    particles = np.load(file)
    side = len(particles["displacement"])
    mesh = (mesh_factor * side,) * 3
    cell = box / mesh[0]
    # The lattice is put at the centres of the cells, where cloud-in-cell is smooth.
    nodes = np.moveaxis(np.indices((side,) * 3), 0, -1) * mesh_factor + 0.5
    positions = jnp.asarray(nodes + particles["displacement"] / cell, jnp.float32)
    momenta = jnp.asarray(start * particles["velocity"] / (100 * cell), jnp.float32)
    factors = step_factors(start, steps)

    def force(positions: Any) -> Any:
        """JaxPM's `pm_forces`, on any mesh."""
        modes = fft3d(cic_paint(jnp.zeros(mesh), positions)) * mesh_factor**3
        k = fftk(modes)
        potential = modes * invlaplace_kernel(k) * (cic_compensation(k) ** 2 if compensated else 1)
        return jnp.stack([cic_read(ifft3d(-gradient_kernel(k, axis) * potential), positions) for axis in range(3)], -1)

    def step(state: tuple[Any, Any, Any], factors: Any) -> tuple[tuple[Any, Any, Any], None]:
        positions, momenta, forces = state
        momenta = momenta + factors[0] * forces
        positions = positions + factors[1] * momenta
        forces = force(positions)
        return (positions, momenta + factors[2] * forces, forces), None

    def evolve(positions: Any, momenta: Any) -> Any:
        return jax.lax.scan(step, (positions, momenta, force(positions)), factors)[0][0]

    compiled = jax.jit(evolve).lower(positions, momenta).compile()
    began = time.perf_counter()
    positions = compiled(positions, momenta).block_until_ready()
    seconds = time.perf_counter() - began
    print(
        json.dumps({"seconds": seconds, "power": spectrum(positions * 2 / mesh_factor, 2 * side, box, side // 2 - 1)})
    )


if __name__ == "__main__":
    file, box, start, mesh_factor, steps, compensated = sys.argv[1:]
    main(file, float(box), float(start), int(mesh_factor), int(steps), compensated == "1")
