//! Text as it is written, in a pipe or in growing files. Only whole rows are taken.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use thence_files::input::{Growing, Located, ReadOptions, Table, listed};
use thence_files::{Error, Pool, Result};
use thence_sql::run::lock;

use super::decoder::{Decoded, Decoder};
use super::heads::{Heads, head_of, pipe_path};
use super::inlet::{self, Bookmark, Outlet};
use super::{Bell, cancelled, changed, replay};
use crate::chunk::Chunk;
use crate::operators::Lane;
use crate::state::{Restoring, Saving, misfit};

/// An input is known again by this many of its first bytes.
const PRINT_BYTES: usize = 4 << 10;
const POLL: Duration = Duration::from_millis(2);
/// A file that has not changed for this long is not in the middle of being written.
const SETTLED: Duration = Duration::from_secs(2);

/// How far one file has been read.
#[derive(Clone, Copy, Default)]
struct Mark {
    /// Bytes of text, or rows of any other file.
    offset: u64,
    /// The line that comes next, or the length of any other file once it has all been read.
    line: u64,
    /// The checksum of the first bytes, up to the offset.
    print: u32,
}

#[derive(Clone, Default)]
struct Marks(BTreeMap<String, Mark>);

impl Bookmark for Marks {
    /// A file with no mark has gone.
    type Step = (String, Option<Mark>);

    fn advance(&mut self, (path, mark): Self::Step) {
        match mark {
            Some(mark) => self.0.insert(path, mark),
            None => self.0.remove(&path),
        };
    }

    fn save(&self, saving: &mut Saving) {
        saving.texts(self.0.keys());
        saving.numbers(
            self.0.values().flat_map(|own| [own.offset as i64, own.line as i64, own.print.into()]),
        );
    }

    fn restore(restoring: &mut Restoring) -> Result<Self> {
        let (paths, numbers) = (restoring.texts()?, restoring.list()?);
        let (marks, []) = numbers.as_chunks() else { return Err(misfit()) };
        let marks = marks.iter().map(|&[offset, line, print]| Mark {
            offset: offset as u64,
            line: line as u64,
            print: print as u32,
        });
        Ok(Self(paths.into_iter().zip(marks).collect()))
    }
}

fn print(first: &[u8], offset: u64) -> u32 {
    crc32fast::hash(&first[..first.len().min(PRINT_BYTES).min(offset as usize)])
}

/// A file's number in its file system, its length, and when it was changed.
type Looks = Option<(u64, u64, Option<SystemTime>)>;

fn looks(metadata: std::io::Result<fs::Metadata>) -> Looks {
    metadata.ok().map(|own| (own.ino(), own.len(), own.modified().ok()))
}

fn is_settled(path: &Path) -> bool {
    fs::metadata(path)
        .and_then(|own| own.modified())
        .is_ok_and(|at| at.elapsed().map_or(true, |age| age > SETTLED))
}

/// A file that is not text, once it is whole.
pub fn whole(located: &Located, options: &ReadOptions, pool: &Pool) -> Result<Option<Table>> {
    let was_settled = is_settled(&located.path);
    match Table::of_located(located, options, pool) {
        // Parquet ends in a footer, but other formats may stop anywhere.
        Ok(table) if was_settled || head_of(&located.path).starts_with(b"PAR1") => Ok(Some(table)),
        Err(error) if was_settled && located.path.exists() => Err(error),
        _ => Ok(None),
    }
}

/// One input of text.
struct Text {
    located: Located,
    growing: Option<Growing>,
    /// The first bytes, and those after the mark.
    first: Vec<u8>,
    rest: Vec<u8>,
    mark: Mark,
}

impl Text {
    fn new(located: Located) -> Self {
        Self { located, growing: None, first: Vec::new(), rest: Vec::new(), mark: Mark::default() }
    }

    fn name(&self) -> String {
        self.located.path.to_string_lossy().into_owned()
    }

    fn pass(&mut self, count: usize) -> Vec<u8> {
        let rest = self.rest.split_off(count);
        let passed = std::mem::replace(&mut self.rest, rest);
        if self.first.len() as u64 == self.mark.offset {
            self.first.extend(passed.iter().take(PRINT_BYTES - self.first.len().min(PRINT_BYTES)));
        }
        self.mark.offset += count as u64;
        self.mark.print = print(&self.first, self.mark.offset);
        passed
    }

