//! The settings in a pipeline file's `[simulation]` table, and their validation.

use std::collections::HashSet;
use std::marker::PhantomData;

use schemars::JsonSchema;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::SolverKind;
use crate::error::{Error, Result, check_range};
use crate::field::{Grid, Precision};

/// The largest `simulation.grid`.
pub const MAX_GRID: usize = 4096;
const MAX_SEEDS: usize = 1_000_000;
const MAX_SNAPSHOTS: usize = 100_000;

/// The box, the runs to make in it, and when to take their snapshots.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SimulationSettings {
    /// "wave"; "carrier", for large boxes before collapse; or with no wave effects, `solver = "particle-mesh"`.
    #[serde(default)]
    pub solver: SolverKind,
    /// The side of the periodic box in comoving Mpc/h, as in `box_mpc_h = 1.0`.
    pub box_mpc_h: f64,
    /// Nodes on a side of each snapshot, and the most that the solver uses, as in `grid = 128`.
    pub grid: usize,
    /// One run for each, as in `seeds = [3, 7]` or `seeds = { from = 0, count = 16 }`; or as many as training asks
    /// for, with `seeds = { from = 0 }`.
    pub seeds: Option<ListOr<u64, SeedRange>>,
    /// When to take snapshots, as in `scale_factors = [0.05, 0.1]` or
    /// `scale_factors = { from = 0.08, to = 0.1, count = 5 }`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scale_factors: Option<ListOr<f64, Span>>,
    /// In place of `scale_factors`, as in `redshifts = [20, 15, 10]` or `{ from = 20, to = 10, count = 3 }`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub redshifts: Option<ListOr<f64, Span>>,
    /// The floating-point type of the solver and the snapshots, as in `precision = "f64"`.
    #[serde(default)]
    pub precision: Precision,
    /// Divides every step and tightens the growing grid, for convergence studies, as in `accuracy = 4`.
    #[serde(default = "one")]
    pub accuracy: f64,
    /// Whether to start on a small grid and grow it as the field needs, as in `grow_grid = false`.
    #[serde(default = "yes")]
    pub grow_grid: bool,
    /// For comparisons: this many even steps on the full grid, to one snapshot, as in `steps = 40`.
    pub steps: Option<u64>,
    /// Whether a run goes on after its grid stops resolving it, as in `allow_unresolved = true`.
    #[serde(default)]
    pub allow_unresolved: bool,
}

fn one() -> f64 {
    1.0
}

fn yes() -> bool {
    true
}

/// Consecutive seeds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SeedRange {
    pub from: u64,
    /// Left out, they are as many as `[train]` asks for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<usize>,
}

/// Evenly spaced values, both ends included.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Span {
    pub from: f64,
    pub to: f64,
    pub count: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
pub(crate) enum ListOr<T, R> {
    List(Vec<T>),
    Range(R),
}

// A derived untagged enum would hide which key of a range is wrong.
impl<'de, T: Deserialize<'de>, R: Deserialize<'de>> Deserialize<'de> for ListOr<T, R> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either<T, R>(PhantomData<(T, R)>);
        impl<'de, T: Deserialize<'de>, R: Deserialize<'de>> Visitor<'de> for Either<T, R> {
            type Value = ListOr<T, R>;
            fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                formatter.write_str("a list or a range")
            }
            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(list)).map(ListOr::List)
            }
            fn visit_map<A: MapAccess<'de>>(self, range: A) -> Result<Self::Value, A::Error> {
                R::deserialize(MapAccessDeserializer::new(range)).map(ListOr::Range)
            }
        }
        deserializer.deserialize_any(Either(PhantomData))
    }
}

impl SimulationSettings {
    pub(crate) const BOX_SIZES: std::ops::RangeInclusive<f64> = 1e-4..=1e4;

    /// Makes settings with everything else at its default.
    pub(crate) fn new(box_mpc_h: f64, grid: usize, scale_factors: Vec<f64>) -> Self {
        Self {
            solver: SolverKind::default(),
            box_mpc_h,
            grid,
            seeds: None,
            scale_factors: Some(ListOr::List(scale_factors)),
            redshifts: None,
            precision: Precision::default(),
            accuracy: one(),
            grow_grid: yes(),
            steps: None,
            allow_unresolved: false,
        }
    }

    /// Checks every setting. `start` is the scale factor of the initial conditions.
    pub(crate) fn validate(&self, start: f64) -> Result<()> {
        check_range("simulation.box_mpc_h", self.box_mpc_h, Self::BOX_SIZES, "give the side in Mpc/h, such as 1.0")?;
        let fix = "give the nodes on one side, such as 128; a large box needs far fewer with `solver = \"carrier\"`";
        check_range("simulation.grid", self.grid, 4..=MAX_GRID, fix)?;
        Grid::check_side("simulation.grid", self.grid)?;
        check_range("simulation.accuracy", self.accuracy, 1.0..=64.0, "1 is the default, and 4 a converged run")?;
        self.seeds()?;
        let snapshots = self.scale_factors(start)?;
        if let Some(steps) = self.steps {
            check_range("simulation.steps", steps, 1..=100_000_000, "leave it out to let the solver choose")?;
            if snapshots.iter().filter(|&&a| a > start).count() != 1 {
                let problem = "a fixed number of steps leads to exactly one snapshot after the start";
                return Err(Error::setting("simulation.steps", problem, "give one scale factor, or leave `steps` out"));
            }
        }
        Ok(())
    }

    pub(crate) fn full_grid(&self) -> Grid {
        Grid::new(self.grid, self.box_mpc_h)
    }

