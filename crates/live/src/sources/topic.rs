//! A Kafka topic, as a lane for each partition. Offsets are kept in the checkpoint, not by the broker.
//!
//! Each partition has a small queue of its own in the client, which stops fetching while it is full.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rdkafka::consumer::base_consumer::PartitionQueue;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{Message, Offset, TopicPartitionList};
use thence_files::input::{Format, Growing, Located};
use thence_files::{Error, ErrorKind, Pool, Position, Result, lock};
use thence_sql::run::Rejected;

use super::decoder::Decoder;
use super::{Bell, Heads, spawn};
use crate::kafka::{ATTEMPT, Address, FIRST_WAIT, READS, Reporter};
use crate::operators::{Cx, Lane, Operator, Pulled};
use crate::shard::Shard;
use crate::state::{Restoring, Saving};

/// How often the topic is asked whether it has more partitions, and, if the job is watched, where they end.
const RECOUNT: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(1)];

const DEFAULTS: &[(&str, &str)] = &[
    ("group.id", "thence"),
    ("isolation.level", "read_committed"),
    ("queued.max.messages.kbytes", "2048"),
    ("fetch.queue.backoff.ms", "5"),
    ("fetch.wait.max.ms", "20"),
];

struct Topic {
    address: Address,
    decoder: Decoder,
    consumer: Arc<BaseConsumer<Reporter>>,
    /// How many partitions it had at the start, and has now.
    count: usize,
    recount: Arc<AtomicUsize>,
    /// For each partition, the offset that comes next, unless that is its first.
    next: Vec<Cell<Option<i64>>>,
    /// The partitions that it reads.
    owned: Vec<usize>,
    is_assigned: Cell<bool>,
    /// For each partition, its first offset and the one after its last.
    extents: Arc<Mutex<Vec<(i64, i64)>>>,
}

struct Partition {
    queue: PartitionQueue<Reporter>,
    topic: Rc<Topic>,
    index: usize,
    growing: Growing,
    has_ended: bool,
    /// Whether the last that it gave was its end, and where that was. Not every offset is a message.
    caught_up: (bool, i64),
}

fn serve(consumer: &BaseConsumer<Reporter>) {
    while consumer.poll(Duration::ZERO).is_some() {}
}

