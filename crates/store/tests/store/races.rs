//! Writers that meet each other.

use std::sync::Arc;

use fastrand::Rng;
use thence_error::ErrorKind;
use thence_simulation::{Disk, DiskEvent, Turns};
use thence_store::Drafts;

use crate::fixture::*;

#[test]
fn a_reader_that_has_fallen_behind_a_manifest_catches_up() {
    let disk = two_tables();
    let writer = open(&disk);
    let reader = table(&open(&disk), "a").unwrap();
    for value in 0..150 {
        append(&writer, "a", value).unwrap();
        if value % 70 == 0 {
            let values = values_in(&reader, &reader.snapshot().unwrap()).unwrap();
            assert_eq!(values, Vec::from_iter(0..=value));
        }
    }
    assert_eq!(contents(&disk)["a"], Vec::from_iter(0..150));
    assert_eq!(files(&disk, ".manifest").len(), 1);
    assert!(files(&disk, ".entry").len() < 64);
}

/// Another writer's work, after which the entries that it has made are condensed away.
fn rival(disk: &Disk) -> Box<dyn FnOnce() + Send> {
    let disk = disk.shared();
    Box::new(move || {
        let database = open(&disk);
        append(&database, "a", 1).unwrap();
        append(&database, "a", 2).unwrap();
        clean_up(&database).unwrap();
    })
}

#[test]
fn a_commit_whose_answer_is_lost_is_made_once() {
    let disk = two_tables();
    disk.schedule(0, DiskEvent::LostAnswer(rival(&disk)));
    append(&open(&disk), "a", 0).unwrap();
    assert_eq!(contents(&disk)["a"], [0, 1, 2]);
}

#[test]
fn a_slow_writer_is_not_fooled_by_a_deleted_entry() {
    for calls in 0.. {
        let disk = two_tables();
        disk.schedule(calls, DiskEvent::Rival(rival(&disk)));
        append(&open(&disk), "a", 0).unwrap();
        if disk.cancel() {
            assert!(calls > 3);
            break;
        }
        let found = &contents(&disk)["a"];
        assert!(*found == [0, 1, 2] || *found == [1, 2, 0], "at call {calls}: {found:?}");
    }
}

#[test]
fn a_joint_commit_is_seen_whole_and_blocks_nobody() {
    let mut outcomes = Vec::new();
    for calls in 0.. {
        let disk = two_tables();
        let other = disk.shared();
        let rival = move || {
            let seen = contents(&other);
            assert_eq!(seen["a"], seen["b"]);
            append(&open(&other), "a", 1).unwrap();
        };
        disk.schedule(calls, DiskEvent::Rival(Box::new(rival)));
        let is_made = append_to_both(&open(&disk), 0).unwrap();
        if disk.cancel() {
            break;
        }
        let mut found = contents(&disk);
        found.values_mut().for_each(|values| values.sort());
        let joint = if is_made { vec![0] } else { Vec::new() };
        assert_eq!(found["a"], [&joint[..], &[1]].concat(), "at call {calls}");
        assert_eq!(found["b"], joint, "at call {calls}");
        outcomes.push(is_made);
    }
    assert!(outcomes.contains(&true) && outcomes.contains(&false));
}

#[test]
fn of_two_rewrites_of_the_same_rows_one_conflicts() {
    let disk = two_tables();
    let database = open(&disk);
    append(&database, "a", 0).unwrap();
    let table = table(&database, "a").unwrap();
    let drafts = Drafts::new(&table);
    let change = draft_rewrite(&drafts).unwrap();
    rewrite(&open(&disk), "a").unwrap();
    let error = table.commit(&drafts, change, None, |_, _| Ok(true)).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Conflict);
    drop(drafts);
    assert_eq!(files(&disk, ".parquet").len(), 1);
    assert_eq!(contents(&disk)["a"], [0]);
}

/// Runs one process's random writes, and returns what it has been told is committed.
fn write_at_random(disk: &Disk, values: std::ops::Range<i64>, mut rng: Rng) -> Model {
    let database = open(disk);
    let mut model = Model::from([("a".into(), Vec::new()), ("b".into(), Vec::new())]);
    for value in values {
        let name = if rng.bool() { "a" } else { "b" };
        match rng.u8(..6) {
            0 => assert!(
                rewrite(&database, name)
                    .err()
                    .is_none_or(|error| error.kind == ErrorKind::Conflict)
            ),
            1 => clean_up(&database).unwrap(),
            2 | 3 => {
                if append_to_both(&database, value).unwrap() {
                    model.values_mut().for_each(|values| values.push(value));
                }
            }
            _ => {
                append(&database, name, value).unwrap();
                model.get_mut(name).unwrap().push(value);
            }
        }
    }
    model
}

#[test]
fn racing_writers_keep_each_acknowledged_row_once_and_in_order() {
    const WRITERS: usize = 3;
    for seed in 0..std::env::var("THENCE_CASES").map_or(20, |count| count.parse().unwrap()) {
        let mut rng = Rng::with_seed(seed);
        let disk = two_tables();
        let turns = Arc::new(Turns::new(WRITERS, rng.fork()));
        let models = std::thread::scope(|scope| {
            let start = |writer: usize| {
                let disk = disk.in_turn(&turns, writer);
                let values = 100 * writer as i64..100 * writer as i64 + 8;
                let rng = rng.fork();
                let turns = &turns;
                scope.spawn(move || turns.run(writer, || write_at_random(&disk, values, rng)))
            };
            let threads = Vec::from_iter((0..WRITERS).map(start));
            Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
        });
        let found = contents(&disk);
        for (writer, model) in (0..).zip(models) {
            let mut written = found.clone();
            written.values_mut().for_each(|values| values.retain(|value| value / 100 == writer));
            assert_eq!(written, model, "seed {seed}");
        }
    }
}
