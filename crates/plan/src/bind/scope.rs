//! Scopes: the columns of a `FROM` clause that a name can refer to.

use std::sync::Arc;

use datafusion_common::{Column, DFSchemaRef};
use datafusion_expr::{LogicalPlan, LogicalPlanBuilder};
use foldhash::HashMap;
use sqlparser::ast::{Expr, Ident};
use thence_error::{Error, ErrorCode, ErrorKind, Result};
use thence_files::input::{find_column, fold_name};
use thence_functions::MapDataFusionError;
use thence_parser::Point;

/// A column's table and name, and the expression that refers to it exactly.
#[derive(Clone)]
pub(super) struct Named {
    pub table: Option<String>,
    pub name: String,
    pub expr: Expr,
}

impl Named {
    fn of(column: Column) -> Self {
        let table = column.relation.map(|table| table.table().to_owned());
        let name = Ident::with_quote('"', &column.name);
        let expr = match &table {
            Some(table) => Expr::CompoundIdentifier(vec![Ident::with_quote('"', table), name]),
            None => Expr::Identifier(name),
        };
        Self { table, name: column.name, expr }
    }

    pub fn is_in(&self, table: &str) -> bool {
        self.table
            .as_deref()
            .is_some_and(|qualifier| qualifier == table || fold_name(qualifier) == fold_name(table))
    }
}

/// The plan of a `FROM` clause, and its columns by name.
pub(super) struct Scope {
    pub plan: LogicalPlan,
    /// The columns that `*` gives, and that a bare name can mean. A column of `USING` is there
    /// once.
    pub visible: Vec<Named>,
    /// The columns that a name qualified by a table can mean.
    pub all: Vec<Named>,
    /// The indices in `visible`, and in `all`, of each case-folded name.
    by_name: [HashMap<String, Vec<usize>>; 2],
}

impl Scope {
    pub fn of(plan: LogicalPlan) -> Arc<Self> {
        let visible = plan.schema().columns().into_iter().map(Named::of).collect();
        Self::showing(plan, visible)
    }

    /// Makes a scope in which `*` and bare names see only the `visible` columns.
    pub fn showing(plan: LogicalPlan, visible: Vec<Named>) -> Arc<Self> {
        let all: Vec<Named> = plan.schema().columns().into_iter().map(Named::of).collect();
        let by_name = [&visible, &all].map(|columns| {
            let mut by_name = HashMap::<String, Vec<usize>>::default();
            for (index, column) in columns.iter().enumerate() {
                by_name.entry(fold_name(&column.name)).or_default().push(index);
            }
            by_name
        });
        Arc::new(Self { plan, visible, all, by_name })
    }

    /// The type of the column that has exactly this table and name.
    pub fn type_of(&self, table: &Ident, name: &Ident) -> Option<&arrow::datatypes::DataType> {
        let mut named = self.by_name[1].get(&fold_name(&name.value))?.iter();
        let index = named.find(|&&index| self.all[index].is_in(&table.value))?;
        Some(self.schema().field(*index).data_type())
    }

    /// Returns a scope of one row with no columns.
    pub fn empty() -> Result<Arc<Self>> {
        LogicalPlanBuilder::empty(true).build().map_df_err().map(Self::of)
    }

    pub fn schema(&self) -> &DFSchemaRef {
        self.plan.schema()
    }

    /// Returns the plan's column that a resolved expression refers to, if it is a bare column.
    pub fn column_of(&self, expr: &Expr) -> Option<Column> {
        let name = match expr {
            Expr::Identifier(name) => name,
            Expr::CompoundIdentifier(parts) => parts.last()?,
            _ => return None,
        };
        let alike = self.by_name[1].get(&fold_name(&name.value))?;
        let index = alike.iter().find(|&&index| self.all[index].expr == *expr)?;
        Some(self.schema().qualified_field(*index).into())
    }

    /// How many of the plan's columns have exactly this name.
    pub fn count_named(&self, name: &str) -> usize {
        let alike = self.by_name[1].get(&fold_name(name)).into_iter().flatten();
        alike.filter(|&&index| self.all[index].name == name).count()
    }

    pub fn of_table(&self, table: &str) -> Vec<&Named> {
        self.all.iter().filter(|column| column.is_in(table)).collect()
    }

    /// Looks up a column by name, within `table` if one is given. Fails if the name is ambiguous.
    pub fn find(&self, table: Option<&Ident>, name: &Ident) -> Result<Option<&Named>> {
        let (columns, by_name) = match table {
            None => (&self.visible, &self.by_name[0]),
            Some(_) => (&self.all, &self.by_name[1]),
        };
        let named = by_name
            .get(&fold_name(&name.value))
            .into_iter()
            .flatten()
            .map(|&index| &columns[index]);
        let mut found = named.filter(|column| table.is_none_or(|table| column.is_in(&table.value)));
        let first = found.next();
        let Some(second) = found.next() else { return Ok(first) };
        let spell = |column: &Named| format!("{}.{name}", column.table.as_deref().unwrap_or("…"));
        let help = format!("write {} or {}", first.map(spell).unwrap_or_default(), spell(second));
        let error =
            Error::new(ErrorKind::Column, format!("{name} is ambiguous: several tables have it"))
                .coded(ErrorCode::AmbiguousColumn);
        Err(error.help(help).point(name.span))
    }

    pub fn get(&self, name: &Ident) -> Result<&Named> {
        self.find(None, name)?.ok_or_else(|| self.missing(None, name))
    }

    /// The error for a name that [`Scope::find`] did not find.
    pub fn missing(&self, table: Option<&Ident>, name: &Ident) -> Error {
        let columns =
            table.map_or(self.visible.iter().collect(), |table| self.of_table(&table.value));
        if let (Some(table), []) = (table, &columns[..]) {
            let mut tables: Vec<&str> =
                self.all.iter().filter_map(|column| column.table.as_deref()).collect();
            tables.dedup();
            let error =
                Error::new(ErrorKind::Column, format!("there is no table {table} in this FROM"))
                    .coded(ErrorCode::UndefinedTable);
            return error.help(format!("its tables are: {}", tables.join(", "))).point(table.span);
        }
        let names: Vec<&str> = columns.iter().map(|column| column.name.as_str()).collect();
        let mut error = find_column(&names, &name.value).expect_err("it was not found");
        const QUOTES: &str = "text is written in single quotes";
        match &mut error.help {
            Some(help) if names.is_empty() => *help = QUOTES.into(),
            Some(help) if name.quote_style == Some('"') => *help += &format!("; {QUOTES}"),
            _ => {}
        }
        error.point(name.span)
    }
}
