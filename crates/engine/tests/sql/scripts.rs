//! Runs each file of `slt/` in a scratch folder.
//!
//! Results are never sorted, since order is part of the promise. The first row of each is its
//! header. Files named `tables_*` have a database. `THENCE_BLESS=1` rewrites the expected results,
//! which must then be reviewed.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use sqllogictest::{
    DB, DBOutput, DefaultColumnType, Runner, default_column_validator, default_normalizer,
    default_validator,
};
use thence_engine::Session;
use thence_engine::tables::Database;
use thence_error::Error;
use thence_exchange::Cluster;
use thence_files::output::{OutputFormat, Target, WriteOptions};
use thence_parser::Script;
use thence_runtime::Resources;

struct Thence(Session);

/// All that the command would print of an error.
#[derive(Debug)]
struct Shown(String);

impl std::fmt::Display for Shown {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Shown {}

fn shown(Error { message, place, help, .. }: Error) -> Shown {
    Shown(format!("{message} [{place}] {}", help.unwrap_or_default()).trim_end().to_owned())
}

impl DB for Thence {
    type Error = Shown;
    type ColumnType = DefaultColumnType;

    fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>, Shown> {
        // `FILE name`, then its lines, writes a file.
        if let Some((name, text)) = sql.strip_prefix("FILE ").and_then(|rest| rest.split_once('\n'))
        {
            fs::write(name, text).unwrap();
            return Ok(DBOutput::StatementComplete(0));
        }
        let table = WriteOptions::new(Target::Stdout, Some(OutputFormat::Table), None).unwrap();
        let script = Script::parse("query", sql).map_err(shown)?;
        let mut rows = Vec::new();
        for statement in &script.statements {
            let outcome = self.0.execute(statement, &table).map_err(shown)?;
            rows.extend(
                outcome.text.iter().flat_map(|text| text.lines()).map(|line| vec![line.to_owned()]),
            );
            if let Some(preview) = outcome.preview {
                let cells = |row: Vec<Option<String>>| {
                    row.into_iter().map(|cell| cell.unwrap_or("NULL".into())).collect()
                };
                rows.extend([preview.names].into_iter().chain(preview.rows.into_iter().map(cells)));
            }
        }
        Ok(if rows.is_empty() {
            DBOutput::StatementComplete(0)
        } else {
            DBOutput::Rows { types: Vec::new(), rows }
        })
    }
}

/// Runs every file with each of these resources. A record that says `skipif cluster` is for one
/// machine only.
pub fn run_all(ways: &[Resources], cluster: Option<Arc<dyn Cluster>>) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../engine/tests/slt");
    let mut failures = Vec::new();
    for file in fs::read_dir(root).unwrap().map(|entry| entry.unwrap().path()) {
        for (index, resources) in ways.iter().enumerate() {
            let folder = tempfile::tempdir().unwrap();
            std::env::set_current_dir(folder.path()).unwrap();
            let mut runner = Runner::new(|| async {
                let mut session = Session::new(resources.clone(), None).unwrap();
                let has_tables = file.file_name().unwrap().to_string_lossy().starts_with("tables_");
                session.catalog.database =
                    has_tables.then(|| Database::open(Path::new("db"), resources).unwrap());
                session.catalog.cluster = cluster.clone();
                Ok(Thence(session))
            });
            cluster.iter().for_each(|_| runner.add_label("cluster"));
            if index == 0 && cluster.is_none() && std::env::var_os("THENCE_BLESS").is_some() {
                let update = runner.update_test_file(
                    &file,
                    " ",
                    default_validator,
                    default_normalizer,
                    default_column_validator,
                );
                futures::executor::block_on(update).unwrap();
                continue;
            }
            for record in sqllogictest::parse_file(&file).unwrap() {
                failures.extend(runner.run(record).err().map(|error| {
                    format!("with {} bytes: {}", resources.memory, error.display(false))
                }));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
