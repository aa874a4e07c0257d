//! Functions written in Rhai, in a build without it.

use arrow::datatypes::DataType;
use datafusion_expr::ScalarUDF;
use thence_error::{Result, missing_feature};

use crate::native::{Call, Literals, Native};
use crate::script_name;

/// Returns a function that fails when it is called. Defining it succeeds, so that a database that
/// stores a script still opens.
pub fn script(
    name: &str,
    _: &str,
    _: Vec<String>,
    returns: DataType,
    _: bool,
) -> Result<ScalarUDF> {
    let types = move |given: &[DataType], _: Literals<'_>| Some((given.to_vec(), returns.clone()));
    let run = |_: Call<'_>| Err(missing_feature("Rhai", "rhai"));
    Ok(Native::new(&script_name(name), "its parameters", types, run).into())
}
