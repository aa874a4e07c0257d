//! Threads that stand for processes, of which one runs at a time, in a seeded order.

use std::sync::{Condvar, Mutex};

use fastrand::Rng;

struct State {
    rng: Rng,
    running: usize,
    alive: Vec<usize>,
    /// Counts the steps of all processes.
    clock: u64,
    /// A process gives way at one step in this many.
    stint: usize,
}

pub struct Turns {
    state: Mutex<State>,
    changed: Condvar,
}

impl State {
    fn choose(&mut self) {
        self.running = self.rng.choice(&self.alive).copied().unwrap_or_default();
    }
}

impl Turns {
    pub fn new(processes: usize, mut rng: Rng) -> Self {
        let stint = [2, 6, 25, 100][rng.usize(..4)];
        let state = State { rng, running: 0, alive: (0..processes).collect(), clock: 0, stint };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    /// May give way to another process. Returns the step count, once it is this process's turn
    /// again.
    pub fn step(&self, process: usize) -> u64 {
        let is_waiting = |state: &mut State| state.running != process;
        let mut state = self.changed.wait_while(self.state.lock().unwrap(), is_waiting).unwrap();
        let stint = state.stint;
        if state.rng.usize(..stint) == 0 {
            state.choose();
            self.changed.notify_all();
            state = self.changed.wait_while(state, is_waiting).unwrap();
        }
        state.clock += 1;
        state.clock
    }

    /// Runs a process. The others go on once it has ended, even if it panics.
    pub fn run<T>(&self, process: usize, work: impl FnOnce() -> T) -> T {
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        let mut state = self.state.lock().unwrap();
        state.alive.retain(|alive| *alive != process);
        if state.running == process {
            state.choose();
        }
        self.changed.notify_all();
        drop(state);
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}
