//! Rewrites a query that reads only Postgres's catalog into our dialect.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use sqlparser::ast::{
    AccessExpr, BinaryOperator, DataType, Expr, Function, FunctionArguments, Ident, ObjectName,
    Query, Select, SelectItem, SetExpr, Statement, Subscript, TableAlias, TableAliasColumnDef,
    TableFactor, Value, Visit, VisitMut, Visitor, VisitorMut,
};
use thence_engine::Catalog;
use thence_error::{Error, Result};

use super::empty::{ScopeNames, has_no_rows};
use super::functions::{FORMAT, KEYWORDS, OBJECT_NAME, OBJECT_NUMBER};
use super::syntax::{expr, last_name, parse, parts};
use super::{OBJECT_TYPES, PREFIX, SCHEMAS, function_name, tables};
use crate::codes::{NO_OBJECT, refuse};

/// No client's catalog query is longer, and a longer one could nest too deeply to visit.
const MAX_QUERY_LENGTH: usize = 100_000;

/// The table functions that read no data.
const GENERATORS: [&str; 5] =
    ["generate_series", "unnest", "pg_options_to_table", "string_to_array", "pg_get_keywords"];

/// The column of the subquery in `ARRAY(subquery)`.
const ITEM: &str = "_pg_item";

/// The arrays whose first item is number 0, and that are shown with spaces between their items.
const VECTORS: [&str; 4] = ["indkey", "indclass", "indoption", "indcollation"];

/// The columns that name a function, and that are compared with 0 to ask if there is none.
const FUNCTION_COLUMNS: [&str; 4] = ["typinput", "typoutput", "typreceive", "typsend"];

fn flow(result: Result<()>) -> ControlFlow<Error> {
    result.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

fn is_vector(array: &Expr) -> bool {
    last_name(array).is_some_and(|name| VECTORS.contains(&&*name.value))
}

fn type_name(data_type: &DataType) -> String {
    data_type.to_string().to_lowercase().trim_start_matches("pg_catalog.").to_owned()
}

fn each_select(
    body: &mut SetExpr,
    visit: &mut impl FnMut(&mut Select) -> Result<()>,
) -> Result<()> {
    match body {
        SetExpr::Select(select) => visit(select),
        SetExpr::SetOperation { left, right, .. } => {
            each_select(left, visit).and_then(|()| each_select(right, visit))
        }
        _ => Ok(()),
    }
}

/// A visitor that finds what a query reads, and the names that it defines.
struct ScopeCollector<'c> {
    catalog: &'c Catalog,
    /// The names that a `WITH` defines.
    defined: BTreeSet<String>,
    names: ScopeNames,
    reads_catalog: bool,
    reads_other: bool,
}

impl ScopeCollector<'_> {
    fn add_alias(&mut self, alias: &TableAlias) {
        let names = alias.columns.iter().map(|column| &column.name).chain([&alias.name]);
        self.names.aliases.extend(names.map(|name| name.value.to_lowercase()));
    }

    fn add_relation(&mut self, relation: &TableFactor) -> Result<()> {
        let alias = match relation {
            TableFactor::Table { name, alias, args, .. } => {
                let (schema, name) = parts(name);
                if args.is_some() {
                    self.reads_other |= !GENERATORS.contains(&&*name);
                    self.reads_catalog |= name == "pg_get_keywords";
                    if name == "pg_options_to_table" {
                        self.names
                            .aliases
                            .extend(["option_name", "option_value"].map(String::from));
                    }
                } else if !(schema.is_empty() && self.defined.contains(&name)) {
                    let table = tables::resolve(&schema, &name, self.catalog)?;
                    self.reads_catalog |= table.is_some();
                    self.reads_other |= table.is_none();
                    let name = alias.as_ref().map_or(name, |alias| alias.name.value.to_lowercase());
                    self.names.tables.entry(name).or_default().extend(table);
                    return Ok(());
                }
                alias
            }
            TableFactor::Derived { alias, .. }
            | TableFactor::UNNEST { alias, .. }
            | TableFactor::NestedJoin { alias, .. } => alias,
            _ => {
                self.reads_other = true;
                &None
            }
        };
        alias.iter().for_each(|alias| self.add_alias(alias));
        Ok(())
    }
}

