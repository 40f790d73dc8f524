//! Wavefunctions from `.npy` and `.npz` files, and snapshots into `.npz`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read};
use std::path::Path;

use npyz::npz::{NpzArchive, NpzWriter};
use npyz::{AutoSerialize, DType, NpyFile, NpyHeader, Order, TypeChar, WriterBuilder};
use rayon::prelude::*;

use super::{Frame, Storage, Values};
use crate::durable::{Commit, Writing};
use crate::error::{Error, Result};
use crate::field::{Complex, Grid, Precision, Real, complex, sum_cells, widen};

/// NumPy itself reads no longer header without being told to.
const MAX_HEADER_BYTES: u32 = 10_000;

/// An array of no dimensions. A seed needs every digit, which a float would lose.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    Whole(u64),
    Real(f64),
}

impl Scalar {
    pub fn real(self) -> f64 {
        match self {
            Self::Whole(value) => value as f64,
            Self::Real(value) => value,
        }
    }
}

/// What a file's header promises.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Header {
    pub n: usize,
    pub precision: Precision,
    pub is_complex: bool,
}

/// Reads only the header.
pub fn inspect(path: &Path) -> Result<Header> {
    open_cube(path, "psi", |header, _| Ok(header))
}

fn is_archive(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npz"))
}

/// Those of `names` that an `.npz` has, each as one number of any type.
pub fn read_scalars(path: &Path, names: &[&'static str]) -> Result<Vec<(&'static str, Scalar)>> {
    fn only<V: npyz::Deserialize>(array: NpyFile<impl Read>) -> io::Result<V> {
        let mut only = None;
        each(array, |value| only = Some(value))?;
        only.ok_or_else(|| invalid("it is empty"))
    }
    let whole = |value: i64| u64::try_from(value).map_or(Scalar::Real(value as f64), Scalar::Whole);
    let read = |name: &'static str| {
        let scalar = open(path, name, |array, _| match kind(array.header()).filter(|_| array.len() == 1) {
            Some((TypeChar::Float, 8)) => only(array).map(Scalar::Real),
            Some((TypeChar::Float, 4)) => only(array).map(|value: f32| Scalar::Real(value.into())),
            Some((TypeChar::Int, 8)) => only(array).map(whole),
            Some((TypeChar::Int, 4)) => only(array).map(|value: i32| whole(value.into())),
            Some((TypeChar::Uint, 8)) => only(array).map(Scalar::Whole),
            Some((TypeChar::Uint, 4)) => only(array).map(|value: u32| Scalar::Whole(value.into())),
            Some((TypeChar::Bool, _)) => only(array).map(|value: bool| Scalar::Whole(value.into())),
            _ => Err(invalid("it is not one number")),
        });
        let finite =
            |scalar: Scalar| if scalar.real().is_finite() { Ok(scalar) } else { Err(invalid("it is not finite")) };
        scalar.and_then(finite).map(|scalar| (name, scalar)).map_err(|cause| {
            Error::input(format!("cannot read `{name}` from {}: {cause}", path.display()), "save it as one number")
        })
    };
    let archive = is_archive(path).then(|| NpzArchive::open(path).ok()).flatten();
    let is_held = |name: &str| archive.as_ref().is_some_and(|archive| archive.array_names().any(|held| held == name));
    names.iter().copied().filter(|name| is_held(name)).map(read).collect()
}

/// ψ on `grid`, rescaled to unit mean density.
pub fn read_wavefunction<T: Real>(path: &Path, grid: Grid) -> Result<Vec<Complex<T>>> {
    read_with_mass(path, grid).map(|(psi, _)| psi)
}

/// The same, and the mean of |ψ|² that the file has.
pub fn read_with_mass<T: Real>(path: &Path, grid: Grid) -> Result<(Vec<Complex<T>>, f64)> {
    // In the file's own precision, whose range holds its values whatever their units.
    match inspect(path)?.precision {
        Precision::F32 => rescaled::<f32, T>(read_array(path, "psi", grid)?, grid, f32::MIN_POSITIVE.into(), path),
        Precision::F64 => rescaled::<f64, T>(read_array(path, "psi", grid)?, grid, f64::MIN_POSITIVE, path),
    }
}

