//! A blocking interface to objects in S3. The object_store crate speaks the protocol.

mod writer;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::{GetOptions, ObjectStore, ObjectStoreExt, PutMode, RetryConfig, UpdateVersion};
use tokio::runtime::{Builder, Handle};

pub use self::writer::ObjectWriter;
pub use self::writer::{abort_uploads, is_uncertain, uncertain};
use thence_error::{CodedIoError, ErrorCode, lock};

const SCHEME: &str = "s3://";
pub const MAX_COPY_BYTES: u64 = 5_000_000_000;

/// A process's id, its runtime for requests, and a client for each bucket. A fork has none of its
/// parent's threads, so it starts afresh.
type Clients = (u32, Handle, BTreeMap<String, Arc<AmazonS3>>);

static CLIENTS: Mutex<Option<Clients>> = Mutex::new(None);

pub fn is_remote(path: impl AsRef<Path>) -> bool {
    path.as_ref().as_os_str().as_encoded_bytes().starts_with(SCHEME.as_bytes())
}

/// Reads the profile's settings from AWS's config and credentials files. Later ones take priority.
fn profile() -> Vec<(Key, String)> {
    let name = std::env::var("AWS_PROFILE").unwrap_or("default".to_owned());
    let mut settings = Vec::new();
    for (variable, file) in
        [("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")]
    {
        let path = std::env::var_os(variable)
            .map(PathBuf::from)
            .or(std::env::home_dir().map(|home| home.join(".aws").join(file)));
        let text = path.and_then(|path| std::fs::read_to_string(path).ok()).unwrap_or_default();
        let mut is_ours = false;
        for line in text.lines().map(str::trim) {
            if let Some(section) = line.strip_prefix('[') {
                is_ours =
                    section.trim_end_matches(']').trim_start_matches("profile ").trim() == name;
            } else if let Some((key, value)) = line.split_once('=').filter(|_| is_ours) {
                settings.extend(
                    format!("aws_{}", key.trim().trim_start_matches("aws_"))
                        .parse()
                        .ok()
                        .map(|key| (key, value.trim().to_owned())),
                );
            }
        }
    }
    settings
}

fn client(bucket: &str) -> io::Result<AmazonS3> {
    let mut builder = AmazonS3Builder::from_env();
    let has_keys = builder.get_config_value(&Key::AccessKeyId).is_some();
    for (key, value) in
        profile().into_iter().rev().filter(|setting| !(has_keys && setting.0 == Key::Token))
    {
        if builder.get_config_value(&key).is_none() {
            builder = builder.with_config(key, value);
        }
    }
    if let Ok(endpoint) = std::env::var("AWS_ENDPOINT_URL_S3") {
        builder = builder.with_endpoint(endpoint);
    }
    if builder
        .get_config_value(&Key::Endpoint)
        .is_some_and(|endpoint| endpoint.starts_with("http://"))
    {
        builder = builder.with_allow_http(true);
    }
    if builder.get_config_value(&Key::AccessKeyId).is_none()
        && std::env::var("AWS_EC2_METADATA_DISABLED")
            .is_ok_and(|flag| flag.eq_ignore_ascii_case("true"))
    {
        builder = builder.with_skip_signature(true);
    }
    let retry = RetryConfig {
        max_retries: 5,
        retry_timeout: Duration::from_secs(60),
        ..RetryConfig::default()
    };
    builder.with_bucket_name(bucket).with_retry(retry).build().map_err(failure)
}

/// A failed request to the object store, worded for the user.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(String);

/// Whether `error` comes from the object store, and so is already worded for the user.
pub fn is_refusal(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<Refusal>() || cause.is::<CodedIoError>())
}

