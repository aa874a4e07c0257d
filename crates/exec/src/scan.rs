//! The leaves of a plan: files, series and literal rows. Each gives its rows in input order.

mod cells;

use std::sync::{Arc, Mutex};

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use thence_error::{Result, lock};
use thence_files::input::{Part, PartSize, Size, Slice, Table};
use thence_files::output::Compression;
use thence_plan::file_table::{ColumnReading, FileTable};
use thence_plan::logical::Series;
use thence_runtime::{Resources, ready, then};

use self::cells::{typed, with_days_ended};
use crate::batch::{BatchColumn, RowOrigins};
use crate::context::{BatchSize, ScanContext};
use crate::node::{Batches, NodeColumn, Operator};
use crate::{Batch, Node, Rejected};

/// The number of rows in a batch whose size is not set by a file.
pub const BATCH_ROWS: usize = 1 << 16;

pub struct Scan {
    file: FileTable,
    /// Indices into the file's column readings.
    columns: Vec<usize>,
    /// The table's columns that those readings decode.
    scanned: Vec<usize>,
    part_bytes: usize,
}

impl Scan {
    /// `copies` is the compression of a Parquet output that could take stored chunks. `joins` is
    /// how many joins have parts in flight at once.
    pub fn node(
        file: FileTable,
        columns: Vec<usize>,
        resources: &Resources,
        copies: Option<Option<Compression>>,
        joins: usize,
    ) -> Result<Node> {
        if let Some(frames) = &file.request.frames {
            return Err(frames.is_not_whole());
        }
        file.check_settled(&columns)?;
        let scanned = file.table_columns(&columns);
        let part_bytes = resources.part_bytes.min(resources.memory / 12 / joins.max(1));
        let scan = Self { file, columns, scanned, part_bytes };
        let Self { file: FileTable { table, columns: readings, .. }, columns, scanned, .. } = &scan;
        let copyable = copies
            .filter(|_| scan.file.share.is_none())
            .map(|codec| table.copyable(scanned, scanned, scan.part_size(BatchSize::Large), codec));
        let output = |(index, &column): (usize, &usize)| {
            let ColumnReading { column, data_type, spelling, .. } = &readings[column];
            let origin = spelling.is_none().then(|| table.columns()[*column].clone());
            let is_copyable =
                origin.is_some() && copyable.as_ref().is_some_and(|flags| flags[index]);
            NodeColumn { data_type: data_type.clone(), origin, is_copyable }
        };
        let outputs = columns.iter().enumerate().map(output).collect();
        let names: Vec<&str> =
            scanned.iter().map(|&column| table.columns()[column].name()).collect();
        let label = format!("Scan {}: {}", table.name(), names.join(", "));
        let size = table.size(scanned);
        let tasks = scan.file.share.map_or(1, |share| share.count as u64);
        let size = Size { rows: size.rows.div_ceil(tasks), bytes: size.bytes.div_ceil(tasks) };
        let notices =
            columns.iter().filter_map(|&column| readings[column].notice.clone()).collect();
        Ok(Node::new(label, scan, Vec::new(), outputs).sized(Some(size)).noticing(notices))
    }

    /// The columns that are decoded only when they are read.
    pub fn stored_columns(&self) -> impl Iterator<Item = (&Table, usize)> {
        let readings = self.columns.iter().map(|&column| &self.file.columns[column]);
        // Two scans of a lazy frame may give its rows in different orders.
        readings
            .filter(|reading| reading.spelling.is_none() && self.file.request.lazy.is_none())
            .map(|reading| (&*self.file.table, reading.column))
    }

    fn part_size(&self, batch_size: BatchSize) -> PartSize {
        let text_bytes = self.part_bytes.div_ceil(4).min(if batch_size == BatchSize::Large {
            8 << 20
        } else {
            1 << 20
        });
        PartSize { bytes: self.part_bytes, text_bytes, rows: 1 << 21 }
    }
}

