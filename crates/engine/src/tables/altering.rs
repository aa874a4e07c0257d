//! Builds and edits a table's definition from `CREATE TABLE`, `ALTER TABLE` and `CREATE INDEX`.

use std::collections::BTreeMap;

use arrow::datatypes::DataType;
use sqlparser::ast::{Ident, Spanned};
use thence_error::{ErrorCode, Result, query_error};
use thence_files::input::fold_name;
use thence_functions::types;
use thence_parser::limits::COLUMNS;
use thence_parser::tables::{Alteration, ColumnDeclaration};
use thence_parser::{Point, WithOptions};
use thence_plan::bind;
use thence_plan::shape::schema_of;
use thence_store::{Column, Definition, Index, Method, ORDINAL, Settings, Type};

use crate::environment::Environment;

/// Adds a column that is not derived, and has no default or constraint.
pub fn add_plain(definition: &mut Definition, name: &str, data_type: &DataType) -> Result<()> {
    add_fields(definition, [(name, data_type)])
}

/// Adds a [plain](add_plain) column for each name and type.
pub fn add_fields<'f>(
    definition: &mut Definition,
    fields: impl IntoIterator<Item = (&'f str, &'f DataType)>,
) -> Result<()> {
    let mut taken = definition.columns.iter().map(|column| fold_name(&column.name)).collect();
    fields
        .into_iter()
        .try_for_each(|(name, data_type)| add_field(definition, &mut taken, name, data_type))
}

/// Adds one plain column. `taken` has the case-folded names of the table's columns.
fn add_field(
    definition: &mut Definition,
    taken: &mut foldhash::HashSet<String>,
    name: &str,
    data_type: &DataType,
) -> Result<()> {
    let unstorable = || {
        query_error(format!("a table cannot hold {name}, which is {}", types::name(data_type)))
            .help("cast it to a number, a text, a list or a struct")
    };
    if fold_name(name) == ORDINAL {
        return Err(query_error(format!(
            "{ORDINAL} is the name under which a table numbers its rows"
        ))
        .help("rename the column, or leave it out with EXCLUDE"));
    } else if !taken.insert(fold_name(name)) {
        return Err(
            query_error(format!("there is a column {name} already")).help("give each its own name")
        );
    } else if definition.columns.len() >= COLUMNS {
        return Err(query_error(format!("a table has at most {COLUMNS} columns"))
            .help("put some of them in a list or a struct"));
    }
    let kind = Type::of(data_type).ok_or_else(unstorable)?;
    definition.add(Column {
        id: 0,
        name: name.to_owned(),
        kind,
        expression: None,
        default: None,
        not_null: false,
    });
    Ok(())
}

/// Adds a declared column. `environment` has the stored functions.
pub fn add(
    definition: &mut Definition,
    column: &ColumnDeclaration,
    environment: &Environment,
) -> Result<()> {
    let ColumnDeclaration { name, data_type, expression, default, not_null } = column;
    let [expression, default] =
        [expression, default].map(|expr| expr.as_ref().map(ToString::to_string));
    if expression.is_some() && (default.is_some() || *not_null) {
        return Err(query_error("a derived column takes neither DEFAULT nor NOT NULL")
            .help("use coalesce in its expression")
            .point(name.span));
    }
    let data_type = match (data_type, &expression) {
        (Some(named), _) => bind::named_type(&named.to_string(), &environment.binding()),
        (None, text) => bind::bound_row_expression(
            text.as_deref().unwrap_or_default(),
            &schema_of(definition.columns.iter())?,
            false,
            &environment.binding(),
        )
        .map(|typed| typed.1),
    };
    data_type
        .and_then(|data_type| add_plain(definition, &name.value, &data_type))
        .point(name.span)?;
    let added = definition.columns.last_mut().expect("just added");
    added.expression = expression;
    added.default = default;
    added.not_null = *not_null;
    Ok(())
}

/// Returns the options' values as text, by lower-case name. `check` validates each name.
pub fn texts(
    options: &WithOptions,
    environment: &Environment,
    check: impl Fn(&str) -> Result<()>,
) -> Result<BTreeMap<String, String>> {
    let mut by_name = BTreeMap::new();
    for (name, value) in options {
        check(&name.value.to_lowercase()).point(name.span)?;
        if by_name
            .insert(
                name.value.to_lowercase(),
                bind::option_text(value, &environment.binding()).point(value.span())?,
            )
            .is_some()
        {
            return Err(query_error(format!("{name} is given twice"))
                .help("leave one out")
                .point(name.span));
        }
    }
    Ok(by_name)
}

pub fn alter(
    definition: &mut Definition,
    alteration: &Alteration,
    environment: &Environment,
) -> Result<()> {
    match alteration {
        Alteration::Add { column, if_absent: true }
            if definition.find(&column.name.value).is_ok() => {}
        Alteration::Add { column, .. } if column.not_null || column.default.is_some() => {
            let error = query_error(
                "an added column is null in the rows that are there, so it takes neither DEFAULT nor NOT NULL",
            );
            return Err(error
                .help("add it plain, and a derived column with coalesce")
                .point(column.name.span));
        }
        Alteration::Add { column, .. } => add(definition, column, environment)?,
        Alteration::Drop { column, if_exists: true } if definition.find(&column.value).is_err() => {
        }
        Alteration::Drop { column, .. } => {
            let dropped =
                definition.columns.remove(definition.find(&column.value).point(column.span)?);
            // Dropping a column drops every index that has it.
            definition
                .indexes
                .retain(|index| index.columns.iter().all(|name| *name != dropped.name));
        }
        Alteration::Express(column, expression) => {
            let position = definition.find(&column.value).point(column.span)?;
            let refusal = || {
                query_error(format!("{column} is not a derived column"))
                    .help("add a derived one beside it")
                    .point(column.span)
            };
            *definition.columns[position].expression.as_mut().ok_or_else(refusal)? =
                expression.to_string();
        }
        Alteration::Set(options) => {
            definition.options.extend(texts(options, environment, Settings::check_name)?)
        }
        Alteration::Reset(names) => {
            for name in names {
                Settings::check_name(&name.value.to_lowercase()).point(name.span)?;
                definition.options.remove(&name.value.to_lowercase());
            }
        }
    }
    Ok(())
}

pub fn index(
    definition: &Definition,
    name: Option<&Ident>,
    method: &Ident,
    columns: &[Ident],
    options: BTreeMap<String, String>,
) -> Result<Index> {
    let unknown = || {
        query_error(format!("there is no kind of index {method}"))
            .coded(ErrorCode::UndefinedObject)
            .help("there are inverted, range, bloom, sorted and star_tree")
            .point(method.span)
    };
    let method = Method::ALL
        .into_iter()
        .find(|candidate| candidate.name().eq_ignore_ascii_case(&method.value))
        .ok_or_else(unknown)?;
    let column = |ident: &Ident| {
        Ok(definition.columns[definition.find(&ident.value).point(ident.span)?].name.clone())
    };
    let columns = columns.iter().map(column).collect::<Result<Vec<_>>>()?;
    let name = name.map_or_else(
        || format!("{}_{}_{}", definition.name, columns.join("_"), method.name()),
        |ident| ident.value.clone(),
    );
    Ok(Index { name, method, columns, options })
}
