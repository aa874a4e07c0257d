//! Finding the earlier stream into a table that a job resumes from.
//!
//! A table keeps the state of each stream under a key. A job that is edited, renamed or spelled
//! another way has a new hash, but reads the same inputs. It takes over the key of the stream that
//! read them, so there is one record of those inputs however often the query changes or changes
//! back.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use foldhash::HashSet;
use thence_engine::Planner;
use thence_error::{Error, ErrorKind, Result, message};
use thence_files::input::covers;
use thence_store::Table;

use crate::header::Saved;
use crate::identity::{
    InputKind, JobDescription, JobInput, Ledger, Sighting, Taken, first_format_marks, is_pattern,
    relocated, resolved, sight, start_again,
};
use crate::sources::{KeptRows, SourceDecoder, values_of_row};
use crate::state::{CheckpointVersion, Restoring};

/// A stream that has committed to the table.
pub struct Earlier {
    pub key: String,
    saved: Saved,
    committed: i64,
}

impl Earlier {
    pub fn all(table: &Table) -> Result<Vec<Self>> {
        let mut streams = Vec::new();
        for (key, mark) in &table.snapshot()?.jobs {
            let mut mark = mark.clone();
            // A stream that is running deletes each state once it has committed the next.
            let state = loop {
                match (table.state_of(&mark), table.snapshot()?.jobs.get(key)) {
                    (Err(_), Some(later)) if later.state.name != mark.state.name => {
                        mark = later.clone()
                    }
                    (state, _) => break state?,
                }
            };
            let saved = Saved::restore(Restoring::open(&state)?)?;
            streams.push(Self { key: key.clone(), saved, committed: mark.at });
        }
        Ok(streams)
    }

    /// Whether this stream is the job with that `hash` or pipeline `definition`, even if it is
    /// stored under a key that it took over.
    pub fn is(&self, hash: &str, definition: Option<&str>) -> bool {
        let job = self.job();
        let is_same_pipeline = definition.is_some() && job.definition.as_deref() == definition;
        !job.is_named && (job.hash == hash || is_same_pipeline)
    }

    fn job(&self) -> &JobDescription {
        &self.saved.header.job
    }
}

/// How much of a saved state a job can resume from.
pub enum Inheritance {
    Whole,
    /// The saved job wrote no rows to the table, so there is nothing to resume from.
    Nothing,
    /// Only the sources' offsets. Each input has the index of a saved input, or `None` if it is
    /// new.
    Sources(Vec<Option<usize>>),
}

/// A job that has been planned, and has yet to find its state.
pub struct Successor<'s> {
    job: &'s JobDescription,
    /// The names and types of the columns of the job's sources.
    types: &'s [String],
    sql: &'s Planner,
    /// The files that each input has now.
    sightings: Vec<OnceCell<Vec<Sighting>>>,
}

fn refusal(message: impl Into<String>, cure: &str) -> Error {
    Error::new(ErrorKind::Usage, message).help(message!("{}, or {}", cure, start_again()))
}

impl<'s> Successor<'s> {
    pub fn new(job: &'s JobDescription, types: &'s [String], sql: &'s Planner) -> Self {
        Self { job, types, sql, sightings: vec![OnceCell::new(); job.inputs.len()] }
    }

    fn sightings(&self, input: usize) -> Result<&[Sighting]> {
        if let Some(sightings) = self.sightings[input].get() {
            return Ok(sightings);
        }
        let mut sightings = Vec::new();
        for file in &self.job.inputs[input].files {
            sightings.extend(sight(file, &self.sql.pool().resources)?);
        }
        Ok(self.sightings[input].get_or_init(|| sightings))
    }

