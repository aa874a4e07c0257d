//! Plans over one set of opened files, for those who read a query or change it before it runs.

use std::path::Path;
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::DataType;
use datafusion_common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast, lit};
use thence_files::input::{Format, Table};
use thence_files::output::WriteOptions;
use thence_files::{Error, ErrorKind, Pool, Result, lock};
use thence_kernels::Zone;

use crate::bind::{self, Bound, Environment};
use crate::error::MapDataFusionError;
use crate::functions::BUILT_IN;
use crate::inputs::Request;
use crate::source::{Cut, Declared, Source};
use crate::syntax::Statement;
use crate::tables::{Loader, Snapshot, Stored};
use crate::{Outcome, is_volatile, plan, run};

fn stop_if(is_so: bool) -> TreeNodeRecursion {
    if is_so { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue }
}

#[derive(Clone)]
pub struct Planner(pub(crate) Environment);

/// A plan that reads only tables, and the moment that it is right for.
pub(crate) struct Prepared {
    pub plan: LogicalPlan,
    pub notices: Vec<String>,
    stored: Arc<Stored>,
    snapshots: Vec<Snapshot>,
}

impl Prepared {
    /// Whether nothing that it was made from has changed.
    pub fn is_current(&self, planner: &Planner) -> bool {
        let is_same =
            |own: &Snapshot| own.table.snapshot().is_ok_and(|now| Arc::ptr_eq(&now, &own.manifest));
        planner.0.catalog.transaction().is_none()
            && planner.0.catalog.stored.as_ref().is_some_and(|own| Arc::ptr_eq(own, &self.stored))
            && self.snapshots.iter().all(is_same)
    }
}

impl Planner {
    pub fn pool(&self) -> &Arc<Pool> {
        &self.0.engine.pool
    }

    /// Does `work` with the types of a sample, then, if that may cure it, of the whole files.
    pub(crate) fn attempt<T>(&self, work: impl Fn() -> Result<T>) -> Result<T> {
        loop {
            self.0.engine.remote.iter().for_each(|own| own.begin());
            match work() {
                Err(Error { kind: ErrorKind::Type | ErrorKind::Query, .. })
                    if self.0.inputs.survey_whole(self.pool())? => {}
                result => return result,
            }
        }
    }

    /// A statement's query as it is written: with its [sites](plan::Site) and all its casts.
    /// Its types are those of the whole files, and it fails as running it would.
    pub fn inspect(&self, statement: &Statement) -> Result<Bound> {
        let query = statement.query().expect("the caller has asked");
        let environment =
            Environment { inspects: true, text: statement.text.clone(), ..self.0.clone() };
        let inspect = || {
            let Bound { plan, evaluated, notices } = bind::query(query, &environment)?;
            let evaluated =
                evaluated.into_iter().map(|(plan, quote)| Ok((plan::coerce(plan)?, quote)));
            Ok(Bound {
                plan: plan::coerce(plan)?,
                evaluated: evaluated.collect::<Result<_>>()?,
                notices,
            })
        };
        self.0
            .inputs
            .survey_whole(self.pool())
            .and_then(|_| inspect())
            .map_err(|error| statement.explain(error))
    }

    /// A statement's query, on sources that end at `cut`.
    pub fn query(&self, statement: &Statement, cut: Option<Cut>) -> Result<Bound> {
        let environment = Environment { cut, text: statement.text.clone(), ..self.0.clone() };
        let bound = bind::query(statement.query().expect("the caller has asked"), &environment);
        bound.map_err(|error| statement.explain(error))
    }

    /// A source that no script declares.
    pub fn declare(&self, name: &str, request: Request, times: Option<Declared>) -> Result<Source> {
        self.attempt(|| bind::settle(name, request.clone(), times.clone(), &self.0))
    }

    pub fn source(&self, source: &Arc<Source>) -> Result<LogicalPlan> {
        bind::source(source, &self.0)
    }

    /// A known time of a source that the clocks of `zone` never show, as text. Rows that have yet
    /// to come cannot be looked at.
    pub fn skipped_time(&self, source: &Arc<Source>, zone: Zone) -> Result<Option<String>> {
        let is_live = self.0.inputs.is_live() || source.request.is_topic();
        let Some(declared) = source.times.as_ref().filter(|_| !is_live) else { return Ok(None) };
        let rows = self.source(source)?;
        let (known, DataType::Timestamp(_, None)) = bind::column(&rows, &declared.known)? else {
            return Ok(None);
        };
        let turned =
            |time: Expr| BUILT_IN.scalar["timezone"].call(vec![lit(zone.to_string()), time]);
        let skipped = LogicalPlanBuilder::from(rows)
            .filter(turned(turned(known.clone())).not_eq(known.clone()))
            .and_then(|rows| rows.project([cast(known, DataType::Utf8)])?.build());
        let times = run::column(&plan::optimize(skipped.map_df_err()?)?, &self.0.engine, 1)?;
        Ok(times.as_string::<i32>().iter().flatten().next().map(str::to_owned))
    }

    /// The files behind a source.
    pub fn table(&self, source: &Source) -> Result<Arc<Table>> {
        Ok(self.0.inputs.open(source.request.clone(), self.pool())?.table)
    }

    /// A file's or a frame's rows. It is opened afresh, so it may have changed since it was last read.
    pub fn open(&self, request: Request) -> Result<LogicalPlan> {
        let environment = Environment { inputs: Arc::new(self.0.inputs.fresh()), ..self.0.clone() };
        bind::file(request, &environment)
    }

    pub fn file(&self, path: &Path, format: Format) -> Result<LogicalPlan> {
        let mut request = Request::of(path.to_string_lossy().into_owned());
        request.options.format = Some(format);
        self.open(request)
    }

