//! The dialect by example, and tables against models. `THENCE_CASES` runs more random cases.

mod client;
mod concurrency;
mod descriptions;
mod indexes;
mod model;
mod planning;
mod prepared;
mod scripts;
mod serial;
mod simulation;

#[test]
fn every_script_passes_with_ample_memory_and_with_almost_none() {
    let ample = thence_runtime::Resources::new(Some(1 << 30), Some(2), None);
    let scant = thence_runtime::Resources {
        memory: 200_000,
        workers: 3,
        part_bytes: 20_000,
        ..ample.clone()
    };
    client::with_room(move || scripts::run_all(&[ample, scant], None));
}
