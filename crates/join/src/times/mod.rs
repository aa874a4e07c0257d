//! How a join reads and compares times: the axis, each column's ticks, and when a row is usable.

mod axis;
mod clock;
mod epoch;
mod lag;
mod wait;

pub use self::axis::{Terms, TickWidth, Timing};
pub(crate) use self::axis::{TimeColumn, TimeColumns};
pub use self::clock::TickReader;
pub(crate) use self::clock::{Forms, numbers};
pub use self::epoch::{Epoch, EpochUnit};
pub use self::wait::{Precision, Wait, day_end};
