//! Compiles a logical plan into a tree of operators.
//!
//! Only filters and projections compute expressions. Any other operator has what it needs
//! [added](Compiler::with_columns) to its input as columns.

mod column_tests;
mod groups;
mod joins;
mod ranges;
mod subqueries;
mod tables;

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use arrow::compute::SortOptions;
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{DFSchema, ScalarValue};
use datafusion_expr::expr::{AggregateFunction, InSubquery};
use datafusion_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion_expr::utils::split_conjunction;
use datafusion_expr::{Expr, FetchType, LogicalPlan, SkipType, SortExpr, TableScan, Values, lit};
use datafusion_physical_expr::aggregate::{AggregateFunctionExpr, LoweredAggregateBuilder};
use thence_error::{Error, ErrorKind, Result, query_error};
use thence_files::input::Size;
use thence_files::output::Compression;
use thence_functions::types::is_text;
use thence_functions::{MapDataFusionError, exactly, external, properties};
use thence_plan::file_table::FileTable;
use thence_plan::logical;
use thence_plan::logical::wide::ColumnIndex;
use thence_plan::logical::{RangeJoin, RangeOutput, Series, WorkTable};
use thence_plan::snapshot::Snapshot;

use crate::batch::record;
use crate::expression::Expression;
use crate::feed::Feed;
use crate::node::NodeColumn;
use crate::positional::PositionalJoin;
use crate::recursion::{LastRound, Recursion};
use crate::right_sides::RightSide;
use crate::rows::{Filter, Limit, Project, Union};
use crate::scan::{Count, LiteralRows, Scan};
use crate::sort::Sort;
use crate::table::TableReader;
use crate::unnest::Unnest;
use crate::watermark::WatermarkColumn;
use crate::{Batch, Node, Runner, table};

pub use self::subqueries::{column, first_column, scalar, watch_times};

/// Turns the nodes of an optimized plan into [`Node`]s.
pub struct Compiler<'e> {
    runner: &'e Runner,
    /// The compression of a Parquet output that could take stored chunks.
    copies: Option<Option<Compression>>,
    /// The enclosing recursive queries, by name, innermost last.
    recursions: RefCell<Vec<(String, LastRound)>>,
    /// The plan nodes whose rows the caller supplies.
    feeds: Vec<(&'e LogicalPlan, Feed)>,
    kept_versions: KeptVersions,
    /// Whether a `LIMIT` may stop the node that is being compiled before its last row.
    stops_early: Cell<bool>,
    /// How many as-of joins run at once with the node that is being compiled. Each has parts of its
    /// inputs in flight, so the parts are that much smaller.
    joins_at_once: Cell<usize>,
    /// The distinct right sides of the as-of joins so far.
    right_sides: RefCell<Vec<RightSide>>,
}

/// Which versions of its right rows an as-of join keeps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeptVersions {
    /// All of them only if the join's condition, ranking or deletions need them.
    AsNeeded,
    All,
}

/// Which columns of a plan's result will be read, and at most how many rows.
#[derive(Clone)]
struct Demand {
    columns: Vec<bool>,
    rows: usize,
}

impl Demand {
    fn all(plan: &LogicalPlan) -> Self {
        Self { columns: vec![true; plan.schema().fields().len()], rows: usize::MAX }
    }
}

fn texts<'x>(exprs: impl IntoIterator<Item = &'x Expr>) -> String {
    exprs
        .into_iter()
        .map(|expr| thence_functions::text_of(&expr.clone().unalias()))
        .collect::<Vec<_>>()
        .join(", ")
}

fn options(key: &SortExpr) -> SortOptions {
    SortOptions { descending: !key.asc, nulls_first: key.nulls_first }
}

fn lowered(call: AggregateFunction, schema: &DFSchema) -> Result<Arc<AggregateFunctionExpr>> {
    let call = Expr::AggregateFunction(call);
    let properties = properties();
    let context = PhysicalPlanningContext::default();
    let builder =
        LoweredAggregateBuilder::new(&call, schema, schema.as_arrow(), &properties, &context);
    Ok(builder.build().map_df_err()?.aggregate)
}

/// Returns the index of `item` in `list`, appending it if it is absent.
pub(crate) fn index_or_push<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|existing| *existing == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

