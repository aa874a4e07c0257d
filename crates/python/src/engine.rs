//! The `Engine` class: a catalog and its resource limits. An engine is immutable, so each
//! definition returns a new one.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::StringArray;
use pyo3::prelude::*;
use thence_cli::arguments::{COMPRESSIONS, FORMATS, one_of, size};
use thence_engine::tables::Database;
use thence_engine::{Catalog, Planner, Session};
use thence_error::Result;
use thence_files::input::Extent;
use thence_files::output::{Target, WriteOptions};
use thence_functions::Foreign;
use thence_plan::source::{Declared, Source};
use thence_runtime::Resources;

use crate::errors::{Raise, usage};
use crate::frame::{Collector, Data, Rows};
use crate::functions::Function;
use crate::running::{JobContext, Line, Running, run};
use crate::statement::Statement;
use crate::stream::Stream;
use crate::{functions, live, stream};

/// An optional Python callback, which is called with the fraction of a job that is done.
pub type Watch<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

#[pyclass(frozen, module = "thence._native")]
pub struct Engine {
    resources: Resources,
    catalog: Arc<Catalog>,
}

/// The attributes of Python's `Declaration`.
#[derive(FromPyObject)]
pub struct Declaration {
    name: String,
    data: Data,
    key: Vec<String>,
    known: Option<String>,
    event: Option<String>,
    deleted: Option<String>,
    delay: Option<String>,
    timezone: Option<String>,
    max_diff: Option<String>,
    is_static: bool,
}

