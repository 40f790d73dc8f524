//! The numbers beside the arrays of an `.npz`: its scale factor, box and cosmology.

use std::path::Path;

use itertools::Itertools;

use crate::cosmology::Cosmology;
use crate::error::{Error, Result, check_range};
use crate::solver::Simulation;
use crate::store::numpy;

const NAMES: [&str; 8] = ["a", "box_mpc_h", "omega_m", "omega_b", "h", "axion_mass_ev", "n_s", "sigma8"];

pub struct Labels(pub Vec<(&'static str, f64)>);

fn differs(a: f64, b: f64) -> bool {
    (a - b).abs() > 1e-4 * a.abs().max(b.abs())
}

impl Labels {
    pub fn of(a: f64, box_size: f64, cosmology: &Cosmology) -> Self {
        let Cosmology { omega_m, omega_b, h, axion_mass_ev, n_s, sigma8 } = *cosmology;
        Self(
            NAMES
                .into_iter()
                .zip([a, box_size, omega_m, omega_b, h, axion_mass_ev, n_s].into_iter().chain(sigma8))
                .collect(),
        )
    }

    /// Those that the file has.
    pub fn read(path: &Path) -> Result<Self> {
        numpy::read_scalars(path, &NAMES).map(Self)
    }

    pub fn without(mut self, name: &str) -> Self {
        self.0.retain(|(own, _)| *own != name);
        self
    }

    fn get(&self, name: &str) -> Option<f64> {
        self.0.iter().find(|(own, _)| *own == name).map(|&(_, value)| value)
    }

    /// Refuses a value that contradicts the file's own.
    pub fn add(&mut self, name: &str, value: f64, path: &Path) -> Result<()> {
        let Some(name) = NAMES.into_iter().find(|known| *known == name) else {
            return Err(Error::input(
                format!("there is no label {name:?}"),
                format!("use one of {}", NAMES.join(", ")),
            ));
        };
        match self.get(name) {
            Some(found) if differs(found, value) => {
                let problem =
                    format!("{} says that its {name} is {found}, but it would be used at {value}", path.display());
                Err(Error::input(problem, "make the settings agree with the file, where a = 1/(1 + redshift)"))
            }
            Some(_) => Ok(()),
            None => {
                self.0.push((name, value));
                Ok(())
            }
        }
    }

    /// Takes each missing label that all the closest `candidates` agree on.
    pub fn complete(&mut self, candidates: Vec<Self>) {
        let conflicts = |other: &&Self| {
            self.0.iter().filter(|&&(name, own)| other.get(name).is_some_and(|value| differs(own, value))).count()
        };
        let closest = candidates.iter().min_set_by_key(conflicts);
        for name in NAMES {
            if let (None, Ok(Some(value))) =
                (self.get(name), closest.iter().map(|other| other.get(name)).all_equal_value())
            {
                self.0.push((name, value));
            }
        }
    }

    /// The scale factor, the box and the cosmology. Labels that only shape the spectrum may be missing.
    pub fn resolve(&self, path: &Path) -> Result<(f64, f64, Cosmology)> {
        let needed = ["a", "box_mpc_h", "omega_m", "h", "axion_mass_ev"];
        let missing = needed.into_iter().filter(|name| self.get(name).is_none()).collect_vec();
        if !missing.is_empty() {
            let flags = missing
                .iter()
                .map(|&name| if name == "a" { "--a VALUE".into() } else { format!("--set {name}=VALUE") });
            let problem = format!("{} does not give its {}", path.display(), missing.join(", "));
            return Err(Error::input(problem, format!("save that in the file, or add {}", flags.format(" "))));
        }
        let [a, box_size, omega_m, h, axion_mass_ev] = needed.map(|name| self.get(name).unwrap_or_default());
        let (omega_b, n_s) = (self.get("omega_b").unwrap_or(0.0), self.get("n_s").unwrap_or(Cosmology::default().n_s));
        let cosmology = Cosmology { omega_m, omega_b, h, axion_mass_ev, n_s, sigma8: self.get("sigma8") };
        check_range("a", a, 1e-5..=1.0, "give the scale factor a = 1/(1 + z)")?;
        check_range("box_mpc_h", box_size, Simulation::BOX_SIZES, "give the side in Mpc/h, such as 1.0")?;
        cosmology.validate().map(|()| (a, box_size, cosmology))
    }

    /// Refuses a file that gives another scale factor or box than it would be used with.
    pub fn check(path: &Path, a: f64, box_size: f64) -> Result<()> {
        let mut labels = Self::read(path)?;
        labels.add("a", a, path).and_then(|()| labels.add("box_mpc_h", box_size, path))
    }
}
