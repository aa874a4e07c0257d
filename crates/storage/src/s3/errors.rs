//! The store's failures, as [`io::Error`]s that are worded for the user.

use std::io;

use thence_error::{CodedIoError, ErrorCode};

/// A failed request to the object store.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct RequestFailure(pub String);

/// The store's answer that a bucket does not exist.
#[derive(Debug, thiserror::Error)]
#[error("there is no such bucket")]
pub(super) struct NoSuchBucket;

#[derive(Debug, thiserror::Error)]
#[error("cannot tell whether the store has it, so it may have been written: {0}")]
struct Uncertain(io::Error);

/// Marks the failure of a write that may have been carried out.
pub fn uncertain(cause: io::Error) -> io::Error {
    io::Error::other(Uncertain(cause))
}

/// Whether a failed write may have put its object in place all the same.
pub fn is_uncertain(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<Uncertain>())
}

/// Whether `error` comes from the object store, and so is already worded for the user.
pub fn is_request_failure(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<RequestFailure>() || cause.is::<CodedIoError>())
}

/// Whether the object store refused a request because another writer had changed the object.
pub fn is_conflict(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::AlreadyExists && is_request_failure(error)
}

pub(super) fn failure(error: object_store::Error) -> io::Error {
    use object_store::Error::{
        AlreadyExists, NotFound, PermissionDenied, Precondition, Unauthenticated,
    };

    let first: &dyn std::error::Error = &error;
    let causes = || std::iter::successors(Some(first), |cause| cause.source());
    let keys = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
    let (kind, text) = match &error {
        _ if causes().any(|cause| cause.is::<NoSuchBucket>()) => {
            let code = ErrorCode::UndefinedLocation;
            return io::Error::other(CodedIoError { code, message: "there is no such bucket" });
        }
        _ if let Some(ours) = causes().find_map(|cause| cause.downcast_ref::<RequestFailure>()) => {
            (io::ErrorKind::Other, ours.0.clone())
        }
        NotFound { .. } => return io::ErrorKind::NotFound.into(),
        AlreadyExists { .. } | Precondition { .. } => {
            (io::ErrorKind::AlreadyExists, "another writer has changed it".to_owned())
        }
        PermissionDenied { .. } | Unauthenticated { .. } => {
            (io::ErrorKind::PermissionDenied, format!("the store refuses access ({keys})"))
        }
        _ => (
            io::ErrorKind::Other,
            format!(
                "{} (check AWS_ENDPOINT_URL and AWS_REGION, and {keys})",
                error.to_string().split("<?xml").next().unwrap_or_default().trim_end()
            ),
        ),
    };
    io::Error::new(kind, RequestFailure(text))
}