/// Each partition's name, and its lane.
pub fn partitions(
    decoder: Decoder,
    (heads, is_resuming): (&Heads, bool),
    mut shard: Option<&mut Shard>,
    pool: &Pool,
    bell: &Bell,
) -> Result<Vec<(String, Lane)>> {
    let (request, options) = (decoder.file.request.clone(), decoder.options());
    let mut address = Address::parse(&request.path)?;
    address.settings.extend(request.topic.settings.iter().cloned());
    address.check(&pool.resources)?;
    let consumer =
        address.config(DEFAULTS, READS).create_with_context(Reporter::new(&address, &heads.notify));
    let consumer: Arc<BaseConsumer<Reporter>> =
        Arc::new(consumer.map_err(|cause| address.error("start a Kafka client", cause))?);
    let count = address.partitions(
        consumer.client(),
        ((!is_resuming).then_some(FIRST_WAIT), &heads.stop),
        || serve(&consumer),
    )?;

    shard.iter_mut().try_for_each(|own| own.admit(&address.label(), count))?;
    let owned: Vec<usize> =
        (0..count).filter(|own| shard.as_ref().is_none_or(|shard| shard.owns(*own))).collect();
    let first = |index: usize| match request.topic.starts_at_end && !is_resuming {
        true => consumer
            .fetch_watermarks(&address.topic, index as i32, FIRST_WAIT)
            .map(|(_, end)| Some(end)),
        false => Ok(None),
    };
    let next = (0..count).map(|index| first(index).map(Cell::new)).collect::<Result<_, _>>();
    let next = next.map_err(|cause| address.error("find the end of the topic", cause))?;
    let (recount, weak, name) =
        (Arc::new(AtomicUsize::new(count)), Arc::downgrade(&consumer), address.topic.clone());
    let (extents, is_watched) = (Arc::<Mutex<Vec<_>>>::default(), heads.is_watched);
    let topic = Rc::new(Topic {
        extents: extents.clone(),
        address,
        decoder,
        consumer,
        count,
        recount: recount.clone(),
        next,
        owned: owned.clone(),
        is_assigned: false.into(),
    });
    spawn(move || {
        while let Some(consumer) = {
            std::thread::sleep(RECOUNT[usize::from(is_watched)]);
            weak.upgrade()
        } {
            let extent = |index| consumer.fetch_watermarks(&name, index as i32, ATTEMPT);
            if let Ok(found) = (0..count).filter(|_| is_watched).map(extent).collect() {
                *lock(&extents) = found;
            }
            let all = consumer.fetch_metadata(Some(&name), ATTEMPT);
            all.iter()
                .flat_map(|all| all.topics())
                .for_each(|own| _ = recount.fetch_max(own.partitions().len(), Ordering::Relaxed));
        }
    })?;

    let lane = |index: usize| {
        let name = format!("{}, partition {index}", topic.address.label());
        let queue = topic.consumer.split_partition_queue(&topic.address.topic, index as i32);
        let (mut queue, bell) = (
            queue.ok_or_else(|| Error::new(ErrorKind::Internal, "a partition has no queue"))?,
            bell.clone(),
        );
        queue.set_nonempty_callback(move || bell.ring());
        let growing = Growing::open(&Located::alone(&name), Vec::new(), &options, pool)?
            .expect("its format is text");
        let lane: Lane = Box::new(Partition {
            queue,
            topic: topic.clone(),
            index,
            growing,
            has_ended: false,
            caught_up: (false, 0),
        });
        let Decoder { file, columns, .. } = &topic.decoder;
        Ok((
            name,
            shard.iter().fold(lane, |lane, own| own.guarded(lane, (file, columns), (index, count))),
        ))
    };
    owned.into_iter().map(lane).collect()
}

impl Topic {
    fn grown(&self, count: usize) -> Error {
        Error::new(ErrorKind::Usage, format!("the topic has gone from {} to {count} partitions", self.count.min(count)))
            .in_file(&self.address.label())
            .help("a job keeps to the partitions that it began with; start another, with an empty --checkpoint folder")
    }

    fn ready(&self) -> Result<()> {
        if !self.is_assigned.replace(true) {
            let mut list = TopicPartitionList::new();
            let mut add = |(index, next): (usize, &Cell<Option<i64>>)| {
                list.add_partition_offset(
                    &self.address.topic,
                    index as i32,
                    next.get().map_or(Offset::Beginning, Offset::Offset),
                )
            };
            let added = self.owned.iter().map(|&own| (own, &self.next[own])).try_for_each(&mut add);
            added
                .and_then(|()| self.consumer.assign(&list))
                .map_err(|cause| self.address.error("read the topic", cause))?;
        }
        serve(&self.consumer);
        Some(self.recount.load(Ordering::Relaxed))
            .filter(|&now| now > self.count)
            .map_or(Ok(()), |now| Err(self.grown(now)))
    }
}

impl Partition {
    /// Adds a message as whole lines, or says what is wrong with it.
    fn append(&self, value: &[u8], text: &mut Vec<u8>) -> Result<(), &'static str> {
        let start = text.len();
        if value.trim_ascii().is_empty() {
            return Err("the message has no value");
        } else if std::str::from_utf8(value).is_err() {
            return Err("the message is not UTF-8");
        }
        match self.topic.decoder.file.request.options.format {
            // Outside its strings, a line end in JSON is a space.
            Some(Format::Jsonl) => text.extend(
                value.iter().map(|&byte| if matches!(byte, b'\n' | b'\r') { b' ' } else { byte }),
            ),
            _ => text.extend(value.strip_suffix(b"\n").unwrap_or(value)),
        }
        text.push(b'\n');
        if self.growing.whole_rows(&text[start..]) < text.len() - start {
            text.truncate(start);
            return Err("a quote in the message is not closed");
        }
        Ok(())
    }
}

