//! The planning interface for callers that inspect a query, or change it before it runs.

use std::path::Path;
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::DataType;
use datafusion_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast, lit};
use thence_error::{Result, Retry};
use thence_exec::{KeptVersions, Outcome};
use thence_files::input::{Format, Table};
use thence_files::output::WriteOptions;
use thence_functions::{BUILT_IN, MapDataFusionError};
use thence_kernels::Zone;
use thence_parser::Statement;
use thence_plan::bind::Bound;
use thence_plan::file_table::Request;
use thence_plan::source::{Cut, Declared, Source};
use thence_plan::{bind, logical};
use thence_runtime::Pool;

use crate::environment::Environment;
use crate::tables::Loader;

/// Makes and runs plans over one set of opened files.
#[derive(Clone)]
pub struct Planner(pub(crate) Environment);

impl Planner {
    pub fn pool(&self) -> &Arc<Pool> {
        &self.0.runner.pool
    }

    /// Runs `work` with types inferred from a sample. If it fails, and the whole files show that the
    /// sample may be why, runs it again with their types.
    pub(crate) fn attempt<T>(&self, work: impl Fn() -> Result<T>) -> Result<T> {
        let Environment { runner, inputs, .. } = &self.0;
        runner.retries.retry(&[Retry::GuessedTypes], |_| {
            crate::cluster::Remote::of(runner).iter().for_each(|remote| remote.begin());
            match work() {
                Err(error) if inputs.revise_guesses(&error, self.pool())? => {
                    Err(error.retryable(Retry::GuessedTypes))
                }
                result => result,
            }
        })
    }

