//! A shuffle by key and a merge give the rows in the order that one machine would.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, UInt32Array};
use arrow::compute::take_arrays;
use arrow::datatypes::{Int64Type, UInt64Type};
use fastrand::Rng;
use thence_exchange::{Arrival, Notes, NullKeys, RowIndices};
use thence_kernels::Keys;

use crate::network::{Network, integers};
use crate::seeds;

/// How many rows the middle stage makes of a row, as a filter or a join would.
fn copies(id: i64) -> usize {
    [1, 0, 3, 1, 1][id as usize % 5]
}

/// Returns a stage's tasks in a random order, with some of them twice.
fn schedule(rng: &mut Rng, tasks: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..tasks).flat_map(|task| vec![task; rng.usize(1..=2)]).collect();
    rng.shuffle(&mut order);
    order
}

#[test]
fn order_survives_any_schedule_and_tasks_that_run_twice() {
    for seed in seeds() {
        let rng = &mut Rng::with_seed(seed);
        let tasks: [usize; 3] = std::array::from_fn(|_| rng.usize(1..=5));
        let mut network = Network::new(&tasks);
        network.job_spec.is_cautious = rng.bool();
        let distinct = rng.i64(1..30);
        let keys: Int64Array = (0..rng.usize(0..300))
            .map(|_| (rng.u8(..10) > 0).then(|| rng.i64(0..distinct)))
            .collect();
        // Each task of the first stage reads a run of the rows, which may be empty.
        let mut bounds: Vec<_> = (1..tasks[0]).map(|_| rng.usize(..=keys.len())).collect();
        bounds.extend([0, keys.len()]);
        bounds.sort();

        for task in schedule(rng, tasks[0]) {
            let ids: Vec<i64> = (bounds[task] as i64..bounds[task + 1] as i64).collect();
            let sent = network.run(0, task, |outbox| {
                // A second run may cut its batches differently.
                ids.chunks(rng.usize(1..80)).try_for_each(|ids| {
                    let keys = keys.slice(ids[0] as usize, ids.len());
                    let receivers = outbox
                        .partitioner
                        .by_key(&Keys::integers(keys.clone()), NullKeys::Together);
                    let arrays: [ArrayRef; 2] =
                        [Arc::new(Int64Array::from(ids.to_vec())), Arc::new(keys)];
                    outbox.put(outbox.partitioner.scatter(
                        &arrays,
                        &receivers,
                        RowIndices::Appended,
                    )?)
                })
            });
            sent.unwrap();
        }

        let mut task_of_key = HashMap::new();
        for task in schedule(rng, tasks[1]) {
            let mailbox = network.sent[0][task].clone();
            let sent = network.run(1, task, |outbox| {
                for batch in mailbox.inbox(&outbox.notes).rows(Arrival::Numbered(0)) {
                    let batch = batch?.unpack()?;
                    for key in batch.column(1).as_primitive::<Int64Type>() {
                        assert_eq!(*task_of_key.entry(key).or_insert(task), task, "seed {seed}");
                    }
                    let ids = batch.column(0).as_primitive::<Int64Type>().values();
                    let rows = (0..).zip(ids).flat_map(|(row, &id)| vec![row; copies(id)]);
                    let arrays =
                        take_arrays(batch.columns(), &UInt32Array::from_iter_values(rows), None)?;
                    let numbers = arrays[2].as_primitive::<UInt64Type>().values();
                    let receivers = outbox.partitioner.by_number(numbers, tasks[0]);
                    outbox.put(outbox.partitioner.scatter(
                        &arrays,
                        &receivers,
                        RowIndices::Omitted,
                    )?)?;
                }
                Ok(())
            });
            sent.unwrap();
        }

        for task in schedule(rng, tasks[2]) {
            let mailbox = network.sent[1][task].clone();
            let sent = network.run(2, task, |outbox| {
                mailbox.inbox(&outbox.notes).rows(Arrival::Merged).try_for_each(|batch| {
                    let batch = batch?.unpack()?;
                    outbox.put(outbox.partitioner.whole(
                        batch.columns(),
                        batch.num_rows(),
                        Some(0),
                    )?)
                })
            });
            sent.unwrap();
        }

        let notes = Notes::default();
        let found = integers(network.sent[2][0].inbox(&notes).rows(Arrival::InTurn));
        let expected: Vec<_> = (0..keys.len() as i64).flat_map(|id| vec![id; copies(id)]).collect();
        assert_eq!(found, expected, "seed {seed}");
        let reporters: Vec<_> = notes.all().iter().map(|note| (note.stage, note.task)).collect();
        let every_task: Vec<_> =
            (0..3).flat_map(|stage| (0..tasks[stage]).map(move |task| (stage, task))).collect();
        assert_eq!(reporters, every_task, "seed {seed}");
    }
}

#[test]
fn a_broadcast_larger_than_a_packet_reaches_every_receiver_in_order() {
    let values: Vec<i64> = (0..600_000).collect();
    let arrays: [ArrayRef; 1] = [Arc::new(Int64Array::from(values.clone()))];
    let mut network = Network::new(&[1, 3]);
    let sent = network
        .run(0, 0, |outbox| outbox.put(outbox.partitioner.whole(&arrays, values.len(), None)?));
    sent.unwrap();
    assert_eq!(network.sent[0][2].0[0].len(), 2);
    for mailbox in &network.sent[0] {
        assert!(integers(mailbox.inbox(&Notes::default()).rows(Arrival::InTurn)) == values);
    }
}
