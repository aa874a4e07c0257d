//! When a source's rows become usable, as a function that only the planner calls.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion_common::Result as Planned;
use datafusion_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility};
use thence_error::Result;
use thence_files::Fault;
use thence_join::{Timing, Wait};
use thence_kernels::Axis;

use crate::external;
use crate::types::{is_zoned, tick};

/// A function that maps a known time to the first value of the type `returns` that is not before
/// the end of its wait.
pub struct UsableTime {
    pub wait: Wait,
    timing: Arc<Timing>,
    returns: DataType,
    signature: Signature,
}

impl UsableTime {
    pub fn new(wait: Wait, timing: Arc<Timing>, returns: DataType) -> Self {
        Self { wait, timing, returns, signature: Signature::any(1, Volatility::Immutable) }
    }

    fn of(&self, array: &ArrayRef) -> Result<ArrayRef> {
        let Timing { rule, known: clock, lag, .. } = &*self.timing;
        let locate_error = |f: Fault| f.error;
        let Axis::Calendar { unit, .. } = rule.axis else { unreachable!("both types are times") };
        let known = clock.ticks::<i128>(array, 0, &locate_error)?;
        let zone =
            self.wait.instant_zones().filter(|_| !is_zoned(&self.returns)).map(|[left, _]| left);
        let max_ticks = if self.returns == DataType::Date32 { i32::MAX.into() } else { i64::MAX };
        let tick = i128::from(tick(&self.returns));
        let max_ticks = i128::from(max_ticks);
        let rounded = |&usable: &i128| {
            let nanos = usable * i128::from(unit.nanos());
            let nanos = zone.map_or(nanos, |zone| zone.first_reading_from(nanos));
            (nanos + tick - 1).div_euclid(tick).clamp(-max_ticks, max_ticks) as i64
        };
        let usable = lag.usable(clock, array, &known, &locate_error)?;
        Ok(cast(&Int64Array::new(usable.iter().map(rounded).collect(), known.1), &self.returns)?)
    }
}

impl std::fmt::Debug for UsableTime {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.wait.fmt(f)
    }
}

impl PartialEq for UsableTime {
    fn eq(&self, other: &Self) -> bool {
        (self.wait, &self.returns) == (other.wait, &other.returns)
    }
}

impl Eq for UsableTime {}

impl Hash for UsableTime {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.wait.hash(state);
    }
}

impl ScalarUDFImpl for UsableTime {
    fn name(&self) -> &str {
        "usable"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Planned<DataType> {
        Ok(self.returns.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Planned<ColumnarValue> {
        let known = call.args[0].to_array(call.number_rows)?;
        self.of(&known).map(ColumnarValue::Array).map_err(external)
    }
}
