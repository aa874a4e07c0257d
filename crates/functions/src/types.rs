//! SQL's names for types, which are DuckDB's, and the rules for classifying and combining types.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, IntervalUnit, TimeUnit};
use datafusion_expr::planner::TypePlanner;
use datafusion_expr::type_coercion::binary::comparison_coercion;
use sqlparser::ast;
use thence_error::ErrorCode;
use thence_kernels::{Unit, Zone};

pub const TIMESTAMP: DataType = DataType::Timestamp(TimeUnit::Microsecond, None);
pub const INTERVAL: DataType = DataType::Interval(IntervalUnit::MonthDayNano);

pub fn timestamptz() -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()))
}

pub fn is_text(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(_, values) => is_text(values),
        other => other.is_string(),
    }
}

pub fn is_calendar(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Date32 | DataType::Timestamp(..))
}

/// Whether a watermark or a window can use a column of this type as its time.
pub fn is_time(data_type: &DataType) -> bool {
    is_calendar(data_type) || data_type.is_integer()
}

/// Nanoseconds in one of a type's ticks. A bare number counts milliseconds.
pub fn tick(data_type: &DataType) -> i64 {
    match data_type {
        DataType::Date32 => Unit::Day,
        DataType::Timestamp(unit, _) => Unit::from(*unit),
        _ => Unit::Milli,
    }
    .nanos()
}

pub fn is_zoned(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Timestamp(_, Some(_)))
}

/// The zone whose clocks a timestamp goes by, unless that is UTC.
pub fn zone_of(data_type: &DataType) -> Option<Zone> {
    match data_type {
        DataType::Timestamp(_, Some(name)) if &**name != "UTC" => name.parse().ok(),
        _ => None,
    }
}

/// Whether a type is a length of time: an interval, or the duration between two times.
pub fn is_length(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Interval(_) | DataType::Duration(_))
}

/// The type of a list's items.
pub fn item_of(data_type: &DataType) -> Option<&DataType> {
    match data_type {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            Some(item.data_type())
        }
        _ => None,
    }
}

/// Returns a type that holds the values of both, for the pairs where DataFusion's choice would lose
/// some: it makes decimals of floats, drops digits of a second, and takes a date for midnight in
/// UTC.
pub fn lossless(left: &DataType, right: &DataType) -> Option<DataType> {
    use DataType::{Date32, Duration, Timestamp};
    let either = |test: fn(&DataType) -> bool| test(left) || test(right);
    match (left, right) {
        _ if left == right => None,
        (Date32, time @ Timestamp(..)) | (time @ Timestamp(..), Date32) => Some(time.clone()),
        (Timestamp(unit, zone), Timestamp(other_unit, other_zone)) => {
            Some(Timestamp(*unit.max(other_unit), zone.clone().or(other_zone.clone())))
        }
        (Duration(unit), Duration(other)) => Some(Duration(*unit.max(other))),
        _ if is_length(left) && is_length(right) => Some(INTERVAL),
        _ if either(DataType::is_floating) && either(DataType::is_decimal) => {
            Some(DataType::Float64)
        }
        _ => None,
    }
}

/// Whether one is a time and the other a number, which DataFusion would take for a count of days.
fn are_unrelated(left: &DataType, right: &DataType) -> bool {
    (left.is_temporal() && right.is_numeric()) || (left.is_numeric() && right.is_temporal())
}

/// Returns the type that all these types can be coerced to, if there is one.
pub fn common<'t>(types: impl IntoIterator<Item = &'t DataType>) -> Option<DataType> {
    types.into_iter().try_fold(DataType::Null, |so_far, next| match (&so_far, next) {
        (DataType::Null, other) | (other, DataType::Null) => Some(other.clone()),
        _ if are_unrelated(&so_far, next) => None,
        _ => lossless(&so_far, next).or_else(|| comparison_coercion(&so_far, next)),
    })
}

/// Plans the type names that DataFusion lacks or reads differently. Its timestamps count
/// nanoseconds, and so would end in 2262.
#[derive(Debug)]
pub struct Types;

