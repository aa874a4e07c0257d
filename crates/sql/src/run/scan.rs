//! The leaves of a plan: files, series and literal rows. Each gives its rows in input order.

use std::sync::{Arc, Mutex};

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, NullArray, RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use thence_files::input::{Part, PartSize, Size, Slice};
use thence_files::output::Compression;
use thence_files::text::{Misread, Spelling, convert, trim};
use thence_files::{Error, Fault, Resources, Result, ready, then};

use super::batch::{Column, Lineage};
use super::node::{Batches, Operator, Output};
use super::{Batch, Cx, Node, Rejected, lock};
use crate::inputs::{FileTable, Reading};
use crate::plan::Series;

/// The rows in a batch that no file has cut.
pub const BATCH_ROWS: usize = 1 << 16;

pub struct Scan {
    file: FileTable,
    columns: Vec<usize>,
    part_bytes: usize,
}

impl Scan {
    /// `copies` is the compression of a Parquet output that could take stored chunks.
    pub fn node(
        file: FileTable,
        columns: Vec<usize>,
        resources: &Resources,
        copies: Option<Option<Compression>>,
    ) -> Result<Node> {
        file.check_settled(&columns)?;
        let scan =
            Self { file, columns, part_bytes: resources.part_bytes.min(resources.memory / 12) };
        let Self { file: FileTable { table, columns: readings, .. }, columns, .. } = &scan;
        let copyable = copies
            .filter(|_| scan.file.share.is_none())
            .map(|codec| table.copyable(columns, (columns, scan.part_size(true)), codec));
        let output = |(place, &column): (usize, &usize)| {
            let origin =
                readings[column].spelling.is_none().then(|| table.columns()[column].clone());
            let is_copyable = origin.is_some() && copyable.as_ref().is_some_and(|all| all[place]);
            Output { data_type: readings[column].data_type.clone(), origin, is_copyable }
        };
        let outputs = columns.iter().enumerate().map(output).collect();
        let names: Vec<&str> =
            columns.iter().map(|&column| table.columns()[column].name()).collect();
        let (label, size) =
            (format!("Scan {}: {}", table.name(), names.join(", ")), table.size(columns));
        let tasks = scan.file.share.map_or(1, |own| own.count as u64);
        let size = Size { rows: size.rows.div_ceil(tasks), bytes: size.bytes.div_ceil(tasks) };
        let notices =
            columns.iter().filter_map(|&column| readings[column].notice.clone()).collect();
        Ok(Node::new(label, scan, Vec::new(), outputs).sized(Some(size)).noticing(notices))
    }

    fn part_size(&self, coarse: bool) -> PartSize {
        let text_bytes = self.part_bytes.div_ceil(4).min(if coarse { 8 << 20 } else { 1 << 20 });
        PartSize { bytes: self.part_bytes, text_bytes, rows: 1 << 21 }
    }
}

/// Some of a part's columns. Text is converted now, since any cell may prove a guess wrong, and
/// the rest can wait.
pub fn read_part<'a>(
    part: Part<'a>,
    columns: &[(usize, &Reading)],
    aside: Option<&Mutex<Rejected>>,
) -> Result<Batch<'a>> {
    part.unreadable().try_for_each(|row| {
        aside.map_or(Err(row.error.clone()), |aside| lock(aside).add(row.error, row.text))
    })?;
    let part = Arc::new(part);
    let stored = columns
        .iter()
        .map(|&(column, _)| Column::Stored(part.clone(), column, Arc::default()))
        .collect();
    let mut batch = Batch {
        rows: part.rows(),
        columns: stored,
        lineage: Some(Lineage { part: part.clone(), rows: None }),
    };
    for (place, &(column, reading)) in columns.iter().enumerate() {
        let work = |batch: &Batch<'a>| typed(&batch.array(place)?, reading);
        let array = match reading.spelling {
            None => continue,
            // A guess that fails is not the row's fault.
            Some(_) if reading.is_guess => work(&batch)?,
            Some(_) => batch.attempt(aside, work, |error, _| error.in_column(part.name(column)))?,
        };
        batch.columns[place] = Column::Array(array);
    }
    Ok(batch)
}

