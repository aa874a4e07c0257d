//! Output in Hive's layout: a folder `column=value` for each value of the partitioning columns.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::partition;
use arrow::datatypes::SchemaRef;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use thence_error::{Error, ErrorKind, Result, lock};
use thence_storage::{Location, OutputFolder};

use super::{Block, Columns, Encoder, OutputColumn, Receiver, WriteOptions, open, to_text};
use crate::errors::write_error;

/// The value that stands for null in a folder's name.
pub const NULL_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Takes rows that are sorted by the partitioning columns, so one file is open at a time. Nothing
/// appears before [`Self::finish`].
pub struct PartitionedOutput {
    options: WriteOptions,
    path: PathBuf,
    /// The indices of the partitioning columns, which the files leave out.
    keys: Vec<usize>,
    temp_dir: PathBuf,
    staged: Mutex<Option<StagedPartitions>>,
}

struct StagedPartitions {
    /// The folder that is being filled, relative to the output's. It is dropped before `output`.
    current: Option<(PathBuf, Encoder, super::Writer)>,
    output: OutputFolder,
}

impl std::fmt::Debug for PartitionedOutput {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.path.fmt(f)
    }
}

impl StagedPartitions {
    fn close(&mut self) -> Result<()> {
        let Some((folder, _, writer)) = self.current.take() else { return Ok(()) };
        writer.finish()?;
        let sync = |folder| File::open(self.output.staging().name().join(folder))?.sync_all();
        folder.ancestors().try_for_each(sync).map_err(write_error)
    }
}

impl PartitionedOutput {
    pub fn new(options: WriteOptions, keys: Vec<usize>, temp_dir: &Path) -> Result<Self> {
        let Some(Location::Local(path)) = options.target.location() else {
            let error = Error::new(ErrorKind::Usage, "PARTITION_BY writes to a folder on a disk");
            return Err(error.help("name a local folder, and copy it afterwards"));
        };
        Ok(Self { options, path, keys, temp_dir: temp_dir.to_owned(), staged: Mutex::default() })
    }

    pub fn finish(&self) -> Result<()> {
        let Some(mut staged) = lock(&self.staged).take() else { return Ok(()) };
        staged.close()?;
        staged.output.commit()
    }

    /// Names the folder of the first row.
    fn folder_of(&self, rows: &RecordBatch) -> Result<PathBuf> {
        let level = |&key: &usize| {
            let name =
                utf8_percent_encode(rows.schema_ref().field(key).name(), ESCAPED).to_string();
            // Readers skip a folder whose name begins with either of these.
            let name = match name.split_at_checked(1) {
                Some((hiding @ ("_" | "."), rest)) => {
                    format!("%{:02X}{rest}", hiding.as_bytes()[0])
                }
                _ => name,
            };
            let texts = to_text(&rows.column(key).slice(0, 1))?;
            let value = texts.as_string::<i32>().iter().next().flatten().unwrap_or(NULL_PARTITION);
            Ok(format!("{name}={}", utf8_percent_encode(value, ESCAPED)))
        };
        self.keys.iter().map(level).collect()
    }

    /// Writes rows of one partition.
    fn write(&self, staged: &mut StagedPartitions, rows: RecordBatch) -> Result<()> {
        let folder = self.folder_of(&rows)?;
        let stored: Vec<usize> =
            (0..rows.num_columns()).filter(|index| !self.keys.contains(index)).collect();
        let rows = rows.project(&stored)?;
        if staged.current.as_ref().is_none_or(|(current, ..)| *current != folder) {
            staged.close()?;
            let path = staged.output.staging().name().join(&folder);
            // This fails where a disk takes two values for one, as it may `a` and `A`.
            let created = fs::create_dir_all(path.parent().unwrap_or(&path))
                .and_then(|()| fs::create_dir(&path));
            created.map_err(|cause| {
                write_error(cause).in_file(&self.path.join(&folder).to_string_lossy())
            })?;
            let fields = rows.schema_ref().fields().iter();
            let columns: Vec<_> =
                fields.map(|field| OutputColumn::new((**field).clone())).collect();
            let (encoder, writer) = open(&self.options.part(&path, 0), &columns, &self.temp_dir)?;
            staged.current = Some((folder, encoder, writer));
        }
        let (_, encoder, writer) = staged.current.as_mut().expect("opened above");
        let groups = vec![Columns::Arrays(rows.columns().to_vec())];
        writer.write(encoder.encode(Block { rows: rows.num_rows(), groups })?)
    }
}

impl Receiver for PartitionedOutput {
    fn start(&self, _: SchemaRef) -> Result<()> {
        let output = OutputFolder::new(&Location::Local(self.path.clone()))?;
        *lock(&self.staged) = Some(StagedPartitions { current: None, output });
        Ok(())
    }

    fn add(&self, batch: RecordBatch) -> Result<()> {
        let mut staged = lock(&self.staged);
        let staged = staged.as_mut().expect("the schema comes first");
        let keys: Vec<ArrayRef> = self.keys.iter().map(|&key| batch.column(key).clone()).collect();
        let mut runs = partition(&keys)?.ranges().into_iter();
        runs.try_for_each(|run| self.write(staged, batch.slice(run.start, run.len())))
    }
}
