//! The dialect by example, and tables against models. `THENCE_CASES` runs more random cases.

mod client;
mod concurrency;
mod descriptions;
mod indexes;
mod memory;
mod model;
mod planning;
mod prepared;
mod scripts;
mod serial;
mod simulation;

#[test]
fn every_script_passes_with_ample_memory_and_with_almost_none() {
    let ample = thence_runtime::Resources::new(Some(1 << 30), Some(2), None);
    let scant = memory::scant();
    let pool = scant.memory_pool.clone();
    client::with_room(move || scripts::run_all(&[ample, scant], None));
    assert!(pool.spilled_bytes() > 0);
}
