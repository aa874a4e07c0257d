//! The [`Operator`] trait, and the [`Node`] that ties an operator to its inputs in a compiled plan.

use std::any::Any;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::datatypes::DataType;
use datafusion_common::DFSchema;
use thence_error::{Error, ErrorKind, Message, Result, Retry, lock};
use thence_files::input::{FileColumn, Size, plain_type};
use thence_runtime::{Tasks, then};

use crate::context::ScanContext;
use crate::{Batch, QueryContext};

pub type Batches<'s, 'a> = Tasks<'s, 'a, Batch<'a>>;

pub trait Operator: Any + Send + Sync {
    /// Returns tasks that make the operator's rows, in the order that it promises. Anything that
    /// needs all the input is done before this returns.
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>>;

    /// Returns the operator's rows for one batch of its first input, if they depend on no other
    /// batch.
    fn step<'a>(&self, node: &Node, _: Batch<'a>, _: &QueryContext) -> Result<Batch<'a>> {
        Err(Error::new(ErrorKind::Internal, format!("{} needs all its input", node.label)))
    }

    /// Whether the operator holds rows or groups that cannot spill, and so needs a share of memory.
    fn holds_table(&self) -> bool {
        false
    }

    /// The text that `EXPLAIN ANALYZE` shows in place of the operator's row count.
    fn note(&self) -> Option<String> {
        None
    }

    /// What the user should know of the last run.
    fn notices(&self) -> Vec<Message> {
        Vec::new()
    }

    /// Called when a run ends. Returns a reason to run again, if the operator gave rows on an
    /// assumption that it has not confirmed.
    fn finish_run(&self) -> Option<Retry> {
        None
    }
}

/// One of an operator's columns.
#[derive(Clone)]
pub struct NodeColumn {
    /// The column's type, which is a [`plain_type`].
    pub data_type: DataType,
    /// The column of a file whose values these are, unchanged.
    pub origin: Option<FileColumn>,
    /// Whether each batch has the column as a Parquet chunk that the output can copy unchanged.
    pub is_copyable: bool,
}

impl NodeColumn {
    pub fn new(data_type: &DataType) -> Self {
        Self { data_type: plain_type(data_type), origin: None, is_copyable: false }
    }

    pub fn all(schema: &DFSchema) -> Vec<Self> {
        schema.fields().iter().map(|field| Self::new(field.data_type())).collect()
    }

    /// Describes this column once its rows are filtered or reordered, so that it cannot be copied.
    pub fn moved(&self) -> Self {
        Self { is_copyable: false, ..self.clone() }
    }
}

/// What `EXPLAIN` shows of each node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExplainDetail {
    Labels,
    /// Each label, with the rows and the strategy of the last run.
    RowCounts,
}

/// An operator with its inputs and its output columns.
pub struct Node {
    pub operator: Box<dyn Operator>,
    pub inputs: Vec<Node>,
    pub outputs: Vec<NodeColumn>,
    /// A rough upper bound on the output. It is set only if a second scan is cheap and gives the
    /// same batches.
    pub size: Option<Size>,
    /// The node's line in `EXPLAIN`, which leaves out a node whose label is empty.
    pub label: String,
    /// Notices for the user about how the node reads its input.
    pub notices: Vec<Message>,
    /// The strategy of the last scan, for `EXPLAIN ANALYZE`.
    pub note: Mutex<String>,
    rows: AtomicU64,
}

impl Node {
    pub fn new(
        label: String,
        operator: impl Operator + 'static,
        inputs: Vec<Self>,
        outputs: Vec<NodeColumn>,
    ) -> Self {
        Self {
            operator: Box::new(operator),
            inputs,
            outputs,
            size: None,
            label,
            notices: Default::default(),
            note: Default::default(),
            rows: Default::default(),
        }
    }

    pub fn sized(self, size: Option<Size>) -> Self {
        Self { size, ..self }
    }

    pub fn noticing(self, notices: Vec<Message>) -> Self {
        Self { notices, ..self }
    }

    pub fn moved(&self) -> Vec<NodeColumn> {
        self.outputs.iter().map(NodeColumn::moved).collect()
    }

    pub fn types(&self) -> impl Iterator<Item = &DataType> {
        self.outputs.iter().map(|output| &output.data_type)
    }

    pub fn scan<'s, 'a>(&'a self, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        self.rows.store(0, Ordering::Relaxed);
        Ok(then(self.operator.scan(self, cx)?, |batch: Batch<'a>| {
            self.rows.fetch_add(batch.rows as u64, Ordering::Relaxed);
            Ok(batch)
        }))
    }

    /// Takes a batch from the first leaf through every operator up to this one.
    pub fn step<'a>(&self, batch: Batch<'a>, query: &QueryContext) -> Result<Batch<'a>> {
        let batch =
            if let Some(input) = self.inputs.first() { input.step(batch, query)? } else { batch };
        self.operator.step(self, batch, query)
    }

    pub fn operator<T: Any>(&self) -> Option<&T> {
        (self.operator.as_ref() as &dyn Any).downcast_ref()
    }

    pub fn set_note(&self, note: &str) {
        note.clone_into(&mut lock(&self.note));
    }

    /// This node and all beneath it.
    pub fn all(&self) -> Vec<&Self> {
        let mut nodes = vec![self];
        let mut next = 0;
        while let Some(node) = nodes.get(next) {
            nodes.extend(&node.inputs);
            next += 1;
        }
        nodes
    }

    pub fn explain(&self, depth: usize, detail: ExplainDetail) -> String {
        let mut text = String::new();
        if !self.label.is_empty() {
            let rows = self.rows.load(Ordering::Relaxed);
            let note = lock(&self.note);
            let counts = format!(
                "  [{}]",
                self.operator.note().unwrap_or(format!(
                    "{rows} rows{}{note}",
                    if note.is_empty() { "" } else { ", " }
                ))
            );
            text = format!(
                "{}{}{}\n",
                "  ".repeat(depth),
                self.label,
                if detail == ExplainDetail::RowCounts { &counts } else { "" }
            );
        }
        let depth = depth + usize::from(!text.is_empty());
        text.extend(self.inputs.iter().map(|input| input.explain(depth, detail)));
        text
    }
}

/// The items of each list in turn.
pub fn flatten<T>(lists: impl Iterator<Item = Result<Vec<T>>>) -> impl Iterator<Item = Result<T>> {
    lists.flat_map(|list| {
        list.map_or_else(|error| vec![Err(error)], |list| list.into_iter().map(Ok).collect())
    })
}
