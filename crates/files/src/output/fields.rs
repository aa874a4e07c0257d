//! The Arrow field that an output column has, in a file or in memory.

use arrow::datatypes::{DataType, Field};

use super::OutputColumn;
use crate::conform::plain_type;
use crate::uuid::{has_uuids, text_field};

/// The field of a column's arrays. Metadata about another type would mislead, so it is dropped.
fn plain_field(column: &OutputColumn) -> Field {
    if *column.field.data_type() == column.data_type {
        return column.field.as_ref().clone().with_nullable(true);
    }
    Field::new(column.field.name(), column.data_type.clone(), true)
}

/// The field to write to a file: [`plain_field`], except that UUIDs that were read as text are
/// UUIDs again.
pub(super) fn file_field(column: &OutputColumn) -> Field {
    let field = column.field.as_ref();
    if has_uuids(field) && plain_type(text_field(field).data_type()) == column.data_type {
        return field.clone().with_data_type(plain_type(field.data_type())).with_nullable(true);
    }
    plain_field(column)
}

/// The field to give a receiver in memory: [`plain_field`], except that dictionaries of text stay
/// dictionaries.
pub(super) fn frame_field(column: &OutputColumn) -> Field {
    match column.field.data_type() {
        DataType::Dictionary(..) if column.data_type.is_string() => Field::new_dictionary(
            column.field.name(),
            DataType::Int32,
            column.data_type.clone(),
            true,
        ),
        _ => plain_field(column),
    }
}
