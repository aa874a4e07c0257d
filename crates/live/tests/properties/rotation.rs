//! No row is lost or doubled while files are appended to, renamed, cut and replaced under a job
//! that crashes, is stopped and is run again.
//!
//! The model knows nothing of nodes or checksums. It has the rows of each file's *life*, which
//! lasts through renames and copies until the rows are destroyed. The output must have every row of
//! each life once, except those that were destroyed or moved out before the job was sure to have
//! seen them.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use fastrand::Rng;
use thence_error::{ErrorKind, Result};
use thence_live::Options;
use thence_parser::Script;

use crate::harness::{cases, fused_session, options, run_job, scratch};

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Listed,
    /// Moved out after the job had seen it.
    Outside,
    /// The file's rows need not be read any more.
    Lost,
}

struct Life {
    path: PathBuf,
    place: Place,
    rows: Vec<u64>,
    /// How many rows the file had when the job last read to the end.
    taken: usize,
    /// Whether the file has been copied since the job last read to the end. No job could follow it
    /// through a further change.
    is_in_transit: bool,
    /// Whether the file has been renamed since the job last read to the end. A copy would keep
    /// neither its node nor its path.
    is_renamed: bool,
}

struct World {
    folder: tempfile::TempDir,
    rng: Rng,
    /// Whether the source is a folder, and not the one file `app`.
    is_folder: bool,
    extension: &'static str,
    lives: Vec<Life>,
    /// The last number used for a row id or a file name.
    counter: u64,
    history: Vec<String>,
}

