//! The progress bar.

use std::io::IsTerminal;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

/// A job that ends within one tick shows no bar.
const TICK: Duration = Duration::from_millis(200);

/// Runs `job`, showing `fraction` on standard error if there is one and that is a terminal.
pub fn show<T>(fraction: Option<impl Fn() -> f64 + Sync>, job: impl FnOnce() -> T) -> T {
    let Some(fraction) = fraction.filter(|_| std::io::stderr().is_terminal()) else {
        return job();
    };
    let (running, ended) = channel::<()>();
    let fraction = &fraction;
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let style = ProgressStyle::with_template("{wide_bar} {percent:>3}%  {elapsed}");
            let bar = ProgressBar::new(1_000).with_style(style.expect("the template is valid"));
            while ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                bar.set_position((fraction() * 990.0) as u64);
                bar.tick();
            }
            bar.finish_and_clear();
        });
        let _running = running;
        job()
    })
}
