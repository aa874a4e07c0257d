//! Snappy decompression that is quick on columns of numbers.
//!
//! Snappy's text is a sequence of *literals*, and *copies* of earlier output. A number is nearly always
//! one short literal and one short copy, of lengths that no processor can guess. So a
//! [step](Decoder::step) takes both with no branch. It must then wait for each length before it finds the
//! next, so two pages are decoded at once.

use std::hint::select_unpredictable;
use std::mem::MaybeUninit;

/// A step moves this many bytes, however few of them count.
const BLOCK: usize = 16;

/// Three bytes can copy 64, and nothing gives more for each byte.
const MAX_EXPANSION: usize = 22;

/// For each tag of a copy that a step can take: its length, and from bit 16 the high bits of its offset.
/// For any other tag, a length that is too great.
const COPIES: [u32; 256] = {
    let mut copies = [0xff; 256];
    let mut tag = 0;
    while tag < 256 {
        match tag & 3 {
            1 => copies[tag as usize] = (4 + (tag >> 2 & 7)) | (tag >> 5) << 16,
            2 => copies[tag as usize] = 1 + (tag >> 2),
            _ => {}
        }
        tag += 1;
    }
    copies
};

/// Some bytes that are not compressed, and then some that are.
#[derive(Clone, Copy)]
pub struct Compressed<'a> {
    pub plain: &'a [u8],
    pub text: &'a [u8],
}

/// The invariant: the first `written` bytes of `output` are initialized.
struct Decoder<'a> {
    input: &'a [u8],
    output: &'a mut [MaybeUninit<u8>],
    read: usize,
    written: usize,
}

impl Decoder<'_> {
    /// Takes a short literal if one is next, and then a short copy. Returns false if it has come to
    /// anything else, or is near either end.
    #[inline(always)]
    #[allow(unsafe_code)]
    fn step(&mut self) -> bool {
        if (self.read + BLOCK + 8 > self.input.len())
            | (self.written + 2 * BLOCK > self.output.len())
        {
            return false;
        }
        let input = self.input.as_ptr();
        let output = self.output.as_mut_ptr().cast::<u8>();
        // SAFETY: a tag, a literal of at most `BLOCK` bytes and a word are within the input, and that
        // literal and a block after it are within the output, by the test above. A copy begins within what
        // is written, and its `length` bytes end there too. What lies beyond them is moved, but not counted.
        unsafe {
            let tag = usize::from(input.add(self.read).read());
            let is_literal = tag & 0b1100_0011 == 0;
            input.add(self.read + 1).copy_to_nonoverlapping(output.add(self.written), BLOCK);
            self.read += select_unpredictable(is_literal, 2 + (tag >> 2), 0);
            self.written += select_unpredictable(is_literal, 1 + (tag >> 2), 0);

            let word = u32::from_le_bytes(input.add(self.read).cast::<[u8; 4]>().read());
            let copy = COPIES[word as usize & 0xff];
            let length = copy as usize & 0xff;
            let offset = (word >> 8 & select_unpredictable(word & 2 != 0, 0xffff, 0xff) | copy >> 8)
                as usize;
            if (length > BLOCK) | (offset < length) | (offset > self.written) {
                return false;
            }
            output.add(self.written - offset).copy_to(output.add(self.written), BLOCK);
            self.written += length;
            self.read += 1 + (word as usize & 3);
        }
        true
    }

    /// Takes one literal or copy of any kind. `None` if it is damaged.
    #[inline(always)]
    fn element(&mut self) -> Option<()> {
        let (read, written) = element(self.input, self.output, self.read, self.written)?;
        self.read = read;
        self.written = written;
        Some(())
    }

    /// Moves on, and returns whether there may be more.
    #[inline(always)]
    fn advance(&mut self) -> Option<bool> {
        if self.step() {
            return Some(true);
        }
        if self.read == self.input.len() { Some(false) } else { self.element().map(|()| true) }
    }

    /// Decodes all that is left, and returns the length of the output, which is then full.
    #[inline(never)]
    fn finish(self) -> Option<usize> {
        // A local copy stays in registers.
        let mut decoder = Decoder { ..self };
        while decoder.advance()? {}
        (decoder.written == decoder.output.len()).then_some(decoder.written)
    }
}

