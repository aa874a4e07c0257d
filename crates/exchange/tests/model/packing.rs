//! Every value comes out of a packet bit for bit.

use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, DictionaryArray, Int64Array, StringArray, make_array};
use arrow::buffer::{Buffer, NullBuffer};
use arrow::datatypes::{DataType, Int32Type, IntervalUnit, TimeUnit};
use fastrand::Rng;
use thence_exchange::{Arrival, Notes};

use crate::network::Network;
use crate::seeds;

/// Sends a column and receives it. Returns how many bytes its packet had.
fn assert_round_trip(array: ArrayRef, seed: u64) -> usize {
    let mut network = Network::new(&[1]);
    let arrays = [array.clone()];
    let sent = network
        .run(0, 0, |outbox| outbox.put(outbox.partitioner.whole(&arrays, array.len(), Some(0))?));
    sent.unwrap();
    let mailbox = &network.sent[0][0];
    let batch = mailbox
        .inbox(&Notes::default())
        .rows(Arrival::InTurn)
        .next()
        .unwrap()
        .unwrap()
        .unpack()
        .unwrap();
    // Arrow compares the bytes of values, so NaNs and signed zeros count.
    assert_eq!(batch.column(0).to_data(), array.to_data(), "seed {seed}");
    mailbox.0[0][0].len()
}

/// Builds a column from its values' bytes, with random nulls and a random offset.
fn column(rng: &mut Rng, data_type: DataType, values: Buffer) -> ArrayRef {
    let rows = values.len() / data_type.primitive_width().unwrap();
    let nulls = rng.bool().then(|| (0..rows).map(|_| rng.u8(..4) > 0).collect::<NullBuffer>());
    let data = ArrayData::builder(data_type).len(rows).nulls(nulls).add_buffer(values);
    let start = rng.usize(..rows.min(10));
    make_array(data.build().unwrap()).slice(start, rows - start)
}

/// Returns a walk that starts at an extreme, and has one step at the edge of a narrower type.
fn walk(rng: &mut Rng) -> Vec<i64> {
    let starts = [0, i64::MIN, i64::MAX, i32::MIN.into(), i32::MAX.into(), 1 << 51, 1 << 53];
    let mut value = rng.choice(starts).unwrap();
    let rows = rng.choice([1, 2, 40, 1_024, 1_025, 2_100]).unwrap();
    let anywhere = rng.usize(..rows);
    let long_step_at = rng.choice([anywhere, 1_023, 1_024, 1_025, rows - 1]).unwrap();
    let edge = (1i64 << rng.choice([7, 15, 31, 32, 62]).unwrap()) + rng.i64(-1..=1);
    let long_step = if rng.bool() { edge } else { -edge };
    let step = |row| {
        value = value.wrapping_add(if row == long_step_at { long_step } else { rng.i64(-3..=3) });
        value
    };
    (0..rows).map(step).collect()
}

#[test]
fn integers_and_times_survive_at_the_extremes() {
    let zoned = DataType::Timestamp(TimeUnit::Nanosecond, Some("America/New_York".into()));
    let wide = [
        DataType::Int64,
        DataType::UInt64,
        zoned,
        DataType::Duration(TimeUnit::Second),
        DataType::Decimal64(18, 2),
        DataType::Interval(IntervalUnit::DayTime),
    ];
    let narrow = [
        DataType::Int32,
        DataType::UInt32,
        DataType::Date32,
        DataType::Float32,
        DataType::Interval(IntervalUnit::YearMonth),
    ];
    for seed in seeds() {
        let rng = &mut Rng::with_seed(seed);
        for data_type in &wide {
            let values = Buffer::from_vec(walk(rng));
            assert_round_trip(column(rng, data_type.clone(), values), seed);
        }
        for data_type in &narrow {
            let values: Vec<_> = walk(rng).into_iter().map(|value| value as i32).collect();
            assert_round_trip(column(rng, data_type.clone(), Buffer::from_vec(values)), seed);
        }
    }
}

#[test]
fn floats_survive_with_any_odd_value_among_them() {
    let odd = [-0.0, f64::NAN, -f64::NAN, f64::INFINITY, f64::MIN, 5e-324, 0.1 + 0.2, 1e-7, 1.0];
    for seed in seeds() {
        let rng = &mut Rng::with_seed(seed);
        for odd_value in odd {
            let scale = rng.choice([1.0, 100.0, 1e4, 1e6]).unwrap();
            let mut values: Vec<_> =
                walk(rng).into_iter().map(|value| value as f64 / scale).collect();
            let row = rng.usize(..values.len());
            values[row] = odd_value;
            assert_round_trip(column(rng, DataType::Float64, Buffer::from_vec(values)), seed);
        }
    }
}

#[test]
fn text_and_dictionaries_survive() {
    let words = [Some("é"), None, Some(""), Some("é")];
    assert_round_trip(Arc::new(StringArray::from_iter(words).slice(1, 3)), 0);
    assert_round_trip(Arc::new(DictionaryArray::<Int32Type>::from_iter(words)), 0);
}

#[test]
fn small_steps_take_a_byte_each() {
    let times = Int64Array::from_iter_values((0..10_000).map(|row| (1 << 60) + 100 * row));
    assert!(assert_round_trip(Arc::new(times), 0) < 13_000);
}
