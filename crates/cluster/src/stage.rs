//! One stage of a job as an operator of Ballista's, and its codec.
//!
//! Its first child gives each task its number, and the rest are shuffles from earlier stages. Its
//! rows are a packet and an *address*: a number that Ballista's hash takes to the packet's receiver.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, AsArray, LargeBinaryArray, RecordBatch, UInt64Array};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt64Type};
use ballista_core::execution_plans::ShuffleReaderExec;
use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::common::hash_utils::create_hashes;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::error::{DataFusionError, Result as Planned};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::repartition::{REPARTITION_RANDOM_STATE, RepartitionExec};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties,
};
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use futures::{StreamExt, stream};
use thence_exchange::{Order, Post, Task, from_json, to_json};
use thence_files::input::Share;
use thence_files::{Error, ErrorKind, Pool, Resources, Result, guard, lock};
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use crate::fetch::Shuffle;
use crate::{RELEASE, mismatch};

/// Begins what our codec writes, and stands on both sides of one of our errors in Ballista's text.
const MARK: &str = "thence~";

static PACKETS: LazyLock<SchemaRef> = LazyLock::new(|| {
    Arc::new(Schema::new(vec![
        Field::new("address", DataType::UInt64, false),
        Field::new("packet", DataType::LargeBinary, false),
    ]))
});

/// The executor that a task is on.
#[derive(Debug)]
pub struct Home {
    pub id: String,
    pub name: String,
    pub folder: String,
    pub resources: Resources,
    pub stack_bytes: usize,
}

/// Our error, as text that Ballista passes on unchanged.
fn wrapped(error: &Error) -> DataFusionError {
    DataFusionError::Execution(format!(
        "{MARK}{}{MARK}",
        to_json(error)
            .unwrap_or_default()
            .iter()
            .map(|own| format!("{own:02x}"))
            .collect::<String>()
    ))
}

pub fn unwrapped(text: &str) -> Option<Error> {
    let digits = text
        .split(MARK)
        .nth(1)?
        .as_bytes()
        .chunks(2)
        .map(|own| u8::from_str_radix(std::str::from_utf8(own).ok()?, 16).ok());
    from_json(&digits.collect::<Option<Vec<_>>>()?).ok()
}

/// One for each of so many receivers.
fn addresses(receivers: usize) -> Planned<Vec<u64>> {
    let (count, mut found) = (64 * receivers as u64, vec![None; receivers]);
    let (all, mut hashes) =
        (Arc::new(UInt64Array::from_iter_values(0..count)) as ArrayRef, vec![0; count as usize]);
    create_hashes([&all], REPARTITION_RANDOM_STATE.random_state(), &mut hashes)?;
    (0..)
        .zip(hashes)
        .for_each(|(address, hash)| found[(hash % receivers as u64) as usize] = Some(address));
    found
        .into_iter()
        .collect::<Option<_>>()
        .ok_or_else(|| DataFusionError::Internal("a receiver has no address".to_owned()))
}

#[derive(Clone)]
struct Stage {
    order: Arc<Order>,
    number: usize,
    children: Vec<Arc<dyn ExecutionPlan>>,
    properties: Arc<PlanProperties>,
    home: Option<Arc<Home>>,
}

/// A stage, with all that feed it.
pub fn plan(order: &Arc<Order>, number: usize) -> Planned<Arc<dyn ExecutionPlan>> {
    let own = &order.stages[number];
    let ticket = |task: usize| {
        Ok(vec![RecordBatch::try_from_iter([(
            "task",
            Arc::new(UInt64Array::from(vec![task as u64])) as ArrayRef,
        )])?])
    };
    let tickets = (0..own.tasks).map(ticket).collect::<Planned<Vec<_>>>()?;
    let mut children: Vec<Arc<dyn ExecutionPlan>> =
        vec![MemorySourceConfig::try_new_exec(&tickets, tickets[0][0].schema(), None)?];
    for &input in &own.inputs {
        children.push(Arc::new(RepartitionExec::try_new(
            plan(order, input)?,
            Partitioning::Hash(vec![Arc::new(Column::new("address", 0))], own.tasks),
        )?));
    }
    Ok(Stage::on(order.clone(), number, children, None))
}

