//! Random histories of a table, with a fault or another writer at every call of its storage.

use std::sync::{Arc, Mutex};

use fastrand::Rng;
use thence_error::ErrorKind;
use thence_simulation::{Disk, DiskEvent, DiskFault};

use crate::client::{Client, seeds, with_room};
use crate::model::{HOUR, Model, Step};

const START: i64 = 480_000;

fn begin(seed: u64) -> (Rng, Disk, Client, Model) {
    let mut rng = Rng::with_seed(seed);
    let disk = Disk::default();
    disk.wait(START * HOUR);
    let (model, sql) = Model::new(&mut rng, seed);
    let mut client = Client::new(&disk);
    client.rows(&sql);
    (rng, disk, client, model)
}

fn next(rng: &mut Rng, disk: &Disk, model: &Model) -> Step {
    disk.wait(rng.i64(0..20) * HOUR);
    model.step(rng, disk.now() / HOUR)
}

fn agrees(client: &mut Client, model: &Model, context: &str) {
    assert_eq!(client.rows("FROM t"), model.lines(), "{context}");
    assert_eq!(
        client.rows("SELECT k, count(*), sum(m) FROM t WHERE k IS DISTINCT FROM 1 GROUP BY k"),
        model.groups(),
        "{context}"
    );
}

/// Runs a step on a copy of the disk, with a fault after `calls` calls of the storage, and checks
/// the table. Returns whether the step reached the fault.
fn survives(
    disk: &Disk,
    (before, step): (&Model, &Step),
    calls: usize,
    fault: DiskFault,
    context: &str,
) -> bool {
    let disk = disk.copy();
    let after = step.states.last().unwrap();
    let mut client = Client::new(&disk);
    let context = format!("{context}, {fault:?} at call {calls}");
    disk.schedule(calls, DiskEvent::Fault(fault));
    let result = client.run(&step.sql);
    if disk.cancel() {
        return false;
    } else if fault == DiskFault::Crash {
        client = Client::new(&disk.shared());
    }
    let found = client.rows("FROM t");
    match result {
        Ok(_) => assert_eq!(found, after.lines(), "{context}"),
        Err(error) => {
            assert_eq!(error.kind, ErrorKind::Io, "{context}: {error:?}");
            assert!(
                step.states.iter().chain([before]).any(|state| state.lines() == found),
                "{context}: {found:?}"
            );
            if ["MAINTAIN", "RELOAD"].iter().any(|keyword| step.sql.starts_with(keyword)) {
                client.rows(&step.sql);
                assert_eq!(client.rows("FROM t"), after.lines(), "{context}, run again");
            }
        }
    }
    true
}

#[test]
fn a_table_agrees_with_its_model_whichever_call_fails() {
    with_room(|| {
        for seed in seeds(6) {
            let (mut rng, disk, mut writer, mut model) = begin(seed);
            let mut reader = Client::new(&disk.shared());
            for number in 0..24 {
                let step = next(&mut rng, &disk, &model);
                let context = format!("seed {seed}, step {number}: {}", step.sql);
                // Every call of one step in a few, and a sample of the calls of the others.
                let stride = if (seed + number) % 12 == 0 { 1 } else { 47 };
                for calls in (rng.usize(..stride)..).step_by(stride) {
                    let fault =
                        [DiskFault::Before, DiskFault::After, DiskFault::Crash][rng.usize(..3)];
                    if !survives(&disk, (&model, &step), calls, fault, &context) {
                        break;
                    }
                }
                writer.rows(&step.sql);
                model = step.states.last().unwrap().clone();
                agrees(&mut reader, &model, &context);
            }
            agrees(&mut Client::new(&disk), &model, &format!("seed {seed}"));
        }
    });
}

#[test]
fn clean_up_leaves_only_the_files_of_the_manifest_whatever_crashed() {
    with_room(|| {
        let (mut rng, disk, mut client, mut model) = begin(0);
        for calls in 0..40 {
            client.rows(&format!("INSERT INTO t {}", model.insert(&mut rng, START - 200..START)));
            let doomed = disk.shared();
            doomed.schedule(calls + 8, DiskEvent::Fault(DiskFault::Crash));
            _ = Client::new(&doomed).run(if calls % 4 == 0 {
                "CREATE OR REPLACE TABLE u AS FROM range(70000)"
            } else {
                "MAINTAIN TABLE t"
            });
        }
        client.rows("DROP TABLE IF EXISTS u");
        for _ in 0..2 {
            disk.wait(25 * HOUR);
            client.rows("MAINTAIN TABLE t");
        }
        disk.wait(HOUR);
        let named = client.rows(
            "MAINTAIN TABLE t; SELECT path FROM system.segments WHERE path IS NOT NULL ORDER BY 1",
        );
        let files = disk.files.lock().unwrap();
        assert_eq!(
            files.keys().filter(|name| name.contains("/data/")).collect::<Vec<_>>(),
            named.iter().collect::<Vec<_>>()
        );
        assert!(
            files.keys().filter(|name| name.starts_with("tables/")).count() <= named.len() + 2,
            "{:?}",
            files.keys()
        );
    });
}

