//! Wavefunctions from `.npy` and `.npz` files, and snapshots into `.npz`.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read};
use std::path::Path;

use npyz::npz::{NpzArchive, NpzWriter};
use npyz::{AutoSerialize, DType, NpyFile, NpyHeader, Order, TypeChar, WriterBuilder};
use num_traits::AsPrimitive;

use super::{Frame, Storage, Values};
use crate::durable::{Commit, Writing};
use crate::error::{Error, Result};
use crate::field::{Complex, Grid, Precision, Real, complex, sum_cells, widen};

/// What a file's header promises.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Header {
    pub n: usize,
    pub precision: Precision,
    pub is_complex: bool,
}

/// Reads only the header.
pub fn inspect(path: &Path) -> Result<Header> {
    open(path, "psi", |header, _| Ok(header))
}

fn is_archive(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npz"))
}

/// Those of `names` that an `.npz` has, each as one number of any type.
pub fn read_scalars(path: &Path, names: &[&'static str]) -> Result<Vec<(&'static str, f64)>> {
    fn first<V: npyz::Deserialize + AsPrimitive<f64>>(array: NpyFile<impl Read>) -> Option<f64> {
        Some(array.data::<V>().ok()?.next()?.ok()?.as_())
    }
    let Some(mut archive) = is_archive(path).then(|| NpzArchive::open(path).ok()).flatten() else {
        return Ok(Vec::new());
    };
    let mut read = |name: &'static str| {
        let array = archive.by_name(name).transpose()?;
        let value = array.ok().filter(|array| array.len() == 1).and_then(|array| match kind(array.header())? {
            (TypeChar::Float, 8) => first::<f64>(array),
            (TypeChar::Float, 4) => first::<f32>(array),
            (TypeChar::Int, 8) => first::<i64>(array),
            (TypeChar::Int, 4) => first::<i32>(array),
            _ => None,
        });
        let problem =
            || Error::input(format!("`{name}` in {} is not one finite number", path.display()), "save it as a float");
        Some(value.filter(|value| value.is_finite()).map(|value| (name, value)).ok_or_else(problem))
    };
    names.iter().filter_map(|name| read(name)).collect()
}

/// ψ on `grid`, rescaled to unit mean density.
pub fn read_wavefunction<T: Real>(path: &Path, grid: Grid) -> Result<Vec<Complex<T>>> {
    let mut psi = read_unscaled(path, grid)?;
    crate::analysis::normalise(&mut psi, grid);
    Ok(psi)
}

/// ψ on `grid`, in the file's own units.
pub fn read_unscaled<T: Real>(path: &Path, grid: Grid) -> Result<Vec<Complex<T>>> {
    let psi = read_array(path, "psi", grid)?;
    let mean = sum_cells(grid, |cell| [widen(psi[cell]).norm_sqr()])[0] / grid.cells() as f64;
    // Outside this range, single precision would have lost digits before the rescaling.
    if !(1e-60..1e60).contains(&mean) {
        let problem = format!("{}: the mean of |ψ|² is {mean:e}", path.display());
        let fix = "give a wavefunction with no NaN or infinity, and a mean |ψ|² from 1e-60 to 1e60";
        return Err(Error::input(problem, fix));
    }
    Ok(psi)
}

/// V on `grid`, with its mean taken out.
pub fn read_potential(path: &Path, grid: Grid) -> Result<Vec<f32>> {
    let fix = "save the real `potential` beside `psi` with `numpy.savez`, since a coarse ψ does not fix it";
    if !is_archive(path) {
        return Err(Error::input(format!("{} can hold only one array", path.display()), fix));
    }
    let values = read_array::<f64>(path, "potential", grid).map_err(|error| match error {
        Error::Input { problem, .. } => Error::input(problem, fix),
        other => other,
    })?;
    if !values.iter().all(|z| z.re.abs() < 1e15 && z.im == 0.0) {
        return Err(Error::input(format!("`potential` in {} is not real and finite", path.display()), fix));
    }
    let mean = values.iter().map(|z| z.re).sum::<f64>() / values.len() as f64;
    Ok(values.iter().map(|z| (z.re - mean) as f32).collect())
}

fn read_array<T: Real>(path: &Path, name: &str, grid: Grid) -> Result<Vec<Complex<T>>> {
    open(path, name, |header, array| {
        if header.n != grid.n {
            return Err(invalid(format!("it holds {}³ values, not {}³", header.n, grid.n)));
        }
        let fortran = array.order() == Order::Fortran;
        // An archive's directory may lie about the size as well as the header.
        let mut values = Vec::new();
        values
            .try_reserve_exact(grid.cells())
            .map_err(|_| invalid(format!("its {}³ values do not fit in memory", grid.n)))?;
        let mut push = |z: Complex<f64>| values.push(complex::<T>(z));
        match (header.is_complex, header.precision) {
            (true, Precision::F32) => each(array, |z: Complex<f32>| push(widen(z))),
            (true, Precision::F64) => each(array, push),
            (false, Precision::F32) => each(array, |x: f32| push(x.wide().into())),
            (false, Precision::F64) => each(array, |x: f64| push(x.into())),
        }?;
        if fortran {
            for (x, y, z) in itertools::iproduct!(0..grid.n, 0..grid.n, 0..grid.n).filter(|(x, _, z)| x < z) {
                values.swap(grid.cell([x, y, z]), grid.cell([z, y, x]));
            }
        }
        Ok(values)
    })
}

fn each<V: npyz::Deserialize>(array: NpyFile<impl Read>, mut take: impl FnMut(V)) -> io::Result<()> {
    let (header, mut source) = (array.header().clone(), array.into_inner());
    NpyFile::with_header(header, &mut source)
        .data::<V>()
        .map_err(invalid)?
        .try_for_each(|value| value.map(&mut take))?;
    // An archive checks its checksum only when it is read past the end.
    source.read(&mut [0]).map(drop)
}