impl Visitor for ScopeCollector<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<Error> {
        for table in query.with.iter().flat_map(|with| &with.cte_tables) {
            self.defined.insert(table.alias.name.value.to_lowercase());
            self.add_alias(&table.alias);
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<Error> {
        for item in &select.projection {
            if let SelectItem::ExprWithAlias { alias, .. } = item {
                self.names.aliases.insert(alias.value.to_lowercase());
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, relation: &TableFactor) -> ControlFlow<Error> {
        flow(self.add_relation(relation))
    }

    fn pre_visit_expr(&mut self, term: &Expr) -> ControlFlow<Error> {
        let has_catalog_type = matches!(term, Expr::Cast { data_type, .. }
            if ["oid", "name"].contains(&&*type_name(data_type)));
        self.reads_catalog |= has_catalog_type || object_of(term).is_some();
        if matches!(term, Expr::Function(call) if matches!(call.args, FunctionArguments::Subquery(_)))
        {
            self.names.aliases.insert(ITEM.to_owned());
        }
        ControlFlow::Continue(())
    }
}

/// If `term` is an oid that is shown as its object's name, returns its type, such as `regclass`.
fn object_of(term: &Expr) -> Option<&'static str> {
    let name = match term {
        Expr::Nested(inner) => return object_of(inner),
        Expr::Cast { data_type, .. } => type_name(data_type),
        Expr::Function(call) => parts(&call.name).1.strip_prefix("to_")?.to_owned(),
        _ => return None,
    };
    OBJECT_TYPES.into_iter().find(|object_type| *object_type == name)
}

fn show_as_name(term: &mut Expr) -> Result<()> {
    if let Some(object_type) = object_of(term) {
        *term = expr(&format!("{PREFIX}{OBJECT_NAME}({term}, '{object_type}')"))?;
    }
    Ok(())
}

/// Makes a result column display as it does in Postgres. Inside a query, a term keeps the form that
/// it is compared in.
fn show_as_postgres(term: &mut Expr) -> Result<()> {
    if matches!(term, Expr::Identifier(_) | Expr::CompoundIdentifier(_)) && is_vector(term) {
        *term = expr(&format!("array_to_string({term}, ' ')"))?;
    }
    show_as_name(term)
}

/// Our name for one of Postgres's types.
fn our_type(name: &str) -> String {
    match name {
        _ if name.ends_with("[]") => our_type(&name[..name.len() - 2]) + "[]",
        "oid" => "bigint".to_owned(),
        "name" | "\"char\"" | "bpchar" | "regproc" => "text".to_owned(),
        other => other.to_owned(),
    }
}

/// Returns SQL that gives an array's subscripts, one to a row.
fn subscripts(array: &Expr, first: u8) -> String {
    format!("unnest(range({first}, {first} + CAST(array_length({array}) AS BIGINT)))")
}

fn first_argument(call: &Function) -> Result<Expr> {
    let FunctionArguments::List(list) = &call.args else { return expr("") };
    expr(&list.args.first().map(ToString::to_string).unwrap_or_default())
}

/// Returns the array in `information_schema._pg_expandarray(array)`, whose rows are each item `x`
/// and its subscript `n`.
fn expanded(term: &Expr) -> Option<Result<Expr>> {
    match term {
        Expr::Nested(inner) => expanded(inner),
        Expr::Function(call) if parts(&call.name).1 == "_pg_expandarray" => {
            Some(first_argument(call))
        }
        _ => None,
    }
}

struct Rewriter<'c> {
    catalog: &'c Catalog,
    defined: BTreeSet<String>,
    names: ScopeNames,
    /// The number of queries that enclose the current term.
    depth: usize,
}

impl Rewriter<'_> {
    fn name_columns(&self, select: &mut Select) -> Result<()> {
        let mut taken = Vec::new();
        for (index, item) in select.projection.iter_mut().enumerate() {
            if let SelectItem::UnnamedExpr(term) = item {
                let alias = last_name(term)
                    .filter(|name| !taken.contains(&name.value))
                    .unwrap_or(Ident::new(format!("column{}", index + 1)));
                *item = SelectItem::ExprWithAlias { expr: term.clone(), alias };
            }
            if let SelectItem::ExprWithAlias { alias, expr } = item {
                taken.push(alias.value.clone());
                if self.depth == 1 {
                    show_as_postgres(expr)?;
                }
            }
        }
        Ok(())
    }

