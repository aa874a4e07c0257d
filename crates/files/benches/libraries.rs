//! Times each hand-written reader and writer beside the library that it replaces, on one thread.
//! Each pair is first checked to give the same result. Run it with
//! `cargo bench -p thence-files`.

#[allow(dead_code, unused_imports, reason = "only some of the module is timed")]
#[path = "../src/cells/digits.rs"]
mod digits;

#[allow(dead_code, unused_imports, reason = "only some of the module is timed")]
#[path = "../src/input/snappy.rs"]
mod snappy;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, Date32Array, Float64Array, Int64Array, RecordBatch, StringArray,
    TimestampMicrosecondArray,
};
use arrow::compute::concat_batches;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use divan::Bencher;
use fastrand::Rng;
use thence_files::output::{self, Block, Columns, OutputColumn, Target, WriteOptions};

const ROWS: usize = 1 << 17;

fn main() {
    divan::main();
}

#[derive(Clone, Copy, Debug)]
enum Code {
    Ours,
    Library,
}

const BOTH: [Code; 2] = [Code::Ours, Code::Library];

/// Checks that two functions agree, and times the one that `code` names.
fn compare<T: PartialEq>(
    bencher: Bencher,
    code: Code,
    ours: impl Fn() -> T,
    library: impl Fn() -> T,
) {
    assert!(ours() == library(), "the results differ");
    match code {
        Code::Ours => bencher.bench_local(ours),
        Code::Library => bencher.bench_local(library),
    }
}

/// Generates trades in time order. All columns but the last are numbers or times.
fn trades() -> RecordBatch {
    let mut rng = Rng::with_seed(1);
    let rows = || 0..ROWS as i64;
    let times = rows().map(|row| 1_700_000_000_000_000 + row * 250_000 + rng.i64(0..250_000));
    let times = TimestampMicrosecondArray::from_iter_values(times);
    let days = Date32Array::from_iter_values(rows().map(|_| rng.i32(10_000..20_000)));
    let cents = rows().map(|_| f64::from(rng.u32(100..50_000)) / 100.0);
    let prices = Float64Array::from_iter_values(cents);
    let sizes = Int64Array::from_iter_values(rows().map(|_| rng.i64(1..1_000_000) >> rng.u8(..16)));
    let symbols = StringArray::from_iter_values(rows().map(|_| format!("S{}", rng.u32(..5_000))));
    let columns: [(&str, ArrayRef); 5] = [
        ("time", Arc::new(times)),
        ("settles", Arc::new(days)),
        ("price", Arc::new(prices)),
        ("size", Arc::new(sizes)),
        ("symbol", Arc::new(symbols)),
    ];
    RecordBatch::try_from_iter_with_nullable(columns.map(|(name, array)| (name, array, true)))
        .unwrap()
}

fn output_columns(batch: &RecordBatch) -> Vec<OutputColumn> {
    let fields = batch.schema_ref().fields().iter();
    fields.map(|field| OutputColumn::new(field.as_ref().clone())).collect()
}

fn block(batch: &RecordBatch) -> Block {
    Block { rows: batch.num_rows(), groups: vec![Columns::Arrays(batch.columns().to_vec())] }
}

/// Decompresses two pages of one column: 0 for times, 2 for prices.
#[divan::bench(args = BOTH, consts = [0, 2], sample_count = 100)]
fn decompress<const COLUMN: usize>(bencher: Bencher, code: Code) {
    let values = trades().column(COLUMN).to_data().buffers()[0].clone();
    let (first, second) = values.split_at(values.len() / 2);
    let pages = [first, second].map(|page| snap::raw::Encoder::new().compress_vec(page).unwrap());
    let ours = || {
        snappy::decompress(pages.each_ref().map(|text| snappy::Compressed { plain: &[], text }))
            .unwrap()
    };
    let library =
        || pages.each_ref().map(|page| snap::raw::Decoder::new().decompress_vec(page).unwrap());
    compare(bencher, code, ours, library);
}

mod csv {
    use arrow::array::AsArray;
    use arrow::csv::{ReaderBuilder, WriterBuilder};
    use thence_files::input::{PartSize, ReadOptions, Table};
    use thence_files::text::{Decimal, Spelling, convert};
    use thence_runtime::{Pool, Resources};

    use super::*;

    fn write_ours(batch: &RecordBatch) -> Vec<u8> {
        let options = WriteOptions::new(Target::File("trades.csv".into()), None, None).unwrap();
        let (_, encoder) = output::text(&options, &output_columns(batch)).unwrap();
        encoder.encode(block(batch)).unwrap().into_text()
    }

