//! Uploading an object, and finding out whether it arrived when the store's answer does not.

use std::io;
use std::io::Write;
use std::sync::{Arc, Mutex, Weak};

use bytes::Bytes;
use object_store::{
    Attribute, Attributes, GetOptions, MultipartUpload, ObjectStore, PutMultipartOptions,
};
use thence_error::lock;
use tokio::task::JoinSet;

use super::client::Clients;
use super::errors::{RequestFailure, failure, uncertain};
use super::object::S3Object;

/// The metadata key by which a writer tells its upload from others to the same object name.
const MARK: &str = "thence-upload";
const PARTS_IN_FLIGHT: usize = 2;

/// Uploads that have begun and not ended, which the store would keep, and charge for.
static UPLOADS: Mutex<Vec<Weak<Mutex<Option<Multipart>>>>> = Mutex::new(Vec::new());

/// Returns the size of the next part. S3 takes 10,000 parts of up to 5 GB. Parts are held in
/// memory, so they stay small for the first 80 GB, and then double often enough to pass 5 TB.
fn part_bytes(parts_before: usize) -> u64 {
    (16 << 20) << (parts_before.saturating_sub(4_500) / 500).min(8)
}

struct Multipart {
    parts: Box<dyn MultipartUpload>,
    in_flight: JoinSet<object_store::Result<()>>,
}

impl Multipart {
    async fn wait_for_parts(&mut self, max_in_flight: usize) -> object_store::Result<()> {
        while self.in_flight.len() > max_in_flight
            && let Some(sent) = self.in_flight.join_next().await
        {
            sent??;
        }
        Ok(())
    }

    async fn abort(mut self) -> object_store::Result<()> {
        self.in_flight.shutdown().await;
        self.parts.abort().await
    }
}

/// Uploads an object, which appears whole at [`Self::finish`], or never. A large object goes as a
/// multipart upload.
pub struct ObjectWriter {
    pub object: S3Object,
    held: Vec<u8>,
    parts_sent: usize,
    bytes: u64,
    mark: String,
    upload: Arc<Mutex<Option<Multipart>>>,
}

impl ObjectWriter {
    pub fn new(object: S3Object) -> Self {
        let mark = format!("{:016x}{:016x}", crate::random_id(), crate::random_id());
        Self { object, held: Vec::new(), parts_sent: 0, bytes: 0, mark, upload: Arc::default() }
    }

    fn begin(&self) -> io::Result<Multipart> {
        let attributes =
            Attributes::from_iter([(Attribute::Metadata(MARK.into()), self.mark.clone())]);
        let options = PutMultipartOptions { attributes, ..PutMultipartOptions::default() };
        let parts = (self.object).wait(async move |object| {
            object.store.put_multipart_opts(&object.key, options).await
        })?;
        Ok(Multipart { parts, in_flight: JoinSet::new() })
    }

    /// Sends any held bytes as a part, and waits until at most `max_in_flight` parts are in flight.
    fn send(&mut self, max_in_flight: usize) -> io::Result<()> {
        if self.parts_sent == 0 {
            let mut uploads = lock(&UPLOADS);
            uploads.retain(|upload| upload.strong_count() > 0);
            uploads.push(Arc::downgrade(&self.upload));
        }
        let bytes = Bytes::from(std::mem::take(&mut self.held));
        let mut slot = lock(&self.upload);
        let mut upload = match slot.take() {
            Some(upload) => upload,
            None if self.parts_sent == 0 => self.begin()?,
            None => return Err(io::Error::other("the upload has been given up")),
        };
        self.parts_sent += 1;
        let (upload, sent) = self.object.wait(async move |_| {
            if !bytes.is_empty() {
                upload.in_flight.spawn(upload.parts.put_part(bytes.into()));
            }
            let sent = upload.wait_for_parts(max_in_flight).await;
            Ok((upload, sent))
        })?;
        match sent {
            Ok(()) => *slot = Some(upload),
            Err(_) => _ = self.object.wait(|_| upload.abort()),
        }
        sent.map_err(failure)
    }

