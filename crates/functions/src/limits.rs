//! Limits on one call of a function. Each is far above real use, and a query is refused as soon as it
//! passes one.

/// Steps in one call of a script.
#[cfg(feature = "rhai")]
pub(crate) const SCRIPT_STEPS: u64 = 1_000_000;

/// Bytes in a script's string, and items in its array or map.
#[cfg(feature = "rhai")]
pub(crate) const SCRIPT_VALUE: usize = 1 << 20;

/// Bytes that one call of `repeat`, `range` or their kin makes for a batch of rows.
pub const GENERATED_BYTES: usize = 1 << 30;