fn failure(error: object_store::Error) -> io::Error {
    use object_store::Error as Theirs;
    let keys = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
    let (kind, text) = match &error {
        Theirs::NotFound { source, .. } if !source.to_string().contains("NoSuchBucket") => {
            return io::ErrorKind::NotFound.into();
        }
        Theirs::AlreadyExists { .. } | Theirs::Precondition { .. } => {
            (io::ErrorKind::AlreadyExists, "another writer has changed it".to_owned())
        }
        Theirs::PermissionDenied { .. } | Theirs::Unauthenticated { .. } => {
            (io::ErrorKind::PermissionDenied, format!("the store refuses access ({keys})"))
        }
        _ if error.to_string().contains("NoSuchBucket") => {
            let code = ErrorCode::UndefinedLocation;
            return io::Error::other(CodedIoError { code, message: "there is no such bucket" });
        }
        _ => (
            io::ErrorKind::Other,
            format!(
                "{} (check AWS_ENDPOINT_URL and AWS_REGION, and {keys})",
                error.to_string().split("<?xml").next().unwrap_or_default().trim_end()
            ),
        ),
    };
    io::Error::new(kind, Refusal(text))
}

/// An object in S3, or a prefix of the keys of some.
#[derive(Clone, Debug)]
pub struct Object {
    runtime: Handle,
    store: Arc<AmazonS3>,
    bucket: Arc<str>,
    key: object_store::path::Path,
}

/// An object's length and ETag, at the time that they were read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version {
    pub bytes: u64,
    pub tag: Option<String>,
}

impl Object {
    pub fn at(url: impl AsRef<Path>) -> io::Result<Self> {
        let url = url.as_ref().to_string_lossy();
        let rest = url.strip_prefix(SCHEME).unwrap_or(&url);
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        let key = object_store::path::Path::parse(key).ok().filter(|_| {
            !bucket.is_empty()
                && bucket
                    .chars()
                    .all(|character| character.is_ascii_alphanumeric() || "._-".contains(character))
        });
        let key = key.ok_or_else(|| {
            io::Error::other(
                "an address is s3://bucket/key, with no empty part and no dots for one",
            )
        })?;
        let mut clients = lock(&CLIENTS);
        clients
            .take_if(|clients| clients.0 != std::process::id())
            .into_iter()
            .for_each(std::mem::forget);
        if clients.is_none() {
            let runtime = Box::leak(Box::new(
                Builder::new_multi_thread().worker_threads(2).enable_all().build()?,
            ));
            *clients = Some((std::process::id(), runtime.handle().clone(), BTreeMap::new()));
        }
        let (_, runtime, stores) = clients.as_mut().expect("it was just made");
        if !stores.contains_key(bucket) {
            stores.insert(bucket.to_owned(), Arc::new(client(bucket)?));
        }
        Ok(Self {
            runtime: runtime.clone(),
            store: stores[bucket].clone(),
            bucket: bucket.into(),
            key,
        })
    }

    pub fn url(&self) -> String {
        format!("{SCHEME}{}/{}", self.bucket, self.key)
    }

    /// Returns the object `name` under this prefix. `name` may have slashes.
    pub fn join(&self, name: &str) -> Self {
        Self {
            key: self.key.parts().chain(name.split('/').map(Into::into)).collect(),
            ..self.clone()
        }
    }

    fn wait<T: Send + 'static, F: Future<Output = object_store::Result<T>> + Send + 'static>(
        &self,
        work: impl FnOnce(Self) -> F,
    ) -> io::Result<T> {
        let work = work(self.clone());
        let (sender, receiver) = std::sync::mpsc::channel();
        self.runtime.spawn(async move { sender.send(work.await).ok() });
        receiver.recv().map_err(io::Error::other)?.map_err(failure)
    }

    pub fn version(&self) -> io::Result<Version> {
        self.wait(async |object| object.store.head(&object.key).await)
            .map(|metadata| Version { bytes: metadata.size, tag: metadata.e_tag })
    }

    /// Reads the object, or a `range` of it, and returns the bytes and the ETag. With a `tag`, it
    /// fails if the object has been replaced.
    pub fn read(
        &self,
        range: Option<Range<u64>>,
        tag: Option<String>,
    ) -> io::Result<(Bytes, Option<String>)> {
        let wanted = range.as_ref().map(|range| range.end - range.start);
        let options =
            GetOptions { range: range.map(Into::into), if_match: tag, ..GetOptions::default() };
        let response = self.wait(async move |object| {
            let result = object.store.get_opts(&object.key, options).await?;
            let tag = result.meta.e_tag.clone();
            Ok((result.bytes().await?, tag))
        })?;
        if wanted.is_some_and(|length| length != response.0.len() as u64) {
            Err(io::ErrorKind::UnexpectedEof.into())
        } else {
            Ok(response)
        }
    }

