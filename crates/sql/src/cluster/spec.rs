//! All that an executor needs to make the client's plan.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use serde::{Deserialize, Serialize};
use thence_exchange::{Spread, unshippable};
use thence_files::input::{Extent, Frame, is_private};
use thence_files::output::{Target, WriteOptions};
use thence_files::{Error, ErrorKind, Resources, Result, lock, record};
use thence_store::envelope::{decode_all, encode};
use thence_store::pack;

use super::Client;
use crate::syntax::{Command, Script, Statement, Text};
use crate::tables::{Database, Snapshot, Stored};
use crate::{Catalog, Source, bind};

/// A brief goes with every task.
const MAX_FRAME_BYTES: usize = 32 << 20;

/// A database as the client saw it. Each number is a place in the brief's bytes.
#[derive(Serialize, Deserialize)]
pub struct Pinned {
    place: String,
    entries: usize,
    /// By folder.
    manifests: BTreeMap<String, usize>,
}

#[derive(Serialize, Deserialize)]
pub struct QuerySpec {
    sql: String,
    /// The session's own views and functions, each with its name.
    recipes: Vec<(String, String)>,
    /// Each with the place of any frame.
    sources: Vec<(Source, Option<usize>)>,
    database: Option<Pinned>,
    skips_indexes: bool,
    pub now: i64,
    pub is_whole: bool,
    answers: Vec<usize>,
    pub spread: Spread,
    /// What the plan must come to, and the [signature](thence_files::input::Table::signature) of each input.
    pub outline: String,
    pub signatures: Vec<(String, String)>,
    /// Where the last stage writes parts, and how.
    pub parts: Option<(PathBuf, WriteOptions)>,
    /// The places of the columns that the client wants, unless it wants all.
    pub wanted: Option<Vec<usize>>,
}

/// The place of some bytes, after the JSON.
fn attach(more: &mut Vec<Vec<u8>>, bytes: Vec<u8>) -> usize {
    more.push(bytes);
    more.len()
}

fn encoded<'b>(batches: impl IntoIterator<Item = &'b RecordBatch>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    batches.into_iter().try_for_each(|own| encode(own, &mut bytes)).map(|()| bytes)
}

impl Pinned {
    pub fn of<'s>(
        database: &Database,
        stored: &Stored,
        snapshots: impl IntoIterator<Item = &'s Snapshot>,
        more: &mut Vec<Vec<u8>>,
    ) -> Result<Self> {
        let entries = attach(more, pack(&*stored.entries)?);
        let manifest =
            |own: &Snapshot| Ok((own.table.folder.clone(), attach(more, pack(&*own.manifest)?)));
        Ok(Self {
            place: database.store.store.storage.label(""),
            entries,
            manifests: snapshots.into_iter().map(manifest).collect::<Result<_>>()?,
        })
    }

    pub fn open(&self, bytes: &[Vec<u8>], resources: &Resources) -> Result<Arc<Database>> {
        let database = Database::open(self.place.trim_end_matches('/').as_ref(), resources)?;
        // Its files would otherwise go to a folder that only this machine has.
        if !self.manifests.is_empty()
            && database.store.store.storage.list("tables").map_or(true, |own| own.is_empty())
        {
            return Err(Error::new(ErrorKind::Io, "there is no such file").in_file(&self.place));
        }
        database.store.pin(None, &bytes[self.entries])?;
        self.manifests
            .iter()
            .try_for_each(|(folder, own)| database.store.pin(Some(folder), &bytes[*own]))
            .map(|()| database)
    }
}