/// Times of which some may have a zone, and some none.
fn in_utc(cells: &StringArray, to: &DataType, spelling: Spelling) -> Result<ArrayRef, Fault> {
    let DataType::Timestamp(unit, zone) = to else { return convert(cells, to, spelling) };
    let other = DataType::Timestamp(*unit, zone.is_none().then(|| "UTC".into()));
    let failure = |cause| Fault { row: 0, error: Error::from(cause) };
    convert(cells, to, spelling).or_else(|fault| match convert(cells, &other, spelling) {
        Ok(times) => cast(&times, to).map_err(failure),
        Err(_) if cells.len() == 1 => Err(fault),
        Err(_) => {
            let middle = cells.len() / 2;
            let (first, second) = (
                in_utc(&cells.slice(0, middle), to, spelling)?,
                in_utc(&cells.slice(middle, cells.len() - middle), to, spelling)?,
            );
            arrow::compute::concat(&[&first, &second]).map_err(failure)
        }
    })
}

fn typed(cells: &ArrayRef, reading: &Reading) -> Result<ArrayRef> {
    let cells = cast(cells, &DataType::Utf8)?;
    let cells = cells.as_string::<i32>();
    let converted = match reading.data_type {
        DataType::Null => match cells.iter().flatten().find(|cell| !trim(cell).is_empty()) {
            Some(cell) => Err(Misread::Misfit.fault(0, cell)),
            None => Ok(Arc::new(NullArray::new(cells.len())) as ArrayRef),
        },
        _ if reading.is_lenient => {
            in_utc(cells, &reading.data_type, reading.spelling.unwrap_or_default())
        }
        _ => convert(cells, &reading.data_type, reading.spelling.unwrap_or_default()),
    };
    converted.map_err(|fault| -> Error { fault.error })
}

impl Operator for Scan {
    fn scan<'s, 'a>(&'a self, _: &'a Node, cx: Cx<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let (table, job) = (&self.file.table, cx.job);
        let slices = table.scan_share(&self.columns, self.part_size(cx.coarse), self.file.share);
        let first = self.file.share.map_or(0, |own| own.index << 32);
        let numbered = (first..).zip(slices).map(|(index, slice)| Ok((index, slice?)));
        Ok(then(ready(numbered), move |(index, slice): (usize, Slice<'a>)| {
            let part = slice.load()?;
            if part.tally() != Default::default() {
                lock(&job.tallies)
                    .entry(table.name().to_owned())
                    .or_default()
                    .insert(index, part.tally());
            }
            job.progress.advance(part.rows());
            read_part(
                part,
                &self.columns.iter().map(|&own| (own, &self.file.columns[own])).collect::<Vec<_>>(),
                job.aside(),
            )
        }))
    }
}

pub struct Count(pub Series);

impl Count {
    pub fn node(self, outputs: Vec<Output>) -> Node {
        let rows = self.0.rows;
        Node::new(format!("Range of {rows}"), self, Vec::new(), outputs)
            .sized(Some(Size { rows, bytes: rows.saturating_mul(8) }))
    }
}

impl Operator for Count {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: Cx<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let (Series { start, step, rows }, job) = (self.0, cx.job);
        let most = (job.piece_bytes() / 64).clamp(1, BATCH_ROWS);
        Ok(then(ready((0..rows).step_by(most).map(Ok)), move |first: u64| {
            let places = first..rows.min(first.saturating_add(most as u64));
            let values = Int64Array::from_iter_values(
                places.map(|place| start.wrapping_add(step.wrapping_mul(place as i64))),
            );
            let rows = values.len();
            job.progress.advance(rows);
            Ok(Batch::new(vec![Arc::new(values) as ArrayRef; node.outputs.len()], rows))
        }))
    }
}

/// Rows that the query spells out.
pub struct Literal(pub RecordBatch);

impl Operator for Literal {
    fn scan<'s, 'a>(&'a self, _: &'a Node, _: Cx<'s, 'a>) -> Result<Batches<'s, 'a>> {
        Ok(ready([Ok(self.0.clone().into())].into_iter()))
    }
}