    /// Sends the whole rows that it has, or with `is_over` all. Returns whether there were any.
    fn give(
        &mut self,
        is_over: bool,
        (decoder, pool): (&Decoder, &Pool),
        outlet: &Outlet<Marks>,
    ) -> Result<bool> {
        if self.growing.is_none() {
            let length = if is_over { self.rest.len() } else { Growing::head_length(&self.rest) };
            if self.rest[..length].trim_ascii().is_empty() {
                return Growing::check_length(&self.rest, 1).map(|()| false);
            }
            let growing = Growing::open(
                &self.located,
                self.rest[..length].to_vec(),
                &decoder.options(),
                pool,
            )?;
            let growing = growing.ok_or_else(|| changed(&self.located.label()))?;
            self.pass(growing.start.0);
            (self.mark.line, self.growing) = (growing.start.1, Some(growing));
        }
        let (growing, line) = (self.growing.as_ref().expect("it was opened above"), self.mark.line);
        let length = if is_over { self.rest.len() } else { growing.whole_rows(&self.rest) };
        if length == 0 {
            return Growing::check_length(&self.rest, line)
                .map(|()| false)
                .map_err(|error| error.in_file(&self.located.label()));
        }
        let bytes = self.pass(length);
        let growing = self.growing.as_ref().expect("it was opened above");
        self.mark.line += growing.lines(&bytes);
        let part = growing.part(bytes, line).map_err(|error| decoder.explain(error, &|own| own))?;
        outlet.send(
            decoder.read(&growing.table, part, &|own| own)?,
            (self.name(), Some(self.mark)),
        )?;
        Ok(true)
    }

    /// Goes on from a mark, if `head` is how the marked input began.
    fn resume(
        &mut self,
        mark: Mark,
        head: &[u8],
        (decoder, pool): (&Decoder, &Pool),
    ) -> Result<bool> {
        if (head.len() as u64) < mark.offset.min(PRINT_BYTES as u64)
            || print(head, mark.offset) != mark.print
        {
            return Ok(false);
        }
        self.first = head[..head.len().min(PRINT_BYTES).min(mark.offset as usize)].to_vec();
        let length = Some(Growing::head_length(head)).filter(|&own| own > 0).unwrap_or(head.len());
        (self.growing, self.mark) = (
            Growing::open(&self.located, head[..length].to_vec(), &decoder.options(), pool)?,
            mark,
        );
        Ok(self.growing.is_some())
    }
}

pub fn piped(decoder: Decoder, heads: &Heads, pool: Arc<Pool>, bell: &Bell) -> Lane {
    let path = pipe_path(&decoder.file.request.path).unwrap_or("-").to_owned();
    let (pipe, notify) = (lock(&heads.pipes)[&path].clone(), heads.notify.clone());
    let reader = pipe.add_reader();
    inlet::lane(bell, false, move |marks: Marks, outlet| {
        let (mut text, means) = (Text::new(Located::alone(&path)), (&decoder, &*pool));
        let read = |into: &mut Vec<u8>| pipe.read(reader, decoder.part_size().text_bytes, into);
        let mut is_open = read(&mut text.rest)?;
        if let Some(&mark) = marks.0.get(&path) {
            // A pipe that begins as before is being played again, and any other goes on from there.
            while is_open && (text.rest.len() as u64) < mark.offset.min(PRINT_BYTES as u64) {
                is_open = read(&mut text.rest)?;
            }
            if text.resume(mark, &text.rest.clone(), means)? {
                let mut skipped = 0;
                while skipped + (text.rest.len() as u64) < mark.offset {
                    skipped += std::mem::take(&mut text.rest).len() as u64;
                    if !read(&mut text.rest)? {
                        return Err(changed(&text.located.label()));
                    }
                }
                text.rest.drain(..(mark.offset - skipped) as usize);
            } else {
                notify(&format!(
                    "{} does not begin as it did before the checkpoint, so all its rows are new",
                    text.located.label()
                ));
            }
        }
        while is_open {
            text.give(false, means, &outlet)?;
            is_open = read(&mut text.rest)?;
        }
        text.give(true, means, &outlet).map(drop)
    })
}

/// The files of one source, in the order of their paths.
struct Follower {
    decoder: Decoder,
    pool: Arc<Pool>,
    heads: Weak<Heads>,
    marks: Marks,
    outlet: Outlet<Marks>,
    /// The file that last had rows.
    current: Option<(Text, File)>,
    /// How each file looked when it last had nothing more.
    exhausted: BTreeMap<String, Looks>,
}

impl Follower {
    fn say(&self, notice: &str) {
        self.heads.upgrade().inspect(|heads| (heads.notify)(notice));
    }

    /// Reads what the current file has now. Returns whether there were rows.
    fn drain(&mut self, is_over: bool) -> Result<bool> {
        let (Some((text, file)), mut had_rows) = (&mut self.current, false) else {
            return Ok(false);
        };
        loop {
            let read = file
                .by_ref()
                .take(self.decoder.part_size().text_bytes as u64)
                .read_to_end(&mut text.rest);
            let count =
                read.map_err(|cause| Error::io("read the file", cause).in_file(&text.name()))?;
            had_rows |= (count > 0 || is_over)
                && text.give(is_over && count == 0, (&self.decoder, &self.pool), &self.outlet)?;
            if count == 0 {
                self.marks.0.extend(text.growing.as_ref().map(|_| (text.name(), text.mark)));
                return Ok(had_rows);
            }
        }
    }

