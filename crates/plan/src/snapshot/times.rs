//! A table's time column, and its windows, as values and expressions.

use arrow::array::AsArray;
use datafusion_common::ScalarValue;
use datafusion_expr::{Expr, lit};
use thence_error::{Result, query_error};
use thence_files::output::to_text;
use thence_functions::MapDataFusionError;
use thence_index::Value;
use thence_store::Timeline;

use super::Snapshot;

impl Snapshot {
    pub fn timeline(&self) -> Result<Timeline> {
        self.layout().settings.time.ok_or_else(|| query_error("the table no longer has a time"))
    }

    /// Converts ticks to a value of the time column, or the nearest that it can hold.
    pub fn time(&self, ticks: i128) -> Result<ScalarValue> {
        let data_type = &self.layout().fields[self.timeline()?.column].data_type;
        let max_ticks = if data_type.primitive_width() == Some(4) {
            i32::MAX.into()
        } else {
            i128::from(i64::MAX)
        };
        ScalarValue::try_from_array(
            &Value::array(&[Value::Whole(ticks.clamp(-max_ticks - 1, max_ticks))], data_type)?,
            0,
        )
        .map_df_err()
    }

    pub fn time_as_text(&self, ticks: i128) -> Result<String> {
        let text = to_text(&self.time(ticks)?.to_array().map_df_err()?)?;
        Ok(text.as_string::<i32>().value(0).to_owned())
    }

    /// The tick at which each row's window begins.
    pub fn window(&self) -> Result<Expr> {
        let time = self.timeline()?;
        let start = thence_functions::floor("window of", move |ticks| time.window(ticks));
        Ok(start.call(vec![self.shape.column(time.column)]))
    }

    pub fn time_is_under(&self, ticks: i128) -> Result<Expr> {
        Ok(self.shape.column(self.timeline()?.column).lt(lit(self.time(ticks)?)))
    }
}