    pub fn put(&self, bytes: Bytes) -> io::Result<()> {
        self.wait(async move |object| object.store.put(&object.key, bytes.into()).await).map(drop)
    }

    /// Writes the object only if its ETag is `tag`, or with no `tag` only if it is absent, and
    /// returns the new ETag. Otherwise it fails with `AlreadyExists`.
    ///
    /// No failure proves that nothing was written. The answer may have been lost, and the object
    /// then replaced, removed or out of reach when it was read back.
    pub fn put_if(&self, bytes: Bytes, tag: Option<String>) -> io::Result<Option<String>> {
        let creates = tag.is_none();
        let mode = tag.map_or(PutMode::Create, |tag| {
            PutMode::Update(UpdateVersion { e_tag: Some(tag), version: None })
        });
        let sent = bytes.clone();
        match self.wait(async move |object| {
            object.store.put_opts(&object.key, sent.into(), mode.into()).await
        }) {
            // If an answer is lost, the request is sent again, and then meets its own write.
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
                match self.read(None, None) {
                    Ok((stored, tag)) if stored == bytes => Ok(tag),
                    Err(other) if !creates && other.kind() != io::ErrorKind::NotFound => Err(other),
                    _ => Err(cause),
                }
            }
            result => result.map(|written| written.e_tag),
        }
    }

    /// Checks that the store honours conditional writes, by refusing to create one name twice. A
    /// store that allows no writes at all passes.
    pub fn check_conditional(&self) -> io::Result<()> {
        let probe = self.join(&format!("probe-{:016x}", crate::random_id()));
        match probe.put_if("first".into(), None) {
            Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => return Ok(()),
            first => first?,
        };
        let second = probe.put_if("second".into(), None);
        _ = probe.remove();
        match second {
            Ok(_) => Err(io::Error::other(
                "the store ignores conditional writes (If-None-Match), so two writers could lose each other's rows",
            )),
            Err(cause) => (cause.kind() == io::ErrorKind::AlreadyExists).then_some(()).ok_or(cause),
        }
    }

    /// Lists every object under this prefix, in order, as its relative name and its length.
    pub fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let listing: Vec<_> =
            self.wait(async |object| object.store.list(Some(&object.key)).try_collect().await)?;
        let name = |metadata: &object_store::ObjectMeta| {
            Some((
                metadata
                    .location
                    .as_ref()
                    .strip_prefix(self.key.as_ref())?
                    .trim_start_matches('/')
                    .to_owned(),
                metadata.size,
            ))
        };
        Ok(BTreeMap::from_iter(listing.iter().filter_map(name).filter(|entry| !entry.0.is_empty()))
            .into_iter()
            .collect())
    }

    /// Lists the names one level under this prefix.
    pub fn children(&self) -> io::Result<Vec<String>> {
        let listing =
            self.wait(async |object| object.store.list_with_delimiter(Some(&object.key)).await)?;
        let keys = listing
            .objects
            .iter()
            .map(|metadata| &metadata.location)
            .chain(&listing.common_prefixes)
            .filter(|key| **key != self.key);
        Ok(keys.filter_map(|key| key.filename().map(str::to_owned)).collect())
    }

    /// Deletes the object, which need not exist.
    pub fn remove(&self) -> io::Result<()> {
        self.wait(async |object| object.store.delete(&object.key).await)
            .or_else(|cause| (cause.kind() == io::ErrorKind::NotFound).then_some(()).ok_or(cause))
    }

    pub fn remove_all(&self) -> io::Result<()> {
        self.list()?.iter().try_for_each(|entry| self.join(&entry.0).remove())
    }

    /// Copies the object within the store, which S3 does for at most [`MAX_COPY_BYTES`].
    pub fn copy_to(&self, other: &Self) -> io::Result<()> {
        let to = other.key.clone();
        self.wait(async move |object| object.store.copy(&object.key, &to).await)
    }

    pub fn writer(&self) -> ObjectWriter {
        ObjectWriter::new(self.clone())
    }
}
