//! Reads the text above a spectrum table for its redshift, its units, and the names of its columns.

use std::sync::LazyLock;

use itertools::Itertools;
use regex::{Captures, Regex};

use super::columns::{Columns, FILE_KEY};
use crate::error::{Error, Result};

const NAME_THE_UNITS: &str = "name the columns with their units in its last line, as in `# k [h/Mpc]  P [(Mpc/h)^3]`";

/// Gives a `&Regex` that is compiled on its first use only.
macro_rules! regex {
    ($pattern:expr) => {{
        static REGEX: LazyLock<Regex> = LazyLock::new(|| Regex::new($pattern).expect("the pattern is valid"));
        &*REGEX
    }};
}

#[derive(Debug, Default)]
pub(crate) struct Header {
    /// Every redshift that the header gives as the table's own.
    pub redshifts: Vec<f64>,
    /// Whether the header says that the spectrum is nonlinear.
    pub is_nonlinear: bool,
    /// The name of each column. It is empty if no line names them.
    pub names: Vec<ColumnName>,
    /// The number of columns that the header numbers, if that differs from the width of the rows.
    pub mismatched_width: Option<usize>,
    /// The length unit of k, which is in this length to the power −1.
    pub wavenumber_unit: Option<Length>,
    /// The length unit of P, which is in this length cubed.
    pub power_unit: Option<Length>,
}

/// A column's name, and what it says about the column.
#[derive(Clone, Debug)]
pub(crate) struct ColumnName {
    pub text: String,
    pub quantity: Option<Quantity>,
    pub logarithm: Option<Logarithm>,
    /// The redshift in the name, as in `P(z=99)`.
    pub redshift: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Quantity {
    Wavenumber,
    Power,
    /// Δ² = k³P/2π².
    DimensionlessPower,
    NonlinearPower,
    Transfer,
    /// The transfer function of all matter, in a table that also has one for each species.
    TotalTransfer,
    Redshift,
    /// The number of the row, as pandas and R write it.
    Index,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Logarithm {
    Decimal,
    Natural,
    Unstated,
}

/// A unit of length: `mpc` megaparsecs, divided by h if `is_over_h`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Length {
    mpc: f64,
    is_over_h: bool,
}

impl Length {
    pub(crate) fn in_mpc_h(self, h: f64) -> f64 {
        if self.is_over_h { self.mpc } else { self.mpc * h }
    }
}

impl Header {
    pub(crate) fn of(table: &Columns) -> Result<Self> {
        let lines = table.header.iter().map(|line| to_plain_text(line)).collect_vec();
        let names = Self::names_of(table);
        let numbered = lines.iter().map(|line| regex!(r"(^|[\s#,;])\d+:[a-z-]").find_iter(line).count()).max();
        // A starting redshift counts only if the header gives no other redshift.
        let stated = lines.iter().flat_map(|line| find_redshifts(line)).min_set_by_key(|&(_, is_start)| is_start);
        let mut redshifts = stated.into_iter().map(|(redshift, _)| redshift).collect_vec();
        let column = names.iter().position(|name| name.quantity == Some(Quantity::Redshift));
        redshifts.extend(column.filter(|&column| !table.is_text(column)).map(|column| table.rows[0].values[column]));
        Ok(Self {
            redshifts,
            is_nonlinear: lines
                .iter()
                .any(|line| regex!(r"non.?linear (matter )?(power|spectrum|p\(?k)").is_match(line)),
            mismatched_width: numbered.filter(|&count| count > 1 && count != table.width()),
            wavenumber_unit: unit_of(Quantity::Wavenumber, &names, &lines)?,
            power_unit: unit_of(Quantity::Power, &names, &lines)?,
            names,
        })
    }

    /// The column names from the last header line that names every column. It is empty if no line does.
    pub(crate) fn names_of(table: &Columns) -> Vec<ColumnName> {
        table.header.iter().rev().find_map(|line| parse_names(&to_plain_text(line), table)).unwrap_or_default()
    }

