//! `now()`, which is an instant and so has a zone. It is the same throughout a statement.

use arrow::datatypes::DataType;
use datafusion_common::{Result, ScalarValue, exec_err};
use datafusion_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, lit,
};

use crate::types::timestamptz;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Now(Signature);

pub fn function() -> ScalarUDF {
    Now(Signature::nullary(Volatility::Stable)).into()
}

impl ScalarUDFImpl for Now {
    fn name(&self) -> &str {
        "now"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(timestamptz())
    }

    fn simplify(
        &self,
        arguments: Vec<Expr>,
        context: &SimplifyContext,
    ) -> Result<ExprSimplifyResult> {
        Ok(match context.query_execution_start_time() {
            Some(now) => {
                let micros = Some(now.timestamp_micros());
                ExprSimplifyResult::Simplified(lit(ScalarValue::TimestampMicrosecond(
                    micros,
                    Some("UTC".into()),
                )))
            }
            None => ExprSimplifyResult::Original(arguments),
        })
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        exec_err!("now() has no value here")
    }
}
