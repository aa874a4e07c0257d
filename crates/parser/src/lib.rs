//! Parses SQL text into statements.
//!
//! This crate is internal to thence, and its interface may change in any release.

mod control;
mod dialect;
mod errors;
pub mod limits;
pub mod marks;
mod parameters;
mod pieces;
mod quote;
mod script;
mod size;
mod statement;
pub mod tables;
pub mod terms;
mod tokens;

pub use control::{Access, Control};
pub use parameters::{Parameter, Parameters};
pub use pieces::{StatementText, pieces};
pub use quote::{Quote, Text};
pub use statement::{Body, Command, Function, Macro, Options};

pub use errors::{Point, did_you_mean, in_sql_words};
pub use script::{Script, Statement};
pub use tokens::is_complete;
