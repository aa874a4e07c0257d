//! One type for a column whose files disagree, and each file's values in that type.
//!
//! The fields of a struct line up by name, as columns do, and are null where a file lacks them.
//! Arrow's own cast falls back on their positions, which would put one field's values in another.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, MapArray, StructArray, make_array, new_null_array};
use arrow::compute::{CastOptions, cast, cast_with_options};
use arrow::datatypes::{DataType, Decimal128Type, Field, FieldRef, Fields, TimeUnit};
use thence_error::{Error, ErrorCode, ErrorKind, Result};

use crate::cells::to_text;
use crate::names::pair_names;
use crate::uuid;

/// Returns the type for the same values in a layout that shares nothing between rows: no
/// dictionaries, views or runs. Any rows of such an array can be copied, counted and spilled alone.
pub fn plain_type(data_type: &DataType) -> DataType {
    let plain = |field: &FieldRef| {
        Arc::new(field.as_ref().clone().with_data_type(plain_type(field.data_type())))
    };
    match data_type {
        DataType::Dictionary(_, values) => plain_type(values),
        DataType::RunEndEncoded(_, values) => plain_type(values.data_type()),
        DataType::Utf8View => DataType::LargeUtf8,
        DataType::BinaryView => DataType::LargeBinary,
        DataType::Date64 => DataType::Date32,
        DataType::List(item) | DataType::ListView(item) => DataType::List(plain(item)),
        DataType::LargeList(item) | DataType::LargeListView(item) => {
            DataType::LargeList(plain(item))
        }
        DataType::FixedSizeList(item, length) => DataType::FixedSizeList(plain(item), *length),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(plain).collect()),
        DataType::Map(entries, sorted) => DataType::Map(plain(entries), *sorted),
        other => other.clone(),
    }
}

/// Returns a type that holds the values of both `a` and `b`, if there is one.
pub(crate) fn common_type(a: &DataType, b: &DataType) -> Option<DataType> {
    use DataType::{Decimal128, FixedSizeList, Float64, Int64, LargeList, LargeUtf8, List, Map};
    use DataType::{Null, Struct, Timestamp, UInt64};

    let is_plain_number = |t: &DataType| t.is_integer() || t.is_floating();
    Some(match (a, b) {
        _ if a == b => a.clone(),
        (known, Null) | (Null, known) => known.clone(),
        _ if a.is_string() && b.is_string() => LargeUtf8,
        _ if a.is_unsigned_integer() && b.is_unsigned_integer() => UInt64,
        _ if a.is_integer() && b.is_integer() => Int64,
        _ if is_plain_number(a) && is_plain_number(b) => Float64,
        (Decimal128(_, s), Decimal128(_, t)) => Decimal128(38, *s.max(t)),
        (Timestamp(s, zone), Timestamp(t, other)) if zone.is_some() == other.is_some() => {
            Timestamp(TimeUnit::max(*s, *t), zone.clone())
        }
        (Struct(ours), Struct(theirs)) => Struct(common_fields(ours, theirs)?),
        (List(ours), List(theirs)) => List(common_field(ours, theirs)?),
        (
            List(ours) | LargeList(ours) | FixedSizeList(ours, _),
            List(theirs) | LargeList(theirs) | FixedSizeList(theirs, _),
        ) => LargeList(common_field(ours, theirs)?),
        (Map(entries, _), Map(others, _)) => {
            // Writers differ in what they call a map's key and its value.
            let Struct(ours) = entries.data_type() else { return None };
            let Struct(theirs) = others.data_type() else { return None };
            let key = common_field(&ours[0], &theirs[0])?.as_ref().clone().with_nullable(false);
            let pair = vec![Arc::new(key), common_field(&ours[1], &theirs[1])?];
            Map(Arc::new(Field::new(entries.name(), Struct(pair.into()), false)), false)
        }
        _ => return None,
    })
}

fn common_field(ours: &Field, theirs: &Field) -> Option<FieldRef> {
    let data_type = common_type(ours.data_type(), theirs.data_type())?;
    Some(Arc::new(Field::new(ours.name(), data_type, true)))
}

fn names(fields: &Fields) -> Vec<&str> {
    fields.iter().map(|field| field.name().as_str()).collect()
}

