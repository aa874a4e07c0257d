//! The functions that compare values, by [SQL's order](crate::order).

use arrow::array::{Array, ArrayRef};
use arrow::compute::kernels::cmp;
use arrow::compute::kernels::zip::zip;
use arrow::compute::{is_null, nullif, or_kleene};
use arrow::datatypes::DataType;
use datafusion_expr::ScalarUDF;
use thence_error::Result;

use crate::native::{Call, CallTypes, Literals, Native, all};
use crate::order::{sort_form, sort_form_type};
use crate::types;

/// The name of the function that wraps each operand of a comparison that Arrow would get wrong.
pub const SORT_FORM: &str = "sort form";

fn alike(given: &[DataType], _: Literals<'_>) -> Option<CallTypes> {
    let common = types::common(given)?;
    Some((vec![common.clone(); given.len()], common))
}

/// Makes `greatest` or `least`, according to `name`. Both ignore nulls.
fn extreme(name: &'static str) -> Native {
    let beats = if name == "greatest" { cmp::gt } else { cmp::lt };
    let better = move |best: ArrayRef, next: &ArrayRef| -> Result<ArrayRef> {
        if best.data_type().is_null() {
            return Ok(best);
        }
        let wins = or_kleene(&beats(&sort_form(next)?, &sort_form(&best)?)?, &is_null(&best)?)?;
        Ok(zip(&wins, next, &best)?)
    };
    Native::new(name, "values that can be compared", alike, move |call| {
        call.arguments[1..].iter().try_fold(call.arguments[0].clone(), better)
    })
}

fn null_if_equal(call: Call<'_>) -> Result<ArrayRef> {
    let [value, other] = [&call.arguments[0], &call.arguments[1]];
    if value.data_type().is_null() {
        return Ok(value.clone());
    }
    Ok(nullif(value, &cmp::eq(&sort_form(value)?, &sort_form(other)?)?)?)
}

pub fn functions() -> Vec<ScalarUDF> {
    let form = Native::new(
        SORT_FORM,
        "one value",
        |given, _| Some((given.to_vec(), sort_form_type(given.first()?))),
        |call| sort_form(&call.arguments[0]),
    );
    let pair = |given: &[DataType], literals: Literals<'_>| {
        alike(given, literals).filter(|_| given.len() == 2)
    };
    all([
        form.spelled(|given| given[0].schema_name().to_string()),
        extreme("greatest"),
        extreme("least"),
        Native::new("nullif", "two values that can be compared", pair, null_if_equal),
    ])
}
