//! The leaves of a plan: files, series and literal rows. Each gives its rows in input order.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, NullArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use thence_files::input::{Part, PartSize, Size, Slice};
use thence_files::output::Compression;
use thence_files::text::{Misread, convert, trim};
use thence_files::{Error, Resources, Result, ready, then};

use super::batch::{Column, Lineage};
use super::node::{Batches, Operator, Output};
use super::{Batch, Cx, Job, Node, lock};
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
        let copyable =
            copies.map(|codec| table.copyable(columns, (columns, scan.part_size(true)), codec));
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
        let notices =
            columns.iter().filter_map(|&column| readings[column].notice.clone()).collect();
        Ok(Node::new(label, scan, Vec::new(), outputs).sized(Some(size)).noticing(notices))
    }

    fn part_size(&self, coarse: bool) -> PartSize {
        let text_bytes = self.part_bytes.div_ceil(4).min(if coarse { 8 << 20 } else { 1 << 20 });
        PartSize { bytes: self.part_bytes, text_bytes, rows: 1 << 21 }
    }

    /// Text is converted now, since any cell may prove a guess wrong. Other columns can wait.
    fn read<'a>(&self, part: Part<'a>, job: &Job) -> Result<Batch<'a>> {
        job.progress.advance(part.rows());
        part.unreadable().try_for_each(|row| lock(&job.rejected).add(row.error, row.text))?;
        let part = Arc::new(part);
        let columns = self
            .columns
            .iter()
            .map(|&column| Column::Stored(part.clone(), column, Arc::default()))
            .collect();
        let mut batch =
            Batch { rows: part.rows(), columns, lineage: Some(Lineage { part, rows: None }) };
        for (place, &column) in self.columns.iter().enumerate() {
            let (reading, name) =
                (&self.file.columns[column], self.file.table.columns()[column].name());
            let work = |batch: &Batch<'a>| typed(&batch.array(place)?, reading);
            let array = match reading.spelling {
                None => continue,
                // A guess that fails is not the row's fault.
                Some(_) if reading.is_guess => work(&batch)?,
                Some(_) => batch.attempt(job.aside(), work, |error, _| error.in_column(name))?,
            };
            batch.columns[place] = Column::Array(array);
        }
        Ok(batch)
    }
}

fn typed(cells: &ArrayRef, reading: &Reading) -> Result<ArrayRef> {
    let cells = cast(cells, &DataType::Utf8)?;
    let cells = cells.as_string::<i32>();
    let converted = match reading.data_type {
        DataType::Null => match cells.iter().flatten().find(|cell| !trim(cell).is_empty()) {
            Some(cell) => Err(Misread::Misfit.fault(0, cell)),
            None => Ok(Arc::new(NullArray::new(cells.iter().len())) as ArrayRef),
        },
        _ => convert(cells, &reading.data_type, reading.spelling.unwrap_or_default()),
    };
    converted.map_err(|fault| -> Error { fault.error })
}

impl Operator for Scan {
    fn scan<'s, 'a>(&'a self, _: &'a Node, cx: Cx<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let (table, job) = (&self.file.table, cx.job);
        let slices = table.scan(&self.columns, self.part_size(cx.coarse));
        let numbered = slices.enumerate().map(|(index, slice)| Ok((index, slice?)));
        Ok(then(ready(numbered), move |(index, slice): (usize, Slice<'a>)| {
            let part = slice.load()?;
            if part.tally() != Default::default() {
                lock(&job.tallies)
                    .entry(table.name().to_owned())
                    .or_default()
                    .insert(index, part.tally());
            }
            self.read(part, job)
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
