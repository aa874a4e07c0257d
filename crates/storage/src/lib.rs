//! Where bytes are kept: local folders and S3, and the sandbox that limits what a job may reach.
//!
//! This crate is internal to thence, and its interface may change in any release.

mod bucket;
mod folder;
mod names;
pub mod object;
mod object_file;
mod sandbox;
mod shared_file;
pub mod stamp;
mod storage;

pub use bucket::Bucket;
pub use folder::Folder;
pub use names::{Clock, random_id, stamp_of, stamped, system_clock};
pub use object_file::ObjectFile;
pub use sandbox::Sandbox;
pub use shared_file::{SharedFile, spill_error};
pub use storage::{Lease, Readers, Storage, Upload};
