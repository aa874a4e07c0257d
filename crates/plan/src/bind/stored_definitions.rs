//! Binds what a database stores: its views and functions, and the expressions in a table's definition.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use arrow::datatypes::{DataType, Field, Schema};
use datafusion_common::DFSchema;
use datafusion_common::tree_node::TreeNode;
use datafusion_expr::{Expr, ExprSchemable, cast};
use thence_error::{Error, Result, lock, message, query_error};
use thence_functions::{MapDataFusionError, is_volatile, types};
use thence_index::Value;
use thence_parser::{Command, Script, ScriptText, terms};
use thence_store::{Definition, Entries, Entry, Layout, Manifest, Object, Table};

use crate::bind::BindEnvironment;
use crate::definitions::{Definitions, Stored, View};
use crate::logical;
use crate::shape::{Derived, Shape, schema_of};
use crate::snapshot::Snapshot;

impl Stored {
    /// Parses a database's definitions, and binds its functions.
    pub fn new(entries: Arc<Entries>, store: &thence_store::DatabaseFolder) -> Result<Self> {
        let mut definitions = Definitions::default();
        let mut statements = BTreeMap::new();
        let mut unreadable = BTreeMap::new();
        for (key, entry) in entries.0.iter().filter(|(_, entry)| entry.object != Object::Table) {
            let Entry { object, name, folder, .. } = entry;
            let sql = match store.sql_of(entry)? {
                Ok(sql) => sql,
                Err(error) => {
                    unreadable.insert(key.clone(), error);
                    continue;
                }
            };
            // A project that has moved with its data goes on from where it now is.
            let folder = Some(PathBuf::from(folder)).filter(|path| {
                path.is_dir() && std::env::current_dir().is_ok_and(|here| here != *path)
            });
            let text = ScriptText {
                name: format!("the {} {name}", object.name()),
                text: sql,
                folder,
                ..ScriptText::default()
            };
            let statement = Script::of(text)?
                .statements
                .pop()
                .ok_or_else(|| query_error(format!("{name} has no definition")))?;
            match &statement.command {
                Command::CreateView { columns, query, .. } => {
                    definitions.add_view(
                        name,
                        View {
                            columns: columns.clone(),
                            query: (**query).clone(),
                            text: statement.text.clone(),
                        },
                    );
                }
                Command::CreateFunction { name, function, .. } => {
                    super::add_function(name, function, &statement.text, &mut definitions)?
                }
                _ => {}
            }
            if *object != Object::Pipeline {
                definitions.remember(name, &statement);
            }
            statements.insert(key.clone(), Arc::new(statement));
        }
        Ok(Self { entries, definitions, statements, unreadable, shapes: Mutex::default() })
    }

    /// Binds a table's definition. A table sees the stored functions, and none of the session's
    /// own.
    pub fn shape(
        &self,
        definition: Arc<Definition>,
        environment: &BindEnvironment,
    ) -> Result<Shape> {
        Shape::bind(
            definition,
            self,
            &BindEnvironment {
                definitions: self.definitions.clone(),
                inspects: false,
                cut: None,
                ..environment.clone()
            },
        )
    }

    /// Returns a table at `manifest`, with its definition bound.
    pub fn snapshot(
        &self,
        table: Arc<Table>,
        manifest: Arc<Manifest>,
        environment: &BindEnvironment,
    ) -> Result<Snapshot> {
        let is_current =
            |shape: &Arc<Shape>| Arc::ptr_eq(&shape.layout.definition, &manifest.definition);
        let known = lock(&self.shapes).get(&table.folder).cloned().filter(is_current);
        let shape = known.map_or_else(
            || self.shape(manifest.definition.clone(), environment).map(Arc::new),
            Ok,
        )?;
        lock(&self.shapes).insert(table.folder.clone(), shape.clone());
        let mut snapshot = Snapshot::new(table, manifest, shape);
        snapshot.uses_indexes = !environment.definitions.skips_indexes;
        snapshot.takes_filters = !environment.rejects_bad_rows;
        Ok(snapshot)
    }
}

/// Binds an expression over one row's columns, and returns it with its type. Volatile functions are
/// refused unless `may_vary` is set.
pub fn bound_row_expression(
    text: &str,
    schema: &Arc<DFSchema>,
    may_vary: bool,
    environment: &BindEnvironment,
) -> Result<(Expr, DataType)> {
    let expr = super::row_expression(terms::stored(text)?, schema, environment)?;
    let check = |term: &Expr| match term {
        Expr::ScalarFunction(call) if is_volatile(&call.func) && !may_vary => Some(
            query_error(format!(
                "{}() is volatile: it would give another value each time",
                call.name()
            ))
            .help("give a plain column that DEFAULT, or compute it in the INSERT"),
        ),
        Expr::AggregateFunction(_)
        | Expr::WindowFunction(_)
        | Expr::Unnest(_)
        | Expr::ScalarSubquery(_)
        | Expr::InSubquery(_)
        | Expr::Exists(_)
        | Expr::SetComparison(_) => Some(
            query_error("it can use only its own row")
                .help("put aggregates, windows and subqueries in a view"),
        ),
        _ => None,
    };
    let mut refusal = None;
    expr.exists(|term| Ok(check(term).map(|error| refusal = Some(error)).is_some()))
        .map_df_err()?;
    refusal.map_or(Ok(()), Err)?;
    let data_type = logical::prepared(expr.clone(), schema)?.get_type(schema).map_df_err()?;
    Ok((expr, data_type))
}