    pub(crate) fn quantity(&self, column: usize) -> Option<Quantity> {
        self.names.get(column)?.quantity
    }
}

/// Puts a line in lower case, and replaces LaTeX and Unicode by what would be typed in plain text.
fn to_plain_text(line: &str) -> String {
    let line = regex!(r#"\\(mathrm|text|rm|left|right)|[${}"']"#).replace_all(line, "").to_lowercase();
    let spellings = [
        ("\\,", " "),
        ("\\", ""),
        ("~", " "),
        ("**", "^"),
        ("·", "*"),
        ("−", "-"),
        ("⁻", "-"),
        ("¹", "1"),
        ("²", "2"),
        ("³", "3"),
        ("₁₀", "10"),
        ("δ", "delta"),
    ];
    let line = spellings.into_iter().fold(line, |line, (from, to)| line.replace(from, to));
    let line = regex!(r"little.?h|h_?100").replace_all(&line, "h");
    regex!(r"(?:comoving\s*|c)([kmg]pc)").replace_all(&line, "$1").into()
}

/// Finds the redshifts in a line, written as `z = 127`, `z_pk = 127`, `redshift,127`, `1+z = 128` or `a = 0.0078`. It
/// skips any that belong to something else, such as σ8. Each comes with a flag that says whether the line calls it a
/// starting redshift.
fn find_redshifts(line: &str) -> impl Iterator<Item = (f64, bool)> {
    let pattern = regex!(
        r"(?x)
        (?: (?<plus_one> \(?1\s*\+\s*z\)?\s*= )
          | (?<z> (?:\b|_) (?: z_?(?:pk|out|ini(?:t|tial)?|start)? | redshifts? (?:\(1\)|\s+of)? ) \s* [=:,;≈]? \s* \[? )
          | \ba\s*= | scale.factor\s*[=:,;]? )
        \s* (?<value> \d*\.?\d+(?:e[+-]?\d+)? ) (?<numbered> :[a-z])?"
    );
    pattern.captures_iter(line).filter_map(move |found| {
        let whole = found.get_match();
        let clause = line[..whole.start()].rsplit([',', ';']).next().unwrap_or_default();
        let is_of_something_else =
            regex!(r"sigma|σ|reion|normali[sz]ed to [^i]|equality|drag|recomb|growth|[/.]\w*$").is_match(clause);
        let value: f64 =
            found["value"].parse().ok().filter(|_| !is_of_something_else && found.name("numbered").is_none())?;
        let redshift = match (found.name("plus_one"), found.name("z")) {
            (Some(_), _) => value - 1.0,
            (_, Some(_)) => value,
            _ => 1.0 / value - 1.0,
        };
        let is_start = regex!(r"start|z_?ini").is_match(&format!("{clause}{}", whole.as_str()));
        (0.0..=1e4).contains(&redshift).then_some((redshift, is_start))
    })
}

/// Reads a line as column names. Returns `None` unless the line has a name for each column, and one of them is k.
fn parse_names(line: &str, table: &Columns) -> Option<Vec<ColumnName>> {
    let line = regex!(r"^[\s#%!/]*(columns?\s*[:=]|fields\s*[:=])?").replace(line, "");
    let cells = |separator: char| {
        line.split(separator).map(str::trim).filter(|cell| !cell.is_empty()).map(String::from).collect()
    };
    let index = (0..table.width()).find(|&column| table.is_row_index(column)).or(table.is_text(0).then_some(0));
    [cells(';'), cells(','), cells('\t'), split_at_spaces(&line)].into_iter().find_map(|mut cells: Vec<String>| {
        if let Some(column) = index.filter(|_| cells.len() + 1 == table.width()) {
            cells.insert(column, "index".into());
        }
        let names = cells.into_iter().map(ColumnName::new).collect_vec();
        let has_wavenumber = names.iter().any(|name| name.quantity == Some(Quantity::Wavenumber));
        (names.len() == table.width() && has_wavenumber).then_some(names)
    })
}

/// Splits a line into names at its spaces, except for spaces within a name, as in `k [h / Mpc]`.
fn split_at_spaces(line: &str) -> Vec<String> {
    let mut names: Vec<String> = Vec::new();
    for word in line.split_whitespace() {
        let is_unit = regex!(r"^([(\[/*^]|in$|h($|[^a-z])|h?[kmg]pc|1/)").is_match(word);
        let is_unfinished = |name: &str| {
            name.matches(['(', '[']).count() > name.matches([')', ']']).count()
                || regex!(r"^(\d+:|(\d+:)?(log10|log|ln))$").is_match(name)
        };
        match names.last_mut() {
            Some(name) if is_unit || is_unfinished(name) => *name += &format!(" {word}"),
            _ => names.push(word.into()),
        }
    }
    names
}

impl ColumnName {
    fn new(text: String) -> Self {
        let parts = regex!(r"(?s)^(?:\d+:\s*)?(?:(log_?10|lg|ln|log)[\s_(\[]*)?(.*)").captures(&text);
        let parts = parts.expect("every text matches");
        let logarithm = parts.get(1).map(|base| match base.as_str() {
            "ln" => Logarithm::Natural,
            "log" => Logarithm::Unstated,
            _ => Logarithm::Decimal,
        });
        let patterns = [
            (regex!(r"(?-u:\b|_|^p)(err|sigma)"), None),
            (regex!(r"(?-u:\b|_|^pk?)(nl|non.?lin|halofit)"), Some(Quantity::NonlinearPower)),
            (regex!(r"^((delta|d)_?(\^?2|sq)|k\^?3.*(pi|π))"), Some(Quantity::DimensionlessPower)),
            (regex!(r"^(kh?|wave_?numbers?)($|[^a-z0-9^])"), Some(Quantity::Wavenumber)),
            (regex!(r"^(pk?(lin|mm?)?|(matter.?)?power)($|[^a-z0-9])"), Some(Quantity::Power)),
            (regex!(r"^(d_tot|total|-?t_tot/k2)$"), Some(Quantity::TotalTransfer)),
            (regex!(r"^(tk?|transfer)($|[^a-z0-9])"), Some(Quantity::Transfer)),
            (regex!(r"^(z|redshift)$"), Some(Quantity::Redshift)),
            (regex!(r"^(index|unnamed: 0)$"), Some(Quantity::Index)),
        ];
        let quantity = patterns.into_iter().find(|(pattern, _)| pattern.is_match(&parts[2])).and_then(|found| found.1);
        let redshift = find_redshifts(&text).next().map(|(redshift, _)| redshift);
        Self { text, quantity, logarithm, redshift }
    }
}

/// Finds each kpc, Mpc or Gpc in `text`, with what is attached to it: a factor of h before or after, a division, and
/// exponents.
fn find_units(text: &str) -> impl Iterator<Item = Captures<'_>> {
    let pattern = regex!(
        r"(?x)
        (?<h_before> (?:\b|_) h (?:\^?\(?-?\d\)?)? [\s*._]* )?
        (?<over> (?:1\s*)? /\s*\(? | per[\s_]* | inv(?:erse)?[\s_]* )?
        (?<prefix> [kmg]) pc
        (?<exponent> \^?\(?-?\d\)? | _?inv )?
        (?<h_after> [\s*._]* (?:/|per|over)? [\s_]* h (?:\^?\(?-?\d\)? | \b | _) )?
        (?<outer> \s*[)\]] \^?\(?-?\d )?"
    );
    pattern.captures_iter(text)
}

fn length(unit: &Captures) -> Length {
    let mpc = match &unit["prefix"] {
        "k" => 1e-3,
        "g" => 1e3,
        _ => 1.0,
    };
    Length { mpc, is_over_h: unit.name("h_before").or(unit.name("h_after")).is_some() }
}

/// The length unit of `quantity`. It is the unit in the name of that quantity's column, or else the unit of the right
/// dimension elsewhere in the header.
fn unit_of(quantity: Quantity, names: &[ColumnName], lines: &[String]) -> Result<Option<Length>> {
    for ColumnName { text, .. } in names.iter().filter(|name| name.quantity == Some(quantity)) {
        let in_name = find_units(text).next().map(|unit| length(&unit));
        // CAMB's `k/h` is in 1/Mpc, which is to say that k is in h/Mpc.
        if regex!(r"(^|[^a-z])k[/_]?h($|[^a-z0-9])").is_match(text) {
            return Ok(Some(Length { mpc: in_name.map_or(1.0, |in_name| in_name.mpc), is_over_h: true }));
        }
        if in_name.is_some_and(|in_name| !in_name.is_over_h) && regex!(r"(^|[^a-z])h([^a-z]|$)").is_match(text) {
            let problem = format!("the unit in the header's {text:?} is not understood");
            return Err(Error::setting(FILE_KEY, problem, NAME_THE_UNITS));
        }
        if in_name.is_some() {
            return Ok(in_name);
        }
    }
    let is_unit_of_quantity = |line: &str, unit: &Captures| {
        let whole = unit.get_match();
        let before = &line[..whole.start()];
        let after = &line[whole.end()..];
        // A unit that belongs to some other value is skipped, as in `pivot 0.05/Mpc` or `km/s/Mpc`. The unit of a
        // range, as in `k from 0.01 to 100 h/Mpc`, counts. "Divided by" is where CLASS explains CAMB's units.
        let follows_a_number =
            regex!(r"(^|[\s=:])\d[\d.e+-]*\s*[(\[]?$").is_match(before) && !regex!(r"\bto\s+\S+\s*$").is_match(before);
        let is_a_value = follows_a_number
            || regex!(r"km.{0,6}$|(pivot|volume|divided by)[^,;]*$").is_match(before)
            || regex!(r"^[)\]\s]*=\s*\d").is_match(after);
        let exponents = ["exponent", "outer"].map(|group| unit.name(group).map_or("", |found| found.as_str())).concat();
        let is_inverse = unit.name("over").is_some() || exponents.contains("-1") || exponents.contains("inv");
        let is_volume = whole.as_str().contains('3');
        !is_a_value && if quantity == Quantity::Power { is_volume } else { is_inverse && !is_volume }
    };
    let found = lines.iter().flat_map(|line| find_units(line).filter(|unit| is_unit_of_quantity(line, unit)));
    match found.dedup_by(|a, b| length(a) == length(b)).take(2).collect_vec()[..] {
        [] => {
            let lacks_h = lines.iter().any(|line| regex!(r"(without|no) (factors? of )?h\b").is_match(line));
            Ok(lacks_h.then_some(Length { mpc: 1.0, is_over_h: false }))
        }
        [ref only] => Ok(Some(length(only))),
        [ref first, ref second, ..] => Err(Error::setting(
            FILE_KEY,
            format!("the table's header gives two units, {:?} and {:?}", &first[0], &second[0]),
            NAME_THE_UNITS,
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header(text: &str) -> Header {
        Header::of(&Columns::parse(&format!("{text}\n0.5 2\n3 4")).unwrap()).unwrap()
    }

    /// The units of k and P in Mpc/h, for h = 0.5.
    fn lengths(text: &str) -> [Option<f64>; 2] {
        let Header { wavenumber_unit, power_unit, .. } = header(text);
        [wavenumber_unit, power_unit].map(|unit| unit.map(|unit| unit.in_mpc_h(0.5)))
    }

    #[test]
    fn units_are_read_in_every_usual_spelling() {
        let over_h = [
            "# k [h/Mpc]  P [(Mpc/h)^3]",
            "#    1:k (h/Mpc)              2:P (Mpc/h)^3",
            "# k [h*Mpc^-1]  P [h^-3 Mpc^3]",
            "# k [h Mpc^{-1}]\tP(k) [(h^{-1} Mpc)^3]",
            r"# $k\,[h\,\mathrm{Mpc}^{-1}]$, $P(k)\,[h^{-3}\,\mathrm{Mpc}^3]$",
            "k_h_per_Mpc,Pk_Mpc3_h3",
            "k (h·Mpc⁻¹);P (Mpc³/h³)",
            "# k/h [1/Mpc]  P [Mpc/h]^3",
            "# k [1/(Mpc/h)]  P [Mpc**3 h**-3]",
            "# H0 = 70 km/s/Mpc, k_pivot = 0.05 Mpc^-1\n# k is in hMpc^-1, and P in (Mpc / h)^3",
            "k,P\nh/Mpc,(Mpc/h)^3",
            "# k [h/cMpc] P [h^-3 cMpc^3]",
            "# k [littleh / Mpc] P [Mpc3 / littleh3]",
            "# for k=1e-05 to 1.1 h/Mpc,\n# quantities divided by -k^2 with k in Mpc^-1\n# P in (Mpc/h)^3",
        ];
        let plain = [
            "# k [1/Mpc]  P [Mpc^3]",
            "# k [Mpc^(-1)]  P [Mpc^3]",
            "# k/Mpc^-1  P/Mpc^3",
            "k_invMpc,P_Mpc3",
            "k (Mpc⁻¹)\tP (Mpc³)",
            "# k in Mpc-1   P in Mpc3",
            "k P\n1 / Mpc Mpc3",
            "# all in Mpc units, without h",
            "# a box of 1 Mpc/h, h = 0.7\n# column 1: k per Mpc\n# column 2: P (Mpc**3)",
        ];
        over_h.into_iter().for_each(|text| assert_eq!(lengths(text), [Some(1.0); 2], "{text}"));
        plain.into_iter().for_each(|text| assert_eq!(lengths(text), [Some(0.5); 2], "{text}"));
        assert_eq!(lengths("# k [h/kpc]  P [Mpc^3]"), [Some(1e-3), Some(0.5)]);
        for text in ["# k_pivot [1/Mpc] = 0.05\n# k P", "# pivot scale 0.05 Mpc^-1", "# a box of 1e6 Mpc^3"] {
            assert_eq!(lengths(text), [None; 2], "{text}");
        }
    }

    #[test]
    fn only_the_tables_own_redshift_is_taken() {
        let spellings = [
            "# at z=127",
            "Redshift: 127",
            "redshift,127",
            "# P(k, z = 127.0), sigma8(z=0) = 0.8",
            "# a = 7.8125e-3",
            "# z_pk = 127",
            "# transfer_redshift(1) = 127",
            "# redshifts = [127]",
            "# 1+z = 128",
            "# z ≈ 127, for runs that start at z = 49",
            "# z_start=127",
            "k P_z127",
        ];
        for text in spellings {
            assert_eq!(header(text).redshifts, [127.0], "{text}");
        }
        for text in [
            "# z_reio = 7.7",
            "# sigma8 = 0.8 at z = 0",
            "# reionization redshift = 7.7",
            "# m_a = 1e-22",
            "# A = 2.2e-9",
            "# from out/pk_z1.dat",
        ] {
            assert!(header(text).redshifts.is_empty(), "{text}");
        }
    }
}
