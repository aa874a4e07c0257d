//! A function of DataFusion's, with a step that checks or corrects its arguments before each call.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StructArray};
use arrow::compute::{is_null, nullif};
use arrow::datatypes::{DataType, FieldRef};
use datafusion_common::{Result as Planned, ScalarValue};
use datafusion_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
};
use thence_error::Result;

use crate::order::normal;
use crate::{MapDataFusionError, bounded, external};

/// Checks or corrects a call's arguments, given the function's name.
type Preparation = fn(&str, &mut [ColumnarValue]) -> Result<()>;

#[derive(Debug)]
struct WithPreparation {
    function: Arc<ScalarUDF>,
    step: Preparation,
}

/// The functions that look for equal items by their bits.
const SEARCHING: [&str; 9] = [
    "array_union",
    "array_except",
    "array_positions",
    "array_remove",
    "array_remove_n",
    "array_remove_all",
    "array_replace",
    "array_replace_n",
    "array_replace_all",
];

/// Wraps a function with its [`Preparation`], if it needs one.
pub fn prepared(function: Arc<ScalarUDF>) -> Arc<ScalarUDF> {
    let step: Preparation = match function.name() {
        "get_field" => |_, arguments| change(&mut arguments[0], with_nulls_inside),
        name if bounded::NAMES.contains(&name) => bounded::check_size,
        name if SEARCHING.contains(&name) => |_, arguments| {
            arguments
                .iter_mut()
                .try_for_each(|argument| change(argument, |array| Ok(normal(array))))
        },
        _ => return function,
    };
    Arc::new(WithPreparation { function, step }.into())
}

fn change(argument: &mut ColumnarValue, how: fn(&ArrayRef) -> Result<ArrayRef>) -> Result<()> {
    match argument {
        ColumnarValue::Array(array) => *array = how(array)?,
        ColumnarValue::Scalar(value) => {
            *value = ScalarValue::try_from_array(&how(&value.to_array().map_df_err()?)?, 0)
                .map_df_err()?
        }
    }
    Ok(())
}

/// Makes the fields of each null struct null too, since Arrow lets them hold anything.
fn with_nulls_inside(array: &ArrayRef) -> Result<ArrayRef> {
    let Some(whole) = array.as_struct_opt().filter(|whole| whole.num_columns() > 0) else {
        return Ok(array.clone());
    };
    let is_null = is_null(whole)?;
    let field = |values: &ArrayRef| match whole.null_count() {
        0 => with_nulls_inside(values),
        _ => with_nulls_inside(&nullif(values, &is_null)?),
    };
    let columns = whole.columns().iter().map(field).collect::<Result<_>>()?;
    Ok(Arc::new(StructArray::try_new(whole.fields().clone(), columns, whole.nulls().cloned())?))
}

impl PartialEq for WithPreparation {
    fn eq(&self, other: &Self) -> bool {
        self.function == other.function
    }
}

impl Eq for WithPreparation {}

impl Hash for WithPreparation {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.function.hash(state);
    }
}

impl ScalarUDFImpl for WithPreparation {
    fn name(&self) -> &str {
        self.function.name()
    }

    fn aliases(&self) -> &[String] {
        self.function.aliases()
    }

    fn schema_name(&self, arguments: &[datafusion_expr::Expr]) -> Planned<String> {
        self.function.schema_name(arguments)
    }

    fn signature(&self) -> &Signature {
        self.function.signature()
    }

    fn coerce_types(&self, given: &[DataType]) -> Planned<Vec<DataType>> {
        self.function.coerce_types(given)
    }

    fn return_type(&self, given: &[DataType]) -> Planned<DataType> {
        self.function.return_type(given)
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Planned<FieldRef> {
        self.function.return_field_from_args(arguments)
    }

    fn invoke_with_args(&self, mut call: ScalarFunctionArgs) -> Planned<ColumnarValue> {
        (self.step)(self.name(), &mut call.args).map_err(external)?;
        self.function.invoke_with_args(call)
    }
}
