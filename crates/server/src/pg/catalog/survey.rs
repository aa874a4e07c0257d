//! A snapshot of a database's objects, as the few frames that the catalog's views read.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, SchemaRef};
use datafusion_expr::LogicalPlan;
use postgres_types::Type;
use sha2::{Digest, Sha256};
use thence_engine::{Planner, Session};
use thence_error::Result;
use thence_files::input::{Extent, Frame};
use thence_parser::Script;
use thence_plan::file_table::Request;
use thence_plan::snapshot::Snapshot;
use thence_store::{Definition, Entry, Index, Object};

use super::PREFIX;
use super::tables::split_mark;
use crate::pg::commands::SessionState;
use crate::pg::values::{TYPES, modifier, type_of};

/// The role that owns every object, and its oid.
pub const OWNER: (&str, u32) = ("thence", 10);

/// Stands for a view's query or a function's body, which may have a password in it.
const HIDDEN: &str = "/* thence does not show a stored definition */";

/// A table, a view or an index.
#[derive(Default)]
pub struct PgRelation {
    pub oid: u32,
    pub schema: &'static str,
    pub name: String,
    /// Postgres's `relkind`: `r` for a table, `v` for a view and `i` for an index.
    pub kind: char,
    /// The statement of an index, or the query of a view.
    pub definition: Option<String>,
    /// The size of the relation's own files, so a table's excludes its indexes.
    pub bytes: u64,
    pub index: Option<IndexedColumns>,
}

/// The table and the columns that an index covers.
pub struct IndexedColumns {
    pub table: u32,
    method: &'static str,
    /// Each column's position in the table, from 1, and its name.
    pub columns: Vec<(usize, String)>,
}

/// A function that a user has stored.
pub struct Routine {
    pub oid: u32,
    name: String,
    pub arguments: String,
    pub returns: String,
    arity: usize,
    is_script: bool,
}

type CatalogRow = Vec<Option<String>>;

/// How much a survey finds out about each relation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    NamesOnly,
    /// Also the columns and the sizes of indexes, for which every source is opened.
    ColumnsAndSizes,
}

/// The objects of a database and the state of a session, as one query sees them.
pub struct CatalogSurvey {
    pub state: SessionState,
    pub relations: Vec<PgRelation>,
    pub routines: Vec<Routine>,
    columns: Vec<CatalogRow>,
}

/// Derives an oid from a name, so that an object has the same oid in every query.
pub fn oid(name: &str) -> u32 {
    let hash = Sha256::digest(name);
    u32::from_be_bytes([hash[0], hash[1], hash[2], hash[3]]) >> 1 | 1 << 20
}

fn in_quotes(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// A name, in quotes if it needs them.
pub fn quoted(name: &str) -> String {
    let is_plain = name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    if is_plain { name.to_owned() } else { in_quotes(name) }
}

fn row<const N: usize>(cells: [&dyn ToString; N]) -> CatalogRow {
    cells.map(|cell| Some(cell.to_string())).into()
}

impl Routine {
    /// Parses `… name (arguments) [RETURNS type] …`. A macro with no declared type returns `any`.
    fn of(entry: &Entry) -> Result<Self> {
        let words = thence_parser::pieces(&entry.sql)?.pop().map(|piece| piece.words);
        let words = words.unwrap_or_default();
        let mut rest = words.iter().map(String::as_str).skip_while(|word| *word != "(").skip(1);
        let mut depth = 1;
        let mut commas = 0;
        let arguments = spelled(rest.by_ref().take_while(|word| {
            depth += i32::from(*word == "(") - i32::from(*word == ")");
            commas += usize::from(depth == 1 && *word == ",");
            depth > 0
        }));
        let returns = match rest.next() {
            Some("returns") => spelled(rest.take_while(|word| {
                !["as", "return", "language", "called", "returns", "strict"].contains(word)
            })),
            _ => "any".to_owned(),
        };
        let arity = if arguments.is_empty() { 0 } else { commas + 1 };
        let is_script = words.windows(2).any(|pair| pair == ["language", "rhai"]);
        let name = entry.name.clone();
        Ok(Self {
            oid: oid(&format!("function {name}")),
            name,
            arguments,
            returns,
            arity,
            is_script,
        })
    }
}

/// Joins words, with spaces where a person would put them.
fn spelled<'w>(words: impl Iterator<Item = &'w str>) -> String {
    words.fold(String::new(), |text, word| {
        let is_tight = text.is_empty()
            || text.ends_with(['(', '['])
            || [",", "(", ")", "[", "]"].contains(&word);
        text + if is_tight { "" } else { " " } + word
    })
}

