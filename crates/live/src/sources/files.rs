//! The files of one source, in a job that follows them or has a checkpoint.
//!
//! A *survey* lists them, has [`identity`](crate::identity) say which is which, and reads what is
//! new: first in the files that it knew, and then in the others by their paths. A job that does not
//! follow makes one survey. One that does repeats it, and in between polls the file that last had
//! rows.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use thence_error::{Error, ErrorKind, Result, Retry, Setting, lock, message};
use thence_files::input::Member;
use thence_plan::file_table::Flow;
use thence_runtime::cancellation::cancelled;
use thence_runtime::{Pool, retry};

use super::decoder::SourceDecoder;
use super::file::{FileReadOptions, FileReader, KEPT_HEAD_BYTES, ReadOutcome};
use super::heads::{Heads, SETTLED};
use super::inlet::PullMode;
use super::{Waker, inlet};
use crate::identity::matching::{Reconciliation, UnrecordedFile, reconcile};
use crate::identity::{
    FileId, Handle, Handles, Ledger, Record, Root, Sighting, Whereabouts, now, sight, start_again,
};
use crate::operators::Lane;

const POLL: Duration = Duration::from_millis(2);
/// A new file that begins like an open one waits this long, in case it is the copy in a
/// copy-and-truncate rotation.
const COPY_WAIT: Duration = Duration::from_secs(1);
/// A deleted file is closed once nothing has been written to it for this long.
const LINGER: Duration = Duration::from_secs(10);
/// After a restart, this many of the latest files are opened even if they have nothing new.
const REOPENED: usize = 4;

/// Whether a followed file is the one that its writer is appending to.
#[derive(Clone, Copy, PartialEq)]
enum Generation {
    Current,
    /// The writer has gone on to another file.
    Superseded,
}

struct TrackedFiles<'f> {
    decoder: &'f SourceDecoder,
    pool: &'f Pool,
    heads: Weak<Heads>,
    follows: bool,
    reader: FileReader<'f>,
    handles: Handles,
    /// The files that the query was planned with, by listed path. Empty if the source is followed.
    planned: HashMap<PathBuf, Member<'f>>,
    /// The file that last had rows.
    current: Option<FileId>,
    is_first_survey: bool,
    shown_notices: HashSet<String>,
}

impl<'f> TrackedFiles<'f> {
    fn heads(&self) -> Result<Arc<Heads>> {
        let heads = self.heads.upgrade();
        heads.filter(|heads| !heads.stop.load(Ordering::Relaxed)).ok_or_else(cancelled)
    }

    fn record(&self, id: FileId) -> &Record {
        &self.reader.ledger.records()[&id]
    }

    fn notify(&self, notice: &str) {
        self.heads.upgrade().inspect(|heads| (heads.notify)(notice.into()));
    }

    /// Fails on files whose rows may be read twice or never. With `--replaced read`, gives notices
    /// instead.
    fn report(&mut self, matched: &Reconciliation, heads: &Heads) -> Result<()> {
        let label = |id: &FileId| {
            let path = &self.record(*id).path;
            let here = std::env::current_dir().unwrap_or_default();
            path.strip_prefix(here).unwrap_or(path).to_string_lossy().into_owned()
        };
        let refusal = |message: &str, name: &str, condition: &str| {
            Err(Error::new(ErrorKind::Usage, message).in_file(name).help(message!(
                "{}, pass {}; otherwise put it back as it was, or {}",
                condition,
                Setting::Replaced.to("read"),
                start_again()
            )))
        };
        if !heads.rereads_replaced {
            let if_new = "if all its rows are new";
            if let Some(id) = matched.replaced.first() {
                let message = "this file has changed since its rows were taken: it has been replaced or cut short";
                return refusal(message, &label(id), if_new);
            } else if let Some(path) = matched.repeated.first() {
                let message = "this file has been replaced by one that begins with all the same rows, and the first still exists";
                return refusal(message, &path.to_string_lossy(), if_new);
            } else if let Some(id) = matched.lost.first() {
                let message =
                    "the input has changed: this file has gone before it was read to its end";
                return refusal(message, &label(id), "to go on without it");
            }
        }
        for name in matched.replaced.iter().map(label) {
            self.notify(&format!(
                "{name} has been replaced or cut short, so it is read from its start"
            ));
        }
        for name in matched.lost.iter().map(label) {
            self.notify(&format!("{name} has gone before it was read to its end"));
        }
        for path in &matched.links {
            let notice =
                format!("{} is a link to another of the files, which is read once", path.display());
            if self.shown_notices.insert(notice.clone()) {
                self.notify(&notice);
            }
        }
        Ok(())
    }

