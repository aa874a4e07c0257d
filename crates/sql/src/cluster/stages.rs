//! Cutting a plan into stages. See [`thence_exchange`] for how rows keep their order.
//!
//! | operator | where it runs |
//! |---|---|
//! | a scan | each task has a share |
//! | a filter, a projection, `UNNEST` | where its rows are |
//! | a join | where its left rows are, if the right side is small or it has no key; else by key |
//! | groups and windows | by key |
//! | a sort, a limit, and all else | in one task |

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{Column, DFSchema, DFSchemaRef};
use datafusion_expr::{
    Expr, ExprSchemable, Extension, FetchType, JoinType, LogicalPlan, LogicalPlanBuilder,
    Projection, SkipType, TableScan, TableSource, Union, when,
};
use thence_exchange::{Arrival, Spread};
use thence_files::Result;
use thence_files::input::Share;

use crate::error::MapDataFusionError;
use crate::inputs::FileTable;
use crate::plan::{self, AsOf, KeyPair, Series, Triggered, Watermarked};
use crate::run::Received;
use crate::tables::Snapshot;

/// Where a stage's rows go.
#[derive(Clone, PartialEq)]
pub enum Distribution {
    /// To the one task of the next stage, or to the client. Numbered ones are merged there.
    InTurn,
    Numbered,
    Everywhere,
    ByKey {
        keys: Vec<Expr>,
        numbers: bool,
        nulls_meet: bool,
    },
    /// By their numbers, which came from so many tasks, so that they are in turn again.
    Back(usize),
    /// In turn, to the tasks that this one of a union's inputs has.
    Among(Share),
}

impl fmt::Display for Distribution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InTurn | Self::Among(_) => f.write_str("sent in order"),
            Self::Numbered | Self::Back(_) => f.write_str("merged back into order"),
            Self::Everywhere => f.write_str("broadcast"),
            Self::ByKey { keys, .. } => write!(
                f,
                "partitioned by {}",
                keys.iter().map(|own| own.schema_name().to_string()).collect::<Vec<_>>().join(", ")
            ),
        }
    }
}

pub struct Stage {
    pub plan: LogicalPlan,
    pub tasks: usize,
    /// Earlier stages, and the leaves that read them.
    pub inputs: Vec<(usize, Arc<Received>)>,
    pub distribution: Distribution,
}

/// A stage so far.
pub(super) struct PartialStage {
    pub plan: LogicalPlan,
    pub tasks: usize,
    pub inputs: Vec<(usize, Arc<Received>)>,
    /// If its rows are not in turn: how many tasks have numbered them, in its last column.
    pub numbered: Option<usize>,
}

pub struct Stages {
    pub all: Vec<Stage>,
    pub(super) spread: Spread,
    /// The task whose shares the scans have.
    index: usize,
}

pub(super) fn column(schema: &DFSchema, place: usize) -> Expr {
    Expr::Column(Column::from(schema.qualified_field(place)))
}

pub(super) fn last_column(plan: &LogicalPlan) -> Expr {
    column(plan.schema(), plan.schema().fields().len() - 1)
}

/// With one more column at `place`, whose name no query has.
pub(super) fn with_number(schema: &DFSchema, place: usize, name: &str) -> Result<DFSchemaRef> {
    let mut fields: Vec<_> =
        schema.iter().map(|(table, own)| (table.cloned(), own.clone())).collect();
    fields.insert(
        place,
        (None, Arc::new(Field::new(format!("(row {name})"), DataType::UInt64, true))),
    );
    DFSchema::new_with_metadata(fields, Default::default()).map(Arc::new).map_df_err()
}

pub(super) fn numbered(schema: &DFSchema) -> Result<DFSchemaRef> {
    with_number(schema, schema.fields().len(), "number")
}

pub(super) fn project(
    input: LogicalPlan,
    exprs: Vec<Expr>,
    schema: DFSchemaRef,
) -> Result<LogicalPlan> {
    Projection::try_new_with_schema(exprs, Arc::new(input), schema)
        .map(LogicalPlan::Projection)
        .map_df_err()
}

pub(super) fn leaf(source: Arc<dyn TableSource>, schema: &DFSchemaRef) -> Result<LogicalPlan> {
    let LogicalPlan::TableScan(scan) = crate::bind::scan("received", source)? else {
        unreachable!("it is a scan")
    };
    Ok(LogicalPlan::TableScan(TableScan { projected_schema: schema.clone(), ..scan }))
}

