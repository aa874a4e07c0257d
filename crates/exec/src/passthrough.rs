//! Joins a cluster's result to the passthrough columns, which never leave the client.
//!
//! Where one machine would copy a Parquet file's chunks to the output, so does the client. Those
//! columns are then neither decoded nor shuffled.

use arrow::compute::concat;
use datafusion_expr::LogicalPlan;
use thence_error::{Error, ErrorKind, Result};
use thence_files::output::WriteOptions;
use thence_runtime::{ready, then};

use crate::context::{BatchSize, ScanContext};
use crate::node::{Batches, Operator};
use crate::rows::Project;
use crate::{Batch, BatchColumn, Compiler, Node, Outcome, Runner, sink};

/// A plan that is being written, some of whose columns are its first scan's chunks.
pub struct PassthroughColumns {
    scan: Node,
    /// For each column of the plan, the scan's column that it is copied from, if any.
    sources: Vec<Option<usize>>,
}

impl PassthroughColumns {
    /// `None` unless some columns can be copied, and some cannot.
    pub fn of(plan: &LogicalPlan, runner: &Runner, options: &WriteOptions) -> Result<Option<Self>> {
        let mut scan = sink::compiled(plan, runner, options)?;
        let outputs = scan.outputs.clone();
        while !scan.inputs.is_empty() {
            scan = scan.inputs.swap_remove(0);
        }
        let source = |(output, field): (&crate::node::NodeColumn, &arrow::datatypes::FieldRef)| {
            let name = output.origin.as_ref()?.name();
            (output.is_copyable && name == field.name()).then_some(())?;
            scan.outputs.iter().position(|scanned| {
                scanned.origin.as_ref().is_some_and(|origin| origin.name() == name)
            })
        };
        let sources: Vec<_> = outputs.iter().zip(plan.schema().fields()).map(source).collect();
        let is_mixed = sources.contains(&None) && sources.iter().any(Option::is_some);
        Ok(is_mixed.then_some(Self { scan, sources }))
    }

    /// Returns the indices of the columns that must be computed.
    pub fn wanted(&self) -> Vec<usize> {
        (0..self.sources.len()).filter(|index| self.sources[*index].is_none()).collect()
    }

    /// Writes `plan`'s rows. The plan `rest` gives the [wanted](Self::wanted) columns.
    pub fn write(
        self,
        [plan, rest]: [&LogicalPlan; 2],
        runner: &Runner,
        options: &WriteOptions,
    ) -> Result<Outcome> {
        let rest = Compiler::new(runner, None).compile(rest)?;
        let mut computed_indices = self.scan.outputs.len()..;
        let picked = self
            .sources
            .iter()
            .filter_map(|source| source.or_else(|| computed_indices.next()))
            .collect();
        let outputs = [self.scan.outputs.clone(), rest.outputs.clone()].concat();
        let both = Node::new(String::new(), Paired, vec![self.scan, rest], outputs);
        sink::write_node(&Project::pick(both, picked), plan, runner, options)
    }
}

/// Each batch of the first input, whole, with as many rows of the second.
struct Paired;

impl Operator for Paired {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let changed = || {
            Error::new(ErrorKind::Io, "an input has changed during the job").help("run it again")
        };
        let mut others = node.inputs[1]
            .scan(cx.with_batches(BatchSize::Small))?
            .map(|task| task.and_then(|task| task()));
        let mut wholes = cx.workers.run(node.inputs[0].scan(cx)?);
        let mut rest = None::<Batch<'a>>;
        let mut next = move || {
            let Some(whole) = wholes.next().transpose()? else {
                let more = rest.take().or(others.next().transpose()?);
                return more.map_or(Ok(None), |_| Err(changed()));
            };
            let mut wanted = whole.rows;
            let mut pieces = Vec::new();
            while wanted > 0 {
                let batch = rest.take().map(Ok).or_else(|| others.next()).ok_or_else(changed)??;
                let count = wanted.min(batch.rows);
                rest = (count < batch.rows).then(|| batch.slice(count..batch.rows)).transpose()?;
                wanted -= count;
                pieces.push(batch.slice(0..count)?);
            }
            Ok(Some((whole, pieces)))
        };
        let pairs = ready(std::iter::from_fn(move || next().transpose()));
        Ok(then(pairs, move |(mut whole, pieces): (Batch<'a>, Vec<Batch<'a>>)| {
            for (column, data_type) in node.inputs[1].types().enumerate() {
                let arrays =
                    pieces.iter().map(|piece| piece.array(column)).collect::<Result<Vec<_>>>()?;
                whole.columns.push(BatchColumn::Array(match &arrays[..] {
                    [] => arrow::array::new_empty_array(data_type),
                    _ => concat(&arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>())?,
                }));
            }
            Ok(whole)
        }))
    }
}
