//! A scalar function made of two closures: one for its types, and one for its values.

use std::fmt;
use std::hash::{Hash, Hasher};

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion_common::{Result as Planned, ScalarValue};
use datafusion_expr::{ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF};
use datafusion_expr::{ScalarUDFImpl, Signature, TypeSignature, Volatility};
use thence_files::Result;

use crate::error::{external, wrong};
use crate::types;

/// The types that the arguments are cast to, and the type of the result.
pub type Typed = (Vec<DataType>, DataType);

/// The value of each argument that is a literal, once that is known.
pub type Literals<'a> = &'a [Option<&'a ScalarValue>];

type Types = dyn Fn(&[DataType], Literals<'_>) -> Option<Typed> + Send + Sync;
type Spell = dyn Fn(&[Expr]) -> String + Send + Sync;
type Run = dyn Fn(Call<'_>) -> Result<ArrayRef> + Send + Sync;

pub struct Call<'a> {
    /// All have one value for each row.
    pub arguments: &'a [ArrayRef],
    pub rows: usize,
    pub returns: &'a DataType,
}

pub struct Native {
    name: String,
    /// How it is written, if not as a call.
    spelling: Option<Box<Spell>>,
    /// What it takes, for an error.
    usage: &'static str,
    signature: Signature,
    types: Box<Types>,
    run: Box<Run>,
}

impl Native {
    pub fn new(
        name: &str,
        usage: &'static str,
        types: impl Fn(&[DataType], Literals<'_>) -> Option<Typed> + Send + Sync + 'static,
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
        }
    }

    pub fn spelled(self, spell: impl Fn(&[Expr]) -> String + Send + Sync + 'static) -> Self {
        Self { spelling: Some(Box::new(spell)), ..self }
    }

    /// It may also have none. Unless it `is_pure`, the planner never calls it or moves it.
    pub fn with_any_arguments(self, is_pure: bool) -> Self {
        let volatility = if is_pure { Volatility::Immutable } else { Volatility::Volatile };
        let counts = vec![TypeSignature::Nullary, TypeSignature::VariadicAny];
        Self { signature: Signature::one_of(counts, volatility), ..self }
    }

    fn typed(&self, given: &[DataType], literals: Literals<'_>) -> Planned<Typed> {
        (self.types)(given, literals).ok_or_else(|| {
            let given: Vec<String> = given.iter().map(types::name).collect();
            external(wrong(format!(
                "{} takes {}, not ({})",
                self.name,
                self.usage,
                given.join(", ")
            )))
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
        if let Some(spell) = &self.spelling {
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
        Ok(self.typed(given, &[])?.0)
    }

    fn return_type(&self, given: &[DataType]) -> Planned<DataType> {
        Ok(self.typed(given, &[])?.1)
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Planned<FieldRef> {
        let given: Vec<DataType> =
            arguments.arg_fields.iter().map(|field| field.data_type().clone()).collect();
        Ok(Field::new(&self.name, self.typed(&given, arguments.scalar_arguments)?.1, true).into())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Planned<ColumnarValue> {
        let rows = call.number_rows;
        let arguments = call
            .args
            .into_iter()
            .map(|value| value.into_array(rows))
            .collect::<Planned<Vec<_>>>()?;
        let result = (self.run)(Call {
            arguments: &arguments,
            rows,
            returns: call.return_field.data_type(),
        });
        result.map(ColumnarValue::Array).map_err(external)
    }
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
