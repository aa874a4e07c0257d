//! What a name in `FROM` means: a `WITH` query, a view, a source, a file, or a table function.

use std::path::Path;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion_common::{ScalarValue, TableReference};
use datafusion_expr::{Expr, LogicalPlan};
use sqlparser::ast;
use sqlparser::ast::{FunctionArg, Ident, Spanned};
use sqlparser::tokenizer::Span;
use thence_error::{Error, ErrorCode, ErrorKind, Result, lock, message, query_error};
use thence_files::input::{Format, PATH_TIME, find_column, fold_name, separator};
use thence_files::text::Decimal;
use thence_parser::limits::NESTING;
use thence_parser::{Point, Quote, did_you_mean, is_default_schema, terms};
use thence_runtime::quantities::parse_lines;
use thence_store::Object;

use super::arguments::split;
use super::from::with_columns;
use super::nodes::{project, scan};
use super::provider::Provider;
use super::scope::Scope;
use super::{Binder, BinderState};
use crate::definitions::{Definitions, View};
use crate::file_table::Request;
use crate::logical;
use crate::logical::{Site, What};
use crate::placement::Placement;

impl Binder<'_> {
    /// Resolves a name in `FROM`, and returns the relation's plan and its default alias.
    pub fn table(&mut self, name: &Ident) -> Result<(LogicalPlan, String)> {
        let (rows, alias) = self.table_versions(name)?;
        Ok((self.plain_rows(rows)?, alias))
    }

    /// As [`Self::table`], but a versioned table or a complete source has [all its
    /// versions](super::versions).
    pub fn table_versions(&mut self, name: &Ident) -> Result<(LogicalPlan, String)> {
        let folded = fold_name(&name.value);
        let Definitions { views, sources, .. } = &self.state.environment.definitions;
        if name.quote_style != Some('\'') {
            let in_sight = |name| {
                self.context
                    .plan(terms::table(Ident::with_quote('"', name)))
                    .and_then(super::hiding::restored)
                    .ok()
            };
            if let Some(named) = super::shadowing::candidates(&folded).find_map(in_sight) {
                return Ok((named, name.value.clone()));
            }
            if views.contains_key(&folded) {
                return Ok((
                    self.defined_rows(Object::View, &folded, &views[&folded])?,
                    name.value.clone(),
                ));
            }
            if let Some(source) = sources.get(&folded) {
                return Ok((self.source(source, name.span)?, name.value.clone()));
            }
            if let Some(source) = self.stored(name)? {
                return Ok((self.source(&source, name.span)?, name.value.clone()));
            } else if let Some(kind) = folded.strip_prefix("system.").filter(|kind| {
                Format::of_name(&format!(".{kind}")).is_none() && !kind.contains('.')
            }) {
                let request = self.system(kind)?;
                return Ok((self.file(request, name.span)?.0, kind.to_owned()));
            } else if let Some((schema, unqualified)) = name.value.split_once('.')
                && is_default_schema(schema)
                && self.state.environment.definitions.has_relation(&fold_name(unqualified))
            {
                return self
                    .table_versions(&Ident { value: unqualified.to_owned(), ..name.clone() });
            }
            if !name.value.contains(['.', '/', '*']) {
                let help = did_you_mean(&folded, self.state.environment.definitions.relations());
                let help = help.unwrap_or(format!(
                    "a file is named in single quotes, as in FROM '{}.csv'",
                    name.value
                ));
                return Err(Error::new(
                    ErrorKind::Column,
                    format!("there is no table or view {name}"),
                )
                .coded(ErrorCode::UndefinedTable)
                .help(help));
            }
        }
        self.file(Request::of(name.value.clone()), name.span)
    }

    /// Plans the query of a view or a source, which sees nothing of the query that uses it.
    pub fn defined_rows(&mut self, object: Object, name: &str, view: &View) -> Result<LogicalPlan> {
        let BinderState { views, scopes, text, .. } = &**self.state;
        let kind = object.name();
        let open = lock(views).clone();
        if open.len() >= NESTING || open.iter().any(|open| open == name) {
            let message = format!(
                "the {kind} {name} uses itself, or views are nested more than {NESTING} deep"
            );
            return Err(Error::new(ErrorKind::Limit, message).help("give each step its own name"));
        }
        lock(views).push(name.to_owned());
        let outer = std::mem::take(&mut *lock(scopes));
        let outer_text = std::mem::replace(&mut *lock(text), view.text.clone());
        let plan = Provider::new(self.state.clone()).plan(view.query.clone());
        *lock(text) = outer_text;
        *lock(scopes) = outer;
        lock(views).pop();
        plan.and_then(|plan| with_columns(plan, view.columns.clone())).map_err(|mut error| {
            // The view's text may be that of an earlier script.
            if error.place.excerpt.take().is_some() && error.kind != ErrorKind::Limit {
                error.message = message!("in the {} {}: {}", kind, name, error.message);
            }
            error
        })
    }

    fn file(&mut self, request: Request, span: Span) -> Result<(LogicalPlan, String)> {
        let what = What::File(format!("'{}'", request.path));
        let quote = Quote { string: Some(request.path.clone()), ..self.quote(span) };
        let (plan, name) = self.scan_file(self.anchored(request))?;
        Ok((Site::plan(plan, what, quote), name))
    }

    /// Plans a scan of a file or a table, with the columns and types that the request declares.
    /// Returns the plan and its default alias.
    pub fn scan_file(&mut self, mut request: Request) -> Result<(LogicalPlan, String)> {
        let environment = &self.state.environment;
        if let Some(folder) = &request.table {
            let mut snapshot = environment.evaluator.scanned_snapshot(folder)?;
            snapshot.is_followed =
                environment.inputs.follows_table(folder) && !snapshot.layout().settings.is_static;
            return Ok((scan(&request.path, Arc::new(snapshot))?, request.path));
        }
        request.options.rejects_bad_rows = environment.rejects_bad_rows;
        let file_name = Path::new(&request.path).file_name().unwrap_or_default().to_string_lossy();
        let stem = file_name.split('.').find(|part| !part.is_empty()).unwrap_or("file").to_owned();
        let types = request.types.clone();
        let declared = request.options.declared.clone();
        let path_time = request.options.adds_path_time.then(|| PATH_TIME.to_owned());
        let placement = Placement { zone: request.zone, ends_days: false };
        let plan = scan(&stem, Arc::new(environment.inputs.open(request, &environment.pool)?))?;
        let names: Vec<&str> =
            plan.schema().fields().iter().map(|field| field.name().as_str()).collect();
        let mut columns: Vec<Expr> =
            plan.schema().columns().into_iter().map(Expr::Column).collect();
        for (name, data_type) in &types {
            let index = find_column(&names, name)?;
            let from = plan.schema().field(index).data_type();
            columns[index] =
                placement.cast(columns[index].clone(), from, data_type).alias(names[index]);
        }
        if !declared.is_empty() {
            let named = |name: &String| {
                Ok(columns[find_column(&names, name)?]
                    .clone()
                    .unalias()
                    .alias_qualified(Some(TableReference::bare(&*stem)), name))
            };
            columns = declared.iter().chain(&path_time).map(named).collect::<Result<_>>()?;
        }
        Ok((if types.is_empty() { plan } else { project(plan, columns)? }, stem))
    }

    pub fn table_function(
        &mut self,
        name: &Ident,
        arguments: Vec<FunctionArg>,
        earlier: Option<&Arc<Scope>>,
    ) -> Result<(LogicalPlan, String)> {
        let folded = name.value.to_lowercase();
        if let (Some('['), [argument]) = (name.quote_style, &arguments[..])
            && let Some(ast::Expr::Subquery(query)) = terms::plain(argument)
        {
            let overview =
                if folded == thence_parser::DESCRIBE { Self::describe } else { Self::summarize };
            return Ok((overview(self, (**query).clone())?, folded));
        }
        if matches!(folded.as_str(), "range" | "generate_series") {
            return Ok((self.series(&folded, arguments, earlier)?, folded));
        }
        if let Some((function, parameters)) =
            super::streaming::FUNCTIONS.into_iter().find(|(function, _)| *function == folded)
        {
            return Ok((
                self.streaming(
                    function,
                    parameters,
                    arguments.into_iter().map(split).collect::<Result<_>>()?,
                )?,
                folded,
            ));
        }
        let request = self.reader(name, arguments)?;
        self.file(request, name.span)
    }

    /// Turns a call of `read_csv`, or of another reader, into a request.
    pub fn reader(&mut self, name: &Ident, arguments: Vec<FunctionArg>) -> Result<Request> {
        let name = name.value.to_lowercase();
        let arguments = arguments.into_iter().map(split).collect::<Result<Vec<_>>>()?;
        let mut request = Request::default();
        request.options.delta =
            matches!(&*name, "read_delta" | "delta_scan").then(Default::default);
        request.options.format = Some(match name.as_str() {
            "read_csv" | "read_csv_auto" => Format::Csv,
            "read_tsv" => Format::Tsv,
            "read_parquet" | "read_delta" | "delta_scan" => Format::Parquet,
            "read_jsonl" | "read_ndjson" | "read_json" | "read_json_auto" => Format::Jsonl,
            "read_arrow" => Format::Arrow,
            "read_xlsx" => Format::Xlsx,
            "read_avro" => Format::Avro,
            "read_sas" => Format::Sas,
            "read_stata" | "read_dta" => Format::Stata,
            _ => {
                let error =
                    Error::new(ErrorKind::Column, format!("there is no table function {name}"))
                        .coded(ErrorCode::UndefinedFunction);
                return Err(error.help(
                    "there are read_csv, read_parquet, read_jsonl, read_arrow, read_xlsx, read_avro, \
 read_stata, read_sas, read_delta, range, tumble, hop, max_diff_watermark and percentile_watermark",
                ));
            }
        });
        for (index, (option, value)) in arguments.into_iter().enumerate() {
            let span = option.as_ref().map_or(value.span(), |option| option.span);
            let unnamed = if index == 0 { "path" } else { "" };
            let option = option.map_or(unnamed.to_owned(), |option| option.value.to_lowercase());
            self.reader_option(&mut request, &option, value).point(span)?;
        }
        if request.path.is_empty() {
            return Err(query_error(format!("{name} takes a path first"))
                .coded(ErrorCode::UndefinedFunction));
        } else if request
            .options
            .delta
            .as_ref()
            .is_some_and(|delta| delta.since.is_some() && !delta.is_history)
        {
            return Err(query_error("since is the first version of a history")
                .help("add history => true, or read one version with version => N"));
        }
        Ok(request)
    }

    /// Evaluates an expression that has no columns in it.
    pub fn constant(&mut self, value: ast::Expr) -> Result<ScalarValue> {
        let span = value.span();
        let scope = Scope::empty()?;
        let planned = self.expression(value, &scope)?;
        let plan =
            self.to_evaluate(project(scope.plan.clone(), vec![planned])?, span).point(span)?;
        self.state.environment.evaluator.scalar(&plan).point(span)
    }

    /// Records and optimizes a plan that is run during binding, because its result shapes the
    /// query.
    pub fn to_evaluate(&self, plan: LogicalPlan, span: Span) -> Result<LogicalPlan> {
        lock(&self.state.evaluated).push((plan.clone(), self.quote(span)));
        logical::optimize(plan)
    }

    pub fn text(&mut self, value: ast::Expr) -> Result<String> {
        Ok(self.constant(value)?.to_string())
    }

    fn reader_option(
        &mut self,
        request: &mut Request,
        option: &str,
        value: ast::Expr,
    ) -> Result<()> {
        match (option, value) {
            ("text", ast::Expr::Array(names)) => {
                request.options.text =
                    names.elem.into_iter().map(|name| self.text(name)).collect::<Result<_>>()?;
            }
            ("path", ast::Expr::Array(paths)) => {
                let paths: Vec<String> =
                    paths.elem.into_iter().map(|path| self.text(path)).collect::<Result<_>>()?;
                let mut paths = paths.into_iter();
                request.path = paths.next().unwrap_or_default();
                request.options.more_paths = paths.collect();
            }
            ("nullstr", ast::Expr::Array(texts)) => {
                texts
                    .elem
                    .into_iter()
                    .try_for_each(|text| self.reader_option(request, option, text))?;
            }
            ("types" | "dtypes" | "column_types", ast::Expr::Dictionary(fields)) => {
                for field in fields {
                    request.types.push((field.key.value, self.named_type(*field.value)?));
                }
            }
            (_, value) => set_option(request, option, self.text(value)?)?,
        }
        Ok(())
    }

    fn named_type(&mut self, name: ast::Expr) -> Result<DataType> {
        let span = name.span();
        super::named_type(&self.text(name)?, &self.state.environment).point(span)
    }
}

