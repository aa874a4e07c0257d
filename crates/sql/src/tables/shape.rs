//! A table's definition with its expressions bound, by the functions as they now are.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion_common::tree_node::TreeNode;
use datafusion_common::{Column, DFSchema};
use datafusion_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, cast};
use thence_files::{Error, Result};
use thence_index::Value;
use thence_store::{Definition, Layout, Object, Settings};

use super::Stored;
use crate::bind::{self, Environment};
use crate::error::{MapDataFusionError, query_error};
use crate::run::Expression;
use crate::source::Declared;
use crate::syntax::terms;
use crate::{is_volatile, plan, types};

pub struct Shape {
    pub layout: Layout,
    /// The columns, and the same with the ordinal.
    pub schemas: [SchemaRef; 2],
    pub derived: Vec<Option<Derived>>,
    /// The derived columns, each after those that it uses.
    pub order: Vec<usize>,
    pub defaults: Vec<Option<Expr>>,
    pub keep: Option<Expr>,
}

pub struct Derived {
    /// As a query that spelled it out would have it, before any cast to the column's type.
    pub written: Expr,
    pub written_type: DataType,
    pub compiled: Expression,
}

pub fn named(name: &str) -> Expr {
    Expr::Column(Column::new_unqualified(name))
}

/// An expression of one row's columns. Unless it `may_vary`, it gives the same value each time.
pub fn bound(
    text: &str,
    schema: &Arc<DFSchema>,
    may_vary: bool,
    environment: &Environment,
) -> Result<(Expr, DataType)> {
    let expr = bind::row_expression(terms::stored(text)?, schema, environment)?;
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
    expr.exists(|term| Ok(check(term).map(|own| refusal = Some(own)).is_some())).map_df_err()?;
    refusal.map_or(Ok(()), Err)?;
    let data_type = plan::prepared(expr.clone(), schema)?.get_type(schema).map_df_err()?;
    Ok((expr, data_type))
}

pub fn schema_of<'c>(
    columns: impl Iterator<Item = &'c thence_store::Column>,
) -> Result<Arc<DFSchema>> {
    let fields: Vec<Field> =
        columns.map(|own| Field::new(&own.name, own.kind.data_type(), true)).collect();
    DFSchema::try_from(Schema::new(fields)).map(Arc::new).map_df_err()
}

/// The definitions of the functions that some SQL calls, and of those that they call.
fn functions(text: &str, stored: &Stored, found: &mut BTreeMap<String, String>) {
    for name in terms::called(text) {
        if let Some(statement) =
            stored.statement(Object::Function, &name).filter(|_| !found.contains_key(&name))
        {
            let words: Vec<&str> =
                statement.words.iter().map(String::as_str).skip_while(|own| *own != "(").collect();
            found.insert(name, words.join(" "));
            functions(&statement.text.text, stored, found);
        }
    }
}

impl Shape {
    pub(super) fn new(
        definition: Arc<Definition>,
        stored: &Stored,
        environment: &Environment,
    ) -> Result<Self> {
        let columns = &definition.columns;
        let schema = schema_of(definition.columns.iter())?;
        let within = |what: String| {
            move |mut error: Error| {
                error.message = format!("in {what}: {}", error.message);
                error.place = Box::default();
                error
            }
        };
        let mut derived = Vec::new();
        let mut defaults = Vec::new();
        for column in columns {
            let to = column.kind.data_type();
            let derive = |text: &String| {
                let (written, written_type) = bound(text, &schema, false, environment)?;
                let mut compiled = Expression::new(
                    plan::prepared(cast(written.clone(), to.clone()), &schema)?,
                    &schema,
                )?;
                compiled.text = format!("the derived column {}", column.name);
                Ok(Derived { written, written_type, compiled })
            };
            let default = |text: &String| {
                let (value, from) = bound(text, &Arc::new(DFSchema::empty()), true, environment)?;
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

        let inputs = |own: usize| {
            let used = derived[own].iter().flat_map(|own| own.written.column_refs());
            std::collections::BTreeSet::from_iter(
                used.filter_map(|column| schema.maybe_index_of_column(column)),
            )
        };
        let mut order = Vec::new();
        let mut recipes = vec![None; columns.len()];
        let mut pending: Vec<usize> =
            (0..columns.len()).filter(|&own| derived[own].is_some()).collect();
        while !pending.is_empty() {
            let Some(ready) = pending
                .iter()
                .position(|&own| inputs(own).iter().all(|input| !pending.contains(input)))
            else {
                let names: Vec<&str> = pending.iter().map(|&own| &*columns[own].name).collect();
                return Err(query_error(format!(
                    "there is a cycle among the derived columns {}",
                    names.join(", ")
                ))
                .help("one may use another, but none may come back to itself"));
            };
            let own = pending.remove(ready);
            let mut used = BTreeMap::new();
            let text = columns[own].expression.as_deref().unwrap_or_default();
            functions(text, stored, &mut used);
            let inputs = inputs(own)
                .into_iter()
                .map(|input| format!("{}:{}", columns[input].id, recipes[input].unwrap_or(0)));
            let recipe: Vec<String> =
                [text.to_owned()].into_iter().chain(inputs).chain(used.into_values()).collect();
            recipes[own] = Some(Value::Bytes(recipe.join("\n").into_bytes().into()).digest());
            order.push(own);
        }

        let layout = Layout::new(definition.clone(), &recipes)?;
        let keep = |text: &String| match bound(text, &schema, false, environment)? {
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
            .map(|own| Field::new(&own.name, own.data_type.clone(), true))
            .collect();
        let shape = Self {
            schemas: [schema.inner().clone(), Arc::new(Schema::new(fields))],
            layout,
            derived,
            order,
            defaults,
            keep,
        };
        shape.declared().iter().try_for_each(|own| bind::check_declared(own, &schema))?;
        Ok(shape)
    }

    pub fn name(&self, column: usize) -> &str {
        &self.layout.fields[column].name
    }

    pub fn column(&self, column: usize) -> Expr {
        named(self.name(column))
    }

    /// The columns that are not derived.
    pub fn plain(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.derived.len()).filter(|&own| self.derived[own].is_none())
    }

    pub fn declared(&self) -> Option<Declared> {
        let Settings { key, known, event, deleted, delay, zone, max_diff, .. } =
            &self.layout.settings;
        let name = |own: usize| self.name(own).to_owned();
        let key = key.iter().copied().map(name).collect();
        Some(Declared {
            key,
            known: name((*known)?),
            event: event.map(name),
            deleted: deleted.map(name),
            delay: *delay,
            zone: *zone,
            max_diff: *max_diff,
        })
    }

    /// Rows that have the plain columns, with the derived ones too. Any others that they have come last.
    pub fn derive(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let mut plan = LogicalPlanBuilder::from(plan);
        let others: Vec<Expr> = plan
            .schema()
            .fields()
            .iter()
            .skip(self.plain().count())
            .map(|own| named(own.name()))
            .collect();
        for (own, Derived { written, .. }) in
            self.order.iter().filter_map(|&own| Some((own, self.derived[own].as_ref()?)))
        {
            let added = cast(written.clone(), self.layout.fields[own].data_type.clone())
                .alias(self.name(own));
            let columns: Vec<Expr> =
                plan.schema().columns().into_iter().map(Expr::Column).chain([added]).collect();
            plan = plan.project(columns).map_df_err()?;
        }
        plan.project((0..self.derived.len()).map(|own| self.column(own)).chain(others))
            .and_then(LogicalPlanBuilder::build)
            .map_df_err()
    }
}
