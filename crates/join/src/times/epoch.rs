//! Times that are stored as numbers.

use thence_kernels::Unit;

/// What a time that is stored as a number counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Epoch {
    /// Units since 1970-01-01 in UTC.
    Unix(Unit),
    /// Days since 1899-12-30, in no zone.
    Excel,
}

/// An [`Epoch`] as a user names it.
#[derive(Clone, Copy, strum::EnumIter, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum EpochUnit {
    S,
    Ms,
    Us,
    Ns,
    Excel,
}

impl From<EpochUnit> for Epoch {
    fn from(unit: EpochUnit) -> Self {
        match unit {
            EpochUnit::S => Self::Unix(Unit::Second),
            EpochUnit::Ms => Self::Unix(Unit::Milli),
            EpochUnit::Us => Self::Unix(Unit::Micro),
            EpochUnit::Ns => Self::Unix(Unit::Nano),
            EpochUnit::Excel => Self::Excel,
        }
    }
}
