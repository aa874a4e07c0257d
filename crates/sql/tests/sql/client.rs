//! A process with a database open.

use std::sync::{Arc, Mutex};

use arrow::array::{AsArray, RecordBatch};
use thence_files::output::{Once, WriteOptions, to_text};
use thence_files::{Resources, Result};
use thence_sql::tables::Database;
use thence_sql::{Script, Session};
use thence_store::Store;

use crate::disk::Disk;

/// Plans are walked by recursion.
pub fn with_room(work: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().stack_size(256 << 20).spawn(work).unwrap().join().unwrap();
}

pub fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("THENCE_CASES").map_or(usual, |own| own.parse().unwrap())
}

pub struct Client(Session);

impl Client {
    pub fn new(disk: &Disk) -> Self {
        Self::with(disk, Resources::new(Some(1 << 28), Some(1), None))
    }

    pub fn with(disk: &Disk, resources: Resources) -> Self {
        let mut session = Session::new(resources, None).unwrap();
        let clock = disk.clone();
        let store = Store::new(Arc::new(disk.clone()), Arc::new(move || clock.now()), 1 << 26);
        session.catalog.database = Some(Arc::new(Database::new(store)));
        Self(session)
    }

    /// The lines of all results and plans, with cells between spaces and `-` for a null. Notices come last.
    pub fn run(&mut self, sql: &str) -> Result<Vec<String>> {
        let mut all = Vec::new();
        for statement in Script::parse("query", sql)?.statements {
            let lines = Arc::new(Mutex::new(Vec::new()));
            let kept = lines.clone();
            let add = move |batch: RecordBatch| {
                let texts: Vec<_> =
                    batch.columns().iter().map(|own| to_text(own).unwrap()).collect();
                let cell = |own: &arrow::array::ArrayRef, row| {
                    if own.is_null(row) {
                        "-".to_owned()
                    } else {
                        own.as_string::<i32>().value(row).to_owned()
                    }
                };
                let line =
                    |row| texts.iter().map(|own| cell(own, row)).collect::<Vec<_>>().join(" ");
                kept.lock().unwrap().extend((0..batch.num_rows()).map(line));
                Ok(())
            };
            self.0.streams = true;
            let outcome = self.0.execute(
                &statement,
                &WriteOptions::to_memory(Arc::new(Once::new(0, |_| Ok(()), add))),
            )?;
            all.append(&mut lines.lock().unwrap());
            all.extend(
                outcome
                    .text
                    .into_iter()
                    .chain(outcome.notices.into_iter().filter(|own| own.contains("index"))),
            );
        }
        Ok(all)
    }

    pub fn rows(&mut self, sql: &str) -> Vec<String> {
        self.run(sql).unwrap_or_else(|error| panic!("{sql}: {error:?}"))
    }
}
