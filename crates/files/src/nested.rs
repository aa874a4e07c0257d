//! The leaves of lists, structs and maps, so that a rule for flat values holds at any depth.
//!
//! Leaves come depth first, which is also the order of a Parquet file's columns. A flat value is
//! its own only leaf.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, make_array};
use arrow::datatypes::{DataType, Field, FieldRef};
use thence_error::Result;

/// The fields directly inside a list, a struct or a map. `None` for a leaf.
fn children(data_type: &DataType) -> Option<&[FieldRef]> {
    use DataType::{FixedSizeList, LargeList, LargeListView, List, ListView, Map, Struct};
    match data_type {
        List(item) | LargeList(item) | ListView(item) | LargeListView(item) => {
            Some(std::slice::from_ref(item))
        }
        FixedSizeList(item, _) | Map(item, _) => Some(std::slice::from_ref(item)),
        Struct(fields) => Some(fields),
        _ => None,
    }
}

fn with_children(data_type: &DataType, mut fields: Vec<FieldRef>) -> DataType {
    match data_type {
        DataType::List(_) => DataType::List(fields.remove(0)),
        DataType::LargeList(_) => DataType::LargeList(fields.remove(0)),
        DataType::ListView(_) => DataType::ListView(fields.remove(0)),
        DataType::LargeListView(_) => DataType::LargeListView(fields.remove(0)),
        DataType::FixedSizeList(_, length) => DataType::FixedSizeList(fields.remove(0), *length),
        DataType::Map(_, is_sorted) => DataType::Map(fields.remove(0), *is_sorted),
        _ => DataType::Struct(fields.into()),
    }
}

/// How many lists and structs lie inside one another.
pub fn depth(data_type: &DataType) -> usize {
    children(data_type).map_or(0, |fields| {
        1 + fields.iter().map(|field| depth(field.data_type())).max().unwrap_or(0)
    })
}

pub fn any_leaf(field: &Field, test: &dyn Fn(&Field) -> bool) -> bool {
    match children(field.data_type()) {
        Some(fields) => fields.iter().any(|child| any_leaf(child, test)),
        None => test(field),
    }
}

/// The field with each leaf replaced by what `change` makes of it.
pub fn map_leaf_fields(field: &Field, change: &mut dyn FnMut(&Field) -> Field) -> Field {
    let Some(fields) = children(field.data_type()) else { return change(field) };
    let fields = fields.iter().map(|child| Arc::new(map_leaf_fields(child, change)));
    field.clone().with_data_type(with_children(field.data_type(), fields.collect()))
}

/// The field with another type for each leaf for which `change` gives one.
pub fn map_leaf_types(
    field: &Field,
    mut change: impl FnMut(&DataType) -> Option<DataType>,
) -> Field {
    map_leaf_fields(field, &mut |leaf| match change(leaf.data_type()) {
        Some(data_type) => leaf.clone().with_data_type(data_type),
        None => leaf.clone(),
    })
}

pub fn leaves(array: &ArrayRef) -> Vec<ArrayRef> {
    if children(array.data_type()).is_none() {
        return vec![array.clone()];
    }
    let data = array.to_data();
    data.child_data().iter().flat_map(|child| leaves(&make_array(child.clone()))).collect()
}

/// The array with each leaf replaced by what `change` makes of it: itself, or as many values of
/// another type.
pub fn map_leaves(
    array: &ArrayRef,
    change: &mut dyn FnMut(&ArrayRef) -> Result<ArrayRef>,
) -> Result<ArrayRef> {
    let Some(fields) = children(array.data_type()) else { return change(array) };
    let data = array.to_data();
    let mut new_fields = Vec::new();
    let mut new_children = Vec::new();
    for (field, child) in fields.iter().zip(data.child_data()) {
        let child = map_leaves(&make_array(child.clone()), change)?;
        new_fields.push(Arc::new(field.as_ref().clone().with_data_type(child.data_type().clone())));
        new_children.push(child.to_data());
    }
    let data_type = with_children(array.data_type(), new_fields);
    if data_type == *array.data_type() {
        return Ok(array.clone());
    }
    Ok(make_array(data.into_builder().data_type(data_type).child_data(new_children).build()?))
}
