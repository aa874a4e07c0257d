//! Guessing the encoding of text that has no byte order mark. chardetng does the statistics.
//!
//! It is made for web pages, and three things are added for tables. It knows no UTF-16. It takes
//! UTF-8 with one damaged byte for another encoding, which would garble all the rest. And it names
//! an encoding on the evidence of one letter, so that `£5` would be the Polish `Ł5`.

use std::collections::BTreeSet;
use std::io;
use std::io::Read;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

use super::chunks::is_line_end;

/// How much of a line is checked for being UTF-8.
const LINE_BYTES: usize = 1 << 10;
/// How much text is searched for lines that are not ASCII.
const SAMPLE_BYTES: usize = 4 << 20;
/// How many such lines the detector sees, since it reads only a few megabytes a second.
const SAMPLE_LINES: usize = 200;

/// Separators, digits and Latin letters all have a zero byte in UTF-16, always on the same side.
pub(super) fn detect_utf16(head: &[u8]) -> Option<&'static Encoding> {
    let start = &head[..head.len().min(4_096)];
    let zeros = |side| start.iter().skip(side).step_by(2).filter(|&&byte| byte == 0).count();
    let is_high = |side| zeros(side) * 5 > start.len() && zeros(1 - side) * 10 < zeros(side);
    is_high(1).then_some(UTF_16LE).or(is_high(0).then_some(UTF_16BE))
}

/// Extends `held`, which begins at about a text's first byte that is not ASCII, from the `rest` of
/// the text. Returns the part of it to pass to [`detect`].
pub(super) fn read_sample<'a>(held: &'a mut Vec<u8>, rest: &mut dyn Read) -> io::Result<&'a [u8]> {
    rest.take((2 * LINE_BYTES).saturating_sub(held.len()) as u64).read_to_end(held)?;
    if !foreign_lines(held).next().is_none_or(is_utf8) {
        rest.take(SAMPLE_BYTES.saturating_sub(held.len()) as u64).read_to_end(held)?;
    }
    Ok(&held[..held.len().min(SAMPLE_BYTES)])
}

/// Guesses the encoding of text in which ASCII is stored as itself.
pub(super) fn detect(text: &[u8]) -> &'static Encoding {
    if foreign_lines(text).next().is_none_or(is_utf8) {
        return UTF_8;
    }
    let lines: Vec<&[u8]> = foreign_lines(text).take(SAMPLE_LINES).collect();
    let (unicode, older): (Vec<&[u8]>, Vec<&[u8]>) =
        lines.into_iter().partition(|line| is_utf8(line));
    if unicode.len() > older.len() {
        return UTF_8;
    }
    let mut sample = older.concat();
    sample.truncate(SAMPLE_LINES * LINE_BYTES);
    // Told that the text is from Britain, chardetng finds other scripts well, but never another
    // Latin alphabet. Told nothing, it finds those too, and is misled by a column of pounds.
    let is_pound = |index: usize| {
        sample[index] == 0xa3 && sample.get(index + 1).is_none_or(|&next| next < b'A')
    };
    let letters = (0..sample.len()).filter(|&index| !is_pound(index)).map(|index| sample[index]);
    confident_guess(&sample, Some(b"uk"))
        .or_else(|| confident_guess(&Vec::from_iter(letters), None))
        .unwrap_or(WINDOWS_1252)
}

/// Returns chardetng's guess, if it reads several different bytes otherwise than Windows-1252 does.
fn confident_guess(sample: &[u8], top_level_domain: Option<&[u8]>) -> Option<&'static Encoding> {
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(sample, false);
    let guess = detector.guess(top_level_domain, Utf8Detection::Deny);
    let differs = |&&byte: &&u8| guess.decode(&[byte]).0 != WINDOWS_1252.decode(&[byte]).0;
    let evidence = BTreeSet::from_iter(sample).into_iter().filter(differs).count();
    (evidence >= if guess.is_single_byte() { 4 } else { 3 }).then_some(guess)
}

/// Returns the lines that are not plain ASCII.
fn foreign_lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(is_line_end).filter(|line| !line.is_ascii())
}

/// Whether a line is UTF-8, for [`LINE_BYTES`] from its first byte that is not ASCII.
fn is_utf8(line: &[u8]) -> bool {
    let line = &line[Encoding::ascii_valid_up_to(line)..];
    Encoding::utf8_valid_up_to(line) >= line.len().min(LINE_BYTES)
}