fn common_fields(ours: &Fields, theirs: &Fields) -> Option<Fields> {
    let optional = |field: &FieldRef| Arc::new(field.as_ref().clone().with_nullable(true));
    let mut fields: Vec<FieldRef> = ours.iter().map(optional).collect();
    for (field, partner) in theirs.iter().zip(pair_names(&names(theirs), &names(ours))) {
        match partner {
            Some(index) => fields[index] = common_field(&ours[index], field)?,
            None => fields.push(optional(field)),
        }
    }
    Some(fields.into())
}

/// Casts an array to the type `to`. Fails rather than lose a value.
pub fn conform(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    use DataType::{FixedSizeList, Float64, Int64, LargeList, List, Map, Struct, UInt64, Utf8};

    match (array.data_type(), to) {
        (from, _) if from == to => Ok(array.clone()),
        (from, _) if from.is_null() => Ok(new_null_array(to, array.len())),
        (Utf8, _) if array.null_count() == array.len() => Ok(new_null_array(to, array.len())),
        (Struct(stored), Struct(wanted)) => {
            let structs = array.as_struct();
            let partners = pair_names(&names(wanted), &names(stored));
            let columns = wanted.iter().zip(partners).map(|(field, partner)| match partner {
                Some(index) => conform(structs.column(index), field.data_type()),
                None => Ok(new_null_array(field.data_type(), array.len())),
            });
            let columns = columns.collect::<Result<_>>()?;
            let nulls = array.nulls().cloned();
            let structs =
                StructArray::try_new_with_length(wanted.clone(), columns, nulls, array.len());
            Ok(Arc::new(structs.map_err(|cause| unfit(to, cause))?))
        }
        (from @ (List(_) | LargeList(_) | FixedSizeList(..)), List(item) | LargeList(item))
        | (from @ FixedSizeList(..), FixedSizeList(item, _)) => {
            let data = array.to_data();
            let items = conform(&make_array(data.child_data()[0].clone()), item.data_type())?;
            let layout = match from {
                List(_) => List(item.clone()),
                FixedSizeList(_, length) => FixedSizeList(item.clone(), *length),
                _ => LargeList(item.clone()),
            };
            let lists = data.into_builder().data_type(layout).child_data(vec![items.to_data()]);
            exactly(&make_array(lists.build().map_err(|cause| unfit(to, cause))?), to)
        }
        (Map(..), Map(entries, is_sorted)) => {
            let Struct(pair) = entries.data_type() else { return exactly(array, to) };
            let maps = array.as_map();
            let keys = conform(maps.keys(), pair[0].data_type())?;
            let values = conform(maps.values(), pair[1].data_type())?;
            let pairs = StructArray::try_new(pair.clone(), vec![keys, values], None)?;
            let offsets = maps.offsets().clone();
            let nulls = maps.nulls().cloned();
            Ok(Arc::new(MapArray::try_new(entries.clone(), offsets, pairs, nulls, *is_sorted)?))
        }
        (&uuid::BYTES, _) if to.is_string() => exactly(&uuid::to_text(array), to),
        (Utf8, &uuid::BYTES) => uuid::from_text(array),
        (from, _) if from.is_temporal() && to.is_string() => exactly(&to_text(array)?, to),
        (Int64 | UInt64, Float64) => exact_floats(array),
        _ => exactly(array, to),
    }
}

fn exactly(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let options = CastOptions { safe: false, ..CastOptions::default() };
    cast_with_options(array, to, &options).map_err(|cause| unfit(to, cause))
}

fn exact_floats(integers: &ArrayRef) -> Result<ArrayRef> {
    let wide = cast(integers, &DataType::Decimal128(38, 0))?;
    let mut values = wide.as_primitive::<Decimal128Type>().iter().flatten();
    match values.find(|&value| value.unsigned_abs() >> 53 != 0 && value as f64 as i128 != value) {
        Some(value) => Err(unfit(&DataType::Float64, format!("{value} would lose digits"))),
        None => exactly(integers, &DataType::Float64),
    }
}

fn unfit(to: &DataType, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Malformed, format!("cannot read it as {to}: {cause}"))
        .coded(ErrorCode::InvalidValue)
        .help("save the files with one type for it")
}
