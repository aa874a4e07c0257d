//! `SUMMARIZE`, and `DESCRIBE` as a subquery: each gives a row for each column of a query.

use arrow::datatypes::Field;
use datafusion_expr::LogicalPlan;
use sqlparser::ast::{Ident, Query, SetExpr, Value};
use thence_error::Result;
use thence_functions::types;
use thence_parser::terms;

use super::Binder;
use crate::logical;

/// Each column of a summary, and its aggregate for `field`.
fn statistics(field: &Field) -> [(&'static str, String); 12] {
    let name = Ident::with_quote('"', field.name());
    // Bytes need not be text.
    let x = if field.data_type().is_binary() {
        format!("encode({name}, 'hex')")
    } else {
        name.to_string()
    };
    let literal = |text: &str| Value::SingleQuotedString(text.to_owned()).to_string();
    let text_if = |applies: bool, aggregate: String| {
        format!("CAST({} AS VARCHAR)", if applies { &aggregate } else { "NULL" })
    };
    let is_number = field.data_type().is_numeric();
    let has_mean = is_number || types::is_calendar(field.data_type());
    let quantile = |share: f64| text_if(has_mean, format!("quantile_cont({x}, {share})"));
    [
        ("column_name", literal(field.name())),
        ("column_type", literal(&types::name(field.data_type()))),
        ("min", text_if(true, format!("min({x})"))),
        ("max", text_if(true, format!("max({x})"))),
        ("approx_unique", format!("CAST(approx_distinct(CAST({x} AS VARCHAR)) AS BIGINT)")),
        ("avg", text_if(has_mean, format!("avg({x})"))),
        ("std", text_if(is_number, format!("stddev({x})"))),
        ("q25", quantile(0.25)),
        ("q50", quantile(0.5)),
        ("q75", quantile(0.75)),
        ("count", "count(*)".to_owned()),
        ("null_percentage", format!("round(100 - 100 * count({x}) / nullif(count(*), 0), 2)")),
    ]
}

/// Plans `SELECT items FROM (source)`.
fn select(items: &[String], source: Query) -> Query {
    let mut query = *terms::whole_query(&format!("SELECT {} FROM source", items.join(", ")));
    if let SetExpr::Select(select) = &mut *query.body {
        select.from[0].relation = terms::derived(source, None);
    }
    query
}

impl Binder<'_> {
    pub fn describe(&mut self, query: Query) -> Result<LogicalPlan> {
        logical::describe(self.subquery(query)?.schema())
    }

    /// Aggregates every column in one pass, to a list for each statistic, and unnests the lists.
    pub fn summarize(&mut self, query: Query) -> Result<LogicalPlan> {
        let plan = self.subquery(query.clone())?;
        let rows: Vec<_> = plan.schema().fields().iter().map(|field| statistics(field)).collect();
        let mut lists = Vec::new();
        let mut unnested = Vec::new();
        for (index, (name, _)) in rows.first().into_iter().flatten().enumerate() {
            let items: Vec<&str> = rows.iter().map(|row| &*row[index].1).collect();
            lists.push(format!("[{}] AS \"all {name}\"", items.join(", ")));
            unnested.push(format!("unnest(\"all {name}\") AS \"{name}\""));
        }
        self.subquery(select(&unnested, select(&lists, query)))
    }
}
