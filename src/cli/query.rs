//! `psistream query`: runs SQL and prints the result as a table, CSV or JSON, or lists the tables.

use std::fmt::Write as _;
use std::io::{self, BufWriter, Write};

use arrow::array::RecordBatch;
use arrow::error::ArrowError;
use arrow::json::writer::JsonArray;

use super::arguments::Format;
use super::{Exit, print};
use crate::{ColumnDescription, Dataset, Error, Result, TableDescription, tables};

/// The limit on a result in the table format, which is laid out in memory at several times the size of its values.
/// The other formats are streamed.
const MAX_TABLE_CELLS: usize = 2_000_000;

/// Standard output. The process exits successfully if the reader closes the pipe.
struct Output;

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match io::stdout().write(bytes) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(Exit::Done as i32),
            written => written,
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

enum Printer {
    Table(Vec<RecordBatch>),
    Csv(Box<arrow::csv::Writer<BufWriter<Output>>>),
    Json(arrow::json::Writer<BufWriter<Output>, JsonArray>),
}

pub(crate) fn run(dataset: &Dataset, sql: Option<String>, format: Format, memory_mib: u32) -> Result<Exit> {
    let Some(sql) = sql else { return print(list_tables()) };
    let mut printer = Printer::new(format);
    dataset.query(&sql, u64::from(memory_mib) << 20, |batch| printer.add(batch))?;
    printer.finish().map_err(Error::failed)?;
    Ok(Exit::Done)
}

impl Printer {
    fn new(format: Format) -> Self {
        let output = BufWriter::with_capacity(1 << 16, Output);
        match format {
            Format::Table => Self::Table(Vec::new()),
            Format::Csv => Self::Csv(arrow::csv::Writer::new(output).into()),
            Format::Json => Self::Json(arrow::json::WriterBuilder::new().with_explicit_nulls(true).build(output)),
        }
    }

    fn add(&mut self, batch: RecordBatch) -> Result<()> {
        match self {
            Self::Csv(writer) => writer.write(&batch).map_err(Error::failed),
            Self::Json(writer) => writer.write(&batch).map_err(Error::failed),
            Self::Table(batches) => {
                batches.push(batch);
                if batches.iter().map(|batch| batch.num_rows() * batch.num_columns()).sum::<usize>() <= MAX_TABLE_CELLS
                {
                    return Ok(());
                }
                let problem = format!("the result has over {MAX_TABLE_CELLS} values, too many for a table");
                Err(Error::input(problem, "add a LIMIT, or use `--format csv` or `--format json`"))
            }
        }
    }

    fn finish(self) -> Result<(), ArrowError> {
        match self {
            Self::Table(batches) => writeln!(Output, "{}", arrow::util::pretty::pretty_format_batches(&batches)?)?,
            Self::Csv(writer) => writer.into_inner().flush()?,
            Self::Json(mut writer) => {
                writer.finish()?;
                let mut output = writer.into_inner();
                writeln!(output)?;
                output.flush()?;
            }
        }
        Ok(())
    }
}

fn list_tables() -> String {
    let mut text = String::new();
    for TableDescription { name, row, columns, .. } in tables() {
        let _ = writeln!(text, "{name}: {row}");
        for ColumnDescription { name, data_type, description, .. } in columns {
            let line = format!("  {name:24}{data_type:9}{}", description.unwrap_or_default());
            let _ = writeln!(text, "{}", line.trim_end());
        }
    }
    text
}