fn open<R>(
    path: &Path,
    name: &str,
    read: impl FnOnce(Header, NpyFile<BufReader<&mut dyn Read>>) -> io::Result<R>,
) -> Result<R> {
    let array = |source: &mut dyn Read, size: u64| {
        let mut source = BufReader::with_capacity(1 << 16, source);
        let raw = NpyHeader::from_reader(&mut source)?;
        read(understand(&raw, size)?, NpyFile::with_header(raw, source))
    };
    let result = File::open(path).and_then(|mut file| {
        if is_archive(path) {
            let mut archive = NpzArchive::new(BufReader::new(file))?;
            let names: Vec<_> = archive.array_names().take(8).map(String::from).collect();
            let entry = archive.zip_archive().by_name(&format!("{name}.npy"));
            let mut entry = entry.map_err(|_| invalid(format!("it holds {names:?}, and no `{name}`")))?;
            let size = entry.size();
            array(&mut entry, size)
        } else {
            let size = file.metadata()?.len();
            array(&mut file, size)
        }
    });
    result.map_err(|cause| {
        let fix = "give a cubic complex array on the run's grid, saved by `numpy.save`, or by `numpy.savez` as `psi`";
        let array = if name == "psi" { "a wavefunction" } else { name };
        Error::input(format!("cannot read {array} from {}: {cause}", path.display()), fix)
    })
}

fn kind(header: &NpyHeader) -> Option<(TypeChar, u64)> {
    match header.dtype() {
        DType::Plain(kind) => Some((kind.type_char(), kind.size_field())),
        _ => None,
    }
}

fn understand(header: &NpyHeader, file_size: u64) -> io::Result<Header> {
    let (is_complex, precision, size) = match kind(header) {
        Some((TypeChar::Complex, 8)) => (true, Precision::F32, 8),
        Some((TypeChar::Complex, 16)) => (true, Precision::F64, 16),
        Some((TypeChar::Float, 4)) => (false, Precision::F32, 4),
        Some((TypeChar::Float, 8)) => (false, Precision::F64, 8),
        _ => return Err(invalid(format!("its type is {}", header.dtype().descr()))),
    };
    match *header.shape() {
        [x, y, z] if x == y && y == z && x.saturating_pow(3).saturating_mul(size) <= file_size => {
            Ok(Header { n: x as usize, precision, is_complex })
        }
        [x, y, z] if x == y && y == z => {
            Err(invalid(format!("it is too short for the {x}³ values that its header promises")))
        }
        ref shape => Err(invalid(format!("its shape is {shape:?}"))),
    }
}

fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

pub fn refuse_existing(out: &Path) -> Result<()> {
    match out.exists() {
        true => Err(Error::input(format!("{} already exists", out.display()), "remove it, or give another `--out`")),
        false => Ok(()),
    }
}

/// Writes a frame's arrays, and each of `scalars` as an array of no dimensions.
pub fn write_npz(path: &Path, frame: &Frame, storage: &Storage, n: usize, scalars: &[(&str, f64)]) -> Result<()> {
    fn put<V: AutoSerialize>(
        archive: &mut NpzWriter<BufWriter<File>>,
        name: &str,
        shape: &[u64],
        values: &[V],
    ) -> io::Result<()> {
        let options = npyz::zip::write::FileOptions::default().compression_method(npyz::zip::CompressionMethod::Stored);
        let zip = archive.zip_writer();
        zip.start_file(format!("{name}.npy"), options.large_file(true))?;
        let mut writer =
            npyz::WriteOptions::new().default_dtype().shape(shape).writer(BufWriter::new(zip)).begin_nd()?;
        values.iter().try_for_each(|value| writer.push(value))?;
        writer.finish()
    }
    let mut commit = Commit::default();
    let mut archive = NpzWriter::new(BufWriter::new(commit.stage(path)?));
    let shape = [n as u64; 3];
    for (variable, values) in storage.variables().zip(&frame.0) {
        let written = match (values, variable.is_complex) {
            (Values::F32(values), true) => {
                put::<Complex<f32>>(&mut archive, variable.name, &shape, bytemuck::cast_slice(values))
            }
            (Values::F64(values), true) => {
                put::<Complex<f64>>(&mut archive, variable.name, &shape, bytemuck::cast_slice(values))
            }
            (Values::F32(values), false) => put(&mut archive, variable.name, &shape, values),
            (Values::F64(values), false) => put(&mut archive, variable.name, &shape, values),
        };
        written.writing(path)?;
    }
    scalars.iter().try_for_each(|&(name, value)| put(&mut archive, name, &[], &[value])).writing(path)?;
    let mut buffer = archive.zip_writer().finish().map_err(io::Error::from).writing(path)?;
    io::Write::flush(&mut buffer).writing(path)?;
    commit.finish()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_file_is_refused_or_gives_unit_mass(cut in 0usize..900, at in 0usize..140, byte: u8) {
            let header = format!("{:117}\n", "{'descr': '<c8', 'fortran_order': False, 'shape': (4, 4, 4), }");
            let mut bytes = [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), bytemuck::cast_slice(&[2f32; 128])].concat();
            bytes[at] = byte;
            bytes.truncate(cut);
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, &bytes).unwrap();
            if let Ok(psi) = read_wavefunction::<f32>(file.path(), Grid::new(4, 1.0)) {
                prop_assert!((psi.iter().map(Complex::norm_sqr).sum::<f32>() - 64.0).abs() < 1e-3);
            }
        }
    }
}
