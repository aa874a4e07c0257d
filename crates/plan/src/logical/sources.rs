//! Table sources that are not files: `range(…)`, and the work table of a recursive query.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion_expr::TableSource;

/// `range(…)`: whole numbers in a column `i`.
#[derive(Clone, Copy)]
pub struct Series {
    pub start: i64,
    pub step: i64,
    pub rows: u64,
}

impl TableSource for Series {
    fn schema(&self) -> SchemaRef {
        Arc::new(Schema::new(vec![Field::new("i", DataType::Int64, false)]))
    }
}

/// The rows that the last round of a `WITH RECURSIVE` added.
pub struct WorkTable {
    pub name: String,
    schema: SchemaRef,
}

impl WorkTable {
    pub fn new(name: &str, first_round: &Schema) -> Self {
        let fields =
            first_round.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
        Self { name: name.to_owned(), schema: Arc::new(Schema::new(fields.collect::<Vec<_>>())) }
    }
}

impl TableSource for WorkTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }
}