/// Below `least`, numbers of the type `S` lose digits.
fn rescaled<S: Real, T: Real>(
    psi: Vec<Complex<S>>,
    grid: Grid,
    least: f64,
    path: &Path,
) -> Result<(Vec<Complex<T>>, f64)> {
    let largest = psi.par_iter().map(|z| z.re.wide().abs().max(z.im.wide().abs())).reduce(|| 0.0, f64::max);
    let inverse = largest.recip();
    let mean = sum_cells(grid, |cell| [(widen(psi[cell]) * inverse).norm_sqr()])[0] / grid.cells() as f64;
    let rms = largest * mean.sqrt();
    if largest >= least && !rms.is_finite() {
        return Err(Error::input(format!("{} holds NaN or infinity", path.display()), "give a finite wavefunction"));
    }
    if largest < least || rms < 100.0 * least {
        let problem = format!("{}: ψ is zero or NaN, or so small that it has lost digits", path.display());
        return Err(Error::input(problem, "rescale it before you save it"));
    }
    let mut psi = psi;
    let scale = rms.recip();
    let psi = if S::PRECISION == T::PRECISION {
        psi.par_iter_mut().for_each(|z| *z = complex(widen(*z) * scale));
        bytemuck::cast_vec(psi)
    } else {
        psi.par_iter().map(|&z| complex(widen(z) * scale)).collect()
    };
    Ok((psi, rms * rms))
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
    open_cube(path, name, |header, array| {
        if header.n != grid.n {
            return Err(invalid(format!("it holds {}³ values, not {}³", header.n, grid.n)));
        }
        let fortran = array.order() == Order::Fortran;
        // An archive's directory may lie about the size as well as the header.
        if size_of::<Complex<T>>() * grid.cells() > crate::memory::limit() as usize {
            return Err(invalid(format!("its {}³ values do not fit in memory", grid.n)));
        }
        let mut values = Vec::with_capacity(grid.cells());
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
    let header = array.header().clone();
    let mut source = array.into_inner();
    NpyFile::with_header(header, &mut source)
        .data::<V>()
        .map_err(invalid)?
        .try_for_each(|value| value.map(&mut take))?;
    // An archive checks its checksum only when it is read past the end.
    source.read(&mut [0]).map(drop)
}

type Array<'a> = NpyFile<BufReader<&'a mut dyn Read>>;

/// Hands `read` an `.npy`, or the array of that `name` in an `.npz`, with its size in bytes.
fn open<R>(path: &Path, name: &str, read: impl FnOnce(Array, u64) -> io::Result<R>) -> io::Result<R> {
    let array = |source: &mut dyn Read, size: u64| {
        let mut source = BufReader::with_capacity(1 << 16, source);
        // From version 2 on, the header's length has four bytes, and npyz would allocate all that they say.
        if let &[0x93, _, _, _, _, _, 2..=255, _, a, b, c, d, ..] = source.fill_buf()?
            && u32::from_le_bytes([a, b, c, d]) > MAX_HEADER_BYTES
        {
            return Err(invalid(format!("its header is over the limit of {MAX_HEADER_BYTES} bytes")));
        }
        read(NpyFile::with_header(NpyHeader::from_reader(&mut source)?, source), size)
    };
    let mut file = File::open(path)?;
    if !is_archive(path) {
        let size = file.metadata()?.len();
        return array(&mut file, size);
    }
    let mut archive = NpzArchive::new(BufReader::new(file))?;
    let names: Vec<_> = archive.array_names().take(8).map(String::from).collect();
    let entry = archive.zip_archive().by_name(&format!("{name}.npy"));
    let mut entry = entry.map_err(|_| invalid(format!("it holds {names:?}, and no `{name}`")))?;
    let size = entry.size();
    array(&mut entry, size)
}

fn open_cube<R>(path: &Path, name: &str, read: impl FnOnce(Header, Array) -> io::Result<R>) -> Result<R> {
    open(path, name, |array, size| read(understand(array.header(), size)?, array)).map_err(|cause| {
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

/// Refuses a name that promises another format, or that is taken.
pub fn check_output(out: &Path) -> Result<()> {
    if !is_archive(out) {
        return Err(Error::input(
            format!("{} would be a NumPy archive, the only format that is written", out.display()),
            "give `--out` a name that ends in .npz",
        ));
    }
    match out.exists() {
        true => Err(Error::input(format!("{} already exists", out.display()), "remove it, or give another `--out`")),
        false => Ok(()),
    }
}

/// Writes a frame's arrays, and each of `scalars` as an array of no dimensions.
pub fn write_npz(path: &Path, frame: &Frame, storage: &Storage, n: usize, scalars: &[(&str, Scalar)]) -> Result<()> {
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
    for &(name, scalar) in scalars {
        let written = match scalar {
            Scalar::Whole(value) => put(&mut archive, name, &[], &[value]),
            Scalar::Real(value) => put(&mut archive, name, &[], &[value]),
        };
        written.writing(path)?;
    }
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