/// Parses an option in the same way as the command line parses its flag.
fn option<T, E: std::fmt::Display>(
    name: &str,
    text: Option<String>,
    read: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>> {
    text.map(|text| {
        read(&text)
            .map_err(|cause| usage(format!("{name} cannot be {text:?}")).help(cause.to_string()))
    })
    .transpose()
}

impl Declaration {
    pub fn source(self, planner: &Planner) -> Result<Source> {
        let Self { name, data, key, known, event, deleted, delay, timezone, max_diff, is_static } =
            self;
        let max_diff = option("max_diff", max_diff, str::parse)?;
        let delay = option("delay", delay, str::parse)?;
        let zone = option("timezone", timezone, str::parse)?;
        let is_undeclared = known.is_none() && !is_static;
        let times =
            known.map(|known| Declared { key, known, event, deleted, delay, zone, max_diff });
        let mut source = planner.declare(
            &name,
            thence_plan::file_table::Request { is_static, ..data.into() },
            times,
        )?;
        source.is_undeclared = is_undeclared;
        Ok(source)
    }
}

impl Engine {
    fn job<T, F: FnOnce(Session, Line) -> Result<T> + Send>(
        &self,
        work: F,
    ) -> impl FnOnce(JobContext) -> Result<T> + Send + use<T, F> {
        let catalog = self.catalog.clone();
        move |JobContext { pool, progress, line }| {
            let mut session = Session::on(pool, progress, Catalog::clone(&catalog));
            session.caller = Some(functions::caller(line.clone()));
            work(session, line)
        }
    }

    pub fn run<T: Send + 'static>(
        &self,
        py: Python<'_>,
        watch: Watch<'_, '_>,
        work: impl FnOnce(Session, Line) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        run(py, (self.resources.clone(), watch), self.job(work))
    }

    /// Returns a new engine, whose catalog is this one's after `change`.
    fn changed(
        &self,
        py: Python<'_>,
        change: impl FnOnce(&mut Session) -> Result<()> + Send + 'static,
    ) -> PyResult<Self> {
        let catalog =
            self.run(py, None, |mut session, _| change(&mut session).map(|()| session.catalog))?;
        Ok(Self { catalog: Arc::new(catalog), resources: self.resources.clone() })
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(
        memory: Option<String>,
        threads: Option<String>,
        temp_dir: Option<PathBuf>,
        database: Option<PathBuf>,
        cluster: Option<String>,
    ) -> PyResult<Self> {
        let count = |text: &str| {
            text.parse()
                .ok()
                .filter(|count| (1..=1024).contains(count))
                .ok_or("give a number from 1 to 1024")
        };
        let resources = Resources::new(
            option("memory", memory, size).raise()?,
            option("threads", threads, count).raise()?,
            temp_dir,
        );
        let mut catalog = Catalog::default();
        catalog.cluster = thence_cli::cluster::named(cluster).raise()?;
        catalog.database =
            database.map(|path| Database::open(&path, &resources)).transpose().raise()?;
        Ok(Self { resources, catalog: Arc::new(catalog) })
    }

    #[getter]
    fn has_database(&self) -> bool {
        self.catalog.database.is_some()
    }

    /// Returns a copy of the engine whose definitions are not stored in the database.
    fn private(&self) -> Self {
        let mut catalog = Catalog::clone(&self.catalog);
        catalog.is_private = true;
        Self { resources: self.resources.clone(), catalog: Arc::new(catalog) }
    }

    fn with_source(&self, py: Python<'_>, declaration: Declaration) -> PyResult<Self> {
        self.changed(py, |session| {
            declaration
                .source(&session.planner(Extent::Sample)?)
                .map(|source| session.catalog.definitions.add_source(source))
        })
    }

    fn with_view(&self, py: Python<'_>, name: String, statement: Statement) -> PyResult<Self> {
        self.changed(py, move |session| session.add_view(&name, &statement.0))
    }

    /// Registers a Python function. `flags` say whether it is batched, whether it takes nulls, and
    /// whether it is pure.
    fn with_function(
        &self,
        py: Python<'_>,
        name: String,
        callable: Py<PyAny>,
        returns: String,
        flags: (bool, bool, bool),
    ) -> PyResult<Self> {
        let (is_batched, takes_nulls, is_pure) = flags;
        self.changed(py, move |session| {
            let returns = session.planner(Extent::Sample)?.named_type(&returns)?;
            let handle = Box::new(Function { callable, is_batched, takes_nulls });
            session.catalog.definitions.add_function(Foreign { name, returns, is_pure, handle })
        })
    }

    /// Returns the names of a query's columns. It fails as running the query would, but reads no
    /// rows.
    fn names(&self, py: Python<'_>, statement: Statement) -> PyResult<Vec<String>> {
        self.run(py, None, move |session, _| session.planner(Extent::Sample)?.prepare(&statement.0))
    }

    fn limited(&self, py: Python<'_>, statement: Statement, rows: u64) -> PyResult<Statement> {
        self.run(py, None, move |_, _| {
            Ok(statement.0.limited(rows).map_or(statement, |limited| Statement(Arc::new(limited))))
        })
    }

    /// Runs a statement. Returns the engine after it, any rows that it gives, and its notices.
    fn execute(
        &self,
        py: Python<'_>,
        statement: Statement,
        watch: Watch<'_, '_>,
    ) -> PyResult<(Self, Option<Rows>, Vec<String>)> {
        let (catalog, rows, notices) = self.run(py, watch, move |mut session, _| {
            let collector = Arc::new(Collector::default());
            let outcome =
                session.execute(&statement.0, &WriteOptions::to_memory(collector.clone()))?;
            let plan = outcome.text.map(|text| {
                let lines = StringArray::from(text.lines().collect::<Vec<_>>());
                Rows::of_arrays(vec![Arc::new(lines)], text.lines().count())
            });
            Ok((
                session.catalog,
                collector.take().or(plan.transpose()?),
                outcome.notices.iter().map(ToString::to_string).collect(),
            ))
        })?;
        Ok((Self { catalog: Arc::new(catalog), resources: self.resources.clone() }, rows, notices))
    }

    /// Writes a statement's result to a file. Returns the number of rows, and the notices.
    fn write(
        &self,
        py: Python<'_>,
        statement: Statement,
        to: (PathBuf, Option<String>, Option<String>),
        watch: Watch<'_, '_>,
    ) -> PyResult<(u64, Vec<String>)> {
        self.run(py, watch, move |mut session, _| {
            let format = option("format", to.1, |name| one_of(FORMATS, name))?;
            let compression = option("compression", to.2, |name| one_of(COMPRESSIONS, name))?;
            let outcome = session.execute(
                &statement.0,
                &WriteOptions::new(Target::File(to.0), format, compression)?,
            )?;
            Ok((
                outcome.rows.unwrap_or(0),
                outcome.notices.iter().map(ToString::to_string).collect(),
            ))
        })
    }

    fn stream(
        &self,
        py: Python<'_>,
        statement: Statement,
        watch: Watch<'_, '_>,
    ) -> PyResult<Stream> {
        let job = self.job(move |mut session, line| {
            session.streams = true;
            Ok(session
                .execute(&statement.0, &stream::options(line))?
                .notices
                .iter()
                .map(ToString::to_string)
                .collect())
        });
        Stream::new(py, Running::start(self.resources.clone(), job).raise()?, watch)
    }

    /// Runs a script as a live stream. Its last statement is the query.
    fn live(
        &self,
        py: Python<'_>,
        script: Vec<Statement>,
        flags: Vec<OsString>,
        notify: Py<PyAny>,
    ) -> PyResult<Stream> {
        let (options, script): (_, Vec<_>) = (
            live::options(flags).raise()?,
            script.into_iter().map(|statement| statement.0).collect(),
        );
        let job = self
            .job(move |session, line| Ok(live::run((session, line), &script, options, notify)?.1));
        Stream::new(py, Running::start(self.resources.clone(), job).raise()?, None)
    }

    /// Like `live`, but writes to the output that the flags name. Returns the numbers of rows read,
    /// written, late and rejected, and the notices.
    fn pump(
        &self,
        py: Python<'_>,
        script: Vec<Statement>,
        flags: Vec<OsString>,
        notify: Py<PyAny>,
    ) -> PyResult<([u64; 4], Vec<String>)> {
        let (options, script): (_, Vec<_>) = (
            live::options(flags).raise()?,
            script.into_iter().map(|statement| statement.0).collect(),
        );
        let (report, notices) = self.run(py, None, move |session, line| {
            live::run((session, line), &script, options, notify)
        })?;
        Ok(([report.read, report.written, report.late, report.rejected], notices))
    }

    fn check(
        &self,
        py: Python<'_>,
        statement: Statement,
        question: crate::lookahead::Asked,
    ) -> PyResult<crate::lookahead::Answer> {
        self.run(py, None, move |session, _| {
            crate::lookahead::check(&session, &statement.0, question)
        })
    }

    fn audit(
        &self,
        py: Python<'_>,
        job: crate::lookahead::Audited,
        question: crate::lookahead::Asked,
        cuts: usize,
        watch: Watch<'_, '_>,
    ) -> PyResult<crate::lookahead::Answer> {
        self.run(py, watch, move |session, line| {
            crate::lookahead::audit((session, line), job, question, cuts)
        })
    }
}
