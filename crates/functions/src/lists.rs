//! The functions that sort and search lists, by [SQL's order](crate::order) and DuckDB's rules for
//! nulls.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array, ListArray, UInt32Array};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{SortOptions, take};
use arrow::datatypes::{DataType, Field};
use arrow::row::{Row, Rows};
use datafusion_expr::ScalarUDF;
use foldhash::HashSet;
use thence_error::{Result, query_error};

use crate::native::{Call, CallTypes, Literals, Native, all, takes_integer, takes_text};
use crate::order::{ASCENDING, ascending, comparable};
use crate::types;
use crate::types::item_of;

/// A column of lists, whose items can be compared.
struct Lists<'a> {
    array: &'a ListArray,
    keys: Rows,
    nulls: Option<NullBuffer>,
}

/// Returns the range of a list's items in its column's values, or `None` for a null list.
pub fn item_range(lists: &ListArray, row: usize) -> Option<Range<usize>> {
    lists.is_valid(row).then(|| lists.offsets()[row] as usize..lists.offsets()[row + 1] as usize)
}

/// Builds a column of lists. Each of `rows` gives one list's indices into `items`.
pub fn picked(
    items: &ArrayRef,
    rows: impl Iterator<Item = Option<Vec<usize>>>,
) -> Result<ListArray> {
    let mut all = Vec::new();
    let mut lengths = Vec::new();
    let mut valid = Vec::new();
    for indices in rows {
        valid.push(indices.is_some());
        lengths.push(indices.as_ref().map_or(0, Vec::len));
        all.extend(indices.into_iter().flatten().map(|index| index as u32));
    }
    let field = Arc::new(Field::new_list_field(items.data_type().clone(), true));
    let items = take(items, &UInt32Array::from(all), None)?;
    Ok(ListArray::try_new(field, OffsetBuffer::from_lengths(lengths), items, Some(valid.into()))?)
}

impl<'a> Lists<'a> {
    fn new(call: &Call<'a>, index: usize) -> Result<Self> {
        let array = call.arguments[index].as_list::<i32>();
        Ok(Self { array, keys: ascending(array.values())?, nulls: array.values().logical_nulls() })
    }

    /// Returns the items of a list that are not null, each with its index in the column's values.
    fn present(&self, row: usize) -> Option<impl Iterator<Item = (usize, Row<'_>)>> {
        let is_present =
            |index: &usize| self.nulls.as_ref().is_none_or(|nulls| nulls.is_valid(*index));
        Some(
            item_range(self.array, row)?
                .filter(is_present)
                .map(|index| (index, self.keys.row(index))),
        )
    }

    fn set(&self, row: usize) -> Option<HashSet<Row<'_>>> {
        Some(self.present(row)?.map(|(_, key)| key).collect())
    }

    /// Returns the indices of a list's items that pass `test`, without nulls or repeats.
    fn distinct(&self, row: usize, test: impl Fn(&Row<'_>) -> bool) -> Option<Vec<usize>> {
        let mut seen = HashSet::default();
        Some(
            self.present(row)?
                .filter(|(_, key)| test(key) && seen.insert(*key))
                .map(|(index, _)| index)
                .collect(),
        )
    }
}

fn list_of(item: DataType) -> DataType {
    DataType::new_list(item, true)
}

fn item(list: &DataType) -> Option<&DataType> {
    if list.is_null() { Some(list) } else { item_of(list) }
}

/// The types of a function of one list. `returns` is given the type of its items.
fn one_list(
    returns: fn(DataType) -> DataType,
) -> impl Fn(&[DataType], Literals<'_>) -> Option<CallTypes> {
    move |given, _| {
        let [list] = given else { return None };
        Some((vec![list_of(item(list)?.clone())], returns(item(list)?.clone())))
    }
}

fn two_lists(
    returns: fn(DataType) -> DataType,
) -> impl Fn(&[DataType], Literals<'_>) -> Option<CallTypes> {
    move |given, _| {
        let [first, second] = given else { return None };
        let common = types::common([item(first)?, item(second)?])?;
        Some((vec![list_of(common.clone()); 2], returns(common)))
    }
}

