//! Converts UUIDs between bytes and text. Parquet and Arrow store sixteen bytes, and a query sees
//! their usual text, which compares and joins with the same UUID from CSV, from JSON or from the
//! query itself.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeBinaryBuilder, StringBuilder};
use arrow::datatypes::{DataType, Field};
use thence_error::{Error, ErrorKind, Result};

use crate::nested::{any_leaf, map_leaf_fields};
use crate::text::quote;

pub(crate) const BYTES: DataType = DataType::FixedSizeBinary(16);

/// Where each byte's two digits stand in the text.
const PLACES: [usize; 16] = [0, 2, 4, 6, 9, 11, 14, 16, 19, 21, 24, 26, 28, 30, 32, 34];

fn is_uuid(leaf: &Field) -> bool {
    *leaf.data_type() == BYTES && leaf.extension_type_name() == Some("arrow.uuid")
}

pub(crate) fn has_uuids(field: &Field) -> bool {
    any_leaf(field, &is_uuid)
}

/// The field with text in place of each UUID.
pub(crate) fn text_field(field: &Field) -> Field {
    map_leaf_fields(field, &mut |leaf| {
        if is_uuid(leaf) {
            Field::new(leaf.name(), DataType::Utf8, leaf.is_nullable())
        } else {
            leaf.clone()
        }
    })
}

pub(crate) fn to_text(uuids: &ArrayRef) -> ArrayRef {
    let digit = |nibble: u8| b"0123456789abcdef"[usize::from(nibble)];
    let mut texts = StringBuilder::with_capacity(uuids.len(), uuids.len() * 36);
    for bytes in uuids.as_fixed_size_binary() {
        let mut text = [b'-'; 36];
        for (&offset, &byte) in PLACES.iter().zip(bytes.unwrap_or_default()) {
            (text[offset], text[offset + 1]) = (digit(byte >> 4), digit(byte & 15));
        }
        texts.append_option(bytes.and(std::str::from_utf8(&text).ok()));
    }
    Arc::new(texts.finish())
}

pub(crate) fn from_text(texts: &ArrayRef) -> Result<ArrayRef> {
    let mut uuids = FixedSizeBinaryBuilder::with_capacity(texts.len(), 16);
    for text in texts.as_string::<i32>() {
        let Some(text) = text else {
            uuids.append_null();
            continue;
        };
        let mut bytes = [0; 16];
        for (byte, offset) in bytes.iter_mut().zip(PLACES) {
            let digits = text.get(offset..offset + 2);
            *byte =
                digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()).ok_or_else(|| {
                    Error::new(ErrorKind::Malformed, format!("{} is not a UUID", quote(text)))
                })?;
        }
        uuids.append_value(bytes)?;
    }
    Ok(Arc::new(uuids.finish()))
}
