//! Seeded fuzzing of the readers. `THENCE_CASES=1000000` runs more of it.

mod delimited;
mod encodings;
mod times;

use fastrand::Rng;

fn generators(usual: u64) -> impl Iterator<Item = Rng> {
    thence_simulation::seeds(usual).map(Rng::with_seed)
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// Damages `bytes` in a few places, by deleting a range, repeating it or replacing it with one of
/// `pieces`.
fn damage(bytes: &mut Vec<u8>, pieces: &[&[u8]], rng: &mut Rng) {
    for _ in 0..rng.usize(1..5) {
        let start = rng.usize(..=bytes.len());
        let range = start..bytes.len().min(start + rng.usize(..6));
        let replacement = match rng.u8(..4) {
            0 => Vec::new(),
            1 => bytes[range.clone()].repeat(rng.usize(2..6)),
            _ => pick(rng, pieces).to_vec(),
        };
        bytes.splice(range, replacement);
    }
}
