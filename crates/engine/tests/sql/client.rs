//! A test client, which stands for one process with the simulated database open.

use std::sync::{Arc, Mutex};

use arrow::array::{AsArray, RecordBatch};
use thence_engine::Session;
use thence_engine::tables::Database;
use thence_error::Result;
use thence_files::output::{Once, WriteOptions, to_text};
use thence_parser::Script;
use thence_runtime::Resources;
use thence_simulation::Disk;
use thence_store::Store;

/// Runs `work` on a thread with a large stack, since plans are walked by recursion.
pub fn with_room(work: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().stack_size(256 << 20).spawn(work).unwrap().join().unwrap();
}

pub use thence_simulation::seeds;

pub struct Client(Session);

impl Client {
    pub fn new(disk: &Disk) -> Self {
        Self::with(disk, Resources::new(Some(1 << 28), Some(1), None))
    }

    pub fn with(disk: &Disk, resources: Resources) -> Self {
        let mut session = Session::new(resources, None).unwrap();
        let clock = disk.clone();
        let store = Store::new(
            Arc::new(disk.clone()),
            Arc::new(move || clock.now()),
            thence_runtime::MemoryPool::new(1 << 29),
        );
        session.catalog.database = Some(Arc::new(Database::new(store)));
        Self(session)
    }

    /// Runs a script. Returns the lines of all results and plans, with spaces between cells and `-`
    /// for a null. Any notices about indexes follow their statement's lines.
    pub fn run(&mut self, sql: &str) -> Result<Vec<String>> {
        let mut printed = Vec::new();
        for statement in Script::parse("query", sql)?.statements {
            let lines = Arc::new(Mutex::new(Vec::new()));
            let kept = lines.clone();
            let add = move |batch: RecordBatch| {
                let texts: Vec<_> =
                    batch.columns().iter().map(|column| to_text(column).unwrap()).collect();
                let cell = |column: &arrow::array::ArrayRef, row| {
                    if column.is_null(row) {
                        "-".to_owned()
                    } else {
                        column.as_string::<i32>().value(row).to_owned()
                    }
                };
                let line = |row| {
                    texts.iter().map(|column| cell(column, row)).collect::<Vec<_>>().join(" ")
                };
                kept.lock().unwrap().extend((0..batch.num_rows()).map(line));
                Ok(())
            };
            self.0.streams = true;
            let outcome = self.0.execute(
                &statement,
                &WriteOptions::to_memory(Arc::new(Once::new(0, |_| Ok(()), add))),
            )?;
            printed.append(&mut lines.lock().unwrap());
            printed.extend(
                outcome.text.into_iter().chain(
                    outcome
                        .notices
                        .iter()
                        .map(ToString::to_string)
                        .filter(|notice| notice.contains("index")),
                ),
            );
        }
        Ok(printed)
    }

    pub fn rows(&mut self, sql: &str) -> Vec<String> {
        self.run(sql).unwrap_or_else(|error| panic!("{sql}: {error:?}"))
    }
}
