//! The design of a `[sample]` table, which gives each seed its own values of some settings.

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::cosmology::Cosmology;

/// A setting that can be sampled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Parameter {
    AxionMassEv,
    Sigma8,
    OmegaM,
    H,
    NS,
    OmegaB,
    BoxMpcH,
    Redshift,
}

impl Parameter {
    pub(crate) const ALL: [Self; 8] =
        [Self::AxionMassEv, Self::Sigma8, Self::OmegaM, Self::H, Self::NS, Self::OmegaB, Self::BoxMpcH, Self::Redshift];

    /// Its dotted key in a pipeline file.
    pub(crate) fn key(self) -> &'static str {
        match self {
            Self::AxionMassEv => "cosmology.axion_mass_ev",
            Self::Sigma8 => "cosmology.sigma8",
            Self::OmegaM => "cosmology.omega_m",
            Self::H => "cosmology.h",
            Self::NS => "cosmology.n_s",
            Self::OmegaB => "cosmology.omega_b",
            Self::BoxMpcH => "simulation.box_mpc_h",
            Self::Redshift => "initial.redshift",
        }
    }

    /// Its key without the table.
    pub(crate) fn name(self) -> &'static str {
        self.key().rsplit('.').next().unwrap_or_default()
    }

    /// Its value in a box of this size. It is `None` for a σ8 that is not known, and for the starting redshift.
    pub(crate) fn value(self, cosmology: &Cosmology, box_size: f64) -> Option<f64> {
        match self {
            Self::AxionMassEv => Some(cosmology.axion_mass_ev),
            Self::Sigma8 => cosmology.sigma8,
            Self::OmegaM => Some(cosmology.omega_m),
            Self::H => Some(cosmology.h),
            Self::NS => Some(cosmology.n_s),
            Self::OmegaB => Some(cosmology.omega_b),
            Self::BoxMpcH => Some(box_size),
            Self::Redshift => None,
        }
    }
}

/// Rounds a setting's value to as many digits as can be typed, so that it names the same universe in another pipeline.
pub(crate) fn to_eight_digits(value: f64) -> f64 {
    format!("{value:.7e}").parse().expect("it is a number")
}

/// A value for each of some parameters.
pub(crate) type Point = Vec<(Parameter, f64)>;
pub(crate) type Ranges = BTreeMap<Parameter, Range>;

/// The values that a setting is drawn from.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "SampleRange")]
pub(crate) struct Range {
    pub from: f64,
    pub to: f64,
    /// Whether the values are even in themselves or in their logarithm, as in `scale = "log"`.
    #[serde(default)]
    pub scale: Scale,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Scale {
    #[default]
    Linear,
    Log,
}

impl Range {
    /// The value that lies this `share` of the way through the range.
    pub(crate) fn at(self, share: f64) -> f64 {
        match self.scale {
            Scale::Linear => self.from + share * (self.to - self.from),
            Scale::Log => self.from * libm::pow(self.to / self.from, share),
        }
    }

