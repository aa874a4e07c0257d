//! The [`Storage`] that keeps a database's files in S3.

use std::io;
use std::ops::Range;

use bytes::Bytes;

use crate::s3::{ObjectWriter, S3Object};
use crate::{NewFile, S3Url, Storage};

pub struct Bucket(S3Object);

impl Bucket {
    /// Commits rest on conditional writes, so a store that ignores them is refused.
    pub fn open(url: &S3Url) -> io::Result<Self> {
        let root = S3Object::at(url)?;
        root.check_conditional().map(|()| Self(root))
    }
}

impl Storage for Bucket {
    fn label(&self, name: &str) -> String {
        self.0.join(name).url()
    }

    fn read(&self, name: &str, range: Option<Range<u64>>) -> io::Result<Bytes> {
        if range.as_ref().is_some_and(Range::is_empty) {
            Ok(Bytes::new())
        } else {
            Ok(self.0.join(name).read(range, None)?.0)
        }
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn NewFile>> {
        Ok(Box::new(ObjectWriter::new(self.0.join(name))))
    }

    fn create_if_absent(&self, name: &str, bytes: &[u8]) -> io::Result<bool> {
        match self.0.join(name).put_if(Bytes::copy_from_slice(bytes), None) {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            put => put.map(|_| true),
        }
    }

    fn list(&self, folder: &str) -> io::Result<Vec<String>> {
        self.0.join(folder).children()
    }

    /// Tells a file from a folder by its name: every file has an extension, and no folder has.
    fn remove(&self, name: &str) -> io::Result<()> {
        if name.contains('.') { self.0.join(name).remove() } else { self.0.join(name).remove_all() }
    }

    fn has_uncertain_writes(&self) -> bool {
        true
    }
}

impl NewFile for ObjectWriter {
    fn finish(&mut self) -> io::Result<()> {
        Self::finish(self)
    }
}
