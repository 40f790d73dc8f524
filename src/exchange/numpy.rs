//! Reads wavefunctions from `.npy` and `.npz` files, and writes snapshots to `.npz` files.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::Path;
use std::path::PathBuf;
use std::sync::Arc;

use npyz::{AutoSerialize, DType, NpyFile, NpyHeader, Order, TypeChar, TypeRead, WriterBuilder};
use rayon::prelude::*;
use zip::write::{SimpleFileOptions, StreamWriter};
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::error::{Error, Result};
use crate::field::{
    Array, Complex, Grid, Nyquist, Precision, Real, Snapshot, Values, complex, resample, sum_cells, widen,
};
use crate::initial::InitialConditions;
use crate::storage::{Location, Writing};

/// The longest header that is accepted. NumPy has the same limit by default.
const MAX_HEADER_BYTES: u32 = 10_000;
/// Values are read in blocks of this many, since a call to the reader for each costs more than decoding it.
const BLOCK_VALUES: usize = 8192;

/// The value of a zero-dimensional array. Integers are kept apart, since a float would lose digits of a seed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scalar {
    Integer(u64),
    Real(f64),
}

impl Scalar {
    pub(crate) fn real(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Real(value) => value,
        }
    }
}

/// What a file's header says about its cubic array.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ArrayHeader {
    pub side: usize,
    pub precision: Precision,
    pub is_complex: bool,
}

/// Reads only the header of the file's ψ.
pub(crate) fn inspect(path: &Path) -> Result<ArrayHeader> {
    open_cube(path, "psi", |header, _| Ok(header))
}

fn is_archive(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npz"))
}

/// Reads the scalars with these `names` from an `.npz`, and skips those that it lacks. Each may have any numeric
/// type.
pub(crate) fn read_scalars(path: &Path, names: &[&'static str]) -> Result<Vec<(&'static str, Scalar)>> {
    fn single_value<V: npyz::Deserialize>(array: NpyFile<impl Read>) -> io::Result<V> {
        let mut last = None;
        for_each_value(array, |value| last = Some(value))?;
        last.ok_or_else(|| invalid("it is empty"))
    }
    let whole = |value: i64| u64::try_from(value).map_or(Scalar::Real(value as f64), Scalar::Integer);
    let read = |name: &'static str| {
        let scalar = open(path, name, |array, _| match element_type(array.header()).filter(|_| array.len() == 1) {
            Some((TypeChar::Float, 8)) => single_value(array).map(Scalar::Real),
            Some((TypeChar::Float, 4)) => single_value(array).map(|value: f32| Scalar::Real(value.into())),
            Some((TypeChar::Int, 8)) => single_value(array).map(whole),
            Some((TypeChar::Int, 4)) => single_value(array).map(|value: i32| whole(value.into())),
            Some((TypeChar::Uint, 8)) => single_value(array).map(Scalar::Integer),
            Some((TypeChar::Uint, 4)) => single_value(array).map(|value: u32| Scalar::Integer(value.into())),
            Some((TypeChar::Bool, _)) => single_value(array).map(|value: bool| Scalar::Integer(value.into())),
            _ => Err(invalid("it is not one number")),
        });
        let finite =
            |scalar: Scalar| if scalar.real().is_finite() { Ok(scalar) } else { Err(invalid("it is not finite")) };
        scalar.and_then(finite).map(|scalar| (name, scalar)).map_err(|cause| {
            Error::input(format!("cannot read `{name}` from {}: {cause}", path.display()), "save it as one number")
        })
    };
    let archive = is_archive(path).then(|| open_archive(path).ok()).flatten();
    let is_in_archive =
        |name: &str| archive.as_ref().is_some_and(|archive| archive.index_for_name(&format!("{name}.npy")).is_some());
    names.iter().copied().filter(|name| is_in_archive(name)).map(read).collect()
}

/// Initial conditions that are read from the file when a run starts. A coarser file is Fourier-interpolated.
pub(crate) fn initial_conditions(path: PathBuf) -> InitialConditions {
    let read = move |grid: Grid, precision| {
        let side = inspect(&path)?.side.min(grid.side);
        let psi = read_wavefunction(&path, grid.with_side(side), precision)?;
        Ok(with_precision!(precision, T => match side < grid.side {
            true => Values::of_complex::<T>(resample(psi.as_complex(), side, grid.side, Nyquist::Keep)),
            false => psi,
        }))
    };
    InitialConditions::Wavefunction(Arc::new(move |grid, precision| {
        read(grid, precision).map_err(|error: Error| error.in_setting("initial.file"))
    }))
}

