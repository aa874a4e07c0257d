//! Formats values as JSON. A value inside a list, a struct or a map is spelled as in a column.

use std::ops::Range;

use arrow::array::{Array, AsArray, OffsetSizeTrait};
use arrow::datatypes::DataType;
use thence_error::Result;

use super::{CellSyntax, CellWriter, Other};

/// What to write for NaN and the infinities, which JSON lacks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum NonFinite {
    Null,
    /// `NaN` and `inf`, as in a CSV column.
    Words,
}

/// Writes the values of one array.
pub(crate) struct Json<'a> {
    cells: CellWriter<'a>,
    non_finite: NonFinite,
    text: Vec<u8>,
}

impl<'a> Json<'a> {
    pub fn new(array: &'a dyn Array, non_finite: NonFinite) -> Result<Self> {
        Ok(Self { cells: CellWriter::with(array, non_finite)?, non_finite, text: Vec::new() })
    }

    #[inline]
    pub fn push(&mut self, row: usize, out: &mut Vec<u8>) -> Result<()> {
        let Self { cells, non_finite, text } = self;
        text.clear();
        let is_finite = |text: &[u8]| !text.ends_with(b"NaN") && !text.ends_with(b"inf");
        match (cells.push(row, text)?, cells.shape) {
            (false, _) => out.extend_from_slice(b"null"),
            (_, CellSyntax::Bare) if *non_finite == NonFinite::Null && !is_finite(text) => {
                out.extend_from_slice(b"null");
            }
            (_, CellSyntax::Bare | CellSyntax::Json) => out.extend_from_slice(text),
            (_, CellSyntax::Tame | CellSyntax::Text) => {
                push_string(out, &String::from_utf8_lossy(text))
            }
        }
        Ok(())
    }
}

pub(crate) fn push_string(out: &mut Vec<u8>, text: &str) {
    serde_json::to_writer(out, text).expect("writing to memory");
}

/// Returns the writer for an array of lists, structs or maps. `None` for any other type.
pub(super) fn nested(array: &dyn Array, non_finite: NonFinite) -> Result<Option<Box<Other<'_>>>> {
    Ok(Some(match array.data_type() {
        DataType::List(_) => lists::<i32>(array, non_finite)?,
        DataType::LargeList(_) => lists::<i64>(array, non_finite)?,
        DataType::ListView(_) => list_views::<i32>(array, non_finite)?,
        DataType::LargeListView(_) => list_views::<i64>(array, non_finite)?,
        &DataType::FixedSizeList(_, length) => {
            let items = array.as_fixed_size_list().values();
            let length = length as usize;
            arrays(Json::new(items, non_finite)?, move |row| row * length..(row + 1) * length)
        }
        DataType::Struct(fields) => {
            let mut members = Vec::new();
            for (field, column) in fields.iter().zip(array.as_struct().columns()) {
                let mut key = Vec::new();
                push_string(&mut key, field.name());
                key.push(b':');
                members.push((key, Json::new(column, non_finite)?));
            }
            Box::new(move |row, out| {
                push_all(out, *b"{}", 0..members.len(), |index, out| {
                    let (key, values) = &mut members[index];
                    out.extend_from_slice(key);
                    values.push(row, out)
                })
            })
        }
        DataType::Map(..) => {
            let maps = array.as_map();
            let mut key = Vec::new();
            let mut keys = CellWriter::new(maps.keys())?;
            let mut values = Json::new(maps.values(), non_finite)?;
            Box::new(move |row, out| {
                push_all(out, *b"{}", span(maps.value_offsets(), row), |index, out| {
                    key.clear();
                    keys.push(index, &mut key)?;
                    push_string(out, &String::from_utf8_lossy(&key));
                    out.push(b':');
                    values.push(index, out)
                })
            })
        }
        _ => return Ok(None),
    }))
}

fn span<O: OffsetSizeTrait>(offsets: &[O], row: usize) -> Range<usize> {
    offsets[row].as_usize()..offsets[row + 1].as_usize()
}

fn lists<O: OffsetSizeTrait>(array: &dyn Array, non_finite: NonFinite) -> Result<Box<Other<'_>>> {
    let lists = array.as_list::<O>();
    Ok(arrays(Json::new(lists.values(), non_finite)?, |row| span(lists.value_offsets(), row)))
}

fn list_views<O: OffsetSizeTrait>(
    array: &dyn Array,
    non_finite: NonFinite,
) -> Result<Box<Other<'_>>> {
    let lists = array.as_list_view::<O>();
    Ok(arrays(Json::new(lists.values(), non_finite)?, |row| {
        let start = lists.value_offset(row).as_usize();
        start..start + lists.value_size(row).as_usize()
    }))
}

fn arrays<'a>(mut items: Json<'a>, span: impl Fn(usize) -> Range<usize> + 'a) -> Box<Other<'a>> {
    Box::new(move |row, out| push_all(out, *b"[]", span(row), |index, out| items.push(index, out)))
}

fn push_all(
    out: &mut Vec<u8>,
    [open, close]: [u8; 2],
    indices: Range<usize>,
    mut push: impl FnMut(usize, &mut Vec<u8>) -> Result<()>,
) -> Result<()> {
    out.push(open);
    for index in indices.clone() {
        if index > indices.start {
            out.push(b',');
        }
        push(index, out)?;
    }
    out.push(close);
    Ok(())
}
