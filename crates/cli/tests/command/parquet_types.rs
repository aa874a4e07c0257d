//! From Parquet to Parquet, every type survives on both sides.

use std::fs::File;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, ListArray, RecordBatch, StructArray, UInt32Array};
use arrow::compute::{cast, concat_batches, take};
use arrow::datatypes::{DataType, Int32Type, TimeUnit};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use crate::folder::Folder;

fn columns(rows: i64) -> Vec<ArrayRef> {
    let values = || (0..rows).map(|row| (row % 5 != 2).then_some(row % 100));
    let numbers: ArrayRef = Arc::new(values().collect::<Int64Array>());
    let lists = values().map(|value| value.map(|n| vec![Some(n as i32); n as usize % 3]));
    let list: ArrayRef = Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(lists));
    let nested = StructArray::try_from(vec![("n", numbers.clone()), ("l", list.clone())]).unwrap();
    let types = "Boolean;Int8;UInt16;Int32;UInt32;UInt64;Float32;Float64;Decimal128(12, 3);\
        Decimal256(50, 2);Utf8;LargeUtf8;Utf8View;Binary;Date32;Dictionary(Int16, Utf8);\
        Duration(Microsecond);Time64(Nanosecond);Timestamp(Millisecond, None)";
    let zoned = DataType::Timestamp(TimeUnit::Nanosecond, Some("Asia/Tokyo".into()));
    let types = types.split(';').map(|name| name.parse().unwrap()).chain([zoned]);
    types.map(|to| cast(&numbers, &to).unwrap()).chain([list, Arc::new(nested) as _]).collect()
}

fn write(folder: &Folder, side: &str, times: Int64Array, columns: &[ArrayRef]) {
    let named = columns.iter().enumerate().map(|(i, array)| (format!("{side}{i}"), array.clone()));
    let named = named.chain([(side.to_owned(), Arc::new(times) as _)]);
    let batch = RecordBatch::try_from_iter(named).unwrap();
    let file = File::create(folder.path(&format!("{side}.parquet"))).unwrap();
    let options = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    let mut writer = ArrowWriter::try_new(file, batch.schema(), Some(options)).unwrap();
    writer.write(&batch).unwrap();
    writer.close().unwrap();
}

#[test]
fn every_type_survives() {
    // More rows than a page holds, with right rows that stand for runs of every length.
    const ROWS: i64 = 70_000;
    let folder = Folder::new();
    let left = columns(ROWS);
    let right = columns(370);
    write(&folder, "l", (0..ROWS).collect(), &left);
    write(&folder, "r", (0..370).map(|row| 10 + row * (row + 1) / 2).collect(), &right);
    let last_known = |at: u32| (0..370).take_while(|row| 10 + row * (row + 1) / 2 <= at).last();
    let picks: UInt32Array = (0..ROWS as u32).map(last_known).collect();

    for flags in ["", "--compression zstd", "--memory 1MB --compression none"] {
        folder.run(&format!("join l.parquet r.parquet --at l --known r -o o.parquet {flags}"));
        let file = File::open(folder.path("o.parquet")).unwrap();
        let batches = ParquetRecordBatchReader::try_new(file, 1 << 20).unwrap();
        let batches: Vec<_> = batches.map(Result::unwrap).collect();
        let out = concat_batches(batches[0].schema_ref(), &batches).unwrap();
        for (index, (left, right)) in left.iter().zip(&right).enumerate() {
            let name = left.data_type();
            let right = take(right, &picks, None).unwrap();
            assert!(*out[&*format!("l{index}")] == **left, "left {name} with {flags:?}");
            assert!(*out[&*format!("r{index}")] == *right, "right {name} with {flags:?}");
        }
    }
}
