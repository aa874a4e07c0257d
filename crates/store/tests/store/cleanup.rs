//! Clean-up deletes nothing that a reader or a writer may still need.

use thence_error::ErrorKind;
use thence_store::Drafts;

use crate::fixture::*;

#[test]
fn replaced_and_dropped_files_stay_for_their_grace() {
    let disk = two_tables();
    let database = open(&disk);
    assert!(append_to_both(&database, 7).unwrap());
    let readers = ["a", "b"].map(|name| {
        rewrite(&database, name).unwrap();
        let table = table(&open(&disk), name).unwrap();
        let snapshot = table.snapshot().unwrap();
        move || values_in(&table, &snapshot)
    });
    rewrite(&database, "a").unwrap();
    drop_table(&database, "b").unwrap();

    disk.wait(GRACE - 1);
    clean_up(&database).unwrap();
    readers.iter().for_each(|read| assert_eq!(read().unwrap(), [7]));
    disk.wait(1);
    clean_up(&database).unwrap();
    assert_eq!(files(&disk, ".parquet").len(), 1);
    assert_eq!(contents(&disk), Model::from([("a".into(), vec![7])]));
}

#[test]
fn a_writer_has_a_day_and_then_cannot_commit_its_deleted_files() {
    for (delay, expected) in [(DAY, None), (DAY + 1, Some(ErrorKind::Conflict))] {
        let disk = two_tables();
        let database = open(&disk);
        append(&database, "a", 7).unwrap();
        let table = table(&database, "a").unwrap();
        let drafts = Drafts::new(&table);
        let change = draft_rewrite(&drafts).unwrap();
        disk.wait(delay);
        clean_up(&open(&disk)).unwrap();
        let result = table.commit(&drafts, change, None, |_, _| Ok(true));
        assert_eq!(result.err().map(|error| error.kind), expected);
        assert_eq!(contents(&disk)["a"], [7]);
    }
}
