//! Running a task on an executor, and writing its packets to the shuffle files that
//! [`fetch`](crate::fetch) serves.
//!
//! Each receiver has a file. Ballista's own writer would copy every packet three times to make one
//! file of them all, which was a fifth of a large join.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::{fs, io};

use arrow::array::{AsArray, LargeBinaryArray, RecordBatch};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::UInt64Type;
use arrow::error::ArrowError;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use ballista_core::JobId;
use ballista_core::error::BallistaError;
use ballista_core::execution_plans::{ShuffleReaderExec, create_shuffle_path};
use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::protobuf::ShuffleWritePartition;
use ballista_core::serde::scheduler::TaskDefinition;
use datafusion::error::{DataFusionError, Result as Planned};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use futures::StreamExt;
use thence_error::{Error, ErrorCode, ErrorKind, Result, guard, lock, message};
use thence_exchange::{ShuffleReader, StageTask};
use thence_files::input::Share;
use thence_runtime::cancellation::{self, Watch};
use thence_runtime::{Pool, Resources};
use thence_storage::spill_error;
use tokio::runtime::Handle;

use crate::dial::Dialer;
use crate::fetch::{LocalExecutor, Shuffle};
use crate::stage::{PACKETS, StageNode, wrapped};

/// What a task needs of the executor that it runs on.
#[derive(Clone)]
pub struct ExecutorContext {
    pub id: String,
    pub name: String,
    /// The folder of this executor's shuffle files.
    pub folder: String,
    pub dialer: Dialer,
    pub resources: Resources,
    pub stack_bytes: usize,
}

/// One task of a stage, as given to this executor.
struct TaskAssignment {
    executor_context: ExecutorContext,
    job: JobId,
    /// Ballista's number for the stage, which differs from [`StageNode::number`].
    stage_id: usize,
    stage: StageNode,
    options: IpcWriteOptions,
}

fn internal(text: &str) -> DataFusionError {
    DataFusionError::Internal(text.to_owned())
}

impl ExecutorContext {
    /// Runs a task on a thread of its own. Dropping the future cancels it.
    pub async fn run(&self, task: &TaskDefinition) -> Planned<Vec<ShuffleWritePartition>> {
        let stage =
            task.plan.children().first().and_then(|plan| plan.downcast_ref::<StageNode>()).cloned();
        let codec = task.session_config.ballista_config().shuffle_compression_codec()?;
        let assignment = TaskAssignment {
            executor_context: self.clone(),
            job: task.job_id.clone(),
            stage_id: task.stage_id,
            stage: stage.ok_or_else(|| internal("the plan is not one of thence's"))?,
            options: IpcWriteOptions::default().try_with_compression(codec)?,
        };
        let context = TaskContext::default().with_session_config(task.session_config.clone());
        let ticket = assignment.stage.children[0].execute(0, Arc::new(context))?.next().await;
        let ticket = ticket.ok_or_else(|| internal("a task has no number"))??;
        let index = ticket.column(0).as_primitive::<UInt64Type>().value(0) as usize;
        let canceller = Canceller(Arc::default());
        let (out, ended) = tokio::sync::oneshot::channel();
        let runtime = Handle::current();
        let cancelled = canceller.0.clone();
        std::thread::Builder::new()
            .stack_size(self.stack_bytes)
            .spawn(move || _ = out.send(assignment.perform(index, &runtime, &cancelled)))?;
        ended.await.map_err(|_| internal("a task's thread has ended"))?
    }
}

/// A file that is open only until the next flush, since a task may have thousands.
struct Appender {
    path: PathBuf,
    file: Option<BufWriter<File>>,
}

impl Write for Appender {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.file {
            Some(file) => file,
            none => none.insert(BufWriter::new(File::options().append(true).open(&self.path)?)),
        }
        .write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.take().map_or(Ok(()), |mut file| file.flush())
    }
}

/// All that a task sends to one receiver.
struct ShuffleBlock {
    writer: StreamWriter<Appender>,
    summary: ShuffleWritePartition,
}

impl ShuffleBlock {
    fn add(&mut self, packet: Vec<u8>) -> Result<(), ArrowError> {
        self.summary.num_bytes += thence_exchange::opened_bytes(&packet);
        self.summary.num_rows += 1;
        self.summary.num_batches += 1;
        let packet =
            LargeBinaryArray::new(OffsetBuffer::from_lengths([packet.len()]), packet.into(), None);
        self.writer.write(&RecordBatch::try_new(PACKETS.clone(), vec![Arc::new(packet)])?)?;
        self.writer.flush()
    }
}