    /// Returns the open file that `file` may be a copy of: one that begins alike and is at least as
    /// long.
    fn original_of(&self, file: &Sighting) -> Result<Option<FileId>> {
        let may_be = |(id, held): &(&FileId, &Handle)| {
            let original = self.record(**id);
            original.rows > 0
                && held.stamp.node != file.stamp.node
                && !held.head.is_empty()
                && (original.is_present() || file.stamp.length <= original.fingerprint.length)
                && file.stamp.length <= held.stamp.length.max(original.stamp.length)
        };
        let mut candidates = self.handles.0.iter().filter(may_be).peekable();
        if candidates.peek().is_none() || file.is_named_as_compressed() {
            return Ok(None);
        }
        let head = file.open()?.content.read(0, KEPT_HEAD_BYTES)?;
        let agrees = |held: &Handle| head.starts_with(&held.head) || held.head.starts_with(&head);
        Ok(candidates.find(|(_, held)| agrees(held)).map(|(id, _)| *id))
    }

    /// Adds the new files to the ledger, up to the first that may yet turn out to be a known one.
    fn admit(&mut self, matched: &mut Reconciliation) -> Result<()> {
        for UnrecordedFile { sighting, rotated_from } in std::mem::take(&mut matched.new) {
            let stamp = sighting.stamp;
            let mut record = Record { path: sighting.path.clone(), stamp, ..Record::default() };
            if let Some(path) = rotated_from {
                let whereabouts = Whereabouts::MovedOut(sighting.path.clone());
                record = Record { path, whereabouts, departed: now(), ..record };
            } else if self.follows {
                if sighting.is_named_as_compressed() && !stamp.is_older_than(SETTLED) {
                    break;
                }
                let is_young = !stamp.is_older_than(COPY_WAIT);
                let original = match is_young || !matched.replaced.is_empty() {
                    true => self.original_of(&sighting)?,
                    false => None,
                };
                match original.map(|id| (id, self.record(id))) {
                    // It was copied a little before the last rows that were read were written.
                    Some((id, cut))
                        if matched.replaced.contains(&id) && cut.path != record.path =>
                    {
                        record.fingerprint = sighting.open()?.fingerprint_of_all()?;
                        record.rows = cut.rows;
                        record.is_drained = true;
                        record.was_renamed = true;
                    }
                    Some((_, original)) if is_young && original.is_present() => break,
                    _ => {}
                }
            }
            matched.known.insert(self.reader.ledger.add(record), sighting);
        }
        Ok(())
    }

    /// Reads through a handle, which is then kept.
    fn read(
        &mut self,
        id: FileId,
        mut handle: Handle,
        options: FileReadOptions<'_>,
    ) -> Result<ReadOutcome> {
        let before = self.record(id).fingerprint.length;
        let progress = self.reader.read(id, &mut handle, options);
        if self.record(id).fingerprint.length > before && handle.text.is_some() {
            self.current = Some(id);
        }
        self.handles.keep(id, handle);
        progress
    }