fn append(path: &Path, text: &str) {
    fs::File::options().append(true).open(path).unwrap().write_all(text.as_bytes()).unwrap();
}

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut world = Self {
            folder: scratch(),
            is_folder: rng.u8(..3) > 0,
            extension: rng.choice(["csv", "jsonl"]).unwrap(),
            rng,
            lives: Vec::new(),
            counter: 100_000,
            history: vec![format!("seed {seed}")],
        };
        ["in", "old"].iter().for_each(|name| fs::create_dir(world.path(name)).unwrap());
        world.create(world.log(), Vec::new());
        world
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn log(&self) -> PathBuf {
        self.path(&format!("in/app.{}", self.extension))
    }

    fn number(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    /// Returns a new path within the source, which may sort before or after any other.
    fn listed_name(&mut self) -> PathBuf {
        let name = format!("in/{}{}.{}", self.rng.lowercase(), self.number(), self.extension);
        self.path(&name)
    }

    /// Returns new row ids, now and then enough to fill a fingerprint's head.
    fn fresh_rows(&mut self) -> Vec<u64> {
        let count = if self.rng.u8(..25) == 0 { 700 } else { self.rng.usize(1..6) };
        (0..count).map(|_| self.number()).collect()
    }

    fn lines(&self, rows: &[u64]) -> String {
        let line = |id| match self.extension {
            "csv" => format!("{id}\n"),
            _ => format!("{{\"id\":{id}}}\n"),
        };
        rows.iter().map(line).collect()
    }

    fn text(&self, rows: &[u64]) -> String {
        format!("{}{}", if self.extension == "csv" { "id\n" } else { "" }, self.lines(rows))
    }

    fn begin_life(&mut self, path: PathBuf, rows: Vec<u64>) {
        self.lives.push(Life {
            path,
            place: Place::Listed,
            rows,
            taken: 0,
            is_in_transit: false,
            is_renamed: false,
        });
    }

    /// Writes over any file at `path`, in place.
    fn create(&mut self, path: PathBuf, mut rows: Vec<u64>) {
        rows.extend(self.fresh_rows());
        fs::write(&path, self.text(&rows)).unwrap();
        self.begin_life(path, rows);
    }

    fn rename_over(&self, path: &Path, rows: &[u64]) {
        fs::write(self.path("next"), self.text(rows)).unwrap();
        fs::rename(self.path("next"), path).unwrap();
    }

    fn pick(&mut self, test: impl Fn(&Life) -> bool) -> Option<usize> {
        let fitting = (0..self.lives.len()).filter(|&index| test(&self.lives[index]));
        self.rng.choice(fitting.collect::<Vec<_>>())
    }

    fn pick_settled(&mut self) -> Option<usize> {
        self.pick(|life| life.place == Place::Listed && !life.is_in_transit)
    }

    fn note(&mut self, what: &str, life: usize) {
        let Life { path, rows, .. } = &self.lives[life];
        let name = path.strip_prefix(self.folder.path()).unwrap().display();
        self.history.push(format!("{what}: {name}, {} rows from {}", rows.len(), rows[0]));
    }

    fn grow(&mut self) {
        let life = self.pick(|life| life.place != Place::Lost).unwrap();
        let rows = self.fresh_rows();
        append(&self.lives[life].path, &self.lines(&rows));
        self.lives[life].rows.extend(rows);
        self.note("append", life);
    }

    /// Renames a file within the source or out of it, and may put a new one in its place.
    fn rotate(&mut self) {
        let Some(life) = self.pick_settled() else { return };
        let from = self.lives[life].path.clone();
        let number = self.number();
        let stays = self.is_folder && self.rng.bool();
        let to = match self.rng.bool() {
            _ if stays => self.listed_name(),
            true => from.with_added_extension(number.to_string()),
            false => self.path(&format!("old/{number}")),
        };
        self.note("rename", life);
        fs::rename(&from, &to).unwrap();
        let moved = &mut self.lives[life];
        moved.path = to;
        moved.is_renamed = true;
        if !stays {
            moved.place = if moved.taken > 0 { Place::Outside } else { Place::Lost };
        }
        self.note("    to", life);
        if !stays || self.rng.bool() {
            self.create(from, Vec::new());
        }
    }

    /// Destroys a file's rows, in one of the ways that leave others at its path.
    fn replace(&mut self) {
        let Some(life) = self.pick_settled() else { return };
        let path = self.lives[life].path.clone();
        let way = self.rng.u8(..3);
        self.note(["overwrite", "delete and create", "rename over"][usize::from(way)], life);
        self.lives[life].place = Place::Lost;
        if way == 2 {
            let rows = self.fresh_rows();
            self.rename_over(&path, &rows);
            return self.begin_life(path, rows);
        } else if way == 1 {
            fs::remove_file(&path).unwrap();
        }
        self.create(path, Vec::new());
    }

    fn copy_and_truncate(&mut self) {
        let Some(life) = self.pick_settled() else { return };
        let from = self.lives[life].path.clone();
        let number = self.number();
        let to = match self.is_folder {
            true => self.listed_name(),
            false => from.with_added_extension(number.to_string()),
        };
        self.note("copy and truncate", life);
        fs::copy(&from, &to).unwrap();
        let copied = &mut self.lives[life];
        copied.path = to;
        copied.is_in_transit = true;
        if !self.is_folder {
            copied.place = if copied.taken > 0 { Place::Outside } else { Place::Lost };
        }
        self.create(from, Vec::new());
        self.lives.last_mut().unwrap().is_in_transit = true;
    }

    /// Puts a longer copy in a file's place, as rsync does.
    fn extend_by_copy(&mut self) {
        let life = self.pick_settled().filter(|&life| !self.lives[life].is_renamed);
        let Some(life) = life else { return };
        let rows = self.fresh_rows();
        self.lives[life].rows.extend(rows);
        self.lives[life].is_in_transit = true;
        self.rename_over(&self.lives[life].path, &self.lives[life].rows);
        self.note("extend by a copy", life);
    }

    /// Makes a file that begins with another's rows: a second one, or one that takes its place.
    fn imitate(&mut self) {
        self.catch_up();
        let life = self.pick_settled().unwrap();
        let path = self.lives[life].path.clone();
        let mut rows = self.lives[life].rows.clone();
        if self.is_folder && self.rng.bool() {
            self.note("make a twin", life);
            let twin = self.listed_name();
            fs::copy(path, &twin).unwrap();
            self.begin_life(twin, rows);
        } else {
            self.note("rewrite the end", life);
            self.lives[life].place = Place::Lost;
            rows.pop();
            self.create(path, rows);
        }
        self.catch_up();
    }

    fn change(&mut self, is_running: bool) {
        match self.rng.u8(..if is_running { 8 } else { 12 }) {
            0..3 => self.grow(),
            3..6 => self.rotate(),
            6 if self.is_folder => {
                let path = self.listed_name();
                self.create(path, Vec::new());
                self.note("create", self.lives.len() - 1);
            }
            6..9 => self.replace(),
            9 => self.copy_and_truncate(),
            10 => self.extend_by_copy(),
            _ => self.imitate(),
        }
    }

    fn start(
        &mut self,
        follow: bool,
        fuse: isize,
        stop: Arc<AtomicBool>,
    ) -> JoinHandle<Result<bool>> {
        let source = if self.is_folder { self.path("in") } else { self.log() };
        let text = format!(
            "CREATE SOURCE a (id BIGINT) FROM '{}'; SELECT id FROM a WHERE survives()",
            source.display()
        );
        let options = Options {
            follow,
            rereads_replaced: true,
            ..options(self.path("out.csv"), Some(self.path("state")))
        };
        let is_large = self.lives.iter().any(|life| life.rows.len() > 100);
        let part_bytes =
            if is_large { self.rng.usize(1_000..5_000) } else { self.rng.usize(8..80) };
        let work = move || {
            let script = Script::parse("test", &text).unwrap();
            run_job(fused_session(part_bytes, fuse), &script, options, stop)
        };
        std::thread::Builder::new().stack_size(16 << 20).spawn(work).unwrap()
    }

    fn join(&mut self, job: JoinHandle<Result<bool>>) {
        match job.join().unwrap() {
            Err(error) if error.kind == ErrorKind::Foreign => {
                // A row may have been half written.
                append(&self.path("out.csv"), "10");
                self.history.push("it crashes".to_owned());
            }
            Err(error) if error.kind != ErrorKind::Cancelled => self.fail(&format!("{error:?}")),
            _ => {}
        }
    }

    fn fail(&self, what: &str) -> ! {
        panic!("{what}\n{}", self.history.join("\n"))
    }

    fn output(&self) -> BTreeMap<u64, usize> {
        let text = fs::read_to_string(self.path("out.csv")).unwrap_or_default();
        let mut counts = BTreeMap::new();
        for id in text.lines().filter_map(|line| line.parse().ok()) {
            *counts.entry(id).or_default() += 1;
        }
        counts
    }

    /// For each row, the least and the most times that it may be in the output.
    fn bounds(&self) -> BTreeMap<u64, (usize, usize)> {
        let mut bounds = BTreeMap::<u64, (usize, usize)>::new();
        for life in &self.lives {
            for (index, id) in life.rows.iter().enumerate() {
                let (least, most) = bounds.entry(*id).or_default();
                *least += usize::from(life.place != Place::Lost || index < life.taken);
                *most += 1;
            }
        }
        bounds
    }

    fn missing(&self) -> Option<u64> {
        let output = self.output();
        let mut bounds = self.bounds().into_iter();
        bounds.find(|(id, (least, _))| output.get(id).unwrap_or(&0) < least).map(|(id, _)| id)
    }

    /// Runs the job to the end of its input, and checks all its output.
    fn catch_up(&mut self) {
        self.history.push("run to the end".to_owned());
        let job = self.start(false, isize::MAX, Arc::default());
        self.join(job);
        let bounds = self.bounds();
        for (id, count) in self.output() {
            if bounds.get(&id).is_none_or(|(_, most)| count > *most) {
                self.fail(&format!("the row {id} is there {count} times"));
            }
        }
        self.missing().inspect(|id| self.fail(&format!("the row {id} is missing")));
        for life in self.lives.iter_mut().filter(|life| life.place != Place::Lost) {
            life.taken = life.rows.len();
            life.is_in_transit = false;
            life.is_renamed = false;
        }
    }

    fn crash(&mut self) {
        self.history.push("run with a fuse".to_owned());
        let fuse = self.rng.isize(0..5);
        let job = self.start(false, fuse, Arc::default());
        self.join(job);
    }

    /// Changes files while the job follows them, and then lets it crash or catch up.
    fn follow(&mut self) {
        self.history.push("follow".to_owned());
        let stop = Arc::<AtomicBool>::default();
        let fuse = if self.rng.bool() { self.rng.isize(0..8) } else { isize::MAX };
        let job = self.start(true, fuse, stop.clone());
        for _ in 0..self.rng.usize(1..4) {
            if self.rng.bool() {
                self.await_rows(&job);
            }
            self.change(true);
        }
        if self.rng.bool() {
            self.await_rows(&job);
        }
        stop.store(true, Ordering::Relaxed);
        self.join(job);
        self.history.push("stop".to_owned());
    }

    fn await_rows(&self, job: &JoinHandle<Result<bool>>) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while let Some(id) = self.missing().filter(|_| !job.is_finished()) {
            if Instant::now() > deadline {
                self.fail(&format!("the row {id} has not come"));
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

fn run_schedule(seed: u64) {
    let mut world = World::new(seed);
    for _ in 0..4 {
        match world.rng.u8(..5) {
            0 => world.follow(),
            1 | 2 => world.crash(),
            _ => world.catch_up(),
        }
        (0..world.rng.usize(1..4)).for_each(|_| world.change(false));
    }
    world.catch_up();
}

#[test]
fn rows_come_once_however_their_files_are_rotated() {
    // A job that follows mostly waits, so several schedules run at once.
    const THREADS: usize = 4;
    std::thread::scope(|scope| {
        for first in 0..THREADS {
            scope.spawn(move || cases(40).skip(first).step_by(THREADS).for_each(run_schedule));
        }
    });
}
