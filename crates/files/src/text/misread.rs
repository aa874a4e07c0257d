//! Why a cell could not be read.

/// Why a cell did not parse. Cheap to make, because guessing a type tries many readings that fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Misread {
    NotBool,
    NotNumber,
    /// `1,234` is about one, or about a thousand.
    AmbiguousNumber,
    NotTime,
    /// The cell is spelled as a date, but the calendar has no such day.
    NoSuchDay,
    /// The cell is a date only with day and month the other way round.
    OtherOrder,
    /// The first two fields could each be the month.
    AmbiguousDate(u8, u8),
    TooFine,
    /// The cell is of another type than the cells from which the column's type was inferred.
    Misfit,
}