/// Reads ψ on `grid`, and rescales it to unit mean density.
pub(crate) fn read_wavefunction(path: &Path, grid: Grid, precision: Precision) -> Result<Values> {
    with_precision!(precision, T => Ok(Values::of_complex(read_with_mass::<T>(path, grid)?.0)))
}

/// Reads ψ as [`read_wavefunction`] does, and also returns the mean of |ψ|² before the rescaling.
pub(crate) fn read_with_mass<T: Real>(path: &Path, grid: Grid) -> Result<(Vec<Complex<T>>, f64)> {
    // ψ is rescaled in the file's own precision, whose range holds its values whatever their units.
    with_precision!(inspect(path)?.precision, S => {
        to_unit_mass::<S, T>(read_array(path, "psi", grid)?, grid, &path.display().to_string())
    })
}

/// Rescales a user's ψ so that ⟨|ψ|²⟩ = 1, and also returns the mean that it had. Errors name its `origin`.
pub(crate) fn to_unit_mass<S: Real, T: Real>(
    mut psi: Vec<Complex<S>>,
    grid: Grid,
    origin: &str,
) -> Result<(Vec<Complex<T>>, f64)> {
    let largest = psi.par_iter().map(|z| z.re.wide().abs().max(z.im.wide().abs())).reduce(|| 0.0, f64::max);
    let inverse = largest.recip();
    let mean = sum_cells(grid, |cell| [(widen(psi[cell]) * inverse).norm_sqr()])[0] / grid.cells() as f64;
    let rms = largest * mean.sqrt();
    if largest >= S::MIN_POSITIVE && !rms.is_finite() {
        return Err(Error::input(format!("{origin} holds NaN or infinity"), "give a finite wavefunction"));
    }
    if largest < S::MIN_POSITIVE || rms < 100.0 * S::MIN_POSITIVE {
        let problem = format!("{origin}: ψ is zero or NaN, or so small that it has lost digits");
        return Err(Error::input(problem, "rescale it before you save it"));
    }

    let scale = rms.recip();
    let psi = if S::PRECISION == T::PRECISION {
        psi.par_iter_mut().for_each(|z| *z = complex(widen(*z) * scale));
        bytemuck::cast_vec(psi)
    } else {
        psi.par_iter().map(|&z| complex(widen(z) * scale)).collect()
    };
    Ok((psi, rms * rms))
}

/// Reads V on `grid`, and subtracts its mean.
pub(crate) fn read_potential(path: &Path, grid: Grid) -> Result<Vec<f32>> {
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
    Ok(without_mean(values.iter().map(|z| z.re)))
}

/// Subtracts the mean from a user's V, which may have any zero point.
pub(crate) fn without_mean(potential: impl ExactSizeIterator<Item = f64> + Clone) -> Vec<f32> {
    let mean = potential.clone().sum::<f64>() / potential.len() as f64;
    potential.map(|value| (value - mean) as f32).collect()
}

fn read_array<T: Real>(path: &Path, name: &str, grid: Grid) -> Result<Vec<Complex<T>>> {
    open_cube(path, name, |header, array| {
        if header.side != grid.side {
            return Err(invalid(format!("it holds {}³ values, not {}³", header.side, grid.side)));
        }
        let fortran = array.order() == Order::Fortran;
        // The header was checked against the size in the archive's directory, but that size may be false too.
        if size_of::<Complex<T>>() * grid.cells() > crate::memory::limit() as usize {
            return Err(invalid(format!("its {}³ values do not fit in memory", grid.side)));
        }
        let mut values = Vec::with_capacity(grid.cells());
        let mut push = |z: Complex<f64>| values.push(complex::<T>(z));
        match (header.is_complex, header.precision) {
            (true, Precision::F32) => for_each_value(array, |z: Complex<f32>| push(widen(z))),
            (true, Precision::F64) => for_each_value(array, push),
            (false, Precision::F32) => for_each_value(array, |x: f32| push(x.wide().into())),
            (false, Precision::F64) => for_each_value(array, |x: f64| push(x.into())),
        }?;
        if fortran {
            for (x, y, z) in itertools::iproduct!(0..grid.side, 0..grid.side, 0..grid.side).filter(|(x, _, z)| x < z) {
                values.swap(grid.cell([x, y, z]), grid.cell([z, y, x]));
            }
        }
        Ok(values)
    })
}

