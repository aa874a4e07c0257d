//! Text files in any encoding, as UTF-8. encoding_rs decodes them.

use std::io;
use std::io::{BufRead, BufReader, Cursor, Read};
use std::sync::{Arc, OnceLock};

use encoding_rs::{Decoder, DecoderResult, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use thence_error::{Error, ErrorCode, ErrorKind, Message, Position, Result, Setting, message};

use super::binary::refuse_binary;
use super::chunks::{TextChunk, is_line_end};
use super::detection::{detect, detect_utf16, read_sample};
use super::options::{Encoding, ReadOptions};
use super::source::{ByteSource, read_error};
use super::western::WesternLines;

/// An encoding that is guessed within this many bytes of a file's start is known when it is opened.
const HEAD_BYTES: usize = 64 << 10;

/// A source of text, with its encoding.
pub(super) struct TextSource {
    pub source: ByteSource,
    /// The encoding, or `None` if the start is plain ASCII, which says nothing about the rest.
    encoding: Option<&'static encoding_rs::Encoding>,
    /// The guess that is made once a stream of the text has come to the first other byte.
    guess: Arc<OnceLock<&'static encoding_rs::Encoding>>,
    /// The length of the byte order mark, or 0.
    pub bom: usize,
    /// See [`ReadOptions::rejects_bad_rows`]. No one line may then stop a stream.
    rejects_bad_rows: bool,
}

impl TextSource {
    pub fn new(
        source: ByteSource,
        options: &ReadOptions,
        notices: &mut Vec<Message>,
    ) -> Result<Self> {
        let head = source.head(HEAD_BYTES)?;
        if head.starts_with(b"\xff\xfe\0\0") || head.starts_with(b"\0\0\xfe\xff") {
            return Err(Error::new(ErrorKind::Malformed, "cannot read UTF-32")
                .coded(ErrorCode::InvalidValue)
                .help("save it as UTF-8"));
        }
        let marked = encoding_rs::Encoding::for_bom(&head);
        let encoding = match (marked, options.encoding) {
            (Some((encoding, _)), _) | (None, Some(Encoding(encoding))) => Some(encoding),
            (None, None) => detect_utf16(&head),
        };
        match encoding.filter(|&encoding| encoding == UTF_16LE || encoding == UTF_16BE) {
            Some(wide) => refuse_binary(&head, wide.decode(&head).0.as_bytes(), options.separator)?,
            None => refuse_binary(&head, &head, options.separator)?,
        }
        let bom = marked.map_or(0, |(_, length)| length);
        let rejects_bad_rows = options.rejects_bad_rows;
        let mut text = Self { source, encoding, guess: Arc::default(), bom, rejects_bad_rows };
        if encoding.is_none() && (options.grows || !head.is_ascii()) {
            // The source of a growing file is only its start, all of which counts.
            text.stream(if options.grows { usize::MAX } else { head.len() })?;
            notices.extend(text.late_guess().map(Encoding::notice));
            text.encoding = text.guess.get().copied();
        }
        Ok(text)
    }

    /// Returns the encoding, if it has been guessed since the file was opened and is not UTF-8.
    pub fn late_guess(&self) -> Option<Encoding> {
        let guess = self.guess.get().filter(|&&guess| self.encoding.is_none() && guess != UTF_8);
        guess.copied().map(Encoding)
    }

    /// Returns the bytes with which this encoding stores an ASCII character.
    pub fn stored(&self, ascii: u8) -> Vec<u8> {
        match self.encoding {
            Some(encoding) if encoding == UTF_16LE => vec![ascii, 0],
            Some(encoding) if encoding == UTF_16BE => vec![0, ascii],
            _ => vec![ascii],
        }
    }

    /// Converts an offset in the UTF-8 form, which is beside a line end, to one in the stored text.
    pub fn stored_offset(&self, offset: usize) -> Result<usize> {
        let encoding = self.encoding.or(self.guess.get().copied());
        if encoding.is_none_or(|encoding| encoding == UTF_8 || !encoding.is_ascii_compatible()) {
            return Ok(self.bom + offset);
        }
        let before = self.start(offset)?;
        let Some(last) = before.last() else { return Ok(0) };
        let count = before.iter().filter(|byte| is_line_end(byte)).count();
        // No encoding takes more than twice the bytes that UTF-8 does.
        let stored = self.source.head(2 * offset + 1)?;
        let mut ends = (0..stored.len()).filter(|&index| is_line_end(&stored[index]));
        let found = match is_line_end(last) {
            true => ends.nth(count - 1).map(|end| end + 1),
            false => ends.nth(count),
        };
        Ok(found.unwrap_or(stored.len()))
    }

    /// Streams the text from byte `offset` of its UTF-8 form. Each chunk must still pass
    /// [`TextSource::check`].
    pub fn stream(&self, offset: usize) -> Result<Box<dyn Read>> {
        let mut stored = self.source.stream()?;
        skip(&mut stored, self.bom)?;
        let mut stream = match self.encoding {
            Some(encoding) => self.decoded(stored, encoding),
            None => Box::new(Guessing {
                stream: stored,
                before: Some(*b"  "),
                guess: self.guess.clone(),
            }),
        };
        skip(&mut stream, offset)?;
        Ok(stream)
    }

    fn decoded(
        &self,
        stored: Box<dyn Read>,
        encoding: &'static encoding_rs::Encoding,
    ) -> Box<dyn Read> {
        match self.guess.get() {
            Some(_) => decoded_by_guess(stored, encoding),
            None => decoded(stored, encoding),
        }
    }

    pub fn start(&self, length: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.stream(0)?.take(length as u64).read_to_end(&mut bytes).map_err(read_error)?;
        Ok(bytes)
    }

    /// Fails if the first `length` bytes of the text are not in its encoding.
    pub fn check_start(&self, length: usize) -> Result<()> {
        self.check(TextChunk { bytes: self.start(length)?, first_line: 1 }).map(drop)
    }

    /// Returns a chunk of a [stream](Self::stream) as a string. Fails at a line that is not in the
    /// file's encoding.
    pub fn check(&self, chunk: TextChunk) -> Result<String> {
        String::from_utf8(chunk.bytes).map_err(|error| {
            let (before, rest) = error.as_bytes().split_at(error.utf8_error().valid_up_to());
            let message = match self.encoding.or(self.guess.get().copied()) {
                Some(encoding) if encoding != UTF_8 => {
                    format!("the line has bytes that the encoding {} lacks", encoding.name())
                }
                _ => format!("byte {:#04x} is not UTF-8, as the text before it is", rest[0]),
            };
            misencoded(message, chunk.first_line, before)
        })
    }

    /// Converts stored lines that a growing file has gained to a chunk as a stream would give it.
    ///
    /// If the file began as ASCII, a guess would depend on how many lines had arrived. So each line
    /// stands alone, and must be UTF-8 or Windows-1252, unless the caller `rejects_bad_rows`.
    pub fn decode(&self, TextChunk { bytes: stored, first_line }: TextChunk) -> Result<TextChunk> {
        let mut bytes = Vec::new();
        match self.encoding {
            Some(encoding) if encoding != UTF_8 => {
                let mut stream = self.decoded(Box::new(Cursor::new(stored)), encoding);
                stream.read_to_end(&mut bytes).map_err(read_error)?;
            }
            None if str::from_utf8(&stored).is_err() => {
                for line in stored.split_inclusive(is_line_end) {
                    let encoding = detect(line);
                    if encoding != UTF_8 && encoding != WINDOWS_1252 && !self.rejects_bad_rows {
                        let message = format!("the line seems to be {}", encoding.name());
                        return Err(misencoded(message, first_line, &bytes));
                    }
                    let text = (encoding.decode_without_bom_handling_and_without_replacement(line))
                        .unwrap_or_else(|| WINDOWS_1252.decode_without_bom_handling(line).0);
                    bytes.extend_from_slice(text.as_bytes());
                }
            }
            _ => bytes = stored,
        }
        Ok(TextChunk { bytes, first_line })
    }
}

/// Returns the error for the line that follows `before`, which begins on `first_line`.
fn misencoded(message: String, first_line: u64, before: &[u8]) -> Error {
    let line = first_line + memchr::memchr_iter(b'\n', before).count() as u64;
    Error::new(ErrorKind::Malformed, message)
        .at(Position::Line(line))
        .help(message!("save the file in one encoding, or name it with {}", Setting::Encoding))
}

/// Passes ASCII through, and decodes the text from its first other byte, by a guess that is made
/// there. This costs no second pass, and the guess does not depend on how the text is read.
struct Guessing {
    stream: Box<dyn Read>,
    /// The last two bytes, which the detector wants as context. `None` once the guess is made.
    before: Option<[u8; 2]>,
    guess: Arc<OnceLock<&'static encoding_rs::Encoding>>,
}

impl Read for Guessing {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.stream.read(buffer)?;
        let Some(before) = &mut self.before else { return Ok(count) };
        let read = &buffer[..count];
        // The standard library's test is several times as fast.
        let ascii =
            if read.is_ascii() { count } else { encoding_rs::Encoding::ascii_valid_up_to(read) };
        buffer[ascii.saturating_sub(2)..ascii].iter().for_each(|&byte| *before = [before[1], byte]);
        if ascii == count {
            return Ok(count);
        }
        let context = before.len();
        let mut held = [&before[..], &buffer[ascii..count]].concat();
        let encoding = match self.guess.get() {
            Some(encoding) => encoding,
            None => {
                let sample = read_sample(&mut held, &mut self.stream)?;
                self.guess.get_or_init(|| detect(sample))
            }
        };
        let rest = std::mem::replace(&mut self.stream, Box::new(io::empty()));
        self.stream =
            decoded_by_guess(Box::new(Cursor::new(held.split_off(context)).chain(rest)), encoding);
        self.before = None;
        if ascii > 0 { Ok(ascii) } else { self.stream.read(buffer) }
    }
}

fn decoded_by_guess(stored: Box<dyn Read>, guess: &'static encoding_rs::Encoding) -> Box<dyn Read> {
    if guess == WINDOWS_1252 { Box::new(WesternLines::new(stored)) } else { decoded(stored, guess) }
}

fn decoded(stored: Box<dyn Read>, encoding: &'static encoding_rs::Encoding) -> Box<dyn Read> {
    if encoding == UTF_8 {
        return stored;
    }
    Box::new(Transcoder {
        stored: BufReader::with_capacity(32 << 10, stored),
        decoder: Some(encoding.new_decoder_without_bom_handling()),
        decoded: Cursor::default(),
    })
}

/// Turns text into UTF-8. Bytes that its encoding lacks become a byte that UTF-8 lacks, which
/// [`TextSource::check`] reports with its line. The reader of encoding_rs_io would give U+FFFD, which
/// makes different keys equal.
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
