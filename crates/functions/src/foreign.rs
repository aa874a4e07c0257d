//! Functions that the host program computes, such as Python's.

use std::any::Any;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use datafusion_expr::{ScalarUDF, Volatility};
use thence_error::{Error, ErrorKind, Result};
use thence_files::input::plain_type;

use crate::native::Native;
use crate::{exactly, types};

pub struct Foreign {
    pub name: String,
    pub returns: DataType,
    /// The user's promise that each value depends on its own row's arguments, and on nothing else.
    pub is_pure: bool,
    /// The handle by which the [`Caller`] identifies the function.
    pub handle: Box<dyn Any + Send + Sync>,
}

/// The host's callback, which calls a function on its argument arrays and their number of rows.
pub type Caller = Arc<dyn Fn(&Arc<Foreign>, &[ArrayRef], usize) -> Result<ArrayRef> + Send + Sync>;

pub fn is_foreign(function: &ScalarUDF) -> bool {
    function.inner().downcast_ref::<Native>().is_some_and(|native| native.is_foreign)
}

pub fn foreign(function: Arc<Foreign>, caller: Caller) -> ScalarUDF {
    let returns = function.returns.clone();
    let callee = function.clone();
    let mut native = Native::new(
        &function.name,
        "any values",
        move |given, _| Some((given.iter().map(plain_type).collect(), returns.clone())),
        move |call| {
            let values = caller(&callee, call.arguments, call.rows)?;
            let refuse = |problem: String| {
                Error::new(ErrorKind::Column, format!("{} gave {problem}", callee.name))
            };
            if values.len() != call.rows {
                return Err(refuse(format!("{} values for {} rows", values.len(), call.rows))
                    .help("give one for each"));
            }
            // Arrow would drop the fraction of a float.
            let is_whole = |cast: &ArrayRef| {
                exactly(cast, values.data_type()).is_ok_and(|back| *back == *values)
            };
            let is_kept = |cast: &ArrayRef| {
                !(values.data_type().is_floating() && call.returns.is_integer()) || is_whole(cast)
            };
            exactly(&values, call.returns).ok().filter(is_kept).ok_or_else(|| {
                refuse(format!("a value that is not {}", types::name(call.returns)))
                    .help("convert it, or declare another type")
            })
        },
    );
    native.is_foreign = true;
    let volatility = if function.is_pure { Volatility::Immutable } else { Volatility::Volatile };
    native.with_any_arguments(volatility).into()
}
