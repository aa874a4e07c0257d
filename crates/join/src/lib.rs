//! The as-of join at any size: the strategies that match any two [`Sides`], and the file-to-file
//! [`join`] that plans, writes and reports.
//!
//! This crate is internal to thence, and its interface may change in any release.

mod as_of;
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

pub use as_of::{AsOfPlan, KeptColumn, RightTimeColumns, TimeCells, TimedRows};
pub use findings::Findings;
pub use job::{join, join_on};
pub use midnights::Midnights;
pub use options::{Epoch, EpochUnit, Input, JoinOptions, KeyPair};
pub use plan::{Precision, Side, Terms, TickReader, TickWidth, Timing, Wait, day_end};
pub use report::{Counts, Lacking, Report, SideCounts};
pub use right_rows::{RightPart, RightSchema, RightTimes};
pub use spread::perform;
pub use strategy::{LeftRows, MatchContext, Matched, Matcher, Sides, Strategy};
pub use summary::summary;