impl TaskAssignment {
    /// Creates the shuffle block for `partition`. Each run of a task has new files, so an earlier
    /// run that lingers does no harm.
    fn block(&self, partition: usize) -> Result<ShuffleBlock, ArrowError> {
        let file_id = Some(thence_storage::random_id());
        let path = create_shuffle_path(
            &self.executor_context.folder,
            &self.job,
            self.stage_id,
            partition,
            file_id,
            false,
        )?;
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        File::create(&path)?;
        let file = Appender { path, file: None };
        Ok(ShuffleBlock {
            writer: StreamWriter::try_new_with_options(file, &PACKETS, self.options.clone())?,
            summary: ShuffleWritePartition {
                partition_id: partition as u64,
                file_id,
                ..ShuffleWritePartition::default()
            },
        })
    }

    fn perform(
        &self,
        index: usize,
        runtime: &Handle,
        cancelled: &Arc<AtomicBool>,
    ) -> Planned<Vec<ShuffleWritePartition>> {
        let Self { executor_context, stage: StageNode { job_spec, number, children, .. }, .. } =
            self;
        let lost = Arc::default();
        let blocks = Mutex::new(BTreeMap::new());
        let shuffle_reader = |child: &Arc<dyn ExecutionPlan>| {
            Some(Arc::new(Shuffle {
                locations: child.downcast_ref::<ShuffleReaderExec>()?.partition.first()?.clone(),
                runtime: runtime.clone(),
                dialer: executor_context.dialer.clone(),
                executor_context: Some(LocalExecutor {
                    id: executor_context.id.clone(),
                    folder: executor_context.folder.clone(),
                }),
                lost: Arc::clone(&lost),
            }) as Arc<dyn ShuffleReader>)
        };
        let shuffle_readers = children[1..].iter().map(shuffle_reader).collect::<Option<_>>();
        let shuffle_readers =
            shuffle_readers.ok_or_else(|| internal("an input is not a shuffle"))?;
        let failed = |cause| match cause {
            ArrowError::IoError(_, cause) => {
                spill_error(&executor_context.resources.temp_dir, cause)
            }
            other => other.into(),
        };
        let send = |receiver: usize, packet: Vec<u8>| {
            if cancelled.load(Ordering::Relaxed) {
                return Err(cancellation::cancelled());
            }
            // The last stage's partitions are its own tasks.
            let partition = if number + 1 == job_spec.stages.len() { index } else { receiver };
            match lock(&blocks).entry(partition) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => entry.insert(self.block(partition).map_err(failed)?),
            }
            .add(packet)
            .map_err(failed)
        };
        let done = guard(|| {
            let _watch = Watch::new(cancelled);
            let folder = job_spec.folder.clone();
            let mut pool = Pool::new(Resources { folder, ..executor_context.resources.clone() })?;
            pool.cancelled = cancelled.clone();
            thence_engine::perform(&StageTask {
                job_spec,
                stage: *number,
                share: Share { index, count: job_spec.stages[*number].tasks },
                pool: Arc::new(pool),
                shuffle_readers,
                send: &send,
                executor: &executor_context.name,
            })?;
            let finish = |block: &mut ShuffleBlock| {
                block.writer.finish().and_then(|()| block.writer.flush()).map_err(failed)?;
                Ok(block.summary)
            };
            lock(&blocks).values_mut().map(finish).collect()
        });
        done.map_err(|error| {
            lock(&blocks)
                .values()
                .for_each(|block| _ = fs::remove_file(&block.writer.get_ref().path));
            lock(&lost).take().map_or_else(
                || wrapped(&on_executor(error, &executor_context.name)),
                BallistaError::into_datafusion,
            )
        })
    }
}

/// Names the executor in an error that may be particular to its machine.
fn on_executor(error: Error, name: &str) -> Error {
    let original = &error.message;
    match error.kind {
        ErrorKind::Io if error.code == Some(ErrorCode::UndefinedFile) => {
            let message = format!("the executor at {name} cannot see this path").into();
            Error { message, ..error }.help(
                "put it in S3, or where every machine has it by the same name; \
                 a relative one starts from the client's folder",
            )
        }
        ErrorKind::Io | ErrorKind::Limit | ErrorKind::Internal
            if error.code != Some(ErrorCode::InputsDiffer) =>
        {
            Error { message: message!("{} (on the executor at {})", original, name), ..error }
        }
        _ => error,
    }
}

/// Sets a task's cancellation flag when it is dropped.
struct Canceller(Arc<AtomicBool>);

impl Drop for Canceller {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
