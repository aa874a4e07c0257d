//! The time and number parsers: chrono writes, thence reads.

use std::fmt::Write;

use arrow::array::StringArray;
use chrono::{DateTime, FixedOffset};
use fastrand::Rng;
use thence_files::text::{DateOrder, Decimal, Form, Profile, Spelling};
use thence_files::text::{convert, parse_number, parse_time, trim};

use crate::{damage, generators, pick};

const DATES: [(&str, Option<DateOrder>); 11] = [
    ("%Y-%m-%d", None),
    ("%Y/%-m/%-d", None),
    ("%Y%m%d", None),
    ("%d.%m.%Y", None),
    ("%d-%b-%Y", None),
    ("%B %-d, %Y", None),
    ("%a, %d %b %Y", None),
    ("%Y年%-m月%-d日", None),
    ("%-m/%-d/%Y", Some(DateOrder::Mdy)),
    ("%d/%m/%Y", Some(DateOrder::Dmy)),
    ("%d-%m-%Y", Some(DateOrder::Dmy)),
];

/// Each with its form, and the nanoseconds that it counts in.
const CLOCKS: [(&str, Form, i128); 8] = [
    ("", Form::Date, 86_400_000_000_000),
    (" %H:%M", Form::Local, 60_000_000_000),
    (" %-I:%M:%S %p", Form::Local, 1_000_000_000),
    (" %H:%M:%S%.3f", Form::Local, 1_000_000),
    (" %H:%M:%S,%6f", Form::Local, 1_000),
    (" %H:%M:%S%.9f%:z", Form::Instant, 1),
    (" %H:%M:%S %z", Form::Instant, 1_000_000_000),
    (" %H:%M:%S%.f UTC%:z", Form::Instant, 1),
];

fn spelled(rng: &mut Rng) -> (String, Option<DateOrder>, Form, i128) {
    let (date, order) = pick(rng, &DATES);
    let (clock, form, unit) = pick(rng, &CLOCKS);
    let seconds = rng.i64(-62_135_000_000..253_402_000_000);
    let nanos = rng.u32(..1_000_000_000);
    let east = if form == Form::Instant { rng.i32(-48..=56) * 900 } else { 0 };
    let time = DateTime::from_timestamp(seconds, nanos).unwrap();
    let time = time.with_timezone(&FixedOffset::east_opt(east).unwrap());
    let mut text = String::new();
    write!(text, "{}{}", time.format(date), time.format(clock)).unwrap();
    let exact = i128::from(seconds) * 1_000_000_000 + i128::from(nanos);
    (text, order, form, exact - exact.rem_euclid(unit))
}

#[test]
fn every_spelling_reads_back() {
    for mut rng in generators(30_000) {
        let (text, order, form, nanos) = spelled(&mut rng);
        let read = |order| parse_time(&text, order).map(|time| (time.form, time.since_epoch()));
        assert_eq!(read(order), Ok((form, nanos)), "{text}");
        // Untold of the order, it may refuse, but never guesses wrong.
        assert!(read(None).is_err() || read(None) == Ok((form, nanos)), "{text}");
    }
}

#[test]
fn damaged_cells_never_panic() {
    let pieces = "0 9 13 60 99999999999 - + : . , / T Z Q M e E ( ) \u{a0} − é 年 Jan pm inf [";
    let pieces: Vec<&[u8]> = pieces.split(' ').chain([" "]).map(str::as_bytes).collect();
    let mut times = 0;
    for mut rng in generators(60_000) {
        let numbers = ["1,234,567.89", "-1.5e300", "18446744073709551615", "1 234,5", "2024Q1"];
        let text = if rng.bool() { spelled(&mut rng).0 } else { pick(&mut rng, &numbers).into() };
        let mut bytes = text.into_bytes();
        damage(&mut bytes, &pieces, &mut rng);
        let text = String::from_utf8_lossy(&bytes);
        let date_order = pick(&mut rng, &[None, Some(DateOrder::Mdy), Some(DateOrder::Ymd)]);
        let decimal = pick(&mut rng, &[None, Some(Decimal::Point), Some(Decimal::Comma)]);

        Profile::default().observe(&text);
        _ = parse_number(trim(&text), decimal).map(|number| number.to_f64());
        for to in ["Int64", "Float64", "Date32", "Timestamp(ns)"] {
            let cells = StringArray::from(vec![&*text]);
            _ = convert(&cells, &to.parse().unwrap(), Spelling { date_order, decimal });
        }
        if let Ok(time) = parse_time(trim(&text), date_order) {
            assert!((-719_529..2_932_898).contains(&time.days), "{text} is {time:?}");
            times += 1;
        }
    }
    assert!(times > 100);
}
