//! Sizes and counts, as a user writes and reads them.

use bytesize::ByteSize;

/// Parses a size such as `256MB` into bytes. Every unit is a power of 1,024.
pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let text = text.trim().trim_start_matches('+').to_ascii_lowercase();
    // bytesize counts `GB` in thousands, so each unit is given to it in the form `GiB`.
    let stem = text.trim_end_matches('b').trim_end_matches('i');
    let suffix = if stem.ends_with(char::is_alphabetic) { "ib" } else { "b" };
    match format!("{stem}{suffix}").parse() {
        // A small bare number was surely meant in some unit.
        Ok(ByteSize(bytes @ 1024..)) => Ok(usize::try_from(bytes).unwrap_or(usize::MAX)),
        _ => Err("write a size such as 256MB or 1.5GB"),
    }
}

pub fn parse_threads(text: &str) -> Result<usize, &'static str> {
    let threads = text.parse().ok().filter(|threads| (1..=1024).contains(threads));
    threads.ok_or("give a number from 1 to 1024")
}

/// Parses a number of lines, such as those above a header.
pub fn parse_lines(text: &str) -> Result<usize, &'static str> {
    text.parse::<u16>().map(usize::from).map_err(|_| "give a number of lines")
}

/// Formats a size, such as "1.50 MiB".
pub fn size(bytes: u64) -> String {
    format!("{:.2}", ByteSize(bytes))
}

/// Formats a number with commas between its thousands.
pub fn number(number: u64) -> String {
    match number {
        ..1_000 => number.to_string(),
        _ => format!("{},{:03}", self::number(number / 1_000), number % 1_000),
    }
}

/// Formats a count with its noun, such as "1 row" or "1,200 rows".
pub fn count(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_unit_of_size_is_a_power_of_1024() {
        for text in ["1GB", "1G", "1gb", "1GiB", "1Gi", " 1 GB ", "+1G", "1024MB", "1073741824"] {
            assert_eq!(parse_size(text), Ok(1 << 30), "{text}");
        }
        assert_eq!(parse_size("1.5k"), Ok(1_536));
        assert_eq!(parse_size(".5MB"), Ok(1 << 19));
        assert_eq!(parse_size("2048B"), Ok(2_048));
        assert_eq!(parse_size("2048.5"), Ok(2_048));
        for text in ["", "GB", "512", "0GB", "-1GB", "1XB", "1e9", "inf", "1,5GB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn quantities_are_formatted_for_reading() {
        assert_eq!(count(1, "row"), "1 row");
        assert_eq!(count(1_002_030, "row"), "1,002,030 rows");
        assert_eq!(size(3 << 19), "1.50 MiB");
    }
}