    fn write_library(batch: &RecordBatch, builder: WriterBuilder) -> Vec<u8> {
        let mut writer = builder.build(Vec::with_capacity(64 * ROWS));
        writer.write(batch).unwrap();
        writer.into_inner()
    }

    #[divan::bench(args = BOTH, sample_count = 30)]
    fn write(bencher: Bencher, code: Code) {
        let batch = trades();
        let library = || write_library(&batch, WriterBuilder::new().with_header(false));
        compare(bencher, code, || write_ours(&batch), library);
    }

    fn read_ours(path: &Path, schema: &SchemaRef, pool: &Pool) -> Vec<RecordBatch> {
        let table = Table::open(path, &ReadOptions::default(), pool).unwrap();
        let columns = Vec::from_iter(0..schema.fields().len());
        let size = PartSize { bytes: 1 << 20, text_bytes: 512 << 10, rows: 1 << 20 };
        // As in a job, whose sample has shown the decimal mark.
        let spelling = Spelling { decimal: Some(Decimal::Point), date_order: None };
        let batches = table.scan(&columns, size).map(|slice| {
            let cells = slice.unwrap().load().unwrap().arrays(&columns).unwrap();
            let arrays = cells.into_iter().zip(schema.fields()).map(|(cells, field)| {
                match field.data_type() {
                    DataType::Utf8 => cells,
                    to => convert(cells.as_string(), to, spelling).ok().unwrap(),
                }
            });
            RecordBatch::try_new(schema.clone(), arrays.collect()).unwrap()
        });
        batches.collect()
    }

    fn read_library(path: &Path, schema: &SchemaRef) -> Vec<RecordBatch> {
        let builder = ReaderBuilder::new(schema.clone()).with_header(true).with_batch_size(8_192);
        builder.build(File::open(path).unwrap()).unwrap().map(Result::unwrap).collect()
    }

    /// Batches that are equal if their rows are, however they are cut.
    struct Batches(Vec<RecordBatch>);

    impl PartialEq for Batches {
        fn eq(&self, other: &Self) -> bool {
            let schema = self.0[0].schema();
            concat_batches(&schema, &self.0).unwrap() == concat_batches(&schema, &other.0).unwrap()
        }
    }

    fn read(bencher: Bencher, code: Code, schema: SchemaRef) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("trades.csv");
        std::fs::write(&path, write_library(&trades(), WriterBuilder::new())).unwrap();
        let pool = Pool::new(Resources::new(Some(1 << 30), Some(1), None)).unwrap();
        let ours = || Batches(read_ours(&path, &schema, &pool));
        compare(bencher, code, ours, || Batches(read_library(&path, &schema)));
    }

    #[divan::bench(args = BOTH, sample_count = 30)]
    fn read_text(bencher: Bencher, code: Code) {
        let typed = trades().schema();
        let text =
            typed.fields().iter().map(|field| Field::new(field.name(), DataType::Utf8, true));
        read(bencher, code, Arc::new(Schema::new(Vec::from_iter(text))));
    }

    #[divan::bench(args = BOTH, sample_count = 30)]
    fn read_typed(bencher: Bencher, code: Code) {
        read(bencher, code, trades().schema());
    }
}

mod parquet_pages {
    use arrow::array::UInt32Array;
    use arrow::compute::take_record_batch;
    use bytes::Bytes;
    use parquet::arrow::ArrowWriter;
    use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
    use parquet::basic::Compression;
    use parquet::file::properties::{EnabledStatistics, WriterProperties};
    use thence_files::output::MatchedRows;

    use super::*;