    /// Completes the upload. Unless the error [is uncertain](super::is_uncertain), a failure leaves the
    /// object as it was.
    pub fn finish(&mut self) -> io::Result<()> {
        if self.parts_sent == 0 {
            let bytes = std::mem::take(&mut self.held);
            return self.put_whole(bytes.into());
        }
        self.send(0)?;
        let mut upload = lock(&self.upload).take().ok_or(io::ErrorKind::Interrupted)?;
        let (upload, completed) = self.object.wait(async move |_| {
            let completed = upload.parts.complete().await;
            Ok((upload, completed))
        })?;
        let Err(cause) = completed.map_err(failure) else { return Ok(()) };
        // An aborted upload cannot complete later, so a look at the object is final.
        let is_aborted = self.object.wait(|_| upload.abort()).is_ok();
        match self.is_in_place() {
            Some(true) => Ok(()),
            Some(false) if is_aborted => Err(cause),
            _ => Err(uncertain(cause)),
        }
    }

    fn put_whole(&self, bytes: Bytes) -> io::Result<()> {
        let cause = match self.object.put(bytes.clone()) {
            Err(cause) if cause.get_ref().is_some_and(|cause| cause.is::<RequestFailure>()) => {
                cause
            }
            answer => return answer,
        };
        if cause.kind() == io::ErrorKind::PermissionDenied {
            return Err(cause);
        }
        let is_in_place = self.object.version().and_then(|version| {
            Ok(version.bytes == bytes.len() as u64 && self.object.read(None, None)?.0 == bytes)
        });
        match is_in_place {
            Ok(true) => Ok(()),
            Err(other) if other.kind() != io::ErrorKind::NotFound => Err(uncertain(cause)),
            _ => Err(cause),
        }
    }

    /// Whether the stored object came from this upload. `None` if the store does not show that.
    fn is_in_place(&self) -> Option<bool> {
        let options = GetOptions { head: true, ..GetOptions::default() };
        let found = self.object.wait(async move |object| {
            let found = object.store.get_opts(&object.key, options).await?;
            let mark = found.attributes.get(&Attribute::Metadata(MARK.into()));
            Ok((found.meta.size, mark.map(|mark| mark.to_string())))
        });
        match found {
            Ok((_, Some(mark))) => Some(mark == self.mark),
            Ok((bytes, None)) => (bytes != self.bytes).then_some(false),
            Err(cause) => (cause.kind() == io::ErrorKind::NotFound).then_some(false),
        }
    }
}

impl Write for ObjectWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // Some stores want all parts but the last to have one size.
        let room = part_bytes(self.parts_sent) - self.held.len() as u64;
        let count = room.min(bytes.len() as u64);
        self.held.extend_from_slice(&bytes[..count as usize]);
        self.bytes += count;
        if count == room {
            self.send(PARTS_IN_FLIGHT)?;
        }
        Ok(count as usize)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for ObjectWriter {
    fn drop(&mut self) {
        if let Some(upload) = lock(&self.upload).take() {
            _ = self.object.wait(|_| upload.abort());
        }
    }
}

/// Aborts all open uploads, for a process that is about to exit. None of them can be finished after
/// this.
pub fn abort_uploads() {
    let uploads: Vec<_> = lock(&UPLOADS).iter().filter_map(Weak::upgrade).collect();
    for upload in &uploads {
        let mut slot = lock(upload);
        if let Some(upload) = slot.take() {
            _ = Clients::of_process().and_then(|clients| clients.wait(upload.abort()));
        }
        std::mem::forget(slot);
    }
}

#[cfg(test)]
mod tests {
    use super::part_bytes;

    #[test]
    fn ten_thousand_legal_parts_hold_the_largest_object() {
        assert!((0..10_000).map(part_bytes).all(|bytes| (5 << 20..=5 << 30).contains(&bytes)));
        assert!((0..10_000).map(part_bytes).sum::<u64>() > 5 << 40);
    }
}
