//! One inequality between a right row and a left row.

/// The test `values[right] <= limits[left]`. Any comparison of one side with the other can be put
/// in this form: a lower bound has the bits of both sides inverted.
#[derive(Clone, Copy)]
pub struct Bound<'a> {
    /// Bounds on the same right column, such as the two ends of a window, have the same axis.
    pub axis: usize,
    pub values: &'a [i64],
    pub limits: &'a [i64],
}

impl Bound<'_> {
    #[inline]
    pub(super) fn holds(&self, left: u32, right: u32) -> bool {
        self.values[right as usize] <= self.limits[left as usize]
    }
}

#[inline]
pub(super) fn all_hold(bounds: &[Bound<'_>], left: u32, right: u32) -> bool {
    bounds.iter().fold(true, |all, bound| all & bound.holds(left, right))
}
