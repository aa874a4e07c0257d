//! The columns of a file's parts once they are decoded, which the scans of one file may share.
//!
//! A query that reads a file several times, as several as-of joins to one right side do, decodes each
//! column once if the columns that it reads again fit in a part of its memory.

use std::sync::{Arc, Mutex};

use arrow::array::{ArrayRef, AsArray};
use foldhash::HashMap;
use thence_error::{Position, Result, lock};
use thence_files::input::{Part, Table};
use thence_runtime::{Reservation, Resources};

/// Shared columns may take one part in this many of the memory.
const MEMORY_SHARE: usize = 16;

/// One column of one part, which is decoded when it is first read.
#[derive(Default)]
pub struct Decoded {
    plain: Mutex<Option<ArrayRef>>,
    /// The result of [`Part::coded`], once it has been asked for.
    coded: Mutex<Option<Option<ArrayRef>>>,
}

impl Decoded {
    pub fn plain(&self, part: &Part<'_>, column: usize) -> Result<ArrayRef> {
        let mut plain = lock(&self.plain);
        if let Some(array) = &*plain {
            return Ok(array.clone());
        }
        let coded = lock(&self.coded).clone().flatten();
        let array = match coded {
            Some(coded) => {
                arrow::compute::cast(&coded, coded.as_any_dictionary().values().data_type())?
            }
            None => part.arrays(&[column])?.remove(0),
        };
        Ok(plain.insert(array).clone())
    }

    pub fn coded(&self, part: &Part<'_>, column: usize) -> Result<Option<ArrayRef>> {
        let mut coded = lock(&self.coded);
        match &*coded {
            Some(found) => Ok(found.clone()),
            None => Ok(coded.insert(part.coded(column)?).clone()),
        }
    }

    pub fn has_plain(&self) -> bool {
        lock(&self.plain).is_some()
    }
}

/// A table's address, and the index of one of its columns.
type ColumnId = (usize, usize);

/// A column, a file's name, and a part's first row and length.
type ChunkId = (ColumnId, String, u64, usize);

fn id_of(table: &Table, column: usize) -> ColumnId {
    (std::ptr::from_ref(table).addr(), column)
}

/// The decoded columns that some scan of a query has yet to read.
pub struct SharedColumns {
    /// How many scans read each column that is shared.
    readers: HashMap<ColumnId, usize>,
    /// Each chunk, and how many of its readers are still to come.
    waiting: Mutex<HashMap<ChunkId, (Arc<Decoded>, usize)>>,
    _memory: Reservation,
}

impl SharedColumns {
    /// `reads` has each column of each scan.
    pub fn new<'t>(reads: impl Iterator<Item = (&'t Table, usize)>, resources: &Resources) -> Self {
        let mut readers = HashMap::<ColumnId, usize>::default();
        let mut bytes = 0usize;
        for (table, column) in reads {
            let count = readers.entry(id_of(table, column)).or_default();
            *count += 1;
            if *count == 2 {
                bytes = bytes.saturating_add(table.size(&[column]).bytes as usize);
            }
        }
        let mut memory = resources.reservation();
        let fits = bytes <= resources.memory / MEMORY_SHARE && memory.try_resize(bytes);
        readers.retain(|_, count| fits && *count > 1);
        Self { readers, waiting: Mutex::default(), _memory: memory }
    }

    /// Returns the place for a column of `part`, which another scan may have filled.
    pub fn get(&self, table: &Table, part: &Part<'_>, column: usize) -> Arc<Decoded> {
        let column = id_of(table, column);
        let Some(&readers) = self.readers.get(&column).filter(|_| part.rows() > 0) else {
            return Arc::default();
        };
        // The parts of a text file are decoded as they are cut, so nothing is left to share.
        let Position::Row(first) = part.position(0) else { return Arc::default() };
        let chunk = (column, part.file().to_owned(), first, part.rows());
        let mut waiting = lock(&self.waiting);
        let (decoded, left) = waiting.remove(&chunk).unwrap_or((Arc::default(), readers));
        if left > 1 {
            waiting.insert(chunk, (decoded.clone(), left - 1));
        }
        decoded
    }
}
