//! The numbers beside the arrays of an `.npz`: its scale factor, box, cosmology and seed.

use std::fmt::Display;
use std::path::Path;

use itertools::Itertools;

use super::numpy;
use super::numpy::Scalar;
use crate::cosmology::Cosmology;
use crate::error::{Error, Result, check_range};
use crate::solver::SimulationSettings;

const NAMES: [&str; 8] = ["a", "box_mpc_h", "omega_m", "omega_b", "h", "axion_mass_ev", "n_s", "sigma8"];

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Labels {
    values: Vec<(&'static str, f64)>,
    /// It decides the split, so it follows a universe through every export and import.
    pub seed: Option<u64>,
    /// Whether the grid had failed before this snapshot was taken.
    pub is_unresolved: bool,
}

/// Allows for a value that was typed with a few digits, or stored in single precision.
fn differs(a: f64, b: f64) -> bool {
    (a - b).abs() > 1e-4 * a.abs().max(b.abs())
}

impl Labels {
    /// With the seed of `other`, and what it says of resolution.
    pub(crate) fn inheriting(self, other: &Self) -> Self {
        Self { values: self.values, ..*other }
    }

    pub(crate) fn of(a: f64, box_size: f64, cosmology: &Cosmology) -> Self {
        let Cosmology { omega_m, omega_b, h, axion_mass_ev, n_s, sigma8 } = *cosmology;
        let values = [a, box_size, omega_m, omega_b, h, axion_mass_ev, n_s].into_iter().chain(sigma8);
        Self { values: NAMES.into_iter().zip(values).collect(), ..Self::default() }
    }

    /// Those that the file has.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let mut labels = Self::default();
        for (name, scalar) in numpy::read_scalars(path, &[&NAMES[..], &["redshift", "seed", "resolved"]].concat())? {
            match (name, scalar) {
                ("redshift", _) => labels.add("a", 1.0 / (1.0 + scalar.real()), path.display())?,
                ("resolved", _) => labels.is_unresolved = scalar.real() == 0.0,
                ("seed", Scalar::Whole(seed)) => labels.seed = Some(seed),
                ("seed", Scalar::Real(seed)) if seed == seed as u64 as f64 => labels.seed = Some(seed as u64),
                ("seed", Scalar::Real(seed)) => {
                    let problem = format!("`seed` in {} is {seed}", path.display());
                    return Err(Error::input(problem, "save it as a whole number, 0 or more"));
                }
                _ => labels.values.push((name, scalar.real())),
            }
        }
        Ok(labels)
    }

    /// The same, unless they contradict how the file would be used. What only shaped its spectrum is the file's
    /// own where the settings leave it out, and so is the seed.
    pub(crate) fn read_agreeing(
        path: &Path,
        a: f64,
        box_size: f64,
        cosmology: &Cosmology,
        seed: Option<u64>,
    ) -> Result<Self> {
        let mut labels = Self::read(path)?;
        let defaults = Self::of(a, box_size, &Cosmology::default());
        for (name, value) in Self::of(a, box_size, cosmology).values {
            let is_left_out = ["omega_b", "n_s"].contains(&name) && defaults.get(name) == Some(value);
            if !(is_left_out && labels.get(name).is_some()) {
                labels.add(name, value, path.display())?;
            }
        }
        if let Some((own, given)) = labels.seed.zip(seed).filter(|(own, given)| own != given) {
            let problem =
                format!("{} says that its seed is {own}, but it would be used as seed {given}", path.display());
            return Err(Error::input(
                problem,
                "give no seed in the settings; the file's own keeps it in its part of the split",
            ));
        }
        Ok(Self { seed: labels.seed.or(seed), ..labels })
    }

    /// `cosmology`, with the baryons and the slope that these labels give.
    pub(crate) fn shaping(&self, cosmology: Cosmology) -> Cosmology {
        let omega_b = self.get("omega_b").unwrap_or(cosmology.omega_b);
        Cosmology { omega_b, n_s: self.get("n_s").unwrap_or(cosmology.n_s), ..cosmology }
    }

    pub(crate) fn scalars(&self) -> Vec<(&'static str, Scalar)> {
        let mut scalars = self.values.iter().map(|&(name, value)| (name, Scalar::Real(value))).collect_vec();
        scalars.extend(self.seed.map(|seed| ("seed", Scalar::Whole(seed))));
        scalars.extend(self.is_unresolved.then_some(("resolved", Scalar::Whole(0))));
        scalars
    }

    pub(crate) fn values(&self) -> &[(&'static str, f64)] {
        &self.values
    }

    pub(crate) fn of_run(self, seed: u64, is_resolved: bool) -> Self {
        Self { seed: Some(seed), is_unresolved: !is_resolved, ..self }
    }

    pub(crate) fn without(mut self, name: &str) -> Self {
        self.values.retain(|(own, _)| *own != name);
        self
    }

    pub(crate) fn get(&self, name: &str) -> Option<f64> {
        self.values.iter().find(|(own, _)| *own == name).map(|&(_, value)| value)
    }

    /// Refuses a value that contradicts the file's own.
    pub(crate) fn add(&mut self, name: &str, value: f64, origin: impl Display) -> Result<()> {
        let Some(name) = NAMES.into_iter().find(|known| *known == name) else {
            return Err(Error::input(
                format!("there is no label {name:?}"),
                format!("use one of {}", NAMES.join(", ")),
            ));
        };
        match self.get(name) {
            Some(found) if differs(found, value) => {
                let problem = format!("{origin} says that its {name} is {found:?}, but it would be used at {value:?}");
                let hint = if name == "a" { ", where a = 1/(1 + redshift)" } else { "; or save the array without it" };
                Err(Error::input(problem, format!("make the settings agree with the file{hint}")))
            }
            Some(_) => Ok(()),
            None => {
                self.values.push((name, value));
                Ok(())
            }
        }
    }

    /// Takes each missing label that all the closest `candidates` agree on.
    pub(crate) fn fill_from(&mut self, candidates: Vec<Self>) {
        let conflicts = |other: &&Self| {
            self.values.iter().filter(|&&(name, own)| other.get(name).is_some_and(|value| differs(own, value))).count()
        };
        let closest = candidates.iter().min_set_by_key(conflicts);
        for name in NAMES {
            if let (None, Ok(Some(value))) =
                (self.get(name), closest.iter().map(|other| other.get(name)).all_equal_value())
            {
                self.values.push((name, value));
            }
        }
    }

    /// The scale factor, the box and the cosmology. Labels that only shape the spectrum may be missing.
    pub(crate) fn resolve(&self, origin: impl Display) -> Result<(f64, f64, Cosmology)> {
        let needed = ["a", "box_mpc_h", "omega_m", "h", "axion_mass_ev"];
        let missing = needed.into_iter().filter(|name| self.get(name).is_none()).collect_vec();
        if !missing.is_empty() {
            let flags = missing
                .iter()
                .map(|&name| if name == "a" { "--a VALUE".into() } else { format!("--set {name}=VALUE") });
            let problem = format!("{origin} does not give its {}", missing.join(", "));
            return Err(Error::input(problem, format!("save that in the file, or add {}", flags.format(" "))));
        }
        let [a, box_size, omega_m, h, axion_mass_ev] = needed.map(|name| self.get(name).unwrap_or_default());
        let omega_b = self.get("omega_b").unwrap_or(0.0);
        let n_s = self.get("n_s").unwrap_or(Cosmology::default().n_s);
        let cosmology = Cosmology { omega_m, omega_b, h, axion_mass_ev, n_s, sigma8: self.get("sigma8") };
        check_range("a", a, 1e-5..=1.0, "give the scale factor a = 1/(1 + z)")?;
        check_range("box_mpc_h", box_size, SimulationSettings::BOX_SIZES, "give the side in Mpc/h, such as 1.0")?;
        cosmology.validate().map(|()| (a, box_size, cosmology))
    }
}