/// The same node on inputs with the same columns.
pub(super) fn on(
    plan: &LogicalPlan,
    inputs: impl IntoIterator<Item = LogicalPlan>,
) -> Result<LogicalPlan> {
    let mut inputs = inputs.into_iter();
    Ok(plan
        .clone()
        .map_children(|own| Ok(Transformed::yes(inputs.next().unwrap_or(own))))
        .map_df_err()?
        .data)
}

fn source<T: 'static>(scan: &TableScan) -> Option<&T> {
    (scan.source.as_ref() as &dyn std::any::Any).downcast_ref()
}

/// About how many bytes it reads.
fn reads(plan: &LogicalPlan) -> u64 {
    let LogicalPlan::TableScan(scan) = plan else {
        return plan.inputs().into_iter().map(reads).fold(0, u64::saturating_add);
    };
    let columns = scan
        .projection
        .clone()
        .unwrap_or_else(|| (0..scan.source.schema().fields().len()).collect());
    let rows = source::<Series>(scan)
        .map(|own| own.rows)
        .or(Snapshot::of(scan).map(|own| own.manifest.all().map(|own| own.rows).sum()));
    let bytes = source::<FileTable>(scan)
        .map(|file| file.table.size(&file.table_columns(&columns)))
        .map(|own| own.bytes.max(own.rows));
    bytes.unwrap_or(rows.unwrap_or(0).saturating_mul(8 * columns.len().max(1) as u64))
}

fn is_volatile(plan: &LogicalPlan) -> bool {
    plan.exists(|own| Ok(own.expressions().iter().any(Expr::is_volatile))).unwrap_or(true)
}

impl PartialStage {
    pub(super) fn with(self, plan: LogicalPlan) -> Self {
        Self { plan, ..self }
    }

    /// A node of one input, which does to each task's rows what it would do to all.
    fn under(self, node: &LogicalPlan) -> Result<Self> {
        let input = self.plan.clone();
        let schema = node.schema();
        let plan = match node {
            _ if self.numbered.is_none() => on(node, [input])?,
            LogicalPlan::Projection(own) => project(
                input,
                [own.expr.clone(), vec![last_column(&self.plan)]].concat(),
                numbered(schema)?,
            )?,
            LogicalPlan::SubqueryAlias(_) => project(
                input,
                self.plan.schema().columns().into_iter().map(Expr::Column).collect(),
                numbered(schema)?,
            )?,
            _ => on(node, [input])?,
        };
        Ok(self.with(plan))
    }
}

impl Stages {
    /// With `writes_parts`, the last stage's rows are in turn.
    pub fn of(
        plan: &LogicalPlan,
        (spread, index): (Spread, usize),
        writes_parts: bool,
    ) -> Result<Self> {
        let mut stages = Self { all: Vec::new(), spread, index };
        let mut last = stages.cut(plan, usize::MAX)?;
        if writes_parts {
            last = stages.in_turn(last, plan.schema())?;
        }
        let distribution =
            if last.numbered.is_some() { Distribution::Numbered } else { Distribution::InTurn };
        stages.all.push(Stage {
            plan: last.plan,
            tasks: last.tasks,
            inputs: last.inputs,
            distribution,
        });
        Ok(stages)
    }

    pub fn last(&self) -> &Stage {
        &self.all[self.all.len() - 1]
    }

    pub fn shapes(&self) -> Vec<thence_exchange::Stage> {
        self.all
            .iter()
            .map(|own| thence_exchange::Stage {
                tasks: own.tasks,
                inputs: own.inputs.iter().map(|own| own.0).collect(),
            })
            .collect()
    }

    /// A digest of what passes between the stages, on which all processes must agree.
    pub fn outline(&self) -> String {
        let stage = |own: &Stage| {
            format!(
                "{} {} {:?}",
                own.tasks,
                own.distribution,
                own.plan
                    .schema()
                    .fields()
                    .iter()
                    .map(|own| (own.name(), own.data_type()))
                    .collect::<Vec<_>>()
            )
        };
        format!(
            "{:x}",
            std::hash::BuildHasher::hash_one(
                &foldhash::fast::FixedState::default(),
                self.all.iter().map(stage).collect::<Vec<_>>()
            )
        )
    }

