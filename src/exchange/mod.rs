//! Exchanges files with other codes: NumPy arrays, and the labels that say what they hold.

mod labels;
pub(crate) mod numpy;

pub(crate) use labels::Labels;