    /// Reads a file that is not followed. Its last line may lack an end, or be half written.
    fn read_to_end(&mut self, id: FileId, file: &Sighting, planned_at: i64) -> Result<()> {
        let stamp = file.stamp;
        let is_as_planned =
            !stamp.node.is_known() || stamp.changed.max(stamp.modified) < planned_at;
        let planned = self.planned.get(file.located.location.name()).copied();
        let is_listed = self.record(id).whereabouts == Whereabouts::Listed;
        let planned = planned.filter(|_| is_as_planned && is_listed);
        let options = FileReadOptions { planned, awaits_completion: false, takes_last_line: false };
        let handle = self.handles.take(id, file)?;
        if self.read(id, handle, options)? == ReadOutcome::Drained {
            return Ok(());
        }
        let length = self.record(id).stamp.length;
        let mut handle = self.handles.take(id, file)?;
        while handle.refresh()?.length == length && !handle.stamp.is_older_than(SETTLED) {
            self.heads()?;
            std::thread::sleep(10 * POLL);
        }
        if handle.stamp.length == length {
            return self
                .read(id, handle, FileReadOptions { takes_last_line: true, ..options })
                .map(drop);
        }
        if self.read(id, handle, options)? != ReadOutcome::Drained {
            let name = file.located.label();
            self.notify(&format!(
                "{name} is being written, so its last line is left for the next run"
            ));
        }
        Ok(())
    }

    /// Reads what a followed file has so far. Returns whether the files after it may be read.
    fn read_so_far(
        &mut self,
        id: FileId,
        mut handle: Handle,
        generation: Generation,
    ) -> Result<bool> {
        let is_superseded = generation == Generation::Superseded;
        // Its writer has gone on to the next file, and may have left the last line without an end.
        let takes_last_line = is_superseded && handle.refresh()?.is_older_than(SETTLED);
        let options = FileReadOptions { planned: None, awaits_completion: true, takes_last_line };
        Ok(match self.read(id, handle, options)? {
            ReadOutcome::Drained => true,
            ReadOutcome::MidLine => !is_superseded,
            ReadOutcome::Incomplete => false,
        })
    }

    /// Reads the last rows of files that are still open, and no longer have a name that is known.
    fn drain_departed(&mut self) -> Result<()> {
        for (id, mut handle) in std::mem::take(&mut self.handles.0) {
            let Some(record) = self.reader.ledger.records().get(&id) else { continue };
            if record.is_present() {
                self.handles.keep(id, handle);
            } else if handle.verify(record)?.is_some() {
                let is_quiet = handle.stamp.is_older_than(LINGER)
                    && now() - record.departed > LINGER.as_nanos() as i64;
                self.read_so_far(id, handle, Generation::Superseded)?;
                self.handles.0.retain(|held, _| *held != id || !is_quiet);
            }
        }
        Ok(())
    }

    fn follow_known(&mut self, known: &BTreeMap<FileId, Sighting>) -> Result<()> {
        let is_fresh =
            |record: &Record| !record.was_renamed && record.whereabouts == Whereabouts::Listed;
        let fresh = known.iter().filter(|(id, _)| is_fresh(self.record(**id)));
        let last = fresh.max_by_key(|(_, file)| file.located.location.name()).map(|(id, _)| *id);
        let mut latest = Vec::new();
        if std::mem::take(&mut self.is_first_survey) {
            latest.extend(known.keys().copied());
            latest.sort_by_key(|id| std::cmp::Reverse(known[id].stamp.modified));
            latest.truncate(REOPENED);
        }
        for (&id, file) in known {
            if self.record(id).is_drained && !latest.contains(&id) {
                continue;
            }
            let handle = self.handles.take(id, file)?;
            let generation = match last {
                Some(last) if last != id => Generation::Superseded,
                _ => Generation::Current,
            };
            if !self.read_so_far(id, handle, generation)? {
                return Ok(());
            }
        }
        self.reader.check_caught_up()
    }