/// Returns a relation's schema, or `None` for a view whose file has gone, which is still listed.
fn schema_of(planner: &Planner, relation: &str) -> Option<SchemaRef> {
    let script = Script::parse("query", &format!("FROM {relation}")).ok()?;
    planner.schema(script.statements.first()?).ok()
}

/// The bytes of each index of a table, by name.
fn index_sizes(planner: &Planner, table: &str) -> Result<BTreeMap<String, u64>> {
    let script = Script::parse("query", &format!("FROM {}", in_quotes(table)))?;
    let plan = planner.written(&script.statements[0])?;
    let mut node = &plan;
    let mut sizes = BTreeMap::new();
    while let [input] = node.inputs()[..] {
        node = input;
    }
    if let LogicalPlan::TableScan(scan) = node
        && let Some(snapshot) = Snapshot::of(scan)
    {
        for index in &snapshot.layout().indexes {
            let files = snapshot.manifest.all().filter_map(|segment| segment.index(index));
            sizes.insert(index.name.clone(), files.map(|index| index.file.bytes).sum());
        }
    }
    Ok(sizes)
}

impl CatalogSurvey {
    /// Lists the session's objects.
    pub fn of(session: &Session, state: &SessionState, detail: Detail) -> Result<Self> {
        let is_detailed = detail == Detail::ColumnsAndSizes;
        let mut survey = Self {
            state: state.clone(),
            relations: Vec::new(),
            routines: Vec::new(),
            columns: Vec::new(),
        };
        let Some(database) = &session.catalog.database else { return Ok(survey) };
        let planner = session.planner(Extent::Sample)?;
        let schema = |relation: &str| is_detailed.then(|| schema_of(&planner, relation)).flatten();
        for entry in session.catalog.definitions_now()?.0.entries.0.values() {
            let name = &entry.name;
            match entry.object {
                Object::Function => survey.routines.push(Routine::of(entry)?),
                Object::View | Object::Source => {
                    survey.add_view("public", name, schema(&in_quotes(name)))
                }
                Object::Table => {
                    // A table that has just been dropped has no snapshot.
                    let manifest =
                        session.catalog.manifest(&database.store.table(&entry.folder)).ok();
                    let segments = || manifest.iter().flat_map(|manifest| manifest.all());
                    let table = PgRelation {
                        oid: oid(&format!("public.{name}")),
                        schema: "public",
                        name: name.clone(),
                        kind: 'r',
                        bytes: segments().map(|segment| segment.bytes()).sum(),
                        ..PgRelation::default()
                    };
                    let fields = schema(&in_quotes(name));
                    let definition = manifest.as_ref().map(|manifest| &*manifest.definition);
                    survey.add_columns(table.oid, fields.as_ref(), definition);
                    if let Some(definition) = definition.filter(|found| !found.indexes.is_empty()) {
                        let sizes = if is_detailed {
                            index_sizes(&planner, name)?
                        } else {
                            BTreeMap::new()
                        };
                        for index in &definition.indexes {
                            let bytes = sizes.get(&index.name).copied().unwrap_or(0);
                            survey.add_index(&table, definition, index, fields.as_ref(), bytes)?;
                        }
                    }
                    survey.relations.push(table);
                }
                Object::Pipeline => {}
            }
        }
        for name in thence_engine::tables::system_tables() {
            survey.add_view("system", name, schema(&format!("system.{name}")));
        }
        Ok(survey)
    }

    fn add_view(&mut self, schema: &'static str, name: &str, fields: Option<SchemaRef>) {
        let oid = oid(&format!("{schema}.{name}"));
        self.add_columns(oid, fields.as_ref(), None);
        self.relations.push(PgRelation {
            oid,
            schema,
            name: name.to_owned(),
            kind: 'v',
            definition: Some(HIDDEN.to_owned()),
            ..PgRelation::default()
        });
    }

    fn add_index(
        &mut self,
        table: &PgRelation,
        definition: &Definition,
        index: &Index,
        fields: Option<&SchemaRef>,
        bytes: u64,
    ) -> Result<()> {
        let oid = oid(&format!("{} {}", table.name, index.name));
        let positions: Vec<usize> =
            index.columns.iter().map(|name| definition.find(name)).collect::<Result<_>>()?;
        let fields = fields.map(|fields| fields.project(&positions)).transpose()?;
        self.add_columns(oid, fields.map(Arc::new).as_ref(), None);
        let names: Vec<String> = index.columns.iter().map(|name| quoted(name)).collect();
        let method = index.method.name();
        let statement = format!(
            "CREATE INDEX {} ON {} USING {method} ({})",
            quoted(&index.name),
            quoted(&table.name),
            names.join(", ")
        );
        let columns = positions.iter().map(|position| position + 1).zip(names).collect();
        self.relations.push(PgRelation {
            oid,
            schema: table.schema,
            name: index.name.clone(),
            kind: 'i',
            definition: Some(statement),
            index: Some(IndexedColumns { table: table.oid, method, columns }),
            bytes,
        });
        Ok(())
    }

