//! Text that was guessed to be Windows-1252, in which some lines may be UTF-8.
//!
//! Files are joined with `cat`, and logs are appended to by several programs. One encoding for all
//! their lines would turn `ü` into `Ã¼`, and a key would silently stop matching.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs::WINDOWS_1252;

use super::chunks::is_line_end;
use crate::limits::ROW_BYTES;

/// Reads stored text as UTF-8, deciding for each line whether it is that already.
pub(super) struct WesternLines {
    stored: BufReader<Box<dyn Read>>,
    decoded: Cursor<Vec<u8>>,
}

impl WesternLines {
    pub fn new(stored: Box<dyn Read>) -> Self {
        Self { stored: BufReader::with_capacity(32 << 10, stored), decoded: Cursor::default() }
    }

    /// Reads some whole lines. A line that is too long for a row is cut, and refused later.
    fn read_lines(&mut self) -> io::Result<Vec<u8>> {
        let mut lines = Vec::new();
        loop {
            let held = self.stored.fill_buf()?;
            let end = held.iter().rposition(is_line_end).map(|index| index + 1);
            let count = end.unwrap_or(held.len());
            lines.extend_from_slice(&held[..count]);
            self.stored.consume(count);
            if end.is_some() || count == 0 || lines.len() > ROW_BYTES {
                return Ok(lines);
            }
        }
    }
}

impl Read for WesternLines {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.decoded.fill_buf()?.is_empty() {
            let mut text = Vec::new();
            for line in self.read_lines()?.split_inclusive(is_line_end) {
                match str::from_utf8(line) {
                    Ok(utf8) if !is_accident(utf8) => text.extend_from_slice(line),
                    _ => text.extend(WINDOWS_1252.decode_without_bom_handling(line).0.bytes()),
                }
            }
            self.decoded = Cursor::new(text);
        }
        self.decoded.read(buffer)
    }
}

/// Whether a line is valid UTF-8 only by chance. A capital with an accent before a sign, as in
/// `CAFÉ®`, has the bytes of one rare letter.
fn is_accident(line: &str) -> bool {
    let is_rare_letter = |run: &str| {
        let mut letters = run.chars();
        matches!((letters.next(), letters.next()), (None, _) | (Some('\u{180}'..='\u{7ff}'), None))
    };
    !line.is_ascii() && line.split(|character: char| character.is_ascii()).all(is_rare_letter)
}
