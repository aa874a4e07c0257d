//! Converts errors between DataFusion and thence.

mod literals;
mod phrases;
mod translation;
mod type_names;

use datafusion_common::DataFusionError;
use thence_error::{Error, ErrorCode, query_error};

use self::translation::translate;

pub use self::literals::tidy;

pub fn several_rows() -> Error {
    query_error("a subquery that stands for a value has more than one row")
        .coded(ErrorCode::CardinalityViolation)
        .help("aggregate it, or add LIMIT 1")
}

/// Wraps one of our errors, so that it passes through DataFusion unchanged.
pub fn external(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

/// Converts the error in one of DataFusion's results to ours, so that `?` can be used on it.
pub trait MapDataFusionError<T> {
    fn map_df_err(self) -> Result<T, Error>;
}

impl<T, E: Into<DataFusionError>> MapDataFusionError<T> for Result<T, E> {
    fn map_df_err(self) -> Result<T, Error> {
        self.map_err(|error| translate(&error.into()))
    }
}
