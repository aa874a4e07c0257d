//! One of some processes that share a query's topics by partition.
//!
//! Their rows together are one process's if no result needs rows of two partitions. So every group,
//! window and join must be by the declared key, and each key must be in one partition, the same in
//! every topic. A shard cannot see the others' partitions, so it tests where its own keys hash to.

use std::cell::RefCell;
use std::rc::Rc;

use arrow::array::AsArray;
use datafusion_common::DFSchema;
use datafusion_expr::{Expr, ExprSchemable, JoinType, LogicalPlan};
use thence_files::input::Share;
use thence_files::output::to_text;
use thence_files::{Error, ErrorKind, Fault, Result};
use thence_sql::FileTable;
use thence_sql::plan::{self, AsOf, Triggered, Watermarked};
use thence_sql::run::Places;

use crate::operators::{Lane, Operator, Pulled, StreamContext, chunk};
use crate::planner::file_of;

/// So many keys are remembered with their partitions.
const MAX_KEYS: usize = 1 << 20;

/// A key's partition among so many, as Java's client, librdkafka and Sarama choose it, and as a number's remainder.
const PARTITIONERS: [fn(&str, u32) -> Option<u32>; 4] = [
    |key, count| Some((murmur2(key.as_bytes()) & 0x7fff_ffff) % count),
    |key, count| Some(crc32fast::hash(key.as_bytes()) % count),
    |key, count| {
        Some(
            (key.bytes()
                .fold(0x811c_9dc5u32, |hash, own| (hash ^ u32::from(own)).wrapping_mul(0x0100_0193))
                as i32)
                .unsigned_abs()
                % count,
        )
    },
    |key, count| key.parse::<i64>().ok().map(|own| own.rem_euclid(count.into()) as u32),
];

/// MurmurHash2, with Kafka's seed.
fn murmur2(bytes: &[u8]) -> u32 {
    let mix = |own: u32| own.wrapping_mul(0x5bd1_e995);
    let (words, tail) = bytes.as_chunks();
    let mut hash = words
        .iter()
        .map(|own| mix(u32::from_le_bytes(*own)))
        .fold(0x9747_b28c ^ bytes.len() as u32, |hash, own| mix(hash) ^ mix(own ^ own >> 24));
    if !tail.is_empty() {
        hash = mix(hash ^ tail.iter().rfold(0, |all, own| all << 8 | u32::from(*own)));
    }
    hash = mix(hash ^ hash >> 13);
    hash ^ hash >> 15
}

/// What the keys so far allow.
#[derive(Default)]
struct Seen {
    partitions: foldhash::HashMap<Vec<String>, usize>,
    /// Each partitioner, on each column of the key, that some key has ruled out.
    ruled_out: foldhash::HashSet<(usize, usize)>,
}

pub struct Shard {
    pub share: Share,
    /// Whether any result needs several rows.
    pub needs_key: bool,
    /// The first topic, and how many partitions it has.
    first: Option<(String, usize)>,
    seen: Rc<RefCell<Seen>>,
}

/// Of a plan on topics: how many columns their key has, and which of those each of its own is.
type Keyed = (usize, Vec<Option<usize>>);

/// The column that an expression is, through casts that keep different values apart.
fn column_of(expr: &Expr, schema: &DFSchema) -> Option<usize> {
    match expr {
        Expr::Column(own) => schema.maybe_index_of_column(own),
        Expr::Alias(own) => column_of(&own.expr, schema),
        Expr::Cast(own) => {
            let from = own.expr.get_type(schema).ok()?;
            let to = own.field.data_type();
            let keeps_apart =
                from == *to || to.is_string() || (from.is_integer() && to.is_integer());
            column_of(&own.expr, schema).filter(|_| keeps_apart)
        }
        _ => None,
    }
}

fn unconfined(what: &str) -> Error {
    Error::new(ErrorKind::Usage, format!("the query cannot be sharded: {what}"))
        .help("declare each topic WITH (key = '…'), and group, partition and join by all of that key; or leave out --shard")
}

impl Shard {
    pub fn new(share: Share, plan: &LogicalPlan) -> Result<Self> {
        let mut shard = Self { share, needs_key: false, first: None, seen: Rc::default() };
        shard.confine(plan)?.map(|_| shard).ok_or_else(|| unconfined("it reads no Kafka topic"))
    }

