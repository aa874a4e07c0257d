//! What is written to segments is read back, for any selection of rows.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Float64Array, Int64Array, ListArray, RecordBatch, StringArray,
};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{cast, filter};
use arrow::datatypes::Int64Type;
use fastrand::Rng;
use thence_error::ErrorCode;
use thence_simulation::Disk;
use thence_store::{Change, Drafts, Label, Segment, SegmentWriter, SelectedRows, Type};

use crate::fixture::*;

const ROWS: usize = 30_000;

/// Returns a column for each way of encoding one, with nulls.
fn columns(rng: &mut Rng) -> Vec<ArrayRef> {
    let numbers = Vec::from_iter((0..ROWS).map(|_| (rng.u8(..9) > 0).then(|| rng.i64(0..1 << 40))));
    let cells = || numbers.iter().copied();
    let lists = cells().map(|cell| cell.map(|number| vec![Some(number); number as usize % 3]));
    vec![
        Arc::new(Int64Array::from_iter(cells())),
        Arc::new(Int64Array::from_iter(cells().map(|cell| Some(cell? % 7 * 1_000)))),
        Arc::new(Float64Array::from_iter(cells().map(|cell| Some(cell? as f64 / 3.0)))),
        Arc::new(StringArray::from_iter(cells().map(|cell| Some(format!("k{}", cell? % 5))))),
        Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(lists)),
    ]
}

/// Returns a disk whose table `t` has these columns, in segments of several row groups.
fn stored(columns: &[ArrayRef]) -> Disk {
    let disk = Disk::default();
    let database = open(&disk);
    let types = Vec::from_iter(columns.iter().map(|array| Type::of(array.data_type()).unwrap()));
    create(&database, definition("t", &types)).unwrap();
    let table = table(&database, "t").unwrap();
    let drafts = Drafts::new(&table);
    let fields = layout(&table.snapshot().unwrap()).fields[..columns.len()].to_vec();
    let named = fields.iter().map(|field| field.name.clone()).zip(columns.to_vec());
    let batch = RecordBatch::try_from_iter(named).unwrap();
    let like = Segment::default();
    let writer =
        SegmentWriter { drafts: &drafts, fields, like, segment_rows: 20_000, group_bytes: 1 << 19 };
    let appended = writer.write(&pool(), [Ok((Label::default(), batch))].into_iter()).unwrap();
    let change = Change { appended, ..Change::default() };
    assert!(table.commit(&drafts, change, None, |_, _| Ok(true)).unwrap());
    disk
}

#[test]
fn any_selection_of_any_column_reads_back() {
    let mut rng = Rng::with_seed(1);
    let columns = columns(&mut rng);
    let table = table(&open(&stored(&columns)), "t").unwrap();
    let manifest = table.snapshot().unwrap();
    let ordinals = Vec::from_iter(manifest.all().map(|segment| segment.ordinals()));
    assert_eq!(ordinals, [0..20_000, 20_000..30_000]);
    assert!(table.stretches(&manifest.segments[0], ROWS).unwrap().len() > 1);
    let fields = layout(&manifest).fields;
    for segment in &manifest.segments {
        for one_in in [1, 2, 1_000, 1, 50, 5_000] {
            let start = rng.usize(..segment.rows as usize);
            let range = start..rng.usize(start + 1..=segment.rows as usize);
            let mask = BooleanBuffer::collect_bool(range.len(), |_| rng.usize(..one_in) == 0);
            let selection =
                SelectedRows { range: range.clone(), mask: (one_in > 1).then(|| mask.clone()) };
            for (field, column) in fields.iter().zip(&columns) {
                let rows = column.slice(segment.base as usize + start, range.len());
                let expected = filter(&rows, &BooleanArray::from(mask.clone())).unwrap();
                let found = table.read(segment, field, &selection, rng.bool()).unwrap();
                assert_eq!(&cast(&found, column.data_type()).unwrap(), &expected, "{}", field.name);
            }
        }
    }
}

#[test]
fn a_damaged_byte_is_an_error_and_never_another_value() {
    let column: ArrayRef = Arc::new(Int64Array::from_iter_values((0..50).map(|row| row * row)));
    let disk = stored(std::slice::from_ref(&column));
    let name = files(&disk, ".parquet").pop().unwrap();
    let whole = disk.files.lock().unwrap()[&name].clone();
    for offset in (0..whole.len()).step_by(5) {
        let mut damaged = whole.to_vec();
        damaged[offset] ^= 0x10;
        disk.files.lock().unwrap().insert(name.clone(), damaged.into());
        let table = table(&open(&disk), "t").unwrap();
        let error = values_in(&table, &table.snapshot().unwrap()).unwrap_err();
        assert_eq!(error.code, Some(ErrorCode::DamagedDatabase), "at byte {offset}");
    }
}
