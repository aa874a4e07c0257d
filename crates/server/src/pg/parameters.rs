//! A client's values, from text or binary.

use bytes::Buf;
use postgres_types::{Kind, Type};
use thence_files::Result;
use thence_sql::Parameter;

use super::values::{DAY_MICROS, EPOCH_DAYS, clock_text, day_text, moment_text};
use crate::codes::{BAD_VALUE, refuse};

/// Our name for a type. Any other is text, or has no name without its value.
fn name(kind: &Type) -> Option<String> {
    let own = match *kind {
        Type::BOOL => "BOOLEAN",
        Type::INT2 | Type::INT4 | Type::INT8 | Type::OID => "BIGINT",
        Type::FLOAT4 => "FLOAT",
        Type::FLOAT8 => "DOUBLE",
        Type::NUMERIC => "DECIMAL",
        Type::BYTEA => "BLOB",
        Type::DATE | Type::TIME | Type::TIMESTAMP | Type::TIMESTAMPTZ | Type::INTERVAL => {
            kind.name()
        }
        _ => return None,
    };
    Some(own.to_owned())
}

fn numeric_text(mut bytes: &[u8]) -> Option<String> {
    let [count, power, sign, places] = [(); 4].map(|()| bytes.try_get_i16().ok());
    let (power, places) = (
        i32::from(power?),
        usize::try_from(places?)
            .ok()
            .filter(|_| Some(bytes.len() as i64) == count.map(|own| 2 * i64::from(own)))?,
    );
    let group = |place: i32| {
        usize::try_from(place)
            .ok()
            .and_then(|own| bytes.get(2 * own..)?.try_get_i16().ok())
            .unwrap_or(0)
    };
    let digits = |range: std::ops::Range<i32>| {
        range.map(|own| format!("{:04}", group(own))).collect::<String>()
    };
    let number = || {
        Some(format!(
            "0{}.{}",
            digits(0..power + 1),
            digits(power + 1..power + 2 + places as i32 / 4).get(..places)?
        ))
    };
    match sign? as u16 {
        0 => number(),
        0x4000 => Some(format!("-{}", number()?)),
        0xc000 => Some("NaN".to_owned()),
        own => Some(if own == 0xd000 { "inf" } else { "-inf" }.to_owned()),
    }
}

/// As the client would have spelled it.
fn binary_text(kind: &Type, mut bytes: &[u8]) -> Option<String> {
    let whole = || Some(i64::from_be_bytes(bytes.try_into().ok()?));
    Some(match *kind {
        Type::BOOL => (*bytes.first()? != 0).to_string(),
        Type::INT2 | Type::INT4 | Type::INT8 | Type::OID if [2, 4, 8].contains(&bytes.len()) => {
            bytes.get_int(bytes.len()).to_string()
        }
        Type::FLOAT4 => f32::from_be_bytes(bytes.try_into().ok()?).to_string(),
        Type::FLOAT8 => f64::from_be_bytes(bytes.try_into().ok()?).to_string(),
        Type::NUMERIC => numeric_text(bytes)?,
        Type::DATE => {
            day_text(EPOCH_DAYS + i64::from(i32::from_be_bytes(bytes.try_into().ok()?)), "")
        }
        Type::TIME => clock_text(whole()?),
        Type::TIMESTAMP | Type::TIMESTAMPTZ => moment_text(
            EPOCH_DAYS + whole()?.div_euclid(DAY_MICROS),
            whole()?.rem_euclid(DAY_MICROS),
            if *kind == Type::TIMESTAMP { "" } else { "+00:00" },
        ),
        Type::INTERVAL => {
            let (micros, days, months) =
                (bytes.try_get_i64().ok()?, bytes.try_get_i32().ok()?, bytes.try_get_i32().ok()?);
            format!(
                "{months} months {days} days {} seconds {} microseconds",
                micros / 1_000_000,
                micros % 1_000_000
            )
        }
        Type::UUID if bytes.len() == 16 => bytes
            .iter()
            .enumerate()
            .map(|(place, own)| {
                format!("{}{own:02x}", if [4, 6, 8, 10].contains(&place) { "-" } else { "" })
            })
            .collect(),
        Type::JSONB => String::from_utf8(bytes.get(1..)?.to_vec()).ok()?,
        Type::TEXT | Type::VARCHAR | Type::BPCHAR | Type::NAME | Type::CHAR | Type::JSON => {
            String::from_utf8(bytes.to_vec()).ok()?
        }
        _ => return None,
    })
}