    /// Binds a statement's query as it is written: with its [sites](logical::Site) and all its casts.
    /// The types are those of the whole files, and it fails as running the query would.
    pub fn inspect(&self, statement: &Statement) -> Result<Bound> {
        let query = statement.query().expect("the caller has asked");
        let environment =
            Environment { inspects: true, text: statement.text.clone(), ..self.0.clone() };
        let inspect = || {
            let Bound { plan, evaluated, notices } = environment.bind(query)?;
            let evaluated =
                evaluated.into_iter().map(|(plan, quote)| Ok((logical::coerce(plan)?, quote)));
            Ok(Bound {
                plan: logical::coerce(plan)?,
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

    /// Binds a statement's query, on sources that end at `cut`.
    pub fn query(&self, statement: &Statement, cut: Option<Cut>) -> Result<Bound> {
        let environment = Environment { cut, text: statement.text.clone(), ..self.0.clone() };
        let bound = environment.bind(statement.query().expect("the caller has asked"));
        bound.map_err(|error| statement.explain(error))
    }

    /// Declares a source directly, without a script.
    pub fn declare(&self, name: &str, request: Request, times: Option<Declared>) -> Result<Source> {
        self.attempt(|| bind::settle(name, request.clone(), times.clone(), &self.0.binding()))
    }

    pub fn source(&self, source: &Arc<Source>) -> Result<LogicalPlan> {
        bind::source(source, &self.0.binding())
    }

    /// Returns, as text, one of the source's known times that the clocks of `zone` skip, if it has
    /// any. A live source gives `None`, since rows that have yet to come cannot be checked.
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
        let times =
            thence_exec::column(&logical::optimize(skipped.map_df_err()?)?, &self.0.runner, 1)?;
        Ok(times.as_string::<i32>().iter().flatten().next().map(str::to_owned))
    }

    /// The files behind a source.
    pub fn table(&self, source: &Source) -> Result<Arc<Table>> {
        Ok(self.0.inputs.open(source.request.clone(), self.pool())?.table)
    }

    /// Plans a scan of a file or a data frame. The input is opened afresh, so it may have changed
    /// since it was last read.
    pub fn open(&self, request: Request) -> Result<LogicalPlan> {
        let environment = Environment { inputs: Arc::new(self.0.inputs.fresh()), ..self.0.clone() };
        bind::file(request, &environment.binding())
    }

    pub fn file(&self, path: &Path, format: Format) -> Result<LogicalPlan> {
        let mut request = Request::of(path.to_string_lossy().into_owned());
        request.options.format = Some(format);
        self.open(request)
    }

    /// The type that SQL calls by this name.
    pub fn named_type(&self, name: &str) -> Result<arrow::datatypes::DataType> {
        bind::named_type(name, &self.0.binding())
    }

    /// The names of the columns of a statement's query. It fails as [`Self::inspect`] does.
    pub fn names(&self, statement: &Statement) -> Result<Vec<String>> {
        let plan = self.attempt(|| self.query(statement, None))?.plan;
        Ok(plan.schema().fields().iter().map(|field| field.name().clone()).collect())
    }

    /// Binds a statement's query as it is written, with the casts of any `INSERT`. Nothing is
    /// computed, so the plan may not be able to run.
    pub fn written(&self, statement: &Statement) -> Result<LogicalPlan> {
        let plan =
            bind::written(statement.query().expect("the caller has asked"), &self.0.binding())?;
        let Some(insert) = statement.insert() else { return Ok(plan) };
        Loader::new(self.0.table(&insert.table)?, &self.0)?.conform(plan, &insert.columns)
    }

    /// The columns that a statement's query would give.
    pub fn schema(&self, statement: &Statement) -> Result<arrow::datatypes::SchemaRef> {
        let thence_parser::Command::Describe(query) = &statement.command else {
            let environment = Environment { text: statement.text.clone(), ..self.0.clone() };
            let plan = self
                .attempt(|| environment.prepared(statement))
                .map_err(|error| statement.explain(error))?
                .0;
            return Ok(plan.schema().inner().clone());
        };
        Ok(logical::describe(self.0.bind(query)?.plan.schema())?.schema().inner().clone())
    }

    /// Returns the column names, as [`Self::names`] does. A query over tables is then
    /// [prepared](crate::prepared), so a session can run it without planning it again.
    pub fn prepare(&self, statement: &Statement) -> Result<Vec<String>> {
        Ok(self.schema(statement)?.fields().iter().map(|field| field.name().clone()).collect())
    }

    /// Looks up one of a plan's columns by name, and returns it with its type.
    pub fn column(plan: &LogicalPlan, name: &str) -> Result<(Expr, arrow::datatypes::DataType)> {
        bind::column(plan, name)
    }

    /// Returns the optimized plan of a statement's query, and the notices for the user.
    pub fn optimized(&self, statement: &Statement) -> Result<(LogicalPlan, Vec<String>)> {
        let environment = Environment { text: statement.text.clone(), ..self.0.clone() };
        environment.optimized(statement.query().expect("the caller has asked"))
    }

    /// For an `INSERT`, returns the loader that commits its rows, the optimized plan with all the
    /// table's columns, and the notices for the user.
    pub fn loader(
        &self,
        statement: &Statement,
    ) -> Result<Option<(Loader, LogicalPlan, Vec<String>)>> {
        let Some(insert) = statement.insert() else { return Ok(None) };
        let (loader, bound) =
            Loader::of(insert, &Environment { text: statement.text.clone(), ..self.0.clone() })?;
        Ok(Some((loader, logical::optimize(bound.plan)?, bound.notices)))
    }

    /// The table that an `INSERT` adds to.
    pub fn target(&self, statement: &Statement) -> Result<Option<Arc<thence_store::Table>>> {
        statement.insert().map(|insert| self.0.table(&insert.table)).transpose()
    }

    /// The stored pipeline of this name.
    pub fn pipeline(&self, name: &str) -> Option<thence_store::Entry> {
        self.0
            .catalog
            .definitions
            .stored
            .as_ref()?
            .entry(thence_store::Object::Pipeline, name)
            .cloned()
    }

    /// See [`thence_exec::Piecewise::new`].
    pub fn piecewise(
        &self,
        plan: &LogicalPlan,
        fed: &[&LogicalPlan],
        kept_versions: KeptVersions,
    ) -> Result<thence_exec::Piecewise> {
        thence_exec::Piecewise::new(plan, fed, kept_versions, self.0.runner.clone())
    }

    /// Takes the rows that have been rejected since the last call.
    pub fn take_rejected(&self) -> thence_exec::Rejected {
        self.0.runner.take_rejected()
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
        thence_exec::write(plan, &self.0.runner, options)
    }

    pub fn write(&self, plan: LogicalPlan, options: &WriteOptions) -> Result<Outcome> {
        self.write_optimized(&logical::optimize(plan)?, options)
    }
}