/// Makes a batch of some of a part's columns. Text is converted now, since any cell may prove a
/// guessed type wrong. The other columns are decoded when they are read.
pub fn read_part<'a>(
    part: Part<'a>,
    columns: &[(usize, &ColumnReading)],
    rejected: Option<&Mutex<Rejected>>,
) -> Result<Batch<'a>> {
    part.unreadable().try_for_each(|row| {
        rejected.map_or(Err(row.error.clone()), |rejected| lock(rejected).add(row.error, row.text))
    })?;
    let part = Arc::new(part);
    let stored = columns
        .iter()
        .map(|&(column, _)| BatchColumn::Stored(part.clone(), column, Arc::default()))
        .collect();
    let mut batch = Batch {
        rows: part.rows(),
        columns: stored,
        lineage: Some(RowOrigins { part: part.clone(), rows: None }),
    };
    for (index, &(column, reading)) in columns.iter().enumerate() {
        let Some(spelling) = reading.spelling else { continue };
        // A row that has been rejected is still in the part.
        let is_plain =
            reading.data_type.is_primitive() && !reading.is_waited_for && !reading.ends_days;
        if is_plain
            && batch.rows == part.rows()
            && let Some(array) = part.converted(column, &reading.data_type, spelling)
        {
            batch.columns[index] = BatchColumn::Array(array);
            continue;
        }
        // Times that have been parsed for the query need not be parsed again for a table.
        let is_parsed = |(other, first): &(usize, &ColumnReading)| {
            *other == column && first.data_type == reading.data_type && !first.ends_days
        };
        let parsed =
            reading.ends_days.then(|| columns[..index].iter().position(is_parsed)).flatten();
        let work = |batch: &Batch<'a>| match parsed {
            Some(parsed) => {
                let cells = cast(&batch.array(index)?, &DataType::Utf8)?;
                with_days_ended(batch.array(parsed)?, cells.as_string(), reading)
            }
            None => typed(&batch.array(index)?, reading),
        };
        let array = match reading.rests_on_sample() {
            // A guess that fails is not the row's fault.
            true => work(&batch)?,
            false => {
                batch.attempt(rejected, work, |error, _| error.in_column(part.name(column)))?
            }
        };
        batch.columns[index] = BatchColumn::Array(array);
    }
    Ok(batch)
}

impl Operator for Scan {
    fn scan<'s, 'a>(&'a self, _: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let table = &self.file.table;
        let query = cx.query;
        let slices =
            table.scan_share(&self.scanned, self.part_size(cx.batch_size), self.file.share);
        let first = self.file.share.map_or(0, |share| share.index << 32);
        let numbered = (first..).zip(slices).map(|(index, slice)| Ok((index, slice?)));
        Ok(then(ready(numbered), move |(index, slice): (usize, Slice<'a>)| {
            let part = slice.load()?;
            if part.tally() != Default::default() {
                lock(&query.tallies)
                    .entry(table.name().to_owned())
                    .or_default()
                    .insert(index, part.tally());
            }
            query.progress.advance(part.rows());
            let readings = self.columns.iter().map(|&column| &self.file.columns[column]);
            let columns: Vec<_> = readings.map(|reading| (reading.column, reading)).collect();
            let mut batch = read_part(part, &columns, query.rejected_rows())?;
            for stored in &mut batch.columns {
                if let BatchColumn::Stored(part, column, decoded) = stored {
                    *decoded = query.shared_columns.get(table, part, *column);
                }
            }
            Ok(batch)
        }))
    }
}

/// The operator that generates a [`Series`].
pub struct Count(pub Series);

impl Count {
    pub fn node(self, outputs: Vec<NodeColumn>) -> Node {
        let rows = self.0.rows;
        Node::new(format!("Range of {rows}"), self, Vec::new(), outputs)
            .sized(Some(Size { rows, bytes: rows.saturating_mul(8) }))
    }
}

impl Operator for Count {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let Series { start, step, rows } = self.0;
        let query = cx.query;
        let batch_rows = (query.piece_bytes() / 64).clamp(1, BATCH_ROWS);
        Ok(then(ready((0..rows).step_by(batch_rows).map(Ok)), move |first: u64| {
            let indices = first..rows.min(first.saturating_add(batch_rows as u64));
            let values = Int64Array::from_iter_values(
                indices.map(|index| start.wrapping_add(step.wrapping_mul(index as i64))),
            );
            let rows = values.len();
            query.progress.advance(rows);
            Ok(Batch::new(vec![Arc::new(values) as ArrayRef; node.outputs.len()], rows))
        }))
    }
}

/// Rows that the query spells out.
pub struct LiteralRows(pub RecordBatch);

impl Operator for LiteralRows {
    fn scan<'s, 'a>(&'a self, _: &'a Node, _: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        Ok(ready([Ok(self.0.clone().into())].into_iter()))
    }
}