impl Stage {
    fn on(
        order: Arc<Order>,
        number: usize,
        children: Vec<Arc<dyn ExecutionPlan>>,
        home: Option<Arc<Home>>,
    ) -> Arc<Self> {
        let tasks =
            Partitioning::UnknownPartitioning(children[0].output_partitioning().partition_count());
        let properties = PlanProperties::new(
            EquivalenceProperties::new(PACKETS.clone()),
            tasks,
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Arc::new(Self { order, number, children, properties: properties.into(), home })
    }

    /// `partition` is its place among those that Ballista has sent here, and `index` among all.
    fn perform(
        &self,
        (partition, index): (usize, usize),
        runtime: Handle,
        cancelled: Arc<AtomicBool>,
        out: &mpsc::Sender<Planned<RecordBatch>>,
    ) -> Planned<()> {
        let (home, lost) =
            (self.home.as_ref().expect("only an executor runs a stage"), Arc::default());
        let post = |child: &Arc<dyn ExecutionPlan>| {
            let locations =
                child.downcast_ref::<ShuffleReaderExec>()?.partition.get(partition)?.clone();
            Some(Arc::new(Shuffle {
                locations,
                runtime: runtime.clone(),
                home: Some((home.id.clone(), home.folder.clone())),
                lost: Arc::clone(&lost),
            }) as Arc<dyn Post>)
        };
        let posts = self.children[1..]
            .iter()
            .map(post)
            .collect::<Option<_>>()
            .ok_or_else(|| DataFusionError::Internal("an input is not a shuffle".to_owned()))?;
        let addresses = addresses(self.order.receivers(self.number))?;
        let send = |receiver: usize, packet: Vec<u8>| {
            let packet = LargeBinaryArray::new(
                OffsetBuffer::from_lengths([packet.len()]),
                packet.into(),
                None,
            );
            let row = RecordBatch::try_new(
                PACKETS.clone(),
                vec![Arc::new(UInt64Array::from(vec![addresses[receiver]])), Arc::new(packet)],
            )?;
            out.blocking_send(Ok(row)).map_err(|_| Error::new(ErrorKind::Cancelled, "cancelled"))
        };
        let done = guard(|| {
            let (mut pool, share) = (
                Pool::new(Resources {
                    folder: self.order.folder.clone(),
                    ..home.resources.clone()
                })?,
                Share { index, count: self.order.stages[self.number].tasks },
            );
            pool.cancelled = cancelled;
            thence_sql::perform(&Task {
                order: &self.order,
                stage: self.number,
                share,
                pool: Arc::new(pool),
                posts,
                send: &send,
                executor: &home.name,
            })
        });
        done.map_err(|error| {
            lock(&lost).take().map_or_else(
                || wrapped(&on_executor(error, &home.name)),
                ballista_core::error::BallistaError::into_datafusion,
            )
        })
    }
}

fn on_executor(error: Error, name: &str) -> Error {
    match error.kind {
        ErrorKind::Io if error.message.contains("no such file") || error.message.contains("no files") => Error { message: format!("the executor at {name} cannot see this path"), ..error }
            .help("put it in S3, or where every machine has it by the same name; a relative one starts from the client's folder"),
        ErrorKind::Io | ErrorKind::Limit | ErrorKind::Internal if !error.message.starts_with("an executor") => Error { message: format!("{} (on the executor at {name})", error.message), ..error },
        _ => error,
    }
}

/// Ballista cancels a task by dropping its stream.
struct Canceller(Arc<AtomicBool>);

impl Drop for Canceller {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl fmt::Debug for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stage {} of {:?}", self.number, self.order.work)
    }
}

impl DisplayAs for Stage {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl ExecutionPlan for Stage {
    fn name(&self) -> &str {
        "ThenceStage"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.children.iter().collect()
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false; self.children.len()]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Planned<TreeNodeRecursion>,
    ) -> Planned<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Planned<Arc<dyn ExecutionPlan>> {
        Ok(Self::on(self.order.clone(), self.number, children, self.home.clone()))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Planned<SendableRecordBatchStream> {
        let (stage, mut tickets) = (self.clone(), self.children[0].execute(partition, context)?);
        let started = async move {
            let ticket = tickets
                .next()
                .await
                .ok_or_else(|| DataFusionError::Internal("a task has no number".to_owned()))??;
            let (index, (out, rows)) =
                (ticket.column(0).as_primitive::<UInt64Type>().value(0) as usize, mpsc::channel(8));
            let (canceller, runtime) = (Canceller(Arc::default()), Handle::current());
            let (cancelled, thread) = (
                canceller.0.clone(),
                std::thread::Builder::new()
                    .stack_size(stage.home.as_ref().map_or(0, |own| own.stack_bytes)),
            );
            thread.spawn(move || {
                stage
                    .perform((partition, index), runtime, cancelled, &out)
                    .map_err(|error| out.blocking_send(Err(error)).ok())
            })?;
            Ok::<_, DataFusionError>(stream::unfold(
                (rows, canceller),
                async |(mut rows, canceller)| Some((rows.recv().await?, (rows, canceller))),
            ))
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            PACKETS.clone(),
            futures::TryStreamExt::try_flatten(stream::once(started)),
        )))
    }
}

/// A stage is the mark, and then runs of bytes, each after its length: the release, the stage's
/// number with the order, and the brief.
#[derive(Debug, Default)]
pub struct Codec {
    theirs: BallistaPhysicalExtensionCodec,
    home: Option<Arc<Home>>,
}

impl Codec {
    pub fn of(home: Home) -> Self {
        Self { home: Some(Arc::new(home)), ..Self::default() }
    }

    fn decode(
        &self,
        mut bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let mut runs = std::iter::from_fn(|| {
            bytes.split_off(..8).and_then(|own| {
                bytes.split_off(..u64::from_le_bytes(own.try_into().ok()?) as usize)
            })
        });
        let release = String::from_utf8_lossy(runs.next().unwrap_or_default());
        if release != RELEASE {
            return Err(mismatch("the client", &release));
        }
        let (number, order): (usize, Order) = from_json(runs.next().unwrap_or_default())?;
        Ok(Stage::on(
            Arc::new(Order { brief: runs.map(<[u8]>::to_vec).collect(), ..order }),
            number,
            inputs.to_vec(),
            self.home.clone(),
        ))
    }
}

impl PhysicalExtensionCodec for Codec {
    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Planned<Arc<dyn ExecutionPlan>> {
        match bytes.strip_prefix(MARK.as_bytes()) {
            Some(ours) => self.decode(ours, inputs).map_err(|own| wrapped(&own)),
            None => self.theirs.try_decode(bytes, inputs, context, converter),
        }
    }

    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Planned<()> {
        let Some(Stage { order, number, .. }) = node.downcast_ref() else {
            return self.theirs.try_encode(node, bytes, converter);
        };
        let head = [RELEASE.into(), to_json(&(number, order)).map_err(|own| wrapped(&own))?];
        bytes.extend(MARK.bytes());
        for run in head.iter().chain(order.brief.iter()) {
            bytes.extend((run.len() as u64).to_le_bytes());
            bytes.extend_from_slice(run);
        }
        Ok(())
    }
}