    fn relation(&self, relation: &mut TableFactor) -> Result<()> {
        if let TableFactor::UNNEST { alias, array_exprs, with_ordinality: true, .. } = relation
            && let ([array], Some(alias)) = (&array_exprs[..], alias)
        {
            let positions = subscripts(array, 1);
            let query =
                format!("(SELECT unnest({array}) AS item, {positions} AS position) {alias}");
            *relation = parse(&query, |parser| parser.parse_table_factor())?;
        }
        let TableFactor::Table { name: whole, alias, args, .. } = relation else { return Ok(()) };
        let (schema, name) = parts(whole);
        if let Some(arguments) = args {
            // In Postgres, a function's alias names its one column too.
            let column = alias.as_ref().map_or(Ident::new(&name), |alias| alias.name.clone());
            let query = match &*name {
                "string_to_array" => {
                    let arguments = Vec::from_iter(arguments.args.iter().map(ToString::to_string));
                    Some(format!("SELECT {name}({}) AS {column}", arguments.join(", ")))
                }
                // A client adds these to the words of standard SQL that it highlights.
                "pg_get_keywords" => Some(
                    "SELECT unnest(ARRAY['asof', 'pivot', 'qualify', 'unpivot']) AS word"
                        .to_owned(),
                ),
                _ => None,
            };
            if let Some(query) = query {
                let alias = alias.as_ref().map_or(column.to_string(), ToString::to_string);
                *relation =
                    parse(&format!("({query}) {alias}"), |parser| parser.parse_table_factor())?;
                return Ok(());
            }
            if let Some(alias) =
                alias.as_mut().filter(|alias| name == "generate_series" && alias.columns.is_empty())
            {
                alias.columns.push(TableAliasColumnDef { name: column, data_type: None });
            }
            *whole = ObjectName::from(vec![Ident::new(name)]);
        } else if !(schema.is_empty() && self.defined.contains(&name))
            && let Some(table) = tables::find(&schema, &name)
        {
            *whole = ObjectName::from(vec![Ident::new(&table.view)]);
            let name = Ident::with_quote('"', name);
            alias.get_or_insert(TableAlias { explicit: true, name, columns: Vec::new(), at: None });
        }
        Ok(())
    }

