//! Text files in any encoding, as UTF-8.

use std::io;
use std::io::{BufRead, BufReader, Cursor, Read};
use std::str::FromStr;

use encoding_rs::{Decoder, DecoderResult, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use thence_error::{Error, ErrorCode, ErrorKind, Message, Position, Result, Setting, message};

use super::ReadOptions;
use super::binary::refuse_binary;
use super::source::{Source, read_error};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Encoding(&'static encoding_rs::Encoding);

impl From<Encoding> for String {
    fn from(encoding: Encoding) -> Self {
        encoding.0.name().to_owned()
    }
}

impl TryFrom<String> for Encoding {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, &'static str> {
        name.parse()
    }
}

impl FromStr for Encoding {
    type Err = &'static str;

    fn from_str(label: &str) -> Result<Self, Self::Err> {
        let find = |label: &str| encoding_rs::Encoding::for_label_no_replacement(label.as_bytes());
        let found = find(label).or_else(|| find(&label.replace('-', "")));
        found.map(Self).ok_or("name an encoding such as utf-8, utf-16, windows-1252 or shift_jis")
    }
}

impl Encoding {
    pub(super) const UTF_8: Self = Self(&encoding_rs::UTF_8_INIT);

    /// Whether [`Text::check`] can decode this encoding by itself, line by line.
    pub(super) fn is_by_line(self) -> bool {
        self.0 == UTF_8 || self.0 == WINDOWS_1252
    }
}

/// A source of text whose encoding is settled.
pub(super) struct Text {
    pub source: Source,
    /// The encoding, or `None` if it is decided line by line. That is so when the start is plain
    /// ASCII, which says nothing about the rest.
    encoding: Option<&'static encoding_rs::Encoding>,
    /// The length of the byte order mark, or 0.
    pub bom: usize,
}

impl Text {
    pub fn new(source: Source, options: &ReadOptions, notices: &mut Vec<Message>) -> Result<Self> {
        let head = source.head(64 << 10)?;
        if head.starts_with(b"\xff\xfe\0\0") || head.starts_with(b"\0\0\xfe\xff") {
            return Err(Error::new(ErrorKind::Malformed, "cannot read UTF-32")
                .coded(ErrorCode::InvalidValue)
                .help("save it as UTF-8"));
        }
        let marked = encoding_rs::Encoding::for_bom(&head);
        let encoding = match (marked, options.encoding) {
            (Some((encoding, _)), _) | (None, Some(Encoding(encoding))) => Some(encoding),
            (None, None) => guess(&head, notices),
        };
        match encoding.filter(|&encoding| encoding == UTF_16LE || encoding == UTF_16BE) {
            Some(wide) => refuse_binary(&head, wide.decode(&head).0.as_bytes(), options.separator)?,
            None => refuse_binary(&head, &head, options.separator)?,
        }
        let encoding = encoding.filter(|&found| !(options.grows && found == WINDOWS_1252));
        Ok(Self { source, encoding, bom: marked.map_or(0, |(_, length)| length) })
    }

    /// Returns the bytes with which this encoding stores an ASCII character.
    pub fn stored(&self, ascii: u8) -> Vec<u8> {
        match self.encoding {
            Some(encoding) if encoding == UTF_16LE => vec![ascii, 0],
            Some(encoding) if encoding == UTF_16BE => vec![0, ascii],
            _ => vec![ascii],
        }
    }

    /// The text from byte `offset` of its UTF-8 form. Each chunk must still pass [`Text::check`].
    pub fn stream(&self, offset: usize) -> Result<Box<dyn Read>> {
        let mut stream = self.source.stream()?;
        skip(&mut stream, self.bom)?;
        if let Some(encoding) = self.encoding.filter(|&encoding| encoding != UTF_8) {
            stream = Box::new(Transcoder {
                stored: BufReader::with_capacity(32 << 10, stream),
                decoder: Some(encoding.new_decoder_without_bom_handling()),
                decoded: Cursor::default(),
            });
        }
        skip(&mut stream, offset)?;
        Ok(stream)
    }

    /// Fails if the first `length` bytes of the text are not in its encoding.
    pub fn check_start(&self, length: usize) -> Result<()> {
        let mut bytes = Vec::new();
        self.stream(0)?.take(length as u64).read_to_end(&mut bytes).map_err(read_error)?;
        self.check(bytes, 1).map(drop)
    }

    /// Returns whole lines as valid UTF-8, and how many of them had to be read as Windows-1252.
    pub fn check(&self, bytes: Vec<u8>, first_line: u64) -> Result<(String, u64)> {
        let error = match String::from_utf8(bytes) {
            Ok(text) => return Ok((text, 0)),
            Err(error) => error,
        };
        let bytes = error.as_bytes();
        if let Some(encoding) = self.encoding {
            let before = &bytes[..error.utf8_error().valid_up_to()];
            let line = first_line + memchr::memchr_iter(b'\n', before).count() as u64;
            let message = if encoding == UTF_8 {
                format!("byte {:#04x} is not UTF-8, as the text before it is", bytes[before.len()])
            } else {
                format!("the line has bytes that the encoding {} lacks", encoding.name())
            };
            return Err(Error::new(ErrorKind::Malformed, message).at(Position::Line(line)).help(
                message!("save the file in one encoding, or name it with {}", Setting::Encoding),
            ));
        }
        // Deciding line by line gives the same text wherever the file is cut.
        let mut text = String::with_capacity(bytes.len() + bytes.len() / 8);
        let mut recoded = 0;
        for line in bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            match std::str::from_utf8(line) {
                Ok(line) => text += line,
                Err(_) => {
                    text += &WINDOWS_1252.decode_without_bom_handling(line).0;
                    recoded += 1;
                }
            }
        }
        Ok((text, recoded))
    }
}

