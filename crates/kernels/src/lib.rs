//! The pure parts of thence: time axes, durations, keys, the as-of rule, watermarks and windows.
//!
//! Nothing here reads a clock, or any file but the system's zone rules. This crate is internal to
//! thence, and its interface may change in any release.

mod axis;
mod business_days;
pub mod calendar;
pub mod decay;
pub mod exact;
mod fenwick;
mod history;
mod key_index;
mod key_table;
mod keys;
mod left_index;
mod number;
mod order_statistics;
mod part_sweep;
pub mod ranges;
mod rows_by_key;
mod rule;
mod short_lists;
pub mod sliding;
mod sorted_list;
mod span;
mod sweep;
mod text_codes;
mod timelines;
mod watermark;
mod windows;
mod zone;
mod zone_rules;

pub use axis::{Axis, Step, Tick, Unit};
pub use business_days::{BusinessDays, SharedDays};
pub use history::{Cursor, History};
pub use key_index::KeyIndex;
pub use key_table::{KeyTable, NO_KEY};
pub use keys::{Key, KeyBuilder, KeyPart, Keys};
pub use left_index::{Contenders, LeftIndex, Shard, Sharding, Slot};
pub use number::Number;
pub use order_statistics::{OrderStatistics, float_of_ordinal, ordinal_of_float};
pub use part_sweep::{MatchSource, NO_ROW, OpenRow, PartMatches, PartSweep};
pub use rows_by_key::RowsByKey;
pub use rule::{At, Direction, Event, Known, Rule, Usable, Versions};
pub use short_lists::ShortLists;
pub use sorted_list::SortedList;
pub use span::{Span, SpanError};
pub use sweep::{Held, Incoming, Sweep};
pub use text_codes::TextCodes;
pub use timelines::{BestMatch, Timelines, edges};
pub use watermark::{NO_WATERMARK, Pace, Percentile, Watermark};
pub use windows::Windows;
pub use zone::{Disambiguation, Zone, ZoneError};