fn count_as_of_joins(plan: &LogicalPlan) -> usize {
    let beneath: usize = plan.inputs().into_iter().map(count_as_of_joins).sum();
    beneath + usize::from(logical::extension::<logical::AsOf>(plan).is_some())
}

fn unsupported(what: &str) -> Error {
    query_error(format!("{what} is not supported"))
        .help("write it as a join; for the latest row before a time, an ASOF JOIN")
}

impl<'e> Compiler<'e> {
    pub fn new(runner: &'e Runner, copies: Option<Option<Compression>>) -> Self {
        Self {
            runner,
            copies,
            recursions: RefCell::default(),
            feeds: Vec::new(),
            kept_versions: KeptVersions::AsNeeded,
            stops_early: Cell::new(false),
            joins_at_once: Cell::new(0),
            right_sides: RefCell::default(),
        }
    }

    pub fn fed(
        self,
        feeds: impl Iterator<Item = (&'e LogicalPlan, Feed)>,
        kept_versions: KeptVersions,
    ) -> Self {
        Self { feeds: feeds.collect(), kept_versions, ..self }
    }

    pub fn compile(&self, plan: &LogicalPlan) -> Result<Node> {
        self.node(plan, Demand::all(plan))
    }

    fn node(&self, plan: &LogicalPlan, demand: Demand) -> Result<Node> {
        let outer = self.stops_early.get();
        self.stops_early.set(match plan {
            LogicalPlan::Limit(limit) => outer || limit.fetch.is_some(),
            LogicalPlan::Aggregate(_) | LogicalPlan::Sort(_) | LogicalPlan::Window(_) => false,
            _ => outer,
        });
        let joins = self.joins_at_once.get();
        if joins == 0 && logical::extension::<logical::AsOf>(plan).is_some() {
            self.joins_at_once.set(count_as_of_joins(plan));
        }
        let node = self.operator(plan, demand);
        self.joins_at_once.set(joins);
        self.stops_early.set(outer);
        node
    }

    fn operator(&self, plan: &LogicalPlan, mut demand: Demand) -> Result<Node> {
        let outputs = || NodeColumn::all(plan.schema());
        if let Some((_, feed)) =
            self.feeds.iter().find(|(fed_plan, _)| std::ptr::eq(*fed_plan, plan))
        {
            return Ok(Node::new("Stream".into(), feed.clone(), Vec::new(), outputs()));
        } else if let Some(triggered) = logical::extension::<logical::Triggered>(plan) {
            return self.node(&triggered.input, demand);
        } else if let Some(watermarked) = logical::extension::<logical::Watermarked>(plan) {
            if !watermarked.shows {
                return self.node(&watermarked.input, demand);
            }
            let operator =
                WatermarkColumn { column: watermarked.column()?, pace: watermarked.pace };
            return Ok(Node::new(
                format!("Watermark on {}", watermarked.time),
                operator,
                vec![self.compile(&watermarked.input)?],
                outputs(),
            ));
        }
        Ok(match plan {
            LogicalPlan::TableScan(scan) => self.scan(scan)?,
            LogicalPlan::SubqueryAlias(alias) => self.node(&alias.input, demand)?,
            LogicalPlan::Projection(projection) => {
                let index = ColumnIndex::new(projection.input.schema());
                let width = projection.input.schema().fields().len();
                let mut columns = vec![false; width];
                let mut computed = Vec::new();
                let mut picked = Vec::new();
                for (expr, is_read) in projection.expr.iter().zip(demand.columns) {
                    let expr = self.indexed_expression(expr, &index)?;
                    if is_read || expr.column.is_none() {
                        expr.inputs.iter().for_each(|&input| columns[input] = true);
                    }
                    picked.push(expr.column.unwrap_or(width + computed.len()));
                    computed.extend(expr.column.is_none().then_some(expr));
                }
                let rows =
                    if self.runner.options.rejects_bad_rows { usize::MAX } else { demand.rows };
                let label =
                    computed.iter().map(|expr| expr.text.as_str()).collect::<Vec<_>>().join(", ");
                let label = if computed.is_empty() { label } else { format!("Compute: {label}") };
                Project::node(
                    self.node(&projection.input, Demand { columns, rows })?,
                    computed,
                    picked,
                    label,
                )
            }
            LogicalPlan::Filter(filter) => {
                let predicate = self.settled(&filter.predicate)?;
                let schema = filter.input.schema();
                let test = self.condition(&predicate, schema)?;
                let is_tentative = |part: &&Expr| thence_functions::as_tentative(part).is_some();
                let mut parts = split_conjunction(&predicate);
                if test.can_fail() || test.is_volatile || parts.iter().any(is_tentative) {
                    parts.clear();
                }
                let index = ColumnIndex::new(schema);
                let parts = parts.into_iter().map(|part| self.indexed_expression(part, &index));
                let parts = parts.collect::<Result<_>>()?;
                test.inputs.iter().for_each(|&input| demand.columns[input] = true);
                let narrowed = column_tests::narrowed(&filter.input, &predicate);
                Filter { test, parts }.node(self.node(
                    narrowed.as_ref().unwrap_or(&filter.input),
                    Demand { rows: usize::MAX, ..demand },
                )?)
            }
            LogicalPlan::Limit(limit) => {
                let (SkipType::Literal(skip), FetchType::Literal(fetch)) =
                    (limit.get_skip_type().map_df_err()?, limit.get_fetch_type().map_df_err()?)
                else {
                    return Err(query_error("LIMIT and OFFSET take whole numbers"));
                };
                let rows = skip.saturating_add(fetch.unwrap_or(usize::MAX).min(demand.rows));
                let input = self.node(&limit.input, Demand { rows, ..demand })?;
                if skip == 0 && fetch.is_none() {
                    return Ok(input);
                }
                let label = format!(
                    "Limit: {} after {skip}",
                    fetch.map_or("all".to_owned(), |fetch| fetch.to_string())
                );
                let outputs = input.moved();
                Node::new(
                    label,
                    Limit { skip, fetch: fetch.unwrap_or(usize::MAX) },
                    vec![input],
                    outputs,
                )
            }
            LogicalPlan::Sort(sort) => {
                let exprs: Vec<&Expr> = sort.expr.iter().map(|key| &key.expr).collect();
                let (input, columns) = self.with_columns(
                    self.compile(&sort.input)?,
                    sort.input.schema(),
                    exprs.iter().copied(),
                )?;
                let keys = columns.into_iter().zip(sort.expr.iter().map(options)).collect();
                let spell =
                    |key: &SortExpr| texts([&key.expr]) + if key.asc { "" } else { " DESC" };
                let label =
                    format!("Sort: {}", sort.expr.iter().map(spell).collect::<Vec<_>>().join(", "));
                let outputs = input.moved();
                Project::pick(
                    Node::new(label, Sort { keys, max_rows: demand.rows }, vec![input], outputs),
                    (0..demand.columns.len()).collect(),
                )
            }
            LogicalPlan::Union(union) => {
                let inputs = union
                    .inputs
                    .iter()
                    .map(|input| self.compile(input))
                    .collect::<Result<Vec<_>>>()?;
                let size = inputs.iter().map(|input| input.size).sum::<Option<Size>>();
                Node::new("Union all".into(), Union, inputs, outputs()).sized(size)
            }
            // A rejected row is named by its place in the left side's file.
            LogicalPlan::Aggregate(aggregate)
                if self.feeds.is_empty()
                    && !self.runner.options.rejects_bad_rows
                    && let Some(swapped) = logical::with_smaller_build_side(aggregate)? =>
            {
                self.compile(&swapped)?
            }
            LogicalPlan::Aggregate(aggregate) => self.aggregate(aggregate)?,
            LogicalPlan::Window(window) => self.windows(window)?,
            LogicalPlan::Join(join) => self.join(join, demand.columns)?,
            _ if let Some(join) = logical::extension::<RangeJoin>(plan) => match &join.output {
                RangeOutput::Aggregates(calls) => {
                    self.range_aggregate(join, calls, plan.schema(), &demand.columns)?
                }
                RangeOutput::Rows(limit) => self.first_rows(join, *limit, demand.columns)?,
            },
            LogicalPlan::Extension(_) => match logical::extension::<logical::AsOf>(plan) {
                Some(join) => self.asof(join, demand.columns)?,
                None => {
                    let inputs = plan
                        .inputs()
                        .into_iter()
                        .map(|input| self.compile(input))
                        .collect::<Result<Vec<_>>>()?;
                    let outputs = inputs.iter().flat_map(Node::moved).collect();
                    Node::new("Positional join".into(), PositionalJoin, inputs, outputs)
                }
            },
            LogicalPlan::Values(Values { values, .. }) => self.values(values, outputs())?,
            LogicalPlan::EmptyRelation(empty) => {
                let nulls = vec![lit(ScalarValue::Null); plan.schema().fields().len()];
                self.values(&vec![nulls; empty.produce_one_row.into()], outputs())?
            }
            LogicalPlan::Unnest(unnest) => {
                if unnest.list_type_columns.iter().any(|(_, list)| list.depth > 1) {
                    return Err(query_error("unnest takes one level at a time")
                        .help("unnest each level in its own subquery"));
                }
                let lists = unnest.list_type_columns.iter().map(|(column, _)| *column).collect();
                let operator = Unnest { lists, structs: unnest.struct_type_columns.clone() };
                Node::new("Unnest".into(), operator, vec![self.compile(&unnest.input)?], outputs())
            }
            LogicalPlan::RecursiveQuery(query) => {
                let operator =
                    Recursion { last: LastRound::default(), is_distinct: query.is_distinct };
                self.recursions.borrow_mut().push((query.name.clone(), operator.last.clone()));
                let inputs =
                    vec![self.compile(&query.static_term)?, self.compile(&query.recursive_term)?];
                self.recursions.borrow_mut().pop();
                Node::new(format!("Recursion: {}", query.name), operator, inputs, outputs())
            }
            _ => return Err(unsupported("this kind of correlated subquery")),
        })
    }

    fn scan(&self, scan: &TableScan) -> Result<Node> {
        let source = scan.source.as_ref() as &dyn std::any::Any;
        let schema = scan.source.schema();
        let columns =
            scan.projection.clone().unwrap_or_else(|| (0..schema.fields().len()).collect());
        if let Some(file) = source.downcast_ref::<FileTable>() {
            // A guessed type is checked only by the rows that are read, and text fits any row.
            let is_open = |&column: &usize| {
                file.columns[column].is_guess && !is_text(&file.columns[column].data_type)
            };
            if self.stops_early.get() && columns.iter().any(is_open) {
                return Err(Error::new(ErrorKind::Type, "rows past the LIMIT may change a type"));
            }
            let resources = &self.runner.pool.resources;
            return Scan::node(
                file.clone(),
                columns,
                resources,
                self.copies,
                self.joins_at_once.get(),
            );
        } else if let Some(snapshot) = Snapshot::of(scan) {
            let reading =
                TableReader::new(snapshot.clone(), scan.table_name.table(), &scan.filters)?;
            return Ok(table::TableScan::node(reading.into(), columns));
        } else if let Ok(received) = (scan.source.clone()
            as std::sync::Arc<dyn std::any::Any + Send + Sync>)
            .downcast::<crate::Received>()
        {
            return Ok(received.node(columns));
        } else if let Some(&series) = source.downcast_ref::<Series>() {
            return Ok(Count(series).node(NodeColumn::all(&scan.projected_schema)));
        }
        let name = source.downcast_ref::<WorkTable>().map(|table| &table.name);
        let last = self
            .recursions
            .borrow()
            .iter()
            .rfind(|(recursion_name, _)| Some(recursion_name) == name)
            .map(|(_, last)| last.clone());
        let last = last.ok_or_else(|| unsupported("a recursive reference in a subquery"))?;
        let outputs =
            schema.fields().iter().map(|field| NodeColumn::new(field.data_type())).collect();
        Ok(Project::pick(Node::new("Last round".into(), last, Vec::new(), outputs), columns))
    }

    fn values(&self, rows: &[Vec<Expr>], outputs: Vec<NodeColumn>) -> Result<Node> {
        let schema = DFSchema::empty();
        let one = Batch::new(Vec::new(), 1);
        let column = |(column, output): (usize, &NodeColumn)| {
            let value = |row: &Vec<Expr>| {
                exactly(&self.expression(&row[column], &schema)?.evaluate(&one)?, &output.data_type)
            };
            let mut values = rows.iter().map(value).collect::<Result<Vec<_>>>()?;
            values.push(arrow::array::new_empty_array(&output.data_type));
            Ok(arrow::compute::concat(&values.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
        };
        let batch =
            record(outputs.iter().enumerate().map(column).collect::<Result<_>>()?, rows.len())?;
        let size =
            Size { rows: rows.len() as u64, bytes: thence_runtime::batch_bytes(&batch) as u64 };
        Ok(Node::new(
            format!("Values: {} row(s)", rows.len()),
            LiteralRows(batch),
            Vec::new(),
            outputs,
        )
        .sized(Some(size)))
    }

    /// Runs each subquery in `expr` that DataFusion has not turned into a join, and replaces it
    /// with its value.
    pub fn settled(&self, expr: &Expr) -> Result<Expr> {
        const MAX_LISTED: usize = 1_000_000;
        let settle = |term: Expr| {
            let subquery = match &term {
                Expr::ScalarSubquery(subquery) | Expr::InSubquery(InSubquery { subquery, .. }) => {
                    subquery
                }
                Expr::Exists(exists) => &exists.subquery,
                _ => return Ok(Transformed::no(term)),
            };
            let plan = subquery.subquery.clone();
            let runner = self.runner;
            if !subquery.outer_ref_columns.is_empty() {
                return Err(unsupported("this kind of correlated subquery"));
            }
            Ok(Transformed::yes(match term {
                Expr::InSubquery(InSubquery { expr, negated, .. }) => {
                    let values = subqueries::column(&plan, runner, MAX_LISTED + 1)?;
                    if values.len() > MAX_LISTED {
                        return Err(unsupported(&format!(
                            "an IN of over {MAX_LISTED} values outside WHERE"
                        )));
                    }
                    let values = exactly(&values, plan.schema().field(0).data_type())?;
                    let list = (0..values.len())
                        .map(|row| ScalarValue::try_from_array(&values, row).map(lit).map_df_err());
                    if values.is_empty() {
                        lit(negated)
                    } else {
                        expr.in_list(list.collect::<Result<_>>()?, negated)
                    }
                }
                Expr::Exists(exists) => {
                    lit(subqueries::column(&plan, runner, 1)?.is_empty() == exists.negated)
                }
                _ => lit(subqueries::scalar(&plan, runner)?),
            }))
        };
        Ok(expr.clone().transform_up(|term| settle(term).map_err(external)).map_df_err()?.data)
    }

    fn expression(&self, expr: &Expr, schema: &DFSchema) -> Result<Expression> {
        Expression::new(self.settled(expr)?, schema)
    }

    /// Compiles one of many expressions over a schema, without searching all its columns.
    fn indexed_expression(&self, expr: &Expr, index: &ColumnIndex<'_>) -> Result<Expression> {
        let Some(read) = index.read_by(expr) else { return self.expression(expr, index.schema) };
        let mut compiled = self.expression(expr, &read.schema)?;
        for input in compiled.inputs.iter_mut().chain(&mut compiled.column) {
            *input = read.indices[*input];
        }
        Ok(compiled)
    }

    fn condition(&self, expr: &Expr, schema: &DFSchema) -> Result<Expression> {
        Expression::condition(self.settled(expr)?, schema)
    }

    /// Extends `input`, whose schema is `schema`, with a column for each of `exprs`. Returns the
    /// node and the indices of those columns.
    pub(super) fn with_columns<'x>(
        &self,
        input: Node,
        schema: &DFSchema,
        exprs: impl IntoIterator<Item = &'x Expr>,
    ) -> Result<(Node, Vec<usize>)> {
        let index = ColumnIndex::new(schema);
        let width = input.outputs.len();
        let mut computed = Vec::new();
        let mut columns = Vec::new();
        let mut known = foldhash::HashMap::<&Expr, usize>::default();
        for expr in exprs {
            let compiled = self.indexed_expression(expr, &index)?;
            let column = compiled
                .column
                .unwrap_or_else(|| *known.entry(expr).or_insert(width + computed.len()));
            computed.extend((column == width + computed.len()).then_some(compiled));
            columns.push(column);
        }
        let all_columns = (0..width + computed.len()).collect();
        Ok((Project::node(input, computed, all_columns, String::new()), columns))
    }
}
