//! The identity of a job's inputs, by which a later run recognizes them.
//!
//! A path says only where a file is now. Like Filebeat, a job knows a file by its [node](Stamp),
//! which a rename keeps. Like Vector, it also knows it by a [fingerprint](Fingerprint), which a
//! copy keeps. Theirs cover a file's first bytes, so files that begin alike are mistaken for each
//! other. Ours covers all the bytes that have been read.
//!
//! ```text
//! same node  begins with what was read
//! yes        yes                        the same file, under any name: read on
//! yes        no                         cut or rewritten: a new file
//! no         yes                        a copy that has taken its place, or else a second file
//! no         no                         a new file
//! ```
//!
//! The [ledger](Ledger) has a record for each file, and [`matching`] pairs the records with the
//! files that are there now. Rows that come from no file, such as a table's, are known by a
//! [digest](RowDigest). [`succession`](crate::succession) says which earlier job has read the same
//! inputs.

mod description;
mod digest;
mod fingerprint;
mod handle;
mod ledger;
mod listing;
mod loads;
pub mod matching;
mod search;
mod stamp;

use thence_error::{Error, ErrorKind, Message, Setting, message};

pub use self::description::{InputKind, JobDescription, JobInput, Lookup};
pub use self::digest::{RowDigest, Taken};
pub use self::fingerprint::{Fingerprint, HEAD_BYTES};
pub use self::handle::{Handle, Handles, Sighting, TAIL_BYTES, raced};
pub use self::ledger::{Changes, FileId, Ledger, Record, Whereabouts, first_format_marks};
pub use self::listing::sight;
pub use self::loads::Loads;
pub use self::search::{Root, is_pattern, relocated, resolved};
pub use self::stamp::{Stamp, now};

/// Returns the cure for a job that cannot resume.
pub fn start_again() -> Message {
    message!("start again from the first row with an empty {} folder", Setting::Checkpoint)
}

/// Returns the error for an input that no longer has the rows that the job read from it.
pub fn changed(name: &str) -> Error {
    Error::new(
        ErrorKind::Usage,
        "this has changed, and is not the input that the job has read from",
    )
    .in_file(name)
    .help(message!("put it back as it was, or {}", start_again()))
}