    /// The inverse of [`Self::at`]. A range of one value has it in its middle.
    pub(crate) fn share(self, value: f64) -> f64 {
        match self.scale {
            _ if self.from == self.to => 0.5,
            Scale::Linear => (value - self.from) / (self.to - self.from),
            Scale::Log => libm::log(value / self.from) / libm::log(self.to / self.from),
        }
    }
}

/// Every combination of the ends of `ranges`. With no ranges, that is one empty point.
pub(crate) fn corners(ranges: &Ranges) -> impl Iterator<Item = Point> + use<> {
    let ends = |(&parameter, range): (&Parameter, &Range)| [(parameter, range.from), (parameter, range.to)];
    ranges.iter().map(ends).collect_vec().into_iter().multi_cartesian_product()
}

/// The steps α of a Kronecker sequence, xₙ = nα mod 1, in units of 2⁻⁶⁴: the fractional parts of the square roots of
/// 851, 826, 134, 593, 947, 611, 719 and 379.
///
/// The [split key](super::split_key) is such a sequence too, with the golden ratio as its step. Each root is the one of
/// those under 1,000 that gives the least discrepancy together with that key and the roots before it, over 12 to 4,096
/// seeds. So each part of the split covers the ranges evenly by itself.
const STEPS: [u64; Parameter::ALL.len()] = [
    0x2c01_eb6e_9763_a933,
    0xbd7e_c720_df44_ef23,
    0x936a_0c19_505e_ff89,
    0x5a01_e395_284b_a36b,
    0xc5fb_4171_d2db_eae5,
    0xb7e9_fe05_1728_601b,
    0xd06d_cbcd_7118_bb47,
    0x77c9_c211_4e14_fd93,
];

/// The `seed`-th member of the Kronecker sequence with this `step`, in [0, 1).
pub(super) fn kronecker(seed: u64, step: u64) -> f64 {
    (seed.wrapping_add(1).wrapping_mul(step) >> 11) as f64 / (1u64 << 53) as f64
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Design {
    /// For listed points, these are their least and greatest values.
    pub ranges: Ranges,
    /// Each seed's values, in the order of `ranges`, if the user has listed them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub points: Option<BTreeMap<u64, Vec<f64>>>,
}

impl Design {
    /// The design of a list of `points`, each with a value for each of the sorted `parameters`.
    pub(crate) fn of_points(parameters: &[Parameter], points: BTreeMap<u64, Vec<f64>>) -> Self {
        let range = |(index, &parameter): (usize, &Parameter)| {
            let (from, to) = points.values().map(|values| values[index]).minmax().into_option().unwrap_or_default();
            let scale = if from > 0.0 && to > 3.0 * from { Scale::Log } else { Scale::Linear };
            (parameter, Range { from, to, scale })
        };
        Self { ranges: parameters.iter().enumerate().map(range).collect(), points: Some(points) }
    }

    pub(crate) fn has_point(&self, seed: u64) -> bool {
        self.points.as_ref().is_none_or(|points| points.get(&seed).is_some_and(|row| row.len() == self.ranges.len()))
    }

    /// The values of a seed that [has them](Self::has_point).
    pub(crate) fn point(&self, seed: u64) -> Point {
        if let Some(points) = &self.points {
            return self.ranges.keys().copied().zip(points[&seed].iter().copied()).collect();
        }
        let draw = |((&parameter, range), step): ((&Parameter, &Range), u64)| {
            (parameter, to_eight_digits(range.at(kronecker(seed, step))).clamp(range.from, range.to))
        };
        self.ranges.iter().zip(STEPS).map(draw).collect()
    }

    /// This design with the `other`'s points added. Where both list a seed, the other's point holds.
    pub(crate) fn with_points_of(self: &Arc<Self>, other: &Self) -> Arc<Self> {
        let Some((own, added)) = self.points.as_ref().zip(other.points.as_ref()) else { return self.clone() };
        let points = own.iter().chain(added).map(|(&seed, values)| (seed, values.clone())).collect();
        Self::of_points(&self.ranges.keys().copied().collect_vec(), points).into()
    }
}

/// Stores a design that many runs share as if each owned it.
pub(super) mod shared {
    use super::*;

    pub(crate) fn serialize<S: Serializer>(design: &Option<Arc<Design>>, serializer: S) -> Result<S::Ok, S::Error> {
        design.as_deref().serialize(serializer)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Arc<Design>>, D::Error> {
        Ok(Option::<Design>::deserialize(deserializer)?.map(Arc::new))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simulation::split_key;

    #[test]
    fn each_part_of_the_split_covers_each_range_evenly() {
        let unit = Range { from: 0.0, to: 1.0, scale: Scale::Linear };
        let design = Design { ranges: Parameter::ALL.map(|parameter| (parameter, unit)).into(), points: None };
        for (first, part) in itertools::iproduct!([0, 12_345, 1 << 40], [0.0..0.2, 0.2..0.3, 0.3..1.0]) {
            let seeds = (first..first + 4000).filter(|&seed| part.contains(&split_key(seed)));
            let points = seeds.map(|seed| design.point(seed)).collect_vec();
            for axis in 0..STEPS.len() {
                let values = points.iter().map(|point| point[axis].1).sorted_by(f64::total_cmp);
                let gaps = values.enumerate().map(|(rank, value)| (value - rank as f64 / points.len() as f64).abs());
                // Independent draws would give 0.87, on average.
                let distance = gaps.fold(0.0, f64::max) * (points.len() as f64).sqrt();
                assert!(distance < 0.6, "{first} {part:?} {axis}: {distance}");
            }
        }
    }
}