    /// Whether this job's `input` shares a path, a table or a topic with `theirs`, an input of the
    /// `other` job.
    fn shares_location(
        &self,
        input: usize,
        other: &JobDescription,
        theirs: &JobInput,
    ) -> Result<bool> {
        let ours = &self.job.inputs[input];
        let are_other_shards =
            self.job.shard.zip(other.shard).is_some_and(|(a, b)| a.1 == b.1 && a.0 != b.0);
        if ours.names.iter().any(|name| theirs.names.contains(name)) {
            return Ok(!are_other_shards);
        }
        for path in theirs.paths.iter().map(Path::new) {
            let moved = relocated(path, Path::new(&other.home), Path::new(&self.job.home));
            for path in [path].into_iter().chain(moved.as_deref().filter(|moved| *moved != path)) {
                let is_pattern = is_pattern(path);
                let has = |file: &Sighting| {
                    file.path.starts_with(path) || (is_pattern && covers(path, &file.path))
                };
                let is_within = |ours: &String| path.starts_with(ours);
                if ours.paths.iter().any(is_within) || self.sightings(input)?.iter().any(has) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Whether this job's `input` has a file that is in the ledger saved in `source`.
    fn shares_file(&self, input: usize, source: &Restoring) -> Result<bool> {
        let Ok(ledger) = Ledger::restore(&mut source.past_end_flag()) else { return Ok(false) };
        let records = ledger.records().values();
        let nodes: HashSet<_> = records.clone().map(|record| record.stamp.node).collect();
        let paths: HashSet<&PathBuf> = records.map(|record| &record.path).collect();
        Ok(self.sightings(input)?.iter().any(|file| {
            paths.contains(&file.path)
                || (file.stamp.node.is_known() && nodes.contains(&file.stamp.node))
        }))
    }

    fn overlaps(&self, saved: &Saved) -> Result<bool> {
        if saved.operators.version == CheckpointVersion::First {
            return Ok(saved.header.report.written > 0 && self.may_overlap_first_format(saved)?);
        }
        let other = &saved.header.job;
        let sources = saved.sources()?;
        for input in 0..self.job.inputs.len() {
            for theirs in &other.inputs {
                if self.shares_location(input, other, theirs)? {
                    return Ok(true);
                }
            }
            for source in &sources {
                if self.shares_file(input, source)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Guesses whether a format 1 state is for the same inputs. That format does not name them. It
    /// has their columns, and ends with the paths of a followed source or the last row of any
    /// other.
    fn may_overlap_first_format(&self, saved: &Saved) -> Result<bool> {
        let names = |types: &[String]| {
            Vec::from_iter(types.iter().map(|column| column.split(' ').next().map(str::to_owned)))
        };
        let reads_nothing = |input: &JobInput| input.names.is_empty() && input.paths.is_empty();
        if names(self.types) != names(&saved.header.types)
            || self.job.inputs.iter().all(reads_nothing)
        {
            return Ok(false);
        }
        let [input] = &self.job.inputs[..] else { return Ok(true) };
        if saved.header.lanes != [1] {
            return Ok(true);
        }
        let [file] = &input.files[..] else { return Ok(true) };
        let mut source = saved.operators.last(2);
        if source.has_texts_next() {
            let Ok(marks) = first_format_marks(&mut source) else { return Ok(false) };
            let paths: HashSet<_> =
                marks.iter().map(|(path, _)| resolved(Path::new(path))).collect();
            return Ok(self.sightings(0)?.iter().any(|file| paths.contains(&file.path)));
        }
        let Ok(taken) = Taken::restore(&mut source) else { return Ok(false) };
        let Some(last) = taken.last else { return Ok(false) };
        let Ok(last) = serde_json::from_str::<Vec<String>>(&last) else { return Ok(true) };
        let pool = self.sql.pool();
        let columns = (0..file.schema.fields().len()).collect();
        let keeps = KeptRows { late: false, rejected: true };
        let decoder = SourceDecoder::new(
            file.clone(),
            columns,
            keeps,
            pool.resources.part_bytes,
            Default::default(),
        )?;
        Ok(match values_of_row(&decoder, pool, taken.rows)? {
            Some(row) => last.iter().all(|value| row.contains(value)),
            None => file.is_live(),
        })
    }

    /// Returns the pipeline that `other` belongs to, if it still exists and is not this job's.
    fn rival(&self, other: &JobDescription) -> Option<thence_store::Entry> {
        let name = other.pipeline.as_ref().filter(|_| other.pipeline != self.job.pipeline)?;
        self.sql.pipeline(name)
    }

    /// Returns the key of the stream that has loaded this job's inputs into the table, if any has.
    pub fn predecessor(&self, table: &Table) -> Result<Option<String>> {
        let mut overlapping = Vec::new();
        for earlier in Earlier::all(table)? {
            // Two pipelines that run side by side, with different queries, are two streams.
            let is_sibling = self.job.pipeline.is_some()
                && earlier.job().hash != self.job.hash
                && self.rival(earlier.job()).is_some_and(|pipeline| !pipeline.is_paused);
            if !is_sibling && self.overlaps(&earlier.saved)? {
                overlapping.push(earlier);
            }
        }
        let is_namesake = |earlier: &&Earlier| {
            self.job.pipeline.is_some() && earlier.job().pipeline == self.job.pipeline
        };
        let namesake =
            overlapping.iter().filter(is_namesake).max_by_key(|earlier| earlier.committed);
        let earlier = match (namesake, &overlapping[..]) {
            (Some(earlier), _) | (None, [earlier]) => earlier,
            (None, []) => return Ok(None),
            (None, _) => {
                let message = "several streams have loaded parts of this input into the table, so this one would load rows twice";
                return Err(refusal(message, "run those as they were"));
            }
        };
        if earlier.saved.operators.version == CheckpointVersion::First {
            let message = "a stream of an earlier release seems to have loaded this input into the table, so this one would load rows twice";
            Err(refusal(message, "run that one once as it was, and then edit it"))
        } else if earlier.job().is_named {
            let message = "a stream with a checkpoint of its own has loaded this input into the table, so this one would load rows twice";
            Err(refusal(message, "give this one that checkpoint"))
        } else {
            Ok(Some(earlier.key.clone()))
        }
    }

    /// Decides how much of a state saved in the table this job can use. Fails if it cannot resume.
    pub fn inheritance(&self, saved: &Saved) -> Result<Inheritance> {
        let other = &saved.header.job;
        if let Some(pipeline) = self.rival(other) {
            let message = format!(
                "the pipeline {} loads this input into the table, so this would load rows twice",
                pipeline.name
            );
            return Err(refusal(message, "drop that pipeline to go on from where it is"));
        } else if other.hash == self.job.hash {
            return Ok(Inheritance::Whole);
        } else if saved.header.report.written == 0 && !self.job.reads_topic() {
            return Ok(Inheritance::Nothing);
        }
        let edited = |reason: &str| {
            let message = format!(
                "the query has changed since it loaded rows into the table, and cannot go on from there: {reason}"
            );
            refusal(message, "run it as it was")
        };
        if saved.operators.version == CheckpointVersion::First {
            return Err(edited("an earlier release wrote its state"));
        } else if !self.job.is_stateless || !other.is_stateless {
            return Err(edited("it groups, joins, orders or counts rows, or did so"));
        } else if self.job.shard != other.shard {
            return Err(edited("it was another shard"));
        }
        self.pair_inputs(saved)?
            .map(Inheritance::Sources)
            .ok_or_else(|| edited("it reads its inputs in another way"))
    }

    /// Returns, for each input, the index of the saved input that it continues. Returns `None`
    /// unless every saved input is continued, and no new input shares rows with one.
    fn pair_inputs(&self, saved: &Saved) -> Result<Option<Vec<Option<usize>>>> {
        let other = &saved.header.job;
        let inputs = &self.job.inputs;
        if let ([ours], [theirs]) = (&inputs[..], &other.inputs[..])
            && ours.kind == InputKind::Files
            && theirs.kind == InputKind::Files
        {
            // A ledger tells the files that it has read from any others.
            return Ok(Some(vec![Some(0)]));
        }
        let sources = saved.sources_by_input()?;
        let mut saved_indices = Vec::new();
        for (input, ours) in inputs.iter().enumerate() {
            let mut shared = Vec::new();
            for (index, theirs) in other.inputs.iter().enumerate() {
                let is_file_shared = || match &sources[index][..] {
                    [source] => self.shares_file(input, source),
                    _ => Ok(false),
                };
                if self.shares_location(input, other, theirs)? || is_file_shared()? {
                    shared.push(index);
                }
            }
            let is_free = |index: &usize| {
                other.inputs[*index].kind == ours.kind && !saved_indices.contains(&Some(*index))
            };
            let saved_index = shared.iter().copied().find(is_free);
            if saved_index.is_none() && !shared.is_empty() {
                return Ok(None);
            }
            saved_indices.push(saved_index);
        }
        // A topic's partitions are saved by the topic's index among the sources.
        let keeps_order = saved_indices.iter().copied().eq((0..other.inputs.len()).map(Some));
        let is_complete = saved_indices.iter().flatten().count() == other.inputs.len();
        Ok((is_complete && (keeps_order || !self.job.reads_topic())).then_some(saved_indices))
    }
}