fn list_and_item(returns: DataType) -> impl Fn(&[DataType], Literals<'_>) -> Option<CallTypes> {
    move |given, _| {
        let [list, wanted] = given else { return None };
        let common = types::common([item(list)?, wanted])?;
        Some((vec![list_of(common.clone()), common], returns.clone()))
    }
}

fn sort(call: Call<'_>) -> Result<ArrayRef> {
    let mut options: SortOptions = ASCENDING;
    for index in 1..call.arguments.len() {
        match call.word(index)?.unwrap_or_default().to_ascii_uppercase().as_str() {
            order @ ("ASC" | "DESC") => options.descending = order == "DESC",
            nulls @ ("NULLS FIRST" | "NULLS LAST") => options.nulls_first = nulls == "NULLS FIRST",
            _ => {
                return Err(query_error(
                    "a list is sorted 'ASC' or 'DESC', with 'NULLS FIRST' or 'NULLS LAST'",
                ));
            }
        }
    }
    let lists = call.arguments[0].as_list::<i32>();
    let keys = comparable([(lists.values(), options)].into_iter())?;
    let sorted = |row| {
        let mut indices: Vec<usize> = item_range(lists, row)?.collect();
        indices.sort_by_key(|&index| keys.row(index));
        Some(indices)
    };
    Ok(Arc::new(picked(lists.values(), (0..call.rows).map(sorted))?))
}

/// Makes `array_min` or `array_max`, according to `name`.
fn extreme(name: &'static str) -> Native {
    Native::new(name, "a list", one_list(|item| item), move |call| {
        let lists = Lists::new(&call, 0)?;
        let best = |row| match name {
            "array_min" => lists.present(row)?.min_by_key(|(_, key)| *key),
            _ => lists.present(row)?.max_by_key(|(_, key)| *key),
        };
        let indices: UInt32Array = (0..call.rows).map(|row| Some(best(row)?.0 as u32)).collect();
        Ok(take(lists.array.values(), &indices, None)?)
    })
}

/// Returns for each row the position, from 1, of the first item that equals the second argument, or
/// 0 if none does.
fn positions(call: &Call<'_>) -> Result<impl Iterator<Item = Option<i64>>> {
    let lists = Lists::new(call, 0)?;
    let wanted = ascending(&call.arguments[1])?;
    Ok((0..call.rows).map(move |row| {
        let found = item_range(lists.array, row)?
            .position(|index| lists.keys.row(index) == wanted.row(row));
        Some(found.map_or(0, |index| index as i64 + 1))
    }))
}

fn has(call: Call<'_>) -> Result<ArrayRef> {
    let nulls = call.arguments[1].logical_nulls();
    let is_asked = |row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
    let found = positions(&call)?
        .enumerate()
        .map(|(row, position)| Some(position? > 0).filter(|_| is_asked(row)));
    Ok(Arc::new(found.collect::<BooleanArray>()))
}

/// Makes `array_has_all` or `array_has_any`, according to `name`.
fn has_several(name: &'static str) -> Native {
    Native::new(name, "two lists", two_lists(|_| DataType::Boolean), move |call| {
        let lists = Lists::new(&call, 0)?;
        let wanted = Lists::new(&call, 1)?;
        let test = |row| {
            let held = lists.set(row)?;
            let wanted = wanted.set(row)?;
            Some(if name == "array_has_all" {
                wanted.is_subset(&held)
            } else {
                !wanted.is_disjoint(&held)
            })
        };
        Ok(Arc::new((0..call.rows).map(test).collect::<BooleanArray>()))
    })
}

fn distinct(call: Call<'_>) -> Result<ArrayRef> {
    let lists = Lists::new(&call, 0)?;
    Ok(Arc::new(picked(
        lists.array.values(),
        (0..call.rows).map(|row| lists.distinct(row, |_| true)),
    )?))
}

fn intersect(call: Call<'_>) -> Result<ArrayRef> {
    let lists = Lists::new(&call, 0)?;
    let others = Lists::new(&call, 1)?;
    let shared =
        |row| others.set(row).and_then(|others| lists.distinct(row, |key| others.contains(key)));
    Ok(Arc::new(picked(lists.array.values(), (0..call.rows).map(shared))?))
}