/// Decodes the element at `read`, and returns how much has then been read and written.
#[inline(never)]
fn element(
    input: &[u8],
    output: &mut [MaybeUninit<u8>],
    read: usize,
    written: usize,
) -> Option<(usize, usize)> {
    let (&tag, rest) = input.get(read..)?.split_first()?;
    let high = usize::from(tag >> 2);
    let number = |bytes: usize| {
        Some(rest.get(..bytes)?.iter().rfold(0, |number, &byte| number << 8 | usize::from(byte)))
    };
    let (length, offset, bytes) = match tag & 3 {
        0 => {
            let bytes = high.saturating_sub(59);
            let last = if bytes == 0 { high } else { number(bytes)? };
            let literal = rest.get(bytes..)?.get(..=last)?;
            output.get_mut(written..written + literal.len())?.write_copy_of_slice(literal);
            return Some((read + 1 + bytes + literal.len(), written + literal.len()));
        }
        1 => (4 + (high & 7), high >> 3 << 8 | number(1)?, 1),
        2 => (1 + high, number(2)?, 2),
        _ => (1 + high, number(4)?, 4),
    };
    let start =
        written.checked_sub(offset).filter(|_| offset > 0 && written + length <= output.len())?;
    let end = written + length;
    let mut next = written;
    if end + BLOCK <= output.len() {
        // A copy that overlaps its source repeats it, so the source may be any multiple of `offset` back.
        while next < end && next - start < BLOCK {
            output.copy_within(start..start + BLOCK, next);
            next += next - start;
        }
        let distance = next - start;
        while next < end {
            output.copy_within(next - distance..next - distance + BLOCK, next);
            next += BLOCK;
        }
    } else {
        (next..end).for_each(|index| output[index] = output[index - offset]);
    }
    Some((read + 1 + bytes, end))
}

impl<'a> Compressed<'a> {
    /// Makes room for the output in `bytes`, which is empty, and copies the plain part there.
    fn decoder(self, bytes: &'a mut Vec<u8>) -> Option<Decoder<'a>> {
        // A page that has only nulls may have no text at all.
        let read =
            self.text.iter().position(|&byte| byte < 0x80).map_or(self.text.len(), |last| last + 1);
        let length = snap::raw::decompress_len(self.text).ok()?;
        (length / MAX_EXPANSION <= self.text.len()).then_some(())?;
        bytes.reserve_exact(self.plain.len() + length);
        bytes.extend_from_slice(self.plain);
        Some(Decoder {
            input: self.text,
            output: &mut bytes.spare_capacity_mut()[..length],
            read,
            written: 0,
        })
    }
}

/// Decompresses two pages, of which one may be empty. `None` if either is damaged.
#[allow(unsafe_code)]
pub fn decompress(pages: [Compressed<'_>; 2]) -> Option<[Vec<u8>; 2]> {
    let [mut one, mut other] = [Vec::new(), Vec::new()];
    let mut first = pages[0].decoder(&mut one)?;
    let mut second = pages[1].decoder(&mut other)?;
    while first.advance()? && second.advance()? {}
    let lengths = [first.finish()?, second.finish()?];
    let mut outputs = [one, other];
    for (output, length) in outputs.iter_mut().zip(lengths) {
        // SAFETY: its decoder has initialized this much of the spare capacity.
        unsafe { output.set_len(output.len() + length) };
    }
    Some(outputs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compressed(random: &mut fastrand::Rng) -> Vec<u8> {
        let mut bytes = Vec::new();
        let values = 1u64 << random.u32(..64);
        for _ in 0..random.usize(..300) {
            let piece = &random.u64(..values).to_le_bytes()[..random.usize(1..=8)];
            let repeats = if random.u8(..9) == 0 { random.usize(..40) } else { 1 };
            bytes.extend(piece.repeat(repeats));
        }
        snap::raw::Encoder::new().compress_vec(&bytes).unwrap()
    }

    #[test]
    fn agrees_with_the_library_on_whole_and_damaged_pages() {
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..6_000 {
            let mut texts = [compressed(&mut random), compressed(&mut random)];
            let damaged = &mut texts[round % 2];
            let index = random.usize(..damaged.len());
            match round % 3 {
                0 => {}
                1 => damaged[index] = random.u8(..),
                _ => damaged.truncate(index + 1),
            }
            let library = |text: &Vec<u8>| {
                let is_sane = snap::raw::decompress_len(text).ok()? < 1 << 20;
                let bytes =
                    is_sane.then(|| snap::raw::Decoder::new().decompress_vec(text).ok())??;
                Some([b"plain", &bytes[..]].concat())
            };
            let expected = library(&texts[0]).zip(library(&texts[1])).map(<[_; 2]>::from);
            let pages = texts.each_ref().map(|text| Compressed { plain: b"plain", text });
            assert_eq!(decompress(pages), expected, "round {round}");
        }
    }
}
