//! Rows from another process: an earlier stage's on an executor, or a job's result at its client.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use arrow::array::AsArray;
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion_common::DFSchema;
use datafusion_expr::TableSource;
use serde::{Deserialize, Serialize};
use thence_error::{Message, Result, lock};
use thence_exchange::{Arrival, Delivery, Inbox, PackedRows};
use thence_files::input::Tally;
use thence_functions::exactly;
use thence_runtime::{ready, then};

use crate::context::{BatchSize, ScanContext};
use crate::node::{Batches, NodeColumn, Operator};
use crate::rows::Project;
use crate::{Batch, BatchColumn, Node, QueryContext};

/// A task's report to the client.
#[derive(Default, Serialize, Deserialize)]
pub struct TaskReport {
    pub notices: Vec<Message>,
    pub tallies: BTreeMap<String, BTreeMap<usize, Tally>>,
    /// The rows in its part of the output.
    pub written: u64,
}

impl TaskReport {
    pub fn sum(reports: Vec<Self>) -> Self {
        let mut sum = Self::default();
        for Self { notices, tallies, written } in reports {
            sum.notices.extend(notices);
            tallies
                .into_iter()
                .for_each(|(table, parts)| sum.tallies.entry(table).or_default().extend(parts));
            sum.written += written;
        }
        sum
    }

    pub fn into_notices(self) -> Vec<Message> {
        Vec::from_iter(std::collections::BTreeSet::from_iter(
            self.notices.into_iter().chain(QueryContext::tallied(&self.tallies)),
        ))
    }
}

/// A table source, and its operator, whose rows arrive from another process.
pub struct Received {
    label: String,
    schema: SchemaRef,
    outputs: Vec<NodeColumn>,
    arrival: Arrival,
    inbox: OnceLock<Inbox>,
    delivery: Option<Arc<Delivery>>,
}

impl Received {
    pub fn of_stage(stage: usize, schema: &DFSchema, arrival: Arrival) -> Self {
        let field = |(index, field): (usize, &Arc<Field>)| {
            Field::new(index.to_string(), field.data_type().clone(), true)
        };
        let fields = Schema::new(schema.fields().iter().enumerate().map(field).collect::<Vec<_>>());
        Self {
            label: format!("Rows of stage {stage}"),
            schema: fields.into(),
            outputs: NodeColumn::all(schema),
            arrival,
            inbox: OnceLock::new(),
            delivery: None,
        }
    }

    /// The source for a job's result. Its columns are written as those of the `local` plan would
    /// be.
    pub fn result(
        schema: &DFSchema,
        local: &Node,
        arrival: Arrival,
        delivery: Arc<Delivery>,
    ) -> Self {
        let names = thence_plan::file_table::distinct_names(
            schema.fields().iter().map(|field| field.name().as_str()),
        );
        let fields = schema
            .fields()
            .iter()
            .zip(names)
            .map(|(field, name)| Field::new(name, field.data_type().clone(), true));
        Self {
            schema: Arc::new(Schema::new(fields.collect::<Vec<_>>())),
            outputs: local.moved(),
            delivery: Some(delivery),
            ..Self::of_stage(0, schema, arrival)
        }
    }

    pub fn fill(&self, inbox: Inbox) {
        _ = self.inbox.set(inbox);
    }

    pub(super) fn node(self: Arc<Self>, columns: Vec<usize>) -> Node {
        let label = self.label.clone();
        let outputs = self.outputs.clone();
        let size = self.inbox.get().map(|inbox| inbox.size);
        Project::pick(Node::new(label, self, Vec::new(), outputs).sized(size), columns)
    }
}

impl TableSource for Received {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }
}

impl Operator for Arc<Received> {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let batches = match (&self.delivery, self.inbox.get()) {
            (Some(delivery), _) => delivery.run()?.rows(self.arrival),
            (_, inbox) => inbox.expect("the task has filled it").rows(self.arrival),
        };
        // A batch may become a row group, and packets are small.
        let max_bytes = if cx.batch_size == BatchSize::Large && self.delivery.is_some() {
            cx.query.piece_bytes().min(16 << 20)
        } else {
            0
        };
        let mut batches = batches.peekable();
        let runs = std::iter::from_fn(move || {
            let mut run = vec![batches.next()?];
            let mut bytes = 0;
            while let Some(next) = batches.next_if(|next| {
                next.as_ref().is_ok_and(|rows| {
                    bytes += rows.bytes();
                    bytes < max_bytes
                })
            }) {
                run.push(next);
            }
            Some(run.into_iter().collect::<Result<Vec<_>>>())
        });
        Ok(then(ready(runs), move |run: Vec<PackedRows>| {
            let run: Vec<_> = run.into_iter().map(PackedRows::unpack).collect::<Result<_>>()?;
            let column = |(index, output): (usize, &NodeColumn)| {
                if let [only] = &run[..]
                    && let Some(coded) = only.column(index).as_any_dictionary_opt()
                    && let entries = exactly(coded.values(), &output.data_type)?
                    && let Some(picked) = BatchColumn::of_coded(&coded.with_values(entries))
                {
                    return Ok(picked);
                }
                let arrays = run
                    .iter()
                    .map(|batch| exactly(batch.column(index), &output.data_type))
                    .collect::<Result<Vec<_>>>()?;
                Ok(BatchColumn::Array(arrow::compute::concat(
                    &arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>(),
                )?))
            };
            Ok(Batch {
                rows: run.iter().map(|batch| batch.num_rows()).sum(),
                columns: node.outputs.iter().enumerate().map(column).collect::<Result<_>>()?,
                lineage: None,
            })
        }))
    }

    fn notices(&self) -> Vec<Message> {
        self.delivery
            .iter()
            .flat_map(|delivery| {
                TaskReport::sum(delivery.reports().unwrap_or_default()).into_notices()
            })
            .collect()
    }
}

impl QueryContext {
    pub(super) fn report(&self, notices: Vec<Message>) -> TaskReport {
        TaskReport { notices, tallies: lock(&self.tallies).clone(), written: 0 }
    }
}