/// Computes `array_slice`. Both ends count from 1, or back from -1, and are included. A negative
/// step goes from the first of them back to the second.
fn slice(call: Call<'_>) -> Result<ArrayRef> {
    let lists = call.arguments[0].as_list::<i32>();
    let number = |index: usize, row| {
        call.integers(index).is_valid(row).then(|| call.integers(index).value(row))
    };
    let step = |row| if call.arguments.len() > 3 { number(3, row) } else { Some(1) };
    if (0..call.rows).any(|row| step(row) == Some(0)) {
        return Err(query_error("the step of a slice cannot be zero"));
    }
    let sliced = |row| {
        let all = item_range(lists, row)?;
        let step = step(row)?;
        let length = all.len() as i64;
        let ends = [number(1, row)?, number(2, row)?]
            .map(|end| if end < 0 { end + length + 1 } else { end });
        let [first, last] = if step < 0 { [ends[1], ends[0]] } else { ends };
        let kept =
            (first.max(1)..=last.min(length)).map(|position| all.start + position as usize - 1);
        let every = step.unsigned_abs() as usize;
        Some(if step < 0 {
            kept.rev().step_by(every).collect()
        } else {
            kept.step_by(every).collect()
        })
    };
    Ok(Arc::new(picked(lists.values(), (0..call.rows).map(sliced))?))
}

/// Gives a list of the value that a map has for a key, or an empty list if it has none.
fn map_extract(call: Call<'_>) -> Result<ArrayRef> {
    let maps = call.arguments[0].as_map();
    let keys = ascending(maps.keys())?;
    let wanted = ascending(&call.arguments[1])?;
    let found = |row: usize| {
        let entries = maps.offsets()[row] as usize..maps.offsets()[row + 1] as usize;
        maps.is_valid(row)
            .then(|| entries.filter(|&entry| keys.row(entry) == wanted.row(row)).take(1).collect())
    };
    Ok(Arc::new(picked(maps.values(), (0..call.rows).map(found))?))
}

pub fn functions() -> Vec<ScalarUDF> {
    use DataType::{Boolean, Int64, Utf8};
    let with_options = |counts: Range<usize>, fits: fn(&DataType) -> bool, option: DataType| {
        move |given: &[DataType], _: Literals<'_>| {
            let (list, options) = given.split_first()?;
            let list = list_of(item(list)?.clone());
            let wanted = [vec![list.clone()], vec![option.clone(); options.len()]].concat();
            (counts.contains(&options.len()) && options.iter().all(fits)).then_some((wanted, list))
        }
    };
    let map_types = |given: &[DataType], _: Literals<'_>| {
        let [map @ DataType::Map(entries, _), wanted] = given else { return None };
        let DataType::Struct(entry) = entries.data_type() else { return None };
        let key = entry[0].data_type().clone();
        crate::types::common_type(&key, wanted)
            .filter(|common| !common.is_floating() || key.is_floating())?;
        Some((vec![map.clone(), key], list_of(entry[1].data_type().clone())))
    };
    let position = |call: Call<'_>| {
        Ok(Arc::new(
            positions(&call)?
                .map(|position| position.filter(|&position| position > 0))
                .collect::<Int64Array>(),
        ) as ArrayRef)
    };
    all([
        Native::new(
            "array_sort",
            "a list, and perhaps its order",
            with_options(0..3, takes_text, Utf8),
            sort,
        ),
        Native::new(
            "array_slice",
            "a list, two ends and perhaps a step",
            with_options(2..4, takes_integer, Int64),
            slice,
        ),
        extreme("array_min"),
        extreme("array_max"),
        Native::new("array_has", "a list and an item", list_and_item(Boolean), has),
        Native::new("array_position", "a list and an item", list_and_item(Int64), position)
            .or(datafusion_functions_nested::position::array_position_udf()),
        has_several("array_has_all"),
        has_several("array_has_any"),
        Native::new("array_distinct", "a list", one_list(list_of), distinct),
        Native::new("array_intersect", "two lists", two_lists(list_of), intersect),
        Native::new("map_extract", "a map and a key", map_types, map_extract),
    ])
}
