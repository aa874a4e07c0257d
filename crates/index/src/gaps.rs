//! Rows that are few and far between, as Rice codes of the gaps: a quotient in unary, then the rest.
//!
//! A roaring bitmap spends 16 bits on each such row, and 64 on each 65,536 rows that have any. This
//! comes within a bit or two of the least that any code could.

/// How many low bits of a gap are written plainly, for `count` rows among `all`.
fn width(count: usize, all: u32) -> u32 {
    (all as usize * 2 / 3 / count.max(1)).max(1).ilog2()
}

pub fn encode(rows: &[u32], all: u32, out: &mut Vec<u8>) {
    let width = width(rows.len(), all);
    let mut next = 0;
    let mut word = 0u64;
    let mut bits = 0;
    for &row in rows {
        let gap = row - std::mem::replace(&mut next, row + 1);
        for (value, length) in
            [(0, gap >> width), (u64::from(gap & ((1 << width) - 1)) << 1 | 1, width + 1)]
        {
            word = word | value << bits;
            bits = bits + length;
            while bits >= 8 {
                out.push(word as u8);
                word = word >> 8;
                bits = bits - 8;
            }
        }
    }
    out.extend((bits > 0).then_some(word as u8));
}

/// Stops early if the bytes do.
pub fn decode(bytes: &[u8], count: usize, all: u32, mut each: impl FnMut(u32)) {
    let peek = |bit: usize| {
        let rest = bytes.get(bit / 8..).unwrap_or_default();
        let word = rest
            .first_chunk()
            .copied()
            .unwrap_or_else(|| std::array::from_fn(|place| rest.get(place).copied().unwrap_or(0)));
        u64::from_le_bytes(word) >> (bit % 8)
    };
    let width = width(count, all);
    let mut bit = 0;
    let mut next = 0u32;
    for _ in 0..count {
        let start = bit;
        while peek(bit) == 0 {
            bit += 56;
            if bit >= bytes.len() * 8 {
                return;
            }
        }
        bit += peek(bit).trailing_zeros() as usize;
        let gap = ((bit - start) as u32) << width | (peek(bit + 1) & ((1 << width) - 1)) as u32;
        bit += 1 + width as usize;
        each(next.wrapping_add(gap));
        next = next.wrapping_add(gap).wrapping_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_come_back() {
        let crowded: Vec<u32> = (0..900).chain([4_999_999]).collect();
        for (rows, all) in [
            (vec![0], 1),
            (vec![7, 8, 70], 100),
            (vec![u32::MAX - 1], u32::MAX),
            (crowded, 5_000_000),
        ] {
            let mut bytes = Vec::new();
            let mut back = Vec::new();
            encode(&rows, all, &mut bytes);
            decode(&bytes, rows.len(), all, |row| back.push(row));
            assert_eq!(back, rows);
        }
    }
}
