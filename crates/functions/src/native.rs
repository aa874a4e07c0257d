//! A scalar function made of two closures: one for its types, and one for its values.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, StringArray};
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion_common::{Result as Planned, ScalarValue};
use datafusion_expr::type_coercion::functions::fields_with_udf;
use datafusion_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    TypeSignature, Volatility,
};
use thence_error::{ErrorCode, Result, query_error};
use thence_runtime::cancellation::check_cancelled;

use crate::{external, types};

/// The types that the arguments are cast to, and the type of the result.
pub type CallTypes = (Vec<DataType>, DataType);

/// The value of each argument that is a literal, once that is known.
pub type Literals<'a> = &'a [Option<&'a ScalarValue>];

type TypesFn = dyn Fn(&[DataType], Literals<'_>) -> Option<CallTypes> + Send + Sync;
type SpellFn = dyn Fn(&[Expr]) -> String + Send + Sync;
type RunFn = dyn Fn(Call<'_>) -> Result<ArrayRef> + Send + Sync;

/// The arguments and the result type of one call, for a batch of rows.
pub struct Call<'a> {
    /// The arguments. Each has one value for each row, unless it is a
    /// [constant](Native::with_constant).
    pub arguments: &'a [ArrayRef],
    pub rows: usize,
    pub returns: &'a DataType,
}

impl<'a> Call<'a> {
    pub fn texts(&self, index: usize) -> &'a StringArray {
        self.arguments[index].as_string()
    }

    pub fn integers(&self, index: usize) -> &'a Int64Array {
        self.arguments[index].as_primitive()
    }

    /// The text of an argument that must be the same in every row, unless it is null.
    pub fn word(&self, index: usize) -> Result<Option<&'a str>> {
        let mut words = self.texts(index).iter();
        let first = words.next().flatten();
        if words.any(|word| word != first) {
            return Err(query_error(format!("argument {} must be a constant", index + 1)));
        }
        Ok(first)
    }
}

/// How a computation can fail, from the mildest way to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Risk {
    None,
    /// Only at the ends of a type's range.
    Overflow,
    /// On ordinary values too, as a division or a cast of text does.
    Any,
}

pub struct Native {
    name: String,
    /// Displays the function, if it is not written as a call.
    spelling: Option<Box<SpellFn>>,
    /// The arguments that the function takes, in words, for an error message.
    usage: &'static str,
    signature: Signature,
    types: Box<TypesFn>,
    run: Box<RunFn>,
    constant: Option<usize>,
    fallback: Option<Arc<ScalarUDF>>,
    /// Whether the user's own program computes the function, and so sees each batch that it is
    /// given.
    pub is_foreign: bool,
    pub risk: Risk,
}