/// The items of an array of one dimension.
fn items(mut bytes: &[u8], is_binary: bool) -> Option<Vec<Option<Vec<u8>>>> {
    let mut all = Vec::new();
    if is_binary {
        let dimensions = bytes.try_get_i32().ok().filter(|own| (0..2).contains(own))?;
        bytes = bytes.get(8 + 8 * dimensions as usize..)?;
        while let Ok(length) = bytes.try_get_i32() {
            all.push(if length < 0 {
                None
            } else {
                Some(bytes.split_off(..length as usize)?.to_vec())
            });
        }
        return Some(all);
    }
    let mut rest = bytes
        .trim_ascii()
        .strip_prefix(b"{")?
        .strip_suffix(b"}")?
        .trim_ascii()
        .iter()
        .copied()
        .peekable();
    while rest.peek().is_some() {
        let (mut item, mut is_open, mut is_quoted) = (Vec::new(), false, false);
        while let Some(byte) = rest.next().filter(|own| *own != b',' || is_open) {
            match byte {
                b'"' => (is_open, is_quoted) = (!is_open, true),
                b'\\' => item.push(rest.next()?),
                b'{' if !is_open => return None,
                b' ' if !is_open && (is_quoted || item.is_empty()) => {}
                _ => item.push(byte),
            }
        }
        all.push((is_quoted || !item.eq_ignore_ascii_case(b"null")).then_some(item));
    }
    Some(all)
}

/// A time without the offset that ends it. JDBC gives one to every time, and Postgres passes over it
/// where the type has no zone.
pub fn before_offset(text: &str) -> Option<&str> {
    let (time, offset) = text.rsplit_once(['+', '-'])?;
    let is_time = time.starts_with(|own: char| own.is_ascii_digit()) && time.contains([':', ' ']);
    let is_offset =
        !offset.is_empty() && offset.bytes().all(|own| own.is_ascii_digit() || own == b':');
    (is_time && is_offset).then_some(time.trim_end())
}

fn value(kind: &Type, bytes: Option<&[u8]>, is_binary: bool) -> Option<Parameter> {
    let member = if let Kind::Array(own) = kind.kind() { Some(own) } else { None };
    let Some(bytes) = bytes else {
        let named =
            member.map_or(name(kind), |own| Some(name(own).unwrap_or("TEXT".to_owned()) + "[]"));
        return Some(named.map_or(Parameter::Null, Parameter::NullOf));
    };
    if let Some(member) = member {
        return items(bytes, is_binary)?
            .iter()
            .map(|own| value(member, own.as_deref(), is_binary))
            .collect::<Option<_>>()
            .map(Parameter::List);
    } else if *kind == Type::BYTEA {
        let Some(hex) = bytes.strip_prefix(b"\\x").filter(|_| !is_binary) else {
            return Some(Parameter::Bytes(bytes.to_vec()));
        };
        return hex
            .chunks(2)
            .map(|own| u8::from_str_radix(std::str::from_utf8(own).ok()?, 16).ok())
            .collect::<Option<_>>()
            .map(Parameter::Bytes);
    }
    let text = if is_binary {
        binary_text(kind, bytes)?
    } else {
        String::from_utf8(bytes.to_vec()).ok()?
    };
    Some(match *kind {
        Type::INT2 | Type::INT4 | Type::INT8 | Type::OID => {
            Parameter::Whole(text.trim().parse().ok()?)
        }
        Type::NUMERIC => {
            let unsigned = text.trim_start_matches(['-', '+', '0']);
            let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
            let is_exact = whole.len() + fraction.len() <= 38
                && whole.bytes().chain(fraction.bytes()).all(|own| own.is_ascii_digit());
            let named = if is_exact {
                format!("DECIMAL({}, {})", (whole.len() + fraction.len()).max(1), fraction.len())
            } else {
                "DOUBLE".to_owned()
            };
            Parameter::Cast(named, text.trim_end_matches('.').to_owned())
        }
        Type::DATE | Type::TIME | Type::TIMESTAMP => {
            Parameter::Cast(name(kind)?, before_offset(&text).unwrap_or(&text).to_owned())
        }
        _ => name(kind).map_or(Parameter::Text(text.clone()), |own| Parameter::Cast(own, text)),
    })
}

/// One with no type, whose `oid` is 0, is text, which takes its type from where it stands.
pub fn read(oid: u32, bytes: Option<&[u8]>, is_binary: bool) -> Result<Parameter> {
    let kind = Type::from_oid(oid).unwrap_or(Type::TEXT);
    value(&kind, bytes, is_binary).ok_or_else(|| {
        refuse(BAD_VALUE, format!("cannot read a parameter as {}", kind.name()))
            .help("send it as text, and cast it")
    })
}
