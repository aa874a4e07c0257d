//! The progress bar, and the note that says why a job is slow.

use std::io::IsTerminal;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use thence_runtime::Progress;

use crate::terminal::note;

/// A job that ends within one tick shows no bar.
const TICK: Duration = Duration::from_millis(200);

/// How long a job runs before its first note. Each later one waits until it has run four times as
/// long.
const PATIENCE: Duration = Duration::from_secs(2);

/// Runs `job`, and shows any `progress` on standard error. Only a terminal gets a bar.
pub fn show<T>(progress: Option<&Progress>, job: impl FnOnce() -> T) -> T {
    let Some(progress) = progress else { return job() };
    let (running, ended) = channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let started = Instant::now();
            let mut next_note = PATIENCE;
            let style = ProgressStyle::with_template("{wide_bar} {percent:>3}%  {elapsed}");
            let bar = if std::io::stderr().is_terminal() {
                ProgressBar::new(1_000)
            } else {
                ProgressBar::hidden()
            };
            let bar = bar.with_style(style.expect("the template is valid"));
            while ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                bar.set_position((progress.fraction() * 990.0) as u64);
                bar.tick();
                if let Some(why) = progress.why_slow().filter(|_| started.elapsed() >= next_note) {
                    bar.suspend(|| note(&why));
                    next_note = 4 * started.elapsed();
                }
            }
            bar.finish_and_clear();
        });
        let _running = running;
        job()
    })
}
