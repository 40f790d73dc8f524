//! Parses columns of numbers from a text file, as Boltzmann codes, editors and spreadsheets save them.

use std::path::Path;

use itertools::Itertools;

use crate::error::{Error, Result};

/// The setting that is named in errors about the table's file.
pub(crate) const FILE_KEY: &str = "initial.spectrum.file";

#[derive(Debug, Default)]
pub(crate) struct Columns {
    /// The lines above the first row.
    pub header: Vec<String>,
    pub rows: Vec<Row>,
}

#[derive(Debug)]
pub(crate) struct Row {
    /// The row's line in the file, counted from 1.
    pub line: usize,
    /// One value for each column. A column of text has NaN.
    pub values: Vec<f64>,
}

impl Columns {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let text = crate::paths::read_text(path, "give a text table's path, relative to the pipeline file");
        Self::parse(&text.map_err(|error| error.in_setting(FILE_KEY))?)
    }

    pub(crate) fn parse(text: &str) -> Result<Self> {
        let lines = || (1..).zip(text.lines().flat_map(|line| line.split('\r')));
        let are_numbers = |cells: &[&str]| cells.iter().map(|cell| starts_like_a_number(cell)).collect_vec();
        // Titles start with a word, but so do rows whose first column is text. Most lines are rows, so the commonest
        // pattern of numbers and text is the pattern of a row.
        let patterns =
            lines().map(|(_, text)| are_numbers(&split_cells(text))).filter(|pattern| pattern.contains(&true));
        let commonest = patterns.counts().into_iter().max_by_key(|(pattern, count)| (*count, pattern.clone()));
        let row_pattern = commonest.map(|(pattern, _)| pattern).unwrap_or_default();
        let mut table = Self::default();
        for (line, text) in lines() {
            let cells = split_cells(text);
            let line_pattern = are_numbers(&cells);
            // A row of units may start with the 1 of `1 / Mpc`, and pandas numbers the columns that have no name.
            let is_heading = line_pattern != row_pattern && (text.contains("pc") || text.starts_with(",0,1"));
            let is_row =
                !is_heading && line_pattern.first().is_some_and(|&is_number| is_number || line_pattern == row_pattern);
            if !is_row && table.rows.is_empty() {
                table.header.push(text.into());
            } else if !cells.is_empty() {
                table.push(line, &cells, &row_pattern)?;
            }
        }
        if table.rows.len() < 2 {
            let problem = format!("the table has {} rows of numbers", table.rows.len());
            return Err(Error::setting(FILE_KEY, problem, "give a text table with a row for each k"));
        }
        Ok(table)
    }

    /// Parses one row and appends it. `are_numbers` says, for each column, whether it holds numbers or text.
    fn push(&mut self, line: usize, cells: &[&str], are_numbers: &[bool]) -> Result<()> {
        if cells.len() != are_numbers.len() {
            let problem = format!("found {} columns, but most rows have {}", cells.len(), are_numbers.len());
            return Err(line_error(line, problem, "complete the row, or start the odd line with #"));
        }
        let parse = |(cell, &is_number): (&&str, &bool)| {
            let value = if is_number { parse_number(cell) } else { Some(f64::NAN) };
            value.ok_or_else(|| {
                let shown: String = cell.chars().take(40).collect();
                let fix = if cell.contains(',') {
                    "save the table with decimal points and no thousands separators"
                } else {
                    "correct the value, or start the line with # to leave it out"
                };
                line_error(line, format!("expected a finite number, found {shown:?}"), fix)
            })
        };
        self.rows.push(Row { line, values: cells.iter().zip(are_numbers).map(parse).try_collect()? });
        Ok(())
    }

    /// Whether a column just numbers the rows, from 0 or 1.
    pub(crate) fn is_row_index(&self, column: usize) -> bool {
        let first = self.rows[0].values[column];
        (first == 0.0 || first == 1.0)
            && (0..).zip(&self.rows).all(|(index, row)| row.values[column] == first + f64::from(index))
    }

    pub(crate) fn is_text(&self, column: usize) -> bool {
        self.rows[0].values[column].is_nan()
    }

    pub(crate) fn width(&self) -> usize {
        self.rows[0].values.len()
    }
}

pub(crate) fn line_error(line: usize, problem: impl std::fmt::Display, fix: &str) -> Error {
    Error::setting(FILE_KEY, format!("line {line} of the table: {problem}"), fix)
}

/// Drops a line's comment, and splits the line at semicolons, else at commas, else at tabs, else at spaces. A comma
/// among numbers that white space separates is a decimal comma. It stays in its cell, so that the caller can report it.
fn split_cells(line: &str) -> Vec<&str> {
    let line = line.split('#').next().unwrap_or_default();
    let trim = |cell| str::trim_matches(cell, |c: char| c.is_whitespace() || c == '"');
    let holds_several = |cell| trim(cell).contains(char::is_whitespace) && starts_like_a_number(trim(cell));
    let is_separator = |separator: &char| {
        line.contains(*separator) && (*separator == ';' || !line.split(*separator).any(holds_several))
    };
    let mut cells: Vec<_> = match [';', ',', '\t'].into_iter().find(is_separator) {
        Some('\t') => line.split('\t').map(trim).filter(|cell| !cell.is_empty()).collect(),
        Some(separator) => line.split(separator).map(trim).collect(),
        None => line.split_whitespace().map(trim).collect(),
    };
    while cells.last() == Some(&"") {
        cells.pop();
    }
    cells.into_iter().skip_while(|cell| cell.is_empty()).collect()
}

fn starts_like_a_number(cell: &str) -> bool {
    cell.trim_start_matches(['+', '-', '−', '.']).starts_with(|c: char| c.is_ascii_digit())
}

fn parse_number(cell: &str) -> Option<f64> {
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
    fn a_column_of_text_may_stand_anywhere() {
        for text in ["model k P\nfdm 1 2\nfdm 3 4", "1,linear theory,2\n3,linear theory,4", "1\t2\ta b\n3\t4\tc"] {
            let numbers = values(text).concat().into_iter().filter(|value| !value.is_nan()).collect_vec();
            assert_eq!(numbers, [1.0, 2.0, 3.0, 4.0], "{text}");
        }
    }

    #[test]
    fn damage_is_named_with_its_line() {
        for (text, cause) in [
            ("1 2\n3 nan\n", "line 2 of the table: expected a finite number"),
            ("1 2\n3\n", "line 2 of the table: found 1 columns"),
            ("1,2,3\n3,,4\n5,6,7\n", "line 2 of the table"),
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
            separator in prop::sample::select(vec![" ", "\t", ",", ", ", ";", "   "]),
            end in prop::sample::select(vec!["\n", "\r\n", "\r", "\n\n", ",\n", " # note\n"]),
            top in prop::sample::select(vec!["", "k,P,Q\n", "# 3 columns\n", "Spectrum at z = 127\n\n"]),
        ) {
            prop_assume!(end != ",\n" || separator.contains(','));
            let line = |row: &Vec<f64>| row.iter().map(|x| format!("{x:e}")).collect::<Vec<_>>().join(separator) + end;
            prop_assert_eq!(values(&format!("{top}{}", rows.iter().map(line).collect::<String>())), rows);
        }

        #[test]
        fn any_text_is_refused_or_gives_even_finite_rows(text in "[0-9eD+−.,; \t\n#x-]{0,40}") {
            if let Ok(table) = Columns::parse(&text) {
                prop_assert!(table.rows.iter().all(|row| row.values.len() == table.width() && (0..table.width()).all(|i| table.is_text(i) != row.values[i].is_finite())));
            }
        }
    }
}
