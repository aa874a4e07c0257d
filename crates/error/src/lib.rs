//! The error type of every other crate: a kind, a code, a message, a place and a cure.
//!
//! This crate is internal to thence, and its interface may change in any release.

mod choice;
mod code;
mod error;
mod explanation;
mod message;
mod panic;
mod place;
mod printable;
mod retry;
mod setting;

pub use choice::Choice;
pub use code::{CodedIoError, ErrorCode};
pub use error::{Error, ErrorKind, Result, missing_feature, query_error};
pub use explanation::Highlight;
pub use message::{Message, MessagePart};
pub use panic::{catch_panic, guard, lock, record_panic_places};
pub use place::{Excerpt, Place, Position};
pub use printable::printable;
pub use retry::Retry;
pub use setting::{Mention, Setting, SettingValue};