    fn require(
        &mut self,
        what: &str,
        width: usize,
        parts: impl Iterator<Item = Option<usize>>,
    ) -> Result<()> {
        self.needs_key = true;
        let found = std::collections::BTreeSet::from_iter(parts.flatten());
        (width > 0 && found.len() == width)
            .then_some(())
            .ok_or_else(|| unconfined(&format!("{what} is not confined to one key")))
    }

    /// `None` for a plan with no topic, which every shard has whole.
    fn confine(&mut self, plan: &LogicalPlan) -> Result<Option<Keyed>> {
        if let Some(file) = file_of(plan) {
            let key = &file.request.topic.key;
            let part = |own: &arrow::datatypes::FieldRef| {
                key.iter().position(|name| name.eq_ignore_ascii_case(own.name()))
            };
            return Ok(file
                .request
                .is_topic()
                .then(|| (key.len(), plan.schema().fields().iter().map(part).collect())));
        }
        let inputs =
            plan.inputs().into_iter().map(|own| self.confine(own)).collect::<Result<Vec<_>>>()?;
        let Some(width) = inputs.iter().flatten().map(|own| own.0).max() else { return Ok(None) };
        let columns = |side: usize| {
            inputs[side]
                .as_ref()
                .map_or(vec![None; plan.inputs()[side].schema().fields().len()], |own| {
                    own.1.clone()
                })
        };
        let part = |side: usize, expr: &Expr| {
            inputs[side].as_ref()?.1[column_of(expr, plan.inputs()[side].schema())?]
        };
        let mut joined = |pairs: Vec<(&Expr, &Expr)>, keeps: [bool; 2]| {
            if (0..2).any(|side| keeps[side] && inputs[side].is_none()) {
                return Err(unconfined(
                    "every shard would give the rows of a join's side that is no topic",
                ));
            } else if inputs.iter().all(Option::is_some) {
                self.require(
                    "a join",
                    width,
                    pairs.into_iter().map(|(left, right)| {
                        part(0, left).filter(|own| part(1, right) == Some(*own))
                    }),
                )?;
            }
            // An outer join's nulls are no key.
            Ok([0, 1]
                .map(|side| {
                    columns(side).into_iter().map(move |own| own.filter(|_| !keeps[1 - side]))
                })
                .into_iter()
                .flatten()
                .collect())
        };
        let mut own: Vec<Option<usize>> = match plan {
            LogicalPlan::Projection(own) => own.expr.iter().map(|own| part(0, own)).collect(),
            LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Sort(_) => {
                columns(0)
            }
            LogicalPlan::Limit(own) if own.skip.is_none() && own.fetch.is_none() => columns(0),
            LogicalPlan::Unnest(own) => {
                own.dependency_indices.iter().map(|own| columns(0)[*own]).collect()
            }
            LogicalPlan::Join(own) => {
                let keeps = [
                    !matches!(own.join_type, JoinType::Inner | JoinType::Right),
                    matches!(own.join_type, JoinType::Right | JoinType::Full),
                ];
                joined(
                    own.on.iter().filter(|_| !own.null_aware).map(|own| (&own.0, &own.1)).collect(),
                    keeps,
                )?
            }
            _ if let Some(own) = plan::extension::<AsOf>(plan) => {
                joined(own.keys.iter().map(|own| (&own.left, &own.right)).collect(), [true, false])?
            }
            LogicalPlan::Aggregate(own) => {
                let keys: Vec<_> = own.group_expr.iter().map(|own| part(0, own)).collect();
                self.require("a GROUP BY", width, keys.iter().copied()).map(|()| keys)?
            }
            LogicalPlan::Window(own) => {
                for call in &own.window_expr {
                    let keys = if let Expr::WindowFunction(own) = call.clone().unalias_nested().data
                    {
                        own.params.partition_by
                    } else {
                        Vec::new()
                    };
                    self.require("a window function", width, keys.iter().map(|own| part(0, own)))?;
                }
                columns(0)
            }
            LogicalPlan::Union(_) if inputs.iter().all(Option::is_some) => columns(0)
                .into_iter()
                .enumerate()
                .map(|(place, own)| {
                    own.filter(|_| inputs.iter().flatten().all(|other| other.1[place] == own))
                })
                .collect(),
            _ if plan::extension::<Triggered>(plan).is_some()
                || plan::extension::<Watermarked>(plan).is_some() =>
            {
                columns(0)
            }
            LogicalPlan::Limit(_) => return Err(unconfined("a LIMIT counts the rows of all keys")),
            _ => return Err(unconfined("one of its steps needs the rows of all keys")),
        };
        own.resize(plan.schema().fields().len(), None);
        Ok(Some((width, own)))
    }