#[test]
fn two_writers_both_commit_in_some_order_or_one_is_told() {
    with_room(|| {
        for seed in seeds(8) {
            // Concatenation alone gives the same rows in whatever order the tasks come.
            let (mut rng, disk, mut client, _) = begin(seed);
            client.rows("CREATE OR REPLACE TABLE t (who VARCHAR, n INT, t BIGINT) WITH (time = 't', flush_rows = 5, sort = 'n')");
            let insert = |who: &str, n: usize| {
                format!(
                    "INSERT INTO t SELECT '{who}', {n}, {} - i * {} FROM range(3)",
                    START * HOUR,
                    40 * HOUR
                )
            };
            let mut expected = Vec::new();
            let mut conflicts = 0;
            for round in 0..24 {
                let choose = |rng: &mut Rng, who| {
                    if rng.bool() { insert(who, round) } else { "MAINTAIN TABLE t".to_owned() }
                };
                let ours = choose(&mut rng, "a");
                let other = choose(&mut rng, "b");
                let shared = disk.shared();
                let outcome = Arc::new(Mutex::new(None));
                let sql = other.clone();
                let kept = outcome.clone();
                disk.schedule(
                    rng.usize(..30),
                    DiskEvent::Rival(Box::new(move || {
                        with_room(move || {
                            *kept.lock().unwrap() = Some(Client::new(&shared).run(&sql))
                        })
                    })),
                );
                let result = client.run(&ours);
                disk.cancel();
                for (who, sql, result) in
                    [("a", ours, Some(result)), ("b", other, outcome.lock().unwrap().take())]
                {
                    match result {
                        Some(Ok(_)) if sql.starts_with("INSERT") => {
                            expected.push(format!("{round} {who} 3"))
                        }
                        Some(Err(error)) => {
                            conflicts += usize::from(
                                error.kind == ErrorKind::Conflict || panic!("{error:?}"),
                            )
                        }
                        _ => {}
                    }
                }
                assert_eq!(
                    client.rows("SELECT n, who, count(*) FROM t GROUP BY ALL ORDER BY ALL"),
                    expected,
                    "seed {seed}"
                );
            }
            assert_eq!(conflicts, 0, "inserts never conflict, and maintenance plans again");
        }
    });
}

#[test]
fn a_writer_that_sleeps_through_a_manifest_still_commits_once() {
    with_room(|| {
        for calls in 0.. {
            let (_, disk, mut client, _) = begin(0);
            client.rows("CREATE OR REPLACE TABLE t (n INT); INSERT INTO t VALUES (0)");
            let shared = disk.shared();
            let rival = move || {
                _ = Client::new(&shared)
                    .rows("INSERT INTO t VALUES (1); INSERT INTO t VALUES (1); MAINTAIN TABLE t")
            };
            disk.schedule(calls, DiskEvent::Rival(Box::new(move || with_room(rival))));
            client.rows("INSERT INTO t VALUES (2)");
            if disk.cancel() {
                return assert!(calls > 4);
            }
            for mut reader in [client, Client::new(&disk.shared())] {
                assert_eq!(
                    reader.rows("FROM t ORDER BY n"),
                    ["0", "1", "1", "2"],
                    "at call {calls}"
                );
            }
        }
    });
}

#[test]
fn damage_to_any_file_is_named_and_never_gives_wrong_rows() {
    with_room(|| {
        let (mut rng, disk, mut client, _) = begin(0);
        // The files of the first table go after its grace.
        client.rows("DROP TABLE t");
        disk.wait(HOUR);
        client.rows("CREATE TABLE t AS SELECT i, i % 50 AS k FROM range(70000); CREATE INDEX ON t (k); MAINTAIN t; INSERT INTO t VALUES (1, 7)");
        let query = "SELECT sum(i) FROM t WHERE k = 7; SELECT sum(i + k) FROM t";
        let expected = client.rows(query);
        let names = disk.files.lock().unwrap().keys().cloned().collect::<Vec<_>>();
        for name in names.iter().cycle().take(6 * names.len()) {
            let disk = disk.copy();
            let mut bytes = disk.files.lock().unwrap()[name].to_vec();
            let offset = rng.usize(..bytes.len());
            if rng.bool() {
                bytes.truncate(offset)
            } else {
                bytes[offset] ^= 1 << rng.u8(..8)
            }
            disk.files.lock().unwrap().insert(name.clone(), bytes.into());
            let mut client = Client::new(&disk);
            match client.run(query) {
                Err(error) => assert_eq!(
                    (error.kind, error.place.file.as_ref()),
                    (ErrorKind::Malformed, Some(name)),
                    "{error:?}"
                ),
                Ok(mut lines) => {
                    assert!(name.ends_with(".index"), "{name}");
                    let noticed = lines.extract_if(.., |line| line.contains(name)).count();
                    let repaired = client
                        .rows("RELOAD TABLE t")
                        .iter()
                        .filter(|line| line.contains(name))
                        .count();
                    assert_eq!((lines, noticed + repaired), (expected.clone(), 1));
                    assert!(
                        client.rows("EXPLAIN ANALYZE FROM t WHERE k = 7")[0]
                            .contains("t_k_inverted")
                    );
                    assert_eq!(client.rows(query), expected);
                }
            }
        }
    });
}
