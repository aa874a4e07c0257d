//! Running a plan: in order, on all cores, in bounded memory.
//!
//! An operator gives its rows as a sequence of *tasks*, each of which makes one [`Batch`]. An
//! operator that works row by row adds its work to the end of each task, so a worker takes a piece
//! of a file through parsing, filters, lookups and encoding while it is in the cache. Whoever needs
//! the batches takes them from the pool in sequence, and that alone keeps the order.
//!
//! An operator that must see all its input holds it in [`thence_runtime::Buckets`], which spill. If
//! it partitions rows by key, it numbers them first, and a [`sorter`] puts its results back in
//! order.
//!
//! This crate is internal to thence, and its interface may change in any release.

mod accumulation;
mod accumulators;
mod asof;
mod batch;
mod compile;
mod conjunction;
mod context;
mod decoded;
mod distinct_totals;
mod exact_groups;
mod explain;
mod expression;
mod feed;
mod group;
mod join;
mod keys;
mod limits;
mod lookup;
mod moments;
mod node;
mod one_group;
mod ordinals;
mod outcome;
mod pacing;
mod passthrough;
mod piecewise;
mod positional;
mod quantiles;
mod range;
mod received;
mod recursion;
mod rejects;
mod rejects_file;
mod right_sides;
mod rows;
mod runner;
mod scan;
mod sink;
mod sort;
mod sorter;
mod spool;
mod table;
mod unnest;
mod watermark;
mod window;

pub use accumulation::{Aggregate, accumulator, current_state, first_appearances};
pub use asof::{AsOfColumns, AsOfJoin};
pub use batch::{Batch, BatchColumn, RowLocator, RowOrigins, record};
pub use compile::{Compiler, KeptVersions, column, first_column, scalar, watch_times};
pub use context::QueryContext;
pub use explain::explain;
pub use expression::{Expression, as_expected, with_types};
pub use group::{Group, GroupedBatch, Groups};
pub use join::Join;
pub use keys::{KeyColumns, whole as whole_keys};
pub use lookup::Lookup;
pub use node::{ExplainDetail, Node, flatten};
pub use outcome::Outcome;
pub use passthrough::PassthroughColumns;
pub use piecewise::Piecewise;
pub use received::{Received, TaskReport};
pub use rejects::Rejected;
pub use rejects_file::Rejects;
pub use runner::{RemoteRunner, RunOptions, Runner};
pub use scan::read_part;
pub use sink::{feed, partition_rows, write, write_rows};
pub use watermark::{from_ticks, watermarks};
pub use window::{Tail, Window, WindowCall, trails};