    /// Reads one file as far as it goes. Returns whether a later file may be read.
    fn visit(&mut self, located: &Located, (is_last, is_resuming): (bool, bool)) -> Result<bool> {
        let (name, head) = (located.path.to_string_lossy().into_owned(), head_of(&located.path));
        let (Ok(mut file), mark) = (File::open(&located.path), self.marks.0.get(&name).copied())
        else {
            return Ok(true);
        };
        let seen = looks(file.metadata());
        let length = seen.map_or(0, |(_, length, _)| length);
        if !Growing::can_read(located, &head, &self.decoder.options()) {
            let Mark { offset, line, .. } = mark.unwrap_or_default();
            if line == length {
                self.exhausted.insert(name, seen);
                return Ok(true);
            }
            let Some(table) = whole(located, &self.decoder.options(), &self.pool)? else {
                return Ok(false);
            };
            let send = |decoded, offset, line| {
                self.outlet.send(decoded, (name.clone(), Some(Mark { offset, line, print: 0 })))
            };
            let rows =
                replay::read(&table, (&self.decoder, &self.pool), offset, |decoded, rows, _| {
                    send(decoded, rows, 0)
                })?;
            send(Decoded::of(Chunk::new(Vec::new(), 0)), rows, length)?;
            self.marks.0.insert(name.clone(), Mark { offset: rows, line: length, print: 0 });
            self.exhausted.insert(name, seen);
            return Ok(true);
        }
        let (mut text, means) = (Text::new(located.clone()), (&self.decoder, &*self.pool));
        let is_same = mark.map_or(Ok(true), |mark| {
            Ok::<_, Error>(length >= mark.offset && text.resume(mark, &head, means)?)
        })?;
        if !is_same && is_resuming {
            return Err(changed(&name));
        } else if !is_same {
            self.say(&format!(
                "{name} has been replaced or cut short, so it is read from its start"
            ));
            self.marks.0.remove(&name);
        }
        file.seek(SeekFrom::Start(text.mark.offset))
            .map_err(|cause| Error::io("read the file", cause).in_file(&name))?;
        self.current = Some((text, file));
        self.drain(false)?;
        let is_unfinished =
            self.current.as_ref().is_some_and(|(text, _)| !text.rest.trim_ascii().is_empty());
        if is_unfinished && !is_last && !is_settled(&located.path) {
            return Ok(false);
        } else if is_unfinished && !is_last {
            // Its writer has gone on to the next file, and left the last line without an end.
            self.drain(true)?;
        }
        if !is_unfinished || !is_last {
            self.exhausted.insert(name, seen);
        }
        Ok(true)
    }

    /// Looks at every file.
    fn survey(&mut self, is_resuming: bool) -> Result<()> {
        let files = listed(Path::new(&self.decoder.file.request.path), &self.pool.resources)?;
        let name = |located: &Located| located.path.to_string_lossy().into_owned();
        for (place, located) in files.iter().enumerate() {
            let (seen, is_last) = (looks(fs::metadata(&located.path)), place + 1 == files.len());
            let open = self.current.as_ref().and_then(|(_, file)| looks(file.metadata()));
            let is_open = is_last && open.zip(seen).is_some_and(|(open, seen)| open.0 == seen.0);
            if is_open || self.exhausted.get(&name(located)) == Some(&seen) {
                continue;
            }
            self.drain(false)?;
            if !self.visit(located, (is_last, is_resuming))? {
                break;
            }
        }
        let present: std::collections::BTreeSet<String> = files.iter().map(name).collect();
        let gone: Vec<String> = self
            .marks
            .0
            .keys()
            .filter(|own| !present.contains(*own) && !Path::new(own).exists())
            .cloned()
            .collect();
        for path in gone {
            self.marks.0.remove(&path);
            self.exhausted.remove(&path);
            self.current.take_if(|(text, _)| text.name() == path);
            self.outlet.send(Decoded::of(Chunk::new(Vec::new(), 0)), (path, None))?;
        }
        Ok(())
    }

    /// Whether the current file still begins as it did.
    fn is_intact(&self) -> bool {
        let Some((text, file)) = &self.current else { return true };
        let mut first = vec![0; text.first.len()];
        file.read_exact_at(&mut first, 0).is_ok() && first == text.first
    }

    fn run(&mut self) -> Result<()> {
        let (mut due, mut is_resuming) = (Instant::now(), true);
        while self.heads.upgrade().is_some_and(|heads| !heads.stop.load(Ordering::Relaxed)) {
            if !self.is_intact()
                && let Some((text, _)) = self.current.take()
            {
                self.exhausted.remove(&text.name());
            }
            let had_rows = self.drain(false)?;
            if Instant::now() >= due {
                // However many files there are, listing them takes a small share of the time.
                let started = Instant::now();
                self.survey(std::mem::take(&mut is_resuming))?;
                due = Instant::now() + (10 * started.elapsed()).clamp(25 * POLL, SETTLED / 2);
            } else if !had_rows {
                std::thread::sleep(POLL);
            }
        }
        Err(cancelled())
    }
}

pub fn followed(decoder: Decoder, heads: &Arc<Heads>, pool: Arc<Pool>, bell: &Bell) -> Lane {
    let heads = Arc::downgrade(heads);
    inlet::lane(bell, false, move |marks, outlet| {
        Follower { decoder, pool, heads, marks, outlet, current: None, exhausted: BTreeMap::new() }
            .run()
    })
}