/// Turns text into UTF-8. Bytes that its encoding lacks become a byte that UTF-8 lacks, which
/// [`Text::check`] reports with its line. The usual U+FFFD would make different keys equal.
struct Transcoder {
    stored: BufReader<Box<dyn Read>>,
    /// `None` once the text has ended.
    decoder: Option<Decoder>,
    decoded: Cursor<Vec<u8>>,
}

impl Read for Transcoder {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.decoded.fill_buf()?.is_empty() {
            let Some(decoder) = &mut self.decoder else { break };
            let stored = self.stored.fill_buf()?;
            let text = self.decoded.get_mut();
            let is_last = stored.is_empty();
            text.resize(16 << 10, 0);
            let (result, read, written) =
                decoder.decode_to_utf8_without_replacement(stored, text, is_last);
            text.truncate(written);
            match result {
                DecoderResult::Malformed(..) => text.push(0xff),
                DecoderResult::InputEmpty if is_last => self.decoder = None,
                _ => {}
            }
            self.stored.consume(read);
            self.decoded.set_position(0);
        }
        self.decoded.read(buffer)
    }
}

fn skip(stream: &mut dyn Read, bytes: usize) -> Result<u64> {
    io::copy(&mut stream.take(bytes as u64), &mut io::sink()).map_err(read_error)
}

fn guess(head: &[u8], notices: &mut Vec<Message>) -> Option<&'static encoding_rs::Encoding> {
    // Separators, digits and Latin letters all have a zero byte in UTF-16, always on the same side.
    let start = &head[..head.len().min(4_096)];
    let zeros = |side| start.iter().skip(side).step_by(2).filter(|&&byte| byte == 0).count();
    for (encoding, zeros, others) in
        [(UTF_16LE, zeros(1), zeros(0)), (UTF_16BE, zeros(0), zeros(1))]
    {
        if zeros * 5 > start.len() && others * 10 < zeros {
            return Some(encoding);
        }
    }
    let valid = match std::str::from_utf8(head) {
        Ok(text) => text.len(),
        // The head may end in the middle of a character.
        Err(error) if error.error_len().is_none() || !head[..error.valid_up_to()].is_ascii() => {
            error.valid_up_to()
        }
        Err(_) => {
            notices.push(message!(
                "it is not UTF-8, so it is read as Windows-1252 (see {})",
                Setting::Encoding
            ));
            return Some(WINDOWS_1252);
        }
    };
    (!head[..valid].is_ascii()).then_some(UTF_8)
}