    /// Ends a stage, and begins one of so many tasks that reads it as `schema`.
    pub(super) fn send(
        &mut self,
        piece: PartialStage,
        (distribution, arrival): (Distribution, Arrival),
        tasks: usize,
        schema: &DFSchemaRef,
    ) -> Result<PartialStage> {
        let received = Arc::new(Received::of_stage(self.all.len(), schema, arrival));
        self.all.push(Stage {
            plan: piece.plan,
            tasks: piece.tasks,
            inputs: piece.inputs,
            distribution,
        });
        Ok(PartialStage {
            plan: leaf(received.clone(), schema)?,
            tasks,
            inputs: vec![(self.all.len() - 1, received)],
            numbered: None,
        })
    }

    pub(super) fn in_turn(
        &mut self,
        piece: PartialStage,
        schema: &DFSchemaRef,
    ) -> Result<PartialStage> {
        let Some(senders) = piece.numbered else { return Ok(piece) };
        self.send(
            piece,
            (Distribution::Back(senders), Arrival::Merged),
            self.spread.tasks.min(senders),
            schema,
        )
    }

    pub(super) fn in_one(
        &mut self,
        piece: PartialStage,
        schema: &DFSchemaRef,
    ) -> Result<PartialStage> {
        match piece.numbered {
            Some(_) => self.send(piece, (Distribution::Numbered, Arrival::Merged), 1, schema),
            None if piece.tasks > 1 => {
                self.send(piece, (Distribution::InTurn, Arrival::InTurn), 1, schema)
            }
            None => Ok(piece),
        }
    }

    pub(super) fn ordered(&mut self, plan: &LogicalPlan) -> Result<PartialStage> {
        let piece = self.cut(plan, usize::MAX)?;
        self.in_turn(piece, plan.schema())
    }

    /// Rows that are in turn, by key and with their numbers last.
    pub(super) fn by_key(
        &mut self,
        piece: PartialStage,
        keys: Vec<Expr>,
        nulls_meet: bool,
    ) -> Result<PartialStage> {
        let senders = piece.tasks;
        let schema = numbered(piece.plan.schema())?;
        let sent = self.send(
            piece,
            (Distribution::ByKey { keys, numbers: true, nulls_meet }, Arrival::Numbered(0)),
            self.spread.tasks,
            &schema,
        )?;
        Ok(PartialStage { numbered: Some(senders), ..sent })
    }

    /// A node in one task, on these pieces of its inputs.
    pub(super) fn gathered(
        &mut self,
        plan: &LogicalPlan,
        pieces: Vec<PartialStage>,
    ) -> Result<PartialStage> {
        let pieces = pieces
            .into_iter()
            .zip(plan.inputs())
            .map(|(piece, own)| self.in_one(piece, own.schema()))
            .collect::<Result<Vec<_>>>()?;
        let inputs = pieces.iter().flat_map(|own| own.inputs.clone()).collect();
        Ok(PartialStage {
            plan: on(plan, pieces.into_iter().map(|own| own.plan))?,
            tasks: 1,
            inputs,
            numbered: None,
        })
    }

