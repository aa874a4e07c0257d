//! The functions that a query can call: DataFusion's, ours, and DuckDB's names for both.
//!
//! This crate is internal to thence, and its interface may change in any release.

mod aggregates;
mod arithmetic;
mod arrays;
mod attempts;
mod bounded;
mod buckets;
mod business_days;
mod calendar;
mod casts;
mod clocks;
mod comparisons;
mod decay;
mod declared;
mod differences;
mod display;
mod edges;
mod epochs;
mod error;
mod evaluation;
mod foreign;
mod formatting;
mod from_text;
mod hashing;
mod json;
pub mod limits;
mod lists;
mod maintenance;
mod mathematics;
mod means;
mod native;
mod now;
mod only;
mod options;
pub mod order;
mod partials;
mod parts;
mod patterns;
mod prepared;
mod ranks;
mod registry;
mod risk;
mod scaling;
#[cfg_attr(not(feature = "rhai"), path = "no_script.rs")]
mod script;
mod short_decimals;
mod spelling;
mod statistics;
mod synonyms;
mod text;
mod time_formats;
mod to_json;
pub mod types;
mod usable;
mod widths;

pub use aggregates::{ARG_MAX, ARG_MIN};
pub use arithmetic::{SUMMABLE, TIMES};
pub use bounded::{NAMES as GENERATORS, too_much};
pub use business_days::NAMES as IN_BUSINESS_DAYS;
pub use calendar::{EARLIER, LATER, shifted};
pub use casts::{IDENTITY, OnFailure, cast, check_meaning, fitted};
pub use comparisons::SORT_FORM;
pub use decay::Weighting;
pub use declared::{PARTIAL_SUM, SUM_OF_PARTIALS};
pub use display::text_of;
pub use edges::{Edge, WINDOW_END, WINDOW_START};
pub use foreign::{Caller, Foreign, foreign, is_foreign};
pub use from_text::{in_words, without_exponent};
pub use json::for_wildcard;
pub use maintenance::{floor, partition, required};
pub use means::decimal_mean;
pub use native::Risk;
pub use only::ONLY;
pub use partials::{AS_PARTIAL_SUM, ROW_PAIR, WIDENED, partial_sums};
pub use patterns::LIKE_PATTERN;
pub use risk::{PARAMETER_SLOT, as_tentative, is_parameter_value, risk, risk_of_root, tentative};
pub use scaling::{INTERVAL_OVER, INTERVAL_TIMES};
pub use script::script;
pub use statistics::excess_kurtosis;
pub use text::TEXT_SLICE;
pub use to_json::{AS_JSON, JSON_ARRAY, JSON_OBJECT, gives_json};
pub use usable::UsableTime;

pub use arrays::{exactly, fit_results, ticks};
pub use error::{MapDataFusionError, external, several_rows, tidy};
pub use evaluation::{physical, properties};
pub use options::OPTIONS;
pub use registry::{
    BUILT_IN, BuiltIn, built_in_macro, is_aggregate, is_built_in, is_reserved, is_volatile, names,
    script_name,
};