    fn add_columns(&mut self, oid: u32, fields: Option<&SchemaRef>, table: Option<&Definition>) {
        for (index, field) in fields.iter().flat_map(|schema| schema.fields().iter().enumerate()) {
            let column = table.and_then(|table| table.columns.get(index));
            let mut cells = row([
                &oid,
                &(index + 1),
                field.name(),
                &type_of(field.data_type()).oid(),
                &modifier(field.data_type()),
                &column.is_some_and(|column| column.not_null),
            ]);
            cells.push(column.and_then(|column| column.default.clone()));
            cells.push(column.and_then(|column| column.expression.clone()));
            self.columns.push(cells);
        }
    }

    /// Returns each role's name and oid: the owner, and the user who is asking.
    pub fn roles(&self) -> Vec<(&str, u32)> {
        let user = (&*self.state.user, oid(&format!("role {}", self.state.user)));
        if user.0 == OWNER.0 { vec![OWNER] } else { vec![OWNER, user] }
    }

    pub fn add_frames(&self, session: &mut Session) -> Result<()> {
        let relation = |relation: &PgRelation| {
            let index = relation.index.as_ref();
            let keys = |index: &IndexedColumns| {
                format!("{:?}", index.columns.iter().map(|column| column.0).collect::<Vec<_>>())
            };
            let mut cells = row([&relation.oid, &relation.schema, &relation.name, &relation.kind]);
            cells.extend([
                relation.definition.clone(),
                index.map(|index| index.table.to_string()),
                index.map(|index| index.method.to_owned()),
                index.map(keys),
            ]);
            cells
        };
        let types = TYPES.into_iter().flat_map(|(item, array, _, bytes): (Type, Type, _, _)| {
            [
                row([&item.oid(), &item.name(), &bytes, &0, &array.oid()]),
                row([&array.oid(), &array.name(), &-1, &item.oid(), &0]),
            ]
        });
        let routines = self.routines.iter().map(|routine| {
            let language = if routine.is_script { 15 } else { 14 };
            row([&routine.oid, &routine.name, &routine.arity, &language, &HIDDEN])
        });
        let roles = self.roles().into_iter().map(|(name, oid)| row([&oid, &name]));
        let settings = self
            .state
            .settings()
            .map(|setting| row([&setting.name, &setting.value, &setting.default]));
        let frames: [(&str, &str, Vec<CatalogRow>); 6] = [
            (
                "relations",
                "oid# nspname relname relkind definition parent# method keys",
                self.relations.iter().map(relation).collect(),
            ),
            (
                "columns",
                "attrelid# attnum# attname atttypid# atttypmod# attnotnull? initial expression",
                self.columns.clone(),
            ),
            ("types", "oid# typname typlen# typelem# typarray#", types.collect()),
            ("functions", "oid# proname pronargs# prolang# prosrc", routines.collect()),
            ("users", "oid# rolname", roles.collect()),
            ("parameters", "name setting boot_val", settings.collect()),
        ];
        frames.iter().try_for_each(|(name, columns, rows)| add_frame(session, name, columns, rows))
    }
}

/// Adds a frame to the session as a source. Each name in `columns` ends in [the mark of its
/// type](split_mark).
fn add_frame(session: &mut Session, name: &str, columns: &str, rows: &[CatalogRow]) -> Result<()> {
    let column = |(index, column): (usize, &str)| {
        let (name, data_type) = match split_mark(column) {
            (name, "BIGINT") => (name, DataType::Int64),
            (name, "BOOLEAN") => (name, DataType::Boolean),
            (name, _) => (name, DataType::Utf8),
        };
        let texts: StringArray = rows.iter().map(|row| row[index].as_deref()).collect();
        Ok((name.to_owned(), cast(&texts, &data_type)?))
    };
    let columns = columns.split(' ').enumerate().map(column).collect::<Result<Vec<_>>>()?;
    let batch = RecordBatch::try_from_iter(columns)?;
    let name = format!("{PREFIX}{name}");
    let frame = Frame { name: name.clone(), schema: batch.schema(), batches: vec![batch] };
    let request = Request::of_frame(Arc::new(frame));
    let source = session.planner(Extent::Sample)?.declare(&name, request, None)?;
    session.catalog.definitions.add_source(source);
    Ok(())
}