    fn write_library(batch: &RecordBatch) -> Vec<u8> {
        let properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true)
            .set_data_page_row_count_limit(1 << 16)
            .set_write_batch_size(8_192);
        let mut writer =
            ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build())).unwrap();
        writer.write(batch).unwrap();
        writer.into_inner().unwrap()
    }

    fn read_back(file: Vec<u8>) -> RecordBatch {
        let builder = ParquetRecordBatchReaderBuilder::try_new(Bytes::from(file)).unwrap();
        builder.with_batch_size(ROWS).build().unwrap().next().unwrap().unwrap()
    }

    /// Times the encoding of one row group, which ours takes as a `block` and the library as a
    /// `batch`.
    fn encode(
        bencher: Bencher,
        code: Code,
        block: impl Fn() -> Block,
        batch: impl Fn() -> RecordBatch,
    ) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("trades.parquet");
        let options = WriteOptions::new(Target::File(path.clone()), None, None).unwrap();
        let (encoder, mut writer) =
            output::open(&options, &output_columns(&batch()), folder.path()).unwrap();
        writer.write(encoder.encode(block()).unwrap()).unwrap();
        writer.finish().unwrap();
        assert!(read_back(std::fs::read(path).unwrap()) == read_back(write_library(&batch())));
        match code {
            Code::Ours => bencher.bench_local(|| encoder.encode(block()).unwrap()),
            Code::Library => bencher.bench_local(|| write_library(&batch())),
        }
    }

    fn numbers() -> RecordBatch {
        trades().project(&[0, 1, 2, 3]).unwrap()
    }

    #[divan::bench(args = BOTH, sample_count = 30)]
    fn plain_rows(bencher: Bencher, code: Code) {
        let batch = numbers();
        encode(bencher, code, || block(&batch), || batch.clone());
    }

    /// The right columns of an as-of join, in which each right row matches twenty left rows.
    #[divan::bench(args = BOTH, sample_count = 30)]
    fn repeated_rows(bencher: Bencher, code: Code) {
        let batch = numbers();
        let indices = UInt32Array::from_iter_values((0..ROWS as u32).map(|row| row / 20));
        let matched_rows = MatchedRows::new(batch.columns().to_vec(), ROWS);
        let group = || Columns::Matched {
            matched_rows: matched_rows.clone(),
            columns: 0..batch.num_columns(),
            row_indices: indices.clone(),
        };
        let block = || Block { rows: ROWS, groups: vec![group()] };
        encode(bencher, code, block, || take_record_batch(&batch, &indices).unwrap());
    }
}

mod text {
    use arrow::array::AsArray;
    use arrow::datatypes::{Date32Type, Float64Type, Int64Type, TimestampMicrosecondType};
    use arrow::util::display::{ArrayFormatter, FormatOptions};
    use thence_kernels::calendar::DAY;

    use super::*;

    fn lines<T: Copy>(values: &[T], push: impl Fn(&mut Vec<u8>, T)) -> Vec<u8> {
        let mut out = Vec::with_capacity(32 * values.len());
        for &value in values {
            push(&mut out, value);
            out.push(b'\n');
        }
        out
    }

    fn lines_by_arrow(array: &ArrayRef) -> Vec<u8> {
        let formatter = ArrayFormatter::try_new(array, &FormatOptions::new()).unwrap();
        let mut out = String::with_capacity(32 * array.len());
        for row in 0..array.len() {
            formatter.value(row).write(&mut out).unwrap();
            out.push('\n');
        }
        out.into_bytes()
    }

    #[divan::bench(args = BOTH)]
    fn integers(bencher: Bencher, code: Code) {
        let batch = trades();
        let values = batch["size"].as_primitive::<Int64Type>().values();
        let itoa = |out: &mut Vec<u8>, value: i64| {
            out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
        };
        compare(bencher, code, || lines(values, digits::push_integer), || lines(values, itoa));
    }

    #[divan::bench(args = BOTH)]
    fn prices(bencher: Bencher, code: Code) {
        let batch = trades();
        let values = batch["price"].as_primitive::<Float64Type>().values();
        let zmij = |out: &mut Vec<u8>, value: f64| {
            out.extend_from_slice(zmij::Buffer::new().format(value).as_bytes());
        };
        compare(bencher, code, || lines(values, digits::push_float), || lines(values, zmij));
    }

    #[divan::bench(args = BOTH, sample_count = 30)]
    fn dates(bencher: Bencher, code: Code) {
        let array = &trades()["settles"];
        let days = array.as_primitive::<Date32Type>().values();
        let ours = || lines(days, |out, day| digits::push_date(out, day.into()));
        compare(bencher, code, ours, || lines_by_arrow(array));
    }

    #[divan::bench(args = BOTH, sample_count = 30)]
    fn timestamps(bencher: Bencher, code: Code) {
        let array = &trades()["time"];
        let micros = array.as_primitive::<TimestampMicrosecondType>().values();
        let push = |out: &mut Vec<u8>, micros: i64| {
            digits::push_date(out, micros * 1_000 / DAY);
            digits::push_clock(out, micros * 1_000 % DAY);
        };
        compare(bencher, code, || lines(micros, push), || lines_by_arrow(array));
    }
}
