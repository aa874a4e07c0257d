//! Chooses the [`Storage`] for a database's location.

use std::sync::Arc;

use thence_error::{Error, ErrorKind, Result};

use crate::bucket::Bucket;
use crate::folder::LocalFolder;
use crate::{Location, Storage};

/// Opens the storage of a database, whose folder need not exist yet.
pub fn open_storage(location: &Location) -> Result<Arc<dyn Storage>> {
    let label = location.to_string();
    let failed = |cause| Error::io("open the database", cause).in_file(&label);
    match location {
        Location::S3(url) => Ok(Arc::new(Bucket::open(url).map_err(failed)?)),
        Location::Local(path) if (path.exists() && !path.is_dir()) || label.contains("://") => {
            Err(Error::new(ErrorKind::Usage, "a database is a local folder, or one in S3")
                .in_file(&label)
                .help("name a folder or s3://bucket/prefix, which need not exist yet"))
        }
        Location::Local(path) => Ok(Arc::new(LocalFolder::new(path).map_err(failed)?)),
    }
}
