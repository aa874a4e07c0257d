//! One stage of a job as an operator of Ballista's, and its codec.
//!
//! The operator's first child gives each task its number, and the rest are shuffles from earlier
//! stages. Its rows are packets. It only describes the work, which [the engine](crate::engine)
//! does.

use std::fmt;
use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::error::{DataFusionError, Result as Planned};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties,
};
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use thence_error::{Error, Result};
use thence_exchange::{JobSpec, from_json, to_json};

use crate::{RELEASE, mismatch};

/// The marker that begins an encoded stage, and that encloses one of our errors in Ballista's text.
const MARK: &str = "thence~";

/// The schema of every stage's output: one packet in each row.
pub static PACKETS: LazyLock<SchemaRef> = LazyLock::new(|| {
    Arc::new(Schema::new(vec![Field::new("packet", DataType::LargeBinary, false)]))
});

/// Encodes one of our errors as text that Ballista passes on unchanged.
pub fn wrapped(error: &Error) -> DataFusionError {
    DataFusionError::Execution(format!(
        "{MARK}{}{MARK}",
        to_json(error)
            .unwrap_or_default()
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect::<String>()
    ))
}

/// Recovers an error that [`wrapped`] encoded, from the text of Ballista's error.
pub fn unwrapped(text: &str) -> Option<Error> {
    let digits = text
        .split(MARK)
        .nth(1)?
        .as_bytes()
        .chunks(2)
        .map(|pair| u8::from_str_radix(std::str::from_utf8(pair).ok()?, 16).ok());
    from_json(&digits.collect::<Option<Vec<_>>>()?).ok()
}

/// Stage `number` of a job, as a node in Ballista's plan.
#[derive(Clone)]
pub struct StageNode {
    pub job_spec: Arc<JobSpec>,
    pub number: usize,
    pub children: Vec<Arc<dyn ExecutionPlan>>,
    properties: Arc<PlanProperties>,
}

/// Builds the plan of stage `number`, with all the stages that feed it.
pub fn plan(job_spec: &Arc<JobSpec>, number: usize) -> Planned<Arc<dyn ExecutionPlan>> {
    let stage = &job_spec.stages[number];
    let ticket = |task: usize| {
        Ok(vec![RecordBatch::try_from_iter([(
            "task",
            Arc::new(UInt64Array::from(vec![task as u64])) as ArrayRef,
        )])?])
    };
    let tickets = (0..stage.tasks).map(ticket).collect::<Planned<Vec<_>>>()?;
    let mut children: Vec<Arc<dyn ExecutionPlan>> =
        vec![MemorySourceConfig::try_new_exec(&tickets, tickets[0][0].schema(), None)?];
    for &input in &stage.inputs {
        children.push(Arc::new(RepartitionExec::try_new(
            plan(job_spec, input)?,
            Partitioning::Hash(vec![Arc::new(Column::new("packet", 0))], stage.tasks),
        )?));
    }
    Ok(StageNode::on(job_spec.clone(), number, children))
}

impl StageNode {
    fn on(
        job_spec: Arc<JobSpec>,
        number: usize,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Arc<Self> {
        let tasks =
            Partitioning::UnknownPartitioning(children[0].output_partitioning().partition_count());
        let properties = PlanProperties::new(
            EquivalenceProperties::new(PACKETS.clone()),
            tasks,
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Arc::new(Self { job_spec, number, children, properties: properties.into() })
    }
}

impl fmt::Debug for StageNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stage {} of {:?}", self.number, self.job_spec.work)
    }
}

impl DisplayAs for StageNode {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl ExecutionPlan for StageNode {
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
        Ok(Self::on(self.job_spec.clone(), self.number, children))
    }

    fn execute(&self, _: usize, _: Arc<TaskContext>) -> Planned<SendableRecordBatchStream> {
        Err(DataFusionError::Plan("only an executor of thence's can run this".to_owned()))
    }
}

/// Serializes a [`StageNode`], and leaves other nodes to Ballista's codec.
///
/// A stage is [`MARK`], and then runs of bytes, each after its length: the release, the stage's
/// number with the job spec, and the parts of [`JobSpec::spec`].
#[derive(Debug, Default)]
pub struct StageCodec {
    theirs: BallistaPhysicalExtensionCodec,
}

impl StageCodec {
    fn decode(
        mut bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let mut runs = std::iter::from_fn(|| {
            bytes.split_off(..8).and_then(|length| {
                bytes.split_off(..u64::from_le_bytes(length.try_into().ok()?) as usize)
            })
        });
        let release = String::from_utf8_lossy(runs.next().unwrap_or_default());
        if release != RELEASE {
            return Err(mismatch("the client", &release));
        }
        let (number, job_spec): (usize, JobSpec) = from_json(runs.next().unwrap_or_default())?;
        Ok(StageNode::on(
            Arc::new(JobSpec { spec: runs.map(<[u8]>::to_vec).collect(), ..job_spec }),
            number,
            inputs.to_vec(),
        ))
    }
}

impl PhysicalExtensionCodec for StageCodec {
    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Planned<Arc<dyn ExecutionPlan>> {
        match bytes.strip_prefix(MARK.as_bytes()) {
            Some(ours) => Self::decode(ours, inputs).map_err(|error| wrapped(&error)),
            None => self.theirs.try_decode(bytes, inputs, context, converter),
        }
    }

    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Planned<()> {
        let Some(StageNode { job_spec, number, .. }) = node.downcast_ref() else {
            return self.theirs.try_encode(node, bytes, converter);
        };
        let head = [RELEASE.into(), to_json(&(number, job_spec)).map_err(|error| wrapped(&error))?];
        bytes.extend(MARK.bytes());
        for run in head.iter().chain(job_spec.spec.iter()) {
            bytes.extend((run.len() as u64).to_le_bytes());
            bytes.extend_from_slice(run);
        }
        Ok(())
    }
}