    /// The type that SQL calls by this name.
    pub fn named_type(&self, name: &str) -> Result<arrow::datatypes::DataType> {
        bind::named_type(name, &self.0)
    }

    /// The names of the columns of a statement's query. It fails as [`Self::inspect`] does.
    pub fn names(&self, statement: &Statement) -> Result<Vec<String>> {
        let plan = self.attempt(|| self.query(statement, None))?.plan;
        Ok(plan.schema().fields().iter().map(|field| field.name().clone()).collect())
    }

    /// A statement's query as it is written, with the casts of any `INSERT`. Nothing is computed, so it may not run.
    pub fn written(&self, statement: &Statement) -> Result<LogicalPlan> {
        let plan = bind::written(statement.query().expect("the caller has asked"), &self.0)?;
        let Some(insert) = statement.insert() else { return Ok(plan) };
        Loader::new(self.0.table(&insert.table)?, &self.0)?.conform(
            plan,
            &insert.columns,
            insert.by_name,
        )
    }

    /// The columns that a statement's query would give.
    pub fn schema(&self, statement: &Statement) -> Result<arrow::datatypes::SchemaRef> {
        let crate::syntax::Command::Describe(query) = &statement.command else {
            let plan = self
                .attempt(|| self.optimized(statement))
                .map_err(|error| statement.explain(error))?
                .0;
            return Ok(plan.schema().inner().clone());
        };
        Ok(plan::describe(bind::query(query, &self.0)?.plan.schema())?.schema().inner().clone())
    }

    /// As [`Self::names`]. If a session with this catalog runs the statement next, it may not need to plan it again.
    pub fn prepare(&self, statement: &Statement) -> Result<Vec<String>> {
        let environment = Environment { text: statement.text.clone(), ..self.0.clone() };
        let both = self
            .attempt(|| bind::both(statement.query().expect("the caller has asked"), &environment));
        let (Bound { plan: written, evaluated, notices }, plan) =
            both.map_err(|error| statement.explain(error))?;
        let varies = |own: &LogicalPlan| {
            let found = own.apply_expressions(|own| {
                own.apply(|term| {
                    Ok(stop_if(
                        matches!(term, Expr::ScalarFunction(call) if is_volatile(&call.func)),
                    ))
                })
            });
            found.map(|own| stop_if(own == TreeNodeRecursion::Stop))
        };
        let Environment { catalog, inputs, .. } = &self.0;
        let is_fixed =
            inputs.tables().is_empty() && evaluated.is_empty() && catalog.foreign.is_empty();
        if let Some(stored) = catalog.stored.clone().filter(|_| {
            is_fixed
                && catalog.transaction().is_none()
                && written
                    .apply_with_subqueries(varies)
                    .is_ok_and(|own| own != TreeNodeRecursion::Stop)
        }) {
            let snapshots = lock(&inputs.snapshots).values().cloned().collect();
            *lock(&statement.prepared) = Some(Prepared { plan, notices, stored, snapshots });
        }
        Ok(written.schema().fields().iter().map(|field| field.name().clone()).collect())
    }

    /// One of a plan's columns by its name, and its type.
    pub fn column(plan: &LogicalPlan, name: &str) -> Result<(Expr, arrow::datatypes::DataType)> {
        bind::column(plan, name)
    }

    /// A statement's query as it would run, and what the user should know of it.
    pub fn optimized(&self, statement: &Statement) -> Result<(LogicalPlan, Vec<String>)> {
        let environment = Environment { text: statement.text.clone(), ..self.0.clone() };
        bind::optimized(statement.query().expect("the caller has asked"), &environment)
    }

    /// For an `INSERT`: what commits its rows, and the same as [`Self::optimized`] with all the table's columns.
    pub fn loader(
        &self,
        statement: &Statement,
    ) -> Result<Option<(Loader, LogicalPlan, Vec<String>)>> {
        let Some(insert) = statement.insert() else { return Ok(None) };
        let (loader, bound) =
            Loader::of(insert, &Environment { text: statement.text.clone(), ..self.0.clone() })?;
        Ok(Some((loader, plan::optimize(bound.plan)?, bound.notices)))
    }

    /// The table that an `INSERT` adds to.
    pub fn target(&self, statement: &Statement) -> Result<Option<Arc<thence_store::Table>>> {
        statement.insert().map(|own| self.0.table(&own.table)).transpose()
    }

    /// The stored pipeline of this name.
    pub fn pipeline(&self, name: &str) -> Option<thence_store::Entry> {
        self.0.catalog.stored.as_ref()?.entry(thence_store::Object::Pipeline, name).cloned()
    }

    /// See [`run::Piecewise::new`].
    pub fn piecewise(
        &self,
        plan: &LogicalPlan,
        fed: &[&LogicalPlan],
        keeps_versions: bool,
    ) -> Result<run::Piecewise> {
        run::Piecewise::new(plan, (fed, keeps_versions), self.0.engine.clone())
    }

    /// The rows that have been set aside since the last call.
    pub fn take_rejected(&self) -> run::Rejected {
        self.0.engine.take_rejected()
    }

    /// Whether a later run could read the inputs that have been opened again.
    pub fn is_repeatable(&self) -> bool {
        self.0.inputs.is_repeatable()
    }

    /// Fails if the output would replace one of the files that have been opened.
    pub fn refuse_overwriting_input(&self, output: &WriteOptions) -> Result<()> {
        self.0.inputs.refuse_overwriting_input(output)
    }

    pub fn write_optimized(&self, plan: &LogicalPlan, options: &WriteOptions) -> Result<Outcome> {
        run::write(plan, &self.0.engine, options)
    }

    pub fn write(&self, plan: LogicalPlan, options: &WriteOptions) -> Result<Outcome> {
        self.write_optimized(&plan::optimize(plan)?, options)
    }
}
