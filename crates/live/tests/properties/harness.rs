//! Running one script as a batch, and as a stream in several ways.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering};
use std::time::Duration;

use arrow::array::{ArrayRef, BooleanArray};
use arrow::datatypes::DataType;
use fastrand::Rng;
use thence_engine::Session;
use thence_error::{Error, ErrorKind, Result};
use thence_files::output::{Target, WriteOptions};
use thence_functions::Foreign;
use thence_live::{Options, Output, StreamJob};
use thence_parser::Script;
use thence_runtime::Resources;

pub fn cases(usual: usize) -> std::ops::Range<u64> {
    thence_simulation::seeds(usual as u64)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Feeding {
    Whole,
    /// Files, a few rows at a time.
    Pieces,
    /// Pipes, each written at its own pace and cut anywhere.
    Pipes,
    /// Pieces, with a checkpoint after every step, failing again and again until it ends.
    Crashes,
}

pub struct Case {
    pub folder: tempfile::TempDir,
    pub script: String,
    pub tables: [String; 2],
    pub drops_late: bool,
}

fn file(path: PathBuf) -> WriteOptions {
    WriteOptions::new(Target::File(path), None, None).unwrap()
}

/// Returns a temporary folder, in memory if possible, since that makes checkpoints quicker.
pub fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

/// Returns a session with a function `survives()`, which fails with "crash" once it has been called
/// `fuse` times.
pub fn fused_session(part_bytes: usize, fuse: isize) -> Session {
    let resources = Resources { part_bytes, ..Resources::new(Some(1 << 30), Some(2), None) };
    let mut session = Session::new(resources, None).unwrap();
    let fuse = AtomicIsize::new(fuse);
    let function = Foreign {
        name: "survives".into(),
        returns: DataType::Boolean,
        is_pure: false,
        handle: Box::new(()),
    };
    session.catalog.definitions.add_function(function).unwrap();
    session.caller = Some(Arc::new(move |_, _, rows| match fuse.fetch_sub(1, Ordering::Relaxed) {
        1.. => Ok(Arc::new(BooleanArray::from(vec![true; rows])) as ArrayRef),
        _ => Err(Error::new(ErrorKind::Foreign, "crash")),
    }));
    session
}

/// Returns a job's options, with a checkpoint after every step if `checkpoint` is given.
pub fn options(output: PathBuf, checkpoint: Option<PathBuf>) -> Options {
    Options {
        output: Output::Write(file(output)),
        follow: false,
        rereads_replaced: false,
        checkpoint,
        pipeline: None,
        interval: Some(Duration::ZERO),
        drops_late: false,
        late_file: None,
        rejects: None,
        idle_timeout: None,
        shard: None,
        status: None,
    }
}

/// Runs a script's last statement as a stream. Returns whether the input has ended.
pub fn run_job(
    mut session: Session,
    script: &Script,
    options: Options,
    stop: Arc<AtomicBool>,
) -> Result<bool> {
    let job = StreamJob::new(options, &mut session, stop, Arc::new(|_| {}))?;
    let (query, definitions) = script.statements.split_last().unwrap();
    for statement in definitions {
        session.execute(statement, &WriteOptions::new(Target::Stdout, None, None)?)?;
    }
    job.run(&session, query).map(|report| report.has_ended)
}

impl Case {
    pub fn new(script: &str, tables: [String; 2]) -> Self {
        let folder = scratch();
        for (name, text) in ["a.csv", "b.csv"].iter().zip(&tables) {
            fs::write(folder.path().join(name), text).unwrap();
        }
        Self { folder, script: script.to_owned(), tables, drops_late: false }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Returns a session and the case's script, in which each result row goes through `survives()`.
    fn session(&self, ending: &str, part_bytes: usize, fuse: isize) -> (Session, Script) {
        let session = fused_session(part_bytes, fuse);
        let (definitions, query) = self.script.rsplit_once(";\n").unwrap();
        let mut text = format!("{definitions}; SELECT * FROM ({query}) WHERE survives()");
        for name in ["a", "b"] {
            text = text.replace(
                &format!("{{{name}}}"),
                self.path(&format!("{name}.{ending}")).to_str().unwrap(),
            );
        }
        (session, Script::parse("test", &text).unwrap())
    }

    pub fn batch(&self) -> String {
        let (mut session, script) = self.session("csv", 1 << 20, isize::MAX);
        for statement in &script.statements {
            session.execute(statement, &file(self.path("batch.csv"))).unwrap();
        }
        fs::read_to_string(self.path("batch.csv")).unwrap()
    }

    fn run(
        &self,
        (session, script): (Session, Script),
        checkpoint: Option<PathBuf>,
        stops_after: Option<Duration>,
    ) -> Result<bool> {
        let options = Options {
            drops_late: self.drops_late,
            late_file: self.drops_late.then(|| file(self.path("late.csv"))),
            ..options(self.path("out.csv"), checkpoint)
        };
        let stop = Arc::<AtomicBool>::default();
        if let Some(pause) = stops_after {
            let stop = stop.clone();
            std::thread::spawn(move || {
                std::thread::sleep(pause);
                stop.store(true, Ordering::Relaxed);
            });
        }
        run_job(session, &script, options, stop)
    }

    pub fn stream(&self, feeding: Feeding, rng: &mut Rng) -> String {
        let bytes = rng.usize(30..400);
        let about = format!("{feeding:?}: {}", self.script.rsplit(";\n").next().unwrap());
        match feeding {
            Feeding::Whole => assert!(
                self.run(self.session("csv", 1 << 20, isize::MAX), None, None).expect(&about)
            ),
            Feeding::Pieces => {
                assert!(self.run(self.session("csv", bytes, isize::MAX), None, None).expect(&about))
            }
            Feeding::Pipes => {
                for (name, text) in ["a.pipe", "b.pipe"].iter().zip(&self.tables) {
                    trickle(&self.path(name), text.clone(), rng.fork());
                }
                assert!(
                    self.run(self.session("pipe", bytes, isize::MAX), None, None).expect(&about)
                );
            }
            Feeding::Crashes => {
                for attempt in 0.. {
                    // A stop comes at any step, even one that gives no rows.
                    let pause = rng.bool().then(|| Duration::from_micros(rng.u64(0..40_000)));
                    match self.run(
                        self.session("csv", bytes, rng.isize(0..4 + 2 * attempt)),
                        Some(self.path("state")),
                        pause,
                    ) {
                        Ok(true) => break,
                        Ok(false) => {}
                        Err(error) => assert_eq!(error.message, "crash", "{about}"),
                    }
                    // A row may have been half written.
                    _ = fs::File::options()
                        .append(true)
                        .open(self.path("out.csv"))
                        .map(|mut out| out.write_all(b"torn,"));
                }
            }
        }
        fs::read_to_string(self.path("out.csv")).unwrap()
    }

    pub fn late(&self) -> String {
        fs::read_to_string(self.path("late.csv")).unwrap()
    }
}

fn trickle(path: &Path, text: String, mut rng: Rng) {
    assert!(std::process::Command::new("mkfifo").arg(path).status().unwrap().success());
    let path = path.to_owned();
    let pace = rng.u64(1..900);
    std::thread::spawn(move || {
        let mut pipe = fs::File::options().write(true).open(path).unwrap();
        let mut rest = text.as_bytes();
        // The first pause is long enough to end the sample.
        let mut pause = Duration::from_millis(8);
        while let Some(piece) =
            rest.split_off(..rng.usize(1..120).min(rest.len())).filter(|piece| !piece.is_empty())
        {
            _ = pipe.write_all(piece);
            std::thread::sleep(pause);
            pause = if text.len() - rest.len() > 200 {
                Duration::from_micros(rng.u64(0..pace))
            } else {
                pause
            };
        }
    });
}

/// The rows that stand once those with `_retract` have taken theirs away.
pub fn withdrawn(text: &str) -> String {
    let mut lines = text.lines();
    let Some(header) = lines.next().and_then(|header| header.strip_suffix(",_retract")) else {
        return text.to_owned();
    };
    let mut rows = vec![header];
    for (row, retracts) in lines.map(|line| line.rsplit_once(',').unwrap()) {
        match retracts {
            "true" => {
                _ = rows
                    .remove(rows.iter().rposition(|earlier| *earlier == row).expect("it was given"))
            }
            _ => rows.push(row),
        }
    }
    rows.join("\n")
}

pub fn sorted(text: &str) -> Vec<String> {
    let mut lines: Vec<String> = text.lines().map(str::to_owned).collect();
    lines[1..].sort();
    lines
}

/// Whether two lists of CSV lines are equal, except in the last digits of floats.
pub fn close(ours: &[String], theirs: &[String]) -> bool {
    let is_near = |(a, b): (&str, &str)| {
        a == b
            || a.parse::<f64>()
                .ok()
                .zip(b.parse::<f64>().ok())
                .is_some_and(|(a, b)| (a - b).abs() < 1e-9)
    };
    let agree = |(a, b): (&String, &String)| {
        a.split(',').count() == b.split(',').count() && a.split(',').zip(b.split(',')).all(is_near)
    };
    ours.len() == theirs.len() && ours.iter().zip(theirs).all(agree)
}