impl Native {
    pub fn new(
        name: &str,
        usage: &'static str,
        types: impl Fn(&[DataType], Literals<'_>) -> Option<CallTypes> + Send + Sync + 'static,
        run: impl Fn(Call<'_>) -> Result<ArrayRef> + Send + Sync + 'static,
    ) -> Self {
        let signature = Signature::user_defined(Volatility::Immutable);
        Self {
            name: name.to_owned(),
            spelling: None,
            usage,
            signature,
            types: Box::new(types),
            run: Box::new(run),
            constant: None,
            fallback: None,
            is_foreign: false,
            risk: Risk::Any,
        }
    }

    /// Sets how a call is displayed, as in the name of its column.
    pub fn spelled(self, spell: impl Fn(&[Expr]) -> String + Send + Sync + 'static) -> Self {
        Self { spelling: Some(Box::new(spell)), ..self }
    }

    /// Has the argument at `index` passed as a single value, if it is a constant.
    pub fn with_constant(self, index: usize) -> Self {
        Self { constant: Some(index), ..self }
    }

    /// Sets the DataFusion function that serves the argument types that this one does not take.
    pub fn or(self, fallback: Arc<ScalarUDF>) -> Self {
        Self { fallback: Some(fallback), ..self }
    }

    fn fallback_for(&self, given: &[DataType]) -> Option<&ScalarUDF> {
        self.fallback.as_deref().filter(|_| (self.types)(given, &[]).is_none())
    }

    /// Accepts any number of arguments, including none. The planner never calls or moves a
    /// function that is volatile.
    pub fn with_any_arguments(self, volatility: Volatility) -> Self {
        let counts = vec![TypeSignature::Nullary, TypeSignature::VariadicAny];
        Self { signature: Signature::one_of(counts, volatility), ..self }
    }

    fn typed(&self, given: &[DataType], literals: Literals<'_>) -> Planned<CallTypes> {
        (self.types)(given, literals).ok_or_else(|| {
            let given: Vec<String> = given.iter().map(types::name).collect();
            external(
                query_error(format!(
                    "{} takes {}, not ({})",
                    self.name,
                    self.usage,
                    given.join(", ")
                ))
                .coded(ErrorCode::UndefinedFunction),
            )
        })
    }
}

impl fmt::Debug for Native {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl PartialEq for Native {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Native {}

impl Hash for Native {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for Native {
    fn name(&self) -> &str {
        &self.name
    }

    fn schema_name(&self, arguments: &[Expr]) -> Planned<String> {
        // A call is named before its arguments are checked.
        if let Some(spell) = self.spelling.as_ref().filter(|_| !arguments.is_empty()) {
            return Ok(spell(arguments));
        }
        let arguments: Vec<_> =
            arguments.iter().map(|argument| argument.schema_name().to_string()).collect();
        Ok(format!("{}({})", self.name, arguments.join(", ")))
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, given: &[DataType]) -> Planned<Vec<DataType>> {
        let Some(fallback) = self.fallback_for(given) else {
            return Ok(self.typed(given, &[])?.0);
        };
        let fields: Vec<FieldRef> =
            given.iter().map(|data_type| Field::new("", data_type.clone(), true).into()).collect();
        // The fallback may cast the arguments to types that this function takes after all.
        let coerced = types_of(&fields_with_udf(&fields, fallback)?);
        Ok((self.types)(&coerced, &[]).map_or(coerced, |(wanted, _)| wanted))
    }

    fn return_type(&self, given: &[DataType]) -> Planned<DataType> {
        Ok(self.typed(given, &[])?.1)
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Planned<FieldRef> {
        let given = types_of(arguments.arg_fields);
        if let Some(fallback) = self.fallback_for(&given) {
            return fallback.return_field_from_args(arguments);
        }
        Ok(Field::new(&self.name, self.typed(&given, arguments.scalar_arguments)?.1, true).into())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Planned<ColumnarValue> {
        if let Some(fallback) = self.fallback_for(&types_of(&call.arg_fields)) {
            return fallback.invoke_with_args(call);
        }
        let rows = call.number_rows;
        let array = |(index, value)| match value {
            ColumnarValue::Scalar(value) if self.constant == Some(index) => value.to_array(),
            other => other.into_array(rows),
        };
        let arguments =
            call.args.into_iter().enumerate().map(array).collect::<Planned<Vec<_>>>()?;
        let result = (self.run)(Call {
            arguments: &arguments,
            rows,
            returns: call.return_field.data_type(),
        });
        result.map(ColumnarValue::Array).map_err(external)
    }
}

fn types_of(fields: &[FieldRef]) -> Vec<DataType> {
    fields.iter().map(|field| field.data_type().clone()).collect()
}

/// The types of a function whose arguments are each text or a whole number, and of which those
/// after the first `required` may be left out.
pub fn takes(
    wanted: &'static [DataType],
    required: usize,
    returns: DataType,
) -> impl Fn(&[DataType], Literals<'_>) -> Option<CallTypes> {
    move |given, _| {
        let wanted = wanted.get(..given.len()).filter(|_| given.len() >= required)?;
        let fits = |(given, wanted): (&DataType, &DataType)| {
            if wanted.is_integer() { takes_integer(given) } else { takes_text(given) }
        };
        given.iter().zip(wanted).all(fits).then(|| (wanted.to_vec(), returns.clone()))
    }
}

/// Yields an argument's value in each row, though it may have come as [one
/// constant](Native::with_constant).
pub fn for_each_row<A: IntoIterator + Copy>(argument: A) -> impl Iterator<Item = A::Item> {
    std::iter::repeat(argument).flatten()
}

/// Compiles `pattern`, unless `last` has it already. A pattern is nearly always the same in every
/// row.
///
/// Matching can be slow, so this also fails once the job is cancelled.
pub fn compiled<P: PartialEq + Copy, T>(
    last: &mut Option<(P, T)>,
    pattern: P,
    compile: impl Fn(P) -> Result<T>,
) -> Result<&T> {
    check_cancelled()?;
    if last.as_ref().is_none_or(|(known, _)| *known != pattern) {
        *last = Some((pattern, compile(pattern)?));
    }
    Ok(&last.as_ref().expect("set above").1)
}

pub fn all(functions: impl IntoIterator<Item = Native>) -> Vec<ScalarUDF> {
    functions.into_iter().map(ScalarUDF::new_from_impl).collect()
}

/// Whether a value of this type can be given as text.
pub fn takes_text(data_type: &DataType) -> bool {
    types::is_text(data_type) || data_type.is_null()
}

pub fn takes_integer(data_type: &DataType) -> bool {
    data_type.is_integer() || data_type.is_null()
}

pub fn takes_number(data_type: &DataType) -> bool {
    data_type.is_numeric() || data_type.is_null()
}
