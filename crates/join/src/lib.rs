//! The as-of join at any size: the strategies that match any two [`Sides`], and the file-to-file
//! [`join`] that plans, writes and reports.
//!
//! This crate is internal to thence, and its interface may change in any release.

mod arrays;
mod as_of;
mod counts;
mod findings;
mod indexed;
mod job;
mod local;
mod midnights;
mod options;
mod plan;
mod report;
mod right_rows;
mod spread;
mod strategy;
mod summary;
mod times;

pub use as_of::{AsOfPlan, KeptColumn, RightTimeColumns, TimeCells, TimedRows};
pub use counts::{Counts, Lacking, SideCounts};
pub use findings::Findings;
pub use job::{join, join_on};
pub use midnights::Midnights;
pub use options::{Input, JoinOptions, KeyNames};
pub use plan::{Side, SideColumn};
pub use report::Report;
pub use right_rows::{RightPart, RightSchema, RightTimes};
pub use spread::perform;
pub use strategy::{Arrangements, LeftRows, MatchContext, Matched, Matcher, Sides, Strategy};
pub use summary::summary;
pub use times::{Epoch, EpochUnit, Precision, Terms, TickReader, TickWidth, Timing, Wait, day_end};
