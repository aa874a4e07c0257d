//! Parses SQL text into statements.
//!
//! This crate is internal to thence, and its interface may change in any release.

mod calls;
pub mod clauses;
mod control;
mod dialect;
mod display;
mod errors;
mod exclusion;
mod frames;
mod grammar;
pub mod limits;
mod marks;
mod options;
mod outline;
mod parameters;
mod pieces;
mod postgres_names;
mod quote;
mod respelling;
mod script;
mod shorthands;
mod size;
mod statement;
pub mod tables;
mod template;
pub mod terms;
mod tokens;

pub use control::{Access, Control};
pub use display::as_written;
pub use errors::{Point, did_you_mean, in_sql_words};
pub use exclusion::Exclusion;
pub use frames::move_exclusion_to_keys;
pub use options::{IfTaken, WithOptions};
pub use outline::{NameUse, Outline};
pub use parameters::{Literal, Parameter, Parameters, fill_placeholders, literal_index};
pub use pieces::{StatementText, pieces};
pub use postgres_names::{is_bytewise, is_default_schema};
pub use quote::{Quote, ScriptText};
pub use script::{Script, Statement};
pub use shorthands::{DESCRIBE, SAMPLE_ORDER};
pub use statement::{Body, Command, Function, GET_VARIABLE, Macro, variable};
pub use template::Template;
pub use tokens::is_complete;