    /// Fails unless a topic of so many partitions can be shared as the others are.
    pub fn admit(&mut self, topic: &str, count: usize) -> Result<()> {
        let (first, expected) = self.first.get_or_insert((topic.to_owned(), count));
        let (message, help) = match count {
            _ if count < self.share.count => (
                format!("{} shards cannot share {count} partition(s)", self.share.count),
                "run fewer shards",
            ),
            _ if count != *expected && self.needs_key => (
                format!(
                    "the topics are not partitioned alike: this has {count} partitions, and {first} has {expected}"
                ),
                "give them the same number, or leave out --shard",
            ),
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Usage, message).in_file(topic).help(help))
    }

    /// One of a topic's lanes, which has these of its `columns`, with its keys tested.
    pub fn guarded(
        &self,
        input: Lane,
        (file, columns): (&FileTable, &[usize]),
        (partition, count): (usize, usize),
    ) -> Lane {
        let place = |name: &String| {
            columns.iter().position(|own| file.schema.field(*own).name().eq_ignore_ascii_case(name))
        };
        match file
            .request
            .topic
            .key
            .iter()
            .map(place)
            .collect::<Option<Vec<_>>>()
            .filter(|own| self.needs_key && !own.is_empty())
        {
            Some(columns) => Box::new(Guard {
                input,
                columns,
                partition,
                count,
                is_custom: file.request.topic.has_custom_partitioner,
                seen: self.seen.clone(),
            }),
            None => input,
        }
    }
}

struct Guard {
    input: Lane,
    columns: Vec<usize>,
    partition: usize,
    count: usize,
    is_custom: bool,
    seen: Rc<RefCell<Seen>>,
}

impl Guard {
    /// What is wrong with a key's being here.
    fn test(&self, key: &[String]) -> Option<String> {
        let Seen { partitions, ruled_out } = &mut *self.seen.borrow_mut();
        if let Some(&earlier) = partitions.get(key) {
            return (earlier != self.partition)
                .then(|| format!("it has also been in partition {earlier}"));
        }
        let all = (0..PARTITIONERS.len())
            .flat_map(|one| (0..key.len()).map(move |part| (one, part)))
            .filter(|_| !self.is_custom);
        ruled_out.extend(all.clone().filter(|&(one, part)| {
            PARTITIONERS[one](&key[part], self.count as u32) != Some(self.partition as u32)
        }));
        if partitions.len() < MAX_KEYS {
            partitions.insert(key.to_vec(), self.partition);
        }
        (!self.is_custom && all.into_iter().all(|own| ruled_out.contains(&own))).then(|| {
            "no usual partitioner puts it and the keys before it where they are".to_owned()
        })
    }
}

impl Operator for Guard {
    fn pull(&mut self, cx: &mut StreamContext) -> Result<Pulled> {
        let chunk = chunk!(self.input.pull(cx)?);
        let texts = self
            .columns
            .iter()
            .filter(|_| chunk.rows > 0)
            .map(|own| to_text(&chunk.columns[*own]))
            .collect::<Result<Vec<_>>>()?;
        let mut key = vec![String::new(); texts.len()];
        for row in 0..chunk.rows {
            key.iter_mut()
                .zip(&texts)
                .for_each(|(part, own)| own.as_string::<i32>().value(row).clone_into(part));
            if let Some(reason) = self.test(&key) {
                let error = Error::new(ErrorKind::Malformed, format!("the key {} is in the wrong partition: {reason}", thence_files::text::quote(&key.join(", "))))
                    .help("give each message its key column's text as its Kafka key; if a rule of your own keeps each key in one partition, declare partitioner = 'custom'");
                return Err(chunk.trace.locate_row_error(Fault { row, error }));
            }
        }
        Ok(Pulled::Chunk(chunk))
    }

    fn inputs(&mut self) -> Vec<&mut Lane> {
        vec![&mut self.input]
    }
}
