//! Functions written in Rhai.
//!
//! A script sees its arguments and nothing else: no file, clock, module or other row. Each call has
//! a limit on its steps and on the size of its values.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array, StringArray};
use arrow::compute::{CastOptions, cast, cast_with_options};
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use datafusion_expr::ScalarUDF;
use rhai::{Dynamic, Engine, EvalAltResult, Scope};
use thence_error::{Error, ErrorCode, Result, query_error};
use thence_files::output::to_text;
use thence_runtime::cancellation::check_cancelled;

use crate::limits::{SCRIPT_STEPS, SCRIPT_VALUE};
use crate::native::{Call, Native};
use crate::script_name;
use crate::{MapDataFusionError, types};

fn sandbox() -> Engine {
    let mut engine = Engine::new();
    engine.set_max_operations(SCRIPT_STEPS).set_max_call_levels(32).set_max_expr_depths(64, 64);
    engine
        .set_max_string_size(SCRIPT_VALUE)
        .set_max_array_size(SCRIPT_VALUE)
        .set_max_map_size(SCRIPT_VALUE);
    engine.set_max_variables(256).set_strict_variables(true).disable_symbol("eval");
    engine.on_print(|_| {}).on_debug(|_, _, _| {});
    engine.on_progress(|_| check_cancelled().err().map(Dynamic::from));
    // Waiting takes no steps, so it would escape the limit.
    engine.register_fn("sleep", |_: i64| {
        Err::<(), Box<EvalAltResult>>("a script cannot sleep".into())
    });
    engine.register_fn("sleep", |_: f64| {
        Err::<(), Box<EvalAltResult>>("a script cannot sleep".into())
    });
    engine
}

/// Compiles a script as a scalar function. With `takes_nulls`, a null argument is passed as `()`.
/// Without, it gives a null and the script is not called.
pub fn script(
    name: &str,
    text: &str,
    parameters: Vec<String>,
    returns: DataType,
    takes_nulls: bool,
) -> Result<ScalarUDF> {
    let engine = sandbox();
    let mut scope = Scope::new();
    let function_name = name.to_owned();
    parameters.iter().for_each(|name| _ = scope.push(name, ()));
    let program = engine.compile_with_scope(&scope, text).map_err(|cause| {
        query_error(format!("cannot read the script: {cause}")).coded(ErrorCode::Syntax)
    })?;
    let run = move |call: Call<'_>| {
        let arguments = call.arguments.iter().map(values).collect::<Result<Vec<_>>>()?;
        let result = |row: usize| {
            if !takes_nulls && arguments.iter().any(|values| values[row].is_unit()) {
                return Ok(Dynamic::UNIT);
            }
            let mut scope = Scope::new();
            parameters
                .iter()
                .zip(&arguments)
                .for_each(|(name, values)| _ = scope.push_dynamic(name, values[row].clone()));
            engine
                .eval_ast_with_scope(&mut scope, &program)
                .map_err(|cause| failure(&function_name, &cause))
        };
        array((0..call.rows).map(result).collect::<Result<_>>()?, call.returns)
    };
    let function = Native::new(
        &script_name(name),
        "its parameters",
        move |given, _| Some((given.to_vec(), returns.clone())),
        run,
    );
    Ok(function.into())
}

fn failure(name: &str, cause: &EvalAltResult) -> Error {
    match cause.unwrap_inner() {
        EvalAltResult::ErrorTooManyOperations(_) => {
            query_error(format!("{name} passed the step limit of {SCRIPT_STEPS}"))
                .help("look for a loop that does not end")
        }
        EvalAltResult::ErrorTerminated(reason, _) if reason.is::<Error>() => reason.clone_cast(),
        _ => query_error(format!("{name} failed: {cause}")),
    }
}

/// Converts an array to Rhai values. Anything but a number or a Boolean is given as text.
fn values(array: &ArrayRef) -> Result<Vec<Dynamic>> {
    fn each<T: Into<Dynamic>>(values: impl IntoIterator<Item = Option<T>>) -> Vec<Dynamic> {
        values.into_iter().map(|value| value.map_or(Dynamic::UNIT, Into::into)).collect()
    }
    let exact = CastOptions { safe: false, ..CastOptions::default() };
    Ok(match array.data_type() {
        DataType::Boolean => each(array.as_boolean()),
        whole if whole.is_integer() => each(
            cast_with_options(array, &DataType::Int64, &exact)
                .map_df_err()?
                .as_primitive::<Int64Type>(),
        ),
        number if number.is_numeric() => {
            each(cast(array, &DataType::Float64)?.as_primitive::<Float64Type>())
        }
        _ => each(to_text(array)?.as_string::<i32>()),
    })
}

fn array(results: Vec<Dynamic>, to: &DataType) -> Result<ArrayRef> {
    fn each<T, A: FromIterator<Option<T>>>(
        results: &[Dynamic],
        to: &DataType,
        read: impl Fn(&Dynamic) -> Option<T>,
    ) -> Result<A> {
        let misfit = |value: &Dynamic| {
            query_error(format!(
                "the script gave {}, but RETURNS {}",
                value.type_name(),
                types::name(to)
            ))
        };
        results
            .iter()
            .map(|value| {
                (!value.is_unit()).then(|| read(value).ok_or_else(|| misfit(value))).transpose()
            })
            .collect()
    }
    let float =
        |value: &Dynamic| value.as_float().or(value.as_int().map(|whole| whole as f64)).ok();
    let array: ArrayRef = match to {
        DataType::Boolean => {
            Arc::<BooleanArray>::new(each(&results, to, |value| value.as_bool().ok())?)
        }
        _ if to.is_integer() => {
            Arc::<Int64Array>::new(each(&results, to, |value| value.as_int().ok())?)
        }
        _ if to.is_numeric() => Arc::<Float64Array>::new(each(&results, to, float)?),
        _ => Arc::<StringArray>::new(each(&results, to, |value| Some(value.to_string()))?),
    };
    cast_with_options(&array, to, &CastOptions { safe: false, ..CastOptions::default() })
        .map_df_err()
}