    /// The peak bytes that a run holds on a GPU: ψ, V̂ and a snapshot's copy of ψ, or ψ on two grids while the grid
    /// grows.
    pub(crate) fn gpu_bytes(&self) -> f64 {
        (7 * self.precision.bytes()) as f64 * (self.grid as f64).powi(3)
    }

    /// The first seed, if the seeds have no end.
    pub(crate) fn endless_from(&self) -> Option<u64> {
        match self.seeds {
            Some(ListOr::Range(SeedRange { from, count: None })) => Some(from),
            _ => None,
        }
    }

    /// The seeds as a checked list, which is empty if none are given. Of endless seeds it has only the first.
    pub(crate) fn seeds(&self) -> Result<Vec<u64>> {
        const KEY: &str = "simulation.seeds";
        let fix = "give at least one seed, and divide a larger ensemble between pipelines";
        match &self.seeds {
            None => Ok(Vec::new()),
            Some(ListOr::Range(SeedRange { from, count })) => {
                let count = count.unwrap_or(1);
                check_range("simulation.seeds.count", count, 1..=MAX_SEEDS, fix)?;
                check_range("simulation.seeds.from", *from, 0..=1 << 62, "start from a smaller seed")?;
                Ok((*from..).take(count).collect())
            }
            Some(ListOr::List(seeds)) => {
                check_range(KEY, seeds.len(), 1..=MAX_SEEDS, fix)?;
                let mut listed = HashSet::new();
                match seeds.iter().find(|&seed| !listed.insert(seed)) {
                    Some(seed) => {
                        Err(Error::setting(KEY, format!("seed {seed} is listed twice"), "list each seed once"))
                    }
                    None => Ok(seeds.clone()),
                }
            }
        }
    }

    /// The snapshots' scale factors as a checked, rising list. If the first is `start` as a user would round it, it
    /// becomes exactly `start`.
    pub(crate) fn scale_factors(&self, start: f64) -> Result<Vec<f64>> {
        const SCALE_FACTORS: &str = "simulation.scale_factors";
        const REDSHIFTS: &str = "simulation.redshifts";
        let is_start = |a: f64| (a / start - 1.0).abs() < 1e-5;
        match (&self.scale_factors, &self.redshifts) {
            (Some(scale_factors), None) => {
                let mut values = scale_factors.values(SCALE_FACTORS)?;
                if is_start(values[0]) {
                    values[0] = start;
                }
                let fix =
                    "give scale factors a = 1/(1 + z), from that of `initial.redshift` to today's; or `redshifts`";
                values.iter().try_for_each(|&a| check_range(SCALE_FACTORS, a, start..=1.0, fix))?;
                check_order(SCALE_FACTORS, &values, "rising", |first, second| first < second).map(|()| values)
            }
            (None, Some(redshifts)) => {
                let redshifts = redshifts.values(REDSHIFTS)?;
                let scale_factor = |z: f64| 1.0 / (1.0 + z);
                let first = rounded(1.0 / start - 1.0);
                for &z in redshifts.iter().skip(usize::from(is_start(scale_factor(redshifts[0])))) {
                    check_range(REDSHIFTS, z, 0.0..=first, "give redshifts from `initial.redshift` down to 0")?;
                }
                let snapped =
                    |z: f64| if z == redshifts[0] && is_start(scale_factor(z)) { start } else { scale_factor(z) };
                check_order(REDSHIFTS, &redshifts, "falling", |first, second| snapped(first) < snapped(second))?;
                Ok(redshifts.iter().map(|&z| snapped(z)).collect())
            }
            (Some(_), Some(_)) => {
                Err(Error::setting(REDSHIFTS, "`scale_factors` gives the snapshots too", "remove one of the two"))
            }
            (None, None) => {
                let fix = "say when to take snapshots, as in `scale_factors = [0.05, 0.1]` or `redshifts = [20, 10]`";
                Err(Error::setting("simulation", "missing key `scale_factors`", fix))
            }
        }
    }
}

impl ListOr<f64, Span> {
    /// Lists the values of the setting `key`. There is at least one.
    fn values(&self, key: &str) -> Result<Vec<f64>> {
        let fix = "give at least one snapshot, and fewer than the limit";
        match *self {
            Self::List(ref values) => check_range(key, values.len(), 1..=MAX_SNAPSHOTS, fix).map(|()| values.clone()),
            Self::Range(Span { from, to, count }) => {
                check_range(&format!("{key}.count"), count, 1..=MAX_SNAPSHOTS, fix)?;
                if count == 1 && from != to {
                    let problem = "one snapshot cannot be at both ends of a range";
                    return Err(Error::setting(key, problem, format!("give a list, such as [{to}]")));
                }
                Ok((0..count).map(|i| rounded(from + (to - from) * i as f64 / (count - 1).max(1) as f64)).collect())
            }
        }
    }
}

/// Rounds away the last digits of a computed value, so that the number which a user would type equals it.
fn rounded(value: f64) -> f64 {
    format!("{value:.13e}").parse().unwrap_or(f64::NAN)
}

fn check_order(key: &str, values: &[f64], order: &str, is_in_order: impl Fn(f64, f64) -> bool) -> Result<()> {
    let Some(pair) = values.windows(2).find(|pair| !is_in_order(pair[0], pair[1])) else { return Ok(()) };
    let problem = format!("expected {order} values, found {} after {}", pair[1], pair[0]);
    Err(Error::setting(key, problem, "sort them, and give each once"))
}