fn for_each_value<V: npyz::Deserialize>(array: NpyFile<impl Read>, mut visit: impl FnMut(V)) -> io::Result<()> {
    let decoder = V::reader(&array.dtype()).map_err(invalid)?;
    let value_bytes = array.dtype().num_bytes().ok_or_else(|| invalid("its values have no fixed size"))?;
    let count = array.len() as usize;
    let mut source = array.into_inner();
    let mut block = Vec::new();
    for first in (0..count).step_by(BLOCK_VALUES) {
        block.resize(value_bytes * BLOCK_VALUES.min(count - first), 0);
        source.read_exact(&mut block)?;
        block.chunks_exact(value_bytes).try_for_each(|bytes| decoder.read_one(bytes).map(&mut visit))?;
    }
    // The zip reader checks an entry's checksum only when it is read past its end.
    source.read(&mut [0]).map(drop)
}

type ArrayReader<'a> = NpyFile<BufReader<&'a mut dyn Read>>;

/// Opens an `.npy`, or the array called `name` in an `.npz`, and passes the array and its size in bytes to `read`.
fn open<R>(path: &Path, name: &str, read: impl FnOnce(ArrayReader, u64) -> io::Result<R>) -> io::Result<R> {
    let array = |source: &mut dyn Read, size: u64| {
        let mut source = BufReader::with_capacity(1 << 16, source);
        // From version 2 on, the header's length has four bytes, and npyz would allocate whatever length they give.
        if let &[0x93, _, _, _, _, _, 2..=255, _, a, b, c, d, ..] = source.fill_buf()?
            && u32::from_le_bytes([a, b, c, d]) > MAX_HEADER_BYTES
        {
            return Err(invalid(format!("its header is over the limit of {MAX_HEADER_BYTES} bytes")));
        }
        read(NpyFile::with_header(NpyHeader::from_reader(&mut source)?, source), size)
    };
    if !is_archive(path) {
        let mut file = File::open(path)?;
        let size = file.metadata()?.len();
        return array(&mut file, size);
    }
    let mut archive = open_archive(path)?;
    let names: Vec<_> =
        archive.file_names().filter_map(|name| Some(name.ok()?.strip_suffix(".npy")?.to_string())).take(8).collect();
    let entry = archive.by_name(&format!("{name}.npy"));
    let mut entry = entry.map_err(|_| invalid(format!("it holds {names:?}, and no `{name}`")))?;
    let size = entry.size();
    array(&mut entry, size)
}

fn open_archive(path: &Path) -> io::Result<ZipArchive<BufReader<File>>> {
    Ok(ZipArchive::new(BufReader::new(File::open(path)?))?)
}

fn open_cube<R>(path: &Path, name: &str, read: impl FnOnce(ArrayHeader, ArrayReader) -> io::Result<R>) -> Result<R> {
    open(path, name, |array, size| read(parse_header(array.header(), size)?, array)).map_err(|cause| {
        let fix = "give a cubic complex array on the run's grid, saved by `numpy.save`, or by `numpy.savez` as `psi`; \
                   `psistream export --grid N` writes one from any run";
        let array = if name == "psi" { "a wavefunction" } else { name };
        Error::input(format!("cannot read {array} from {}: {cause}", path.display()), fix)
    })
}

fn element_type(header: &NpyHeader) -> Option<(TypeChar, u64)> {
    match header.dtype() {
        DType::Plain(kind) => Some((kind.type_char(), kind.size_field())),
        _ => None,
    }
}