impl TypePlanner for Types {
    fn plan_type_field(
        &self,
        named: &ast::DataType,
    ) -> datafusion_common::Result<Option<FieldRef>> {
        let data_type = match named.to_string().to_uppercase().as_str() {
            "TIMESTAMP" | "DATETIME" | "TIMESTAMP WITHOUT TIME ZONE" => TIMESTAMP,
            "TIMESTAMPTZ" | "TIMESTAMP WITH TIME ZONE" => timestamptz(),
            "TIMESTAMP_S" => DataType::Timestamp(TimeUnit::Second, None),
            "TIMESTAMP_MS" => DataType::Timestamp(TimeUnit::Millisecond, None),
            "TIMESTAMP_NS" => DataType::Timestamp(TimeUnit::Nanosecond, None),
            "TIME" => DataType::Time64(TimeUnit::Microsecond),
            "DECIMAL" | "NUMERIC" => DataType::Decimal128(18, 3),
            "HUGEINT" => DataType::Decimal128(38, 0),
            "LONG" | "INT64" => DataType::Int64,
            "INT32" => DataType::Int32,
            "FLOAT64" => DataType::Float64,
            "UTINYINT" => DataType::UInt8,
            "USMALLINT" => DataType::UInt16,
            "UINTEGER" => DataType::UInt32,
            "UBIGINT" => DataType::UInt64,
            "BLOB" => DataType::Binary,
            _ => return Ok(None),
        };
        Ok(Some(Arc::new(Field::new("", data_type, true))))
    }
}

pub fn name(data_type: &DataType) -> String {
    use DataType as T;
    let simple = match data_type {
        T::Null => "NULL",
        T::Boolean => "BOOLEAN",
        T::Int8 => "TINYINT",
        T::Int16 => "SMALLINT",
        T::Int32 => "INTEGER",
        T::Int64 => "BIGINT",
        T::UInt8 => "UTINYINT",
        T::UInt16 => "USMALLINT",
        T::UInt32 => "UINTEGER",
        T::UInt64 => "UBIGINT",
        T::Float16 | T::Float32 => "FLOAT",
        T::Float64 => "DOUBLE",
        T::Date32 | T::Date64 => "DATE",
        T::Time32(_) | T::Time64(_) => "TIME",
        T::Timestamp(_, Some(_)) => "TIMESTAMP WITH TIME ZONE",
        T::Timestamp(TimeUnit::Second, _) => "TIMESTAMP_S",
        T::Timestamp(TimeUnit::Millisecond, _) => "TIMESTAMP_MS",
        T::Timestamp(TimeUnit::Microsecond, _) => "TIMESTAMP",
        T::Timestamp(TimeUnit::Nanosecond, _) => "TIMESTAMP_NS",
        T::Interval(_) | T::Duration(_) => "INTERVAL",
        T::Binary | T::LargeBinary | T::BinaryView | T::FixedSizeBinary(_) => "BLOB",
        T::Decimal32(p, s) | T::Decimal64(p, s) | T::Decimal128(p, s) | T::Decimal256(p, s) => {
            return format!("DECIMAL({p},{s})");
        }
        T::List(item) | T::LargeList(item) | T::FixedSizeList(item, _) => {
            return name(item.data_type()) + "[]";
        }
        T::Struct(fields) => {
            let fields = fields.iter().map(|f| format!("{} {}", f.name(), name(f.data_type())));
            return format!("STRUCT({})", fields.collect::<Vec<_>>().join(", "));
        }
        T::Map(..) => "MAP",
        text if is_text(text) => "VARCHAR",
        other => return other.to_string(),
    };
    simple.to_owned()
}

pub fn incomparable(left: &DataType, right: &DataType) -> thence_error::Error {
    thence_error::query_error(format!("{} cannot be compared with {}", name(left), name(right)))
        .coded(ErrorCode::DatatypeMismatch)
        .help("cast one of them, and check that neither lost leading zeros")
}

/// The type in which two columns are compared. Text is compared only with text.
pub fn common_type(left: &DataType, right: &DataType) -> Option<DataType> {
    let is_mixed = is_text(left) != is_text(right);
    common([left, right]).filter(|_| !is_mixed || left.is_null() || right.is_null())
}
