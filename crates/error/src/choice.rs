//! Settings whose value is one of a few names.

use std::str::FromStr;

use strum::IntoEnumIterator;

/// An enum that a user chooses from by name. It is any that derives strum's `EnumIter`,
/// `EnumString` and `IntoStaticStr`.
pub trait Choice: IntoEnumIterator + FromStr + Into<&'static str> {
    fn names() -> Vec<&'static str> {
        Self::iter().map(Into::into).collect()
    }

    /// Parses a name. The error is a cure that lists the names.
    fn choose(name: &str) -> Result<Self, String> {
        name.parse().map_err(|_| format!("choose from {}", Self::names().join(", ")))
    }
}

impl<T: IntoEnumIterator + FromStr + Into<&'static str>> Choice for T {}
