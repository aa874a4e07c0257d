//! Each operation, with each kind of fault at each of its calls to the storage.

use thence_error::{ErrorCode, Result};
use thence_simulation::{Disk, DiskEvent, DiskFault};
use thence_store::{DatabaseFolder, Object, Type, may_have_committed};

use crate::fixture::*;

/// Returns tables that have a segment, a retired file whose grace is over, and rows in the log.
fn used_tables() -> Disk {
    let disk = two_tables();
    let database = open(&disk);
    for value in [1, 2] {
        assert!(append_to_both(&database, value).unwrap());
        rewrite(&database, "a").unwrap();
    }
    append(&database, "a", 3).unwrap();
    disk.wait(GRACE);
    disk
}

/// Checks that a clean-up, days later, leaves just the files that the tables use.
fn assert_nothing_leaks(disk: &Disk) {
    disk.wait(2 * DAY);
    let database = open(disk);
    clean_up(&database).unwrap();
    let entries = database.entries().unwrap();
    let mut used = Vec::new();
    for entry in entries.all(Object::Table) {
        let manifest = database.table(&entry.folder).snapshot().unwrap();
        let names = manifest.all().flat_map(|segment| segment.names());
        used.extend(names.map(|name| format!("{}/{name}", entry.folder)));
    }
    used.sort();
    assert_eq!(files(disk, ".parquet"), used);
    assert_eq!(files(disk, ".entry"), [""; 0]);
    assert_eq!(files(disk, ".manifest").len(), 1 + entries.0.len());
}

fn survives_faults(operation: impl Fn(&DatabaseFolder) -> Result<()>, effect: impl Fn(&mut Model)) {
    let start = used_tables();
    let before = contents(&start);
    let mut after = before.clone();
    effect(&mut after);
    for calls in 0.. {
        for fault in [DiskFault::Before, DiskFault::After, DiskFault::Crash] {
            let disk = start.copy();
            disk.schedule(calls, DiskEvent::Fault(fault));
            let result = operation(&open(&disk));
            let has_missed = disk.cancel();
            let mut found = contents(&disk);
            let case = format!("{fault:?} at call {calls}: {result:?}");
            match &result {
                Ok(()) => assert_eq!(found, after, "{case}"),
                Err(error) if may_have_committed(error) => {
                    assert!(found == before || found == after, "{case} {found:?}");
                }
                Err(_) => assert_eq!(found, before, "{case}"),
            }
            if has_missed {
                assert!(result.is_ok() && calls > 3, "{case}");
                return;
            }
            // The next process can write, and its clean-up changes no row.
            let disk = disk.shared();
            for (name, values) in &mut found {
                append(&open(&disk), name, 99).unwrap();
                values.push(99);
            }
            assert_nothing_leaks(&disk);
            assert_eq!(contents(&disk), found, "{case}");
        }
    }
}

#[test]
fn an_append() {
    survives_faults(
        |database| append(database, "a", 4),
        |model| model.get_mut("a").unwrap().push(4),
    );
}

#[test]
fn a_joint_commit() {
    survives_faults(
        |database| append_to_both(database, 4).map(|is_made| assert!(is_made)),
        |model| model.values_mut().for_each(|values| values.push(4)),
    );
}

#[test]
fn a_rewrite() {
    survives_faults(|database| rewrite(database, "a"), |_| {});
}

#[test]
fn a_clean_up() {
    survives_faults(clean_up, |_| {});
}

#[test]
fn creating_a_table() {
    survives_faults(
        |database| create(database, definition("c", &[Type::Int64])),
        |model| _ = model.insert("c".into(), Vec::new()),
    );
}

#[test]
fn dropping_a_table() {
    survives_faults(|database| drop_table(database, "a"), |model| _ = model.remove("a"));
}

#[test]
fn a_lost_or_damaged_entry_is_an_error_and_not_a_shorter_table() {
    let start = two_tables();
    (0..3).for_each(|value| append(&open(&start), "b", value).unwrap());
    let name = files(&start, "3.entry").pop().unwrap();
    let mut damaged = start.files.lock().unwrap()[&name].to_vec();
    *damaged.last_mut().unwrap() ^= 1;
    let snapshot = |disk: &Disk| table(&open(disk), "b").unwrap().snapshot().err().unwrap();

    start.files.lock().unwrap().insert(name.clone(), damaged.into());
    assert_eq!(snapshot(&start).place.file.as_deref(), Some(&*name));
    start.files.lock().unwrap().remove(&name);
    assert_eq!(snapshot(&start).code, Some(ErrorCode::DamagedDatabase));
}