    /// Applies the rewrites that need a term's parts as they were written.
    fn before_parts(term: &mut Expr) -> Result<()> {
        match term {
            Expr::Cast { expr: value, data_type, .. } => {
                match (&*type_name(data_type), &mut **value) {
                    // A function is known by its bare name.
                    ("regproc", Expr::Value(literal)) => {
                        if let Value::SingleQuotedString(name) = &mut literal.value {
                            *name = name.trim_start_matches("pg_catalog.").to_owned();
                        }
                    }
                    ("text" | "varchar" | "name", value) => show_as_name(value)?,
                    _ => {}
                }
            }
            Expr::CompoundFieldAccess { root, access_chain } => {
                let mut array = &**root;
                let mut chain = &mut access_chain[..];
                if let [AccessExpr::Dot(column), rest @ ..] = chain {
                    if let (Some(array), []) = (expanded(root).transpose()?, &rest) {
                        let field = column.to_string();
                        let items = format!("unnest({array})");
                        *term = expr(&if field == "n" { subscripts(&array, 1) } else { items })?;
                        return Ok(());
                    }
                    array = column;
                    chain = rest;
                }
                if let (true, [AccessExpr::Subscript(Subscript::Index { index })]) =
                    (is_vector(array), chain)
                {
                    *index = expr(&format!("({index}) + 1"))?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn call(&self, call: &mut Function) -> Result<Option<String>> {
        let (schema, name) = parts(&call.name);
        Ok(Some(match (&*name, &call.args) {
            ("array", FunctionArguments::Subquery(items)) if has_no_rows(&items.body) => {
                "CAST(ARRAY[] AS TEXT[])".to_owned()
            }
            ("array", FunctionArguments::Subquery(items)) => {
                format!(
                    "coalesce((SELECT array_agg({ITEM}) FROM ({items}) AS items ({ITEM})), ARRAY[])"
                )
            }
            ("array_lower" | "array_upper", _) => {
                let array = first_argument(call)?;
                let first = u8::from(!is_vector(&array));
                match &*name {
                    "array_lower" => first.to_string(),
                    _ => format!("(CAST(array_length({array}) AS BIGINT) - 1 + {first})"),
                }
            }
            ("format", _) => {
                call.name = ObjectName::from(vec![Ident::new(format!("{PREFIX}{FORMAT}"))]);
                return Ok(None);
            }
            ("user", FunctionArguments::None) => format!("{PREFIX}current_user()"),
            ("generate_subscripts", _) => {
                let array = first_argument(call)?;
                subscripts(&array, (!is_vector(&array)).into())
            }
            ("_pg_expandarray", _) => {
                let array = first_argument(call)?;
                format!("named_struct('x', unnest({array}), 'n', {})", subscripts(&array, 1))
            }
            (_, FunctionArguments::None) if KEYWORDS.contains(&&*name) => {
                format!("{PREFIX}{name}()")
            }
            _ => {
                if let Some(name) = function_name(&schema, &name, self.catalog)? {
                    call.name = ObjectName::from(vec![Ident::new(name)]);
                }
                return Ok(None);
            }
        }))
    }

    /// Returns the text of any replacement for a term, whose parts have been rewritten.
    fn term(&self, term: &mut Expr) -> Result<Option<String>> {
        Ok(match term {
            Expr::Collate { expr, collation } if thence_parser::is_bytewise(collation) => {
                Some(format!("({expr})"))
            }
            Expr::Collate { collation, .. } => {
                return Err(refuse(NO_OBJECT, format!("there is no collation {collation}"))
                    .help("text is compared by its bytes"));
            }
            Expr::Cast { expr: value, data_type, .. } => {
                let name = type_name(data_type);
                if OBJECT_TYPES.contains(&&*name) {
                    return Ok(Some(format!("{PREFIX}{OBJECT_NUMBER}({value}, '{name}')")));
                }
                *data_type = parse(&our_type(&name), |parser| parser.parse_data_type())?;
                None
            }
            Expr::CompoundIdentifier(names) => {
                if names.len() > 2 && SCHEMAS.contains(&&*names[0].value.to_lowercase()) {
                    names.remove(0);
                }
                None
            }
            Expr::Identifier(name) => {
                let written = name.to_string().to_lowercase();
                (KEYWORDS.contains(&&*written) && !self.names.aliases.contains(&written))
                    .then(|| format!("{PREFIX}{written}()"))
            }
            Expr::Case { operand: None, conditions, else_result, .. }
                if conditions.iter().all(|branch| self.names.is_false(&branch.condition)) =>
            {
                Some(else_result.as_ref().map_or("NULL".to_owned(), |other| format!("({other})")))
            }
            Expr::Subquery(query) if has_no_rows(&query.body) => Some("NULL".to_owned()),
            Expr::Exists { subquery, negated } if has_no_rows(&subquery.body) => {
                Some(negated.to_string())
            }
            Expr::InSubquery { expr, subquery, negated }
                if has_no_rows(&subquery.body) && self.names.are_known(expr) =>
            {
                Some(negated.to_string())
            }
            Expr::BinaryOp { left, op: BinaryOperator::PGCustomBinaryOperator(name), right } => {
                name.last().map(|operator| format!("({left} {operator} {right})"))
            }
            Expr::BinaryOp { left, op, right }
                if last_name(left).is_some_and(|name| FUNCTION_COLUMNS.contains(&&*name.value))
                    && right.to_string() == "0" =>
            {
                Some(format!("({left} {op} '-')"))
            }
            Expr::AllOp { left, compare_op: BinaryOperator::NotEq, right } => {
                Some(format!("(NOT ({left} = ANY({right})))"))
            }
            Expr::Function(call) => self.call(call)?,
            _ => None,
        })
    }
}

impl VisitorMut for Rewriter<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        self.depth += 1;
        flow(each_select(&mut query.body, &mut |select| self.name_columns(select)))
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        self.depth -= 1;
        if self.names.are_known(&query.order_by) {
            flow(each_select(&mut query.body, &mut |select| self.names.simplify(select)))?;
            query.order_by.take_if(|_| has_no_rows(&query.body));
        }
        ControlFlow::Continue(())
    }

    fn post_visit_table_factor(&mut self, relation: &mut TableFactor) -> ControlFlow<Error> {
        flow(self.relation(relation))
    }

    fn pre_visit_expr(&mut self, term: &mut Expr) -> ControlFlow<Error> {
        flow(Self::before_parts(term))
    }

    fn post_visit_expr(&mut self, term: &mut Expr) -> ControlFlow<Error> {
        flow(self.term(term).and_then(|replacement| {
            replacement.map_or(Ok(()), |text| expr(&text).map(|other| *term = other))
        }))
    }
}

/// Returns the rewritten query, or `None` unless sqlparser can parse it and it reads the catalog
/// and nothing else.
pub fn rewrite(text: &str, catalog: &Catalog) -> Result<Option<String>> {
    if text.len() > MAX_QUERY_LENGTH {
        return Ok(None);
    }
    let statements = parse(text, |parser| parser.parse_statements()).unwrap_or_default();
    let Some(Statement::Query(mut query)) = statements.into_iter().next() else { return Ok(None) };
    let mut reader = ScopeCollector {
        catalog,
        defined: BTreeSet::new(),
        names: ScopeNames::default(),
        reads_catalog: false,
        reads_other: false,
    };
    if let ControlFlow::Break(error) = Visit::visit(&query, &mut reader) {
        return Err(error);
    } else if reader.reads_other || !reader.reads_catalog {
        return Ok(None);
    }
    let mut rewriter = Rewriter { catalog, defined: reader.defined, names: reader.names, depth: 0 };
    match VisitMut::visit(&mut query, &mut rewriter) {
        ControlFlow::Break(error) => Err(error),
        ControlFlow::Continue(()) => Ok(Some(query.to_string())),
    }
}