fn parse_header(header: &NpyHeader, file_size: u64) -> io::Result<ArrayHeader> {
    let (is_complex, precision, size) = match element_type(header) {
        Some((TypeChar::Complex, 8)) => (true, Precision::F32, 8),
        Some((TypeChar::Complex, 16)) => (true, Precision::F64, 16),
        Some((TypeChar::Float, 4)) => (false, Precision::F32, 4),
        Some((TypeChar::Float, 8)) => (false, Precision::F64, 8),
        _ => return Err(invalid(format!("its type is {}", header.dtype().descr()))),
    };
    match *header.shape() {
        [x, y, z] if x == y && y == z && x.saturating_pow(3).saturating_mul(size) <= file_size => {
            Ok(ArrayHeader { side: x as usize, precision, is_complex })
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

/// Refuses an output path that does not end in `.npz`, or that already exists.
pub(crate) fn check_output(out: &Path) -> Result<()> {
    crate::paths::check_local(out)?;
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

/// Writes a snapshot's arrays, and each of `scalars` as a zero-dimensional array.
pub(crate) fn write_npz(path: &Path, snapshot: &Snapshot, scalars: &[(&str, Scalar)]) -> Result<()> {
    let location = Location::new(path);
    let mut transaction = location.begin();
    let size = snapshot.arrays.iter().map(|array| array.values.bytes().len()).sum();
    write_archive(transaction.stage(&location, size)?, snapshot, scalars).writing(path)?;
    transaction.finish()
}

fn write_archive(file: impl Write, snapshot: &Snapshot, scalars: &[(&str, Scalar)]) -> io::Result<()> {
    let mut archive = ZipWriter::new_stream(file);
    for Array { spec, values } in &snapshot.arrays {
        let shape = spec.shape(snapshot.grid.side);
        with_precision!(values.precision(), T => match spec.is_complex() {
            true => write_array(&mut archive, spec.name, &shape, values.as_complex::<T>()),
            false => write_array(&mut archive, spec.name, &shape, values.as_slice::<T>()),
        })?;
    }
    for &(name, scalar) in scalars {
        match scalar {
            Scalar::Integer(value) => write_array(&mut archive, name, &[], &[value]),
            Scalar::Real(value) => write_array(&mut archive, name, &[], &[value]),
        }?;
    }
    archive.finish()?;
    Ok(())
}

fn write_array<V: AutoSerialize>(
    archive: &mut ZipWriter<StreamWriter<impl Write>>,
    name: &str,
    shape: &[u64],
    values: &[V],
) -> io::Result<()> {
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    archive.start_file(format!("{name}.npy"), options)?;
    let mut bytes = BufWriter::with_capacity(1 << 16, archive);
    let mut writer = npyz::WriteOptions::new().default_dtype().shape(shape).writer(&mut bytes).begin_nd()?;
    values.iter().try_for_each(|value| writer.push(value))?;
    writer.finish()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::field::testing::{distance, noise};

    const HEADER_BYTES: usize = 128;

    /// A 4³ `.npy` of `psi`, as NumPy writes it.
    fn npy(psi: &[Complex<f32>]) -> Vec<u8> {
        let header = format!("{:117}\n", "{'descr': '<c8', 'fortran_order': False, 'shape': (4, 4, 4), }");
        [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), bytemuck::cast_slice(psi)].concat()
    }

    fn read(bytes: &[u8]) -> Result<(Vec<Complex<f32>>, f64)> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read_with_mass(file.path(), Grid::new(4, 1.0))
    }

    #[test]
    fn a_sound_file_gives_its_own_values_at_unit_mass() {
        let psi = noise::<f32>(64, 0);
        let mass = psi.iter().map(Complex::norm_sqr).sum::<f32>() / 64.0;
        let expected: Vec<_> = psi.iter().map(|z| z / mass.sqrt()).collect();
        let (found, found_mass) = read(&npy(&psi)).unwrap();
        assert!(distance(&found, &expected) < 1e-6 && (found_mass - f64::from(mass)).abs() < 1e-6);
    }

    #[test]
    fn a_file_that_is_cut_short_is_refused() {
        let whole = npy(&noise(64, 0));
        assert!((0..whole.len()).all(|len| matches!(read(&whole[..len]), Err(Error::Input { .. }))));
    }

    /// A header that is changed into another valid one cannot be detected, so the test leaves the byte order and the
    /// header's length alone.
    #[test]
    fn a_damaged_header_is_refused_or_changes_no_value() {
        let sound = npy(&noise(64, 0));
        let expected = read(&sound).unwrap();
        let mut refused = 0;
        for (at, bit) in itertools::iproduct!(0..HEADER_BYTES, 0..8).filter(|&(at, _)| at != 8 && sound[at] != b'<') {
            let mut damaged = sound.clone();
            damaged[at] ^= 1 << bit;
            match read(&damaged) {
                Ok(found) => assert_eq!(found, expected, "bit {bit} of byte {at}"),
                Err(_) => refused += 1,
            }
        }
        assert!(refused > 900, "{refused}");
    }
}
