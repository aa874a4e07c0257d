//! Keeps the allocator's spare pages from taking the process past `--memory`.
//!
//! mimalloc holds on to a freed page for a second, in case it is wanted again. That is much of its
//! speed, but a job whose buffers change size can leave a third of its limit in such pages.

use std::sync::Once;
use std::thread;
use std::time::Duration;

/// A job touches new memory no faster than this many bytes in a millisecond.
const FASTEST_GROWTH: usize = 4 << 20;

/// Under this limit, the unused parts of huge pages matter more than their speed. They add about
/// 30 MB, and save up to a tenth of a job's time.
const LEAST_FOR_HUGE_PAGES: usize = 512 << 20;

#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn use_small_pages() {
    let [on, unused]: [libc::c_ulong; 2] = [1, 0];
    // SAFETY: this option takes only integers, and changes no contents of memory.
    unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, on, unused, unused, unused) };
}

#[cfg(not(target_os = "linux"))]
fn use_small_pages() {}

/// Gives spare pages back to the system whenever the process has more than `limit` bytes.
pub fn trim_beyond(limit: usize) {
    static STARTED: Once = Once::new();
    if limit < LEAST_FOR_HUGE_PAGES {
        use_small_pages();
    }
    let watch = move || {
        let mut after_trimming = 0;
        while let Some(resident) = thence_runtime::resident_bytes() {
            let room = limit.saturating_sub(resident);
            if room == 0 && resident != after_trimming {
                mimalloc::collect(true);
                after_trimming = thence_runtime::resident_bytes().unwrap_or(0);
            }
            thread::sleep(Duration::from_millis((room / FASTEST_GROWTH).max(2) as u64));
        }
    };
    // Without the thread, the job is only less tidy.
    STARTED.call_once(|| _ = thread::Builder::new().name("trim".into()).spawn(watch));
}
