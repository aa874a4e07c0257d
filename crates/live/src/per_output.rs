//! A record with one value for each of a job's three outputs.

#[derive(Clone, Copy, Default, PartialEq)]
pub struct PerOutput<T> {
    pub results: T,
    pub late: T,
    pub rejected: T,
}

impl<T> PerOutput<T> {
    pub fn map<U>(self, change: impl FnMut(T) -> U) -> PerOutput<U> {
        PerOutput::from_array(self.into_array().map(change))
    }

    /// Returns the values in the order in which a checkpoint stores them.
    pub fn into_array(self) -> [T; 3] {
        [self.results, self.late, self.rejected]
    }

    /// The inverse of [`into_array`](Self::into_array).
    pub fn from_array([results, late, rejected]: [T; 3]) -> Self {
        Self { results, late, rejected }
    }
}
