//! Columns of numbers in a text file, as Boltzmann codes, editors and spreadsheets save them.

use std::io::Read;
use std::path::Path;

use crate::error::{Error, Result};

/// Boltzmann codes write well under a megabyte.
const MAX_BYTES: u64 = 32 << 20;
pub const KEY: &str = "initial.spectrum.file";

#[derive(Debug, Default)]
pub struct Columns {
    /// The lines above the first row.
    pub header: Vec<String>,
    pub rows: Vec<Row>,
}

#[derive(Debug)]
pub struct Row {
    pub line: usize,
    pub values: Vec<f64>,
}

impl Columns {
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let read = std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        if let Err(cause) = read {
            let problem = format!("cannot read {}: {cause}", path.display());
            return Err(Error::setting(KEY, problem, "give the table's path, relative to the pipeline file"));
        }
        if bytes.len() as u64 > MAX_BYTES {
            let problem = format!("{} is over the limit of {} MiB", path.display(), MAX_BYTES >> 20);
            return Err(Error::setting(KEY, problem, "give a text table of a few thousand rows"));
        }
        Self::parse(&encoding_rs::UTF_8.decode(&bytes).0)
    }

    pub fn parse(text: &str) -> Result<Self> {
        let mut table = Self::default();
        for (line, text) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
            let cells = cells(text.split('#').next().unwrap_or_default());
            // Titles and column names start with a word; a damaged row must not pass for one.
            let is_prose = cells.first().is_none_or(|first| !starts_like_a_number(first));
            if is_prose && table.rows.is_empty() {
                table.header.push(text.into());
            } else if !cells.is_empty() {
                table.push(line, &cells)?;
            }
        }
        if table.rows.len() < 2 {
            let problem = format!("the table has {} rows of numbers", table.rows.len());
            return Err(Error::setting(KEY, problem, "give a text table with a row for each k"));
        }
        Ok(table)
    }

    fn push(&mut self, line: usize, cells: &[&str]) -> Result<()> {
        let parse = |cell: &&str| {
            number(cell).ok_or_else(|| {
                let shown: String = cell.chars().take(40).collect();
                let fix = if cell.contains(',') {
                    "save the table with decimal points and no thousands separators"
                } else {
                    "correct the value, or start the line with # to leave it out"
                };
                refuse(line, format!("expected a finite number, found {shown:?}"), fix)
            })
        };
        let values = cells.iter().map(parse).collect::<Result<Vec<_>>>()?;
        if let Some(first) = self.rows.first().filter(|first| first.values.len() != values.len()) {
            let problem = format!("found {} columns, but line {} has {}", values.len(), first.line, first.values.len());
            return Err(refuse(line, problem, "complete the row, or start the odd line with #"));
        }
        self.rows.push(Row { line, values });
        Ok(())
    }

    pub fn width(&self) -> usize {
        self.rows[0].values.len()
    }
}

pub fn refuse(line: usize, problem: impl std::fmt::Display, fix: &str) -> Error {
    Error::setting(KEY, format!("line {line} of the table: {problem}"), fix)
}

/// Splits at semicolons, else at commas, else at white space. A comma inside a word of a line
/// with several words is a decimal comma, and is left for the caller to name.
fn cells(line: &str) -> Vec<&str> {
    let bare = |cell| str::trim_matches(cell, |c: char| c.is_whitespace() || c == '"');
    let spaced_commas = line.split(',').any(|cell| bare(cell).contains(char::is_whitespace));
    let mut cells: Vec<_> = if line.contains(';') {
        line.split(';').map(bare).collect()
    } else if line.contains(',') && !spaced_commas {
        line.split(',').map(bare).collect()
    } else {
        line.split_whitespace().map(bare).collect()
    };
    while cells.last() == Some(&"") {
        cells.pop();
    }
    cells.into_iter().skip_while(|cell| cell.is_empty()).collect()
}

fn starts_like_a_number(cell: &str) -> bool {
    cell.trim_start_matches(['+', '-', '−', '.']).starts_with(|c: char| c.is_ascii_digit())
}

fn number(cell: &str) -> Option<f64> {
    // Fortran writes `1D-3`, and drops the letter from a three-digit exponent: `0.1-100`.
    let fortran = || {
        let mut text = cell.replace(['D', 'd'], "e").replace('−', "-");
        let sign = text.rfind(['+', '-']).filter(|&at| at > 0 && text.len() - at == 4);
        if let Some(at) = sign.filter(|_| text.contains('.') && !text.contains(['e', 'E'])) {
            text.insert(at, 'e');
        }
        text.parse().ok()
    };
    cell.parse().ok().or_else(fortran).filter(|value: &f64| value.is_finite())
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn values(text: &str) -> Vec<Vec<f64>> {
        Columns::parse(text).unwrap().rows.into_iter().map(|row| row.values).collect()
    }

    #[test]
    fn fortran_exponents_are_read() {
        assert_eq!(values("1D-3 0.25-100\n2d0 0.5E-100"), [[1e-3, 0.25e-100], [2.0, 0.5e-100]]);
    }

    #[test]
    fn damage_is_named_with_its_line() {
        for (text, cause) in [
            ("1 2\n3 nan\n", "line 2 of the table: expected a finite number"),
            ("1 2\n3\n", "line 2 of the table: found 1 columns"),
            ("1,,2\n3,,4\n", "line 1 of the table"),
            ("1.x 2\n3 4\n5 6\n", "line 1 of the table"),
            ("1,5;2,5\n3,5;4,5\n", "decimal points"),
            ("1,5\t2,5\n3,5\t4,5\n", "decimal points"),
            ("1 2\n3 4\nk P\n5 6\n", "line 3 of the table"),
            ("k P\n", "0 rows"),
        ] {
            let message = Columns::parse(text).unwrap_err().to_string();
            assert!(message.contains(cause), "{text:?}: {message}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_way_of_saving_gives_the_same_numbers(
            rows in prop::collection::vec(prop::collection::vec(-1e30..1e30, 3), 2..8),
            gap in prop::sample::select(vec![" ", "\t", ",", ", ", ";", "   "]),
            end in prop::sample::select(vec!["\n", "\r\n", "\r", "\n\n", ",\n", " # note\n"]),
            top in prop::sample::select(vec!["", "k,P,Q\n", "# 3 columns\n", "Spectrum at z = 127\n\n"]),
        ) {
            prop_assume!(end != ",\n" || gap.contains(','));
            let line = |row: &Vec<f64>| row.iter().map(|x| format!("{x:e}")).collect::<Vec<_>>().join(gap) + end;
            prop_assert_eq!(values(&format!("{top}{}", rows.iter().map(line).collect::<String>())), rows);
        }

        #[test]
        fn any_text_is_refused_or_gives_even_finite_rows(text in "[0-9eD+−.,; \t\n#x-]{0,40}") {
            if let Ok(table) = Columns::parse(&text) {
                prop_assert!(table.rows.iter().all(|row| row.values.len() == table.width() && row.values.iter().all(|x| x.is_finite())));
            }
        }
    }
}
