//! The time integrator: RK46-NL of Berland, Bogey & Bailly (2006).
//!
//! It is of fourth order, and its six stages are chosen to carry waves with little damping or dispersion. It needs
//! only one array q beside the state y. Each stage is
//!
//! ```text
//! q ← keep·q + h·y′        y ← y + advance·q
//! ```

#[derive(Clone, Copy)]
pub(crate) struct Stage {
    pub keep: f64,
    pub advance: f64,
}

pub(crate) const STAGES: [Stage; 6] = [
    Stage { keep: 0.0, advance: 0.032_918_605_146 },
    Stage { keep: -0.737_101_392_796, advance: 0.823_256_998_200 },
    Stage { keep: -1.634_740_794_341, advance: 0.381_530_948_900 },
    Stage { keep: -0.744_739_003_780, advance: 0.200_092_213_184 },
    Stage { keep: -1.469_897_351_522, advance: 1.718_581_042_715 },
    Stage { keep: -2.813_971_388_035, advance: 0.27 },
];

/// A number that is integrated along with the fields.
pub(crate) struct Integral {
    pub value: f64,
    register: f64,
}

impl Integral {
    pub(crate) fn new(value: f64) -> Self {
        Self { value, register: 0.0 }
    }

    /// Takes one stage, in which h·y′ is `change`.
    pub(crate) fn add(&mut self, stage: Stage, change: f64) {
        self.register = stage.keep * self.register + change;
        self.value += stage.advance * self.register;
    }
}
