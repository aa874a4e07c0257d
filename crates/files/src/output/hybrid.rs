//! Parquet's encoding for small integers: runs of one value, between bit-packed groups of eight.

/// Appends the encoding of `values`, each repeated by its entry of `lengths`, or once.
pub(super) fn encode(values: &[u32], lengths: Option<&[u32]>, width: u32, out: &mut Vec<u8>) {
    let mut literals: Vec<u32> = Vec::new();
    let mut next = 0;
    while let Some(&value) = values.get(next) {
        let alike = values[next..].iter().take_while(|&&other| other == value).count();
        let mut count =
            lengths.map_or(alike, |all| all[next..next + alike].iter().sum::<u32>() as usize);
        next += alike;
        // A run can begin only after a whole number of groups.
        let padding = literals.len().wrapping_neg() % 8;
        if count >= padding + 8 {
            literals.resize(literals.len() + padding, value);
            count -= padding;
            flush(&mut literals, width, out);
            push_varint(out, count << 1);
            out.extend_from_slice(&value.to_le_bytes()[..width.div_ceil(8) as usize]);
        } else if count == 1 {
            literals.push(value);
        } else {
            literals.resize(literals.len() + count, value);
        }
    }
    literals.resize(literals.len().next_multiple_of(8), 0);
    flush(&mut literals, width, out);
}

fn flush(literals: &mut Vec<u32>, width: u32, out: &mut Vec<u8>) {
    // Some readers keep the number of groups in one byte.
    for literals in literals.chunks(63 * 8) {
        push_varint(out, (literals.len() / 8) << 1 | 1);
        let (mut word, mut bits) = (0u64, 0);
        for &value in literals {
            word |= u64::from(value) << bits;
            bits += width;
            if bits >= 32 {
                out.extend_from_slice(&(word as u32).to_le_bytes());
                (word, bits) = (word >> 32, bits - 32);
            }
        }
        out.extend_from_slice(&word.to_le_bytes()[..bits as usize / 8]);
    }
    literals.clear();
}

fn push_varint(out: &mut Vec<u8>, mut value: usize) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}
