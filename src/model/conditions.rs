//! The sampled settings that a network takes as inputs.

use serde::{Deserialize, Serialize};

use super::settings::Task;
use crate::cosmology::Cosmology;
use crate::error::{Error, Result};
use crate::field::Grid;
use crate::simulation::{Case, Parameter, Ranges};

/// Each of these settings is one more input of a network, which runs from −1 to 1 over its range.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Conditions {
    ranges: Ranges,
    /// The side of the whole grid. A sample may be a sub-cube, so the box is told by the size of a cell.
    side: usize,
}

impl Conditions {
    /// The conditions of a network that learns `task` from runs of `case`.
    ///
    /// Evolution is told the starting redshift in any case. Refine is for any box, and so takes the mass only as the
    /// cells in a Jeans length.
    pub(crate) fn new(task: Task, case: &Case) -> Self {
        let Some(design) = case.design.as_ref().filter(|_| task != Task::Refine) else { return Self::default() };
        let mut ranges = design.ranges.clone();
        ranges.remove(&Parameter::Redshift);
        Self { ranges, side: case.grid().side }
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &'static str> {
        self.ranges.keys().map(|parameter| parameter.name())
    }

    pub(crate) fn len(&self) -> usize {
        self.ranges.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// Refuses a `cosmology` that lacks a value which the network takes.
    pub(crate) fn check(&self, cosmology: &Cosmology) -> Result<()> {
        if self.ranges.contains_key(&Parameter::Sigma8) && cosmology.sigma8.is_none() {
            let fix = "save `sigma8` in the file, or add --set sigma8=VALUE";
            return Err(Error::input("the model takes σ8 as an input, and that of this one is not known", fix));
        }
        Ok(())
    }

    /// The inputs for a prediction on `grid`, in a `cosmology` that has passed [`Self::check`].
    pub(crate) fn encode(&self, grid: Grid, cosmology: &Cosmology) -> Vec<f32> {
        let value = |parameter: Parameter| parameter.value(cosmology, grid.spacing() * self.side as f64);
        let shares =
            self.ranges.iter().map(|(&parameter, range)| range.share(value(parameter).expect("it was checked")));
        shares.map(|share| (2.0 * share - 1.0) as f32).collect()
    }
}