/// Adds to `found` the definitions of the functions that some SQL calls, directly or through
/// others.
fn functions(text: &str, stored: &Stored, found: &mut BTreeMap<String, String>) {
    for name in terms::called(text) {
        if let Some(statement) =
            stored.statement(Object::Function, &name).filter(|_| !found.contains_key(&name))
        {
            found.insert(name, statement.function_outline().to_string());
            functions(&statement.text.text, stored, found);
        }
    }
}

impl Shape {
    fn bind(
        definition: Arc<Definition>,
        stored: &Stored,
        environment: &BindEnvironment,
    ) -> Result<Self> {
        let columns = &definition.columns;
        let schema = schema_of(definition.columns.iter())?;
        let within = |what: String| {
            move |mut error: Error| {
                error.message = message!("in {}: {}", what, error.message);
                error.place = Box::default();
                error
            }
        };
        let mut derived = Vec::new();
        let mut defaults = Vec::new();
        for column in columns {
            let to = column.kind.data_type();
            let derive = |text: &String| {
                let (written, written_type) =
                    bound_row_expression(text, &schema, false, environment)?;
                let prepared = logical::prepared(cast(written.clone(), to.clone()), &schema)?;
                thence_functions::physical(&prepared, &schema)?;
                Ok(Derived { written, written_type, prepared })
            };
            let default = |text: &String| {
                let (value, from) =
                    bound_row_expression(text, &Arc::new(DFSchema::empty()), true, environment)?;
                // A time is cast as it is loaded, since that depends on the table's zone.
                let is_time = types::is_calendar(&from) && types::is_calendar(&to);
                Ok(if is_time { value } else { cast(value, to.clone()) })
            };
            derived.push(
                column
                    .expression
                    .as_ref()
                    .map(derive)
                    .transpose()
                    .map_err(within(format!("the derived column {}", column.name)))?,
            );
            defaults.push(
                column
                    .default
                    .as_ref()
                    .map(default)
                    .transpose()
                    .map_err(within(format!("the default of {}", column.name)))?,
            );
        }

        let inputs = |index: usize| {
            let used =
                derived[index].iter().flat_map(|derivation| derivation.written.column_refs());
            std::collections::BTreeSet::from_iter(
                used.filter_map(|column| schema.maybe_index_of_column(column)),
            )
        };
        let mut order = Vec::new();
        let mut recipes = vec![None; columns.len()];
        let mut pending: Vec<usize> =
            (0..columns.len()).filter(|&index| derived[index].is_some()).collect();
        while !pending.is_empty() {
            let Some(ready) = pending
                .iter()
                .position(|&index| inputs(index).iter().all(|input| !pending.contains(input)))
            else {
                let names: Vec<&str> = pending.iter().map(|&index| &*columns[index].name).collect();
                return Err(query_error(format!(
                    "there is a cycle among the derived columns {}",
                    names.join(", ")
                ))
                .help("one may use another, but none may come back to itself"));
            };
            let index = pending.remove(ready);
            let mut used = BTreeMap::new();
            let text = columns[index].expression.as_deref().unwrap_or_default();
            functions(text, stored, &mut used);
            let inputs = inputs(index)
                .into_iter()
                .map(|input| format!("{}:{}", columns[input].id, recipes[input].unwrap_or(0)));
            let recipe: Vec<String> =
                [text.to_owned()].into_iter().chain(inputs).chain(used.into_values()).collect();
            recipes[index] = Some(Value::Bytes(recipe.join("\n").into_bytes().into()).digest());
            order.push(index);
        }

        let layout = Layout::new(definition.clone(), &recipes)?;
        let keep = |text: &String| match bound_row_expression(text, &schema, false, environment)? {
            (test, DataType::Boolean) => Ok(test),
            (_, other) => {
                Err(query_error(format!("it is {}, and not a condition", types::name(&other)))
                    .help("write it as it would stand after WHERE"))
            }
        };
        let keep = layout
            .settings
            .keep
            .as_ref()
            .map(keep)
            .transpose()
            .map_err(within("keep".to_owned()))?;
        let fields: Vec<Field> = layout
            .fields
            .iter()
            .map(|field| Field::new(&field.name, field.data_type.clone(), true))
            .collect();
        let shape = Self {
            schemas: [schema.inner().clone(), Arc::new(Schema::new(fields))],
            layout,
            derived,
            order,
            defaults,
            keep,
        };
        shape
            .declared()
            .iter()
            .try_for_each(|declared| super::check_declared(declared, &schema))?;
        Ok(shape)
    }
}
