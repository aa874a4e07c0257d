//! SQL on users' files. A statement goes through four stages:
//!
//! ```text
//! syntax    tokens to a tree, with the joins and pivots that sqlparser lacks
//! bind      names to columns, and the tree to DataFusion's logical plan
//! plan      DataFusion's coercion and optimizer, without the rules that reorder rows
//! run       operators that keep order and spill, around DataFusion's expressions and aggregates
//! ```
//!
//! This crate is internal to thence, and its interface may change in any release.

mod bind;
mod catalog;
mod cluster;
mod error;
mod functions;
mod inputs;
mod limits;
pub mod order;
pub mod plan;
mod planner;
pub mod run;
mod session;
mod source;
mod syntax;
pub mod tables;
pub mod types;

pub use bind::Bound;
pub use catalog::Catalog;
pub use cluster::perform;
pub use error::{MapDataFusionError, tidy};
pub use functions::{
    Caller, EARLIER, Foreign, IDENTITY, LATER, Usable, WINDOW_END, WINDOW_START, is_built_in,
    is_volatile, names as function_names, without_exponent,
};
pub use inputs::{FileTable, Flow, Opener, Request};
pub use planner::Planner;
pub use session::{Outcome, Session};
pub use source::{Cut, Declared, Source, TimeDomain};
pub use syntax::{
    Access, Control, Parameter, Parameters, Quote, Script, Statement, StatementText, is_complete,
    pieces,
};