impl Operator for Partition {
    fn pull(&mut self, cx: &mut Cx) -> Result<Pulled> {
        let (topic, name) = (&self.topic, self.growing.table.name());
        topic.ready()?;
        // The offset of each line.
        let (mut text, mut offsets, mut refused, mut count) =
            (Vec::new(), Vec::new(), Rejected::default(), 0);
        while !self.has_ended && text.len() + 64 * count < topic.decoder.part_size().text_bytes / 4
        {
            let message = match self.queue.poll(Duration::ZERO) {
                None if self.caught_up.0 => {
                    self.caught_up.1 = lock(&topic.extents).get(self.index).map_or(0, |own| own.1);
                    break;
                }
                None => break,
                Some(Ok(message)) => message,
                Some(Err(KafkaError::PartitionEOF(_))) => {
                    (self.has_ended, self.caught_up.0) =
                        (topic.decoder.file.request.topic.is_bounded, true);
                    continue;
                }
                Some(Err(cause))
                    if cause.rdkafka_error_code() == Some(RDKafkaErrorCode::AutoOffsetReset) =>
                {
                    let error = Error::new(
                        ErrorKind::Io,
                        "the messages that come next are no longer in the topic",
                    )
                    .in_file(name);
                    return Err(error.help(
                        "keep them for longer, and start afresh with an empty --checkpoint folder",
                    ));
                }
                Some(Err(cause @ KafkaError::MessageConsumptionFatal(_))) => {
                    return Err(topic.address.error("read the topic", cause));
                }
                Some(Err(cause)) => {
                    topic.consumer.context().report(&cause.to_string());
                    break;
                }
            };
            let (value, offset, start) =
                (message.payload().unwrap_or_default(), message.offset(), text.len());
            match self.append(value, &mut text) {
                Ok(()) => offsets
                    .extend(memchr::memchr_iter(b'\n', &text[start..]).map(|_| offset as u64)),
                Err(reason) => {
                    let error = Error::new(ErrorKind::Malformed, reason)
                        .in_file(name)
                        .at(Position::Offset(offset as u64));
                    if !topic.decoder.sets_aside {
                        return Err(topic.decoder.explain(error, &|own| own));
                    }
                    refused.add(error, String::from_utf8_lossy(value).into_owned())?;
                }
            }
            topic.next[self.index].set(Some(offset + 1));
            (count, self.caught_up.0) = (count + 1, false);
        }
        if count == 0 {
            return Ok(if self.has_ended { Pulled::End } else { Pulled::Waiting });
        }
        cx.rejected.absorb(refused)?;
        let renumber = |line: Position| {
            Position::Offset(offsets.get(line.number() as usize).copied().unwrap_or_default())
        };
        let part =
            self.growing.part(text, 0).map_err(|error| topic.decoder.explain(error, &renumber))?;
        topic.decoder.read(&self.growing.table, part, &renumber)?.enter(cx)
    }

    fn inputs(&mut self) -> Vec<&mut Lane> {
        Vec::new()
    }

    fn lag(&self) -> Option<u64> {
        let (first, end) = *lock(&self.topic.extents).get(self.index)?;
        Some(
            (end - self.topic.next[self.index].get().unwrap_or(0).max(first).max(self.caught_up.1))
                .max(0) as u64,
        )
    }

    fn save(&mut self, saving: &mut Saving) -> Result<()> {
        saving.numbers([self.topic.next[self.index].get().unwrap_or(-1), self.has_ended.into()]);
        Ok(())
    }

    fn restore(&mut self, restoring: &mut Restoring) -> Result<()> {
        let [next, has_ended] = restoring.numbers()?;
        self.topic.next[self.index].set((next >= 0).then_some(next));
        self.has_ended = has_ended != 0;
        Ok(())
    }
}