/// Sets a reader's option. Each option has the name of its flag in `thence join`, and DuckDB's name
/// too.
fn set_option(request: &mut Request, option: &str, text: String) -> Result<()> {
    let bad = |choices: &str| query_error(format!("{option} cannot be '{text}'")).help(choices);
    let flag = || text.parse::<bool>().map_err(|_| bad("write true or false"));
    let options = &mut request.options;
    if let Some(delta) = options.delta.as_mut().filter(|_| option != "path") {
        let version = || text.parse().map(Some).map_err(|_| bad("write a version's number"));
        match (option, text.to_lowercase().as_str()) {
            ("version", _) => delta.version = version()?,
            ("since", _) => delta.since = version()?,
            ("history", _) => delta.is_history = flag()?,
            ("commit_times", "log") => delta.trusts_log = true,
            ("commit_times", _) => return Err(bad("write 'log', or leave it out")),
            _ => {
                return Err(query_error("there is no such argument")
                    .coded(ErrorCode::UndefinedObject)
                    .help("after the path, name any of version, history, since and commit_times"));
            }
        }
        return Ok(());
    }
    match (option, text.to_lowercase().as_str()) {
        ("path", _) => request.path = text,
        ("separator" | "sep" | "delim" | "delimiter", _) => {
            options.separator = Some(separator(&text).map_err(bad)?)
        }
        ("encoding", _) => options.encoding = Some(text.parse().map_err(bad)?),
        ("skip_rows" | "skip", _) => options.skip_rows = Some(parse_lines(&text).map_err(bad)?),
        ("header", _) => options.no_header = !flag()?,
        ("pad_rows" | "null_padding", _) => options.pad_rows = flag()?,
        ("all_varchar", _) => request.all_text = flag()?,
        ("filename", _) => options.adds_filename = flag()?,
        ("nullstr", _) if matches!(options.format, Some(Format::Csv | Format::Tsv)) => {
            options.null_texts.push(text)
        }
        ("member", _) => options.member = Some(text),
        ("labels", _) if options.format == Some(Format::Stata) => options.ignores_labels = !flag()?,
        ("sheet", _) => options.sheet = Some(text),
        ("text", _) => options.text = text.split(',').map(str::to_owned).collect(),
        ("decimal" | "decimal_separator", "point" | ".") => {
            options.spelling.decimal = Some(Decimal::Point)
        }
        ("decimal" | "decimal_separator", "comma" | ",") => {
            options.spelling.decimal = Some(Decimal::Comma)
        }
        ("decimal" | "decimal_separator", _) => return Err(bad("write 'point' or 'comma'")),
        ("date_order", order) => {
            let order = order.parse().map_err(|_| bad("write 'dmy', 'mdy' or 'ymd'"))?;
            options.spelling.date_order = Some(order);
        }
        ("types", _) => return Err(bad("write types => {'eps': 'DOUBLE'}")),
        // DuckDB has these options, and here they are always on.
        ("auto_detect" | "union_by_name" | "hive_partitioning", "true") | ("sample_size", _) => {}
        _ => {
            return Err(query_error("there is no such argument")
                .coded(ErrorCode::UndefinedObject)
                .help(
                    "after the path, name any of separator, encoding, skip_rows, header, pad_rows, \
                 sheet, member, labels, decimal, date_order, text, all_varchar, types, nullstr and filename",
                ));
        }
    }
    Ok(())
}
