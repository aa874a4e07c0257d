//! `hash`, which gives the same number on every machine, and for equal text of any type.

use std::hash::Hasher;
use std::sync::Arc;

use arrow::array::{Array, UInt64Array};
use arrow::datatypes::DataType;
use datafusion_expr::ScalarUDF;
use twox_hash::XxHash64;

use crate::native::{Literals, Native, all};

pub fn functions() -> Vec<ScalarUDF> {
    let types = |given: &[DataType], _: Literals<'_>| {
        (!given.is_empty()).then(|| (vec![DataType::Utf8; given.len()], DataType::UInt64))
    };
    all(["hash", thence_parser::SAMPLE_ORDER].map(|name| {
        Native::new(name, "one value or more", types, |call| {
            let hash = |row| {
                let mut hasher = XxHash64::with_seed(0);
                for texts in (0..call.arguments.len()).map(|index| call.texts(index)) {
                    // No text has these bytes, which end a value and stand for a null.
                    hasher.write(if texts.is_null(row) {
                        &[0xfe]
                    } else {
                        texts.value(row).as_bytes()
                    });
                    hasher.write_u8(0xff);
                }
                hasher.finish()
            };
            Ok(Arc::new(UInt64Array::from_iter_values((0..call.rows).map(hash))))
        })
    }))
}
