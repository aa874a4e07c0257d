//! Parquet's encoding for small integers: runs of one value, between bit-packed groups of eight.

/// Appends the encoding of `values`, each repeated by its entry of `lengths`, or once.
pub(super) fn encode(values: &[u32], lengths: Option<&[u32]>, width: u32, out: &mut Vec<u8>) {
    match lengths {
        Some(lengths) => encode_runs(values, lengths, width, out),
        None => encode_singles(values, width, out),
    }
}

fn encode_runs(values: &[u32], lengths: &[u32], width: u32, out: &mut Vec<u8>) {
    let mut literals = Vec::new();
    let mut lengths = lengths.iter();
    for alike in values.chunk_by(|a, b| a == b) {
        let count = lengths.by_ref().take(alike.len()).sum::<u32>() as usize;
        // A run can begin only after a whole number of groups.
        let padding = literals.len().wrapping_neg() % 8;
        let is_run = count >= padding + 8;
        literals.resize(literals.len() + if is_run { padding } else { count }, alike[0]);
        if is_run {
            push_literals(&literals, width, out);
            literals.clear();
            push_run(alike[0], count - padding, width, out);
        }
    }
    push_literals(&literals, width, out);
}

/// Looks for a run only where a group would begin, and takes it if it saves more than its header.
fn encode_singles(values: &[u32], width: u32, out: &mut Vec<u8>) {
    let mut written = 0;
    let mut next = 0;
    while let Some(group) = values[next..].first_chunk::<8>() {
        let alike = || values[next..].iter().take_while(|&&value| value == group[0]).count();
        let count = if *group == [group[0]; 8] { alike() } else { 0 };
        if count * (width as usize) < 32 {
            next += 8;
            continue;
        }
        push_literals(&values[written..next], width, out);
        push_run(group[0], count, width, out);
        next += count;
        written = next;
    }
    push_literals(&values[written..], width, out);
}

fn push_run(value: u32, count: usize, width: u32, out: &mut Vec<u8>) {
    push_varint(out, count << 1);
    out.extend_from_slice(&value.to_le_bytes()[..width.div_ceil(8) as usize]);
}

/// Only the last literals of a page may stop short of a whole group.
fn push_literals(literals: &[u32], width: u32, out: &mut Vec<u8>) {
    // Some readers keep the number of groups in one byte.
    for literals in literals.chunks(63 * 8) {
        let groups = literals.len().div_ceil(8);
        push_varint(out, groups << 1 | 1);
        let end = out.len() + groups * width as usize;
        let mut word = 0u64;
        let mut bits = 0;
        for &value in literals {
            word |= u64::from(value) << bits;
            bits += width;
            if bits >= 32 {
                out.extend_from_slice(&(word as u32).to_le_bytes());
                word = word >> 32;
                bits = bits - 32;
            }
        }
        out.extend_from_slice(&word.to_le_bytes());
        out.resize(end, 0);
    }
}

fn push_varint(out: &mut Vec<u8>, mut value: usize) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}
