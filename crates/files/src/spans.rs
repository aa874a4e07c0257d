//! Copying short spans of text, which is most of reading and writing CSV.

/// Appends `text[start..end]`. One move of `N` bytes is much quicker than a call to copy fewer.
#[inline(always)]
pub(crate) fn push_span<const N: usize>(out: &mut Vec<u8>, text: &[u8], start: usize, end: usize) {
    match text[start..].first_chunk::<N>() {
        Some(block) if end - start <= N => {
            let length = out.len() + (end - start);
            out.extend_from_slice(block);
            out.truncate(length);
        }
        _ => out.extend_from_slice(&text[start..end]),
    }
}