    /// Lists and matches the files, and reads what is new. Returns the time taken before reading.
    fn survey(&mut self) -> Result<Duration> {
        let started = Instant::now();
        let heads = self.heads()?;
        let file = &self.decoder.file;
        let resources = &self.pool.resources;
        let root =
            Root::of(&resources.resolve(Path::new(&file.request.path)), &lock(&heads.checkpoint));
        let listing = sight(file, resources)?;
        // If a file moves meanwhile, the ledger must not have been half matched.
        let mut ledger = self.reader.ledger.clone();
        let mut matched = reconcile(&mut ledger, &mut self.handles, root, &listing, resources)?;
        self.reader.ledger = ledger;
        self.report(&matched, &heads)?;
        let planned_at = heads.started;
        drop(heads);
        self.admit(&mut matched)?;
        let cost = started.elapsed();
        self.drain_departed()?;
        if self.follows {
            self.follow_known(&matched.known)?;
        } else {
            for (&id, file) in &matched.known {
                if !self.record(id).is_drained {
                    self.read_to_end(id, file, planned_at)?;
                }
            }
            self.reader.check_caught_up()?;
        }
        self.reader.flush().map(|()| cost)
    }

    /// Reads what has been added to the current file. Returns whether it had changed.
    fn poll(&mut self) -> Result<bool> {
        let Some(id) = self.current else { return Ok(false) };
        let Some(handle) = self.handles.0.get_mut(&id) else { return Ok(false) };
        let length = handle.refresh()?.length;
        if self.reader.ledger.records().get(&id).is_none_or(|record| record.stamp.length == length)
        {
            return Ok(false);
        }
        let handle = self.handles.0.remove(&id).expect("it was just there");
        self.read_so_far(id, handle, Generation::Current).map(|_| true)
    }

    fn follow(&mut self) -> Result<()> {
        let mut due = Instant::now();
        loop {
            self.heads()?;
            let is_busy = if Instant::now() < due {
                self.poll()
            } else {
                // However many files there are, listing them takes a small share of the time.
                let pause = |cost: Duration| (10 * cost).clamp(25 * POLL, SETTLED / 2);
                self.survey().map(|cost| due = Instant::now() + pause(cost)).map(|()| true)
            };
            match is_busy {
                Ok(true) => continue,
                Ok(false) => {}
                Err(error) if error.retry == Some(Retry::FilesChanged) => {
                    due = Instant::now();
                    self.current = None;
                }
                Err(error) => return Err(error),
            }
            std::thread::sleep(POLL);
        }
    }

    fn read_once(&mut self) -> Result<()> {
        let path = self.decoder.file.request.path.clone();
        retry(&[Retry::FilesChanged], |earlier| {
            if !earlier.is_empty() {
                std::thread::sleep(POLL);
            }
            self.survey().map(drop).map_err(|error| match error.retry {
                Some(Retry::FilesChanged) => {
                    error.in_file(&path).help("run it again, or pass --follow")
                }
                _ => error,
            })
        })
    }
}

/// Returns the lane of a source whose files are tracked in a [`Ledger`].
pub fn tracked(decoder: SourceDecoder, heads: &Arc<Heads>, pool: Arc<Pool>, waker: &Waker) -> Lane {
    let heads = Arc::downgrade(heads);
    let follows = decoder.file.flow == Flow::Growing;
    let mode = if follows { PullMode::NonBlocking } else { PullMode::Blocking };
    inlet::lane(waker, mode, move |ledger: Ledger, outlet| {
        let members = decoder.file.table.members().filter(|_| !follows);
        let by_path = |member| {
            let path = Member::located(member).location.name().to_owned();
            (path, member)
        };
        let mut files = TrackedFiles {
            decoder: &decoder,
            pool: &pool,
            heads,
            follows,
            reader: FileReader::new(&decoder, &pool, outlet, ledger),
            handles: Handles::default(),
            planned: members.map(by_path).collect(),
            current: None,
            is_first_survey: true,
            shown_notices: HashSet::default(),
        };
        if follows { files.follow() } else { files.read_once() }
    })
}
