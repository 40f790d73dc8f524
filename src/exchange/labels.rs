//! Reads and checks the labels of an `.npz`: the scalars that give its scale factor, box, cosmology and seed.

use std::fmt::Display;
use std::path::Path;

use itertools::Itertools;

use super::numpy;
use super::numpy::Scalar;
use crate::cosmology::Cosmology;
use crate::error::{Error, Result, check_range};
use crate::solver::SimulationSettings;

/// The labels of a part of the box: its corner, and its side.
const REGION_NAMES: [&str; 4] = ["corner_x", "corner_y", "corner_z", "size_mpc_h"];
const NAMES: [&str; 8] = ["a", "box_mpc_h", "omega_m", "omega_b", "h", "axion_mass_ev", "n_s", "sigma8"];

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Labels {
    values: Vec<(&'static str, f64)>,
    /// The seed decides the train/test split, so it stays with a realization through every export and import.
    pub seed: Option<u64>,
    /// Whether the run had become unresolved before this snapshot was taken.
    pub is_unresolved: bool,
    /// Whether a model made the snapshot.
    pub is_predicted: bool,
    /// The corner and the side of the part of the box that the arrays cover, unless they cover all of it.
    pub region: Option<([f64; 3], f64)>,
}

/// Whether two values differ by more than typing a few digits, or storing in single precision, would explain.
fn differs(a: f64, b: f64) -> bool {
    (a - b).abs() > 1e-4 * a.abs().max(b.abs())
}

fn not_periodic(origin: impl Display) -> Error {
    Error::input(
        format!("{origin} holds only a part of its box, or a shifted one"),
        "export a whole box: one that is no zoom, without `--corner` and `--size`",
    )
}

impl Labels {
    /// Returns these labels for a prediction from an input with the labels `input`, whose seed and resolution it keeps.
    pub(crate) fn predicted_from(self, input: &Self) -> Self {
        Self { values: self.values, is_predicted: true, ..*input }
    }

    pub(crate) fn of(a: f64, box_size: f64, cosmology: &Cosmology) -> Self {
        let Cosmology { omega_m, omega_b, h, axion_mass_ev, n_s, sigma8 } = *cosmology;
        let values = [a, box_size, omega_m, omega_b, h, axion_mass_ev, n_s].into_iter().chain(sigma8);
        Self { values: NAMES.into_iter().zip(values).collect(), ..Self::default() }
    }

    /// Reads the labels that the file has. A `redshift` is converted to `a`.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let mut labels = Self::default();
        for (name, scalar) in numpy::read_scalars(
            path,
            &[&NAMES[..], &["redshift", "seed", "resolved", "predicted", REGION_NAMES[3]]].concat(),
        )? {
            match (name, scalar) {
                ("redshift", _) => labels.add("a", 1.0 / (1.0 + scalar.real()), path.display())?,
                ("resolved", _) => labels.is_unresolved = scalar.real() == 0.0,
                ("predicted", _) => labels.is_predicted = scalar.real() != 0.0,
                ("seed", Scalar::Integer(seed)) => labels.seed = Some(seed),
                ("seed", Scalar::Real(seed)) if seed == seed as u64 as f64 => labels.seed = Some(seed as u64),
                ("seed", Scalar::Real(seed)) => {
                    let problem = format!("`seed` in {} is {seed}", path.display());
                    return Err(Error::input(problem, "save it as a whole number, 0 or more"));
                }
                ("size_mpc_h", _) => return Err(not_periodic(path.display())),
                _ => labels.values.push((name, scalar.real())),
            }
        }
        Ok(labels)
    }

    /// Reads the file's labels, refuses any that contradict the given values, and adds those that it lacks. `omega_b`
    /// and `n_s` only shaped the spectrum, so the file's values hold where the settings leave them at their defaults.
    /// The file's seed holds if none is given.
    pub(crate) fn read_checked(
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
        if let Some((in_file, given)) = labels.seed.zip(seed).filter(|(in_file, given)| in_file != given) {
            let problem =
                format!("{} says that its seed is {in_file}, but it would be used as seed {given}", path.display());
            return Err(Error::input(
                problem,
                "give no seed in the settings; the file's own keeps it in its part of the split",
            ));
        }
        Ok(Self { seed: labels.seed.or(seed), ..labels })
    }

    /// Returns `cosmology` with the `omega_b` and `n_s` of these labels, where they have them.
    pub(crate) fn apply_to_cosmology(&self, cosmology: Cosmology) -> Cosmology {
        let omega_b = self.get("omega_b").unwrap_or(cosmology.omega_b);
        Cosmology { omega_b, n_s: self.get("n_s").unwrap_or(cosmology.n_s), ..cosmology }
    }

    pub(crate) fn scalars(&self) -> Vec<(&'static str, Scalar)> {
        let mut scalars = self.values.iter().map(|&(name, value)| (name, Scalar::Real(value))).collect_vec();
        scalars.extend(self.seed.map(|seed| ("seed", Scalar::Integer(seed))));
        scalars.extend(self.is_unresolved.then_some(("resolved", Scalar::Integer(0))));
        scalars.extend(self.is_predicted.then_some(("predicted", Scalar::Integer(1))));
        if let Some(([x, y, z], size)) = self.region {
            scalars.extend(REGION_NAMES.into_iter().zip([x, y, z, size].map(Scalar::Real)));
        }
        scalars
    }

    pub(crate) fn values(&self) -> &[(&'static str, f64)] {
        &self.values
    }

    pub(crate) fn of_run(self, seed: u64, is_resolved: bool) -> Self {
        Self { seed: Some(seed), is_unresolved: !is_resolved, ..self }
    }

    pub(crate) fn without(mut self, name: &str) -> Self {
        self.values.retain(|(label, _)| *label != name);
        self
    }

    pub(crate) fn get(&self, name: &str) -> Option<f64> {
        self.values.iter().find(|(label, _)| *label == name).map(|&(_, value)| value)
    }

    /// Adds a label, and refuses a value that contradicts the one that the file has.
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

    /// Fills in each missing label on which the closest `candidates` all agree. The closest are those that conflict
    /// with the fewest labels here.
    pub(crate) fn fill_from(&mut self, candidates: Vec<Self>) {
        let conflicts = |other: &&Self| {
            self.values
                .iter()
                .filter(|&&(name, known)| other.get(name).is_some_and(|value| differs(known, value)))
                .count()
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

    /// Returns the validated scale factor, box size and cosmology. Labels that only shape the spectrum may be
    /// missing.
    pub(crate) fn resolve(&self, origin: impl Display) -> Result<(f64, f64, Cosmology)> {
        if self.region.is_some() {
            return Err(not_periodic(origin));
        }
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