impl QuerySpec {
    pub fn of(
        client: &Client,
        answers: &[ArrayRef],
        (spread, outline): (Spread, String),
        parts: Option<(PathBuf, WriteOptions)>,
        wanted: Option<Vec<usize>>,
    ) -> Result<(Self, Vec<Vec<u8>>)> {
        let Client { catalog, inputs, names, .. } = client;
        let mut more = Vec::new();
        let mut sources = Vec::new();
        if let Some(name) = catalog.foreign.keys().find(|own| names.contains(*own)) {
            return Err(unshippable(
                &format!("the Python function {name}"),
                "write it in SQL or Rhai",
            ));
        }
        let files = inputs.files();
        let mut frame_bytes = 0;
        if let Some(own) = files
            .iter()
            .find(|own| own.request.frame.is_none() && is_private(own.request.path.as_ref()))
        {
            return Err(unshippable(
                "standard input or a pipe",
                "save it to a file that the executors can read",
            )
            .in_file(own.table.name()));
        }
        for source in catalog.sources.iter().filter(|own| names.contains(own.0)).map(|own| own.1) {
            frame_bytes += source
                .request
                .frame
                .iter()
                .flat_map(|own| &own.batches)
                .map(thence_files::batch_bytes)
                .sum::<usize>();
            if frame_bytes > MAX_FRAME_BYTES {
                return Err(unshippable(
                    &format!(
                        "the frame {}, past the limit of {} MB for all frames,",
                        source.name,
                        MAX_FRAME_BYTES >> 20
                    ),
                    "write it to a file",
                ));
            }
            let rows = source.request.frame.as_ref().map(|own| {
                encoded(
                    [&RecordBatch::new_empty(own.schema.clone())].into_iter().chain(&own.batches),
                )
            });
            sources
                .push((Source::clone(source), rows.transpose()?.map(|own| attach(&mut more, own))));
        }
        let pin = |(database, stored): (&Arc<Database>, &Arc<Stored>)| {
            Pinned::of(database, stored, lock(&inputs.snapshots).values(), &mut more)
        };
        let database =
            catalog.database.as_ref().zip(catalog.stored.as_ref()).map(pin).transpose()?;
        let answer = |own: &ArrayRef| {
            Ok(attach(&mut more, encoded([&record(vec![own.clone()], own.len())?])?))
        };
        let spec = Self {
            sql: client.sql.clone(),
            recipes: catalog
                .recipes
                .iter()
                .filter(|own| names.contains(own.0.trim_end_matches('(')))
                .map(|(name, own)| (name.clone(), own.to_string()))
                .collect(),
            sources,
            database,
            skips_indexes: catalog.skips_indexes,
            now: client.now.timestamp_nanos_opt().unwrap_or_default(),
            is_whole: inputs.extent() == Extent::Whole,
            answers: answers.iter().map(answer).collect::<Result<_>>()?,
            spread,
            outline,
            signatures: inputs.signatures(),
            wanted,
            parts: parts.map(|(staging, output)| {
                (staging, WriteOptions { target: Target::Stdout, ..output })
            }),
        };
        Ok((spec, more))
    }

    /// The client's catalog, its statement, and the answers to its questions.
    pub fn unpack(
        &self,
        bytes: &[Vec<u8>],
        resources: &Resources,
    ) -> Result<(Catalog, Statement, Vec<ArrayRef>)> {
        let parse = |sql: &str| {
            Ok::<_, Error>(
                Script::of(
                    Text { name: "query".to_owned(), text: sql.to_owned(), ..Text::default() },
                    &BTreeMap::new(),
                )?
                .statements
                .remove(0),
            )
        };
        let mut catalog = Catalog::private(
            self.database.as_ref().map(|own| own.open(bytes, resources)).transpose()?,
        );
        catalog.skips_indexes = self.skips_indexes;
        for (name, sql) in &self.recipes {
            let statement = parse(sql)?;
            match &statement.command {
                Command::CreateFunction { name, function, .. } => {
                    bind::add_function(name, function, &mut catalog)?
                }
                _ => catalog.add_query(name, &statement)?,
            }
        }
        for (source, frame) in &self.sources {
            let mut source = source.clone();
            let batches = frame.map(|own| decode_all(&bytes[own])).transpose()?;
            source.request.frame = batches.map(|batches| {
                Arc::new(Frame {
                    name: source.request.path.clone(),
                    schema: batches[0].schema(),
                    batches,
                })
            });
            catalog.add_source(source);
        }
        let answers =
            self.answers.iter().map(|own| Ok(decode_all(&bytes[*own])?[0].column(0).clone()));
        Ok((catalog, parse(&self.sql)?, answers.collect::<Result<_>>()?))
    }
}