    /// Only the first `most` rows will be read.
    pub(super) fn cut(&mut self, plan: &LogicalPlan, most: usize) -> Result<PartialStage> {
        let whole =
            || PartialStage { plan: plan.clone(), tasks: 1, inputs: Vec::new(), numbered: None };
        let is_mark = plan::extension::<Watermarked>(plan).is_some_and(|own| !own.shows)
            || plan::extension::<Triggered>(plan).is_some();
        match plan {
            // Starting tasks would take longer than the work.
            _ if reads(plan) < self.spread.broadcast / 64 || self.spread.tasks == 1 => Ok(whole()),
            LogicalPlan::TableScan(scan) => Ok(self.shared(scan).map_or_else(whole, |plan| {
                PartialStage { plan, tasks: self.spread.tasks, ..whole() }
            })),
            LogicalPlan::RecursiveQuery(_) => Ok(whole()),
            _ if is_mark => self.cut(plan.inputs()[0], most),
            LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) => {
                self.cut(plan.inputs()[0], most)?.under(plan)
            }
            LogicalPlan::Filter(own) => self.cut(&own.input, usize::MAX)?.under(plan),
            LogicalPlan::Unnest(own) => self.ordered(&own.input)?.under(plan),
            LogicalPlan::Limit(own) => {
                let (skip, fetch) =
                    match (own.get_skip_type().map_df_err()?, own.get_fetch_type().map_df_err()?) {
                        (SkipType::Literal(0), FetchType::Literal(None)) => {
                            return self.cut(&own.input, most);
                        }
                        (SkipType::Literal(skip), FetchType::Literal(fetch)) => (skip, fetch),
                        _ => (0, None),
                    };
                let most = skip.saturating_add(fetch.unwrap_or(usize::MAX));
                let piece = first(self.cut(&own.input, most)?, most)?;
                self.gathered(plan, vec![piece])
            }
            LogicalPlan::Sort(own) if most < usize::MAX && !is_volatile(plan) => {
                let piece = first(self.ordered(&own.input)?.under(plan)?, most)?;
                self.gathered(plan, vec![piece])
            }
            LogicalPlan::Union(own) => self.union(own),
            LogicalPlan::Aggregate(own) => self.aggregate(plan, own),
            LogicalPlan::Window(own) => self.window(plan, own),
            LogicalPlan::Join(own) => {
                let pair = |(left, right): &(Expr, Expr)| KeyPair {
                    left: left.clone(),
                    right: right.clone(),
                    nulls_match: own.null_equality
                        == datafusion_common::NullEquality::NullEqualsNull,
                };
                // For `NOT IN`, a null anywhere on the right counts for every left row.
                let keys: Vec<_> = own.on.iter().filter(|_| !own.null_aware).map(pair).collect();
                self.join(plan, &keys, matches!(own.join_type, JoinType::Right | JoinType::Full))
            }
            _ => match plan::extension::<AsOf>(plan) {
                // A few rows look into a table by its indexes.
                Some(own)
                    if reads(&own.inputs[0]) < self.spread.broadcast / 2_048
                        && has_table(&own.inputs[1]) =>
                {
                    Ok(whole())
                }
                Some(own) => self.join(plan, &own.keys, false),
                None => {
                    let pieces = plan
                        .inputs()
                        .into_iter()
                        .map(|own| self.cut(own, usize::MAX))
                        .collect::<Result<_>>()?;
                    self.gathered(plan, pieces)
                }
            },
        }
    }

    fn shared(&self, scan: &TableScan) -> Option<LogicalPlan> {
        let share = Share { index: self.index, count: self.spread.tasks };
        let source: Arc<dyn TableSource> = match (source::<FileTable>(scan), source::<Series>(scan))
        {
            (Some(file), _) => Arc::new(FileTable { share: Some(share), ..file.clone() }),
            (_, Some(&Series { start, step, rows })) => {
                let own = share.of(rows);
                Arc::new(Series {
                    start: start.wrapping_add(step.wrapping_mul(own.start as i64)),
                    step,
                    rows: own.end - own.start,
                })
            }
            _ => Arc::new(Snapshot::of(scan)?.share(share)),
        };
        Some(LogicalPlan::TableScan(TableScan { source, ..scan.clone() }))
    }

    /// Each input goes to a run of the tasks, so that all are in turn.
    fn union(&mut self, union: &Union) -> Result<PartialStage> {
        let pieces =
            union.inputs.iter().map(|own| self.ordered(own)).collect::<Result<Vec<_>>>()?;
        if pieces.iter().all(|own| own.tasks == 1) {
            return self.gathered(&LogicalPlan::Union(union.clone()), pieces);
        }
        let count = pieces.len();
        let tasks = self.spread.tasks;
        let mut inputs = Vec::new();
        let mut plans = Vec::new();
        for (index, piece) in pieces.into_iter().enumerate() {
            let sent = self.send(
                piece,
                (Distribution::Among(Share { index, count }), Arrival::InTurn),
                tasks,
                union.inputs[index].schema(),
            )?;
            inputs.extend(sent.inputs);
            plans.push(Arc::new(sent.plan));
        }
        Ok(PartialStage {
            plan: LogicalPlan::Union(Union { inputs: plans, schema: union.schema.clone() }),
            tasks,
            inputs,
            numbered: None,
        })
    }

    /// With `keeps_right`, right rows that match nothing come out too, after all others.
    fn join(
        &mut self,
        plan: &LogicalPlan,
        keys: &[KeyPair],
        keeps_right: bool,
    ) -> Result<PartialStage> {
        let [left_plan, right_plan] = plan.inputs()[..] else {
            unreachable!("a join has two sides")
        };
        let left = self.ordered(left_plan)?;
        if !keeps_right && reads(right_plan) < self.spread.broadcast && !is_volatile(right_plan) {
            let joined = on(plan, [left.plan.clone()])?;
            return Ok(left.with(joined));
        }
        let right = self.ordered(right_plan)?;
        let is_keyed = !keys.is_empty()
            && !keys.iter().any(|own| own.left.is_volatile() || own.right.is_volatile());
        if !is_keyed && !keeps_right && left.tasks > 1 {
            let right = self.send(
                right,
                (Distribution::Everywhere, Arrival::InTurn),
                left.tasks,
                right_plan.schema(),
            )?;
            return Ok(PartialStage {
                plan: on(plan, [left.plan, right.plan])?,
                inputs: [left.inputs, right.inputs].concat(),
                ..left
            });
        } else if !is_keyed || left.tasks.max(right.tasks) == 1 {
            return self.gathered(plan, vec![left, right]);
        }
        let [left_keys, right_keys] = plan::key_exprs([left_plan, right_plan], keys)?;
        let nulls_meet = keys.iter().any(|own| own.nulls_match);
        let senders = [left.tasks, right.tasks];
        let [width, right_width] = [left_plan, right_plan].map(|own| own.schema().fields().len());
        let left = self.by_key(left, left_keys, nulls_meet)?;
        let distribution =
            Distribution::ByKey { keys: right_keys, numbers: keeps_right, nulls_meet };
        let mut schema = with_number(plan.schema(), width, "number")?;
        let right = if keeps_right {
            schema = with_number(&schema, schema.fields().len(), "right")?;
            self.send(
                right,
                (distribution, Arrival::Numbered(senders[0])),
                left.tasks,
                &with_number(right_plan.schema(), right_width, "right")?,
            )?
        } else {
            self.send(right, (distribution, Arrival::InTurn), left.tasks, right_plan.schema())?
        };
        let joined = match (plan, plan::extension::<AsOf>(plan)) {
            (LogicalPlan::Join(own), _) => LogicalPlan::Join(datafusion_expr::Join {
                left: left.plan.into(),
                right: right.plan.into(),
                schema,
                ..own.clone()
            }),
            (_, own) => LogicalPlan::Extension(Extension {
                node: Arc::new(AsOf {
                    inputs: [left.plan, right.plan],
                    schema,
                    ..own.expect("it is one").clone()
                }),
            }),
        };
        let own = column(joined.schema(), width);
        let number = if keeps_right {
            when(own.clone().is_null(), last_column(&joined)).otherwise(own).map_df_err()?
        } else {
            own
        };
        let inputs = [left.inputs, right.inputs].concat();
        let numbered = Some(senders[0] + if keeps_right { senders[1] } else { 0 });
        Ok(PartialStage {
            plan: number_last(joined, (width, number), plan.schema())?,
            inputs,
            numbered,
            tasks: left.tasks,
        })
    }
}

/// The columns of `schema`, which a plan has on either side of `place`, and then a number.
pub(super) fn number_last(
    plan: LogicalPlan,
    (place, number): (usize, Expr),
    schema: &DFSchema,
) -> Result<LogicalPlan> {
    debug_assert_eq!(number.get_type(plan.schema()).ok(), Some(DataType::UInt64));
    let columns = (0..schema.fields().len())
        .map(|own| column(plan.schema(), own + usize::from(own >= place)))
        .chain([number])
        .collect();
    project(plan, columns, numbered(schema)?)
}

/// Each task's first rows, among which are the first of all.
fn first(piece: PartialStage, most: usize) -> Result<PartialStage> {
    let fetch = Some(most).filter(|own| i64::try_from(*own).is_ok());
    let plan = LogicalPlanBuilder::from(piece.plan.clone())
        .limit(0, fetch)
        .and_then(LogicalPlanBuilder::build)
        .map_df_err()?;
    Ok(piece.with(plan))
}

pub(super) fn has_table(plan: &LogicalPlan) -> bool {
    plan.exists(|own| {
        Ok(matches!(own, LogicalPlan::TableScan(scan) if Snapshot::of(scan).is_some()))
    })
    .unwrap_or(false)
}
